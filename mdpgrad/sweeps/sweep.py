"""`sweep`: `optimize` over a grid of settings."""

import contextlib
import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from mdpgrad.backend import imports, machine
from mdpgrad.backend.errors import InputError
from mdpgrad.backend.memory import require_memory
from mdpgrad.backend.types import Criterion, Numbers, PyTree, Solver
from mdpgrad.driver import settings
from mdpgrad.driver.vary import Vary
from mdpgrad.gradients.utility import Utility
from mdpgrad.io.atomic import check_writable, unused_name
from mdpgrad.io.netcdf import provenance, save_results
from mdpgrad.methods import Method
from mdpgrad.model.checks import as_count
from mdpgrad.policies import Policy
from mdpgrad.sweeps import hosts
from mdpgrad.sweeps.dataset import dataset
from mdpgrad.sweeps.executors import ExecutorChoice, ExecutorName
from mdpgrad.sweeps.grid import MEMORY_ADVICE, Grid
from mdpgrad.sweeps.groups import groups_of
from mdpgrad.sweeps.identity import Identity
from mdpgrad.sweeps.jobs import run_groups
from mdpgrad.sweeps.manifest import claimed
from mdpgrad.sweeps.replay import verify_checkpoint
from mdpgrad.sweeps.results import GroupResults, result_bytes
from mdpgrad.sweeps.sizing import workers_for
from mdpgrad.sweeps.sources import ModelSource

if TYPE_CHECKING:
    import xarray


def sweep(
    mdp: ModelSource | Mapping[str, ModelSource] | Vary,
    *,
    steps: int,
    method: Method | Mapping[str, Method] | Vary = settings.DEFAULT_METHOD,
    seed: Numbers = 0,
    gamma: Numbers = None,
    barrier: Numbers = 0,
    entropy: Numbers = 0,
    step_size: Numbers = None,
    init: PyTree = None,
    record_every: settings.RecordEvery = None,
    record: Mapping[str, settings.Rule] | None = None,
    stop: settings.Stop | Vary = None,
    policy: Policy | Vary | None = None,
    mu: Numbers = None,
    utility: Utility | Vary | None = None,
    criterion: Criterion | Vary = "discounted",
    solver: Solver | Vary = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    devices: Sequence[jax.Device] | None = None,
    batch_size: int | None = None,
    executor: ExecutorName = "auto",
    progress: bool = True,
) -> "xarray.Dataset":
    """Run `optimize` for every combination of settings, vectorised, on all devices and processes.

    Each of `seed`, `gamma`, `barrier`, `entropy` and `step_size` that is a sequence becomes a dimension, and
    `vary` makes dimensions of any argument of `optimize` but `steps`, `record` and `record_every`.
    The arguments that are not listed here are those of `optimize`.

    Args:
        mdp: a model; a function from `model_key(seed)` to a model, for one model per seed; or a dict of
            those, which gives the dimension `model`.
        method: a method, or a dict of them, which gives the dimension `algorithm`.
        gamma: replaces the model's discount.
        checkpoint: a folder in which progress is kept. The same call goes on from where it was cut off, and
            one with more seeds or steps computes only what is new.
        out: a NetCDF file for the results. It is checked before the work starts.
        overwrite: let `out` replace an existing file.
        devices: the devices of this process to use; by default all of JAX's default kind, or the one that
            `jax.default_device` names.
        batch_size: runs per batch; by default it follows the CPU's caches or the GPU's free memory. A batch
            that does not fit is halved.
        executor: "fused" compiles each run's whole loop into one kernel, and "xla" leaves the batch to XLA. By default
            small runs on a CPU are fused. The attributes `executor` and `executor_reason` say which ran and why.
        progress: show a progress bar on standard error once the sweep has run for half a second.

    Returns:
        A Dataset with `value`, `gap`, `objective` and `gradient_norm` along `step`, the final `params`,
        and a `status` for each run: "ok", "diverged" or "unconverged". A failed run spoils no other.
        With `stop` it also has `stopped` and `stopped_at`.

    Examples:
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> mg.sweep(bandit, steps=5, step_size=[0.1, 1], seed=range(3)).gap.dims
        ('seed', 'step_size', 'step')
    """
    with contextlib.ExitStack() as stack:
        with hosts.together():
            devices = _checked_devices(devices)
            if not machine.is_usual(devices[0]) or not machine.is_usual():
                stack.enter_context(jax.default_device(devices[0]))  # kernels and layouts are chosen for it
            if out is not None and hosts.is_leader():
                check_writable(Path(out).expanduser(), overwrite)
            recording = settings.checked_recording(steps, record_every)
            given = {"mdp": mdp, "method": method, "policy": policy, "init": init, "mu": mu, "utility": utility}
            given |= {"criterion": criterion, "solver": solver, "record": settings.checked_record(record)}
            given |= {"stop": stop if isinstance(stop, Vary) else settings.checked_stop(stop)}
            grid = Grid(**given, seed=seed, gamma=gamma, barrier=barrier, entropy=entropy, step_size=step_size)
            groups = groups_of(grid, recording.steps)
            # Joining groups or filling in the records after a stop copies the results, and so does writing them.
            copy_count = 1 + bool(groups[1:] or stop) + (out is not None)
            size = copy_count * sum(result_bytes(group, recording) for group in groups)
            require_memory(size, "the results", MEMORY_ADVICE)
            batch_size = None if batch_size is None else as_count("batch_size", batch_size)
            if "rbg" in jax.default_prng_impl.value:
                batch_size = 1  # under `vmap`, these generators draw every run's numbers from the first run's key
            choice = ExecutorChoice(executor, workers := workers_for(devices), batch_size)
            imports.expect("xarray")
            identity = Identity(grid, groups, recording)
            folder = None if checkpoint is None else Path(checkpoint).expanduser()
            is_compared = folder is not None or jax.process_count() > 1
            texts, code, _ = identity.compute_fingerprint() if is_compared else (identity.settings, {}, [])
        hosts.require_same_everywhere({name: text + code.get(name, "") for name, text in texts.items()})
        if folder is not None:
            verify = functools.partial(verify_checkpoint, folder, groups, workers, batch_size)
            stack.enter_context(claimed(folder, identity, verify))
        results = run_groups(grid, groups, recording, folder, choice, progress)
    # A process that exits gives the others only minutes to follow.
    with hosts.together():
        runs = dataset(grid, results)
        runs.attrs = provenance(texts, devices) | choice.describe()
        if failed := int((runs.status.values != "ok").sum()):
            message = f"{failed} of {runs.status.size} runs did not stay finite; see the variable status"
            warnings.warn(message + _cause(results), RuntimeWarning, stacklevel=2)
        if out is not None and hosts.is_leader():
            _write(runs, Path(out).expanduser(), overwrite)
    return runs


