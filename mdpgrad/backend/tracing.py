"""Telling concrete values from traced ones, and keeping host work on the concrete ones."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeGuard, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from mdpgrad.backend.types import PyTree


def static(**options: Any) -> Any:
    """A field of a `pytree` class that is part of its structure, not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


def registered[T](cls: type[T]) -> type[T]:
    """Let JAX flatten a dataclass.

    JAX's `register_dataclass` takes two classes with as many fields for equal, and so about once in a hundred times
    `jit` runs the program of one for the other.
    """
    fields = [field for field in dataclasses.fields(cls) if field.init]  # type: ignore[arg-type]
    statics = [field.name for field in fields if field.metadata.get("static")]
    children = [field.name for field in fields if field.name not in statics]
    keys, names = list(map(jax.tree_util.GetAttrKey, children)), statics + children

    def flatten(node: T) -> tuple[list, tuple]:
        return [getattr(node, name) for name in children], tuple([getattr(node, name) for name in statics])

    def flatten_with_keys(node: T) -> tuple[list, tuple]:
        values, structure = flatten(node)
        return list(zip(keys, values, strict=True)), structure

    def unflatten(structure: tuple, values: Iterable) -> T:
        return cls(**dict(zip(names, (*structure, *values), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class an immutable dataclass that JAX can flatten."""
    return registered(dataclasses.dataclass(frozen=True, eq=False)(cls))


def is_traced(*trees: PyTree) -> bool:
    return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, jax.tree.leaves(trees))))


def is_key(x: Any) -> TypeGuard[jax.Array]:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def namespace(*trees: PyTree) -> Any:
    """NumPy for concrete values, where it needs no compilation, and `jax.numpy` for traced ones."""
    return jnp if is_traced(*trees) else np


def without_derivatives[T](tree: T) -> T:
    """`lax.stop_gradient`, which leaves concrete leaves concrete inside the caller's `jit`."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)


def to_device(tree: PyTree) -> PyTree:
    """Copy host arrays to JAX arrays that stay concrete inside the caller's `jit`."""

    leaves, structure = jax.tree.flatten(tree)
    # On a CPU the JAX array may share the buffer, so it must not be one the caller can write to.
    copies = {i: np.array(leaf, order="C") for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array)}
    with jax.ensure_compile_time_eval():
        placed = jax.device_put(copies)
    return jax.tree.unflatten(structure, [placed.get(i, leaf) for i, leaf in enumerate(leaves)])


def moving_leaves[T](primals: T, tangents: PyTree) -> tuple[list, list, Callable[[list], T]]:
    """The leaves whose tangent is no symbolic zero, their tangents, and a function that puts new ones in.

    A tangent of zeros for the transitions would be as large as the model.
    """
    leaves, structure = jax.tree.flatten(primals)
    moving = {i: x for i, x in enumerate(jax.tree.leaves(tangents)) if not isinstance(x, SymbolicZero)}

    def rebuilt(moved: list) -> T:
        new = dict(zip(moving, moved, strict=True))
        return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(leaves)])

    return [leaves[i] for i in moving], list(moving.values()), rebuilt


_derived: dict[tuple[Hashable, ...], Any] = {}


def derived_from[T](arrays: PyTree, label: Hashable, compute: Callable[[], T]) -> T:
    """Remember `compute()` for as long as `arrays` live. JAX arrays are immutable, so it cannot go stale."""
    leaves = jax.tree.leaves(arrays)
    if not all(isinstance(leaf, jax.Array) for leaf in leaves):
        return compute()
    key = (label, *map(id, leaves))
    if key not in _derived:
        _derived[key] = compute()
        for leaf in leaves:
            weakref.finalize(leaf, _derived.pop, key, None)
    return _derived[key]


_memories: weakref.WeakKeyDictionary[Any, dict] = weakref.WeakKeyDictionary()


def remembered[T](owner: object, label: Hashable, compute: Callable[[], T]) -> T:
    """As `derived_from` for one immutable object, and quick enough for every call. The result must not hold it."""
    memory = _memories.setdefault(owner, {})
    if label not in memory:
        memory[label] = compute()
    return memory[label]
