"""A policy's values under the average reward, behind the same names as the discounted ones."""

import functools

import jax.numpy as jnp
from jax import lax

from mdpgrad.backend.runs import keep, total, with_ndim
from mdpgrad.backend.types import PerPair, PerRun, PerState, PyTree
from mdpgrad.linear.kernel import Kernel
from mdpgrad.linear.long_run import LongRun
from mdpgrad.model.mdp import MDP
from mdpgrad.values.formulas import PolicyValues
from mdpgrad.values.softmax import centred


class AverageValues(PolicyValues):
    """`v` is the bias h, `value` the gain g, and `visits` the stationary law. All are NaN if g differs by state."""

    def _factor(self, mdp: MDP, kernel: Kernel, factors: PyTree) -> None:
        self.long_run = LongRun(mdp, self.policy.pi, kernel, self.start)

    def _values(self, guess: PerState | None) -> PerState:
        self.settled = self.long_run.settled(self.rewards)
        # Multiplying by NaN reaches the derivatives too. γ is 1, or NaN for an invalid traced model.
        gamma = with_ndim(lax.stop_gradient(self.mdp.gamma), self.settled.gain.ndim)
        self._validity = jnp.where(jnp.isnan(self.settled.gain_error), jnp.nan, gamma)
        return keep(self.settled.bias * self._validity[None])

    @property
    def value(self) -> PerRun:
        return self.settled.gain * self._validity

    @functools.cached_property
    def visits(self) -> PerState:
        return keep(self.settled.law * self._validity[None])

    def visits_from(self, start: PerState) -> PerState:
        """With one gain, every stationary law gives the same value and the same gap."""
        return self.visits

    @property
    def _rewards_and_drift(self) -> tuple[PerPair, PerPair]:
        drift = self.settled.drift * self._validity[None, None]
        return with_ndim(self.mdp.rewards, drift.ndim), drift

    @functools.cached_property
    def marginal_q(self) -> PerPair:  # type: ignore[override]
        """r - g + P h - h, which stays accurate where h is huge."""
        rewards, drift = self._rewards_and_drift
        return keep(rewards - self.value[None, None] + drift)

    @functools.cached_property
    def q(self) -> PerPair:
        """r - g + P h"""
        return self.marginal_q + self.v[:, None]

    @functools.cached_property
    def advantage(self) -> PerPair:
        # Subtracting g first would round away differences far below it.
        return centred(self.with_bonus(keep(jnp.add(*self._rewards_and_drift))), self.policy)

    @property
    def horizon(self) -> PerRun:
        return self.settled.mixing_time

    def size_of_terms(self, visits: PerState) -> PerRun:
        return total(visits * abs(self.rewards)) * self.settled.law_condition

    def error_bound(self) -> PerRun:
        """On the gain."""
        return self.settled.gain_error * self._validity + self._cancelled().max()

    @staticmethod
    def factors_like(mdp: MDP, kernel: Kernel) -> None:
        return None

    def factors_by_run(self) -> None:
        return None


def values_class(mdp: MDP) -> type[PolicyValues]:
    return AverageValues if mdp.criterion == "average" else PolicyValues
