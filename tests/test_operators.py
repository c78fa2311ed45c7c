"""Models whose transitions are a function, against their own tables."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from models import assert_is_the_same_run, logits, random_arrays
from scipy import sparse

import mdpgrad as mg


def savings(n_assets, n_incomes, rate=0.03, as_table=False, **options):
    """A state is assets and income, and an action the next assets. The table is written out on its own."""
    chain = np.random.default_rng(0).dirichlet(np.ones(n_incomes), n_incomes)
    assets, income = np.linspace(0, 3, n_assets), np.linspace(0.5, 1.5, n_incomes)
    spent = ((1 + rate) * assets[:, None, None] + income[None, :, None] - assets[None, None]).reshape(-1, n_assets)
    rewards, options = jnp.log(jnp.where(spent > 0, spent, 1)), {"gamma": 0.9, "mask": spent > 0} | options
    if as_table:
        table = np.einsum("i,ab,yz->iyabz", np.ones(n_assets), np.eye(n_assets), chain)
        return mg.MDP.from_arrays(table.reshape(len(spent), n_assets, -1), rewards, **options)
    afterstates = np.arange(n_assets)[None] * n_incomes + np.arange(len(spent))[:, None] % n_incomes
    return mg.MDP.from_operator(
        lambda v: (v.reshape(n_assets, n_incomes) @ chain.T).ravel(), rewards, afterstates=afterstates, **options
    )


def from_table(P, r, **options):
    return mg.MDP.from_operator(lambda v: jnp.einsum("sat,t->sa", P, v), r, **options)


def assert_same(call, operator, table, rtol=1e-9):
    for found, expected in zip(*(jax.tree.leaves(call(mdp)) for mdp in (operator, table)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=rtol, atol=1e-11)


@pytest.mark.parametrize("criterion", ["discounted", "average"])
def test_a_model_that_is_iterated_on_matches_its_table(criterion):
    operator, table = (savings(52, 6, as_table=each) for each in (False, True))
    theta, options = logits(0, table), {"criterion": criterion, "solver": "iterative"}

    def calls(mdp):
        best = mg.solve(mdp, **(options if mdp is operator else {"criterion": criterion}))
        found = mg.evaluate(mdp, best.actions, **(options if mdp is operator else {"criterion": criterion}))
        return best.v, best.actions, found.value, found.q, found.occupancy

    assert_same(calls, operator, table)
    assert_same(lambda mdp: mg.policy_gradient(theta, mdp, criterion=criterion), operator, table)


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_masks_ends_and_horizons_match_the_table(gamma):
    arrays = random_arrays(0, 5, 3, ending=True, masked=True) | {"gamma": gamma, "terminal": [2]}
    table = mg.MDP.from_arrays(**arrays)
    arrays["P"][~arrays["mask"]] = 7  # which is ignored
    operator, theta = from_table(**arrays), logits(0, table)
    pi, key = mg.softmax(theta, table.mask), jax.random.key(0)
    assert_same(lambda mdp: (mdp.transitions, mg.solve(mdp).q, mg.evaluate(mdp, pi).visits), operator, table)
    if gamma < 1:
        assert_same(lambda mdp: (mg.solve(mdp, horizon=3).v, mg.evaluate(mdp, pi, horizon=3).visits), operator, table)
        assert_same(lambda mdp: mg.rollout(key, mdp, pi, horizon=4, episodes=9), operator, table)
        assert mg.check_gradient(theta, operator, barrier=0.1).verdict == "agrees"


def test_absorbing_states_end_an_episode():
    def expect(v):
        return jnp.where(np.isin(np.arange(7), [0, 6]), v, (jnp.roll(v, 1) + jnp.roll(v, -1)) / 2)[:, None]

    steps = -1.0 * ~np.isin(np.arange(7), [0, 6])[:, None]
    np.testing.assert_allclose(
        mg.solve(mg.MDP.from_operator(expect, steps, gamma=1)).v, np.arange(7) * np.arange(-6, 1)
    )


def test_runs_match_the_table_whether_or_not_the_operator_is_tabulated(monkeypatch):
    table, options = savings(4, 2, as_table=True), {"steps": 3, "step_size": 0.5}
    for is_small in (True, False):
        monkeypatch.setattr(type(savings(4, 2).storage), "has_small_table", is_small)
        runs = mg.sweep(savings(4, 2), seed=range(4), batch_size=4, **options)
        assert_is_the_same_run(runs.sel(seed=3), table, steps=3)


def test_each_seed_has_its_own_operator_and_a_checkpoint_knows_it(tmp_path):
    def family(key, slip=0.2):
        stay = slip * jax.random.uniform(key)
        return mg.MDP.from_operator(
            lambda v: jnp.stack([jnp.roll(v, 1), stay * v + (1 - stay) * jnp.roll(v, -1)], 1), np.eye(4, 2), gamma=0.9
        )

    options = {"steps": 2, "step_size": 0.5, "seed": range(3), "checkpoint": tmp_path}
    runs = mg.sweep(family, **options)
    assert_is_the_same_run(runs.sel(seed=2), family(mg.model_key(2)), steps=2)
    assert mg.sweep(family, **options).equals(runs)
    with pytest.raises(mg.InputError, match="model was other code"):
        mg.sweep(lambda key: family(key, 0.3), **options)


def test_it_is_differentiable_in_what_the_function_closes_over():
    P, Q, r = random_arrays(0, 4, 2)["P"], random_arrays(1, 4, 2)["P"], random_arrays(0, 4, 2)["r"]

    def slope(build):
        return jax.jit(jax.grad(lambda t: mg.solve(build((1 - t) * P + t * Q, r, gamma=0.9), entropy=0.1).value))(0.3)

    assert_same(slope, from_table, mg.MDP.from_arrays)


def test_rows_that_were_printed_to_six_decimals_are_renormalised():
    mdp = from_table(np.full((3, 1, 3), 0.333333), np.ones((3, 1)), gamma=0.999)
    np.testing.assert_allclose(mg.solve(mdp).v, 1000, rtol=1e-12)


@pytest.mark.parametrize(
    ("expect", "options", "message"),
    [
        (lambda v: jnp.maximum(v, jnp.roll(v, 1))[:, None], {}, "not a finite linear function"),
        (lambda v: (v / 2 + 0.5)[:, None], {}, "not a finite linear function"),
        (lambda v: jnp.clip(v, -100, 100)[:, None], {}, "not a finite linear function"),
        (lambda v: 0.9 * v[:, None], {}, "expect sums to 0.9 at state 0, action 0, not 1"),
        (lambda v: v.at[36].set(1.1 * v[36] - 0.1 * v[35])[:, None], {}, "weight below 0 at state 36"),
        (lambda v: (1.05 * v.mean() - 0.05 * v)[:, None], {}, "weight below 0 at state 0"),
        (lambda v: (v / 2 + v[np.arange(1, 38)] / 2)[:, None], {}, "past its last state"),
        (lambda v: v[:, None] * np.where(np.arange(37) == 3, np.nan, 1)[:, None], {"terminal": [3]}, "holds NaN"),
        (lambda v: jax.lax.fori_loop(0, jnp.sum(1), lambda _, x: x / 2, 2 * v)[:, None], {}, "transpose"),
        (lambda v: v[None], {}, "transpose it"),
        (lambda v: v.reshape(5, 5), {}, r"failed on values of shape \(37,\)"),
        (lambda v: np.roll(np.asarray(v), 1)[:, None], {}, "must be a JAX function"),
        (lambda v: v, {"afterstates": np.arange(1, 38)[:, None]}, "afterstates is 37 at state 36"),
        (lambda v: v, {"afterstates": np.zeros((37, 1))}, "must be integers"),
    ],
)
def test_what_is_no_expectation_is_refused(expect, options, message):
    with pytest.raises(mg.InputError, match=message):
        mg.MDP.from_operator(expect, np.zeros((37, 1)), gamma=0.9, **options)


def test_a_large_operator_is_probed_too_and_may_index_past_the_end_in_rows_that_are_ignored():
    states, rewards = np.arange(3000)[:, None], np.zeros((3000, 2))
    moves = {"expect": lambda v: v[states + np.array([[0, 1]])], "r": rewards, "gamma": 0.9}
    with pytest.raises(mg.InputError, match="past its last state"):
        mg.MDP.from_operator(**moves)
    mdp = mg.MDP.from_operator(**moves, mask=states + np.array([[0, 1]]) < 3000)
    np.testing.assert_allclose(mg.evaluate(mdp, mg.softmax(rewards, mdp.mask)).occupancy.sum(), 1, rtol=1e-12)
    with pytest.raises(mg.InputError, match="weight below 0 at state 2999"):
        mg.MDP.from_operator(lambda v: v.at[-1].set(1.1 * v[-1] - 0.1 * v[-2])[:, None], rewards[:, :1], gamma=0.9)


def test_a_file_and_a_table_that_is_too_large_point_the_way(tmp_path):
    mdp = savings(3, 2)
    with pytest.raises(mg.InputError, match="holds a function"):
        mg.save(mdp, tmp_path / "model.npz")
    mg.save(mdp.replace(transitions=mdp.transitions), tmp_path / "model.npz")
    np.testing.assert_array_equal(mg.load(tmp_path / "model.npz").transitions, mdp.transitions)
    with pytest.raises(mg.InputError, match="from_operator"):
        mg.MDP.from_function(lambda s, a: (jnp.arange(10**4), jnp.ones(10**4) / 1e4, 0.0), 10**7, 4, gamma=0.9)


def test_memory_has_no_axis_of_successors():
    """Its table would take 32 TB, and its non-zeros 48 GB."""
    states = np.arange(10**6)[:, None]
    after, rewards = (states // 1000 + np.arange(4)[None]) % 1000, np.repeat(states % 2, 4, 1)
    mdp = mg.MDP.from_operator(lambda v: v.reshape(1000, 1000).mean(1), rewards, afterstates=after, gamma=0.9)
    np.testing.assert_allclose(mg.solve(mdp, tol=1e-6).v[:2], [4.5, 5.5], atol=1e-6)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) < 25 * rewards.size


def compute_moving_average(v):
    sums = jnp.cumsum(jnp.concatenate([v[-2:], v, v[:1]]))
    return (sums[3:] - sums[:-3]) / 3


def convolve_by_fft(v, weights=(1 / 3, 1 / 3, 1 / 3)):
    return jnp.fft.irfft(jnp.fft.rfft(v) * np.fft.rfft(np.roll(np.pad(weights, (0, len(v) - 3)), -1)))


def build_chain(function, state_count):
    return mg.MDP.from_operator(lambda v: function(v)[:, None], np.eye(state_count, 1), gamma=0.9)


def interpolate(v, weight):
    return v + weight * (jnp.roll(v, 1) - v)


def set_one_weight(v, weight):
    return interpolate(v, np.where(np.arange(len(v)) == 77, weight, 0.5))


@pytest.mark.parametrize("state_count", [100, 30_000])
@pytest.mark.parametrize(
    "function",
    [
        lambda v: 1.2 * v.mean() - 0.2 * jnp.roll(v, 1),
        lambda v: (1 + 2 / len(v)) * v.mean() + jax.jit(lambda x: (-2 / len(x)) * x)(v),
        lambda v: jax.lax.scan(lambda x, w: (interpolate(x, w), None), v, np.array([0.5, 1.1]))[0],
        lambda v: 0.99 * v.mean() + 0.01 * set_one_weight(v, 3),
        lambda v: convolve_by_fft(v, (0.55, -0.1, 0.55)),
    ],
)
def test_negative_weight_is_rejected_at_any_size(function, state_count):
    with pytest.raises(mg.InputError, match="weight below 0"):
        build_chain(function, state_count)


@pytest.mark.parametrize("state_count", [100, 30_000])
@pytest.mark.parametrize("function", [convolve_by_fft, compute_moving_average, lambda v: set_one_weight(v, 1)])
def test_cancellation_is_detected_at_any_size(function, state_count):
    with pytest.raises(mg.InputError, match="expect cancel"):
        mg.evaluate(build_chain(function, state_count), np.zeros(state_count, int))


@pytest.mark.parametrize(
    "function",
    [
        lambda v: interpolate(v, 0.3),
        lambda v: (v + 0.3 * jnp.roll(v, 1)).at[np.arange(len(v))].subtract(0.3 * v),
        lambda v: -(-0.7 * v - 0.3 * jnp.roll(v, 1)),
        lambda v: jnp.convolve(jnp.concatenate([v[-1:], v]), np.array([0.7, 0.3]), "valid"),
        lambda v: jax.lax.map(lambda x: x @ np.array([0.7, 0.3]), jnp.stack([v, jnp.roll(v, 1)], 1)),
        lambda v: jax.checkpoint(lambda x: jax.lax.cond(True, lambda: interpolate(x, 0.3), lambda: x))(v),
        lambda v: BCOO.from_scipy_sparse(sparse.diags([0.7, 0.3, 0.3], [0, -1, 2999], (3000, 3000))) @ v,
    ],
)
def test_operator_without_cancellation_keeps_small_values(function):
    # V(s) = 0.9 (0.7 V(s) + 0.3 V(s - 1)) falls geometrically from state 0.
    v = mg.evaluate(build_chain(function, 3000), np.zeros(3000, int)).v
    np.testing.assert_allclose(v[:500], (0.27 / 0.37) ** np.arange(500) / 0.37, rtol=1e-10)


CALLS = {
    "solve": lambda mdp, **options: mg.solve(mdp, **options).value,
    "horizon": lambda mdp, **options: mg.solve(mdp, horizon=3, **options).value,
    "evaluate": lambda mdp, **options: mg.evaluate(mdp, np.zeros(20, int), **options).value,
    "objective": lambda mdp, **options: mg.objective(np.zeros((20, 1)), mdp, **options),
    "gradient": lambda mdp, **options: mg.policy_gradient(np.zeros((20, 1)), mdp, **options),
    "optimize": lambda mdp, **options: mg.optimize(mdp, steps=1, step_size=1, **options).history.value,
    "sweep": lambda mdp, **options: mg.sweep(mdp, steps=1, step_size=1, **options).value,
    "family": lambda mdp, **options: mg.sweep(lambda key: mdp, steps=1, step_size=1, seed=[0, 1], **options).value,
    "check": lambda mdp, **options: mg.check_gradient(np.zeros((20, 1)), mdp, **options).autodiff,
}


@pytest.mark.parametrize("name", CALLS)
def test_cancelling_operator_requires_normwise_accuracy(name):
    call, mdp = CALLS[name], build_chain(compute_moving_average, 20)
    with pytest.raises(mg.InputError, match=r'expect cancel.*solver="iterative"'):
        call(mdp)
    table = sum(np.roll(np.eye(20), shift, 1) for shift in (-1, 0, 1)) / 3
    expected = call(mg.MDP.from_arrays(table[:, None], np.eye(20, 1), gamma=0.9))
    np.testing.assert_allclose(call(mdp, solver="iterative"), expected, atol=1e-12)
    if name not in ("optimize", "sweep", "family", "check"):
        np.testing.assert_allclose(call(mdp, tol=1e-9), expected, atol=1e-9)
    if name not in ("sweep", "family", "check"):
        assert np.isnan(jax.jit(call)(mdp)).all()


def test_cancellation_is_detected_in_every_model_of_a_family():
    def build_model(key):
        return build_chain(compute_moving_average if key == mg.model_key(1) else lambda v: jnp.roll(v, 1), 20)

    with pytest.raises(mg.InputError, match="expect cancel"):
        mg.sweep(build_model, steps=1, step_size=1, seed=[0, 1])


def test_traced_operator_is_nan_only_for_invalid_coefficients():
    def compute_value(weight, **options):
        return mg.solve(build_chain(lambda v: interpolate(v, weight), 20), **options).value

    weights = np.array([0.3, 1, 1.1])
    np.testing.assert_allclose(jax.vmap(compute_value)(weights), [0.5, np.nan, np.nan], rtol=1e-12)
    np.testing.assert_allclose(jax.vmap(lambda x: compute_value(x, tol=1e-9))(weights), [0.5, 0.5, np.nan], rtol=1e-8)


def test_large_operator_traces_under_shard_map_and_strict_promotion():
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    solve = jax.vmap(lambda weight: mg.solve(build_chain(lambda v: interpolate(v, weight), 3000)).v)
    with jax.numpy_dtype_promotion("strict"):
        sharded = jax.shard_map(solve, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        assert jax.eval_shape(sharded, np.array([0.3])).shape == (1, 3000)


@pytest.mark.parametrize("offset", [1e4, 1e7])
@pytest.mark.parametrize("horizon", [None, 30])
def test_error_bound_includes_the_rounding_of_terms_that_cancel(offset, horizon):
    rng = np.random.default_rng(0)
    table, rewards = rng.dirichlet(np.full(8, 50), (8, 2)), rng.random((8, 2))
    mdp = mg.MDP.from_operator(lambda v: (table @ v + offset * v[0]) - offset * v[0], rewards, gamma=0.9)
    exact, options = mg.MDP.from_arrays(table, rewards, gamma=0.9), {"horizon": horizon}
    for call in (mg.solve, lambda mdp, **options: mg.evaluate(mdp, np.zeros(8, int), **options)):
        result = call(mdp, tol=1e-4, **options)
        assert abs(result.v - call(exact, **options).v).max() <= result.error_bound <= 1e-4


def test_family_may_mix_operators_with_and_without_measured_rounding():
    def build_model(key):
        offset = 1e3 * (key == mg.model_key(1))
        return build_chain(lambda v: jnp.roll(v, 1) + offset * jnp.roll(v, 1) - offset * jnp.roll(v, 1), 20)

    for criterion, expected in {"discounted": 0.5, "average": 0.05}.items():
        runs = mg.sweep(build_model, steps=1, step_size=1, seed=[0, 1, 2], criterion=criterion)
        np.testing.assert_allclose(runs.value, expected, rtol=1e-10)
