"""What an update rule provides."""

import dataclasses
from collections.abc import Callable
from numbers import Real
from typing import ClassVar, dataclass_transform

import jax.numpy as jnp
import numpy as np
from jax import Array

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.runs import has_underflowed
from mdpgrad.backend.tracing import is_traced, registered, static
from mdpgrad.backend.types import PerRun, PyTree
from mdpgrad.methods.point import Point
from mdpgrad.model.checks import Checks, as_shaped
from mdpgrad.model.mdp import MDP
from mdpgrad.policies import Policy, Softmax


class Method:
    """An update rule, written for one run. A subclass gives a `direction`, or takes the whole `step` itself.

    The step size η is the user's. If they give none, it is `default_step_size`, or else a line search finds it.
    """

    #: Whether `accepts` can refuse a point. The driver then counts only accepted points as steps.
    searches: ClassVar[bool] = False
    is_differentiable: ClassVar[bool] = True
    #: Whether its formulas need γ below 1, or only an occupancy, which the average reward has too.
    needs_discount: ClassVar[bool] = False
    needs_occupancy: ClassVar[bool] = False
    #: The open interval of each real field. A value outside it is an error or, if it is traced, gives a run of NaN.
    field_ranges: ClassVar[dict[str, tuple[float, float]]] = {}

    def direction(self, point: Point) -> PyTree:
        """The d of θ ← θ + η d. A line search needs it to point uphill."""
        raise InputError(f"{type(self).__name__} must define direction or step")

    def init(self, params: PyTree) -> PyTree:
        """The method's state before the first step."""
        return ()

    def init_with(self, params: PyTree, step_size: Array | None) -> PyTree:
        """As `init`, for a state that depends on the user's step size, which is None if they gave none."""
        return self.init(params)

    def step(self, point: Point, state: PyTree) -> tuple[PyTree, PyTree]:
        """The parameters to evaluate next, and the new state."""
        return point.moved(self.direction(point), point.step_size), state

    def accepts(self, point: Point, state: PyTree) -> Array | bool:
        """Whether `point` becomes the next iterate, or was a failed trial."""
        return True

    def default_step_size(self, point: Point) -> Array | float | None:
        """The step size at `point` when the user gives none. A `step` that never reads one needs no default."""
        return None

    def step_taken(self, point: Point, new_state: PyTree) -> Array | None:
        """The η of the step from `point`, for the records, if the method chose another than `point.step_size`."""
        return None

    @property
    def adapts_step_size(self) -> bool:
        """Whether the results get `step_taken`."""
        return self.overrides(Method, "step_taken")

    def takes_line_search(self, policy: Policy) -> bool:
        """Whether a line search along `direction` stands in for `step` when the user gives no step size."""
        return self.steps_like(Method)

    def recorders(self) -> dict[str, Callable[[Point], Array]]:
        """Quantities of the method's own to record."""
        return {}

    def default_policy(self) -> Policy:
        """The policy class when the user gives none."""
        return Softmax()

    def check(self, policy: Policy, regularisers: set[str]) -> None:
        """Raise if the method cannot serve the policy class, or "barrier" or "entropy"."""
        return

    def serves_utility(self, policy: Policy) -> bool:
        """Whether it follows `point.gradient`, as a utility needs. The advantage stays that of the rewards."""
        return True

    def check_numbers(self, checks: Checks) -> None:
        """Require each field to lie within its `field_ranges`."""
        for name, (low, high) in self.field_ranges.items():
            x = as_shaped(name, getattr(self, name), ())
            need = f"{type(self).__name__} needs a {name} between {low} and {high}"
            checks.require((x > low) & (x < high), lambda _: f"{need}, got {x}")  # noqa: B023  (called at once)

    def check_model(self, mdp: MDP) -> None:
        """Raise if the method cannot serve this model. In a sweep, `mdp.gamma` may hold a discount for each run."""
        need = "needs gamma below 1"
        self.require(mdp.has_episodes or not self.needs_discount, f"{need}, and so does not serve the average reward")
        if (self.needs_discount or self.needs_occupancy) and not is_traced(mdp.gamma):
            self.require(not mdp.has_episodes or (np.asarray(mdp.gamma) < 1).all(), need)

    def check_step_size(self, step_size: PerRun, entropy: PerRun | None, mdp: MDP, policy: Policy) -> None:
        """Warn of a fixed step that is sure to fail. The numbers are not traced, and may be those of several runs."""
        return

    def require(self, condition: object, need: str) -> None:
        """Unless `condition` holds, raise an `InputError` of the method's name followed by `need`."""
        if not condition:
            raise InputError(f"{type(self).__name__} {need}")

    def overrides(self, base: type, *names: str) -> bool:
        """Whether any of these methods is not that of the class `base`."""
        return any(getattr(getattr(self, name), "__func__", None) is not getattr(base, name) for name in names)

    def refuse_direction(self, base: type) -> None:
        """Raise if a subclass of `base` defines a `direction`, which the `step` of `base` would ignore."""
        is_ignored = self.overrides(Method, "direction") and not self.overrides(base, "step")
        self.require(not is_ignored, f"overrides direction, which {base.__name__} does not follow; override step")

    def steps_like(self, base: type) -> bool:
        """Whether it has the state, the step and the default η of the class `base`, which a line search replaces."""
        return not self.overrides(base, "init", "init_with", "step", "accepts", "default_step_size")


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def built_in[T](cls: type[T]) -> type[T]:
    """A frozen dataclass whose numbers are leaves, so that compiled programs take it without a trace."""
    return registered(dataclasses.dataclass(frozen=True)(cls))


def are_typed_in(*fields: object) -> bool:
    """Whether a user gave them. JAX rebuilds a method from tracers, arrays and placeholders, which are not checked."""
    return all(isinstance(field, Real | str | list | tuple | range) for field in fields)


def reciprocal(scale: Array) -> Array:
    """1/scale, and 0 where there is no scale and so nowhere to go."""
    return jnp.where(has_underflowed(scale), 0, 1 / jnp.where(has_underflowed(scale), 1, scale))
