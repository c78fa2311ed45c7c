"""Sums over groups of terms, as gathers. A scatter would add them in an order that on a GPU varies from run to run."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from mdpgrad.backend.runs import UNROLL_LIMIT, take, total, with_ndim
from mdpgrad.backend.tracing import pytree
from mdpgrad.model.sparse_matrix import rank_within

#: Sums are padded to the longest unless that takes more than this many slots for each term, and so many besides.
_SLOTS_PER_TERM, _SPARE_SLOTS = 4, 256


@pytree
class Sums:
    """The indices from which each term is computed, with the terms of one sum in one column."""

    operands: Int[Array | np.ndarray, "operands width sums"]
    used: Bool[Array | np.ndarray, "width sums"]
    #: Adds up the pieces, if a few long sums were cut.
    pieces: "Sums | None"

    @classmethod
    def of(cls, n_sums: int, targets: np.ndarray, *operands: np.ndarray) -> "Sums":
        """Term i has the indices `operands[:][i]`, and belongs to the sum `targets[i]`."""
        lengths, ranks, pieces = np.bincount(targets, minlength=n_sums), rank_within(targets), None
        width = max(1, int(lengths.max()))
        if width > (most := max(2, (_SLOTS_PER_TERM * len(targets) + _SPARE_SLOTS) // n_sums)):
            width = min(most, UNROLL_LIMIT)
            counts = -(-lengths // width)
            pieces = cls.of(n_sums, np.repeat(np.arange(n_sums), counts), np.arange(counts.sum()))
            n_sums = int(counts.sum())
            targets, ranks = (counts.cumsum() - counts)[targets] + ranks // width, ranks % width
        table, used = np.zeros((len(operands), width, n_sums), np.int32), np.zeros((width, n_sums), bool)
        table[:, ranks, targets], used[ranks, targets] = operands, True
        return cls(table, used, pieces)

    def __call__(self, term: Callable[..., Array]) -> Array:
        """`[sums, *runs]`, from a function of the operands."""
        terms = term(*self.operands)
        sums = total(jnp.where(with_ndim(jnp.asarray(self.used), terms.ndim), terms, 0))
        return sums if self.pieces is None else self.pieces(lambda piece: take(sums, piece))

    def of_rows(self, x: Array) -> Array:
        """Where a term is just a row of `x`."""
        return self(lambda row: take(x, row))
