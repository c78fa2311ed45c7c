"""Files that commits 388a229 (format 1) and 98e6d0a (format 2) wrote still open. They are never regenerated."""

import ast
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tokenize
from pathlib import Path

import chex
import numpy as np
import optax
import pytest
import stored_sweeps
import xarray

import mdpgrad as mg
from mdpgrad import methods, policies, stopping
from mdpgrad.sweeps.engine import Engine
from mdpgrad.sweeps.schema import describe_value

STORED = Path(__file__).parent / "stored"
SWEEP = {"steps": 60, "seed": range(3), "barrier": [0.01, 0.1], "record_every": 10, "batch_size": 4}


def test_a_stored_model_is_whole_and_knows_its_terminal_states():
    stored, built = mg.load(STORED / "model.npz"), mg.envs.gridworld(["S..", ".#.", "..G"], gamma=0.9, slip=0.2)
    for name in ("transitions", "successors", "rewards", "gamma", "start", "mask", "ending", "terminal"):
        np.testing.assert_array_equal(getattr(stored, name), getattr(built, name))


@pytest.mark.parametrize("batch_size", [4, 1])
def test_a_stored_checkpoint_goes_on_to_the_stored_results(batch_size, tmp_path):
    """One batch is finished, and the other is at step 23 of a line search."""
    folder = shutil.copytree(STORED / "checkpoint", tmp_path / "checkpoint")
    runs = mg.sweep(mg.load(STORED / "model.npz"), checkpoint=folder, **SWEEP | {"batch_size": batch_size})
    expected = mg.load_results(STORED / "results.nc")
    np.testing.assert_array_equal(runs.gap[..., :3], expected.gap[..., :3])
    np.testing.assert_allclose(runs.objective, expected.objective, rtol=1e-10)


def test_a_stored_checkpoint_of_own_code_is_known_by_its_first_steps(tmp_path):
    mdp, folder = mg.load(STORED / "model.npz"), shutil.copytree(STORED / "own-code", tmp_path / "checkpoint")

    def sweep(rate, checkpoint):
        options = {"method": mg.methods.GradientAscent(optax.sgd(rate)), "record": {"best": lambda p: p.v.max()}}
        return mg.sweep(mdp, steps=6, seed=range(2), checkpoint=checkpoint, **options)

    with pytest.raises(mg.InputError, match="its saved steps differ"):
        sweep(2.1, folder)
    np.testing.assert_allclose(sweep(2.0, folder).best, sweep(2.0, None).best, rtol=1e-12)
    with pytest.raises(mg.InputError, match="another sweep: method was other code"):
        sweep(2.1, folder)


def test_a_stored_checkpoint_takes_more_seeds_and_steps(tmp_path):
    mdp, folder = mg.load(STORED / "model.npz"), shutil.copytree(STORED / "checkpoint", tmp_path / "checkpoint")
    for more in ({"seed": range(5)}, {"seed": range(6), "steps": 70}):
        runs = mg.sweep(mdp, checkpoint=folder, **SWEEP | more)
        np.testing.assert_allclose(runs.objective, mg.sweep(mdp, **SWEEP | more).objective, rtol=1e-10)


def copy_checkpoint(name, stage, tmp_path):
    return shutil.copytree(STORED / "format-2" / name / stage, tmp_path / stage)


def test_format_2_models_load_exactly():
    models = {"dense": stored_sweeps.build_dense_model("float32"), "sparse": stored_sweeps.build_sparse_model(1024)}
    for name, expected in models.items():
        chex.assert_trees_all_equal(mg.load(STORED / "format-2" / f"{name}.npz"), expected, strict=True)


@pytest.mark.parametrize("name", ["dense", "sparse"])
def test_save_writes_the_released_keys(name, tmp_path):
    mg.save(mg.load(path := STORED / "format-2" / f"{name}.npz"), tmp_path / "model.npz")
    np.testing.assert_equal(dict(np.load(tmp_path / "model.npz")), dict(np.load(path)))


@pytest.mark.parametrize(
    "name", [x if x == "line-search" else pytest.param(x, marks=pytest.mark.slow) for x in stored_sweeps.ARGUMENTS]
)
def test_format_2_checkpoint_resumes_to_stored_results(name, tmp_path, monkeypatch):
    expected, start_steps, run = mg.load_results(STORED / "format-2" / name / "results.nc"), set(), Engine.run

    def record_jobs(engine, jobs, workers):
        jobs = list(jobs)
        start_steps.update(job.saved.next_step if job.saved else 0 for job in jobs)
        run(engine, iter(jobs), workers)

    monkeypatch.setattr(Engine, "run", record_jobs)
    finished = stored_sweeps.run_sweep(name, checkpoint=copy_checkpoint(name, "finished", tmp_path))
    xarray.testing.assert_equal(finished, expected)
    assert not start_steps
    resumed = stored_sweeps.run_sweep(name, checkpoint=copy_checkpoint(name, "unfinished", tmp_path))
    assert start_steps == {4}
    xarray.testing.assert_allclose(resumed, expected, rtol=1e-4 if expected.value.dtype == np.float32 else 1e-9)


