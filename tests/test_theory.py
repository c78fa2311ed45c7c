"""Each identity and inequality on seeded random models, and the counterexamples to their usual statements."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import scipy.stats
from models import build, logits, random_arrays, random_mdp, stack

import mdpgrad as mg
from mdpgrad import theory
from mdpgrad.policies import Direct, LogLinear

S, A, N = 4, 3, 96


@functools.cache
def cases():
    """Models with and without masks and endings, rewards of any scale and offset, logits, and a μ."""
    rng, models = np.random.default_rng(0), []
    for seed in range(N):
        arrays = random_arrays(seed, S, A, masked=seed % 2, ending=seed % 3 == 0, density=rng.choice([0.2, 1]))
        rewards = arrays["r"] * rng.choice([0.01, 1, 50]) + rng.choice([0, -20, 7])
        models.append(build(arrays, r=rewards, gamma=rng.choice([0, 0.3, 0.6, 0.9])))
    return (
        stack(*models),
        rng.normal(size=(N, S, A)) * rng.choice([0.5, 3], (N, 1, 1)),
        rng.dirichlet([2] * S, N),
    )


def on_all_cases(function):
    return jax.device_get(jax.jit(jax.vmap(function))(*cases()))


def assert_at_most(left, right, tightness=0.0):
    """`tightness` guards against a bound that is merely huge."""
    left, right = np.broadcast_arrays(left, right)
    assert np.isfinite(right).all()
    assert (left <= right + 1e-9 * abs(right) + 1e-12).all()
    assert (left >= tightness * right)[right > 1e-9].any()


def test_performance_difference():
    def sides(mdp, theta, mu):
        return theory.performance_difference(mdp, mg.softmax(theta, mdp.mask), mg.softmax(-theta, mdp.mask), mu=mu)

    difference, advantage_sum = on_all_cases(sides)
    assert abs(difference).max() > 1
    np.testing.assert_allclose(difference, advantage_sum, atol=1e-10)


@pytest.mark.quick
def test_bounds_on_the_gap():
    def everything(mdp, theta, mu):
        pi = mg.softmax(theta, mdp.mask)
        shortfall = mg.solve(mdp).v - mg.evaluate(mdp, pi).v
        bounds = (
            theory.gap_bound(mdp, pi),
            theory.gradient_domination(mdp, pi, mu=mu),
            theory.lojasiewicz(theta, mdp, mu=mu),
        )
        return shortfall, mdp.start @ shortfall, *bounds

    shortfall, gap, bound, domination, lojasiewicz = on_all_cases(everything)
    assert_at_most(shortfall.max(1), bound, 0.99)
    np.testing.assert_allclose(domination.gap, gap, atol=1e-10)
    assert_at_most(gap, domination.bound, 0.8)
    assert_at_most(domination.bound, domination.uniform_bound, 0.99)
    assert_at_most(lojasiewicz.lower_bound, lojasiewicz.gradient_norm, 0.3)


def test_smoothness_bounds_the_hessian():
    def norms_and_bounds(mdp, theta, mu):
        results = [
            (theory.derivative_norm(theta, mdp, 2, mu=mu, **options).upper, theory.smoothness(mdp, **options))
            for options in ({}, {"barrier": 3.0, "entropy": 0.5})
        ]
        pi = mg.softmax(theta, mdp.mask)
        move = mg.softmax(-theta, mdp.mask) - pi
        curvature = jax.grad(jax.grad(lambda t: mg.objective(pi + t * move, mdp, policy=Direct(), mu=mu)))(0.0)
        return [*results, (abs(curvature), theory.smoothness(mdp, policy=Direct()) * (move**2).sum())]

    for norm, bound in on_all_cases(norms_and_bounds):
        assert_at_most(norm, bound, 0.005)


def test_safe_steps_climb_and_meet_the_rates():
    def runs(mdp, theta, mu):
        options = {"steps": 60, "init": theta, "mu": mu, "record_every": 1}
        record = {
            "v": lambda point: point.v,
            "best": lambda point: (point.pi * mg.solve(point.mdp).policy).sum(1).min(),
        }
        step_size = theory.safe_step_size(mdp)
        safe = mg.optimize(mdp, step_size=step_size, record=record, **options).history
        stationary = theory.stationary_point_bound(
            smoothness=theory.smoothness(mdp),
            initial_gap=jnp.maximum(mu @ mg.solve(mdp).v - safe.objective[0], 0),
            step_size=step_size,
            steps=safe.step + 1,
        )
        rate = theory.softmax_gap_bound(mdp, steps=60, least_probability=safe.best.min(), mu=mu)
        monotone = mg.optimize(mdp, step_size=theory.monotone_step_size(mdp), record=record, **options).history
        return safe, stationary, rate, monotone.v

    safe, stationary, rate, values = on_all_cases(runs)
    assert_at_most(np.minimum.accumulate(safe.gradient_norm**2, 1), stationary, 0.05)
    assert_at_most(safe.gap[:, -1], rate)
    assert np.diff(values, axis=1).min() > -1e-11


def test_the_barrier_certificate_and_its_intermediate_claims():
    def certify(mdp, theta, mu):
        options = {"mu": mu, "barrier": 0.02 * theory.reward_range(mdp)}
        run = mg.optimize(mdp, steps=20_000, init=theta, stop=mg.stopping.Certified(), **options)
        before = theory.barrier_certificate(theta, mdp, **options)
        return run.stopped, theory.barrier_certificate(run.params, mdp, **options), before

    stopped, proof, before = on_all_cases(certify)
    assert stopped.all() and proof.holds.all()
    assert_at_most(proof.probability_bound, proof.probability, 0.5)
    assert_at_most(proof.advantage, proof.advantage_bound, 0.2)
    assert_at_most(proof.gap, proof.gap_bound, 0.1)
    assert np.isinf(before.gap_bound[~before.holds]).all() and before.holds.mean() < 0.5


def test_the_schedule_reaches_its_target_in_time():
    def run(mdp, theta, mu):
        epsilon = 0.2 * theory.reward_range(mdp) / (1 - mdp.gamma)
        barrier, step_size, steps = theory.barrier_schedule(mdp, epsilon, init=theta, mu=mu)
        options = {"barrier": barrier, "step_size": step_size, "init": theta, "mu": mu}
        result = mg.optimize(mdp, steps=30_000, stop=mg.stopping.GapBelow(epsilon), record_every=30_000, **options)
        return result.stopped, result.stopped_at, steps

    stopped, needed, promised = on_all_cases(run)
    assert stopped.mean() > 0.9 and needed[stopped].max() > 100
    assert (needed < promised).all()


@pytest.mark.quick
def test_gaps_and_their_bounds_match_the_oracle():
    arrays = random_arrays(1, S, A, masked=True, ending=True)
    mdp, mu, mask = build(arrays, gamma=0.75), np.array([1, 2, 4, 1]) / 8, arrays["mask"]
    model = {"P": oracle.exact(arrays["P"]), "r": oracle.exact(arrays["r"]), "gamma": oracle.mp.mpf(0.75)}
    rho, thetas = oracle.exact(arrays["start"]), [logits(seed, mdp) for seed in range(2)]
    pi, new_pi = (oracle.softmax(oracle.exact(theta), mask) for theta in thetas)
    old, new = (oracle.evaluate(each, mu=oracle.exact(mu), **model) for each in (pi, new_pi))
    best_v = oracle.optimal_values(**model, mask=mask)
    best_actions = np.where(mask, model["r"] + model["P"] @ best_v * model["gamma"], -np.inf).argmax(1)
    best_visits = oracle.evaluate(oracle.exact(np.eye(A)[best_actions]), mu=rho, **model)["visits"]
    slopes = oracle.gradient(
        lambda pi: oracle.evaluate(pi, mu=oracle.exact(mu), **model)["value"], pi + oracle.STEP * 2
    )
    expected = {
        "difference": new["value"] - old["value"],
        "gap": rho @ (best_v - old["v"]),
        "mismatch": (best_visits / 4 / mu).max(),
        "linear gain": np.where(mask, slopes, -np.inf).max(1).sum() - (slopes * pi).sum(),
        "surrogate error": abs(new["value"] - old["value"] - (slopes * (new_pi - pi)).sum()),
    }

    @jax.jit
    def computed(mdp, pi, new_pi):
        return {
            "difference": theory.performance_difference(mdp, pi, new_pi, mu=mu).advantage_sum,
            "gap": theory.gap(mdp, pi),
            "mismatch": theory.mismatch(mdp, mu=mu),
            "linear gain": theory.gradient_domination(mdp, pi, mu=mu).linear_gain,
            "surrogate error": theory.surrogate_error(mdp, pi, new_pi, mu=mu).error,
        }

    results = computed(mdp, oracle.rounded(pi), oracle.rounded(new_pi))
    chex.assert_trees_all_close(results, jax.tree.map(float, expected), rtol=1e-12)


def test_the_published_step_sizes_for_rewards_between_0_and_1():
    """Agarwal et al.'s (1 - γ)³/8, (1 - γ)³/(2γA) and (1 - γ)²/5, at γ = 3/4 and with four actions."""
    bandit = mg.envs.bandit([1, 0, 0.5, 0], gamma=0.75)
    assert theory.safe_step_size(bandit) == 1 / 512
    assert theory.safe_step_size(bandit, policy=Direct()) == 1 / 384
    assert theory.monotone_step_size(bandit) == 1 / 80


