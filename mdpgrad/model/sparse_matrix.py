"""A sparse matrix stored so that a product is a short sum of gathers."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from mdpgrad.backend import machine
from mdpgrad.backend.runs import add_at, keep, slices, sum_dtype, take, total, with_ndim
from mdpgrad.backend.tracing import namespace

_UNROLLED_WIDTH = 48
#: Beyond this many rows a product streams from memory, and a CPU can prefetch only so many slots at once.
_CACHED_ROWS, _PREFETCHED_SLOTS = 20_000, 9


def rank_within(groups: np.ndarray) -> np.ndarray:
    """For each element, how many earlier ones belong to the same group."""
    order = np.argsort(groups, kind="stable")
    counts = np.bincount(groups)
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks


def _sum_over_slots(columns: Array, weights: Array, x: Array) -> Array:
    slots = zip(slices(weights, 0), slices(columns, 0), strict=True)
    return functools.reduce(jnp.add, (weight * take(x, column) for weight, column in slots))


def _sum_from_memory(columns: Array, weights: Array, x: Array) -> Array:
    """The same sum in a few passes, each of which is one flat loop."""
    width, row_shape = len(columns), columns.shape[1:]
    columns, weights = columns.reshape(width, -1), weights.reshape(width, -1)
    first = (width - 1) % _PREFETCHED_SLOTS + 1

    def add_group(group: Array, product: Array) -> Array:
        start = first + group * _PREFETCHED_SLOTS
        its_columns, its_weights = (lax.dynamic_slice_in_dim(a, start, _PREFETCHED_SLOTS) for a in (columns, weights))
        return product + _sum_over_slots(its_columns, its_weights, x)

    product = _sum_over_slots(columns[:first], weights[:first], x)
    if width > first:
        product = lax.fori_loop(0, (width - first) // _PREFETCHED_SLOTS, add_group, product)
    return (keep(product) if row_shape[-1] > 1 else product).reshape(row_shape)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class SparseMatrix:
    """The first K entries of every row side by side, and those of longer rows in an overflow list.

    The overflow keeps memory in proportion to the non-zeros when a few rows are dense.
    """

    columns: Int[Array, "K *rows"]
    weights: Float[Array, "K *rows"]
    overflow_rows: Int[Array, " n"]
    overflow_columns: Int[Array, " n"]
    overflow_weights: Float[Array, " n"]

    @property
    def _overflows(self) -> bool:
        return bool(getattr(self.overflow_rows, "size", 1))  # JAX may put any object in the place of a leaf

    def tree_flatten_with_keys(self) -> tuple[list, None]:
        """An empty overflow has no leaves, so programs take fewer arguments and `shard_map` no empty array."""
        fields = list(vars(self).items())[: 5 if self._overflows else 2]
        return [(jax.tree_util.GetAttrKey(name), x) for name, x in fields], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> "SparseMatrix":
        if len(children) > 2:
            return cls(*children)
        (columns, weights), nothing = children, np.zeros(0, np.int32)
        return cls(columns, weights, nothing, nothing, np.zeros(0, getattr(weights, "dtype", float)))  # type: ignore[arg-type]

    @classmethod
    def from_slots(cls, columns: Any, weights: Any) -> "SparseMatrix":
        """From two arrays `[S, A, K]`, with no overflow."""
        return cls.tree_unflatten(None, (columns.transpose(2, 0, 1).astype(np.int32), weights.transpose(2, 0, 1)))

    @classmethod
    def from_entries(
        cls, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, padding: np.ndarray, waste: float
    ) -> "SparseMatrix":
        """`padding` is the column of each row's unused slots, and they make up at most `waste` per entry."""
        longest = int(np.bincount(rows, minlength=1).max())
        width = max(1, min(longest, int((1 + waste) * len(rows) / padding.size)))
        ranks = rank_within(rows)
        fits = ranks < width
        slot_columns = np.tile(padding.ravel().astype(np.int32), (width, 1))
        slot_weights = np.zeros(slot_columns.shape, weights.dtype)
        inside = slice(None) if width == longest else fits
        slots = (ranks * padding.size + rows)[inside]
        slot_columns.ravel()[slots], slot_weights.ravel()[slots] = columns[inside], weights[inside]
        shape = (width, *padding.shape)
        parts: list[Any] = [slot_columns.reshape(shape), slot_weights.reshape(shape)]
        parts += [rows[~fits].astype(np.int32), columns[~fits].astype(np.int32), weights[~fits]]
        return cls(*parts)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.columns.shape[1:]

    @property
    def n_entries(self) -> int:
        return self.columns.size + self.overflow_rows.size

    @property
    def indices(self) -> tuple[Any, ...]:
        return (self.columns, self.overflow_rows, self.overflow_columns)[: 3 if self._overflows else 1]

    def entry_positions(self) -> tuple[Any, Any]:
        """The flat row and the column of every stored entry, in the order of `entry_weights`."""
        xp = namespace(self.indices)
        rows = xp.tile(xp.arange(math.prod(self.row_shape), dtype=np.int32), len(self.columns))
        columns = xp.asarray(self.columns).ravel()
        if not self.overflow_rows.size:
            return rows, columns
        return xp.concatenate([rows, self.overflow_rows]), xp.concatenate([columns, self.overflow_columns])

    def edges(self) -> tuple[Any, Any]:
        """For rows `[S, A]`: the state that each entry leaves, and the state that it enters."""
        pairs, successors = self.entry_positions()
        return pairs // self.row_shape[1], successors

    def entry_weights(self) -> Any:
        xp = namespace(self.weights)
        slots = xp.asarray(self.weights).ravel()
        return xp.concatenate([slots, self.overflow_weights]) if self.overflow_rows.size else slots

    def with_entry_weights(self, weights: Any) -> "SparseMatrix":
        slots = weights[: self.columns.size].reshape(self.columns.shape)
        return dataclasses.replace(self, weights=slots, overflow_weights=weights[self.columns.size :])

    def dot(self, x: Array) -> Array:
        """y[i] = Σ_k weights[k, i] · x[columns[k, i]], plus the overflow: `[columns, *runs]` to `[*rows, *runs]`."""
        weights = with_ndim(self.weights, self.weights.ndim + x.ndim - 1)
        if x.ndim == 1 and math.prod(self.row_shape) > _CACHED_ROWS and not machine.on_accelerator():
            product = _sum_from_memory(self.columns, weights, x)
        elif len(weights) <= _UNROLLED_WIDTH:
            product = _sum_over_slots(self.columns, weights, x)
        else:
            product = total(weights * take(x, self.columns))
        if not self.overflow_rows.size:
            return product
        extra = with_ndim(self.overflow_weights, x.ndim) * take(x, self.overflow_columns)
        sums = add_at(product.reshape(-1, *x.shape[1:]).astype(sum_dtype(extra)), self.overflow_rows, extra)
        return sums.astype(product.dtype).reshape(product.shape)

    def folded(self, scale: Array) -> "SparseMatrix":
        """For columns numbered like `scale.ravel()`: scale each, and merge those of one row of `scale`."""
        flat, width = scale.ravel(), jnp.int32(scale.shape[1])

        def scaled(weights: Array, columns: Array) -> Array:
            return weights * take(flat, columns)

        weights = lax.map(lambda slot: scaled(*slot), (self.weights, self.columns))
        if not self.overflow_rows.size:
            return self.tree_unflatten(None, (lax.div(self.columns, width), weights))
        overflow = scaled(self.overflow_weights, self.overflow_columns)
        columns, overflow_columns = lax.div(self.columns, width), self.overflow_columns // width
        return SparseMatrix(columns, weights, self.overflow_rows, overflow_columns, overflow)

    def scaled_entries(self, scale: Array) -> Array:
        """Every entry times its row's `scale`: `[*rows, *runs]` to `[entries, *runs]`."""
        runs = scale.shape[len(self.row_shape) :]
        slots = (with_ndim(self.weights, scale.ndim + 1) * scale[None]).reshape(-1, *runs)
        if not self.overflow_rows.size:
            return slots
        overflow_scale = take(scale.reshape(-1, *runs), self.overflow_rows)
        return jnp.concatenate([slots, with_ndim(self.overflow_weights, slots.ndim) * overflow_scale])
