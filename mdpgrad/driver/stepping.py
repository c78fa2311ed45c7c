"""Choosing a run's step rule, and refusing what the method would silently pass over."""

import jax
import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.traces import inputs_of, traces_in
from mdpgrad.backend.tracing import is_traced
from mdpgrad.backend.types import AnyArray, PyTree
from mdpgrad.driver.result import FROM_THE_START, OTHER_STATE, Earlier
from mdpgrad.driver.user_code import UserCode
from mdpgrad.gradients.equations import iterate_equations
from mdpgrad.methods import Armijo, GradientAscent, Method, Point, ProjectedGradient
from mdpgrad.methods.line_search import LineSearch, off_the_edge
from mdpgrad.methods.step_rules import MethodsStep, StepRule, first_state_of, step_of
from mdpgrad.model.checks import SEVERAL
from mdpgrad.policies import Direct, Escort, Policy, Softmax
from mdpgrad.policies.base import acts_as


def _direction_of(method: Method, point: Point) -> PyTree:
    return method.direction(point)


def _is_stochastic(direction: PyTree) -> bool:
    """Whether it reads the seed, as `point.key` does, or reads the step and draws numbers from a key of its own."""
    inputs = inputs_of(direction)
    names = {x.primitive.name for traced in traces_in(direction) for x in iterate_equations(traced.equations.jaxpr)}
    draws = any(name.startswith(("random_", "rng_", "threefry")) for name in names)
    return "[0].seed" in inputs or ("[0].step" in inputs and draws)


def _line_search(code: UserCode, method: Method, policy: Policy, scheduled: set[str]) -> LineSearch:
    is_own = all(method.overrides(base, "direction") for base in (GradientAscent, ProjectedGradient, Armijo))
    method.require(policy.has_logits or not is_own, "has no line search with a policy class that projects")
    is_rough = isinstance(policy, Escort) and not is_traced(policy) and policy.p < 2 and not isinstance(method, Armijo)
    method.require(not is_rough, "needs a step_size for Escort with p below 2, at whose kinks a search would jam")
    constants = None
    if isinstance(method, Armijo):
        method.require(method.steps_like(Armijo), "searches along its direction, and so cannot have a step of its own")
        constants = code.in_dtype((method.sufficient_increase, method.shrink))
    direction = code.of_point(_direction_of, method) if is_own else None
    method.require(
        isinstance(method, Armijo) or not _is_stochastic(direction),
        "needs a step_size, since its direction is random and a line search would test each sample "
        "against the exact objective",
    )
    return LineSearch(
        searches=True,
        is_differentiable=False,
        reports_step=True,
        direction=direction,
        keep_inside=code.of_point(off_the_edge, policy, lambda: code.params) if isinstance(policy, Direct) else None,
        constants=constants,
        drops_ties=acts_as(policy, Softmax) and code.problem.utility is None and constants is None,
        objective_changes=bool(scheduled - {"step_size"}),
    )


def _methods_step(code: UserCode, method: Method, step_size: AnyArray | None, scheduled: set[str]) -> MethodsStep:
    init = code.of(first_state_of, method, lambda: (code.params, step_size))
    code.state = lambda: code.shapes(init, code.params, step_size)
    step = code.of_point(step_of, method, code.state)
    if read := inputs_of(step):
        method.require(step_size is not None or "[0].step_size" not in read, "needs a step_size")
        is_followed = "step_size" not in scheduled or "[0].step_size" in read
        method.require(is_followed, "does not read the step size at each step, and so cannot follow a schedule")
    has_default = step_size is None and method.overrides(Method, "default_step_size")
    return MethodsStep(
        searches=method.searches or method.overrides(Method, "accepts"),
        is_differentiable=method.is_differentiable and not has_default,
        reports_step=has_default or "step_size" in scheduled or method.adapts_step_size,
        init=init,
        step=step,
    )


def _check_utility(method: Method, policy: Policy, rule: StepRule) -> None:
    fields = {path.split(".")[1].partition("[")[0] for path in inputs_of(rule) if path.startswith("[0].")}
    follows_rewards = fields & {"v", "q", "advantage"} and not fields & {"gradient", "objective", "_problem"}
    need = "follows the rewards' own advantage, and so cannot serve a utility; use a method that follows the gradient"
    method.require(method.serves_utility(policy) and not follows_rewards, need)


def _check_earlier(code: UserCode, rule: StepRule, step_size: AnyArray | None, earlier: Earlier) -> None:
    def layout(state: PyTree) -> list:
        return [(jax.tree_util.keystr(path), x.shape, x.dtype) for path, x in jax.tree.leaves_with_path(state)]

    if not layout(earlier.state):
        return
    if layout(earlier.state) != layout(code.state()):
        raise InputError(OTHER_STATE)
    is_in_state = (
        isinstance(rule, MethodsStep) and "[1]" in inputs_of(rule.init) and "[0].step_size" not in inputs_of(rule.step)
    )
    if is_in_state and not is_traced(step_size, earlier) and not np.array_equal(step_size, earlier.step_size):  # type: ignore[arg-type]
        raise InputError(f"this method keeps the earlier step size in its state; {FROM_THE_START}")


def step_rule(
    code: UserCode,
    method: Method,
    policy: Policy,
    step_size: AnyArray | None,
    scheduled: set[str],
    earlier: Earlier | None,
) -> StepRule:
    """`scheduled` names the keywords that are functions of the step."""
    rule: StepRule
    if "step_size" in scheduled or earlier is not None:
        code.libraries = ()  # only a trace shows whether an optimiser keeps its step size in its state
    if isinstance(method, Armijo) or (step_size is None and method.takes_line_search(policy)):
        rule = _line_search(code, method, policy, scheduled)
    else:
        try:
            rule = _methods_step(code, method, step_size, scheduled)
        except TypeError as error:
            for name in (name for name, x in getattr(method, "__dict__", {}).items() if isinstance(x, list | range)):
                error.add_note(f"The method's {name} holds several values{SEVERAL}.")
            raise
    if code.problem.utility is not None:
        _check_utility(method, policy, rule)
    if earlier is not None:
        _check_earlier(code, rule, step_size, earlier)
    return rule
