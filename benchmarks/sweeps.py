"""Rows that optimise. Both sides take the same fixed steps from the same parameters."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import plain_jax
from models import dense, dense_table
from timing import Race, Row, apart

import mdpgrad as mg

GAMMAS = [0.9, 0.99]
METHODS = {
    "gradient": (mg.methods.GradientAscent(), 0.05),
    "adam": (mg.methods.GradientAscent(optax.adam), 0.001),
    "natural": (mg.methods.NaturalGradient(), 0.001),
}


def policy_and_logits(name: str, mdp: mg.MDP) -> tuple[mg.policies.Policy, Callable[[Any], jax.Array]]:
    if name == "log-linear":
        features = jnp.asarray(np.random.default_rng(0).normal(size=(*mdp.rewards.shape, 8)) / 8**0.5)
        return mg.policies.LogLinear(features), lambda theta: features @ theta
    return (mg.policies.MLP(), plain_jax.mlp) if name == "mlp" else (mg.policies.Softmax(), lambda theta: theta)


def race(model: Callable[[], mg.MDP], runs: int, steps: int, rule: str, policy_name: str, with_numba: bool) -> Race:
    mdp, (method, step_size) = model(), METHODS[rule]
    on_gpu = jax.default_backend() != "cpu" and runs > 1
    runs = 100 * runs if on_gpu else runs
    (policy, to_logits), barriers = (
        policy_and_logits(policy_name, mdp),
        [0] if rule == "natural" else [0.001, 0.01],
    )
    options = {
        "steps": steps,
        "step_size": step_size,
        "mu": "uniform",
        "record_every": steps,
        "method": method,
        "policy": policy,
    }
    barriers = barriers if runs % 4 == 0 else barriers[-1:]
    seeds = np.arange(-(-runs // (len(GAMMAS) * len(barriers))))
    starts = jax.device_get(jax.vmap(lambda seed: policy.init(jax.random.key(seed), mdp))(seeds))
    arrays = (dense_table(mdp), mdp.rewards, jnp.full(mdp.n_states, 1 / mdp.n_states))
    plain = plain_jax.optimizer(rule, to_logits, steps, step_size)

    def in_numba(starts: np.ndarray, gamma: np.ndarray, barrier: np.ndarray) -> dict[str, Callable[[], Any]]:
        import plain_numba  # it would add to the memory of every other row

        inputs = (np.array(x, float) for x in (starts, *arrays, gamma, barrier))
        return {"Numba": functools.partial(plain_numba.ascend, *inputs, steps, step_size)}

    if runs == 1:
        single = functools.partial(jax.jit(plain), starts[0], *arrays, mdp.gamma, 0.01)
        baseline = in_numba(starts, [mdp.gamma], [0.01]) if with_numba else {"plain JAX": single}
        return Race(lambda: mg.optimize(mdp, barrier=0.01, **options).params, baseline, apart(1e-7))

    def ours() -> list[np.ndarray]:
        results = mg.sweep(mdp, seed=seeds, gamma=GAMMAS, barrier=barriers, progress=False, **options)
        return [results[name].data for name in results.data_vars if str(name).startswith("params")]

    seed, gamma, barrier = (x.ravel() for x in np.meshgrid(seeds, GAMMAS, barriers, indexing="ij"))
    if with_numba:
        return Race(ours, in_numba(starts[seed], gamma, barrier), apart(1e-7))
    inputs = jax.device_put((jax.tree.map(lambda x: x[seed], starts), *arrays, gamma, barrier.astype(float)))
    mapped = jax.jit(jax.vmap(plain, (0, None, None, None, 0, 0)))
    return Race(ours, {"plain JAX": lambda: jax.device_get(jax.tree.leaves(mapped(*inputs)))}, apart(1e-7))


def row(
    name: str,
    model: Callable[[], mg.MDP],
    runs: int,
    steps: int,
    target: float | None = None,
    rule: str = "gradient",
    policy: str = "tabular",
    numba: bool = False,
) -> Row:
    if jax.default_backend() != "cpu":  # Numba runs on the CPU, and one run cannot fill a GPU
        target = 0 if numba or runs == 1 else target and min(target, 3)
    prepare = functools.partial(race, model, runs, steps, rule, policy, numba)
    return Row(f"{name}, {runs:,} × {steps:,}", prepare, target, repeats=9 if runs == 1 else 5)


small, lake = (
    functools.partial(dense, 10, 5),
    functools.partial(mg.from_gymnasium, "FrozenLake8x8-v1", gamma=0.99),
)
ROWS = {
    "tiny": row("dense 4 × 3", lambda: dense(4, 3), 1024, 1000, 14),
    "tiny-numba": row("dense 4 × 3", lambda: dense(4, 3), 1024, 1000, 2.2, numba=True),
    "small": row("dense 10 × 5", small, 1024, 400, 10),
    "small-numba": row("dense 10 × 5", small, 1024, 400, 2.2, numba=True),
    "21-numba": row("dense 21 × 4", lambda: dense(21, 4), 128, 1000, 1.6, numba=True),
    "48-numba": row("dense 48 × 4", lambda: dense(48, 4), 128, 300, 2, numba=True),
    "few-numba": row("dense 10 × 5", small, 10, 20_000, 1, numba=True),
    "one": row("`optimize`, dense 10 × 5", small, 1, 100_000, 1.7),
    "one-numba": row("`optimize`, dense 10 × 5", small, 1, 100_000, 1, numba=True),
    "lake": row("FrozenLake8x8", lake, 256, 100, 30),
    "taxi": row("Taxi", lambda: mg.from_gymnasium("Taxi-v4", gamma=0.99), 64, 10, 90),
    "garnet": row("Garnet 200 × 5, 5 successors", lambda: mg.envs.garnet(0, 200, 5, 5, gamma=0.99), 64, 40, 16),
    "linear": row("8 log-linear features, 10 × 5", small, 1024, 300, 3, policy="log-linear"),
    "neural": row("MLP with 16 hidden units, 10 × 5", small, 1024, 200, 1, policy="mlp"),
    "adam": row("Adam, 10 × 5", small, 1024, 300, 3, "adam"),
    "natural": row("natural gradient, 10 × 5", small, 1024, 300, 3, "natural"),
    # Sizes and batch sizes that nothing was tuned on.
    "odd-7": row("dense 7 × 2", lambda: dense(7, 2), 1004, 600, 2.2, numba=True),
    "odd-35": row("dense 35 × 7", lambda: dense(35, 7), 150, 300, 1.6, numba=True),
    "odd-cliff": row("CliffWalking", lambda: mg.from_gymnasium("CliffWalking-v1", gamma=0.99), 100, 200),
    "odd-350": row("dense 350 × 3", lambda: dense(350, 3), 100, 10),
}
