"""One compiled program serves many jobs, and each still gets its own answer."""

import copy
import pickle

import by_hand
import jax
import numpy as np
import pytest
import xarray
from models import as_dense, dense_table, logits, random_mdp, ring, stack
from test_checkpoints import fill_the_disk_after

import mdpgrad as mg
from mdpgrad import methods
from mdpgrad.sweeps import padding


def test_other_values_seeds_and_steps_compile_nothing(compilations):
    def work(seed, n_seeds, steps):
        mdp, options = random_mdp(seed, 6, 3, gamma=0.9 - seed / 10), {"steps": steps, "step_size": 0.1 + seed}
        mg.sweep(mdp, seed=range(n_seeds), barrier=seed / 10, **options)
        mg.optimize(mdp, seed=seed, barrier=seed / 10, **options)

    work(1, 10, 50)
    compilations.clear()
    work(2, 20, 3000)
    assert not compilations


def test_the_theorems_own_arithmetic_compiles_nothing(compilations):
    mdp, theory = random_mdp(0, 7, 2), mg.theory
    theta, pi = np.zeros((7, 2)), np.full((7, 2), 0.5)
    mg.solve(mdp).policy, theory.gap(mdp, mg.softmax(theta, mdp.mask)), mg.policy_gradient(theta, mdp, mu="uniform")
    compilations.clear()
    results = [theory.barrier_certificate(theta, mdp, barrier=0.1, mu="uniform"), theory.safe_step_size(mdp)]
    results += [
        theory.gradient_domination(mdp, pi, mu="uniform"),
        theory.natural_gradient_gap_bound(mdp, step_size=1, steps=[1, 2]),
    ]
    assert not compilations
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(results))


def test_the_theorems_compute_in_the_models_dtype():
    mdp, options = random_mdp(0, 3, 2, dtype="float32"), {"radius": 1, "steps": 50, "approximation_error": 0.1}
    features = np.full((3, 2, 4), 200, np.uint8)
    step_size, bound = mg.theory.q_natural_gradient_gap_bound(mdp, features, **options, mu="uniform")
    np.testing.assert_allclose(step_size, np.sqrt(2 * np.log(2) / 50) / 400, rtol=1e-6)
    assert bound.dtype == mg.theory.mirror_descent_gap_bound(mdp, step_size=1, steps=np.arange(3)).dtype == np.float32


def maze(seed):
    cells = np.where(np.random.default_rng(seed).random((11, 11)) < 0.25, "#", ".")
    cells[-1, -1] = "G"
    return mg.envs.gridworld(list(map("".join, cells)), gamma=0.95, slip=0.1, step_reward=-0.01)


def test_random_mazes_share_a_few_programs(compilations):
    mazes = list(map(maze, range(100)))
    compilations.clear()
    values = [np.asarray(mg.solve(mdp).v) for mdp in mazes]
    assert 0 < len(compilations) <= 2
    for mdp, v in zip(mazes, values, strict=True):
        q = np.asarray(mdp.rewards) + 0.95 * dense_table(mdp) @ v
        np.testing.assert_allclose(np.where(mdp.mask, q, -np.inf).max(1), v, atol=1e-13)


def test_a_model_passed_to_jit_keeps_its_plan_and_another_pattern_is_still_right():
    rewards = np.random.default_rng(0).random((300, 2))
    first, other = ring(300, 0.9, (1, 2), rewards), ring(300, 0.9, (-1, 5), rewards)
    theta, traces = logits(0, first), []

    @jax.jit
    def calls(mdp):
        traces.append(mdp)
        run = mg.optimize(mdp, steps=1, step_size=1.0, init=theta)
        return jax.grad(mg.objective)(theta, mdp), run.params - theta, mg.solve(mdp).v

    for mdp in (first, other):
        gradient, step, v = calls(mdp)
        np.testing.assert_allclose(gradient, mg.policy_gradient(theta, as_dense(mdp)), rtol=1e-9)
        np.testing.assert_allclose(step, gradient, atol=1e-14)
        np.testing.assert_allclose(v, mg.solve(as_dense(mdp)).v, rtol=1e-11)
    assert len(traces) == 1
    values = jax.jit(jax.vmap(mg.objective, (None, 0)))(theta, stack(first, other))
    np.testing.assert_allclose(values, [by_hand.objective(mdp, theta) for mdp in (first, other)], rtol=1e-12)


