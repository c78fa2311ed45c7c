"""One elimination plan for many models, such as random mazes, whose edges all lie within a narrow pattern."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mdpgrad.backend.tracing import to_device
from mdpgrad.linear.kernel import Kernel
from mdpgrad.linear.kernels.elimination import Elimination
from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import Sparse

_MOST_MODELS = 64
#: The pattern is taken as complete once this many models in a row add nothing to it.
_ENOUGH_REPEATS = 4
#: Models that together have this many times the first one's edges have nothing in common.
_MOST_GROWTH = 3


def _edge_keys(mdp: MDP) -> np.ndarray:
    assert mdp.storage.rows is not None
    rows, columns = mdp.storage.rows.edges()
    return rows.astype(np.int64) * mdp.n_states + columns


class SharedPattern(NamedTuple):
    #: A model with every edge of the pattern, which is only there to be planned for.
    cover: MDP
    #: The sorted edges, and the position of each among those of `cover`.
    keys: np.ndarray
    positions: np.ndarray

    @classmethod
    def of(cls, first: MDP, models: Iterable[MDP]) -> "SharedPattern | None":
        if first.storage.rows is None:
            return None
        keys = np.union1d(_edge_keys(first), np.arange(first.n_states) * (first.n_states + 1))
        most, repeats = _MOST_GROWTH * len(keys), 0
        for mdp in itertools.islice(models, _MOST_MODELS):
            known, keys = len(keys), np.union1d(keys, _edge_keys(mdp))
            repeats = repeats + 1 if len(keys) == known else 0
            if len(keys) > most:
                return None
            if repeats == _ENOUGH_REPEATS:
                break
        rows, columns = np.divmod(keys, first.n_states)
        weights = (1 / np.bincount(rows)[rows]).astype(first.dtype)
        storage = to_device(Sparse.from_entries(rows, columns, weights, (first.n_states, 1)))
        cover = dataclasses.replace(first, storage=storage)
        return cls(cover, *np.unique(_edge_keys(cover), return_index=True))

    def adapted(self, kernels: Sequence[Kernel], mdp: MDP) -> list[Kernel] | None:
        """The kernels of `cover` for another model, or None if it has an edge outside the pattern."""
        wanted = _edge_keys(mdp)
        found = np.searchsorted(self.keys, wanted)  # the last state's loop is the largest key there can be
        if (self.keys[found] != wanted).any():
            return None
        positions = self.positions[found]
        return [
            dataclasses.replace(kernel, edge_slots=to_device(np.asarray(kernel.edge_slots)[positions]))
            if isinstance(kernel, Elimination)
            else kernel
            for kernel in kernels
        ]
