"""Rows that bring the user's code, each against the built-in sweep that does like work."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from sweeps import lake, small
from timing import Race, Row, apart

import mdpgrad as mg

RATES = [0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.07, 0.08]


@dataclasses.dataclass(frozen=True)
class Ascent(mg.methods.Method):
    """Gradient ascent, with its rate as a field."""

    rate: float = 1.0

    def direction(self, point: mg.methods.Point) -> jax.Array:
        return self.rate * point.gradient


def value(mdp: mg.MDP, e: mg.Visitation) -> jax.Array:
    """μ·V, by the route of any function of the occupancy."""
    return (e.state_action_occupancy * mdp.rewards).sum() / (1 - mdp.gamma)


def race(model: Callable[[], mg.MDP], runs: int, steps: int, own: Callable[[mg.MDP], dict[str, Any]]) -> Race:
    mdp = model()
    options = {"steps": steps, "record_every": steps, "seed": range(runs // len(RATES)), "step_size": RATES}

    def final(**changes: Any) -> np.ndarray:
        params = mg.sweep(mdp, mu="uniform", barrier=0.01, progress=False, **options | changes).params
        return params.transpose("seed", ...).data

    return Race(lambda: final(**own(mdp)), {"built in": final}, apart(1e-9))


OWN = {
    "rule": ("own rule", lambda _: {"method": Ascent()}),
    "field": ("own rule, varied field", lambda _: {"method": mg.vary(Ascent, rate=RATES), "step_size": 1}),
    "utility": ("utility", lambda mdp: {"utility": functools.partial(value, mdp)}),
}
ROWS = {
    f"{short}-{name}": Row(
        f"{work}, {words}, {runs:,} × {steps:,}", functools.partial(race, model, runs, steps, own), 0.8, 9
    )
    for short, words, model, runs, steps in (
        ("small", "10 × 5", small, 1024, 400),
        ("lake", "FrozenLake8x8", lake, 256, 400),
    )
    for name, (work, own) in OWN.items()
}
