"""The jobs with mdpgrad."""

import dataclasses

import jax
from problems import BARRIER, DECAYS, LENGTHS, MOMENTA, Job, report

import mdpgrad as mg


@dataclasses.dataclass(frozen=True)
class HeavyBall(mg.methods.Method):
    momentum: float
    decay: float

    def init(self, params: jax.Array) -> jax.Array:
        return 0 * params

    def step(self, point: mg.methods.Point, velocity: jax.Array) -> tuple[jax.Array, jax.Array]:
        velocity = self.momentum * velocity + point.gradient - self.decay * point.params
        return point.params + point.step_size * velocity, velocity


job = Job.asked_for()
P, r, _, gamma = job.models()[0]
mdp = mg.vary(mg.envs.chain, H=LENGTHS) if job.name == "chains" else mg.MDP.from_arrays(P, r, gamma=gamma)
rule = {"method": mg.vary(HeavyBall, momentum=MOMENTA, decay=DECAYS)} if job.name == "rule" else {}
runs = mg.sweep(mdp, steps=job.steps, seed=job.seeds, step_size=job.step_size, barrier=BARRIER, **rule)
report(runs.value[..., -1])
