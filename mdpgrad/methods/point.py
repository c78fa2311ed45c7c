"""What an update rule, a stopping rule or a recorder sees of a run."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from mdpgrad.backend.runs import along
from mdpgrad.backend.stacking import over_runs, stacked
from mdpgrad.backend.traces import jit_package_function
from mdpgrad.backend.tracing import pytree, static
from mdpgrad.backend.types import Numbers, PyTree
from mdpgrad.gradients.closed_form import objective_of
from mdpgrad.gradients.problem import Problem
from mdpgrad.model.checks import as_shaped
from mdpgrad.model.mdp import MDP
from mdpgrad.policies import Policy
from mdpgrad.values.average_values import values_class
from mdpgrad.values.softmax import from_probabilities

_SAMPLING_STREAM = 0x73616D70


class Values(NamedTuple):
    """What `Point.evaluate` returns, as `evaluate` would without entropy. `value` is μ·V."""

    v: Float[Array, " S"]
    q: Float[Array, "S A"]
    advantage: Float[Array, "S A"]
    value: Float[Array, ""]


@pytree
class Point:
    """One run at its current parameters. Fields that nothing reads are never computed.

    `v` includes the entropy bonus, `q` includes it from the next state on, and `advantage` is Q - τ log π - V.
    `visits` start from `mu`. `value` and `gap` are unregularised and under `mdp.start`. `entropy` is None where no
    run has a bonus. A `utility` changes only `objective`, `rounding` and the gradient.
    """

    step: Int[Array, ""]
    seed: Int[Array, ""]
    #: For a recorder or a stopping rule it is NaN if you gave none.
    step_size: Float[Array, ""]
    params: PyTree
    #: The method's state, before its step from here.
    state: PyTree
    objective: Float[Array, ""]
    #: Differences of `objective` below this may be rounding alone.
    rounding: Float[Array, ""]
    gradient: PyTree
    gradient_norm: Float[Array, ""]
    #: The gradient's largest absolute entry.
    gradient_max: Float[Array, ""]
    #: These four tables are 0 where an action is unavailable.
    pi: Float[Array, "S A"]
    log_pi: Float[Array, "S A"]
    q: Float[Array, "S A"]
    advantage: Float[Array, "S A"]
    v: Float[Array, " S"]
    visits: Float[Array, " S"]
    value: Float[Array, ""]
    gap: Float[Array, ""]
    barrier: Float[Array, ""]
    entropy: Float[Array, ""] | None
    mu: Float[Array, " S"]
    #: The model and the policy class as you gave them, with this run's discount.
    mdp: MDP
    policy: Policy
    _problem: Problem
    _factors: PyTree
    #: Whether `step_size` is the method's `default_step_size`, and not the user's.
    step_size_is_default: bool = static(default=False)

    @property
    def key(self) -> Array:
        """A random key for this run and step, independent of those for the start and the model."""
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), _SAMPLING_STREAM), self.step)

    @property
    def is_regularised(self) -> Array:
        """Whether λ or τ is above 0."""
        return (self.barrier > 0) | (False if self.entropy is None else self.entropy > 0)

    def objective_at(self, params: PyTree) -> Array:
        """The run's objective at other parameters. Each call is a linear solve."""
        return _objective_at(dataclasses.replace(self._problem, given=None), params)

    def evaluate(self, rewards: Numbers) -> Values:
        """This policy's values for another `[S, A]` table of rewards, from the factorisation that gave `v`."""
        rewards = jnp.asarray(as_shaped("rewards", rewards, self.pi.shape), self.pi.dtype)
        return _values_for(dataclasses.replace(self._problem, given=None), self._factors, self.pi, rewards)

    def scores_at(self, params: PyTree) -> Float[Array, "S A"]:
        """The policy class's logits or probabilities at other parameters."""
        return self.policy.scores(params, self.mdp.mask)

    def moved(self, direction: PyTree, length: Array) -> PyTree:
        """params + length · direction"""
        return along(self.params, direction, length)


@jit_package_function
def _objective_at(problem: Problem, params: PyTree) -> Array:
    """`jit` makes it one equation of a user's trace, whose constants then stay constants."""
    return objective_of(problem, params).objective()


@jit_package_function
def _values_for(problem: Problem, factors: PyTree, pi: Array, rewards: Array) -> Values:
    mask = problem.mdp.mask
    rewards = jnp.where(mask & ~problem.mdp.terminal[:, None], rewards, 0)
    mdp, policy = problem.mdp, from_probabilities(pi)
    values = values_class(mdp)(mdp, policy, None, problem.kernel, problem.start, factors=factors, rewards=rewards)
    q, advantage = (jnp.where(mask, x, 0) for x in (values.q, values.advantage))
    return Values(values.v, q, advantage, values.value)


def problem_of(point: Point) -> Problem:
    """For built-in methods: the model as the solver stores it, and the kernel."""
    return point._problem


def for_each_run[T](function: Callable[..., T], point: Point, *others: PyTree) -> T:
    """Apply a function of one run to a `point`, and to `others`, all of whose arrays may have a run axis."""
    runs, problem = point._problem.runs, point._problem.by_run()
    arrays, others = stacked((dataclasses.replace(point, mdp=None, policy=None, _problem=None), others), runs)  # type: ignore[arg-type]
    point = dataclasses.replace(arrays, mdp=problem.given_mdp, policy=problem.policy, _problem=problem)  # type: ignore[arg-type]
    return over_runs(function, point, *others)
