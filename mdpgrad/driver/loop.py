"""The optimisation loop, for one run or a trailing run axis.

Every pass evaluates each run once. A line search spends a pass on each trial, so the runs of a batch
differ in their step counts instead of waiting for one another.
"""

import itertools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from mdpgrad.backend.interrupts import fori_loop, while_loop
from mdpgrad.backend.runs import largest, select, slices, total
from mdpgrad.backend.stacking import over_runs, stacked
from mdpgrad.backend.traces import inputs_of
from mdpgrad.backend.types import PerPair, PerRun, PerState, PyTree
from mdpgrad.driver.points import Evaluated
from mdpgrad.driver.recording import RECORDED, STRIDE, Block, Recording, Records, SingleRecord, Span
from mdpgrad.driver.run import Run
from mdpgrad.methods.line_search import Search
from mdpgrad.methods.point import for_each_run

#: The solutions from which an iterative kernel's next guess is extrapolated. A search has no smooth path to follow.
_N_RECENT = 6


class State(NamedTuple):
    """Where a run, or each run of a batch, has got to."""

    #: The parameters to evaluate next, and the step that they are the candidate for.
    params: PyTree
    step: Int[Array, "*runs"] | Int[Array, ""]
    method_state: PyTree
    stopped: Bool[Array, "*runs"]
    #: Whether an iterative solve failed at finite parameters.
    unconverged: Bool[Array, "*runs"]
    #: V and the visits at the last few passes, newest first, if the kernel iterates.
    recent: tuple[Float[Array, "passes S *runs"], ...]
    #: The η that led to `params`, if it is recorded.
    step_taken: PerRun | None


def begin(run: Run) -> State:
    problem, runs = run.problem, run.problem.runs
    params = over_runs(run.start, stacked(run.seed, runs), problem.by_run().given_mdp)
    n_recent = 1 if run.step_rule.searches else _N_RECENT
    zeros, never = jnp.zeros((n_recent, problem.mdp.n_states, *runs), problem.mdp.dtype), jnp.zeros(runs, bool)
    step = jnp.zeros(runs if run.is_asynchronous else (), int)
    method_state, taken = run.step_rule.first_state(problem, params, run.at(step).step_size), zeros[0, 0] + jnp.nan
    if (earlier := run.earlier) is not None:
        if leaves := jax.tree.leaves(earlier.state):
            method_state = jax.tree.unflatten(jax.tree.structure(method_state), leaves)
        if isinstance(method_state, Search) and earlier.next_trial is not None:
            method_state = method_state._replace(step_size=earlier.next_trial.astype(taken.dtype))
        taken = taken if earlier.step_taken is None else earlier.step_taken.astype(taken.dtype)
    recent = () if problem.kernel.is_direct else (zeros, zeros)
    return State(params, step, method_state, never, never, recent, taken if run.step_rule.reports_step else None)


def _extrapolated(recent: Array) -> PerState:
    """Fixed steps trace a smooth path, whose next point is x + ∇x + ∇²x + ... in backward differences.

    The series ends where its terms stop shrinking, or where the run has no earlier points.
    """
    differences = slices(recent, 0)
    guess, term, shrinks = differences[0], differences[0], jnp.array(True)
    for oldest in differences[1:]:
        differences = [new - old for new, old in itertools.pairwise(differences)]
        shrinks, term = (
            shrinks & (oldest != 0) & (largest(abs(differences[0])) < largest(abs(term)))[None],
            differences[0],
        )
        guess += jnp.where(shrinks, term, 0)
    return guess


def _evaluated(run: Run, state: State) -> Evaluated:
    return Evaluated(run, state.params, state.step, state.method_state, *map(_extrapolated, state.recent))


def _step_taken(state: State) -> Records:
    return {} if state.step_taken is None else {"step_taken": state.step_taken}


def _measure(run: Run, state: State, now: Evaluated, regrets: PerPair) -> Records:
    point = now.point(regrets)
    own = {name: x for recorder in run.record for name, x in for_each_run(recorder, point).items()}
    return {name: getattr(point, name) for name in RECORDED} | _step_taken(state) | own


def empty_records(run: Run, state: State, n_slots: int) -> Records:
    mdp = run.problem.mdp
    if not run.record:  # tracing a pass is slow
        return {name: jnp.zeros((n_slots, *run.problem.runs), mdp.dtype) for name in (*RECORDED, *_step_taken(state))}
    shapes = jax.eval_shape(lambda: _measure(run, state, _evaluated(run, state), mdp.rewards))
    return jax.tree.map(lambda x: jnp.zeros((n_slots, *x.shape), x.dtype), shapes)


def _write(series: Array, slot: Array, due: Array, new: Array) -> Array:
    slot = jnp.where(due, slot, len(series))
    if slot.ndim == 0:
        return series.at[slot].set(new, mode="drop")
    return series.at[slot, ..., jnp.arange(len(slot))].set(jnp.moveaxis(new, -1, 0), mode="drop")


