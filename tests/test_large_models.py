"""Implicit derivatives of the optimum, and models too large for a dense matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from models import assert_entries_close, build, random_arrays, ring
from scipy import sparse
from scipy.sparse.linalg import spsolve

import mdpgrad as mg

ARRAYS, _rng = random_arrays(2, 3, 2, ending=True), np.random.default_rng(0)
BASE = {"P": ARRAYS["P"], "r": ARRAYS["r"], "gamma": 0.9}
WAY = {"P": _rng.normal(size=(3, 2, 3)), "r": _rng.normal(size=(3, 2)), "gamma": 0.3}


def along_the_way(t, entropy, solver):
    """V* where every number of the model has moved by t, and τ with them."""
    point = {name: BASE[name] + t * WAY[name] for name in BASE}
    model = build(ARRAYS, gamma=0.9).replace(transitions=point["P"], rewards=point["r"], gamma=point["gamma"])
    return mg.solve(model, entropy=entropy + t * entropy, solver=solver).v


@jax.jit(static_argnames="solver")
def derivatives(t, entropy, solver):
    """τ is traced in any case, so one program serves the hard optimum and the soft."""
    values = functools.partial(along_the_way, entropy=entropy, solver=solver)
    return jax.jacfwd(values)(t), jax.jacrev(values)(t), jax.hessian(values)(t)


@pytest.mark.parametrize("solver", ["direct", "iterative"])
@pytest.mark.parametrize("entropy", [0.0, 0.25])
def test_implicit_derivatives_match_differences_in_high_precision(entropy, solver):
    base, way = BASE | {"entropy": entropy}, WAY | {"entropy": entropy}

    def exact(t):
        point = {name: oracle.exact(base[name]) + oracle.exact(way[name]) * t.item() for name in base}
        point |= {name: np.ravel(point[name])[0] for name in ("gamma", "entropy")}
        point["mu"] = oracle.exact(ARRAYS["start"])
        v = oracle.optimal_values(**point, mask=ARRAYS["mask"])
        for _ in range(9 if entropy else 0):  # Newton's method doubles the digits each time
            v = oracle.evaluate(
                oracle.softmax((point["r"] + point["P"] @ v * point["gamma"]) / point["entropy"]), **point
            )["v"]
        return v

    def slope(function):
        return lambda t: oracle.directional(function, t, np.ones(1))

    zero = oracle.exact([0])
    results = derivatives(0.0, entropy, solver)
    for result, truth in zip(results, [slope(exact)(zero)] * 2 + [slope(slope(exact))(zero)], strict=True):
        assert_entries_close(result, truth, 1e-10)


def test_soft_values_and_log_probabilities():
    # The soft Q that Nikishin et al. publish for this model.
    q = mg.solve(mg.envs.polytope(), entropy=0.01).q
    np.testing.assert_allclose(q, [[0.16363807, 0.06282009], [1.89091046, 0.66282009]], atol=1e-5)
    log_policy = mg.solve(mg.envs.bandit([100, 0, -900]), entropy=1).log_policy
    assert_entries_close(log_policy, [[-np.exp(-100), -100, -1000]], 1e-13)


def test_at_a_tie_the_derivative_follows_the_returned_action():
    slope = jax.grad(lambda r: mg.solve(mg.envs.bandit(r, gamma=0.5)).value)(jnp.ones(2))
    np.testing.assert_array_equal(slope, 2 * mg.solve(mg.envs.bandit([1, 1], gamma=0.5)).policy[0])


S = 2500


def with_a_dense_row():
    P = sparse.lil_array(sparse.kron(sparse.eye_array(S, k=1), np.ones((2, 1))))
    P[-2:] = np.full((2, S), 1 / S)
    return mg.MDP.from_arrays(P, np.random.default_rng(0).normal(size=(S, 2)), gamma=0.99)


def garnet(**fields):
    return mg.envs.garnet(0, S, 2, 3, gamma=0.9999).replace(**fields)


MODELS = {
    "chain": lambda: mg.envs.chain(S),
    "cycle": lambda: ring(S, 0.9999, (1, 3)),
    "grid": lambda: mg.envs.gridworld(["." * 50] * 49 + ["." * 49 + "G"], gamma=0.9999, slip=0.2, step_reward=-1),
    "closed classes": lambda: garnet(successors=garnet().successors % 500 + np.arange(S)[:, None, None] // 500 * 500),
    "one dense row": with_a_dense_row,
    "zero rewards": lambda: garnet(rewards=np.zeros((S, 2))),
    "constant rewards": lambda: garnet(rewards=np.ones((S, 2))),
}


def as_matrix(mdp):
    """`[S*A, S]`, from the model's public arrays."""
    weights, successors = (np.asarray(x).reshape(mdp.rewards.size, -1) for x in (mdp.transitions, mdp.successors))
    rows, slots = weights.nonzero()
    return sparse.csr_array((weights[rows, slots], (rows, successors[rows, slots])), (len(weights), mdp.n_states))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("solver", ["auto", "iterative"])
