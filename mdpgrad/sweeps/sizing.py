"""How many runs share a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from mdpgrad.backend import machine, memory
from mdpgrad.linear.costs import step_cost
from mdpgrad.linear.kernel import Kernel
from mdpgrad.linear.kernels.block_lu import BlockLU
from mdpgrad.linear.kernels.dense_lu import DenseLU
from mdpgrad.linear.kernels.iterative import Iterative
from mdpgrad.sweeps.sources import Prepared

#: Batches have few widths, so that one program serves many sweeps. Narrower ones take no less time.
_WIDTHS = (16, 32, 64, 128, 256)
#: Sweeps of so many runs all get one layout.
_FEW_RUNS = range(4, 33)
#: Nanoseconds that the host spends on a batch, that XLA spends on starting the kernels of a step, and that a step
#: spends on each entry of a run's own model.
_BATCH_COST, LAUNCH_COST, _OWN_ENTRY_COST = 6e5, 1000, 0.25
#: The steps for which a layout is chosen, whatever the sweep's own: more steps then need no new program.
_USUAL_STEPS = 500
#: Runs that go in turn share a batch, of up to this many, if their steps or all of them take fewer nanoseconds.
_MOST_IN_TURN, _SHORT_STEP, _SHORT_RUN = 16, 2e5, 2e7
#: Entries of one `[S, A, runs]` array, and of the matrices to factor, for which a step stays in the CPU's caches.
_CACHED_ENTRIES, _CACHED_MATRIX_ENTRIES = 4000, 40_000
_CPU_BATCH_BYTES = 256e6
#: The share of a GPU's free memory that a batch may plan on, and a width beyond which nothing is gained.
_GPU_MEMORY_SHARE, _WIDEST_GPU_BATCH = 0.5, 2**17
#: With up to this many entries in an `[S, A, runs]` array, a step takes no longer than launching its kernels.
_IDLE_GPU_ENTRIES = 2**14
#: The numbers in the parameters, records and models of a fused batch on a CPU.
_FUSED_BATCH_ENTRIES = 2**22
_MAX_FUSED_RUN_BYTES, MIN_VECTOR_RUNS = 2**23, 3
#: For one run of a larger model, XLA vectorises over the states.
_MAX_SEQUENTIAL_STATES = 32
#: The host stacks a batch's models first.
_MOST_STACKED_ENTRIES = 2**28


class Layout(NamedTuple):
    width: int
    #: Whether a batch takes its runs one after another, and not side by side.
    in_turn: bool
    #: How many runs are put in a batch.
    filled: int
    #: For the fused executor, the number that divides the width. It is 0 for XLA.
    run_multiple: int = 0

    @property
    def is_fused(self) -> bool:
        return self.run_multiple > 0

    @classmethod
    def of_width(cls, width: int, run_multiple: int = 0) -> "Layout":
        if run_multiple:
            return cls(-(-width // run_multiple) * run_multiple, False, width, run_multiple)
        return cls(width, width == 1, width)

    def shrunk(self, excess: float) -> "Layout":
        """Halved until it takes less than 1/`excess` of the memory."""
        width = max(1, min(self.filled, self.width // (2 * _power_of_two_within(int(excess)))))
        return Layout.of_width(width, self.run_multiple)


class Work(NamedTuple):
    n_runs: int
    #: How many runs in a row can share a batch.
    stride: int
    steps: int
    #: The numbers that a run holds in its parameters and records, and in a model of its own.
    other_entries: int
    model_entries: int


class TooWide(Exception):
    """A batch's programs need `excess` times the memory that is free."""

    def __init__(self, excess: float) -> None:
        self.excess = excess


def workers_for(devices: Sequence[jax.Device]) -> list[jax.Device]:
    """The device of each host thread. A CPU device spans all cores, and takes one batch on each."""
    count = len(devices) if machine.on_accelerator() else max(len(devices), machine.cpu_cores())
    return [devices[worker % len(devices)] for worker in range(count)]


def _bytes_per_run(prepared: Prepared, work: Work) -> int:
    """A generous estimate of the working memory of one run."""
    mdp = prepared.mdp
    entries = 16 * mdp.n_states * mdp.n_actions + prepared.kernel.entries_per_run(mdp.storage)
    return (entries + work.other_entries + 2 * work.model_entries) * mdp.dtype.itemsize


