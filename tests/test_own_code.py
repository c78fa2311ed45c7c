"""A call computes what the user's code says now, and compiles only when that has changed."""

import dataclasses
import sys
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray
from models import as_dense, random_mdp
from test_checkpoints import fill_the_disk_after

import mdpgrad as mg
from mdpgrad import methods, policies
from mdpgrad.sweeps import manifest

MDP = random_mdp(0, 3, 2)
THETA = np.array([[0.3, -0.2], [0.1, 0.4], [-0.5, 0.2]])
FIXED = {"steps": 3, "step_size": 1.0, "init": THETA}

GLOBAL = 1.0
other_module = types.ModuleType("other_module")
other_module.CONSTANT = 1.0


def helper():
    return 1.0


def own_code(kind, cell, field):
    """Arguments of `sweep` whose code reads one number through five channels."""

    def scale(field=field):
        return GLOBAL * cell[0] * field * helper() * other_module.CONSTANT

    class Method(methods.Method):
        def __init__(self, field):
            self.field = field

        def step(self, point, state):
            return point.params + scale(self.field) * point.gradient, state

    @dataclasses.dataclass(frozen=True)
    class Policy(policies.Softmax):
        def scores(self, params, mask):
            return scale() * params

    jax.tree_util.register_static(Policy)
    return {
        "method": {"method": Method(field)},
        "policy": {"policy": Policy()},
        "network": {"policy": policies.Neural(lambda table, x: scale() * (x @ table))},
        "schedule": {"method": methods.GradientAscent(lambda step: scale() / (1 + step))},
        "recorder": {"record": {"scaled": lambda point: scale() * point.gap}},
        "stopping rule": {"stop": lambda point: point.step >= scale()},
        "init": {"init": lambda key, mdp: scale() * THETA},
        "model function": {"mdp": lambda key: MDP.replace(rewards=scale() * MDP.rewards)},
    }[kind]


def by_hand(kind, scale):
    """The final parameters, or what else the scale changes."""
    theta = THETA * (scale if kind == "init" else 1)
    inner = scale if kind in ("policy", "network") else 1
    mdp = MDP.replace(rewards=scale * MDP.rewards) if kind == "model function" else MDP
    for step in range(int(scale) if kind == "stopping rule" else 3):
        length = {"method": scale, "schedule": scale / (1 + step)}.get(kind, 1)
        theta = theta + length * inner * mg.policy_gradient(inner * theta, mdp)
    return scale * mg.theory.gap(MDP, mg.softmax(theta)) if kind == "recorder" else theta


@pytest.mark.parametrize(
    "kind", ["method", "policy", "network", "schedule", "recorder", "stopping rule", "init", "model function"]
)
def test_an_edit_is_followed_and_refused_by_a_checkpoint(kind, monkeypatch, tmp_path, compilations):
    module, cell = sys.modules[__name__], [1.0]
    code, expected = own_code(kind, cell, 1.0), {scale: by_hand(kind, scale) for scale in (1, 2)}

    def check(code, scale, **options):
        runs = mg.sweep(**{"mdp": MDP, "progress": False} | FIXED | code | options)
        np.testing.assert_allclose(runs.scaled[-1] if kind == "recorder" else runs.params, expected[scale], rtol=1e-11)

    check(code, 1, checkpoint=tmp_path)
    compilations.clear()
    for channel in ("global", "closure", "field", "helper", "module"):
        with monkeypatch.context() as patch:
            edited = own_code(kind, cell, 2.0) if channel == "field" else code
            cell[0] = 2.0 if channel == "closure" else 1.0
            patch.setattr(module, "GLOBAL", 2.0 if channel == "global" else 1.0)
            patch.setattr(other_module, "CONSTANT", 2.0 if channel == "module" else 1.0)
            if channel == "helper":
                patch.setattr(module, "helper", lambda: 2.0)
            check(edited, 2)
            with pytest.raises(mg.InputError, match="checkpoint of another sweep"):
                check(edited, 2, checkpoint=tmp_path)
    # The edits change only a number, and this is the first code typed in again.
    check(own_code(kind, cell, 1.0), 1, checkpoint=tmp_path)
    assert not compilations


