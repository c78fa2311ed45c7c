"""Policy evaluation."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.programs import Program, program
from mdpgrad.backend.runs import first_largest, total
from mdpgrad.backend.summaries import summary
from mdpgrad.backend.tracing import namespace, pytree, to_device
from mdpgrad.backend.types import AnyArray, Criterion, Numbers, Solver
from mdpgrad.linear.kernel import Kernel
from mdpgrad.linear.kernels.iterative import Iterative
from mdpgrad.model.checks import Checks, as_operand, as_shaped, is_concrete_and_not_finite, rounding_allowance
from mdpgrad.model.criterion import under
from mdpgrad.model.mdp import MDP, poisoned, start_distribution
from mdpgrad.values.arguments import entropy_weight, finite_or_raise, not_finite, solving, validate_accuracy
from mdpgrad.values.average_values import values_class
from mdpgrad.values.dead_ends import Endings, Losses
from mdpgrad.values.finite_horizon import checked_horizon, evaluate_backward
from mdpgrad.values.softmax import from_probabilities


@pytree
class Evaluation:
    """What `evaluate` returns. `log_pi`, `q` and `advantage` are 0 where an action is unavailable."""

    #: The value of each state.
    v: Float[Array, "... S"]
    #: r + γ P V, the value of taking an action once and following the policy afterwards.
    q: Float[Array, "*leading S A"]
    #: Q - τ log π - V, which is +inf where τ > 0 and π = 0.
    advantage: Float[Array, "*leading S A"]
    #: μ·V
    value: Float[Array, "*batch"]
    #: Expected discounted counts of each state, starting from μ.
    visits: Float[Array, "*leading S"]
    #: (1 - γ)·visits, which sums to 1 unless episodes end.
    occupancy: Float[Array, "*leading S"]
    state_action_occupancy: Float[Array, "*leading S A"]
    #: A bound on the largest error in `v`.
    error_bound: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    #: The policy, and which actions are available.
    pi: Float[Array, "*leading S A"]
    _mask: Bool[Array, "... S A"]

    @property
    def log_pi(self) -> Float[Array, "*leading S A"]:
        """-inf where an available action is never taken."""
        never = jnp.where(jnp.broadcast_to(self._mask, self.pi.shape), -jnp.inf, 0)
        return jnp.where(self.pi == 0, never, jnp.log(jnp.where(self.pi == 0, 1, self.pi))).astype(self.pi.dtype)

    def __repr__(self) -> str:
        return summary(self)


def evaluate(
    mdp: MDP,
    pi: Numbers,
    *,
    mu: Numbers = None,
    entropy: Numbers = 0,
    criterion: Criterion = "discounted",
    horizon: int | None = None,
    solver: Solver = "auto",
    tol: Numbers = None,
) -> Evaluation:
    """Solve V = r_π + γ P_π V, and the transposed system for the visits.

    Args:
        mdp: the model.
        pi: probabilities `[S, A]` or integer actions `[S]`; with a horizon H also `[H, S, A]` or `[H, S]`.
            Derivatives treat each probability as free.
        mu: the start distribution, an array or "uniform"; by default `mdp.start`.
        entropy: τ, which adds -τ log π to each reward.
        criterion: "discounted", or "average" for the long-run reward per step. `value` is then the gain, `v` the
            bias, `visits` and `occupancy` the stationary law, and `error_bound` holds for the gain.
        horizon: the number of steps. Each table then gains a first axis of H times, and `v` of H + 1.
        solver: "auto", "direct" or "iterative".
        tol: lets an iterative solve stop at this error in V, and this total error in the occupancy.
            Left out, each entry is accurate relative to itself.

    Examples:
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> found = mg.evaluate(bandit, [[0.5, 0.5]])
        >>> float(found.value), found.advantage.tolist()
        (1.0, [[0.5, -0.5]])
    """
    mdp = under(criterion, mdp)
    checks, pi = Checks(mdp.labels), as_operand("pi", pi)
    mu, entropy = start_distribution(checks, mdp, mu), entropy_weight(checks, mdp, entropy)
    tol = validate_accuracy(checks, mdp, solver, tol)
    model, mu = poisoned(checks, mdp), mdp.start if mu is None else mu
    if horizon is None:
        result = solving(functools.partial(_evaluate, model, pi, mu, entropy), mdp, solver, tolerance=tol)
        if not is_concrete_and_not_finite(result.error_bound):
            return result
        pi = np.asarray(checked_policy(checks, mdp, pi))
        if mdp.has_episodes and mdp.gamma == 1:
            return _around_dead_ends(mdp, pi, mu, entropy, solver, tol)
        raise not_finite(mdp, entropy, pi)

    horizon = checked_horizon(mdp, horizon)
    varies = pi.ndim == 3 or (pi.dtype.kind in "iu" and pi.shape == (horizon, mdp.n_states))
    if varies and len(pi) != horizon:
        raise InputError(f"pi has policies for {len(pi)} times, but the horizon is {horizon}")
    policies = pi if varies else pi[None]
    result = _evaluate_over_time(model, policies, mu, entropy, horizon)
    return finite_or_raise(result, result.error_bound, None, lambda: [checked_policy(checks, mdp, x) for x in policies])


def _around_dead_ends(
    mdp: MDP, pi: np.ndarray, mu: Array, entropy: AnyArray | None, solver: Solver, tol: Numbers
) -> Evaluation:
    """For a policy that ends from every state from which any does."""
    episodes, taken = Endings(mdp, float(entropy or 0)), pi > 0
    is_trapped = episodes.moves.loops(taken & ~episodes.ends).any(1)
    is_trapped &= ~episodes.moves.reach(taken, (taken & episodes.ends).any(1), backward=True)
    is_lost = episodes.moves.reach(taken, is_trapped, backward=True)
    if not episodes.can_be_set_aside or not np.array_equal(is_lost, episodes.is_dead_end):
        raise episodes.endless(taken)
    found = evaluate(episodes.cut(episodes.mask, is_trapped), pi, mu=mu, entropy=entropy, solver=solver, tol=tol)
    fields = Losses(is_lost, episodes.mask & ~episodes.safe).applied(found.v, found.q, found.value, mu)
    is_reached = episodes.moves.reach(taken, np.asarray(mu) > 0)
    fields["visits"] = np.where(is_trapped & is_reached, np.inf, found.visits)
    # Where every action is worth -∞, none has an advantage.
    fields["advantage"] = np.where(is_lost[:, None], 0, np.where(fields["q"] == -np.inf, -np.inf, found.advantage))
    return dataclasses.replace(found, **to_device(fields))


def checked_policy(checks: Checks, mdp: MDP, pi: AnyArray) -> Any:
    xp = namespace(mdp, pi)
    pi = xp.asarray(pi)
    # Nothing is decided in a terminal state, so whatever the policy says there is ignored.
    mask, terminal = xp.asarray(mdp.mask), mdp.is_terminal
    if pi.ndim == 1:
        actions = as_shaped("pi", pi, (mdp.n_states,))
        pi = actions[:, None] == np.arange(mdp.n_actions, dtype=actions.dtype)[None]
        checks.entries("pi", actions, pi.any(1) | terminal, f"actions are the integers 0 to {mdp.n_actions - 1}")
    pi = xp.where(terminal[:, None], mask.astype(mdp.dtype), as_shaped("pi", pi, mask.shape).astype(mdp.dtype))
    checks.entries("pi", pi, pi >= 0, "a probability must be a number of at least 0 (for logits, use softmax)")
    checks.entries("pi", pi, mask | (pi == 0), "that action is not available")
    mass = pi.sum(1)
    close = abs(mass - 1) <= rounding_allowance(mdp.n_actions)
    checks.require(close, lambda at: f"pi sums to {mass[at]:.9g} at {checks.place(at)}, not 1")
    # A row that misses 1 by rounding would change V by 1/(1 - γ) times as much.
    return checks.poison(pi / lax.stop_gradient(mass)[:, None])


@Program
def _evaluate(mdp: MDP, pi: Array, mu: Array, entropy: Array | None, kernel: Kernel) -> Evaluation:
    is_deterministic, pi = pi.ndim == 1, checked_policy(Checks(mdp.labels), mdp, pi)
    if is_deterministic and isinstance(kernel, Iterative) and not mdp.storage.is_stored:
        kernel = dataclasses.replace(kernel, actions=first_largest(pi))
    values = values_class(mdp)(mdp, from_probabilities(pi), entropy, kernel, mu, is_free=True)
    found = values.v, values.q, values.advantage, values.visits, lax.stop_gradient(values.error_bound())
    return _evaluation(mdp, pi, entropy, values.value, found)


@program(n_static=1)
def _evaluate_over_time(mdp: MDP, policies: Array, mu: Array, entropy: Array | None, horizon: int) -> Evaluation:
    policies = jax.vmap(lambda pi: checked_policy(Checks(mdp.labels), mdp, pi))(policies)
    policies = jnp.broadcast_to(policies, (horizon, *mdp.mask.shape))
    found = evaluate_backward(mdp, policies, mu, entropy)
    return _evaluation(mdp, policies, entropy, total(mu * found[0][0]), found)


def _evaluation(mdp: MDP, pi: Array, entropy: Array | None, value: Array, found: tuple[Array, ...]) -> Evaluation:
    v, q, advantage, visits, bound = found
    mask, occupancy = jnp.broadcast_to(mdp.mask, q.shape), mdp.occupancy_per_visit * visits
    if entropy is not None:
        advantage = jnp.where((pi == 0) & (entropy > 0), jnp.inf, advantage)
    converged = jnp.isfinite(bound) & jnp.isfinite(visits).all()
    return Evaluation(
        pi=pi,
        _mask=mask,
        v=v,
        q=jnp.where(mask, q, 0),
        advantage=jnp.where(mask, advantage, 0),
        value=value,
        visits=visits,
        occupancy=occupancy,
        state_action_occupancy=occupancy[..., None] * pi,
        error_bound=jnp.where(converged, bound, jnp.nan),
        converged=converged,
    )
