"""Modified policy iteration: the fast way to V* where solving for each policy is costly."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mdpgrad.backend.interrupts import while_any
from mdpgrad.backend.runs import any_of, first_largest, keep, largest
from mdpgrad.backend.types import PerPair, PerState
from mdpgrad.linear.criteria import Average, criterion_of
from mdpgrad.linear.kernel import Kernel
from mdpgrad.model.mdp import MDP, following
from mdpgrad.model.storage import of_action
from mdpgrad.values.formulas import BACKUP_ROUNDING, backup, backup_scale, error_bound
from mdpgrad.values.greedy import available
from mdpgrad.values.ties import undecided_actions

_FEWEST_SWEEPS, _MOST_SWEEPS = 4, 24
#: With many actions the greedy step is what costs, so a round takes those sweeps once more for each so many.
_ACTIONS_PER_SWEEP = 16
#: To replace a direct solve, the residual in each state must be within this many units of eps of its value.
_AS_GOOD_AS_DIRECT = 4 * BACKUP_ROUNDING


class _Round(NamedTuple):
    v: PerState
    #: -inf where an action is unavailable, and its largest entries, T v.
    q: PerPair
    best: PerState
    #: T v or, once v is close, v with the residual's constant removed.
    better: PerState
    sweeps: Array
    is_accurate: Array


def most_sweeps(mdp: MDP) -> int:
    """After so many, a model counts as slow to mix."""
    return int(2000 + 20 * mdp.n_states**0.5)


def approach_optimum(
    mdp: MDP, tolerance: Array, kernel: Kernel, worth_sweeps: float
) -> tuple[PerState, PerPair, Array]:
    """V, Q, and whether V is within `tolerance` or as accurate as `kernel` would make it.

    A round takes the greedy policy π for Q, and a few sweeps v ← r_π + γ P_π v. With T the Bellman operator and no
    episode ends, V* - v lies between min(T v - v) and max(T v - v) times the horizon, so the spread of the residual
    says when to stop. It gives up on slowly mixing models.
    """
    info, ends = jnp.finfo(mdp.dtype), mdp.can_end
    criterion = criterion_of(mdp, kernel)
    # Without a discount nothing bounds the error, so there are no rounds.
    budget = jnp.where(criterion.must_end, 0, int(min(worth_sweeps, most_sweeps(mdp))))
    in_norm = max(BACKUP_ROUNDING, kernel.residual_units / 2) * info.eps
    by_entry = max(_AS_GOOD_AS_DIRECT * float(info.eps), kernel.backward_error(mdp.dtype))
    more = min(max(mdp.n_actions // _ACTIONS_PER_SWEEP, 1), 4)

    def judged(v: PerState, q: PerPair, sweeps: Array) -> tuple[_Round, Array]:
        best = largest(q := keep(available(mdp, q)), 1)
        low, high = (best - v).min(), (best - v).max()
        # Without episode ends, a constant in the residual is removed exactly by shifting the values.
        middle = jnp.where(ends, 0, (low + high) / 2)
        shift, size = middle * criterion.horizon, jnp.maximum(high - middle, middle - low)
        lowest, highest = v.min() + shift, v.max() + shift
        scale = jnp.maximum(abs(highest), abs(lowest))
        bound = error_bound(mdp.storage.rounding_terms, scale[None], size[None], criterion.horizon)
        is_close = (bound <= 0.9 * tolerance) | ~(size > in_norm * scale)
        # What is close in norm is accurate in every entry too, if no value is far below the largest.
        smallest = jnp.maximum(jnp.maximum(lowest, -highest), 0)
        is_accurate = is_close & ((size + info.eps * abs(shift) <= by_entry * smallest) | (not kernel.by_entry))
        stops = is_close
        if kernel.by_entry and not kernel.is_direct:
            # Small values lag behind, and more sweeps are the cheapest way to them. Their own residuals tell.
            def is_settled() -> Array:
                terms = of_action(backup_scale(mdp, v, q), first_largest(q))
                return ~(largest(abs(best - v) - by_entry * terms) > kernel.residual_units * info.tiny)

            # A shift would bury small values, unless their residuals share in it.
            shift = jnp.where(is_accurate | (abs(middle) > 2 * size), shift, 0)
            is_accurate = stops = lax.cond(is_close & ~is_accurate, is_settled, lambda: is_accurate)
        return _Round(v, q, best, jnp.where(is_close, v + shift, best), sweeps, is_accurate), ~stops & (sweeps < budget)

    def one_round(last: _Round, _: Array) -> tuple[_Round, Array]:
        # Where no reward has been heard of yet all actions tie. Always taking the first would block the news.
        followed = following(mdp, any_of(undecided_actions(last.q, last.best), last.sweeps))
        # Early policies are soon replaced, so they get few sweeps.
        pairs = jnp.clip(last.sweeps // 3, more * _FEWEST_SWEEPS, more * _MOST_SWEEPS) // 2

        def sweep(v: PerState) -> PerState:
            return keep(followed.rewards[:, 0] + mdp.gamma * followed.storage.expect(v)[:, 0])

        # Two at a time write into each other's arrays, where one would have to be copied back.
        v = criterion.anchored(lax.fori_loop(0, pairs, lambda _, v: sweep(sweep(v)), last.better))
        return judged(v, mdp.rewards + mdp.gamma * mdp.storage.expect(v), last.sweeps + 2 * pairs)

    # From below every value, iterates rise towards V* and never favour a state merely for being unexplored.
    floor = lax.cond(ends, lambda: jnp.min(mdp.rewards, where=mdp.mask, initial=0), lambda: jnp.zeros_like(mdp.gamma))
    start = jnp.full_like(mdp.start, jnp.where(criterion.must_end, 0, floor * criterion.horizon))
    q = mdp.rewards + mdp.gamma * start[:, None] * (1 - mdp.ending)
    last = while_any(kernel.switch, one_round, *judged(start, q, jnp.array(0)))
    if isinstance(criterion, Average):  # a shift means nothing to a bias
        return last.v, jnp.where(mdp.mask, last.q, 0), last.is_accurate
    v = jnp.where(criterion.must_end, last.v, last.better)
    return v, backup(mdp, v), last.is_accurate & ~jnp.asarray(criterion.must_end)
