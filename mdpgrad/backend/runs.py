"""Array operations that allow a trailing run axis.

A sweep stores `[S, A, runs]`, so that every elementwise loop is vectorised over runs. XLA's CPU back end
reduces over a leading axis one scalar at a time, so with a run axis short reductions are written out.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mdpgrad.backend import machine
from mdpgrad.backend.types import PyTree

#: The longest sum that is written out term by term.
UNROLL_LIMIT = 16
_SHORT_ROW = 8
_SAFE_TERMS = 1000


def with_ndim(x: Array, ndim: int) -> Array:
    """Add trailing axes of length 1, so that an array shared by all runs broadcasts against them."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def keep[T](x: T) -> T:
    """Store `x` once. XLA's CPU fusion would otherwise recompute it for every element that reads it."""
    return x if machine.on_accelerator() else lax.optimization_barrier(x)


def take(x: Array, rows: Array) -> Array:
    """`x[rows]` for indices that are known to be valid."""
    # The same as x.at[rows].get(...), which takes several times as long to trace.
    layout = lax.GatherDimensionNumbers(tuple(range(rows.ndim, rows.ndim + x.ndim - 1)), (0,), (0,))
    indices = lax.expand_dims(rows, (-1,))
    return lax.gather(x, indices, layout, (1, *x.shape[1:]), mode="promise_in_bounds")


def add_at(x: Array, rows: Array | tuple[Array, ...], values: Array) -> Array:
    """`x` with `values` added to `rows`, which are known to be valid and may repeat."""
    return x.at[rows].add(values.astype(x.dtype), mode="promise_in_bounds", wrap_negative_indices=False)


def sum_dtype(x: Array) -> np.dtype:
    """For sums that `add_at` builds over the rows of `x`, one term after another.

    Very many states may all lead to one. Single precision would then lose whole percents of that sum.
    """
    return jax.dtypes.canonicalize_dtype(float) if len(x) > _SAFE_TERMS else x.dtype


def contract(subscripts: str, *operands: Array) -> Array:
    """`einsum` at full precision: the default on NVIDIA GPUs keeps three digits of a float32."""
    # float64 is exact as it is, and on JAX 0.12 asking for more would leave the CPU's fast path.
    is_double = jnp.result_type(*operands) == jnp.float64
    return jnp.einsum(subscripts, *operands, precision="default" if is_double else "highest")


def slices(x: Array, axis: int, keepdims: bool = False) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims) for i in range(x.shape[axis])]


def _is_written_out(x: Array, axis: int) -> bool:
    """Along the last axis XLA's own reduction is the faster, unless that axis is very short."""
    if machine.on_accelerator() and x.shape[axis] > UNROLL_LIMIT:
        return False
    return axis < x.ndim - 1 or (x.ndim == 2 and x.shape[1] <= _SHORT_ROW)


