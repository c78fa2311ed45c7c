import jax
import numpy as np
import oracle
import pytest
from jax.test_util import check_grads
from models import dense_table, random_mdp

import mdpgrad as mg


def test_fixed_steps_follow_the_gradient_and_record_what_they_say():
    mdp = random_mdp(0, 5, 3, masked=True, ending=True)
    options = {"barrier": 0.1, "entropy": 0.05, "mu": "uniform"}
    result = mg.optimize(mdp, steps=7, step_size=0.3, seed=4, record_every=3, **options)
    np.testing.assert_array_equal(result.history.step, [0, 3, 6, 7])
    thetas = [mg.policies.Softmax().init(jax.random.key(4), mdp)]
    for _ in range(7):
        thetas.append(thetas[-1] + 0.3 * jax.grad(mg.objective)(thetas[-1], mdp, **options))
    np.testing.assert_allclose(result.params, thetas[-1], atol=1e-13)
    for slot, step in enumerate(result.history.step):
        value = mg.evaluate(mdp, mg.softmax(thetas[step], mdp.mask)).value
        expected = {
            "value": value,
            "gap": mg.solve(mdp).value - value,
            "objective": mg.objective(thetas[step], mdp, **options),
            "gradient_norm": np.linalg.norm(mg.policy_gradient(thetas[step], mdp, **options)),
        }
        for name, number in expected.items():
            np.testing.assert_allclose(result.history[name][slot], number, rtol=1e-11)


def test_the_gap_stays_accurate_far_below_the_rounding_of_the_value():
    mdp = random_mdp(0, 5, 3)
    theta = 60.0 * np.asarray(mg.solve(mdp).policy)
    model = {"P": dense_table(mdp), "r": mdp.rewards, "mu": mdp.start}
    model = {name: oracle.exact(x) for name, x in model.items()} | {"gamma": oracle.mp.mpf(0.9)}
    best = model["mu"] @ oracle.optimal_values(**model, mask=np.asarray(mdp.mask))
    gap = float(best - oracle.evaluate(oracle.softmax(oracle.exact(theta)), **model)["value"])
    assert gap < 1e-20
    assert mg.optimize(mdp, steps=0, init=theta).history.gap[0] == pytest.approx(gap, rel=1e-10, abs=0)


def test_tied_actions_leave_no_floor_under_the_gap():
    lake = mg.from_gymnasium("FrozenLake8x8-v1", gamma=0.99)
    solution = mg.solve(lake)
    theta = np.where(solution.q > solution.v[:, None] - 1e-10, 100.0, 0.0)
    assert 0 < mg.optimize(lake, steps=0, init=theta).history.gap[0] < 1e-40


def test_a_gradient_whose_square_underflows_keeps_its_norm():
    mdp, theta = mg.envs.chain(400), np.zeros((402, 4))
    gradient = np.asarray(mg.policy_gradient(theta, mdp))
    norm = mg.optimize(mdp, steps=0, init="uniform").history.gradient_norm[0]
    assert 0 < norm < 1e-170
    assert norm == pytest.approx(1e-180 * np.linalg.norm(1e180 * gradient), rel=1e-10, abs=0)


@pytest.mark.parametrize("reward_scale", [1e-100, 1.0, 1e100])
@pytest.mark.parametrize("gamma", [0.0, 0.9, 0.999])
def test_the_line_search_climbs_at_any_scale(reward_scale, gamma):
    mdp = random_mdp(0, 8, 3, gamma)
    history = mg.optimize(mdp.replace(rewards=reward_scale * mdp.rewards), steps=400, record_every=1).history
    assert (np.diff(history.objective) >= -1e-12 * abs(history.objective).max()).all()
    assert history.gap[-1] < 1e-7 * history.gap[0]


def test_the_line_search_reaches_a_stationary_point_and_stays():
    history = mg.optimize(random_mdp(0, 8, 3), steps=3000, barrier=0.5).history
    assert len(history.step) == 201
    assert history.gradient_norm[-50:].max() < 1e-6
    assert np.ptp(history.objective[-50:]) < 1e-12


def test_a_fixed_step_is_differentiable_and_a_line_search_says_it_is_not():
    mdp = random_mdp(0, 3, 2)

    def final_gap(step_size, rewards):
        return mg.optimize(mdp.replace(rewards=rewards), steps=4, step_size=step_size).history.gap[-1]

    check_grads(jax.jit(final_gap), (0.5, mdp.rewards), order=1, eps=1e-6)
    with pytest.raises(TypeError, match="a fixed step_size"):
        jax.grad(lambda rewards: final_gap(None, rewards))(mdp.rewards)


