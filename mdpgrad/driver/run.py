"""The one description of a run, which `optimize` and `sweep` both prepare here."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from mdpgrad.backend.errors import SolveError
from mdpgrad.backend.trace_cache import share_epoch
from mdpgrad.backend.traces import Traced
from mdpgrad.backend.tracing import is_key, is_traced, pytree, static
from mdpgrad.backend.types import AnyArray, Numbers, PerRun, PyTree
from mdpgrad.driver import settings
from mdpgrad.driver.recording import Records
from mdpgrad.driver.result import Earlier, Result
from mdpgrad.driver.schedules import traced_schedules, value_at
from mdpgrad.driver.stepping import step_rule
from mdpgrad.driver.user_code import UserCode
from mdpgrad.gradients.problem import Problem, checked_problem
from mdpgrad.gradients.utility import Utility
from mdpgrad.linear.kernel import Kernel
from mdpgrad.methods import Armijo, Method, Point
from mdpgrad.methods.step_rules import StepRule
from mdpgrad.model.checks import Checks
from mdpgrad.model.mdp import MDP, check_cancellation
from mdpgrad.policies import Policy
from mdpgrad.values.arguments import not_finite


@pytree
class Run:
    """All that decides a run's path and its records. Its numbers are leaves, and its functions are pytrees.

    Runs with equal structure and shapes therefore share a compiled program. A batch is one `Run` whose differing
    leaves have a trailing run axis.
    """

    problem: Problem
    #: From the seed and the model to the first parameters.
    start: Callable[[Array, MDP], PyTree]
    step_rule: StepRule
    #: Each gives a dict of quantities to record.
    record: tuple[Callable[[Point], Records], ...]
    stop: tuple[Callable[[Point], Array], ...]
    seed: Int[AnyArray, "*runs"]
    #: None where the step rule chooses it.
    step_size: PerRun | None
    #: For each of step_size, barrier and entropy that is a function of the step. Its own field is then a stand-in.
    schedules: dict[str, Traced]
    earlier: Earlier | None
    #: JAX's default generator, by which `jit` alone does not tell programs apart.
    generator: str = static(default_factory=lambda: jax.default_prng_impl.value)

    @property
    def is_asynchronous(self) -> bool:
        """Whether the runs of a batch can differ in their step counts."""
        return self.step_rule.searches or bool(self.stop)

    def check_step_size(self, method: Method, policy: Policy) -> None:
        """Let the method see the user's step size, if it is fixed and known."""
        mdp, entropy = self.problem.mdp, self.problem.entropy
        if self.step_size is not None and not self.schedules and not is_traced(self.step_size, entropy, mdp.gamma):
            method.check_step_size(self.step_size, entropy, mdp, policy)

    def failed_start(self, first_value: Numbers) -> SolveError:
        """For one run with no finite first record. If it has a value, the optimum for its gap is what is missing."""
        problem = self.problem
        if np.isfinite(first_value):
            return not_finite(problem.given_mdp)
        scores = problem.scores(self.start(jnp.asarray(self.seed), problem.given_mdp))
        return not_finite(problem.given_mdp, None, problem.probabilities(scores).pi)

    def counted(self, step: Array) -> Array:
        """With the steps of an earlier run."""
        return step if self.earlier is None else step + self.earlier.step

    def at(self, step: Array, lag: Array | int = 0) -> "Run":
        """With its schedules' values at that step, or for λ and τ `lag` steps before."""
        now = {
            name: value_at(x, self.counted(step if name == "step_size" else step - lag), self.problem.runs)
            for name, x in self.schedules.items()
        }
        step_size = now.pop("step_size", self.step_size)
        return dataclasses.replace(self, step_size=step_size, problem=dataclasses.replace(self.problem, **now))  # type: ignore[arg-type]


def _records_of(method: Method, point: Point) -> Records:
    return _recorded(method.recorders(), point)


def _recorded(recorders: Mapping[str, settings.Rule], point: Point) -> Records:
    return {name: _as_record(recorder(point)) for name, recorder in recorders.items()}


def _as_record(value: PyTree) -> PyTree:
    """A plain list or tuple that makes one array is that array. Anything else stays a pytree."""
    if type(value) in (list, tuple) and value:
        with contextlib.suppress(TypeError, ValueError):
            return jnp.asarray(value)
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else jnp.asarray(x), value)


def _holds(rule: settings.Rule, point: Point) -> Array:
    return jnp.asarray(rule(point))


@share_epoch()
def prepare(
    given: MDP,
    mdp: MDP,
    kernel: Kernel,
    *,
    steps: int,
    method: Method,
    policy: Policy | None,
    step_size: Numbers,
    seed: Numbers,
    init: PyTree,
    record: Mapping[str, settings.Rule] | None,
    stop: settings.Stop,
    mu: Numbers,
    barrier: Numbers,
    entropy: Numbers,
    utility: Utility | None,
) -> Run:
    """A run from the keywords of `optimize`. `mdp` is the `given` model in the layout that `kernel` is for."""
    checks, policy = (
        Checks(),
        settings.checked_policy(method, policy, *(1 if callable(x) else x for x in (barrier, entropy))),
    )
    earlier, init = (
        (Earlier.of(init, settings.class_names(policy, method)), init.params)
        if isinstance(init, Result)
        else (None, init)
    )
    step_size = 1 if step_size is None and isinstance(method, Armijo) else step_size
    first = 0 if earlier is None or is_traced(earlier) else int(earlier.step)
    schedules = traced_schedules(
        range(first, first + steps), mdp.dtype, step_size=step_size, barrier=barrier, entropy=entropy
    )
    step_size, barrier, entropy = (1 if callable(x) else x for x in (step_size, barrier, entropy))
    method.check_model(mdp)
    method.check_numbers(checks)
    check_cancellation(checks, given, kernel.by_entry)  # `mdp` may hold the table of its operator
    step_size = None if step_size is None else settings.checked_step_size(checks, step_size, mdp.dtype)
    problem = checked_problem(checks, mdp, policy, mu, barrier, entropy, kernel, utility)
    problem = dataclasses.replace(problem, given=None if given.storage is mdp.storage else given.storage)
    code = UserCode(problem, policy, settings.checked_init(init, policy, mdp), step_size is None)
    rule = step_rule(code, method, policy, step_size, set(schedules), earlier)
    if seed is None:
        seed = 0 if earlier is None else earlier.seed
    taken = settings.RESULT_NAMES & method.recorders().keys()
    method.require(not taken, f"cannot record {taken}: that is taken")
    settings.reject_shadowed_names(method.recorders())
    recorders = [code.of_point(_records_of, method)] if method.recorders() else []
    if record := settings.checked_record(record):
        recorders.append(code.of_point(_recorded, record))
    return Run(
        code.problem,
        code.start,
        rule,
        tuple(recorders),
        tuple(code.of_point(_holds, rule) for rule in settings.checked_stop(stop)),
        settings.checked_seed(seed),
        step_size,
        schedules,
        earlier,
    )
