"""Applying code that is written for one run to a batch, in which only some leaves differ from run to run."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from mdpgrad.backend.tracing import pytree
from mdpgrad.backend.types import PyTree


@pytree
class Stacked:
    """Stands in a pytree for a leaf that has a trailing run axis."""

    array: Any


def _is_stacked(node: object) -> bool:
    return isinstance(node, Stacked)


def stacked[T](tree: T, runs: tuple[int, ...]) -> T:
    """Marks every leaf as having a run axis, if there are `runs`."""
    return jax.tree.map(Stacked, tree) if runs else tree


def map_stacked[T](function: Callable[[Array], object], tree: T) -> T:
    """`tree`, with `function(array)` in the place of each `Stacked`."""
    return jax.tree.map(lambda x: function(x.array) if _is_stacked(x) else x, tree, is_leaf=_is_stacked)


def stacked_arrays(tree: PyTree) -> list[Array]:
    return [x.array for x in jax.tree.leaves(tree, is_leaf=_is_stacked) if _is_stacked(x)]


def over_runs[T](function: Callable[..., T], *arguments: PyTree) -> T:
    """`function(*arguments)` for each run. The function may be a pytree with `Stacked` leaves too."""

    def for_one(arrays: list[Array]) -> T:
        remaining = iter(arrays)
        own_function, own_arguments = map_stacked(lambda _: next(remaining), (function, arguments))
        return own_function(*own_arguments)

    arrays = stacked_arrays((function, arguments))
    return jax.vmap(for_one, -1, -1)(arrays) if arrays else function(*arguments)