def test_hard_shapes_meet_their_error_bound(name, solver):
    mdp = MODELS[name]()
    solution, A, gamma = mg.solve(mdp, tol=1e-5, solver=solver), mdp.n_actions, float(mdp.gamma)
    P = as_matrix(mdp)
    rewards = np.where(mdp.mask, mdp.rewards, -np.inf)
    residual = (rewards + gamma * (P @ np.asarray(solution.v)).reshape(-1, A)).max(1) - solution.v
    assert abs(residual).max() / (1 - gamma) <= solution.error_bound <= 1e-5

    pairs = np.arange(mdp.n_states) * A + np.asarray(solution.actions)
    matrix, result = (
        sparse.eye_array(mdp.n_states) - gamma * P[pairs],
        mg.evaluate(mdp, solution.actions, solver=solver),
    )
    assert abs(result.v - spsolve(matrix.tocsc(), rewards.ravel()[pairs])).max() <= result.error_bound < 1e-5
    np.testing.assert_allclose(
        result.occupancy, (1 - gamma) * spsolve(matrix.T.tocsc(), np.asarray(mdp.start)), atol=1e-9
    )


def test_nothing_sparse_is_made_dense_in_the_backward_pass():
    mdp = mg.envs.garnet(0, 20_000, 2, 3, gamma=0.9)

    def loss(transitions, theta):
        model = mdp.replace(transitions=transitions)
        return mg.solve(model, entropy=0.1).value + mg.objective(theta, model)

    text = jax.jit(jax.grad(loss, (0, 1))).lower(mdp.transitions, mdp.rewards).as_text()
    assert "20000x2x" in text and "20000x20000" not in text and "20000x2x20000" not in text


def test_a_model_from_a_function_is_differentiable_in_what_it_closes_over():
    def value(success):
        def step(state, action):
            goes_on = jnp.where(state == 4, 0, 1)
            return (
                [jnp.minimum(state + action, 4), state],
                goes_on * jnp.array([success, 1 - success]),
                -1.0,
                1 - goes_on,
            )

        return mg.solve(mg.MDP.from_function(step, 5, 2, gamma=1, start=np.eye(5)[0])).value

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(value))(0.5), (-4 / 0.5 - 1, 4 / 0.25))


def test_a_model_that_cannot_fit_is_refused_with_its_size():
    for build_model in (
        lambda: mg.envs.garnet(0, 10**10, 4, 5, gamma=0.9),
        lambda: mg.MDP.from_function(lambda s, a: (s, 1.0, 0.0), 10**6, 10**6, gamma=0.9),
        lambda: mg.MDP.from_arrays(np.broadcast_to(1e-6, (10**6, 2, 10**6)), np.zeros(10**6), gamma=0.9),
    ):
        with pytest.raises(mg.InputError, match=r"would take [\d,.]+ GB"):
            build_model()


def test_products_of_a_large_model_with_many_successors_match_scipy():
    mdp = mg.envs.garnet(0, 11_000, 2, 20, gamma=0.9)
    P = as_matrix(mdp)
    result = mg.evaluate(mdp, np.full((11_000, 2), 0.5))
    np.testing.assert_allclose(result.q, mdp.rewards + 0.9 * (P @ result.v).reshape(-1, 2), rtol=1e-13)
    np.testing.assert_allclose(result.v, result.q.mean(1), rtol=1e-12)
