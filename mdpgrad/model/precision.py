"""Conversion of a float32 model to float64."""

import dataclasses

import jax
import numpy as np

from mdpgrad.backend.tracing import namespace, without_derivatives
from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import divided_by, stored


def promote_leaves[T](tree: T) -> T:
    """Return `tree` with its float32 arrays as float64."""
    xp = namespace(tree)
    return jax.tree.map(lambda x: xp.asarray(x, np.float64) if x.dtype == np.float32 else x, tree)


def promote_model(mdp: MDP) -> MDP:
    """Return `mdp` in float64, with each distribution renormalised in that precision. An operator is tabulated."""
    mdp = promote_leaves(dataclasses.replace(mdp, storage=stored(mdp.storage, mdp.dtype)))
    storage = stored(mdp.storage, mdp.dtype)
    row_sums = storage.pair_sums(storage.probabilities()) + mdp.ending
    row_sums, start_sum = without_derivatives((namespace(mdp).where(mdp.mask, row_sums, 1), mdp.start.sum()))
    return dataclasses.replace(
        mdp, storage=divided_by(storage, row_sums), ending=mdp.ending / row_sums, start=mdp.start / start_sum
    )
