"""Gridworlds from text maps."""

from collections.abc import Mapping, Sequence

import numpy as np
from jax.typing import DTypeLike

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.tracing import is_traced, namespace
from mdpgrad.backend.types import Numbers
from mdpgrad.model.checks import Checks, as_shaped
from mdpgrad.model.mdp import MDP

#: Left, down, right and up as (row, column), in the order of Gymnasium's FrozenLake.
MOVES = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)])
WALL, START, _FLOOR = "#", "S", ".F"
_DEFAULT_EXITS = {"G": 1.0, "H": 0.0}

Map = str | Sequence[str]


def cells_of(text: Map) -> np.ndarray:
    """A map's characters as a table. Blank lines and all white space are ignored."""
    lines = text.splitlines() if isinstance(text, str) else text
    rows = [row for line in lines if (row := "".join(line.split()))]
    if not rows:
        raise InputError("the map is empty")
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise InputError(f"row {number} of the map, {row!r}, has {len(row)} cells, not {len(rows[0])}")
    return np.array([list(row) for row in rows])


def gridworld(
    text: Map,
    *,
    gamma: Numbers,
    slip: Numbers = 0,
    step_reward: Numbers = 0,
    exits: Mapping[str, Numbers] | None = None,
    dtype: DTypeLike | None = None,
) -> MDP:
    """A grid with state `row*width + column`, and the actions left, down, right and up.

    Args:
        text: the map. `.` or `F` is floor, `#` a wall and `S` a start; with no `S`, any floor is one.
        gamma: the discount.
        slip: the probability of moving at a right angle instead, half to each side.
        step_reward: what every step pays.
        exits: for each letter that ends the episode, what entering it pays; by default G 1 and H 0.
        dtype: float64 (the default) or float32.

    A move into a wall or off the map stays put. Walls and exits are terminal states.
    """
    cells, exits = cells_of(text), {**_DEFAULT_EXITS, **(exits or {})}
    if (unknown := np.argwhere(~np.isin(cells, [WALL, START, *_FLOOR, *exits]))).size:
        row, column = unknown[0]
        raise InputError(f"the map has {str(cells[row, column])!r} at row {row}, column {column}; list it in exits")
    slip, step_reward = as_shaped("slip", slip, ()), as_shaped("step_reward", step_reward, ()).astype(float)
    exits = {letter: as_shaped(f"exits[{letter!r}]", reward, ()).astype(float) for letter, reward in exits.items()}
    Checks().entries("slip", slip, (slip >= 0) & (slip <= 1), "it must be a probability")
    flat = cells.ravel()
    terminal = np.isin(flat, [WALL, *exits])
    if terminal.all():
        raise InputError("the map has no floor")

    here = np.indices(cells.shape).reshape(2, -1, 1)
    targets = np.ravel_multi_index(tuple(here + MOVES.T[:, None]), cells.shape, mode="clip")
    targets = np.where(flat[targets] == WALL, np.arange(flat.size)[:, None], targets)
    turns, weights = ([0, -1, 1], [1 - slip, slip / 2, slip / 2]) if is_traced(slip) or slip else ([0], [1.0])
    successors = targets[:, (np.arange(4)[:, None] + turns) % 4]
    prizes = sum(reward * (flat[successors] == letter).astype(float) for letter, reward in exits.items())
    start, xp = flat == START if (flat == START).any() else ~terminal, namespace(slip)
    probabilities, rewards = xp.broadcast_to(xp.asarray(weights), successors.shape), step_reward + prizes
    return MDP.from_successors(
        successors, probabilities, rewards, gamma=gamma, start=start / start.sum(), terminal=terminal, dtype=dtype
    )
