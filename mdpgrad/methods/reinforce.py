"""REINFORCE: ascent on gradients estimated from sampled episodes."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mdpgrad.backend.memory import require_memory
from mdpgrad.backend.shards import varying
from mdpgrad.backend.traces import jit_package_function
from mdpgrad.backend.tracing import static
from mdpgrad.backend.types import Numbers, PyTree
from mdpgrad.gradients.closed_form import PolicyObjective
from mdpgrad.gradients.objective import DEFAULT_POLICY
from mdpgrad.gradients.problem import Problem, at_params, checked_problem
from mdpgrad.linear.choice import choose_kernel
from mdpgrad.methods.base import Method, built_in, reciprocal
from mdpgrad.methods.point import Point, problem_of
from mdpgrad.model.checks import Checks, as_count
from mdpgrad.model.mdp import MDP, check_single
from mdpgrad.policies import Policy
from mdpgrad.sampling.rollout import first_states, transition
from mdpgrad.theory.constants import reward_range

#: Episodes are followed until the discount has fallen to this, which leaves no measurable bias.
_NEGLIGIBLE_DISCOUNT = 1e-9


@built_in
class Reinforce(Method):
    """θ ← θ + η · the mean over episodes of Σ_t γᵗ ∇log π(a_t|s_t) (G_t - b(s_t)). By default η = (1 - γ)/R.

    Args:
        episodes: episodes per step.
        baseline: whether b is the exact V, or 0.
        horizon: cut episodes after this many steps, which biases the estimate. By default they go on
            until γᵗ < 10⁻⁹.
    """

    is_differentiable: ClassVar[bool] = False
    needs_discount: ClassVar[bool] = True

    episodes: int = static(default=16)
    baseline: bool = static(default=True)
    horizon: int | None = static(default=None)

    def __post_init__(self) -> None:
        as_count("episodes", self.episodes)
        as_count("horizon", 1 if self.horizon is None else self.horizon)

    def check(self, policy: Policy, regularisers: set[str]) -> None:
        self.require(policy.has_logits, "needs a softmax policy class")

    def check_model(self, mdp: MDP) -> None:
        super().check_model(mdp)
        # Each episode holds a row of the policy and about eight numbers.
        size = self.episodes * (mdp.n_actions + 8) * mdp.dtype.itemsize
        require_memory(size, f"Reinforce(episodes={self.episodes})", "lower episodes")

    def serves_utility(self, policy: Policy) -> bool:
        return False

    def estimate(
        self,
        key: Array,
        params: PyTree,
        mdp: MDP,
        *,
        policy: Policy = DEFAULT_POLICY,
        mu: Numbers = None,
        barrier: Numbers = 0,
        entropy: Numbers = 0,
    ) -> PyTree:
        """One estimate of `policy_gradient`, in the form that `check_estimator` takes."""
        check_single(mdp)
        problem = checked_problem(Checks(), mdp, policy, mu, barrier, entropy, choose_kernel(mdp, "auto"))
        self.check(policy, set())
        self.check_model(mdp)
        # Only these three settings reach the estimate, whatever else a subclass holds.
        settings = Reinforce(self.episodes, self.baseline, self.horizon)
        return _compiled_estimate(settings, key, *at_params(problem, params), None)

    def direction(self, point: Point) -> PyTree:
        if self.overrides(Reinforce, "estimate"):
            weights = {"barrier": point.barrier, "entropy": 0 if point.entropy is None else point.entropy}
            return self.estimate(point.key, point.params, point.mdp, policy=point.policy, mu=point.mu, **weights)
        return _estimate(self, point.key, point.params, problem_of(point), point.v)

    def default_step_size(self, point: Point) -> Array:
        # Without a baseline the noise follows the size of the rewards, and not just their range.
        scale = (
            reward_range(point.mdp)
            if self.baseline
            else 2 * abs(point.mdp.rewards).max(where=point.mdp.mask, initial=0)
        )
        return (1 - point.mdp.gamma) * reciprocal(
            scale + point.barrier + (0 if point.entropy is None else point.entropy)
        )


class _Episodes(NamedTuple):
    time: Array
    states: Array
    #: γᵗ, and 0 once an episode has ended.
    discount: Array
    to_go: Array
    #: For each state and action, the sum of γᵗ (G_t - b(s_t)) over the times that it was taken.
    credit: Array


def _estimate(method: Reinforce, key: Array, params: PyTree, problem: Problem, v: Array | None) -> PyTree:
    here, mdp = PolicyObjective(problem, params), problem.mdp
    pi, rewards = here.policy.pi, here.values.with_bonus(mdp.rewards)
    baseline = (here.values.v if v is None else v) if method.baseline else jnp.zeros_like(mdp.start)
    starts = first_states(key, problem.start, method.episodes)

    def walk(to_go: Array) -> _Episodes:
        """Credit each action with `to_go`, the discounted return that is left, and subtract each reward."""

        def one_step(now: _Episodes) -> _Episodes:
            time, states, discount, to_go, credit = now
            actions, following, goes_on = transition(key, time, mdp, pi, states)
            credit = credit.at[states, actions].add(jnp.where(discount > 0, to_go - discount * baseline[states], 0))
            to_go -= discount * rewards[states, actions]
            return _Episodes(time + 1, following, jnp.where(goes_on, discount * mdp.gamma, 0), to_go, credit)

        def unfinished(now: _Episodes) -> Array:
            return (now.discount.max() > _NEGLIGIBLE_DISCOUNT) & (method.horizon is None or now.time < method.horizon)

        return lax.while_loop(
            unfinished, one_step, varying(_Episodes(jnp.array(0), starts, jnp.ones_like(to_go), to_go, 0 * pi))
        )

    # Walking the same episodes twice, first for their returns, needs no memory for their length.
    credit = walk(-walk(jnp.zeros(method.episodes, mdp.dtype)).to_go).credit / method.episodes
    from_barrier = problem.barrier / mdp.n_states * (here.uniform_policy() - pi)
    return here.pull_back(credit - pi * credit.sum(1, keepdims=True) + from_barrier)


_compiled_estimate = jit_package_function(_estimate)
