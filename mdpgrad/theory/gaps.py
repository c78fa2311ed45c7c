"""Identities and inequalities for how far a policy is from optimal."""

from typing import NamedTuple

from jax import Array

from mdpgrad.backend.programs import Program
from mdpgrad.backend.runs import norms
from mdpgrad.backend.types import Numbers
from mdpgrad.model.mdp import MDP
from mdpgrad.theory.constants import discount_gap, largest_ratio, optimal_occupancy, optimised_start, times
from mdpgrad.theory.on_host import evaluate, formula, gap, policy_gradient, probabilities, solve, xp

_norms = formula(Program(norms))


class PerformanceDifference(NamedTuple):
    #: V'(μ) - V(μ)
    difference: Array
    #: Σ_s visits'(s) Σ_a π'(a|s) A(s, a)
    advantage_sum: Array


class GradientDomination(NamedTuple):
    gap: Array
    #: G, the most that the gradient in π promises for a move to any other policy.
    linear_gain: Array
    #: max_s(d*/d_μ) · G
    bound: Array
    #: D·G/(1 - γ), whose coefficient does not depend on the policy.
    uniform_bound: Array


class Lojasiewicz(NamedTuple):
    gradient_norm: Array
    #: min_s π(a*(s)|s) · gap / (√S · max_s(d*/d_μ))
    lower_bound: Array


@formula
def performance_difference(mdp: MDP, pi: Numbers, new_pi: Numbers, *, mu: Numbers = None) -> PerformanceDifference:
    """Both sides of the performance difference lemma, from π = `pi` to π' = `new_pi`.

    V'(μ) - V(μ) = Σ_s d'_μ(s) Σ_a π'(a|s) A(s, a)/(1 - γ), where A is the advantage of π.
    """
    old, new = evaluate(mdp, pi, mu=mu), evaluate(mdp, new_pi, mu=mu)
    advantage_sum = (new.state_action_occupancy * old.advantage).sum() / discount_gap(mdp)
    return PerformanceDifference(new.value - old.value, advantage_sum)


@formula
def gap_bound(mdp: MDP, pi: Numbers) -> Array:
    """max A(s, a)/(1 - γ), which bounds V* - V in every state and needs neither V* nor D."""
    return xp.maximum(evaluate(mdp, pi).advantage.max(), 0) / discount_gap(mdp)


@formula
def gradient_domination(mdp: MDP, pi: Numbers, *, mu: Numbers = None) -> GradientDomination:
    """The gap of `pi`, and the bounds on it from the gradient of V(μ) in the probabilities.

    gap ≤ max_s(d*/d_μ) G ≤ DG/(1 - γ), where G = max_π' ⟨π' - π, ∇V(μ)⟩ = Σ_s visits(s) max_a A(s, a).
    """
    mu = optimised_start(mdp, mu)
    current, best = evaluate(mdp, pi, mu=mu), optimal_occupancy(mdp)
    gain = (current.visits * xp.maximum(current.advantage.max(1), 0)).sum()
    bound = times(largest_ratio(best, current.occupancy), gain)
    return GradientDomination(gap(mdp, pi), gain, bound, times(largest_ratio(best, mu), gain) / discount_gap(mdp))


@formula
def lojasiewicz(params: Numbers, mdp: MDP, *, mu: Numbers = None) -> Lojasiewicz:
    """The norm of the unregularised softmax gradient, and Mei et al.'s lower bound on it.

    ‖∇V(μ)‖ ≥ min_s π(a*(s)|s) · gap/(√S max_s(d*/d_μ)), where a* is the action of `solve`'s optimal policy.
    """
    mu, pi, solution = optimised_start(mdp, mu), probabilities(params, mdp), solve(mdp)
    ratio = largest_ratio(evaluate(mdp, solution.policy).occupancy, evaluate(mdp, pi, mu=mu).occupancy)
    lower_bound = (pi * solution.policy).sum(1).min() * gap(mdp, pi) / (mdp.n_states**0.5 * ratio)
    return Lojasiewicz(_norms(policy_gradient(params, mdp, mu=mu))[0], lower_bound)
