"""The public objective and policy gradient."""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from mdpgrad.backend.programs import Program
from mdpgrad.backend.runs import inner
from mdpgrad.backend.shards import are_varying, rule_on_any_shards, tracing_user_code
from mdpgrad.backend.slopes import infinite_where_moved, times_slope
from mdpgrad.backend.tracing import moving_leaves
from mdpgrad.backend.types import Criterion, Numbers, PyTree, Solver
from mdpgrad.gradients.closed_form import UtilityObjective, objective_of
from mdpgrad.gradients.problem import Problem, at_params, checked_problem, explain_failure
from mdpgrad.gradients.utility import Utility
from mdpgrad.linear.choice import choose_kernel
from mdpgrad.linear.kernels.dense_lu import DenseLU
from mdpgrad.model.checks import Checks
from mdpgrad.model.criterion import under
from mdpgrad.model.mdp import MDP
from mdpgrad.policies import Policy, Softmax
from mdpgrad.values.arguments import finite_or_raise, solving, validate_accuracy

DEFAULT_POLICY = Softmax()


@jax.custom_jvp
def _objective(params: PyTree, problem: Problem) -> Array:
    return objective_of(problem, params).objective()


def _steep_part(params: PyTree, problem: Problem) -> Array:
    """The model and μ can move an occupancy of 0, and so can probabilities, but logits cannot."""
    return UtilityObjective(
        problem, jax.lax.stop_gradient(params) if problem.policy.has_logits else params
    ).steep_part()


@functools.partial(_objective.defjvp, symbolic_zeros=True)
@rule_on_any_shards
def _through_one_backward_pass(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Plain autodiff, done at once. A bare `jax.grad` then passes on one array, and not dozens."""
    moved, changes, rebuilt = moving_leaves(primals, tangents)
    if not are_varying(moved):  # their slopes would be summed over the shards
        return jax.jvp(lambda moved: _objective.fun(*rebuilt(moved)), (moved,), (changes,))
    value, slopes = jax.value_and_grad(lambda moved: _objective.fun(*rebuilt(moved)))(moved)
    if not changes:
        return value, jnp.zeros_like(value)
    if primals[1].utility is not None:
        slopes = jax.tree.map(infinite_where_moved, slopes, jax.grad(lambda x: _steep_part(*rebuilt(x)))(moved))
    elif primals[1].policy.has_logits:
        return value, inner(slopes, changes).astype(value.dtype)
    return value, jnp.stack([x.sum() for x in map(times_slope, slopes, changes)]).sum().astype(value.dtype)


objective_at = Program(_objective)


@Program
def closed_form_gradient(params: PyTree, problem: Problem) -> PyTree:
    return objective_of(problem, params).gradient()


@tracing_user_code
def _call(
    compiled: Callable[[PyTree, Problem], PyTree],
    params: PyTree,
    mdp: MDP,
    policy: Policy,
    solver: Solver,
    utility: Utility | None,
    *settings: Numbers,
) -> PyTree:
    checks, (mu, barrier, entropy, tol) = Checks(mdp.labels), settings
    tol = validate_accuracy(checks, mdp, solver, tol)
    stand_in = DenseLU(by_entry=False)  # it requests no accuracy, and `solving` replaces it
    params, problem = at_params(checked_problem(checks, mdp, policy, mu, barrier, entropy, stand_in, utility), params)
    result = solving(lambda kernel: compiled(params, replace(problem, kernel=kernel)), mdp, solver, tolerance=tol)

    def explain() -> None:
        explain_failure(params, replace(problem, kernel=choose_kernel(mdp, solver)))

    return finite_or_raise(result, result, mdp, explain, problem.entropy)


def objective(
    params: PyTree,
    mdp: MDP,
    *,
    policy: Policy = DEFAULT_POLICY,
    mu: Numbers = None,
    barrier: Numbers = 0,
    entropy: Numbers = 0,
    utility: Utility | None = None,
    criterion: Criterion = "discounted",
    solver: Solver = "auto",
    tol: Numbers = None,
) -> Array:
    """L = μ·V - λ · mean over states of KL(uniform ‖ π). V is not scaled by 1 - γ.

    Autodiff goes through the linear solve, to any order and in every argument.

    Args:
        params: the policy's parameters; logits `[S, A]` for the default policy.
        mdp: the model.
        policy: the policy class.
        mu: the start distribution that is optimised, an array or "uniform"; by default `mdp.start`.
        barrier: λ, the weight of the log barrier.
        entropy: τ, which adds -τ log π to each reward.
        utility: a JAX function that takes the place of μ·V. It gets the policy's `Visitation`, and returns a number.
        criterion: "discounted", or "average", for which the gain takes the place of μ·V.
        solver: "auto", "direct" or "iterative".
        tol: lets an iterative solve stop at this error in V, and this total error in the occupancy.

    Examples:
        >>> import jax
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> value, gradient = jax.value_and_grad(mg.objective)(jax.numpy.zeros((1, 2)), bandit)
        >>> float(value), gradient.tolist()
        (1.0, [[0.5, -0.5]])
    """
    return _call(objective_at, params, under(criterion, mdp), policy, solver, utility, mu, barrier, entropy, tol)


def policy_gradient(
    params: PyTree,
    mdp: MDP,
    *,
    policy: Policy = DEFAULT_POLICY,
    mu: Numbers = None,
    barrier: Numbers = 0,
    entropy: Numbers = 0,
    utility: Utility | None = None,
    criterion: Criterion = "discounted",
    solver: Solver = "auto",
    tol: Numbers = None,
) -> PyTree:
    """The gradient of `objective` in `params`, by the closed form. The arguments are the same.

    ∂L/∂θ[s, a] = visits(s) π(a|s) advantage(s, a) + (λ/S) (1/A - π(a|s)), with A the number of actions
    available in s (Agarwal, Kakade, Lee and Mahajan, "On the Theory of Policy Gradient Methods").
    Under the average reward the visits are the stationary law.
    With a `utility`, the advantage is that of its derivative in the visits, taken as rewards.

    Examples:
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> mg.policy_gradient([[0, 0]], bandit).tolist()
        [[0.5, -0.5]]
    """
    return _call(
        closed_form_gradient, params, under(criterion, mdp), policy, solver, utility, mu, barrier, entropy, tol
    )
