"""γ = 1, and finite horizons."""

import jax
import numpy as np
import pandas
import pytest
from jax.test_util import check_grads
from models import dense_table, logits, random_mdp, ring

import mdpgrad as mg

SOLVERS = ["direct", "iterative"]


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_gamblers_problem(solver):
    """Sutton and Barto's example 4.3. A stake of 0 ties with the best one and never ends."""
    capital, stake = np.indices((101, 51))
    outcomes = np.clip(np.stack([capital + stake, capital - stake], 2), 0, 100)
    options = {
        "mask": stake <= np.minimum(capital, 100 - capital),
        "terminal": np.isin(np.arange(101), [0, 100]),
    }
    mdp = mg.MDP.from_successors(
        outcomes, np.broadcast_to([0.4, 0.6], outcomes.shape), outcomes == 100, gamma=1, **options
    )
    solution = mg.solve(mdp, solver=solver)
    expected = [0.0020656247765443157, 0.16, 0.4, 0.40309843716481647, 0.64, 0.9643329672271288]
    np.testing.assert_allclose(solution.v[np.array([1, 25, 50, 51, 75, 99])], expected, rtol=1e-10)
    np.testing.assert_allclose(mg.evaluate(mdp, solution.actions).v, solution.v, atol=1e-12)
    assert solution.error_bound < 1e-11


def test_gradients_and_sweeps_without_a_discount():
    lake = mg.from_gymnasium("FrozenLake-v1", gamma=1)
    assert mg.check_gradient(logits(0, lake), lake, barrier=0.1).verdict == "agrees"
    np.testing.assert_allclose(mg.solve(lake).value, 14 / 17)
    runs = mg.sweep(lake.replace(gamma=0.5), steps=300, gamma=[0.9, 1], seed=range(4), mu="uniform")
    np.testing.assert_allclose(runs.value.sel(gamma=1)[:, -1], 14 / 17, rtol=1e-4)
    slope = jax.grad(lambda rewards: mg.solve(lake.replace(rewards=rewards)).value)(lake.rewards)
    np.testing.assert_allclose(slope.sum(1), mg.evaluate(lake, mg.solve(lake).policy).visits, rtol=1e-10)
    with pytest.raises(mg.InputError, match="needs gamma below 1"):
        mg.optimize(lake, steps=1, method=mg.methods.NaturalGradient())
    with pytest.raises(mg.InputError, match="theorems need it to be below 1"):
        mg.theory.smoothness(lake)


@pytest.mark.parametrize("solver", SOLVERS)
def test_what_never_ends_is_reported(solver):
    def stay_or_leave(stay, leave):
        return mg.MDP.from_arrays([[[1], [0]]], [[stay, leave]], gamma=1, ending=[[0, 1]])

    for mdp in (random_mdp(0, 30, 2, 1), ring(2000, 1, (1, 2)), stay_or_leave(0, 1)):
        with pytest.raises(mg.SolveError, match="never ends"):
            mg.evaluate(mdp, np.zeros(mdp.n_states, int), solver=solver)
    assert mg.solve(stay_or_leave(-1, -5), solver=solver).value == -5
    assert mg.solve(stay_or_leave(0, 5), solver=solver).actions[0] == 1
    np.testing.assert_allclose(mg.solve(stay_or_leave(-1, 0), entropy=1, solver=solver).value, -np.log1p(-np.exp(-1)))
    for mdp, entropy in (
        (stay_or_leave(1, 5), 0),
        (stay_or_leave(0, -5), 0),
        (stay_or_leave(0.1, 0), 1),
        (stay_or_leave(0, 1), 0.1),
        (stay_or_leave(0, 0), 1),
    ):
        with pytest.raises(mg.SolveError, match="unbounded, or is reached only by a policy that never ends"):
            mg.solve(mdp, entropy=entropy, solver=solver)
    values = jax.vmap(
        lambda gamma: mg.objective(np.zeros((3, 2)), random_mdp(0, 3, 2).replace(gamma=gamma), solver=solver)
    )
    np.testing.assert_array_equal(np.isnan(values(np.array([0.9, 1]))), [False, True])


def gambler(gamma):
    """With 0 and 100 as absorbing states."""
    capital, stake = np.indices((101, 51))
    outcomes, mask = np.stack([capital + stake, capital - stake], 2), stake <= np.minimum(capital, 100 - capital)
    wins = (outcomes == 100) & (capital < 100)[..., None]
    return mg.MDP.from_successors(outcomes, np.broadcast_to([0.4, 0.6], outcomes.shape), wins, gamma=gamma, mask=mask)


