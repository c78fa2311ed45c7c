"""Infinite derivatives, such as that of -p log p at 0, which leave a direction that does not touch them alone."""

import jax
import jax.numpy as jnp
from jax import Array


def times_slope(slope: Array, change: Array) -> Array:
    """slope · change with ∞ · 0 = 0. It is linear in `change`, so reverse mode can transpose it."""
    # Three factors of the largest float take every number but 0 to infinity.
    is_infinite, huge = jnp.isinf(slope), jnp.finfo(slope.dtype).max
    first, again = jnp.where(is_infinite, jnp.sign(slope) * huge, slope), jnp.where(is_infinite, huge, 1)
    return change * first * again * again


@jax.custom_jvp
def infinitely_steep(x: Array, where: Array) -> Array:
    """Zeros, whose derivative in `x` is +∞ at the flagged entries."""
    # `vmap` needs a result to depend on every argument that its derivative does.
    return jnp.where(where & False, x, 0)


@infinitely_steep.defjvp
def _steep_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, where), (change, _) = primals, tangents
    return infinitely_steep(x, where), times_slope(jnp.where(where, jnp.inf, 0).astype(x.dtype), change)


@jax.custom_jvp
def held(x: Array, where: Array) -> Array:
    """`x`, which passes no derivative at the flagged entries, not even an infinite one."""
    return jnp.where(where, x, x)


@held.defjvp
def _held_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return held(*primals), jnp.where(primals[1], 0, tangents[0])


def infinite_where_moved(slope: Array, of_steep_part: Array) -> Array:
    """`slope`, or ±∞ where the variable moves a quantity in which the function is infinitely steep."""
    info = jnp.finfo(slope.dtype)
    # A quantity that has only underflowed to 0 may still have a slope, just above the smallest number.
    return jnp.where(abs(of_steep_part) > info.tiny / info.eps**2, jnp.sign(of_steep_part) * jnp.inf, slope)
