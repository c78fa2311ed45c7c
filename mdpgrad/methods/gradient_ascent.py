"""Methods that follow the plain gradient."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.tracing import static
from mdpgrad.backend.types import Numbers, PyTree
from mdpgrad.methods.base import Method, are_typed_in, built_in, reciprocal
from mdpgrad.methods.optax_updates import (
    apply_optimizer,
    find_line_searches,
    is_below_loss_bound,
    is_reversed,
    translate_optimizer_errors,
)
from mdpgrad.methods.point import Point
from mdpgrad.model.checks import Checks
from mdpgrad.policies import Direct, Policy

if TYPE_CHECKING:
    import optax


@built_in
class GradientAscent(Method):
    """θ ← θ + η ∇L. Without a `step_size`, a backtracking line search picks η at every step.

    `optimizer` hands the step to optax, which sees -L as its loss. It may be:

    - a function of the learning rate, such as `optax.adam`, which gets `step_size` (by default 0.1);
    - an optimiser, such as `optax.lbfgs()`, whose updates are multiplied by `step_size` (by default 1);
    - a schedule, whose values are multiplied by `step_size` (by default 1) to give η.

    An optimiser with a lower bound on the loss, such as `optax.polyak_sgd(f_min=)`, needs one that holds for -L.
    """

    optimizer: "optax.GradientTransformation | Callable | None" = static(default=None)

    def __post_init__(self) -> None:
        valid = self.optimizer is None or hasattr(self.optimizer, "init") or callable(self.optimizer)
        self.require(valid, f"takes an optax optimiser or schedule, got {self.optimizer!r}")

    @property
    def _takes_learning_rate(self) -> bool:
        if not callable(self.optimizer) or hasattr(self.optimizer, "init"):
            return False
        with translate_optimizer_errors("be built already, or be a function of only the learning rate or the step"):
            return hasattr(self.optimizer(1), "init")

    @property
    def _default_step_size(self) -> float:
        return 0.1 if self._takes_learning_rate else 1.0

    def _transformation(self, step_size: Array | float) -> "optax.GradientTransformation":
        import optax  # slow to import, and only its own users come here

        if callable(self.optimizer) and self._takes_learning_rate:
            # Adam's √v has no derivative where a gradient is 0, as in a terminal state. This changes no update.
            root = inspect.signature(self.optimizer).parameters.get("eps_root")
            smoothing = (
                {"eps_root": float(jnp.finfo(jnp.result_type(step_size)).tiny)} if root and root.default == 0 else {}
            )
            return optax.with_extra_args_support(self.optimizer(step_size, **smoothing))
        ready = self.optimizer if hasattr(self.optimizer, "init") else optax.sgd(self.optimizer)
        return optax.chain(ready, optax.scale(step_size))

    def direction(self, point: Point) -> PyTree:
        return point.gradient

    def init(self, params: PyTree) -> PyTree:
        return () if self.optimizer is None else self._transformation(1.0).init(params)

    def init_with(self, params: PyTree, step_size: Array | None) -> PyTree:
        # Some optimisers, such as `optax.rprop`, keep the learning rate in their state.
        if self.optimizer is None or self.overrides(GradientAscent, "init"):
            return self.init(params)
        return self._transformation(self._default_step_size if step_size is None else step_size).init(params)

    def step(self, point: Point, state: PyTree) -> tuple[PyTree, PyTree]:
        if self.optimizer is None:
            return super().step(point, state)
        result = apply_optimizer(self._transformation(point.step_size), point, self.direction(point), state)
        self.require(
            not is_reversed(self._transformation, self._default_step_size, point.params, point.objective.dtype),
            "needs an optimizer whose updates oppose the gradient of its loss, but they follow it; use a positive "
            "learning rate, and chain a transformation such as optax.scale_by_adam() with optax.scale_by_learning_rate",
        )
        return result

    def default_step_size(self, point: Point) -> float | None:
        return None if self.optimizer is None else self._default_step_size

    @property
    def adapts_step_size(self) -> bool:
        is_scaled = self.optimizer is not None and not self._takes_learning_rate
        return is_scaled or self.overrides(GradientAscent, "step_taken")

    def step_taken(self, point: Point, new_state: PyTree) -> Array | None:
        if self.optimizer is None or self._takes_learning_rate or self.overrides(GradientAscent, "init", "step"):
            return None
        if callable(self.optimizer) and not hasattr(self.optimizer, "init"):
            (count,) = jax.tree.leaves(new_state)
            with jax.numpy_dtype_promotion("standard"):
                return point.step_size * self.optimizer(count - 1)
        if searches := find_line_searches(new_state):
            return point.step_size * searches[0].learning_rate
        return (
            point.step_size * jnp.nan if point.step_size_is_default else None
        )  # the optimiser keeps its rate to itself

    def takes_line_search(self, policy: Policy) -> bool:
        return self.optimizer is None and self.steps_like(GradientAscent)


def explain_loss_bound(method: Method, params: PyTree, first_objective: Array) -> None:
    """For a run that became NaN: raise if its optimiser assumes a lower bound on the loss, which is then the cause."""
    if not isinstance(method, GradientAscent) or method.optimizer is None:
        return
    optimizer, lowest = (
        method._transformation(jnp.ones_like(first_objective)),
        -(jnp.finfo(first_objective.dtype).max ** 0.5),
    )
    state = optimizer.init(jax.tree.map(jnp.zeros_like, params))
    if not find_line_searches(state) and is_below_loss_bound(
        optimizer, params, state, jnp.full_like(first_objective, lowest)
    ):
        raise InputError(
            "the run is NaN: optimizer assumes a lower bound on its loss, which -objective can go below, and "
            f"-objective is {-first_objective:.6g} at the first step; pass an f_min or lower_bound of at most minus "
            "the optimal objective, as in optax.polyak_sgd(f_min=-mg.solve(mdp).value)"
        )


@built_in
class ProjectedGradient(Method):
    """π ← the projection of π + η ∇L onto the simplex, for `Direct`. By default a line search picks η."""

    def default_policy(self) -> Policy:
        return Direct()

    def check(self, policy: Policy, regularisers: set[str]) -> None:
        self.require(not policy.has_logits, "needs policy=Direct()")

    def direction(self, point: Point) -> PyTree:
        return point.gradient  # the driver projects


@built_in
class Armijo(Method):
    """Backtracking as papers state it: θ ← θ + η ∇L with the first η of `step_size` · `shrink`ᵏ for which

        L(θ + η ∇L) ≥ L(θ) + `sufficient_increase` · η ‖∇L‖².

    Every step starts again from `step_size`, which is 1 by default. With `Direct`, the trial is projected and the
    last term is `sufficient_increase` · ⟨∇L, the move⟩.
    """

    field_ranges: ClassVar = {"sufficient_increase": (0, 1), "shrink": (0, 1)}

    sufficient_increase: Numbers = 0.5
    shrink: Numbers = 0.5

    def __post_init__(self) -> None:
        if are_typed_in(self.sufficient_increase, self.shrink):
            self.check_numbers(Checks())

    def direction(self, point: Point) -> PyTree:
        return point.gradient


def settling(point: Point) -> Array:
    """1, or 1/√(t + 1) with a regulariser, whose optimum steps of a fixed length would only circle."""
    return jnp.where(point.is_regularised, jax.lax.rsqrt(1 + point.step.astype(point.v.dtype)), 1)


@built_in
class NormalizedGradient(Method):
    """θ ← θ + η ∇L/‖∇L‖ (Mei et al. 2021). By default η is 1/6, and shrinks like 1/√t with a regulariser."""

    def check(self, policy: Policy, regularisers: set[str]) -> None:
        self.require(policy.has_logits, "needs a softmax policy class")

    def direction(self, point: Point) -> PyTree:
        return jax.tree.map(lambda slope: slope * reciprocal(point.gradient_norm), point.gradient)

    def default_step_size(self, point: Point) -> Array:
        return settling(point) / 6
