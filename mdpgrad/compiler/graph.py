"""The compiler's dataflow graph, which has far fewer kinds of operation than StableHLO.

These operations are pure. Each element of their result can be computed on demand:

| Name | Operands | Element at `index` |
|---|---|---|
| `constant` | | that of `attributes["array"]` |
| `iota` | | `index[axis]` |
| `view` | source, offsets | the source's element at `attributes["axes"]`, one `Axis` for each of its axes |
| `reshape` | source | the source's element at the same flat index |
| `map` | arrays | the scalar region, applied to their elements |
| `reduce` | arrays, initial values | the scalar region, folded along `attributes["dimensions"]` |
| any other | arrays | the function of that name in `elementwise`, applied to their elements |

These write whole arrays:

| Name | Operands | Result |
|---|---|---|
| `empty` | | uninitialised memory |
| `update` | target, updates, offsets | the target, with the updates written at `attributes["axes"]` |
| `scatter` | target, updates, offsets, mask | the same, one update after another, combined by the scalar region |
| `cumulative` | array | the running fold of the scalar region along `attributes["axis"]` |
| `loop` | predicate, initial values | the carried values, after the region has run while the first of them was true |
"""

import contextlib
import dataclasses
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

type Shape = tuple[int, ...]
BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)
WRITING_OPERATIONS = ("empty", "update", "scatter", "cumulative", "loop")


class UnsupportedError(Exception):
    """The function has an operation, a type or an attribute that the compiler does not support."""


class KernelError(UnsupportedError):
    """A kernel of a supported function could not be compiled, loaded or launched, or gave a wrong result."""


class Axis(NamedTuple):
    """A coordinate as a function of an index: start + stride · index[source] + operands[offset][index]."""

    source: int | None = None
    start: int = 0
    stride: int = 1
    offset: int | None = None


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    shape: Shape
    dtype: np.dtype
    #: The operation whose result or region argument it is. It is None for an argument of the function.
    owner: "Operation | None" = None
    #: Whether it can differ between runs.
    is_varying: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def broadcast_scalar(self) -> "Value | None":
        """The one value that fills it, if it is a scalar or a view of one."""
        if not self.shape:
            return self
        is_view = self.owner is not None and self.owner.name == "view"
        return self.owner.operands[0].broadcast_scalar if self.owner is not None and is_view else None

    @property
    def unflattened(self) -> "Value":
        """The array that it is the `ravel` of, or else itself."""
        is_flat = len(self.shape) == 1 and self.owner is not None and self.owner.name == "reshape"
        return self.owner.operands[0] if self.owner is not None and is_flat else self

    @property
    def is_empty(self) -> bool:
        """Whether it is uninitialised memory."""
        return self.owner is not None and self.owner.name == "empty"


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    arguments: list[Value]
    operations: "list[Operation]" = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    name: str
    operands: list[Value]
    results: list[Value]
    attributes: dict[str, Any]
    region: Block | None = None


def walk_operations(block: Block) -> Iterator[Operation]:
    for operation in block.operations:
        yield operation
        if operation.region is not None:
            yield from walk_operations(operation.region)


def is_commutative(region: Block) -> bool:
    """Return whether the scalar region is one operation whose operands may be reordered and regrouped."""
    names, arguments = [x.name for x in region.operations], set(region.arguments)
    is_listed = names in (["add"], ["multiply"], ["maximum"], ["minimum"], ["and"], ["or"])
    return (
        is_listed and set(region.operations[0].operands) == arguments and region.results == region.operations[0].results
    )


def list_inputs(operation: Operation) -> list[Value]:
    """Return the operands, and the values from outside that the region reads."""
    if (region := operation.region) is None:
        return operation.operands
    local = {*region.arguments, *(x for inner in region.operations for x in inner.results)}
    used = [*(x for inner in region.operations for x in list_inputs(inner)), *region.results]
    return operation.operands + list(dict.fromkeys(x for x in used if x not in local))


