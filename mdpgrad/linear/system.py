"""The differentiable linear solve."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from mdpgrad.backend.runs import keep, with_ndim
from mdpgrad.backend.types import PerPair, PerState, PyTree
from mdpgrad.linear.criteria import criterion_of
from mdpgrad.linear.kernel import Chain, Kernel
from mdpgrad.model.mdp import MDP


class System:
    """M = I - γ P_π, factored once for any number of solves with it or its transpose.

    Derivatives of any order come from differentiating the equation M x = b, and reuse the factors.
    """

    def __init__(self, mdp: MDP, pi: PerPair, kernel: Kernel, factors: PyTree = None) -> None:
        self.chain = Chain.of(mdp, pi)
        self.criterion, fixed = criterion_of(mdp, kernel, pi.ndim - 2), lax.stop_gradient(self.chain)
        self._kernel, self._factors = kernel, kernel.factor(fixed) if factors is None else factors
        #: A bound on ‖M⁻¹‖∞, the longest discounted length of an episode. It is NaN if some never end.
        self.horizon = self.criterion.policy_horizon(fixed, kernel, self._factors)

    def factors_by_run(self) -> PyTree:
        """With any run axis last, so that each run can have a `System` of its own. Iteration has none to pass on."""
        if not self._kernel.is_direct:
            return None
        return (
            self._factors
            if self.chain.pi.ndim == 2
            else jax.tree.map(lambda x: jnp.moveaxis(x, self._kernel.run_axis, -1), self._factors)
        )

    def values(self, rewards: PerState, guess: PerState | None = None) -> PerState:
        """M⁻¹ rewards"""
        return self._solve(rewards, False, guess)

    def visits(self, start: PerState, guess: PerState | None = None) -> PerState:
        """M⁻ᵀ start"""
        return self._solve(start, True, guess)

    def _solve(self, b: PerState, transposed: bool, guess: PerState | None) -> PerState:
        pi, kernel, factors = self.chain.pi, self._kernel, self._factors
        b = jnp.broadcast_to(with_ndim(b, pi.ndim - 1), (len(pi), *pi.shape[2:]))
        guess, step = lax.stop_gradient(guess), self.chain.push if transposed else self.chain.pull
        inverse = functools.partial(
            lax.custom_linear_solve,
            lambda x: x - step(x),
            solve=lambda _, rhs: kernel.solve(factors, rhs, transposed, guess),
            transpose_solve=lambda _, rhs: kernel.solve(factors, rhs, not transposed, None),
        )
        return keep(self.criterion.accumulated(inverse, b, self.horizon))
