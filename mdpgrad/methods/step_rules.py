"""Step rules, which choose η and have a method take its step. The line search is the other one."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from mdpgrad.backend.stacking import over_runs, stacked
from mdpgrad.backend.tracing import is_key, pytree, static
from mdpgrad.backend.types import PerRun, PyTree
from mdpgrad.gradients.problem import Problem
from mdpgrad.methods.base import Method
from mdpgrad.methods.point import Point, for_each_run


class Update(NamedTuple):
    #: The parameters to evaluate next.
    params: PyTree
    state: PyTree
    #: Whether the point that was just evaluated counts as a step.
    accepted: Bool[Array, "*runs"]
    #: The η that leads to `params`, if it is not the user's.
    step_size: PerRun | None


@pytree
class StepRule(ABC):
    """It takes all runs of a batch at once."""

    #: Whether it can refuse a point, so that the runs of a batch differ in their step counts.
    searches: bool = static()
    is_differentiable: bool = static()
    #: Whether η varies, and so is recorded.
    reports_step: bool = static()
    #: Whether its state takes in a run's last point too. Going on from there then needs `restarted`.
    takes_last_point: ClassVar[bool] = False

    @abstractmethod
    def first_state(self, problem: Problem, params: PyTree, step_size: PerRun | None) -> PyTree: ...

    @abstractmethod
    def update(self, point: Point, state: PyTree) -> Update: ...

    def methods_state(self, state: PyTree) -> PyTree:
        """The part of the state that the user sees."""
        return state

    def restarted(self, state: PyTree) -> PyTree:
        """From the state at the end of a run, the one with which to evaluate its last point again and go on."""
        return state

    def lag(self, state: PyTree) -> Array | int:
        """1 where the next point is to be judged by the objective of the step before."""
        return 0


@pytree
class MethodsStep(StepRule):
    """The method's own `step`, with the user's step size or its own."""

    #: `first_state_of` and `step_of`, for one method.
    init: Callable[[PyTree, Array | None], PyTree]
    step: Callable[[Point, PyTree], Update]

    def first_state(self, problem: Problem, params: PyTree, step_size: PerRun | None) -> PyTree:
        return over_runs(self.init, *stacked((params, step_size), problem.runs))

    def update(self, point: Point, state: PyTree) -> Update:
        return for_each_run(self.step, point, state)


def first_state_of(method: Method, params: PyTree, step_size: Array | None) -> PyTree:
    # Python's numbers get a dtype here, which the state then keeps.
    state = method.init_with(params, step_size)
    return jax.tree.map(lambda x: x if is_key(x) else jnp.asarray(x, jnp.result_type(x)), state)


def step_of(method: Method, point: Point, state: PyTree) -> Update:
    dtype, default = point.step_size.dtype, method.default_step_size(point) if point.step_size_is_default else None
    if default is not None:
        point = dataclasses.replace(point, step_size=jnp.asarray(default, dtype))
    moved = tuple(method.step(point, state))

    def like(new: Array, old: Array) -> Array:
        if is_key(old):
            return new
        loses_fraction = jnp.issubdtype(jnp.result_type(new), jnp.inexact) and not jnp.issubdtype(
            old.dtype, jnp.inexact
        )
        method.require(
            not loses_fraction, f"has a state that begins as {old.dtype} and turns real; begin with 0.0, not 0"
        )
        return jnp.asarray(new, old.dtype)

    params, new_state = jax.tree.map(like, moved, (point.params, state))
    taken = default if (own := method.step_taken(point, new_state)) is None else own
    return Update(
        params,
        new_state,
        jnp.asarray(method.accepts(point, state)),
        None if taken is None else jnp.asarray(taken, dtype),
    )
