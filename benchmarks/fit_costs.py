"""Fit the prices in `mdpgrad/linear/costs.py` to this CPU: `python benchmarks/fit_costs.py [--write]`.

Each kernel is made to run optimisations on models of many sizes, alone and in one batch. The prices are those that
explain the times of a step with the least relative error.
"""

import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from models import drawn, grid
from scipy.optimize import nnls
from timing import timed

import mdpgrad as mg
from mdpgrad.linear import choice, costs, repacking
from mdpgrad.linear.kernel import Kernel
from mdpgrad.linear.kernels.block_lu import BlockLU
from mdpgrad.linear.kernels.dense_lu import DenseLU
from mdpgrad.linear.kernels.elimination_plan import plan_elimination
from mdpgrad.linear.kernels.iterative import JacobiOrLU
from mdpgrad.sweeps import sizing

KEY, SECONDS = jax.random.key(0), 0.1


def cases() -> Iterator[tuple[mg.MDP, Kernel]]:
    for shape in [(13, 2), (13, 12), (21, 4), (27, 20), (32, 3), (48, 4), (48, 30), (64, 2)]:
        yield drawn("dense", *shape, KEY), BlockLU(choice.BLOCK, unrolled=False)
    for shape in [(21, 4), (48, 4), (64, 10), (90, 4), (200, 3), (500, 2)]:
        yield drawn("dense", *shape, KEY), DenseLU()
    for shape in [(48, 4), (90, 4), (120, 12), (400, 3)]:
        yield drawn("dense", *shape, KEY), JacobiOrLU()
    for shape in [(60, 4, 5), (200, 5, 5), (150, 6, 8), (800, 4, 8)]:
        yield mg.envs.garnet(KEY, *shape, gamma=0.9), JacobiOrLU()
    narrow = [
        drawn("narrow", 33, 3, KEY),
        drawn("narrow", 300, 10, KEY),
        drawn("sparse", 60, 2, KEY),
        mg.envs.chain(200),
    ]
    for mdp in [*narrow, grid(8**2, 0.9), grid(25**2, 0.9)]:
        yield mdp, plan_elimination(*mdp.storage.rows.edges(), mdp.n_states, np.inf)


def nanoseconds_per_step(mdp: mg.MDP, kernel: Kernel, runs: int) -> float:
    """The difference between two lengths leaves out what a sweep costs besides its steps."""

    def seconds(steps: int) -> float:
        options = {"seed": range(runs), "batch_size": runs, "step_size": 0.1, "barrier": 0.01, "progress": False}
        return min(timed(lambda: mg.sweep(mdp, steps=steps, record_every=steps, **options), 0)[0] for _ in range(5))

    def forced(*arguments: object, choose: Callable[..., Kernel] = choice._choose) -> Kernel:
        return kernel if arguments[2] else choose(*arguments)  # the third says that the solves are repeated

    with mock.patch.object(choice, "_choose", forced), mock.patch.object(repacking, "in_cheapest_storage", lambda x: x):
        steps = int(np.clip(20 * SECONDS / seconds(20), 20, 5000))
        return 1e9 * (seconds(2 * steps) - seconds(steps)) / steps


def fitted(batched: bool) -> dict[str, float]:
    works, times, launches, names = [], [], [], []
    for mdp, kernel in cases():
        runs = sizing.narrowest(kernel) if batched else 1
        works.append(costs.step_work(mdp.storage, kernel))
        times.append(nanoseconds_per_step(mdp, kernel, runs) / runs)
        launches.append(sizing.LAUNCH_COST / runs / times[-1])
        names.append(f"{type(kernel).__name__}, {mdp.n_states} × {mdp.n_actions}, {runs} runs")
    things = sorted(set().union(*works))
    counts = np.array([[work.get(thing, 0) for thing in things] for work in works]) / np.array(times)[:, None]
    prices = nnls(counts / counts.max(0), 1 - np.array(launches))[0] / counts.max(0)
    for name, time, share in zip(names, times, counts @ prices + launches, strict=True):
        print(f"{name:40} {time:12,.0f} ns a step; the fit gives {share:.2f} times that")
    return dict(zip(things, prices, strict=True))


def main() -> None:
    alone, together = fitted(False), fitted(True)
    rounded = {thing: tuple(float(f"{prices[thing]:.2g}") for prices in (alone, together)) for thing in alone}
    print(table := "".join(f'    "{thing}": {prices},\n' for thing, prices in rounded.items()))
    if "--write" in sys.argv:
        source = Path(costs.__file__)
        text = source.read_text("utf-8")
        source.write_text(re.sub(r"(?<== \{\n).*?(?=^\})", table, text, count=1, flags=re.S | re.M), "utf-8")


if __name__ == "__main__":
    main()
