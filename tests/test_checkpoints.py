"""Sweeps that are cut off, and results on disk."""

import dataclasses
import errno
import json
import os
import signal
import subprocess
import sys
import time

import filelock
import jax
import numpy as np
import pytest
import xarray
from models import random_mdp

import mdpgrad as mg
from mdpgrad.sweeps import engine

MDP = random_mdp(0, 4, 3)
SWEEP = {
    "steps": 300,
    "seed": range(10),
    "barrier": [0, 0.1],
    "record_every": 3,
    "batch_size": 8,
    "progress": False,
}


ENDS_IN_STATE_1 = {"transitions": np.array([[[0, 1.0]], [[0, 0]]]), "ending": [[0], [1]]}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def chunks(observe_executors):
    """The spans of steps that are computed."""
    spans = []
    observe_executors("advance", lambda *x: spans.append(x[-1]))
    return spans


def fill_the_disk_after(saves, monkeypatch):
    left, savez = iter(range(saves)), np.savez

    def limited(path, **arrays):
        if next(left, None) is None:
            path.write_bytes(b"PK half a file")
            raise OSError(errno.ENOSPC, "No space left on device")
        savez(path, **arrays)

    monkeypatch.setattr(np, "savez", limited)
    monkeypatch.setattr(engine, "_SAVING_SHARE", 1)


@pytest.mark.parametrize(
    "options", [{}, {"step_size": 0.5, "solver": "iterative"}, {"stop": mg.stopping.GapBelow(1e-3)}], ids=str
)
def test_a_sweep_goes_on_after_a_full_disk(options, tmp_path, monkeypatch, chunks):
    unbroken = mg.sweep(MDP, **SWEEP, **options)
    with monkeypatch.context() as patch:
        fill_the_disk_after(3, patch)
        with pytest.raises(OSError, match=r"No space left.*the same call goes on"):
            mg.sweep(MDP, **SWEEP, **options, checkpoint=tmp_path)
    chunks.clear()
    xarray.testing.assert_equal(mg.sweep(MDP, **SWEEP, **options, checkpoint=tmp_path), unbroken)
    assert sum(start == 0 for start, _ in chunks) < 3
    chunks.clear()
    xarray.testing.assert_equal(mg.sweep(MDP, **SWEEP, **options, checkpoint=tmp_path), unbroken)
    assert not chunks


def test_a_sweep_goes_on_with_another_batch_size(tmp_path, monkeypatch, observe_executors):
    with monkeypatch.context() as patch:
        fill_the_disk_after(3, patch)
        with pytest.raises(OSError, match="No space"):
            mg.sweep(MDP, **SWEEP, checkpoint=tmp_path)
    seen = []
    observe_executors("advance", lambda *x: seen.append((x[1].params.shape[-1], x[-1][0])))
    resumed = mg.sweep(MDP, **SWEEP | {"batch_size": 1}, checkpoint=tmp_path, executor="xla")
    assert {width for width, _ in seen} == {1}
    assert sum(start == 0 for _, start in seen) <= 12
    xarray.testing.assert_equal(mg.sweep(MDP, **SWEEP, checkpoint=tmp_path), resumed)
    np.testing.assert_allclose(resumed.objective, mg.sweep(MDP, **SWEEP).objective, rtol=1e-10)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_one_long_run_goes_on_after_its_process_is_killed(how, tmp_path, chunks):
    steps, folder = 3_000_000, tmp_path / "progress"
    line = f"sweep garnet:3,2,2 --steps {steps} --seeds 1 --step-size 0.001 --checkpoint {folder}"
    # A background job inherits an ignored SIGINT.
    program = "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    program += "runpy.run_module('mdpgrad', run_name='__main__')"
    with subprocess.Popen(
        [sys.executable, "-c", program, *line.split()], cwd=tmp_path, stderr=subprocess.PIPE
    ) as process:
        while process.poll() is None and not list(folder.glob("*.npz")):
            time.sleep(0.005)
        process.send_signal(how)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode != 0

    mdp = mg.envs.garnet(mg.model_key(0), 3, 2, 2, gamma=0.99)
    options = {"steps": steps, "seed": [0], "gamma": 0.99, "step_size": 0.001, "progress": False}
    resumed = mg.sweep(mdp, **options, checkpoint=folder)
    assert 0 < chunks[0][0] < steps
    xarray.testing.assert_equal(resumed, mg.sweep(mdp, **options))


