"""Iterating on x = b + N x until the residual is at the rounding of the largest entries."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mdpgrad.backend.interrupts import Switch, fori_loop, while_any, while_loop
from mdpgrad.backend.runs import largest, ratio, select, total
from mdpgrad.backend.tracing import pytree, static
from mdpgrad.backend.types import PerRun, PerState
from mdpgrad.linear.kernels.bicgstab import POWER, PRODUCTS_PER_ITERATION, Step, bicgstab

#: Residuals in units of eps·‖x‖: the aim, and what is accepted once rounding stops all progress.
TARGET, _ACCEPTED = 32, 1024
#: Jacobi steps are kept up while each shrinks the residual to this share.
_RAPID_DECAY = 0.8
_FIRST_KRYLOV_CYCLE, _LONGEST_KRYLOV_CYCLE = 128, 2048
_MAX_BELLMAN_STEPS = 2_000_000

#: From x and its residual to a flag for each run.
Test = Callable[[PerState, PerState], Array]


@dataclasses.dataclass(frozen=True)
class Equation:
    """x = b + N x, where N is γ P_π or its transpose."""

    step: Step
    b: PerState
    transposed: bool
    #: A residual that is small enough; for the transpose, and for a small b, as a share of b.
    allowed: PerRun
    switch: Switch

    def residual(self, x: PerState) -> PerState:
        return self.b + self.step(x) - x

    def norm(self, x: PerState) -> PerRun:
        """The norm in which N contracts by γ."""
        return total(abs(x)) if self.transposed else largest(abs(x))

    def goal(self, x: PerState, units: int = TARGET) -> PerRun:
        """The residual that ends the iteration: so many `units` of the rounding of x, or what is `allowed`."""
        info = jnp.finfo(x.dtype)
        share = self.norm(self.b) if self.transposed else jnp.minimum(self.norm(self.b), 1)
        return jnp.maximum(units * (info.eps * self.norm(x) + info.tiny), self.allowed * share)


class Estimate(NamedTuple):
    x: PerState
    residual: PerState
    #: The runs whose residual is above the goal.
    unfinished: Array
    #: How many products with N it took.
    products: Array


@pytree
class Jacobi:
    """What Jacobi steps need to know of M = I - N."""

    #: M·1: the share of the discounted future that each state loses per step.
    leak: PerState
    inverse_diagonal: PerState
    steps_per_check: int = static()


def deflated_jacobi(equation: Equation, guess: PerState | None, jacobi: Jacobi, wants_more: Test | None) -> Estimate:
    """Iterate for as long as that is fast, and past the goal for the runs that `wants_more(x, residual)` flags.

    A rapidly mixing chain has one slow mode u, with eigenvalue near γ: a constant in values, and the
    stationary law in visits, for which |x| stands in. Adding c·u to x takes about c·u·leak from the residual,
    so c = Σ residual / Σ u·leak removes that mode, and what remains decays at the rate of mixing.

    A Jacobi step is x += D⁻¹ (b + N x - x), with D the diagonal of I - N.
    """
    x = b = equation.b
    if equation.transposed:
        # The true visits obey Σ x·leak = Σ b.
        x = b * ratio(total(abs(b)), total(abs(b) * jacobi.leak))[None]
    if guess is not None:
        x = jnp.where(((equation.norm(b) > 0) & (equation.norm(guess) > 0))[None], guess, x)

    def jacobi_step(_: Array, last: tuple[PerState, PerState]) -> tuple[PerState, PerState]:
        x, residual = last
        x += jacobi.inverse_diagonal * residual
        return x, equation.residual(x)

    def block(last: tuple[Estimate, PerRun], _: Array) -> tuple[tuple[Estimate, PerRun], Array]:
        (x, residual, _, products), before = last
        mode = abs(x) + abs(residual) if equation.transposed else jnp.ones_like(x)
        shift = mode * ratio(total(residual), total(mode * jacobi.leak))[None]
        shifted = (x + shift, residual - shift * jacobi.leak)
        trial, trial_residual = lax.fori_loop(0, jacobi.steps_per_check, jacobi_step, shifted)
        size = equation.norm(trial_residual)
        # Removing the mode can overshoot when episodes end or states absorb, so a worse trial is dropped.
        x, residual, size = select(size > before, (x, residual, before), (trial, trial_residual, size))
        unfinished = size > equation.goal(x)
        wanted = unfinished if wants_more is None else unfinished | wants_more(x, residual)
        is_rapid = size < _RAPID_DECAY**jacobi.steps_per_check * before
        return (Estimate(x, residual, unfinished, products + jacobi.steps_per_check), size), (wanted & is_rapid).any()

    unknown = jnp.full(x.shape[1:], jnp.inf, x.dtype)
    found, _ = while_any(equation.switch, block, (Estimate(x, jnp.zeros_like(x), unknown > 0, jnp.array(0)), unknown))
    return found


class _Cycle(NamedTuple):
    estimate: Estimate
    #: The most iterations that BiCGSTAB may take next.
    length: Array
    #: The Bellman steps that the next cycle takes in place of BiCGSTAB, and those taken so far.
    steps_due: Array
    steps_taken: Array


def krylov_cycles(equation: Equation, estimate: Estimate, gamma: PerRun) -> Estimate:
    """Correct x in cycles, each of which solves δ = residual + N δ roughly and is judged by the true residual.

    A cycle of BiCGSTAB that does not halve the residual is followed by one of Bellman steps, which gain a factor γ
    each. A run that ends with no acceptable residual is NaN.
    """
    enough_steps = jnp.minimum(100 / (1 - gamma.max()) + 4 * _FIRST_KRYLOV_CYCLE, _MAX_BELLMAN_STEPS)

    def cycle(last: _Cycle) -> _Cycle:
        (x, residual, active, products), is_krylov = last.estimate, last.steps_due == 0
        size = equation.norm(residual)
        unit_residual = residual / jnp.where(active & is_krylov, size, jnp.inf)[None]
        tolerance = jnp.maximum(ratio(equation.goal(x), 4 * size), jnp.finfo(x.dtype).eps ** 0.75)
        y, iterations = bicgstab(equation.step, unit_residual, tolerance, last.length, equation.switch)
        # Both kinds of cycle end on a sum of powers of N. One loop serves them, which saves time in compiling.
        term, steps = jnp.where(is_krylov, size[None] * y, residual), jnp.where(is_krylov, POWER - 1, last.steps_due)
        trial = x + fori_loop(equation.switch, steps, lambda change: term + equation.step(change), term)
        trial_residual = equation.residual(trial)
        trial_size = equation.norm(trial_residual)
        is_kept = (trial_size < size) | ~is_krylov
        x, residual, new_size = select(is_kept, (trial, trial_residual, trial_size), (x, residual, size))

        slow, is_acceptable = active & is_krylov & (new_size > size / 2), new_size <= equation.goal(x, _ACCEPTED)
        active &= (new_size > equation.goal(x)) & ~(slow & is_acceptable)
        return _Cycle(
            estimate=Estimate(x, residual, active, products + PRODUCTS_PER_ITERATION * iterations + last.steps_due),
            length=jnp.where(is_krylov, jnp.minimum(2 * last.length, _LONGEST_KRYLOV_CYCLE), last.length),
            steps_due=jnp.where((slow & active).any(), 2 * PRODUCTS_PER_ITERATION * last.length, 0),
            steps_taken=last.steps_taken + last.steps_due,
        )

    def goes_on(last: _Cycle) -> Array:
        return last.estimate.unfinished.any() & (last.steps_taken.astype(gamma.dtype) < enough_steps)

    first = _Cycle(estimate, jnp.array(_FIRST_KRYLOV_CYCLE), jnp.array(0), jnp.array(0))
    found = while_loop(equation.switch, goes_on, cycle, first).estimate
    is_acceptable = equation.norm(found.residual) <= equation.goal(found.x, _ACCEPTED)
    return found._replace(x=jnp.where(is_acceptable[None], found.x, jnp.nan))
