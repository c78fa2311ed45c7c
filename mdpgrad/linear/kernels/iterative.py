"""The kernel for large or rapidly mixing models: iterate until the true residual is at rounding level."""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mdpgrad.backend import machine
from mdpgrad.backend.interrupts import while_any
from mdpgrad.backend.runs import contract, keep, total, with_ndim
from mdpgrad.backend.tracing import pytree
from mdpgrad.backend.types import AnyArray, Matrix, PerState
from mdpgrad.linear.kernel import Chain, Kernel
from mdpgrad.linear.kernels.bicgstab import Step
from mdpgrad.linear.kernels.by_entry import entry_tolerance, may_be_unsettled, solve_by_entry
from mdpgrad.linear.kernels.dense_lu import DenseLU
from mdpgrad.linear.kernels.in_norm import TARGET, Equation, Estimate, Jacobi, Test, deflated_jacobi, krylov_cycles
from mdpgrad.linear.kernels.merged import MergedPattern
from mdpgrad.model.sparse_matrix import SparseMatrix
from mdpgrad.model.storage import of_action
from mdpgrad.model.transitions import Transitions

_ENTRIES_FACTORED_AT_ONCE = 2**23


@pytree
class _Operator:
    """N = γ P_π, in the forms that make products with it fast."""

    chain: Chain
    #: N, for one run of a model with a table.
    matrix: Matrix | None
    #: N and Nᵀ, for one run of a sparse model whose pattern is known.
    merged: tuple[SparseMatrix, ...]
    jacobi: Jacobi


@pytree
class Iterative(Kernel):
    """Iterates on x = b + N x, with N = γ P_π or its transpose. Of the transitions it needs only products.

    A solve in norm (`in_norm.py`) takes Jacobi steps with the slowest mode removed, then BiCGSTAB, then Bellman steps.
    With `by_entry`, rounds of such solves settle ever smaller entries (`by_entry.py`).
    """

    is_direct: ClassVar[bool] = False
    residual_units: ClassVar[int] = TARGET

    #: The error allowed in V, which a kernel that is accurate `by_entry` ignores.
    tolerance: AnyArray | None = None
    #: The patterns of N and Nᵀ, or neither.
    merged: tuple[MergedPattern, ...] = ()
    #: The transposed transitions. Gathering from them is much faster than scattering.
    predecessors: SparseMatrix | None = None
    #: The actions of a policy that is known to be deterministic. Its products then skip the others.
    actions: Array | None = None

    def backward_error(self, dtype: np.dtype) -> float:
        return entry_tolerance(dtype) if self.by_entry else TARGET * float(jnp.finfo(dtype).eps)

    def noise(self, terms: Array, largest: Array) -> Array:
        in_norm = TARGET * jnp.finfo(terms.dtype).eps * jnp.maximum(terms, largest)
        return jnp.minimum(entry_tolerance(terms.dtype) * terms, in_norm) if self.by_entry else in_norm

    def entries_per_run(self, storage: Transitions) -> int:
        return 20 * storage.pair_shape[0] + (0 if storage.rows is None else storage.rows.columns.size)

    def work(self, storage: Transitions) -> dict[str, float]:
        """For a model that mixes rapidly. One run multiplies by P_π, and a batch by the whole table."""
        if storage.table is None:
            return {"iteration: solves": 1, "iteration: sparse entries": storage.n_entries}
        squares = storage.pair_shape[0] ** 2
        return {"iteration: solves": 1, "iteration: table entries": storage.n_entries, "iteration: S^2": squares}

    def factor(self, chain: Chain) -> _Operator:
        if self.actions is not None:
            ending, pi = (of_action(x, self.actions)[:, None] for x in (chain.ending, chain.pi))
            chain = Chain(chain.storage.restricted(self.actions), ending, chain.gamma, pi)
        storage, weights, is_single = chain.storage, chain.discounted_policy, chain.pi.ndim == 2
        matrix = storage.matrix(weights) if is_single and storage.table is not None else None
        merged: tuple[SparseMatrix, ...] = ()
        if is_single and storage.rows is not None:
            merged = tuple(pattern.filled(storage.rows.scaled_entries(weights)) for pattern in self.merged)
        leak = 1 - total(weights * (1 - chain.ending), 1)
        diagonal = 1 - total(weights * with_ndim(storage.self_loops().astype(weights.dtype), weights.ndim), 1)
        return _Operator(chain, matrix, merged, Jacobi(keep(leak), keep(1 / diagonal), 5 if matrix is None else 2))

    def _step(self, operator: _Operator, transposed: bool) -> Step:
        chain, matrix, predecessors = operator.chain, operator.matrix, self.predecessors
        if matrix is not None:
            return lambda x: contract("st,s->t" if transposed else "st,t->s", matrix, x)
        if operator.merged:
            forward, backward = operator.merged
            return backward.dot if transposed else forward.dot
        weights = keep(chain.discounted_policy)
        if not transposed:
            return lambda x: total(weights * chain.storage.expect(x), 1)
        if predecessors is None:
            return chain.push
        if weights.ndim == 2:
            # Gathering from the states' values stays in the cache, where gathering from all pairs would not.
            return predecessors.folded(weights).dot
        return lambda x: predecessors.dot(keep((weights * x[:, None]).reshape(-1, *x.shape[1:])))

    def _equation(self, operator: _Operator, b: PerState, transposed: bool) -> Equation:
        gamma, allowed = operator.chain.gamma, jnp.zeros_like(operator.chain.gamma)
        if self.tolerance is not None and not self.by_entry:
            # The occupancy is 1 - γ times the visits, and so is its error.
            allowed = (jnp.sign(1 - gamma) if transposed else 1 - gamma) * (0.9 * self.tolerance)
        return Equation(self._step(operator, transposed), b, transposed, allowed, self.switch)

    # The values' solve and the transpose of the visits' are the same function, which this traces only once.
    @jax.jit(static_argnums=3, inline=True)
    def solve(self, factors: _Operator, b: PerState, transposed: bool, guess: PerState | None) -> PerState:
        def solve_in_norm(equation: Equation, guess: PerState | None, wants_more: Test | None) -> Estimate:
            estimate = deflated_jacobi(equation, guess, factors.jacobi, wants_more)
            return krylov_cycles(equation, estimate, factors.chain.gamma)

        equation = self._equation(factors, b, transposed)
        if self.by_entry:
            return solve_by_entry(equation, guess, solve_in_norm)
        return solve_in_norm(equation, guess, None).x


