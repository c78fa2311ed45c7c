"""The optimum under the average reward: g + h = T h, with T the undiscounted Bellman operator, hard or soft.

For any h, the optimal gain of every state lies between the least and the greatest entry of T h - h. That bounds the
error, and says when to stop.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import zero_from_primal

from mdpgrad.backend.interrupts import while_any
from mdpgrad.backend.runs import keep, select, total
from mdpgrad.backend.shards import rule_on_any_shards
from mdpgrad.backend.tracing import moving_leaves
from mdpgrad.backend.types import PerPair, PerState
from mdpgrad.linear.kernel import Kernel
from mdpgrad.linear.long_run import widest_spread
from mdpgrad.linear.resolvent import leak_of
from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import of_action
from mdpgrad.values.average_values import AverageValues
from mdpgrad.values.formulas import backup
from mdpgrad.values.greedy import greedy
from mdpgrad.values.modified_iteration import approach_optimum, most_sweeps
from mdpgrad.values.policy_iteration import iterate_policies
from mdpgrad.values.ties import rounding_of_q
from mdpgrad.values.undiscounted import Optimum

_MOST_ROUNDS, _PRODUCTS_PER_CHECK = 100, 2
#: δ shrinks by this factor after a round that gained less than a digit.
_SHRINK = 100


def _optimum(h: PerState, q: PerPair, actions: Array, gain: Array) -> Optimum:
    """From q = r + P h."""
    return Optimum(h, q - gain, actions, jnp.ones_like(gain), jnp.zeros_like(gain), gain)


def _middle(x: PerState) -> Array:
    return (x.max() + x.min()) / 2


def by_sweeps(mdp: MDP, tolerance: Array, kernel: Kernel) -> tuple[Optimum, Array]:
    """The hard optimum by relative value iteration, and whether that was enough. It is where the model mixes well."""
    h, q, is_accurate = approach_optimum(mdp, tolerance, kernel.in_norm(), jnp.inf)
    best = greedy(mdp, q, None)
    chosen = mdp.storage.restricted(best.actions)
    rounding = 2 * kernel.residual_units * jnp.finfo(h.dtype).eps * abs(h).max()

    def is_close(x: PerState, count: Array) -> Array:
        """h itself is known only to the tolerance times the steps that the chain takes to mix."""
        return jnp.ptp(x) <= jnp.maximum(tolerance * count.astype(x.dtype), rounding)

    def average(last: tuple[PerState, Array], _: Array) -> tuple[tuple[PerState, Array], Array]:
        """The stationary mean of h lies within the entries of P_πᵏ h, which close in on it."""
        x, count = last
        for _product in range(_PRODUCTS_PER_CHECK):
            x = keep(chosen.expect(x)[:, 0])
        count += _PRODUCTS_PER_CHECK
        return (x, count), ~is_close(x, count) & (count < most_sweeps(mdp))

    x, count = while_any(kernel.switch, average, (h, jnp.array(0)), is_accurate)
    return _optimum(h - x.mean(), q - x.mean(), best.actions, _middle(best.v - h)), is_accurate & is_close(x, count)


class _Estimate(NamedTuple):
    optimum: Optimum
    #: The largest entry of |T h - h - g|, and what rounding could explain of it.
    error: Array
    rounding: Array
    #: Whether T h - h - g is at the rounding of each state's own terms.
    is_settled: Array


def _judged(
    mdp: MDP, entropy: Array | None, kernel: Kernel, h: PerState, actions: Array, gain: Array | None
) -> _Estimate:
    q, eps = backup(mdp, h), jnp.finfo(h.dtype).eps
    excess = greedy(mdp, q, entropy).v - h
    gain = _middle(excess) if gain is None else gain
    own = 16 * (of_action(rounding_of_q(mdp, h, q, entropy, kernel), actions) + eps * (abs(h) + abs(gain)))
    widest = widest_spread(of_action(mdp.rewards, actions), 0 if entropy is None else entropy)
    rounding = jnp.minimum(own.max() + mdp.storage.rounding_terms * eps * abs(h).max(), widest)
    error = abs(excess - gain)
    return _Estimate(_optimum(h, q, actions, gain), error.max(), rounding, (error <= own).all())


class _Round(NamedTuple):
    estimate: _Estimate
    leak: Array
    rounds: Array


@jax.custom_jvp
def find_average_optimum(
    mdp: MDP, entropy: Array | None, tolerance: Array, kernel: Kernel, start: Array | None = None
) -> Optimum:
    """NaN if the optimal gain differs between states, or was not found.

    Policy iteration on the gain breaks down at a policy with several recurrent classes. So a round solves a
    *discounted* problem, whose rewards r + P h - h - g hold what is known so far. If V is its optimum for the
    discount 1 - δ, then h + (1 - δ) V has the residual g + δ V, whose spread is about δ times the mixing time of the
    last one. The bias of that problem's policy is taken instead where it is as good, which usually ends the search.
    """
    judged, least_leak = functools.partial(_judged, mdp, entropy, kernel), leak_of(kernel, mdp.dtype) / _SHRINK
    least_leak = max(least_leak, 16 * float(jnp.finfo(mdp.dtype).eps))

    def one_round(last: _Round, _: Array) -> tuple[_Round, Array]:
        known, before = last.estimate.optimum, last.estimate
        discounted = dataclasses.replace(
            mdp, rewards=known.q - known.v[:, None], gamma=mdp.gamma - last.leak, criterion="discounted"
        )
        change, q, actions = iterate_policies(discounted, entropy, tolerance / last.leak / 4, kernel, None, None)
        values = AverageValues(mdp, greedy(mdp, q, entropy, actions).policy, entropy, kernel, mdp.start)
        law = jnp.where(jnp.isnan(values.settled.law), mdp.start, values.settled.law)
        h = known.v + discounted.gamma * (change - total(law * change))
        nearer, exact = judged(h - total(law * h), actions, None), judged(values.v, actions, values.value)
        new = select(exact.error <= jnp.maximum(nearer.error, exact.rounding), exact, nearer)

        is_slow = ~(new.error < before.error / 10)
        is_stuck = (last.leak <= least_leak) & ~(new.error < 0.9 * before.error)
        # At rounding in norm, one more round may still settle the small entries.
        is_done = (new.error <= new.rounding) & (new.is_settled | (before.error <= before.rounding))
        is_done |= (new.error + new.rounding <= 0.9 * tolerance) | jnp.isnan(new.error)
        leak = jnp.where(is_slow & (last.rounds > 0), jnp.maximum(last.leak / _SHRINK, least_leak), last.leak)
        # A bias whose mean is not known is no answer.
        new = new._replace(rounding=jnp.where(jnp.isnan(values.settled.law).any(), jnp.nan, new.rounding))
        return _Round(new, leak, last.rounds + 1), ~is_done & ~is_stuck & (last.rounds < _MOST_ROUNDS)

    zero, is_found = jnp.zeros_like(mdp.gamma), jnp.array(False)
    h, actions = jnp.zeros_like(mdp.start) if start is None else start, jnp.zeros(mdp.n_states, jnp.int32)
    first = _optimum(h, backup(mdp, h), actions, zero)
    if start is None and entropy is None and not kernel.is_direct:
        first, is_found = by_sweeps(mdp, tolerance, kernel)
    leak = zero + leak_of(kernel, mdp.dtype) ** 0.5
    estimate = _Estimate(first, jnp.where(is_found, zero, jnp.inf), zero, is_found)
    found = while_any(kernel.switch, one_round, _Round(estimate, leak, jnp.array(0)), ~is_found).estimate
    validity = jnp.where(found.error <= jnp.maximum(found.rounding, tolerance), mdp.gamma, jnp.nan)
    return found.optimum._replace(**{name: getattr(found.optimum, name) * validity for name in ("v", "q", "gain")})


@functools.partial(find_average_optimum.defjvp, symbolic_zeros=True)
@rule_on_any_shards
def _envelope(primals: tuple, tangents: tuple) -> tuple[Optimum, Optimum]:
    """The optimal policy maximises T h, so g and h change as they would if that policy were held fixed.

    A soft policy's own change moves the stationary law, and with it the constant that keeps the mean of h at 0.
    """
    mdp, entropy, _, kernel, _ = primals
    optimum = find_average_optimum(*primals)
    moved, changes, rebuilt = moving_leaves((mdp, entropy), tangents[:2])
    policy = greedy(mdp, optimum.q, entropy, optimum.actions).policy

    def of_fixed_policy(moved: list[Array]) -> tuple[Array, PerState, PerPair]:
        mdp, entropy = rebuilt(moved)
        values = AverageValues(mdp, policy, entropy, kernel, mdp.start)
        return values.value, values.v, values.q

    gain_change, v_change, q_change = jax.jvp(of_fixed_policy, (moved,), (changes,))[1]
    if entropy is not None:

        def mean_bias(q: PerPair, moved: list[Array]) -> Array:
            soft = greedy(mdp, q, rebuilt(moved)[1], optimum.actions).policy
            return total(AverageValues(mdp, soft, None, kernel, mdp.start).settled.law * optimum.v)

        shift = jax.jvp(mean_bias, (optimum.q, moved), (q_change, changes))[1]
        v_change, q_change = v_change - shift, q_change - shift
    nothing: Any = zero_from_primal(optimum.actions, symbolic_zeros=True)
    zero = jnp.zeros_like(optimum.horizon)
    return optimum, Optimum(v_change, q_change, nothing, zero, zero, gain_change)
