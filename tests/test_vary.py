"""`vary`, and the way from its results back to one run."""

import dataclasses
import doctest

import by_hand
import chex
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray
from models import logits, random_mdp

import mdpgrad as mg
from mdpgrad import methods, policies

MDP = random_mdp(0, 4, 3, masked=True)
THETA = np.asarray(logits(0, MDP))


@dataclasses.dataclass(frozen=True)
class HeavyBall(methods.Method):
    decay: float
    rate: float

    def init(self, params):
        return jnp.zeros_like(params)

    def step(self, point, velocity):
        velocity = self.decay * velocity + point.gradient
        return point.params + self.rate * velocity, velocity


@pytest.fixture
def batches(observe_executors):
    seen = []
    observe_executors("set_up", seen.append)
    return seen


@pytest.mark.parametrize("batch_size", [16, None])
def test_fields_models_starts_and_mu_vary_in_one_batch(batch_size, batches):
    def paying(scale):
        return MDP.replace(rewards=scale * MDP.rewards)

    starts, mus = {"given": THETA, "turned": -THETA}, {"first": np.eye(4)[0], "even": np.full(4, 0.25)}
    options = {"method": mg.vary(HeavyBall, decay=[0.0, 0.7], rate=0.2), "init": mg.vary(start=starts)}
    runs = mg.sweep(mg.vary(paying, scale=[1, 2]), steps=4, mu=mg.vary(cover=mus), batch_size=batch_size, **options)
    assert runs.gap.dims == ("scale", "decay", "start", "cover", "step")
    assert len(batches) == 1 or batch_size is None
    for index in np.ndindex(runs.status.shape):
        run = runs.isel(dict(zip(runs.status.dims, index, strict=True)))
        theta, velocity = starts[run.start.item()], 0
        for _ in range(4):
            slope = by_hand.gradient(paying(run.scale.item()), theta, mu=mus[run.cover.item()])
            velocity = run.decay.item() * velocity + slope
            theta = theta + 0.2 * velocity
        np.testing.assert_allclose(run.params, theta, atol=1e-12)


def test_dimensions_of_one_name_are_one_in_any_order():
    contenders = {"fixed": methods.GradientAscent(), "search": methods.GradientAscent()}
    contenders["ppo"] = mg.vary(methods.PPO, clip=[0.01, 0.3])
    step_size = mg.vary(algorithm={"ppo": 3.0, "search": None, "fixed": lambda step: 1 / (1 + step)})
    barrier = mg.vary(algorithm={"fixed": 0.2, "search": 0.1, "ppo": 0})
    runs = mg.sweep(MDP, steps=3, init=THETA, method=contenders, step_size=step_size, barrier=barrier)
    assert runs.status.dims == ("algorithm", "clip") and runs.barrier.values.tolist() == [0.2, 0.1, 0]
    expected = by_hand.ascend(MDP, THETA, 3, lambda step: 1 / (1 + step), barrier=0.2)
    np.testing.assert_allclose(runs.params.sel(algorithm="fixed"), [expected] * 2, atol=1e-12)
    searched = mg.optimize(MDP, steps=3, init=THETA, barrier=0.1).params
    np.testing.assert_allclose(runs.params.sel(algorithm="search", clip=0.3), searched, atol=1e-12)
    for clip in runs["clip"].values:
        alone = mg.optimize(MDP, steps=3, init=THETA, method=methods.PPO(clip), step_size=3.0)
        np.testing.assert_allclose(runs.params.sel(algorithm="ppo", clip=clip), alone.params, atol=1e-12)


def test_sizes_discounts_solvers_and_rules_vary():
    stop = mg.vary(until={"end": None, "step 1": lambda point: point.step == 1})
    options = {"steps": 2, "step_size": 5.0, "init": "uniform", "stop": stop, "record": {"v": lambda point: point.v}}
    runs = mg.sweep(mg.vary(mg.envs.chain, H=[1, 3]), gamma=[None, 0.4], solver=mg.vary(how=["direct"]), **options)
    assert runs.v.dims == ("H", "how", "until", "gamma", "step", "state")
    assert runs.stopped.dtype == bool and runs.stopped_at[0, 0, :, 0].values.tolist() == [2, 1]
    for H, (label, gamma), (until, steps) in zip(
        (1, 3), (("None", None), ("0.4", 0.4)), (("end", 2), ("step 1", 1)), strict=True
    ):
        expected = by_hand.ascend(mg.envs.chain(H), np.zeros((H + 2, 4)), steps, 5.0, gamma=gamma)
        np.testing.assert_allclose(mg.params_of(runs.sel(H=H, gamma=label, until=until)), expected, atol=1e-12)