def test_a_program_outlives_the_model_that_it_was_planned_for():
    first, other, theta = ring(300, 0.9, (1, 2)), ring(300, 0.9, (-1, 5)), np.zeros((300, 2))
    objective = jax.jit(mg.objective)
    objective(theta, first)
    for leaf in jax.tree.leaves(first):
        leaf.delete()
    np.testing.assert_allclose(jax.grad(objective)(theta, other), mg.policy_gradient(theta, other), atol=1e-15)


@pytest.mark.parametrize("passed_on", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_long_ring_passed_to_jit_is_solved_directly(passed_on):
    """Without its plan this would be refused, as a dense matrix of 9,000 rows."""
    mdp = passed_on(ring(9000, 0.999))
    v = jax.jit(lambda mdp: mg.evaluate(mdp, np.zeros(9000, int), solver="direct").v)(mdp)
    np.testing.assert_allclose(v, 0.999 ** (-np.arange(9000) % 9000) / (1 - 0.999**9000), rtol=1e-11)


MODELS = {"small": random_mdp(0, 3, 3, masked=True), "large": random_mdp(1, 5, 3, ending=True, storage="sparse")}
# Rewards that are all above 0 notice a terminal state.
MODELS["small"] = MODELS["small"].replace(rewards=MODELS["small"].rewards + 10)


def assert_padding_changes_nothing(monkeypatch, **options):
    padded, of_run = [], padding.Padding.of_run
    monkeypatch.setattr(padding.Padding, "of_run", lambda self, run: padded.append(self) or of_run(self, run))
    together = mg.sweep(MODELS, seed=range(2), **options)
    assert padding.Padding(3, 5) in padded
    monkeypatch.setattr(padding, "_METHODS", ())
    options.pop("checkpoint", None)
    xarray.testing.assert_allclose(together, mg.sweep(MODELS, seed=range(2), **options), rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize("method", padding._METHODS)
@pytest.mark.parametrize("executor", ["auto", "xla"])
def test_padded_models_take_their_own_steps(method, executor, monkeypatch):
    takes_barrier = method in (methods.Armijo, methods.GradientAscent, methods.NormalizedGradient)
    # Mirror descent has converged after 4 steps, and its step size is then the reciprocal of a rounding error.
    steps = 3 if method is methods.MirrorDescent and executor == "auto" else 5
    options = {"method": method(), "mu": "uniform", "barrier": 0.1 * takes_barrier, "entropy": 0.05}
    assert_padding_changes_nothing(monkeypatch, steps=steps, executor=executor, **options)


def test_a_growing_step_follows_the_models_own_range_of_rewards():
    options = {"steps": 3, "method": methods.MirrorDescent(growing=True)}
    alone = mg.optimize(MODELS["small"], **options).history.gap
    np.testing.assert_allclose(mg.sweep(MODELS, **options).gap[0], alone, rtol=1e-9)


def test_a_padded_sweep_resumes(monkeypatch, tmp_path):
    options = {"steps": 40, "step_size": 0.5, "barrier": 0.1, "record_every": 1, "checkpoint": tmp_path}
    with monkeypatch.context() as patch:
        fill_the_disk_after(1, patch)
        with pytest.raises(OSError, match="space"):
            mg.sweep(MODELS, seed=range(2), **options)
    assert_padding_changes_nothing(monkeypatch, **options)


def test_jaxs_search_for_infinities_still_works():
    mdp = mg.envs.river_swim(4)
    expected = mg.optimize(mdp, steps=3).params
    with jax.debug_infs(True):
        np.testing.assert_allclose(mg.optimize(mdp, steps=3).params, expected, rtol=1e-12)
