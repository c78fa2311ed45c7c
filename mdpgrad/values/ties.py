"""Telling a real difference between two actions from rounding, state by state.

Two actions tie if their Q differ by no more than a few times `rounding_of_q`. Whatever reaches a result is judged by
that. `undecided_actions` only steers a search.
"""

import jax.numpy as jnp
from jax import Array

from mdpgrad.backend.types import PairFlags, PerPair, PerState
from mdpgrad.linear.kernel import Kernel
from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import of_action
from mdpgrad.values.formulas import BACKUP_ROUNDING, backup_scale
from mdpgrad.values.greedy import greedy


def rounding_of_q(mdp: MDP, v: PerState, q: PerPair, entropy: Array | None, kernel: Kernel | None) -> PerPair:
    """How far rounding can move each Q. `kernel` is the one that found `v`, if any did.

    That is the kernel's `noise` for terms of size |r| + γ P |v| + τ, plus what underflow can lose.
    """
    info, size = jnp.finfo(v.dtype), abs(v).max()
    scale = backup_scale(mdp, v, q) + (0 if entropy is None else entropy)
    # A chance of reaching the largest value can underflow, though its product with that value would not.
    underflow = info.tiny * (1 + size)
    return (BACKUP_ROUNDING * info.eps * scale if kernel is None else kernel.noise(scale, size)) + underflow


def tied_actions(mdp: MDP, v: PerState, q: PerPair, kernel: Kernel | None, margin: int = 4) -> PairFlags:
    """The actions that trail their state's best by at most `margin` times the rounding of the two."""
    best, rounding = greedy(mdp, q, None), rounding_of_q(mdp, v, q, None, kernel)
    return mdp.mask & (best.v[:, None] - q <= margin * (rounding + of_action(rounding, best.actions)[:, None]))


def undecided_actions(q: PerPair, best: PerState) -> PairFlags:
    """Those whose Q is the best to its last bits, as in states that no reward has reached yet. Masked Q are -inf."""
    return q >= (best - 2 * jnp.finfo(q.dtype).eps * abs(best))[:, None]
