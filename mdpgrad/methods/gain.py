"""How much the objective has gained since an earlier point, far below the rounding of the objective itself.

These functions allow a run axis.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mdpgrad.backend.runs import keep, total, with_ndim
from mdpgrad.backend.types import PerPair, PerRun, PerState
from mdpgrad.methods.point import Point, problem_of
from mdpgrad.values.formulas import BACKUP_ROUNDING


class Origin(NamedTuple):
    """What is needed of the earlier point."""

    pi: PerPair
    #: Σ_a log π over the available actions for the barrier, and log π itself if there is an entropy bonus.
    log_product: PerState
    log_pi: PerPair | None
    visits: PerState

    @classmethod
    def of(cls, point: Point) -> "Origin":
        log_pi = jnp.where(point.log_pi == -jnp.inf, 0, point.log_pi)  # a network may rule an action out
        return cls(point.pi, total(log_pi, 1), None if point.entropy is None else log_pi, point.visits)


def _q_rounding(point: Point) -> float:
    """Relative to |Q|."""
    dtype = point.v.dtype
    return BACKUP_ROUNDING * float(jnp.finfo(dtype).eps) + problem_of(point).kernel.backward_error(dtype)


def gradient_without_ties(point: Point) -> PerPair:
    """The tabular softmax's gradient, with 0 where the advantage Σ_b π_b (Q_a - Q_b) is rounding alone.

    A step that is long enough to leave a plateau would otherwise be spent on shuffling tied actions.
    """
    share = jnp.expand_dims(jnp.where(point.barrier == 0, 2 * _q_rounding(point), 0), (0, 1))
    return keep(jnp.where(abs(point.advantage) < share * abs(point.q) * (1 - point.pi), 0, point.gradient))


def gain_since(origin: Origin, point: Point) -> tuple[PerRun, PerRun]:
    """L' - L, and a bound on its rounding. Primes mark `point`.

    By the performance difference lemma, with the earlier policy in the role of the new one,

        V'(μ) - V(μ) = -Σ_s visits(s) Σ_a π(a|s) [advantage'(s, a) + τ (log π' - log π)].

    Where both policies are nearly deterministic every term is small, so nothing large cancels.
    """
    info, here = jnp.finfo(point.v.dtype), Origin.of(point)
    unit, loss, size = BACKUP_ROUNDING * info.eps, point.advantage, abs(point.advantage)
    if point.entropy is not None and origin.log_pi is not None and here.log_pi is not None:
        entropy = jnp.expand_dims(point.entropy, (0, 1))
        loss, size = loss + entropy * (here.log_pi - origin.log_pi), size - entropy * (here.log_pi + origin.log_pi)
    # Σ π' advantage' is 0 as computed, so an error in Q counts only where the policy has changed.
    error = _q_rounding(point) * abs((point.pi - origin.pi) * point.q) + unit * origin.pi * size

    n_actions = with_ndim(point.mdp.mask.sum(1), origin.visits.ndim).astype(info.dtype)
    barrier_weight = point.barrier[None] / (len(n_actions) * n_actions)
    gain = barrier_weight * (here.log_product - origin.log_product) - origin.visits * total(origin.pi * loss, 1)
    rounding = origin.visits * total(error, 1) - unit * barrier_weight * (here.log_product + origin.log_product)
    return total(gain), total(rounding) + info.tiny / info.eps


def dawdles(origin: Origin, point: Point, gain: PerRun) -> Array:
    """With γ = 1, whether the step makes long episodes longer for less than that adds to the rounding of V.

    Ascent could otherwise creep towards a policy that never ends, whose value has no correct digit.
    """
    eps, length = jnp.finfo(gain.dtype).eps, total(point.visits)
    added = length - jnp.maximum(total(origin.visits), eps ** (-1 / 3))
    per_step = eps * total(point.visits * abs(point.v)) / length
    # NaN, from a policy that does not end, counts too.
    return (point.mdp.gamma == 1) & ~((added <= 0) | (gain > added * per_step))
