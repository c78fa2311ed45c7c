"""What the host learns from a model's transitions before a kernel is chosen."""

import dataclasses

import numpy as np

from mdpgrad.backend.tracing import derived_from, is_traced, to_device
from mdpgrad.linear.kernels.iterative import Iterative
from mdpgrad.linear.kernels.merged import MergedPattern, padding_waste
from mdpgrad.model.sparse_matrix import SparseMatrix
from mdpgrad.model.transitions import Transitions

#: Actions are merged into one matrix if that leaves no more than this share of the entries.
_WORTH_MERGING = 0.6
#: Beyond this many entries, a second and third copy of the indices would double the memory of a solve.
_LARGEST_LAYOUT = 5e6


def neighbours(rows: SparseMatrix) -> float:
    """About how many states a typical state leads to, from a sample."""
    columns, n_states = np.asarray(rows.columns), rows.row_shape[0]
    sample = range(0, n_states, max(1, n_states // 97))
    return float(np.median([len(np.setdiff1d(columns[:, state], state)) for state in sample]))


def with_product_layouts(kernel: Iterative, rows: SparseMatrix | None, batched: bool) -> Iterative:
    """With index arrays that speed up its products with sparse `rows`, where they can be made and fit."""
    if rows is None or is_traced(rows.indices) or rows.n_entries > _LARGEST_LAYOUT:
        return kernel
    n_states, n_actions = rows.row_shape

    def merge() -> tuple[MergedPattern, MergedPattern] | None:
        if neighbours(rows) > _WORTH_MERGING * len(rows.columns) * n_actions:
            return None
        sources, targets = rows.edges()
        return to_device((MergedPattern.of(sources, targets, n_states), MergedPattern.of(targets, sources, n_states)))

    def transpose() -> SparseMatrix:
        (pairs, successors), weights = rows.entry_positions(), rows.entry_weights()
        used, padding = weights != 0, np.zeros(n_states)
        return to_device(
            SparseMatrix.from_entries(successors[used], pairs[used], weights[used], padding, padding_waste())
        )

    if not batched and (merged := derived_from(rows.indices, ("merged", padding_waste()), merge)):
        return dataclasses.replace(kernel, merged=merged)
    if is_traced(rows):
        return kernel
    return dataclasses.replace(kernel, predecessors=derived_from(rows, ("predecessors", padding_waste()), transpose))


def mixes_rapidly(storage: Transitions) -> bool:
    """Whether the chain forgets its start within a few dozen steps, tried on a deterministic policy."""

    def probe() -> bool:
        (n_states, n_actions), rng = storage.pair_shape, np.random.default_rng(0)
        actions, x = rng.integers(n_actions, size=n_states), rng.random(n_states)
        if storage.rows is None:
            states, successors = np.divmod(np.arange(n_states**2), n_states)
            weights = np.asarray(storage.table)[np.arange(n_states), actions].ravel()
        else:
            pairs, successors = storage.rows.entry_positions()
            states = pairs // n_actions
            weights = storage.rows.entry_weights() * (pairs % n_actions == actions[states])
        for _ in range(20):
            x = np.bincount(states, weights * x[successors], n_states).astype(float)
        return bool(np.ptp(x) < 1e-2 * x.min())

    return derived_from(storage, "mixes rapidly", probe)
