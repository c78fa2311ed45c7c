"""From a user's function to an `Operator`, with the tests that it is an expectation."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, jaxprs_in_params

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.programs import Program, program
from mdpgrad.backend.runs import scrambled
from mdpgrad.backend.shards import varying
from mdpgrad.backend.traces import Traced, trace
from mdpgrad.backend.tracing import is_traced, namespace, without_derivatives
from mdpgrad.backend.types import AnyArray, Numbers
from mdpgrad.model.checks import Checks, as_shaped
from mdpgrad.model.operator import Operator, row_sums
from mdpgrad.model.operator_signs import analyse_signs

#: The rounding that each term may add to a sum through the transpose, in units of eps.
_TRANSPOSE_ROUNDING = 32


def _n_terms(jaxpr: Jaxpr, n_states: int) -> int:
    """A bound on the additions behind any entry of the result, which sets its rounding."""
    count = 0
    for equation in jaxpr.eqns:
        name, options = equation.primitive.name, equation.params
        shapes: list = [getattr(x.aval, "shape", ()) for x in equation.invars]
        inner = sum(_n_terms(x, n_states) for x in jaxprs_in_params(options))
        if not any(jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in equation.outvars):  # type: ignore[attr-defined]
            continue
        if name == "dot_general":
            count += math.prod(shapes[0][axis] for axis in options["dimension_numbers"][0][0])
        elif name == "reduce_sum":
            count += math.prod(shapes[0][axis] for axis in options["axes"])
        elif name == "conv_general_dilated":
            count += math.prod(shapes[1])
        elif name.startswith(("scatter-add", "cumsum", "reduce_window", "while", "fft", "triangular")):
            count += n_states
        else:
            count += inner * options.get("length", 1) + (name in ("add", "add_any", "sub"))
    return count


def _traces(expect: Callable[[Array], Numbers], ones: np.ndarray) -> tuple[Traced, Traced]:
    """The function as it is, and its derivative at 0, which is linear in a form that JAX can transpose."""

    def as_given(v: Array) -> Array:
        return jnp.asarray(expect(v), v.dtype)

    if not callable(expect):
        raise InputError(f"expect must be a JAX function of the values, got {type(expect).__name__}")
    try:
        return trace(as_given, ones), trace(lambda v: jax.linearize(as_given, varying(jnp.zeros_like(v)))[1](v), ones)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError("expect must be a JAX function; use jax.numpy, and jnp.asarray on its tables") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"expect failed on values of shape {ones.shape}, one for each row of r: {error}") from error


def _checked_afterstates(checks: Checks, afterstates: Numbers, size: int, given: AnyArray) -> Any:
    afterstates = as_shaped("afterstates", afterstates, given.shape)
    if afterstates.dtype.kind not in "iu":
        raise InputError(f"afterstates must be integers, got {afterstates.dtype}")
    valid = (afterstates >= 0) & (afterstates < size)
    checks.entries("afterstates", afterstates, valid | ~given, f"expect returns the entries 0 to {size - 1}")
    # The solvers index without bounds checks.
    return namespace(valid).where(valid, afterstates.astype(np.int32), 0)


def _compute_used_mask(afterstates: AnyArray, given: AnyArray, size: int) -> AnyArray:
    """Flag the afterstates of the pairs that are `given`."""
    if is_traced(afterstates, given):
        return jnp.zeros(size, bool).at[afterstates].max(given)
    is_used = np.zeros(size, bool)
    is_used[afterstates[given]] = True
    return is_used


@program(n_static=2)
def _is_linear(as_given: Traced, linear: Traced, n_states: int, dtype: np.dtype) -> Array:
    """Test each entry of the result on values of both signs, and of the sizes 1 and 10⁶."""

    def test_values(salt: Array) -> Array:
        size = 1 + 1e6 * salt.astype(dtype)
        v = size * (scrambled((n_states,), salt).astype(dtype) / 2**30 - 1)
        return abs(as_given(v) - linear(v)) <= jnp.finfo(dtype).eps ** 0.5 * size

    return lax.map(test_values, jnp.arange(2)).all(0)


@Program
def _has_its_transpose(operator: Operator) -> Array:
    """Whether Σ_t (Pᵀ w)(t) = Σ w · P 1, on which visits and gradients rest.

    JAX reads the last entry for an index past the end, but its transpose drops that term. It also multiplies an ignored
    row by 0, which does not remove a NaN.
    """
    sums = row_sums.function(operator)
    weights = scrambled(operator.shape).astype(sums.dtype) / 2**30 - 1
    weights += jnp.sign(weights)  # of both signs, so that the sums stay small
    lost = operator.inflow(varying(weights)).sum() - (weights * sums).sum()
    return abs(lost) <= _TRANSPOSE_ROUNDING * jnp.finfo(sums.dtype).eps * (sums.size + abs(sums).sum())


def read_operator(
    checks: Checks, expect: Callable[[Array], Numbers], afterstates: Numbers, given: AnyArray, dtype: np.dtype
) -> Operator:
    """`given` flags the pairs whose rows count."""
    n_states, n_actions = given.shape
    as_given, linear = _traces(expect, np.broadcast_to(np.ones((), dtype), n_states))
    shape = linear.equations.jaxpr.outvars[0].aval.shape  # type: ignore[attr-defined]
    if afterstates is None and shape != given.shape:
        hint = "; it fits [action, state], so transpose it" if shape == given.shape[::-1] else ""
        raise InputError(
            f"expect must return the shape of r, {given.shape}, or come with afterstates; got {shape}{hint}"
        )
    if afterstates is not None:
        if len(shape) != 1:
            raise InputError(f"with afterstates, expect must return a vector, got shape {shape}; use ravel")
        afterstates = _checked_afterstates(checks, afterstates, shape[0], given)

    n_terms = min(n_states, 1 + _n_terms(linear.equations.jaxpr, n_states))
    operator = Operator(linear, afterstates, None, (n_states, n_actions), n_terms)

    def require_for_pairs(holds: AnyArray, explain: Callable[[str], str]) -> None:
        """`holds` has an element for each entry of the function's result."""
        holds = namespace(holds, afterstates).asarray(holds)
        checks.require(
            (holds if afterstates is None else holds[afterstates]) | ~given, lambda at: explain(checks.place(at))
        )

    require_for_pairs(
        _is_linear(*without_derivatives((as_given, linear)), n_states, dtype),
        lambda pair: f"expect is not a finite linear function of the values at {pair}",
    )
    try:
        has_transpose = _has_its_transpose(without_derivatives(operator.scaled(given)))
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"JAX cannot transpose expect, which visits and gradients need: {error}") from error
    checks.require(
        has_transpose,
        lambda _: (
            "expect reads v past its last state, or holds NaN or inf in a row that is ignored, and so cannot be "
            "transposed; clip its indices with jnp.minimum, and put zeros in such rows"
        ),
    )
    is_used = given if afterstates is None else _compute_used_mask(afterstates, given, shape[0])
    is_negative, cancels, terms = analyse_signs(
        without_derivatives(linear), is_used, n_states, operator.has_small_table
    )
    require_for_pairs(
        ~is_negative,
        lambda pair: f"expect gives a state a weight below 0 at {pair}; if it interpolates, clip to the grid",
    )
    if not is_traced(cancels, terms) and not cancels and terms <= n_terms:
        return operator
    return dataclasses.replace(operator, cancels=cancels, measured_terms=terms)
