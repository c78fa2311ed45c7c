"""The line search that picks a step size when the user gives none."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mdpgrad.backend.runs import along, inner, norms, select
from mdpgrad.backend.stacking import map_stacked
from mdpgrad.backend.tracing import pytree, static
from mdpgrad.backend.types import PerRun, PyTree
from mdpgrad.gradients.problem import Problem
from mdpgrad.methods.gain import Origin, dawdles, gain_since, gradient_without_ties
from mdpgrad.methods.point import Point, for_each_run, problem_of
from mdpgrad.methods.step_rules import StepRule, Update
from mdpgrad.policies import Policy

#: Shares of the gain that the gradient predicts: the least that is accepted, and what doubles the step.
_ACCEPT, _GROW = 0.25, 0.7
#: A difference of two objectives is trusted if it is this many times their rounding.
_CLEAR = 1024
#: No parameter moves further in one step, or a lucky early action could saturate the softmax.
#: It is irrational so that the exact gradients of symmetric models do not sit on the boundary.
_LONGEST_MOVE = math.sqrt(2)
#: A projection takes back most of a move, and this only keeps the step finite at a vertex.
_LONGEST_PROJECTED_MOVE = 1e6 * _LONGEST_MOVE


class Search(NamedTuple):
    """The last accepted point, and the step being tried from it."""

    params: PyTree
    direction: PyTree
    #: -inf until a point is accepted, and then finite. With a utility it is the objective.
    level: PerRun
    #: The objective's slope along `direction` is the square of this, which cannot underflow.
    root_slope: PerRun
    step_size: PerRun
    origin: Origin


def _largest_step(like: Array) -> float:
    return 2.0 ** (jnp.finfo(like.dtype).maxexp - 4)


def _gain_in_utility(point: Point, search: Search, predicted: PerRun) -> tuple[PerRun, PerRun]:
    """L' - L where rounding cannot hide it, and otherwise the mean of what the slopes at the two ends predict."""
    runs, difference = problem_of(point).runs, point.objective - search.level
    move = along(point.params, search.params, -jnp.ones_like(predicted))
    is_clear = ~(abs(difference) <= _CLEAR * point.rounding)
    from_slopes = (predicted + inner(point.gradient, move, runs)) / 2
    return jnp.where(is_clear, difference, from_slopes), jnp.where(is_clear, 2 * point.rounding, 0)


def _judge(point: Point, search: Search, least_share: PerRun | float) -> tuple[Array, Array]:
    """Whether the trial at `point` is accepted, and whether it went so well that the step should grow."""
    problem, info = problem_of(point), jnp.finfo(search.level.dtype)
    predicted, slope, runs = search.step_size * search.root_slope * search.root_slope, search.direction, problem.runs
    if not point.policy.has_logits:
        move = point.params - search.params
        predicted, slope = inner(slope, move, runs), jnp.where(move == 0, 0, slope)
    gain, rounding = (
        gain_since(search.origin, point) if problem.utility is None else _gain_in_utility(point, search, predicted)
    )
    # The parameters are rounded too, so the step that was taken is not quite the one that was meant.
    rounding += 4 * info.eps * inner(jax.tree.map(abs, slope), jax.tree.map(abs, point.params), runs)
    # Written as "too low" so that NaN is accepted, and ends the run instead of the search hanging.
    too_low = gain < least_share * predicted - rounding
    if problem.kernel.undiscounted:
        too_low |= dawdles(search.origin, point, gain)
    if not point.policy.has_logits:
        # A regulariser is infinitely steep at the edge of the simplex, where no step could follow.
        too_low |= ~jnp.isfinite(point.gradient_max)
    if problem.utility is not None:
        too_low |= ~jnp.isfinite(point.objective + point.gradient_max)  # the trial has left the utility's domain
    is_trial = jnp.isfinite(search.level)
    # A gain within its own rounding is that of a stationary point, where the last step size is a stable one.
    return ~(too_low & is_trial & (search.step_size > info.tiny)), is_trial & (gain > _GROW * predicted + rounding)


