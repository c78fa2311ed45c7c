"""Natural gradients and mirror descent."""

import warnings
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from mdpgrad.backend.runs import contract
from mdpgrad.backend.tracing import static
from mdpgrad.backend.types import Numbers, PerRun, PyTree
from mdpgrad.linear.system import System
from mdpgrad.methods.base import Method, built_in, reciprocal
from mdpgrad.methods.fisher import natural_direction, pseudo_solve
from mdpgrad.methods.point import Point, problem_of
from mdpgrad.model.checks import Checks, as_shaped
from mdpgrad.model.mdp import MDP
from mdpgrad.policies import Direct, LogLinear, Policy, Softmax
from mdpgrad.policies.base import acts_as
from mdpgrad.theory.constants import reward_range
from mdpgrad.values.softmax import uniform_over


def _improving_step(advantage: Array) -> Array:
    """Raises the most promising action's logit by 2, and moves none by more than 10⁶."""
    return 2 * reciprocal(jnp.maximum(advantage.max(), 2e-6 * abs(advantage).max()))


@built_in
class NaturalGradient(Method):
    """θ ← θ + η F⁺∇L, with F the Fisher matrix under the occupancy of μ.

    For the tabular softmax this is θ += η·advantage/(1 - γ), and without a `step_size` each step raises the most
    promising logit by 2. With entropy, the theory needs η ≤ (1 - γ)/τ, and beyond twice that the logits diverge.
    `LogLinear` gets the exact pseudo-inverse and a network damped conjugate gradients; their default is a line
    search. Under the average reward, 1 takes the place of 1 - γ.
    """

    needs_occupancy = True

    def check(self, policy: Policy, regularisers: set[str]) -> None:
        self.require(policy.has_logits, "needs a softmax policy class")
        has_closed_form = not acts_as(policy, Softmax) or "barrier" not in regularisers
        self.require(has_closed_form, "has no tabular step with a barrier; use entropy")

    def serves_utility(self, policy: Policy) -> bool:
        return not acts_as(policy, Softmax)

    def direction(self, point: Point) -> PyTree:
        return natural_direction(point)

    def default_step_size(self, point: Point) -> Array | None:
        if not acts_as(point.policy, Softmax):
            return None
        step = _improving_step(point.advantage)
        return point.mdp.occupancy_per_visit * (step if point.entropy is None else jnp.minimum(step, 1 / point.entropy))

    def check_step_size(self, step_size: PerRun, entropy: PerRun | None, mdp: MDP, policy: Policy) -> None:
        # The advantage holds -τ log π, so a step multiplies the logits by 1 - ητ/(1 - γ) before it adds Q. They can
        # then grow for hundreds of steps and stay finite, with a gradient of 0 as if the run had converged.
        if entropy is None or not acts_as(policy, Softmax) or self.overrides(NaturalGradient, "direction", "step"):
            return
        if (np.multiply(step_size, entropy) > 2 * mdp.occupancy_per_visit).any():
            advice = "its theory needs step_size * entropy <= 1 - gamma"
            warnings.warn(f"NaturalGradient diverges where step_size * entropy > 2 (1 - gamma); {advice}", stacklevel=1)

    def takes_line_search(self, policy: Policy) -> bool:
        return not acts_as(policy, Softmax) and self.steps_like(NaturalGradient)


