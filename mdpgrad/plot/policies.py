"""Figures of values and policies."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import Numbers
from mdpgrad.envs.grid import MOVES, WALL, Map, cells_of
from mdpgrad.model.checks import as_array, as_shaped
from mdpgrad.model.mdp import MDP
from mdpgrad.plot.axes import as_text, given_or_new
from mdpgrad.values.evaluation import evaluate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POLYTOPE_SAMPLES = 6000


def grid(
    layout: "Map | tuple[int, int]",
    values: Numbers,
    policy: Numbers = None,
    *,
    moves: Numbers = MOVES,
    label: str = "value",
    ax: "Axes | None" = None,
) -> "Axes":
    """Values as colours on a grid, and a policy as arrows whose lengths are its probabilities.

    Args:
        layout: the text map of `envs.gridworld` or FrozenLake, or the grid's (rows, columns).
        values: one number for each state, row by row.
        policy: probabilities `[S, A]` or integer actions `[S]`.
        moves: each action's (row, column) direction; by default left, down, right and up.
        label: what the colours show.
        ax: the axes to draw on.
    """
    is_shape = isinstance(layout, tuple) and not isinstance(layout[0], str)
    cells = np.full(layout, ".") if is_shape else cells_of(layout)  # type: ignore[arg-type, type-var]
    values, ax = as_shaped("values", values, (cells.size,)).reshape(cells.shape), given_or_new(ax)
    image = ax.imshow(np.ma.masked_where(cells == WALL, values), cmap="YlGn")
    ax.figure.colorbar(image, ax=ax, label=as_text(label))
    ax.set(xticks=[], yticks=[], facecolor="dimgrey")
    is_floor, ink = np.isin(cells, list(".FS")), np.where(np.asarray(image.norm(values)) > 0.6, "white", "black")
    for row, column in np.argwhere(~np.isin(cells, list(".F#"))):
        # On the floor a letter moves to the corner, to leave room for the arrows.
        shift, letter = 0.33 * is_floor[row, column], as_text(cells[row, column])
        ax.text(column - shift, row - shift, letter, ha="center", va="center", color=ink[row, column])
    if policy is not None:
        policy, moves = as_array("policy", policy), np.asarray(moves)
        policy = np.eye(len(moves))[policy] if policy.ndim == 1 else policy
        policy = as_shaped("policy", policy, (cells.size, len(moves)))
        states, actions = np.nonzero((policy > 0.02) & is_floor.reshape(-1, 1))
        rows, columns = np.divmod(states, cells.shape[1])
        down, right = 0.45 * policy[states, actions] * moves[actions].T
        inks = ink.ravel()[states]
        ax.quiver(
            columns, rows, right, down, color=inks, angles="xy", scale_units="xy", scale=1, units="xy", width=0.035
        )
    return ax


def value_polytope(mdp: MDP, paths: Mapping[str, Numbers] | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """The values (V(0), V(1)) of all policies of a two-state model, and paths among them.

    `paths` maps names to values `[steps, 2]`, as `record={"v": lambda point: point.v}` gives them.
    """
    if mdp.n_states != 2:
        raise InputError(f"the value polytope is drawn for two states, and this model has {mdp.n_states}")
    if not isinstance(paths, Mapping | None):
        raise InputError('paths must be a dict from names to values [steps, 2], such as {"my run": run.history.v}')
    ax, mask = given_or_new(ax), np.asarray(mdp.mask)
    weights = mask * np.random.default_rng(0).gamma(0.4, size=(_POLYTOPE_SAMPLES, *mask.shape))
    corners = np.eye(mdp.n_actions)[np.argwhere(np.outer(*mask))]
    policies = np.concatenate([weights / weights.sum(2, keepdims=True), corners])
    values = np.asarray(jax.vmap(lambda pi: evaluate(mdp, pi).v)(policies))
    sampled, pure = np.split(values, [_POLYTOPE_SAMPLES])
    ax.scatter(sampled[:, 0], sampled[:, 1], s=8, color="0.85", linewidths=0, rasterized=True)
    ax.scatter(pure[:, 0], pure[:, 1], s=20, color="black", zorder=3, label="deterministic policies")
    for name, path in (paths or {}).items():
        path = as_shaped(f"the path {name!r}", path, (len(path), 2), ("step", "state"))
        ax.plot(*path.T, marker=".", markersize=4, linewidth=1, label=as_text(name))
    ax.set(xlabel="V(0)", ylabel="V(1)")
    ax.legend(fontsize="small")
    return ax
