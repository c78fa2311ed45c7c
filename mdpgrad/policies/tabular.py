"""Policies with one parameter for each state and action."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mdpgrad.backend.runs import keep
from mdpgrad.backend.tracing import namespace, pytree, static
from mdpgrad.backend.types import AnyArray, Numbers
from mdpgrad.model.checks import Checks, as_operand, as_shaped, require_shape, rounding_allowance
from mdpgrad.model.mdp import MDP
from mdpgrad.policies.base import Policy


@pytree
class Softmax(Policy):
    """π(a|s) ∝ exp θ[s, a]. A random start draws each logit from the standard normal distribution."""

    params_dims = ("state", "action")

    def init(self, key: Array, mdp: MDP) -> Array:
        # The same numbers as for the shape [S, A], from one long loop that vectorises.
        draws = keep(jax.random.normal(key, (mdp.mask.size,), mdp.dtype))
        return jnp.where(mdp.mask, draws.reshape(mdp.mask.shape), 0)

    def uniform(self, mdp: MDP) -> Array:
        return jnp.zeros_like(mdp.rewards)

    def shaped(self, name: str, params: Numbers, mdp: MDP) -> AnyArray:
        logits = require_shape(name, as_operand(name, params), (mdp.n_states, mdp.n_actions))
        return logits if logits.dtype == mdp.dtype else logits.astype(mdp.dtype)

    def scores(self, params: Array, mask: Array) -> Array:
        return params

    def pull_back_bound(self, params: Array, mask: Array, bound: Array) -> Array:
        return bound


@pytree
class Direct(Policy):
    """π(a|s) = θ[s, a]. Optimisation projects each step back onto the valid parameters.

    With `last_takes_rest`, θ is `[S, A - 1]` and each state's last available action has what is left.
    Parameters of unavailable actions are ignored. A random start is uniform on the simplex.
    """

    has_logits = False
    params_dims = ("state", "action")

    last_takes_rest: bool = static(default=False)

    def _free(self, mask: AnyArray) -> Any:
        """Which actions have a parameter of their own."""
        return mask & (mask[:, ::-1].cumsum(1)[:, ::-1] > 1) if self.last_takes_rest else mask

    def _as_params(self, table: AnyArray) -> Any:
        return table[:, :-1] if self.last_takes_rest else table

    def _from_weights(self, weights: Array, mask: Array) -> Array:
        weights = jnp.where(mask, weights, 0)
        return self._as_params(jnp.where(self._free(mask), weights / weights.sum(1, keepdims=True), 0))

    def init(self, key: Array, mdp: MDP) -> Array:
        draws = jax.random.exponential(key, mdp.mask.shape, mdp.dtype)
        return self._from_weights(draws + jnp.finfo(mdp.dtype).eps, mdp.mask)

    def uniform(self, mdp: MDP) -> Array:
        return self._from_weights(jnp.ones_like(mdp.rewards), mdp.mask)

    def shaped(self, name: str, params: Numbers, mdp: MDP) -> AnyArray:
        return as_shaped(name, params, (mdp.n_states, mdp.n_actions - self.last_takes_rest)).astype(mdp.dtype)

    def checked(self, name: str, params: Numbers, mdp: MDP) -> AnyArray:
        params, checks = self.shaped(name, params, mdp), Checks(mdp.labels)
        xp = namespace(params, mdp.mask)
        used = xp.where(self._as_params(self._free(xp.asarray(mdp.mask))), params, 0)
        checks.entries(name, used, used >= 0, "with Direct, a parameter is a probability")
        mass, allowance = used.sum(1), rounding_allowance(mdp.n_actions)
        rule = "at most 1" if self.last_takes_rest else "1"
        valid = (mass <= 1 + allowance) & ((mass >= 1 - allowance) | self.last_takes_rest)
        checks.require(valid, lambda at: f"{name} sums to {mass[at]:.9g} at {checks.place(at)}; it must be {rule}")
        # A row that misses 1 by rounding would change V by 1/(1 - γ) times as much.
        mass = xp.maximum(mass, 1) if self.last_takes_rest else mass
        return checks.poison(params / (mass if xp is np else jax.lax.stop_gradient(mass))[:, None])

    def scores(self, params: Array, mask: Array) -> Array:
        if not self.last_takes_rest:
            return jnp.where(mask, params, 0)
        free = self._free(mask)
        given = jnp.where(free, jnp.pad(params, ((0, 0), (0, 1))), 0)
        return jnp.where(mask & ~free, 1 - given.sum(1, keepdims=True), given)

    def project(self, params: Array, mask: Array) -> Array:
        from optax.projections import projection_simplex  # slow to import, and few runs need it

        if not params.size:
            return params
        free = self._as_params(self._free(mask))
        # The projection ignores a shift, and gives nothing to an entry more than 1 below the largest.
        top = jnp.where(free, params, -jnp.inf).max(1, keepdims=True)
        on_simplex = jax.vmap(projection_simplex)(jnp.where(free, jnp.maximum(params - top, -2), -2))
        on_simplex = on_simplex.astype(params.dtype)
        if not self.last_takes_rest:
            return on_simplex
        clipped = jnp.where(free, jnp.maximum(params, 0), 0)
        return jnp.where(clipped.sum(1, keepdims=True) <= 1, clipped, on_simplex)
