"""The kernel for medium dense models: the platform's LU factorisation."""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from mdpgrad.backend import machine
from mdpgrad.backend.interrupts import only_if
from mdpgrad.backend.runs import add_at, take
from mdpgrad.backend.tracing import pytree
from mdpgrad.backend.types import PerState
from mdpgrad.linear.kernel import Chain, Kernel
from mdpgrad.model.transitions import Transitions

#: The transposed LU factors of Mᵀ, which is how LAPACK lays them out, and the order of its rows.
Factors = tuple[Array, Array]


def _factor(matrix: Array) -> Factors:
    # Pivoting on M itself swaps rows and destroys small entries. Its transpose is dominant by columns.
    lu, swaps, order = lax.linalg.lu(matrix.T)
    return lu.T, order if machine.on_accelerator() else swaps


def _row_order(swaps: Array) -> Array:
    """Only rounding can swap rows, and following swaps is slow."""
    is_swapped = (swaps != jnp.arange(len(swaps), dtype=swaps.dtype)).any()
    return only_if(is_swapped, lambda swaps, _: lax.linalg.lu_pivots_to_permutation(swaps, len(swaps)), swaps)


def _substitute(transposed: bool, lu: Array, b: Array) -> Array:
    triangular = functools.partial(lax.linalg.triangular_solve, lu.T, left_side=True, transpose_a=not transposed)
    if transposed:
        return triangular(triangular(b[:, None], lower=True, unit_diagonal=True))[:, 0]
    return triangular(triangular(b[:, None]), lower=True, unit_diagonal=True)[:, 0]


@pytree
class DenseLU(Kernel):
    """Mᵀ = L U, and two triangular solves for each right-hand side.

    Mᵀ is diagonally dominant by columns, so partial pivoting leaves its rows in order, and small entries survive.
    """

    run_axis: ClassVar[int] = 0

    def work(self, storage: Transitions) -> dict[str, float]:
        return {f"LU: S^{power}": storage.pair_shape[0] ** power for power in (0, 2, 3)}

    def factor(self, chain: Chain) -> Factors:
        def factor_one(matrix: Array) -> Factors:
            lu, pivots = _factor(matrix)
            return lu, pivots if machine.on_accelerator() else _row_order(pivots)

        matrix = chain.system_matrix()
        return factor_one(matrix) if matrix.ndim == 2 else jax.vmap(factor_one, -1)(matrix)

    def solve(self, factors: Factors, b: PerState, transposed: bool, guess: PerState | None) -> PerState:
        if b.ndim == 2:
            return jax.vmap(lambda factors, b: self.solve(factors, b, transposed, None), (0, -1), -1)(factors, b)
        lu, order = factors
        if transposed:
            return _substitute(transposed, lu, take(b, order))
        return add_at(jnp.zeros_like(b), order, _substitute(transposed, lu, b))
