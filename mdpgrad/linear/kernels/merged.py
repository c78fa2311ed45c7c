"""P_π as one sparse matrix, in which the actions' shared successors are added up."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from mdpgrad.backend import machine
from mdpgrad.backend.runs import add_at
from mdpgrad.backend.tracing import pytree
from mdpgrad.model.sparse_matrix import SparseMatrix


def padding_waste() -> float:
    """The unused slots per entry that a layout for products may have. On a GPU they spare it an atomic scatter."""
    return 3 if machine.on_accelerator() else 0.3


@pytree
class MergedPattern:
    """Where each edge of a model goes in the merged matrix."""

    #: With no weights, which only a policy can give.
    pattern: SparseMatrix
    slots: Int[Array | np.ndarray, " edges"]

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, n_states: int) -> "MergedPattern":
        keys, entry_of_edge = np.unique(rows.astype(np.int64) * n_states + columns, return_inverse=True)
        numbers = np.arange(1, len(keys) + 1, dtype=np.int32)
        rows, columns = np.divmod(keys, n_states)
        numbered = SparseMatrix.from_entries(rows, columns, numbers, np.arange(n_states), padding_waste())
        slot_of_number = np.zeros(len(keys) + 1, np.int32)
        slot_of_number[numbered.entry_weights()] = np.arange(numbered.n_entries)
        pattern = dataclasses.replace(numbered, weights=None, overflow_weights=None)  # type: ignore[arg-type]
        return cls(pattern, slot_of_number[entry_of_edge + 1])

    def filled(self, edge_weights: Array) -> SparseMatrix:
        empty = jnp.zeros(self.pattern.n_entries, edge_weights.dtype)
        return self.pattern.with_entry_weights(add_at(empty, jnp.asarray(self.slots), edge_weights))