def _fold(
    pairwise: Callable[[Array, Array], Array], native: Callable[[Array, int], Array], x: Array, axis: int, kept: bool
) -> Array:
    length = x.shape[axis]
    if not _is_written_out(x, axis):
        return native(x, axis)
    if length <= UNROLL_LIMIT:
        result = functools.reduce(pairwise, slices(x, axis))
        return keep(result) if kept else result
    # Fold blocks onto each other, which shortens the axis by a large factor at each level.
    block = -(-length // UNROLL_LIMIT)
    blocks = [lax.slice_in_dim(x, i, min(i + block, length), axis=axis) for i in range(0, length, block)]
    remainder = [blocks.pop()] if length % block else []
    folded = jnp.concatenate([keep(functools.reduce(pairwise, blocks)), *remainder], axis)
    return _fold(pairwise, native, folded, axis, kept)


def total(x: Array, axis: int = 0, kept: bool = True) -> Array:
    """A sum whose entries are each read once need not be `kept`, and then joins the pass that reads it."""
    return _fold(lax.add, jnp.sum, x, axis, kept)


def largest(x: Array, axis: int = 0) -> Array:
    return _fold(lax.max, jnp.max, x, axis, True)


def norms(tree: PyTree, runs: tuple[int, ...] = ()) -> tuple[Array, Array]:
    """The Euclidean norm and the largest entry. Scaling keeps the square of a vanishing gradient alive."""
    entries = jnp.concatenate([leaf.reshape(-1, *runs) for leaf in jax.tree.leaves(tree)])
    biggest = lax.stop_gradient(flushed(largest(abs(entries))))
    squares = total((entries / jnp.where(biggest == 0, 1, biggest)[None]) ** 2)
    return biggest * jnp.sqrt(jnp.where(biggest == 0, 1, squares)), biggest


def has_underflowed(x: Array) -> Array:
    """Whether it is 0 or subnormal. A CPU takes both for 0, but a GPU keeps the second, whose reciprocal overflows."""
    return abs(x) < jnp.finfo(jnp.result_type(x, 1.0)).tiny


def flushed(x: Array) -> Array:
    """With subnormal numbers as 0 on every device."""
    return jnp.where(has_underflowed(x), 0, x) if machine.on_accelerator() else x


def ratio(numerator: Array, denominator: Array) -> Array:
    """With x/0 = 0."""
    return jnp.where(has_underflowed(denominator), 0, numerator / denominator)


def scrambled(shape: tuple[int, ...], salt: Array | int = 0) -> Array:
    """Integers below 2³¹ with no pattern that a model would share, far cheaper than random ones."""
    x = (jnp.arange(math.prod(shape), dtype=jnp.uint32) + jnp.asarray(salt, jnp.uint32)) * jnp.uint32(0x9E3779B1)
    return ((x ^ (x >> 15)) * jnp.uint32(0x85EBCA6B) >> 1).astype(jnp.int32).reshape(shape)


def inner(left: PyTree, right: PyTree, runs: tuple[int, ...] = ()) -> Array:
    """The inner product of two pytrees."""
    return jax.tree.reduce(jnp.add, jax.tree.map(lambda x, y: total((x * y).reshape(-1, *runs)), left, right))


def along[T](tree: T, direction: T, length: Array) -> T:
    """tree + length · direction"""
    return jax.tree.map(lambda x, slope: x + _for_entries(length, x) * slope, tree, direction)


def select[T](condition: Array, if_true: T, if_false: T) -> T:
    """For each run, one pytree or the other."""
    return jax.tree.map(lambda a, b: jnp.where(_for_entries(condition, a), a, b), if_true, if_false)


def _for_entries(per_run: Array, like: Array) -> Array:
    return jnp.broadcast_to(per_run, like.shape) if jnp.ndim(per_run) else per_run


def first_largest(x: Array) -> Array:
    """`argmax` over the second axis."""
    if not _is_written_out(x, 1) or x.shape[1] > 4 * UNROLL_LIMIT:
        return lax.argmax(x, 1, jnp.int32)
    best, *others = slices(x, 1)
    index = jnp.zeros(best.shape, jnp.int32)
    for position, other in enumerate(others, 1):
        index = jnp.where(other > best, position, index)
        best = jnp.maximum(other, best)
    return keep(index)


def any_of(flags: Array, salt: Array) -> Array:
    """For each row, the index of one of its flags, chosen with no pattern."""
    # The index rides in the low bits of a priority, since a maximum takes a fraction of the time of an `argmax`.
    low_bits = (1 << (flags.shape[1] - 1).bit_length()) - 1
    priority = scrambled(flags.shape, salt) & ~low_bits | lax.broadcasted_iota(jnp.int32, flags.shape, 1)
    return largest(jnp.where(flags, priority, 0), 1) & low_bits


def pick(weights: Array, uniform: Array) -> Array:
    """For each row, an index drawn in proportion to `weights` by inverting their running sum."""
    running = jnp.cumsum(weights, 1)
    return jnp.argmax((running >= (1 - uniform[:, None]) * running[:, -1:]) & (weights > 0), 1).astype(jnp.int32)
