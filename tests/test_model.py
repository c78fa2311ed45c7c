import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import build, dense_table, random_arrays, random_mdp, stack
from scipy import sparse

import mdpgrad as mg


@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 4), st.sampled_from([0.1, 1.0]))
def test_every_input_form_gives_the_same_model(seed, S, A, density):
    P = random_arrays(seed, S, A, density=density)["P"]
    r = np.random.default_rng(seed).normal(size=(S, A, S))
    successors = np.broadcast_to(np.tile(np.arange(S), 2), (S, A, 2 * S))
    forms = [
        mg.MDP.from_arrays(P.tolist(), r, gamma=0.9),
        mg.MDP.from_arrays(P.swapaxes(0, 1), r.swapaxes(0, 1), gamma=0.9, axes="action state next"),
        mg.MDP.from_arrays(P.transpose(2, 0, 1), r.transpose(2, 0, 1), gamma=0.9, axes="next state action"),
        mg.MDP.from_arrays(sparse.coo_matrix(P.reshape(-1, S)), sparse.csr_array(r.reshape(-1, S)), gamma=0.9),
        mg.MDP.from_arrays([sparse.csc_array(P[:, a]) for a in range(A)], r, gamma=0.9),
        mg.MDP.from_arrays(P, [sparse.csr_array(r[:, a]) for a in range(A)], gamma=0.9),
        mg.MDP.from_successors(successors, np.tile(P / 2, 2), np.tile(r, 2), gamma=0.9),
    ]
    for mdp in forms:
        assert (mdp.n_states, mdp.n_actions) == (S, A)
        np.testing.assert_allclose(dense_table(mdp), P, atol=1e-15)
        np.testing.assert_allclose(mdp.rewards, (P * r).sum(2), atol=1e-14)
        np.testing.assert_allclose(mdp.start, 1 / S)


def changed(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


GOOD = random_arrays(0, 3, 2) | {"gamma": 0.9}
P, R = GOOD["P"], GOOD["r"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"P": P[0]}, "P must have three non-empty axes"),
        ({"P": P.swapaxes(0, 1)}, r'P has shape \(2, 3, 3\).*fits axes="action state next"$'),
        ({"P": P.swapaxes(1, 2)}, 'fits axes="state next action"$'),
        ({"P": P.swapaxes(0, 2)}, 'at state 0, action 0, not 1; it fits axes="next action state"'),
        ({"P": changed(P, (2, 1, 0), np.nan)}, "P is nan at state 2, action 1, next state 0"),
        ({"P": changed(P, (1, 0), [1.2, -0.2, 0])}, "P is -0.2 at state 1, action 0, next state 1"),
        ({"P": changed(P, (1, 1), [0.5, 0.4999, 0])}, "P sums to 0.9999 at state 1, action 1, not 1"),
        ({"P": sparse.csr_array(changed(P, (2, 0, 1), -1).reshape(6, 3))}, "state 2, action 0, next state 1"),
        ({"P": sparse.csr_array(np.ones((5, 3)))}, r"sparse P must have shape \(S\*A, S\)"),
        ({"P": [sparse.eye_array(3), sparse.eye_array(2)]}, r"P has shape \(2, 2\) at action 1"),
        ({"P": [[[1.0], [0.5, 0.5]]]}, "P must be a rectangular array"),
        ({"r": R.T}, r"r must have shape \(3, 2\).*fits \[action, state\]"),
        ({"r": R[0]}, r"r must have shape \(3,\), \(3, 2\) or \(3, 2, 3\)"),
        ({"r": changed(R, (1, 1), -np.inf)}, "r is -inf at state 1, action 1.*use mask"),
        ({"r": "high"}, "r must hold real numbers"),
        ({"gamma": 1.5}, "gamma is 1.5"),
        ({"gamma": -0.1}, "gamma is -0.1"),
        ({"gamma": np.nan}, "gamma is nan"),
        ({"gamma": [0.9, 0.99]}, "gamma must be a single number"),
        ({"gamma": 1 - 1e-9, "dtype": "float32"}, "in float32 that rounds to 1"),
        ({"start": [0.5, 0.5, 0.5]}, "start sums to 1.5"),
        ({"start": [1.5, 0, -0.5]}, "start is -0.5 at state 2"),
        ({"mask": [[1, 1], [0, 0], [1, 0]]}, "mask leaves state 1 with no action"),
        ({"mask": changed(np.ones((3, 2)), (0, 1), 0.5)}, "mask is 0.5 at state 0, action 1"),
        ({"terminal": [True]}, r"terminal must have shape \(3,\)"),
        (
            {"ending": changed(np.zeros((3, 2)), (2, 1), 0.25)},
            "P and ending sum to 1.25 at state 2, action 1",
        ),
        ({"axes": "s a s"}, "axes must be the words"),
        ({"dtype": "int32"}, "dtype must be float32 or float64"),
    ],
)
@pytest.mark.quick
def test_bad_input_is_named(change, message):
    with pytest.raises(mg.InputError, match=message):
        mg.MDP.from_arrays(**GOOD | change)


