"""Where a policy settles: its stationary law, its gain and its bias.

For rewards r, the gain g and the bias h solve Poisson's equation, and d is the stationary law:

    g + h = r + P_π h,    d·h = 0,    d P_π = d,    g = d·r.

Whatever a row of P_π lacks of 1 counts as staying, which gives derivatives in free probabilities their meaning.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from mdpgrad.backend.runs import largest, total, with_ndim
from mdpgrad.backend.shards import varying
from mdpgrad.backend.types import PerPair, PerRun, PerState
from mdpgrad.linear.kernel import Chain, Kernel
from mdpgrad.linear.poisson import Poisson, stationary_law
from mdpgrad.linear.resolvent import Resolvent
from mdpgrad.linear.state_reduction import EQUAL_GAINS, Settled, by_state_reduction
from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import stored

#: State reduction takes S³ steps that wait for memory, and a full table.
MOST_REDUCED_STATES = 256
#: The resolvent's relative error is eps times the mixing time. Beyond eps to this power, state reduction takes over.
_LARGEST_ERROR = 0.6
#: As a power of eps, relative to the rewards' range.
_WIDEST_SPREAD = 0.4


def widest_spread(rewards: PerState, entropy: PerRun | float = 0) -> PerRun:
    """The most by which r + P_π h - h may differ between states, however large the bias and its rounding.

    A bias is about the rewards' range times the mixing time, and its error this spread times that. So a wider spread
    is no answer, whether the gains differ or the chain mixes too slowly to tell.
    """
    eps, extent = jnp.finfo(rewards.dtype).eps, largest(rewards) + largest(-rewards) + entropy
    return eps**EQUAL_GAINS * largest(abs(rewards)) + eps**_WIDEST_SPREAD * extent


class LongRun:
    """One factorisation, for any rewards. With several recurrent classes, the law is the one reached from `start`."""

    def __init__(self, mdp: MDP, pi: PerPair, kernel: Kernel, start: PerState) -> None:
        self._mdp, self._chain, self._kernel = mdp, Chain.of(mdp, pi), kernel
        self._start = jnp.broadcast_to(with_ndim(start, pi.ndim - 1), pi[:, 0].shape)
        self._resolvent = Resolvent.of(lax.stop_gradient(self._chain), kernel)
        is_small = mdp.n_states <= MOST_REDUCED_STATES and (
            mdp.storage.has_small_table or mdp.storage.table is not None
        )
        self._may_reduce = is_small and kernel.by_entry
        is_slow = self._resolvent.mixing_time > jnp.finfo(pi.dtype).eps ** (_LARGEST_ERROR - 1)
        self._reduces = is_slow.any() & self._may_reduce
        self._law = self._resolvent.stationary_law(lax.stop_gradient(self._start), ~self._reduces)

    def settled(self, rewards: PerState) -> Settled:
        if not self._may_reduce:
            return self._by_resolvent(rewards)
        # Without the checkpoint, reverse mode would fill S³ numbers even where the branch is not taken.
        branches = jax.checkpoint(self._by_reduction), self._by_resolvent
        return lax.cond(self._reduces, *(lambda x, branch=branch: varying(branch(x)) for branch in branches), rewards)

    def _by_reduction(self, rewards: PerState) -> Settled:
        table = stored(self._mdp.storage, rewards.dtype).densified().table
        each_run = jax.vmap(by_state_reduction, (-1 if table.ndim == 4 else None, -1, -1, -1), -1)
        return (by_state_reduction if rewards.ndim == 1 else each_run)(table, self._chain.pi, rewards, self._start)

    def _by_resolvent(self, rewards: PerState) -> Settled:
        chain, equation = self._chain, Poisson(self._chain, self._resolvent, self._law)
        (gain, bias), moving_law = equation.gain_and_bias(rewards), stationary_law(equation)
        drift, zero = chain.storage.expect(bias) - equation.row_sums * bias[:, None], jnp.zeros_like(gain)
        found = Settled(moving_law, gain, bias - total(moving_law * bias)[None], drift, zero, zero, zero)
        return dataclasses.replace(found, **self._errors(*lax.stop_gradient((found, rewards, chain.pi))))

    def _errors(self, found: Settled, rewards: PerState, pi: PerPair) -> dict[str, PerRun]:
        """For any h, every state's gain lies between the least and the greatest entry of r + P_π h - h."""
        eps, kernel, size = jnp.finfo(pi.dtype).eps, self._kernel, largest(abs(rewards))
        residual = largest(abs(rewards + total(pi * (found.drift - found.gain[None, None]), 1)))
        terms = self._mdp.storage.rounding_terms + pi.shape[1] + 4 * kernel.residual_units
        rounding = terms * eps * (largest(abs(found.bias)) + size)
        is_one_gain = residual <= jnp.minimum(eps**EQUAL_GAINS * size + 16 * rounding, widest_spread(rewards))
        times = dict.fromkeys(("mixing_time", "law_condition"), self._resolvent.mixing_time)
        return times | {"gain_error": jnp.where(is_one_gain, residual + rounding, jnp.nan)}
