"""Operator norms of the objective's derivatives, which vanish on the chain."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from mdpgrad.backend.compiling import Tuning
from mdpgrad.backend.errors import InputError
from mdpgrad.backend.memory import require_memory
from mdpgrad.backend.programs import program
from mdpgrad.backend.runs import contract, norms
from mdpgrad.backend.shards import varying
from mdpgrad.backend.summaries import summary
from mdpgrad.backend.types import Numbers, PyTree
from mdpgrad.gradients.objective import DEFAULT_POLICY, closed_form_gradient, objective_at
from mdpgrad.gradients.problem import Problem, at_params, checked_problem, require_finite
from mdpgrad.linear.choice import most_accurate_kernel
from mdpgrad.model.checks import Checks, as_count
from mdpgrad.model.mdp import MDP, check_single
from mdpgrad.policies import Policy
from mdpgrad.theory.on_host import formula, xp
from mdpgrad.values.arguments import finite_or_raise

_STARTS, _POWER_STEPS = 16, 100


class NormBounds(NamedTuple):
    """Equal, and exact, up to the second derivative."""

    lower: Array
    upper: Array

    def __repr__(self) -> str:
        return summary(self)


class ChainBound(NamedTuple):
    #: 3^(-H/4)
    bound: Array
    #: Whether order ≤ H/(40 ln 2H) - 1, so that the theorem promises the bound.
    applies: Array

    def __repr__(self) -> str:
        return summary(self)


def derivative_norm(
    params: PyTree,
    mdp: MDP,
    order: int,
    *,
    policy: Policy = DEFAULT_POLICY,
    mu: Numbers = None,
    barrier: Numbers = 0,
    entropy: Numbers = 0,
) -> NormBounds:
    """The operator norm of the objective's derivative of `order` 0 to 3 in `params`.

    For order 3 the exact norm is NP-hard: the lower bound is attained in a direction found by power
    iteration, and the upper one is the spectral norm of the tensor unfolded into a matrix.
    """
    check_single(mdp)
    if as_count("order", order, minimum=0) > 3:
        raise InputError(f"order must be 0, 1, 2 or 3, got {order}")
    problem = checked_problem(Checks(), mdp, policy, mu, barrier, entropy, most_accurate_kernel(mdp, "auto"))
    params, problem = at_params(problem, params)
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    needed = 80 * size ** max(order - 1, 0) * max(size, mdp.mask.size)
    require_memory(needed, f"the derivative of order {order} in {size} parameters", "use a smaller model")
    bounds = _derivative_norm(params, problem, order)
    return finite_or_raise(bounds, bounds, mdp, lambda: require_finite("params", params))


def _largest_eigenvalue(symmetric: Array) -> Array:
    return abs(jnp.linalg.eigvalsh(symmetric)).max()


@program(n_static=1, tuning=Tuning(seldom=True))
def _derivative_norm(params: PyTree, problem: Problem, order: int) -> NormBounds:
    if order == 0:
        return NormBounds(*[abs(objective_at(params, problem))] * 2)
    flat, unravel = ravel_pytree(params)

    def gradient(flat: Array) -> Array:
        return ravel_pytree(closed_form_gradient(unravel(flat), problem))[0]

    derivative = gradient
    for _ in range(order - 1):
        derivative = jax.jacfwd(derivative)
    tensor = lax.stop_gradient(derivative(flat))
    frobenius, scale = norms(tensor)
    if order == 1:
        return NormBounds(frobenius, frobenius)
    # Squares of the entries would underflow long before the entries do.
    tensor /= jnp.where(scale == 0, 1, scale)
    if order == 2:
        return NormBounds(*[scale * _largest_eigenvalue(tensor)] * 2)
    gram = contract("ijk,ljk->il", tensor, tensor)
    return NormBounds(scale * _best_cubic_form(tensor), scale * jnp.sqrt(_largest_eigenvalue(gram)))


def _best_cubic_form(tensor: Array) -> Array:
    """The largest T(x, y, z) found over unit vectors, by maximising over one of the three at a time.

    For fixed y and z the best x is T(·, y, z), normalised, and attains ‖T(·, y, z)‖. T is symmetric, so the
    newest two vectors can always stand in the last two places.
    """

    def improve(_: Array, newest: tuple[Array, Array]) -> tuple[Array, Array]:
        y, z = newest
        x = contract("ijk,nj,nk->ni", tensor, y, z)
        length = jnp.linalg.norm(x, axis=1, keepdims=True)
        return z, x / jnp.where(length == 0, 1, length)

    starts = jax.random.normal(jax.random.key(0), (_STARTS, len(tensor)), tensor.dtype)
    y, z = lax.fori_loop(0, 3 * _POWER_STEPS - 1, improve, varying((starts, starts)))
    return jnp.linalg.norm(contract("ijk,nj,nk->ni", tensor, y, z), axis=1).max()


@formula
def chain_derivative_bound(H: Numbers, order: Numbers) -> ChainBound:
    """The bound on derivatives of V(0) on `envs.chain(H)`, under `Direct(last_takes_rest=True)`.

    The bound is 3^(-H/4). It needs every probability of moving up to be below 1/4.
    """
    H = xp.asarray(H, float)
    return ChainBound(xp.exp(-math.log(3) * H / 4), order <= H / (40 * xp.log(2 * H)) - 1)
