"""From a sweep's results back to one run."""

import json
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import PyTree
from mdpgrad.sweeps.variables import leaves_by_name

if TYPE_CHECKING:
    import xarray

_NEEDS_LIKE = "these parameters are more than dicts and lists of arrays; pass like=policy.init(key, mdp)"


def _unpadded(variable: "xarray.DataArray") -> jax.Array:
    for dim in variable.dims:
        variable = variable.dropna(dim, how="all")
    return jnp.asarray(variable.values)


def _nested(leaves: list[tuple[list, jax.Array]]) -> PyTree:
    """From each leaf's path, as `paths_as_text` wrote it."""
    if not leaves[0][0]:
        return leaves[0][1]
    children: dict[str | int, list] = {}
    for ((_, key), *rest), leaf in leaves:
        children.setdefault(key, []).append((rest, leaf))
    kind = leaves[0][0][0][0]
    if kind == "dict":
        return {key: _nested(child) for key, child in children.items()}
    if kind != "list" or set(children) != set(range(len(children))):
        raise InputError(_NEEDS_LIKE)
    return [_nested(children[index]) for index in range(len(children))]


def params_of(run: "xarray.Dataset", like: PyTree = None) -> PyTree:
    """The final parameters of one run of a sweep, as its policy class takes them.

    Its policy is then `policy.probabilities(params_of(run), mdp)`.

    Args:
        run: the results with one label chosen along every dimension of the grid, as by `runs.sel(seed=3)`.
        like: parameters of the same structure. Dicts and lists need none, and tuples come back as lists.

    Examples:
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> runs = mg.sweep(bandit, steps=1, step_size=[0.1, 1], init="uniform", seed=range(3))
        >>> mg.params_of(runs.sel(seed=0, step_size=1)).tolist()
        [[0.5, -0.5]]
    """
    run = run.squeeze([dim for dim in run.status.dims if run.sizes[dim] == 1])
    if run.status.dims:
        raise InputError(f"params_of takes one run; choose one {' and one '.join(map(str, run.status.dims))} with sel")
    if run.status != "ok":
        raise InputError(f"this run has the status {run.status.item()}, and no parameters to use")
    # Other runs' classes may have variables that this one lacks.
    own = {str(name): x for name, x in run.data_vars.items() if str(name).partition("_")[0] == "params"}
    own = {x.attrs.get("leaf", name): x for name, x in own.items() if x.notnull().any() or not x.size}
    if like is not None:
        if list(own) != (names := list(leaves_by_name({"params": like}))) and set(own) != set(names):
            raise InputError(f"like has the leaves {names}, but this run has {list(own)}")
        return jax.tree.unflatten(jax.tree.structure(like), [_unpadded(own[name]) for name in names])
    if any(name != "params" and "path" not in x.attrs for name, x in own.items()):
        raise InputError(_NEEDS_LIKE)
    return _nested([(json.loads(x.attrs.get("path", "[]")), _unpadded(x)) for x in own.values()])
