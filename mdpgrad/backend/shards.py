"""Working under `jax.shard_map`, whose types say along which axes of the mesh an array varies.

A loop's state must keep its type, and a derivative in an array that does not vary is summed over the shards. Within
a program every array is therefore marked as varying along each axis that any argument does. Without a mesh nothing
here does any work.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from mdpgrad.backend.types import PyTree

#: The axes of the program that is being traced. None stands for all.
_in_force = jax.make_user_context(None)


def mesh_axes() -> frozenset[str]:
    return frozenset(jax.sharding.get_abstract_mesh().manual_axes)


def _keeps_types(node: object) -> bool:
    """Such a node is a trace, which was made for arguments that vary along the axes in force."""
    return getattr(node, "keeps_types", False)


def _axes_of(tree: PyTree) -> frozenset[str]:
    tracers = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer))
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in tracers))


class _VariesMore(Exception):
    """The user's code closes over arrays that vary along the axes in `args[0]`."""


def require_no_other_axes(closed_over: PyTree) -> None:
    if _in_force.value is not None and (others := _axes_of(closed_over) - _in_force.value):
        raise _VariesMore(others)


def tracing_user_code[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For a public call. It begins again if a trace shows more axes than its arguments do."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        if not mesh_axes():
            return function(*arguments, **keywords)
        axes = _axes_of((arguments, keywords))
        while True:
            try:
                with _in_force(axes):
                    return function(*arguments, **keywords)
            except _VariesMore as found:
                axes |= found.args[0]

    return call


def are_varying(tree: PyTree) -> bool:
    return not mesh_axes() or all(_axes_of(x) == _axes_of(varying(x)) for x in jax.tree.leaves(tree))


def varying[T](tree: T) -> T:
    """For the first state of a loop, and the results of a branch."""
    if not (axes := mesh_axes() if _in_force.value is None else _in_force.value):
        return tree

    def marked(x: Any) -> Any:
        return x if _keeps_types(x) else lax.pcast(x, tuple(sorted(axes - _axes_of(x))), to="varying")

    return jax.tree.map(marked, tree, is_leaf=_keeps_types)


def _like(tree: PyTree) -> Any:
    """A context in which `varying` follows `tree`."""
    if not mesh_axes():
        return contextlib.nullcontext()
    has_traces = any(map(_keeps_types, jax.tree.leaves(tree, is_leaf=_keeps_types)))
    return _in_force(_axes_of(tree).union((has_traces and _in_force.value) or ()))


def on_any_shards[T](function: Callable[..., T], n_arrays: int) -> Callable[..., T]:
    """Its first `n_arrays` arguments are pytrees."""

    @functools.wraps(function)
    def call(*arguments: PyTree) -> T:
        with _like(arrays := arguments[:n_arrays]):
            return function(*varying(arrays), *arguments[n_arrays:])

    return call


def rule_on_any_shards[T](rule: Callable[..., T]) -> Callable[..., T]:
    """For a derivative rule, which is traced after its program. Its last arguments are the primals and the tangents."""

    @functools.wraps(rule)
    def call(*arguments: PyTree) -> T:
        with _like(arguments[-2]):
            return rule(*arguments)

    return call
