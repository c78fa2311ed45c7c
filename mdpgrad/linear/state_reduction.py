"""The long run of a small chain that barely mixes, or not at all, by state reduction (Grassmann, Taksar and Heyman).

A nearly deterministic policy can leave a loop with a chance of 1e-30. Then 1 - P(s|s) rounds to 0, and biases of 1e30
hide the differences within the loop. Here the chance of leaving a state is the sum of its moves to others, and the
differences h(s) - h(t) are found themselves, so nothing cancels that the rewards do not.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from mdpgrad.backend.runs import contract
from mdpgrad.backend.shards import varying
from mdpgrad.backend.tracing import pytree
from mdpgrad.backend.types import Matrix, PerPair, PerRun, PerState

#: Recurrent classes have one gain if theirs differ by less than eps to this power, relative to the rewards.
EQUAL_GAINS = 0.7


@pytree
class Settled:
    law: PerState
    gain: PerRun
    bias: PerState
    #: Σ_t P(t | s, a) (h(t) - h(s))
    drift: PerPair
    #: A bound on the error in the gain, and NaN if that differs between states.
    gain_error: PerRun
    #: About the steps in which the chain forgets its start, and the law's relative error in units of eps.
    mixing_time: PerRun
    law_condition: PerRun


class _Removal(NamedTuple):
    """Of a state k from the chain that is left. If none can be left any more, it changes nothing."""

    is_removed: Array
    #: With p the chance of leaving k: N[k, :]/p, N[:, k]/p and 1/p.
    onward: Array
    entering: Array
    stay: Array


def _removals(moves: Matrix) -> _Removal:
    """Each takes the state that is likeliest to be left, so that those at which the chain lingers come last."""
    states = jnp.arange(len(moves))

    def remove(moves: Matrix, _: None) -> tuple[Matrix, _Removal]:
        moves = jnp.where(states[:, None] == states[None], 0, moves)
        leaving = moves.sum(1)
        state = jnp.argmax(lax.stop_gradient(leaving))
        is_open = leaving[state] > jnp.finfo(moves.dtype).tiny ** 0.9  # room for biases as large as 1/p
        stay = jnp.where(is_open, 1 / jnp.where(is_open, leaving[state], 1), 0)
        removal = _Removal(is_open & (states == state), moves[state] * stay, moves[:, state] * stay, stay)
        detours = moves[:, state, None] * removal.onward[None]
        return jnp.where(removal.is_removed[:, None] | removal.is_removed[None], 0, moves + detours), removal

    return lax.scan(remove, varying(moves), length=len(moves) - 1)[1]


def _own(removal: _Removal, x: Array) -> Array:
    return jnp.where(removal.is_removed, x, 0).sum(-1, keepdims=True)


def by_state_reduction(table: Float[Array, "S A S"], pi: Array, rewards: Array, start: Array) -> Settled:
    """For one run. One state of each recurrent class is never removed, and is called its root."""
    removals, eps = _removals(contract("sat,sa->st", table, pi)), jnp.finfo(pi.dtype).eps
    is_root, n_states = ~removals.is_removed.any(0), len(pi)

    def passed_on(x: Array, shares: Array) -> Array:
        """Each state's entry as it is when the state is removed, having taken its shares of the earlier ones."""

        def pass_on(x: Array, step: tuple[_Removal, Array]) -> tuple[Array, None]:
            return x + step[1] * _own(step[0], x), None

        return lax.scan(pass_on, varying(x), (removals, shares))[0]

    def filled_in(x: Array, shares: Array) -> Array:
        """From the roots back: each removed state's entry, plus its shares of the later ones."""

        def fill_in(x: Array, step: tuple[_Removal, Array]) -> tuple[Array, None]:
            return x + jnp.where(step[0].is_removed, (step[1] * x).sum(), 0), None

        return lax.scan(fill_in, varying(x), (removals, shares), reverse=True)[0]

    def per_excursion(per_step: Array) -> Array:
        """What is collected from a step out of each state until the chain is back among those removed no earlier."""
        return passed_on(per_step, removals.entering)

    stay = contract("ks,k->s", removals.is_removed.astype(pi.dtype), removals.stay)
    steps = per_excursion(pi.sum(1))

    def class_means(per_step: Array) -> Array:
        return jnp.where(is_root, per_excursion(per_step) / steps, 0)

    law = filled_in(jnp.where(is_root, passed_on(start, removals.onward) / steps, 0), removals.entering)
    law /= (law * pi.sum(1)).sum()
    gain = (law * rewards).sum()
    until_left = stay * per_excursion(rewards - gain * pi.sum(1))
    at_roots = -class_means(filled_in(until_left, removals.onward))

    def add_state(above: Matrix, removal: _Removal) -> tuple[Matrix, None]:
        """h(k) - h(t) = what is collected until k is left + Σ_j onward(j) (h(j) - h(t))"""
        own = _own(removal, until_left) + contract("j,jt->t", removal.onward, above)
        is_row, is_column = removal.is_removed[:, None], removal.is_removed[None]
        return jnp.where(is_row, jnp.where(is_column, 0, own[None]), jnp.where(is_column, -own[:, None], above)), None

    above = lax.scan(add_state, varying(at_roots[:, None] - at_roots[None]), removals, reverse=True)[0]
    apart = jnp.max(abs(class_means(rewards) - gain), where=is_root, initial=0)
    size = class_means(abs(rewards)).max()
    error = jnp.where(apart <= eps**EQUAL_GAINS * size, apart + 4 * (n_states + pi.shape[1]) * eps * size, jnp.nan)
    errors = error, 1 + filled_in(stay * steps, removals.onward).max(), jnp.full_like(gain, n_states)
    bias, drift = contract("st,t->s", above, law), contract("sat,ts->sa", table, above)
    return Settled(law, gain, bias, drift, *lax.stop_gradient(errors))
