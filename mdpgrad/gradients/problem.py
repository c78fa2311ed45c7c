"""What defines the objective, for one run or a trailing run axis."""

import dataclasses
from typing import cast

import jax
import numpy as np

from mdpgrad.backend.errors import InputError, SolveError
from mdpgrad.backend.programs import Program
from mdpgrad.backend.runs import with_ndim
from mdpgrad.backend.stacking import Stacked, over_runs, stacked
from mdpgrad.backend.traces import Traced
from mdpgrad.backend.tracing import is_traced, pytree
from mdpgrad.backend.types import Numbers, PerPair, PerRun, PerState, PyTree
from mdpgrad.gradients.utility import Utility, traced_utility
from mdpgrad.linear.kernel import Kernel
from mdpgrad.model.checks import SEVERAL, Checks, is_concrete_and_not_finite
from mdpgrad.model.mdp import MDP, check_cancellation, poisoned, start_distribution
from mdpgrad.model.transitions import Transitions
from mdpgrad.policies import Policy
from mdpgrad.policies.traced import TracedPolicy, as_it_is_now
from mdpgrad.values.arguments import entropy_weight, not_finite
from mdpgrad.values.average_values import values_class
from mdpgrad.values.softmax import ActionProbabilities, from_logits, from_probabilities

NO_UTILITY = (
    "the utility or its gradient is not finite; an occupancy may be 0, so write -x log x as "
    "jax.scipy.special.entr(x), and keep the probabilities of Direct above 0"
)


@pytree
class Problem:
    """Everything that defines L except the parameters.

    In a batch, the discount or else the whole model has a run axis, as λ and τ do. The leaves of the policy class
    and of μ that have one are `Stacked`.
    """

    mdp: MDP
    policy: Policy | TracedPolicy
    #: None where it is the model's `start`.
    mu: PerState | None
    barrier: PerRun
    entropy: PerRun | None
    kernel: Kernel
    #: The user's own transitions, where `mdp` holds them in a layout that is faster to solve with.
    given: Transitions | None = None
    #: What takes the place of μ·V.
    utility: Traced | None = None

    @property
    def runs(self) -> tuple[int, ...]:
        return self.barrier.shape

    @property
    def start(self) -> PerState:
        mu = self.mu.array if isinstance(self.mu, Stacked) else self.mu
        return with_ndim(self.mdp.start if mu is None else mu, 1 + len(self.runs))

    @property
    def given_mdp(self) -> MDP:
        return self.mdp if self.given is None else dataclasses.replace(self.mdp, storage=self.given)

    def by_run(self) -> "Problem":
        """For `over_runs`: with every leaf that has a run axis marked as `Stacked`."""
        runs, mdp, given = self.runs, self.mdp, self.given
        if mdp.rewards.ndim == 3:
            mdp, given = stacked((mdp, given), runs)
        else:
            mdp = dataclasses.replace(mdp, gamma=stacked(mdp.gamma, runs))
        barrier, entropy = stacked((self.barrier, self.entropy), runs)
        return dataclasses.replace(self, mdp=mdp, given=given, barrier=barrier, entropy=entropy)

    def _apply_policy(self, name: str, params: PyTree) -> PyTree:
        arguments = (self.policy, stacked(params, self.runs), self.by_run().mdp.mask)
        return over_runs(lambda policy, params, mask: getattr(policy, name)(params, mask), *arguments)

    def scores(self, params: PyTree) -> PerPair:
        return self._apply_policy("scores", params)

    def probabilities(self, scores: PerPair) -> ActionProbabilities:
        return from_logits(scores, self.mdp.mask) if self.policy.has_logits else from_probabilities(scores)

    def project(self, params: PyTree) -> PyTree:
        return self._apply_policy("project", params)


