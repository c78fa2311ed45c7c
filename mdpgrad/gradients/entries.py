"""A gradient of any pytree as one list of entries, as the checks compare it."""

import jax
import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import PyTree
from mdpgrad.model.mdp import MDP
from mdpgrad.policies import Policy


def checked_like(name: str, gradient: PyTree, params: PyTree, policy: Policy, mdp: MDP) -> PyTree:
    gradient = policy.shaped(name, gradient, mdp)
    if _layout(gradient) != _layout(params):
        raise InputError(f"{name} must have the structure and the shapes of params")
    return gradient


def _layout(tree: PyTree) -> tuple:
    return jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)]


def flattened(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])


def shaped_like(tree: PyTree, flat: np.ndarray) -> PyTree:
    """The inverse of `flattened`. JAX's `ravel_pytree` would take most of a small check's time."""
    leaves, structure = jax.tree.flatten(tree)
    pieces = np.split(flat, np.cumsum([leaf.size for leaf in leaves])[:-1])
    shaped = [piece.reshape(leaf.shape).astype(leaf.dtype) for piece, leaf in zip(pieces, leaves, strict=True)]
    return jax.tree.unflatten(structure, shaped)


def locate(params: PyTree, policy: Policy, mdp: MDP, position: int) -> tuple[str, tuple[int, ...]]:
    for path, leaf in jax.tree.leaves_with_path(params):
        if position < leaf.size:
            index = tuple(map(int, np.unravel_index(position, leaf.shape)))
            name = mdp.labels.place(index, policy.params_dims)
            return name or f"params{jax.tree_util.keystr(path)}{list(index)}", index
        position -= leaf.size
    raise IndexError(position)