def test_format_2_checkpoint_of_other_dtype_or_code_is_rejected_and_unchanged(tmp_path):
    directory = copy_checkpoint("user-method", "finished", tmp_path)
    manifest = (directory / "manifest.json").read_text()
    with pytest.raises(mg.InputError, match="its saved steps differ"):
        stored_sweeps.run_sweep("user-method", checkpoint=directory, step_size=lambda step: 1 / (2 + step % 11))
    assert (directory / "manifest.json").read_text() == manifest

    def run_bandit(dtype):
        mdp = mg.MDP.from_arrays(np.ones((1, 2, 1)), [[1, 0]], gamma=0.5, dtype=dtype)
        return mg.sweep(mdp, steps=1, step_size=1, checkpoint=tmp_path / "bandit")

    expected, path = run_bandit("float32"), tmp_path / "bandit" / "manifest.json"
    settings = {
        name: x for name, x in json.loads(path.read_text())["sweep"].items() if name not in ("dtype", "terminal")
    }
    manifest = {"format_version": 2, "sweep": settings, "code": {}, "libraries": "released"}
    check = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()[:32]
    path.write_text(json.dumps(manifest | {"check": check}))
    with pytest.raises(mg.InputError, match="dtype was float32, now float64"):
        run_bandit("float64")
    xarray.testing.assert_equal(run_bandit("float32"), expected)


def test_built_in_classes_have_their_released_text():
    """A new field changes this text, and so needs a stored form that released manifests still match."""
    values = [methods.PPO(), methods.TRPO(), methods.Armijo(), methods.GradientAscent(), methods.MirrorDescent()]
    values += [methods.NaturalGradient(), methods.NormalizedGradient(), methods.ProjectedGradient()]
    values += [methods.QNaturalGradient(), methods.Reinforce(), methods.ActorCritic(np.eye(1), 1)]
    values += [methods.PrimalDual(np.eye(1), 1, 1), policies.Softmax(), policies.Direct(), policies.Escort(2)]
    values += [policies.LogLinear(np.ones((1, 1, 1))), policies.MLP((2,)), policies.Neural(stored_sweeps.run_sweep)]
    values += [stopping.Certified(), stopping.GapBelow(1), stopping.GradientBelow(1)]
    assert list(map(describe_value, values)) == (STORED / "format-2" / "classes.txt").read_text().splitlines()


#: The internal fields of the classes that files hold.
RENAMED_FIELDS = {"method_state", "unconverged", "recent", "root_slope", "log_product", "level", "every", "value_sum"}
RENAMED_FIELDS |= {"storage", "labels", "table", "rows", "columns", "overflow_rows", "overflow_weights"}


def rename_tokens(source, names):
    """Yield the tokens of `source`, with a suffix on `names` except in the path of an imported module."""
    is_module_path, previous = False, ""
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        is_module_path = (is_module_path or (token.string, token.start[1]) == ("from", 0)) and token.string != "import"
        is_renamed = token.type == tokenize.NAME and token.string in names and not is_module_path
        yield token.type, token.string + "2" * (is_renamed and previous != "stages.")
        previous = previous + "." if token.string == "." else token.string


@pytest.mark.slow
def test_stored_files_open_after_internal_classes_and_fields_are_renamed(tmp_path):
    package = shutil.copytree(Path(mg.__file__).parent, tmp_path / "mdpgrad")
    sources = {path: path.read_text("utf-8") for path in package.rglob("*.py")}
    classes = {
        x.name for source in sources.values() for x in ast.walk(ast.parse(source)) if isinstance(x, ast.ClassDef)
    }
    public_names = {name for module in (mg, methods, policies, stopping) for name in module.__all__}
    names = classes - public_names - {"Layout"} | RENAMED_FIELDS  # JAX has a Layout too
    for path, source in sources.items():
        path.write_text(tokenize.untokenize(rename_tokens(source, names)), "utf-8")
    shutil.copytree(STORED, tmp_path / "stored")
    script = f"""if True:
        import mdpgrad as mg, numpy as np, stored_sweeps
        mdp = mg.load("stored/model.npz")
        assert type(mdp.storage2).__name__ == "Sparse2"
        runs = mg.sweep(mdp, checkpoint="stored/checkpoint", **{SWEEP})
        np.testing.assert_allclose(runs.objective, mg.load_results("stored/results.nc").objective, rtol=1e-10)
        for name in ("dense", "sparse"):
            mg.save(mg.load(path := f"stored/format-2/{{name}}.npz"), "model.npz", overwrite=True)
            np.testing.assert_equal(dict(np.load("model.npz")), dict(np.load(path)))
        for name in ("sparse", "line-search", "primal-dual", "operator-family"):
            runs = stored_sweeps.run_sweep(name, checkpoint=f"stored/format-2/{{name}}/unfinished")
            np.testing.assert_allclose(runs.gap, mg.load_results(f"stored/format-2/{{name}}/results.nc").gap, rtol=1e-9)
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(STORED.parent), *sys.path])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