def test_the_escort_transform_varies_in_one_batch_and_starts_as_the_softmax(batches):
    def escort(p):
        return lambda theta, mask: by_hand.softmax(p / 2 * np.log(np.where(mask, theta, 1) ** 2), mask)

    runs = mg.sweep(MDP, steps=3, step_size=0.1, policy=mg.vary(policies.Escort, p=[1.5, 2, 4]), batch_size=3)
    assert len(batches) == 1
    np.testing.assert_allclose(runs.value[:, 0], mg.optimize(MDP, steps=0).history.value[0], rtol=1e-12)
    for p in (1.5, 2, 4):
        start = np.asarray(policies.Escort(p).init(jax.random.key(0), MDP))
        expected = by_hand.ascend(MDP, start, 3, 0.1, policy=escort(p))
        np.testing.assert_allclose(runs.params.sel(p=p), expected, atol=1e-12)


def test_a_class_of_probabilities_is_accurate_also_at_a_zero():
    @policies.pytree
    class Squares(policies.Proportional):
        def init(self, key, mdp):
            return jnp.ones_like(mdp.rewards)

        def weights(self, params, mask):
            return params**2

    theta = np.where(np.arange(3) == 0, 1.0, 1e-20) * np.ones((4, 1))
    theta[1, 1] = 0
    mdp = random_mdp(0, 4, 3)
    pi = theta**2 / (theta**2).sum(1, keepdims=True)
    e = by_hand.evaluate(mdp, np.where(pi == 0, 1e-300, pi))
    expected = 2 * theta[:, 1:] * (e.visits[:, None] * e.advantage)[:, 1:]
    found = mg.policy_gradient(theta, mdp, policy=Squares())
    np.testing.assert_allclose(found[:, 1:], expected, rtol=1e-11)
    np.testing.assert_allclose(found[:, 0], -(theta[:, 1:] * expected).sum(1), rtol=1e-11)
    assert mg.check_gradient(theta, mdp, policy=Squares()).verdict == "agrees"


def test_networks_and_pytree_records_come_back_from_a_file(tmp_path):
    classes = {"small": policies.MLP((2,)), "deep": policies.MLP((3, 2)), "table": policies.Softmax()}
    classes["linear"] = policies.LogLinear(np.random.default_rng(0).normal(size=(4, 3, 5)))
    record = {"theta": lambda point: {"all": point.params}, "pi": lambda point: point.pi}
    options = {"steps": 2, "step_size": 0.1, "record": record}
    mg.sweep(MDP, policy=mg.vary(kind=classes), seed=[0, 1], out=tmp_path / "runs.nc", **options)
    runs = mg.load_results(tmp_path / "runs.nc")
    assert runs.pi.dims[-2:] == ("state", "action")
    for kind, policy in classes.items():
        run, alone = runs.sel(kind=kind, seed=1), mg.optimize(MDP, policy=policy, seed=1, **options)
        chex.assert_trees_all_close(mg.params_of(run), alone.params, rtol=1e-12)
        chex.assert_trees_all_close(jax.tree.map(lambda x: x[-1], alone.history.theta), {"all": alone.params}, rtol=0)
        np.testing.assert_allclose(policy.probabilities(mg.params_of(run), MDP), run.pi[-1], rtol=1e-12)
    np.testing.assert_array_equal(runs.theta_all_0_weight[:, :, -1], runs.params_0_weight)
    with pytest.raises(mg.InputError, match="choose one seed"):
        mg.params_of(runs.sel(kind="small"))


def test_parameters_of_a_class_of_their_own_need_an_example():
    def initialise(key):
        return equinox.nn.Linear(4, 3, key=key)

    policy = policies.Neural(lambda layer, x: layer(x), initialise)
    run = mg.sweep(MDP, steps=1, step_size=0.1, policy=policy)
    with pytest.raises(mg.InputError, match="pass like="):
        mg.params_of(run)
    layers = policies.Neural(lambda layers, x: x @ layers[0], lambda _: [jnp.ones((4, 3)), ()])
    with pytest.raises(mg.InputError, match="pass like="):
        mg.params_of(mg.sweep(MDP, steps=0, step_size=0.1, policy=layers))
    params = mg.params_of(run, like=initialise(jax.random.key(9)))
    np.testing.assert_allclose(mg.objective(params, MDP, policy=policy), run.objective[-1], rtol=1e-12)


def test_a_checkpoint_knows_what_varies(tmp_path):
    def sweep(rates=(0.1, 0.2), scale=1.0):
        method = mg.vary(methods.GradientAscent, optimizer=mg.vary(lambda rate: optax.sgd(scale * rate), rate=rates))
        return mg.sweep(MDP, steps=2, method=method, entropy=lambda step: 0.1 + step, checkpoint=tmp_path)

    xarray.testing.assert_equal(sweep(), sweep())
    for change in ({"rates": (0.1, 0.3)}, {"scale": 2.0}):
        with pytest.raises(mg.InputError, match="another sweep: method was"):
            sweep(**change)


