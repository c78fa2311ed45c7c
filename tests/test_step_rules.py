"""Schedules, searches, the step that was taken, and going on from an earlier run."""

import by_hand
import chex
import jax
import numpy as np
import optax
import pytest
import xarray
from models import logits, random_mdp

import mdpgrad as mg
from mdpgrad import methods

MDP = random_mdp(0, 4, 3, masked=True)
THETA, MASK = np.asarray(logits(0, MDP)), np.asarray(MDP.mask)
SCHEDULES = {"barrier": lambda step: 0.1 * step, "entropy": lambda step: 0.3 * 0.5**step}
PARAMS = {"record_every": 1, "init": THETA, "record": {"theta": lambda point: point.params}}


def weights_at(step):
    return {name: schedule(step) for name, schedule in SCHEDULES.items()}


def test_the_update_from_a_step_uses_the_schedules_values_there():
    step_size = optax.linear_schedule(0.0, 1.0, 4)
    history = mg.optimize(MDP, steps=4, step_size=step_size, **SCHEDULES, **PARAMS).history
    np.testing.assert_allclose(history.theta[-1], by_hand.ascend(MDP, THETA, 4, step_size, **SCHEDULES), atol=1e-12)
    np.testing.assert_allclose(history.step_taken, [np.nan, 0, 0.25, 0.5, 0.75])
    expected = [by_hand.objective(MDP, np.asarray(x), **weights_at(t)) for t, x in enumerate(history.theta)]
    np.testing.assert_allclose(history.objective, expected, rtol=1e-12)


@pytest.mark.parametrize(
    "method",
    [methods.NaturalGradient(), methods.MirrorDescent(), methods.TRPO(), methods.PPO(), methods.NormalizedGradient()],
    ids=repr,
)
def test_every_method_follows_schedules(method):
    step_size, entropy = (lambda step: 0.05 / (1 + step)), SCHEDULES["entropy"]
    found = mg.sweep(MDP, steps=3, init=THETA, method=method, step_size=step_size, entropy=entropy).params
    theta = THETA
    for t in range(3):
        theta = mg.optimize(MDP, steps=1, init=theta, method=method, step_size=step_size(t), entropy=entropy(t)).params
    np.testing.assert_allclose(found, theta, atol=1e-12)


def test_a_search_judges_each_step_by_that_steps_objective():
    history = mg.optimize(MDP, steps=6, **SCHEDULES, **PARAMS).history
    thetas = np.asarray(history.theta)
    for t, step_size in enumerate(np.asarray(history.step_taken[1:])):
        slope = by_hand.gradient(MDP, thetas[t], **weights_at(t))
        np.testing.assert_allclose(thetas[t + 1], thetas[t] + step_size * slope, atol=1e-11)
        before, after = (by_hand.objective(MDP, x, **weights_at(t)) for x in thetas[t : t + 2])
        assert after - before >= step_size * (slope**2).sum() / 4 > 0
        np.testing.assert_allclose(history.objective[t], before, rtol=1e-12)


def test_armijo_is_the_papers_loop():
    armijo = mg.vary(methods.Armijo, sufficient_increase=[0.1, 0.9], shrink=[0.3, 0.8])
    options = {"steps": 5, "step_size": lambda step: 50.0 + step, "barrier": SCHEDULES["barrier"], "record_every": 1}
    runs = mg.sweep(MDP, method=armijo, init=THETA, batch_size=4, **options)
    for share, shrink in ((0.1, 0.8), (0.9, 0.3), (0.9, 0.8)):
        theta, taken = THETA, [np.nan]
        for t in range(5):
            slope, level = by_hand.gradient(MDP, theta, barrier=0.1 * t), by_hand.objective(MDP, theta, barrier=0.1 * t)
            size = 50.0 + t
            while (
                by_hand.objective(MDP, theta + size * slope, barrier=0.1 * t) < level + share * size * (slope**2).sum()
            ):
                size *= shrink
            theta, taken = theta + size * slope, [*taken, size]
        run = runs.sel(sufficient_increase=share, shrink=shrink)
        np.testing.assert_allclose(run.step_taken, taken, rtol=1e-12)
        np.testing.assert_allclose(run.params, theta, atol=1e-10)


