"""The natural gradient F⁺∇L, with F the Fisher matrix under the occupancy of μ."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from mdpgrad.backend.runs import contract, norms
from mdpgrad.backend.types import PyTree
from mdpgrad.methods.base import reciprocal
from mdpgrad.methods.point import Point
from mdpgrad.policies import LogLinear, Softmax
from mdpgrad.policies.base import acts_as
from mdpgrad.values.softmax import centred, from_probabilities

_CONJUGATE_GRADIENT_STEPS = 50
#: Added to a network's Fisher matrix, as a share of its curvature along the gradient.
_DAMPING = 1e-4
_BISECTIONS = 60


def occupancy(point: Point) -> Array:
    return point.mdp.occupancy_per_visit * point.visits


def pseudo_solve(matrix: Array, b: Array, radius: Array | float | None = None) -> Array:
    """The shortest minimiser of xᵀ matrix x - 2 b·x, among those no longer than `radius`.

    It is (matrix + shift·I)⁺ b, with the least shift ≥ 0 that makes it short enough, found by bisection.
    """
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(matrix))
    kept = values > 10 * len(b) * jnp.finfo(b.dtype).eps * values[-1]

    def solve(b: Array, shift: Array | float) -> Array:
        weights = jnp.where(kept, contract("ij,i->j", vectors, b) / jnp.where(kept, values + shift, 1), 0)
        return contract("ij,j->i", vectors, weights)

    def narrow(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        too_long = norms(solve(fixed, middle))[0] > limit
        return jnp.where(too_long, middle, low), jnp.where(too_long, high, middle)

    def solution(shift: Array) -> Array:
        def image(x: Array) -> Array:
            return contract("ij,j->i", matrix, x) + shift * x

        return lax.custom_linear_solve(image, b, lambda _, b: solve(b, shift), symmetric=True)

    zero = jnp.zeros_like(b, shape=())
    if radius is None:
        return solution(zero)
    fixed, limit = lax.stop_gradient((b, jnp.asarray(radius, b.dtype)))
    binds = norms(solve(fixed, 0))[0] > limit
    found = jnp.where(binds, lax.fori_loop(0, _BISECTIONS, narrow, (zero, norms(fixed)[0] / limit))[1], 0)

    def excess(shift: Array) -> Array:
        """It stays 0 as the inputs change, which gives the shift's derivatives."""
        return jnp.where(binds, ((solution(shift) / jnp.where(binds, radius, 1)) ** 2).sum() - 1, shift)

    return solution(lax.custom_root(excess, found, lambda _, found: found, lambda line, y: y / line(jnp.ones_like(y))))


def natural_direction(point: Point) -> PyTree:
    """F⁺∇L, where F = Σ d(s) π(a|s) ∇log π(a|s) ∇log π(a|s)ᵀ. For the tabular softmax it is advantage/(1 - γ)."""
    if acts_as(point.policy, Softmax):
        return point.advantage / point.mdp.occupancy_per_visit
    weights, policy = occupancy(point)[:, None] * point.pi, from_probabilities(point.pi)
    if acts_as(point.policy, LogLinear):
        scores = jax.vmap(centred, (2, None), 2)(point.policy.features.astype(weights.dtype), policy)
        return pseudo_solve(contract("sa,sai,saj->ij", weights, scores, scores), point.gradient)

    flat, unravel = ravel_pytree(point.params)
    _, to_scores = jax.linearize(lambda flat: point.scores_at(unravel(flat)), flat)
    to_params = jax.linear_transpose(to_scores, flat)
    unit = ravel_pytree(point.gradient)[0] * reciprocal(point.gradient_norm)

    def fisher(x: Array) -> Array:
        return to_params(weights * centred(to_scores(x), policy))[0]

    # Scaled to order 1, since both sides vanish together as the policy becomes deterministic.
    inverse_curvature = reciprocal((unit * fisher(unit)).sum())
    solution, _ = jax.scipy.sparse.linalg.cg(
        lambda x: inverse_curvature * fisher(x) + _DAMPING * x,
        unit,
        tol=1e-10,
        maxiter=_CONJUGATE_GRADIENT_STEPS,
    )
    return unravel(solution * (point.gradient_norm * inverse_curvature))