def check_policy(policy: Policy) -> None:
    if not isinstance(policy, Policy):
        hint = SEVERAL * isinstance(policy, list | dict)
        raise InputError(f"policy must be a policy class such as mdpgrad.policies.Softmax(), got {policy!r}{hint}")
    if jax.tree_util.all_leaves([policy]):
        raise InputError(f"{type(policy).__name__} is not a pytree; decorate the class with @mdpgrad.policies.pytree")
    if type(policy).probabilities is not Policy.probabilities:
        raise InputError(
            f"{type(policy).__name__} overrides probabilities, which only reports the policy; "
            "subclass mg.policies.Proportional, and return them from weights"
        )


def checked_problem(
    checks: Checks,
    mdp: MDP,
    policy: Policy,
    mu: Numbers,
    barrier: Numbers,
    entropy: Numbers,
    kernel: Kernel,
    utility: Utility | None = None,
) -> Problem:
    """One run's problem from a user's keywords. If a traced check failed, L and its gradient are NaN."""
    check_policy(policy)
    policy.check_model(mdp)
    check_cancellation(checks, mdp, kernel.by_entry)
    mu, entropy = start_distribution(checks, mdp, mu), entropy_weight(checks, mdp, entropy)
    barrier = checks.weight("barrier", barrier, mdp.dtype)
    has_entropy = entropy is not None and (is_traced(entropy) or bool(entropy > 0))
    traced = None if utility is None else traced_utility(utility, mdp, has_entropy)
    # A utility of the policy alone would not notice a model of NaN.
    barrier = barrier if utility is None else checks.poison(barrier)
    return Problem(poisoned(checks, mdp), policy, mu, barrier, entropy, kernel, utility=traced)


def at_params(problem: Problem, params: PyTree) -> tuple[PyTree, Problem]:
    """A user's parameters, checked, and the problem with their policy class as it is now."""
    mdp, given = problem.mdp, cast(Policy, problem.policy)
    params = given.checked("params", params, mdp)
    policy = as_it_is_now(given, params, mdp.mask, mdp.rewards)
    return params, problem if policy is given else dataclasses.replace(problem, policy=policy)


def require_finite(name: str, params: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        leaf = np.asarray(leaf)
        rule = "parameters must be finite (to forbid an action, use the model's mask)"
        Checks().entries(name + jax.tree_util.keystr(path), leaf, np.isfinite(leaf), rule)


def _explain_logits(logits: np.ndarray, mdp: MDP) -> None:
    for is_bad, cause in (
        (~(logits < np.inf), "is not a number; a weight must be finite and at least 0, and a state needs one above 0"),
        (logits == -np.inf, "is 0, where a barrier is infinite and derivatives are known only if its own slope is 0"),
    ):
        if (places := np.argwhere(is_bad & np.asarray(mdp.mask))).size:
            raise SolveError(f"the policy at {mdp.labels.place(places[0].tolist())} {cause}")


@Program
def _gain(params: PyTree, problem: Problem) -> tuple[PerRun, PerPair]:
    """With the policy's probabilities."""
    mdp, policy = problem.mdp, problem.probabilities(problem.scores(params))
    return values_class(mdp)(mdp, policy, problem.entropy, problem.kernel, problem.start).value, policy.pi


def explain_failure(params: PyTree, problem: Problem) -> None:
    """Raise if the parameters are why L or its gradient is not finite."""
    require_finite("params", params)
    if problem.policy.has_logits:
        _explain_logits(np.asarray(problem.scores(params)), problem.mdp)
    if not problem.mdp.has_episodes and is_concrete_and_not_finite((found := _gain(params, problem))[0]):
        raise not_finite(problem.mdp, problem.entropy, found[1])
    if problem.utility is not None and problem.mdp.occupancy_per_visit > 0:
        raise SolveError(NO_UTILITY)
    if not problem.policy.has_logits and (problem.barrier > 0 or (problem.entropy or 0) > 0):
        checks, pi = Checks(problem.mdp.labels), np.asarray(problem.scores(params))
        rule = "a regulariser is infinitely steep there, so keep probabilities above 0 or use a softmax class"
        try:
            checks.entries("the policy", pi, (pi > 0) | ~np.asarray(problem.mdp.mask), rule)
        except InputError as error:
            raise SolveError(str(error)) from None
