"""Rules that end a run early. Any function from a `Point` to a Boolean is one too."""

import jax.numpy as jnp
from jax import Array

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.runs import norms
from mdpgrad.backend.tracing import pytree
from mdpgrad.backend.types import Numbers
from mdpgrad.gradients.barrier import certificate_threshold
from mdpgrad.methods import Point
from mdpgrad.policies import Softmax
from mdpgrad.policies.base import acts_as


@pytree
class GradientBelow:
    """Stop once `gradient_norm` is at most `tolerance`.

    The gradient of `Direct` does not vanish at an optimum, so there it is the norm of a projected unit step.
    """

    tolerance: Numbers

    def __call__(self, point: Point) -> Array:
        if point.policy.has_logits:
            return point.gradient_norm <= self.tolerance
        move = point.policy.project(point.params + point.gradient, point.mdp.mask) - point.params
        return norms(move)[0] <= self.tolerance


@pytree
class GapBelow:
    """Stop once V* - V under `mdp.start` is at most `tolerance`."""

    tolerance: Numbers

    def __call__(self, point: Point) -> Array:
        return jnp.asarray(point.gap) <= self.tolerance


@pytree
class Certified:
    """Stop once the gradient is small enough for `theory.barrier_certificate`. With λ = 0 it never is."""

    def __call__(self, point: Point) -> Array:
        if not acts_as(point.policy, Softmax) or point.entropy is not None or not point.mdp.has_episodes:
            raise InputError(
                "the barrier's certificate is a theorem about the discounted tabular softmax without entropy"
            )
        return (point.barrier > 0) & (point.gradient_max <= certificate_threshold(point.mdp, point.barrier))
