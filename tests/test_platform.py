"""Limits and failures of the operating system, XLA and job launchers."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import mdpgrad as mg
from mdpgrad.backend import cgroups, machine, memory


def run_script(script, directory, *environment):
    subprocess.run(["env", *environment, sys.executable, "-c", f"if True:{script}"], cwd=directory, check=True)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/job/step", {"job/step/cpu.max": "max 100000"}, 64),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/job",
            {"cpu/job/cpu.cfs_quota_us": "50000", "cpu/job/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("2:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_core_count_follows_cgroup_quota(membership, files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_read_core_quotas", machine._read_core_quotas.__wrapped__)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.cpu_cores() == expected


def test_allocation_failure_in_earlier_program_is_detected():
    assert memory.ran_out(jax.errors.JaxRuntimeError("INTERNAL: Error dispatching computation: Out of memory"))
    assert not memory.ran_out(jax.errors.JaxRuntimeError("INTERNAL: invalid operand"))


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs LD_PRELOAD and a C compiler")
def test_results_are_saved_and_loaded_without_flock(tmp_path):
    source = "#include <errno.h>\nint flock(int descriptor, int operation) { errno = ENOLCK; return -1; }"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "flock.so"], input=source.encode(), check=True
    )
    script = """
        import mdpgrad as mg, xarray
        mg.save_results(xarray.Dataset({"gap": ("step", [2.0, 1.0])}), "runs.nc")
        assert mg.load_results("runs.nc").gap.values.tolist() == [2, 1]
    """
    run_script(script, tmp_path, f"LD_PRELOAD={tmp_path / 'flock.so'}")


def test_launcher_failure_is_reported_in_one_line(command, monkeypatch):
    def initialize():
        raise RuntimeError("Open MPI 5 or newer requires mpi4py")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    code, text = command("sweep forest --distributed")
    assert code == 2 and "requires mpi4py" in text and "Traceback" not in text


def find_import_time_imports(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)
    elif not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from find_import_time_imports(child)


def test_no_private_jax_module_is_imported_at_import_time():
    for path in Path(mg.__file__).parent.rglob("*.py"):
        names = find_import_time_imports(ast.parse(path.read_text("utf-8")))
        assert not [name for name in names if name.startswith(("jax.", "jaxlib.")) and "._" in name], path
