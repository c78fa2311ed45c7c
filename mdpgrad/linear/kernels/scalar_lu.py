"""The GPU's kernel for a handful of states: elimination written out entry by entry.

Each entry is an array of its own over the runs. XLA fuses all into one kernel, in which a thread keeps its run's
matrix in registers, where a pass for each pivot would write it to memory and read it again.
"""

import jax.numpy as jnp
from jax import lax

from mdpgrad.backend.runs import slices
from mdpgrad.backend.tracing import pytree
from mdpgrad.backend.types import Matrix, PerState
from mdpgrad.linear.kernel import MatrixKernel
from mdpgrad.model.transitions import Transitions

#: XLA fuses no more than about a hundred arrays, so with more states the entries go through memory after all.
MOST_STATES = 10
#: Up to this many it is also quick to compile. Ten states take seconds.
FEW_STATES = 6


@pytree
class ScalarLU(MatrixKernel):
    """Every solve eliminates anew, which takes less time than storing factors would.

    M is diagonally dominant, so no row is swapped, and off the diagonal no terms cancel.
    """

    def work(self, storage: Transitions) -> dict[str, float]:
        return {"blocks: S^3": storage.pair_shape[0] ** 3}

    def factor_matrix(self, matrix: Matrix) -> Matrix:
        return lax.optimization_barrier(matrix)

    def solve(self, factors: Matrix, b: PerState, transposed: bool, guess: PerState | None) -> PerState:
        # Every entry keeps the shape [1, 1, runs], since XLA fuses only arrays of one shape.
        entries = [slices(row, 1, keepdims=True) for row in slices(factors, 0, keepdims=True)]
        lines = zip(*entries, strict=True) if transposed else entries
        sides = slices(b[:, None], 0, keepdims=True)
        rows, upper = [[*line, side] for line, side in zip(lines, sides, strict=True)], []
        while rows:
            (pivot, *first), *rows = rows
            reciprocal = 1 / pivot
            upper.append([lax.mul(entry, reciprocal) for entry in first])
            rows = [[lax.sub(x, lax.mul(lead, y)) for x, y in zip(row, upper[-1], strict=True)] for lead, *row in rows]
        solution: list = []
        for *row, side in reversed(upper):
            for entry, known in zip(row, solution, strict=True):
                side = lax.sub(side, lax.mul(entry, known))
            solution.insert(0, side)
        return jnp.concatenate(lax.optimization_barrier(solution))[:, 0]
