"""From StableHLO to the graph. Calls are inlined, and anything that is not listed here is unsupported."""

import functools
import math
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import passmanager
from jax.extend.mlir.dialects import stablehlo

from mdpgrad.compiler.elementwise import OPERAND_KINDS
from mdpgrad.compiler.graph import BOOL, INDEX, Axis, Block, Builder, Shape, UnsupportedError, Value, is_commutative

_DTYPES = {"i1": BOOL, "f32": np.dtype("float32"), "f64": np.dtype("float64")}
_DTYPES |= {f"{sign}i{bits}": np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}
#: The attributes that are either applied or are hints that cannot change a result.
_KNOWN_ATTRIBUTES = {
    *("value", "iota_dimension", "dimension", "dimensions", "broadcast_dimensions", "permutation", "callee"),
    *("start_indices", "limit_indices", "strides", "edge_padding_low", "edge_padding_high", "interior_padding"),
    *("slice_sizes", "dimension_numbers", "scatter_dimension_numbers", "indices_are_sorted", "unique_indices"),
    *("padding", "window_dimensions", "window_strides", "window_dilations", "base_dilations", "is_stable"),
    *("comparison_direction", "compare_type", "exponent_bits", "mantissa_bits", "result_accuracy"),
    *("dot_dimension_numbers", "precision_config", "call_target_name", "has_side_effect", "sharding"),
}
#: Sorting compares every two elements.
_MAX_SORT_LENGTH = 256
_MAX_ELEMENT_COUNT = 2**30


def _get_type(value: Any) -> tuple[Shape, np.dtype]:
    kind = value.type
    if (dtype := _DTYPES.get(str(getattr(kind, "element_type", None)))) is None:
        raise UnsupportedError(f"the type {kind}")
    if math.prod(shape := tuple(kind.shape)) > _MAX_ELEMENT_COUNT:
        raise UnsupportedError(f"an array of type {kind}")
    return shape, dtype


def _list_types(values: Sequence[Value]) -> list[tuple[Shape, np.dtype]]:
    return [(x.shape, x.dtype) for x in values]


def _get_enum(operation: Any, name: str) -> str:
    return str(operation.attributes[name]).rstrip(">").split()[-1] if name in operation.attributes else ""


def _can_repeat_initial_value(region: Block, initial: Value) -> bool:
    """Return whether a fold is the same in any order, and however often it applies its `initial` value."""
    if not is_commutative(region):
        return False
    name = region.operations[0].name
    number = initial.owner.attributes.get("array") if initial.owner else None
    return name not in ("add", "multiply") or bool(number == (name == "multiply"))


