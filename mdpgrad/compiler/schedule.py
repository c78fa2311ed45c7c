"""Deciding which values are stored, and fusing the pure operations into loops over one axis.

A pure value is computed on demand inside the loop that reads it, unless that would compute an element more than once.
Within one iteration of a loop, which is typically the row of one state, each element stays in a register.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator

from mdpgrad.compiler.elementwise import ELEMENTARY_FUNCTIONS
from mdpgrad.compiler.graph import WRITING_OPERATIONS, Block, Operation, Value, list_inputs

#: In `Statement.reads`, it stands for an operand whose memory the statement may overwrite.
OVERWRITTEN = -1
_INEXPENSIVE_FUNCTIONS = ("compare", "convert", "add", "subtract", "not")
#: Sums of fractions such as 1/n may exceed 1 by rounding.
_MAX_SINGLE_READ_COUNT = 1.001
_ELEMENTARY_COST = 40
#: Lowering recurses through unstored values.
_MAX_INLINED_DEPTH = 64


@dataclasses.dataclass(eq=False)
class Statement:
    """A writing operation, or else one loop of `extent` iterations that stores its `outputs`."""

    operation: Operation | None = None
    body: "list[Statement]" = dataclasses.field(default_factory=list)
    extent: int = 1
    #: For each stored value, the axis that the loop runs over, or None if it has one element.
    outputs: dict[Value, int | None] = dataclasses.field(default_factory=dict)
    #: For each stored value that it reads, the axes that the loop's counter indexes. None is any other access.
    reads: dict[Value, set[int | None]] = dataclasses.field(default_factory=dict)
    #: The approximate number of instructions that it executes.
    work: int = 0


#: For each statement and axis as in `Statement.reads`, how often it reads each element of a value.
type _Uses = dict[tuple[Statement, int | None], float]


def _map_operand_uses(operation: Operation, axis: int | None) -> Iterator[tuple[Value, int | None, float]]:
    """Yield each input, its axis that follows the result's `axis`, and its reads per element for one of the result."""
    result, axis = operation.results[0], None if axis == OVERWRITTEN else axis
    for index, operand in enumerate(list_inputs(operation)):
        if operation.name == "view" and index == 0:
            axes = enumerate(operation.attributes["axes"])
            matches = (i for i, x in axes if x == (axis, 0, 1, None) and operand.shape[i] == result.shape[axis or 0])
            yield operand, None if axis is None else next(matches, None), max(1, result.size) / max(1, operand.size)
        elif operation.name == "reduce" and index < len(operation.results):
            kept = [i for i in range(len(operand.shape)) if i not in operation.attributes["dimensions"]]
            yield operand, None if axis is None else kept[axis], 1
        elif operation.name != "reshape" and operand.shape == result.shape:
            yield operand, axis, 1
        else:
            yield operand, None, math.inf


def _estimate_cost(operation: Operation) -> int:
    if operation.name == "reduce":
        return operation.operands[0].size * len(operation.results)
    is_free = operation.name in ("constant", "iota") or (operation.name == "view" and not operation.operands[1:])
    return (
        0
        if is_free
        else operation.results[0].size * (_ELEMENTARY_COST if operation.name in ELEMENTARY_FUNCTIONS else 2)
    )


