"""One optimisation run."""

import dataclasses
import time
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from mdpgrad.backend.compiling import is_debugged, is_outermost
from mdpgrad.backend.errors import SolveError
from mdpgrad.backend.memory import require_memory
from mdpgrad.backend.programs import program
from mdpgrad.backend.shards import tracing_user_code
from mdpgrad.backend.traces import traces_in
from mdpgrad.backend.tracing import namespace, to_device
from mdpgrad.backend.types import Criterion, Numbers, PyTree, Solver
from mdpgrad.driver import settings
from mdpgrad.driver.debugging import allow_nan_step_taken
from mdpgrad.driver.loop import State, advance, begin, empty_records
from mdpgrad.driver.recording import RECORDED, Block, Recording, Records, Span, next_chunk
from mdpgrad.driver.result import History, Result
from mdpgrad.driver.run import Run, prepare
from mdpgrad.gradients.problem import NO_UTILITY
from mdpgrad.gradients.utility import Utility
from mdpgrad.linear.choice import choose_kernel
from mdpgrad.linear.kernel import Kernel
from mdpgrad.linear.repacking import in_cheapest_storage
from mdpgrad.methods import Method
from mdpgrad.methods.gradient_ascent import explain_loss_bound
from mdpgrad.methods.line_search import LineSearch
from mdpgrad.model.checks import is_concrete_and_not_finite
from mdpgrad.model.criterion import under
from mdpgrad.model.mdp import MDP
from mdpgrad.policies import Policy
from mdpgrad.values.arguments import failed_later, solving
from mdpgrad.values.optimal import regrets_of

#: A bare call goes in chunks, of which the first has this many steps.
_FIRST_CHUNK_STEPS = 256
#: Room for this many of the standard records lets one program serve any usual number of steps.
_FEWEST_SLOTS = 256


@tracing_user_code
def optimize(
    mdp: MDP,
    *,
    steps: int,
    method: Method = settings.DEFAULT_METHOD,
    step_size: Numbers = None,
    seed: Numbers = None,
    init: PyTree = None,
    record_every: settings.RecordEvery = None,
    record: Mapping[str, settings.Rule] | None = None,
    stop: settings.Stop = None,
    policy: Policy | None = None,
    mu: Numbers = None,
    barrier: Numbers = 0,
    entropy: Numbers = 0,
    utility: Utility | None = None,
    criterion: Criterion = "discounted",
    solver: Solver = "auto",
) -> Result:
    """Maximise `objective` with exact gradients. It is differentiable with a fixed step and no `stop`.

    Args:
        mdp: the model.
        steps: the number of updates.
        method: the update rule.
        step_size: η, or a JAX function of the step. Left out, the method or a line search chooses it.
        seed: the run starts from `policy.init(jax.random.key(seed), mdp)` unless `init` is given. By default it
            is 0, or that of the run that goes on.
        init: starting parameters, "uniform", or a JAX function `(key, mdp) -> params` in place of `policy.init`.
            An earlier `Result` goes on with its state, its step count and its random stream.
        record_every: steps between records, or "log" for 16 records in each doubling of the step. By default
            about 200 are kept. The last step always is.
        record: your own quantities, as a dict from names to functions of a `methods.Point`. They may return pytrees.
        stop: a rule from `mdpgrad.stopping`, any function of a `Point`, or a list, of which any one stops.
        policy: the policy class; by default `Softmax()`, or `Direct()` for a method that needs it.
        mu, barrier, entropy, utility, criterion, solver: as in `objective`. λ and τ may be functions of the step too.

    Raises:
        SolveError: if a bare call's run stops being finite. A traced call gives NaN.

    Examples:
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> mg.optimize(bandit, steps=1, step_size=1, init="uniform").params.tolist()
        [[0.5, -0.5]]
    """
    settings.refuse_varied({"criterion": criterion})
    mdp = under(criterion, mdp)
    recording = settings.checked_recording(steps, record_every)
    repacked, outermost = in_cheapest_storage(mdp), is_outermost()
    keywords = {"method": method, "policy": policy, "step_size": step_size, "seed": seed, "init": init, "stop": stop}
    keywords |= {"record": record, "mu": mu, "barrier": barrier, "entropy": entropy, "utility": utility}
    settings.refuse_varied(keywords)

    def run_with(kernel: Kernel) -> tuple[Result, Array]:
        run = prepare(mdp, repacked, kernel, steps=recording.steps, **keywords)
        run.check_step_size(method, policy or method.default_policy())
        _require_memory_for_records(run, recording)
        if (run.is_asynchronous or not run.step_rule.is_differentiable) and not outermost:
            run = _forbid_derivatives(run)
        # A program of its own serves every method, policy class and number of steps.
        regrets = regrets_of(run.problem.mdp, solver)
        execute = _run_in_chunks if outermost and not is_debugged() else _run_whole
        return allow_nan_step_taken(run, lambda: execute(run, regrets, recording))

    # The kernels for repeated solves count on the compiler options of an outermost call.
    result, unconverged = solving(run_with, repacked, solver, is_long=True, repeated=outermost)
    standard = [result.history[name] for name in RECORDED]
    if is_concrete_and_not_finite((result.params, standard)):
        if unconverged or is_concrete_and_not_finite([series[0] for series in standard]):
            has_values = np.isfinite(result.history.value[0] + result.history.gap[0]) and not unconverged
            if utility is not None and has_values:
                raise SolveError(NO_UTILITY)
            run = prepare(mdp, repacked, choose_kernel(repacked, solver), steps=recording.steps, **keywords)
            raise run.failed_start(result.history.value[0])
        explain_loss_bound(method, result.params, result.history.objective[0])
        searches = step_size is not None and method.takes_line_search(policy or method.default_policy())
        advice = "or leave it out for a line search" if searches else "and check the method's own fields"
        raise failed_later(mdp, f"lower step_size, {advice}")
    return dataclasses.replace(result, _classes=settings.class_names(policy, method))


