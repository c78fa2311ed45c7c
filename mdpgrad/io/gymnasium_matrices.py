"""Models from tabular environments that store matrices, as those of seals and imitation do."""

from typing import Any

import numpy as np
from jax.typing import DTypeLike

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import Numbers
from mdpgrad.model.mdp import MDP


def _is_overridden(env: Any, method_name: str) -> bool:
    """Return whether the class of `env` replaces a concrete method of a base class."""
    methods = [vars(cls)[method_name] for cls in type(env).__mro__ if method_name in vars(cls)]
    return sum(callable(method) and not getattr(method, "__isabstractmethod__", False) for method in methods) > 1


def _find_final_states(env: Any, state_count: int) -> np.ndarray:
    """Return the mask of states whose entry ends the episode. A step count of 0 excludes the time limit."""
    if getattr(env, "terminal", None) is None or isinstance(env.terminal, bool):  # a bool is an episode's status
        return np.zeros(state_count, bool)
    try:
        return np.array([bool(env.terminal(state, 0)) for state in range(state_count)])
    except TypeError as error:
        raise InputError(
            f"{type(env).__name__}.terminal must accept (state, step_count): {error}; otherwise pass the arrays to "
            "MDP.from_arrays"
        ) from None


def read_matrices(env: Any, gamma: Numbers, start: Numbers, dtype: DTypeLike | None) -> MDP:
    """Build the dense model of `transition_matrix[S, A, S]`, `reward_matrix` and `initial_state_dist`."""
    name = type(env).__name__
    if (rewards := getattr(env, "reward_matrix", None)) is None:
        raise InputError(f"{name} has a transition_matrix but no reward_matrix; pass the arrays to MDP.from_arrays")
    for method_name in ("transition", "reward"):
        if _is_overridden(env, method_name):
            raise InputError(
                f"{name} overrides {method_name}(), so its {method_name}_matrix may not describe it; pass the arrays "
                "to MDP.from_arrays if it does"
            )
    if start is None:
        if _is_overridden(env, "initial_state"):
            raise InputError(f"{name} overrides initial_state(), so its initial_state_dist may not apply; pass start")
        start = getattr(env, "initial_state_dist", None)
    options = {"gamma": gamma, "start": start, "dtype": dtype}
    try:
        mdp = MDP.from_arrays(env.transition_matrix, rewards, **options)
    except InputError as error:
        raise InputError(f"in MDP.from_arrays(transition_matrix, reward_matrix) for {name}, {error}") from None
    if not (is_final := _find_final_states(env, mdp.n_states)).any():
        return mdp
    P = mdp.transitions
    return MDP.from_arrays(P * ~is_final[None, None], mdp.rewards, ending=P[:, :, is_final].sum(2), **options)
