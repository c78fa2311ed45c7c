"""The GPU's kernel for narrow models: a few rounds of sparse elimination, each of which is one kernel of gathers."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from mdpgrad.backend.runs import take, with_ndim
from mdpgrad.backend.tracing import pytree
from mdpgrad.backend.types import PerState, PyTree
from mdpgrad.linear.kernel import Chain, Kernel, MatrixKernel
from mdpgrad.linear.kernels.sums import Sums
from mdpgrad.model.transitions import Transitions


@pytree
class Level:
    """One round. Its entries of N begin with the loops, and its states with the pivots."""

    #: For each entry of the next level: its value so far, and its detours as entry (i, k), entry (k, j) and k.
    carried: Sums
    detours: Sums
    #: For N and for Nᵀ: each remaining state's edges into pivots, as entry (i, k), k and k.
    into_pivots: tuple[Sums, Sums]
    #: And each pivot's edges out, as entry (k, j) and j among the remaining states.
    out_of_pivots: tuple[Sums, Sums]


def _through_pivots(sums: Sums, entries: Array, x: Array) -> Array:
    """Σ_k N[i, k] x[k] / (1 - N[k, k])"""
    return sums(lambda edge, source, pivot: take(entries, edge) * take(x, source) / (1 - take(entries, pivot)))


@pytree
class Reduction(Kernel):
    """The elimination of `Elimination`, with a smaller matrix after each round in place of updates to one.

    The rounds are written into the program. The last ones would eliminate a single state each, so a dense kernel
    takes their place.
    """

    #: The states in the order of elimination, and the position of each in that order.
    order: Int[Array, " S"]
    position: Int[Array, " S"]
    #: From the model's edges to the first level's entries, and from the last level's to a flat matrix.
    merged: Sums
    levels: tuple[Level, ...]
    dense: Sums
    rest: MatrixKernel

    def entries_per_run(self, storage: Transitions) -> int:
        return sum(x.size for x in jax.tree.leaves(self) if x.dtype == bool)

    def work(self, storage: Transitions) -> dict[str, float]:
        return {"plan: instructions": self.entries_per_run(storage)}

    def factor(self, chain: Chain) -> tuple[list[Array], PyTree]:
        assert chain.storage.rows is not None, "a plan is made for sparse rows"
        entries = [self.merged.of_rows(chain.storage.rows.scaled_entries(chain.discounted_policy))]
        for level in self.levels:
            last = entries[-1] = lax.optimization_barrier(entries[-1])
            entries.append(level.carried.of_rows(last) + _through_pivots(level.detours, last, last))
        flat = self.dense.of_rows(entries.pop())
        size = round(len(flat) ** 0.5)
        matrix = flat.reshape(size, size, *flat.shape[1:])
        return entries, self.rest.factor_matrix(with_ndim(jnp.eye(size, dtype=flat.dtype), matrix.ndim) - matrix)

    def solve(self, factors: PyTree, b: PerState, transposed: bool, guess: PerState | None) -> PerState:
        (all_entries, rest), b, heads = factors, take(b, self.order), []
        levels = list(zip(self.levels, all_entries, strict=True))
        for level, entries in levels:
            gained = _through_pivots(level.into_pivots[transposed], entries, b)
            heads.append(b[: -len(gained)])
            b = lax.optimization_barrier(b[-len(gained) :] + gained)
        x = self.rest.solve(rest, b, transposed, None)
        for level, entries in reversed(levels):
            onward = level.out_of_pivots[transposed](lambda edge, j, N=entries, x=x: take(N, edge) * take(x, j))
            x = lax.optimization_barrier(jnp.concatenate([(heads.pop() + onward) / (1 - entries[: len(onward)]), x]))
        return take(x, self.position)
