"""Poisson's equation as one linear system in the gain and the bias, from which derivatives of any order come."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from mdpgrad.backend.runs import total, with_ndim
from mdpgrad.backend.shards import rule_on_any_shards
from mdpgrad.backend.tracing import moving_leaves, pytree
from mdpgrad.backend.types import PerPair, PerRun, PerState
from mdpgrad.linear.kernel import Chain
from mdpgrad.linear.resolvent import Resolvent


def _joined(first: PerRun, rest: PerState) -> Array:
    return jnp.concatenate([first[None], rest])


@pytree
class Poisson:
    """The unknown x holds g and then h, and so does each right-hand side.

        A x = (d·h,  m g + (P_π 1) h - P_π h),  where m is each state's sum of π, and d the `law` held fixed.

    A x = (0, r) gives the gain and the bias, and Aᵀ y = (1, 0) the stationary law. Only `chain` is differentiated.
    """

    chain: Chain
    resolvent: Resolvent
    law: PerState

    @property
    def row_sums(self) -> PerPair:
        return self.chain.storage.expect(with_ndim(jnp.ones(len(self.law), self.law.dtype), self.law.ndim))

    @property
    def _weight(self) -> PerState:
        return total(self.chain.pi, 1)

    def _times(self, transposed: bool, x: Array) -> Array:
        first, rest = x[0], x[1:]
        own, border = (self._weight, self.law) if transposed else (self.law, self._weight)
        step = self.chain.push if transposed else self.chain.pull
        going_on = total(self.chain.pi * self.row_sums, 1)
        return _joined(total(own * rest), first[None] * border + going_on * rest - step(rest))

    def _solve(self, transposed: bool, _: object, sides: Array) -> Array:
        law, weight, (first, b) = self.law, lax.stop_gradient(self._weight), (sides[0], sides[1:])
        mean_weight = total(law * weight)
        if transposed:
            flow = self.resolvent.deviation(b - total(b)[None] * law, True)
            return _joined(total(b), flow + law * ((first - total(weight * flow)) / mean_weight)[None])
        gain = total(law * b) / mean_weight
        bias = self.resolvent.deviation(b - gain[None] * weight, False)
        return _joined(gain, bias + (first - total(law * bias))[None])

    def solved(self, first: PerRun, b: PerState, transposed: bool) -> tuple[PerRun, PerState]:
        solves = (functools.partial(self._solve, each) for each in (transposed, not transposed))
        x = lax.custom_linear_solve(functools.partial(self._times, transposed), _joined(first, b), *solves)
        return x[0], x[1:]

    def gain_and_bias(self, rewards: PerState) -> tuple[PerRun, PerState]:
        return self.solved(jnp.zeros_like(rewards[0]), rewards, False)


@jax.custom_jvp
def stationary_law(equation: Poisson) -> PerState:
    """It is known already, so only its derivative takes a solve, and a program that has none compiles none."""
    return equation.law / total(equation.law * equation._weight)[None]


@functools.partial(stationary_law.defjvp, symbolic_zeros=True)
@rule_on_any_shards
def _law_tangent(primals: tuple[Poisson], tangents: tuple[Poisson]) -> tuple[PerState, PerState]:
    """Aᵀ dy = -(dAᵀ) y"""
    (equation,), law = primals, stationary_law(*primals)
    moved, changes, rebuilt = moving_leaves(equation.chain, tangents[0].chain)

    def image(moved: list[Array]) -> Array:
        return Poisson(rebuilt(moved), equation.resolvent, equation.law)._times(True, _joined(0 * law[0], law))

    change = jax.jvp(image, (moved,), (changes,))[1]
    return law, equation.solved(-change[0], -change[1:], True)[1]
