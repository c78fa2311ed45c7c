"""Running the check of a float32 model in float64, where rounding errors cannot hide a wrong formula."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.tracing import is_traced, to_device
from mdpgrad.backend.types import PyTree
from mdpgrad.gradients.equations import iterate_equations
from mdpgrad.gradients.verdict import Report
from mdpgrad.model.mdp import MDP, check_single
from mdpgrad.model.precision import promote_model


def _rounds_to_float32(formula: Callable, arguments: tuple) -> bool:
    """Whether `formula` converts a float64 array to float32, as a call on the original model does."""

    def call_with_model(arrays: list) -> PyTree:
        return formula(*(x if isinstance(x, MDP) else traced for x, traced in zip(arguments, arrays, strict=True)))

    try:
        jaxpr = jax.make_jaxpr(call_with_model)([None if isinstance(x, MDP) else x for x in arguments]).jaxpr
    except Exception:  # a formula need not be traceable
        return False
    return any(
        equation.params.get("new_dtype") == np.float32 and source.dtype == np.float64 and not source.weak_type
        for equation in iterate_equations(jaxpr)
        for source in cast(list, [x.aval for x in equation.invars])
    )


def run_in_float64[R: Report](check: Callable[[MDP, Any], R], mdp: MDP, name: str, formula: Callable | None) -> R:
    """Return `check(mdp, formula)`, with `mdp` promoted to float64 unless `formula` or an operator needs float32.

    `name` is the parameter that holds `formula`, which is None for the built-in one.
    """
    check_single(mdp)
    if formula is not None and not callable(formula):
        raise InputError(f"{name} must be a function, got {formula!r:.80}")
    storage = mdp.storage
    if mdp.dtype == np.float64 or not (storage.is_stored or (storage.has_small_table and not storage.cancels)):
        return check(mdp, formula)

    calls: list[tuple] = []

    def call_formula(*arguments: PyTree) -> PyTree:
        if not is_traced(arguments):
            calls.append(arguments)
        result = formula(*arguments)  # type: ignore[misc]
        if any(getattr(leaf, "dtype", None) == np.float32 for leaf in jax.tree.leaves(result)):
            raise TypeError(f"{name} returned float32, so float64 error bounds do not apply to it")
        return result

    was_enabled = jax.enable_x64.value
    # JAX also raises TypeError for code that mixes the two dtypes. Any other TypeError recurs in the float32 check.
    with contextlib.suppress(TypeError), jax.enable_x64(True):
        report = check(to_device(promote_model(mdp)), None if formula is None else call_formula)
        if report.ok or not any(_rounds_to_float32(cast(Callable, formula), arguments) for arguments in calls):
            # Outside 64-bit mode, only NumPy can compute with the report's arrays.
            return report if was_enabled else dataclasses.replace(report, **jax.device_get(vars(report)))
    return check(mdp, formula)
