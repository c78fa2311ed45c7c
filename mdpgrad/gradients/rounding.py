"""How far rounding can move each entry of the gradient, from the terms that cancel in it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mdpgrad.backend.runs import largest, ratio, scrambled, total
from mdpgrad.backend.types import PerState, PyTree
from mdpgrad.gradients.closed_form import PolicyObjective, UtilityObjective
from mdpgrad.gradients.utility import Visitation
from mdpgrad.policies import Softmax
from mdpgrad.policies.base import acts_as
from mdpgrad.values.average_values import AverageValues
from mdpgrad.values.formulas import BACKUP_ROUNDING, PolicyValues, backup_scale
from mdpgrad.values.softmax import leading_action


class RoundingBounds(NamedTuple):
    #: For the gradient in the parameters, computed so that nothing large cancels.
    careful: PyTree
    #: For the same by the textbook route: a solve that is accurate in norm, and the advantage as Q - V.
    textbook: PyTree
    #: What is left of an entry whose terms cancel exactly, as at a tie, or which has underflowed.
    residue: PyTree
    objective: Array


def _errors_of_utility(here: PolicyObjective, visits_error: Array, pi_error: Array) -> tuple[Array, Array]:
    """Bounds on the error in the pseudo-rewards, and in the terms of ∂U/∂scores in π and log π themselves.

    U is the user's, so its sensitivity is measured: its inputs are moved by their own errors, with a few
    patterns of signs.
    """
    if not isinstance(here, UtilityObjective):
        return 0 * pi_error, 0 * pi_error
    at, pi, share = here.visitation, here.policy.pi, ratio(visits_error, abs(here.visits))[:, None] + pi_error
    value_error = total(abs(at.visits) * total(share * pi * abs(here.values.with_bonus(here.problem.mdp.rewards)), 1))
    in_log = pi_error * jnp.minimum(1, 8 * abs(at.log_pi))
    errors = Visitation(
        pi * pi_error,
        in_log,
        value_error,
        visits_error,
        at.occupancy * largest(share, 1),
        at.state_action_occupancy * share,
    )

    def moved(salt: Array) -> tuple[Array, ...]:
        signed = jax.tree.map(lambda x: jnp.where(salt * (scrambled(x.shape, 977 * salt) >> 9 & 1) > 0, -x, x), errors)
        slopes, changes = jax.jvp(here.slopes, (at,), (signed,))
        in_pi, in_log = (abs(getattr(changes, x)) + pi_error * abs(getattr(slopes, x)) for x in ("pi", "log_pi"))
        return (
            abs(here.pseudo_rewards(changes)) + pi_error * here.pseudo_rewards(jax.tree.map(abs, slopes)),
            in_pi,
            in_log,
        )

    mask = here.problem.mdp.mask
    reward_error, in_pi, in_log = (
        jnp.where(mask, 4 * abs(x).max(0), 0) for x in jax.lax.map(moved, jnp.arange(4, dtype=jnp.int32))
    )
    if not here.problem.policy.has_logits:
        return reward_error, in_pi + ratio(in_log, pi)
    # The leader's entry is minus the sum of the others.
    leader = leading_action(pi)
    others = jnp.where(leader, 0, pi * (in_pi + total(pi * in_pi + in_log, 1)[:, None]) + in_log)
    return reward_error, jnp.where(leader, total(others, 1)[:, None], others)


def _carried(values: PolicyValues, residual: PerState) -> PerState:
    """How far V can move if each of its equations is off by up to `residual`."""
    if not isinstance(values, AverageValues):
        return values.system.values(residual)
    # The bias of the residual lacks its long-run mean, which can act for as long as the chain takes to mix.
    found = values.long_run.settled(residual)
    return abs(found.bias) + residual + 2 * values.horizon * found.gain


def rounding_bounds(here: PolicyObjective) -> RoundingBounds:
    """First-order bounds that cover the errors of two computations together.

    For logits the gradient is g = d π A, with d the visits and A = Q - π·Q. Write δx for a bound on the error in x,
    u for a few units of eps, and |Q| for the size of Q's terms, |r| + γ P |V|. Each factor then has its own bound:

        δπ = u π (1 + |log π| / 4)                the rounding of a logit
        δV = M⁻¹ Σ_a δπ |Q|                       M = I - γ P_π, whose inverse is nowhere negative
        δd = M⁻ᵀ (γ Pᵀ (d δπ) + u d)
        δQ = u |Q| + γ P δV
        δA = δQ + π·δQ
        δg = π (d + δd) δA + (π δd + d δπ) |A|

    An iterative kernel adds its backward error to both right-hand sides. A solve that is accurate only in norm has
    the horizon times the norm of that side in every entry. The policy class carries δg back to its parameters.
    """
    problem, values, pi = here.problem, here.linearised, here.policy.pi
    mdp, info = values.mdp, jnp.finfo(pi.dtype)
    visits, q, advantage = here.visits, values.q, values.advantage
    unit = 2 * BACKUP_ROUNDING * info.eps
    # A rounded logit changes its probability in proportion to its size.
    surprise = jnp.where(pi > 0, abs(here.policy.log_pi), 0)
    pi_error = unit * (1 + surprise / 4)
    if not acts_as(problem.policy, Softmax):
        # Computed scores carry the rounding of their own terms, which first-order sensitivities estimate.
        scores, sensitivity = jax.jvp(problem.scores, (here.params,), (jax.tree.map(abs, here.params),))
        size = largest(jnp.where(scores == -jnp.inf, 0, abs(scores)) + abs(sensitivity), 1)[:, None]
        pi_error += unit * (size if problem.policy.has_logits else size / jnp.where(pi > 0, pi, 1))
    bonus = 0 if values.entropy is None else abs(values.entropy) * (1 + surprise)
    q_scale = backup_scale(mdp, values.v, q) + bonus

    # Each equation of a solve is off by the rounding of its terms, and M⁻¹ ≥ 0 carries that along.
    flow = abs(visits)[:, None] * pi * pi_error
    visits_residual = mdp.gamma * mdp.storage.inflow(flow) + unit * abs(visits) + info.tiny
    iterative = 2 * problem.kernel.backward_error(pi.dtype)
    visits_error_in_norm = total(visits_residual + iterative * abs(visits)) * values.horizon
    visits_error = visits_in_norm = jnp.full_like(visits, visits_error_in_norm)
    if problem.kernel.by_entry and isinstance(values, AverageValues):
        # Each entry of a stationary law is a ratio of sums of products, with one probability of each state in each.
        share = 2 * total(largest(pi_error, 1)) + (unit + iterative) * values.settled.law_condition
        visits_error = share * visits + info.tiny / info.eps
    elif problem.kernel.by_entry:
        visits_error = values.system.visits(visits_residual + 2 * iterative * abs(visits))
    reward_error, direct_error = _errors_of_utility(here, visits_error, pi_error)
    v_residual = total(pi * (pi_error * q_scale + reward_error), 1) + info.tiny
    v_error = v_in_norm = jnp.full_like(
        visits, (largest(v_residual) + iterative * largest(abs(values.v))) * values.horizon
    )
    if problem.kernel.by_entry:
        v_error = _carried(values, v_residual + 2 * iterative * total(pi * q_scale, 1))

    barrier_error = problem.barrier / mdp.n_states * (unit * here.uniform_policy() + pi_error * pi)
    # Any factor may underflow to zero on the way.
    underflow = mdp.n_actions * info.tiny * (1 + abs(visits))[:, None] * (1 + largest(q_scale, 1))[:, None]

    def pulled_back(error: Array) -> PyTree:
        return problem.policy.pull_back_bound(here.params, mdp.mask, jnp.where(mdp.mask, error, 0))

    def bound(v_error: Array, visits_error: Array, from_leader: bool) -> PyTree:
        q_error = unit * q_scale + reward_error + mdp.gamma * mdp.storage.expect(v_error)
        advantage_error = q_error + total(pi * q_error, 1)[:, None]
        if from_leader:
            # The leader's advantage is Σ_b π_b (Q_leader - Q_b), which has no term for the leader itself.
            leader = leading_action(pi)
            others = jnp.where(leader, 0, pi)
            leader_error = total(others * (q_error + pi_error * abs(advantage)), 1)[:, None]
            leader_error += total(others, 1)[:, None] * q_error
            advantage_error = jnp.where(leader, leader_error, advantage_error)
        weight_error = visits_error[:, None] + abs(visits)[:, None] * pi_error
        error = pi * ((abs(visits) + visits_error)[:, None] * advantage_error + weight_error * abs(advantage))
        if not problem.policy.has_logits:
            error = abs(visits)[:, None] * (q_error + pi_error * bonus) + visits_error[:, None] * q_scale
            error += pi_error * abs(here.score_gradient(0 * visits))
        return pulled_back(error + barrier_error + direct_error + underflow)

    objective_error = total(problem.start * (v_error + unit * abs(values.v)))
    objective_error += unit * (here.penalty() + problem.barrier * (1 + jnp.log(mdp.n_actions).astype(pi.dtype)))
    if problem.utility is not None or not mdp.has_episodes:
        objective_error += unit * here.size_of_terms()
    terms = abs(visits)[:, None] * q_scale
    if problem.policy.has_logits:
        terms = pi * (terms + total(pi * terms, 1)[:, None])
    terms += problem.barrier / mdp.n_states * (here.uniform_policy() + pi)
    residue = pulled_back((unit + iterative) * terms + direct_error + underflow / info.eps)
    careful, textbook = (
        bound(v_error, visits_error, from_leader=True),
        bound(v_in_norm, visits_in_norm, from_leader=False),
    )
    return RoundingBounds(careful, textbook, residue, objective_error)
