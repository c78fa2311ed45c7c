"""Functions of the step, given as `step_size`, `barrier` or `entropy`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mdpgrad.backend.compiling import is_outermost
from mdpgrad.backend.errors import InputError
from mdpgrad.backend.programs import Program
from mdpgrad.backend.stacking import over_runs, stacked
from mdpgrad.backend.traces import Traced, trace
from mdpgrad.backend.types import Numbers, PerRun

#: A schedule is tried at this many steps before the run. A bad value at any other step ends the run as NaN.
_TRIED_STEPS = 4096


def traced_schedules(steps: range, dtype: np.dtype, **keywords: Numbers) -> dict[str, Traced]:
    """Of the keywords that are functions. The regularisers count at the point after the last update too."""
    points = range(steps.start, steps.stop + 1)
    return {
        name: _traced(name, x, steps if name == "step_size" else points, dtype)
        for name, x in keywords.items()
        if callable(x)
    }


def _traced(name: str, schedule: Callable[[Array], Numbers], steps: range, dtype: np.dtype) -> Traced:
    def scalar(step: Array) -> Array:
        value = jnp.asarray(schedule(step), dtype)
        if value.ndim:
            raise InputError(f"the schedule for {name} must give a single number, got shape {value.shape}")
        return value

    try:
        traced = trace(scalar, np.zeros((), int))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        advice = "use jnp.sqrt for math.sqrt, jnp.where for if, and a JAX array for a list"
        raise InputError(f"the schedule for {name} must be a JAX function of the step; {advice}") from error
    if steps and is_outermost():
        tried = np.linspace(steps[0], steps[-1], _TRIED_STEPS).round().astype(int)
        values = np.asarray(_at_each(traced, tried))
        if (is_bad := ~((values >= 0) & (values < np.inf))).any():
            first = is_bad.argmax()
            raise InputError(f"{name} is {values[first]} at step {tried[first]}; it must be finite and at least 0")
    return traced


@Program
def _at_each(schedule: Traced, steps: Array) -> Array:
    return jax.vmap(schedule)(steps)


def value_at(schedule: Traced, step: Array, runs: tuple[int, ...]) -> PerRun:
    value = over_runs(schedule, stacked(step, step.shape))
    return jnp.broadcast_to(jnp.where((value >= 0) & (value < jnp.inf), value, jnp.nan), runs)
