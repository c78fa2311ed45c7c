"""The pure functions under `shard_map` and under strict promotion of dtypes, against plain `vmap`."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import random_mdp

import mdpgrad as mg

M, T = mg.methods, mg.theory
FEATURES = np.random.default_rng(0).normal(size=(5, 3, 2))


class Momentum(M.Method):
    def init(self, params):
        return jnp.zeros_like(params)

    def step(self, point, state):
        state = 0.5 * state + jnp.where(point.pi > 0.1, point.gradient, 0)
        return point.params + point.step_size * state, state


def run(method, **options):
    return lambda x, m: mg.optimize(m, steps=2, init=x, method=method, **options).params


def approximate(method, policy, **options):
    return lambda x, m: mg.optimize(m.replace(rewards=x), steps=2, method=method, policy=policy, **options).history.gap


def spread(weight):
    return lambda at: at.value - weight * (at.occupancy**2).sum()


#: Functions of an `[S, A]` array and a model.
ON_EVERY_KERNEL = {
    "gradient": lambda x, m: mg.policy_gradient(x, m, barrier=0.1, entropy=0.1),
    "autodiff": lambda x, m: jax.grad(mg.objective)(x, m, barrier=0.1),
    "shared logits": lambda x, m: mg.policy_gradient(m.rewards, m.replace(rewards=x)),
    "solve": lambda x, m: jax.value_and_grad(lambda x: mg.solve(m.replace(rewards=x)).value)(x),
    "optimize": run(M.GradientAscent(), step_size=0.1),
}
OTHERS = {
    "iterative": lambda x, m: mg.policy_gradient(x, m, solver="iterative"),
    "iterative solve": lambda x, m: mg.solve(m.replace(rewards=x), solver="iterative").v,
    "evaluate": lambda x, m: mg.evaluate(m, mg.softmax(x), entropy=0.1).q + mg.log_softmax(x),
    "float32": lambda x, m: mg.evaluate(random_mdp(0, 5, 3, dtype="float32"), mg.softmax(x.astype("float32"))).v,
    "soft": lambda x, m: jax.grad(lambda tau: mg.solve(m.replace(rewards=x), entropy=tau).value)(x[0, 0] ** 2),
    "horizon": lambda x, m: mg.solve(m.replace(rewards=x), horizon=3).v + mg.evaluate(m, mg.softmax(x), horizon=3).v,
    "utility": lambda x, m: mg.policy_gradient(x, m, utility=spread(x[0, 0])),
    "direct": lambda x, m: mg.policy_gradient(mg.softmax(x), m, policy=mg.policies.Direct(), entropy=0.1),
    "rollout": lambda x, m: mg.rollout(jax.random.key(0), m, mg.softmax(x), horizon=3, episodes=2).rewards,
    "certificate": lambda x, m: T.barrier_certificate(x, m, barrier=0.1, mu="uniform").gap_bound,
    "theory": lambda x, m: (T.gap(m, mg.softmax(x)), T.gradient_domination(m, mg.softmax(x)), T.lojasiewicz(x, m)),
    "line search": run(M.GradientAscent(), stop=mg.stopping.GapBelow(1e-3)),
    "adam": run(M.GradientAscent(optax.adam), step_size=0.1, record={"top": lambda point: point.pi.max()}),
    "own rule": run(Momentum(), step_size=lambda step: 1 / (1 + step.astype(float))),
    "schedule": run(M.GradientAscent(optax.linear_schedule(0.1, 0.01, 5))),
    "primal-dual": run(M.PrimalDual(FEATURES[..., 0], 0.5, 0.1), step_size=0.1),
    "actor-critic": run(M.ActorCritic(FEATURES[:, 0], 0.1), step_size=0.1),
    "mirror": run(M.MirrorDescent(growing=True)),
    "normalized": run(M.NormalizedGradient(), entropy=0.1),
    "escort": run(M.GradientAscent(), policy=mg.policies.Escort(2)),
    "forest": lambda x, m: mg.solve(mg.envs.forest(fire=x[0, 0], cut_reward=x[0, 1])).v,
    "gridworld": lambda x, m: mg.envs.gridworld(["S.G"], gamma=0.9, slip=x[0, 0], exits={"G": x[0, 1]}).rewards,
    "garnet": lambda x, m: mg.envs.garnet(jax.random.key((9 * x[0, 0]).astype(int)), 4, 2, 2, gamma=0.9).rewards,
    "start": lambda x, m: mg.objective(x, m, mu=x[:, 0] / x[:, 0].sum()),
    "derivative norm": lambda x, m: T.derivative_norm(x, m, order=3),
    "trpo": run(M.TRPO()),
    "ppo": run(M.PPO()),
    "reinforce": run(M.Reinforce(4, baseline=False)),
    "q-npg": approximate(M.QNaturalGradient(radius=1.0), mg.policies.LogLinear(FEATURES)),
    "network": approximate(M.NaturalGradient(), mg.policies.MLP(), step_size=0.01),
}
MODELS = {
    "small": lambda: mg.envs.garnet(0, 5, 3, 2, gamma=0.9),
    "dense": lambda: random_mdp(0, 30, 2),
    "episodic": lambda: mg.from_gymnasium("FrozenLake8x8-v1", gamma=1),
    "large": lambda: mg.envs.chain(1600),
}
CASES = [(name, model) for name in ON_EVERY_KERNEL for model in MODELS] + [(name, "small") for name in OTHERS]


def posed(name, model, count):
    mdp = MODELS[model]()
    inputs = np.random.default_rng(0).random((count, *mdp.mask.shape)) - (model == "episodic")
    return jax.vmap(lambda x: (ON_EVERY_KERNEL | OTHERS)[name](x, mdp)), inputs


def sharded(function, in_specs=jax.P("x"), out_specs=jax.P("x")):  # noqa: B008
    mesh = jax.make_mesh((jax.device_count(),), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


@pytest.mark.parametrize(("name", "model"), CASES)
def test_calls_trace_under_shard_map_and_strict_promotion(name, model):
    function, inputs = posed(name, model, jax.device_count())
    with jax.numpy_dtype_promotion("strict"):
        results = jax.eval_shape(sharded(function), inputs)
    assert {len(x) for x in jax.tree.leaves(results)} == {len(inputs)}


def compare_on_two_shards():
    close = functools.partial(np.testing.assert_allclose, rtol=1e-10, atol=1e-13)
    for name in ("shared logits", "solve", "own rule"):
        function, inputs = posed(name, "small", 4)
        jax.tree.map(close, jax.jit(sharded(function))(inputs), jax.jit(function)(inputs))
    mdp = MODELS["small"]()

    def loss(place, gamma, weight):
        def values(inputs):
            return jax.vmap(lambda x: mg.objective(x, mdp.replace(gamma=gamma), utility=spread(weight)))(inputs)

        return place(values)(inputs) @ np.arange(4.0)

    close(*(jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)(place, 0.8, 0.3) for place in (sharded, lambda f: f)))

    def only_on_one_shard(n):
        return jax.lax.cond(n[0] > 1, lambda: n * mg.solve(mdp).value, lambda: n)

    close(jax.jit(sharded(only_on_one_shard))(np.array([1.0, 3.0])), [1, 3 * mg.solve(mdp).value])
    mesh = jax.make_mesh((1, 2), ("x", "y"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    for slope in (
        jax.grad(lambda x: mg.objective(x, mdp, utility=spread(0.3))),
        jax.grad(lambda x: mg.objective(mdp.rewards, mdp, utility=spread(x[0, 0]))),
    ):
        along_one_axis = jax.shard_map(slope, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        close(jax.jit(along_one_axis)(inputs[0]), jax.jit(slope)(inputs[0]))
    optimum = jax.value_and_grad(lambda gamma: mg.solve(mdp.replace(gamma=gamma)).value)
    close(jax.jit(sharded(optimum, jax.P(), jax.P()))(0.8), jax.jit(optimum)(0.8))


def test_shards_do_not_mix_and_shared_inputs_get_the_whole_derivative():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=200)


if __name__ == "__main__":
    compare_on_two_shards()