class _Parser(Builder):
    """Each `_parse_<name>` takes a StableHLO operation of that name and its operands, and returns its results."""

    def __init__(self, module: Any) -> None:
        self._functions = {x.name.value: x.entry_block for x in module.body.operations if hasattr(x, "entry_block")}
        self._values: ChainMap[Any, Value] = ChainMap()
        main = self._functions["main"]
        super().__init__(Block([Value(*_get_type(x)) for x in main.arguments]))
        self.block.results = self._inline(main, self.block.arguments)

    def _inline(self, block: Any, arguments: Sequence[Value]) -> list[Value]:
        """Append the operations of a StableHLO block, and return its results."""
        self._values = values = self._values.new_child(dict(zip(block.arguments, arguments, strict=True)))
        *operations, terminator = (x.operation for x in block.operations)
        for operation in operations:
            results = self._parse_operation(operation, [values[x] for x in operation.operands])
            values.update(zip(operation.results, results, strict=True))
        self._values = values.parents
        return [values[x] for x in terminator.operands]

    def _parse_operation(self, operation: Any, operands: list[Value]) -> list[Value]:
        dialect, _, name = operation.name.partition(".")
        if name == "custom_call" and (target := operation.attributes["call_target_name"].value) != "AllocateBuffer":
            raise UnsupportedError(f"the custom call {target}")
        if dialect not in ("stablehlo", "func", "sdy") or not (
            name in OPERAND_KINDS or hasattr(self, f"_parse_{name}")
        ):
            raise UnsupportedError(f"the operation {operation.name}")
        if unknown := set(operation.attributes) - _KNOWN_ATTRIBUTES:
            raise UnsupportedError(f"the attribute {min(unknown)} of {operation.name}")
        types = list(map(_get_type, operation.results))
        if all(0 in shape for shape, _ in types):
            return [self.add_constant(0, dtype, shape) for shape, dtype in types]
        if name in OPERAND_KINDS:
            return [self._apply_elementwise(operation, name, operands, types[0][1])]
        results = getattr(self, f"_parse_{name}")(operation, *operands)
        return results if isinstance(results, list) else [results]

    def _apply_elementwise(self, operation: Any, name: str, operands: list[Value], dtype: np.dtype) -> Value:
        attributes: dict[str, Any] = {}
        if operands[-1].dtype.kind not in OPERAND_KINDS[name]:
            raise UnsupportedError(f"{operation.name} of {operands[-1].dtype}")
        if name == "bitcast_convert" and dtype.itemsize != operands[0].dtype.itemsize:
            raise UnsupportedError(f"{operation.name} from {operands[0].dtype} to {dtype}")
        if name == "compare":
            attributes["direction"] = _get_enum(operation, "comparison_direction")
            attributes["is_total_order"] = _get_enum(operation, "compare_type") == "TOTALORDER"
        elif name == "reduce_precision":
            attributes = {x: operation.attributes[x].value for x in ("exponent_bits", "mantissa_bits")}
        return self.apply(name, *operands, dtype=dtype, **attributes)

    def _build_scalar_region(self, operation: Any) -> Block:
        block = operation.regions[0].blocks[0]
        with self.enter_region([Value(*_get_type(x)) for x in block.arguments]) as region:
            region.results = self._inline(block, region.arguments)
        if other := {x.name for x in region.operations if x.results[0].shape or x.name not in OPERAND_KINDS} - {
            "constant"
        }:
            raise UnsupportedError(f"{min(other)} inside {operation.name}")
        return region

    def _parse_call(self, operation: Any, *operands: Value) -> list[Value]:
        return self._inline(self._functions[operation.attributes["callee"].value], operands)

    def _parse_custom_call(self, operation: Any) -> list[Value]:
        """The target is AllocateBuffer, which `lax.empty` lowers to."""
        return self.append("empty", [], [_get_type(operation.result)])

    def _parse_optimization_barrier(self, operation: Any, *operands: Value) -> list[Value]:
        return list(operands)

    def _parse_sharding_constraint(self, operation: Any, x: Value) -> Value:
        """JAX adds one to each random key. A kernel runs on one device."""
        return x

    def _parse_constant(self, operation: Any) -> Value:
        (shape, dtype), attribute = _get_type(operation.result), operation.attributes["value"]
        if dtype == BOOL:  # Booleans do not support the buffer protocol
            array = np.array([attribute.get_splat_value().value] if attribute.is_splat else list(attribute))
        else:
            array = np.asarray(attribute)
        return self.add_constant(
            *((array.flat[0], dtype, shape) if attribute.is_splat else (array.reshape(shape), dtype))
        )

    def _parse_get_dimension_size(self, operation: Any, x: Value) -> Value:
        return self.add_constant(x.shape[operation.attributes["dimension"].value], INDEX)

    def _parse_iota(self, operation: Any) -> Value:
        shape, dtype = _get_type(operation.result)
        return self.add_iota(shape, operation.attributes["iota_dimension"].value, dtype)

    def _parse_broadcast_in_dim(self, operation: Any, x: Value) -> Value:
        return self.broadcast(x, _get_type(operation.result)[0], list(operation.attributes["broadcast_dimensions"]))

    def _parse_transpose(self, operation: Any, x: Value) -> Value:
        inverse = np.argsort(list(operation.attributes["permutation"])).tolist()
        return self.broadcast(x, _get_type(operation.result)[0], inverse)

    def _parse_slice(self, operation: Any, x: Value) -> Value:
        axes = map(Axis, range(len(x.shape)), operation.attributes["start_indices"], operation.attributes["strides"])
        return self.add_view(x, _get_type(operation.result)[0], list(axes))

    def _parse_reverse(self, operation: Any, x: Value) -> Value:
        reversed_axes = list(operation.attributes["dimensions"])
        axes = [Axis(i, length - 1, -1) if i in reversed_axes else Axis(i) for i, length in enumerate(x.shape)]
        return self.add_view(x, x.shape, axes)

    def _parse_reshape(self, operation: Any, x: Value) -> Value:
        return self.reshape(x, _get_type(operation.result)[0])

    def _clamp_start(self, start: Value, limit: int) -> Value:
        """Return min(max(start, 0), limit) as an index."""
        start = self.apply("maximum", start, 0) if start.dtype.kind == "i" else start
        return self.apply("convert", self.apply("minimum", start, min(limit, np.iinfo(start.dtype).max)), dtype=INDEX)

    def _map_window(
        self, array: Value, window: Shape, starts: Sequence[Value], first_operand: int
    ) -> tuple[list[Axis], list[Value]]:
        """Return the axes and offsets of a window of `array` at `starts`, which are clamped so that it fits."""
        axes: list[Axis] = []
        offsets: list[Value] = []
        for axis, (start, length, window_length) in enumerate(zip(starts, array.shape, window, strict=True)):
            axes.append(Axis(axis, offset=first_operand + len(offsets) if window_length < length else None))
            if window_length < length:
                offsets.append(self.broadcast(self._clamp_start(start, length - window_length), window))
        return axes, offsets

    def _parse_dynamic_slice(self, operation: Any, x: Value, *starts: Value) -> Value:
        shape = _get_type(operation.result)[0]
        return self.add_view(x, shape, *self._map_window(x, shape, starts, 1))

    def _add_update(self, target: Value, updates: Value, axes: Sequence[Axis], offsets: Sequence[Value] = ()) -> Value:
        return self.append("update", [target, updates, *offsets], _list_types([target]), axes=tuple(axes))[0]

    def _parse_dynamic_update_slice(self, operation: Any, target: Value, updates: Value, *starts: Value) -> Value:
        return self._add_update(target, updates, *self._map_window(target, updates.shape, starts, 2))

    def _parse_concatenate(self, operation: Any, *parts: Value) -> Value:
        (result,), start = self.append("empty", [], [_get_type(operation.result)]), 0
        axis = operation.attributes["dimension"].value
        for part in parts:
            result = self._add_update(result, part, [Axis(i, start * (i == axis)) for i in range(len(part.shape))])
            start += part.shape[axis]
        return result

    def _parse_pad(self, operation: Any, x: Value, fill: Value) -> Value:
        shape, attributes = _get_type(operation.result)[0], operation.attributes
        cropped_shape, read_axes, write_axes = [], [], []
        for axis, (low, gap) in enumerate(
            zip(attributes["edge_padding_low"], attributes["interior_padding"], strict=True)
        ):
            # Negative padding drops elements.
            kept = [i for i in range(x.shape[axis]) if 0 <= low + i * (gap + 1) < shape[axis]]
            first = kept[0] if kept else 0
            cropped_shape.append(len(kept))
            read_axes.append(Axis(axis, first))
            write_axes.append(Axis(axis, low + first * (gap + 1), gap + 1))
        return self._add_update(
            self.broadcast(fill, shape), self.add_view(x, tuple(cropped_shape), read_axes), write_axes
        )

    def _map_indexed_windows(
        self, array: Value, indices: Value, shape: Shape, numbers: Sequence[Any], first_operand: int
    ) -> tuple[list[Axis], list[Value], Value]:
        """Return the axes and offsets of a gather or a scatter, and whether each window is inside `array`."""
        window_axes, collapsed_axes, indexed_axes, batch_axes, index_batch_axes, vector_axis = numbers
        outer_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
        windows = iter(window_axes)
        axes = [Axis(None if i in (*collapsed_axes, *batch_axes) else next(windows)) for i in range(len(array.shape))]
        for axis, index_axis in zip(batch_axes, index_batch_axes, strict=True):
            axes[axis] = Axis(outer_axes[index_axis - (index_axis > vector_axis)])
        outer_shape = tuple(shape[axis] for axis in outer_axes)
        offsets: list[Value] = []
        is_inside = self.add_constant(True, BOOL, outer_shape)
        for component, axis in enumerate(indexed_axes):
            index_axes = list(map(Axis, range(len(outer_shape))))
            index_axes[vector_axis:vector_axis] = [Axis(None, component)] * (vector_axis < len(indices.shape))
            start, source = self.add_view(indices, outer_shape, index_axes), axes[axis].source
            clamped = self._clamp_start(start, array.shape[axis] - (1 if source is None else shape[source]))
            is_unchanged = self.apply(
                "compare", self.apply("convert", clamped, dtype=start.dtype), start, direction="EQ"
            )
            is_inside = self.apply("and", is_inside, is_unchanged)
            axes[axis] = axes[axis]._replace(offset=first_operand + len(offsets))
            offsets.append(self.broadcast(clamped, shape, outer_axes))
        return axes, offsets, self.broadcast(is_inside, shape, outer_axes)

    def _parse_gather(self, operation: Any, x: Value, indices: Value) -> Value:
        n, shape = (
            stablehlo.GatherDimensionNumbers(operation.attributes["dimension_numbers"]),
            _get_type(operation.result)[0],
        )
        numbers: list = [n.offset_dims, n.collapsed_slice_dims, n.start_index_map]
        numbers += [n.operand_batching_dims, n.start_indices_batching_dims, n.index_vector_dim]
        if not x.size:
            raise UnsupportedError("a gather from an empty array")
        return self.add_view(x, shape, *self._map_indexed_windows(x, indices, shape, numbers, 1)[:2])

    def _parse_scatter(self, operation: Any, *operands: Value) -> Value:
        if len(operands) != 3:
            raise UnsupportedError("a scatter into several arrays")
        target, indices, updates = operands
        n = stablehlo.ScatterDimensionNumbers(operation.attributes["scatter_dimension_numbers"])
        numbers: list = [n.update_window_dims, n.inserted_window_dims, n.scattered_dims_to_operand_dims]
        numbers += [n.input_batching_dims, n.scatter_indices_batching_dims, n.index_vector_dim]
        axes, offsets, is_inside = self._map_indexed_windows(target, indices, updates.shape, numbers, 2)
        region, types = self._build_scalar_region(operation), _list_types([target])
        return self.append("scatter", [target, updates, *offsets, is_inside], types, region, axes=tuple(axes))[0]

    def _parse_reduce(self, operation: Any, *operands: Value) -> list[Value]:
        types, dimensions = list(map(_get_type, operation.results)), tuple(sorted(operation.attributes["dimensions"]))
        if [dtype for _, dtype in types] * 2 != [x.dtype for x in operands]:
            raise UnsupportedError("a reduction that changes the dtype")
        region, source = self._build_scalar_region(operation), operands[0].unflattened
        if not types[0][0] and len(source.shape) > 1 and _can_repeat_initial_value(region, operands[-1]):
            # The rows are reduced first, in the loop that computes them, and in parallel on a GPU.
            axis = source.shape.index(max(source.shape))
            inner, row_types = (
                tuple(i for i in range(len(source.shape)) if i != axis),
                [((source.shape[axis],), source.dtype)],
            )
            rows = self.append(
                "reduce", [source, operands[1]], row_types, self._build_scalar_region(operation), dimensions=inner
            )
            operands, dimensions = (*rows, operands[1]), (0,)
        return self.append("reduce", operands, types, region, dimensions=dimensions)

    def _parse_dot_general(self, operation: Any, *factors: Value) -> Value:
        """Σ over the contracted axes of the product of both factors, which are broadcast to all axes."""
        n = stablehlo.DotDimensionNumbers(operation.attributes["dot_dimension_numbers"])
        batch = (n.lhs_batching_dimensions, n.rhs_batching_dimensions)
        contracted = (n.lhs_contracting_dimensions, n.rhs_contracting_dimensions)
        result_shape, dtype = _get_type(operation.result)
        if dtype == BOOL:
            raise UnsupportedError(f"{operation.name} of bool")
        shape = (*result_shape, *(factors[0].shape[axis] for axis in contracted[0]))
        free_axes, terms = iter(range(len(batch[0]), len(result_shape))), []
        for factor, batch_axes, contracted_axes in zip(factors, batch, contracted, strict=True):
            axes = {x: i for i, x in enumerate(batch_axes)} | {
                x: len(result_shape) + i for i, x in enumerate(contracted_axes)
            }
            dimensions = [axes[axis] if axis in axes else next(free_axes) for axis in range(len(factor.shape))]
            terms.append(self.broadcast(self.apply("convert", factor, dtype=dtype), shape, dimensions))
        return self.add_reduction("add", self.apply("multiply", *terms), range(len(result_shape), len(shape)))

    def _parse_reduce_window(self, operation: Any, *operands: Value) -> Value:
        """Only the form in which JAX writes `cumsum` and its relatives."""
        x, attributes = operands[0], {name: operation.attributes[name] for name in operation.attributes}
        window = list(attributes["window_dimensions"])
        padding = np.broadcast_to(attributes.get("padding", 0), (len(window), 2))
        axis = int(np.argmax(window))
        steps = {
            n
            for name in ("window_strides", "window_dilations", "base_dilations")
            if name in attributes
            for n in attributes[name]
        }
        is_cumulative = math.prod(window) == x.shape[axis] == np.abs(padding).sum() + 1 == padding[axis].max() + 1
        region = self._build_scalar_region(operation)
        if steps - {1} or not is_cumulative or not _can_repeat_initial_value(region, operands[-1]):
            raise UnsupportedError(f"{operation.name} other than a cumulative sum, product, maximum or minimum")
        x = self.apply(region.operations[0].name, x, operands[1])
        return self.append("cumulative", [x], _list_types([x]), region, axis=axis, is_reversed=bool(padding[axis, 1]))[
            0
        ]

    def _parse_sort(self, operation: Any, *arrays: Value) -> list[Value]:
        """A stable sort without branches. Element i goes to the index Σ_j [x_j < x_i, or j < i and not x_i < x_j]."""
        shape = arrays[0].shape
        axis, last = operation.attributes["dimension"].value % len(shape), len(shape)
        if shape[axis] > _MAX_SORT_LENGTH:
            raise UnsupportedError(f"a sort of {shape[axis]} elements, which is more than {_MAX_SORT_LENGTH}")
        pairs = (*shape, shape[axis])
        along_j = functools.partial(
            self.broadcast, shape=pairs, dimensions=[last if i == axis else i for i in range(last)]
        )
        along_i = functools.partial(self.broadcast, shape=pairs)

        def apply_comparator(*sides: Any) -> Value:
            operands = [side(x) for x in arrays for side in sides]
            return self.append("map", operands, [(pairs, BOOL)], self._build_scalar_region(operation))[0]

        i, j = self.add_iota(pairs, axis), self.add_iota(pairs, last)
        is_earlier = self.apply("compare", j, i, direction="LT")
        precedes = self.apply(
            "select",
            is_earlier,
            self.apply("not", apply_comparator(along_i, along_j)),
            apply_comparator(along_j, along_i),
        )
        rank = self.add_reduction("add", self.apply("convert", precedes, dtype=INDEX), [last])
        is_source, results = self.apply("compare", along_j(rank), i, direction="EQ"), []
        for x in arrays:
            bits = (
                x if x.dtype.kind != "f" else self.apply("bitcast_convert", x, dtype=np.dtype(f"u{x.dtype.itemsize}"))
            )
            bits = self.add_reduction("or", self.apply("select", is_source, along_j(bits), 0), [last])
            results.append(bits if x.dtype.kind != "f" else self.apply("bitcast_convert", bits, dtype=x.dtype))
        return results

    def _add_loop(self, initial: list[Value], region: Block, is_branch: bool = False) -> list[Value]:
        return self.append("loop", initial, _list_types(initial), region, is_branch=is_branch)[1:]

    def _parse_while(self, operation: Any, *initial: Value) -> list[Value]:
        """Values that the body returns unchanged are not carried."""
        condition, body = (region.blocks[0] for region in operation.regions)
        returned = list(body.operations[len(body.operations) - 1].operands)
        carried = [i for i, argument in enumerate(body.arguments) if returned[i] != argument]

        def merge_carried(values: Sequence[Value]) -> list[Value]:
            changed = dict(zip(carried, values, strict=True))
            return [changed.get(i, x) for i, x in enumerate(initial)]

        operands = [*self._inline(condition, initial), *(initial[i] for i in carried)]
        with self.enter_region([Value(x.shape, x.dtype) for x in operands]) as region:
            results = self._inline(body, merge_carried(region.arguments[1:]))
            region.results = [*self._inline(condition, results), *(results[i] for i in carried)]
        return merge_carried(self._add_loop(operands, region))

    def _parse_case(self, operation: Any, index: Value) -> list[Value]:
        """Each branch is a loop that runs at most once. A branch without operations gives the initial values."""
        branches = dict(enumerate(region.blocks[0] for region in operation.regions))
        last, unsigned = len(branches) - 1, self.apply("convert", index, dtype=np.dtype(np.uint32))
        if trivial := [number for number, branch in branches.items() if len(branch.operations) == 1]:
            results = self._inline(branches.pop(trivial[0]), [])
        else:
            results = [self.append("empty", [], [_get_type(x)])[0] for x in operation.results]
        for number, branch in branches.items():
            operands = [self.apply("compare", unsigned, number, direction="GE" if number == last else "EQ"), *results]
            with self.enter_region([Value(x.shape, x.dtype) for x in operands]) as region:
                # The branch reads the initial values from the loop's own memory, and so can update them in place.
                carried = dict(zip(results, region.arguments[1:], strict=True))
                self._values = self._values.new_child(
                    {key: carried[x] for key, x in self._values.items() if x in carried}
                )
                region.results = [self.add_constant(False, BOOL), *self._inline(branch, [])]
                self._values = self._values.parents
            results = self._add_loop(operands, region, is_branch=True)
        return results


def parse_module(module: Any) -> Block:
    """Return the graph of a StableHLO module's main function. The module is modified.

    Raises:
        UnsupportedError: if the module has anything that the compiler does not support.
    """
    stablehlo.register_stablehlo_passes()
    with module.context:
        # This expands special functions such as erf and lgamma, and top_k, into plain StableHLO.
        passmanager.PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))").run(module.operation)
        return _Parser(module).block
