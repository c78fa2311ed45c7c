"""Sweeps of many sizes: `python benchmarks/wide_sweeps.py [WORD ...]`.

Words narrow the work to "fixed" or "search", "shared" or "per-seed", kinds of model, numbers of states, and
numbers of runs such as "100-runs".
"""

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable

import jax
import numpy as np
import plain_jax
from models import dense_table, drawn, wide_models
from timing import Race, apart, print_cell, print_ranges, run_race

import mdpgrad as mg

BARRIER, STEP_SIZE = 0.01, 0.1
RUNS = (1, 10, 100, 10_000)
FEWEST_STEPS, USUAL_STEPS, MOST_STEPS = 15, 100, 10_000
#: Nanoseconds of the baseline: what the steps are chosen to fill, and the most that a cell may take.
USUAL_WORK, MOST_WORK = 1e8, 1e9


def plain_cost(n_states: int, n_actions: int) -> float:
    """Roughly, in nanoseconds for one step of one run."""
    return 1000 + 10 * n_states * n_actions + 4 * n_states**2 + 0.01 * n_states**3


def race(family: Callable[[jax.Array], mg.MDP], runs: int, steps: int, per_seed: bool, searches: bool) -> Race:
    """With a model per seed, both sides also build the models."""
    shared, seeds = family(jax.random.key(0)), np.arange(runs)
    options = {"steps": steps, "record_every": steps, "step_size": None if searches else STEP_SIZE}

    def ours() -> np.ndarray:
        results = mg.sweep(family if per_seed else shared, seed=seeds, barrier=BARRIER, progress=False, **options)
        return results.objective.data[:, -1]

    def arrays(mdp: mg.MDP) -> tuple[jax.Array, ...]:
        return dense_table(mdp), mdp.rewards, mdp.start, mdp.gamma

    def one_run(seed: jax.Array, *model: jax.Array) -> jax.Array:
        model = arrays(family(mg.model_key(seed))) if per_seed else model
        theta = jax.random.normal(jax.random.key(seed), shared.rewards.shape)
        fixed = plain_jax.optimizer("gradient", lambda x: x, steps, STEP_SIZE)
        theta = (functools.partial(plain_jax.line_search, steps) if searches else fixed)(theta, *model, BARRIER)
        return plain_jax.objective(theta, *model, BARRIER) + BARRIER * np.log(shared.n_actions)

    plain = jax.jit(one_run if runs == 1 else jax.vmap(one_run, (0, *[None] * 4)))
    plain = functools.partial(plain, seeds[0] if runs == 1 else seeds, *arrays(shared))
    return Race(ours, {"plain JAX": plain}, apart(1e-4 if searches else 1e-9))


def main(words: list[str]) -> bool:
    def among(*names: str) -> list[str]:
        return [name for name in names if name in words] or list(names)

    outcomes, passed = defaultdict(list), True
    ways = itertools.product(among("shared", "per-seed"), among("fixed", "search"))
    for number, (source, rule) in enumerate(ways):
        for runs in [runs for runs in RUNS if f"{runs}-runs" in among(*(f"{runs}-runs" for runs in RUNS))]:
            for kind, n_states, n_actions in wide_models(words, number + RUNS.index(runs)):
                family = jax.jit(functools.partial(drawn, kind, n_states, n_actions))
                cost = runs * plain_cost(n_states, n_actions)
                steps = int(min(np.clip(USUAL_WORK / cost, USUAL_STEPS, MOST_STEPS), MOST_WORK / cost))
                if steps < FEWEST_STEPS or (runs == 1 and source == "per-seed"):
                    continue
                outcome = run_race(race(family, runs, steps, source == "per-seed", rule == "search"), 3, pause=0.1)
                names = (f"{source} {rule}", f"{kind} {n_states} × {n_actions}", f"{runs} × {steps}")
                passed &= print_cell(names, outcome, 2 if runs >= 100 and n_states <= 500 else 0.9)
                outcomes[f"{source}, {rule}", f"{runs:,} run{'s' * (runs > 1)}"].append(outcome)
        jax.clear_caches()
    print_ranges("Model and step", outcomes)
    return passed


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
