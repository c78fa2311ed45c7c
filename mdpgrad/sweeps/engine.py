"""Running batches: a Python loop over short compiled chunks, so that progress and Ctrl-C stay prompt."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from mdpgrad.backend import machine, memory
from mdpgrad.backend.imports import import_expected
from mdpgrad.backend.types import PyTree
from mdpgrad.driver.loop import State
from mdpgrad.driver.recording import Recording, next_chunk
from mdpgrad.sweeps.checkpoint import save_snapshot
from mdpgrad.sweeps.executors import Executor, create_executor
from mdpgrad.sweeps.format_1 import with_whole_state
from mdpgrad.sweeps.programs import Programs
from mdpgrad.sweeps.results import GroupResults
from mdpgrad.sweeps.sizing import Layout, TooWide
from mdpgrad.sweeps.snapshots import Snapshot, arrays_of

_FIRST_CHUNK_STEPS, _N_PROGRAMS = 4, 3
#: A chunk is not checkpointed if that would take more than this share of the time.
_SAVING_SHARE = 0.1
#: Of a GPU's free memory, what a program may plan on. The libraries that it calls need the rest.
_PLANNED_SHARE = 0.8
_CONFIG_OPTIONS = [x for x in vars(jax).values() if isinstance(x, type(jax.default_prng_impl))]


def _placed(tree: PyTree, device: jax.Device) -> PyTree:
    """With one device there is no choice to make, and making it costs as much as a short run."""
    return jax.device_put(tree, device) if machine.allows_choice_of_device() else tree


def _config_setter() -> Callable[[], None]:
    """JAX's config contexts belong to a thread. The result gives a worker the settings of the calling one."""
    settings = [(option, option.value) for option in _CONFIG_OPTIONS]
    contexts = contextlib.ExitStack()

    def enter() -> None:
        # They are never left, since they end with the thread.
        for option, value in settings:
            if option.value != value:
                contexts.enter_context(option(value))

    return enter


class Job(NamedTuple):
    """A batch to run, and where it had got to in an earlier sweep."""

    rows: np.ndarray
    saved: Snapshot | None
    #: The step before which the job ends, if that is before the end of the sweep.
    end: int | None = None