def _cause(results: list[GroupResults]) -> str:
    """Where no run of a model had a finite first record, the model is at fault, and not the steps."""
    for each in results:
        value, gap = (each.arrays[f"records.{name}"][:, 0] for name in ("value", "gap"))
        if each.group.models.is_shared and not np.isfinite(value + gap).any():
            return f". At the first step, {each.group.first.failed_start(value[0])}"
    return ""


def _checked_devices(devices: Sequence[jax.Device] | None) -> list[jax.Device]:
    if devices is None:
        chosen = jax.default_device.value
        return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=machine.platform())
    is_list = isinstance(devices, Sequence) and devices and isinstance(devices[0], jax.Device)
    local = jax.local_devices(backend=devices[0].platform if is_list else None)
    if not is_list or any(device not in local for device in devices):
        raise InputError(f"devices must be a non-empty list of this process's devices of one kind, such as {local}")
    return list(devices)


def _write(runs: "xarray.Dataset", path: Path, overwrite: bool) -> None:
    """Finished work is kept, whatever happened to the path while the sweep ran."""
    if not overwrite and path.exists():
        path = unused_name(path)
        warnings.warn(f"a file appeared at out during the sweep; writing {path}", RuntimeWarning, stacklevel=3)
    try:
        save_results(runs, path, overwrite=overwrite)
    except Exception as error:
        error.add_note("The sweep's Dataset is this error's attribute `runs`.")
        error.runs = runs  # type: ignore[attr-defined]
        raise
