"""Reading checkpoints of format version 1."""

import math
import re

import jax
import numpy as np

from mdpgrad.driver.loop import State
from mdpgrad.methods.line_search import Search
from mdpgrad.sweeps.grid import Grid
from mdpgrad.sweeps.snapshots import Arrays, Snapshot, arrays_of

#: The number of the model and method, the span of their runs, and the width that the batch was padded to.
FILE_NAME = re.compile(r"batch-(\d+)-(\d+)-(\d+)-\d+\.npz")
MAY_HOLD_CODE = ("method", "policy", "init", "record", "stop")
_RENAMED = {"flags.0": "step.0", "flags.1": "stopped.0", "flags.2": "unconverged.0"}
_RENAMED |= {"guesses.0": "recent.0", "guesses.1": "recent.1"}


def without_code(setting: str) -> str:
    """A manifest's text of a setting, less the digests of bytecode that it held."""
    setting = re.sub(r"_Function\(function: (.*?), content: '\w{32}'\)", r"\1", setting)
    return re.sub(r"(, )?code: '\w{32}'| [0-9a-f]{32}", "", setting)


def converted(file_name: str, arrays: Arrays, grid: Grid, n_seeds: int | None, steps: int) -> Arrays:
    """All but the records had the run axis last, or were shared by the runs. No `step_taken` was kept."""
    setting, start, stop = map(int, FILE_NAME.findall(file_name)[0])
    shape = np.array([n_seeds if dim == "seed" else len(labels) for dim, labels in grid.labels.items()], int)
    n_settings = math.prod(len(grid.labels[dim]) for dim in grid.setting_dims)

    def by_run(x: np.ndarray) -> np.ndarray:
        return np.moveaxis(x, -1, 0)[: stop - start] if x.ndim else np.full(stop - start, x)

    arrays = {_RENAMED.get(name, name): x if name.startswith("records.") else by_run(x) for name, x in arrays.items()}
    unknown = np.full_like(arrays["records.value"], np.nan)
    runs = setting * (shape.prod() // n_settings) + np.arange(start, stop)
    added = {"runs": runs, "shape": shape, "steps": np.array(steps), "step_taken.0": unknown[:, 0]}
    return {"records.step_taken": unknown} | arrays | added


def is_format_1(snapshot: Snapshot) -> bool:
    return snapshot.path is not None and bool(FILE_NAME.fullmatch(snapshot.path.name))


def with_whole_state(snapshot: Snapshot, fresh: State) -> Snapshot:
    """A line search kept no `origin`. It finds that again by going back to its last point and accepting it anew."""
    if not isinstance(fresh.method_state, Search) or not is_format_1(snapshot):
        return snapshot
    arrays = {name: x for name, x in arrays_of(fresh, len(snapshot.runs)).items() if name.startswith("method_state")}
    saved = snapshot._replace(arrays=arrays | snapshot.arrays).resumed(fresh)
    search, stopped = saved.method_state, saved.stopped
    state = saved._replace(
        params=jax.tree.map(lambda last, earlier: np.where(stopped, last, earlier), saved.params, search.params),
        step=saved.step - ~stopped,
        method_state=search._replace(level=fresh.method_state.level),
    )
    return snapshot._replace(
        next_step=snapshot.next_step - 1, arrays=snapshot.arrays | arrays_of(state, len(snapshot.runs))
    )
