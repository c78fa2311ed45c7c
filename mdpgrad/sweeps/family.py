"""Building one model for each seed from a user's function."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax import Array

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.programs import Program
from mdpgrad.backend.tracing import to_device
from mdpgrad.backend.types import Criterion
from mdpgrad.driver.settings import model_key
from mdpgrad.linear.repacking import in_dense_storage
from mdpgrad.model.checks import is_concrete_and_not_finite
from mdpgrad.model.criterion import under
from mdpgrad.model.mdp import MDP


@Program
def _keys(seeds: Array) -> Array:
    return jax.vmap(model_key)(seeds) if seeds.ndim else model_key(seeds)


def _both_layouts(mdp: MDP, with_given: bool) -> tuple[MDP, MDP | None]:
    return in_dense_storage(mdp), mdp if with_given else None


_with_run_axis = jax.jit(jax.vmap(_both_layouts, (0, None), -1), static_argnums=1)


class Family:
    """The models of the seeds. They all have the first one's size, dtype and names."""

    def __init__(
        self, function: Callable[[Array], MDP], seeds: np.ndarray, criterion: Criterion = "discounted"
    ) -> None:
        self._function, self.seeds = lambda key: under(criterion, function(key)), seeds
        # Tracing any other function could freeze what it draws from NumPy, and no test can rule that out.
        self._is_compiled = isinstance(function, jax.stages.Wrapped)
        self.first = self._built(seeds[0])

    def _built(self, seed: np.integer) -> MDP:
        mdp = self._function(_keys(seed))
        if self._is_compiled and is_concrete_and_not_finite(mdp.gamma):
            with jax.disable_jit():  # so that the constructor names what is invalid
                return self._function(model_key(seed))
        return mdp

    def member(self, seed: np.integer) -> MDP:
        mdp, first = self._built(seed), self.first
        if (mdp.mask.shape, mdp.dtype, mdp.labels) != (first.mask.shape, first.dtype, first.labels):
            raise InputError(
                f"every seed's model must have one size, dtype and naming; seed {seed} gave {mdp}, not {first}"
            )
        return mdp

    def __iter__(self) -> Iterator[MDP]:
        return map(self.member, self.seeds)

    @functools.cached_property
    def are_alike(self) -> bool:
        """Whether the models' own arrays have the same shapes, so that they stack as they are."""
        return self._is_compiled or len({tuple(leaf.shape for leaf in jax.tree.leaves(mdp)) for mdp in self}) == 1

    def stacked(self, seeds: np.ndarray, with_given: bool) -> tuple[MDP, MDP | None]:
        """Along a trailing run axis: the models in dense storage and, if asked for, as they were given."""
        if self._is_compiled:
            both = _with_run_axis(jax.vmap(self._function)(_keys(seeds)), with_given)
            if not is_concrete_and_not_finite(both[0].gamma):
                return both
        distinct, position = np.unique(seeds, return_inverse=True)
        models = [_both_layouts(self.member(seed), with_given) for seed in distinct]
        return to_device(jax.tree.map(lambda *leaves: np.stack(leaves, -1)[..., position], *models))


class Listed(Family):
    """Models of one shape that are already built. A model's position stands in for its seed."""

    def __init__(self, models: list[MDP]) -> None:
        self._models, self.seeds, self._is_compiled, self.first = models, np.arange(len(models)), False, models[0]

    def _built(self, seed: np.integer) -> MDP:
        return self._models[seed]