@pytree
class JacobiOrLU(Iterative):
    """For small models that mix rapidly: Jacobi steps, and the `direct` solver for each run that they do not settle.

    Every entry is then accurate. The runs share their model, but not its discount.
    """

    direct: Kernel = dataclasses.field(default_factory=DenseLU)

    def solve(self, factors: _Operator, b: PerState, transposed: bool, guess: PerState | None) -> PerState:  # type: ignore[override]
        chain, is_unsettled = factors.chain, functools.partial(may_be_unsettled, b)
        found = deflated_jacobi(self._equation(factors, b, transposed), guess, factors.jacobi, is_unsettled)
        pi, gamma = chain.pi.reshape(*chain.pi.shape[:2], -1), chain.gamma.ravel()
        sides, ending = b.reshape(len(b), -1), chain.ending.reshape(pi.shape[:2])

        at_once = min(len(gamma), _ENTRIES_FACTORED_AT_ONCE // len(b) ** 2) if machine.on_accelerator() else 1

        def solve_one(run: Array, needed: Array) -> Array:
            # Depending on `needed` stops XLA from moving a single run's factorisation out of the loop.
            alone, lu = (
                Chain(chain.storage, ending, gamma[run] * needed.any().astype(b.dtype), pi[..., run]),
                self.direct,
            )
            return lu.solve(lu.factor(alone), sides[:, run], transposed, None)

        def solve_next(solutions: Array, needed: Array) -> tuple[Array, Array]:
            if at_once > 1:
                runs = jnp.flatnonzero(needed, size=at_once, fill_value=needed.argmax())
                solved = jax.vmap(solve_one, (0, None), 1)(runs, needed)
            else:
                solved = solve_one(runs := needed.argmax(), needed)
            return solutions.at[:, runs].set(solved), needed.at[runs].set(False)

        needed = found.unfinished | is_unsettled(found.x, found.residual)
        return while_any(self.switch, solve_next, found.x.reshape(sides.shape), needed.ravel()).reshape(b.shape)
