"""The handling that the solving functions share before and after their compiled part."""

import dataclasses
from collections.abc import Callable
from typing import Any

from mdpgrad.backend.errors import SolveError
from mdpgrad.backend.interrupts import interruptibly
from mdpgrad.backend.types import AnyArray, Numbers, PyTree, Solver
from mdpgrad.linear.choice import with_kernel
from mdpgrad.linear.kernel import Kernel
from mdpgrad.model.checks import Checks, as_shaped, is_concrete_and_not_finite
from mdpgrad.model.mdp import MDP, check_cancellation
from mdpgrad.values.dead_ends import Endings
from mdpgrad.values.unequal_gains import unequal_gains

_NOT_FINITE = (
    "the result is not finite: the values overflow, the model holds NaN, or the iterative solver did not "
    'converge; rescale the rewards, lower gamma or pass solver="direct"'
)


def entropy_weight(checks: Checks, mdp: MDP, entropy: Numbers) -> Any:
    """τ, or None for a plain zero, so that no logarithm is computed for it."""
    if entropy is None or (isinstance(entropy, int | float) and entropy == 0):
        return None
    return checks.weight("entropy", entropy, mdp.dtype)


def validate_accuracy(checks: Checks, mdp: MDP, solver: Solver, tol: Numbers) -> Any:
    """Require that `mdp` supports the accuracy that `solver` and `tol` request, and return `tol` as an array."""
    check_cancellation(checks, mdp, tol is None and solver != "iterative")
    if tol is None:
        return None
    tol = as_shaped("tol", tol, ()).astype(mdp.dtype)
    checks.entries("tol", tol, tol > 0, "it must be above 0")
    return tol


def solving[T](call: Callable[[Kernel], T], mdp: MDP, solver: Solver, is_long: bool = False, **options: Any) -> T:
    """`call` with the kernel for `mdp`. The `options` are those of `choose_kernel`.

    Ctrl-C can end it if the kernel iterates or the work `is_long`. That costs 10 µs.
    """

    def with_switch(kernel: Kernel) -> T:
        if kernel.is_direct and not is_long:
            return call(kernel)
        return interruptibly(lambda switch: call(dataclasses.replace(kernel, switch=switch)))

    return with_kernel(with_switch, mdp, solver, **options)


def not_finite(mdp: MDP | None, entropy: Numbers = None, pi: AnyArray | None = None) -> SolveError:
    """The likely cause, for the policy `pi` or else for the optimum."""
    if mdp is None or mdp.gamma != 1:
        return SolveError(_NOT_FINITE)
    if not mdp.has_episodes:
        return unequal_gains(mdp, pi, entropy) or SolveError(_NOT_FINITE.replace("lower gamma ", ""))
    return Endings(mdp, float(entropy or 0)).endless()


def failed_later(mdp: MDP, advice: str) -> SolveError:
    """For a run that began with finite values."""
    if mdp.has_episodes:
        return SolveError(f"the run diverged; {advice}")
    split = "its policy split the states into classes that differ in average reward and all but never leave"
    return SolveError(f"the run diverged, or {split}; {advice}. A discount avoids the second")


def finite_or_raise[T](
    result: T,
    witness: PyTree,
    mdp: MDP | None = None,
    diagnose: Callable[[], object] = lambda: None,
    entropy: Numbers = None,
) -> T:
    """A bare call raises where a traced one gives NaN. `diagnose` may raise an error with the cause."""
    if is_concrete_and_not_finite(witness):
        diagnose()
        raise not_finite(mdp, entropy)
    return result