@pytest.mark.parametrize("successor", [3, -1, 0.5, np.nan])
def test_a_successor_out_of_range_is_named(successor):
    with pytest.raises(mg.InputError, match=r"next_states is .* at state 2, action 1, slot 0"):
        mg.MDP.from_successors(changed(np.zeros((3, 2, 1)), (2, 1, 0), successor), np.ones((3, 2, 1)), R, gamma=0.9)


@pytest.mark.parametrize("rounding", [lambda P: P.astype(np.float32), lambda P: P.round(6)])
@pytest.mark.parametrize("traced", [False, True])
def test_rounded_rows_are_renormalised(rounding, traced):
    P = rounding(np.random.default_rng(0).dirichlet(np.ones(40), (40, 2)))
    assert abs(P.sum(2, dtype=float) - 1).max() > 1e-9

    def model(P):
        return mg.MDP.from_arrays(P, np.ones(40), gamma=0.9999)

    np.testing.assert_allclose(mg.solve((jax.jit(model) if traced else model)(P)).v, 1e4, rtol=1e-10)


def test_unavailable_rows_may_hold_anything():
    mask = np.array([[1, 0], [1, 1], [1, 1]], bool)
    dirty = GOOD | {"P": changed(P, (0, 1), np.nan), "r": changed(R, (0, 1), -np.inf), "mask": mask}
    chex.assert_trees_all_equal(build(dirty), build(GOOD | {"mask": mask, "r": R * mask}), strict=True)


@pytest.mark.quick
def test_a_terminal_state_is_one_action_that_ends_the_episode():
    mdp = mg.MDP.from_arrays([[[0, 1]] * 2, [[0, 0]] * 2], [[1, 2], [7, 7]], gamma=0.5, terminal=[False, True])
    np.testing.assert_array_equal(mdp.mask[1], [True, False])
    result = mg.evaluate(mdp, np.full((2, 2), 0.5), mu=[1, 0])
    np.testing.assert_allclose(result.v, [1.5, 0])
    np.testing.assert_allclose(result.occupancy, [0.5, 0.25])


def test_a_model_is_immutable_and_owns_its_arrays():
    arrays = random_arrays(0, 8, 2)
    mdp, rewards = build(arrays, gamma=0.9), arrays["r"].copy()
    arrays["r"][:], arrays["mask"][:] = 0, False
    np.testing.assert_array_equal(mdp.rewards, rewards)
    assert mdp.mask.all()
    with pytest.raises(dataclasses.FrozenInstanceError):
        mdp.gamma = 0.5


def test_unflattening_does_not_validate():
    mdp = build(GOOD)
    assert jax.tree.map(lambda leaf: None if leaf.ndim else "anything", mdp).gamma == "anything"
    assert repr(mdp) == "MDP(3 states, 2 actions, dense, gamma=0.9, float64)"
    assert repr(stack(mdp, mdp)) == "MDP(3 states, 2 actions, dense, stacked (2,))"


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_replace_validates_and_never_renormalises(storage):
    mdp = build(GOOD, storage)
    nudged = mdp.transitions * (1 + 1e-7)
    np.testing.assert_array_equal(mdp.replace(transitions=nudged).transitions, nudged)
    for change, message in [
        ({"transitions": 2 * nudged}, "transitions sums to 2.0000002 at state 0, action 0"),
        ({"gamma": 1.1}, "gamma is 1.1"),
        ({"rewards": R.T}, "rewards must have shape"),
        ({"mask": np.zeros((3, 2), bool)}, "state 0 with no action"),
        ({"discount": 0.5}, "cannot replace discount"),
    ]:
        with pytest.raises(mg.InputError, match=message):
            mdp.replace(**change)


