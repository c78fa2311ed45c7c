"""The batches of a checkpoint: one file for each, which is replaced whole."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mdpgrad.backend.hashing import compute_digest, describe_array
from mdpgrad.io.atomic import atomic
from mdpgrad.sweeps import format_1
from mdpgrad.sweeps.grid import Grid
from mdpgrad.sweeps.manifest import sweep_of_format_1
from mdpgrad.sweeps.snapshots import Snapshot, damaged

_FILE_NAME = re.compile(r"runs-\d+-[0-9a-f]{8}\.npz")


def _read(path: Path, grid: Grid, first_sweep: dict) -> Snapshot:
    with zipfile.ZipFile(path) as archive:
        # This checks each name and, unlike reading by an array's header, every byte.
        if member := archive.testzip():
            raise ValueError(f"{member} fails its check")
    with np.load(path) as file:
        arrays = dict(file)
    next_step = int(arrays.pop("next_step"))
    if not _FILE_NAME.fullmatch(path.name):
        arrays = format_1.converted(path.name, arrays, grid, **first_sweep)
    runs, shape = arrays.pop("runs"), tuple(arrays.pop("shape"))
    if shape != grid.shape:  # there are more seeds now
        runs = np.ravel_multi_index(np.unravel_index(runs, shape), grid.shape)
    return Snapshot(runs, next_step, int(arrays.pop("steps")), arrays, path)


def saved_snapshots(folder: Path, grid: Grid) -> Iterator[Snapshot]:
    """A run may be in several, if it went on in a batch of another size."""
    first_sweep = sweep_of_format_1(folder).get("format_1", {})
    for path in sorted(folder.iterdir()):
        if _FILE_NAME.fullmatch(path.name) or (first_sweep and format_1.FILE_NAME.fullmatch(path.name)):
            try:
                snapshot = _read(path, grid, first_sweep)
            except Exception as error:  # damage shows as many kinds of error in zipfile and NumPy
                raise damaged(path, error) from None
            yield snapshot


def save_snapshot(folder: Path, grid: Grid, snapshot: Snapshot) -> None:
    runs, shape = snapshot.runs, np.array(grid.shape, int)
    arrays = {"runs": runs, "shape": shape, "next_step": snapshot.next_step, "steps": snapshot.steps} | snapshot.arrays
    digest = compute_digest([describe_array(runs), describe_array(shape), str(snapshot.steps)])
    try:
        with atomic(folder / f"runs-{runs[0]}-{digest[:8]}.npz") as draft:
            np.savez(draft, **arrays)  # type: ignore[arg-type]
    except OSError as error:
        advice = "what was saved before is whole, and the same call goes on from there"
        raise OSError(error.errno, f"cannot save to {folder}: {error.strerror}; {advice}") from error
