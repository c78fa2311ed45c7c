"""The gap V* - V, as a sum of regrets."""

import jax
import jax.numpy as jnp
from jax import Array

from mdpgrad.backend.programs import Program
from mdpgrad.backend.tracing import is_traced
from mdpgrad.backend.types import Numbers
from mdpgrad.model.checks import Checks, as_operand
from mdpgrad.model.mdp import MDP
from mdpgrad.values.arguments import entropy_weight
from mdpgrad.values.evaluation import checked_policy, evaluate
from mdpgrad.values.implicit import with_slope_at_zero
from mdpgrad.values.optimal import regrets_of, solve


def gap(mdp: MDP, pi: Numbers, *, entropy: Numbers = 0) -> Array:
    """V* - V under `mdp.start`, as a sum of regrets, which stays accurate far below the rounding of V.

    The sum is Σ_s visits(s) Σ_a π(a|s) (V*(s) - Q*(s, a)). With `entropy`, both values include the bonus, and a
    state's regret is τ KL(π ‖ π*).
    """
    visits, checks = evaluate(mdp, pi).visits, Checks(mdp.labels)
    entropy, pi = entropy_weight(checks, mdp, entropy), as_operand("pi", pi)
    log_best = None if entropy is None else solve(mdp, entropy=entropy).log_policy
    # The hard regrets count only at τ = 0, which a traced τ may turn out to be.
    is_soft = entropy is not None and not is_traced(entropy) and entropy > 0
    regrets = jnp.zeros_like(mdp.rewards) if is_soft else regrets_of(mdp, "auto")
    summed = _summed_regret(mdp, pi, visits, regrets, entropy, log_best)
    return checks.poison(summed if entropy is None else with_slope_at_zero(_slope_in_entropy, summed, entropy, mdp, pi))


def _slope_in_entropy(_: Array, mdp: MDP, pi: Array) -> Array:
    """At τ = 0, where the regrets are the hard ones."""

    def difference(entropy: Array) -> Array:
        return solve(mdp, entropy=entropy).value - evaluate(mdp, pi, entropy=entropy).value

    return jax.jacfwd(difference)(jnp.zeros_like(mdp.gamma))


@Program
def _summed_regret(
    mdp: MDP, pi: Array, visits: Array, regrets: Array, entropy: Array | None, log_best: Array | None
) -> Array:
    pi = checked_policy(Checks(), mdp, pi)
    terms = pi * regrets
    if entropy is not None and log_best is not None:
        # KL(π ‖ π*) = Σ_a π (eˣ - 1 - x) with x = log(π*/π): each term is at least 0, and of second order in x.
        excess = jnp.where((pi > 0) & (entropy > 0), log_best - jnp.log(jnp.where(pi > 0, pi, 1)), 0)
        is_near = (pi > 0) & (excess < 1)
        soft = jnp.where(is_near, pi * jnp.expm1(jnp.minimum(excess, 1)), jnp.exp(log_best) - pi) - pi * excess
        terms = jnp.where(entropy > 0, entropy * jnp.maximum(soft, 0), terms)
    return (visits[:, None] * terms).sum()