class Engine:
    """Runs the jobs of one group, with one host thread for each entry of `workers`."""

    def __init__(
        self,
        results: GroupResults,
        recording: Recording,
        layout: Layout,
        folder: Path | None,
        report: Callable[[int], object],
    ) -> None:
        self._results, self.recording, self.layout = results, recording, layout
        self._folder, self._report = folder, report
        # A GPU takes a whole block in any case.
        self._block = 1 if layout.is_fused else recording.block(results.group.first.is_asynchronous) or 1
        self._chunk_steps = _FIRST_CHUNK_STEPS
        #: The steps that were reported for runs that have not ended.
        self.unfinished_steps = 0
        self._interrupted = threading.Event()
        # Neither the progress bar nor a user's function that builds models need be thread-safe.
        self._turn = threading.Lock()

    def run(self, jobs: Iterator[Job], workers: Sequence[jax.Device]) -> None:
        firsts = list(itertools.islice(jobs, len(workers)))
        if not firsts:
            return
        waiting = itertools.chain(firsts, jobs)

        def work(device: jax.Device) -> None:
            while not self._interrupted.is_set():
                with self._turn:
                    job = next(waiting, None)
                    if job is None:
                        return
                    programs = self._programs(job, device)
                self._run_job(job, programs, device)

        with ThreadPoolExecutor(len(workers) + _N_PROGRAMS, initializer=_config_setter()) as pool:
            try:
                programs = self._programs(firsts[0], workers[0])
                # They compile side by side. A worker that needs one waits for it, and meets any error itself.
                for compile_program in programs.prepare():
                    pool.submit(compile_program)
                if isinstance(programs, Programs) and machine.on_accelerator() and self.layout.width > 1:
                    import_expected()
                    needed = max(build.planned_bytes for build, _ in programs.builds())
                    if (excess := needed / max(1, _PLANNED_SHARE * min(map(memory.free_on, workers)))) > 1:
                        raise TooWide(excess)
                threads = [pool.submit(work, device) for device in workers[: len(firsts)]]
                import_expected()
                for thread in wait(threads, return_when=FIRST_EXCEPTION).done:
                    thread.result()
            finally:
                self._interrupted.set()

    def compute_snapshot(self, job: Job, device: jax.Device) -> Snapshot:
        """Run one job in the calling thread, and return its runs at its end."""
        return self._run_job(job, self._programs(job, device), device)()

    def _programs(self, job: Job, device: jax.Device) -> Executor:
        batch = self._results.group.batch(job.rows, self.layout.width, self.layout.in_turn, self.layout.is_fused)
        placed = batch._replace(run=_placed(batch.run, device), single_kernel=_placed(batch.single_kernel, device))
        return create_executor(placed, self.recording, self.layout, device)

    def _own(self, state: State) -> State:
        padding = self._results.group.padding
        return state if padding is None else padding.removed(state)

    def _resumed(self, saved: Snapshot, fresh: State) -> tuple[State, int]:
        """The state to go on with, and its step."""
        saved, padding = with_whole_state(saved, self._own(fresh)), self._results.group.padding
        state = saved.resumed(fresh) if padding is None else padding.restored(saved.resumed(fresh), fresh)
        if saved.next_step <= saved.steps:
            return state, saved.next_step
        # The runs had ended, and go on from their last points.
        method_state = self._results.group.first.step_rule.restarted(state.method_state)
        step = state.step - (~state.stopped if state.step.ndim else 1)
        return state._replace(step=step, method_state=method_state), saved.steps

    def _run_job(self, job: Job, programs: Executor, device: jax.Device) -> Callable[[], Snapshot]:
        """Return a function that copies the runs' last state and their records to the host."""
        recording, results, rows, runs = self.recording, self._results, job.rows, self._results.group.runs[job.rows]
        (state, regret), start, end = programs.set_up(), 0, job.end or recording.steps + 1
        if job.saved is not None:
            state, start = self._resumed(job.saved, state)
            state = _placed(state, device)
            results.restore_records(rows, job.saved)
        reported, next_save, going = 0, 0.0, ~np.asarray(state.stopped)[: len(rows)]

        def create_snapshot() -> Snapshot:
            arrays = arrays_of(self._own(state), len(rows)) | results.records_of(rows, n_slots)
            return Snapshot(runs, start, recording.steps, arrays)

        while start < end:
            first_slot = recording.slot(start)
            whole_blocks = -(-self._chunk_steps // self._block) * self._block
            stop = min(start + whole_blocks, int(recording.step_of(first_slot + programs.n_slots - 1)) + 1, end)
            began = time.perf_counter()
            state, records = programs.advance(state, regret, (start, stop))
            seconds, n_slots = time.perf_counter() - began, recording.slot(stop - 1) + 1
            results.add_records(rows, slice(first_slot, n_slots), records, going)
            going = ~np.asarray(state.stopped)[: len(rows)]
            if going.any():
                self._chunk_steps = next_chunk(self._chunk_steps, stop - start, seconds)
            start, leaving = stop if going.any() else end, self._interrupted.is_set()
            if start == end:
                final = arrays_of(self._own(state._replace(method_state=())), len(rows))
                results.finish(rows, Snapshot(runs, start, recording.steps, final))
            if self._folder is not None and (start == end or leaving or time.perf_counter() >= next_save):
                began = time.perf_counter()
                save_snapshot(self._folder, results.group.grid, create_snapshot())
                next_save = began + (time.perf_counter() - began) / _SAVING_SHARE
            taken = len(rows) * min(start, recording.steps)
            with self._turn:
                self._report(taken - reported)
                self.unfinished_steps += (taken if start < end else 0) - reported
            reported = taken
            if leaving:
                break
        return create_snapshot