def _with_solutions(state: State, now: Evaluated, moves: Array) -> State:
    """Keep an iterative kernel's solutions for its next guesses, and note where it failed."""
    if not state.recent:
        return state
    v, visits = now.here.values.v, now.here.visits
    recent = tuple(jnp.concatenate([x[None], old[:-1]]) for x, old in zip((v, visits), state.recent, strict=True))
    failed = ~jnp.isfinite(total(v + visits)) & jnp.isfinite(total(now.here.values.rewards))
    return state._replace(recent=select(moves, recent, state.recent), unconverged=state.unconverged | failed)


class _Progress(NamedTuple):
    state: State
    records: Records


def advance(
    run: Run,
    regrets: PerPair,
    recording: Recording | SingleRecord,
    state: State,
    span: Span,
    records: Records,
    first_slot: int | Array,
    block: Block,
) -> tuple[State, Records]:
    """Take the runs through the steps in `range(*span)`. `records` begin at the recording's `first_slot`.

    Without a `block`, every pass branches on whether a record is due. On a GPU a branch is a trip to the host,
    so there the loop is made of blocks: a pass that measures, then `block - 1` that do not. Blocks need a
    whole `Recording`.
    """
    can_idle = run.is_asynchronous or block is not None
    needs_gap = bool(run.stop) or any(path.endswith((".gap", ".value")) for path in inputs_of(run.step_rule))

    def one_pass(state: State, records: Records | None, is_due: Array) -> _Progress:
        now = _evaluated(run, state)
        point = now.point(regrets if needs_gap else None)
        update = run.step_rule.update(point, state.method_state)
        moves = (state.step < span[1]) if can_idle else jnp.array(True)
        moves = moves & ~state.stopped if run.stop else moves
        accepted, stops = moves & update.accepted if run.step_rule.searches else moves, jnp.array(False)
        for rule in run.stop:
            stops |= accepted & for_each_run(rule, point)
        due = accepted & (stops | is_due)

        def record(records: Records) -> Records:
            slot, measured = recording.slot(state.step) - first_slot, _measure(run, state, now, regrets)
            return jax.tree.map(lambda series, new: _write(series, slot, due, new), records, measured)

        if records is None:  # a run that is due waits for a pass that measures
            moves, accepted, stops = moves & ~due, accepted & ~due, stops & ~due
        else:
            records = lax.cond(due.any(), record, lambda x: x, records) if block is None else record(records)
        # The last step's parameters and state are the result.
        goes_on = moves & ~(accepted & (stops | (state.step == recording.steps)))
        taken = point.step_size if update.step_size is None else update.step_size
        moved = _with_solutions(state, now, moves)._replace(
            params=select(goes_on, run.problem.project(update.params), state.params),
            step=state.step + accepted.astype(state.step.dtype),
            method_state=select(moves if run.step_rule.takes_last_point else goes_on, update.state, state.method_state),
            stopped=state.stopped | stops,
            step_taken=None if state.step_taken is None else select(goes_on, taken, state.step_taken),
        )
        return _Progress(moved, records or {})

    def stride(_: Array, state: State) -> State:
        due = cast(Recording, recording).next_due(state.step)

        def step_after(passes: Array | int) -> Array:
            return jnp.minimum(state.step + passes, jnp.minimum(due, span[1]))

        def plain_pass(passes: Array, last: State) -> State:
            if run.is_asynchronous:
                return one_pass(last, None, last.step == due).state
            # The step follows from the loop's counter, where counting it too would take another kernel.
            step = step_after(passes)
            return one_pass(last._replace(step=step), None, step == due).state._replace(step=last.step)

        last = lax.fori_loop(0, STRIDE, plain_pass, state)
        return last if run.is_asynchronous else last._replace(step=step_after(STRIDE))

    def is_unfinished(state: State) -> Array:
        return ((state.step < span[1]) & ~state.stopped).any()

    def one_block(last: _Progress) -> _Progress:
        state, records = one_pass(*last, recording.is_due(last.state.step))
        if block is not None:
            # A traced count lets one program serve any number of steps, and a known one is differentiable.
            strides = block // STRIDE if isinstance(block, int) else jnp.where(is_unfinished(state), block // STRIDE, 0)
            state = lax.fori_loop(0, strides, stride, state)
        return _Progress(state, records)

    first, switch = _Progress(state, records), run.problem.kernel.switch
    if not can_idle:
        return fori_loop(switch, span[1] - span[0], one_block, first)
    if not run.is_asynchronous and isinstance(block, int):
        # A fixed number of blocks keeps the whole run differentiable.
        return fori_loop(switch, cast(Recording, recording).n_blocks(block), one_block, first)
    return while_loop(switch, lambda last: is_unfinished(last.state), one_block, first)