def off_the_edge(policy: Policy, point: Point, trial: Array) -> Array:
    """With a regulariser, the projection onto a simplex that is a hair smaller, where the gradient is finite.

    Refusing each step that reaches the edge would shrink all steps along with the smallest probability.
    """
    hair = jnp.finfo(trial.dtype).eps ** 0.75
    floor = hair * policy.uniform(point.mdp)
    inside = floor + (1 - hair) * policy.project((trial - floor) / (1 - hair), point.mdp.mask)
    return jnp.where(point.is_regularised, inside, trial)


@pytree
class LineSearch(StepRule):
    """Armijo backtracking over powers of two, so that rounding does not leak into the step size.

    A trial θ + η d is accepted if L gains at least a quarter of η ⟨∇L, d⟩. Otherwise η is halved.
    """

    #: The method's, for one run. None stands for the gradient, whose norms are known already.
    direction: Callable[[Point], PyTree] | None
    #: `off_the_edge`, for `Direct`.
    keep_inside: Callable[[Point, Array], Array] | None
    #: `Armijo`'s share and factor. With them, every search starts from the user's η.
    constants: tuple[Array, Array] | None
    #: Whether to leave alone the actions of a tabular softmax whose advantage is only rounding.
    drops_ties: bool = static()
    #: With a schedule for λ or τ, an accepted trial is evaluated again for the next step's objective.
    objective_changes: bool = static()

    takes_last_point = True

    def methods_state(self, state: Search) -> tuple[()]:
        return ()

    def restarted(self, state: Search) -> Search:
        return state._replace(level=jnp.full_like(state.level, -jnp.inf))

    def lag(self, state: Search) -> Array:
        return jnp.isfinite(state.level).astype(int)

    def first_state(self, problem: Problem, params: PyTree, step_size: PerRun | None) -> Search:
        table = jnp.zeros((problem.mdp.n_states, problem.mdp.n_actions, *problem.runs), problem.mdp.dtype)
        origin, zero = Origin(table, table[:, 0], None if problem.entropy is None else table, table[:, 0]), table[0, 0]
        direction = jax.tree.map(jnp.zeros_like, params)
        return Search(params, direction, zero - jnp.inf, zero, zero + _largest_step(zero), origin)

    def _ascent(self, point: Point) -> tuple[PyTree, PerRun, PerRun]:
        """The direction, the square root of the slope along it, and its largest entry."""
        runs = problem_of(point).runs
        if self.direction is not None:
            direction = for_each_run(self.direction, point)
            slope = inner(direction, point.gradient, runs)
            return direction, jnp.sqrt(jnp.maximum(slope, 0)), norms(direction, runs)[1]
        if self.drops_ties:
            return (direction := gradient_without_ties(point)), *norms(direction, runs)
        return point.gradient, point.gradient_norm, point.gradient_max

    def update(self, point: Point, state: Search) -> Update:
        least_share, shrink = map_stacked(lambda x: x, self.constants) or (_ACCEPT, 0.5)
        (direction, root_slope, biggest), (accepted, grows) = self._ascent(point), _judge(point, state, least_share)
        move = _LONGEST_MOVE if point.policy.has_logits else _LONGEST_PROJECTED_MOVE
        limit = jnp.minimum(move / biggest, _largest_step(biggest))
        # The power of two that is nearest to 0.75 x is the largest one below x.
        longest = lax.reduce_precision(0.75 * limit, jnp.finfo(limit.dtype).nexp, 0)
        wanted = jnp.where(grows, 2 * state.step_size, state.step_size)
        step_size = jnp.minimum(wanted, longest) if self.constants is None else point.step_size
        level = jnp.zeros_like(state.level) if problem_of(point).utility is None else point.objective
        onward = Search(point.params, direction, level, root_slope, step_size, Origin.of(point))
        new = select(accepted, onward, state._replace(step_size=shrink * state.step_size))
        trial = along(new.params, new.direction, new.step_size)
        trial = trial if self.keep_inside is None else for_each_run(self.keep_inside, point, trial)
        update = Update(trial, new, accepted, new.step_size)
        if not self.objective_changes:
            return update
        again = Update(
            point.params, self.restarted(new._replace(step_size=wanted)), jnp.zeros_like(accepted), state.step_size
        )
        return select(accepted & jnp.isfinite(state.level), again, update)
