"""Checking a Hessian-vector product or a natural gradient against autodiff."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.programs import Program
from mdpgrad.backend.runs import along, total
from mdpgrad.backend.types import Criterion, Numbers, PyTree, Solver
from mdpgrad.gradients.check import reference, to_check
from mdpgrad.gradients.closed_form import objective_of
from mdpgrad.gradients.comparison import DIGITS_KEPT, GradientReport, compared
from mdpgrad.gradients.entries import checked_like, flattened, shaped_like
from mdpgrad.gradients.objective import DEFAULT_POLICY, closed_form_gradient, objective_at
from mdpgrad.gradients.precision import run_in_float64
from mdpgrad.gradients.problem import Problem, explain_failure, require_finite
from mdpgrad.gradients.utility import Utility
from mdpgrad.linear.kernel import BACKUP_ROUNDING
from mdpgrad.model.criterion import under
from mdpgrad.model.mdp import MDP
from mdpgrad.policies import Policy, Softmax
from mdpgrad.policies.base import acts_as
from mdpgrad.values.arguments import finite_or_raise
from mdpgrad.values.softmax import centred, leading_action


def check_hessian_product(
    params: PyTree,
    mdp: MDP,
    *,
    product: Callable[[PyTree, MDP, PyTree], PyTree] | None = None,
    vector: PyTree = None,
    policy: Policy = DEFAULT_POLICY,
    mu: Numbers = None,
    barrier: Numbers = 0,
    entropy: Numbers = 0,
    utility: Utility | None = None,
    criterion: Criterion = "discounted",
    solver: Solver = "auto",
) -> GradientReport:
    """Compare a formula for ∇²L · vector with autodiff, entry by entry, as `check_gradient` does for ∇L.

    Args:
        product: your formula, `(params, mdp, vector) -> product`. Left out, the derivative of `policy_gradient`
            is checked.
        vector: a pytree like `params`; by default a fixed random one.
        params, mdp, policy, mu, barrier, entropy, utility, criterion, solver: as in `objective`.

    Examples:
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> mg.check_hessian_product([[1, 0]], bandit).verdict
        'agrees'
    """

    def check(model: MDP, product: Callable | None) -> GradientReport:
        theta, problem, _, bounds = to_check(
            params, under(criterion, model), policy, mu, barrier, entropy, utility, solver
        )
        tangent = vector
        if tangent is None:
            draws = np.random.default_rng(0).normal(size=flattened(theta).size)
            tangent = shaped_like(theta, draws if policy.has_logits else draws * flattened(theta))
        tangent = jax.device_put(checked_like("vector", tangent, theta, policy, model))
        require_finite("vector", tangent)
        autodiff, rate, reach = _product_by_autodiff(theta, problem, tangent)
        finite_or_raise(None, autodiff, problem.mdp, lambda: explain_failure(theta, problem))
        formula = (
            _product_by_closed_form(theta, problem, tangent) if product is None else product(theta, model, tangent)
        )
        formula = checked_like("the result of product", formula, theta, policy, model)
        # Each term of the product is a term of the gradient times its relative rate of change, and so is its rounding.
        bounds = jax.tree.map(lambda bound: np.nan_to_num(4 * rate * reach * bound, nan=np.inf, posinf=np.inf), bounds)
        size = max(float(rate), float(abs(flattened(tangent)).max()))
        if policy.has_logits and not acts_as(policy, Softmax) and size:
            # The class's Jacobian changes too, also where it is 0 now.
            nearby = reference(along(theta, tangent, jax.device_put(0.01 / size)), problem)[1]
            bounds = jax.tree.map(lambda bound, there: bound + np.nan_to_num(there) * size / 0.01, bounds, nearby)
        return compared("product", formula, autodiff, bounds, problem, policy, mdp.dtype)

    return run_in_float64(check, mdp, "product", product)


@Program
def _product_by_autodiff(params: PyTree, problem: Problem, vector: PyTree) -> tuple[PyTree, Array, Array]:
    """Also the fastest relative change of a probability, and over how many steps such changes can add up."""
    scores, change = jax.jvp(problem.scores, (params,), (vector,))
    rate = 2 * abs(change) if problem.policy.has_logits else jnp.where(change == 0, 0, abs(change) / scores)
    reach = objective_of(problem, params).values.horizon + problem.mdp.n_states
    return jax.jvp(lambda x: jax.grad(objective_at)(x, problem), (params,), (vector,))[1], rate.max(), reach


@Program
def _product_by_closed_form(params: PyTree, problem: Problem, vector: PyTree) -> PyTree:
    return jax.jvp(lambda x: closed_form_gradient(x, problem), (params,), (vector,))[1]


def check_natural_gradient(
    params: PyTree,
    mdp: MDP,
    *,
    direction: Callable[[PyTree, MDP], PyTree],
    policy: Policy = DEFAULT_POLICY,
    mu: Numbers = None,
    barrier: Numbers = 0,
    entropy: Numbers = 0,
    utility: Utility | None = None,
    criterion: Criterion = "discounted",
    solver: Solver = "auto",
) -> GradientReport:
    """Check that a direction x solves F x = ∇L, with F the Fisher matrix under the occupancy of μ.

    F is singular for most classes, and all solutions move the policy alike. So the report compares F x, as its
    `formula`, with the gradient by autodiff.

    Args:
        direction: your formula, `(params, mdp) -> x`.
        params, mdp, policy, mu, barrier, entropy, utility, criterion, solver: as in `objective`.

    Examples:
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> mg.check_natural_gradient([[0, 0]], bandit, direction=lambda theta, mdp: [[1, -1]]).verdict
        'agrees'
    """

    def check(model: MDP, direction: Callable) -> GradientReport:
        theta, problem, autodiff, bounds = to_check(
            params, under(criterion, model), policy, mu, barrier, entropy, utility, solver
        )
        if not policy.has_logits or problem.mdp.occupancy_per_visit == 0:
            raise InputError("the Fisher matrix needs a softmax policy class and gamma below 1")
        x = checked_like("the result of direction", direction(theta, model), theta, policy, model)
        image, terms = _fisher_product(theta, problem, x)
        eps, terms = np.finfo(model.dtype).eps, np.nan_to_num(flattened(terms), posinf=0)
        careful = flattened(bounds.careful) + 4 * BACKUP_ROUNDING * eps * terms
        # A general solver loses digits with the condition of F, which has no bound.
        textbook = flattened(bounds.textbook) + eps**DIGITS_KEPT * abs(flattened(autodiff)).max()
        bounds = bounds._replace(careful=shaped_like(theta, careful), textbook=shaped_like(theta, textbook))
        return compared("natural gradient", image, autodiff, bounds, problem, policy, mdp.dtype)

    return run_in_float64(check, mdp, "direction", direction)


@Program
def _fisher_product(params: PyTree, problem: Problem, x: PyTree) -> tuple[PyTree, PyTree]:
    """F x = Jᵀ (d π (J x - π·J x)), with J the Jacobian of the scores, and the size of its terms."""
    here = objective_of(problem, params)
    pi, weights = here.policy.pi, (problem.mdp.occupancy_per_visit * here.visits)[:, None] * here.policy.pi

    def pulled_back(bound: Array) -> PyTree:
        return problem.policy.pull_back_bound(params, problem.mdp.mask, bound)

    # That is |J|ᵀ bound, so its transpose gives |J| |x|.
    size = jnp.where(pi > 0, jax.vjp(pulled_back, jnp.ones_like(pi))[1](jax.tree.map(abs, x))[0], 0)
    others = jnp.where(leading_action(pi), 0, pi)
    from_leader = total(others * size, 1)[:, None] + total(others, 1)[:, None] * size
    terms = weights * jnp.where(leading_action(pi), from_leader, size + total(pi * size, 1)[:, None])
    change = jnp.where(pi > 0, jax.jvp(problem.scores, (params,), (x,))[1], 0)
    return here.pull_back(weights * centred(change, here.policy)), pulled_back(
        terms * (1 + abs(jnp.where(pi > 0, here.policy.log_pi, 0)))
    )
