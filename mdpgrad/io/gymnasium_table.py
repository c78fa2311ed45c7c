"""Models from Gymnasium's transition tables."""

import contextlib
import inspect
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import Numbers
from mdpgrad.io.gymnasium_matrices import read_matrices
from mdpgrad.model.labels import Name, as_name
from mdpgrad.model.mdp import MDP

#: The wrappers of Gymnasium and seals that leave states, actions and rewards unchanged. A model has no time limit.
_HARMLESS_WRAPPERS = {
    "ExposePOMDPStateWrapper",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}
_OUTCOME = "(probability >= 0, next state, reward, terminated)"


def from_gymnasium(
    id_or_env: Any, *, gamma: Numbers, start: Numbers = None, dtype: DTypeLike | None = None, **kwargs: Any
) -> MDP:
    """The model of an environment that has a transition table `P`, as the toy-text ones do, or a `transition_matrix`.

    A transition marked `terminated` pays its reward and ends the episode. States and actions keep their numbers,
    and any other keys become their names. A time limit is ignored. A table gives a sparse model. `transition_matrix`
    `[S, A, S]` with `reward_matrix` `[S]`, `[S, A]` or `[S, A, S]`, as in seals, gives a dense one.

    Args:
        id_or_env: an id for `gymnasium.make`, an environment, or the table itself.
        gamma: the discount.
        start: as in `MDP.from_arrays`; by default the environment's `initial_state_distrib`, `isd` or
            `initial_state_dist`, else uniform.
        dtype: float64 (the default) or float32.
        kwargs: passed to `gymnasium.make`.

    Examples:
        >>> import mdpgrad as mg
        >>> mg.from_gymnasium("FrozenLake-v1", gamma=0.99).rewards.shape
        (16, 4)
    """
    if not isinstance(id_or_env, str):
        if kwargs:
            raise InputError(f"{', '.join(kwargs)} can only be passed with an id, not a ready environment")
        return _read(id_or_env, gamma, start, dtype)
    try:
        import gymnasium
    except ImportError:
        raise ImportError("loading an environment by its id needs Gymnasium: pip install gymnasium") from None
    try:
        env = gymnasium.make(id_or_env, **kwargs)
    except Exception as error:  # an environment may raise anything at a bad argument
        raise InputError(f"Gymnasium cannot make {id_or_env!r}: {error}") from error
    with contextlib.closing(env):
        return _read(env, gamma, start, dtype)


def _own(layer: Any, name: str) -> Any:
    """Old Gym's wrappers pass attributes on to what they wrap."""
    is_own = not hasattr(layer, "env") or inspect.getattr_static(layer, name, None) is not None
    return getattr(layer, name, None) if is_own else None


def _find_dynamics(env: Any) -> tuple[Any, Numbers]:
    """Return the outermost table and its start distribution, or the outermost layer with a `transition_matrix`.

    Raise if that does not describe what `env` does.
    """
    if isinstance(env, Mapping | list | tuple) and env:
        return env, None
    layers, core = [env], getattr(env, "unwrapped", env)
    while layers[-1] is not core:
        layers.append(layers[-1].env)
    tables = [x if isinstance(x := _own(layer, "P"), Mapping | list | tuple) else () for layer in layers]
    name = type(core).__name__
    depths = (i for i, layer in enumerate(layers) if tables[i] or _own(layer, "transition_matrix") is not None)
    if (depth := next(depths, None)) is None:
        raise InputError(f"{name} has no transition table; expected an attribute P or transition_matrix")
    if getattr(core, "fickle_passenger", False) and getattr(core, "fickle_probability", 1):
        raise InputError(f"with fickle_passenger, {name} changes destination in a way that its table omits")
    for wrapper in {type(layer).__name__ for layer in layers[:depth]} - _HARMLESS_WRAPPERS:
        raise InputError(
            f"the wrapper {wrapper} may change what the table of {name} describes; "
            "pass env.unwrapped to load the table as it is"
        )
    if not tables[depth]:
        return layers[depth], None
    # A wrapper with a table of its own may have other states than the environment within.
    keys = [[key for key, _ in _numbered(table)] for table in tables]
    alike = (layer for layer, own in zip(layers, keys, strict=True) if own == keys[depth])
    starts = (_own(layer, name) for layer in alike for name in ("initial_state_distrib", "isd"))
    return tables[depth], next((start for start in starts if start is not None), None)


