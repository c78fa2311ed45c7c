"""`criterion="average"`, against linear programmes and 120-digit arithmetic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from models import assert_entries_close, assert_is_the_same_run, dense_table, logits, random_mdp, ring
from scipy import optimize, sparse, stats

import mdpgrad as mg

M = mg.methods
AVERAGE = {"criterion": "average"}
evaluate, solve, objective, policy_gradient = (
    functools.partial(f, **AVERAGE) for f in (mg.evaluate, mg.solve, mg.objective, mg.policy_gradient)
)


def best_gain(mdp):
    """max r·x over the stationary laws x of states and actions."""
    S, A = mdp.mask.shape
    balance = sparse.csr_array(dense_table(mdp).reshape(-1, S).T) - sparse.kron(sparse.eye(S), np.ones((1, A)))
    sides = {"A_eq": sparse.vstack([balance, np.ones((1, S * A))]), "b_eq": np.arange(S + 1) == S}
    return -optimize.linprog(-np.ravel(mdp.rewards), bounds=[(0, x) for x in np.ravel(mdp.mask) * 1], **sides).fun


def deterministic(seed, S, A=3, steps=None):
    """Action 0 goes round a circle, so all states communicate, but most policies have several cycles."""
    rng = np.random.default_rng(seed)
    jumps = rng.integers(S, size=(S, A)) if steps is None else rng.choice(steps, (S, A))
    jumps[:, 0] = 1
    successors = (np.arange(S)[:, None] + jumps)[..., None] % S
    return mg.MDP.from_successors(successors, np.ones((S, A, 1)), rng.random((S, A)), gamma=0.9)


def periodic(S, period=3):
    rng = np.random.default_rng(0)
    successors = period * rng.integers(S // period, size=(S, 2, 3)) + (np.arange(S)[:, None, None] + 1) % period
    successors[..., 0] = (np.arange(S)[:, None] + 1) % S
    return mg.MDP.from_successors(successors, rng.dirichlet(np.ones(3), (S, 2)), rng.random((S, 2)), gamma=0.9)


MODELS = {
    "masked": lambda: random_mdp(0, 6, 3, masked=True),
    "periodic": lambda: periodic(300),
    "cycles": lambda: deterministic(0, 6),
    "long cycles": lambda: deterministic(1, 300, steps=range(-3, 4)),
}


@pytest.mark.parametrize(
    ("name", "solver"), [*((name, "auto") for name in MODELS), ("periodic", "iterative"), ("masked", "iterative")]
)
def test_the_optimum_is_that_of_a_linear_programme_and_its_policy_earns_it(name, solver):
    mdp = MODELS[name]()
    solution = solve(mdp, solver=solver)
    assert solution.value == pytest.approx(best_gain(mdp), abs=1e-9) and solution.error_bound < 1e-11
    q = mdp.rewards - solution.value + dense_table(mdp) @ np.asarray(solution.v)
    np.testing.assert_allclose(np.where(mdp.mask, q, -np.inf).max(1), solution.v, atol=1e-11)
    found = evaluate(mdp, solution.actions, solver=solver)
    assert abs(found.value - solution.value) <= found.error_bound + solution.error_bound < 1e-10
    assert abs(found.occupancy @ solution.v) < 1e-10


def test_every_communicating_model_is_solved():
    for seed in range(40):
        mdp = deterministic(seed, 6)
        mdp = mdp.replace(rewards=np.round(3 * mdp.rewards)) if seed % 2 else mdp  # ties among cycles
        solution = solve(mdp)
        assert solution.value == pytest.approx(best_gain(mdp), abs=1e-9)
        assert evaluate(mdp, solution.actions).value == pytest.approx(float(solution.value), abs=1e-13)


def test_a_costly_move_to_a_slightly_better_loop_is_made():
    mdp = mg.MDP.from_arrays(np.eye(2)[[[0, 1], [1, 0]]], [[1, -1e3], [1.001, -1e3]], gamma=0.9)
    solution = solve(mdp)
    assert solution.value == pytest.approx(1.001, abs=1e-11) and solution.actions.tolist() == [1, 0]


def test_the_published_gains_of_the_forest_and_of_access_control():
    assert solve(mg.envs.forest()).value == pytest.approx(3.24, abs=1e-13)
    busy, accepts = np.arange(11)[:, None, None], np.arange(2)[None, :, None]
    then = stats.binom.pmf(np.arange(11)[None, None], np.minimum(busy + accepts, 10), 0.94)
    P = np.broadcast_to(then[:, None, :, :, None] / 4, (11, 4, 2, 11, 4)).reshape(44, 2, 44)
    rewards = np.outer(np.tile([1, 2, 4, 8], 11), [0, 1])
    mdp = mg.MDP.from_arrays(P, rewards, gamma=0.5, mask=(np.arange(44)[:, None] < 40) | (rewards == 0))
    # From policy iteration in 120 digits. A linear programme at its usual tolerance gives 2.7476419339.
    assert solve(mdp).value == pytest.approx(2.74764195057249, abs=1e-13)


@pytest.mark.parametrize("scale", [1, 12])
@pytest.mark.parametrize("name", ["masked", "cycles"])
def test_values_and_gradients_are_right_entry_by_entry_also_for_nearly_deterministic_policies(name, scale):
    for seed in range(4):
        mdp = MODELS[name]() if name == "masked" else deterministic(seed, 6)
        theta, mask = logits(seed, mdp, scale), np.asarray(mdp.mask)

        def exactly(x, mdp=mdp, mask=mask):
            return oracle.long_run(oracle.softmax(x, mask), oracle.exact(dense_table(mdp)), oracle.exact(mdp.rewards))

        found = evaluate(mdp, mg.softmax(theta, mask))
        for field, expected in exactly(oracle.exact(theta)).items():
            assert_entries_close(getattr(found, field), oracle.rounded(expected), 1e-8, field)
        expected = oracle.rounded(oracle.gradient(lambda x: exactly(x)["value"], oracle.exact(theta)))
        for gradient in (policy_gradient, jax.grad(objective)):
            assert_entries_close(gradient(theta, mdp), expected, 1e-7)
        assert mg.check_gradient(theta, mdp, **AVERAGE).verdict in ("agrees", "unresolved")[: 1 + (scale > 1)]


def test_a_gain_of_1e_minus_40_keeps_its_digits():
    successors = np.clip(np.arange(82)[:, None] + np.array([[1, -1, -1, -1]]), 0, 81)[..., None]
    mdp = mg.MDP.from_successors(successors, np.ones((82, 4, 1)), np.arange(82) == 81, gamma=0.9)
    theta = np.zeros(mdp.mask.shape)
    # Its law falls by 3 from each state to the next.
    found = evaluate(mdp, mg.softmax(theta))
    expected = oracle.long_run(*map(oracle.exact, (mg.softmax(theta), dense_table(mdp), mdp.rewards)))
    assert 0 < found.value < 1e-35
    for field in expected:
        assert_entries_close(getattr(found, field), oracle.rounded(expected[field]), 1e-10, field)
    assert mg.check_gradient(theta, mdp, **AVERAGE).verdict == "agrees"


@pytest.mark.parametrize("scale", [1, 12])
def test_second_derivatives_in_the_policy_the_rewards_and_the_transitions(scale):
    mdp, rng = deterministic(2, 4, 2), np.random.default_rng(0)
    point = [logits(3, mdp, scale), np.asarray(mdp.rewards), dense_table(mdp)]
    moves = [rng.normal(size=x.shape) for x in point]
    moves[2] *= point[2] if scale > 1 else 1
    mdp = mg.MDP.from_arrays(point[2], point[1], gamma=0.9)

    def ours(t):
        theta, r, P = (x + t * move for x, move in zip(point, moves, strict=True))
        found = mg.evaluate(mdp.replace(rewards=r, transitions=P), mg.softmax(theta), entropy=0.1, **AVERAGE)
        return jnp.stack([found.value, found.occupancy[1], found.v[2]])

    def exactly(t):
        theta, r, P = (oracle.exact(x) + oracle.exact(move) * t for x, move in zip(point, moves, strict=True))
        found = oracle.long_run(oracle.softmax(theta), P, r, 0.1)
        return np.array([found["value"], found["occupancy"][1], found["v"][2]])

    behind, here, ahead = (exactly(oracle.STEP * k) for k in (-1, 0, 1))
    first, second = jax.jit(lambda t: jax.jvp(jax.jacrev(ours), (t,), (1.0,)))(0.0)
    assert_entries_close(first, oracle.rounded((ahead - behind) / (2 * oracle.STEP)), 1e-7)
    assert_entries_close(second, oracle.rounded((ahead - 2 * here + behind) / oracle.STEP**2), 1e-6)


@pytest.mark.parametrize("entropy", [0, 0.3])
def test_the_optimum_has_the_derivatives_of_finite_differences(entropy):
    mdp, other = random_mdp(1, 4, 2), random_mdp(2, 4, 2)

    def optimum(t):
        P = (1 - t) * mdp.transitions + t * other.transitions
        found = solve(
            mdp.replace(transitions=P, rewards=mdp.rewards + t * other.rewards), entropy=entropy and entropy + t
        )
        return jnp.concatenate([found.value[None], found.v, found.q.ravel(), found.policy.ravel()])

    behind, here, ahead = (optimum(0.2 + 1e-4 * k) for k in (-1, 0, 1))
    first, second = jax.jit(lambda t: jax.jvp(jax.jacrev(optimum), (t,), (1.0,)))(0.2)
    np.testing.assert_allclose(first, (ahead - behind) / 2e-4, atol=1e-6)
    np.testing.assert_allclose(second, (ahead - 2 * here + behind) / 1e-8, atol=1e-4)


def test_the_soft_optimum_of_a_bandit_and_of_a_ring_is_a_log_sum_exp():
    rewards = np.array([1.0, 0.2])
    for mdp in (mg.envs.bandit(rewards), ring(5, 0.9, (1, 1), np.tile(rewards, (5, 1)))):
        assert solve(mdp, entropy=0.5).value == pytest.approx(0.5 * np.log(np.exp(2 * rewards).sum()), abs=1e-14)


def two_rings(S, rewards):
    """And a last state that leads into either."""
    successors = np.stack([np.append((np.arange(2 * S) + 2) % (2 * S), end) for end in (0, 1)], 1)[:, None]
    probabilities = np.broadcast_to([0.25, 0.75], successors.shape)
    options = {"gamma": 0.9, "start": np.arange(2 * S + 1) == 2 * S, "states": [f"s{i}" for i in range(2 * S + 1)]}
    return mg.MDP.from_successors(successors, probabilities, np.append(np.tile(rewards, S // 2), 5), **options)


@pytest.mark.parametrize("S", [2, 150])
def test_several_classes_are_evaluated_if_they_have_one_gain_and_else_named(S):
    stay = np.zeros(2 * S + 1, int)
    found = evaluate(two_rings(S, [0, 1, 2, 1]), stay)
    assert found.value == pytest.approx(1, abs=1e-12) and found.occupancy[-1] == 0
    np.testing.assert_allclose(found.occupancy[:-1], np.tile([0.25, 0.75], S) / S, rtol=1e-10)
    np.testing.assert_allclose(found.v, [*np.tile([-0.5, 0, 0.5, 0], S // 2), 3.875], atol=1e-9)
    mdp = two_rings(S, [0, 1, 2, 2])
    message = r"differs between states: it is about 1 from state 's\d*[02468]', but 1.5 from state 's\d*[13579]'"
    for call in (lambda: evaluate(mdp, stay), lambda: solve(mdp), lambda: objective(np.zeros((len(stay), 1)), mdp)):
        with pytest.raises(mg.SolveError, match=message):
            call()
    if S == 2:
        assert np.isnan(jax.jit(evaluate)(mdp, stay).value)
        with pytest.raises(mg.SolveError, match=message):
            mg.optimize(mdp, steps=1, step_size=1, **AVERAGE)
        with pytest.warns(RuntimeWarning, match=message):
            mg.sweep(mdp, steps=1, step_size=1, **AVERAGE)


@pytest.mark.parametrize(
    "options",
    [
        {"barrier": 0.1, "entropy": 0.2, "utility": lambda e: e.value - (e.state_action_occupancy**2).sum()},
        {"policy": mg.policies.Direct(), "entropy": 0.2, "utility": lambda e: e.value - (e.occupancy**2).sum()},
    ],
)
def test_the_closed_form_is_checked_and_a_wrong_one_is_caught(options):
    mdp = MODELS["masked"]()
    params = mg.softmax(logits(0, mdp), mdp.mask) if "policy" in options else logits(0, mdp)
    report = mg.check_gradient(params, mdp, **options, **AVERAGE)
    assert (report.verdict, report.finite_differences) == ("agrees", "agrees")
    wrong = mg.check_gradient(params, mdp, gradient=lambda *_: 1.001 * report.formula, **options, **AVERAGE)
    assert wrong.verdict == "differs"


def test_methods_climb_to_the_optimal_gain_and_the_gap_is_the_rest():
    mdp, best = MODELS["masked"](), best_gain(MODELS["masked"]())
    methods = {"search": M.GradientAscent(), "adam": M.GradientAscent(optax.adam), "natural": M.NaturalGradient()}
    runs = mg.sweep(mdp, method=methods, steps=300, seed=range(16), **AVERAGE)
    np.testing.assert_allclose(runs.value + runs.gap, best, atol=1e-9)
    assert runs.gap[..., -1].max() < 0.01 and runs.gap.sel(algorithm="natural")[..., -1].max() < 1e-100
    assert "gamma" not in runs.coords


def test_a_sweep_takes_the_steps_of_optimize_through_policies_that_barely_mix():
    def model(key):
        return deterministic(2, 6).replace(rewards=jax.random.uniform(key, (6, 3)))

    options = {"steps": 3, "init": logits(2, deterministic(2, 6), 12), **AVERAGE}
    runs = mg.sweep(model, seed=range(4), step_size=0.5, batch_size=4, **options)
    assert_is_the_same_run(runs.sel(seed=3), model(mg.model_key(3)), **options)
    theta = options["init"]
    for _ in range(3):
        theta = theta + 0.5 * policy_gradient(theta, model(mg.model_key(3)))
    np.testing.assert_allclose(runs.params.sel(seed=3), theta, rtol=1e-10)


def test_what_does_not_serve_it_says_so(tmp_path):
    mdp = MODELS["masked"]()
    for options in (
        {"method": M.Reinforce()},
        {"method": M.MirrorDescent(growing=True)},
        {"stop": mg.stopping.Certified()},
        {"gamma": [0.5, 0.9]},
    ):
        with pytest.raises(mg.InputError, match=r"average reward|discounted"):
            mg.sweep(mdp, steps=1, **options, **AVERAGE)
    for call, message in (
        (lambda: solve(mdp, horizon=3), "no horizon"),
        (lambda: solve(random_mdp(0, 3, 2, ending=True)), "can end at state 0"),
        (lambda: mg.solve(mdp, criterion="mean"), "criterion must be"),
    ):
        with pytest.raises(mg.InputError, match=message):
            call()
    mg.sweep(mdp, steps=1, step_size=1, checkpoint=tmp_path, **AVERAGE)
    with pytest.raises(mg.InputError, match="criterion was 'average'"):
        mg.sweep(mdp, steps=1, step_size=1, checkpoint=tmp_path)


def test_the_command_line(command):
    code, text = command("solve forest --criterion average")
    assert code == 0 and "optimal reward per step: 3.24 " in text and "bias" in text
    assert "agrees" in command("check forest --criterion average")[1]
    code, text = command("sweep forest --criterion average --method natural --steps 50 --seeds 1")
    assert code == 0 and " 3.24 " in text
    assert command("solve forest --criterion average --gamma 0.9")[0] == 2


def walk(S, chance, dtype):
    """A step up and a step down are as likely, and a state pays minus its share of the way up."""
    states = np.arange(S)[:, None]
    successors = np.clip(states[..., None] + np.array([[[-1, 0, 1]]]), 0, S - 1)
    chances = np.broadcast_to([chance, 1 - 2 * chance, chance], successors.shape)
    return mg.MDP.from_successors(successors, chances, -states / S, gamma=0.9, dtype=dtype)


def test_near_the_limit_of_mixing_a_bias_is_right_or_refused():
    S, outcomes = 300, set()
    # The flow across each edge balances the excess reward below it.
    falls = np.cumsum((S - 1) / (2 * S) - np.arange(S - 1) / S)
    for chance in (0.5, 0.4, 0.3, 0.2, 0.1):
        exact = -np.append(0, np.cumsum(falls)) / chance
        try:
            found = evaluate(walk(S, chance, np.float32), np.zeros(S, int)).v
            np.testing.assert_allclose(found, exact - exact.mean(), atol=0.01 * np.ptp(exact))
            outcomes.add("right")
        except mg.SolveError as error:
            assert "too slow to tell without float64" in str(error)
            outcomes.add("refused")
    assert outcomes == {"right", "refused"}


@pytest.mark.parametrize(
    ("rewards", "dtype", "shown"),
    [([100, 100.3], np.float32, "100 .* 100.3 "), ([1e6, 1e6 + 0.5], float, "1000000.5 ")],
)
def test_a_large_common_reward_hides_no_difference_in_gain(rewards, dtype, shown):
    mdp = mg.MDP.from_arrays(np.eye(2)[:, None], np.array(rewards)[:, None], gamma=0.9, dtype=dtype)
    with pytest.raises(mg.SolveError, match=f"differs between states.*{shown}"):
        solve(mdp)


def test_a_run_whose_policy_splits_the_states_says_so():
    stay, pay = np.eye(6), np.array([0.5, 0, 0.2, 1, 0, 0.9])
    mdp = mg.MDP.from_arrays(np.stack([stay, np.roll(stay, 1, 1)], 1), np.stack([pay, 0 * pay], 1), gamma=0.9)
    options = {"steps": 20, "method": M.MirrorDescent("euclidean"), "step_size": 1} | AVERAGE
    with pytest.raises(mg.SolveError, match=r"about 0.5 from state [045], but 1 from state [123]"):
        mg.optimize(mdp, init=np.eye(2)[[0, 1, 1, 0, 1, 1]], **options)
    with pytest.raises(mg.SolveError, match="split the states into classes"):
        mg.optimize(mdp, init="uniform", **options)
