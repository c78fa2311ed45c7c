"""Inverting a small matrix in place, with every step vectorised over runs.

Pivots K take M to M - (M E - E) M[K, K]⁻¹ (Eᵀ M + Eᵀ), where E holds their unit vectors. That eliminates them, and
also turns their rows and columns into those of the inverse. M is diagonally dominant, so no row is swapped, and off
the diagonal no terms cancel. A pivot is at most 1, so adding the unit vectors cancels no digits either.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from mdpgrad.backend.runs import keep
from mdpgrad.backend.tracing import namespace
from mdpgrad.backend.types import Matrix


def _lines(pivot: int | Array, matrix: Matrix) -> tuple[Array, Array, Array]:
    """The pivot's row, and its row and column with the unit vector added and taken away."""
    # A NumPy array in the loop would be a constant of `inverse`, which a batched branch around it could not handle.
    unit = (namespace(pivot).arange(len(matrix)) == pivot).astype(matrix.dtype)
    unit = unit.reshape(-1, *[1] * (matrix.ndim - 2))
    row, column = (_at(matrix, pivot, axis) for axis in (0, 1))
    return row, row + unit[None], column - unit[:, None]


def _at(x: Array, index: int | Array, axis: int = 1) -> Array:
    if isinstance(index, int):
        return lax.index_in_dim(x, index, axis)
    return lax.dynamic_index_in_dim(x, index, axis, allow_negative_indices=False)


def _eliminate(pivot: int | Array, matrix: Matrix) -> Matrix:
    plain, row, column = _lines(pivot, matrix)
    return keep(matrix - column * (row * (1 / _at(plain, pivot))))


def _eliminate_two(first: int, matrix: Matrix) -> Matrix:
    """Half as many passes over the matrix, by [[a, b], [c, d]]⁻¹ = [[d, -b], [-c, a]] / (a d - b c)."""
    (upper, row, column), (lower, next_row, next_column) = _lines(first, matrix), _lines(first + 1, matrix)
    a, b, c, d = (_at(line, pivot) for line in (upper, lower) for pivot in (first, first + 1))
    reciprocal = keep(1 / (a * d - b * c))
    rows = (d * row - b * next_row) * reciprocal, (a * next_row - c * row) * reciprocal
    return keep(matrix - (column * rows[0] + next_column * rows[1]))


def unrolled_inverse(matrix: Matrix) -> Matrix:
    """Faster than `inverse` where `keep` holds, and slower to compile."""
    for first in range(0, len(matrix) - 1, 2):
        matrix = _eliminate_two(first, matrix)
    return _eliminate(len(matrix) - 1, matrix) if len(matrix) % 2 else matrix


@custom_vmap
def inverse(matrix: Matrix) -> Matrix:
    return lax.fori_loop(0, len(matrix), _eliminate, matrix)


@inverse.def_vmap
def _inverse_with_batch_last(size: int, batched: list[bool], matrices: Array) -> tuple[Array, bool]:
    """A user's `vmap` puts its axis first, where the inner loops would not run over it."""
    by_run = jnp.moveaxis(matrices, 0, -1)
    inverses = inverse(by_run.reshape(*by_run.shape[:2], -1))
    return jnp.moveaxis(inverses.reshape(by_run.shape), -1, 0), True