def _numbered(items: Mapping | Sequence | np.ndarray) -> Iterable[tuple[Any, Any]]:
    return items.items() if isinstance(items, Mapping) else enumerate(items)


def _positions(keys: Iterable, fills_gaps: bool) -> dict[Any, int]:
    """Numbers are sorted, and other keys keep their first order."""
    distinct = list(dict.fromkeys(keys))
    if all(isinstance(key, int | np.integer) for key in distinct):
        is_filled = fills_gaps and min(distinct, default=0) >= 0
        distinct = list(range(max(distinct, default=0) + 1)) if is_filled else sorted(distinct)
    return {key: position for position, key in enumerate(distinct)}


def _names(keys: Iterable) -> list[Name]:
    return [str(key) if (name := as_name(key)) is None else name for key in keys]


def _read(env: Any, gamma: Numbers, start: Numbers, dtype: DTypeLike | None) -> MDP:
    P, own_start = _find_dynamics(env)
    if hasattr(P, "transition_matrix"):
        return read_matrices(P, gamma, start, dtype)
    try:
        listed = {(s, a): list(map(tuple, outcomes)) for s, row in _numbered(P) for a, outcomes in _numbered(row)}
    except TypeError:
        raise InputError(f"P[state][action] must list {_OUTCOME}") from None
    states, actions = _positions((s for s, _ in _numbered(P)), False), _positions((a for _, a in listed), True)
    table = {}
    for (state, action), outcomes in listed.items():
        place = f"state {state}, action {action}"
        if any(len(x) != 4 or isinstance(x[0], str) or not x[0] >= 0 for x in outcomes):
            raise InputError(f"P at {place} must list {_OUTCOME}")
        if unknown := [
            t for p, t, _, ends in outcomes if p and not ends and not (isinstance(t, Hashable) and t in states)
        ]:
            raise InputError(f"P at {place} leads to {unknown[0]!r}, which is not among its states")
        table[states[state], actions[action]] = outcomes

    n_states, shape = len(states), (len(states), len(actions))
    mask, ending, rewards = np.zeros(shape, bool), np.zeros(shape), np.zeros(shape)
    onward: dict[tuple[int, int], dict[int, float]] = {pair: {} for pair in table}
    for pair, outcomes in table.items():
        mask[pair] = len(outcomes) > 0
        # r(s, a) = Σ p·reward/Σ p. The constructor renormalises rounded probabilities, so the mean must do likewise.
        mass = sum(outcome[0] for outcome in outcomes)
        for probability, successor, reward, terminated in outcomes:
            if probability == 0:
                continue
            rewards[pair] += probability * reward / mass
            if terminated:
                ending[pair] += probability
            else:
                onward[pair][states[successor]] = onward[pair].get(states[successor], 0) + probability

    width = max([1, *map(len, onward.values())])
    successors = np.broadcast_to(np.arange(n_states, dtype=float)[:, None, None], (*shape, width)).copy()
    probabilities = np.zeros(successors.shape)
    for pair, row in onward.items():
        successors[pair][: len(row)], probabilities[pair][: len(row)] = list(row), list(row.values())
    start = own_start if start is None else start
    start = dict(zip(_names(start), start.values(), strict=True)) if isinstance(start, Mapping) else start
    options = {"start": start, "mask": mask, "ending": ending, "states": _names(states), "actions": _names(actions)}
    return MDP.from_successors(
        successors, probabilities, rewards, gamma=gamma, dtype=dtype, terminal=~mask.any(1), **options
    )
