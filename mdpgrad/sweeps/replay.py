"""Verifying that a checkpoint belongs to this sweep by computing every saved run again."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.traces import traces_in
from mdpgrad.driver.recording import Recording
from mdpgrad.methods.line_search import LineSearch
from mdpgrad.sweeps.checkpoint import saved_snapshots
from mdpgrad.sweeps.engine import Engine, Job
from mdpgrad.sweeps.format_1 import is_format_1
from mdpgrad.sweeps.groups import Group
from mdpgrad.sweeps.manifest import read_recording
from mdpgrad.sweeps.results import GroupResults
from mdpgrad.sweeps.snapshots import Snapshot

#: For each size of float in bytes, the relative perturbation at each record in units of eps. It exceeds the rounding
#: of another batch size or library version, and stays far below the tolerance.
_PERTURBATION_ULPS = {8: 1024, 4: 8}
#: A difference is rounding if it is at most this many times the effect of the perturbation up to a few records later.
_SENSITIVITY_MARGIN, _LOOKAHEAD_SLOTS = 16, 2

type _Replay = Callable[[Snapshot | None, int], Snapshot]


class _Difference(NamedTuple):
    """Between two versions of one array of some runs."""

    #: `[runs, slots]`, or `[runs, 1]` for the state: the largest absolute difference, or inf if only one is finite.
    distance: np.ndarray
    #: `[runs, 1]`: each run's largest finite element, and the tolerance for it, which is 0 for integers.
    scale: np.ndarray
    tolerance: np.ndarray

    @property
    def is_within_tolerance(self) -> np.ndarray:
        return self.distance <= self.tolerance


def _compute_difference(name: str, expected: Snapshot, actual: Snapshot, recording: Recording) -> _Difference:
    """A record that either run has not written counts as equal."""
    dtype, is_record = actual.arrays[name].dtype, name.startswith("records.")
    x, y = (
        each.array(name, dtype)[:, None] if not is_record else each.array(name, dtype) for each in (expected, actual)
    )
    slot_count, axes = min(x.shape[1], y.shape[1]), tuple(range(2, y.ndim))
    distance = np.zeros((len(y), recording.n_records if is_record else 1))
    if x.shape[2:] != y.shape[2:]:
        return _Difference(distance + np.inf, *np.zeros((2, len(y), 1)))
    x, y = x[:, :slot_count], y[:, :slot_count]
    is_equal, x, y = (x == y) | ((x != x) & (y != y)), x.astype(complex), y.astype(complex)
    with np.errstate(invalid="ignore", over="ignore"):
        elements = np.where(is_equal, 0, np.where(np.isfinite(x - y) & (x != y), abs(x - y), np.inf))
    distance[:, :slot_count] = elements.max(axes, initial=0)
    if is_record:
        last_step = np.minimum(*(each.array("step.0", np.dtype(int)) for each in (expected, actual))) - 1
        distance[recording.recorded_steps() > last_step[:, None]] = 0
    scale = abs(x).max((1, *axes), initial=0, where=np.isfinite(x))[:, None]
    return _Difference(
        distance, scale, scale * (float(jnp.finfo(dtype).eps) ** 0.4 if jnp.issubdtype(dtype, jnp.inexact) else 0)
    )


def _replay_perturbed(replay: _Replay, recording: Recording, end: int) -> Snapshot:
    """Return the runs before step `end`, with their parameters perturbed at every record."""
    generator, snapshot = np.random.default_rng(0), None
    for step in recording.recorded_steps().tolist():
        if step + 1 >= end:
            break
        snapshot = replay(snapshot, step + 1)
        is_active = ~snapshot.arrays["stopped.0"]
        for name, x in snapshot.arrays.items():
            if name.startswith("params.") and x.dtype.kind == "f":
                noise = (generator.normal(size=x.shape).T * is_active).T * _PERTURBATION_ULPS.get(x.itemsize, 1)
                snapshot.arrays[name] = (x * (1 + np.finfo(x.dtype).eps * noise)).astype(x.dtype)
    return replay(snapshot, end)


def _accumulate_with_lookahead(x: np.ndarray) -> np.ndarray:
    """Return the running maximum along the slots, as it is `_LOOKAHEAD_SLOTS` later."""
    return np.maximum.accumulate(x, 1)[:, np.minimum(np.arange(x.shape[1]) + _LOOKAHEAD_SLOTS, x.shape[1] - 1)]


def _verify_batch(group: Group, saved: Snapshot, recording: Recording, replay: _Replay) -> tuple[bool, bool]:
    """Return whether rounding can explain every difference, and whether a run agrees beyond its first record."""
    run, replayed = group.first, replay(None, saved.next_step)
    has_line_search = isinstance(run.step_rule, LineSearch)
    # A line search's state shows in its next trial, and format 1 stored a state from after the last step.
    state_prefixes = () if has_line_search or is_format_1(saved) else ("method_state.",)
    prefixes = ("records.", "params.", "step.", "stopped.", *state_prefixes)
    names = [name for name in replayed.arrays if name.startswith(prefixes) and name != "records.step_taken"]
    differences = {name: _compute_difference(name, saved, replayed, recording) for name in names}
    matches = {name: x.is_within_tolerance for name, x in differences.items()}
    if all(x.all() for x in matches.values()):
        return True, True
    if is_format_1(saved) and (has_line_search or not traces_in((run.step_rule, run.problem))):
        # The built-in methods of that release took other steps, so a run counts only while its objective agrees.
        is_excused = ~np.logical_and.accumulate(matches["records.objective"] & matches["records.gradient_norm"], 1)
        is_running = ~saved.array("stopped.0", np.dtype(bool)) & ~replayed.arrays["stopped.0"]
        is_excused[:, 0], is_state_excused, is_comparable = False, is_excused[:, -1] | is_running, True
    else:
        perturbed = _replay_perturbed(replay, recording, saved.next_step)
        sensitivities = {name: _compute_difference(name, replayed, perturbed, recording) for name in names}
        value, objective = sensitivities["records.value"], sensitivities["records.objective"]
        # A record that is 0 up to rounding has no scale of its own, and its rounding is as large as in any other run.
        rounding = _PERTURBATION_ULPS[8] * np.finfo(replayed.arrays["records.value"].dtype).eps * value.scale
        for name, (distance, _, _) in sensitivities.items():
            allowed = np.maximum(_accumulate_with_lookahead(distance), np.minimum(rounding, distance.max()))
            matches[name] |= differences[name].distance <= _SENSITIVITY_MARGIN * allowed
        # A run is chaotic once the perturbation changes its value or its objective by a few percent.
        is_chaotic = np.any([_SENSITIVITY_MARGIN * x.distance > x.scale for x in (value, objective)], 0)
        is_excused = np.logical_or.accumulate(is_chaotic, 1)
        is_state_excused = is_excused[:, -1] | (sensitivities["step.0"].distance[:, 0] > 0)
        agrees_at_second_record = differences["records.objective"].is_within_tolerance[:, :2].all(1)
        has_second_record = replayed.arrays["step.0"] > min(recording.step_of(1), recording.steps)
        first_params = differences["params.0"].is_within_tolerance[:, 0]
        is_comparable = bool(np.where(has_second_record, agrees_at_second_record, first_params).any())
    excused = (is_excused if name.startswith("records.") else is_state_excused[:, None] for name in names)
    return all((x | y).all() for x, y in zip(matches.values(), excused, strict=True)), is_comparable


def verify_checkpoint(
    directory: Path,
    groups: list[Group],
    workers: list[jax.Device],
    batch_size: int | None,
    unverified_arguments: list[str],
) -> None:
    """Raise `InputError` unless the saved runs are those that this sweep computes.

    "dtype" among `unverified_arguments` is read from the saved arrays. Any other name takes a replay.
    """
    code_arguments = " or ".join(name for name in unverified_arguments if name != "dtype")
    prefix = f"{directory} is the checkpoint of another sweep"
    has_agreeing_run: dict[Group, bool] = {}

    @functools.cache
    def create_engine(group: Group, steps: int) -> Engine:
        recording, layout = read_recording(directory, steps), group.choose_layout(steps, workers, batch_size)
        return Engine(GroupResults(group, recording), recording, layout, None, lambda _: None)

    def replay(engine: Engine, rows: np.ndarray, start: Snapshot | None, end: int) -> Snapshot:
        return engine.compute_snapshot(Job(rows, start, end), workers[0])

    for snapshot in saved_snapshots(directory, groups[0].grid):
        for group in groups:
            rows, dtype = np.searchsorted(group.runs, snapshot.among(group.runs).runs), group.models.first.dtype
            if rows.size and (saved_dtype := snapshot.array("records.value", dtype).dtype) != dtype:
                raise InputError(f"{prefix}: dtype was {saved_dtype}, now {dtype}")
            if not rows.size or not code_arguments:
                continue
            engine = create_engine(group, snapshot.steps)
            for batch in group.split(rows, engine.layout.filled):
                saved = snapshot.among(group.runs[batch])
                is_consistent, agrees = _verify_batch(
                    group, saved, engine.recording, functools.partial(replay, engine, batch)
                )
                if not is_consistent:
                    raise InputError(f"{prefix}: its saved steps differ, so {code_arguments} was other code")
                has_agreeing_run[group] = agrees or has_agreeing_run.get(group, False)
    if not all(has_agreeing_run.values()):
        raise InputError(
            f"cannot verify that {directory} was saved with the current {code_arguments}: every run is chaotic and "
            "differs by its second record; use the library versions and batch_size that saved it, or a new directory"
        )
