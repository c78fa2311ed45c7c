"""Softmax and centring over actions, accurate when one action has nearly all the probability.

Both work relative to the leading action, whose own difference is an exact zero with a zero derivative.
The leader's tiny result is then a sum of the others' tiny terms, and not a difference of large ones.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mdpgrad.backend import machine
from mdpgrad.backend.errors import InputError
from mdpgrad.backend.programs import program
from mdpgrad.backend.runs import first_largest, flushed, keep, largest, total, with_ndim
from mdpgrad.backend.tracing import namespace
from mdpgrad.backend.types import Mask, Numbers, PairFlags, PerPair, PerState
from mdpgrad.model.checks import Checks, as_array, as_operand, is_concrete_and_not_finite

#: Up to so many actions, comparing every two is quicker than finding the leader. Exponentials are cheap only on a GPU.
_CENTRED_IN_PAIRS, _SOFTMAX_IN_PAIRS = 5, 3


class ActionProbabilities(NamedTuple):
    pi: PerPair
    #: Where the probability is its state's highest.
    leading: PairFlags
    #: log π = shifted - log(1 + others), kept apart because most steps never need the logarithm.
    shifted: PerPair
    others: PerState

    @property
    def log_pi(self) -> PerPair:
        """Finite, but meaningless, where the action is unavailable."""
        return self.shifted - keep(jnp.log1p(self.others))[:, None]


def as_flags(actions: Array, shape: tuple[int, ...]) -> PairFlags:
    return lax.broadcasted_iota(actions.dtype, shape, 1) == actions[:, None]


def leading_action(scores: PerPair) -> PairFlags:
    """True at the first of each state's highest scores."""
    return as_flags(first_largest(lax.stop_gradient(scores)), scores.shape)


def uniform_over(actions: PairFlags, dtype: np.dtype) -> PerPair:
    """The policy that takes each of the flagged actions equally often."""
    weights = actions.astype(dtype)
    return weights / (total(weights, 1) if isinstance(weights, jax.Array) else weights.sum(1))[:, None]


@jax.custom_jvp
def _relative_to_best(x: PerPair, candidates: Mask) -> PerPair:
    """x minus its highest entry among the candidates. Only the derivative has to find out which that is."""
    best = largest(jnp.where(candidates, x, -jnp.inf), 1)[:, None]
    # XLA may compute x anew for each use, and round it otherwise. Neither x - x nor a leader is then certain.
    return jnp.where(candidates & (x >= best), 0 * best, x - jnp.where(best == -jnp.inf, 0, best))


@_relative_to_best.defjvp
def _relative_tangent(primals: tuple, tangents: tuple) -> tuple[PerPair, PerPair]:
    (x, candidates), (change, _) = primals, tangents
    leader = leading_action(jnp.where(candidates, x, -jnp.inf))
    return _relative_to_best(*primals), jnp.where(leader, 0, change - total(jnp.where(leader, change, 0), 1)[:, None])


def centred(x: PerPair, policy: ActionProbabilities) -> PerPair:
    """x minus its mean under the policy."""
    if x.shape[1] <= _CENTRED_IN_PAIRS:
        # Σ_b π_b (x_a - x_b) needs no leader, and so takes one pass.
        is_same = with_ndim(jnp.eye(x.shape[1], dtype=bool)[None], x.ndim + 1)
        return total(policy.pi[:, None] * jnp.where(is_same, 0, x[:, :, None] - x[:, None]), 2, kept=False)
    # An action with most of the probability is the leader, even if XLA has rounded its x in two ways.
    relative = jnp.where(policy.pi > 0.75, 0, _relative_to_best(x, policy.leading))
    return relative - total(policy.pi * relative, 1)[:, None]


@jax.custom_jvp
def _in_one_pass(pi: PerPair, logits: PerPair) -> PerPair:
    """The same `pi` as 1/Σ_b exp(θ_b - θ_a). Terms may overflow, so derivatives are left to the usual form."""
    leads = jnp.where(logits[:, None] == -jnp.inf, -jnp.inf, logits[:, None] - logits[:, :, None])
    odds = total(jnp.exp(leads), 2)
    return jnp.where(odds == 0, jnp.nan, 1 / odds)


_in_one_pass.defjvp(lambda primals, tangents: (primals[0], tangents[0]))


