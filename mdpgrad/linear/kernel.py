"""What a kernel is, and the matrix that all of them solve with."""

import dataclasses
from abc import ABC, abstractmethod
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from mdpgrad.backend.interrupts import Switch
from mdpgrad.backend.runs import total, with_ndim
from mdpgrad.backend.tracing import pytree, static
from mdpgrad.backend.types import Matrix, PerPair, PerRun, PerState, PyTree
from mdpgrad.model.mdp import MDP
from mdpgrad.model.transitions import Transitions

#: Units of eps that cover the rounding of one Bellman backup.
BACKUP_ROUNDING = 4


@pytree
class Chain:
    """The discounted transitions of a policy, γ P_π. The system's matrix is M = I - γ P_π.

    Values are pulled back from the next state, and visits are pushed on to it.
    """

    storage: Transitions
    ending: PerPair
    gamma: PerRun
    pi: PerPair

    @classmethod
    def of(cls, mdp: MDP, pi: PerPair) -> "Chain":
        return cls(mdp.storage, with_ndim(mdp.ending, pi.ndim), with_ndim(mdp.gamma, pi.ndim - 2), pi)

    @property
    def discounted_policy(self) -> PerPair:
        return self.pi * jnp.expand_dims(self.gamma, (0, 1))

    def pull(self, v: PerState) -> PerState:
        """γ P_π v"""
        return total(self.discounted_policy * self.storage.expect(v), 1)

    def push(self, visits: PerState) -> PerState:
        """γ P_πᵀ visits"""
        return self.storage.inflow(self.discounted_policy * visits[:, None])

    def system_matrix(self) -> Matrix:
        identity = with_ndim(jnp.eye(len(self.pi), dtype=self.pi.dtype), self.pi.ndim)
        return identity - self.storage.matrix(self.discounted_policy)


@pytree
class Kernel(ABC):
    """A factorisation and a solve, for one run or with a trailing run axis. Neither is differentiated.

    Each kernel also states its error (`residual_units`, `backward_error`, `noise`) and its cost.
    """

    #: The others iterate, and give NaN if they fail.
    is_direct: ClassVar[bool] = True
    #: Where the factors of a direct kernel have their run axis.
    run_axis: ClassVar[int] = -1
    #: The largest residual that a solve leaves, in units of eps times the largest entry.
    residual_units: ClassVar[int] = BACKUP_ROUNDING

    #: Whether γ may be 1, which selects the criterion: see `criteria.criterion_of`.
    undiscounted: bool = static(default=False, kw_only=True)
    #: Whether each entry is accurate relative to itself, or only relative to the largest.
    by_entry: bool = static(default=True, kw_only=True)
    #: With which Ctrl-C ends the loops of a bare call.
    switch: Switch = dataclasses.field(default=None, kw_only=True)

    def in_norm(self) -> "Kernel":
        """For solves that need be accurate only relative to their largest entry."""
        return dataclasses.replace(self, by_entry=False)

    def backward_error(self, dtype: np.dtype) -> float:
        """The share of its terms by which a solve may miss each equation, beyond the rounding of that equation."""
        return 0.0

    def noise(self, terms: Array, largest: Array) -> Array:
        """How far a solve can move a sum with `terms` of this size, if its `largest` entry has that size."""
        return BACKUP_ROUNDING * jnp.finfo(terms.dtype).eps * terms

    def entries_per_run(self, storage: Transitions) -> int:
        """About how many numbers one run holds while it factors and solves. The default is for dense factors."""
        return 3 * storage.pair_shape[0] ** 2

    @abstractmethod
    def work(self, storage: Transitions) -> dict[str, float]:
        """What a factorisation and two solves do, as counts of things that have a price in `costs.NANOSECONDS`."""

    @abstractmethod
    def factor(self, chain: Chain) -> PyTree: ...

    @abstractmethod
    def solve(self, factors: PyTree, b: PerState, transposed: bool, guess: PerState | None) -> PerState: ...


class MatrixKernel(Kernel):
    """A kernel that needs only the dense matrix, and so can also finish what another has begun."""

    def factor(self, chain: Chain) -> PyTree:
        return self.factor_matrix(chain.system_matrix())

    @abstractmethod
    def factor_matrix(self, matrix: Matrix) -> PyTree: ...
