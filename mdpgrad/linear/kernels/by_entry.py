"""Iterative refinement, which makes a solver that is accurate in norm accurate entry by entry.

State s is settled once |b + N x - x| ≤ tolerance · (|b| + |x| + N |x|) holds there. When all are, x solves
exactly a system whose every reward and probability is within that share of the given one, as after
elimination. A solve in norm settles the states near the largest |x|. Each later round solves for the residual of
the largest unsettled ones, scaled up to 1, and so reaches about ten orders of magnitude further down.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mdpgrad.backend.interrupts import fori_loop, while_any
from mdpgrad.backend.runs import largest
from mdpgrad.backend.shards import varying
from mdpgrad.backend.types import PerRun, PerState
from mdpgrad.linear.kernels.in_norm import TARGET, Equation, Estimate, Test

#: How far the tolerance may be raised where the rounding of very long sums stops all progress.
_MOST_SLACK = 64
_ROUNDS_WITHOUT_BELLMAN_STEPS = 2

SolverInNorm = Callable[[Equation, PerState | None, Test], Estimate]


def entry_tolerance(dtype: np.dtype) -> float:
    """In double precision it leaves room for entries a little below the largest to settle in the first round."""
    return max(1e-13, TARGET * float(jnp.finfo(dtype).eps))


def _allowance(terms: PerState, slack: Array | float = 1.0) -> PerState:
    """The residual that is allowed where the equation's terms have this size. Smaller numbers than `tiny` are 0."""
    return slack * (entry_tolerance(terms.dtype) * terms + TARGET * jnp.finfo(terms.dtype).tiny)


def may_be_unsettled(b: PerState, x: PerState, residual: PerState) -> Array:
    """A test that needs no product. Leaving N |x| out makes it at most twice too strict, unless signs are mixed."""
    return largest(abs(residual) - _allowance(abs(b) + abs(x))) > 0


class _Round(NamedTuple):
    x: PerState
    #: This round solves (I - N) δ = b, starting from `guess`, and adds scale · δ to x.
    b: PerState
    guess: PerState | None
    scale: PerRun
    allowed: PerRun
    #: The largest change to x in the round before, and infinity in the first.
    change: PerRun
    #: The factor on the tolerance, which doubles with each round that gains nothing.
    slack: PerRun
    rounds: Array


def _without_noise(x: PerState, change: PerState, residual: PerState) -> PerState:
    """x + change, except where that is lost in the solver's noise. Rounds could never clear a true zero of it."""
    eps, size = jnp.finfo(x.dtype).eps, largest(abs(change))
    # The error is the residual times a horizon, for which eps^(-1/4) stands in. Most of the change always stays.
    noise = jnp.minimum((largest(abs(residual)) + eps * size) * eps**-0.25, size / 1024)[None]
    return jnp.where(abs(x + change) < noise, jnp.where(abs(x) < noise, x, 0), x + change)


def solve_by_entry(equation: Equation, guess: PerState | None, solve_in_norm: SolverInNorm) -> PerState:
    """NaN for a run that fails."""
    b, step = equation.b, equation.step

    def one_round(last: _Round, _: Array) -> tuple[_Round, Array]:
        is_first = last.rounds == 0
        this = dataclasses.replace(equation, b=last.b, allowed=last.allowed)
        found = solve_in_norm(this, last.guess, lambda x, residual: is_first & may_be_unsettled(b, x, residual))
        is_done = (is_first & ~may_be_unsettled(b, found.x, found.residual)).all()
        finished = varying((last._replace(x=found.x), jnp.array(False)))
        return lax.cond(is_done, lambda: finished, lambda: next_round(last, found))

    def next_round(last: _Round, found: Estimate) -> tuple[_Round, Array]:
        x = _without_noise(last.x, last.scale[None] * found.x, last.scale[None] * found.residual)
        # Bellman steps work at all magnitudes at once, and win where values fall steeply from state to state.
        # They get as much time as the round took, so the whole takes at most twice as long as the better way.
        steps = jnp.where(last.rounds < _ROUNDS_WITHOUT_BELLMAN_STEPS, 0, found.products)
        x = fori_loop(equation.switch, steps, lambda x: b + step(x), x)

        change = last.scale * largest(abs(found.x))
        slack = jnp.where(change > last.change / 2, 2 * last.slack, last.slack)
        onward, onward_size = lax.map(step, jnp.stack([x, abs(x)]))
        residual, allowance = b + onward - x, _allowance(abs(b) + abs(x) + onward_size, slack[None])
        unsettled = abs(residual) > allowance
        size = largest(jnp.where(unsettled, abs(residual), 0))
        active = (size > 0) & (slack <= _MOST_SLACK)
        scale = jnp.where(active, size, 1)
        # Larger residuals are the rounding of larger entries, and would hide these. Smaller ones come for free.
        is_included = active[None] & (abs(residual) <= 4 * size[None])
        strictest = -largest(-jnp.where(unsettled, allowance, jnp.inf))
        return _Round(
            x=jnp.where((slack <= _MOST_SLACK)[None], x, jnp.nan),
            b=jnp.where(is_included, residual / scale[None], 0),
            guess=None if guess is None else jnp.zeros_like(x),
            scale=scale,
            # The next solve need go only a little below what would settle every state that is now unsettled.
            allowed=jnp.where(active, strictest / scale / 8, 0),
            change=change,
            slack=slack,
            rounds=last.rounds + 1,
        ), active.any()

    ones = jnp.ones(b.shape[1:], b.dtype)
    first = _Round(jnp.zeros_like(b), b, guess, ones, 0 * ones, jnp.inf * ones, ones, jnp.array(0))
    return while_any(equation.switch, one_round, first).x