def test_single_calls_follow_an_edited_network_and_its_derivative_rule():
    weights, slope = np.ones(2), [1.0]

    @jax.custom_jvp
    def layer(x):
        return x

    layer.defjvps(lambda change, *_: slope[0] * change)
    policy = policies.Neural(lambda table, x: layer(weights * (x @ table)))
    for weights[0], slope[0] in ((1, 1), (3, 1), (3, 5)):
        expected = slope[0] * weights[None] * mg.policy_gradient(weights[None] * THETA, MDP)
        np.testing.assert_allclose(mg.policy_gradient(THETA, MDP, policy=policy), expected, rtol=1e-12)


def test_a_method_may_hold_an_array_or_a_tracer():
    @dataclasses.dataclass(frozen=True)
    class Weighted(methods.Method):
        weights: np.ndarray

        def step(self, point, state):
            return point.params + self.weights * point.gradient, state

    def final(weights):
        return mg.optimize(MDP, **FIXED | {"steps": 1}, method=Weighted(weights)).params

    gradient = mg.policy_gradient(THETA, MDP)
    for weights, call in ((np.ones((3, 2)), final), (THETA, final), (2 * THETA, jax.jit(final))):
        np.testing.assert_allclose(call(weights), THETA + weights * gradient, rtol=1e-12)


def test_an_override_is_honoured_or_refused():
    class Idle(methods.GradientAscent):
        def step(self, point, state):
            return point.params, state

    class Slow(methods.GradientAscent):
        def step(self, point, state):
            return point.moved(point.gradient, point.step_size / 2), state

    class Flat(methods.PPO):
        def surrogate(self, params, point):
            return 0.0 * params.sum()

    @policies.pytree
    class Squares(policies.Softmax):
        def probabilities(self, params, mdp):
            return params**2 / (params**2).sum(1, keepdims=True)

    @policies.pytree
    class Hot(policies.Softmax):
        def scores(self, params, mask):
            return params / 2

    np.testing.assert_array_equal(mg.optimize(MDP, steps=2, init=THETA, method=Idle()).params, THETA)
    with pytest.raises(mg.InputError, match="Slow needs a step_size"):
        mg.optimize(MDP, steps=2, method=Slow())
    np.testing.assert_array_equal(mg.optimize(MDP, steps=2, init=THETA, method=Flat()).params, THETA)
    with pytest.raises(mg.InputError, match="Squares overrides probabilities"):
        mg.objective(THETA, MDP, policy=Squares())
    with pytest.raises(mg.InputError, match="needs policy=Softmax"):
        mg.optimize(MDP, steps=2, policy=Hot(), method=methods.MirrorDescent())


@pytest.mark.parametrize("step_size", [None, 0.003])
def test_an_optimiser_that_keeps_its_rate_in_its_state_gets_the_step_size(step_size):
    optimizer, theta = optax.rprop(step_size or 0.1), THETA
    state = optimizer.init(theta)
    for _ in range(3):
        update, state = optimizer.update(-mg.policy_gradient(theta, MDP), state)
        theta = theta + update
    result = mg.optimize(MDP, **FIXED | {"step_size": step_size}, method=methods.GradientAscent(optax.rprop))
    np.testing.assert_allclose(result.params, theta, rtol=1e-12)


def test_adam_is_differentiable_where_a_gradient_is_zero():
    grid, method = mg.envs.gridworld("S.G", gamma=0.9), methods.GradientAscent(optax.adam)
    gap = jax.jit(jax.value_and_grad(lambda x: mg.optimize(grid, steps=5, step_size=x, method=method).history.gap[-1]))
    np.testing.assert_allclose(gap(0.1)[1], (gap(0.1 + 1e-6)[0] - gap(0.1 - 1e-6)[0]) / 2e-6, rtol=1e-6)


def test_state_with_a_key_and_bfloat16_resumes(tmp_path, monkeypatch):
    class Noisy(methods.Method):
        def init(self, params):
            return jax.random.key(7), jnp.zeros(params.shape, jnp.bfloat16)

        def step(self, point, state):
            key, used = jax.random.split(state[0])
            velocity = 0.5 * state[1].astype(float) + point.gradient + jax.random.normal(used, (3, 2)) / 100
            return point.params + velocity, (key, velocity)

    options = {"steps": 40, "step_size": 1.0, "seed": range(4), "batch_size": 4, "method": Noisy()}
    with monkeypatch.context() as patch:
        fill_the_disk_after(1, patch)
        with pytest.raises(OSError, match="No space"):
            mg.sweep(MDP, **options, checkpoint=tmp_path)
    xarray.testing.assert_equal(mg.sweep(MDP, **options, checkpoint=tmp_path), mg.sweep(MDP, **options))


