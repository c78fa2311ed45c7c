import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from hypothesis import given
from hypothesis import strategies as st
from models import as_dense, build, dense_table, random_arrays, random_mdp
from quantecon.markov import DiscreteDP
from scipy.special import logsumexp

import mdpgrad as mg


def quantecon_values(mdp):
    """QuantEcon has no episode ends, so they go to a sink."""
    S, A = mdp.rewards.shape
    P, r = np.zeros((S + 1, A, S + 1)), np.zeros((S + 1, A))
    P[:S, :, :S], P[:S, :, S], P[S, :, S] = dense_table(mdp), mdp.ending, 1
    r[:S] = np.where(mdp.mask, mdp.rewards, -np.inf)
    return DiscreteDP(r, P, float(mdp.gamma)).solve("policy_iteration").v[:S]


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.5, 0.99, 0.9999]), st.booleans(), st.booleans())
@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_solve_agrees_with_quantecon(solver, seed, gamma, ending, masked):
    mdp = random_mdp(seed, 12, 3, gamma, ending=ending, masked=masked, density=0.2)
    solution, truth = mg.solve(mdp, solver=solver), quantecon_values(mdp)
    assert abs(solution.v - truth).max() <= solution.error_bound < 1e-8 * abs(truth).max()
    np.testing.assert_allclose(mg.evaluate(mdp, solution.actions).v, truth, atol=1e-8 * abs(truth).max())
    np.testing.assert_array_equal(solution.policy.argmax(1), solution.actions)


def test_policy_iteration_ends_on_lakes_full_of_ties():
    for seed in range(30):
        lake = as_dense(mg.from_gymnasium("FrozenLake-v1", gamma=0.99, desc=generate_random_map(8, seed=seed)))
        solution = mg.solve(lake)
        assert solution.error_bound < 1e-12
        np.testing.assert_allclose(solution.v, quantecon_values(lake), atol=1e-12)


def test_a_tolerance_bounds_the_values_and_not_just_the_policy():
    arrays = random_arrays(0, 40, 4)
    mdp = build(arrays, r=arrays["r"] + 25, gamma=0.99)
    for tol in (10.0, 1e-6):
        solution = mg.solve(mdp, tol=tol)
        assert abs(solution.v - quantecon_values(mdp)).max() <= solution.error_bound <= tol
    with pytest.raises(mg.SolveError, match="above tol"):
        mg.solve(mdp, tol=1e-20)
    assert not jax.jit(lambda: mg.solve(mdp, tol=1e-20))().converged


@pytest.mark.parametrize("entropy", [1e-9, 0.01, 10.0])
def test_the_soft_optimum_is_the_fixed_point_of_log_sum_exp(entropy):
    mdp = random_mdp(0, 6, 3, masked=True, ending=True)
    v = np.zeros(6)
    for _ in range(400):
        v = entropy * logsumexp(np.where(mdp.mask, mdp.rewards + 0.9 * dense_table(mdp) @ v, -np.inf) / entropy, 1)
    solution = mg.solve(mdp, entropy=entropy)
    np.testing.assert_allclose(solution.v, v, rtol=1e-12)
    np.testing.assert_allclose(mg.evaluate(mdp, solution.policy, entropy=entropy).v, v, rtol=1e-12)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_textbook_values(storage):
    # Puterman, Markov Decision Processes, example 6.2.1.
    puterman = {"P": np.array([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]]), "r": [[5, 10], [-1, np.nan]]}
    for gamma, values in ((0.9, [1, -10]), (0.95, [-60 / 7, -20])):
        mdp = build(puterman, storage, gamma=gamma, mask=[[True, True], [True, False]])
        np.testing.assert_allclose(mg.solve(mdp).v, values, rtol=1e-13)

    # The forest example of the MDP Toolbox.
    wait, cut = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3
    forest = build({"P": np.stack([wait, cut], 1), "r": [[0, 0], [0, 1], [4, 2]]}, storage, gamma=0.9)
    np.testing.assert_allclose(mg.solve(forest).v, [26.244, 29.484, 33.484], rtol=1e-13)

    # Sutton and Barto's 5 x 5 gridworld; the book prints one decimal.
    P, r = np.zeros((25, 4, 25)), np.zeros((25, 4))
    for state, action in np.ndindex(25, 4):
        cell = np.add(divmod(state, 5), [(-1, 0), (1, 0), (0, -1), (0, 1)][action])
        move = (cell @ [5, 1], 0) if cell.min() >= 0 and cell.max() < 5 else (state, -1)
        successor, r[state, action] = {1: (21, 10), 3: (13, 5)}.get(state, move)
        P[state, action, successor] = 1
    grid = build({"P": P, "r": r}, storage, gamma=0.9)
    uniform, best = mg.evaluate(grid, np.full((25, 4), 0.25)).v, mg.solve(grid).v
    np.testing.assert_allclose(
        uniform[np.r_[:5, 20:25]], [3.3, 8.8, 4.4, 5.3, 1.5, -1.9, -1.3, -1.2, -1.4, -2.0], atol=0.05
    )
    np.testing.assert_allclose(
        best[np.r_[:5, 20:25]], [22.0, 24.4, 22.0, 19.4, 17.5, 14.4, 16.0, 14.4, 13.0, 11.7], atol=0.05
    )
    assert best[1] == pytest.approx(10 / (1 - 0.9**5), rel=1e-13)


