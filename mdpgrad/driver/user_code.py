"""Turning each function of a run into a pytree: by its fields if it is built in, and by its trace if not."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.tree_util import Partial

from mdpgrad.backend.traces import Traced, is_built_in, trace
from mdpgrad.backend.types import PyTree
from mdpgrad.driver.settings import starting_params
from mdpgrad.gradients.problem import Problem
from mdpgrad.methods import Point
from mdpgrad.policies import Direct, LogLinear, Policy, Softmax
from mdpgrad.policies.traced import as_it_is_now
from mdpgrad.values.average_values import values_class

#: Never run: `jit` only remembers the shapes of their results.
_call = jax.jit(lambda function, *arguments: function(*arguments))


@jax.jit
def _factors(problem: Problem) -> PyTree:
    mdp = problem.mdp
    return values_class(mdp).factors_like(mdp, problem.kernel)


class UserCode:
    """Traces for one run. A trace needs shapes, which are looked for only when there is one to make."""

    def __init__(self, problem: Problem, policy: Policy, init: PyTree, step_size_is_default: bool) -> None:
        self._policy, self._step_size_is_default, mdp = policy, step_size_is_default, problem.mdp
        self._start_arguments = (np.zeros((), int), problem.given_mdp)
        self.problem = problem
        #: Whose functions, such as `optax.adam`, need no trace.
        self.libraries: tuple[str, ...] = ("optax",)
        #: Gives the shapes of the method's state.
        self.state: Callable[[], PyTree] = tuple
        self.start = self.of(starting_params, (init, policy), lambda: self._start_arguments)
        now = self.in_dtype(policy) if is_built_in(policy) else as_it_is_now(policy, self.params, mdp.mask, mdp.rewards)
        self.problem = dataclasses.replace(problem, policy=now)

    @staticmethod
    def shapes(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        return function.result_types if isinstance(function, Traced) else _call.eval_shape(function, *arguments)

    @functools.cached_property
    def params(self) -> PyTree:
        return self.shapes(self.start, *self._start_arguments)

    @functools.cached_property
    def _point(self) -> Point:
        problem, mdp = self.problem, self.problem.given_mdp
        number, per_state, per_pair = (jax.ShapeDtypeStruct(mdp.mask.shape[:n], mdp.dtype) for n in range(3))
        fields: dict[str, PyTree] = {field.name: number for field in dataclasses.fields(Point)}
        fields |= dict.fromkeys(("step", "seed"), jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(int)))
        fields |= dict.fromkeys(("pi", "log_pi", "q", "advantage"), per_pair)
        fields |= dict.fromkeys(("v", "visits", "mu"), per_state)
        fields |= dict.fromkeys(("params", "gradient"), self.params)
        fields |= {"entropy": None if problem.entropy is None else number, "mdp": mdp, "policy": problem.policy}
        fields |= {"_problem": problem, "step_size_is_default": self._step_size_is_default}
        return Point(**fields | {"state": self.state(), "_factors": _factors.eval_shape(problem)})

    def in_dtype(self, tree: PyTree) -> PyTree:
        """With arrays of the model's dtype in place of Python's numbers."""
        return jax.tree.map(lambda x: np.asarray(x, self.problem.mdp.dtype) if np.isscalar(x) else x, tree)

    def of(self, function: Callable[..., PyTree], owner: PyTree, arguments: Callable[[], tuple]) -> Callable:
        """`function(owner, ...)`, for the arguments that `arguments()` gives the shapes of."""
        if not is_built_in(owner, self.libraries):
            return trace(functools.partial(function, owner), *arguments())
        return Partial(function, self.in_dtype(owner))

    def of_point(self, function: Callable[..., PyTree], owner: PyTree, *others: Callable[[], PyTree]) -> Callable:
        """`function(owner, point, ...)`. The user's code gets their own policy class as `point.policy`."""
        policy = self._policy
        # Built-in methods have closed forms for these classes, and so must see a subclass as it is.
        is_subclass = isinstance(policy, Softmax | Direct | LogLinear) and not is_built_in(policy)
        if is_built_in(owner, self.libraries) and not is_subclass:
            return self.of(function, owner, tuple)

        def on_own_policy(point: Point, *others: PyTree) -> PyTree:
            return function(owner, point if is_built_in(policy) else dataclasses.replace(point, policy=policy), *others)

        return trace(on_own_policy, self._point, *(shapes() for shapes in others))
