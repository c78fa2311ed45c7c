"""Which batches this process runs: its share of each group, less what a checkpoint has finished."""

import gc
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mdpgrad.backend import memory
from mdpgrad.compiler.graph import UnsupportedError
from mdpgrad.driver.recording import Recording
from mdpgrad.sweeps import hosts
from mdpgrad.sweeps.checkpoint import saved_snapshots
from mdpgrad.sweeps.engine import Engine, Job
from mdpgrad.sweeps.executors import ExecutorChoice
from mdpgrad.sweeps.format_1 import is_format_1
from mdpgrad.sweeps.grid import Grid
from mdpgrad.sweeps.groups import Group
from mdpgrad.sweeps.results import GroupResults
from mdpgrad.sweeps.sizing import TooWide
from mdpgrad.sweeps.snapshots import Snapshot


def _restore(results: list[GroupResults], snapshots: Iterator[Snapshot], steps: int) -> list[Snapshot]:
    """Put finished runs into `results`, and return the other snapshots, the furthest first."""
    unfinished = []
    for snapshot in snapshots:
        if snapshot.next_step > steps != snapshot.steps:
            continue  # it is from a longer sweep, and has gone past this one's end
        if snapshot.next_step <= steps and not snapshot.array("stopped.0", np.dtype(bool)).all():
            # Format 1 kept a state from beyond a run's last step, so such a run cannot go on.
            unfinished += [] if is_format_1(snapshot) and snapshot.next_step > snapshot.steps else [snapshot]
            continue
        for collected in results:
            if (own := snapshot.among(collected.group.runs)).runs.size:
                rows = np.searchsorted(collected.group.runs, own.runs)
                collected.restore_records(rows, own)
                collected.finish(rows, own)
    return sorted(unfinished, key=lambda snapshot: -snapshot.next_step)


def _jobs(group: Group, to_do: np.ndarray, unfinished: list[Snapshot], width: int) -> Iterator[Job]:
    """Saved runs go on in batches of the present width, whatever they were saved in."""
    for snapshot in unfinished:
        saved_rows = np.searchsorted(group.runs, snapshot.among(group.runs).runs)
        for rows in group.split(saved_rows[to_do[saved_rows]], width):
            yield Job(rows, snapshot.among(group.runs[rows]))
        to_do[saved_rows] = False
    for rows in group.split(np.flatnonzero(to_do), width):
        yield Job(rows, None)


def run_groups(
    grid: Grid,
    groups: list[Group],
    recording: Recording,
    folder: Path | None,
    choice: ExecutorChoice,
    progress: bool,
) -> list[GroupResults]:
    from tqdm.auto import tqdm

    results = [GroupResults(group, recording) for group in groups]
    # Every process must see what was saved before any of them saves more.
    with hosts.together():
        unfinished = [] if folder is None else _restore(results, saved_snapshots(folder, grid), recording.steps)
    to_do = [hosts.own_share(len(each.is_finished)) & ~each.is_finished for each in results]
    n_steps, hidden = recording.steps * sum(int(x.sum()) for x in to_do), not (progress and hosts.is_leader())
    with hosts.together(), tqdm(total=n_steps, unit=" steps", unit_scale=True, delay=0.5, disable=hidden) as bar:
        for group, collected, own in zip(groups, results, to_do, strict=True):
            if not own.any():
                continue
            layout = choice.choose_layout(group, recording.steps)
            while True:
                engine = Engine(collected, recording, layout, folder, bar.update)
                try:
                    engine.run(_jobs(group, own & ~collected.is_finished, unfinished, layout.filled), choice.workers)
                    break
                except UnsupportedError as error:
                    layout = choice.choose_layout(group, recording.steps, error)
                except Exception as error:
                    if layout.width <= max(1, layout.run_multiple) or not (
                        isinstance(error, TooWide | MemoryError) or memory.ran_out(error)
                    ):
                        raise
                    layout = layout.shrunk(getattr(error, "excess", 1))
                gc.collect()  # the error's frames hold the batch that was too wide
                bar.update(-engine.unfinished_steps)
    for collected, own in zip(results, to_do, strict=True):
        hosts.gather(collected.arrays.values(), own)
    return results
