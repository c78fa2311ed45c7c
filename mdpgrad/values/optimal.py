"""`solve`, and the regrets from which gaps are summed."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mdpgrad.backend.compiling import is_outermost
from mdpgrad.backend.errors import SolveError
from mdpgrad.backend.interrupts import interruptibly
from mdpgrad.backend.programs import Program, program
from mdpgrad.backend.tracing import is_traced, remembered, to_device
from mdpgrad.backend.types import AnyArray, Criterion, Numbers, PerPair, Solver
from mdpgrad.linear.kernel import Kernel
from mdpgrad.model.checks import Checks, is_concrete_and_not_finite
from mdpgrad.model.criterion import under
from mdpgrad.model.mdp import MDP, poisoned
from mdpgrad.model.precision import promote_leaves, promote_model
from mdpgrad.values.arguments import entropy_weight, finite_or_raise, not_finite, solving, validate_accuracy
from mdpgrad.values.average_optimum import by_sweeps, find_average_optimum
from mdpgrad.values.dead_ends import Endings, Losses
from mdpgrad.values.finite_horizon import checked_horizon, solve_backward
from mdpgrad.values.formulas import backup, error_bound, rounding_of_sum
from mdpgrad.values.greedy import greedy
from mdpgrad.values.implicit import among_ties, find_optimum, with_slope_at_zero
from mdpgrad.values.modified_iteration import approach_optimum
from mdpgrad.values.solution import Solution, solution_of, tables
from mdpgrad.values.ties import tied_actions
from mdpgrad.values.undiscounted import Optimum

#: Beyond this many terms, the rounding of a row's sum could keep the plain error bound above `tol`.
_LONG_ROW = 16
#: Up to this many states, policy iteration with direct solves never takes as long as a second.
_QUICK = 100


def solve(
    mdp: MDP,
    *,
    entropy: Numbers = 0,
    tol: Numbers = None,
    criterion: Criterion = "discounted",
    horizon: int | None = None,
    solver: Solver = "auto",
) -> Solution:
    """The optimal values and policy, differentiable in the model and τ by the implicit function theorem.

    Where actions tie, V* has a kink, and the derivative is that of the returned policy's value.

    Args:
        mdp: the model.
        entropy: τ. Above 0 this solves V = τ log Σ_a exp(Q/τ), and the policy is softmax(Q/τ).
        tol: stop once max |v - V*| is proved to be at most this. Left out, each state's value and action
            are accurate relative to that state's own value.
        criterion: "discounted", or "average" for the long-run reward per step. `value` is then the gain and `v` the
            bias, and `tol` and `error_bound` hold for the gain.
        horizon: the number of steps, for a finite horizon with a policy for each time.
        solver: "auto", "direct" or "iterative".

    Examples:
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> best = mg.solve(bandit)
        >>> float(best.value), best.actions.tolist()
        (2.0, [0])
    """
    mdp = under(criterion, mdp)
    checks = Checks()
    entropy, tol = entropy_weight(checks, mdp, entropy), validate_accuracy(checks, mdp, solver, tol)
    model, tolerance = poisoned(checks, mdp), np.zeros((), mdp.dtype) if tol is None else tol
    if horizon is None:

        def solve_with(kernel: Kernel) -> Solution:
            return _solve_in_stages(model, entropy, tolerance, kernel if tol is None else kernel.in_norm())

        solution = solving(solve_with, mdp, solver, is_long=mdp.n_states > _QUICK, transposes=False)
        if is_concrete_and_not_finite(solution.error_bound):
            if mdp.has_episodes and mdp.gamma == 1:
                return _around_dead_ends(mdp, entropy, tol, solver)
            raise not_finite(mdp, entropy)
    else:
        steps = checked_horizon(mdp, horizon)
        solution = interruptibly(lambda switch: solve_backward(model, entropy, tolerance, switch, steps))
        finite_or_raise(solution, solution.error_bound)
    if tol is not None and not is_traced(solution.converged) and not solution.converged:
        raise SolveError(f"solve stopped with an error bound of {solution.error_bound:.3g}, above tol; ask for less")
    return solution


def _around_dead_ends(mdp: MDP, entropy: AnyArray | None, tol: Numbers, solver: Solver) -> Solution:
    episodes = Endings(mdp, float(entropy or 0))
    if not episodes.can_be_set_aside:
        raise episodes.no_optimum()
    found = solve(episodes.cut(episodes.safe, episodes.is_dead_end), entropy=entropy, tol=tol, solver=solver)
    fields = Losses(episodes.is_dead_end, ~episodes.safe).applied(found.v, found.q, found.value, mdp.start)
    return dataclasses.replace(found, **to_device(fields | {"is_terminal": mdp.is_terminal}))


def _solve_in_stages(mdp: MDP, entropy: AnyArray | None, tolerance: AnyArray, kernel: Kernel) -> Solution:
    """An iterative kernel takes long to compile, so a bare call does that only if sweeps have not been enough."""
    start = None
    if is_outermost() and entropy is None and not kernel.is_direct and not kernel.undiscounted:
        solution, is_accurate = _solve_by_sweeps(mdp, tolerance, kernel)
        if is_accurate:
            return solution
        start = solution.v
    return _solve(mdp, entropy, tolerance, kernel, start)


@program()
def _solve_by_sweeps(mdp: MDP, tolerance: Array, kernel: Kernel) -> tuple[Solution, Array]:
    if mdp.criterion == "average":
        optimum, is_accurate = by_sweeps(mdp, tolerance, kernel)
    else:
        v, q, is_accurate = approach_optimum(mdp, tolerance, kernel, np.inf)
        optimum = Optimum.discounted(mdp, v, q)
    return _solution(mdp, None, tolerance, kernel, optimum), is_accurate


def _find(mdp: MDP, entropy: Array | None, tolerance: Array, kernel: Kernel, start: Array | None = None) -> Optimum:
    return (find_average_optimum if mdp.criterion == "average" else find_optimum)(
        mdp, entropy, tolerance, kernel, start
    )


@program()
def _solve(mdp: MDP, entropy: Array | None, tolerance: Array, kernel: Kernel, start: Array | None) -> Solution:
    return _solution(mdp, entropy, tolerance, kernel, _find(mdp, entropy, tolerance, kernel, start))


def _solution(mdp: MDP, entropy: Array | None, tolerance: Array, kernel: Kernel, optimum: Optimum) -> Solution:
    v, q, gain = optimum.v, optimum.q, optimum.gain
    if entropy is not None:
        v, q, gain = with_slope_at_zero(_entropy_of_ties, (v, q, gain), entropy, mdp, kernel)
    best = greedy(mdp, q, entropy, optimum.actions)
    bound = error_bound(mdp.storage.rounding_terms, v, best.v - v, optimum.horizon)
    if gain is not None:
        # The best action need not be the one taken, and a reward can be as large as the gain and the bias together.
        residual = jnp.maximum(abs(best.v - v), greedy(mdp, q, entropy).v - v)
        bound = error_bound(mdp.storage.rounding_terms, abs(v) + abs(gain), residual, optimum.horizon)
    elif not kernel.by_entry and mdp.storage.longest_row > _LONG_ROW:
        fixed = lax.stop_gradient((mdp, entropy, optimum))
        finer = lax.cond(bound <= tolerance, lambda: lax.stop_gradient(bound), lambda: _bound_for_long_rows(*fixed))
        bound = jnp.minimum(bound, finer)
    bound = lax.stop_gradient(bound + optimum.hidden_gain)
    return solution_of(mdp, v, tables(mdp, q, best, entropy is not None), bound, tolerance, gain)


def _entropy_of_ties(optimal: tuple, mdp: MDP, kernel: Kernel) -> tuple:
    one = jnp.ones_like(mdp.gamma)
    most = _find(among_ties(mdp, tied_actions(mdp, optimal[0], optimal[1], kernel)), one, 0 * one, kernel)
    return most.v, most.q, most.gain


def _bound_for_long_rows(mdp: MDP, entropy: Array | None, optimum: Optimum) -> Array:
    """The error bound from P v = P (v - c) + c (1 - ending), whose long sums round by v's spread, not its size."""
    v, middle = optimum.v, (optimum.v.max() + optimum.v.min()) / 2
    q = backup(mdp, v - middle) + mdp.gamma * middle * (1 - mdp.ending)
    residual = abs(greedy(mdp, q, entropy, optimum.actions).v - v)
    residual += rounding_of_sum(mdp.storage.rounding_terms, v.dtype) * abs(v - middle).max()
    return error_bound(_LONG_ROW, v, residual, optimum.horizon)


@Program
def regrets(mdp: MDP, kernel: Kernel) -> PerPair:
    """V* - Q*, with exact zeros for ties. Its sum along a policy's visits is that policy's gap."""
    dtype = mdp.dtype
    if dtype == jnp.float32 and mdp.storage.is_stored and jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        # In single precision, real regrets would be mistaken for ties.
        mdp, kernel = promote_model(mdp), promote_leaves(kernel)
    optimum = _find(mdp, None, jnp.zeros_like(mdp.gamma), kernel)
    regret = greedy(mdp, optimum.q, None).v[:, None] - optimum.q
    return jnp.where(tied_actions(mdp, optimum.v, optimum.q, kernel) | ~mdp.mask, 0, regret).astype(dtype)


def regrets_of(mdp: MDP, solver: Solver) -> PerPair:
    """`regrets`, found once for each model that bare calls are given."""

    def find() -> PerPair:
        return solving(functools.partial(regrets, mdp), mdp, solver, is_long=mdp.n_states > _QUICK, transposes=False)

    return remembered(mdp, ("regrets", solver), find) if is_outermost() else find()
