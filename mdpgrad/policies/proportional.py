"""Policy classes that give probabilities, and not logits."""

from abc import abstractmethod

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.runs import has_underflowed, scrambled
from mdpgrad.backend.tracing import pytree
from mdpgrad.backend.types import AnyArray, Numbers, PyTree
from mdpgrad.model.checks import Checks, as_shaped
from mdpgrad.model.mdp import MDP
from mdpgrad.policies.base import Policy


@jax.custom_jvp
def _log(weights: Array, is_steep: Array) -> Array:
    return jnp.log(weights)


@_log.defjvp
def _log_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """A logit of -∞ carries no change in its weight, so what depends on one is NaN.

    That is the first derivative where a weight of 0 `is_steep`, and the second at any weight of 0.
    """
    weights, is_steep = primals
    is_zero = has_underflowed(weights)
    at_zero = jnp.where(is_steep, jnp.nan, _with_unknown_slope(weights, is_zero))
    return _log(*primals), jnp.where(is_zero, at_zero, 1 / jnp.where(is_zero, 1, weights)) * tangents[0]


@jax.custom_jvp
def _with_unknown_slope(x: Array, where: Array) -> Array:
    return jnp.zeros_like(x)


@_with_unknown_slope.defjvp
def _unknown_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _with_unknown_slope(*primals), jnp.where(primals[1], jnp.nan, 0) * tangents[0]


class Proportional(Policy):
    """π(a|s) ∝ weights[s, a]. A subclass defines `init` and `weights`, and every method for softmax classes serves it.

    At a weight of exactly 0 the gradient is right if that weight's own slope is 0, as for a square. Any other
    derivative there is NaN, or an error in a bare call.
    """

    @abstractmethod
    def weights(self, params: PyTree, mask: Bool[Array, "S A"]) -> Float[Array, "S A"]:
        """Probabilities, or any numbers of at least 0 in proportion to them. Unavailable actions' are ignored."""

    def scores(self, params: PyTree, mask: Array) -> Array:
        if type(self).project is not Policy.project:
            # A projection makes weights of 0 that do have a slope, which a logit cannot carry.
            raise InputError(
                f"{type(self).__name__} projects, so have its scores be probabilities, with has_logits = False"
            )
        weights = self.weights(params, mask)
        if weights.shape != mask.shape:
            raise InputError(f"weights must have shape {mask.shape}, [state, action], got {weights.shape}")
        # Without constraints a weight of 0 is mostly a minimum. A direction with no pattern shows where it is not.
        fixed = lax.stop_gradient(params)
        direction = jax.tree.map(lambda x: (1 + scrambled(x.shape) / 2**31).astype(x.dtype), fixed)
        _, slope = jax.jvp(lambda params: self.weights(params, mask), (fixed,), (direction,))
        weights = jnp.where(mask, weights, 1)
        is_steep = (weights == 0) & (abs(slope) > jnp.finfo(slope.dtype).eps * weights.max(1, keepdims=True))
        return jnp.where(mask, _log(weights, is_steep), -jnp.inf)


@pytree
class Escort(Proportional):
    """The escort transform π(a|s) ∝ |θ[s, a]|ᵖ, for p ≥ 1. A seed starts from the same policy as with `Softmax`."""

    params_dims = ("state", "action")

    p: Numbers = 2.0

    def check_model(self, mdp: MDP) -> None:
        p = as_shaped("p", self.p, ())
        Checks().entries("p", p, (p >= 1) & (p < float("inf")), "it must be finite and at least 1")

    def init(self, key: Array, mdp: MDP) -> Array:
        logits = jax.random.normal(key, mdp.mask.shape, mdp.dtype)
        return jnp.where(mdp.mask, jnp.exp(logits / jnp.asarray(self.p, mdp.dtype)), 0)

    def uniform(self, mdp: MDP) -> Array:
        return jnp.ones_like(mdp.rewards)

    def shaped(self, name: str, params: Numbers, mdp: MDP) -> AnyArray:
        return as_shaped(name, params, (mdp.n_states, mdp.n_actions)).astype(mdp.dtype)

    def weights(self, params: Array, mask: Array) -> Array:
        p, size = jnp.asarray(self.p, params.dtype), jnp.where(mask, abs(params), 0)
        # Scaling keeps a large power from overflowing.
        return (size / lax.stop_gradient(size.max(1, keepdims=True))) ** jnp.where(p >= 1, p, jnp.nan)

    def pull_back_bound(self, params: Array, mask: Array, bound: Array) -> Array:
        return jnp.where(has_underflowed(params), 0, bound * jnp.asarray(self.p, params.dtype) / abs(params))
