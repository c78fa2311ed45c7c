"""The graph of a model's possible moves, on the host: where episodes can end, and where they can loop for ever."""

from typing import Any

import numpy as np

from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import stored


class Moves:
    """Sets of pairs are flags `[S, A]`."""

    def __init__(self, mdp: MDP) -> None:
        from scipy import sparse

        storage, self._shape = stored(mdp.storage, mdp.dtype), mdp.mask.shape
        is_possible = np.ravel(storage.probabilities() > 0)
        if storage.rows is None:
            self.pairs, self.targets = np.divmod(np.flatnonzero(is_possible), mdp.n_states)
        else:
            self.pairs, self.targets = (x[is_possible] for x in storage.rows.entry_positions())
        self._chances = np.ravel(storage.probabilities())[is_possible]
        self.sources = self.pairs // mdp.n_actions
        size = (mdp.n_states, mdp.mask.size)
        self._into = sparse.csr_array((np.ones(len(self.pairs), bool), (self.targets, self.pairs)), size)

    def pairs_with(self, moves: np.ndarray) -> np.ndarray:
        """Those that have one of the flagged moves."""
        return np.bincount(self.pairs[moves], minlength=np.prod(self._shape)).reshape(self._shape) > 0

    def _graph(self, allowed: np.ndarray) -> Any:
        from scipy import sparse

        used = allowed.ravel()[self.pairs]
        return sparse.csr_array((used[used], (self.sources[used], self.targets[used])), self._shape[:1] * 2)

    def reach(self, allowed: np.ndarray, states: np.ndarray, backward: bool = False) -> np.ndarray:
        """The states that the `allowed` pairs can lead to from `states`, or else from which they can lead there."""
        from scipy.sparse.csgraph import dijkstra

        graph = self._graph(allowed).T if backward else self._graph(allowed)
        return dijkstra(graph, indices=np.flatnonzero(states), min_only=True) < np.inf if states.any() else states

    def _closed(self, allowed: np.ndarray) -> np.ndarray:
        """Without the pairs that can lead to a state with none, and so on."""
        allowed, (starts, entering) = allowed.copy(), (self._into.indptr, self._into.indices)
        lost = np.flatnonzero(~allowed.any(1))
        while lost.size:
            pairs = np.concatenate([entering[starts[state] : starts[state + 1]] for state in lost])
            touched = np.unique(pairs[allowed.flat[pairs]] // self._shape[1])
            allowed.flat[pairs] = False
            lost = touched[~allowed[touched].any(1)]
        return allowed

    def safe(self, allowed: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The pairs after which some policy is sure to come to an end, where those in `ends` have a chance to."""
        while True:
            fewer = self._closed(allowed & self.reach(allowed, (allowed & ends).any(1), backward=True)[:, None])
            if np.array_equal(fewer, allowed):
                return allowed
            allowed = fewer

    def loops(self, allowed: np.ndarray) -> np.ndarray:
        """The pairs that some policy can take again and again for ever: those of the end components."""
        from scipy.sparse.csgraph import connected_components

        while True:
            _, component = connected_components(self._graph(allowed), connection="strong")
            fewer = self._closed(allowed & ~self.pairs_with(component[self.sources] != component[self.targets]))
            if np.array_equal(fewer, allowed):
                return allowed
            allowed = fewer

    def best_loop(self, loops: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """How often the loop with the highest mean reward takes each pair: max r·x over stationary x."""
        from scipy import optimize, sparse

        size, pairs = (self._shape[0], loops.size), np.arange(loops.size)
        arriving = sparse.csr_array((self._chances, (self.targets, self.pairs)), size)
        leaving = sparse.csr_array((np.ones(loops.size), (pairs // self._shape[1], pairs)), size)
        balance = sparse.vstack([arriving - leaving, np.ones((1, loops.size))]).tocsc()[:, loops.ravel()]
        found = optimize.linprog(-rewards[loops], A_eq=balance, b_eq=np.arange(size[0] + 1) == size[0])
        shares = np.zeros(self._shape)
        shares[loops] = found.x if found.success else np.nan
        return shares
