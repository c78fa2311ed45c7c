"""Absorbing states that pay nothing, which is how textbooks end an episode. With γ = 1 they count as its end."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from mdpgrad.backend.interrupts import only_if
from mdpgrad.backend.runs import with_ndim
from mdpgrad.backend.types import PerPair, PerRun
from mdpgrad.linear.kernel import Kernel
from mdpgrad.model.mdp import MDP


def _are_absorbing(mdp: MDP, needed: Array) -> Array:
    stays = ~mdp.storage.can_leave(needed.astype(mdp.dtype))
    return ((stays & (mdp.ending == 0) & (mdp.rewards == 0)) | ~mdp.mask).all(1)


def resting_states(mdp: MDP, entropy: PerRun | None, kernel: Kernel, runs: tuple[int, ...] = ()) -> Array | None:
    """`[S, 1, *runs]`, or None with a discount. A choice among several loops would earn entropy for ever."""
    if not kernel.undiscounted:
        return None
    mdp, ndim = lax.stop_gradient(mdp), 2 + len(runs)
    find = jax.vmap(_are_absorbing, (-1, None), -1) if mdp.rewards.ndim == 3 else _are_absorbing
    absorbing = only_if((mdp.gamma == 1).any(), lambda _, needed: find(mdp, needed), jnp.zeros_like(mdp.start, bool))
    rests = with_ndim(absorbing[:, None], ndim) & with_ndim(mdp.gamma == 1, len(runs))[None, None]
    if entropy is None:
        return rests
    return rests & (with_ndim(mdp.mask.sum(1, keepdims=True) == 1, ndim) | (entropy == 0)[None, None])


def going_on(pi: PerPair, rests: Array | None) -> PerPair:
    """`pi`, or anything else that weighs transitions, with zeros where the episode is over."""
    return pi if rests is None else jnp.where(rests, 0, pi)


def with_ends_at(mdp: MDP, rests: Array | None) -> MDP:
    """For finding routes. The rows of P can stay, since they lead to a value of 0."""
    return mdp if rests is None else dataclasses.replace(mdp, ending=jnp.where(rests, 1, mdp.ending))
