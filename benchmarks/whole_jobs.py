"""Scripts and commands, from starting Python to the answer: `python benchmarks/whole_jobs.py [JOB ...]`."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jobs.problems import Job
from models import dense

import mdpgrad as mg

SCRIPTS, ROUNDS = Path(__file__).parent / "jobs", 3


class Row(NamedTuple):
    work: str
    #: The least ratios to plain JAX, first and again.
    targets: tuple[float, float] | None = None


ROWS = {
    "tiny": Row("30 runs, 5 × 3, 1,000 steps"),
    "small": Row("30 runs, 10 × 5, 10,000 steps"),
    "medium": Row("30 runs, 25 × 4, 2,000 steps"),
    "odd": Row("30 runs, 14 × 6, 3,000 steps"),
    "rule": Row("your own rule at 11 × 17 values of its fields, 30 runs each", (1.5, 3)),
    "chains": Row("chains of six lengths from 4 to 20, 30 runs each", (2, 4)),
    "check": Row("`mdpgrad check`, 10 × 5", (0.9, 1.3)),
    "sweep": Row("`mdpgrad sweep`, 10 × 5, with its file and figure", (0.9, 1.3)),
}
#: These jobs have one pair of targets, for their median.
TYPICAL, TYPICAL_TARGETS = ("tiny", "small", "medium"), (0.9, 1.5)
COMMANDS = {
    "check": "check model.npz --barrier 0.01 --seed {0}",
    "sweep": "sweep model.npz --barrier 0.01 --seeds 30 --step-size 0.1{0}",
}


def write_inputs(name: str, folder: Path) -> None:
    if name in COMMANDS:
        mg.save(mdp := dense(10, 5), folder / "model.npz")
        np.savez(folder / "plain.npz", P=mdp.transitions, r=mdp.rewards, mu=mdp.start)
        return
    job = Job.of(name, 1)
    keys = jax.vmap(jax.random.key)(job.seeds)
    starts = (jax.vmap(lambda key, r=r: jax.random.normal(key, r.shape))(keys) for _, r, *_ in job.models())
    np.savez(folder / "starts.npz", *starts)


def run(side: str, name: str, variant: int, folder: Path, **variables: str) -> tuple[float, str]:
    """The seconds that the whole process takes, and what it prints."""
    arguments = [SCRIPTS / f"{'commands_' * (name in COMMANDS)}with_{side}.py", name, str(variant)]
    if side == "mdpgrad" and name in COMMANDS:
        arguments = ["-m", "mdpgrad", *COMMANDS[name].format(variant).split()]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder), "MDPGRAD_NO_CACHE": "0"} | variables
    environment.setdefault("MPLCONFIGDIR", str(Path(tempfile.gettempdir()) / "mdpgrad-benchmark-fonts"))
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, check=True, capture_output=True)
    return time.perf_counter() - began, done.stdout.decode()


def one_round(name: str, with_others: bool) -> dict[str, float]:
    """It starts from empty caches."""
    with tempfile.TemporaryDirectory() as temporary:
        write_inputs(name, folder := Path(temporary))
        runs = {"first": run("mdpgrad", name, 0, folder), "JAX": run("jax", name, 1, folder)}
        runs["again"] = run("mdpgrad", name, 1, folder)
        if with_others:
            cache = {"JAX_COMPILATION_CACHE_DIR": temporary, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
            runs["cached JAX"] = [run("jax", name, variant, folder, **cache) for variant in (0, 1)][1]
            runs |= {} if name in COMMANDS else {"NumPy": run("numpy", name, 1, folder)}
    for side in () if name in COMMANDS else runs.keys() - {"first"}:
        np.testing.assert_allclose(json.loads(runs[side][1]), json.loads(runs["JAX"][1]), 1e-8, 1e-12, err_msg=side)
    return {side: seconds for side, (seconds, _) in runs.items()}


def main(names: list[str]) -> bool:
    compileall.compile_dir(Path(mg.__file__).parent, quiet=1)
    print("| Job | Plain JAX, s | First, s | Again, s | First | Again | Targets | JAX with its cache, s | NumPy, s |")
    print("|---" * 9 + "|", flush=True)
    ratios, passed = {}, True

    def verdict(ratios: np.ndarray, targets: tuple[float, float] | None) -> str:
        nonlocal passed
        is_met = targets is None or bool((ratios >= targets).all())
        passed &= is_met
        wanted = "" if targets is None else "{}×; {}×".format(*targets) + " MISSED" * (not is_met)
        return "{:.1f}× | {:.1f}× | {}".format(*ratios, wanted)

    for name in names or ROWS:
        rounds = [one_round(name, with_others=number == 0) for number in range(ROUNDS)]
        seconds = {side: statistics.median(each[side] for each in rounds if side in each) for side in rounds[0]}
        ratios[name] = seconds["JAX"] / np.array([seconds["first"], seconds["again"]])
        cells = [f"{seconds[side]:.1f}" if side in seconds else "" for side in ("JAX", "first", "again")]
        cells += [verdict(ratios[name], ROWS[name].targets)]
        cells += [f"{seconds[side]:.1f}" if side in seconds else "" for side in ("cached JAX", "NumPy")]
        print(f"| {ROWS[name].work} | {' | '.join(cells)} |", flush=True)
    if ratios.keys() >= set(TYPICAL):
        median = np.median([ratios[name] for name in TYPICAL], 0)
        print(f"| the median of the first three | | | | {verdict(median, TYPICAL_TARGETS)} | | |")
    return passed


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
