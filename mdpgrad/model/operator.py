"""Transitions that are given as a linear JAX function, so that memory follows S × A."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from mdpgrad.backend.programs import Program
from mdpgrad.backend.runs import keep, take, with_ndim
from mdpgrad.backend.traces import Traced
from mdpgrad.backend.tracing import namespace, pytree, static
from mdpgrad.backend.types import AnyArray, PerPair, PerState
from mdpgrad.model.storage import of_action
from mdpgrad.model.transitions import Transitions


@pytree
class Operator(Transitions):
    #: From v to its means at the next state, for each pair or each afterstate. What it closed over are its leaves.
    function: Traced
    #: The entry of the function's flat result that each pair takes, unless that is the pair's own.
    afterstates: Int[Array, "S A"] | None
    #: A factor on each pair's row: false where it is ignored, and a number where it is renormalised. None is 1.
    scale: Bool[Array, "S A"] | Float[Array, "S A"] | None
    shape: tuple[int, int] = static()
    #: At least the number of terms in any entry of the function's result.
    n_terms: int = static()
    cancels: Bool[AnyArray, ""] | None = None
    #: The measured `rounding_terms` of a function that subtracts. None is at most `n_terms`.
    measured_terms: Float[AnyArray, ""] | None = None

    @property
    def pair_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def dtype(self) -> np.dtype:
        return self.function.equations.jaxpr.outvars[0].aval.dtype  # type: ignore[attr-defined]

    @property
    def longest_row(self) -> int:
        return self.n_terms

    @property
    def rounding_terms(self) -> int | Array:
        return self.n_terms if self.measured_terms is None else jnp.maximum(self.measured_terms, self.n_terms)

    @property
    def n_entries(self) -> int:
        n_states, n_actions = self.shape
        return n_states * (n_actions * self.n_terms if self.afterstates is None else n_actions + self.n_terms)

    def expect(self, v: PerState) -> PerPair:
        means = self.function(v) if v.ndim == 1 else jax.vmap(self.function, -1, -1)(v)
        if self.afterstates is not None:
            means = take(keep(means.reshape(-1, *v.shape[1:])), self.afterstates)
        if self.scale is None:
            return means
        scale = with_ndim(self.scale, means.ndim)
        return jnp.where(scale, means, 0) if scale.dtype == bool else jnp.where(scale != 0, means, 0) * scale

    def restricted(self, actions: Array) -> "Operator":
        n_states, n_actions = self.shape
        own = jnp.arange(n_states, dtype=actions.dtype) * n_actions + actions
        afterstates = own if self.afterstates is None else of_action(self.afterstates, actions)
        scale = None if self.scale is None else of_action(self.scale, actions)[:, None]
        return dataclasses.replace(self, afterstates=afterstates[:, None], scale=scale, shape=(n_states, 1))

    def scaled(self, factor: AnyArray) -> "Operator":
        """With each row times `factor`, which is flags or numbers."""
        xp = namespace(self.scale, factor)
        scale: Any = factor if self.scale is None else xp.where(xp.asarray(self.scale), factor, 0)
        return dataclasses.replace(self, scale=scale)


@Program
def row_sums(operator: Operator) -> PerPair:
    return operator.expect(jnp.ones(operator.shape[0], operator.dtype))
