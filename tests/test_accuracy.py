"""Every output against the high-precision oracle, entry by entry, in the regimes that break obvious code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from models import as_dense, assert_entries_close, build, random_arrays, stack

import mdpgrad as mg

BARRIER, ENTROPY = 0.125, 0.25
CASES = {
    "generic": {"gamma": 0.9},
    "unreachable state": {"gamma": 0.5},
    "gamma near 1": {"gamma": 0.9999},
    "logits of 30": {"gamma": 0.95},
    "masks and endings": {"gamma": 0.9, "masked": True, "ending": True},
}


@functools.cache
def case(name):
    features = dict(CASES[name])
    gamma, rng = features.pop("gamma"), np.random.default_rng(1)
    arrays, theta = random_arrays(len(name), 4, 3, **features), rng.normal(size=(4, 3))
    if name == "unreachable state":
        arrays["P"][:3, :, 0] += arrays["P"][:3, :, 3]
        arrays["P"][:3, :, 3], arrays["start"] = 0, np.array([1.0, 0, 0, 0])
    if name == "logits of 30":
        theta = np.where(theta == theta.max(1, keepdims=True), 30.0, -30.0)
    return arrays, gamma, theta, rng.normal(size=(4, 3))


@functools.cache
def expected(name):
    arrays, gamma, theta, direction = case(name)
    mask = arrays["mask"]
    given = {"theta": theta, "P": arrays["P"], "r": arrays["r"], "mu": arrays["start"]}
    given = {key: oracle.exact(x) for key, x in given.items()} | {"gamma": oracle.mp.mpf(gamma), "mask": mask}

    def slope(key, **changes):
        point = given | changes
        return oracle.gradient(lambda x: oracle.objective(**point | {key: x}), point[key])

    pi = oracle.softmax(given["theta"], mask)
    results = oracle.evaluate(pi, **given)
    results |= {
        "pi": pi,
        "log_pi": oracle.log(pi),
        "q": results["q"] * mask,
        "advantage": results["advantage"] * mask,
        "occupancy": results["visits"] * (1 - given["gamma"]),
        "objective": oracle.objective(**given, barrier=BARRIER, entropy=ENTROPY),
        "v_star": oracle.optimal_values(**given),
        "hvp": oracle.directional(lambda x: slope("theta", theta=x), given["theta"], direction),
        "d_regularised": slope("theta", barrier=BARRIER, entropy=ENTROPY),
        **{f"d_{key}": slope(key) for key in ("theta", "P", "r", "gamma", "mu")},
    }
    return {key: oracle.rounded(x) for key, x in results.items()}


def computed(theta, mdp, direction):
    pi, regularisers = mg.softmax(theta, mdp.mask), {"barrier": BARRIER, "entropy": ENTROPY}

    def through_model(rewards, transitions, gamma, mu):
        return mg.objective(theta, mdp.replace(rewards=rewards, transitions=transitions, gamma=gamma), mu=mu)

    slopes = jax.grad(through_model, range(4))(mdp.rewards, mdp.transitions, mdp.gamma, mdp.start)
    evaluation = vars(mg.evaluate(mdp, pi))
    return {
        **{key: [evaluation[key]] for key in ("v", "q", "advantage", "value", "visits", "occupancy")},
        **{key: [slope] for key, slope in zip(("d_r", "d_P", "d_gamma", "d_mu"), slopes, strict=True)},
        "pi": [pi],
        "log_pi": [jnp.where(mdp.mask, mg.log_softmax(theta, mdp.mask), 0)],
        "objective": [mg.objective(theta, mdp, **regularisers)],
        "v_star": [mg.solve(mdp).v],
        "d_theta": [jax.grad(mg.objective)(theta, mdp), mg.policy_gradient(theta, mdp)],
        "d_regularised": [f(theta, mdp, **regularisers) for f in (jax.grad(mg.objective), mg.policy_gradient)],
        "hvp": [
            jax.jvp(functools.partial(f, mdp=mdp), (theta,), (direction,))[1]
            for f in (jax.grad(mg.objective), mg.policy_gradient)
        ],
    }


mapped = jax.jit(jax.vmap(computed))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("call", ["bare", "vmap"])
def test_every_output_matches_the_oracle(name, storage, call):
    arrays, gamma, theta, direction = case(name)
    mdp = build(arrays, storage, gamma=gamma)
    inputs = (theta, mdp, direction)
    results = computed(*inputs) if call == "bare" else jax.tree.map(lambda x: x[1], mapped(*stack(inputs, inputs)))
    truth = dict(expected(name))
    if storage == "sparse":
        truth["d_P"] = np.take_along_axis(truth["d_P"], np.asarray(mdp.successors), 2)
    assert results.keys() == truth.keys()
    for key, routes in results.items():
        for result in routes:
            assert_entries_close(result, truth[key], 1e-8 if gamma > 0.999 else 1e-10, key)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("executor", ["fused", "xla"])
def test_sweep_matches_the_oracle(name, executor):
    arrays, gamma, theta, _ = case(name)
    record = {"v": lambda point: point.v, "gradient": lambda point: point.gradient}
    options = {"steps": 0, "step_size": 1, "init": theta, "seed": range(8), "record": record, "executor": executor}
    runs = mg.sweep(build(arrays, "dense", gamma=gamma), **options)
    for variable, key in (("v", "v"), ("gradient", "d_theta")):
        assert_entries_close(runs[variable].values[5, 0], expected(name)[key], 1e-8 if gamma > 0.999 else 1e-10, key)


def chain_start_value(H, up):
    """V(0) by eliminating from the top: V(i) = slope·V(i - 1) + offset."""
    gamma = oracle.mp.mpf(H) / (H + 1)
    slope, offset = 0, 1 / (1 - gamma)
    for p in up[::-1]:
        slope, offset = (
            gamma * (1 - p) / (1 - gamma * p * slope),
            gamma * p * offset / (1 - gamma * p * slope),
        )
    return gamma * offset / (1 - gamma * slope)


@pytest.mark.parametrize(("H", "storage"), [(10, "sparse"), (50, "dense"), (100, "dense"), (100, "sparse")])
def test_vanishing_values_and_gradients_on_the_chain(H, storage):
    mdp = mg.envs.chain(H) if storage == "sparse" else as_dense(mg.envs.chain(H))

    def value(up):
        up = jnp.pad(up, 1, constant_values=0.25)[:, None]
        return mg.evaluate(mdp, jnp.hstack([up] + [(1 - up) / 3] * 3)).value

    up = np.full(H, 0.2)
    true_slopes = oracle.gradient(functools.partial(chain_start_value, H), oracle.exact(up)).astype(float)
    for result in jax.value_and_grad(value)(up), jax.vmap(jax.value_and_grad(value))(np.stack([up] * 2)):
        assert_entries_close(result[0].ravel()[0], float(chain_start_value(H, oracle.exact(up))), 1e-11)
        assert_entries_close(result[1].reshape(-1, H)[0], true_slopes, 1e-11)
    theta = np.log(np.tile([0.6, 0.8, 0.8, 0.8], (H + 2, 1)))
    assert_entries_close(mg.policy_gradient(theta, mdp)[1:-1, 0], 0.2 * 0.8 * true_slopes, 1e-11)
    assert_entries_close(mg.solve(mdp).value, (H + 1) * (H / (H + 1)) ** (H + 1), 1e-12)


def test_softmax_obeys_the_score_identity():
    theta = np.array([[0.3, -1.2, 2.0], [40.0, 0.0, -5.0], [1.0, 1.0, 1.0]])
    pi = oracle.softmax(oracle.exact(theta))
    score = np.zeros((3, 3, 3, 3), object)
    for state in range(3):
        score[state, :, state] = np.eye(3) - pi[state][None]
    for derivative in (jax.jacfwd, jax.jacrev):
        assert_entries_close(derivative(mg.log_softmax)(theta), score.astype(float), 1e-13)
        assert_entries_close(derivative(mg.softmax)(theta), (pi[:, :, None, None] * score).astype(float), 1e-13)


def test_softmax_with_masks_and_extreme_logits():
    theta, mask = (
        np.array([[1e308, -1e308, np.nan], [-np.inf, 0.0, 0.0]]),
        np.array([[1, 1, 0], [1, 1, 1]], bool),
    )
    np.testing.assert_array_equal(mg.softmax(theta, mask), [[1, 0, 0], [0, 0.5, 0.5]])
    assert mg.log_softmax(theta, mask)[0, 2] == -np.inf
    slope = jax.grad(lambda theta: mg.softmax(theta, mask)[:, 1].sum())(theta)
    np.testing.assert_array_equal(slope, [[0, 0, 0], [0, 0.25, -0.25]])
    np.testing.assert_array_equal(mg.softmax([0, 0]), [0.5, 0.5])
    assert mg.softmax(np.zeros((5, 2, 3), np.float32), mask).dtype == np.float32
    with pytest.raises(mg.InputError, match="state 1 has no available action"):
        mg.softmax(np.zeros((2, 2)), [[True, True], [False, False]])


def test_a_zero_barrier_or_entropy_adds_exactly_zero():
    arrays, gamma, theta, _ = case("generic")
    mdp, theta = build(arrays, gamma=gamma), np.where(theta > 1, -np.inf, theta)
    regularised = jax.jit(lambda zero: mg.objective(theta, mdp, barrier=zero, entropy=zero))
    np.testing.assert_allclose(regularised(0.0), mg.evaluate(mdp, mg.softmax(theta)).value, rtol=1e-14)
    silent = mdp.replace(rewards=np.zeros((4, 3)))
    for function in (mg.objective, mg.policy_gradient, jax.grad(mg.objective)):
        assert not np.any(function(theta, silent, barrier=np.array(0.0), entropy=np.array(0.0)))


def test_softmax_is_smooth_where_logits_tie_for_the_lead():
    theta = np.array([2.0, -1.0, 2.0, 2.0])
    pi = np.exp(theta) / np.exp(theta).sum()
    jacobian = np.diag(pi) - np.outer(pi, pi)
    np.testing.assert_allclose(mg.log_softmax(theta), np.log(pi), rtol=1e-15)
    for derivative in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(derivative(mg.softmax)(theta), jacobian, rtol=1e-14)
        np.testing.assert_allclose(derivative(jax.jacrev(mg.log_softmax))(theta), [-jacobian] * 4, rtol=1e-14)


def test_logits_that_are_scaled_inside_jit_keep_their_exact_leader():
    """XLA fuses the product with the subtraction of the largest logit, which then leaves its rounding error."""
    theta = np.random.default_rng(0).normal(size=(1000, 4))
    for scale in (110.1, 1.1e20):
        scaled = jax.jit(lambda theta, scale: mg.log_softmax(theta * scale))(theta, scale)
        np.testing.assert_allclose(scaled, mg.log_softmax(theta * scale), rtol=1e-10)


def test_softmax_names_a_bad_concrete_mask_under_grad():
    with pytest.raises(mg.InputError, match="no available action"):
        jax.grad(lambda theta: mg.softmax(theta, [False, False])[0])(np.zeros(2))
