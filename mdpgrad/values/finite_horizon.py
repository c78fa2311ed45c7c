"""Backward induction over a finite horizon."""

import jax.numpy as jnp
from jax import Array, lax

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.interrupts import Switch, scan_backward
from mdpgrad.backend.memory import require_memory
from mdpgrad.backend.programs import program
from mdpgrad.backend.runs import total
from mdpgrad.backend.types import PerPair, PerState
from mdpgrad.model.checks import as_count
from mdpgrad.model.mdp import MDP
from mdpgrad.values.formulas import BACKUP_ROUNDING, backup, edge_of_entropy, rounding_of_sum, with_bonus
from mdpgrad.values.greedy import greedy
from mdpgrad.values.implicit import Tables, among_ties, with_slope_at_zero
from mdpgrad.values.softmax import centred, from_probabilities
from mdpgrad.values.solution import Solution, solution_of, tables
from mdpgrad.values.ties import tied_actions


def checked_horizon(mdp: MDP, horizon: int) -> int:
    if not mdp.has_episodes:
        raise InputError('criterion="average" is for a process that goes on for ever, so it takes no horizon')
    horizon = as_count("horizon", horizon)
    size = 5 * horizon * mdp.n_states * mdp.n_actions * mdp.dtype.itemsize
    require_memory(size, f"the tables for a horizon of {horizon}", "shorten it, or leave it out")
    return horizon


def _with_the_end(values: Array) -> Array:
    return jnp.concatenate([values, jnp.zeros_like(values[:1])])


def _accumulated_rounding(mdp: MDP, terms: int | Array, values: Array) -> Array:
    """Σ_t u · (‖V_t‖∞ + ‖r‖∞), for u the relative rounding of a backup of so many `terms`. No step magnifies it."""
    per_step = abs(values).max(1) + jnp.max(abs(mdp.rewards), where=mdp.mask, initial=0)
    rounding = BACKUP_ROUNDING * jnp.finfo(mdp.dtype).eps + rounding_of_sum(terms, mdp.dtype)
    return lax.stop_gradient(rounding * per_step.sum())


def _entropy_of_ties(optimal: Tables, mdp: MDP) -> Tables:
    """For each time, the most entropy that an optimal policy can collect from then on."""

    def earlier(entropy: PerState, later: Tables) -> tuple[PerState, Tables]:
        v, q = later
        model = among_ties(mdp, tied_actions(mdp, v, jnp.where(mdp.mask, q, 0), None))
        q = backup(model, entropy)
        entropy = greedy(model, q, jnp.ones_like(mdp.gamma)).v
        return entropy, (entropy, jnp.where(mdp.mask, q, 0))

    v, q = optimal
    return lax.scan(earlier, jnp.zeros_like(mdp.start), (_with_the_end(v)[1:], q), reverse=True)[1]


@program(n_static=1)
def solve_backward(mdp: MDP, entropy: Array | None, tolerance: Array, switch: Switch, horizon: int) -> Solution:
    """V_t = max_a (r + γ P V_{t+1}) from V_H = 0, or the soft maximum."""

    def earlier(v: PerState) -> tuple[PerState, tuple[PerState, dict[str, Array]]]:
        q = backup(mdp, v)
        best = greedy(mdp, q, entropy)
        return best.v, (best.v, tables(mdp, q, best, entropy is not None))

    v, fields = scan_backward(switch, earlier, jnp.zeros_like(mdp.start), horizon)
    if entropy is not None:
        v, fields["q"] = with_slope_at_zero(_entropy_of_ties, (v, fields["q"]), entropy, mdp)
    bound = _accumulated_rounding(mdp, mdp.storage.rounding_terms, v)
    return solution_of(mdp, _with_the_end(v), fields, bound, tolerance)


def evaluate_backward(mdp: MDP, policies: Array, mu: PerState, entropy: Array | None) -> tuple[Array, ...]:
    """V, Q, the advantage, the visits and the error bound for the policies `[H, S, A]`."""

    def earlier(v: PerState, pi: PerPair) -> tuple[PerState, tuple[PerState, PerPair, PerPair]]:
        policy, q = from_probabilities(pi), backup(mdp, v)
        worth = with_bonus(q, policy, entropy)
        v = total(pi * worth, 1) + (0 if entropy is None else edge_of_entropy(pi, mdp.mask, entropy))
        return v, (v, q, centred(worth, policy))

    def later(visits: PerState, pi: PerPair) -> tuple[PerState, PerState]:
        return mdp.gamma * mdp.storage.inflow(visits[:, None] * pi), visits

    _, by_time = lax.scan(earlier, jnp.zeros_like(mu), policies, reverse=True)
    v, q, advantage = by_time
    _, visits = lax.scan(later, mu, policies)
    bound = _accumulated_rounding(mdp, mdp.storage.rounding_terms + mdp.n_actions, v)
    return _with_the_end(v), q, advantage, visits, bound
