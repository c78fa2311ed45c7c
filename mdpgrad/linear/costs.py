"""How long a step takes on one CPU core, which decides among kernels and among layouts of batches."""

import numpy as np

from mdpgrad.linear.kernel import Kernel
from mdpgrad.model.transitions import Transitions

#: For a run alone, and for one in a batch. `python benchmarks/fit_costs.py --write` measures them anew.
NANOSECONDS: dict[str, tuple[float, float]] = {
    "LU: S^0": (5100.0, 2700.0),
    "LU: S^2": (1.5, 2.3),
    "LU: S^3": (0.014, 0.032),
    "blocks: S^1": (86.0, 8.7),
    "blocks: S^3": (0.015, 0.023),
    "iteration: S^2": (0.64, 0.0),
    "iteration: solves": (8300.0, 2800.0),
    "iteration: sparse entries": (8.8, 4.0),
    "iteration: table entries": (0.0, 0.34),
    "plan: instructions": (4.5, 0.42),
    "step: pairs": (0.91, 1.8),
    "step: sparse entries": (2.3, 0.16),
    "step: table entries": (0.3, 0.081),
}


def cost_of(work: dict[str, float], batched: bool) -> float:
    return sum(count * NANOSECONDS[name][batched] for name, count in work.items())


def step_work(storage: Transitions, kernel: Kernel) -> dict[str, float]:
    """One run's step of an optimisation: the solves, the softmax, the matrix and the gradient."""
    entries = "step: table entries" if storage.rows is None else "step: sparse entries"
    return kernel.work(storage) | {
        "step: pairs": storage.pair_shape[0] * storage.pair_shape[1],
        entries: storage.n_entries,
    }


def step_cost(storage: Transitions, kernel: Kernel, batched: bool) -> float:
    return cost_of(step_work(storage, kernel), batched)


def sweeps_per_solve(storage: Transitions, kernel: Kernel) -> float:
    """How many Bellman steps of one deterministic policy take as long as a direct solve."""
    sweep = 500 + (0.13 if storage.rows is None else 1) * storage.n_entries / storage.pair_shape[1]
    return cost_of(kernel.work(storage), False) / sweep if kernel.is_direct else np.inf