def test_a_flipped_bit_is_refused_or_harmless_and_stray_files_are_ignored(tmp_path):
    (tmp_path / ".DS_Store").touch()
    good = mg.sweep(MDP, **FIXED, checkpoint=tmp_path)
    (path,) = tmp_path.glob("*.npz")
    whole, refused = path.read_bytes(), 0
    (tmp_path / f"{path.stem} (copy).npz").write_bytes(whole)
    rng = np.random.default_rng(0)
    for position in rng.choice(len(whole), 200, replace=False):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            xarray.testing.assert_equal(mg.sweep(MDP, **FIXED, checkpoint=tmp_path), good)
        except mg.InputError as error:
            refused += f"{path} is damaged" in str(error)
    assert refused > 100


def test_labels_are_stored_as_text_and_joined_models_keep_their_order(tmp_path):
    def named(*states):
        arrays = {"gamma": MDP.gamma, "start": MDP.start, "states": states}
        return mg.MDP.from_arrays(MDP.transitions, MDP.rewards, **arrays)

    alone = mg.sweep(MDP, **FIXED).params.values
    for other, states in ((MDP, ["0", "1", "2", "z", "y", "x"]), (named("x", "y", "z"), [0, 1, 2])):
        mg.sweep({(3, 2): other, tmp_path: named("z", "y", "x")}, **FIXED, out=tmp_path / "runs.nc", overwrite=True)
        runs = mg.load_results(tmp_path / "runs.nc")
        assert (list(runs.model), list(runs.state)) == (["(3, 2)", str(tmp_path)], states)
        for params in runs.params:
            np.testing.assert_allclose(params.dropna("state"), alone)
    with pytest.raises(mg.InputError, match="distinct as text"):
        mg.sweep({1: MDP, "1": MDP}, **FIXED)


@pytest.mark.parametrize("context", [lambda: jax.threefry_partitionable(False), lambda: jax.default_prng_impl("rbg")])
def test_workers_programs_and_checkpoints_follow_the_callers_config(context, tmp_path):
    def family(key):
        return MDP.replace(rewards=jax.random.uniform(key, (3, 2)))

    def check(**options):
        runs = mg.sweep(family, steps=0, step_size=1.0, seed=range(3), batch_size=1, **options)
        theta = policies.Softmax().init(jax.random.key(1), MDP)
        np.testing.assert_allclose(
            [runs.params[1], mg.optimize(MDP, steps=0, seed=1, step_size=1.0).params], [theta] * 2
        )
        np.testing.assert_allclose(runs.value[1], mg.objective(theta, family(mg.model_key(1))))

    check()
    mg.sweep(MDP, steps=0, step_size=1.0, checkpoint=tmp_path)
    with context():
        check()
        with pytest.raises(mg.InputError, match="JAX's generator was other"):
            mg.sweep(MDP, steps=0, step_size=1.0, checkpoint=tmp_path)


def test_a_policy_whose_fields_move_is_another_program():
    @policies.pytree
    class Scaled(policies.Softmax):
        settings: dict

        def scores(self, params, mask):
            return self.settings["scale"] * params

    for settings in ({"scale": 1.0, "unused": 7.0}, {"other": 7.0, "scale": 1.0}):
        np.testing.assert_allclose(mg.objective(THETA, MDP, policy=Scaled(settings)), mg.objective(THETA, MDP))


def test_a_method_that_is_a_pytree_keeps_its_integers():
    @policies.pytree
    class Repeated(methods.Method):
        n: int

        def step(self, point, state):
            return point.params + sum(point.gradient for _ in range(self.n)), state

    result = mg.optimize(MDP, **FIXED | {"steps": 1}, method=Repeated(2))
    np.testing.assert_allclose(result.params, THETA + 2 * mg.policy_gradient(THETA, MDP), rtol=1e-12)


