"""Natural-gradient primal-dual ascent for a constrained MDP. It uses only what a user's own method can."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mdpgrad.methods.base import Method
from mdpgrad.methods.point import Point
from mdpgrad.policies import Policy, Softmax


class Dual(NamedTuple):
    multiplier: Array
    #: Sums over the earlier steps of V(μ) for the rewards, and for the constraint.
    value_sum: Array
    constraint_sum: Array


@dataclass(frozen=True)
class PrimalDual(Method):
    """Maximise V(μ) subject to V_c(μ) ≥ `threshold`, where V_c is the value for the `[S, A]` table `constraint`.

        θ ← θ + η (advantage + y · advantage_c)/(1 - γ)
        y ← max(0, y - dual_step_size · (V_c(μ) - threshold))

    The iterates may circle the solution, but their averages converge. It records the `multiplier` y, the
    `constraint_value`, and the `average_value` and `average_constraint_value` of the steps so far.
    """

    constraint: ArrayLike
    threshold: ArrayLike
    dual_step_size: ArrayLike

    needs_occupancy = True
    field_ranges: ClassVar = {"threshold": (-np.inf, np.inf), "dual_step_size": (0, np.inf)}

    def check(self, policy: Policy, regularisers: set[str]) -> None:
        self.require(type(policy) is Softmax, "needs policy=Softmax()")
        self.require(not regularisers, "takes no barrier or entropy")

    def serves_utility(self, policy: Policy) -> bool:
        return False

    def init(self, params: Array) -> Dual:
        return Dual(*jnp.zeros(3, params.dtype))

    def step(self, point: Point, state: Dual) -> tuple[Array, Dual]:
        self.require(np.shape(self.constraint) == point.pi.shape, f"needs a constraint of shape {point.pi.shape}")
        constrained = point.evaluate(self.constraint)
        direction = (point.advantage + state.multiplier * constrained.advantage) / point.mdp.occupancy_per_visit
        multiplier = jnp.maximum(state.multiplier - self.dual_step_size * (constrained.value - self.threshold), 0)
        sums = state.value_sum + point.objective, state.constraint_sum + constrained.value
        return point.moved(direction, point.step_size), Dual(multiplier, *sums)

    def recorders(self) -> dict[str, Callable[[Point], Array]]:
        def constraint_value(point: Point) -> Array:
            return point.evaluate(self.constraint).value

        def n_points(point: Point) -> Array:
            return point.step.astype(point.v.dtype) + 1

        return {
            "multiplier": lambda point: point.state.multiplier,
            "constraint_value": constraint_value,
            "average_value": lambda point: (point.state.value_sum + point.objective) / n_points(point),
            "average_constraint_value": lambda point: (
                (point.state.constraint_sum + constraint_value(point)) / n_points(point)
            ),
        }
