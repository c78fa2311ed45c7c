"""How every row of the benchmark is measured."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

#: Seconds until the BLAS threads of the call before stop spinning.
BLAS_PAUSE = 0.2
_SHORTEST_SAMPLE = 0.02


class Race(NamedTuple):
    """Our call, the alternatives, and a check that gives text on their answers and whether they pass."""

    ours: Callable[[], Any]
    baselines: dict[str, Callable[[], Any]]
    check: Callable[[Any, Any], tuple[str, bool]]


class Row(NamedTuple):
    work: str
    prepare: Callable[[], Race]
    #: With 0, the ratio is only reported.
    target: float | None = None
    repeats: int = 5


class Outcome(NamedTuple):
    """Times are in seconds."""

    baseline: str
    theirs: float
    ours: float
    first_call: float
    peak_megabytes: float
    answers: str
    agrees: bool

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def timed(function: Callable[[], Any], pause: float = BLAS_PAUSE) -> tuple[float, Any]:
    time.sleep(pause)
    began = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - began, result


def seconds_per_call(function: Callable[[], Any], pause: float) -> float:
    """The mean over as many calls as fill a few hundredths of a second."""
    time.sleep(pause)
    calls, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < _SHORTEST_SAMPLE:
        result, calls = function(), calls + 1
        # Flattening the result takes a tenth as long as the quickest calls do.
        result.block_until_ready() if isinstance(result, jax.Array) else jax.block_until_ready(result)
    return elapsed / calls


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def run_race(race: Race, repeats: int = 5, pause: float = BLAS_PAUSE) -> Outcome:
    """Our call against the fastest baseline, in turns."""
    first_call, answer = timed(race.ours, 0)
    peak = peak_megabytes()
    answers = {name: jax.block_until_ready(baseline()) for name, baseline in race.baselines.items()}
    name = min(answers, key=lambda name: seconds_per_call(race.baselines[name], pause) if len(answers) > 1 else 0)
    times = [[seconds_per_call(side, pause) for side in (race.baselines[name], race.ours)] for _ in range(repeats)]
    theirs, ours = (statistics.median(side) for side in zip(*times, strict=True))
    return Outcome(name, theirs, ours, first_call, peak, *race.check(answer, answers[name]))


def measure(row: Row) -> tuple[str, bool]:
    """The cells of a table row, and whether it met its target. By default that is parity within 10%."""
    outcome = run_race(row.prepare(), row.repeats)
    cells = [row.work, outcome.baseline, f"{1e3 * outcome.theirs:,.0f}", f"{1e3 * outcome.ours:,.1f}"]
    cells += [f"{outcome.ratio:.1f}×", f"{row.target}×" if row.target else "", f"{outcome.first_call:.1f}"]
    cells += [f"{outcome.peak_megabytes:.0f}", outcome.answers]
    return " | ".join(cells), outcome.agrees and outcome.ratio >= (0.9 if row.target is None else row.target)


def apart(limit: float) -> Callable[[Any, Any], tuple[str, bool]]:
    """A check that the arrays of two answers differ by less than `limit`."""

    def check(ours: Any, theirs: Any) -> tuple[str, bool]:
        pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
        difference = np.max([np.abs(np.ravel(a) - np.ravel(b)).max() for a, b in pairs])
        return f"{difference:.0e} apart", bool(difference < limit)

    return check


def print_cell(names: tuple[str, ...], outcome: Outcome, target: float) -> bool:
    """One line of a wide benchmark, and whether it met its target."""
    passed = outcome.agrees and outcome.ratio >= target
    times = f"{outcome.ratio:6.2f}× {1e6 * outcome.ours:11,.0f} µs, first call {outcome.first_call:4.1f} s"
    print(
        *(f"{name:16}" for name in names), times, outcome.baseline, outcome.answers, "MISSED" * (not passed), flush=True
    )
    return passed


def print_ranges(corner: str, outcomes: dict[tuple[str, str], list[Outcome]]) -> None:
    """A table of the lowest, median and highest ratio for each row and column, and each row's first calls."""
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*outcomes, strict=True))
    print(f"\n| {corner} | {' | '.join(columns)} | First call, s |\n{'|---' * (len(columns) + 2)}|")
    for row in rows:
        cells = [outcomes.get((row, column), []) for column in columns]
        ratios = [np.quantile([each.ratio for each in cell], [0, 0.5, 1]) if cell else None for cell in cells]
        texts = ["" if x is None else f"{x[1]:.1f} ({x[0]:.1f}–{x[2]:.1f})" for x in ratios]
        firsts = [each.first_call for cell in cells for each in cell]
        print(f"| {row} | {' | '.join(texts)} | {statistics.median(firsts):.1f} (up to {max(firsts):.1f}) |")