class _Scheduler:
    def __init__(self, max_row_size: int) -> None:
        self._max_row_size = max_row_size
        #: The pure values that must be in memory, whatever that costs.
        self._forced: set[Value] = set()
        self._is_index_function: dict[Value, bool] = {}

    def _depends_only_on_index(self, value: Value) -> bool:
        """Return whether it is computed from scalar constants and `iota` alone, like the identity matrix."""
        if value not in self._is_index_function:
            owner = value.owner
            is_simple = owner is not None and owner.name in (*_INEXPENSIVE_FUNCTIONS, "view", "iota", "constant")
            self._is_index_function[value] = (
                owner is not None and is_simple and all(map(self._depends_only_on_index, owner.operands))
            )
        return self._is_index_function[value]

    def _is_inexpensive(self, value: Value) -> bool:
        """Return whether computing an element costs no more than loading it."""
        if (owner := value.owner) is None:
            return False
        is_window = owner.name == "view" and all(x.broadcast_scalar for x in owner.operands[1:])
        return is_window or owner.name == "reshape" or self._depends_only_on_index(value)

    def _force_operands(self, operation: Operation) -> None:
        name, operands = operation.name, operation.operands
        if name == "reshape" or (name == "view" and any(x.is_varying for x in operands[1:])):
            self._forced.add(operands[0])
        elif name in WRITING_OPERATIONS:
            overwritten = operands if name == "loop" else operands[:1]
            self._forced.update(x for x in overwritten if not self._is_inexpensive(x))
            if name in ("update", "scatter") and (operands[2:] or name == "scatter"):
                # Updates that read the target on demand would prevent an update in place.
                source = operands[1]
                while source.owner is not None and source.owner.operands and self._is_inexpensive(source):
                    source = source.owner.operands[0]
                self._forced.add(operands[1] if source is operands[0] else source)

    def _can_inline(self, operation: Operation, uses: _Uses) -> bool:
        value = operation.results[0]
        if len({statement for statement, _ in uses}) > 1:
            return False
        ((statement, axis), *others), is_read_once = uses, sum(uses.values()) <= _MAX_SINGLE_READ_COUNT
        if is_read_once or (value.size == 1 and statement.operation is None):
            return True
        return not others and axis is not None and axis >= 0 and value.size <= self._max_row_size * statement.extent

    def _choose_loop(self, value: Value, uses: _Uses, statements: list[Statement]) -> tuple[Statement, int | None]:
        """Return the last loop that can store `value` before it is read, and its axis. `statements` are reversed."""
        first = max(statements.index(statement) for statement, _ in uses)
        axis, *others = [axis for statement, axis in uses if statement is statements[first]]
        is_row_local = statements[first].outputs and not others and axis is not None and axis >= 0
        if is_row_local and value.size <= self._max_row_size * statements[first].extent:
            return statements[first], axis
        extent = max(value.shape, default=1)
        axis = value.shape.index(extent) if value.size != 1 else None
        # Scalars stay in program order, since delaying one would keep the arrays that it reads alive.
        for statement in statements[first + 1 :] if extent > 1 else ():
            if statement.operation is None and statement.extent == extent:
                return statement, axis
        statements.append(Statement(extent=extent))
        return statements[-1], axis

    def schedule_block(self, block: Block) -> tuple[list[Statement], set[Value]]:
        """Return the statements in order, and the values from outside that they read.

        The operations are visited last to first, so all readers of a value have their statements already.
        """
        statements, uses = [Statement()], defaultdict[Value, _Uses](lambda: defaultdict(float))
        #: For each value, the length of the longest chain of unstored readers.
        depths: dict[Value, int] = {}
        self._forced.update(block.results)
        for result in block.results:
            uses[result][statements[0], None] = math.inf

        def record_reads(value: Value, producer: Statement | None = None) -> None:
            for statement, axis in uses.pop(value, ()):
                if statement is not producer:
                    statement.reads.setdefault(value, set()).add(axis)

        for operation in reversed(block.operations):
            self._force_operands(operation)
            value, merged = operation.results[0], defaultdict[tuple[Statement, int | None], float](float)
            for result in operation.results:
                for key, count in uses.get(result, {}).items():
                    merged[key] += count / len(operation.results)
            depth = max(depths.get(result, 0) for result in operation.results)
            is_forced = operation.name != "constant" and (
                depth > _MAX_INLINED_DEPTH or not self._forced.isdisjoint(operation.results)
            )
            if operation.name in WRITING_OPERATIONS:
                statements.append(statement := Statement(operation))
                inputs = set(list_inputs(operation)[len(operation.operands) :])
                if operation.name == "loop" and operation.region:
                    statement.body, inputs = self.schedule_block(operation.region)
                for captured in inputs:
                    uses[captured][statement, None] = math.inf
                for index, operand in enumerate(operation.operands):
                    uses[operand][statement, OVERWRITTEN if operation.name == "loop" or not index else None] += 1
                for result in operation.results:
                    record_reads(result)
                continue
            if not is_forced and (operation.name == "constant" or self._is_inexpensive(value)):
                readers = dict(merged)
            elif not is_forced and self._can_inline(operation, merged):
                readers = {key: min(count, 1) for key, count in merged.items()}
            else:
                (statement, axis), depth = self._choose_loop(value, merged, statements), 0
                statement.outputs |= {result: axis for result in operation.results if result in uses}
                readers, statement.work = {(statement, axis): 1}, statement.work + 2 * value.size
                for result in operation.results:
                    record_reads(result, statement)
            for (statement, axis), count in readers.items():
                statement.work += math.ceil(min(count, 1) * _estimate_cost(operation))
                for operand, operand_axis, factor in _map_operand_uses(operation, axis):
                    uses[operand][statement, operand_axis] += count * factor
            for operand in operation.operands:
                depths[operand] = max(depths.get(operand, 0), depth + 1)
            for result in operation.results:
                uses.pop(result, None)
        outer_values = uses.keys() - block.arguments
        for value in list(uses):
            record_reads(value)
        return statements[::-1], outer_values


def schedule_function(function: Block, max_row_size: int) -> list[Statement]:
    """Return the function's statements. The last one of each block is empty, and reads the block's results.

    A row of up to `max_row_size` elements is unrolled, and so can stay in registers.
    """
    return _Scheduler(max_row_size).schedule_block(function)[0]