def test_an_edit_of_only_numbers_compiles_nothing_and_python_sees_its_own_values(compilations):
    @dataclasses.dataclass(frozen=True)
    class Scaled(methods.Method):
        scale: float | str
        weights: np.ndarray

        def direction(self, point):
            return (self.scale if isinstance(self.scale, float) else 1.0) * self.weights * point.gradient

    gradient = mg.policy_gradient(THETA, MDP)
    for scale, weights in ((0.5, np.ones((3, 2))), (3.0, THETA), ("auto", 2 * THETA)):
        expected = THETA + (1 if scale == "auto" else scale) * weights * np.asarray(gradient)
        compilations.clear()
        np.testing.assert_allclose(
            mg.optimize(MDP, **FIXED | {"steps": 1}, method=Scaled(scale, weights)).params, expected
        )
    assert not compilations


def test_methods_that_differ_only_in_numbers_share_a_batch(observe_executors):
    contenders = {f"sgd {rate}": methods.GradientAscent(optax.sgd(rate, 0.5)) for rate in (0.1, 0.2, 0.3)}
    contenders |= {f"ppo {clip}": methods.PPO(clip) for clip in (0.01, 0.3)}
    batches = []
    observe_executors("set_up", batches.append)
    runs = mg.sweep(MDP, steps=3, step_size=2.0, seed=range(2), method=contenders, batch_size=8)
    assert len(batches) == 2
    for name, method in contenders.items():
        alone = mg.optimize(MDP, steps=3, step_size=2.0, seed=1, method=method)
        np.testing.assert_allclose(runs.params.sel(algorithm=name, seed=1), alone.params, rtol=1e-12)
    assert len(np.unique(runs.gap[:, 1, -1])) == 5


def test_a_direction_alone_gets_a_line_search_and_a_subclass_keeps_its_own():
    class Uphill(methods.GradientAscent):
        def direction(self, point):
            return point.advantage.at[0].set(0)

    result = mg.optimize(MDP, steps=400, init=THETA, method=Uphill(), record_every=1)
    np.testing.assert_array_equal(result.params[0], THETA[0])
    assert (np.diff(result.history.objective) >= -1e-14).all()
    assert abs(mg.policy_gradient(result.params, MDP)[1:]).max() < 1e-8


def test_accepts_is_honoured_without_being_announced():
    class EveryOther(methods.Method):
        def init(self, params):
            return True

        def accepts(self, point, is_turn):
            return is_turn

        def step(self, point, is_turn):
            return point.params + 1, ~is_turn

    np.testing.assert_allclose(mg.optimize(MDP, **FIXED, method=EveryOther()).params, THETA + 6)


@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
def test_an_edited_derivative_rule_in_a_method_is_followed(kind):
    slope = [1.0]
    layer = getattr(jax, kind)(lambda x: x)
    if kind == "custom_jvp":
        layer.defjvps(lambda change, *_: slope[0] * change)
    else:
        layer.defvjp(lambda x: (x, None), lambda _, change: (slope[0] * change,))

    class Through(methods.Method):
        def step(self, point, state):
            return layer(point.params), state

    method = Through()
    for slope[0] in (1.0, 2.0):
        change = jax.grad(lambda theta: mg.optimize(MDP, **FIXED | {"init": theta}, method=method).params.sum())(THETA)
        np.testing.assert_allclose(change, slope[0] ** 3)


def test_a_checkpoint_replays_what_a_host_callback_hides(tmp_path):
    scale = [1.0]

    def on_host(point):
        return jax.pure_callback(lambda x: scale[0] * np.asarray(x), point.gap, point.gap, vmap_method="sequential")

    options = FIXED | {"record": {"scaled": on_host}, "checkpoint": tmp_path}
    xarray.testing.assert_equal(mg.sweep(MDP, **options), mg.sweep(MDP, **options))
    scale[0] = 2.0
    with pytest.raises(mg.InputError, match="saved steps differ, so record was other code"):
        mg.sweep(MDP, **options)


def sparse_of_any_width(key):
    return mg.envs.garnet(key, 4, 2, int(jax.random.randint(key, (), 1, 4)), gamma=0.9)


