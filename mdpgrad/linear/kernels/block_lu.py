"""The kernel for up to a few dozen states: eliminate them in blocks, with every step vectorised over runs."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mdpgrad.backend.runs import keep, slices, total
from mdpgrad.backend.tracing import pytree, static
from mdpgrad.backend.types import Matrix, PerState
from mdpgrad.linear.kernel import MatrixKernel
from mdpgrad.linear.kernels.gauss_jordan import inverse, unrolled_inverse
from mdpgrad.model.transitions import Transitions


class Factors(NamedTuple):
    """Of [[A, B], [C, D]]: A⁻¹, A⁻¹ B, C, and the factors of the Schur complement D - C A⁻¹ B, if any is left."""

    inverse: Array
    rest: "tuple[Array, Array, Factors] | None"


def _sum(terms: Array, axis: int) -> Array:
    """Written out, so that it joins the pass that uses it."""
    return functools.reduce(lax.add, slices(terms, axis))


def _product(left: Array, right: Array) -> Array:
    return _sum(lax.expand_dims(left, (2,)) * lax.expand_dims(right, (0,)), 1)


def _times(matrix: Array, x: Array) -> Array:
    return _sum(matrix * lax.expand_dims(x, (0,)), 1)


def _transposed_times(matrix: Array, x: Array) -> Array:
    return _sum(matrix * lax.expand_dims(x, (1,)), 0)


@pytree
class BlockLU(MatrixKernel):
    """Block elimination, whose diagonal blocks are inverted by Gauss-Jordan.

    One pass over the remaining matrix eliminates a whole block, where a pass for each pivot would wait for memory.
    Off their diagonals M and its Schur complements are at most 0, and A⁻¹ is at least 0, so no terms cancel there.
    """

    #: The most states in a block.
    block: int = static()
    unrolled: bool = static()

    def work(self, storage: Transitions) -> dict[str, float]:
        return {f"blocks: S^{power}": storage.pair_shape[0] ** power for power in (1, 3)}

    def factor_matrix(self, matrix: Matrix) -> Factors:
        matrix = keep(matrix)
        size = -(-len(matrix) // -(-len(matrix) // self.block))  # the blocks are as even as they can be
        (a, b), (c, d) = (_cut(rows, size, 1) for rows in _cut(matrix, size))
        a_inverse = (unrolled_inverse if self.unrolled else inverse)(a)
        if not len(d):
            return Factors(a_inverse, None)
        upper = keep(_product(a_inverse, b))
        return Factors(a_inverse, (upper, c, self.factor_matrix(d - _product(c, upper))))

    def solve(self, factors: Factors, b: PerState, transposed: bool, guess: PerState | None) -> PerState:
        if factors.rest is None:
            return total(factors.inverse * b[:, None], 0) if transposed else total(factors.inverse * b[None], 1)
        (upper, lower, rest), (head, tail) = factors.rest, _cut(b, len(factors.inverse))
        if transposed:
            tail = self.solve(rest, keep(tail - _transposed_times(upper, head)), True, None)
            head = _transposed_times(factors.inverse, keep(head - _transposed_times(lower, tail)))
        else:
            head = keep(_times(factors.inverse, head))
            tail = self.solve(rest, keep(tail - _times(lower, head)), False, None)
            head -= _times(upper, tail)
        return keep(jnp.concatenate([head, tail]))


def _cut(x: Array, at: int, axis: int = 0) -> tuple[Array, Array]:
    return lax.slice_in_dim(x, 0, at, axis=axis), lax.slice_in_dim(x, at, None, axis=axis)
