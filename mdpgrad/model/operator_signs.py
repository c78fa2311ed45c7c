"""Finding negative weights and cancellation in a linear function.

The function computes A v, and each weight A(i, t) is a sum of products of its coefficients. The same equations with
every sign made positive compute M v, where M(i, t) is the sum of the absolute values of those products. Hence:

- (M 1)(i) = (A 1)(i) proves that row i has no negative product, and so no negative weight and no cancellation;
- M(i, t) / A(i, t) is the factor by which cancellation multiplies the rounding error of a weight.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from mdpgrad.backend.programs import program
from mdpgrad.backend.runs import scrambled
from mdpgrad.backend.shards import varying
from mdpgrad.backend.traces import Traced
from mdpgrad.backend.tracing import is_traced
from mdpgrad.backend.types import AnyArray

type LinearFunction = Callable[[Array], Array]

#: Primitives that only move, add, multiply or divide their real operands, or that call other equations.
_SIGN_PRESERVING = frozenset(
    """add add_any mul div dot_general conv_general_dilated reduce_sum reduce_window_sum cumsum scatter-add scatter_add
    scatter-mul scatter_mul bcoo_dot_general bcsr_dot_general broadcast_in_dim concatenate convert_element_type copy
    device_put dynamic_slice dynamic_update_slice gather name optimization_barrier pad pvary reshape reshard rev scatter
    select_n sharding_constraint slice split squeeze stack tile transpose unstack
    checkpoint closed_call cond jit remat2 scan""".split()  # noqa: SIM905
)
_UNSIGNED = {"sub": lax.add_p, "neg": lax.copy_p, "scatter-sub": lax.scatter_add_p}
#: A row may have negative products of this many ULPs in total, as from `1 - p - q`.
_ROUNDING_ULPS = 4
#: A weight cancels if it loses more than this fraction of its digits.
_MAX_DIGITS_LOST = 1 / 3
#: In a large model, weights are summed over the residue classes of this modulus, and this many rows are computed.
_MODULUS, _ROW_COUNT = 19, 8
_COLUMN_BATCH_SIZE = 32
#: The rounding error is measured on this many vectors, and multiplied by this factor to bound it for any other.
_PROBE_COUNT, _SAFETY_FACTOR = 8, 4


class SignAnalysis(NamedTuple):
    #: For each row, whether it has a negative weight.
    is_negative: AnyArray
    #: Whether a weight in any row cancels.
    cancels: AnyArray
    #: The rounding error of the rows that subtract, in the unit of `Transitions.rounding_terms`.
    rounding_terms: AnyArray


def _is_real(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _remove_signs(node: Any) -> Any:
    """Return a jaxpr, or a part of one, with M for A. Raise `NotImplementedError` if a primitive is not understood."""
    if isinstance(node, Literal):
        return Literal(_remove_signs(np.asarray(node.val, node.aval.dtype)), node.aval)  # type: ignore[attr-defined]
    if isinstance(node, jax.Array | np.ndarray):
        return abs(node) if _is_real(node) else node
    if isinstance(node, JaxprEqn):
        name = node.primitive.name
        if not any(_is_real(x.aval) for x in node.invars):
            return node
        if name not in _SIGN_PRESERVING and name not in _UNSIGNED:
            raise NotImplementedError(name)
        return node.replace(
            primitive=_UNSIGNED.get(name, node.primitive),
            invars=_remove_signs(node.invars),
            params={key: _remove_signs(x) for key, x in node.params.items()},
        )
    if isinstance(node, Jaxpr | ClosedJaxpr):
        jaxpr: Any = node.jaxpr if isinstance(node, ClosedJaxpr) else node
        jaxpr = jaxpr.replace(eqns=_remove_signs(jaxpr.eqns), outvars=_remove_signs(jaxpr.outvars))
        return node.replace(jaxpr=jaxpr, consts=_remove_signs(node.consts)) if isinstance(node, ClosedJaxpr) else jaxpr
    return type(node)(map(_remove_signs, node)) if type(node) in (list, tuple) else node


def _build_magnitude(linear: Traced, ones: Array) -> LinearFunction | None:
    """Return v ↦ M v, or None if M is unknown. Linearising separates the coefficients from their computation."""
    try:
        closed = _remove_signs(jax.make_jaxpr(jax.linearize(linear, ones)[1])(ones))
    except NotImplementedError:
        return None
    return lambda v: jax.core.eval_jaxpr(closed.jaxpr, closed.consts, v)[0]


def _create_ones(linear: Traced, n_states: int) -> Array:
    return varying(jnp.ones(n_states, linear.equations.jaxpr.outvars[0].aval.dtype))  # type: ignore[attr-defined]


@program(n_static=1)
def _measure_negative_terms(linear: Traced, is_used: Array, n_states: int) -> Array:
    """Return (M - A) 1 for each used row, which is 0 if that is a rounding error and infinite if M is unknown."""
    ones = _create_ones(linear, n_states)
    sums, magnitude = linear(ones), _build_magnitude(linear, ones)
    excess = jnp.full_like(sums, jnp.inf) if magnitude is None else abs(magnitude(ones) - sums)
    return jnp.where(~is_used | (excess <= 2 * _ROUNDING_ULPS * jnp.finfo(ones.dtype).eps), 0, excess)


def _measure_rounding(linear: Traced, is_tested: Array, ones: Array) -> Array:
    """Return the number of nonnegative terms whose mean has as large a rounding error as the rows that are tested."""

    def measure_error(salt: Array) -> Array:
        v = ones - scrambled(ones.shape, salt).astype(ones.dtype) / 2**31 * 0.7
        return jnp.where(is_tested, abs(linear(v) - linear(0.9 * v) / 0.9), 0).max()

    ulps = lax.map(measure_error, jnp.arange(_PROBE_COUNT)).max() / jnp.finfo(ones.dtype).eps
    # The scaling itself adds up to 2 ULPs, and each term of a mean adds half of one.
    return 2 * _SAFETY_FACTOR * (ulps - 2)


@program(n_static=2)
def _inspect_weights(linear: Traced, excess: Array, n_states: int, is_small: bool) -> SignAnalysis:
    """Test the rows with an `excess`: all their weights in a small model, and in a large one sums and some rows."""
    ones, states = _create_ones(linear, n_states), jnp.arange(n_states)
    magnitude, eps = _build_magnitude(linear, ones), jnp.finfo(ones.dtype).eps
    modulus, batch_size = (n_states, _COLUMN_BATCH_SIZE) if is_small else (_MODULUS, 1)

    def classify(apply: Callable[[LinearFunction], Array]) -> Array:
        """Stack two masks for the weights that `apply` computes: whether each is negative, and whether it cancels."""
        weights = apply(linear)
        terms = jnp.inf if magnitude is None else apply(magnitude)
        cancels = ~(terms * eps**_MAX_DIGITS_LOST <= abs(weights)) | (weights < -_ROUNDING_ULPS * eps)
        return jnp.stack([weights < -(eps**0.5), cancels])

    def classify_column(residue: Array) -> Array:
        indicator = (states % modulus == residue).astype(ones.dtype)
        return classify(lambda function: function(varying(indicator)))

    def add_columns(flags: Array, residues: Array) -> tuple[Array, None]:
        return flags | jax.vmap(classify_column)(residues).any(0), None

    def add_row(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        flags, priority = carry
        is_selected = jnp.arange(priority.size).reshape(priority.shape) == priority.argmax()
        row = classify(lambda function: jax.linear_transpose(function, ones)(is_selected.astype(ones.dtype))[0])
        return flags | jax.vmap(lambda flag: flag & is_selected)(row.any(1)), jnp.where(is_selected, 0, priority)

    batches = jnp.resize(jnp.arange(modulus), (-(-modulus // batch_size), batch_size))
    flags, _ = lax.scan(add_columns, varying(jnp.zeros((2, *excess.shape), bool)), batches)
    if not is_small:
        # Rows with nearly equal `excess` are taken in a pseudorandom order.
        priority = jnp.minimum(excess, 1 / eps) * (1 + scrambled(excess.shape).astype(ones.dtype) * 2.0**-44)
        flags, _ = lax.fori_loop(0, _ROW_COUNT, add_row, (flags, priority))
    is_tested = excess != 0
    return SignAnalysis(flags[0] & is_tested, (flags[1] & is_tested).any(), _measure_rounding(linear, is_tested, ones))


def analyse_signs(linear: Traced, is_used: AnyArray, n_states: int, is_small: bool) -> SignAnalysis:
    """Analyse the rows of `linear` that are flagged in `is_used`."""
    excess = _measure_negative_terms(linear, is_used, n_states)
    proved = SignAnalysis(np.zeros(excess.shape, bool), np.zeros((), bool), np.zeros((), excess.dtype))

    def inspect() -> SignAnalysis:
        return _inspect_weights(linear, excess, n_states, is_small)

    if is_traced(excess):
        skipped = varying(jax.tree.map(jnp.asarray, proved))
        return lax.cond(excess.any(), inspect, lambda: skipped)
    return jax.device_get(inspect()) if np.asarray(excess).any() else proved