class Builder:
    """Appends operations to a block, and reuses an equal pure operation that is already in scope."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self._known: ChainMap[Any, Value] = ChainMap()

    @contextlib.contextmanager
    def enter_region(self, arguments: list[Value]) -> Iterator[Block]:
        outer, self.block, self._known = self.block, Block(arguments), self._known.new_child()
        yield self.block
        self.block, self._known = outer, self._known.parents

    def append(
        self,
        name: str,
        operands: Sequence[Value],
        types: Sequence[tuple[Shape, np.dtype]],
        region: Block | None = None,
        **attributes: Any,
    ) -> list[Value]:
        operation = Operation(name, list(operands), [], attributes, region)
        operation.results = [Value(shape, dtype, operation) for shape, dtype in types]
        for argument in region.arguments if region else ():
            argument.owner = operation
        self.block.operations.append(operation)
        return operation.results

    def append_pure(
        self, name: str, operands: Sequence[Value], shape: Shape, dtype: np.dtype, **attributes: Any
    ) -> Value:
        key = (name, *operands, shape, dtype, *(x.tobytes() if name == "constant" else x for x in attributes.values()))
        if key not in self._known:
            (self._known[key],) = self.append(name, operands, [(shape, dtype)], **attributes)
        return self._known[key]

    def add_constant(self, array: Any, dtype: DTypeLike, shape: Shape | None = None) -> Value:
        """Return a constant. With `shape`, `array` is one number that fills it."""
        array = np.asarray(array, dtype)
        constant = self.append_pure("constant", [], array.shape, array.dtype, array=array)
        return constant if shape is None else self.broadcast(constant, shape)

    def add_iota(self, shape: Shape, axis: int, dtype: np.dtype = INDEX) -> Value:
        return self.append_pure("iota", [], shape, dtype, axis=axis)

    def add_view(self, source: Value, shape: Shape, axes: Sequence[Axis], offsets: Sequence[Value] = ()) -> Value:
        # An axis of length 1 always has the coordinate 0.
        axes = [x._replace(source=None) if x.source is not None and shape[x.source] == 1 else x for x in axes]
        if shape == source.shape and axes == [Axis(i if length != 1 else None) for i, length in enumerate(shape)]:
            return source
        return self.append_pure("view", [source, *offsets], shape, source.dtype, axes=tuple(axes))

    def broadcast(self, source: Value, shape: Shape, dimensions: Sequence[int] | None = None) -> Value:
        """Return `source` with `shape`, in which its axes are `dimensions`, by default the leading ones."""
        pairs = zip(range(len(source.shape)) if dimensions is None else dimensions, source.shape, strict=True)
        return self.add_view(source, shape, [Axis(axis if length != 1 else None) for axis, length in pairs])

    def reshape(self, source: Value, shape: Shape) -> Value:
        source = source.unflattened
        if (scalar := source.broadcast_scalar) is not None:
            return self.broadcast(scalar, shape)
        if [n for n in shape if n != 1] != [n for n in source.shape if n != 1]:
            return self.append_pure("reshape", [source], shape, source.dtype)
        axes = (axis for axis, length in enumerate(shape) if length != 1)
        return self.add_view(source, shape, [Axis(next(axes) if length != 1 else None) for length in source.shape])

    def apply(self, name: str, *operands: Value | float, dtype: np.dtype | None = None, **attributes: Any) -> Value:
        """Return an elementwise operation. Scalars broadcast, and numbers take the dtype of the last `Value`."""
        values = [x for x in operands if isinstance(x, Value)]
        shape, operand_dtype = max((x.shape for x in values), key=len), values[-1].dtype
        if name == "convert" and dtype == operand_dtype:
            return values[0]
        arrays = [x if isinstance(x, Value) else self.add_constant(x, operand_dtype) for x in operands]
        dtype = BOOL if name == "compare" else operand_dtype if dtype is None else dtype
        # The operation moves before a broadcast of all its operands, and before a `ravel`, which hides the rows.
        sources = [x.broadcast_scalar or x.unflattened for x in arrays]
        if len(shapes := {x.shape for x in sources} - {()}) <= 1 and shapes != {shape} and shape:
            result = self.apply(name, *sources, dtype=dtype, **attributes)
            return self.reshape(result, shape) if shapes else self.broadcast(result, shape)
        return self.append_pure(name, [self.broadcast(x, shape) for x in arrays], shape, dtype, **attributes)

    def add_reduction(self, name: str, source: Value, dimensions: Sequence[int]) -> Value:
        """Return the fold of `source` from 0 with the elementwise operation `name`."""
        with self.enter_region([Value((), source.dtype), Value((), source.dtype)]) as region:
            region.results = [self.apply(name, *region.arguments)]
        shape = tuple(length for axis, length in enumerate(source.shape) if axis not in dimensions)
        operands = [source, self.add_constant(0, source.dtype)]
        return self.append("reduce", operands, [(shape, source.dtype)], region, dimensions=tuple(dimensions))[0]
