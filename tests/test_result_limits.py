"""Results under `jax.debug_nans`, results that exceed the memory, and names that a result would shadow."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import sparse

import mdpgrad as mg

MDP, THETA = mg.envs.forest(), np.zeros((3, 2))


@pytest.mark.parametrize("optimizer", [None, optax.sgd(0.1)])
def test_valid_run_completes_under_debug_nans(optimizer):
    def run_twice():
        options = {"steps": 2, "method": mg.methods.GradientAscent(optimizer)}
        first = mg.optimize(MDP, **options)
        return first, mg.optimize(MDP, init=first, **options)

    with jax.debug_nans(True):
        results = run_twice()
    assert np.isnan(results[0].history.step_taken[0])
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-12), results, run_twice())


def test_valid_sweep_completes_under_debug_nans():
    with jax.debug_nans(True):
        runs = mg.sweep(MDP, steps=2, seed=range(2))
    np.testing.assert_allclose(runs.objective, mg.sweep(MDP, steps=2, seed=range(2)).objective, rtol=1e-12)


def test_debug_nans_still_reports_other_nans():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        mg.optimize(MDP, steps=2, record={"invalid": lambda point: jnp.log(-point.gradient_norm)})


def read_padded_transitions():
    """One row of a million reaches every state."""
    size = 10**6
    table = sparse.vstack([sparse.csr_array(np.full((1, size), 1 / size)), sparse.eye_array(size - 1, size)])
    return mg.MDP.from_arrays(table.tocsr(), np.zeros(size), gamma=0.9).transitions


OVERSIZED = {
    "river_swim": lambda: mg.envs.river_swim(10**11),
    "forest": lambda: mg.envs.forest(10**11),
    "deep_sea": lambda: mg.envs.deep_sea(10**6),
    "network": lambda: mg.policies.MLP((10**6, 10**6)).init(jax.random.key(0), MDP),
    "rollout": lambda: mg.rollout(jax.random.key(0), MDP, np.zeros(3, int), horizon=10**6, episodes=10**6),
    "records": lambda: mg.optimize(MDP, steps=10**12, step_size=0.1, record_every=1),
    "large records": lambda: mg.optimize(MDP, steps=10**5, record_every=1, record={"x": lambda _: jnp.zeros(10**8)}),
    "samples": lambda: mg.check_estimator(lambda key, theta, mdp: theta, THETA, MDP, samples=10**12),
    "episodes": lambda: mg.optimize(MDP, steps=1, method=mg.methods.Reinforce(10**12)),
    "transitions": read_padded_transitions,
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_oversized_result_is_rejected(name):
    with pytest.raises(mg.InputError, match=r"would take [\d,.]+ GB"):
        OVERSIZED[name]()


def get_value(point):
    return point.value


def test_shadowed_record_name_is_rejected():
    class Recording(mg.methods.GradientAscent):
        def recorders(self):
            return {"series": get_value}

    for options in ({"record": {"series": get_value}}, {"record": {"__class__": get_value}}, {"method": Recording()}):
        with pytest.raises(mg.InputError, match="attribute of that name"):
            mg.optimize(MDP, steps=1, **options)
    history = mg.optimize(MDP, steps=1, step_size=1, record={"mean": get_value}).history
    np.testing.assert_array_equal(history.mean, history.value)
