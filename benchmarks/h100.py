"""What a sweep's step launches and moves on an H100, beside plain JAX's. It needs `jax[cuda]`, but no GPU."""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ |= {"JAX_PLATFORMS": "cpu", "MDPGRAD_NO_CACHE": "1"}

import jax
import numpy as np
import plain_jax
from kernel_counts import Body, compiled_for_h100, counted
from models import dense, dense_table

import mdpgrad as mg
from mdpgrad.backend import machine, memory
from mdpgrad.driver.recording import Even
from mdpgrad.sweeps.grid import Grid
from mdpgrad.sweeps.groups import groups_of
from mdpgrad.sweeps.programs import Programs

STEPS, STEP_SIZE, BARRIER = 1000, 0.1, 0.01


class Row(NamedTuple):
    model: Callable[[], mg.MDP]
    runs: int
    #: The targets for one step. Bytes are for one run.
    kernels: float = np.inf
    bytes: float = np.inf
    waits: float = 0


def gymnasium(name: str) -> Callable[[], mg.MDP]:
    return functools.partial(mg.from_gymnasium, name, gamma=0.99)


ROWS = {
    "dense 4 × 3": Row(lambda: dense(4, 3), 2**16, 8, 1500),
    "dense 10 × 5": Row(lambda: dense(10, 5), 2**16, 12, 9500),
    "FrozenLake8x8": Row(gymnasium("FrozenLake8x8-v1"), 2**14, 80),
    "Taxi": Row(gymnasium("Taxi-v4"), 2**12),
    "Garnet 200 × 5": Row(lambda: mg.envs.garnet(0, 200, 5, 5, gamma=0.99), 2**12, waits=np.inf),
}


def ours(mdp: mg.MDP, runs: int) -> tuple[Callable[[Any], jax.stages.Traced], Any]:
    """The program with which `sweep` advances a batch, and its arguments."""
    given = dict.fromkeys(("policy", "mu", "init", "record", "stop", "gamma", "utility"))
    given |= {
        "mdp": mdp,
        "method": mg.methods.GradientAscent(),
        "solver": "auto",
        "criterion": "discounted",
        "entropy": 0,
    }
    (group,) = groups_of(Grid(**given, seed=range(runs), barrier=BARRIER, step_size=STEP_SIZE), STEPS)
    _, (build, leaves), _ = Programs(group.batch(np.arange(runs), runs, False), Even(STEPS, STEPS), False).builds()
    return build.trace, leaves


def plain(mdp: mg.MDP, runs: int) -> tuple[Callable[[Any], jax.stages.Traced], Any]:
    run = plain_jax.optimizer("gradient", lambda theta: theta, STEPS, STEP_SIZE)
    logits, per_run = jax.ShapeDtypeStruct((runs, *mdp.rewards.shape), float), np.ones(runs)
    arguments = (logits, dense_table(mdp), mdp.rewards, mdp.start, per_run, per_run)
    return lambda placed: jax.jit(jax.vmap(run, (0, None, None, None, 0, 0))).trace(*placed), arguments


def report(name: str, row: Row, side: Callable[..., tuple], depth: int) -> Body:
    """The step is `depth` loops and branches down."""
    program, began = side(row.model(), row.runs), time.perf_counter()
    compiled = compiled_for_h100(*program)
    seconds, step = time.perf_counter() - began, counted(compiled)
    for _ in range(depth):
        step = step.largest_loop()
    counts = (step.kernels, step.bytes // row.runs, step.waits, memory.planned_by(compiled) // row.runs)
    print(f"| {name} | {side.__name__} | {' | '.join(f'{x:,}' for x in counts)} | {seconds:.1f} |", flush=True)
    return step


def main() -> bool:
    machine.on_accelerator = lambda: True
    print(f"JAX {jax.__version__}. A loop that waits for the host counts as one pass.\n")
    print(f"| Model | Program | Kernels | Bytes a run | Waits | Memory a run | Compiling, s |\n{'|---' * 7}|")
    missed = []
    for name, row in ROWS.items():
        step = report(name, row, ours, 3)
        report(name, row, plain, 1)
        counts = {"kernels": step.kernels, "bytes": step.bytes // row.runs, "waits": step.waits}
        missed += [f"{name}: {x} {what} > {getattr(row, what)}" for what, x in counts.items() if x > getattr(row, what)]
    print(*(f"MISSED {miss}" for miss in missed), sep="\n")
    return not missed


if __name__ == "__main__":
    sys.exit(not main())
