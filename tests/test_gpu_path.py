"""The choices that are made for a GPU, forced on whatever device there is."""

import re

import jax
import numpy as np
import pytest
from jax._src.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from models import as_dense, random_mdp

import mdpgrad as mg
from mdpgrad.backend import machine, memory
from mdpgrad.driver.recording import Even
from mdpgrad.linear.choice import choose_kernel
from mdpgrad.sweeps.grid import Grid
from mdpgrad.sweeps.groups import groups_of
from mdpgrad.sweeps.programs import Programs


@pytest.fixture
def force_gpu_choices(monkeypatch):
    def force():
        jax.clear_caches()
        monkeypatch.setattr(machine, "on_accelerator", lambda: True)

    yield force
    jax.clear_caches()


MODELS = {
    "scalars": lambda dtype: random_mdp(0, 5, 3, dtype=dtype, masked=True),
    "blocks": lambda dtype: random_mdp(0, 18, 2, dtype=dtype),
    "elimination": lambda dtype: mg.from_gymnasium("FrozenLake8x8-v1", gamma=0.9, dtype=dtype),
    "iterative": lambda dtype: mg.envs.garnet(0, 120, 3, 6, gamma=0.9, dtype=dtype),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"step_size": 0.1}) for name in MODELS),
        ("scalars", {"step_size": 0.1, "record_every": "log"}),
        ("scalars", {"stop": mg.stopping.GapBelow(1e-4)}),
    ],
)
def test_the_gpu_path_gives_the_cpu_results(name, options, force_gpu_choices):
    mdp, options = MODELS[name](None), {"steps": 100, "record_every": 37} | options
    expected = mg.sweep(mdp, seed=range(11), **options)
    force_gpu_choices()
    runs = mg.sweep(mdp, seed=range(11), **options)
    for variable in set(expected.data_vars) - {"status"}:
        np.testing.assert_allclose(runs[variable], expected[variable], rtol=1e-7, atol=1e-11, err_msg=variable)
    if name == "scalars":
        np.testing.assert_allclose(mg.optimize(mdp, seed=3, **options).history.gap, expected.gap[3], rtol=1e-7)


def test_a_wide_batch_takes_another_kernel_to_the_same_results(force_gpu_choices):
    force_gpu_choices()
    mdp, options = random_mdp(0, 7, 2), {"steps": 2, "record_every": 1, "step_size": 0.5}
    kernels = [group_of(mdp).batch(np.arange(16), width, False).run.problem.kernel for width in (16, 2**13)]
    assert [type(kernel).__name__ for kernel in kernels] == ["BlockLU", "ScalarLU"]
    wide = mg.sweep(mdp, seed=range(2**13), **options)
    np.testing.assert_allclose(wide.params[-1], mg.optimize(mdp, seed=2**13 - 1, **options).params, rtol=1e-12)


def test_other_steps_and_records_compile_nothing_and_a_run_stays_differentiable(force_gpu_choices, compilations):
    mdp = MODELS["scalars"](None)
    slope = jax.grad(lambda x: mg.optimize(mdp, steps=11, record_every=7, step_size=x).history.value[-1])
    expected = slope(0.3)
    force_gpu_choices()
    for steps in (3, 2000):
        compilations.clear()
        mg.sweep(mdp, seed=range(11), steps=steps, step_size=0.1)
    assert not compilations
    np.testing.assert_allclose(slope(0.3), expected, rtol=1e-10)


def group_of(mdp, policy=None, n_runs=16):
    given = {"mdp": mdp, "method": mg.methods.GradientAscent(), "policy": policy, "solver": "auto"}
    given |= {"criterion": "discounted"}
    given |= dict.fromkeys(("mu", "init", "record", "stop", "gamma", "utility"))
    (group,) = groups_of(Grid(**given, seed=range(n_runs), barrier=0.1, entropy=0.1, step_size=0.1), steps=80)
    return group


def test_gpu_batches_follow_free_memory(force_gpu_choices, monkeypatch):
    force_gpu_choices()
    group, widths = group_of(as_dense(MODELS["blocks"](None)), n_runs=10**5), []
    for free in (1e3, 1e8, 1e9, 8e10):
        monkeypatch.setattr(memory, "free_on", lambda _, free=free: free)
        widths.append(group.layout(10**5, 100, jax.local_devices()[:1] * 2).width)
        assert widths[-1] == 1 or widths[-1] * 18 * 18 * 8 * 3 < free
    assert widths[0] == 1 < widths[1] < widths[2] < 50_000 <= widths[3] < 56_000


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        *((name, None) for name in MODELS),
        ("blocks", mg.policies.LogLinear(np.ones((18, 2, 3)))),
        ("blocks", mg.policies.MLP()),
        ("blocks", mg.policies.Neural(lambda w, x: x @ w, lambda key: np.ones((18, 2)))),
    ],
)
def test_programs_lower_for_cuda_without_tf32_or_branches(name, policy, force_gpu_choices):
    force_gpu_choices()
    batch = group_of(MODELS[name]("float32"), policy).batch(np.arange(16), 16, in_turn=False)
    start, advance, solve = [
        build.trace(leaves) for build, leaves in Programs(batch, Even(80, 8), in_turn=False).builds()
    ]
    texts = [traced.lower(lowering_platforms=("cuda",)).as_text() for traced in (start, advance, solve)]

    contractions = [line for text in texts for line in text.splitlines() if "dot_general" in line]
    assert any("f32" in line for line in contractions) or name != "blocks"
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in contractions if "f32" in line)
    assert not any(word in texts[1] for word in ("callback", "lapack"))
    # A branch, or a loop of unknown length, goes to the host. Direct kernels have the blocks and their strides.
    assert name == "iterative" or [str(advance.jaxpr).count(x) for x in ("while[", "cond[")] == [2, 0]
    # Atomic additions would come in another order each time.
    assert name == "iterative" or not re.search(r'"stablehlo.scatter".*\n.*\n.*stablehlo.add', texts[1])


