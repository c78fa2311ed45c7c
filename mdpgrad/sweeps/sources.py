"""Where a batch gets its model and its kernels: one model for all runs, or a family of them."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from mdpgrad.backend import machine
from mdpgrad.backend.types import Criterion, Numbers, PyTree, Solver
from mdpgrad.linear import choice, repacking
from mdpgrad.linear.criteria import may_need_ends
from mdpgrad.linear.kernel import Kernel
from mdpgrad.linear.kernels.elimination import Elimination
from mdpgrad.linear.shared_pattern import SharedPattern
from mdpgrad.model.checks import Checks
from mdpgrad.model.criterion import under
from mdpgrad.model.mdp import MDP, check_cancellation
from mdpgrad.sweeps.family import Family, Listed

_FULL_BATCH = 32
#: A GPU would idle on one model, and so stacks dense copies of models with up to this many states.
_STACKED_ON_GPU = 256
ModelSource = MDP | Callable[[Array], MDP]


class Prepared(NamedTuple):
    #: The user's model, and the same in the layout that the kernels are for.
    given: MDP
    mdp: MDP
    kernel: Kernel
    #: The kernel for optimal solutions, which are found one at a time.
    single_kernel: Kernel

    def with_discount(self, gamma: Numbers) -> "Prepared":
        mdp = dataclasses.replace(self.mdp, gamma=np.asarray(gamma, self.mdp.dtype))  # type: ignore[arg-type]
        kernels = (dataclasses.replace(x, undiscounted=may_need_ends(mdp)) for x in (self.kernel, self.single_kernel))
        return Prepared(self.given, mdp, *kernels)


def _prepared(given: MDP, mdp: MDP, solver: Solver, batched: bool, planned: bool = True) -> Prepared:
    choose = functools.partial(choice.choose_kernel, mdp, solver, planned=planned)
    single = choice.quickest_to_build(mdp, choose(transposes=False))
    return Prepared(given, mdp, choose(repeated=True, batched=batched), single)


def in_dense_form(mdp: MDP, solver: Solver, batched: bool) -> Prepared:
    """With kernels that serve every model of its size."""
    return _prepared(mdp, repacking.in_dense_storage(mdp), solver, batched, planned=False)


class SharedModel:
    is_shared = are_alike = True
    #: Whether one batch can hold runs of different seeds.
    mixes_seeds = True

    def __init__(self, mdp: MDP, solver: Solver, criterion: Criterion = "discounted") -> None:
        mdp = under(criterion, mdp)
        self.first, self.typical = mdp, functools.partial(_prepared, mdp, repacking.in_cheapest_storage(mdp), solver)

    def __iter__(self) -> Iterator[MDP]:
        return iter([self.first])

    def alone(self, seed: np.integer, batched: bool) -> Prepared:
        return self.typical(batched)

    def stacked(self, seeds: np.ndarray, batched: bool, with_given: bool) -> Prepared:
        return self.typical(batched)


class ModelFamily:
    """Small models are stacked along the run axis. A larger one gets batches of its own."""

    is_shared = False

    def __init__(self, family: Family, solver: Solver) -> None:
        self._family, self._solver = family, solver
        self.first = self._family.first
        for mdp in () if self.first.storage.is_stored or solver == "iterative" else family:
            check_cancellation(Checks(), mdp, is_componentwise=True)
        self.mixes_seeds = self.first.n_states <= (
            _STACKED_ON_GPU if machine.on_accelerator() else repacking.BATCHED_DENSE_LIMIT
        )
        # Beyond the dense limit, a plan is worth a compilation for each seed.
        self._plans_each = self.first.n_states > choice.DIRECT_LIMIT
        self._repacked = repacking.in_cheapest_storage(self.first)
        self._unplanned = functools.cache(
            functools.partial(_prepared, self.first, self._repacked, solver, planned=False)
        )
        self.typical = functools.cache(self._typical)

    def __iter__(self) -> Iterator[MDP]:
        return iter(self._family)

    def _repack(self, mdp: MDP) -> MDP:
        """Looking at every seed's zeros is slow, so it is done only if it paid for the first."""
        return mdp if self._repacked is self.first else repacking.in_cheapest_storage(mdp)

    @functools.cached_property
    def _pattern(self) -> SharedPattern | None:
        return SharedPattern.of(self._repacked, map(self._repack, self._family))

    @property
    def are_alike(self) -> bool:
        return self._family.are_alike

    def _typical(self, batched: bool) -> Prepared:
        """For sizing batches. A shared plan fits no model until `alone` adapts it."""
        if self.mixes_seeds:
            # Iteration pays only where the runs share one table, and only there can it fall back on LU.
            solver: Solver = "direct" if self._solver == "auto" else self._solver
            return in_dense_form(self.first, solver, batched)
        if self._plans_each:
            return _prepared(self.first, self._repacked, self._solver, batched)
        if self._pattern is None:
            return self._unplanned(batched)
        pairs = zip(
            _prepared(self.first, self._pattern.cover, self._solver, batched)[2:],
            self._unplanned(batched)[2:],
            strict=True,
        )
        return Prepared(
            self.first, self._repacked, *(new if isinstance(new, Elimination) else old for new, old in pairs)
        )

    def stacked(self, seeds: np.ndarray, batched: bool, with_given: bool) -> Prepared:
        mdp, given = self._family.stacked(seeds, with_given)
        return self.typical(batched)._replace(given=given or mdp, mdp=mdp)

    def alone(self, seed: np.integer, batched: bool) -> Prepared:
        """One seed's model, without a run axis."""
        given = self._family.member(seed)
        mdp = (repacking.in_dense_storage if self.mixes_seeds else self._repack)(given)
        if self._plans_each:
            return _prepared(given, mdp, self._solver, batched)
        _, _, *kernels = self.typical(batched)
        if not self.mixes_seeds and self._pattern and any(isinstance(kernel, Elimination) for kernel in kernels):
            kernels = self._pattern.adapted(kernels, mdp) or list(self._unplanned(batched)[2:])
        return Prepared(given, mdp, *kernels)


Models = SharedModel | ModelFamily


def signature(tree: PyTree) -> Hashable:
    """What `jit` tells programs apart by."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def models_of(
    sources: list[ModelSource], seeds: np.ndarray, solver: Solver, criterion: Criterion, runs_each: int
) -> Callable[[ModelSource], tuple[Models, int | None]]:
    """From a source to its models, and its position among them unless the seed decides that."""

    def kind(source: ModelSource) -> Hashable:
        # A model with runs enough to fill batches of its own is faster there.
        is_small = (
            isinstance(source, MDP) and source.rewards.ndim == 2 and source.n_states <= repacking.BATCHED_DENSE_LIMIT
        )
        return signature(source) if is_small and sources[1:] and runs_each < _FULL_BATCH else id(source)

    alike: dict[Hashable, dict[int, PyTree]] = {}
    for source in sources:
        alike.setdefault(kind(source), {})[id(source)] = source

    @functools.cache
    def of_kind(kind: Hashable) -> Models:
        first, *others = alike[kind].values()
        if others:
            return ModelFamily(Listed([under(criterion, x) for x in (first, *others)]), solver)
        return (
            ModelFamily(Family(first, seeds, criterion), solver)
            if callable(first)
            else SharedModel(first, solver, criterion)
        )

    places = {key: (kind, i if len(each) > 1 else None) for kind, each in alike.items() for i, key in enumerate(each)}
    return lambda source: (of_kind(places[id(source)][0]), places[id(source)][1])
