import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import logits, random_mdp
from scipy import sparse

import mdpgrad as mg
from mdpgrad.methods import Reinforce


def ragged():
    """Two rows are so much longer than the others that the model is stored without padding.

    Each leads to its own 64 states, and every eighth state leads to one of the two.
    """
    S = 20_000
    states, spread = np.arange(S), np.arange(64) * 311
    plain = states[2:]
    rows = np.concatenate([plain, np.repeat([0, 1], 64)])
    successors = np.concatenate([np.where(plain % 8 == 7, plain // 8 % 2, plain + 1), spread, spread // 3 + 2])
    P = sparse.csr_array((np.where(rows < 2, 1 / 64, 1), (rows, successors)), (S, S))
    mdp = mg.MDP.from_arrays(P, states / S, gamma=0.8, start=states == 0)
    assert sum(leaf.size for leaf in jax.tree.leaves(mdp)) < 32 * S
    return mdp


@pytest.mark.parametrize(
    "model",
    [
        lambda: random_mdp(0, 5, 3, 0.8, masked=True, ending=True),
        lambda: random_mdp(0, 5, 3, 0.8, "sparse", masked=True, ending=True, density=0.4),
        ragged,
    ],
)
def test_episodes_have_the_exact_visits_and_value(model):
    mdp, n = model(), 4000
    pi = mg.softmax(logits(0, mdp), mdp.mask)
    episodes, exact = mg.rollout(jax.random.key(0), mdp, pi, horizon=50, episodes=n), mg.evaluate(mdp, pi)
    chex.assert_shape(episodes, (n, 50))
    discounts = np.asarray(episodes.active) * 0.8 ** np.arange(50)
    assert mdp.mask[episodes.states, episodes.actions].all()
    for sampled, truth in (
        ((discounts * np.asarray(episodes.rewards)).sum(1), exact.value),
        ((discounts * np.asarray(episodes.states)).sum(1), exact.visits @ np.arange(mdp.n_states)),
    ):
        assert abs(sampled.mean() - truth) < 4 * sampled.std() / n**0.5


MDP = random_mdp(1, 3, 2, 0.8)
THETA = logits(0, MDP)


def test_reinforce_is_unbiased_and_a_baseline_cuts_its_variance():
    shifted = MDP.replace(rewards=MDP.rewards + 1, gamma=0.5)
    plain, baseline = (
        mg.check_estimator(Reinforce(4, each).estimate, THETA, shifted, samples=20_000) for each in (False, True)
    )
    assert plain.verdict == baseline.verdict == "agrees"
    assert baseline.variance < plain.variance / 2
    mdp = random_mdp(0, 4, 3, 0.7, masked=True, ending=True)
    options = {"barrier": 0.5, "entropy": 0.5, "mu": "uniform", "policy": mg.policies.MLP((3,))}
    params = options["policy"].init(jax.random.key(0), mdp)
    assert (
        mg.check_estimator(functools.partial(Reinforce().estimate, **options), params, mdp, **options).verdict
        == "agrees"
    )


@pytest.mark.parametrize(("weighs_by_discount", "verdict"), [(True, "agrees"), (False, "differs")])
def test_the_check_catches_a_reinforce_that_drops_the_discount(weighs_by_discount, verdict):
    def estimator(key, theta, mdp):
        episode = jax.tree.map(lambda x: x[0], mg.rollout(key, mdp, mg.softmax(theta), horizon=60))
        discounts = mdp.gamma ** jnp.arange(60)
        returns = jnp.cumsum((discounts * episode.rewards)[::-1])[::-1] / (1 if weighs_by_discount else discounts)
        return jax.grad(lambda theta: returns @ mg.log_softmax(theta)[episode.states, episode.actions])(theta)

    report = mg.check_estimator(estimator, THETA, MDP)
    assert report.verdict == verdict
    assert (report.bias > 20) == (not report.ok)


@pytest.mark.quick
def test_the_check_on_degenerate_estimators():
    def verdict(estimator):
        return mg.check_estimator(estimator, THETA, MDP, samples=500).verdict

    assert verdict(lambda key, theta, mdp: mg.policy_gradient(theta, mdp)) == "agrees"
    assert verdict(lambda key, theta, mdp: 0 * theta) == verdict(lambda key, theta, mdp: jnp.nan * theta) == "differs"
    assert verdict(lambda key, theta, mdp: 1e3 * jax.random.normal(key, theta.shape)) == "unresolved"
    assert verdict(Reinforce(horizon=1).estimate) == "differs"


def test_an_estimator_too_noisy_to_show_a_bias_is_unresolved():
    mdp, theta = mg.envs.bandit([1, 0, 0.5, 0.51]), np.zeros((1, 4))

    def noisy(key, theta, mdp):
        return mg.policy_gradient(theta, mdp) * np.array([[1, 1, -1, -1]]) + 0.1 * jax.random.normal(key, (1, 4))

    assert mg.check_estimator(noisy, theta, mdp, samples=300).verdict == "unresolved"
