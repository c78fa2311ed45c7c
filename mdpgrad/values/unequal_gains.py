"""What a bare call says when the average reward gave no answer: it names two states whose gains differ."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from mdpgrad.backend.errors import SolveError
from mdpgrad.backend.programs import Program
from mdpgrad.backend.types import AnyArray
from mdpgrad.linear.choice import choose_kernel
from mdpgrad.linear.kernel import Kernel
from mdpgrad.linear.long_run import MOST_REDUCED_STATES
from mdpgrad.linear.resolvent import leak_of
from mdpgrad.model.mdp import MDP
from mdpgrad.values.formulas import PolicyValues
from mdpgrad.values.implicit import find_optimum
from mdpgrad.values.softmax import from_probabilities

#: The gains are estimated again with this many times the leak.
_WIDER = 16


@Program
def _gains(mdp: MDP, pi: Array | None, entropy: Array | None, kernel: Kernel, leak: Array) -> Array:
    """(1 - γ) V tends to each state's gain as γ tends to 1, and `leak` is 1 - γ."""
    gamma = mdp.gamma - leak
    mdp = dataclasses.replace(mdp, gamma=gamma, criterion="discounted")
    if pi is None:
        return (1 - gamma) * find_optimum(mdp, entropy, jnp.zeros_like(gamma), kernel).v
    return (1 - gamma) * PolicyValues(mdp, from_probabilities(pi), entropy, kernel, mdp.start).v


def unequal_gains(mdp: MDP, pi: AnyArray | None, entropy: AnyArray | None) -> SolveError | None:
    """For a policy, or else the optimum. None if the gains are not to blame."""
    kernel = choose_kernel(mdp, "auto")
    leak, offset = np.asarray(leak_of(kernel, mdp.dtype), mdp.dtype), np.median(mdp.rewards[np.asarray(mdp.mask)])
    # The rounding of a large common reward would hide the differences.
    centred = dataclasses.replace(mdp, rewards=mdp.rewards - offset)
    gains, rougher = (np.asarray(_gains(centred, pi, entropy, kernel, x), float) for x in (leak, leak * _WIDER))
    # Where the gain is one, its estimates differ only by the leak times the bias.
    if not np.ptp(gains) > np.ptp(rougher) * _WIDER**-0.5:
        return None
    gains = (gains + offset) * (-1 if mdp.labels.minimize else 1)
    digits = max(6, 3 + int(np.log10(abs(gains).max() / np.ptp(gains))))
    low, high = (f"{gains[s]:.{digits}g} from {mdp.labels.place([int(s)])}" for s in (gains.argmin(), gains.argmax()))
    subject = "the optimal average" if pi is None else "this policy's average"
    message = (
        f"{subject} {'cost' if mdp.labels.minimize else 'reward'} differs between states: it is about {low}, but {high}"
    )
    message += "; let every state be reachable from the others, or use a discount"
    if pi is None or mdp.n_states > MOST_REDUCED_STATES:
        remedies = ['solver="direct"'] * (not kernel.is_direct) + ["float64"] * (mdp.dtype != np.float64)
        message += f". If they do reach each other, that takes over {1 / leak:.0e} steps, which is too slow to tell"
        message += f" without {' and '.join(remedies)}" * bool(remedies)
    return SolveError(message)
