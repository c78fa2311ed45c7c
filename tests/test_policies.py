"""Every policy class in every function."""

import equinox
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from models import assert_entries_close, build, random_arrays, random_mdp

import mdpgrad as mg
from mdpgrad.policies import MLP, Direct, LogLinear, Neural

ARRAYS = random_arrays(3, 5, 3, masked=True, ending=True)
MDP = build(ARRAYS, gamma=0.8)
FEATURES = np.random.default_rng(0).normal(size=(5, 3, 12))


def flax_policy(dtype=jnp.float32):
    first, second = (flax.linen.Dense(width, param_dtype=dtype) for width in (8, 3))
    network = flax.linen.Sequential([first, jnp.tanh, second])
    return Neural(network.apply, lambda key: network.init(key, jnp.zeros(5)))


def equinox_policy():
    def parts(key):
        return equinox.partition(equinox.nn.MLP(12, 3, 8, 1, jnp.tanh, key=key), equinox.is_array)

    rest = parts(jax.random.key(0))[1]
    return Neural(lambda params, x: equinox.combine(params, rest)(x), lambda key: parts(key)[0], FEATURES[:, 0])


POLICIES = {
    "direct": Direct,
    "direct, last takes the rest": lambda: Direct(last_takes_rest=True),
    "log-linear": lambda: LogLinear(FEATURES),
    "mlp": MLP,
    "flax": flax_policy,
    "flax, float64": lambda: flax_policy(jnp.float64),
    "equinox": equinox_policy,
}


@pytest.mark.quick
@pytest.mark.parametrize("name", POLICIES)
def test_gradients_agree_and_the_check_can_tell(name):
    policy = POLICIES[name]()
    options, params = {"policy": policy, "barrier": 0.1, "entropy": 0.2}, policy.init(jax.random.key(1), MDP)
    pi = policy.probabilities(params, MDP)
    assert not pi[~MDP.mask].any()
    model = {
        "P": ARRAYS["P"],
        "r": ARRAYS["r"],
        "mu": ARRAYS["start"],
        "theta": np.log(np.where(MDP.mask, pi, 1)),
    }
    model = {key: oracle.exact(x) for key, x in model.items()}
    truth = oracle.objective(**model, gamma=oracle.mp.mpf(0.8), mask=ARRAYS["mask"], barrier=0.1, entropy=0.2)
    assert_entries_close(mg.objective(params, MDP, **options), truth, 1e-12)

    report = mg.check_gradient(params, MDP, **options)
    assert (report.verdict, report.finite_differences) == ("agrees", "agrees"), report
    wrong = jax.tree.map(lambda x: x * 1.0001, report.formula)
    assert not mg.check_gradient(params, MDP, gradient=lambda *_: wrong, **options).ok
    for seed, scale in enumerate([0.01, 1, 10, 50] * 3):
        params = policy.init(jax.random.key(seed), MDP)
        params = policy.project(jax.tree.map(lambda x, scale=scale: scale * x, params), MDP.mask)
        regularisers = options if policy.has_logits else options | {"barrier": 0.0, "entropy": np.array(0.0)}
        assert mg.check_gradient(params, MDP.replace(gamma=[0.5, 0.99, 0.9999][seed % 3]), **regularisers).ok


@pytest.mark.parametrize("name", POLICIES)
def test_a_sweep_climbs_and_is_the_optimize_call(name):
    policy = POLICIES[name]()
    options = {"steps": 300, "policy": policy, "mu": "uniform", "barrier": 1e-3 * policy.has_logits}
    # `optimize` runs on XLA, and the fused executor may round float32 initial parameters differently.
    runs = mg.sweep(MDP, seed=range(8), executor="xla" if name == "flax" else "auto", **options)
    alone = mg.optimize(MDP, seed=5, **options)
    assert runs.gap[:, -1].median() < 0.01 * runs.gap[:, 0].median()
    np.testing.assert_allclose(runs.objective[5, :5], alone.history.objective[:5], rtol=1e-9)
    leaves = [runs[variable][5].shape for variable in runs.data_vars if variable.startswith("params")]
    assert leaves == [leaf.shape for leaf in jax.tree.leaves(alone.params)]


def test_direct_ascent_stays_on_the_simplex_and_finds_the_soft_optimum():
    result = mg.optimize(
        MDP, steps=3000, policy=Direct(), entropy=0.5, mu="uniform", stop=mg.stopping.GradientBelow(1e-6)
    )
    assert result.stopped
    np.testing.assert_allclose(result.params, mg.solve(MDP, entropy=0.5).policy, atol=1e-5)
    greedy = mg.optimize(MDP, steps=20, policy=Direct(), step_size=1e9, mu="uniform")
    np.testing.assert_array_equal(greedy.params, mg.solve(MDP).policy)


def test_uniform_parameters_give_the_uniform_policy():
    for policy in (POLICIES[name]() for name in list(POLICIES)[:4]):
        np.testing.assert_allclose(policy.probabilities(policy.uniform(MDP), MDP), MDP.mask / MDP.mask.sum(1)[:, None])


@pytest.mark.parametrize(
    ("policy", "params", "message"),
    [
        (Direct(), np.full((2, 4), 0.3), "params sums to 1.2 at state 0"),
        (Direct(), np.tile([1.5, -0.5, 0, 0], (2, 1)), "params is -0.5 at state 0, action 1"),
        (Direct(last_takes_rest=True), np.tile([0.2, 0.9, 0.9], (2, 1)), "must be at most 1"),
        (LogLinear(np.ones((4, 2, 3))), np.ones(3), r"features must be an array \(2, 4, d\)"),
        (LogLinear(np.ones((2, 4, 3))), np.ones(2), r"params must have shape \(3,\)"),
        (Neural(lambda w, x: w @ x), np.ones((3, 2)), "apply must give 4 logits"),
        (MLP(observations=np.ones((3, 2))), None, "one row for each of the 2 states"),
    ],
)
def test_bad_parameters_are_named(policy, params, message):
    with pytest.raises(mg.InputError, match=message):
        mg.objective(params, random_mdp(0, 2, 4), policy=policy)


def test_a_policy_class_that_is_no_pytree_is_told_how_to_become_one():
    class Doubled(mg.policies.Softmax):
        def scores(self, params, mask):
            return 2 * params

    mdp, theta = mg.envs.bandit([1.0, 0.0]), np.array([[0.5, 0.0]])
    with pytest.raises(mg.InputError, match="decorate the class"):
        mg.objective(theta, mdp, policy=Doubled())
    np.testing.assert_allclose(mg.objective(theta, mdp, policy=mg.policies.pytree(Doubled)()), 1 / (1 + np.exp(-1)))


def test_features_of_another_precision_are_differentiable():
    mdp, features = mg.envs.bandit([1.0, 0.0], dtype="float32"), np.zeros((1, 2, 1))
    slope = jax.grad(lambda x: mg.objective(np.ones(1), mdp, policy=mg.policies.LogLinear(x)))(features)
    np.testing.assert_allclose(slope.ravel(), [0.25, -0.25])
