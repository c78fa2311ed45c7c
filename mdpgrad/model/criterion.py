"""The keyword `criterion`, which from the public call on is part of the model."""

import dataclasses

import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.tracing import namespace, remembered, to_device
from mdpgrad.backend.types import Criterion
from mdpgrad.model.checks import Checks
from mdpgrad.model.mdp import MDP, check_single


def under(criterion: Criterion, mdp: MDP) -> MDP:
    """The model to compute with. For the average reward its γ is 1, so that Q = r + γ P v needs no second form."""
    check_single(mdp)
    if not isinstance(criterion, str) or criterion not in ("discounted", "average"):
        raise InputError(f'criterion must be "discounted" or "average", got {criterion!r:.80}')
    return mdp if criterion == "discounted" else remembered(mdp, criterion, lambda: _for_the_average(mdp))


def _for_the_average(mdp: MDP) -> MDP:
    checks, xp = Checks(mdp.labels), namespace(mdp.mask, mdp.ending)
    checks.require(
        ~xp.asarray(mdp.mask) | (xp.asarray(mdp.ending) == 0),
        lambda at: (
            f"the average reward is for a process without end, but the episode can end at {checks.place(at)}; "
            "let the end lead back to the start, or use gamma = 1 for the total reward"
        ),
    )
    # A γ of NaN marks an invalid traced model.
    one = namespace(mdp.gamma).asarray(mdp.gamma) * 0 + np.ones((), mdp.dtype)
    return dataclasses.replace(mdp, gamma=to_device(checks.poison(one)), criterion="average")