def test_the_constants_follow_a_change_of_units():
    """Four times the rewards, less 1, is the same problem with four times the curvature."""
    unit, scaled = (mg.envs.bandit(rewards, gamma=0.5) for rewards in ([1, 0], [3, -1]))
    assert theory.smoothness(scaled, barrier=1, entropy=2) == 4 * theory.smoothness(unit, barrier=0.25, entropy=0.5)
    assert theory.smoothness(scaled, policy=Direct()) == 4 * theory.smoothness(unit, policy=Direct())
    assert theory.monotone_step_size(scaled) == theory.monotone_step_size(unit) / 4
    barrier, step_size, steps = theory.barrier_schedule(unit, 0.5)
    assert theory.barrier_schedule(scaled, 2.0) == (4 * barrier, step_size / 4, steps)


def test_the_barriers_share_of_the_smoothness_is_four_times_its_greatest_curvature():
    """Without rewards the Hessian is -λ/S times each state's covariance, which is largest for a fair coin."""
    silent = random_mdp(0, 3, 2).replace(rewards=np.zeros((3, 2)))
    curvature = theory.derivative_norm(np.zeros((3, 2)), silent, 2, barrier=0.3).upper
    np.testing.assert_allclose(theory.smoothness(silent, barrier=0.3), 4 * curvature, rtol=1e-14)


