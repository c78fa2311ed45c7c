"""The progress of some runs as named host arrays, each with the run axis first."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.tracing import is_key
from mdpgrad.backend.types import AnyArray
from mdpgrad.driver.loop import State
from mdpgrad.sweeps.schema import get_stored_leaves, map_stored_leaves

Arrays = dict[str, np.ndarray]


def arrays_of(state: State, n_runs: int) -> Arrays:
    """Without the runs that only pad the batch."""

    def by_run(leaf: AnyArray) -> np.ndarray:
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        return np.moveaxis(array, leaf.ndim - 1, 0)[:n_runs] if leaf.ndim else np.full(n_runs, array)

    return {name: by_run(leaf) for name, leaf in get_stored_leaves(state).items()}


def damaged(path: Path | None, cause: object) -> InputError:
    return InputError(f"{path} is damaged ({cause}); delete it to run that batch again")


class Snapshot(NamedTuple):
    """Runs between two chunks."""

    #: Their numbers in the grid, in order.
    runs: np.ndarray
    next_step: int
    #: The last step of the sweep that they belonged to.
    steps: int
    #: The leaves of their `State`, and "records.gap" and the like.
    arrays: Arrays
    #: The file that it was read from.
    path: Path | None = None

    def among(self, runs: np.ndarray) -> "Snapshot":
        """With only those of its runs that are in the ordered `runs`."""
        kept = runs[np.minimum(np.searchsorted(runs, self.runs), len(runs) - 1)] == self.runs
        return self._replace(runs=self.runs[kept], arrays={name: x[kept] for name, x in self.arrays.items()})

    def array(self, name: str, dtype: np.dtype) -> np.ndarray:
        if name not in self.arrays:
            raise damaged(self.path, f"it does not hold {name}")
        # NumPy's files keep only the bytes of a dtype such as bfloat16.
        return self.arrays[name].view(dtype) if self.arrays[name].dtype.kind == "V" else self.arrays[name]

    def resumed(self, fresh: State) -> State:
        """A batch like `fresh`, but where these runs had got to."""

        def restored(name: str, like: jax.Array) -> np.ndarray | jax.Array:
            if name.startswith("recent") and np.shape(self.arrays.get(name, 0))[1:] != like.shape[:-1]:
                return like  # another device or version may have needed no guesses, or fewer
            saved = self.array(name, like.dtype)
            if not like.ndim:
                return saved[0]
            saved = np.moveaxis(saved[np.minimum(np.arange(like.shape[-1]), len(saved) - 1)], 0, like.ndim - 1)
            return (
                jax.random.wrap_key_data(jax.device_put(saved), impl=jax.random.key_impl(like))
                if is_key(like)
                else saved
            )

        return map_stored_leaves(restored, fresh)
