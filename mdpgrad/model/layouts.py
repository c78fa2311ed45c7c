"""From the array layouts that users have to storage, with errors that say which layout would fit."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.memory import require_memory
from mdpgrad.backend.tracing import namespace
from mdpgrad.backend.types import AnyArray, Numbers
from mdpgrad.model.checks import Checks, as_array, as_count, as_shaped
from mdpgrad.model.labels import PAIR
from mdpgrad.model.sparse_matrix import SparseMatrix
from mdpgrad.model.storage import Dense, Sparse, Storage

_AXES = ("state", "action", "next")
#: Padding that is always allowed, so that small models have plain `[S, A, K]` arrays and can be stacked.
SPARE_SLOTS = 2**20
_BYTES_WHILE_BUILDING, _PAIRS_PER_CHUNK = 48, 2**14
_SLOT = (*PAIR, "slot")
#: Rewards for each pair and for each stored transition, one of which is None.
_Rewards = tuple[AnyArray | None, AnyArray | None]


def float_dtype(dtype: DTypeLike | None) -> np.dtype:
    """float64 unless float32 is asked for, or JAX's 64-bit mode is off."""
    if dtype is None:
        return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))
    if dtype not in (np.float32, np.float64, "float32", "float64", float):
        raise InputError(f"dtype must be float32 or float64, got {dtype!r}")
    if jax.dtypes.canonicalize_dtype(dtype) != np.dtype(dtype):
        raise InputError("dtype float64 needs JAX's 64-bit mode, which is off; unset JAX_ENABLE_X64")
    return np.dtype(dtype)


def _reorder(array: AnyArray, axes: tuple[str, ...]) -> Any:
    return array.transpose([axes.index(axis) for axis in _AXES])


def _orders_that_fit(table: AnyArray, n_actions: int | None = None) -> list[str]:
    """The axis orders under which `table` has the right shape, narrowed to those whose rows sum to 1."""
    views = {" ".join(axes): _reorder(table, axes) for axes in itertools.permutations(_AXES)}
    shaped = {
        axes: view
        for axes, view in views.items()
        if view.shape[0] == view.shape[2] and n_actions in (None, view.shape[1])
    }
    if namespace(table) is np:
        summing = [axes for axes, view in shaped.items() if np.allclose(view.sum(2), 1, atol=1e-4)]
        if summing or n_actions is not None:
            return summing
    return [axes for axes in shaped if axes.index("state") < axes.index("next")]


def _suggest(orders: list[str]) -> str:
    return "; it fits " + " or ".join(f'axes="{order}"' for order in orders) if orders else ""


def axes_hint(P: Numbers, storage: Storage) -> str:
    """For rows that do not sum to 1: the axis orders under which they would."""
    return "" if storage.table is None else _suggest(_orders_that_fit(as_array("P", P), storage.pair_shape[1]))


def _is_scipy(value: object) -> bool:
    return hasattr(value, "tocoo")


def _is_sparse(value: object) -> bool:
    return _is_scipy(value) or (isinstance(value, list | tuple) and any(map(_is_scipy, value)))


def _pair_rows(name: str, matrices: Any) -> Any:
    """One CSR matrix with row `s*A + a`, from that or from a list with one `(S, S)` matrix per action."""
    from scipy import sparse  # costs a quarter of a second, and only SciPy's users come here

    if _is_scipy(matrices):
        if matrices.ndim != 2 or 0 in matrices.shape or matrices.shape[0] % matrices.shape[1]:
            raise InputError(f"a sparse {name} must have shape (S*A, S), row s*A + a, got {matrices.shape}")
        return sparse.csr_array(matrices)
    blocks = [sparse.csr_array(matrix) for matrix in matrices]
    n_states = blocks[0].shape[0]
    for action, block in enumerate(blocks):
        if block.shape != (n_states, n_states):
            raise InputError(f"{name} has shape {block.shape} at action {action}, not {(n_states,) * 2}")
    return sparse.hstack(blocks).reshape((-1, n_states)).tocsr()


def _pair_rewards(r: AnyArray, shape: tuple[int, ...], per_transition: tuple[int, ...] | None = None) -> Any:
    if r.shape == shape[:1]:
        return namespace(r).broadcast_to(r[:, None], shape)
    if r.shape in (shape, shape[::-1]):
        return as_shaped("r", r, shape)
    shapes = f"{shape[:1]}, {shape} or {per_transition}" if per_transition else f"{shape[:1]} or {shape}"
    raise InputError(f"r must have shape {shapes} to match, got {r.shape}")