@pytest.mark.parametrize(
    "source",
    [
        as_dense(mg.envs.chain(20)),
        mg.envs.garnet(0, 4, 2, 4, gamma=0.9),
        jax.jit(lambda key: mg.envs.garnet(key, 4, 2, 2, gamma=0.9)),
        lambda key: mg.envs.garnet(key, 4, 2, 2, gamma=0.9),
        sparse_of_any_width,
    ],
    ids=["mostly zeros", "full rows", "compiled family", "plain family", "widths differ"],
)
def test_own_code_sees_the_model_in_the_users_layout(source):
    def last_slot(mdp):
        return mdp.transitions[:, :, -1] * (0.5 if mdp.successors is None else 1 + mdp.successors[:, :, -1])

    record = {"slot": lambda point: last_slot(point.mdp), "again": lambda point: point.objective_at(point.params)}
    runs = mg.sweep(source, steps=0, seed=range(4), batch_size=4, init=lambda _, mdp: last_slot(mdp), record=record)
    np.testing.assert_allclose(runs.again, runs.objective, rtol=1e-12)
    record.pop("slot")
    other = mg.sweep(source, steps=0, seed=range(4), batch_size=4, mu="uniform", record=record)
    np.testing.assert_allclose(other.again, other.objective, rtol=1e-12)
    for seed in range(4):
        expected = last_slot(source(mg.model_key(seed)) if callable(source) else source)
        chex.assert_trees_all_close([runs.slot.values[seed, 0], runs.params.values[seed]], [expected] * 2, rtol=1e-14)


def test_a_point_shows_no_internals():
    seen = []
    mg.optimize(MDP, steps=0, stop=lambda point: seen.extend(dir(point)) or False)
    assert "gradient" in seen and not {"kernel", "problem"} & set(seen)


def loop_body(_, x):
    return GLOBAL * x


@jax.jit
def jitted_helper(x):
    return GLOBAL * x


@pytest.mark.parametrize(
    "scaled", [lambda x: jax.lax.fori_loop(0, 1, loop_body, x), jitted_helper], ids=["loop", "jit"]
)
def test_a_global_is_followed_into_a_function_whose_trace_jax_keeps(scaled, monkeypatch):
    for scale in (1.0, 2.0):
        monkeypatch.setattr(sys.modules[__name__], "GLOBAL", scale)
        history = mg.optimize(MDP, **FIXED, record={"scaled": lambda point: scaled(point.gap)}).history
        np.testing.assert_allclose(history.scaled, scale * history.gap)


@pytest.mark.parametrize("steps", [100, 10_000])
def test_a_replay_tells_runs_apart_that_stop_early(steps, tmp_path, monkeypatch):
    def sweep(rate=0.3, limit=0.1):
        options = {"method": methods.GradientAscent(optax.adam(rate)), "stop": lambda point: point.gap < limit}
        return mg.sweep(MDP, steps=steps, seed=range(2), checkpoint=tmp_path, **options)

    first = sweep()
    assert first.stopped_at.max() < 16
    monkeypatch.setattr(manifest, "_describe_libraries", lambda: "newer")
    for edit in ({"rate": 0.31}, {"limit": 0.6}, {"limit": 1e-9}):
        with pytest.raises(mg.InputError, match="its saved steps differ"):
            sweep(**edit)
    xarray.testing.assert_equal(sweep(), first)


def test_a_replay_after_an_upgrade_sees_a_late_edit_but_forgives_chaos(tmp_path, monkeypatch):
    def sweep(folder, step_size):
        options = {"steps": 400, "record_every": 1, "seed": range(3), "barrier": 0.5}
        return mg.sweep(MDP, step_size=step_size, checkpoint=tmp_path / folder, **options)

    def stepped(late):
        return lambda step: jnp.where(step < 300, 0.01, late)

    first, chaotic = sweep("calm", stepped(0.02)), sweep("chaotic", lambda step: 30.0)
    monkeypatch.setattr(manifest, "_describe_libraries", lambda: "newer")
    with pytest.raises(mg.InputError, match="its saved steps differ"):
        sweep("calm", stepped(0.03))
    # As an upgrade would, these change the trace and the last bits of a step.
    xarray.testing.assert_equal(sweep("calm", stepped(0.02 + 1e-17)), first)
    assert abs(sweep("other", lambda step: 30 + 4e-15).gap - chaotic.gap).max() > 1e-3
    xarray.testing.assert_equal(sweep("chaotic", lambda step: 30 + 4e-15), chaotic)


def test_a_replay_after_an_upgrade_sees_another_late_stop(tmp_path, monkeypatch):
    def sweep(last):
        options = {"steps": 100, "record_every": 4, "step_size": 0.1, "seed": range(2), "checkpoint": tmp_path}
        return mg.sweep(MDP, stop=lambda point: point.step + point.seed >= last, **options)

    first = sweep(90)
    monkeypatch.setattr(manifest, "_describe_libraries", lambda: "newer")
    for last in (89, 91):
        with pytest.raises(mg.InputError, match="its saved steps differ"):
            sweep(last)
    xarray.testing.assert_equal(sweep(89.5), first)