@pytest.mark.parametrize("init", [None, [[-3.0, 1.0]]])
def test_the_schedule_is_what_the_certificate_and_the_stationary_point_bound_need(init):
    bandit, epsilon = mg.envs.bandit(gamma=0.5), 0.5
    barrier, step_size, steps = theory.barrier_schedule(bandit, epsilon, init=init)
    assert step_size == theory.safe_step_size(bandit, barrier=barrier)
    # With V = 2p the objective is 2p + (λ/2) log p(1 - p) and a constant, and is stationary at this root.
    p = np.roots([-4, 4 - 2 * barrier, barrier]).real.max()
    proof = theory.barrier_certificate(np.log([[p, 1 - p]]), bandit, barrier=barrier)
    assert proof.holds and proof.gap_bound == epsilon
    divergence = 0 if init is None else scipy.stats.entropy([1, 1], np.exp(init[0]))
    last_two = theory.stationary_point_bound(
        smoothness=1 / step_size, initial_gap=2 + barrier * divergence, step_size=step_size, steps=steps - np.arange(2)
    )
    assert last_two[0] <= proof.threshold**2 * (1 + 1e-14) < last_two[1]
    # Agarwal et al.'s count is for the uniform start.
    assert init is not None or 0.8 * 327_680 < steps < 327_680


