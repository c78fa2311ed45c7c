"""What γ = 1 adds to the optimum: a best action may loop for ever, and a tie may hide a large gain."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mdpgrad.backend.interrupts import while_any
from mdpgrad.backend.runs import select
from mdpgrad.backend.types import PairFlags, PerPair, PerState
from mdpgrad.linear.criteria import Discounted, Total
from mdpgrad.linear.kernel import Chain, Kernel
from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import of_action
from mdpgrad.values.formulas import backup
from mdpgrad.values.greedy import greedy
from mdpgrad.values.routes import Route, route_to
from mdpgrad.values.softmax import as_flags
from mdpgrad.values.ties import rounding_of_q, tied_actions

#: Ties are judged generously here, since they are only where trouble is looked for.
_TIE_MARGIN = 128
_MOST_PROBES = 16


class Optimum(NamedTuple):
    v: PerState
    q: PerPair
    #: Where several are best, the one that is taken.
    actions: Array
    #: A bound on the discounted length of an episode under those actions.
    horizon: Array
    #: How much more a policy of tied actions could earn by taking longer. With a discount `horizon` covers that.
    hidden_gain: Array
    #: The reward per step, under the average reward.
    gain: Array | None = None

    @classmethod
    def discounted(cls, mdp: MDP, v: PerState, q: PerPair) -> "Optimum":
        return cls(v, q, greedy(mdp, q, None).actions, Discounted(mdp.gamma).horizon, jnp.zeros_like(mdp.gamma))


def _has_trap(mdp: MDP, tied: PairFlags, losing: Array, route: Route, kernel: Kernel) -> Array:
    """Whether tied actions can keep to the `losing` states for ever. Never ending then beats every ending."""
    goes_on = tied & (mdp.ending == 0)

    def shrink(inside: Array, _: Array) -> tuple[Array, Array]:
        stays = (goes_on & (mdp.storage.expect((~inside).astype(mdp.dtype)) == 0)).any(1)
        return inside & stays, (inside & ~stays).any()

    # The state of a trap that is nearest to the end has an action that comes no nearer. Under some law on the
    # trap the mean reward is 0, so one of its actions also costs nothing.
    inner = goes_on & losing[:, None]
    possible = (inner & ~route.approaches).any() & (inner & (mdp.rewards >= 0)).any()
    return while_any(kernel.switch, shrink, losing & possible, possible).any()


def _fine_advantage(mdp: MDP, v: PerState) -> PerPair:
    """At least Q - V, as r - ending·v + Σ P (v' - v) plus its rounding, which is far below that of v."""
    (drift, size), at_the_end = mdp.storage.drift(v), mdp.ending * v[:, None]
    return mdp.rewards - at_the_end + drift + jnp.finfo(v.dtype).eps * (abs(mdp.rewards) + abs(at_the_end) + size)


class _Probe(NamedTuple):
    actions: Array
    rounds: Array
    #: Of the first policy: the length of its episodes, and the advantages that it collects.
    horizon: Array
    baseline: PerState
    gain: Array


def _probe_ties(mdp: MDP, v: PerState, tied: PairFlags, actions: Array, soft: PerPair | None, kernel: Kernel) -> _Probe:
    """Policy iteration among the tied actions, with their advantages as rewards.

    Any policy's value is v plus the advantages that it collects. One that is below the rounding of v at each
    step adds up to a real gain over a very long episode. `soft` is 0, or a policy that replaces `actions`.
    """
    fine = dataclasses.replace(mdp, rewards=_fine_advantage(mdp, v), mask=tied)
    is_soft = jnp.array(False) if soft is None else soft.any()
    is_last = ((mdp.ending == 1) | ~mdp.mask).all(1, keepdims=True)  # an absorbing state still has its rows

    def improve(last: _Probe, _: Array) -> tuple[_Probe, Array]:
        pi = as_flags(last.actions, tied.shape).astype(mdp.dtype)
        chain = Chain.of(mdp, jnp.where(is_last, 0, pi if soft is None else jnp.where(is_soft, soft, pi)))
        advantages = of_action(fine.rewards, last.actions)
        collected, horizon = Total(mdp.gamma).values_and_horizon(chain, kernel, advantages, None)
        q = backup(fine, collected)
        stays = of_action(tied_actions(fine, collected, q, kernel), last.actions) | jnp.isnan(collected)
        horizon, baseline = select(last.rounds == 0, (horizon, collected), (last.horizon, last.baseline))
        # A policy that never ends gives NaN, and does not count.
        gain = jnp.fmax(last.gain, (collected - baseline).max())
        actions = jnp.where(stays, last.actions, greedy(fine, q, None).actions)
        goes_on = ~stays.all() & ~is_soft & (last.rounds < _MOST_PROBES)
        return _Probe(actions, last.rounds + 1, horizon, baseline, gain), goes_on

    zero = jnp.zeros_like(mdp.gamma)
    return while_any(kernel.switch, improve, _Probe(actions, jnp.array(0), zero, jnp.zeros_like(v), zero), tied.any())


def settle_ties(
    mdp: MDP, v: PerState, q: PerPair, actions: Array, entropy: Array | None, kernel: Kernel, needed: Array
) -> Optimum:
    """The optimum, or NaN if never ending is better than any ending.

    `actions` are those of policy iteration, which began with a policy that ends and switched only for a gain.
    Under `vmap` this also runs where it is not `needed`, and its loops then end at once.
    """
    best, tied = greedy(mdp, q, entropy), needed & tied_actions(mdp, v, q, kernel, _TIE_MARGIN)
    is_soft = jnp.array(False) if entropy is None else entropy > 0
    actions = jnp.where(is_soft, best.actions, actions)
    soft = None if entropy is None else jnp.where(is_soft, best.policy.pi, 0)
    probe = _probe_ties(mdp, v, tied, actions, soft, kernel.in_norm())
    rounding = of_action(rounding_of_q(mdp, v, q, entropy, kernel), actions)
    allowed = jnp.where(is_soft, as_flags(actions, q.shape), tied)
    route = route_to(mdp, allowed, jnp.where(needed, mdp.ending, 0), kernel)
    failed = _has_trap(mdp, tied & ~is_soft, v < -2 * _TIE_MARGIN * rounding, route, kernel) | jnp.isnan(probe.horizon)
    if entropy is not None:
        # A loop that costs nothing earns entropy for ever. Each round then adds about τ to V, until rounding
        # hides that: the likeliest actions loop, and the next round would still move V by about τ.
        loops = ~route.approaches.any(1)
        failed |= is_soft & (loops & (probe.horizon * (abs(best.v - v) + rounding) > entropy / 16)).any()
    return Optimum(jnp.where(failed, jnp.nan, v), jnp.where(failed, jnp.nan, q), actions, probe.horizon, probe.gain)