def test_the_step_taken_is_recorded_wherever_it_was_chosen():
    history = mg.optimize(mg.envs.chain(60), steps=2, **PARAMS | {"init": "uniform"}).history
    moves = np.linalg.norm(np.diff(history.theta, axis=0), axis=(1, 2))
    np.testing.assert_allclose(history.step_taken[1:], moves / history.gradient_norm[:2], rtol=1e-9)
    assert history.step_taken[1] > 1e26

    def natural(theta):
        return by_hand.evaluate(MDP, by_hand.softmax(theta, MASK)).advantage / (1 - MDP.gamma)

    for method, direction in [
        (methods.NaturalGradient(), natural),
        (methods.TRPO(), natural),
        (methods.GradientAscent(lambda step: 1 / (2 + step)), lambda theta: by_hand.gradient(MDP, theta)),
    ]:
        history = mg.optimize(MDP, steps=2, method=method, **PARAMS).history
        before, after = np.asarray(history.theta[1:])
        np.testing.assert_allclose(after, before + history.step_taken[2] * direction(before), atol=1e-11)
    assert "step_taken" not in mg.optimize(MDP, steps=1, step_size=0.1).history.series


def test_a_method_sees_the_gap_its_state_and_other_rewards_and_needs_no_step_size():
    costs = np.random.default_rng(1).normal(size=(4, 3))

    class Polyak(methods.Method):
        def init(self, params):
            return 0.0

        def step(self, point, spent):
            size = 0.01 * point.gap / point.gradient_norm**2
            return point.moved(point.gradient, size), spent + point.evaluate(costs).value

    result = mg.optimize(MDP, steps=3, init=THETA, method=Polyak(), record={"spent": lambda point: point.state})
    theta, spent, best = THETA, [0], float(mg.solve(MDP).value)
    for _ in range(3):
        slope = by_hand.gradient(MDP, theta)
        spent.append(spent[-1] + by_hand.objective(MDP, theta, rewards=costs))
        theta = theta + 0.01 * (best - by_hand.objective(MDP, theta)) / (slope**2).sum() * slope
    np.testing.assert_allclose(result.params, theta, atol=1e-11)
    np.testing.assert_allclose([*result.history.spent, result.state], [*spent, spent[-1]], rtol=1e-11)


@pytest.mark.parametrize(
    ("mdp", "solver"),
    [
        (MDP, "iterative"),
        (random_mdp(0, 60, 2), "direct"),
        (mg.envs.gridworld(["S" + "." * 9] + ["." * 10] * 4 + ["." * 9 + "G"], gamma=0.9, slip=0.2), "auto"),
    ],
    ids=["iteration", "lu", "elimination"],
)
def test_other_rewards_are_evaluated_with_every_kernel(mdp, solver):
    costs = np.random.default_rng(1).normal(size=mdp.mask.shape)
    record = {"other": lambda point: point.evaluate(costs)}
    run = mg.sweep(mdp, steps=0, step_size=1, seed=range(2), batch_size=2, record=record, solver=solver).isel(
        seed=1, step=0
    )
    expected = by_hand.evaluate(mdp.replace(rewards=costs), by_hand.softmax(run.params.values, np.asarray(mdp.mask)))
    for name in ("v", "advantage", "value"):
        np.testing.assert_allclose(run[f"other_{name}"], getattr(expected, name), atol=1e-11)


GOING_ON = {
    "search": SCHEDULES,
    "adam": {"method": methods.GradientAscent(optax.adam), "step_size": lambda step: 0.1 / (1 + step)},
    "reinforce": {"method": methods.Reinforce(4), "step_size": 0.1},
}


@pytest.mark.parametrize("name", GOING_ON)
def test_a_run_goes_on_from_its_result(name):
    options = GOING_ON[name] | {"record_every": 1}
    whole, first = (mg.optimize(MDP, steps=steps, seed=5, **options) for steps in (8, 4))
    second = mg.optimize(MDP, steps=4, init=first, **options)
    assert second.stopped_at == 8
    expected = (whole.params, whole.state, jax.tree.map(lambda series: series[4:], whole.history))
    chex.assert_trees_all_close((second.params, second.state, second.history), expected, rtol=1e-11)


