"""Models in NumPy's `.npz` files: other people's, and mdpgrad's own format."""

import json
import math
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.memory import require_memory
from mdpgrad.backend.tracing import to_device
from mdpgrad.backend.types import Numbers
from mdpgrad.io.atomic import atomic, check_writable
from mdpgrad.io.headers import find_model_quantity
from mdpgrad.io.payoffs import is_minimised
from mdpgrad.model import validation
from mdpgrad.model.checks import Checks, as_shaped
from mdpgrad.model.labels import Labels
from mdpgrad.model.layouts import float_dtype, given_rewards
from mdpgrad.model.mdp import MDP, check_single
from mdpgrad.model.sparse_matrix import SparseMatrix
from mdpgrad.model.storage import Dense, Sparse, Storage, stored

FORMAT_VERSION = 1
#: The most that a file's arrays may take once unpacked.
MAX_BYTES = 16 * 2**30

_VERSION_KEY = "mdpgrad_model_format"
#: The keys that each argument is known by, in lower case.
_KEYS = {
    "P": ("p", "t", "transitions", "probs"),
    "r": ("r", "reward", "rewards"),
    "cost": ("cost", "costs"),
    "next_states": ("next_states", "successors"),
    "gamma": ("gamma", "discount", "beta"),
    "start": ("start", "initial", "isd", "initial_state_distrib"),
    **{name: (name,) for name in ("mask", "terminal", "ending", "states", "actions")},
}


class _Archive:
    """Reads an array only after its declared size is seen to be honest, and never unpickles."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self.keys = archive, [name.removesuffix(".npy") for name in archive.namelist()]
        size = sum(member.file_size for member in archive.infolist())
        if size > MAX_BYTES:
            raise InputError(f"the arrays take {size / 2**30:,.0f} GiB, past the limit of {MAX_BYTES // 2**30}")
        require_memory(3 * size, "loading this file", "use a smaller or a sparse model")

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self.keys:
            raise InputError(f"there is no array {key!r}, only {', '.join(self.keys) or 'none'}")
        formats = np.lib.format
        try:
            with self._archive.open(f"{key}.npy") as file:
                is_first = formats.read_magic(file) == (1, 0)
                shape, _, dtype = (formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0)(file)
                if dtype.hasobject:
                    raise ValueError("it holds pickled objects, which are never loaded; save plain numbers")
                if math.prod(shape) * dtype.itemsize != self._archive.getinfo(f"{key}.npy").file_size - file.tell():
                    raise ValueError(f"it declares the shape {shape}, which is not what it holds")
                file.seek(0)
                return formats.read_array(file, allow_pickle=False)
        except Exception as error:  # damage shows as many kinds of error in zipfile, zlib and NumPy
            raise InputError(f"cannot read the array {key!r}: {error}") from None


def get_sparse_arrays(matrix: SparseMatrix) -> dict[str, Any]:
    """Return the matrix's arrays under the names that model files and checkpoints store, in their stored order."""
    return {
        "columns": matrix.columns,
        "weights": matrix.weights,
        "overflow_rows": matrix.overflow_rows,
        "overflow_columns": matrix.overflow_columns,
        "overflow_weights": matrix.overflow_weights,
    }


def _get_stored_arrays(mdp: MDP) -> dict[str, Any]:
    """Return the contents of a model file by key. Released files hold these keys, so they never change."""
    storage, labels = stored(mdp.storage, mdp.dtype), mdp.labels
    names = json.dumps({"states": labels.states, "actions": labels.actions, "minimize": labels.minimize})
    return {
        _VERSION_KEY: FORMAT_VERSION,
        "labels": np.frombuffer(names.encode(), np.uint8),
        **({"transitions": storage.table} if isinstance(storage, Dense) else get_sparse_arrays(storage.rows)),
        "rewards": mdp.rewards,
        "gamma": mdp.gamma,
        "start": mdp.start,
        "mask": mdp.mask,
        "ending": mdp.ending,
        "terminal": mdp.terminal,
    }


