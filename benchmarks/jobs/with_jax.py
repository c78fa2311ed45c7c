"""The jobs in plain JAX, with the grid of settings under `vmap`. Like mdpgrad, it keeps a curve for each run."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from problems import BARRIER, DECAYS, MOMENTA, Job, report

jax.config.update("jax_enable_x64", True)
job = Job.asked_for()


def objective(theta: Array, P: Array, r: Array, mu: Array, gamma: Array) -> tuple[Array, Array]:
    log_pi = jax.nn.log_softmax(theta)
    pi = jnp.exp(log_pi)
    value = mu @ jnp.linalg.solve(jnp.eye(len(r)) - gamma * jnp.einsum("sa,sat->st", pi, P), (pi * r).sum(1))
    return value + BARRIER * log_pi.mean(), value


def run(seed: Array, fields: Array | None, step_size: Array, *model: Array) -> Array:
    def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        theta, velocity = carry
        move, value = jax.grad(objective, has_aux=True)(theta, *model)
        if fields is not None:
            move = velocity = fields[0] * velocity + move - fields[1] * theta
        return (theta + step_size * move, velocity), value

    theta = jax.random.normal(jax.random.key(seed), model[1].shape)
    return jax.lax.scan(step, (theta, 0 * theta), length=job.steps + 1)[1]


seeds, fields = job.seeds, None
if job.name == "rule":
    seeds, *grid = (axis.ravel() for axis in np.meshgrid(job.seeds, MOMENTA, DECAYS))
    fields = np.stack(grid, 1)
runs = jax.jit(jax.vmap(run, (0, 0, *[None] * 5)))
report([np.asarray(runs(seeds, fields, job.step_size, *model))[:, -1] for model in job.models()])
