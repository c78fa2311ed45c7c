"""The fused executor, which compiles a batch's whole loop, written for one run, into one kernel."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax import Array, lax

from mdpgrad.backend.fingerprint import Feature
from mdpgrad.backend.stacking import Stacked, map_stacked, stacked
from mdpgrad.backend.traces import has_feature
from mdpgrad.backend.types import AnyArray, PerPair
from mdpgrad.compiler.cpu import CpuTarget
from mdpgrad.compiler.fused_map import FusedKernel, Target, find_kernel
from mdpgrad.compiler.gpu import GpuTarget
from mdpgrad.compiler.graph import UnsupportedError
from mdpgrad.driver.loop import State, advance, begin, empty_records
from mdpgrad.driver.recording import Recording, Records, SingleRecord, Span
from mdpgrad.driver.run import Run
from mdpgrad.linear.choice import avoid_lapack
from mdpgrad.linear.kernels.elimination import Elimination
from mdpgrad.model.mdp import MDP
from mdpgrad.sweeps.groups import Batch, records_per_chunk
from mdpgrad.values.optimal import regrets

#: A launch fills up to this many records.
_SLOT_COUNT = records_per_chunk(1)
#: XLA finds the optimum of a larger shared model, unless sparse elimination solves it, since LAPACK is then faster.
_MAX_STATES_SOLVED_FUSED = 64


def find_target(device: jax.Device, is_sequential: bool) -> Target:
    """With `is_sequential`, a CPU takes one run at a time."""
    if device.platform == "cpu":
        return CpuTarget.from_host(is_sequential)
    return GpuTarget.from_device(device.local_hardware_id)


def _advance_slots(
    run: Run, action_gaps: PerPair, state: State, last_step: Array, due_steps: Array, span: Span, slot_count: Array
) -> tuple[State, Records]:
    """Advance one run through `span`, and fill a slot of the records for each of the first `slot_count` `due_steps`.

    Each slot has a loop of its own. A run that waits for the others in its vector then masks only that one record.
    """
    one_slot = empty_records(run, state, 1)

    def fill_slot(slot: Array, carried: tuple[Array, State, Records]) -> tuple[Array, State, Records]:
        def write_record(series: Array, record: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(series, record, slot, 0, allow_negative_indices=False)

        start, state, records = carried
        due_step = lax.dynamic_index_in_dim(due_steps, slot, keepdims=False, allow_negative_indices=False)
        recording, stop = SingleRecord(last_step, due_step), lax.min(due_step + 1, span[1])
        state, new = advance(run, action_gaps, recording, state, (start, stop), one_slot, 0, None)
        return stop, state, jax.tree.map(write_record, records, new)

    records = jax.tree.map(lambda x: lax.empty((_SLOT_COUNT, *x.shape[1:]), x.dtype), one_slot)
    return lax.fori_loop(0, slot_count, fill_slot, (span[0], state, records))[1:]


def _keep_first_slots(records: Records, count: int) -> Records:
    return jax.tree.map(lambda series: series[:count], records)


class FusedExecutor:
    """It raises `UnsupportedError` if the compiler does not support the batch."""

    n_slots = _SLOT_COUNT

    def __init__(self, batch: Batch, recording: Recording, device: jax.Device, is_sequential: bool = False) -> None:
        if has_feature(batch.run, Feature.OPAQUE):
            raise UnsupportedError("a host callback or a custom_vmap rule")
        self._batch, self._recording, self._target = batch, recording, find_target(device, is_sequential)
        run, (self._width,) = batch.run, batch.run.problem.runs
        problem = dataclasses.replace(run.problem.by_run(), kernel=avoid_lapack(run.problem.mdp, run.problem.kernel))
        seed, step_size = stacked((run.seed, run.step_size), run.problem.runs)
        self._run = dataclasses.replace(run, problem=problem, seed=seed, step_size=step_size)
        self._start_kernel, self._start_leaves = find_kernel(begin, (self._run,), self._target)
        self._solved_runs, self._solution_of_run = batch.find_distinct_models()
        is_large = problem.mdp.n_states > _MAX_STATES_SOLVED_FUSED and not isinstance(batch.single_kernel, Elimination)
        # A shared model has few discounts, which would not fill a vector.
        self._solve_target = find_target(device, is_sequential or run.problem.mdp.rewards.ndim == 2)
        self._solves_fused = not is_large or run.problem.mdp.rewards.ndim == 3

    def _get_model(self, run: np.integer) -> MDP:
        return map_stacked(lambda x: np.asarray(x)[..., run], self._run.problem.mdp)

    def _find_solve_kernel(self) -> tuple[FusedKernel, list, int]:
        """Return the kernel of the action gaps, its leaves, and its number of runs."""
        mdp, multiple = self._run.problem.mdp, self._solve_target.run_multiple
        runs = np.resize(self._solved_runs, -(-len(self._solved_runs) // multiple) * multiple)
        models = map_stacked(lambda x: Stacked(np.asarray(x)[..., runs]), mdp)
        return *find_kernel(
            regrets.function, (models, avoid_lapack(mdp, self._batch.single_kernel)), self._solve_target
        ), len(runs)

    def _find_advance_kernel(
        self, state: State, action_gaps: AnyArray | jax.ShapeDtypeStruct, span: Span
    ) -> tuple[FusedKernel, list]:
        recording = self._recording
        first_slot, last_slot = recording.slot(span[0]), recording.slot(span[1] - 1)
        due_steps = np.minimum(recording.step_of(np.arange(_SLOT_COUNT) + int(first_slot)), recording.steps)
        action_gaps, batched = stacked((action_gaps, state), (self._width,))
        batched = batched if self._run.is_asynchronous else batched._replace(step=state.step)
        numbers = (recording.steps, due_steps, span, last_slot + 1 - first_slot)
        return find_kernel(_advance_slots, (self._run, action_gaps, batched, *numbers), self._target)

    def prepare(self) -> Iterator[Callable[[], object]]:
        mdp = self._run.problem.mdp
        state = jax.tree.map(lambda x: x.update(shape=(*x.shape, self._width)), self._start_kernel.trace())
        state = state if self._run.is_asynchronous else state._replace(step=0)
        action_gaps = jax.ShapeDtypeStruct(
            (mdp.n_states, mdp.n_actions, self._width), self._batch.run.problem.mdp.dtype
        )
        advance_kernel, _ = self._find_advance_kernel(state, action_gaps, (0, 1))
        if not self._solves_fused:
            build, leaves = regrets.build(self._get_model(self._solved_runs[0]), self._batch.single_kernel)
            build.prepare(leaves)
            yield build.finish
        for kernel in (
            advance_kernel,
            self._start_kernel,
            *([self._find_solve_kernel()[0]] if self._solves_fused else []),
        ):
            kernel.generate()
            yield kernel.compile

    def _share_step(self, state: State) -> State:
        """A kernel returns a step for each run, but runs that are not asynchronous have one."""
        return state if self._run.is_asynchronous else state._replace(step=np.asarray(state.step)[0])

    def set_up(self) -> tuple[State, AnyArray]:
        self._start_kernel.verify(self._start_leaves, self._width)
        state = self._share_step(self._start_kernel(self._start_leaves, self._width))
        if self._solves_fused:
            kernel, leaves, run_count = self._find_solve_kernel()
            kernel.verify(leaves, run_count)
            solutions = kernel(leaves, run_count)
        else:
            solutions = np.stack(
                [regrets(self._get_model(run), self._batch.single_kernel) for run in self._solved_runs], -1
            )
        action_gaps = self._target.transfer_array(solutions).take(self._solution_of_run, axis=-1)
        kernel, leaves = self._find_advance_kernel(state, action_gaps, (0, 1))
        kernel.verify(leaves, self._width, lambda results: (results[0], _keep_first_slots(results[1], 1)))
        return state, action_gaps

    def advance(self, state: State, action_gaps: AnyArray, span: Span) -> tuple[State, Records]:
        kernel, leaves = self._find_advance_kernel(state, action_gaps, span)
        state, records = kernel(leaves, self._width)
        # On a GPU, each number of slots takes a program that slices them.
        slot_count = 1 << int(self._recording.slot(span[1] - 1) - self._recording.slot(span[0])).bit_length()
        return self._share_step(state), _keep_first_slots(records, slot_count)
