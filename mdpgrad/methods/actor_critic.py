"""An actor-critic with a linear critic. It uses only what a user's own method can."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from mdpgrad.methods.base import Method
from mdpgrad.methods.point import Point
from mdpgrad.policies import Policy


@dataclass(frozen=True)
class ActorCritic(Method):
    """The expected updates of a one-step actor-critic, whose critic is v = `features[S, d]` · w, from w = 0.

        δ(s, a) = r + γ E v(next) - v(s)
        w ← w + critic_step_size · Σ occupancy(s) π(a|s) δ(s, a) features(s)
        θ ← θ + η Σ visits(s) π(a|s) δ(s, a) ∇log π(a|s)

    Its state is w. It records the `critic_error`, the mean of (v - V)² under the occupancy.
    """

    features: ArrayLike
    critic_step_size: ArrayLike

    needs_discount = True
    field_ranges: ClassVar = {"critic_step_size": (0, np.inf)}

    def check(self, policy: Policy, regularisers: set[str]) -> None:
        self.require(policy.has_logits, "needs a softmax policy class")
        self.require(not regularisers, "takes no barrier or entropy")
        self.require(np.ndim(self.features) == 2, "needs features with the axes [state, feature]")

    def serves_utility(self, policy: Policy) -> bool:
        return False

    def init(self, params: PyTree) -> Array:
        return jnp.zeros(np.shape(self.features)[1], jax.tree.leaves(params)[0].dtype)

    def critic(self, w: Array) -> Array:
        """v = features · w"""
        return (jnp.asarray(self.features, w.dtype) * w[None]).sum(1)

    def step(self, point: Point, w: Array) -> tuple[PyTree, Array]:
        mdp, (v, to_weights) = point.mdp, jax.vjp(self.critic, w)
        self.require(len(v) == mdp.n_states, f"needs a row of features for each of the {mdp.n_states} states")
        error = mdp.rewards + mdp.gamma * mdp.expect(v) - v[:, None]
        mean_error = (point.pi * error).sum(1)
        (for_critic,) = to_weights((1 - mdp.gamma) * point.visits * mean_error)
        # ∇log π(a|s) is the gradient of a's logit, less the mean of those gradients.
        _, to_params = jax.vjp(point.scores_at, point.params)
        (for_actor,) = to_params(point.visits[:, None] * point.pi * (error - mean_error[:, None]))
        return point.moved(for_actor, point.step_size), w + self.critic_step_size * for_critic

    def recorders(self) -> dict[str, Callable[[Point], Array]]:
        def critic_error(point: Point) -> Array:
            return (1 - point.mdp.gamma) * (point.visits * (self.critic(point.state) - point.v) ** 2).sum()

        return {"critic_error": critic_error}
