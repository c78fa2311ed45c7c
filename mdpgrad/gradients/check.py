"""Checking a gradient formula against autodiff and finite differences."""

import functools
from collections.abc import Callable

import jax

from mdpgrad.backend.compiling import Tuning
from mdpgrad.backend.errors import InputError
from mdpgrad.backend.programs import Program, build_together, program
from mdpgrad.backend.tracing import is_traced
from mdpgrad.backend.types import Criterion, Numbers, PyTree, Solver
from mdpgrad.gradients.closed_form import objective_of
from mdpgrad.gradients.comparison import GradientReport, compared
from mdpgrad.gradients.entries import checked_like
from mdpgrad.gradients.finite_differences import finite_differences
from mdpgrad.gradients.objective import DEFAULT_POLICY, closed_form_gradient, objective_at
from mdpgrad.gradients.precision import run_in_float64
from mdpgrad.gradients.problem import (
    Problem,
    at_params,
    checked_problem,
    explain_failure,
    require_finite,
)
from mdpgrad.gradients.rounding import RoundingBounds, rounding_bounds
from mdpgrad.gradients.utility import Utility
from mdpgrad.linear.choice import most_accurate_kernel
from mdpgrad.model.checks import Checks
from mdpgrad.model.criterion import under
from mdpgrad.model.mdp import MDP
from mdpgrad.policies import Policy
from mdpgrad.values.arguments import finite_or_raise


def check_gradient(
    params: PyTree,
    mdp: MDP,
    *,
    gradient: Callable[[PyTree, MDP], PyTree] | None = None,
    policy: Policy = DEFAULT_POLICY,
    mu: Numbers = None,
    barrier: Numbers = 0,
    entropy: Numbers = 0,
    utility: Utility | None = None,
    criterion: Criterion = "discounted",
    solver: Solver = "auto",
) -> GradientReport:
    """Compare a formula for the gradient of `objective` with autodiff, entry by entry.

    Each entry is judged against its own rounding bound, so an error is caught however small the gradient
    is. The verdict is "agrees" only if an error of 1% would have shown in every entry that is not zero.
    Directional finite differences are a third witness where they can resolve the derivative.
    A float32 model is checked in float64. The report is true only if its verdict is "agrees".

    Args:
        gradient: your formula, `(params, mdp) -> gradient`. Left out, `policy_gradient` is checked.
        params, mdp, policy, mu, barrier, entropy, utility, criterion, solver: as in `objective`.

    Examples:
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> mg.check_gradient([[0, 0]], bandit, gradient=lambda theta, mdp: [[0.5, -0.5]]).verdict
        'agrees'
        >>> mg.check_gradient([[0, 0]], bandit, gradient=lambda theta, mdp: [[0.25, -0.25]]).verdict
        'differs'
    """
    later = [objective_at, closed_form_gradient] if gradient is None else [objective_at]

    def check(model: MDP, gradient: Callable | None) -> GradientReport:
        theta, problem, autodiff, bounds = to_check(
            params, under(criterion, model), policy, mu, barrier, entropy, utility, solver, *later
        )
        formula = closed_form_gradient(theta, problem) if gradient is None else gradient(theta, model)
        formula = checked_like("the result of gradient", formula, theta, policy, model)
        witness = functools.partial(finite_differences, theta, problem, objective_error=float(bounds.objective))
        return compared("gradient", formula, autodiff, bounds, problem, policy, mdp.dtype, witness)

    return run_in_float64(check, mdp, "gradient", gradient)


def to_check(
    params: PyTree,
    mdp: MDP,
    policy: Policy,
    mu: Numbers,
    barrier: Numbers,
    entropy: Numbers,
    utility: Utility | None,
    solver: Solver,
    *later: Program,
) -> tuple[PyTree, Problem, PyTree, RoundingBounds]:
    """The checked parameters and problem, the gradient by autodiff, and the bounds on its rounding.

    The `later` programs of the parameters and the problem are compiled meanwhile.
    """
    if is_traced(params, mdp, mu, barrier, entropy):
        raise InputError("a check cannot run under jit, vmap or grad")
    problem = checked_problem(Checks(), mdp, policy, mu, barrier, entropy, most_accurate_kernel(mdp, solver), utility)
    params, problem = at_params(problem, params)
    params = jax.device_put(params)
    require_finite("params", params)
    build_together([reference, *later], params, problem)
    autodiff, bounds = reference(params, problem)
    finite_or_raise(None, (autodiff, bounds), mdp, lambda: explain_failure(params, problem))
    return params, problem, autodiff, bounds


@program(tuning=Tuning(seldom=True))
def reference(params: PyTree, problem: Problem) -> tuple[PyTree, RoundingBounds]:
    return jax.grad(objective_at)(params, problem), rounding_bounds(objective_of(problem, params))