def test_a_replay_sees_an_edit_that_acts_after_the_last_record(tmp_path, monkeypatch):
    def sweep(late):
        options = {"steps": 100, "record_every": 10, "stop": lambda point: point.step == 29, "checkpoint": tmp_path}
        return mg.sweep(MDP, step_size=lambda step: jnp.where(step < 22, 0.1, late), **options)

    sweep(0.2)
    monkeypatch.setattr(manifest, "_describe_libraries", lambda: "newer")
    with pytest.raises(mg.InputError, match="its saved steps differ"):
        sweep(0.3)


def test_an_edited_batching_rule_around_a_public_function_is_followed():
    factor = [1.0]
    scaled = jax.custom_batching.custom_vmap(mg.softmax)
    scaled.def_vmap(lambda size, batched, x, *_: (factor[0] * x, True))
    record = {"scaled": lambda point: scaled(point.pi)[0].sum()}
    for factor[0] in (1.0, 2.0):
        np.testing.assert_allclose(mg.sweep(MDP, steps=0, seed=range(2), batch_size=2, record=record).scaled, factor[0])


def test_an_edited_batching_rule_is_followed():
    factor = [1.0]
    scaled = jax.custom_batching.custom_vmap(lambda x: x)
    scaled.def_vmap(lambda size, batched, x: (factor[0] * x, True))
    record = {"scaled": lambda point: scaled(point.gap)}
    for factor[0] in (1.0, 2.0):
        runs = mg.sweep(MDP, steps=1, step_size=0.1, seed=range(2), batch_size=2, record=record)
        np.testing.assert_allclose(runs.scaled, factor[0] * runs.gap)


def test_a_checkpoint_sees_a_late_edit_beside_a_callback_and_an_edited_default_policy(tmp_path):
    class Chatty(methods.Method):
        late, features = 1.0, np.ones((3, 2, 1))

        def default_policy(self):
            return policies.LogLinear(self.features)

        def step(self, point, state):
            jax.debug.callback(lambda: None)
            return point.moved(point.gradient, jnp.where(point.step > 50, self.late, 1.0)), state

    mg.sweep(MDP, steps=60, method=Chatty(), checkpoint=tmp_path)
    for name, value, message in (
        ("late", 2.0, "method was other"),
        ("features", THETA[..., None], "default policy was"),
    ):
        edited = type("Chatty", (Chatty,), {name: value})
        with pytest.raises(mg.InputError, match=message):
            mg.sweep(MDP, steps=60, method=edited(), checkpoint=tmp_path)


def test_what_a_method_would_lose_is_honoured_or_refused():
    def standing(base, hook):
        return type("Standing", (base,), {hook: lambda self, *_, **__: jnp.zeros((3, 2))})()

    for method in (standing(methods.TRPO, "direction"), standing(methods.Reinforce, "estimate")):
        np.testing.assert_array_equal(mg.optimize(MDP, **FIXED, method=method).params, THETA)

    class Counting(methods.Method):
        def init(self, params):
            return 0

        def step(self, point, state):
            return point.params, state + 0.5

    class Shadowing(methods.GradientAscent):
        def recorders(self):
            return {"gap": lambda point: point.step}

    for method, message in [
        *(
            (standing(base, "direction"), "does not follow; override step")
            for base in (methods.MirrorDescent, methods.PPO)
        ),
        (Counting(), "begin with 0.0, not 0"),
        (Shadowing(), "cannot record {'gap'}"),
    ]:
        with pytest.raises(mg.InputError, match=message):
            mg.optimize(MDP, **FIXED, method=method)


def test_two_classes_with_as_many_fields_never_count_as_one():
    """JAX would let `jit` run the program of one for the other, whenever their hashes fell close together."""

    @policies.pytree
    class One(policies.Softmax): ...

    @policies.pytree
    class Other(policies.Softmax): ...

    nodes = [One(), Other(), policies.Softmax(), policies.Direct(), methods.TRPO(), methods.MirrorDescent()]
    structures = list(map(jax.tree.structure, nodes))
    assert [structures.count(x) for x in structures] == [1] * len(nodes)
