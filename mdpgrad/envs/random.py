"""Random models."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from mdpgrad.backend.compiling import Tuning
from mdpgrad.backend.errors import InputError
from mdpgrad.backend.programs import program
from mdpgrad.backend.shards import varying
from mdpgrad.backend.types import Numbers
from mdpgrad.model.checks import as_count
from mdpgrad.model.layouts import require_room
from mdpgrad.model.mdp import MDP


def garnet(key: Array | int, S: int, A: int, branching: int, *, gamma: Numbers, dtype: DTypeLike | None = None) -> MDP:
    """A random sparse model, drawn from a JAX key or an integer seed.

    Each state and action has `branching` distinct successors chosen uniformly, probabilities that are
    uniform on the simplex, and a reward that is uniform on [0, 1].
    """
    S, A, branching = as_count("S", S), as_count("A", A), as_count("branching", branching)
    if branching > S:
        raise InputError(f"branching is {branching}, but there are only {S} states to choose from")
    require_room(S, A, branching)
    key = jax.random.key(key) if isinstance(key, int | np.integer) else key
    if not isinstance(key, Array) or jnp.issubdtype(key.dtype, jnp.floating):
        raise InputError(f"key must be a JAX key or an integer, got {key!r}")
    return MDP.from_successors(*_draw(key, S, A, branching), gamma=gamma, dtype=dtype)


@program(n_static=3, tuning=Tuning(level=2))
def _draw(key: Array, S: int, A: int, branching: int) -> tuple[Array, Array, Array]:
    draws = jax.random.uniform(key, (2 * branching + 1, S, A))

    def add_successor(slot: Array, chosen: Array) -> Array:
        # Floyd's sampling without replacement: a repeat is swapped for the newest candidate.
        newest = S - branching + slot
        state = jnp.minimum((draws[slot] * (newest + 1).astype(draws.dtype)).astype(slot.dtype), newest)
        return chosen.at[slot].set(jnp.where((chosen == state[None]).any(0), newest, state))

    unset = jnp.full((branching, S, A), -1, jnp.int32)
    successors = lax.fori_loop(jnp.int32(0), jnp.int32(branching), add_successor, varying(unset))
    # Exponential variables, -log(1 - u), are uniform on the simplex once divided by their sum.
    weights = jnp.finfo(draws.dtype).eps - jnp.log1p(-draws[branching:-1])
    probabilities = weights / weights.sum(0, keepdims=True)
    return successors.transpose(1, 2, 0), probabilities.transpose(1, 2, 0), draws[-1]
