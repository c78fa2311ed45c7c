"""Choosing how many rounds a `Reduction` takes, and numbering the entries of each."""

import itertools
from collections.abc import Callable

import numpy as np

from mdpgrad.backend.tracing import to_device
from mdpgrad.linear.kernel import MatrixKernel
from mdpgrad.linear.kernels.reduction import Level, Reduction
from mdpgrad.linear.kernels.rounds import Pattern, Round
from mdpgrad.linear.kernels.scalar_lu import FEW_STATES
from mdpgrad.linear.kernels.sums import Sums

#: More rounds take too long to compile.
_MOST_ROUNDS, _MOST_UPDATES = 24, 2e6
#: In numbers that one run of a wide batch moves: launching the kernels of a round, and those of a dense pivot.
_ROUND_COST, _PIVOT_COST = 200, 150


def _dense_cost(n_states: int) -> float:
    if n_states <= FEW_STATES:
        return 3 * n_states**2
    return _PIVOT_COST * n_states + 6 * n_states**2 + n_states**3 / 12


def plan_reduction(
    rows: np.ndarray, columns: np.ndarray, n_states: int, dense_kernel: Callable[[int], MatrixKernel | None]
) -> Reduction | None:
    """`dense_kernel` gives the kernel for the states that are left. Where it has none, there is no plan."""
    pattern = Pattern(rows, columns, n_states)
    rounds = list(itertools.islice(pattern.rounds(_MOST_UPDATES), _MOST_ROUNDS))
    left = n_states - np.cumsum([0, *(len(each.pivots) for each in rounds)])
    spent = np.cumsum([0, *(_ROUND_COST + 3 * len(each.left[0]) + each.updates.shape[1] for each in rounds)])
    best = min(np.flatnonzero(left), key=lambda count: spent[count] + _dense_cost(int(left[count])))
    rest = dense_kernel(int(left[best]))
    return None if rest is None else to_device(_reduction(pattern, rounds[:best], rest))


def _positions(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    order = np.argsort(among)
    return order[np.searchsorted(among, wanted, sorter=order)]


def _reduction(pattern: Pattern, rounds: list[Round], rest: MatrixKernel) -> Reduction:
    eliminated = np.concatenate([np.zeros(0, int), *(each.pivots for each in rounds)])
    order = np.concatenate([eliminated, np.setdiff1d(np.arange(pattern.n_states), eliminated)]).astype(np.int32)
    states, edges, levels = order, pattern.edges, []
    slots = np.concatenate([states, edges[2]])
    merged = Sums.of(len(slots), _positions(pattern.edge_slots, slots), np.arange(len(pattern.edge_slots)))
    for each in rounds:
        states, edges = states[len(each.pivots) :], each.left
        before, slots = slots, np.concatenate([states, edges[2]])
        levels.append(_level(each, states, before, slots))
    rows, columns = (_positions(np.concatenate([states, ends]), states) for ends in edges[:2])
    dense = Sums.of(len(states) ** 2, rows * len(states) + columns, np.arange(len(slots)))
    return Reduction(order, np.argsort(order).astype(np.int32), merged, tuple(levels), dense, rest)  # type: ignore[arg-type]


def _level(each: Round, states: np.ndarray, before: np.ndarray, after: np.ndarray) -> Level:
    """`before` and `after` are the slots of the entries, and `states` those that remain."""

    def into_pivots(state: np.ndarray, pivot: np.ndarray, slot: np.ndarray) -> Sums:
        return Sums.of(len(states), _positions(state, states), *_positions(np.stack([slot, pivot, pivot]), before))

    def out_of_pivots(state: np.ndarray, pivot: np.ndarray, slot: np.ndarray) -> Sums:
        return Sums.of(len(each.pivots), _positions(pivot, before), _positions(slot, before), _positions(state, states))

    carried, entering, leaving = np.flatnonzero(np.isin(after, before)), each.lower, each.upper[[1, 0, 2]]
    return Level(
        carried=Sums.of(len(after), carried, _positions(after[carried], before)),
        detours=Sums.of(len(after), _positions(each.updates[0], after), *_positions(each.updates[1:], before)),
        into_pivots=(into_pivots(*entering), into_pivots(*leaving)),
        out_of_pivots=(out_of_pivots(*leaving), out_of_pivots(*entering)),
    )
