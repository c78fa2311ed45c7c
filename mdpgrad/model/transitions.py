"""What the solvers need of a model's transitions."""

from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from mdpgrad.backend.runs import pick, total, with_ndim
from mdpgrad.backend.shards import varying
from mdpgrad.backend.tracing import pytree
from mdpgrad.backend.types import AnyArray, Matrix, PairFlags, PerPair, PerState
from mdpgrad.model.sparse_matrix import SparseMatrix

#: Work that takes an `[S, A]` array for each of many items does as many at once as have this many entries.
_ENTRIES_AT_ONCE = 2**21


class Transitions(ABC):
    """P(t | s, a), as the linear map from values to their means at the next state.

    A subclass is a `@pytree` with `pair_shape` and `expect`. The other methods follow from those two, and are
    overridden where stored numbers allow something faster. A row of P sums to 1 minus the chance that the episode
    ends. `expect`, `inflow` and `matrix` allow a trailing run axis.
    """

    #: Capabilities, which a kernel may ask for: P as a full table, and as a sparse matrix with a row for each pair.
    table: Float[Array, "S A S *runs"] | None = None
    rows: SparseMatrix | None = None
    #: Whether terms cancel in `expect`, which is then accurate only relative to the largest value. None is false.
    cancels: Bool[AnyArray, ""] | None = None

    @property
    @abstractmethod
    def pair_shape(self) -> tuple[int, ...]:
        """(S, A)"""

    @abstractmethod
    def expect(self, v: PerState) -> PerPair:
        """(P v)(s, a) = Σ_t P(t | s, a) v(t)"""

    @property
    def is_stored(self) -> bool:
        return self.table is not None or self.rows is not None

    @property
    def has_small_table(self) -> bool:
        """Whether its full table takes no more than 32 MB."""
        return self.pair_shape[0] ** 2 * self.pair_shape[1] <= 2**22

    @property
    def longest_row(self) -> int:
        """At least the number of terms in any entry of `expect`."""
        return self.pair_shape[0]

    @property
    def rounding_terms(self) -> int | Array:
        """A bound on the rounding error of `expect`, in units of max |v| · eps / 2. Cancellation raises it."""
        return self.longest_row

    @property
    def n_entries(self) -> int:
        """About how many multiplications `expect` takes."""
        return self.pair_shape[0] * self.pair_shape[1] * self.longest_row

    def inflow(self, weights: PerPair) -> PerState:
        """The transpose of `expect`: Σ_{s,a} weights(s, a) P(t | s, a), which is how much arrives at each state t."""
        return jax.linear_transpose(self.expect, weights[:, 0])(weights)[0]

    def matrix(self, weights: PerPair) -> Matrix:
        """Σ_a weights(s, a) P(t | s, a), which is P_π if the weights are a policy."""
        if self.table is not None:
            return total(with_ndim(self.table, weights.ndim + 1) * weights[:, :, None], 1, kept=False)
        states = jnp.arange(len(weights))

        def column(state: Array) -> PerState:
            return (with_ndim(self.expect((states == state).astype(weights.dtype)), weights.ndim) * weights).sum(1)

        return lax.map(column, states, batch_size=max(1, _ENTRIES_AT_ONCE // weights.size)).swapaxes(0, 1)

    def restricted(self, actions: Array) -> "Transitions":
        """With only the given action of each state."""
        return _Restricted(self, actions)

    def self_loops(self) -> PerPair:
        """P(s | s, a), or anything between that and 0. It only speeds up Jacobi steps."""
        return jnp.zeros(self.pair_shape, bool)

    def drift(self, v: PerState) -> tuple[PerPair, PerPair]:
        """Σ_t P(t | s, a) (v(t) - v(s)), and the size of the terms whose rounding it carries."""
        staying = self.expect(jnp.ones_like(v)) * v[:, None]
        return self.expect(v) - staying, self.expect(abs(v)) + abs(staying)

    def can_leave(self, one: Array) -> PairFlags:
        """Whether another state can follow. A probability of 1 for staying could hide one of 1e-20 for leaving.

        `one` is 1, and keeps XLA from moving the work out of a branch. Another state differs in some bit of its number.
        """
        states = jnp.arange(self.pair_shape[0])

        def try_bit(probe: Array, leaves: PairFlags) -> PairFlags:
            is_marked = (states >> probe // 2 & 1) == probe % 2
            return leaves | (~is_marked[:, None] & (self.expect(is_marked.astype(one.dtype) * one) != 0))

        return lax.fori_loop(0, 2 * len(states).bit_length(), try_bit, varying(jnp.zeros(self.pair_shape, bool)))

    def sample(self, states: Array, actions: Array, uniform: Array) -> Array:
        """Next states from numbers in [0, 1), given that the episode goes on."""
        nothing = jnp.zeros(self.pair_shape, uniform.dtype)

        def next_state(draw: tuple[Array, Array, Array]) -> Array:
            state, action, uniform = draw
            return pick(self.inflow(nothing.at[state, action].set(1))[None], uniform[None])[0]

        return lax.map(next_state, (states, actions, uniform), batch_size=max(1, _ENTRIES_AT_ONCE // nothing.size))


@pytree
class _Restricted(Transitions):
    whole: Transitions
    actions: Array

    @property
    def pair_shape(self) -> tuple[int, ...]:
        return len(self.actions), 1

    def expect(self, v: PerState) -> PerPair:
        return self.whole.expect(v)[jnp.arange(len(v)), self.actions][:, None]
