"""Transformations of the graph between parsing and scheduling."""

from mdpgrad.compiler.graph import Block, Builder, Operation, Value, list_inputs, walk_operations


def eliminate_dead_code(function: Block) -> None:
    """Remove the operations and the loop-carried values on which no result depends."""
    live: set[Value] = set()
    pending = list(function.results)
    while pending:
        if (value := pending.pop()) in live:
            continue
        live.add(value)
        if (owner := value.owner) is None:
            continue
        if owner.name == "loop" and owner.region:
            index = (owner.results if value in owner.results else owner.region.arguments).index(value)
            pending += [owner.results[0], owner.results[index], owner.operands[index], owner.region.results[index]]
        else:
            pending += [*owner.operands, *owner.results, *(owner.region.results if owner.region else ())]

    def prune_block(block: Block) -> None:
        block.operations = [x for x in block.operations if x.results[0] in live]
        for operation in block.operations:
            if (region := operation.region) is None:
                continue
            if operation.name == "loop":
                kept = [i for i, x in enumerate(operation.results) if x in live]
                for values in (operation.operands, operation.results, region.arguments, region.results):
                    values[:] = [values[i] for i in kept]
            prune_block(region)

    prune_block(function)


def mark_varying_values(function: Block, has_shared_arrays: bool) -> None:
    """Set `is_varying` on every value that depends on a varying argument.

    With `has_shared_arrays`, several runs would race to update one array in place, so each gets its own.
    """
    operations = [(x, list_inputs(x) if x.name != "loop" else []) for x in walk_operations(function)]
    has_changed = True

    def mark_varying(*values: Value) -> None:
        nonlocal has_changed
        for value in values:
            has_changed, value.is_varying = has_changed or not value.is_varying, True

    while has_changed:
        has_changed = False
        for operation, inputs in operations:
            is_in_place = has_shared_arrays and operation.name in ("loop", "update", "scatter", "cumulative")
            if operation.name == "loop" and (region := operation.region):
                carried = zip(operation.operands, region.results, region.arguments, operation.results, strict=True)
                for initial, returned, argument, result in carried:
                    is_varying = initial.is_varying or returned.is_varying or operation.results[0].is_varying
                    if is_varying or (is_in_place and result.size > 1):
                        mark_varying(argument, result, *[initial] * initial.is_empty)
            elif any(x.is_varying for x in inputs) or (is_in_place and operation.results[0].size > 1):
                mark_varying(*operation.results, *(x for x in operation.operands[:1] if x.is_empty))


def mask_varying_loops(function: Block) -> None:
    """For runs in lockstep: a loop continues while any run's predicate is true, and the others keep their values."""
    for operation in list(walk_operations(function)):
        if operation.name == "loop" and operation.results[0].is_varying and (region := operation.region):
            builder, first_new = Builder(region), len(region.operations)
            pairs = list(zip(region.results, region.arguments, strict=True))
            region.results = [builder.apply("select", region.arguments[0], new, old) for new, old in pairs]
            for added in region.operations[first_new:]:
                added.results[0].is_varying = True


def sink_into_branches(block: Block) -> None:
    """Move into each branch the operations whose results only that branch reads."""
    readers: dict[Value, set[Operation | None]] = {x: {None} for x in block.results}
    for operation in reversed(list(block.operations)):
        reader: Operation | None = operation
        (only_reader, *others) = {x for result in operation.results for x in readers.get(result, ())}
        if (
            not others
            and only_reader is not None
            and only_reader.region is not None
            and only_reader.attributes.get("is_branch")
            and set(operation.results).isdisjoint(only_reader.operands)
        ):
            block.operations.remove(operation)
            only_reader.region.operations.insert(0, operation)
            reader = only_reader
        for value in list_inputs(operation):
            readers.setdefault(value, set()).add(reader)
    for operation in block.operations:
        if operation.name == "loop" and operation.region is not None:
            sink_into_branches(operation.region)


def hoist_uniform_operations(block: Block) -> None:
    """Move before each loop the operations that are equal for all its iterations and for all runs."""
    operations: list[Operation] = []
    for operation in block.operations:
        if operation.name == "loop" and (region := operation.region):
            hoist_uniform_operations(region)
            local, remaining = set(region.arguments), []
            for inner in region.operations:
                # A branch may never run, and a loop that is moved may never end.
                is_movable = not operation.attributes["is_branch"] and inner.name not in ("loop", "empty")
                if is_movable and not inner.results[0].is_varying and local.isdisjoint(list_inputs(inner)):
                    operations.append(inner)
                else:
                    remaining.append(inner)
                    local.update(inner.results)
            region.operations = remaining
        operations.append(operation)
    block.operations = operations
