"""What is optimised: the discounted sum of rewards, their total over an episode, or their long-run average.

A criterion says how values and visits follow from solves with M = I - γ P_π, and by how much an error in one
Bellman step can grow in them. That factor, a bound on ‖M⁻¹‖∞, is the *horizon*.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mdpgrad.backend.interrupts import only_if, while_any
from mdpgrad.backend.runs import keep, largest, total, with_ndim
from mdpgrad.backend.tracing import is_traced
from mdpgrad.backend.types import PerRun, PerState, PyTree
from mdpgrad.linear.kernel import Chain, Kernel
from mdpgrad.model.mdp import MDP

#: From b to M⁻¹ b, or to M⁻ᵀ b.
Inverse = Callable[[PerState], PerState]


@dataclasses.dataclass(frozen=True)
class Discounted:
    """Σ_t γᵗ r_t with γ < 1. Every policy has values."""

    gamma: Array

    @property
    def must_end(self) -> Array | bool:
        """For each run, whether a policy has values only if its episodes end."""
        return False

    @property
    def horizon(self) -> Array:
        """The horizon that holds for every policy. It is infinite where episodes `must_end`."""
        return 1 / (1 - lax.stop_gradient(self.gamma))

    def policy_horizon(self, chain: Chain, kernel: Kernel, factors: PyTree) -> PerRun:
        """The horizon of one policy, or NaN if it has no values."""
        return jnp.broadcast_to(self.horizon, chain.pi.shape[2:])

    def accumulated(self, inverse: Inverse, b: PerState, horizon: PerRun) -> PerState:
        """The values if `b` is the rewards, and the visits if it is the start: Σ_t Nᵗ b, for N = I - M."""
        return inverse(b)

    def values_and_horizon(
        self, chain: Chain, kernel: Kernel, rewards: PerState, guess: PerState | None
    ) -> tuple[PerState, PerRun]:
        """Both for one policy, without derivatives."""
        factors = kernel.factor(chain)
        horizon = self.policy_horizon(chain, kernel, factors)
        return keep(self.accumulated(lambda b: kernel.solve(factors, b, False, guess), rewards, horizon)), horizon

    def anchored(self, v: PerState) -> PerState:
        """What stands for `v` in value iteration."""
        return v


class Average(Discounted):
    """The reward per step, for sweeps of value iteration. Its solves are those of `long_run.py`."""

    @property
    def horizon(self) -> Array:
        """An error in one Bellman step moves the gain by no more than itself."""
        return lax.stop_gradient(self.gamma)

    def anchored(self, v: PerState) -> PerState:
        """Values grow by the gain at every step, and only their differences count."""
        return v - v[0]


class Total(Discounted):
    """Σ_t r_t until the episode ends, for the runs whose γ is 1. Any others are discounted."""

    @property
    def must_end(self) -> Array:
        return self.gamma == 1

    def policy_horizon(self, chain: Chain, kernel: Kernel, factors: PyTree) -> PerRun:
        """The mean length of the longest episode, max M⁻¹ 1."""

        def measure(horizon: PerRun, needed: Array) -> PerRun:
            ones = _ones(chain, kernel, needed)
            return jnp.where(needed, _longest(chain, kernel.in_norm().solve(factors, ones, False, None)), horizon)

        horizon = super().policy_horizon(chain, kernel, factors)
        return only_if(jnp.isinf(horizon), measure, horizon)

    def accumulated(self, inverse: Inverse, b: PerState, horizon: PerRun) -> PerState:
        return inverse(b * jnp.where(jnp.isnan(horizon), jnp.nan, 1).astype(b.dtype)[None])

    def values_and_horizon(
        self, chain: Chain, kernel: Kernel, rewards: PerState, guess: PerState | None
    ) -> tuple[PerState, PerRun]:
        """An iterative solver takes long to compile, so one copy of it finds the horizon if needed, and then V."""
        if kernel.is_direct:
            return super().values_and_horizon(chain, kernel, rewards, guess)
        factors = kernel.factor(chain)

        def solve_next(found: tuple[PerState, PerRun], _: Array) -> tuple[tuple[PerState, PerRun], Array]:
            _, horizon = found
            needed = jnp.isinf(horizon)
            b = lax.cond(needed, lambda: _ones(chain, kernel, needed), lambda: rewards)
            start = None if guess is None else jnp.where(needed, 0, guess)
            x = self.accumulated(lambda b: kernel.solve(factors, b, False, start), b, horizon)
            return (x, lax.cond(needed, lambda: _longest(chain, x), lambda: horizon)), needed

        return while_any(None, solve_next, (rewards, self.horizon))


def _longest(chain: Chain, steps: PerState) -> PerRun:
    """A bound on ‖M⁻¹‖∞ from `steps` ≈ M⁻¹ 1, or NaN.

    If the steps are positive and M·steps ≥ 1 - error > 0, then M⁻¹ ≥ 0 exists and M⁻¹ 1 ≤ steps / (1 - error),
    whatever rounding did to the solve.
    """
    longest = largest(steps)
    error = largest(abs(1 - steps + chain.pull(steps))) + 16 * jnp.finfo(steps.dtype).eps * longest
    return jnp.where((error < 0.5) & (largest(-steps) < 0), longest / (1 - error), jnp.nan)


def _ones(chain: Chain, kernel: Kernel, needed: Array) -> PerState:
    """1 in the `needed` runs, but NaN where no end can be reached if the kernel would otherwise iterate on and on."""
    ones = jnp.broadcast_to(needed.astype(chain.pi.dtype), chain.pi[:, 0].shape)
    if kernel.is_direct:
        return ones

    def add_predecessors(known: Array, _: Array) -> tuple[Array, Array]:
        reached = known | (chain.pull(known.astype(chain.pi.dtype)) > 0)
        return reached, (reached != known).any()

    ends_here = (total(chain.pi * chain.ending, 1) > 0) | (total(chain.pi, 1) == 0)
    can_end = while_any(None, add_predecessors, ends_here | ~needed[None])
    return jnp.where(can_end, ones, jnp.nan)


def may_need_ends(mdp: MDP) -> bool:
    """`Total` costs a longer program, so it serves only where γ is 1 or is not known while compiling."""
    return mdp.has_episodes and (is_traced(mdp.gamma) or 1 in np.asarray(mdp.gamma))


def criterion_of(mdp: MDP, kernel: Kernel, n_run_axes: int = 0) -> Discounted:
    kind = Average if mdp.criterion == "average" else Total if kernel.undiscounted else Discounted
    return kind(with_ndim(mdp.gamma, n_run_axes))
