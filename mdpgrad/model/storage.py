"""Transitions whose probabilities are stored, in a table or as a sparse matrix.

Besides the methods of `Transitions`, both show their numbers as one array of `probabilities`, with an element for
each stored *entry*. Validation works on that array, on the host unless it is traced.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from mdpgrad.backend.memory import require_memory
from mdpgrad.backend.programs import Program
from mdpgrad.backend.runs import UNROLL_LIMIT, add_at, contract, pick, slices, sum_dtype, take, total, with_ndim
from mdpgrad.backend.tracing import is_traced, namespace, pytree, static
from mdpgrad.backend.types import AnyArray, Matrix, PerPair, PerState
from mdpgrad.model.origin import Origin
from mdpgrad.model.sparse_matrix import SparseMatrix, rank_within
from mdpgrad.model.transitions import Transitions

#: Rows are padded to the longest one unless that takes more than this many slots per non-zero.
_MOST_SLOTS_PER_ENTRY = 4
#: The padding per non-zero that is left when long rows overflow instead.
_OVERFLOW_WASTE = 0.5


def of_action(x: Array, actions: Array) -> Array:
    """`x[..., s, actions[s]]`. For a few actions, selecting is several times faster than gathering."""
    actions = jnp.broadcast_to(actions, x.shape[:-1])
    if x.shape[-1] <= UNROLL_LIMIT:
        return lax.select_n(actions, *slices(x, x.ndim - 1))
    return jnp.take_along_axis(x, actions[..., None], -1)[..., 0]


def _added(x: Any, positions: Any, values: Any) -> Any:
    """`add_at`, which on the host changes `x` itself."""
    if is_traced(x, positions, values):
        return add_at(jnp.asarray(x), positions, values)
    np.add.at(x, jax.device_get(positions), values)
    return x


def _drift(storage: "Storage", v: PerState, at_successors: Array) -> tuple[PerPair, PerPair]:
    """`Transitions.drift` entry by entry, so that its rounding follows the changes in v, and not v itself."""
    here = storage.per_entry(jnp.broadcast_to(v[:, None], storage.pair_shape))
    changes = storage.probabilities() * (at_successors - here)
    return storage.pair_sums(changes), storage.pair_sums(abs(changes))


def _can_leave(storage: "Storage", one: Array) -> Array:
    """How far a state's number can move hides nothing."""
    return storage.drift(jnp.arange(storage.pair_shape[0], dtype=one.dtype) * one)[1] != 0