def test_fields_and_models_numbers_may_be_traced():
    def final(clip, slip, fire):
        grid = mg.envs.gridworld("S.G", gamma=0.9, slip=slip, step_reward=-slip, exits={"G": 1 + fire})
        forest = mg.envs.forest(fire=fire, wait_reward=4 * slip, cut_reward=fire)
        run = mg.optimize(grid, steps=2, step_size=9.0, method=methods.PPO(clip))
        return run.history.value[-1] + mg.objective(np.eye(3, 2), forest)

    numbers = np.array([0.1, 0.2, 0.3])
    value_and_slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda x: final(*x))))
    values, slopes = value_and_slopes(
        np.vstack([numbers, numbers + 1e-6 * np.eye(3), numbers - 1e-6 * np.eye(3), numbers + np.eye(3)])
    )
    np.testing.assert_allclose(values[0], final(*numbers.tolist()), rtol=1e-12)
    np.testing.assert_allclose(slopes[0], (values[1:4] - values[4:7]) / 2e-6, rtol=1e-6, atol=1e-9)
    assert np.isnan(values[7:]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"method": mg.vary(methods.PPO, clip=[0.1, 2])}, "at clip=2.0: PPO needs a clip between 0 and 1"),
        (lambda: {"mdp": mg.vary(mg.envs.chain, H=[2, 0])}, "at H=0: H must be an integer"),
        (lambda: {"mdp": mg.vary(size={"a": MDP, "b": 3})}, "at size='b': mdp must be an MDP"),
        (lambda: {"step_size": mg.vary(pace={"a": 1, "b": -1})}, "at pace='b': step_size is -1"),
        (lambda: {"mu": mg.vary(cover={"a": None, "b": [1, 1, 0, 0]})}, "at cover='b': mu sums to 2"),
        (lambda: {"step_size": mg.vary(x=[1, 2]), "barrier": mg.vary(x=[1, 3])}, r"x has the labels \[1, 3\], but"),
        (lambda: {"barrier": mg.vary(x=[])}, "x is an empty sequence"),
        (lambda: {"barrier": mg.vary(x=[1, 1])}, "x lists 1 more than once"),
        (lambda: {"barrier": mg.vary(gap=[1, 2])}, "cannot be called 'gap'"),
        (lambda: {"barrier": mg.vary(v=[1, 2]), "record": {"v": lambda point: point.v}}, "cannot be called 'v'"),
        (lambda: {"stop": mg.vary(mg.stopping.GapBelow, tolerance=[1, 2])}, "sel takes for an option"),
        (lambda: {"method": methods.PPO(mg.vary(clip=[0.1]))}, "a whole argument of sweep or vary"),
        (lambda: {"barrier": mg.vary(seed=[1, 2])}, "pass the same labels as seed="),
        (lambda: {"barrier": mg.vary(x=[1], y=[2])}, "vary needs a function"),
        (lambda: {"steps": mg.vary(n=[1, 2])}, "steps cannot vary"),
        (lambda: {"record": mg.vary(r=[None])}, "record cannot vary"),
        (lambda: {"steps": [1, 2]}, "steps must be an integer"),
        (lambda: {"method": methods.PPO(clip=[0.1, 0.2])}, "clip must be a single number.*mg.vary"),
        (lambda: {"method": methods.PPO(epochs=[1, 2])}, "epochs must be an integer.*mg.vary"),
        (lambda: {"policy": [policies.Softmax(), policies.Escort()]}, "mg.vary"),
        (lambda: {"mdp": mg.envs.forest(fire=[0.1, 0.2])}, "fire must be a single number.*mg.vary"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(options, message, batches):
    with pytest.raises(mg.InputError, match=message):
        mg.sweep(**{"mdp": MDP, "steps": 1} | options())
    assert not batches


def test_optimize_points_to_sweep_and_to_vary():
    with pytest.raises(mg.InputError, match=r"step_size cannot vary: mg\.vary is for sweep"):
        mg.optimize(MDP, steps=1, step_size=mg.vary(x=[1, 2]))
    with pytest.raises(mg.InputError, match=r"single number.*mg\.vary"):
        mg.optimize(MDP, steps=1, barrier=[1, 2])


def test_a_list_in_a_field_of_ones_own_points_to_vary():
    with pytest.raises(TypeError, match=r"decay holds several values.*mg\.vary"):
        mg.sweep(MDP, steps=1, method=HeavyBall([0.1, 0.2], 1.0))


def test_the_example_in_the_docstring():
    (example,) = doctest.DocTestFinder().find(mg.vary)
    assert doctest.DocTestRunner().run(example) == (0, 3)
