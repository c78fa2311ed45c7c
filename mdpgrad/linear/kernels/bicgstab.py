"""BiCGSTAB for x = b + N x, with a trailing run axis or without."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mdpgrad.backend.interrupts import Switch, while_loop
from mdpgrad.backend.runs import contract, keep, ratio, scrambled, total, with_ndim
from mdpgrad.backend.types import PerRun, PerState

#: The product with N.
Step = Callable[[PerState], PerState]

POWER = 3
PRODUCTS_PER_ITERATION = 2 * POWER


class _Iterate(NamedTuple):
    iterations: Array
    y: PerState
    residual: PerState
    direction: PerState
    #: The residual's inner product with the shadow residual.
    rho: PerRun
    active: Array


def bicgstab(step: Step, b: PerState, tolerance: PerRun, iterations: Array, switch: Switch) -> tuple[PerState, Array]:
    """A y with ‖b - (I - N³) y‖₂ ≤ tolerance · ‖b‖₂, which the caller must check, and the iterations that it took.

    Then x = (I + N + N²) y solves x = b + N x. The power takes more products with N, but fewer iterations, whose
    passes over vectors cost more than a sparse product does. With A = I - N³, r the residual, p the direction and
    r̂ the fixed shadow residual, an iteration is

        α = r̂·r / r̂·Ap,    s = r - α Ap,    ω = As·s / As·As,    y += α p + ω s,
        r' = s - ω As,      p' = r' + (r̂·r' / r̂·r) (α / ω) (p - ω Ap).
    """

    def apply(x: PerState) -> PerState:
        return keep(x - step(lax.fori_loop(1, POWER, lambda _, x: step(x), x)))

    def dot(x: PerState, y: PerState) -> PerRun:
        return contract("s,s->", x, y) if x.ndim == 1 else total(x * y)

    # With b as the shadow residual, the method breaks down at once on a chain with a single reward.
    shadow = b + 0.1 * with_ndim(scrambled(b.shape[:1]).astype(b.dtype) / 2**30 - 1, b.ndim)
    goal = tolerance**2 * dot(b, b)

    def iterate(last: _Iterate) -> _Iterate:
        count, y, residual, direction, rho, active = last
        image = apply(direction)
        alpha = jnp.where(active, ratio(rho, dot(shadow, image)), 0)[None]
        half = keep(residual - alpha * image)
        half_image = apply(half)
        omega = jnp.where(active, ratio(dot(half_image, half), dot(half_image, half_image)), 0)[None]
        y, residual = y + alpha * direction + omega * half, keep(half - omega * half_image)
        next_rho = dot(shadow, residual)
        direction = residual + ratio(next_rho, rho)[None] * ratio(alpha, omega) * (direction - omega * image)
        active = (dot(residual, residual) > goal) & (abs(next_rho) > 0)
        return _Iterate(count + 1, y, residual, direction, next_rho, active)

    first = _Iterate(jnp.array(0), jnp.zeros_like(b), b, b, dot(shadow, b), goal > 0)
    last = while_loop(switch, lambda last: (last.iterations < iterations) & last.active.any(), iterate, first)
    return last.y, last.iterations
