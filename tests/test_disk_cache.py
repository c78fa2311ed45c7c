"""Compiled programs that outlive their process."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from models import random_arrays

from mdpgrad.backend import store

ARRAYS = random_arrays(0, 40, 2)
PRELUDE = """
import json, sys, jax, numpy as np, mdpgrad as mg
compiled = []
def listen(event, *_, fun_name="", **__):
    if event.endswith("backend_compile_duration"):
        compiled.append(fun_name)
jax.monitoring.register_event_duration_secs_listener(listen)
mdp = mg.MDP.from_arrays(**np.load("model.npz"), gamma=0.9)
"""
#: It is large enough for LAPACK, which a process that only loads programs has yet to link.
EVALUATE = """
found = mg.evaluate(mdp, np.full((40, 2), 0.5)).v
assert jax.typeof(found) == jax.typeof(mdp.start)
"""
VALUES = np.linalg.solve(np.eye(40) - 0.9 * ARRAYS["P"].mean(1), ARRAYS["r"].mean(1))


@pytest.fixture
def start(tmp_path):
    np.savez(tmp_path / "model.npz", **ARRAYS)

    def start(code, **variables):
        places = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path / "home"))
        places["CUDA_CACHE_PATH"] = str(tmp_path / "cuda")  # or NVIDIA's driver would keep its own files at home
        ending = "\nprint(json.dumps([np.asarray(found).tolist(), compiled]))"
        return subprocess.Popen(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(code) + ending],
            cwd=tmp_path,
            env=os.environ | places | {"MDPGRAD_NO_CACHE": "0"} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


def finished(process):
    """What it found, and which programs it compiled. It must have printed nothing else."""
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (0, "")
    return json.loads(output)


def compiles_to_evaluate(process):
    found, compiled = finished(process)
    np.testing.assert_allclose(found, VALUES, rtol=1e-11)
    return "jit(_evaluate)" in compiled


def test_processes_share_a_program_unless_it_is_damaged_or_others_could_write_it(start, tmp_path):
    at_once = [start(EVALUATE) for _ in range(2)]
    assert sum(map(compiles_to_evaluate, at_once)) >= 1
    (file,) = (path for path in (tmp_path / "home").rglob("*") if path.is_file())
    assert file.parent.stat().st_mode & 0o777 == 0o700
    assert not compiles_to_evaluate(start(EVALUATE))

    whole = bytearray(file.read_bytes())
    whole[len(whole) // 2] ^= 1
    file.write_bytes(whole)
    assert compiles_to_evaluate(start(EVALUATE))
    assert file.read_bytes() != whole

    file.parent.chmod(0o777)
    assert compiles_to_evaluate(start(EVALUATE))


def test_a_cache_that_cannot_be_made_changes_nothing(start, tmp_path):
    (tmp_path / "home").write_text("a file, where a folder should be")
    assert compiles_to_evaluate(start(EVALUATE))


def test_nothing_is_kept_if_the_user_says_so_or_has_a_cache_of_their_own(start, tmp_path):
    own = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "own"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert compiles_to_evaluate(start(EVALUATE, MDPGRAD_NO_CACHE="1"))
    assert compiles_to_evaluate(start(EVALUATE, **own))
    assert not (tmp_path / "home").exists()
    assert list((tmp_path / "own").glob("*_evaluate*"))


def test_the_users_other_programs_are_not_kept(start, tmp_path):
    finished(start("found = jax.jit(lambda mdp: mg.evaluate(mdp, np.full((40, 2), 0.5)).v)(mdp)"))
    assert not list(tmp_path.rglob("*.program"))


def test_the_users_code_is_known_by_what_it_computes(start):
    code = """
        class Rule(mg.methods.Method):
            def step(self, point, state):
                return {}, state
        found = mg.optimize(mg.envs.chain(1), steps=2, init=np.ones((3, 4)), method=Rule()).params[0, 0]
    """
    for rule, expected, is_new in [("3. * ", 9, True), ("3. + ", 7, True), ("5. * ", 25, False)]:
        found, compiled = finished(start(code.format(rule + "point.params")))
        assert (found, "jit(_advance)" in compiled) == (expected, is_new)


def test_a_patched_library_neither_takes_nor_leaves_the_programs_of_the_real_one(start):
    call = "found = mg.objective(np.eye(40, 2), mdp)"
    patched = "mg.policies.Softmax.scores = lambda self, params, mask: 0 * params\n" + call
    first, real, again = (finished(start(code))[0] for code in (patched, call, patched))
    assert first == again == pytest.approx(ARRAYS["start"] @ VALUES, rel=1e-11)
    assert abs(real - first) > 1e-6


def test_the_programs_that_were_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 250)
    for age, name in enumerate(["c.program", "a.program", "b.draft", "d.program", "notes.txt"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (1e9 - age, 1e9 - age))
    store._make_room(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"c.program", "a.program", "notes.txt"}


@pytest.mark.parametrize("record", ["None", "{'scaled': lambda point: 2 * point.gap}"], ids=["built-in", "user code"])
def test_fused_kernels_are_reused_by_a_later_process(record, start):
    code = f"""
        from mdpgrad.compiler.cpu import CpuTarget
        compile_kernel = CpuTarget.assemble
        CpuTarget.assemble = lambda *x: compiled.append("fused") or compile_kernel(*x)
        options = dict(steps=0, step_size=1, init="uniform", seed=range(8), devices=jax.devices("cpu"))
        found = mg.sweep(mdp, executor="fused", record={record}, progress=False, **options).value
    """
    for expected_count in (3, 0):
        found, compiled = finished(start(code))
        np.testing.assert_allclose(found, np.full((8, 1), ARRAYS["start"] @ VALUES), rtol=1e-11)
        assert compiled.count("fused") == expected_count
