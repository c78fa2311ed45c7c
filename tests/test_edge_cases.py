"""Error bounds, derivatives and inputs at the edge of what is valid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import random_mdp

import mdpgrad as mg
from mdpgrad.policies import Direct


@pytest.mark.parametrize(("S", "K", "dtype"), [(300, 300, "float64"), (1200, 1000, "float32")])
def test_error_bounds_cover_the_rounding_of_long_rows(S, K, dtype):
    successors = (np.arange(S)[:, None, None] + np.arange(K)[None, None]) % S
    mdp = mg.MDP.from_successors(successors, np.full((S, 1, K), 1 / K), np.ones(S), gamma=0.99, dtype=dtype)
    gamma, actions = float(mdp.gamma), np.zeros(S, int)
    results = [mg.evaluate(mdp, actions), mg.solve(mdp, tol=1e-9 if dtype == "float64" else 1)]
    for result in results:
        assert abs(np.asarray(result.v, float) - 1 / (1 - gamma)).max() <= result.error_bound
    over_time = mg.solve(mdp, horizon=50)
    assert abs(float(over_time.value) - (1 - gamma**50) / (1 - gamma)) <= over_time.error_bound


def test_long_rows_do_not_put_a_tolerance_out_of_reach():
    mdp = random_mdp(0, 400, 2, 0.999)
    mdp = mdp.replace(rewards=mdp.rewards + 5)
    assert mg.solve(mdp, tol=5e-8).error_bound <= 5e-8 < mg.solve(mdp).error_bound


@pytest.mark.parametrize("cycle", [1, 3])
def test_without_a_discount_the_error_bound_covers_a_gain_that_hides_in_a_tie(cycle):
    """Leaving pays 1e6. Going round pays a hair more than its share of that, for 1e12 steps."""
    p, prize, extra = 1e-12, 1e6, 1e-10
    P = np.stack([np.zeros((cycle, cycle)), (1 - p) * np.roll(np.eye(cycle), 1, 1)], 1)
    rewards, ending = np.tile([prize, prize * p + extra], (cycle, 1)), np.tile([1, p], (cycle, 1))
    solution = mg.solve(mg.MDP.from_arrays(P, rewards, gamma=1, ending=ending))
    assert abs(solution.value - (prize + extra / p)) <= solution.error_bound < 1e4


def test_without_a_discount_ties_are_judged_in_each_state():
    rewards = [[-1e16, -1e16], [1, 2]]
    solution = mg.solve(mg.MDP.from_arrays(np.zeros((2, 2, 2)), rewards, gamma=1, ending=np.ones((2, 2))))
    assert (solution.actions[1], solution.v[1]) == (1, 2)


def forked():
    """In state 0 all three actions tie, but only two lead to state 1, where two of three do."""
    return mg.MDP.from_arrays(
        np.eye(3)[[[1, 1, 2], [1, 1, 1], [2, 2, 2]]], [[0, 0, 0], [1, 1, 0], [1, 0, 0]], gamma=0.5
    )


@pytest.mark.parametrize("horizon", [None, 60])
def test_at_zero_entropy_the_slope_is_the_most_entropy_that_ties_allow(horizon):
    def tables(entropy):
        solution = mg.solve(forked(), entropy=entropy, horizon=horizon)
        return (solution.v, solution.q) if horizon is None else (solution.v[0], solution.q[0])

    in_state_1 = np.log(2) / (1 - 0.5)
    v, q = jax.jit(jax.jacrev(tables))(0.0)
    np.testing.assert_allclose(v, [np.log(2 * np.exp(0.5 * in_state_1) + 1), in_state_1, 0], rtol=1e-12)
    np.testing.assert_allclose(q[0], [0.5 * in_state_1] * 2 + [0], rtol=1e-12)


def test_the_soft_gap_has_its_slope_at_zero_entropy():
    bandit, pi = mg.envs.bandit([1, 1, 0], gamma=0.5), np.array([[0.2, 0.3, 0.5]])
    slope = jax.jit(jax.grad(lambda entropy: mg.theory.gap(bandit, pi, entropy=entropy)))(0.0)
    assert slope == pytest.approx((np.log(2) + (pi * np.log(pi)).sum()) / 0.5, rel=1e-12)


BANDIT, AT_THE_EDGE = mg.envs.bandit([1, 0, 0.5], gamma=0.9), jnp.array([[0.5, 0, 0.5]])


@pytest.mark.parametrize("regulariser", ["entropy", "barrier"])
def test_a_regulariser_is_infinitely_steep_at_probability_zero(regulariser):
    @jax.jit
    def both(weight):
        options = {"policy": Direct(), regulariser: weight}
        by_autodiff = jax.jacfwd(lambda pi: mg.objective(pi, BANDIT, **options))(AT_THE_EDGE)
        return by_autodiff, mg.policy_gradient(AT_THE_EDGE, BANDIT, **options)

    for weight in (0.1, 0.0):
        by_autodiff, by_formula = both(weight)
        np.testing.assert_array_equal(np.isfinite(by_autodiff), [[True, not weight, True]])
        np.testing.assert_allclose(by_autodiff, by_formula, rtol=1e-12)
    for function in (mg.policy_gradient, mg.check_gradient):
        with pytest.raises(mg.SolveError, match=r"is 0\.0 at state 0, action 1; a regulariser is infinitely steep"):
            function(AT_THE_EDGE, BANDIT, policy=Direct(), **{regulariser: 0.1})


@pytest.mark.parametrize("horizon", [None, 3])
def test_evaluate_at_probability_zero(horizon):
    def value(pi):
        return mg.evaluate(BANDIT, pi, entropy=0.1, horizon=horizon).value

    np.testing.assert_array_equal(np.isposinf(jax.grad(value)(AT_THE_EDGE)), AT_THE_EDGE == 0)
    assert np.isposinf(mg.evaluate(BANDIT, AT_THE_EDGE, entropy=0.1, horizon=horizon).advantage[..., 1]).all()
    # A probability that has underflowed is not free, and its logit's derivative is 0.
    through_softmax = jax.grad(lambda theta: value(mg.softmax(theta)))(jnp.array([[0.0, -800, 0]]))
    assert np.isfinite(through_softmax).all() and through_softmax[0, 0] > 0 == through_softmax[0, 1]


def test_replaced_rewards_leave_terminal_states_paying_nothing(tmp_path):
    P, r = np.array([[[0, 1.0]], [[0, 1]]]), np.array([[1.0], [5]])
    declared = mg.MDP.from_arrays(P, [1, 1], gamma=0.9, terminal=[False, True])
    # The same numbers, but here the last step merely happens to pay nothing so far.
    undeclared = mg.MDP.from_arrays(P * [[[1]], [[0]]], [[1], [0]], gamma=0.9, ending=[[0], [1]])
    for number, (mdp, paid) in enumerate([(declared, 0), (undeclared, 5)]):
        mg.save(mdp, tmp_path / f"{number}.npz")
        for model in (mdp, mg.load(tmp_path / f"{number}.npz"), mdp.replace(mask=mdp.mask)):
            assert model.replace(rewards=r).rewards[1, 0] == paid
        assert jax.jit(lambda mdp, r: mdp.replace(rewards=r).rewards)(mdp, r)[1, 0] == paid
    assert declared.replace(transitions=P, ending=np.zeros((2, 1)), rewards=r).rewards[1, 0] == 5


def test_a_long_distribution_gets_no_room_to_miss_one():
    S = 10**6
    mdp = mg.MDP.from_successors(np.arange(S).reshape(S, 1, 1), np.ones((S, 1, 1)), np.ones(S), gamma=0.5)
    with pytest.raises(mg.InputError, match=r"mu sums to 1\.4"):
        mg.evaluate(mdp, np.zeros(S, int), mu=np.full(S, 1.4 / S), horizon=1)
    with pytest.raises(mg.InputError, match=r"start sums to 1\.01"):
        mdp.replace(start=np.full(S, 1.01 / S))
    assert mg.evaluate(mdp, np.zeros(S, int), mu=np.full(S, 1.01 / S), horizon=1).value == pytest.approx(1, rel=1e-10)