@pytree
class Dense(Transitions):
    table: Float[Array, "S A S *runs"] = dataclasses.field()

    @property
    def pair_shape(self) -> tuple[int, ...]:
        return self.table.shape[:2]

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype

    def expect(self, v: PerState) -> PerPair:
        if self.table.ndim == 3 and (v.ndim == 1 or len(v) > UNROLL_LIMIT):
            return contract("sat,t...->sa...", self.table, v)
        return total(with_ndim(self.table, v.ndim + 2) * v[None, None], 2, kept=False)

    def inflow(self, weights: PerPair) -> PerState:
        return contract("sat...,sa...->t...", self.table, weights)

    def matrix(self, weights: PerPair) -> Matrix:
        if weights.ndim == 2 and weights.shape[1] > UNROLL_LIMIT:
            return contract("sat,sa->st", self.table, weights)
        return super().matrix(weights)

    def restricted(self, actions: Array) -> "Dense":
        return Dense(self.table[jnp.arange(len(actions)), actions][:, None])

    def densified(self) -> "Dense":
        return self

    def self_loops(self) -> PerPair:
        states = jnp.arange(len(self.table))
        return self.table[states, :, states]

    def drift(self, v: PerState) -> tuple[PerPair, PerPair]:
        return _drift(self, v, v[None, None])

    def can_leave(self, one: Array) -> Array:
        return _can_leave(self, one)

    def sample(self, states: Array, actions: Array, uniform: Array) -> Array:
        return pick(self.table[states, actions], uniform)

    def probabilities(self) -> Any:
        return namespace(self.table).asarray(self.table)

    def with_probabilities(self, probabilities: Any) -> "Dense":
        return Dense(probabilities)

    def per_entry(self, per_pair: AnyArray) -> Any:
        """A number for each pair, repeated for the entries of its row."""
        return per_pair[:, :, None]

    def pair_sums(self, per_entry: AnyArray) -> Any:
        return per_entry.sum(2)

    def locate(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """The state, action and next state of an entry of `probabilities`."""
        return index

    def public_arrays(self) -> tuple[Array, None]:
        return self.table, None


@pytree
class Sparse(Transitions):
    rows: SparseMatrix = dataclasses.field()
    origin: Origin = static(default=Origin(), repr=False)

    def __post_init__(self) -> None:
        indices = self.rows.indices if isinstance(self.rows, SparseMatrix) else [None]
        if all(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in indices):
            vars(self)["origin"] = Origin(indices)  # type: ignore[arg-type]

    def as_at_origin(self) -> "Sparse | None":
        """If the indices are traced: with those that they probably stand for."""
        known, own = self.origin.indices(), self.rows.indices
        if not is_traced(own) or list(map(np.shape, known)) != list(map(np.shape, own)):
            return None
        indices = dict(zip(("columns", "overflow_rows", "overflow_columns"), known, strict=False))
        return Sparse(dataclasses.replace(self.rows, **indices))

    @classmethod
    def from_entries(
        cls,
        pairs: np.ndarray,
        successors: np.ndarray,
        probabilities: np.ndarray,
        shape: tuple[int, ...],
        spare_slots: int = 0,
    ) -> "Sparse":
        """`pairs` is `state * A + action`. Unused slots point at their own state, which adds no edge."""
        own_state = np.broadcast_to(np.arange(shape[0])[:, None], shape)
        padded = float(np.bincount(pairs, minlength=1).max() * own_state.size)
        waste = padded if padded <= _MOST_SLOTS_PER_ENTRY * len(pairs) + spare_slots else _OVERFLOW_WASTE
        return cls(SparseMatrix.from_entries(pairs, successors, probabilities, own_state, waste))

    @property
    def pair_shape(self) -> tuple[int, ...]:
        return self.rows.row_shape

    @property
    def dtype(self) -> np.dtype:
        return self.rows.weights.dtype

    @property
    def longest_row(self) -> int:
        return len(self.rows.columns) + self.rows.overflow_rows.size

    @property
    def n_entries(self) -> int:
        return self.rows.n_entries

    def expect(self, v: PerState) -> PerPair:
        return self.rows.dot(v)

    def inflow(self, weights: PerPair) -> PerState:
        rows, arrived = self.rows, jnp.zeros_like(weights[:, 0], sum_dtype(weights))

        def add_slot(arrived: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
            successors, probabilities = slot
            return add_at(arrived, successors, with_ndim(probabilities, weights.ndim) * weights), None

        # One slot at a time, so that no array as large as the model is made.
        arrived, _ = lax.scan(add_slot, arrived, (rows.columns, rows.weights))
        if rows.overflow_rows.size:
            leaving = take(weights.reshape(-1, *weights.shape[2:]), rows.overflow_rows)
            arrived = add_at(arrived, rows.overflow_columns, with_ndim(rows.overflow_weights, leaving.ndim) * leaving)
        return arrived.astype(weights.dtype)

    def matrix(self, weights: PerPair) -> Matrix:
        n_states, _, *runs = weights.shape
        empty = jnp.zeros((n_states, n_states, *runs), weights.dtype)
        return add_at(empty, self.rows.edges(), self.rows.scaled_entries(weights))

    def restricted(self, actions: Array) -> "Sparse":
        rows = self.rows
        columns, weights = (of_action(x, actions)[..., None] for x in (rows.columns, rows.weights))
        if not rows.overflow_rows.size:
            return Sparse(dataclasses.replace(rows, columns=columns, weights=weights))
        states, overflow_actions = divmod(rows.overflow_rows, rows.row_shape[1])
        overflow = jnp.where(take(actions, states) == overflow_actions, rows.overflow_weights, 0)
        return Sparse(SparseMatrix(columns, weights, states, rows.overflow_columns, overflow))

    def densified(self) -> Dense:
        """On the host unless it is traced."""
        n_states, n_actions = self.pair_shape
        empty = namespace(self).zeros((n_states * n_actions, n_states), self.dtype)
        table = _added(empty, self.rows.entry_positions(), self.probabilities())
        return Dense(table.reshape(n_states, n_actions, n_states))

    def self_loops(self) -> PerPair:
        rows, states = self.rows, jnp.arange(self.rows.row_shape[0], dtype=jnp.int32)[:, None]

        def add_slot(loops: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
            successors, probabilities = slot
            return loops + jnp.where(successors == states, probabilities, 0), None

        loops, _ = lax.scan(add_slot, jnp.zeros_like(rows.weights[0]), (rows.columns, rows.weights))
        if not rows.overflow_rows.size:
            return loops
        overflow = jnp.where(rows.overflow_columns == rows.overflow_rows // rows.row_shape[1], rows.overflow_weights, 0)
        return add_at(loops.ravel(), rows.overflow_rows, overflow).reshape(rows.row_shape)

    def drift(self, v: PerState) -> tuple[PerPair, PerPair]:
        return _drift(self, v, take(v, jnp.asarray(self.rows.entry_positions()[1])))

    def can_leave(self, one: Array) -> Array:
        return _can_leave(self, one)

    def sample(self, states: Array, actions: Array, uniform: Array) -> Array:
        rows = self.rows
        weights, columns = rows.weights[:, states, actions].T, rows.columns[:, states, actions].T
        if rows.overflow_rows.size:
            own = rows.overflow_rows[None] == (states * rows.row_shape[1] + actions)[:, None]
            weights = jnp.hstack([weights, jnp.where(own, rows.overflow_weights[None], 0)])
            columns = jnp.hstack([columns, jnp.broadcast_to(rows.overflow_columns, own.shape)])
        return jnp.take_along_axis(columns, pick(weights, uniform)[:, None], 1)[:, 0]

    def probabilities(self) -> Any:
        return self.rows.entry_weights()

    def with_probabilities(self, probabilities: Any) -> "Sparse":
        return Sparse(self.rows.with_entry_weights(probabilities), self.origin)

    def per_entry(self, per_pair: AnyArray) -> Any:
        xp = namespace(per_pair, self.rows.overflow_rows)
        flat = xp.asarray(per_pair).ravel()
        slots, overflow = xp.tile(flat, len(self.rows.columns)), self.rows.overflow_rows
        return xp.concatenate([slots, flat[xp.asarray(overflow)]]) if overflow.size else slots

    def pair_sums(self, per_entry: AnyArray) -> Any:
        rows = self.rows.with_entry_weights(per_entry)
        sums: Any = rows.weights.sum(0)
        if not rows.overflow_rows.size:
            return sums
        return _added(sums.ravel(), rows.overflow_rows, rows.overflow_weights.astype(sums.dtype)).reshape(sums.shape)

    def locate(self, index: tuple[int, ...]) -> tuple[int, ...]:
        pairs, successors = self.rows.entry_positions()
        pair = divmod(int(pairs[index]), self.rows.row_shape[1])
        return pair if is_traced(successors) else (*pair, int(successors[index]))

    def public_arrays(self) -> tuple[Array, Array]:
        """`[S, A, K]` probabilities and successors, padded to the longest row."""
        rows = self.rows
        weights, columns = rows.weights, rows.columns
        if rows.overflow_rows.size:
            if is_traced(rows.overflow_rows) or rows.overflow_rows.dtype.kind != "i":
                raise TypeError(
                    "this model has a few very long rows, so the shape of its padded transitions depends on "
                    "its indices; close over the model, or first pad it with replace(transitions=mdp.transitions)"
                )
            pairs = np.asarray(rows.overflow_rows)
            ranks = rank_within(pairs)
            where = (ranks, *np.divmod(pairs, rows.row_shape[1]))
            shape = (ranks.max() + 1, *rows.row_shape)
            size = 3 * math.prod(map(int, shape)) * (weights.dtype.itemsize + columns.dtype.itemsize)
            require_memory(size, "transitions and successors, padded to the longest row", "use mdp.expect instead")
            own_state = jnp.broadcast_to(jnp.arange(shape[1], dtype=jnp.int32)[None, :, None], shape)
            extra = jnp.zeros(shape, weights.dtype).at[where].set(rows.overflow_weights)
            weights = jnp.concatenate([weights, extra])
            columns = jnp.concatenate([columns, own_state.at[where].set(rows.overflow_columns)])
        return weights.swapaxes(-3, -2).swapaxes(-2, -1), columns.swapaxes(-3, -2).swapaxes(-2, -1)


type Storage = Dense | Sparse


def divided_by(storage: Storage, mass: AnyArray) -> Storage:
    """With each pair's row divided by its `mass`."""
    return storage.with_probabilities(storage.probabilities() / storage.per_entry(mass))


def stored(transitions: Transitions, dtype: np.dtype) -> Storage:
    """`transitions` themselves if they store their probabilities, and else their table."""
    if isinstance(transitions, Dense | Sparse):
        return transitions
    n_states, n_actions = transitions.pair_shape
    size = 3 * n_states**2 * n_actions * dtype.itemsize
    require_memory(size, "the table of this operator", "only calls that take products with it can serve it")
    return Dense(_table_of(transitions, np.eye(n_states, dtype=dtype)))


@Program
def _table_of(transitions: Transitions, identity: Array) -> Array:
    return transitions.expect(identity)