def given_rewards(checks: Checks, rewards: Numbers, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """`[S, A]`, from the option of `load`: by state or by pair, and perhaps labelled."""
    return _pair_rewards(as_array("rewards", checks.labels.ordered(rewards, shape, np.nan)).astype(dtype), shape)


def read_arrays(P: Numbers, r: Numbers, axes: str, dtype: np.dtype) -> tuple[Storage, _Rewards]:
    order = tuple(str(axes).replace(",", " ").split())
    if sorted(order) != sorted(_AXES):
        raise InputError(f'axes must be the words "state", "action" and "next" in some order, got {axes!r}')

    storage: Storage
    if _is_sparse(P):
        matrix = _pair_rows("P", P).tocoo()
        shape = (matrix.shape[1], matrix.shape[0] // matrix.shape[1])
        storage = Sparse.from_entries(
            matrix.row, matrix.col, as_array("P", matrix.data).astype(dtype), shape, SPARE_SLOTS
        )
    else:
        given = as_array("P", P)
        if given.ndim != 3 or not given.size:
            raise InputError(f"P must have three non-empty axes, [{', '.join(order)}], got {given.shape}")
        require_memory(24 * given.size, f"a dense model of shape {given.shape}", "pass P as a sparse matrix")
        table = _reorder(given, order)
        if table.shape[0] != table.shape[2]:
            raise InputError(
                f'P has shape {given.shape}, but with axes="{" ".join(order)}" its state and next axes '
                f"must be equally long{_suggest(_orders_that_fit(given))}"
            )
        storage, shape = Dense(table.astype(dtype, copy=False)), table.shape[:2]

    full = (*shape, shape[0])
    if _is_sparse(r):
        r = _pair_rows("r", r)
        if r.shape != (shape[0] * shape[1], shape[0]):
            raise InputError(f"a sparse r must have P's shape, {(full[0] * full[1], full[2])}, got {r.shape}")
    else:
        if isinstance(r, list | tuple) and _is_sparse(P) and not _is_scipy(P):
            order = ("action", "state", "next")  # one matrix per action, like P
        r = as_array("r", r).astype(dtype)
        expected = tuple(full[_AXES.index(axis)] for axis in order)
        if r.ndim != 3 or r.shape != expected:
            return storage, (_pair_rewards(r, shape, expected), None)
        r = _reorder(r, order).reshape(-1, shape[0])
    if isinstance(storage, Sparse):
        return storage, (None, r[storage.rows.entry_positions()].astype(dtype))
    return storage, (None, (r.toarray() if _is_scipy(r) else r).reshape(full).astype(dtype))


def read_successors(
    checks: Checks,
    names: tuple[str, str],
    successors: Numbers,
    probabilities: Numbers,
    dtype: np.dtype,
    mask: Numbers = None,
    terminal: Numbers = None,
) -> Sparse:
    """The rows that `mask` and `terminal` drop may lead anywhere."""
    successors = as_array(names[0], successors)
    if successors.ndim != 3 or not successors.size:
        raise InputError(f"{names[0]} must have shape [state, action, slot], got {successors.shape}")
    probabilities = as_shaped(names[1], probabilities, successors.shape, _SLOT).astype(dtype, copy=False)
    n_states = len(successors)
    require_room(*successors.shape)
    valid = (successors >= 0) & (successors < n_states)
    if successors.dtype.kind == "f":
        valid &= successors == successors.round()
    mask, terminal = checks.mask_and_terminal(mask, terminal, successors.shape[:2])
    is_dropped = (~mask | terminal[:, None])[:, :, None]
    checks.entries(names[0], successors, valid | is_dropped, f"states are the integers 0 to {n_states - 1}", _SLOT)
    # The solvers index without bounds checks, so even a model that turns into NaN needs valid indices.
    return Sparse(SparseMatrix.from_slots(namespace(valid).where(valid, successors, 0), probabilities))


def require_room(n_states: int, n_actions: int, width: int) -> None:
    what = f"building a model of {n_states:,} states, {n_actions:,} actions and {width:,} successors"
    advice = "make it smaller, or build it with MDP.from_operator, which stores no successors"
    require_memory(_BYTES_WHILE_BUILDING * n_states * n_actions * (width + 1), what, advice)


def tabulate(function: Callable[[Array, Array], tuple], n_states: int, n_actions: int) -> list[Array]:
    """The outputs of `function(state, action)` with leading axes `[S, A]`."""
    n_states, n_actions = as_count("n_states", n_states), as_count("n_actions", n_actions)

    def outputs(pair: Array) -> list[Array]:
        result = function(*divmod(pair, n_actions))
        if not isinstance(result, tuple | list) or len(result) not in (3, 4):
            raise InputError("function must return (next_states, probs, reward), and optionally ending")
        return [*(jnp.atleast_1d(jnp.asarray(x)) for x in result[:2]), *map(jnp.asarray, result[2:])]

    require_room(n_states, n_actions, jax.eval_shape(outputs, jnp.array(0))[0].size)
    tables = jax.lax.map(outputs, jnp.arange(n_states * n_actions), batch_size=_PAIRS_PER_CHUNK)
    return [table.reshape(n_states, n_actions, *table.shape[1:]) for table in tables]


def read_successor_rewards(r: Numbers, storage: Sparse, dtype: np.dtype) -> _Rewards:
    r = as_array("r", r).astype(dtype)
    width, n_states, n_actions = storage.rows.columns.shape
    if r.shape == (n_states, n_actions, width):
        return None, r.transpose(2, 0, 1).ravel()
    return _pair_rewards(r, (n_states, n_actions), (n_states, n_actions, width)), None
