"""What a bare call does when γ = 1 gave no answer: it sets dead ends aside, or names the state at fault.

From a dead end no policy is sure to end. If every loop among such states loses, their value is -∞.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from mdpgrad.backend.errors import SolveError
from mdpgrad.backend.tracing import to_device
from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import stored
from mdpgrad.model.validation import without_ignored_rows
from mdpgrad.values.loops import Moves

_REMEDY = "mark the states where an episode is over in terminal, lower gamma, or pass a horizon"
_ENDLESS = "with gamma = 1 every episode must end, but {} never ends{}; " + _REMEDY
_NO_OPTIMUM = "with gamma = 1 the optimum is unbounded, or is reached only by a policy that never ends{}; " + _REMEDY


class Endings:
    """Where a concrete model's episodes can end."""

    def __init__(self, mdp: MDP, entropy: float) -> None:
        self.mdp, self.moves = mdp, Moves(mdp)
        self.mask, rewards, ending = jax.device_get((mdp.mask, mdp.rewards, mdp.ending))
        #: The most that a step can earn on average.
        self._gains = rewards + entropy * np.log(self.mask.sum(1, keepdims=True))
        stays = ~self.moves.pairs_with(self.moves.sources != self.moves.targets) & (self._gains == 0)
        self.ends = (ending > 0) | (stays | ~self.mask).all(1, keepdims=True)
        self.safe = self.moves.safe(self.mask, self.ends)
        self.is_dead_end = ~np.asarray(self.safe.any(1))

    def _at(self, words: str, states: np.ndarray) -> str:
        return words.format(self.mdp.labels.place([int(states.argmax())])) if states.any() else ""

    def _free_loops(self, allowed: np.ndarray) -> np.ndarray:
        """The states on loops that need not lose, the clearest case first."""
        loops = self.moves.loops(allowed & ~self.ends)
        free = self.moves.loops(loops & (self._gains >= 0))
        gaining = free & (self._gains > 0)
        if not free.any() and (gaining := loops & (self._gains > 0)).any():
            shares = self.moves.best_loop(loops, self._gains / abs(self._gains[loops]).max())
            gaining &= ~(shares == 0) & ~((shares * self._gains).sum() < -1e-6 * abs(self._gains[loops]).max())
        return np.asarray((gaining if gaining.any() else free).any(1))

    def endless(self, taken: np.ndarray | None = None) -> SolveError:
        """For a policy that takes these pairs, or else all."""
        taken = self.mask if taken is None else taken
        is_stuck = ~self.moves.reach(taken, (taken & self.ends).any(1), backward=True)
        where = self._at("from {} this policy", is_stuck) or "from some state this policy"
        return SolveError(_ENDLESS.format(where, "" if is_stuck.any() else " (or takes too long to tell)"))

    def no_optimum(self) -> SolveError:
        where = self._at(", as by looping through {}", self._free_loops(self.mask))
        return SolveError(_NO_OPTIMUM.format(where or self._at(", as from {}", self.is_dead_end)))

    @property
    def can_be_set_aside(self) -> bool:
        """Whether there are dead ends, all of which cost without limit, and other states too."""
        is_mixed = self.is_dead_end.any() and not self.is_dead_end.all()
        return bool(is_mixed) and not self._free_loops(self.mask & self.is_dead_end[:, None]).any()

    def cut(self, mask: np.ndarray, last: np.ndarray) -> MDP:
        """The model with only the pairs of `mask`, in which episodes end at the states in `last`."""
        mdp, goes_on = self.mdp, mask & ~last[:, None]
        storage, ending = without_ignored_rows(stored(mdp.storage, mdp.dtype), np.asarray(mdp.ending), goes_on)
        mask = np.where(last[:, None], self.mask, mask)
        fields = {"storage": storage, "mask": mask, "ending": np.where(last[:, None] & mask, 1, ending)}
        return dataclasses.replace(mdp, **to_device(fields | {"rewards": np.where(goes_on, mdp.rewards, 0)}))


class Losses(NamedTuple):
    """The entries of a result that dead ends make infinite."""

    states: np.ndarray
    pairs: np.ndarray

    def applied(self, v: jax.Array, q: jax.Array, value: jax.Array, start: jax.Array) -> dict[str, np.ndarray]:
        is_lost = (np.asarray(start) > 0)[self.states].any()
        pairs = {"v": (self.states, v), "q": (self.pairs, q), "value": (is_lost, value)}
        return {name: np.where(lost, -np.inf, x).astype(x.dtype) for name, (lost, x) in pairs.items()}