def test_optimize_runs_under_jit_and_vmap():
    mdp = random_mdp(0, 3, 2)

    def final(seed):
        return mg.optimize(mdp, steps=20, seed=seed, barrier=0.1).history.objective[-1]

    np.testing.assert_allclose(jax.vmap(final)(np.arange(2)), [jax.jit(lambda: final(0))(), final(1)], rtol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps must be an integer"),
        ({"steps": 1e3}, "steps must be an integer"),
        ({"step_size": 0}, "step_size is 0"),
        ({"record_every": 0}, "record_every must be"),
        ({"init": "zeros"}, "init must be parameters"),
        ({"init": np.full((3, 2), np.inf)}, "init is inf"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"method": "adam"}, "method must be a method"),
        ({"policy": "softmax"}, "policy must be a policy"),
    ],
)
@pytest.mark.parametrize("function", [mg.optimize, mg.sweep])
def test_bad_settings_are_named(function, options, message):
    with pytest.raises(mg.InputError, match=message):
        function(random_mdp(0, 3, 2), **{"steps": 1} | options)


def test_a_bare_run_that_diverges_raises():
    with pytest.raises(mg.SolveError, match="diverged"):
        mg.optimize(random_mdp(0, 3, 2), steps=9, step_size=1e308, barrier=1e3)


def test_rapid_mixing_does_not_hide_a_tiny_value():
    """The only reward lies at the end of a corridor that one action in four follows."""
    successors = np.random.default_rng(0).integers(0, 360, (400, 4, 3))
    successors[359:-1, 0], successors[:359, 0, 0] = np.arange(360, 400)[:, None], 359
    mdp = mg.MDP.from_successors(
        successors, np.full((400, 4, 3), 1 / 3), np.eye(400)[-1], gamma=0.9, start=np.eye(400)[0]
    )
    default, direct = (mg.optimize(mdp, steps=2, solver=solver).history for solver in ("auto", "direct"))
    assert direct.value[0] < 1e-25
    np.testing.assert_allclose([default.value, default.gradient_norm], [direct.value, direct.gradient_norm], rtol=1e-9)


def test_a_float32_gap_sees_regrets_below_the_rounding_of_the_value():
    bandit = mg.envs.bandit([1, 0.97], gamma=0.9999, dtype="float32")
    np.testing.assert_allclose(mg.optimize(bandit, steps=0, init=[[0, 20]]).history.gap, 300, rtol=1e-2)


def test_the_line_search_solves_twenty_armed_bandits_from_every_seed():
    """A quarter of them settle on a second-best arm, and gain less than the rounding of V for hundreds of steps."""
    bandit = jax.jit(lambda key: mg.envs.bandit(jax.random.uniform(key, (20,))))
    assert mg.sweep(bandit, steps=1500, seed=range(256)).gap[:, -1].max() < 1e-100


def test_the_line_search_sees_gains_beside_a_large_value_and_beside_ties():
    """State 0 has tied actions whose Q differ by rounding. State 1 is a bandit that starts deep in a plateau."""
    P = np.array([[[0.3, 0, 0.7], [0.9, 0, 0.1], [0.6, 0, 0.4]], [[0, 1, 0]] * 3, [[0, 0, 1]] * 3])
    mdp = mg.MDP.from_arrays(P, [[1e9 / 3] * 3, [1, 0.9, 0], [1e9 / 3] * 3], gamma=0.9)
    init = np.array([[0, 0.1, 0.3], [-60, 0, -60], [0, 0, 0]])
    result = mg.optimize(mdp, steps=400, init=init)
    assert result.history.gap[-1] < 1e-20
    np.testing.assert_array_equal(result.params[0], init[0])


def test_a_long_run_in_chunks_is_the_run_in_one_piece():
    mdp = random_mdp(0, 3, 2)
    options = {"steps": 9000, "step_size": 0.05, "stop": mg.stopping.GapBelow(0.01), "record_every": 7}
    in_chunks, whole = mg.optimize(mdp, **options), jax.jit(lambda: mg.optimize(mdp, **options))()
    assert 1000 < whole.stopped_at < 9000
    for ours, theirs in zip(jax.tree.leaves(in_chunks), jax.tree.leaves(whole), strict=True):
        assert isinstance(ours, jax.Array)
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)
