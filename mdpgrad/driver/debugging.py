"""Running under `jax.debug_nans`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from mdpgrad.driver.run import Run


@jax.jit
def _check_results_for_nan(leaves: list) -> list:
    """`jax.debug_nans` raises if a result of a jitted function holds NaN."""
    return [jnp.copy(leaf) for leaf in leaves]


def allow_nan_step_taken[T](run: Run, call: Callable[[], T]) -> T:
    """Return `call()`, with `step_taken` exempt from `jax.debug_nans`. It is NaN where no step led to a point."""
    if not (jax.debug_nans.value and run.step_rule.reports_step):
        return call()
    with jax.debug_nans(False):
        result = call()
    leaves = jax.tree.leaves_with_path(result)
    _check_results_for_nan([x for path, x in leaves if jax.tree_util.keystr(path[-1:], simple=True) != "step_taken"])
    return result
