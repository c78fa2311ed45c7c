"""Several devices, several processes on loopback, and the limits of a cluster's job."""

import math
import os
import signal
import socket
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest

import mdpgrad as mg
from mdpgrad.backend import cgroups, memory

#: A random model would differ in its last bits between these processes' CPU and the tests' GPU.
SWEEP = "mg.sweep(mg.envs.river_swim(5), steps=20, seed=range(37), step_size=0.5, **{})"


def start(program, *arguments, **variables):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | variables
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def output(process):
    try:
        text = process.communicate(timeout=150)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return text.splitlines()[-1]


def assert_matches_one_device(path):
    runs, expected = mg.load_results(path), eval(SWEEP.format({}))
    for name in ("params", "gap", "objective"):
        np.testing.assert_allclose(runs[name], expected[name], rtol=1e-11, atol=1e-13)
    return runs


def test_four_devices_give_the_same_results(tmp_path):
    program = f"""
        import sys, mdpgrad as mg
        from mdpgrad.sweeps.programs import Programs
        used, advance = set(), Programs.advance
        Programs.advance = lambda self, run, *x: used.update(run.params.devices()) or advance(self, run, *x)
        {SWEEP.format("dict(out=sys.argv[1], batch_size=5, executor='xla')")}
        print(len(used))
    """
    assert output(start(program, tmp_path / "runs.nc", JAX_NUM_CPU_DEVICES="4")) == "4"
    assert assert_matches_one_device(tmp_path / "runs.nc").n_devices == 4


@pytest.fixture
def address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_two_processes_share_a_sweep_and_its_checkpoint_though_out_of_step(tmp_path, address):
    program = f"""
        import math, os, sys, time, jax, mdpgrad as mg, pytest
        from mdpgrad.sweeps import engine, hosts
        address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        jax.devices()

        def late(function):
            return lambda *x, **named: time.sleep(1) or function(*x, **named)

        def in_step(array, gather=hosts.process_allgather):
            began = time.time()
            assert max(map(float, hosts._exchanged(str(began)))) < began + 0.9, "a collective would have to wait"
            return gather(array)

        hosts._POLLING_MILLISECONDS, hosts.process_allgather = 100, in_step
        if rank:
            time.sleep(1)
            engine.Engine.run = late(engine.Engine.run)
        sys.modules["mdpgrad.sweeps.sweep"].save_results = late(mg.save_results)
        with pytest.raises(mg.InputError, match="same call, but barrier differs"):
            {SWEEP.format("dict(barrier=rank)")}
        with pytest.raises(mg.InputError, match="failed on process 0" if rank else "cannot write"):
            {SWEEP.format("dict(out=folder + '/missing/runs.nc')")}
        runs = {SWEEP.format("dict(out=folder + '/runs.nc', checkpoint=folder + '/progress')")}
        assert os.path.exists(folder + "/runs.nc")
        print(math.fsum([*runs.params.values.flat, *runs.gap.values.flat]))
    """
    processes = [start(program, address, rank, tmp_path) for rank in range(2)]
    try:
        totals = [float(output(process)) for process in processes]
    finally:
        for process in processes:
            process.kill()
    runs = assert_matches_one_device(tmp_path / "runs.nc")
    assert totals == [math.fsum([*runs.params.values.flat, *runs.gap.values.flat])] * 2
    saved = [run for path in tmp_path.glob("progress/*.npz") for run in np.load(path)["runs"]]
    assert sorted(saved) == list(range(37))
    np.testing.assert_array_equal(eval(SWEEP.format({"checkpoint": str(tmp_path / "progress")})).gap, runs.gap)


def test_a_distributed_command_obeys_sigterm(tmp_path, address):
    program = """
        import functools, os, signal, sys, time, jax, mdpgrad as mg
        from mdpgrad.cli.commands import main
        own = {"coordinator_bind_address": sys.argv[1], "cluster_detection_method": "deactivate"}
        jax.distributed.initialize = functools.partial(jax.distributed.initialize, sys.argv[1], 1, 0, **own)
        mg.sweep = lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(5) or os._exit(0)
        sys.argv[1:] = ["sweep", "forest", "--distributed", "--out", sys.argv[2]]
        main()
    """
    assert start(program, address, tmp_path / "runs.nc").wait(60) == -signal.SIGTERM


def test_a_distributed_command_without_a_launcher_says_so(command, monkeypatch):
    initialize = jax.distributed.initialize
    monkeypatch.setattr(jax.distributed, "initialize", lambda: initialize(cluster_detection_method="deactivate"))
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)
    code, text = command("sweep forest --distributed")
    assert code == 2 and "cannot join a SLURM or MPI job" in text


def test_a_million_runs_need_little_more_than_their_results():
    program = """
        import resource, sys, mdpgrad as mg, numpy as np
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        mdp, options = mg.envs.garnet(0, 4, 3, 4, gamma=0.9), dict(steps=4, record_every=4, step_size=0.1)
        mg.sweep(mdp, seed=range(10**4), **options)
        before = peak()
        runs = mg.sweep(mdp, seed=range(10**6), **options)
        assert (runs.status == "ok").all() and (runs.gap[:, 1] < runs.gap[:, 0]).all()
        print(peak() - before - runs.nbytes)
    """
    assert int(output(start(program))) < 250e6


@pytest.mark.parametrize("version", [1, 2])
def test_free_memory_follows_the_tightest_cgroup_above_the_job(tmp_path, monkeypatch, version):
    limit, usage, cached = {
        1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        2: ("memory.max", "memory.current", "inactive_file"),
    }[version]
    job = tmp_path / ("memory" if version == 1 else "") / "slurm" / "job_7"
    (job / "step_0").mkdir(parents=True)
    for folder, most in ((job, 300_000_000), (job / "step_0", 2**63 - 4096 if version == 1 else "max")):
        for name, text in ((limit, most), (usage, 200_000_000), ("memory.stat", f"anon 1\n{cached} 50000000")):
            (folder / name).write_text(f"{text}\n")
    (tmp_path / "own").write_text(("5:cpu,cpuacct:/\n4:memory" if version == 1 else "0:") + ":/slurm/job_7/step_0\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "own")
    assert memory.free_on_host() == 150_000_000
    with pytest.raises(mg.InputError, match="the results would take"):
        mg.sweep(mg.envs.forest(), steps=1, seed=range(3 * 10**6))
