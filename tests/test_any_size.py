"""Each entry is right relative to itself, whichever kernel serves the call."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from models import as_dense, assert_entries_close, logits, ring
from scipy import special

import mdpgrad as mg
from mdpgrad.linear.choice import DIRECT_LIMIT, choose_kernel
from mdpgrad.linear.kernels.elimination import Elimination
from mdpgrad.linear.kernels.iterative import Iterative, JacobiOrLU
from mdpgrad.linear.repacking import BATCHED_DENSE_LIMIT
from mdpgrad.values import policy_iteration
from mdpgrad.values.formulas import PolicyValues
from mdpgrad.values.softmax import from_probabilities

GAMMA, RTOL = 0.8, 1e-10


def spanning(seed, S, shape):
    """Eleven classes of states, each of which reaches the next with a chance of 1e-10. Only the last one pays.

    Values rise and visits fall by 100 orders of magnitude along them. Odd seeds have rewards of both signs.
    """
    rng, level = np.random.default_rng(seed), np.arange(S) * 11 // S
    first, size = np.searchsorted(level, np.arange(12)), np.bincount(level)
    offsets = rng.integers(S, size=(S, 2, 3)) if shape == "wide" else np.arange(S)[:, None, None] + [[-1, 0, 1]] * 2
    successors = first[level, None, None] + offsets % size[level, None, None]
    successors[..., 0] = first[np.minimum(level + 1, 10), None]
    probabilities = np.concatenate([1e-10 * rng.uniform(0.1, 1, (S, 2, 1)), rng.dirichlet([1, 1], (S, 2))], 2)
    rewards = rng.uniform(-1 if seed % 2 else 0, 1, (S, 2)) * (level == 10)[:, None]
    mdp = mg.MDP.from_successors(successors, probabilities, rewards, gamma=GAMMA, start=np.arange(S) == 0)
    return mdp, (as_dense(mdp) if shape == "dense" else mdp)


class Truth(NamedTuple):
    v: np.ndarray
    q: np.ndarray
    #: V for the absolute rewards, by which errors are measured, and Q likewise.
    size: np.ndarray
    q_size: np.ndarray


def by_bellman_steps(mdp, pi=None):
    """For a policy, or the optimum. The series has no cancellation but that of the rewards' signs."""
    successors, P, r, gamma = map(np.asarray, (mdp.successors, mdp.transitions, mdp.rewards, mdp.gamma))
    v = size = np.zeros(len(r))
    while True:
        q, q_size = (x + gamma * (P * y[successors]).sum(2) for x, y in ((r, v), (abs(r), size)))
        weights = np.eye(r.shape[1])[np.where(mdp.mask, q, -np.inf).argmax(1)] if pi is None else pi
        before, v, size = (v, size), (weights * q).sum(1), (weights * q_size).sum(1)
        if (abs(np.subtract(before, (v, size))) <= 1e-14 * size).all():
            return Truth(v, q, size, q_size)


def visits_by_steps(mdp, pi):
    successors, flow = np.ravel(mdp.successors), float(mdp.gamma) * np.asarray(mdp.transitions) * pi[..., None]
    visits = start = np.asarray(mdp.start)
    while True:
        before, visits = visits, start + np.bincount(successors, (flow * visits[:, None, None]).ravel(), len(pi))
        if (visits - before <= 1e-14 * visits).all():
            return visits


def assert_within(actual, expected, size, name):
    worst = (abs(np.asarray(actual) - expected) / np.maximum(size, 1e-300)).max()
    assert worst <= RTOL, f"{name} is off by {worst:.2g} of its own size"


def assert_gradient_is_right(gradient, mdp, theta):
    pi = special.softmax(theta, 1)
    truth, weights = by_bellman_steps(mdp, pi), visits_by_steps(mdp, pi)[:, None] * pi
    expected, size = weights * (truth.q - truth.v[:, None]), weights * (truth.q_size + truth.size[:, None])
    assert_within(gradient, expected, size, "the gradient")


def everything(mdp, theta):
    return mg.evaluate(mdp, mg.softmax(theta)), mg.solve(mdp), mg.policy_gradient(theta, mdp)


CASES = [
    (18, "wide", False, "BlockLU"),
    (19, "dense", True, "DenseLU"),
    (DIRECT_LIMIT, "wide", True, "DenseLU"),
    (DIRECT_LIMIT + 1, "wide", True, "Iterative"),
    (DIRECT_LIMIT + 1, "dense", False, "Iterative"),
    (DIRECT_LIMIT, "narrow", False, "Elimination"),
    (DIRECT_LIMIT + 1, "narrow", False, "Elimination"),
]