def test_the_reward_range_counts_the_zero_after_an_ending_that_can_happen():
    assert theory.reward_range(mg.envs.bandit([3, -1])) == 4
    ending = mg.MDP.from_arrays([[[0.5], [1]]], [[5, 4]], gamma=0.5, ending=[[0.5, 0]])
    assert theory.reward_range(ending) == 5
    assert theory.reward_range(ending.replace(mask=[[False, True]])) == 0


def test_no_theorem_is_claimed_where_none_applies():
    bandit = mg.envs.bandit()
    for options in ({"policy": LogLinear(np.ones((1, 2, 1)))}, {"policy": Direct(), "barrier": 0.1}):
        with pytest.raises(mg.InputError, match="smooth"):
            theory.smoothness(bandit, **options)
    with pytest.raises(mg.InputError, match="0 < η < 2/β"):
        theory.stationary_point_bound(smoothness=1, initial_gap=1, step_size=2, steps=1)
    with pytest.warns(UserWarning, match="mu is 0 at state 1"):
        assert theory.mismatch(mg.envs.chain(2)) == np.inf
    with pytest.warns(UserWarning), pytest.raises(mg.InputError, match="optimal policy visits"):
        theory.barrier_schedule(mg.envs.chain(2), 0.1)
    assert not theory.barrier_certificate(np.array([[-800.0, 0]]), bandit, barrier=0).holds


def test_derivative_norms_on_a_bandit_match_the_sigmoid():
    for order in range(4):
        slope = float(oracle.mp.diff(oracle.mp.sigmoid, 0.7, order))
        bounds = theory.derivative_norm([[0.7, 0.0]], mg.envs.bandit([1e-250, 0]), order)
        np.testing.assert_allclose(bounds, 1e-250 * abs(slope) * 2 ** (order / 2), rtol=1e-12)


def test_the_value_is_not_concave():
    mdp, theta = mg.envs.non_concave(), np.zeros((5, 2))
    theta[0, 1] = theta[1, 0] = np.log(3)
    np.testing.assert_allclose([mg.objective(x * theta, mdp) for x in (1, -1, 0)], [0.50625, 0.05625, 0.225])


def test_half_the_safe_step_needs_the_constant_eight_thirds():
    """F' is 1 at every iterate and dips in between, then falls to 0 between 50 and 51."""
    x = np.linspace(0, 51, 204_001)
    slope = np.where(x <= 50, 1 - abs(x - np.round(2 * x) / 2), 51 - x)
    climb, iterates = np.trapezoid(slope, x), [0.0]
    for _ in range(99):
        iterates.append(iterates[-1] + 0.5 * np.interp(iterates[-1], x, slope))
    smallest = np.interp(iterates, x, slope).min() ** 2
    assert (
        2 * climb / 100
        < smallest
        <= theory.stationary_point_bound(smoothness=1, initial_gap=climb, step_size=0.5, steps=100)
    )


def test_the_smoothness_has_no_factor_gamma():
    bandit, theta = mg.envs.bandit(gamma=0.01), [[np.log(2 + np.sqrt(3)), 0]]
    norm = theory.derivative_norm(theta, bandit, 2, barrier=0.001).upper
    assert float(norm) == pytest.approx(0.1947, abs=1e-4)
    assert 8 * 0.01 / 0.99**3 + 0.002 < norm < theory.smoothness(bandit, barrier=0.001)