@pytest.mark.parametrize("solver", SOLVERS)
def test_absorbing_states_that_pay_nothing_end_an_episode(solver):
    values = jax.jit(lambda mdp: mg.solve(mdp, solver=solver).v)(gambler(0.5).replace(gamma=1))
    np.testing.assert_allclose(values[np.array([0, 25, 50, 75, 100])], [0, 0.16, 0.4, 0.64, 0], rtol=1e-10)


def test_absorbing_states_act_as_terminal_ones_in_gradients_and_sweeps():
    P = np.random.default_rng(0).dirichlet(np.ones(4), (4, 2))
    P[3] = np.eye(4)[3]
    r = np.vstack([np.random.default_rng(1).normal(size=(3, 2)), [0, 0]])
    plain, marked = (mg.MDP.from_arrays(P, r, gamma=1, terminal=terminal) for terminal in (None, [3]))
    theta, options = logits(0, plain), {"steps": 5, "step_size": 0.1, "gamma": [0.9, 1], "seed": range(2)}
    np.testing.assert_allclose(jax.grad(mg.objective)(theta, plain), mg.policy_gradient(theta, marked), atol=1e-14)
    expected = mg.sweep(marked, **options)
    for source in (plain, lambda key: plain):
        np.testing.assert_allclose(mg.sweep(source, **options).gap, expected.gap, rtol=1e-11)
    discounted = mg.evaluate(plain.replace(gamma=0.9), mg.softmax(theta))
    np.testing.assert_allclose(discounted.occupancy.sum(), 1)
    with pytest.raises(mg.SolveError, match="looping through state 3"):
        mg.solve(plain, entropy=0.1)
    leaky = mg.MDP.from_arrays([[[1, 1e-20]], [[0, 0]]], [0, 1], gamma=1, ending=[[0], [1]])
    with pytest.raises(mg.SolveError):
        mg.solve(leaky)


def dead_end(wait):
    rows = [("home", "safe", "goal", 1, 3), ("home", "risky", "goal", 0.5, 1), ("home", "risky", "slope", 0.5, 1)]
    rows += [
        ("slope", "wait", "ditch", 0.5, -2),
        ("slope", "wait", "home", 0.5, -2),
        ("ditch", "wait", "ditch", 1, wait),
    ]
    return mg.load(pandas.DataFrame(rows, columns=["s", "a", "s'", "p", "cost"]), gamma=1, start={"home": 1})


def test_a_dead_end_that_can_be_avoided_costs_without_limit():
    mdp = dead_end(wait=1)
    best = mg.solve(mdp)
    assert best.to_frame().cost.to_dict() == {"home": 3, "slope": np.inf, "ditch": np.inf, "goal": 0}
    assert best.value == -3 and best.q[0, 1] == -np.inf and best.converged and not best.is_terminal[2]
    found = mg.evaluate(mdp, best.policy, mu=[0, 1, 0, 0])
    np.testing.assert_array_equal([found.v, found.visits], [best.v, [0.5, 1, np.inf, 0.5]])
    with pytest.raises(mg.SolveError, match="from state 'ditch' this policy never ends"):
        mg.evaluate(mdp, [1, 2, 2, 0])
    with pytest.raises(mg.SolveError, match="from state 'ditch' this policy never ends"):
        mg.optimize(mdp, steps=1, step_size=0.1)
    with pytest.raises(mg.SolveError, match=r"unbounded.*looping through state 'ditch'"):
        mg.solve(dead_end(wait=-1))


def test_a_dead_end_may_gain_on_some_steps_if_its_loop_loses():
    def solved(gain):
        rewards = [[-3, 0], [gain, gain], [-2, -2], [0, 0]]
        successors = np.array([[3, 1], [2, 2], [1, 1], [3, 3]])[..., None]
        return mg.solve(mg.MDP.from_successors(successors, np.ones((4, 2, 1)), rewards, gamma=1))

    np.testing.assert_array_equal(solved(1).v, [-3, -np.inf, -np.inf, 0])
    with pytest.raises(mg.SolveError, match="looping through state 1"):
        solved(2)


