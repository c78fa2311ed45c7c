"""TRPO and PPO on exact advantages."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from mdpgrad.backend.runs import along, inner, norms
from mdpgrad.backend.tracing import remembered, static
from mdpgrad.backend.types import Numbers, PyTree
from mdpgrad.methods.base import Method, are_typed_in, built_in, reciprocal
from mdpgrad.methods.fisher import natural_direction, occupancy
from mdpgrad.methods.gradient_ascent import settling
from mdpgrad.methods.point import Point
from mdpgrad.model.checks import Checks, as_count
from mdpgrad.policies import Policy
from mdpgrad.values.softmax import from_logits

_SHORTEST_FRACTION = 2.0**-40


def _compared(params: PyTree, point: Point) -> tuple[Array, Array]:
    """The policy π' at `params`, and log(π'/π)."""
    new = from_logits(point.scores_at(params), point.mdp.mask)
    return new.pi, jnp.where(point.mdp.mask & (point.log_pi > -jnp.inf), new.log_pi - point.log_pi, 0)


def _gain(point: Point, weighted_advantage: Array, new_pi: Array, log_ratio: Array) -> Array:
    """The first-order gain. The advantage holds the old policy's entropy bonus, so that is corrected."""
    correction = 0 if point.entropy is None else point.entropy * new_pi * log_ratio
    return (point.visits[:, None] * (weighted_advantage - correction)).sum()


class _OnAdvantages(Method):
    def check(self, policy: Policy, regularisers: set[str]) -> None:
        self.require(policy.has_logits, "needs a softmax policy class")
        self.require("barrier" not in regularisers, "takes no barrier; use entropy")

    def serves_utility(self, policy: Policy) -> bool:
        return False


@built_in
class TRPO(_OnAdvantages):
    """A natural gradient step, halved until the surrogate gains and E KL(π ‖ π') ≤ δ (Schulman et al. 2015).

    `step_size` is δ, by default 0.01. The mean is taken under the occupancy of μ.
    """

    needs_occupancy = True

    def step(self, point: Point, state: PyTree) -> tuple[PyTree, PyTree]:
        return point.moved(*self._found_once(point)), state

    def direction(self, point: Point) -> PyTree:
        return natural_direction(point)

    def step_taken(self, point: Point, new_state: PyTree) -> Array:
        return self._found_once(point)[1]

    def _found_once(self, point: Point) -> tuple[PyTree, Array]:
        """XLA would not see that two searches are the same."""
        if self.overrides(TRPO, "step"):  # a subclass may take the step within a loop or a branch
            return self._direction_and_length(point)
        return remembered(point, id(self), lambda: self._direction_and_length(point))

    def _direction_and_length(self, point: Point) -> tuple[PyTree, Array]:
        direction = self.direction(point)
        length = jnp.sqrt(2 * point.step_size) * reciprocal(jnp.sqrt(jnp.maximum(inner(direction, point.gradient), 0)))
        fixed, fixed_direction, full = lax.stop_gradient((point, direction, length))

        def is_too_long(fraction: Array) -> Array:
            new_pi, log_ratio = _compared(fixed.moved(fixed_direction, fraction * full), fixed)
            divergence = -(occupancy(fixed)[:, None] * fixed.pi * log_ratio).sum()
            gain = _gain(fixed, new_pi * fixed.advantage, new_pi, log_ratio)
            return (fraction > _SHORTEST_FRACTION) & ~((divergence <= fixed.step_size) & (gain > 0))

        fraction = lax.while_loop(is_too_long, lambda fraction: fraction / 2, jnp.ones_like(full))
        # Once gains are below rounding the run is over, and further steps would only inflate the logits.
        worthwhile = (fraction > _SHORTEST_FRACTION) & (full * inner(fixed_direction, fixed.gradient) > fixed.rounding)
        return direction, jnp.where(worthwhile, fraction * length, 0)

    def default_step_size(self, point: Point) -> float:
        return 0.01


@built_in
class PPO(_OnAdvantages):
    """`epochs` gradient steps on the clipped surrogate (Schulman et al. 2017).

    `step_size` is that of the inner steps. By default they together move no parameter by over 2·`clip`.
    """

    field_ranges: ClassVar = {"clip": (0, 1)}

    clip: Numbers = 0.2
    epochs: int = static(default=4)

    def __post_init__(self) -> None:
        as_count("epochs", self.epochs)
        if are_typed_in(self.clip):
            self.check_numbers(Checks())

    def check(self, policy: Policy, regularisers: set[str]) -> None:
        super().check(policy, regularisers)
        self.refuse_direction(PPO)

    def surrogate(self, params: PyTree, point: Point) -> Array:
        """Σ visits · π · min(w·A, clip(w)·A) with w = π'/π. At `point.params` its gradient is ∇L."""
        new_pi, log_ratio = _compared(params, point)
        clipped = jnp.clip(new_pi, (1 - self.clip) * point.pi, (1 + self.clip) * point.pi)
        is_clipped = jnp.where(point.advantage > 0, log_ratio > jnp.log1p(self.clip), log_ratio < jnp.log1p(-self.clip))
        return _gain(point, jnp.where(is_clipped, clipped, new_pi) * point.advantage, new_pi, log_ratio)

    def step(self, point: Point, state: PyTree) -> tuple[PyTree, PyTree]:
        def epoch(_: int, params: PyTree) -> PyTree:
            slope = jax.grad(self.surrogate)(params, point)
            return along(params, slope, self._inner_step_size(point, slope))

        return lax.fori_loop(0, self.epochs, epoch, point.params), state

    def _inner_step_size(self, point: Point, slope: PyTree) -> Array:
        if not point.step_size_is_default or self.overrides(PPO, "default_step_size"):
            return point.step_size
        # The default's limit on the move must hold where the surrogate is steeper than it was at first.
        return jnp.minimum(point.step_size, self._longest_move(point) * reciprocal(norms(slope)[1]))

    def _longest_move(self, point: Point) -> Array:
        return 2 * jnp.asarray(self.clip, point.v.dtype) / self.epochs * settling(point)

    def default_step_size(self, point: Point) -> Array:
        return self._longest_move(point) * reciprocal(point.gradient_max)
