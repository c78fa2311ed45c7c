"""The greedy step of dynamic programming, hard and soft."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from mdpgrad.backend.runs import first_largest
from mdpgrad.backend.types import PerPair, PerState
from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import of_action
from mdpgrad.values.softmax import ActionProbabilities, as_flags, from_logits


class Greedy(NamedTuple):
    policy: ActionProbabilities
    actions: Int[Array, " S"]
    #: The value that the policy gets from Q.
    v: PerState


def available(mdp: MDP, q: PerPair) -> PerPair:
    return jnp.where(mdp.mask, q, -jnp.inf)


def deterministic(actions: Array, like: PerPair) -> ActionProbabilities:
    chosen = as_flags(actions, like.shape)
    log_pi = jnp.where(chosen, 0, -jnp.inf).astype(like.dtype)
    return ActionProbabilities(chosen.astype(like.dtype), chosen, log_pi, jnp.zeros_like(like[:, 0]))


def greedy(mdp: MDP, q: PerPair, entropy: Array | None, actions: Array | None = None) -> Greedy:
    """The best policy for `q`. `actions` settles ties."""
    actions = first_largest(available(mdp, lax.stop_gradient(q))) if actions is None else actions
    best, hard = of_action(q, actions), deterministic(actions, q)
    if entropy is None:
        return Greedy(hard, actions, best)
    soft = from_logits((q - lax.stop_gradient(best)[:, None]) / jnp.where(entropy > 0, entropy, 1), mdp.mask)
    policy = jax.tree.map(lambda if_soft, if_hard: jnp.where(entropy > 0, if_soft, if_hard), soft, hard)
    return Greedy(policy, actions, best - entropy * of_action(policy.log_pi, actions))