@pytest.mark.parametrize(("S", "shape", "under_jit", "kernel"), CASES)
def test_values_visits_gradients_and_the_optimum(S, shape, under_jit, kernel):
    def traced(mdp, theta):
        assert type(choose_kernel(mdp, "auto")).__name__ == kernel
        return everything(mdp, theta)

    call = jax.jit(traced) if under_jit else traced
    for seed in range(4):
        sparse, mdp = spanning(seed, S, shape)
        theta = logits(seed, mdp)
        pi, (result, solution, gradient) = special.softmax(theta, 1), call(mdp, theta)
        truth, best, visits = by_bellman_steps(sparse, pi), by_bellman_steps(sparse), visits_by_steps(sparse, pi)
        assert truth.size.min() < 1e-95 * truth.size.max() and visits[-1] < 1e-95
        assert result.converged and solution.converged
        assert_within(result.v, truth.v, truth.size, "V")
        assert_within(result.visits, visits, visits, "visits")
        assert_within(solution.v, best.v, best.size, "V*")
        assert_within(best.q[np.arange(S), solution.actions], best.v, best.size, "the best action")
        assert_gradient_is_right(gradient, sparse, theta)


@pytest.mark.parametrize(
    ("S", "shape", "runs"), [(BATCHED_DENSE_LIMIT, "wide", 32), (600, "wide", 1), (6000, "wide", 2)]
)
def test_sweeps_record_tiny_values_and_gaps(S, shape, runs):
    mdp, _ = spanning(0, S, shape)
    options = {"steps": 3, "step_size": 1e93, "seed": range(runs), "batch_size": runs}
    run = mg.sweep(mdp, record={"slope": lambda point: point.gradient}, **options).isel(seed=-1, step=-1)
    value = by_bellman_steps(mdp, special.softmax(run.params.values, 1)).v[0]
    assert run.status == "ok"
    np.testing.assert_allclose([run.value, run.gap], [value, by_bellman_steps(mdp).v[0] - value], rtol=RTOL)
    assert_gradient_is_right(run.slope.values, mdp, run.params.values)


def test_a_rapidly_mixing_run_with_tiny_entries_is_factored():
    mdp, pi = spanning(0, 60, "wide")[0], np.full((60, 2), 0.5)
    solve = jax.jit(lambda mdp: PolicyValues(mdp, policy, None, JacobiOrLU(), mdp.start).v)
    policy, truth = from_probabilities(pi), by_bellman_steps(mdp, pi)
    assert_within(solve(mdp), truth.v, truth.size, "V")


def grid(n, **options):
    return mg.envs.gridworld(["S" + "." * (n - 1)] + ["." * n] * (n - 2) + ["." * (n - 1) + "G"], **options)


def test_autodiff_and_its_check_on_a_grid_whose_values_fall_from_cell_to_cell():
    mdp = grid(70, gamma=0.5, slip=0.1)
    assert isinstance(choose_kernel(mdp, "auto"), Iterative)
    theta, pi = np.zeros((4900, 4)), np.asarray(mdp.mask / mdp.mask.sum(1, keepdims=True))
    truth, visits = by_bellman_steps(mdp, pi), visits_by_steps(mdp, pi)
    assert truth.v[0] < 1e-70
    right = visits[:, None] * pi * (truth.q - truth.v[:, None])
    report = mg.check_gradient(theta, mdp, gradient=lambda *_: right)
    assert (report.verdict, report.n_unresolved) == ("agrees", 0)
    assert_within(report.autodiff, right, (visits * truth.size)[:, None], "autodiff")
    flipped = np.where(np.arange(4900)[:, None] < 2450, -right, right)
    assert mg.check_gradient(theta, mdp, gradient=lambda *_: flipped).verdict == "differs"


def test_the_best_policy_leads_to_the_goal_from_every_cell_of_a_large_grid():
    n = 110
    mdp = grid(n, gamma=0.5)
    assert isinstance(choose_kernel(mdp, "auto"), Iterative)
    solution, cells = mg.solve(mdp), np.arange(n * n - 1)
    distance = 2 * (n - 1) - np.add(*divmod(np.arange(n * n), n))
    assert_entries_close(solution.v[:-1], 0.5 ** (distance[:-1] - 1), RTOL)
    assert (distance[np.asarray(mdp.successors)[cells, solution.actions[:-1], 0]] == distance[:-1] - 1).all()
    always_left = mg.optimize(mdp, steps=0, init=np.tile([2000.0, 0, 0, 0], (n * n, 1))).history.gap[0]
    assert always_left == pytest.approx(0.5 ** (2 * n - 3), rel=RTOL, abs=0)


def test_one_costly_state_spoils_no_other():
    S = DIRECT_LIMIT + 100
    garnet = mg.envs.garnet(0, S, 3, 3, gamma=GAMMA)
    successors, rewards = np.asarray(garnet.successors) % (S - 1), np.array(garnet.rewards)
    successors[-1], rewards[-1] = S - 1, -1e100
    mdp = mg.MDP.from_successors(successors, garnet.transitions, rewards, gamma=GAMMA, start=np.arange(S) == 0)
    best, uniform, solution = by_bellman_steps(mdp), np.full((S, 3), 1 / 3), mg.solve(mdp)
    assert_entries_close(solution.v, best.v, RTOL)
    np.testing.assert_array_equal(solution.actions, best.q.argmax(1))
    assert mg.theory.gap(mdp, uniform) == pytest.approx(best.v[0] - by_bellman_steps(mdp, uniform).v[0], rel=RTOL)


