import gc
import os
import runpy
import sys

import jax
import pytest
from hypothesis import settings

import mdpgrad  # turns on 64-bit mode before any test makes an array
from mdpgrad.compiler.fused_map import FusedKernel
from mdpgrad.sweeps.fused import FusedExecutor
from mdpgrad.sweeps.programs import Programs

# Unoptimised code compiles in about half the time. XLA_FLAGS="" keeps the defaults.
# Each core has its own worker, so to split a program among compiler threads would only add work.
in_one_piece = " --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + in_one_piece)

# The workers, and the processes that tests start, share one GPU if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Tests patch the library, which a program from an earlier process would not know.
os.environ["MDPGRAD_NO_CACHE"] = "1"

# With a trailing run axis, silent broadcasting between ranks would line up the wrong axes.
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

#: `make test-quick`: whole files, or single tests with all their cases. A test may also mark itself `quick`.
QUICK = (
    "test_accuracy.py",
    "test_checkpoints.py::test_a_sweep_goes_on_with_another_batch_size",
    "test_command_line.py",
    "test_envs.py",
    "test_files.py",
    "test_kernels.py::test_auto_chooses_by_structure",
    "test_optimize.py::test_fixed_steps_follow_the_gradient_and_record_what_they_say",
    "test_solve.py",
    "test_sweep.py::test_named_models_and_methods_become_dimensions",
)
#: `make test` leaves these to `make test-slow`.
SLOW = (
    "test_any_size.py",
    "test_devices.py",
    "test_disk_cache.py",
    "test_episodic.py",
    "test_few_programs.py",
    "test_figures.py::test_the_report_is_self_contained_and_nothing_is_violated",
    "test_gpu_path.py",
    "test_large_models.py",
    "test_methods.py::test_each_method_meets_its_bound",
    "test_methods.py::test_the_bounds_hold_with_little_entropy_and_large_steps",
    "test_model_per_seed.py",
    "test_modes.py",
    "test_shapes.py",
    "test_transforms.py",
    "test_utility.py",
    "test_vary.py",
)
#: Here each case compiles its own programs, so `make test` takes only the first case of each test.
FIRST_CASE = (
    "test_accuracy.py",
    "test_average_reward.py",
    "test_docs.py",
    "test_kernels.py",
    "test_methods.py",
    "test_own_code.py",
    "test_policies.py",
    "test_step_rules.py",
    "test_sweep.py",
)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        file, test = item.path.name, f"{item.path.name}::{item.originalname}"
        if file in QUICK or test in QUICK:
            item.add_marker("quick")
        if file in SLOW or test in SLOW or (file in FIRST_CASE and test in seen):
            item.add_marker("slow")
        seen.add(test)


@pytest.fixture(autouse=True, scope="session")
def collect_garbage_seldom():
    """Tracing makes objects so fast that Python would spend a tenth of its time searching the imported ones."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def share_compiled_programs(tmp_path_factory):
    """Compiling takes most of the time, and many test files ask for the same programs."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="module")
def free_compiled_programs():
    """Thousands of live executables would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `python -m mdpgrad` with a line of arguments, in `tmp_path`, and gives the exit code and the output."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["mdpgrad", *line.split()])
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("mdpgrad", run_name="__main__")
        return stop.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def load(tmp_path, request):
    """Loads a file with these contents, by default with the test module's `GAMMA`."""

    def load(text, name="model.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return mdpgrad.load(tmp_path / name, **{"gamma": request.module.GAMMA} | options)

    return load


@pytest.fixture
def observe_executors(monkeypatch):
    """Returns a function that passes the arguments of each call of an executor's method to an observer."""

    def observe(name, observer):
        for executor in (Programs, FusedExecutor):
            method = getattr(executor, name)
            monkeypatch.setattr(executor, name, lambda *x, method=method: observer(*x) or method(*x))

    return observe


@pytest.fixture
def on_cpu():
    """For tests of the choices that are made for a CPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one for each program that XLA compiles, and for each fused kernel."""
    seen, generate = [], FusedKernel._generate_module
    monkeypatch.setattr(FusedKernel, "_generate_module", lambda kernel: seen.append("fused") or generate(kernel))

    def listen(event, *_, **__):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
