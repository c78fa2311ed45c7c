"""Actions that lead towards a goal, chosen from the transitions alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from mdpgrad.backend.interrupts import while_any
from mdpgrad.backend.runs import first_largest, largest, take
from mdpgrad.backend.types import PairFlags, PerPair
from mdpgrad.linear.choice import DIRECT_LIMIT
from mdpgrad.linear.kernel import Kernel
from mdpgrad.linear.kernels.elimination import Elimination
from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import Sparse
from mdpgrad.values.softmax import as_flags


class Route(NamedTuple):
    #: Together they reach the goal from every state from which any allowed actions do.
    actions: Int[Array, " S"]
    #: Pairs that are known to have a chance of coming closer to the goal.
    approaches: PairFlags


def _by_elimination(mdp: MDP, allowed: PairFlags, arrival: PerPair, kernel: Elimination) -> Route:
    """The shortest paths when a move of probability p has length 1 - log p, in about the time of one solve.

    Unlike values, these lengths never underflow.
    """

    def length(chance: Array, is_allowed: Array) -> Array:
        return jnp.where(is_allowed & (chance > 0), 1 - jnp.log(chance.astype(float)), jnp.inf)

    storage = mdp.storage
    assert isinstance(storage, Sparse)
    pairs, successors = storage.rows.entry_positions()
    moves, last_move = length(storage.probabilities(), storage.per_entry(allowed)), length(arrival, allowed)
    distance = kernel.distances(moves, last_move.min(1))

    def least(per_pair: Array, per_entry: Array) -> Array:
        return per_pair.ravel().at[pairs].min(per_entry).reshape(per_pair.shape)

    beyond = take(distance, jnp.asarray(successors))
    through = least(last_move, moves + beyond)
    nearest = least(jnp.where(last_move < jnp.inf, 0, last_move), jnp.where(moves < jnp.inf, beyond, jnp.inf))
    preference = jnp.where(allowed, -jnp.minimum(through, jnp.finfo(through.dtype).max), -jnp.inf)
    return Route(first_largest(preference), nearest < distance[:, None])


def _by_sweeps(mdp: MDP, allowed: PairFlags, arrival: PerPair, kernel: Kernel) -> Route:
    """Spread out from the goal, by one move in each pass over the model."""

    def widen(last: tuple[Array, Array], _: Array) -> tuple[tuple[Array, Array], Array]:
        reached, actions = last
        chance = jnp.where(allowed, arrival + mdp.storage.expect(reached.astype(mdp.dtype)), 0)
        best = largest(chance, 1)
        # Sure steps come first: a policy of long shots would arrive, but only after an age.
        new = ~reached & (best > 0) & (best >= jnp.where(reached, 0, best).max() / 2)
        return (reached | new, jnp.where(new, first_largest(chance), actions)), new.any()

    start = (jnp.zeros(mdp.n_states, bool), first_largest(allowed.astype(mdp.dtype)))
    reached, actions = while_any(kernel.switch, widen, start)
    return Route(actions, reached[:, None] & as_flags(actions, allowed.shape))


def route_to(mdp: MDP, allowed: PairFlags, arrival: PerPair, kernel: Kernel) -> Route:
    """`arrival` is each pair's chance of reaching the goal at once. With no goal there is next to no work."""
    if isinstance(kernel, Elimination) and mdp.n_states > DIRECT_LIMIT:
        return _by_elimination(mdp, allowed, arrival, kernel)
    return _by_sweeps(mdp, allowed, arrival, kernel)
