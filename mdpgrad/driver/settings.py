"""The keywords that `optimize` and `sweep` share."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

import jax
import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.traces import is_built_in
from mdpgrad.backend.tracing import is_traced, pytree
from mdpgrad.backend.types import AnyArray, Numbers, PyTree
from mdpgrad.driver.recording import RECORDED, Even, Logarithmic, Recording
from mdpgrad.driver.result import History
from mdpgrad.driver.stopping import GapBelow, GradientBelow
from mdpgrad.driver.vary import Vary
from mdpgrad.gradients.problem import check_policy, require_finite
from mdpgrad.methods import GradientAscent, Method, Point
from mdpgrad.model.checks import SEVERAL, Checks, as_array, as_count, as_shaped
from mdpgrad.model.mdp import MDP
from mdpgrad.policies import Policy

Rule = Callable[[Point], Numbers]
Stop = Rule | Sequence[Rule] | None
RecordEvery = int | Literal["log"] | None

#: The names that a sweep's results already use.
RESULT_NAMES = {
    *RECORDED,
    "step",
    "step_taken",
    "params",
    "status",
    "stopped",
    "stopped_at",
    "cost",
    "state",
    "action",
    "feature",
}
_TAKEN = RESULT_NAMES | {"model", "algorithm", "seed", "gamma", "barrier", "entropy", "step_size"}

DEFAULT_METHOD = GradientAscent()
#: Large, because folding in a small number gives one of the keys that `jax.random.split` does.
_MODEL_STREAM = 0x6D6F646C


def refuse_varied(
    keywords: Mapping[str, object], reason: str = "mg.vary is for sweep, and optimize is one run"
) -> None:
    for name, value in keywords.items():
        if isinstance(value, Vary):
            raise InputError(f"{name} cannot vary: {reason}")


def checked_recording(steps: int, record_every: RecordEvery) -> Recording:
    refuse_varied({"steps": steps, "record_every": record_every}, "all runs of a sweep share their recorded steps")
    steps = as_count("steps", steps, minimum=0)
    if not isinstance(record_every, str):
        return Even.of(steps, None if record_every is None else as_count("record_every", record_every))
    if record_every != "log":
        raise InputError(f'record_every must be an integer or "log", got {record_every!r}')
    return Logarithmic(steps)


def checked_policy(method: Method, policy: Policy | None, barrier: Numbers, entropy: Numbers) -> Policy:
    """The policy class, or an error if the method cannot serve it or a regulariser."""
    if not isinstance(method, Method):
        hint = SEVERAL * isinstance(method, list | dict)
        raise InputError(f"method must be a method such as methods.GradientAscent(), got {method!r}{hint}")
    policy = method.default_policy() if policy is None else policy
    check_policy(policy)
    weights = {"barrier": barrier, "entropy": entropy}
    method.check(policy, {name for name, x in weights.items() if is_traced(x) or as_array(name, x).any()})
    return policy


def class_names(policy: Policy | None, method: Method) -> tuple[str, str]:
    return type(method.default_policy() if policy is None else policy).__name__, type(method).__name__


def _checked_rule(name: str, rule: object) -> Rule:
    if not callable(rule) or isinstance(rule, type):
        raise InputError(f"{name} takes functions of a run's Point, got {rule!r}")
    if isinstance(rule, GradientBelow | GapBelow):
        tolerance = Checks().weight("tolerance", rule.tolerance, jax.dtypes.canonicalize_dtype(float))
        return dataclasses.replace(rule, tolerance=tolerance) if is_built_in(rule) else rule
    return rule


def checked_stop(stop: Stop) -> list[Rule]:
    rules = [] if stop is None else stop if isinstance(stop, list | tuple) else [stop]
    return [_checked_rule("stop", rule) for rule in rules]


def reject_shadowed_names(names: Iterable[str]) -> None:
    """Raise if an attribute of `History` would shadow the record of one of these `names`."""
    for name in names:
        if hasattr(History({}), name):
            raise InputError(f"cannot record the name {name!r}: the results have an attribute of that name; rename it")


def checked_record(record: Mapping[str, Rule] | None) -> dict[str, Rule]:
    refuse_varied({"record": record}, "all runs of a sweep share their records")
    if not isinstance(record, Mapping | None):
        raise InputError("record must be a dict from names to functions of a run's Point")
    for name in record or {}:
        if not isinstance(name, str) or not name.isidentifier() or name in _TAKEN or name.startswith("params_"):
            raise InputError(f"record cannot use the name {name!r}: it must be an identifier that is not taken")
    reject_shadowed_names(record or ())
    return {name: _checked_rule("record", function) for name, function in (record or {}).items()}


def checked_step_size(checks: Checks, step_size: Numbers, dtype: np.dtype) -> AnyArray:
    checked = as_shaped("step_size", step_size, ()).astype(dtype)
    checks.entries("step_size", checked, (checked > 0) & (checked < np.inf), "it must be finite and above 0")
    return checked


def checked_seed(seed: Numbers) -> AnyArray:
    array = as_array("seed", seed)
    if array.dtype.kind not in "iu" or array.ndim:
        raise InputError(f"seed must be an integer, got {seed!r}{SEVERAL * bool(array.ndim)}")
    return array.astype(jax.dtypes.canonicalize_dtype(np.int64))


def model_key(seed: Numbers) -> jax.Array:
    """The key from which `sweep` draws a seed's model. It is independent of the policy's key.

    Examples:
        >>> import mdpgrad as mg
        >>> mg.envs.garnet(mg.model_key(3), 5, 2, 2, gamma=0.9)
        MDP(5 states, 2 actions, sparse, gamma=0.9, float64)
    """
    return jax.random.fold_in(jax.random.key(checked_seed(seed)), _MODEL_STREAM)


@pytree
class _Uniform:
    """The start "uniform", which each run takes from its own model's mask."""


def _is_function(init: PyTree) -> bool:
    return callable(init) and jax.tree_util.all_leaves([init])  # a network can be callable parameters


def checked_init(init: PyTree, policy: Policy, mdp: MDP) -> PyTree:
    """The starting parameters, or what `starting_params` makes them from for each run."""
    if init is None or _is_function(init):
        return init
    if isinstance(init, str):
        if init != "uniform":
            raise InputError(f'init must be parameters, a function, "uniform" or None, got {init!r}')
        return _Uniform()
    params = policy.checked("init", init, mdp)
    if not is_traced(params):
        require_finite("init", params)
    return params


def starting_params(init_and_policy: tuple[PyTree, Policy], seed: jax.Array, mdp: MDP) -> PyTree:
    """One run's parameters at step 0, from what `checked_init` gave."""
    init, policy = init_and_policy
    if _is_function(init):
        return policy.checked("the result of init", init(jax.random.key(seed), mdp), mdp)
    if isinstance(init, _Uniform):
        return policy.uniform(mdp)
    return policy.init(jax.random.key(seed), mdp) if init is None else init
