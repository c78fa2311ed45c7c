"""The names that a checkpoint stores, which are independent of the names in the code.

Released checkpoints hold the strings in this file and the order of its tuples, so neither may change.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from mdpgrad.backend.hashing import describe_array
from mdpgrad.backend.types import PyTree
from mdpgrad.driver.loop import State
from mdpgrad.io.arrays import get_sparse_arrays
from mdpgrad.methods.line_search import Search
from mdpgrad.methods.primal_dual import Dual
from mdpgrad.model.labels import Labels
from mdpgrad.model.mdp import MDP
from mdpgrad.model.operator import Operator
from mdpgrad.model.sparse_matrix import SparseMatrix
from mdpgrad.model.storage import Dense, Sparse

_MAX_DEPTH = 12


def _get_stored_fields(value: object) -> tuple[str, dict[str, Any]]:
    """Return the stored name of the object's class, and its fields by their stored names.

    The manifest has separate entries for a model's dtype, its `terminal` and an operator's function.
    """
    match value:
        case MDP():
            arrays = {"rewards": value.rewards, "gamma": value.gamma, "start": value.start, "mask": value.mask}
            sizes = {"n_states": value.n_states, "n_actions": value.n_actions}
            return "MDP", {"storage": value.storage, **arrays, "ending": value.ending, **sizes, "labels": value.labels}
        case Labels():
            return "Labels", {"states": value.states, "actions": value.actions, "minimize": value.minimize}
        case Dense():
            return "Dense", {"table": value.table}
        case Sparse():
            return "Sparse", {"rows": value.rows}
        case SparseMatrix():
            return "SparseMatrix", get_sparse_arrays(value)
        case Operator():
            return "Operator", {"afterstates": value.afterstates, "scale": value.scale, "shape": value.shape}
    # Any other class is public or the user's, and is stored under the names that the user types.
    if dataclasses.is_dataclass(value):
        return type(value).__name__, {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
    attributes = getattr(value, "__dict__", {})
    return type(value).__name__, {name: x for name, x in attributes.items() if not name.startswith("_")}


def describe_value(value: Any, depth: int = 0) -> str:
    """Return text that is equal for equal arguments in any process. A function shows only its name."""

    def describe_items(items: Iterable[Any]) -> str:
        return ", ".join(describe_value(item, depth + 1) for item in items)

    if value is None or isinstance(value, str | bytes | int | float | np.dtype):
        return repr(value)
    if isinstance(value, type | types.ModuleType) or depth > _MAX_DEPTH:
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return describe_array(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {describe_value(item, depth + 1)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{describe_items(value)}]"
    if isinstance(value, set | frozenset):
        return f"[{describe_items(sorted(value, key=repr))}]"
    if isinstance(value, functools.partial):
        return describe_items([value.func, value.args, value.keywords])
    if isinstance(value, types.MethodType):
        return describe_items([value.__self__, value.__func__])
    if isinstance(value, types.FunctionType):
        return value.__name__
    if hasattr(value, "__wrapped__"):
        return describe_value(value.__wrapped__, depth + 1)
    class_name, fields = _get_stored_fields(value)
    return f"{class_name}({describe_value(fields, depth + 1)[1:-1]})"


def _order_method_state(state: PyTree) -> PyTree:
    """Return the fields of a built-in state in their stored order, and any other state unchanged."""
    match state:
        case Search(origin=origin):
            previous_iterate = (origin.pi, origin.log_product, origin.log_pi, origin.visits)
            return state.params, state.direction, state.level, state.root_slope, state.step_size, previous_iterate
        case Dual():
            return state.multiplier, state.value_sum, state.constraint_sum
    return state


def get_stored_leaves(state: State) -> dict[str, PyTree]:
    """Return the leaves of `state` by their keys in a batch file, such as "params.0"."""
    fields = {
        "params": state.params,
        "step": state.step,
        "method_state": _order_method_state(state.method_state),
        "stopped": state.stopped,
        "unconverged": state.unconverged,
        "recent": state.recent,
        "step_taken": state.step_taken,
    }
    return {f"{name}.{i}": leaf for name, tree in fields.items() for i, leaf in enumerate(jax.tree.leaves(tree))}


def map_stored_leaves(function: Callable[[str, Any], Any], state: State) -> State:
    """Return `state` with `function(key, leaf)` for each leaf, where `key` is as in `get_stored_leaves`."""
    leaves, structure = jax.tree.flatten(state)
    indices = get_stored_leaves(jax.tree.unflatten(structure, range(len(leaves))))
    keys = {index: key for key, index in indices.items()}
    return jax.tree.unflatten(structure, [function(keys[index], leaf) for index, leaf in enumerate(leaves)])
