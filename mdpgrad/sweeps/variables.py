"""The names and dimensions that a sweep's records and parameters get."""

import json

import jax
from jax.tree_util import DictKey, SequenceKey

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import PyTree
from mdpgrad.driver.settings import RESULT_NAMES
from mdpgrad.model.labels import PAIR


def leaves_by_name(trees: dict[str, PyTree]) -> dict[str, PyTree]:
    """Each leaf under its tree's name and its own path, such as "params_0_weight"."""
    named = {}
    for name, tree in trees.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            full = "_".join([name, *(jax.tree_util.keystr((key,), simple=True).replace("/", "_") for key in path)])
            if full in named:
                raise InputError(f"two variables of the results would be called {full}; rename one")
            named[full] = leaf
    return named


def paths_as_text(tree: PyTree) -> list[str]:
    """Each leaf's keys, as ["dict", key] or ["list", index], or as ["other", text] if they cannot rebuild the tree."""

    def step(key: object) -> list:
        if isinstance(key, DictKey) and isinstance(key.key, str | int):
            return ["dict", key.key]
        return ["list", key.idx] if isinstance(key, SequenceKey) else ["other", str(key)]

    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    has_empty_parts = len(jax.tree.leaves(tree, is_leaf=lambda part: not jax.tree.leaves(part))) > len(paths)
    return [json.dumps([["other", "empty parts"]] * has_empty_parts + list(map(step, path))) for path in paths]


def record_dims(shapes: list[tuple[tuple[int, ...], dict[str, jax.ShapeDtypeStruct]]]) -> dict[str, tuple[str, ...]]:
    """From each group's (S, A) and records. A record is labelled if it is `[S]` or `[S, A]` for every model."""
    dims: dict[str, tuple[str, ...]] = {}
    for pair_shape, records in shapes:
        for name, like in records.items():
            own = PAIR[: like.ndim] if like.shape == pair_shape[: like.ndim] else ()
            dims[name] = own if dims.get(name, own) == own else ()
    return dims


def axes_of(name: str, named: tuple[str, ...], ndim: int) -> tuple[str, ...]:
    return *named, *(f"{name}_{axis}" for axis in range(ndim - len(named)))


def check_names(dims: list[str], variables: dict[str, int]) -> None:
    """`variables` are the records and parameters, with their numbers of axes."""
    own_axes = {axis for name, ndim in variables.items() for axis in axes_of(name, (), ndim)}
    for dim in dims:
        if dim in ("method", "tolerance", "drop", "indexers"):
            advice = f"rename it, as in mg.vary(lambda x: f({dim}=x), x=[...])"
            raise InputError(f"a dimension cannot be called {dim!r}, which xarray's sel takes for an option; {advice}")
        if not dim.isidentifier() or dim in RESULT_NAMES | variables.keys() | own_axes:
            raise InputError(
                f"a dimension cannot be called {dim!r}: it must be an identifier that the results do not use"
            )
    if both := own_axes & variables.keys():
        raise InputError(f"a variable and an axis of the results would both be called {min(both)}; rename one")
