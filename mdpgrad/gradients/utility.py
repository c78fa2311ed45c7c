"""A user's own objective: any scalar function of a policy and of where it goes."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.traces import Traced, trace
from mdpgrad.backend.types import PerPair, PerRun, PerState
from mdpgrad.model.mdp import MDP


class Visitation(NamedTuple):
    """What a `utility` gets. The fields are those of `evaluate`, and are 0 where an action is unavailable."""

    pi: PerPair
    log_pi: PerPair
    #: μ·V, with the entropy bonus.
    value: PerRun
    visits: PerState
    occupancy: PerState
    state_action_occupancy: PerPair


type Utility = Callable[[Visitation], Array]


def reads(utility: Traced, field: str) -> bool:
    return f"[0].{field}" in utility.equations.inputs


def traced_utility(utility: Utility, mdp: MDP, has_entropy: bool) -> Traced:
    if not callable(utility) or isinstance(utility, type):
        raise InputError(f"utility must be a function of a policy's evaluation, got {utility!r:.80}")

    def scalar(visitation: Visitation) -> Array:
        worth = jnp.asarray(utility(visitation), mdp.dtype)
        if worth.ndim:
            raise InputError(f"utility must return a single number, got shape {worth.shape}")
        return worth

    number, per_state, per_pair = mdp.gamma, mdp.start, mdp.rewards
    traced = trace(scalar, Visitation(per_pair, per_pair, number, per_state, per_state, per_pair))
    if has_entropy and not reads(traced, "value"):
        raise InputError(
            "entropy is a bonus in value, which this utility does not read; put the bonus in the utility, "
            "as entropy * (e.visits[:, None] * jax.scipy.special.entr(e.pi)).sum()"
        )
    return traced
