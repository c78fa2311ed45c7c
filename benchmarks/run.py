"""The accuracy checks and the speed table, on whatever device JAX finds: `python benchmarks/run.py [ROW ...]`.

Each row runs in a fresh process, so that its first call includes all compilation.
"""

import os
import subprocess
import sys

import accuracy
import jax
import large_models
import loading
import long_run_and_operators
import own_code
import sweeps
from timing import measure

ROWS = sweeps.ROWS | own_code.ROWS | large_models.ROWS | long_run_and_operators.ROWS | loading.ROWS
COLUMNS = (
    "Row",
    "Work, runs × steps",
    "Baseline",
    "Its ms",
    "Our ms",
    "Ratio",
    "Target",
    "First call, s",
    "Peak MB",
    "Answers",
)


def check_accuracy() -> bool:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    if jax.default_backend() != "cpu":
        print("On a GPU, sweeps have 100 times the runs shown.")
    results = list(accuracy.checks())
    for name, error, limit in results:
        print(f"{'ok' if error <= limit else 'FAILED'}: {name}, relative error {error:.0e}")
    return all(error <= limit for _, error, limit in results)


def in_a_fresh_process(name: str) -> bool:
    environment = os.environ | {"MDPGRAD_NO_CACHE": "1"}
    return subprocess.run([sys.executable, __file__, "--one", name], timeout=600, env=environment).returncode == 0


def main(names: list[str]) -> bool:
    if names == ["--one", "accuracy"]:
        return check_accuracy()
    if names[:1] == ["--one"]:
        cells, passed = measure(ROWS[names[1]])
        print(f"| {names[1]} | {cells} |" + ("" if passed else " MISSED"))
        return passed
    if unknown := set(names) - set(ROWS):
        sys.exit(f"no row {unknown.pop()}; the rows are {' '.join(ROWS)}")
    passed = [bool(names) or in_a_fresh_process("accuracy")]
    print(f"\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    return all(passed + [in_a_fresh_process(name) for name in names or ROWS])


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