def _require_memory_for_records(run: Run, recording: Recording) -> None:
    custom: list = [x.aval for traced in traces_in(run.record) for x in traced.equations.jaxpr.outvars]
    # The standard records, `step` and `step_taken` take at most 8 bytes each.
    record_bytes = 8 * (len(RECORDED) + 2) + sum(x.size * x.dtype.itemsize for x in custom)
    # The buffer has up to twice as many slots as records, and the result is a copy.
    count = recording.n_records
    require_memory(3 * count * record_bytes, f"{count:,} records", "raise record_every, or record less")


@jax.custom_jvp
def _forbid_derivatives(tree: PyTree) -> PyTree:
    return tree


@_forbid_derivatives.defjvp
def _refuse(primals: tuple, tangents: tuple) -> PyTree:
    raise TypeError(
        "optimize is differentiable only with a fixed step_size, exact gradients, no line search and no stop"
    )


@program(n_static=1)
def _start(run: Run, n_slots: int) -> tuple[State, Records]:
    state = begin(run)
    return state, empty_records(run, state, n_slots)


@program(donated=4)
def _advance(
    run: Run, regrets: Array, recording: Recording, state: State, records: Records, span: Span, block: Block
) -> tuple[State, Records]:
    return advance(run, regrets, recording, state, span, records, 0, block)


def _finish(run: Run, recording: Recording, state: State, records: Records) -> tuple[Result, Array]:
    """The result, and whether a solve failed. It needs no compilation outside a program."""
    xp = namespace(state)
    last_step = xp.asarray(state.step) - 1
    n_records = recording.n_records
    records = jax.tree.map(lambda series: xp.asarray(series)[:n_records], records)
    if run.stop:
        records = jax.tree.map(lambda series: recording.held(series, last_step), records)
    first = 0 if run.earlier is None else xp.asarray(run.earlier.step)
    history = History(records | {"step": first + xp.asarray(recording.recorded_steps())})
    is_adaptive = isinstance(run.step_rule, LineSearch) and run.step_rule.constants is None
    # `optimize` names the classes, which need not tell programs apart.
    hidden = (xp.asarray(run.seed), run.step_size, state.method_state.step_size if is_adaptive else None, ("", ""))
    own_state = run.step_rule.methods_state(state.method_state)
    return Result(state.params, history, state.stopped, first + last_step, own_state, *hidden), state.unconverged


@program(n_static=1)
def _run_whole(run: Run, regrets: Array, recording: Recording) -> tuple[Result, Array]:
    """Under the user's transformation. A loop of known length is differentiable."""
    state, records = _start.function(run, recording.n_records)
    span, block = (0, recording.steps + 1), recording.block(run.is_asynchronous)
    return _finish(run, recording, *_advance.function(run, regrets, recording, state, records, span, block))


def _run_in_chunks(run: Run, regrets: Array, recording: Recording) -> tuple[Result, Array]:
    """A GPU, and a CPU with a tiny program, do not return to Python before a program ends."""
    n_slots = max(1 << (recording.n_records - 1).bit_length(), 0 if run.record else _FEWEST_SLOTS)
    (state, records), block = _start(run, n_slots), recording.block(run.is_asynchronous)
    start, length = 0, _FIRST_CHUNK_STEPS
    while start <= recording.steps:
        stop, began = min(start + length, recording.steps + 1), time.perf_counter()
        state, records = _advance(run, regrets, recording, state, records, (start, stop), block)
        if np.asarray(state.stopped):
            break
        start, length = stop, next_chunk(length, length, time.perf_counter() - began)
    return to_device(_finish(run, recording, state, records))