def from_logits(logits: PerPair, mask: Mask) -> ActionProbabilities:
    mask = with_ndim(mask, logits.ndim)
    behind = keep(jnp.where(mask, _relative_to_best(logits, mask), -jnp.inf))
    # One flat loop vectorises `exp`, where a short loop over runs would be unrolled into scalar code.
    weights = keep(jnp.exp(keep(behind.ravel()))).reshape(behind.shape)
    shifted, leading = jnp.where(mask, behind, 0), behind == 0
    mass = total(weights, 1)
    # Each leading action weighs exactly 1, which is kept apart so that it rounds no smaller weight away.
    trailing = total(jnp.where(leading, weights - 1, weights), 1, kept=False)
    others = trailing + (jnp.round(lax.stop_gradient(mass - trailing)) - 1)
    pi = weights * keep(1 / mass)[:, None]
    if machine.on_accelerator() and pi.shape[1] <= _SOFTMAX_IN_PAIRS:
        pi = _in_one_pass(pi, jnp.where(mask, logits, -jnp.inf))
    return ActionProbabilities(keep(flushed(pi)), leading, shifted, others)


def from_probabilities(pi: PerPair) -> ActionProbabilities:
    """`log_pi` is 0 where π is, which gives π log π its limit."""
    leading = pi == largest(lax.stop_gradient(pi), 1)[:, None]
    return ActionProbabilities(pi, leading, jnp.log(jnp.where(pi > 0, pi, 1)), jnp.zeros_like(pi[:, 0]))


def flat_at_zero(pi: Array) -> Array:
    """`pi`, whose entries that have underflowed pass no derivative back, not even an infinite one."""
    return jnp.where(pi == 0, 0, pi)


def _as_rows(checks: Checks, theta: Numbers, mask: Numbers) -> tuple[Any, Any]:
    """The logits and the mask, with all axes before the actions as one."""
    theta = as_array("theta", theta)
    shape = theta.shape
    if not shape or not shape[-1]:
        raise InputError(f"theta needs a last axis of actions, got shape {shape}")
    theta = theta.reshape(-1, shape[-1]).astype(theta.dtype if theta.dtype.kind == "f" else float)
    if mask is None:
        return theta, np.ones((1, 1), bool)
    mask = checks.flags("mask", mask, shape[-2:])
    checks.require(mask.any(-1), lambda at: f"state {at[0] if at else 0} has no available action")
    return theta, namespace(mask).broadcast_to(mask, shape).reshape(theta.shape)


@program(n_static=1)
def _softmax(theta: Array, mask: Array | None, as_logarithms: bool) -> Array:
    checks = Checks()
    logits, allowed = _as_rows(checks, theta, mask)
    policy = from_logits(logits, jnp.asarray(allowed))
    rows = jnp.where(allowed, policy.log_pi, -jnp.inf) if as_logarithms else flat_at_zero(policy.pi)
    return checks.poison(rows).reshape(theta.shape)


def _checked_softmax(theta: Numbers, mask: Numbers, as_logarithms: bool) -> Array:
    """Bad logits give NaN, so a bare call looks at them only then."""
    theta, mask = as_operand("theta", theta), None if mask is None else as_operand("mask", mask)
    result = _softmax(theta, mask, as_logarithms)
    if isinstance(result, jax.core.Tracer) or is_concrete_and_not_finite(result):
        checks = Checks()
        theta, mask = _as_rows(checks, theta, mask)
        checks.entries("theta", theta, ~mask | (theta < np.inf), "logits must be finite or -inf")
        has_choice = (mask & (theta > -np.inf)).any(1)
        checks.require(has_choice, lambda at: f"state {at[0]} has no available action with a finite logit")
    return result


def softmax(theta: Numbers, mask: Numbers = None) -> Array:
    """π[s, a] ∝ exp θ[s, a] over the actions where `mask` is true; the others get probability 0.

    Derivatives of every order stay accurate, entry by entry, when the policy is nearly deterministic.

    Examples:
        >>> import mdpgrad as mg
        >>> mg.softmax([[0, 0, 9]], mask=[[True, True, False]]).tolist()
        [[0.5, 0.5, 0.0]]
    """
    return _checked_softmax(theta, mask, as_logarithms=False)


def log_softmax(theta: Numbers, mask: Numbers = None) -> Array:
    """The logarithm of `softmax`, accurate for probabilities near 0 and near 1; -inf where masked.

    Examples:
        >>> import mdpgrad as mg
        >>> mg.log_softmax([[0, -1000]]).round().tolist()[0][1]
        -1000.0
    """
    return _checked_softmax(theta, mask, as_logarithms=True)
