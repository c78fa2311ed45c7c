"""The kernel for narrow models: run a plan of sparse elimination, vectorised over runs."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from mdpgrad.backend.runs import add_at, keep, sum_dtype, take
from mdpgrad.backend.tracing import is_traced, pytree
from mdpgrad.backend.types import PerState
from mdpgrad.linear.kernel import Chain, Kernel
from mdpgrad.model.transitions import Transitions


@pytree
class Tape:
    """Instructions, in blocks within which they are independent. Blocks after the first `length` are never run."""

    blocks: Int[Array, "blocks operands width"]
    #: None if all are run, so that a GPU need not ask the host when to stop.
    length: Int[Array, ""] | None

    def run(self, step: Callable[[Array, Array, Array], Array], first: Array, reverse: bool = False) -> Array:
        """Applies `step(so_far, block, number)` for each block."""
        if not len(self.blocks):
            return first
        length = len(self.blocks) if self.length is None else self.length

        def next_block(count: Array, so_far: Array) -> Array:
            number = length - 1 - count if reverse else count
            block = lax.dynamic_index_in_dim(self.blocks, number, keepdims=False, allow_negative_indices=False)
            return step(so_far, block, number)

        return lax.fori_loop(0, length, next_block, first)

    @property
    def width(self) -> int:
        return self.blocks.shape[2]

    @property
    def room(self) -> int:
        return len(self.blocks) * self.width

    @property
    def n_instructions(self) -> int:
        """Where the length is traced, the most that it can be."""
        return self.room if self.length is None or is_traced(self.length) else int(self.length) * self.width


@pytree
class Elimination(Kernel):
    """Removes the states from N = γ P_π one by one, adding the detours through each state k to the other edges:

        N[i, j] += N[i, k] N[k, j] / (1 - N[k, k])

    Entries only ever grow, so terms cancel nowhere but in 1 - N[k, k]. A solve substitutes forward and then back.

    The plan is data: the compiled loop is the same for every model whose tapes have these shapes.
    """

    #: The entries of N live in numbered slots: S for the diagonal, one spare, and one for each substitution in turn.
    edge_slots: Int[Array, " edges"]
    #: Slot (i, j), slot (i, k), slot (k, j) and the pivot k.
    updates: Tape
    #: i and j, first for the lower factor and then for the upper.
    substitutions: Tape

    def entries_per_run(self, storage: Transitions) -> int:
        return 2 * (storage.pair_shape[0] + self.substitutions.room) + self.edge_slots.size

    def work(self, storage: Transitions) -> dict[str, float]:
        return {"plan: instructions": self.updates.n_instructions + 3 * self.substitutions.n_instructions}

    def _slots(self, n_states: int, value: float, runs: tuple[int, ...], dtype: np.dtype) -> Array:
        return jnp.full((n_states + 1 + self.substitutions.room, *runs), value, dtype)

    def _entries_of_block(self, entries: Array, number: Array) -> Array:
        width = self.substitutions.width
        start = len(entries) - self.substitutions.room + number * width
        return lax.dynamic_slice_in_dim(entries, start, width, allow_negative_indices=False)

    def factor(self, chain: Chain) -> tuple[Array, Array]:
        assert chain.storage.rows is not None, "a plan is made for sparse rows"
        weights = chain.storage.rows.scaled_entries(chain.discounted_policy)
        empty = self._slots(len(chain.pi), 0, weights.shape[1:], sum_dtype(chain.pi))

        def update(entries: Array, block: Array, _: Array) -> Array:
            target, entering, leaving, pivot = block
            detour = take(entries, entering) * take(entries, leaving) / (1 - take(entries, pivot))
            return add_at(entries, target, keep(detour))

        entries = self.updates.run(update, add_at(empty, self.edge_slots, weights))
        return entries, keep(_with_spare_row(1 / (1 - entries[: len(chain.pi)])))

    def solve(self, factors: tuple[Array, Array], b: PerState, transposed: bool, guess: PerState | None) -> PerState:
        entries, reciprocals = factors

        def substitute(x: Array, block: Array, number: Array) -> Array:
            row, column = block
            target, source = (column, row) if transposed else (row, column)
            multiplier = self._entries_of_block(entries, number) * take(reciprocals, column)
            return add_at(x, target, keep(multiplier * take(x, source)))

        x = _with_spare_row(b).astype(sum_dtype(b))
        x = self.substitutions.run(substitute, x * reciprocals if transposed else x, reverse=transposed)
        return (x if transposed else x * reciprocals)[:-1].astype(b.dtype)

    def distances(self, edge_lengths: Array, exits: Array) -> Array:
        """The d with d(s) = min(exits(s), min over edges s → t of their length + d(t)), for lengths above 0.

        This is the same elimination with min in place of a sum and a sum in place of a product.
        """

        def update(lengths: Array, block: Array, _: Array) -> Array:
            target, entering, leaving, _ = block
            return lengths.at[target].min(keep(take(lengths, entering) + take(lengths, leaving)))

        def substitute(distance: Array, block: Array, number: Array) -> Array:
            row, column = block
            return distance.at[row].min(keep(self._entries_of_block(lengths, number) + take(distance, column)))

        unconnected = self._slots(len(exits), jnp.inf, (), edge_lengths.dtype)
        lengths = self.updates.run(update, unconnected.at[self.edge_slots].min(edge_lengths))
        return self.substitutions.run(substitute, _with_spare_row(exits))[:-1]


def _with_spare_row(x: Array) -> Array:
    """The row that a block's padding reads and writes."""
    return jnp.concatenate([x, jnp.zeros_like(x[:1])])
