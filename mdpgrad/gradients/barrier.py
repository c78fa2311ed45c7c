"""The log barrier, and the test at the heart of its guarantee."""

import jax.numpy as jnp
from jax import Array

from mdpgrad.backend.runs import keep, largest, total
from mdpgrad.backend.types import PerPair, PerRun
from mdpgrad.model.mdp import MDP


def mean_divergence(uniform: PerPair, log_pi: PerPair) -> PerRun:
    """The mean over states of KL(uniform ‖ π). `log_pi` must be finite where an action is unavailable."""
    log_uniform = keep(jnp.log(largest(uniform, 1)))[:, None]
    return total(total(uniform * (log_uniform - log_pi), 1)) / len(uniform)


def most_actions(mdp: MDP) -> Array:
    """The A of the theorems: the most actions that any state has."""
    return mdp.mask.sum(1).max().astype(mdp.dtype)


def certificate_threshold(mdp: MDP, barrier: Array) -> Array:
    """λ/(2 S A)"""
    return barrier / (2 * mdp.n_states * most_actions(mdp))
