"""Collecting a group's results on the host."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mdpgrad.driver.recording import RECORDED, Recording, Records
from mdpgrad.sweeps.groups import Group
from mdpgrad.sweeps.schema import get_stored_leaves
from mdpgrad.sweeps.snapshots import Arrays, Snapshot
from mdpgrad.sweeps.variables import axes_of, leaves_by_name, paths_as_text

STATUSES = np.array(["ok", "diverged", "unconverged"])


class Variable(NamedTuple):
    #: For each axis after the runs.
    labels: dict[str, np.ndarray]
    values: np.ndarray
    attrs: dict[str, str]


def _shapes(group: Group, recording: Recording) -> dict[str, jax.ShapeDtypeStruct]:
    """What is kept of one run."""
    records = {
        f"records.{name}": x.update(shape=(recording.n_records, *x.shape)) for name, x in group.records_like.items()
    }
    return records | get_stored_leaves(group.state_like._replace(method_state=(), recent=(), step_taken=None))


def result_bytes(group: Group, recording: Recording) -> int:
    return len(group.runs) * (
        sum(x.size * x.dtype.itemsize for x in _shapes(group, recording).values()) + STATUSES.itemsize
    )


def _as_index(rows: np.ndarray) -> np.ndarray | slice:
    """A slice where that is the same, since it copies many times faster."""
    return slice(rows[0], rows[-1] + 1) if rows.size and (np.diff(rows) == 1).all() else rows


class GroupResults:
    """The records and the final state of a group's runs, by row."""

    def __init__(self, group: Group, recording: Recording) -> None:
        self.group, self._recording, size = group, recording, len(group.runs)
        # In memory the runs come last, as in a batch. Transposing a wide one would take longer than its steps.
        shapes = _shapes(group, recording).items()
        self.arrays = {name: np.moveaxis(np.zeros((*x.shape, size), x.dtype), -1, 0) for name, x in shapes}
        self.is_finished = np.zeros(size, bool)

    def add_records(self, rows: np.ndarray, slots: slice, records: Records, going: np.ndarray) -> None:
        """A run that was no longer `going` in this chunk keeps its last record, which may share the first slot."""
        targets, sources = _as_index(rows[going]), _as_index(np.flatnonzero(going))
        for name, series in leaves_by_name(records).items():
            new = np.moveaxis(np.asarray(series)[: slots.stop - slots.start], -1, 0)
            self.arrays[f"records.{name}"][targets, slots] = new[sources]

    def records_of(self, rows: np.ndarray, n_slots: int) -> Arrays:
        return {name: series[rows, :n_slots] for name, series in self.arrays.items() if name.startswith("records.")}

    def restore_records(self, rows: np.ndarray, snapshot: Snapshot) -> None:
        for name in self.records_of(rows, 0):
            series = snapshot.array(name, self.arrays[name].dtype)
            self.arrays[name][rows, : series.shape[1]] = series[:, : self._recording.n_records]

    def finish(self, rows: np.ndarray, snapshot: Snapshot) -> None:
        index = _as_index(rows)
        for name, target in self.arrays.items():
            if not name.startswith("records."):
                target[index] = snapshot.array(name, target.dtype)
        self.is_finished[rows] = True

    def variables(self, record_dims: dict[str, tuple[str, ...]], may_stop: bool) -> dict[str, Variable]:
        group, recording, arrays, labels = self.group, self._recording, self.arrays, self.group.models.first.labels
        last_step, variables = arrays["step.0"] - 1, {}

        def add(name: str, values: np.ndarray, dims: tuple[str, ...] = (), **attrs: str) -> None:
            own = {dim: labels.coordinate(dim, length) for dim, length in zip(dims, values.shape[1:], strict=True)}
            own |= {"step": recording.recorded_steps()} if "step" in own else {}
            # NetCDF has no floats of two bytes.
            is_short = jnp.issubdtype(values.dtype, jnp.floating) and values.itemsize < 4
            variables[name] = Variable(own, values.astype(np.float32) if is_short else values, attrs)

        for name in dict.fromkeys((*RECORDED, *group.records_like)):
            series, dims = arrays[f"records.{name}"], axes_of(name, record_dims[name], group.records_like[name].ndim)
            add(name, recording.held(series, last_step) if group.first.stop else series, ("step", *dims))
        params, finite = group.state_like.params, np.ones(len(group.runs), bool)
        paths = paths_as_text(params)
        for i, (name, like) in enumerate(leaves_by_name({"params": params}).items()):
            dims = axes_of(name, group.settings[0].policy.params_dims, like.ndim)
            add(name, arrays[f"params.{i}"], dims, leaf=name, path=paths[i])
        for name, variable in variables.items():
            if name in RECORDED or variable.attrs:
                finite &= np.isfinite(variable.values).all(tuple(range(1, variable.values.ndim)))
        if labels.minimize:
            add("cost", 0 - variables["value"].values, ("step",))
        add("status", STATUSES[np.where(arrays["unconverged.0"], 2, np.where(finite, 0, 1))])
        if may_stop:
            add("stopped", arrays["stopped.0"])
            add("stopped_at", last_step)
        return variables
