"""Convergence bounds for the methods beyond plain gradient ascent. `steps` may be an array."""

from typing import Literal, NamedTuple

from jax import Array

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import Numbers
from mdpgrad.gradients.barrier import most_actions
from mdpgrad.model.checks import Checks
from mdpgrad.model.mdp import MDP
from mdpgrad.theory.constants import discount_gap, largest_ratio, mismatch, optimal_occupancy, reward_range, times
from mdpgrad.theory.on_host import evaluate, formula, gap, log_softmax, solve, xp
from mdpgrad.values.softmax import uniform_over


class SurrogateError(NamedTuple):
    #: |V'(μ) - V(μ) - Σ_s visits(s) Σ_a π'(a|s) A(s, a)|
    error: Array
    #: 4γ max|A| (max_s TV)²/(1 - γ)²
    bound: Array


@formula
def natural_gradient_gap_bound(mdp: MDP, *, step_size: Numbers, steps: Numbers) -> Array:
    """ln A/(ηT) + R/((1 - γ)²T): the gap after T tabular steps from the uniform policy, for any η > 0."""
    return (xp.log(most_actions(mdp)) / step_size + reward_range(mdp) / discount_gap(mdp) ** 2) / xp.asarray(
        steps, mdp.dtype
    )


@formula
def soft_natural_gradient_bound(mdp: MDP, *, entropy: Numbers, step_size: Numbers, steps: Numbers) -> Array:
    """γC(1 - ητ)^(T - 1), which bounds max |Q*_τ - Q_τ| after T ≥ 1 tabular steps from the uniform policy.

    It needs 0 < η ≤ (1 - γ)/τ. C = max |Q*_τ - Q_τ,0| + 2τ(1 - ητ/(1 - γ)) max |log π*_τ - log π_0|.
    """
    checks, share = Checks(), xp.asarray(step_size * entropy / discount_gap(mdp))
    checks.require((share > 0) & (share <= 1 + 1e-12), lambda _: "the bound needs τ > 0 and 0 < η ≤ (1 - γ)/τ")
    best, start = solve(mdp, entropy=entropy).q, uniform_over(mdp.mask, mdp.dtype)

    def largest(difference: Array) -> Array:
        return xp.max(abs(difference), where=mdp.mask, initial=0)

    constant = largest(best - evaluate(mdp, start, entropy=entropy).q)
    constant += 2 * entropy * (1 - share) * largest(log_softmax(best / entropy, mdp.mask) - xp.log(start))
    return checks.poison(mdp.gamma * constant * (1 - step_size * entropy) ** (xp.asarray(steps, mdp.dtype) - 1))


@formula
def q_natural_gradient_gap_bound(
    mdp: MDP,
    features: Numbers,
    *,
    radius: Numbers,
    steps: Numbers,
    approximation_error: Numbers,
    mu: Numbers = None,
) -> tuple[Array, Array]:
    """The step size for T steps of `QNaturalGradient(radius)` from θ = 0, and a bound on their least gap.

    With B the longest feature vector and W the radius, η = √(2 ln A/T)/(BW), and the bound is
    (BW √(2 ln A/T) + √(4Dε A/(1 - γ)))/(1 - γ). ε is the largest recorded `approximation_error`.
    """
    actions, h = most_actions(mdp), discount_gap(mdp)
    reach = radius * xp.max(xp.sqrt(xp.square(xp.asarray(features, mdp.dtype)).sum(2)), where=mdp.mask, initial=0)
    rate = xp.sqrt(2 * xp.log(actions) / xp.asarray(steps, mdp.dtype))
    transfer = times(mismatch(mdp, mu=mu), xp.asarray(approximation_error, mdp.dtype)) / h
    return rate / reach, (reach * rate + xp.sqrt(4 * actions * transfer)) / h


@formula
def projected_gradient_steps(mdp: MDP, epsilon: Numbers, *, mu: Numbers = None) -> Array:
    """64γSAD²R²/((1 - γ)⁶ε²), rounded up: with the safe step, some iterate up to it has a gap of at most ε."""
    size = 64 * mdp.gamma * mdp.n_states * most_actions(mdp) * (reward_range(mdp) / epsilon) ** 2
    return xp.floor(times(mismatch(mdp, mu=mu) ** 2, size) / discount_gap(mdp) ** 6) + 1


@formula
def mirror_descent_gap_bound(
    mdp: MDP,
    *,
    step_size: Numbers,
    steps: Numbers,
    geometry: Literal["kl", "euclidean"] = "kl",
    growing: bool = False,
) -> Array:
    """The gap after k steps of `MirrorDescent` from the uniform policy.

    With D₀ the mean divergence of the optimal policy from it: (D₀/(η(1 - γ)) + R/(1 - γ)²)/(k + 1) for a
    constant step, and (1 - 1/ϑ)ᵏ (gap₀ + D₀/(ηγ)) for a growing one, where ϑ = max(d*/ρ)/(1 - γ).
    """
    if geometry not in ("kl", "euclidean"):
        raise InputError(f'geometry must be "kl" or "euclidean", got {geometry!r}')
    h, best, counts = discount_gap(mdp), optimal_occupancy(mdp), mdp.mask.sum(1).astype(mdp.dtype)
    distance = (best * (xp.log(counts) if geometry == "kl" else (1 - 1 / counts) / 2)).sum()
    if not growing:
        return (distance / (step_size * h) + reward_range(mdp) / h**2) / (xp.asarray(steps, mdp.dtype) + 1)
    # The steps grow by 1/γ, which suits no ϑ below 1/(1 - γ); with episode ends the ratio can be less.
    excess = 1 - 1 / xp.maximum(largest_ratio(best, mdp.start), 1)
    contraction, steps = mdp.gamma + h * excess, xp.asarray(steps, mdp.dtype)
    initial, first_step = gap(mdp, uniform_over(mdp.mask, mdp.dtype)), distance / step_size
    # With γ = 0, ϑ is 1 and the factors γ cancel: one step leaves D₀/η, and the next is greedy.
    without_future = xp.where(steps == 0, initial, xp.where(steps == 1, first_step, 0))
    discounted = contraction**steps * (initial + first_step / xp.where(mdp.gamma == 0, 1, mdp.gamma))
    return xp.where(mdp.gamma == 0, without_future, discounted)


@formula
def surrogate_error(mdp: MDP, pi: Numbers, new_pi: Numbers, *, mu: Numbers = None) -> SurrogateError:
    """How far the surrogate of TRPO and PPO at `pi` is from the true value of `new_pi`, and its bound.

    The surrogate is V(μ) + Σ_s visits(s) Σ_a π'(a|s) A(s, a): the performance difference lemma with the visits
    of π in place of those of π'. It errs by at most 4γ max|A| (max_s TV(π, π'))²/(1 - γ)².
    """
    old, new = evaluate(mdp, pi, mu=mu), evaluate(mdp, new_pi, mu=mu)
    pi, new_pi = xp.asarray(pi), xp.asarray(new_pi)
    error = new.value - old.value - (old.visits[:, None] * new_pi * old.advantage).sum()
    variation = abs(new_pi - pi).sum(1).max() / 2
    return SurrogateError(abs(error), 4 * mdp.gamma * abs(old.advantage).max() * (variation / discount_gap(mdp)) ** 2)