def recorder(scale):
    return {"scaled": lambda point: scale * point.gap}


def test_a_checkpoint_of_another_sweep_is_refused_and_left_alone(tmp_path):
    options = SWEEP | {"steps": 3, "record": recorder(1.0), "checkpoint": tmp_path}
    mg.sweep(MDP, **options)
    before = contents(tmp_path)
    for name, change in {
        "record_every": {"record_every": 1},
        "seed": {"seed": range(1, 11)},
        "barrier": {"barrier": [0, 0.2]},
        "step_size": {"step_size": 0.1},
        "gamma": {"gamma": 0.5},
        "mu": {"mu": "uniform"},
        "init": {"init": "uniform"},
        "policy": {"policy": mg.policies.Direct()},
        "record": {"record": recorder(2.0)},
        "model": {"mdp": MDP.replace(rewards=MDP.rewards.at[2, 1].add(1e-12))},
    }.items():
        with pytest.raises(mg.InputError, match=f"another sweep: {name} was"):
            mg.sweep(**{"mdp": MDP} | options | change)
    assert contents(tmp_path) == before
    mg.sweep(MDP, **options | {"record": recorder(1.0)})


def test_what_is_not_a_whole_checkpoint_is_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("important")
    for path in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(mg.InputError, match="is not a checkpoint"):
            mg.sweep(MDP, **SWEEP, checkpoint=path)
    assert contents(tmp_path) == {"thesis.tex": b"important"}
    mg.sweep(MDP, **SWEEP, checkpoint=tmp_path / "new")
    assert len(list(tmp_path.glob("new/*.npz"))) == 3
    os.truncate(next(tmp_path.glob("new/*.npz")), 100)
    with pytest.raises(mg.InputError, match="npz is damaged"):
        mg.sweep(MDP, **SWEEP, checkpoint=tmp_path / "new")
    manifest = tmp_path / "new" / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"300"', '"301"'))
    with pytest.raises(mg.InputError, match="json is damaged"):
        mg.sweep(MDP, **SWEEP, checkpoint=tmp_path / "new")


def test_two_sweeps_cannot_share_a_checkpoint(tmp_path, monkeypatch):
    refusals, run = [], engine.Engine.run

    def start_another(*arguments):
        with pytest.raises(mg.InputError, match="another sweep is using") as refusal:
            mg.sweep(MDP, **SWEEP, checkpoint=tmp_path)
        refusals.append(refusal)
        run(*arguments)

    monkeypatch.setattr(engine.Engine, "run", start_another)
    mg.sweep(MDP, **SWEEP, checkpoint=tmp_path)
    assert len(refusals) == 1
    filelock.FileLock(tmp_path / "lock", timeout=0).acquire()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, 524])