@pytest.mark.parametrize("seed", range(6))
def test_dead_ends_are_where_the_cost_of_a_long_horizon_keeps_growing(seed):
    rng = np.random.default_rng(seed)
    successors = rng.integers(12, size=(12, 2, 2))
    successors[:2] = rng.integers(2, size=(2, 2, 2))
    successors[2] = 11
    mdp = mg.MDP.from_successors(successors, np.full((12, 2, 2), 0.5), -1 - rng.random((12, 2)), gamma=1, terminal=[11])
    long = np.asarray(mg.solve(mdp, horizon=20_000).v)
    np.testing.assert_allclose(mg.solve(mdp).v, np.where(long[0] < long[100] - 1e-6, -np.inf, long[0]), rtol=1e-10)


# The chance of reaching the goal within Gymnasium's time limit, from backward induction in QuantEcon.
@pytest.mark.parametrize(
    ("name", "limit", "chance"),
    [("FrozenLake-v1", 100, 0.7441902878292697), ("FrozenLake8x8-v1", 200, 0.9132201502016295)],
)
def test_lakes_within_their_time_limits(name, limit, chance):
    lake = mg.from_gymnasium(name, gamma=1)
    solution = mg.solve(lake, horizon=limit)
    np.testing.assert_allclose(solution.value, chance, rtol=1e-12)
    np.testing.assert_allclose(mg.evaluate(lake, solution.actions, horizon=limit).v, solution.v, atol=1e-14)
    assert mg.evaluate(lake, solution.policy[0], horizon=limit).value < chance - 1e-4


@pytest.mark.parametrize("entropy", [0, 0.3])
def test_a_long_horizon_is_the_infinite_one_and_is_differentiable(entropy):
    mdp = random_mdp(0, 4, 3, 0.6, masked=True, ending=True)
    finite, infinite = mg.solve(mdp, entropy=entropy, horizon=80), mg.solve(mdp, entropy=entropy)
    np.testing.assert_allclose(
        [finite.v[0], mg.evaluate(mdp, finite.policy, entropy=entropy, horizon=80).v[0]], [infinite.v] * 2
    )
    visits = mg.evaluate(mdp, infinite.policy, horizon=80).visits.sum(0)
    np.testing.assert_allclose(visits, mg.evaluate(mdp, infinite.policy).visits)
    check_grads(jax.jit(lambda r: mg.solve(mdp.replace(rewards=r), entropy=entropy, horizon=3).v), (mdp.rewards,), 1)
    assert finite.to_frame().shape[0] == 80 * 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_shortest_path_on_which_a_random_walk_would_take_an_age(dtype):
    reset_or_advance = np.stack([np.zeros(80, int), np.minimum(np.arange(80) + 1, 79)], 1)[..., None]
    options = {"gamma": 1, "terminal": np.arange(80) == 79, "dtype": dtype}
    assert mg.solve(mg.MDP.from_successors(reset_or_advance, np.ones((80, 2, 1)), -np.ones(80), **options)).v[0] == -79


def test_the_returned_policy_has_the_reported_value_in_float32():
    garnet = mg.envs.garnet(0, 1600, 3, 3, gamma=0.5)
    arrays = (garnet.successors, 0.998 * garnet.transitions, garnet.rewards)
    mdp = mg.MDP.from_successors(*arrays, gamma=1, ending=np.full((1600, 3), 0.002), dtype="float32")
    solution = mg.solve(mdp)
    pairs = (np.arange(1600), np.asarray(solution.actions))
    v = np.linalg.solve(np.eye(1600) - dense_table(mdp)[pairs], np.asarray(mdp.rewards)[pairs])
    np.testing.assert_allclose(solution.v, v, rtol=1e-3)


def test_the_line_search_takes_long_episodes_that_pay_and_none_that_do_not():
    """State 0 pays for each step. State 1 is never reached, and costs a fortune."""
    ending = np.array([[1e-5, 1e-6], [1, 1]])
    P = np.stack([1 - ending, 0 * ending], 2)
    mdp = mg.MDP.from_arrays(P, [[1, 1], [-1e17, -1e17]], gamma=1, ending=ending, start=[1, 0])
    np.testing.assert_allclose(mg.optimize(mdp, steps=200).history.value[-1], 1e6, rtol=1e-9)
    lake = mg.from_gymnasium("FrozenLake-v1", gamma=1)
    history = mg.optimize(lake, steps=1000, mu="uniform", record={"length": lambda point: point.visits.sum()}).history
    assert history.gap[-1] < 1e-20 and history.length[-1] < 100
