"""The theorems' own arithmetic runs in NumPy unless it is traced: outside `jit`, JAX compiles each operation.

Within a `formula`, an `Array` may therefore be a NumPy one.
"""

import dataclasses
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from mdpgrad.backend.tracing import is_traced, namespace, remembered, to_device
from mdpgrad.backend.types import PyTree
from mdpgrad.gradients import objective
from mdpgrad.model.mdp import MDP
from mdpgrad.theory import regret
from mdpgrad.values import evaluation, optimal, softmax

_is_within = ContextVar("is_within_formula", default=False)


class _Either:
    """The functions of NumPy or of `jax.numpy`, as each call's arguments need."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments, **options: getattr(namespace(arguments, options), name)(*arguments, **options)


xp = _Either()


def _moved(x: PyTree) -> PyTree:
    if isinstance(x, MDP):
        return remembered(x, "on the host", lambda: _with_host_tables(x))
    # That includes xarray's, such as the coordinates of a sweep.
    return np.asarray(x) if hasattr(x, "__array__") and not is_traced(x) else x


def _with_host_tables(mdp: MDP) -> MDP:
    """The transitions stay where they are, with the plans that were made for them."""
    return dataclasses.replace(mdp, **{name: _moved(x) for name, x in vars(mdp).items() if name != "storage"})


def _on_host[T](tree: T) -> T:
    return jax.tree.map(_moved, tree, is_leaf=lambda x: isinstance(x, MDP))


def formula[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """It gets NumPy arrays for concrete JAX ones, and gives them to other formulas. The user gets JAX arrays."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        finish, token = _on_host if _is_within.get() else to_device, _is_within.set(True)
        try:
            with np.errstate(all="ignore"):  # an infinite bound is a result
                return finish(function(*_on_host(arguments), **_on_host(options)))
        finally:
            _is_within.reset(token)

    return call


evaluate, solve = formula(evaluation.evaluate), formula(optimal.solve)
policy_gradient, probabilities = formula(objective.policy_gradient), formula(objective.DEFAULT_POLICY.probabilities)
log_softmax, gap = formula(softmax.log_softmax), formula(regret.gap)