def test_the_number_of_steps_depends_on_the_start():
    bandit, init = mg.envs.bandit(gamma=0.5), np.array([[-2000.0, 0]])
    barrier, step_size, steps = theory.barrier_schedule(bandit, 0.5, init=init)
    options = {"barrier": barrier, "step_size": step_size, "init": init, "stop": mg.stopping.GapBelow(0.5)}
    needed = mg.optimize(bandit, steps=10**7, **options).stopped_at
    assert 327_680 < needed < min(steps, 10**7)
    assert mg.optimize(bandit, steps=10**7, **options | {"init": 0 * init}).stopped_at == 82


def test_zeros_in_mu_matter_only_where_a_state_is_never_reached():
    gaps = []
    for P in (np.stack([np.eye(2)] * 2, 1), np.full((2, 2, 2), 0.5)):
        mdp = mg.MDP.from_arrays(P, [[1, 0], [1, 0]], gamma=0.5, start=[0, 1])
        run = mg.optimize(mdp, steps=20_000, step_size=theory.safe_step_size(mdp), init="uniform", mu=[1, 0])
        gaps.append(run.history.gap[-1])
    assert gaps[0] == 1 and gaps[1] < 0.01


def test_the_chain_bound_fails_on_short_chains():
    theta = np.tile([0.25 - 1e-9, 0.25, 0.25], (12, 1))
    norm = theory.derivative_norm(theta, mg.envs.chain(10), 3, policy=Direct(last_takes_rest=True))
    bound, applies = theory.chain_derivative_bound(10, 3)
    assert float(norm.lower) == pytest.approx(0.229, abs=1e-3)
    assert norm.upper >= norm.lower > bound and not applies
    assert float(bound) == pytest.approx(0.064, abs=1e-3)
    lengths = np.arange(1, 2000)
    first = [lengths[theory.chain_derivative_bound(lengths, order).applies][0] for order in range(4)]
    assert first == [249, 562, 900, 1253]


def test_the_soft_gap_is_the_difference_of_soft_values_and_stays_accurate_below_their_rounding():
    mdp = random_mdp(0, 5, 3, masked=True, ending=True)
    best, soft_gap = mg.solve(mdp, entropy=0.3), jax.jit(lambda pi, tau: mg.theory.gap(mdp, pi, entropy=tau))
    for pi in (mg.softmax(logits(0, mdp, 5), mdp.mask), mg.solve(mdp).policy):
        np.testing.assert_allclose(soft_gap(pi, 0.3), best.value - mg.evaluate(mdp, pi, entropy=0.3).value, rtol=1e-11)
        np.testing.assert_allclose(soft_gap(pi, 0.0), mg.solve(mdp).value - mg.evaluate(mdp, pi).value, atol=1e-13)
    near, nearer = (soft_gap(mg.softmax(best.log_policy + logits(1, mdp, x), mdp.mask), 0.3) for x in (1e-5, 1e-10))
    np.testing.assert_allclose(nearer / near, 1e-10, rtol=1e-3)


def test_a_soft_gap_solves_the_hard_problem_only_if_the_entropy_may_be_zero():
    mdp, pi = random_mdp(0, S, A), np.full((S, A), 1 / A)

    def loops(function, *arguments):
        return str(jax.make_jaxpr(function)(mdp, *arguments)).count("while[")

    needed = loops(lambda mdp: (mg.evaluate(mdp, pi), mg.solve(mdp, entropy=0.3)))
    assert loops(lambda mdp: theory.gap(mdp, pi, entropy=0.3)) == needed
    assert loops(lambda mdp, entropy: theory.gap(mdp, pi, entropy=entropy), 0.3) > needed
    soft = mg.solve(mdp, entropy=0.3).value - mg.evaluate(mdp, pi, entropy=0.3).value
    np.testing.assert_allclose(theory.gap(mdp, pi, entropy=0.3), soft, rtol=1e-11)
    np.testing.assert_allclose(theory.gap(mdp, pi, entropy=np.array(0.0)), theory.gap(mdp, pi), rtol=1e-14)