def test_a_killed_job_goes_on_where_the_file_system_has_no_locks(tmp_path, monkeypatch, chunks, code):
    def refuse(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr("fcntl.flock", refuse)
    left_behind, run = {}, engine.Engine.run
    monkeypatch.setattr(engine.Engine, "run", lambda *x: run(*x) or left_behind.update(contents(tmp_path)))
    runs = mg.sweep(MDP, **SWEEP, checkpoint=tmp_path)
    for name, content in (left_behind | {"lock": b"123\nanother-node\n"}).items():
        (tmp_path / name).write_bytes(content)
    chunks.clear()
    resumed = mg.sweep(MDP, **SWEEP, checkpoint=tmp_path)
    assert resumed.executor == "none"
    xarray.testing.assert_identical(
        resumed.assign_attrs(executor=runs.executor, executor_reason=runs.executor_reason), runs
    )
    assert not chunks


def test_results_round_trip_with_their_provenance(tmp_path, chunks):
    path = tmp_path / "runs.nc"
    runs = mg.sweep({"first": MDP}, **SWEEP, stop=mg.stopping.GapBelow(1e-3), out=path)
    for loaded in (mg.load_results(path), xarray.load_dataset(path)):
        xarray.testing.assert_identical(loaded, runs)
    assert json.loads(runs.settings)["barrier"] == "[0.0, 0.1]"
    assert (runs.mdpgrad_version, runs.mdpgrad_format_version) == (mg.__version__, 1)
    assert runs.device and runs.jax_version

    chunks.clear()
    before = path.read_bytes()
    for target, message in ((path, "exists"), (tmp_path / "missing" / "runs.nc", "cannot write")):
        with pytest.raises(mg.InputError, match=message):
            mg.sweep(MDP, **SWEEP, out=target)
        with pytest.raises(mg.InputError, match=message):
            mg.save_results(runs, target)
    assert (path.read_bytes(), chunks) == (before, [])

    mg.save_results(runs.isel(seed=0), path, overwrite=True)
    assert "seed" not in mg.load_results(path).dims
    runs.assign_attrs(mdpgrad_format_version=2).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(mg.InputError, match="upgrade mdpgrad"):
        mg.load_results(path)
    path.write_bytes(before[:1000])
    with pytest.raises(mg.InputError, match="not a whole NetCDF file"):
        mg.load_results(path)


@pytest.mark.parametrize("options", [{"seed": range(10**12)}, {"seed": range(10**5), "steps": 10**8}])
def test_results_that_cannot_fit_are_refused_before_any_work(options, chunks):
    with pytest.raises(mg.InputError, match=r"would take .* GB.*raise record_every"):
        mg.sweep(MDP, **SWEEP | options)
    assert not chunks


def test_a_checkpoint_notices_an_edited_method(tmp_path):
    def method(sign):
        @dataclasses.dataclass(frozen=True)
        class Mine(mg.methods.Method):
            def step(self, point, state):
                return point.params + sign * point.gradient, state

        return Mine()

    options = {"steps": 1, "step_size": 1, "checkpoint": tmp_path}
    xarray.testing.assert_equal(*(mg.sweep(MDP, method=method(-1), **options) for _ in range(2)))
    with pytest.raises(mg.InputError, match="method was"):
        mg.sweep(MDP, method=method(1), **options)


def test_checkpoint_covers_dtype_and_terminal_states(tmp_path):
    transitions, options = np.array([[[0, 1.0]], [[0, 1]]]), {"steps": 1, "step_size": 1, "checkpoint": tmp_path}
    mg.sweep(mg.MDP.from_arrays(transitions, [1, 1], gamma=0.5, terminal=[1]), **options)
    with pytest.raises(mg.InputError, match="dtype was float64, now float32"):
        mg.sweep(mg.MDP.from_arrays(transitions, [1, 1], gamma=0.5, terminal=[1], dtype="float32"), **options)
    with pytest.raises(mg.InputError, match="another sweep: terminal was"):
        mg.sweep(mg.MDP.from_arrays(transitions, [[1], [0]], gamma=0.5).replace(**ENDS_IN_STATE_1), **options)


def test_checkpoint_covers_operator_of_every_seed(tmp_path):
    def run_sweep(seed_count, edited_seed):
        def build_model(key):
            successors = np.roll(np.arange(3), 2 if key == mg.model_key(edited_seed) else 1)
            return mg.MDP.from_operator(lambda v: v[successors, None], np.eye(3, 1), gamma=0.5)

        return mg.sweep(build_model, steps=1, step_size=1, seed=range(seed_count), checkpoint=tmp_path)

    run_sweep(2, edited_seed=9)
    run_sweep(3, edited_seed=9)
    with pytest.raises(mg.InputError, match="another sweep: model was other code"):
        run_sweep(3, edited_seed=2)


def test_replay_verifies_every_run_at_its_own_scale(tmp_path):
    def run_sweep(last_value):
        def record_on_host(point):
            compute = lambda seed: np.select([seed == 0, seed == 39], [1e30, last_value], 1.0)  # noqa: E731
            return jax.pure_callback(compute, point.gap, point.seed, vmap_method="expand_dims")

        options = {"steps": 2, "step_size": 0.1, "seed": range(40), "batch_size": 40, "checkpoint": tmp_path}
        return mg.sweep(MDP, record={"from_host": record_on_host}, **options)

    xarray.testing.assert_equal(run_sweep(1.0), run_sweep(1.0))
    with pytest.raises(mg.InputError, match="saved steps differ, so record was other code"):
        run_sweep(1.001)


def test_replay_verifies_state_that_has_not_yet_changed_parameters(tmp_path, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Averaging(mg.methods.Method):
        def init(self, params):
            return 0 * params

        def step(self, point, total):
            return point.moved(point.gradient, 0.1), total + weight * point.params

    weight = 1.0
    mg.sweep(MDP, steps=6, record_every=6, method=Averaging(), checkpoint=tmp_path)
    monkeypatch.setattr("mdpgrad.sweeps.manifest._describe_libraries", lambda: "newer")
    # A shorter sweep has other recorded steps than the saved runs.
    mg.sweep(MDP, steps=3, record_every=3, method=Averaging(), checkpoint=tmp_path)
    monkeypatch.setattr("mdpgrad.sweeps.manifest._describe_libraries", lambda: "newest")
    weight = 2.0
    with pytest.raises(mg.InputError, match="saved steps differ, so method was other code"):
        mg.sweep(MDP, steps=6, record_every=6, method=Averaging(), checkpoint=tmp_path)


def test_replay_rejects_checkpoint_in_which_no_step_can_be_verified(tmp_path, monkeypatch):
    options = {"steps": 400, "record_every": 400, "barrier": 0.5, "checkpoint": tmp_path}
    mg.sweep(random_mdp(0, 3, 2), step_size=lambda step: 30.0, **options)
    monkeypatch.setattr("mdpgrad.sweeps.manifest._describe_libraries", lambda: "newer")
    with pytest.raises(mg.InputError, match=r"cannot verify .* step_size: every run is chaotic"):
        mg.sweep(random_mdp(0, 3, 2), step_size=lambda step: 31.0, **options)


def test_replay_rejects_late_edit_in_float32(tmp_path, monkeypatch):
    def run_sweep(late_step_size):
        mdp, options = (
            mg.envs.forest(gamma=0.99, dtype="float32"),
            {"steps": 60, "record_every": 1, "checkpoint": tmp_path},
        )
        schedule = lambda step: jax.numpy.where(step < 40, 1e-7, late_step_size)  # noqa: E731
        return mg.sweep(mdp, method=mg.methods.ProjectedGradient(), step_size=schedule, **options)

    run_sweep(1e-7)
    monkeypatch.setattr("mdpgrad.sweeps.manifest._describe_libraries", lambda: "newer")
    with pytest.raises(mg.InputError, match="saved steps differ"):
        run_sweep(1e-3)


def test_replay_accepts_record_that_is_zero_up_to_rounding(tmp_path, monkeypatch):
    options = {"steps": 20, "step_size": 0.1, "seed": range(8), "checkpoint": tmp_path}
    expected = mg.sweep(MDP, record={"total": lambda point: point.gradient.sum()}, batch_size=1, **options)
    monkeypatch.setattr("mdpgrad.sweeps.manifest._describe_libraries", lambda: "newer")
    actual = mg.sweep(MDP, record={"total": lambda point: point.gradient.sum(0).sum()}, batch_size=8, **options)
    xarray.testing.assert_equal(actual, expected)
