"""The log barrier's guarantee for the tabular softmax."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from mdpgrad.backend.programs import Program
from mdpgrad.backend.summaries import summary
from mdpgrad.backend.types import Numbers
from mdpgrad.gradients.barrier import certificate_threshold, mean_divergence
from mdpgrad.gradients.objective import DEFAULT_POLICY
from mdpgrad.model.checks import Checks, as_shaped
from mdpgrad.model.mdp import MDP
from mdpgrad.theory.constants import (
    discount_gap,
    largest_ratio,
    optimal_occupancy,
    optimised_start,
    reward_range,
    smoothness,
    times,
)
from mdpgrad.theory.on_host import evaluate, formula, gap, log_softmax, policy_gradient, probabilities, xp
from mdpgrad.values.softmax import uniform_over

_mean_divergence = formula(Program(mean_divergence))


class Certificate(NamedTuple):
    #: Whether λ > 0 and `gradient_max` is at most `threshold`, λ/(2SA). The bounds below rest on it.
    holds: Bool[Array, ""]
    gradient_max: Float[Array, ""]
    threshold: Float[Array, ""]
    gap: Float[Array, ""]
    #: 2λD/(1 - γ), or infinity if the certificate does not hold.
    gap_bound: Float[Array, ""]
    #: For each state: the least probability of an action whose advantage is at least 0, and 1/(2 A_s).
    probability: Float[Array, " S"]
    probability_bound: Float[Array, " S"]
    #: For each state: the largest advantage, and 2λ/(μ(s) S).
    advantage: Float[Array, " S"]
    advantage_bound: Float[Array, " S"]

    def __repr__(self) -> str:
        return summary(self)


class BarrierSchedule(NamedTuple):
    barrier: Float[Array, ""]
    step_size: Float[Array, ""]
    #: A float, because it is often beyond any integer type.
    steps: Float[Array, ""]

    def __repr__(self) -> str:
        return summary(self)


@formula
def barrier_certificate(params: Numbers, mdp: MDP, *, barrier: Numbers, mu: Numbers = None) -> Certificate:
    """Is the gradient of L_λ small enough, and what gap does that prove?

    If no entry of ∇L_λ exceeds λ/(2SA), then V* - V ≤ 2λD/(1 - γ), where L_λ = V(μ) - λ mean_s KL(uniform ‖ π).
    The proof needs only the gradient's largest entry, so a small Euclidean norm certifies too.
    """
    mu, pi = optimised_start(mdp, mu), probabilities(params, mdp)
    gradient_max = abs(policy_gradient(params, mdp, mu=mu, barrier=barrier)).max()
    barrier, advantage = xp.asarray(barrier, mdp.dtype), evaluate(mdp, pi).advantage
    threshold = certificate_threshold(mdp, barrier)
    holds = (barrier > 0) & (gradient_max <= threshold)
    gap_bound = times(largest_ratio(optimal_occupancy(mdp), mu), 2 * barrier / discount_gap(mdp))
    return Certificate(
        holds=holds,
        gradient_max=gradient_max,
        threshold=threshold,
        gap=gap(mdp, pi),
        gap_bound=xp.where(holds, gap_bound, np.inf),
        probability=xp.min(pi, 1, where=mdp.mask & (advantage >= 0), initial=1),
        probability_bound=1 / (2 * mdp.mask.sum(1).astype(mdp.dtype)),
        advantage=advantage.max(1),
        advantage_bound=times(1 / mu, 2 * barrier / mdp.n_states),
    )


@formula
def barrier_schedule(mdp: MDP, epsilon: Numbers, *, init: Numbers = None, mu: Numbers = None) -> BarrierSchedule:
    """The λ, η and T with which gradient ascent meets a gap of at most `epsilon` at some step before T.

    λ = ε(1 - γ)/(2D), η = 1/β and T = 8βS²A²(R/(1 - γ) + λK)/λ², where K is the mean of KL(uniform ‖ π)
    at the logits `init`. Left out, the start is the uniform policy and K is 0.
    """
    checks, mu = Checks(), optimised_start(mdp, mu)
    epsilon = as_shaped("epsilon", epsilon, ()).astype(mdp.dtype)
    checks.entries("epsilon", epsilon, (epsilon > 0) & (epsilon < np.inf), "it must be finite and above 0")
    coefficient = largest_ratio(optimal_occupancy(mdp), mu)
    checks.require(~xp.isinf(coefficient), lambda _: "mu is 0 at a state that the optimal policy visits")
    barrier = epsilon * discount_gap(mdp) / (2 * coefficient)
    divergence = xp.zeros_like(mdp.gamma)
    if init is not None:
        log_pi = log_softmax(DEFAULT_POLICY.checked("init", init, mdp), mdp.mask)
        divergence = _mean_divergence(uniform_over(mdp.mask, mdp.dtype), xp.where(mdp.mask, log_pi, 0))
    beta = smoothness(mdp, barrier=barrier)
    # Each step gains at least ‖∇L_λ‖²/(2β), and L_λ can rise by this much in all.
    climb = reward_range(mdp) / discount_gap(mdp) + barrier * divergence
    steps = xp.maximum(xp.ceil(2 * beta * climb / certificate_threshold(mdp, barrier) ** 2), 1)
    return BarrierSchedule(*map(checks.poison, (barrier, 1 / beta, steps)))
