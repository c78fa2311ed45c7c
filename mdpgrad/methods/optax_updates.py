"""Calling an optax optimiser, and detecting when its update would not increase the objective."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.runs import inner
from mdpgrad.backend.trace_cache import enter_default_epoch
from mdpgrad.backend.tracing import is_traced, without_derivatives
from mdpgrad.backend.types import PyTree
from mdpgrad.methods.base import reciprocal
from mdpgrad.methods.point import Point

_USAGE_ERRORS = (TypeError, ValueError, AttributeError)
#: A schedule or `optax.MultiSteps` can make the first updates 0, so up to this many are tested for their sign.
_MAX_WARM_UP_STEPS = 64
#: The Euclidean distance from the parameters at which a loss bound is tested.
_TRIAL_DISTANCE = 0.01


@contextlib.contextmanager
def translate_optimizer_errors(expected: str) -> Iterator[None]:
    """Raise an `InputError` if the optimiser does not support the call that is `expected` of it."""
    try:
        yield
    except InputError:
        raise
    except _USAGE_ERRORS as error:
        raise InputError(f"optimizer must {expected}, but it raised {error!r}") from error


def find_line_searches(state: PyTree) -> list:
    """Return the states of optax's line searches within `state`."""

    def is_line_search(node: object) -> bool:
        return type(node).__name__.endswith("LinesearchState")

    return [node for node in jax.tree.leaves(state, is_leaf=is_line_search) if is_line_search(node)]


def _probe_update(optimizer: Any, zeros: PyTree, state: PyTree, loss: Array, slope: int = 1) -> tuple[Array, PyTree]:
    """Return the sum of the updates, and the new state, for the function `loss` + `slope` · Σ θ at θ = `zeros`."""

    def sum_entries(tree: PyTree) -> Array:
        return sum((jnp.sum(leaf) for leaf in jax.tree.leaves(tree)), jnp.zeros_like(loss))

    gradient = jax.tree.map(lambda x: jnp.full_like(x, slope), zeros)
    extra_arguments = {"value": loss, "grad": gradient, "value_fn": lambda x: loss + slope * sum_entries(x)}
    updates, new_state = optimizer.update(gradient, state, zeros, **extra_arguments)
    return sum_entries(updates), new_state


def _create_large_loss(dtype: DTypeLike) -> Array:
    return jnp.asarray(jnp.finfo(dtype).max ** 0.5, dtype)


def is_reversed(build_optimizer: Callable[[Array], Any], step_size: float, params: PyTree, dtype: DTypeLike) -> bool:
    """Whether the optimiser's first nonzero update increases its loss. It is evaluated at trace time, if it can be."""
    # In a trace's own epoch, each eager operation would be compiled again.
    with (
        enter_default_epoch(),
        jax.ensure_compile_time_eval(),
        jax.debug_nans(False),
        jax.numpy_dtype_promotion("standard"),
    ):
        optimizer = build_optimizer(jnp.asarray(step_size, dtype))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), params)
        state = optimizer.init(zeros)
        for _ in range(0 if find_line_searches(state) else _MAX_WARM_UP_STEPS):
            change, new_state = _probe_update(optimizer, zeros, state, _create_large_loss(dtype))
            if is_traced(change) or change < 0:
                break
            # Noise is equal for both slopes.
            opposite_change, _ = _probe_update(optimizer, zeros, state, _create_large_loss(dtype), -1)
            if change != opposite_change:
                return bool(change > opposite_change)
            state = new_state
    return False


def is_below_loss_bound(optimizer: Any, params: PyTree, state: PyTree, loss: Array) -> Array:
    """Whether `optimizer` assumes a lower bound on the loss that `loss` violates, as Polyak's step and MoMo can.

    The bound is private to the optimiser. Below it the update is 0 or reversed, unlike that for a very large loss.
    """
    zeros, info = jax.tree.map(jnp.zeros_like, params), jnp.finfo(loss.dtype)
    # The margin lets a run converge to a bound that is exact.
    losses = loss + info.eps**0.5 * abs(loss) + info.tiny**0.5, _create_large_loss(loss.dtype)
    # A warm-up hides the bound in the first state, and momentum can make a valid step 0 in a later one.
    first, first_reference, current, current_reference = (
        _probe_update(optimizer, zeros, x, value)[0] for x in (optimizer.init(zeros), state) for value in losses
    )
    return ((first >= 0) & (first_reference < 0)) | ((current > 0) & (current_reference < 0))


def _is_loss_bound_invalid(optimizer: Any, point: Point, state: PyTree) -> Array:
    """Whether -L violates the optimiser's bound at `point`, or after a short step along the gradient.

    Polyak's step converges to an invalid bound from above, so the run's own points need never violate it.
    """
    point, state = without_derivatives((point, state))
    norm = inner(point.gradient, point.gradient) ** 0.5
    is_below = functools.partial(is_below_loss_bound, optimizer, point.params, state)

    def test_trial_point(_: tuple[Array, Array]) -> tuple[Array, Array]:
        trial = point.policy.project(point.moved(point.gradient, _TRIAL_DISTANCE * reciprocal(norm)), point.mdp.mask)
        is_invalid = is_below(-jnp.fmax(point.objective, point.objective_at(trial)))
        return is_invalid & False, is_invalid

    # The solve runs only if the linear prediction violates the bound. Under `vmap`, a `cond` would always run it.
    is_predicted = is_below(-point.objective - _TRIAL_DISTANCE * norm)
    return lax.while_loop(lambda flags: flags[0], test_trial_point, (is_predicted, is_predicted))[1]


def apply_optimizer(optimizer: Any, point: Point, direction: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
    """Take one step on the loss -L, whose gradient is -`direction`. The parameters are NaN for an invalid bound."""
    gradient = jax.tree.map(jnp.negative, direction)

    def update(value: object) -> tuple[PyTree, PyTree]:
        loss = {"value": value, "grad": gradient, "value_fn": lambda params: -point.objective_at(params)}
        return optimizer.update(gradient, state, point.params, **loss)

    def compute_updates() -> tuple[PyTree, PyTree]:
        if find_line_searches(state):
            return update(-point.objective)
        # Most optimisers never read the loss, which this proves at no cost. They need no test of a bound.
        with contextlib.suppress(*_USAGE_ERRORS):
            return update(object())
        updates, new_state = update(-point.objective)
        is_invalid = _is_loss_bound_invalid(optimizer, point, state)
        return jax.tree.map(lambda x: jnp.where(is_invalid, jnp.nan, x), updates), new_state

    def add_update(params: Array, change: Array) -> Array:
        if jnp.shape(change) != params.shape:
            raise InputError(
                f"optimizer must return updates of the shape of params, {params.shape}, got {jnp.shape(change)}; "
                "it gets one exact gradient, and not a batch of per-example gradients"
            )
        return jnp.add(params, change)

    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        translate_optimizer_errors("support update(gradient, state, params, value=, grad=, value_fn=)"),
    ):
        updates, new_state = compute_updates()
    return jax.tree.map(add_update, point.params, updates), new_state