# From QuantEcon's policy iteration on Gymnasium 1.4's tables, with terminated transitions sent to a sink.
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("FrozenLake-v1", (0.06889090488900353, 0.5420259320004736)),
        ("FrozenLake8x8-v1", (0.006411114261567714, 0.4146403617999881)),
        ("CliffWalking-v1", (-7.458134171671002, -12.247897700103199)),
        ("Taxi-v4", (-1.2633230990396558, 6.327464314919365)),
    ],
)
def test_gymnasium_optimal_values(name, values):
    assert mg.solve(mg.from_gymnasium(name, gamma=0.9)).value == pytest.approx(values[0], rel=1e-12)
    assert mg.solve(mg.from_gymnasium(gymnasium.make(name), gamma=0.99)).value == pytest.approx(values[1], rel=1e-12)


class Table:
    def __init__(self, P):
        self.P = P


def test_repeated_successors_and_their_rewards_add_up():
    outcomes = [(0.25, 1, 4.0, False), (0.25, 1, 8.0, False), (0.5, 1, -2.0, True)]
    mdp = mg.from_gymnasium(Table({0: {0: outcomes, 1: outcomes}, 1: {1: [(1.0, 1, 1.0, False)]}}), gamma=0.5)
    np.testing.assert_allclose(mg.solve(mdp).v, [2 + 0.5 * 0.5 * 2, 2])
    np.testing.assert_array_equal(mdp.mask, [[True, True], [False, True]])


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Taxi-v4", {"fickle_passenger": True}, "fickle_passenger"),
        ("Blackjack-v1", {}, "no transition table"),
        ("FrozenLak-v1", {}, "Did you mean"),
        (
            gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), abs),
            {},
            "wrapper TransformReward",
        ),
        (Table({0: {0: [(0.5, 0, 0, False)]}}), {}, "0.5 at state 0, action 0"),
        (Table({0: {0: [(1.0, 4, 0, False)]}}), {}, "state 0, action 0 leads to 4, which is not among"),
        (Table({3: {1: [(1.0, 0, 0, False)]}}), {}, "state 3, action 1 leads to 0"),
        (Table({0: {1: [(1.0, 0, 0)]}}), {}, "P at state 0, action 1 must list"),
    ],
)
def test_environments_that_no_table_describes_are_refused(env, options, message):
    with pytest.raises(mg.InputError, match=message):
        mg.from_gymnasium(env, gamma=0.9, **options)


@pytest.mark.parametrize("trap", [False, True])
def test_bellman_steps_replace_a_direct_solve_only_where_they_are_as_accurate(trap):
    """A state that pays 1e-30 and leads only to itself is worth 1e-29, far below the rounding of the others."""
    garnet = mg.envs.garnet(0, 150, 3, 6, gamma=0.9)
    P, r = dense_table(garnet), np.array(garnet.rewards)
    if trap:
        P[0], r[0] = np.arange(150) == 0, 1e-30
    mdp = mg.MDP.from_arrays(P, r, gamma=0.9)
    truth = quantecon_values(mdp)
    truth[0] = 1e-29 if trap else truth[0]
    np.testing.assert_allclose(mg.solve(mdp).v, truth, rtol=1e-13)


def test_derivatives_of_q_follow_from_those_of_v():
    mdp = random_mdp(0, 6, 3)
    change = np.random.default_rng(0).normal(size=(6, 3))
    _, slopes = jax.jvp(lambda r: (lambda x: (x.v, x.q))(mg.solve(mdp.replace(rewards=r))), (mdp.rewards,), (change,))
    np.testing.assert_allclose(slopes[1], change + 0.9 * dense_table(mdp) @ slopes[0], rtol=1e-12)
    np.testing.assert_allclose(slopes[0], mg.evaluate(mdp.replace(rewards=change), mg.solve(mdp).actions).v, rtol=1e-12)
