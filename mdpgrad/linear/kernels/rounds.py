"""Symbolic Gaussian elimination, done once on the host for a sparsity pattern.

Each round eliminates many cheap states that share no edge, so that its updates are independent and can be
made side by side. A chain of S states takes about log S rounds, and hub states are left until last.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Round(NamedTuple):
    #: The states k that it eliminates.
    pivots: np.ndarray
    #: For each detour i → k → j: slot (i, j), slot (i, k), slot (k, j) and k.
    updates: np.ndarray
    #: The row, column and slot of each edge into a pivot, of each edge out of one, and of each edge that is left.
    lower: np.ndarray
    upper: np.ndarray
    left: tuple[np.ndarray, ...]


def _independent_cheap_states(
    rows: np.ndarray, columns: np.ndarray, cost: np.ndarray, alive: np.ndarray, tie_break: np.ndarray
) -> np.ndarray:
    candidates = alive & (cost <= 2 * cost[alive].min() + 8)
    priority = cost + tie_break
    chosen = np.zeros_like(alive)
    while candidates.any():
        contested = candidates[rows] & candidates[columns]
        rows, columns = rows[contested], columns[contested]
        winners = candidates.copy()
        winners[np.where(priority[rows] > priority[columns], rows, columns)] = False
        chosen |= winners
        candidates &= ~winners
        candidates[rows[winners[columns]]] = candidates[columns[winners[rows]]] = False
    return chosen


class Pattern:
    """The entries of a matrix in numbered slots. Slot s is state s's loop, and fill takes the next free slots."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, n_states: int) -> None:
        given = rows.astype(np.int64) * n_states + columns
        self.n_states, self._keys = n_states, np.unique(given[rows != columns])
        #: The slot of each edge that was given, where several may share one.
        self.edge_slots = np.where(rows == columns, rows, n_states + np.searchsorted(self._keys, given))

    @property
    def edges(self) -> tuple[np.ndarray, ...]:
        """The row, column and slot of each entry off the diagonal."""
        return *np.divmod(self._keys, self.n_states), self.n_states + np.arange(len(self._keys))

    def rounds(self, budget: float) -> Iterator[Round]:
        """They end before every state is eliminated if that would take more than `budget` updates."""
        n_states, keys, (rows, columns, slots) = self.n_states, self._keys, self.edges
        n_slots, alive = n_states + len(keys), np.ones(n_states, bool)
        tie_break = np.random.default_rng(0).permutation(n_states) / n_states
        while alive.any():
            out_degree = np.bincount(rows, minlength=n_states)
            cost = out_degree * np.bincount(columns, minlength=n_states)
            # Give up early: the states that remain will hardly cost less than a third of what they do now.
            if np.median(cost[alive]) * alive.sum() / 3 > budget:
                return
            pivots = _independent_cheap_states(rows, columns, cost, alive, tie_break)
            budget -= cost[pivots].sum()
            if budget < 0:
                return
            alive &= ~pivots

            # Pair every edge into a pivot with every edge out of it. Sorted keys keep a row's edges together.
            entering, leaving = np.flatnonzero(pivots[columns]), np.flatnonzero(pivots[rows])
            fan_out = out_degree[columns[entering]]
            first = np.repeat(entering, fan_out)
            offset = np.arange(len(first)) - np.repeat(np.cumsum(fan_out) - fan_out, fan_out)
            second = (np.cumsum(out_degree) - out_degree)[columns[first]] + offset
            i, j = rows[first], columns[second]
            lower, upper = (np.stack([rows[at], columns[at], slots[at]]) for at in (entering, leaving))
            operands = [slots[first], slots[second], columns[first]]

            remaining = alive[rows] & alive[columns]
            old_keys, old_slots = keys[remaining], slots[remaining]
            fill = np.setdiff1d((i * n_states + j)[i != j], old_keys)
            position = np.searchsorted(old_keys, fill)
            keys = np.insert(old_keys, position, fill)
            slots = np.insert(old_slots, position, n_slots + np.arange(len(fill)))
            n_slots += len(fill)
            targets = i.copy()
            targets[i != j] = slots[np.searchsorted(keys, (i * n_states + j)[i != j])]
            rows, columns = np.divmod(keys, n_states)
            yield Round(np.flatnonzero(pivots), np.stack([targets, *operands]), lower, upper, (rows, columns, slots))
