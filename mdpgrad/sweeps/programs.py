"""The XLA executor: programs that start a batch's runs, solve its models, and advance it."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mdpgrad.backend import machine
from mdpgrad.backend.compiling import Tuning
from mdpgrad.backend.programs import Build, Program, program
from mdpgrad.backend.stacking import map_stacked, stacked
from mdpgrad.backend.types import PerPair
from mdpgrad.driver.debugging import allow_nan_step_taken
from mdpgrad.driver.loop import State, advance, begin, empty_records
from mdpgrad.driver.recording import Block, Count, Recording, Records, Span
from mdpgrad.driver.run import Run
from mdpgrad.linear.kernel import Kernel
from mdpgrad.model.mdp import MDP
from mdpgrad.sweeps.groups import Batch, records_per_chunk
from mdpgrad.values.optimal import regrets

#: Batches this wide come only from large sweeps, for which even the optimum's program is worth optimising.
_LONG_JOBS_WIDTH = 64
#: In state-action pairs.
_SMALL = 150
_ENTRIES_SOLVED_AT_ONCE, _FEW_DISCOUNTS = 2**26, 16


@program(n_static=1)
def _regrets(mdp: MDP, run_of_solution: Array, solution_of_run: Array, kernel: Kernel, at_once: int) -> PerPair:
    """Runs that share a model and a discount share one solution. `at_once` of those are found side by side."""

    def solve(run: Array) -> PerPair:
        if mdp.rewards.ndim == 3:
            return regrets(jax.tree.map(lambda x: x[..., run], mdp), kernel)
        return regrets(dataclasses.replace(mdp, gamma=mdp.gamma[run]), kernel)

    def solve_next(count: Array, table: Array) -> Array:
        runs = lax.dynamic_slice_in_dim(run_of_solution, count * at_once, at_once)
        found = solve(runs[0])[None] if at_once == 1 else jax.vmap(solve)(runs)
        return lax.dynamic_update_slice_in_dim(table, found, count * at_once, 0)

    table = jnp.zeros((len(solution_of_run), mdp.n_states, mdp.n_actions), mdp.dtype)
    table = lax.fori_loop(0, solution_of_run.max() // at_once + 1, solve_next, table)
    return jnp.moveaxis(table[solution_of_run], 0, -1)


@program(n_static=1, tuning=Tuning(threads=False, level=2))
def _side_by_side(
    run: Run, regret: PerPair, recording: Recording, state: State, span: Span, n_runs: Count, block: Block, n_slots: int
) -> tuple[State, Records]:
    records = empty_records(run, state, n_slots)
    return advance(run, regret, recording, state, span, records, recording.slot(span[0]), block)


@program(n_static=1, tuning=Tuning(threads=False))
def _in_turn(
    run: Run, regret: PerPair, recording: Recording, state: State, span: Span, n_runs: Count, block: Block, n_slots: int
) -> tuple[State, Records]:
    """The first `n_runs` one after another, each without a run axis."""
    runs, records = run.problem.runs, empty_records(run, state, n_slots)
    state = state._replace(step=jnp.broadcast_to(state.step, runs))
    seed, step_size, regret = stacked((run.seed, run.step_size, regret), runs)
    marked = dataclasses.replace(run, problem=run.problem.by_run(), seed=seed, step_size=step_size)

    def advance_one(index: Array, so_far: tuple[State, Records]) -> tuple[State, Records]:
        own_run, own_regret, own_state = map_stacked(lambda x: x[..., index], (marked, regret, stacked(state, runs)))
        own: tuple = _side_by_side.function(own_run, own_regret, recording, own_state, span, 1, block, n_slots)
        return jax.tree.map(lambda every, one: lax.dynamic_update_index_in_dim(every, one, index, -1), so_far, (*own,))

    moved, records = lax.fori_loop(0, n_runs, advance_one, (state, records))
    return moved if run.is_asynchronous else moved._replace(step=moved.step[0]), records


_begin = Program(begin, tuning=Tuning(threads=False, level=2))


class Programs:
    """The programs for a batch whose arrays are on the device that is to run it."""

    def __init__(self, batch: Batch, recording: Recording, in_turn: bool) -> None:
        self._batch, self._recording, mdp = batch, recording, batch.run.problem.mdp
        (run_of_solution, solution_of_run), width = batch.find_distinct_models(), len(mdp.gamma)
        # A GPU waits for the host in every round of a solve, so it solves as many models at once as fit.
        fitting = _ENTRIES_SOLVED_AT_ONCE // (mdp.storage.n_entries + batch.single_kernel.entries_per_run(mdp.storage))
        is_batched = machine.on_accelerator() and (mdp.rewards.ndim == 3 or len(run_of_solution) > _FEW_DISCOUNTS)
        at_once = max(1, min(width, fitting)) if is_batched else 1
        self._solutions = (mdp, np.resize(run_of_solution, width), solution_of_run, batch.single_kernel, at_once)
        self._advance = _in_turn if in_turn else _side_by_side
        is_short = width < _LONG_JOBS_WIDTH
        # Optimising the program for one small model would take a thousand times as long as running it.
        self._solving = Tuning(level=0 if is_short and mdp.rewards.ndim == 2 and mdp.rewards.size < _SMALL else 3)
        self.n_slots = records_per_chunk(width)

    def _arguments(self, state: State, regret: PerPair | jax.ShapeDtypeStruct, span: Span) -> tuple:
        run, recording = self._batch.run, self._recording
        return (
            run,
            regret,
            recording,
            state,
            span,
            self._batch.n_runs,
            recording.block(run.is_asynchronous),
            self.n_slots,
        )

    def builds(self) -> Iterator[tuple[Build, list]]:
        """Each one with its arguments, as soon as only compiling is left of it."""
        run, mdp = self._batch.run, self._batch.run.problem.mdp
        start, leaves = _begin.build(run)
        shapes = start.prepare(leaves), jax.ShapeDtypeStruct((*mdp.mask.shape[:2], *run.problem.runs), mdp.dtype)
        yield start, leaves
        placed = getattr(run.seed, "sharding", None)
        state, regret = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed, weak_type=x.weak_type), shapes
        )
        steps = self._advance.build(*self._arguments(state, regret, (0, 0)))
        # Solving is a program of its own, which serves every method and policy class.
        for build, leaves in (steps, _regrets.build(*self._solutions, tuning=self._solving)):
            build.prepare(leaves)
            yield build, leaves

    def prepare(self) -> Iterator[Callable[[], object]]:
        return (build.finish for build, _ in self.builds() if build.compiled is None)

    def set_up(self) -> tuple[State, PerPair]:
        """The runs at step 0, and their regrets."""
        state = allow_nan_step_taken(self._batch.run, lambda: _begin(self._batch.run))
        return jax.block_until_ready((state, _regrets(*self._solutions, tuning=self._solving)))

    def advance(self, state: State, regret: PerPair, span: Span) -> tuple[State, Records]:
        arguments = self._arguments(state, regret, span)
        return jax.block_until_ready(allow_nan_step_taken(self._batch.run, lambda: self._advance(*arguments)))
