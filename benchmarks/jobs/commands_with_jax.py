"""What `mdpgrad check` and `mdpgrad sweep` do, in plain JAX: `python commands_with_jax.py check|sweep VARIANT`."""

import sys
from pathlib import Path

import jax
import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
import plain_jax

jax.config.update("jax_enable_x64", True)
P, r, mu = (np.load("plain.npz")[name] for name in ("P", "r", "mu"))
variant = int(sys.argv[2])


def start(seed: jax.Array) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), r.shape)


if sys.argv[1] == "check":
    from jax.test_util import check_grads

    objective = jax.jit(plain_jax.objective)
    check_grads(lambda theta: objective(theta, P, r, mu, 0.9, 0.01), (start(variant),), 1, ["rev"])
else:
    from matplotlib.figure import Figure

    def curve(seed: jax.Array, step_size: jax.Array, *model: jax.Array) -> jax.Array:
        def step(theta: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            value, slope = plain_jax.value_and_gradient(lambda x: x, theta, *model, 0.9, 0.01)
            return theta + step_size * slope, value

        return jax.lax.scan(step, start(seed), length=1001)[1]

    curves = jax.jit(jax.vmap(curve, (0, *[None] * 4)))(np.arange(30), 0.1 + 0.01 * variant, P, r, mu)
    gaps = np.asarray(jax.jit(plain_jax.optimum)(P, r, 0.9)) @ mu - np.asarray(curves)
    np.savez("gaps.npz", gaps=gaps)
    figure = Figure()
    figure.subplots().semilogy(np.median(gaps, 0))
    figure.savefig("gaps.png", dpi=130)
