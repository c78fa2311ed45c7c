"""Changing a model's storage before many solves."""

import dataclasses
from typing import cast

import jax
import numpy as np

from mdpgrad.backend.tracing import derived_from, is_traced, remembered, to_device
from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import Dense, Sparse, Storage, stored

#: Beyond this many states, a batch of runs that each have a table of their own no longer fits the CPU's caches.
BATCHED_DENSE_LIMIT = 48
_SPARSE_DENSITY = 0.25


def in_cheapest_storage(mdp: MDP) -> MDP:
    """Before many solves, drop the zeros of a model that is mostly zeros, and store a small full one densely."""
    storage, n_states = mdp.storage, mdp.n_states
    if is_traced(storage) or not (storage.is_stored or storage.has_small_table):
        return mdp

    def convert() -> Storage | None:
        if not isinstance(storage, Dense | Sparse):
            with jax.ensure_compile_time_eval():
                table = stored(storage, mdp.dtype)
            return cast(Storage, in_cheapest_storage(dataclasses.replace(mdp, storage=table)).storage)
        if isinstance(storage, Sparse):
            if n_states <= BATCHED_DENSE_LIMIT and len(storage.rows.columns) > n_states / 2:
                return to_device(storage.densified())
            used = storage.probabilities() != 0
            if used.mean() > _SPARSE_DENSITY / 2:
                return None
            pairs, successors = (positions[used] for positions in storage.rows.entry_positions())
            return to_device(Sparse.from_entries(pairs, successors, storage.probabilities()[used], mdp.mask.shape))
        table = storage.probabilities().reshape(-1, n_states)
        if np.count_nonzero(table) > _SPARSE_DENSITY * table.size:
            return None
        pairs, successors = np.nonzero(table)
        return to_device(Sparse.from_entries(pairs, successors, table[pairs, successors], mdp.mask.shape))

    # An operator may have no arrays to be known by.
    converted = (
        derived_from(storage, "cheapest storage", convert)
        if storage.is_stored
        else remembered(storage, "table", convert)
    )
    if converted is None:
        return mdp
    return remembered(mdp, "repacked", lambda: dataclasses.replace(mdp, storage=converted))


def in_dense_storage(mdp: MDP) -> MDP:
    """With the table on the host, unless it is traced or was dense already."""
    return dataclasses.replace(mdp, storage=stored(mdp.storage, mdp.dtype).densified())