def save(mdp: MDP, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a model to a `.npz` file, from which `load` gives it back exactly. It appears whole or not at all.

    Examples:
        >>> import tempfile
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mg.save(bandit, f"{folder}/bandit.npz")
        ...     mg.load(f"{folder}/bandit.npz")
        MDP(1 states, 2 actions, dense, gamma=0.5, float64)
    """
    check_single(mdp)
    if not mdp.storage.is_stored:
        raise InputError(
            "a model from an operator holds a function, which a file cannot; keep the code that builds it, or save "
            "its table, mdp.replace(transitions=mdp.transitions), if that fits in memory"
        )
    path = Path(path).expanduser()
    if path.suffix.lower() != ".npz":
        raise InputError(f"a model is saved as .npz, got {path.name!r}")
    check_writable(path, overwrite)
    with atomic(path) as draft, draft.open("wb") as file:
        np.savez(file, **_get_stored_arrays(mdp))


def _own_storage(archive: _Archive, shape: tuple[int, ...], dtype: np.dtype) -> Storage:
    if "transitions" in archive.keys:
        return Dense(as_shaped("transitions", archive["transitions"], (*shape, shape[0])).astype(dtype))
    columns, rows = archive["columns"], archive["overflow_rows"]
    slots, overflow = (max(1, columns.size // math.prod(shape)), *shape), (rows.size,)

    def indices(name: str, array: np.ndarray, expected: tuple[int, ...], limit: int) -> Any:
        if array.shape != expected or array.dtype != np.int32 or not ((array >= 0) & (array < limit)).all():
            raise InputError(f"the array {name!r} does not hold valid indices")
        return array

    matrix = SparseMatrix(
        indices("columns", columns, slots, shape[0]),
        as_shaped("weights", archive["weights"], slots).astype(dtype),
        indices("overflow_rows", rows, overflow, math.prod(shape)),
        indices("overflow_columns", archive["overflow_columns"], overflow, shape[0]),
        as_shaped("overflow_weights", archive["overflow_weights"], overflow).astype(dtype),
    )
    return Sparse(matrix)


def _load_own(archive: _Archive, gamma: Numbers) -> MDP:
    """Validated like any model, but never renormalised."""
    version, rewards = archive[_VERSION_KEY].tolist(), archive["rewards"]
    if version != FORMAT_VERSION:
        raise InputError(f"the file has model format {version}; upgrade mdpgrad to read it")
    if rewards.ndim != 2 or not rewards.size:
        raise InputError(f"rewards must have the shape [state, action], got {rewards.shape}")
    shape, dtype = rewards.shape, float_dtype(rewards.dtype)
    try:
        names = json.loads(archive["labels"].tobytes())
        checks = Checks(Labels.of(shape, names["states"], names["actions"], names["minimize"]))
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"the names of states and actions are damaged: {error}") from None
    storage, mask = _own_storage(archive, shape, dtype), checks.flags("mask", archive["mask"], shape)
    ending = as_shaped("ending", archive["ending"], shape).astype(dtype)
    validation.check_mask(checks, mask)
    validation.check_rows(checks, "transitions", storage, ending, mask)
    # A file need not say which states were declared terminal. All that look so are then taken to be.
    declared = checks.flags("terminal", archive["terminal"], shape[:1]) if "terminal" in archive.keys else True
    terminal = validation.are_terminal(mask, ending, rewards, among=declared)
    rewards = validation.check_rewards(checks, "rewards", rewards, mask, terminal)
    gamma = checks.discount(archive["gamma"] if gamma is None else gamma, dtype)
    start = checks.distribution("start", archive["start"], shape[0], dtype)
    return to_device(MDP(storage, rewards, gamma, start, mask, ending, terminal, shape[0], shape[1], checks.labels))


def _changed(mdp: MDP, rewards: Numbers, start: Numbers, terminal: Numbers, mask: Numbers) -> MDP:
    """With more terminal states and fewer actions than were saved."""
    checks, own = Checks(mdp.labels), jax.device_get(mdp)
    mask, terminal = checks.mask_and_terminal(mask, terminal, own.mask.shape)
    if rewards is None:
        rewards = np.where(terminal[:, None], 0, -own.rewards if mdp.labels.minimize else own.rewards)
    rewards = given_rewards(checks, rewards, own.mask.shape, mdp.dtype)
    options = {"mask": own.mask & mask, "terminal": own.terminal | terminal, "ending": own.ending}
    options |= {"gamma": own.gamma, "start": own.start if start is None else start}
    return MDP.assemble(checks, "transitions", stored(own.storage, mdp.dtype), rewards, None, **options)


def _load_foreign(
    archive: _Archive, keys: Mapping[str, str], ignore: list[str], axes: str | None, options: dict[str, Any]
) -> MDP:
    if unknown := set(keys) - set(_KEYS):
        raise InputError(f"keys maps {', '.join(_KEYS)} to the file's keys; {unknown.pop()!r} is not one")
    unclaimed = [key for key in archive.keys if key not in (*keys.values(), *ignore)]
    for key in unclaimed:
        if not any(key.lower() in known for known in _KEYS.values()) and (quantity := find_model_quantity(key)):
            raise InputError(
                f"the array {key!r} looks like {quantity} and matches none of {', '.join(_KEYS)}; map it with keys, "
                f"or pass ignore=[{key!r}] (--read ignore=...) to load the model without it"
            )
    for name, known in _KEYS.items():
        found = [keys[name]] if name in keys else [key for key in unclaimed if key.lower() in known]
        if name == "cost" and found and "rewards" in options:
            options.setdefault(
                "minimize", not {*_KEYS["r"]} & {key.lower() for key in archive.keys if key not in ignore}
            )
        if (name == "r" and "cost" in keys) or (name in ("r", "cost") and options.keys() & {"r", "rewards"}):
            continue
        if len(found) > 1:
            raise InputError(f"the arrays {' and '.join(found)} could each be {name}; say which with keys")
        if found and name not in options:
            options["r" if name == "cost" else name] = archive[found[0]]
            if name in ("r", "cost"):
                options["minimize"] = is_minimised(found[0], options.get("minimize"), name == "cost")
    if "rewards" in options:
        options["r"] = options.pop("rewards")
    if missing := [name for name in ("P", "r", "gamma") if name not in options]:
        advice = "pass gamma" if missing == ["gamma"] else "name them with keys"
        raise InputError(f"found no {' or '.join(missing)} among the arrays {', '.join(archive.keys)}; {advice}")
    P, r = options.pop("P"), options.pop("r")
    options["gamma"] = np.squeeze(options["gamma"])
    if "next_states" in options:
        return MDP.from_successors(options.pop("next_states"), P, r, **options)
    if axes is None and P.ndim == 3 and len(set(P.shape)) == 1 and len(P) > 1:
        raise InputError(
            'with as many actions as states the axis order is ambiguous; pass axes="state action next" or another'
        )
    return MDP.from_arrays(P, r, axes=axes or "state action next", **options)


def load_arrays(
    path: Path,
    *,
    gamma: Numbers,
    keys: Mapping[str, str] | None = None,
    ignore: str | Sequence[str] | None = None,
    axes: str | None = None,
    rewards: Numbers = None,
    minimize: bool | None = None,
    start: Numbers = None,
    terminal: Numbers = None,
    mask: Numbers = None,
    dtype: DTypeLike | None = None,
) -> MDP:
    given = {"gamma": gamma, "rewards": rewards, "minimize": minimize, "dtype": dtype}
    given |= {"start": start, "terminal": terminal, "mask": mask}
    given = {name: value for name, value in given.items() if value is not None}
    with path.open("rb") as file:
        try:
            archive = _Archive(zipfile.ZipFile(file))
        except (zipfile.BadZipFile, NotImplementedError, OSError, UnicodeError):
            raise InputError("this is not a whole .npz file; is it cut short?") from None
        if _VERSION_KEY not in archive.keys:
            return _load_foreign(
                archive, keys or {}, [ignore] if isinstance(ignore, str) else [*(ignore or ())], axes, given
            )
        mdp = _load_own(archive, gamma)
    if keys or ignore or axes or dtype or (minimize is not None and minimize != mdp.labels.minimize):
        raise InputError("a model that mdpgrad saved has its own keys, axes, minimize and dtype")
    return _changed(mdp, rewards, start, terminal, mask) if given.keys() - {"gamma", "minimize"} else mdp