@pytest.fixture
def widths(monkeypatch):
    """Of the batches that are run."""
    seen, advance = [], Programs.advance
    monkeypatch.setattr(Programs, "advance", lambda *x: seen.append(len(x[1].stopped)) or advance(*x))
    return seen


def test_a_batch_is_narrowed_to_its_programs_own_memory_plan(force_gpu_choices, monkeypatch, widths):
    force_gpu_choices()
    monkeypatch.setattr(memory, "free_on", lambda _: 4e6)
    # No estimate could know of this record's table, which takes 80 kB for each run.
    record = {"spread": lambda point: jax.numpy.sort(point.v[0] * np.arange(1e4))[1]}
    runs = mg.sweep(MODELS["scalars"](None), steps=1, step_size=0.1, seed=range(100), record=record)
    assert 4 <= max(widths) <= 4e6 / 8e4 and (runs.status == "ok").all()


def test_a_batch_that_runs_out_of_memory_is_halved(monkeypatch, widths):
    options = {"mdp": MODELS["scalars"](None), "steps": 20, "step_size": 0.1, "seed": range(11), "executor": "xla"}
    expected, advance = mg.sweep(**options, batch_size=2), Programs.advance

    def limited(self, state, regret, span):
        if len(state.stopped) > most and span[0]:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return advance(self, state, regret, span)

    monkeypatch.setattr(Programs, "advance", limited)
    most = 2
    assert mg.sweep(**options, batch_size=4).equals(expected) and set(widths) == {2, 4}
    most = 0
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory"):
        mg.sweep(**options, batch_size=2)


def test_each_seeds_optimum_is_right_when_a_gpu_finds_several_at_once(force_gpu_choices, monkeypatch):
    def model(key):
        return mg.envs.garnet(key, 4, 2, 3, gamma=0.9)

    expected = [mg.solve(model(mg.model_key(seed))).value for seed in range(11)]
    force_gpu_choices()
    monkeypatch.setattr("mdpgrad.sweeps.programs._ENTRIES_SOLVED_AT_ONCE", 4 * (32 + 48))
    runs = mg.sweep(model, steps=0, step_size=0.1, seed=range(11), batch_size=11)
    np.testing.assert_allclose((runs.value + runs.gap)[:, 0], expected, rtol=1e-12)


def test_a_gpu_stacks_the_models_of_many_seeds_and_takes_one_without_moves(force_gpu_choices, widths):
    force_gpu_choices()
    mg.sweep(lambda key: mg.envs.garnet(key, 70, 2, 3, gamma=0.9), steps=0, step_size=0.1, seed=range(5))
    assert len(widths) == 1 and widths[0] >= 5
    still = mg.MDP.from_successors(np.arange(200)[:, None, None], np.ones((200, 1, 1)), np.ones(200), gamma=0.9)
    np.testing.assert_allclose(mg.solve(still).v, 10)


def test_choices_follow_the_device_that_runs_the_work(monkeypatch):
    cpu, mdp, seen = jax.devices("cpu")[0], MODELS["elimination"](None), []
    monkeypatch.setattr(machine, "_default_backend", lambda: "gpu")
    assert type(choose_kernel(mdp, "auto", repeated=True)).__name__ == "Reduction"
    with jax.default_device(cpu):
        assert type(choose_kernel(mdp, "auto", repeated=True)).__name__ != "Reduction"

    def note(programs, state, *others, advance=Programs.advance):
        seen.append((machine.on_accelerator(), *state.params.devices()))
        return advance(programs, state, *others)

    monkeypatch.setattr(Programs, "advance", note)
    options = {"mdp": MODELS["scalars"](None), "steps": 2, "step_size": 0.1, "seed": range(3), "executor": "xla"}
    for _ in range(2):  # the second finds its programs compiled
        runs = mg.sweep(**options, devices=[cpu])
    with jax.default_device(cpu):
        assert mg.sweep(**options).equals(runs)
    assert set(seen) == {(False, cpu)} and runs.device == "cpu"


def with_subnormals(function, x):
    """StableHLO's interpreter keeps them, as a GPU does."""
    text = jax.jit(function).trace(x).lower(lowering_platforms=("cpu",)).as_text()
    with mlir.make_ir_context(), ir.Location.unknown():
        (result,) = stablehlo.eval_module(ir.Module.parse(text), [ir.DenseElementsAttr.get(x)])
        return np.array(result)


@pytest.mark.parametrize(("dtype", "lead"), [("float64", 706), ("float32", 85)])
@pytest.mark.parametrize("method", ["NormalizedGradient", "PPO", "NaturalGradient", "GradientAscent"])
def test_runs_go_on_where_probabilities_become_subnormal(force_gpu_choices, dtype, lead, method):
    force_gpu_choices()
    mdp, method = mg.envs.bandit((1, 0), dtype=dtype), getattr(mg.methods, method)()
    first = np.array([[lead, 0]], dtype)
    last = with_subnormals(lambda x: mg.optimize(mdp, steps=25, record_every=25, init=x, method=method).params, first)
    assert np.isfinite(last).all() and last[0, 0] - last[0, 1] >= lead