def _even_width(n_runs: int, n_workers: int, widest: int, multiple: int = 8) -> int:
    """The width at which every worker gets the same number of nearly full batches."""
    n_batches = n_workers * -(-n_runs // (n_workers * widest))
    return min(widest, multiple * -(-n_runs // (multiple * n_batches)))


def _on_gpu(work: Work, n_pairs: int, bytes_per_run: int, workers: Sequence[jax.Device]) -> Layout:
    """As wide as fits. Widths come from a few sizes, since each takes a program of its own."""
    fitting = int(_GPU_MEMORY_SHARE * min(map(memory.free_on, workers)) // bytes_per_run)
    fitting = min(fitting, _MOST_STACKED_ENTRIES // max(1, work.model_entries))
    widest = min(_WIDEST_GPU_BATCH, _power_of_two_within(fitting))
    filled = _even_width(work.stride, len(workers), widest, 1)
    step = max(_power_of_two_within(filled // 8), min(_power_of_two_within(_IDLE_GPU_ENTRIES // n_pairs), 256))
    return Layout(min(widest, -(-filled // step) * step), False, filled) if widest > 1 else Layout.of_width(1)


def _power_of_two_within(limit: int) -> int:
    return 2 ** max(0, limit.bit_length() - 1)


def layout(single: Prepared, batched: Prepared, work: Work, workers: Sequence[jax.Device]) -> Layout:
    """The way in which the runs are expected to finish soonest."""
    size, n_workers = _bytes_per_run(batched, work), len(workers)
    if machine.on_accelerator():
        return _on_gpu(work, batched.mdp.rewards.size, size, workers)
    if 2 * _MOST_IN_TURN * size > _CPU_BATCH_BYTES:
        return Layout.of_width(1)
    alone = LAUNCH_COST + step_cost(single.mdp.storage, single.kernel, False)
    together = step_cost(batched.mdp.storage, batched.kernel, True) + _OWN_ENTRY_COST * work.model_entries
    widest = max(64, _CACHED_ENTRIES // batched.mdp.rewards.size)
    if isinstance(batched.kernel, BlockLU):
        widest = min(widest, _CACHED_MATRIX_ENTRIES // batched.mdp.n_states**2)
    widths = [x for x in _WIDTHS if narrowest(batched.kernel) <= x <= max(widest, narrowest(batched.kernel))]
    stride, widths = (_FEW_RUNS[-1] // 2, widths[:1]) if work.stride in _FEW_RUNS else (work.stride, widths)

    def duration(option: Layout) -> float:
        n_batches = -(-work.n_runs // work.stride) * -(-stride // option.filled)
        step = option.filled * alone if option.in_turn else LAUNCH_COST + option.width * together
        return -(-n_batches // n_workers) * (_BATCH_COST + _USUAL_STEPS * step)

    def in_turn(n_runs: int, steps: int) -> Layout:
        width = _MOST_IN_TURN if alone < _SHORT_STEP else 1
        return Layout(width, True, _even_width(n_runs, n_workers, width, 1) if steps * alone < _SHORT_RUN else 1)

    best = min(in_turn(stride, 0), *(Layout(width, False, width) for width in widths), key=duration)
    return in_turn(work.stride, work.steps) if best.in_turn else best


def find_fallback_reason(batched: Prepared, work: Work) -> str | None:
    """Return why XLA would finish these runs sooner on a CPU, or None if the fused executor would."""
    if isinstance(batched.kernel, DenseLU) or type(batched.kernel) is Iterative:
        return "the model is solved by LAPACK or by iteration"
    if _bytes_per_run(batched, work) > _MAX_FUSED_RUN_BYTES:
        return "a run's arrays are large"
    if work.stride < MIN_VECTOR_RUNS and batched.mdp.n_states > _MAX_SEQUENTIAL_STATES:
        return "there are too few runs of each model to fill a vector"
    return None


def choose_fused_layout(batched: Prepared, work: Work, workers: Sequence[jax.Device], run_multiple: int) -> Layout:
    """A fused kernel serves any width, and holds only the state and the records for all of it."""
    if machine.on_accelerator():
        return Layout.of_width(
            _on_gpu(work, batched.mdp.rewards.size, _bytes_per_run(batched, work), workers).filled, run_multiple
        )
    max_width = max(run_multiple, _FUSED_BATCH_ENTRIES // (work.other_entries + work.model_entries))
    return Layout.of_width(
        min(work.stride, _even_width(work.n_runs, len(workers), max_width, run_multiple)), run_multiple
    )


def narrowest(kernel: Kernel) -> int:
    """LLVM vectorises the gathers of the other kernels only in a loop over 32 runs."""
    return _WIDTHS[0] if isinstance(kernel, BlockLU) else 32
