"""V, Q and the advantage of a policy, written once for a single run and for a trailing run axis."""

import copy
import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mdpgrad.backend.runs import keep, largest, total, with_ndim
from mdpgrad.backend.slopes import infinitely_steep
from mdpgrad.backend.types import Mask, PerPair, PerRun, PerState, PyTree
from mdpgrad.linear.kernel import BACKUP_ROUNDING, Kernel
from mdpgrad.linear.system import System
from mdpgrad.model.mdp import MDP
from mdpgrad.values.absorbing import going_on, resting_states
from mdpgrad.values.softmax import ActionProbabilities, centred


def backup(mdp: MDP, v: PerState) -> PerPair:
    """Q = r + γ P v"""
    gamma = jnp.expand_dims(with_ndim(mdp.gamma, v.ndim - 1), (0, 1))
    return keep(with_ndim(mdp.rewards, v.ndim + 1) + gamma * mdp.storage.expect(v))


def backup_scale(mdp: MDP, v: PerState, q: PerPair) -> PerPair:
    """The size of the terms that add up to `q` in the backup of `v`, which sets its rounding error."""
    # Values of one sign cancel nowhere, which saves a pass over the model.
    mixed = (v.min() < 0) & (v.max() > 0)
    return abs(mdp.rewards) + lax.cond(
        mixed, lambda: mdp.gamma * mdp.storage.expect(abs(v)), lambda: abs(q - mdp.rewards)
    )


def rounding_of_sum(terms: int | Array, dtype: np.dtype) -> float | Array:
    """Relative to its largest term's size, the rounding of a mean: each addition may lose half a unit."""
    return terms / 2 * float(jnp.finfo(dtype).eps)


def error_bound(terms: int | Array, v: PerState, residual: PerState, horizon: PerRun) -> PerRun:
    """How far `v` can be from the fixed point of a Bellman operator that moves it by `residual`.

    That is ‖residual‖∞ · horizon, once the residual includes the rounding of a backup with so many `terms`.
    """
    # In a backup that lands near v, the reward is at most twice as large as v.
    rounding = (2 * BACKUP_ROUNDING * jnp.finfo(v.dtype).eps + rounding_of_sum(terms, v.dtype)) * largest(abs(v))
    return (largest(abs(residual)) + rounding) * horizon


def with_bonus(x: PerPair, policy: ActionProbabilities, entropy: PerRun | None) -> PerPair:
    """x - τ log π. The logarithm comes from the logits, so it stays right where π underflows."""
    if entropy is None:
        return x
    log_pi = policy.log_pi
    return x - jnp.expand_dims(entropy, (0, 1)) * jnp.where(log_pi == -jnp.inf, 0, log_pi)


def edge_of_entropy(pi: PerPair, mask: Mask, entropy: PerRun) -> PerState:
    """Zero, with the infinite slope that -τ π log π has where a free probability is 0."""
    is_steep = with_ndim(mask, pi.ndim) & (pi <= 0) & (jnp.expand_dims(entropy, (0, 1)) > 0)
    return total(infinitely_steep(pi, is_steep), 1)


class PolicyValues:
    """The values of a policy. `entropy` is τ, or None to leave the entropy terms out of the program.

    With `is_free`, the policy's probabilities are the variables, and not its logits. `rewards` take the place of
    the model's, whose own still decide where episodes end. An iterative kernel starts from the `guesses` of V and of
    the visits. These are the discounted values, and `values_class` gives the class for a model's criterion.
    """

    def __init__(
        self,
        mdp: MDP,
        policy: ActionProbabilities,
        entropy: PerRun | None,
        kernel: Kernel,
        start: PerState,
        guesses: tuple[PerState | None, ...] = (None, None),
        is_free: bool = False,
        factors: PyTree = None,
        rewards: PerPair | None = None,
    ) -> None:
        self.policy, self.start, self._is_free, self.entropy = policy, start, is_free, entropy
        v_guess, self._visits_guess = guesses
        self._factor(mdp, kernel, factors)
        self._solve(mdp if rewards is None else dataclasses.replace(mdp, rewards=rewards), entropy, v_guess)

    def _factor(self, mdp: MDP, kernel: Kernel, factors: PyTree) -> None:
        self._rests = resting_states(mdp, self.entropy, kernel, self.policy.pi.shape[2:])
        self.system = System(mdp, going_on(self.policy.pi, self._rests), kernel, factors)

    def _solve(self, mdp: MDP, entropy: PerRun | None, guess: PerState | None) -> None:
        self.mdp, self.entropy, pi = mdp, entropy, self.policy.pi
        self.rewards = total(pi * self.with_bonus(with_ndim(mdp.rewards, pi.ndim)), 1)
        if self._is_free and entropy is not None:
            self.rewards += edge_of_entropy(pi, mdp.mask, entropy)
        self.v = self._values(guess)

    def _values(self, guess: PerState | None) -> PerState:
        return self.system.values(self.rewards, guess)

    def for_rewards(self, rewards: PerPair, entropy: PerRun | None) -> "PolicyValues":
        """The same policy's values for other rewards, from the same factors."""
        other = copy.copy(self)
        for cached in ("q", "marginal_q", "advantage"):
            vars(other).pop(cached, None)
        other._solve(dataclasses.replace(self.mdp, rewards=rewards), entropy, None)
        return other

    def with_bonus(self, x: PerPair) -> PerPair:
        return with_bonus(x, self.policy, self.entropy)

    @functools.cached_property
    def q(self) -> PerPair:
        q = backup(self.mdp, self.v)
        return q if self._rests is None else jnp.where(self._rests, with_ndim(self.mdp.rewards, q.ndim), q)

    @functools.cached_property
    def advantage(self) -> PerPair:
        return centred(self.with_bonus(self.q), self.policy)

    @property
    def marginal_q(self) -> PerPair:
        """What each visit adds to the derivative of `value` in a free probability, without the entropy bonus."""
        return self.q

    @property
    def value(self) -> PerRun:
        return total(self.start * self.v)

    @functools.cached_property
    def visits(self) -> PerState:
        return self.system.visits(self.start, self._visits_guess)

    def visits_from(self, start: PerState) -> PerState:
        return self.system.visits(start)

    @property
    def horizon(self) -> PerRun:
        """By how much an error in one Bellman step can grow in `v`."""
        return self.system.horizon

    def size_of_terms(self, visits: PerState) -> PerRun:
        """Of all that rounds on the way to `value`."""
        return total(abs(visits * self.v))

    def _cancelled(self) -> PerState:
        """Rewards of both signs can cancel in their mean, and leave more rounding than the size of v suggests."""
        return 2 * jnp.finfo(self.v.dtype).eps * total(self.policy.pi * abs(self.mdp.rewards), 1)

    def error_bound(self) -> PerRun:
        """For one run."""
        residual = abs(total(self.policy.pi * self.with_bonus(self.q), 1) - self.v) + self._cancelled()
        return error_bound(self.mdp.storage.rounding_terms + self.mdp.n_actions, self.v, residual, self.horizon)

    @staticmethod
    def factors_like(mdp: MDP, kernel: Kernel) -> PyTree:
        """With the shapes of `factors_by_run` for one run."""
        return System(mdp, mdp.rewards, kernel).factors_by_run()

    def factors_by_run(self) -> PyTree:
        return self.system.factors_by_run()