def test_a_state_is_never_silently_dropped():
    rprop = methods.GradientAscent(optax.rprop)
    first = mg.optimize(MDP, steps=1, method=rprop, step_size=0.1)
    for options, message in [
        ({"init": first}, "state of another method"),
        ({"init": first, "method": methods.ProjectedGradient()}, "parameters of Softmax, not Direct"),
        ({"init": jax.tree.map(lambda x: x[None], first), "method": rprop}, "results of several runs"),
        ({"init": first, "method": rprop, "step_size": 0.2}, "keeps the earlier step size"),
        ({"method": rprop, "step_size": lambda step: 0.1}, "cannot follow a schedule"),
        ({"barrier": lambda step: 0.5 - step}, "barrier is -0.5 at step 1"),
        ({"step_size": lambda step: 1 / np.sqrt(step + 1)}, "must be a JAX function of the step"),
    ]:
        with pytest.raises(mg.InputError, match=message):
            mg.optimize(MDP, steps=1, **options)


@pytest.mark.parametrize(
    "options",
    [{"stop": mg.stopping.GapBelow(1e-4), "record_every": 4}, GOING_ON["adam"] | {"record_every": "log"}],
    ids=["search", "adam"],
)
def test_a_checkpoint_computes_only_new_seeds_and_steps(options, tmp_path, observe_executors):
    def family(key):
        return MDP.replace(rewards=jax.random.uniform(key, (4, 3)))

    def sweep(seeds, steps, **more):
        return mg.sweep(family, seed=seeds, steps=steps, barrier=[0, 0.01], batch_size=4, **options | more)

    expected, spans = sweep(range(6), 50), []
    sweep(range(4), 35, checkpoint=tmp_path)
    observe_executors("advance", lambda *x: spans.append(x[-1]))
    xarray.testing.assert_allclose(sweep(range(6), 50, checkpoint=tmp_path), expected, rtol=1e-12)
    starts = [start for start, _ in spans]
    assert starts.count(0) == 1 and starts.count(35) >= 2
    spans.clear()
    xarray.testing.assert_allclose(sweep(range(6), 50, checkpoint=tmp_path), expected, rtol=1e-12)
    with pytest.raises(mg.InputError, match="a sequence of seeds may go on"):
        sweep(range(1, 9), 50, checkpoint=tmp_path)
    assert not spans
    for steps in (35, 20, 50):
        xarray.testing.assert_allclose(sweep(range(6), steps, checkpoint=tmp_path), sweep(range(6), steps), rtol=1e-12)


def test_more_seeds_may_change_how_models_are_batched(tmp_path):
    models = {seed: mg.envs.garnet(seed, 4, 3, 1, gamma=0.9) for seed in range(2)}
    options = {"steps": 0, "step_size": 1, "record": {"again": lambda point: point.evaluate(point.mdp.rewards).value}}
    for n_seeds in (2, 32):
        runs = mg.sweep(models, seed=range(n_seeds), checkpoint=tmp_path, **options)
        np.testing.assert_allclose(runs.again, runs.value, rtol=1e-12)


def test_going_on_with_another_rule_takes_and_reports_its_own_steps():
    annealed = mg.optimize(MDP, steps=3, method=methods.Armijo(), step_size=optax.linear_schedule(1.0, 0.0, 3))
    assert (mg.optimize(MDP, steps=3, init=annealed).history.step_taken[1:] > 0).all()
    history = mg.optimize(MDP, steps=1, init=annealed, method=methods.GradientAscent(lambda step: 0.5**step)).history
    assert history.step_taken[1] == 1
    assert np.isnan(mg.optimize(MDP, steps=1, method=methods.GradientAscent(optax.sgd(9.0))).history.step_taken).all()


@pytest.mark.parametrize(
    "get_key",
    [lambda point: point.key, lambda point: jax.random.fold_in(jax.random.key(0), point.step)],
)
def test_random_direction_requires_step_size(get_key):
    class Noisy(methods.Method):
        def direction(self, point):
            return point.gradient + jax.random.normal(get_key(point), point.gradient.shape)

    class Decaying(methods.Method):
        def direction(self, point):
            return point.gradient / (1 + point.step)

    for run in (mg.optimize, mg.sweep):
        with pytest.raises(mg.InputError, match="Noisy needs a step_size"):
            run(MDP, steps=2, method=Noisy())
    assert "step_taken" not in mg.optimize(MDP, steps=2, method=Noisy(), step_size=0.1).history.series
    assert "step_taken" in mg.optimize(MDP, steps=2, method=Decaying()).history.series
