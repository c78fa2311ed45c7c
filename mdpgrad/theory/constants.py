"""The constants of the theorems: reward range, distribution mismatch, smoothness and step sizes.

Throughout `theory`, μ is the start distribution that is optimised and ρ, `mdp.start`, the one under which the gap
V* - V is reported. d_μ is a policy's occupancy from μ, and d* the optimal policy's from ρ.
"""

import dataclasses
import warnings

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.tracing import is_traced, namespace
from mdpgrad.backend.types import Numbers
from mdpgrad.gradients.barrier import most_actions
from mdpgrad.gradients.objective import DEFAULT_POLICY
from mdpgrad.model.checks import Checks, as_shaped
from mdpgrad.model.mdp import MDP, check_single, start_distribution
from mdpgrad.policies import Direct, Policy, Softmax
from mdpgrad.policies.base import acts_as
from mdpgrad.theory.on_host import evaluate, formula, solve, xp


def discount_gap(mdp: MDP) -> Array:
    """h = 1 - γ. No theorem here covers γ = 1."""
    checks, gamma = Checks(), namespace(mdp.gamma).asarray(mdp.gamma)
    checks.entries("gamma", gamma, gamma < 1, "the theorems need it to be below 1")
    return checks.poison(1 - mdp.gamma)


def optimised_start(mdp: MDP, mu: Numbers) -> Float[Array, " S"]:
    """μ as an array, with a warning if it leaves a state out."""
    check_single(mdp)
    checks = Checks()
    given = start_distribution(checks, mdp, mu)
    start = mdp.start if given is None else checks.poison(given)
    if not is_traced(start) and (zeros := np.flatnonzero(np.asarray(start) == 0)).size:
        message = f'mu is 0 at state {zeros[0]}, so a bound may be infinite; mu="uniform" covers every state'
        warnings.warn(message, stacklevel=4)
    return xp.asarray(start)


def largest_ratio(numerator: Float[Array, " S"], denominator: Float[Array, " S"]) -> Float[Array, ""]:
    """max_s numerator(s)/denominator(s), with 0/0 = 0."""
    return xp.where(numerator <= 0, 0, numerator / denominator).max()


def times(coefficient: Array, amount: Array) -> Array:
    """An infinite coefficient proves nothing, even about an amount of 0."""
    return xp.where(xp.isinf(coefficient), np.inf, coefficient * amount)


def optimal_occupancy(mdp: MDP) -> Float[Array, " S"]:
    """d* = (1 - γ) ρᵀ(I - γP*)⁻¹, for the transitions P* of `solve`'s optimal policy."""
    return discount_gap(mdp) * evaluate(mdp, solve(mdp).policy).visits


@formula
def reward_range(mdp: MDP) -> Array:
    """R, the largest reward minus the smallest. If episodes can end, the 0 earned afterwards counts too."""
    check_single(mdp)
    highest = xp.max(mdp.rewards, where=mdp.mask, initial=-np.inf)
    lowest = xp.min(mdp.rewards, where=mdp.mask, initial=np.inf)
    return xp.where(mdp.can_end, xp.maximum(highest, 0) - xp.minimum(lowest, 0), highest - lowest)


@formula
def mismatch(mdp: MDP, *, mu: Numbers = None) -> Array:
    """D = max_s d*(s)/μ(s), where d* is the occupancy of `solve`'s optimal policy from `mdp.start`."""
    return largest_ratio(optimal_occupancy(mdp), optimised_start(mdp, mu))


@formula
def smoothness(mdp: MDP, *, policy: Policy = DEFAULT_POLICY, barrier: Numbers = 0, entropy: Numbers = 0) -> Array:
    """β, a bound on the norm of the objective's Hessian at all parameters, for any μ. With h = 1 - γ:

    - `Softmax`: (8R + τ(4 + 8 ln A))/h³ + 2λ/S.
    - `Direct`, along the simplex and without regularisers: 2γAR/h³.
    """
    checks, span, cube = Checks(), reward_range(mdp), discount_gap(mdp) ** 3
    barrier, entropy = checks.weight("barrier", barrier, mdp.dtype), checks.weight("entropy", entropy, mdp.dtype)
    if acts_as(policy, Softmax):
        beta = (8 * span + entropy * (4 + 8 * xp.log(most_actions(mdp)))) / cube + 2 * barrier / mdp.n_states
        return checks.poison(beta)
    if not isinstance(policy, Direct) or policy.last_takes_rest:
        raise InputError("smoothness is known only for Softmax() and Direct()")
    checks.require((barrier == 0) & (entropy == 0), lambda _: "with a regulariser, Direct() is not smooth")
    return checks.poison(2 * mdp.gamma * most_actions(mdp) * span / cube)


@formula
def safe_step_size(mdp: MDP, *, policy: Policy = DEFAULT_POLICY, barrier: Numbers = 0, entropy: Numbers = 0) -> Array:
    """1/β, the step of the convergence theorems. It is infinite where the objective is linear."""
    return 1 / smoothness(mdp, policy=policy, barrier=barrier, entropy=entropy)


@formula
def monotone_step_size(mdp: MDP) -> Array:
    """(1 - γ)²/(5R). Up to this step, unregularised softmax ascent lowers the value of no state."""
    return discount_gap(mdp) ** 2 / (5 * reward_range(mdp))


@formula
def softmax_gap_bound(mdp: MDP, *, steps: Numbers, least_probability: Numbers, mu: Numbers = None) -> Array:
    """16 R S D²/(c² (1 - γ)⁶ t min μ): Mei et al.'s bound on the gap after t safe steps of softmax ascent.

    D is the mismatch of μ with itself. `least_probability` is c, the least probability that any state's
    optimal action has during the run, so the bound is known only afterwards.
    """
    mu = optimised_start(mdp, mu)
    coefficient = largest_ratio(optimal_occupancy(dataclasses.replace(mdp, start=mu)), mu)
    scale = 16 * mdp.n_states * coefficient**2 / (least_probability**2 * discount_gap(mdp) ** 6 * mu.min())
    return times(scale, reward_range(mdp)) / xp.asarray(steps, mdp.dtype)


@formula
def stationary_point_bound(*, smoothness: Numbers, initial_gap: Numbers, step_size: Numbers, steps: Numbers) -> Array:
    """Δ/(T η (1 - βη/2)), a bound on min over t < T of ‖∇F(θ_t)‖² under gradient ascent with η < 2/β.

    Args:
        smoothness: β, for any β-smooth F.
        initial_gap: Δ, at least sup F - F(θ_0).
        step_size: η.
        steps: T, a number or an array of them.
    """
    checks, dtype = Checks(), jnp.result_type(float)
    beta, gap = checks.weight("smoothness", smoothness, dtype), checks.weight("initial_gap", initial_gap, dtype)
    step_size = as_shaped("step_size", step_size, ())
    checks.entries("step_size", step_size, (step_size > 0) & (step_size * beta < 2), "the bound needs 0 < η < 2/β")
    return checks.poison(gap / (xp.asarray(steps, dtype) * step_size * (1 - beta * step_size / 2)))