@built_in
class QNaturalGradient(Method):
    """Q-NPG for `LogLinear`: θ ← θ + η w, where w·φ is the least-squares fit to Q, with ‖w‖ ≤ `radius`.

    The fit is weighted by the discounted visits from a state drawn from μ and a uniform first action. Its
    mean squared error is recorded as `approximation_error`. By default no logit moves by more than 2.
    """

    needs_discount = True

    radius: Numbers = None

    def check(self, policy: Policy, regularisers: set[str]) -> None:
        self.require(acts_as(policy, LogLinear), "needs policy=LogLinear(features)")
        self.require(not regularisers, "takes no barrier or entropy")

    def check_numbers(self, checks: Checks) -> None:
        if self.radius is not None:
            checks.require(
                as_shaped("radius", self.radius, ()) > 0, lambda _: "QNaturalGradient needs a radius above 0"
            )

    def serves_utility(self, policy: Policy) -> bool:
        return False

    def _fit(self, point: Point) -> tuple[Array, Array]:
        mdp, features = problem_of(point).mdp, point.policy.features.astype(point.q.dtype)  # type: ignore[attr-defined]
        first = point.mu[:, None] * uniform_over(mdp.mask, mdp.dtype)
        later = System(mdp, point.pi, problem_of(point).kernel).visits(mdp.storage.inflow(first))
        weights = (1 - mdp.gamma) * (first + mdp.gamma * later[:, None] * point.pi)
        covariance = contract("sa,sai,saj->ij", weights, features, features)
        w = pseudo_solve(covariance, contract("sa,sai->i", weights * point.q, features), self.radius)
        return w, (weights * (point.scores_at(w) - point.q) ** 2).sum()

    def direction(self, point: Point) -> PyTree:
        return self._fit(point)[0]

    def default_step_size(self, point: Point) -> Array:
        fitted = point.scores_at(self.direction(point))
        relative = jnp.where(point.mdp.mask, fitted - (point.pi * fitted).sum(1, keepdims=True), 0)
        return 2 * reciprocal(abs(relative).max())

    def recorders(self) -> dict[str, Callable[[Point], Array]]:
        return {"approximation_error": lambda point: self._fit(point)[1]}


@built_in
class MirrorDescent(Method):
    """In each state, π ← argmax_p η·⟨Q, p⟩ - divergence(p, π) (Xiao 2022).

    Args:
        geometry: "kl", for `Softmax`, gives π·exp(ηQ)/Z; this η is `NaturalGradient`'s over 1 - γ, and
            entropy goes inside the argmax. "euclidean", for `Direct`, gives the projection of π + ηQ.
        growing: use η/γᵏ at step k, which converges linearly. η is then 1/R by default.
    """

    geometry: Literal["kl", "euclidean"] = static(default="kl")
    growing: bool = static(default=False)

    def __post_init__(self) -> None:
        self.require(self.geometry in ("kl", "euclidean"), f'takes geometry "kl" or "euclidean", got {self.geometry!r}')

    def check_model(self, mdp: MDP) -> None:
        super().check_model(mdp)
        self.require(mdp.has_episodes or not self.growing, "grows its step by 1/gamma, which the average reward lacks")

    def default_policy(self) -> Policy:
        return Softmax() if self.geometry == "kl" else Direct()

    def check(self, policy: Policy, regularisers: set[str]) -> None:
        self.refuse_direction(MirrorDescent)
        if self.geometry == "kl":
            self.require(acts_as(policy, Softmax), "needs policy=Softmax() for the KL geometry")
            self.require("barrier" not in regularisers, "takes no barrier")
        else:
            is_plain = isinstance(policy, Direct) and not policy.last_takes_rest
            self.require(is_plain, "needs policy=Direct() for the Euclidean geometry")
            self.require(not regularisers, "takes no barrier or entropy in the Euclidean geometry")

    def serves_utility(self, policy: Policy) -> bool:
        return False

    def step_taken(self, point: Point, new_state: PyTree) -> Array:
        if not self.growing:
            return point.step_size
        most = jnp.finfo(point.step_size.dtype).max ** (1 / 3)
        return point.step_size * (1 / jnp.maximum(point.mdp.gamma ** point.step.astype(point.v.dtype), 1 / most))

    def step(self, point: Point, state: PyTree) -> tuple[PyTree, PyTree]:
        step_size = MirrorDescent.step_taken(self, point, state)
        if self.geometry == "euclidean":
            return point.moved(point.advantage, step_size), state
        if point.entropy is not None:
            step_size /= 1 + step_size * point.entropy
        return point.log_pi + step_size * point.advantage, state

    def default_step_size(self, point: Point) -> Array:
        if not self.growing:
            return _improving_step(point.advantage)
        return reciprocal(reward_range(point.mdp) + (0 if point.entropy is None else point.entropy))