def test_states_that_reach_no_reward_are_worth_exactly_nothing():
    S = DIRECT_LIMIT + 1
    mdp, _ = spanning(0, S, "wide")
    mdp = mdp.replace(rewards=np.broadcast_to(np.arange(S)[:, None] < S // 2, (S, 2)))
    v, truth = jax.jit(mg.evaluate)(mdp, np.full((S, 2), 0.5)).v, by_bellman_steps(mdp, np.full((S, 2), 0.5)).v
    assert (truth == 0).sum() > S / 3
    np.testing.assert_allclose(v, truth, rtol=RTOL, atol=0)


def shuffled(mdp):
    """The same model with its states and each state's actions in another order, and the states' old numbers."""
    rng, (S, A) = np.random.default_rng(0), mdp.rewards.shape
    order, actions = rng.permutation(S), rng.permuted(np.tile(np.arange(A), (S, 1)), axis=1)
    successors, P, r = (np.asarray(x)[order[:, None], actions] for x in (mdp.successors, mdp.transitions, mdp.rewards))
    return mg.MDP.from_successors(np.argsort(order)[successors], P, r, gamma=mdp.gamma), order


@pytest.fixture
def few_rounds(monkeypatch, request):
    """Policy iteration fails after 20 rounds, where passing news on state by state would take thousands."""
    monkeypatch.setattr(policy_iteration, "_most_rounds", lambda _: getattr(request, "param", 20))
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_long_chains_take_a_few_rounds_of_policy_iteration(few_rounds):
    H = 30_000
    chain, order = shuffled(mg.envs.chain(H, gamma=0.99))
    assert isinstance(choose_kernel(chain, "auto"), Elimination)
    hard, soft = (mg.solve(chain, entropy=np.array(entropy)) for entropy in (0, 1e-140))
    assert_entries_close(hard.v, 100 * 0.99 ** (H + 1 - order), RTOL)
    assert_entries_close(soft.v, hard.v, 1e-8)

    river, order = shuffled(mg.envs.river_swim(1600, gamma=0.9999))
    swimming = mg.evaluate(mg.envs.river_swim(1600, gamma=0.9999), np.ones(1600, int)).v[order]
    assert_entries_close(jax.jit(mg.solve)(river).v, swimming, RTOL)


@pytest.mark.parametrize("few_rounds", [4], indirect=True)
@pytest.mark.parametrize("H", [2000, 16_000])
def test_a_longer_chain_takes_no_more_rounds(few_rounds, H):
    assert mg.solve(mg.envs.chain(H, gamma=0.999)).value == pytest.approx(1000 * 0.999 ** (H + 1), rel=RTOL, abs=0)


def test_a_bare_solve_compiles_policy_iteration_only_if_sweeps_are_not_enough(compilations):
    for gamma in (0.5, 0.9999):
        mdp = ring(2003, gamma)
        compilations.clear()
        v = np.asarray(mg.solve(mdp, solver="iterative", tol=1e-6).v)
        assert len(compilations) == 1  # first the sweeps, and for the second model the rest
        np.testing.assert_allclose(v, gamma ** (-np.arange(2003) % 2003) / (1 - gamma**2003), atol=1e-6)


def test_a_long_path_without_a_discount(few_rounds):
    S = 20_000
    successors = np.clip(np.arange(S)[:, None, None] + np.array([[-1], [1]]), 0, S - 1)
    path = mg.MDP.from_successors(successors, np.ones((S, 2, 1)), -np.ones(S), gamma=1, terminal=np.arange(S) == S - 1)
    np.testing.assert_array_equal(mg.solve(path).v, np.arange(S) - (S - 1))
    # With free moves and a price for leaving, it is best never to leave.
    with pytest.raises(mg.SolveError, match="never ends"):
        mg.solve(path.replace(rewards=-1.0 * (successors[..., 0] == S - 1)))


def test_distances_by_elimination_are_shortest_paths():
    mdp = ring(200, 0.9, (1, -7))
    kernel = choose_kernel(mdp, "auto")
    (rows, columns), rng = mdp.storage.rows.edges(), np.random.default_rng(0)
    lengths, exits = rng.uniform(1, 9, len(rows)), np.where(np.arange(200) % 83, np.inf, 5.0)
    expected = exits.copy()
    for _ in range(200):
        np.minimum.at(expected, rows, lengths + expected[columns])
    np.testing.assert_allclose(jax.jit(Elimination.distances)(kernel, lengths, exits), expected, rtol=1e-13)


@pytest.mark.parametrize("under_jit", [False, True])
def test_float32_visits_at_a_state_that_all_others_lead_to(under_jit):
    S = 100_000
    successors = np.stack([np.zeros(S, int), (np.arange(S) + 1) % S], 1)[:, None]
    mdp = mg.MDP.from_successors(successors, np.tile([0.75, 0.25], (S, 1, 1)), np.ones(S), gamma=0.9, dtype="float32")
    occupancy = (jax.jit(mg.evaluate) if under_jit else mg.evaluate)(mdp, np.zeros(S, int)).occupancy
    np.testing.assert_allclose([np.sum(np.asarray(occupancy), dtype=float), occupancy[0]], [1, 0.9 * 0.75], rtol=2e-5)
