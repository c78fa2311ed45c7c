"""Policy iteration, hard and soft."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mdpgrad.backend.interrupts import while_loop
from mdpgrad.backend.runs import first_largest, largest, total, with_ndim
from mdpgrad.backend.types import PerPair, PerState
from mdpgrad.linear.choice import DIRECT_LIMIT
from mdpgrad.linear.costs import sweeps_per_solve
from mdpgrad.linear.criteria import Total, criterion_of
from mdpgrad.linear.kernel import Chain, Kernel
from mdpgrad.model.mdp import MDP
from mdpgrad.values.absorbing import going_on
from mdpgrad.values.formulas import backup, error_bound, with_bonus
from mdpgrad.values.greedy import available, deterministic, greedy
from mdpgrad.values.modified_iteration import approach_optimum
from mdpgrad.values.routes import route_to
from mdpgrad.values.softmax import ActionProbabilities, as_flags, from_probabilities, uniform_over
from mdpgrad.values.ties import rounding_of_q, undecided_actions

#: Modified policy iteration is tried first where one direct solve costs this many of its sweeps.
_SWEEPS_WORTH_TRYING = 20
_MOST_BACKUPS = 12
#: The latest round for the first leap, and the number of states that one must improve for the next to follow at once.
_FIRST_LEAP, _GOOD_LEAP = 6, 16
#: The first leap comes sooner if a round improves a minority of the states, yet this share of the last round's number.
_CRAWLING = 0.9


class _Leap(NamedTuple):
    """On a chain, policy iteration passes news on by a few states a round. A leap passes it to all at once.

    It tries the policy that heads for the states that have just gained most, and keeps it in the states where
    it is the better. That never loses: the mix is worth at least the larger of the two values in every state.
    """

    #: The round that tries the next leap, and the policy to keep where it does not pay.
    due: Array
    fallback: ActionProbabilities
    #: How many states the last round improved. That falls quickly, except where news crawls along a chain.
    improved: Array


class _Iterate(NamedTuple):
    policy: ActionProbabilities
    v: PerState
    q: PerPair
    #: How many times its rounding a gain must be for a switch.
    slack: Array
    rounds: Array
    done: Array
    leap: _Leap | None


def _most_rounds(mdp: MDP) -> int:
    return 1000 + 10 * mdp.n_states


def _where(states: Array, new: ActionProbabilities, old: ActionProbabilities) -> ActionProbabilities:
    return jax.tree.map(lambda x, y: jnp.where(with_ndim(states, x.ndim), x, y), new, old)


def _first_iterate(mdp: MDP, entropy: Array | None, tolerance: Array, kernel: Kernel, start: Array | None) -> _Iterate:
    """Bellman steps come first, for about as long as one solve would take. They often leave nothing to do."""
    v, q, done = jnp.zeros_like(mdp.start), mdp.rewards, jnp.array(False)
    sweeps = sweeps_per_solve(mdp.storage, kernel)
    if start is not None:
        v, q = start, backup(mdp, start)
    elif entropy is None and sweeps >= _SWEEPS_WORTH_TRYING:
        v, q, done = approach_optimum(mdp, tolerance, kernel, sweeps)
    else:
        backups = int(np.clip(sweeps / mdp.n_actions, 1, _MOST_BACKUPS))
        q = lax.fori_loop(0, backups, lambda _, q: backup(mdp, greedy(mdp, q, entropy).v), q)
    # Where no reward has been heard of yet all actions tie, and the values of mixing them show the way.
    pi = uniform_over(undecided_actions(available(mdp, q), largest(available(mdp, q), 1)), mdp.dtype)
    if entropy is not None:
        pi = jnp.where(entropy > 0, greedy(mdp, q, entropy).policy.pi, pi)
    if isinstance(criterion := criterion_of(mdp, kernel), Total):
        route = route_to(mdp, mdp.mask, jnp.where(criterion.must_end, mdp.ending, 0), kernel)
        pi = jnp.where(criterion.must_end, as_flags(route.actions, pi.shape).astype(pi.dtype), pi)
    policy = from_probabilities(pi)
    leap = (
        _Leap(jnp.array(_FIRST_LEAP), policy, jnp.full_like(mdp.gamma, jnp.inf))
        if mdp.n_states > DIRECT_LIMIT
        else None
    )
    return _Iterate(policy, v, q, jnp.ones_like(mdp.gamma), jnp.array(0), done, leap)


def _take_off(
    mdp: MDP, v: PerState, gain: PerState, kernel: Kernel, policy: ActionProbabilities
) -> ActionProbabilities:
    """`policy`, but heading for the largest gains from every state that is worth less than they are."""
    front = gain >= gain.max() / 2
    route = route_to(mdp, mdp.mask, (front[:, None] & mdp.mask).astype(mdp.dtype), kernel)
    behind = ~front & route.approaches.any(1) & (v < jnp.where(front, v + gain, jnp.inf).min())
    return _where(behind, deterministic(route.actions, policy.pi), policy)


def _land(last: _Iterate, leap: _Leap, v: PerState) -> tuple[ActionProbabilities, PerState, _Leap]:
    """After a leap, the better of the two policies in each state and a value that it reaches. Else no change."""
    is_leap = last.rounds == leap.due
    # A leap that never ends gives NaN, and a gain within rounding could close an endless loop.
    pays = v > last.v + jnp.finfo(v.dtype).eps ** 0.5 * abs(last.v)
    moved = pays & (last.policy.pi != leap.fallback.pi).any(1)
    due = jnp.where(is_leap, jnp.where(moved.sum() >= _GOOD_LEAP, leap.due + 2, 2 * leap.due), leap.due)
    keeps = pays | ~is_leap
    return _where(keeps, last.policy, leap.fallback), jnp.where(keeps, v, last.v), leap._replace(due=due)


def iterate_policies(
    mdp: MDP, entropy: Array | None, tolerance: Array, kernel: Kernel, start: Array | None, rests: Array | None
) -> tuple[PerState, PerPair, Array]:
    """V* and Q*, or NaN if they were not found, and the last policy's likeliest actions.

    A round solves for the policy's V, and switches to the greedy policy for Q = r + γ P V where that gains.
    `start` is the V at which modified policy iteration gave up, if that has been run already.
    """
    criterion = criterion_of(mdp, kernel)

    def improve(last: _Iterate) -> _Iterate:
        policy, leap = last.policy, last.leap
        rewards = total(policy.pi * with_bonus(mdp.rewards, policy, entropy), 1)
        v, horizon = criterion.values_and_horizon(Chain.of(mdp, going_on(policy.pi, rests)), kernel, rewards, last.v)
        is_evaluated = jnp.array(True) if leap is None else last.rounds != leap.due
        if leap is not None:
            policy, v, leap = _land(last, leap, v)
        q = backup(mdp, v)
        best = greedy(mdp, q, entropy)
        gain = best.v - total(policy.pi * with_bonus(q, policy, entropy), 1)
        rounding = total((policy.pi + best.policy.pi) * rounding_of_q(mdp, v, q, entropy, kernel), 1)
        # Switching on a gain that is only rounding would cycle among ties, or with γ = 1 enter an endless loop.
        better = gain > last.slack * rounding
        policy = _where(better | (False if entropy is None else entropy > 0), best.policy, policy)
        # The solve can magnify rounding by the horizon. While all gains are that small, ask for ever more.
        slack = jnp.where((largest(gain - horizon * rounding) > 0) | ~is_evaluated, last.slack, 2 * last.slack)
        bound = error_bound(mdp.storage.rounding_terms, v, best.v - v, horizon)
        improved = total(better.astype(mdp.dtype))
        done = is_evaluated & ((improved == 0) | jnp.where(criterion.must_end, False, bound <= tolerance))
        if leap is not None:
            crawls = (improved >= _CRAWLING * leap.improved) & (improved < mdp.n_states / 2)
            due = jnp.where(crawls & is_evaluated & (leap.due == _FIRST_LEAP), last.rounds + 1, leap.due)
            leap = _Leap(due, policy, improved)
            take_off = functools.partial(_take_off, mdp, v, jnp.where(better, gain, 0), kernel)
            policy = lax.cond((last.rounds + 1 == leap.due) & ~done, take_off, lambda policy: policy, policy)
        return _Iterate(policy, v, q, slack, last.rounds + 1, done, leap)

    first = _first_iterate(mdp, entropy, tolerance, kernel, start)
    last = while_loop(kernel.switch, lambda last: ~last.done & (last.rounds < _most_rounds(mdp)), improve, first)
    return jnp.where(last.done, last.v, jnp.nan), jnp.where(last.done, last.q, jnp.nan), first_largest(last.policy.pi)
