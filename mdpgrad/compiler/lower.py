"""From scheduled statements to LLVM IR for the runs that execute together."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mdpgrad.compiler.allocation import BlockAllocator
from mdpgrad.compiler.elementwise import apply_elementwise, convert_register
from mdpgrad.compiler.emitter import Emitter, Index, Register, is_true_in_any_lane, select
from mdpgrad.compiler.graph import BOOL, Axis, Block, Operation, Shape, Value, is_commutative
from mdpgrad.compiler.memory import Arena, Buffer, create_constant_buffer
from mdpgrad.compiler.schedule import Statement

type Coordinates = tuple[Index, ...]
#: A long sum is this many interleaved sums, whose additions do not wait for one another.
_PARTIAL_SUM_COUNT = 4
_ELEMENT_COPY_COST = 8
_MAX_UNROLLED_SCATTER = 4


class Geometry(NamedTuple):
    """How the runs of a batch map to the hardware."""

    #: The runs that execute together: the lanes of a CPU's vector, or the runs of a GPU's thread block.
    run_count: int
    #: The threads that share each run's loops.
    group_size: int
    #: Up to this many elements, the inner axes of a loop are unrolled.
    max_row_size: int
    #: A loop of up to about this many instructions is unrolled entirely.
    max_unrolled_work: int


def _flatten(coordinates: Coordinates, shape: Shape) -> Index:
    flat = Index()
    for axis, coordinate in enumerate(coordinates):
        flat = flat.add_scaled(coordinate, math.prod(shape[axis + 1 :]))
    return flat


def _insert(coordinates: Coordinates, axis: int | None, coordinate: Index) -> Coordinates:
    return coordinates if axis is None else (*coordinates[:axis], coordinate, *coordinates[axis:])


def _remove(shape: Shape, axis: int | None) -> Shape:
    return shape if axis is None else shape[:axis] + shape[axis + 1 :]


class Lowering:
    """`group_rank` is the thread's index in its group, or None if each run has at most one thread."""

    def __init__(self, emitter: Emitter, geometry: Geometry, group_rank: Register | None) -> None:
        self._emitter, self._geometry, self._group_rank = emitter, geometry, group_rank
        #: Whether the runs of a block share their control flow, as with vector lanes or barriers.
        self.is_lockstep = group_rank is not None or emitter.lane_count > 1
        self.arena = Arena(
            emitter, geometry.run_count, geometry.max_row_size if group_rank is None else 1, self.is_lockstep
        )
        #: The values that are in memory. Any other is computed where it is read.
        self._buffers: dict[Value, Buffer] = {}
        #: The number of copies of the code that is being emitted.
        self._unroll_factor = 1
        #: The accesses to shared memory since the last barrier.
        self._unsynchronized: set[tuple[range, bool]] = set()

    # Elements of pure values

    def _read(self, value: Value, coordinates: Coordinates) -> Register:
        """Return an element, which is computed once, in the outermost loop on whose counter it depends."""
        depth, owner = max([x.depth for x in coordinates], default=0), value.owner
        if owner is not None and owner.name == "constant" and not any(x.terms for x in coordinates):
            return self._emitter.create_constant(
                owner.attributes["array"][tuple(x.constant for x in coordinates)], value.dtype
            )
        if value in self._buffers or owner is None or owner.name == "constant":
            load = functools.partial(self._get_buffer(value).load, _flatten(coordinates, value.shape))
            return self._emitter.memoize((value, coordinates), depth, load)
        elements = self._emitter.memoize((owner, coordinates), depth, lambda: self._compute(owner, coordinates))
        return elements[owner.results.index(value)]

    def _get_buffer(self, value: Value) -> Buffer:
        if value not in self._buffers and value.owner is not None:
            self._buffers[value] = create_constant_buffer(self._emitter, value.owner.attributes["array"])
        return self._buffers[value]

    def _map_coordinates(self, operation: Operation, coordinates: Coordinates) -> Coordinates:
        def map_axis(axis: Axis) -> Index:
            index = Index(axis.start)
            index = index if axis.source is None else index.add_scaled(coordinates[axis.source], axis.stride)
            if axis.offset is None:
                return index
            return index.add_scaled(Index.from_register(self._read(operation.operands[axis.offset], coordinates)))

        return tuple(map(map_axis, operation.attributes["axes"]))

    def _compute(self, operation: Operation, coordinates: Coordinates) -> list[Register]:
        result, operands = operation.results[0], operation.operands
        match operation.name:
            case "view":
                return [self._read(operands[0], self._map_coordinates(operation, coordinates))]
            case "reshape":
                return [self._get_buffer(operands[0]).load(_flatten(coordinates, result.shape))]
            case "iota":
                return [
                    convert_register(
                        self._emitter.evaluate_index(coordinates[operation.attributes["axis"]]), result.dtype
                    )
                ]
            case "reduce":
                return self._reduce(operation, coordinates)
        elements = [self._read(x, coordinates) for x in operands]
        if operation.name == "map":
            return self._apply_region(operation, elements)
        return [apply_elementwise(operation.name, elements, result.dtype, operation.attributes)]

    def _apply_region(self, operation: Operation, arguments: Sequence[Register]) -> list[Register]:
        assert operation.region is not None
        local = dict(zip(operation.region.arguments, arguments, strict=True))

        def read_scalar(value: Value) -> Register:
            return local[value] if value in local else self._read(value, ())

        for inner in operation.region.operations:
            if inner.name != "constant":
                (result,), elements = inner.results, list(map(read_scalar, inner.operands))
                local[result] = apply_elementwise(inner.name, elements, result.dtype, inner.attributes)
        return list(map(read_scalar, operation.region.results))

    def _reduce(self, operation: Operation, coordinates: Coordinates) -> list[Register]:
        """Fold in an order that depends only on the shape."""
        is_reorderable = operation.region is not None and is_commutative(operation.region)
        emitter, count, dimensions = self._emitter, len(operation.results), operation.attributes["dimensions"]
        arrays, has_vector_index = operation.operands[:count], any(x.is_vector for i in coordinates for x, _ in i.terms)
        is_vector = has_vector_index or (operation.results[0].is_varying and emitter.lane_count > 1)
        shape = tuple(arrays[0].shape[axis] for axis in dimensions)

        def read_terms(reduced: Coordinates) -> list[Register]:
            full = coordinates
            for axis, coordinate in zip(dimensions, reduced, strict=True):
                full = _insert(full, axis, coordinate)
            return [self._read(x, full) for x in arrays]

        def combine_terms(left: Sequence[Register], right: Sequence[Register]) -> list[Register]:
            return self._apply_region(operation, [*left, *right])

        def fold_terms(totals: Sequence[Register], outer: Coordinates) -> list[Register]:
            remaining = shape[len(outer) :]
            if self._can_unroll(math.prod(remaining)):
                for inner in self._unroll(remaining):
                    totals = combine_terms(totals, read_terms((*outer, *inner)))
                return list(totals)
            totals = [emitter.splat(x, is_vector) for x in totals]
            if (
                len(remaining) > 1
                or not is_reorderable
                or remaining[0] <= _PARTIAL_SUM_COUNT
                or not self._can_unroll(3 * _PARTIAL_SUM_COUNT, math.inf)
            ):
                return emitter.emit_for(remaining[0], lambda i, *carried: fold_terms(carried, (*outer, i)), totals)

            def add_terms(start: Index, *partial_sums: Register) -> list[Register]:
                terms = (read_terms((*outer, k.add_scaled(start))) for (k,) in self._unroll((len(partial_sums),), 3))
                return [combine_terms([x], term)[0] for x, term in zip(partial_sums, terms, strict=True)]

            first = [
                emitter.splat(read_terms((*outer, *k))[0], is_vector) for k in self._unroll((_PARTIAL_SUM_COUNT,), 3)
            ]
            start, stop = (
                emitter.evaluate_index(Index(_PARTIAL_SUM_COUNT)),
                remaining[0] - remaining[0] % _PARTIAL_SUM_COUNT,
            )
            partial_sums = emitter.emit_for(stop, add_terms, first, start, _PARTIAL_SUM_COUNT)
            tail = remaining[0] - stop
            partial_sums[:tail] = add_terms(Index(stop), *partial_sums[:tail])
            return functools.reduce(combine_terms, ([x] for x in partial_sums), totals)

        return fold_terms([self._read(x, ()) for x in operation.operands[count:]], ())

    # Loops

    def _can_unroll(self, size: int, max_size: float | None = None) -> bool:
        """Nested loops multiply the code, so their product has a limit too."""
        max_row_size = self._geometry.max_row_size
        return size <= 1 or (size <= (max_size or max_row_size) and size * self._unroll_factor <= max_row_size**2)

    def _unroll(self, shape: Shape, copy_count: int = 1) -> Iterator[Coordinates]:
        """Yield each index of `shape`, for a body of which the caller emits `copy_count` such sequences."""
        outer_factor, self._unroll_factor = self._unroll_factor, self._unroll_factor * math.prod(shape) * copy_count
        yield from itertools.product(*([Index(i) for i in range(length)] for length in shape))
        self._unroll_factor = outer_factor

    def _iterate(
        self,
        shape: Shape,
        body: Callable[[Coordinates], object],
        outer: Coordinates = (),
        max_unrolled_size: int | None = None,
    ) -> None:
        """Call `body` for each index of `shape`, in one thread and in order."""
        if self._can_unroll(math.prod(shape), max_unrolled_size):
            for inner in self._unroll(shape):
                body((*outer, *inner))
        elif shape[0] == 1:
            self._iterate(shape[1:], body, (*outer, Index()), max_unrolled_size)
        else:
            self._emitter.emit_for(shape[0], lambda i: self._iterate(shape[1:], body, (*outer, i), max_unrolled_size))

    def _distribute(self, extent: int, work: int, body: Callable[[Index], None]) -> None:
        """Call `body` for each of `extent` independent rows, which the threads of a group divide among them."""
        if self._group_rank is not None:
            self._emitter.emit_for(extent, body, start=self._group_rank, step=self._geometry.group_size)
        elif extent > 1 and work > self._geometry.max_unrolled_work:
            self._emitter.emit_for(extent, body)
        else:
            for row in range(extent):
                body(Index(row))

    def _write_elements(self, target: Buffer, shape: Shape, body: Callable[[Coordinates], object]) -> None:
        """Call `body` for each index of `shape`. Every thread of a group writes its own copy of a private `target`."""
        if not target.shared_bytes or not shape:
            with self._restrict_to_owner(target, Index()):
                return self._iterate(shape, body)
        axis = shape.index(max(shape))
        self._distribute(
            shape[axis],
            _ELEMENT_COPY_COST * math.prod(shape),
            lambda i: self._iterate(_remove(shape, axis), lambda x: body(_insert(x, axis, i))),
        )

    # Statements

    def synchronize(self) -> None:
        """Emit a barrier if any thread may still access shared memory."""
        if self._unsynchronized:
            self._emitter.lines.append("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")
            self._unsynchronized = set()

    @contextlib.contextmanager
    def _enter_statement(self) -> Iterator[None]:
        """A statement waits for the earlier ones if they access the same shared bytes and either writes them."""
        emitter = self._emitter
        emitter.accesses.clear()
        with emitter.enter_scope(is_opaque=True):
            yield
            accesses = {x for x in emitter.accesses if x[0] and self._group_rank is not None}
            lines, emitter.lines[:] = list(emitter.lines), []
            for (x, writes_x), (y, writes_y) in itertools.product(accesses, self._unsynchronized):
                if (writes_x or writes_y) and x.start < y.stop and y.start < x.stop:
                    self.synchronize()
            emitter.lines.extend(lines)
        self._unsynchronized = self._unsynchronized | accesses

    def _copy(self, source: Value, target: Buffer) -> Buffer:
        with self._enter_statement():
            self._write_elements(
                target, source.shape, lambda x: target.store(_flatten(x, source.shape), self._read(source, x))
            )
        return target

    def copy_to_arena(self, argument: Value, source: Buffer) -> Buffer:
        """Return a permanent copy of a varying argument."""
        self._buffers[argument] = source
        return self._copy(argument, self.arena.allocate(argument)) if argument.is_varying else source

    def _emit_fused_loop(self, statement: Statement, targets: dict[Value, Buffer]) -> None:
        """The outputs come from the statement's inputs alone, and a short row is stored after all reads of that row."""

        def emit_row(row: Index) -> None:
            stores: list[Callable[[], None]] = []

            def compute_element(value: Value, axis: int | None, inner: Coordinates) -> None:
                coordinates = _insert(inner, axis, row)
                element = self._read(value, coordinates)
                store = functools.partial(targets[value].store, _flatten(coordinates, value.shape), element)
                stores.append(store) if targets[value] in overwritten else store()

            for value, axis in reversed(statement.outputs.items()):
                self._iterate(_remove(value.shape, axis), functools.partial(compute_element, value, axis))
            for store in stores:
                store()

        overwritten = {self._buffers.get(x) for x in statement.reads}
        with self._enter_statement():
            if None in statement.outputs.values():
                emit_row(Index())
            else:
                self._distribute(statement.extent, statement.work, emit_row)

    def _emit_update(self, operation: Operation, target: Buffer) -> None:
        updates, shape = operation.operands[1], operation.results[0].shape

        def write_element(coordinates: Coordinates) -> None:
            index = _flatten(self._map_coordinates(operation, coordinates), shape)
            target.store(index, self._read(updates, coordinates))

        def combine_terms(coordinates: Coordinates) -> None:
            index = _flatten(self._map_coordinates(operation, coordinates), shape)
            # Each element has one thread that applies all its updates, in order.
            with self._restrict_to_owner(target, index):
                old = target.load(index)
                (new,) = self._apply_region(operation, [old, self._read(updates, coordinates)])
                target.store(index, select(self._read(operation.operands[-1], coordinates), new, old))

        with self._enter_statement():
            if operation.name == "update":
                self._write_elements(target, updates.shape, write_element)
            else:
                self._iterate(updates.shape, combine_terms, max_unrolled_size=_MAX_UNROLLED_SCATTER)

    def _restrict_to_owner(self, target: Buffer, index: Index) -> contextlib.AbstractContextManager:
        """Return a context whose code runs only in the one thread of the group that owns this element."""
        if self._group_rank is None or not target.shared_bytes:
            return contextlib.nullcontext()
        owner = self._emitter.evaluate_index(index).bitcast("uint32") % self._geometry.group_size
        return self._emitter.branch_if(self._group_rank.equals(owner.bitcast("int32")))

    def _emit_cumulative(self, operation: Operation, target: Buffer) -> None:
        shape, axis = operation.results[0].shape, operation.attributes["axis"]
        first, step = (shape[axis] - 1, -1) if operation.attributes["is_reversed"] else (0, 1)

        def accumulate_element(others: Coordinates, position: Coordinates) -> None:
            previous, current = (
                _flatten(_insert(others, axis, Index(first + k * step).add_scaled(position[0], step)), shape)
                for k in (0, 1)
            )
            target.store(current, self._apply_region(operation, [target.load(previous), target.load(current)])[0])

        with self._enter_statement():
            self._write_elements(
                target,
                _remove(shape, axis),
                lambda x: self._iterate((shape[axis] - 1,), functools.partial(accumulate_element, x)),
            )

    def _emit_loop(self, statement: Statement, carried: list[Buffer]) -> None:
        operation, emitter = statement.operation, self._emitter
        assert operation is not None and operation.region is not None
        region = operation.region
        is_varying_in_group = self._group_rank is not None and operation.results[0].is_varying

        def should_continue() -> Register:
            with emitter.enter_scope(is_opaque=True):
                predicate = carried[0].load(Index())
            if is_varying_in_group:
                return emitter.call("llvm.nvvm.barrier.cta.red.or.aligned.all", ["i32 0", predicate], BOOL)
            return is_true_in_any_lane(predicate)

        def emit_iteration() -> list[Register]:
            self.lower_block(region, statement.body, carried, carried)
            self._unsynchronized = set() if is_varying_in_group else self._unsynchronized
            self.synchronize()
            return []

        if is_varying_in_group:  # the vote is a barrier
            self._unsynchronized = set()
        elif not operation.attributes["is_branch"]:
            self.synchronize()
        before = self._unsynchronized
        emitter.emit_while([], should_continue, emit_iteration)
        self._unsynchronized = before

    def lower_block(
        self, block: Block, statements: list[Statement], arguments: list[Buffer], results: list[Buffer]
    ) -> None:
        """Emit a block that reads its arguments from the buffers `arguments`, and leaves its results in `results`."""
        self._buffers |= zip(block.arguments, arguments, strict=True)
        allocator = BlockAllocator(self.arena, block, statements, arguments, results)
        for statement in statements[:-1]:
            if (operation := statement.operation) is None:
                targets = {x: allocator.acquire(x, statement, self._geometry.max_row_size) for x in statement.outputs}
                self._emit_fused_loop(statement, targets)
            else:
                targets = {}
                for result, operand in zip(operation.results, [*operation.operands, None], strict=False):
                    if (target := allocator.reuse_operand_buffer(operand, result, statement)) is None:
                        target = allocator.acquire(result, statement, 0)
                        if operand is not None and not operand.is_empty:
                            self._copy(operand, target)
                    targets[result] = target
                if operation.name == "loop":
                    self._emit_loop(statement, list(targets.values()))
                elif operation.name == "cumulative":
                    self._emit_cumulative(operation, *targets.values())
                elif operation.name != "empty":
                    self._emit_update(operation, *targets.values())
            self._buffers |= targets
            allocator.release_dead_values(statement)
        self._move_results(block.results, results)
        allocator.release_dead_values(statements[-1])

    def _move_results(self, values: list[Value], targets: list[Buffer]) -> None:
        moves, temporaries = [], []
        for value, target in zip(values, targets, strict=True):
            if (source := self._buffers.get(value)) is target:
                continue
            if source in targets:  # another result will overwrite it
                temporaries.append(self._copy(value, self.arena.allocate(value)))
                self._buffers[value := dataclasses.replace(value, owner=None)] = temporaries[-1]
            moves.append((value, target))
        for value, target in moves:
            self._copy(value, target)
        for buffer in temporaries:
            self.arena.release(buffer)
