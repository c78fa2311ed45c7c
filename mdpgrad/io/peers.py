"""Models in the forms that QuantEcon and pymdptoolbox use."""

from typing import Any

import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import Numbers
from mdpgrad.model.checks import Checks, as_array
from mdpgrad.model.labels import Labels, Names, as_name
from mdpgrad.model.mdp import MDP


def _convert_labels(values: np.ndarray | None) -> Names:
    """Return `state_values` or `action_values` as names, or None unless they are distinct and valid as names."""
    names: list[Any] = [] if values is None else list(map(as_name, values.tolist()))
    return names if names and None not in names and len(set(names)) == len(names) else None


def from_quantecon(ddp: Any, *, gamma: Numbers = None, **options: Any) -> MDP:
    """A QuantEcon `DiscreteDP`, in product or state-action form. A reward of -inf makes an action unavailable.

    `gamma` replaces its `beta`, and `options` are those of `MDP.from_arrays`. `states` and `actions` default to its
    `state_values` and `action_values`, and `mask` makes further actions unavailable.

    Examples:
        >>> from quantecon.markov import DiscreteDP
        >>> import mdpgrad as mg
        >>> float(mg.solve(mg.from_quantecon(DiscreteDP([[1, 0]], [[[1], [1]]], 0.5))).value)
        2.0
    """
    from scipy import sparse

    if not all(hasattr(ddp, name) for name in ("R", "Q", "beta", "s_indices", "a_indices")):
        raise InputError(f"ddp must be a QuantEcon DiscreteDP, got {type(ddp).__name__}")
    P, rewards = ddp.Q, np.asarray(ddp.R, float)
    state_values, action_values = getattr(ddp, "state_values", None), getattr(ddp, "action_values", None)
    if ddp.s_indices is not None:
        shape = (P.shape[1], int(np.max(ddp.a_indices)) + 1 if action_values is None else len(action_values))
        pairs, listed = np.ravel_multi_index((ddp.s_indices, ddp.a_indices), shape), sparse.coo_array(P)
        P = sparse.coo_array((listed.data, (pairs[listed.row], listed.col)), (shape[0] * shape[1], shape[0]))
        rewards = np.full(shape, -np.inf)
        rewards.flat[pairs] = ddp.R
    states, actions = (
        options.get("states", _convert_labels(state_values)),
        options.get("actions", _convert_labels(action_values)),
    )
    labels = Labels.of(rewards.shape, states, actions, minimize=False)
    mask, _ = Checks(labels).mask_and_terminal(options.get("mask"), None, rewards.shape)
    options |= {"states": labels.states, "actions": labels.actions, "mask": mask & (rewards != -np.inf)}
    return MDP.from_arrays(P, rewards, gamma=ddp.beta if gamma is None else gamma, **options)


def _per_action(matrices: Any) -> Any:
    """The toolbox also takes arrays of objects, and `numpy.matrix`."""
    return list(matrices) if isinstance(matrices, np.ndarray) and matrices.dtype == object else matrices


def from_mdptoolbox(P: Any, R: Any, *, gamma: Numbers, axes: str = "action state next", **options: Any) -> MDP:
    """pymdptoolbox's `(P, R)`. `options` are those of `MDP.from_arrays`.

    `P` is `(A, S, S)`, or A dense or sparse matrices. `R` is `(S,)`, `(S, A)`, or per transition like `P`.
    The toolboxes for R and MATLAB store `(S, S, A)`, which needs `axes="state next action"`.

    Examples:
        >>> import mdpgrad as mg
        >>> stay, swap = [[1, 0], [0, 1]], [[0, 1], [1, 0]]
        >>> mg.solve(mg.from_mdptoolbox([stay, swap], [0, 1], gamma=0.5)).actions.tolist()
        [1, 0]
    """
    R = R.toarray() if hasattr(R, "toarray") else _per_action(R)
    if not isinstance(R, list | tuple):
        R = as_array("R", R)
    return MDP.from_arrays(_per_action(P), R, gamma=gamma, axes=axes, **options)
