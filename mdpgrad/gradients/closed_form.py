"""The regularised objective and its closed-form gradient, for one run or a trailing run axis."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from mdpgrad.backend.runs import inner, total, with_ndim
from mdpgrad.backend.slopes import held, infinite_where_moved, infinitely_steep
from mdpgrad.backend.stacking import over_runs, stacked
from mdpgrad.backend.types import PerPair, PerRun, PerState, PyTree
from mdpgrad.gradients.barrier import mean_divergence
from mdpgrad.gradients.problem import Problem
from mdpgrad.gradients.utility import Utility, Visitation, reads
from mdpgrad.values.average_values import values_class
from mdpgrad.values.formulas import PolicyValues
from mdpgrad.values.softmax import centred, uniform_over


class PolicyObjective:
    """L = μ·V - penalty at one set of parameters. An iterative kernel starts from the guesses."""

    def __init__(self, problem: Problem, params: PyTree, *guesses: PerState) -> None:
        self.problem, self.params, mdp = problem, params, problem.mdp
        scores, self._pull_back = jax.vjp(problem.scores, params)
        self.policy = problem.probabilities(scores)
        is_free, first = not problem.policy.has_logits, guesses or (None, None)
        self.values = values_class(mdp)(
            mdp, self.policy, problem.entropy, problem.kernel, problem.start, first, is_free
        )

    @property
    def visits(self) -> PerState:
        return self.values.visits

    @property
    def linearised(self) -> PolicyValues:
        """The values for the rewards whose policy gradient is that of L, here and to first order."""
        return self.values

    def uniform_policy(self) -> PerPair:
        return uniform_over(with_ndim(self.problem.mdp.mask, self.policy.pi.ndim), self.policy.pi.dtype)

    def penalty(self) -> PerRun:
        """λ · mean over states of KL(uniform ‖ π)"""
        uniform, barrier = self.uniform_policy(), self.problem.barrier
        divergence = mean_divergence(uniform, self.policy.log_pi)
        if self.problem.policy.has_logits:
            return barrier * jnp.where((barrier == 0) & jnp.isinf(divergence), 0, divergence)
        # At a probability of 0 the penalty is 0 for λ = 0 and infinite for any other, and so are its slopes.
        at_edge = (uniform > 0) & (self.policy.pi <= 0)
        in_pi = total(total(infinitely_steep(self.policy.pi, at_edge & jnp.expand_dims(barrier > 0, (0, 1))), 1))
        has_zero = at_edge.any((0, 1))
        edge = jnp.where(has_zero & (barrier > 0), jnp.inf, 0) + infinitely_steep(barrier, has_zero) - in_pi
        return barrier * divergence + edge

    def objective(self) -> PerRun:
        return self.values.value - self.penalty()

    def size_of_terms(self) -> PerRun:
        """Of all that rounds on the way to L."""
        return self.linearised.size_of_terms(self.visits) + self.penalty() + self.problem.barrier

    def score_gradient(self, visits: PerState) -> PerPair:
        """∂L/∂scores for these `visits`, with u the uniform policy.

        For logits:        visits · π · advantage + (λ/S) (u - π).
        For probabilities: visits · (Q - τ log π - τ) + (λ/S) u/π.
        """
        values, pi, uniform = self.linearised, self.policy.pi, self.uniform_policy()
        barrier_weight = jnp.expand_dims(self.problem.barrier / len(pi), (0, 1))
        if self.problem.policy.has_logits:
            return visits[:, None] * pi * values.advantage + barrier_weight * (uniform - pi)
        weight = 0 if values.entropy is None else jnp.expand_dims(values.entropy, (0, 1)) * visits[:, None]
        gradient = visits[:, None] * values.with_bonus(values.marginal_q) - weight
        gradient += barrier_weight * uniform / jnp.where(pi > 0, pi, 1)
        # Both regularisers are infinitely steep at the edge of the simplex.
        return jnp.where(uniform > 0, jnp.where((pi <= 0) & (barrier_weight + weight > 0), jnp.inf, gradient), 0)

    def pull_back(self, score_gradient: PerPair) -> PyTree:
        return self._pull_back(score_gradient)[0]

    def gradient(self) -> PyTree:
        return self.pull_back(self.score_gradient(self.visits))


def _steep_signs(utility: Utility, at: Visitation) -> Visitation:
    """±1 at the zeros where the utility is infinitely steep, as x log x is, and otherwise 0."""
    utility, at = jax.lax.stop_gradient((utility, at))

    def sign(x: Array, slope: Array) -> Array:
        return jnp.where((x == 0) & ~jnp.isfinite(slope), jnp.where(slope < 0, -1, 1), 0).astype(x.dtype)

    return jax.tree.map(sign, at, jax.grad(utility)(at))


def _utility(utility: Utility, at: Visitation) -> Array:
    """An infinite slope at a state that is never reached must not spoil the derivatives that leave it so."""
    return utility(jax.tree.map(lambda x, sign: held(x, sign != 0), at, _steep_signs(utility, at)))


class UtilityObjective(PolicyObjective):
    """L = U(π, visits, ...) - penalty.

    U depends on the policy through where it goes, and directly. With l the state-action occupancy, the first
    part has the policy gradient of the pseudo-rewards w = ∂U/∂(visits · π), so for logits

        ∂U/∂scores = visits · π · advantage_w + π (g - π·g) + h - π Σ_b h_b,   g = ∂U/∂π,  h = ∂U/∂log π.

    Only U itself is differentiated, and one factorisation serves the visits and advantage_w.
    """

    @functools.cached_property
    def visitation(self) -> Visitation:
        pi, visits, mask = self.policy.pi, self.visits, with_ndim(self.problem.mdp.mask, self.policy.pi.ndim)
        occupancy, log_pi = self.problem.mdp.occupancy_per_visit[None] * visits, self.policy.log_pi
        log_pi = log_pi if self.problem.policy.has_logits else jnp.where(pi > 0, log_pi, -jnp.inf)
        value = total(visits * self.values.rewards)
        return Visitation(pi, jnp.where(mask, log_pi, 0), value, visits, occupancy, occupancy[:, None] * pi)

    def _for_each_run(self, function: PyTree, at: Visitation) -> PyTree:
        return over_runs(function, self.problem.utility, stacked(at, self.problem.runs))

    def steep_part(self) -> PerRun:
        """0, with the slope of the quantities in which U is infinitely steep. The other derivatives leave those out."""
        signs = self._for_each_run(_steep_signs, self.visitation)
        return inner(
            signs, jax.tree.map(lambda sign, x: jnp.where(sign == 0, 0, x), signs, self.visitation), self.problem.runs
        )

    def worth(self, at: Visitation) -> PerRun:
        return self._for_each_run(_utility, at)

    def slopes(self, at: Visitation) -> Visitation:
        """∂U/∂x for each field x."""
        return self._for_each_run(jax.grad(_utility, 1), at)

    @functools.cached_property
    def _slopes(self) -> Visitation:
        return self.slopes(self.visitation)

    def _reads(self, field: str) -> bool:
        return self.problem.utility is not None and reads(self.problem.utility, field)

    def _per_visit(self, slopes: Visitation) -> PerState:
        return slopes.visits + self.problem.mdp.occupancy_per_visit[None] * slopes.occupancy

    def pseudo_rewards(self, slopes: Visitation) -> PerPair:
        mdp, pi = self.problem.mdp, self.policy.pi
        rewards = jnp.broadcast_to(self._per_visit(slopes)[:, None], pi.shape)
        if self._reads("state_action_occupancy"):
            rewards += mdp.occupancy_per_visit[None, None] * slopes.state_action_occupancy
        return rewards + slopes.value[None, None] * with_ndim(mdp.rewards, pi.ndim) if self._reads("value") else rewards

    @functools.cached_property
    def linearised(self) -> PolicyValues:  # type: ignore[override]
        entropy = None if self.problem.entropy is None else self._slopes.value * self.problem.entropy
        return self.values.for_rewards(self.pseudo_rewards(self._slopes), entropy)

    def objective(self) -> PerRun:
        return self.worth(self.visitation) - self.penalty()

    def size_of_terms(self) -> PerRun:
        return super().size_of_terms() + abs(self.worth(self.visitation))

    def score_gradient(self, visits: PerState) -> PerPair:
        gradient, slopes, pi = super().score_gradient(visits), self._slopes, self.policy.pi
        mask = with_ndim(self.problem.mdp.mask, pi.ndim)
        in_log = jnp.where(mask, slopes.log_pi, 0)
        if not self.problem.policy.has_logits:
            # A state's own visits count in Q_w, but do not depend on what is done there.
            direct = slopes.pi - (visits * self._per_visit(slopes))[:, None] + jnp.where(in_log == 0, 0, in_log / pi)
            # Unlike a logit, a probability can move a zero.
            signs = self._for_each_run(_steep_signs, self.visitation)
            onward = (
                self.values.for_rewards(self.pseudo_rewards(signs), None).marginal_q - self._per_visit(signs)[:, None]
            )
            return jnp.where(mask, infinite_where_moved(gradient + direct, visits[:, None] * onward + signs.pi), 0)
        if self._reads("pi"):
            gradient += pi * centred(slopes.pi, self.policy)
        if self._reads("log_pi"):
            # For a leading action h - π Σ h would cancel, so its entry is minus the sum of the others.
            is_leader = pi > 0.75
            others = jnp.where(is_leader, 0, in_log - pi * total(in_log, 1)[:, None])
            gradient += jnp.where(is_leader, -total(others, 1)[:, None], others)
        return gradient


def objective_of(problem: Problem, params: PyTree, *guesses: PerState) -> PolicyObjective:
    return (PolicyObjective if problem.utility is None else UtilityObjective)(problem, params, *guesses)
