"""The fused executor gives the results of XLA, and falls back to it where it must."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray
from emulated_gpu import EMULATED_TARGETS
from models import random_mdp

import mdpgrad as mg
from mdpgrad import methods, policies
from mdpgrad.compiler import fused_map
from mdpgrad.sweeps import fused

MDP = random_mdp(0, 5, 3)
FEATURES = np.random.default_rng(0).normal(size=(5, 3, 4))
OPTIONS = {"steps": 12, "record_every": 5, "seed": range(5), "progress": False}


@dataclasses.dataclass(frozen=True)
class NoisyRanks(methods.Method):
    """It sorts, indexes, accumulates, branches, and keeps a random key in its state."""

    scale: float

    def init(self, params):
        return jax.random.key(7)

    def step(self, point, key):
        key, noise_key = jax.random.split(jax.random.fold_in(key, point.seed))
        weights = jnp.take_along_axis(point.pi.cumsum(1), jnp.argsort(point.advantage, 1), 1)
        noise = jax.lax.cond(point.step % 2, lambda: jax.random.normal(noise_key, weights.shape), lambda: 0 * weights)
        return point.moved(jax.scipy.special.erf(point.gradient) * weights + self.scale * noise, point.step_size), key


SWEEPS = {
    "line search": {"barrier": [0, 0.1], "gamma": [0.5, 0.9]},
    "user rule": {"method": mg.vary(NoisyRanks, scale=[0.01, 0.1]), "step_size": optax.cosine_decay_schedule(0.2, 20)},
    "stop and records": {
        "step_size": 1.0,
        "steps": 200,
        "record_every": "log",
        "stop": lambda point: point.step > 30 * point.seed,
        "record": {"pi": lambda point: point.pi, "best": lambda point: point.q.argmax(1)},
    },
    "float32": {"mdp": mg.envs.garnet(0, 5, 3, 3, gamma=0.9, dtype="float32"), "step_size": 0.1, "entropy": 0.1},
    "model for each seed": {"mdp": lambda key: mg.envs.garnet(key, 14, 2, 3, gamma=0.9), "step_size": 0.1},
    "sparse": {
        "mdp": mg.envs.gridworld(["S" + "." * 8, *["." * 9] * 7, "." * 8 + "G"], gamma=0.9, slip=0.1),
        "mu": "uniform",
    },
    "garnet": {"mdp": mg.envs.garnet(0, 200, 5, 5, gamma=0.99), "step_size": 0.1},
    "episodes": {"mdp": mg.envs.gridworld("S..\n..G", gamma=1), "step_size": 0.1, "entropy": 0},
    "average reward": {"criterion": "average", "step_size": 0.1},
    "utility": {"utility": lambda x: x.value + jax.scipy.special.entr(x.occupancy).sum()},
    "adam and network": {"method": methods.GradientAscent(optax.adam), "policy": policies.MLP((3,))},
    "lbfgs": {"method": methods.GradientAscent(optax.lbfgs()), "barrier": 0.1, "steps": 4},
    "features": {"policy": policies.LogLinear(FEATURES), "method": methods.Armijo()},
    "escort": {"policy": policies.Escort(2.5), "method": methods.NormalizedGradient()},
    "projection": {"method": methods.ProjectedGradient(), "step_size": 0.01},
    "natural": {"method": methods.NaturalGradient(), "step_size": 0.1, "entropy": 0.1},
    "mirror descent": {"method": methods.MirrorDescent()},
    "trpo": {"method": methods.TRPO(), "steps": 4},
    "ppo": {"method": methods.PPO()},
    "reinforce": {"method": methods.Reinforce(3, horizon=9)},
    "actor-critic": {"method": methods.ActorCritic(FEATURES[:, 0], 0.1), "step_size": 0.1},
    "primal-dual": {"method": methods.PrimalDual(np.eye(5, 3), 2.0, 0.5), "step_size": 0.1},
}


def run_sweep(name, **options):
    return mg.sweep(**{"mdp": MDP} | OPTIONS | SWEEPS[name] | options)


def assert_equal_runs(actual, expected):
    tolerance = 1e-4 if expected.value.dtype == np.float32 else 1e-9
    xarray.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 100)


@pytest.mark.parametrize(
    "name", [x if i < 2 else pytest.param(x, marks=pytest.mark.slow) for i, x in enumerate(SWEEPS)]
)
def test_fused_sweep_matches_xla(name):
    actual, expected = (run_sweep(name, executor=executor) for executor in ("fused", "xla"))
    assert (actual.executor, expected.executor) == ("fused", "xla")
    assert_equal_runs(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["line search", "user rule", "stop and records", "sparse", "reinforce"])
def test_sweep_on_emulated_gpu_matches_xla(name, monkeypatch, on_cpu):
    expected = run_sweep(name, executor="xla", seed=range(2))
    monkeypatch.setattr(fused, "find_target", lambda *_: EMULATED_TARGETS["emulated group"])
    assert_equal_runs(run_sweep(name, executor="fused", seed=range(2)), expected)


def test_sequential_runs_match_vectorized_runs():
    single, several = (
        run_sweep("line search", executor="fused", barrier=0.1, gamma=0.9, seed=x) for x in ([2], range(9))
    )
    assert_equal_runs(single, several.sel(seed=[2]))


def test_fused_results_are_identical_for_any_batch_size():
    first, second = (run_sweep("line search", executor="fused", batch_size=size) for size in (None, 3))
    xarray.testing.assert_identical(first, second)


def test_other_numbers_of_seeds_and_steps_reuse_kernels(monkeypatch, on_cpu):
    assert run_sweep("line search").executor == "fused"
    monkeypatch.setattr(fused_map.FusedKernel, "_generate_module", None)
    assert run_sweep("line search", seed=range(100), steps=30, record_every="log", gamma=[0.7]).executor == "fused"


def test_unsupported_rule_falls_back_or_is_rejected(on_cpu):
    options = {"steps": 1, "step_size": 1, "record": {"determinant": lambda point: jnp.linalg.det(jnp.diag(point.v))}}
    runs = mg.sweep(MDP, **options | {"record": options["record"] | {"v": lambda point: point.v}})
    assert runs.executor == "xla" and "does not support the custom call" in runs.executor_reason
    np.testing.assert_allclose(runs.determinant, runs.v.prod("state"), rtol=1e-12)
    with pytest.raises(mg.InputError, match='executor="fused" does not support the custom call'):
        mg.sweep(MDP, executor="fused", **options)
    with pytest.raises(mg.InputError, match="executor must be"):
        mg.sweep(MDP, executor="jit", **options)


@pytest.mark.slow
@pytest.mark.parametrize("is_miscompiled", [False, True])
def test_gpu_kernel_is_verified_before_use(is_miscompiled, monkeypatch, on_cpu, recwarn):
    class Target(type(EMULATED_TARGETS["emulated thread"])):
        def generate(self, build_graph):
            module = super().generate(build_graph)
            is_advance = len(build_graph().results) > 6
            return (
                module._replace(text=module.text.replace("fsub contract", "fadd"))
                if is_miscompiled and is_advance
                else module
            )

    target = Target(EMULATED_TARGETS["emulated thread"].geometry, False)
    monkeypatch.setattr(fused, "find_target", lambda *_: target)
    monkeypatch.setattr(fused_map, "GpuTarget", Target)
    runs = mg.sweep(MDP, step_size=0.1, executor="fused", **OPTIONS)
    assert runs.executor == ("xla" if is_miscompiled else "fused")
    assert any("disagrees with XLA" in str(x.message) for x in recwarn) == is_miscompiled
    assert_equal_runs(runs, mg.sweep(MDP, step_size=0.1, executor="xla", **OPTIONS))
