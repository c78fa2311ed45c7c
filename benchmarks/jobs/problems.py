"""The jobs that whole scripts do. Each script is run as `python SCRIPT JOB VARIANT`, and prints its runs' values.

Another variant is the same job with other seeds and another step size.
"""

import sys
from typing import NamedTuple

import numpy as np

GAMMA, BARRIER, N_SEEDS = 0.9, 0.01, 30
#: The two fields of the user's own rule: momentum, and a pull of the logits towards 0.
MOMENTA, DECAYS = np.linspace(0, 0.5, 11), np.linspace(0, 0.016, 17)
LENGTHS = (4, 6, 8, 12, 16, 20)
#: The states, actions and steps of each job. The chains have their own sizes.
SIZES = {"tiny": (5, 3, 1000), "small": (10, 5, 10_000), "medium": (25, 4, 2000), "rule": (5, 3, 1000)}
SIZES |= {"chains": (0, 4, 2000), "odd": (14, 6, 3000)}


class Job(NamedTuple):
    name: str
    steps: int
    seeds: np.ndarray
    step_size: float

    @classmethod
    def of(cls, name: str, variant: int) -> "Job":
        return cls(name, SIZES[name][2], N_SEEDS * variant + np.arange(N_SEEDS), 0.1 + 0.01 * variant)

    @classmethod
    def asked_for(cls) -> "Job":
        return cls.of(sys.argv[1], int(sys.argv[2]))

    def models(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray, float]]:
        """P, r, the start and γ of each."""
        if self.name == "chains":
            return [_chain(length) for length in LENGTHS]
        (n_states, n_actions, _), rng = SIZES[self.name], np.random.default_rng(0)
        P, r = rng.dirichlet(np.ones(n_states), (n_states, n_actions)), rng.random((n_states, n_actions))
        return [(P, r, np.full(n_states, 1 / n_states), GAMMA)]


def _chain(length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    successors, identity = np.arange(length + 2)[:, None] + np.array([1, -1, -1, -1]), np.eye(length + 2)
    successors[0], successors[-1] = 1, length + 1
    return identity[successors], identity[:, [-1] * 4], identity[0], length / (length + 1)


def report(values: object) -> None:
    print(np.sort(np.ravel(values)).tolist())