def test_invalid_traced_values_give_nan_in_their_own_run_only():
    theta, successors = np.zeros((3, 2)), np.zeros((3, 2, 1), int)
    models = [
        lambda x: mg.MDP.from_arrays(x * P, R, gamma=0.9),
        lambda x: mg.MDP.from_arrays(P, R, gamma=0.9 * x),
        lambda x: mg.MDP.from_successors(successors + 2 * x.astype(int), np.ones((3, 2, 1)), R, gamma=0.9),
        lambda x: build(GOOD).replace(transitions=x * P),
        lambda x: build(GOOD).replace(start=x * GOOD["start"]),
        lambda x: build(GOOD).replace(mask=jnp.full((3, 2), x == 1)),
    ]

    @jax.jit
    @jax.vmap
    def outputs(mdp):
        return mg.objective(theta, mdp), mg.policy_gradient(theta, mdp)[0, 0], mg.solve(mdp).value

    for model in models:
        for good, bad in outputs(jax.jit(jax.vmap(model))(jnp.array([1.0, 2.0]))):
            assert np.isfinite(good)
            assert np.isnan(bad)


def test_garnets_with_different_successors_stack_and_map():
    keys = jax.random.split(jax.random.key(0), 3)
    models = [mg.envs.garnet(key, 30, 2, 4, gamma=0.9) for key in keys]
    truth = [mg.solve(mdp).value for mdp in models]
    np.testing.assert_allclose(jax.vmap(mg.solve)(stack(*models)).value, truth, rtol=1e-13)
    inside = jax.jit(jax.vmap(lambda key: mg.solve(mg.envs.garnet(key, 30, 2, 4, gamma=0.9)).value))(keys)
    np.testing.assert_allclose(inside, truth, rtol=1e-13)
    with pytest.raises(mg.InputError, match="stack of models"):
        mg.solve(stack(*models))


def test_garnet_successors_are_distinct_and_uniform():
    successors = np.asarray(mg.envs.garnet(0, 6, 2000, 4, gamma=0.9).successors)
    assert (np.diff(np.sort(successors), axis=2) > 0).all()
    np.testing.assert_allclose(np.bincount(successors.ravel()) / successors.size, 1 / 6, atol=0.005)


def test_a_ragged_model_shows_and_replaces_padded_transitions():
    P = np.eye(1100)[:, None].copy()
    P[7] = 1 / 1100
    mdp = mg.MDP.from_arrays(sparse.csr_array(P[:, 0]), np.arange(1100), gamma=0.9)
    assert sum(leaf.size for leaf in jax.tree.leaves(mdp)) < P.size / 20
    np.testing.assert_allclose(dense_table(mdp), P)
    np.testing.assert_allclose(mg.solve(mdp.replace(transitions=mdp.transitions)).v, mg.solve(mdp).v)


def test_float32_models_give_float32_results():
    mdp, theta = random_mdp(0, 5, 3, dtype=np.float32, masked=True), np.zeros((5, 3))
    results = [
        mg.objective(theta, mdp, barrier=0.1, entropy=0.1, mu="uniform"),
        mg.policy_gradient(theta, mdp, solver="iterative"),
        mg.evaluate(mdp, mg.softmax(theta, mdp.mask)),
        mg.solve(mdp, entropy=0.1),
        mg.optimize(mdp, steps=3, barrier=0.1),
    ]
    assert {leaf.dtype for leaf in jax.tree.leaves(results) if leaf.dtype.kind == "f"} == {np.dtype("float32")}


def test_a_list_of_rewards_follows_a_list_of_transitions():
    P, r = random_arrays(0, 3, 3)["P"], np.arange(27.0).reshape(3, 3, 3)
    mdp = mg.MDP.from_arrays([sparse.csr_array(P[:, a]) for a in range(3)], [r[:, a] for a in range(3)], gamma=0.9)
    np.testing.assert_allclose(mdp.rewards, (P * r).sum(2))


def test_replace_refuses_rounding_that_would_undo_the_discount():
    with pytest.raises(mg.InputError, match="too much for this gamma"):
        mg.envs.bandit([1], gamma=0.999999).replace(transitions=np.full((1, 1, 1), 1 + 1.4e-6))
