"""The optimum as a differentiable function of the model, by the implicit function theorem."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from mdpgrad.backend.interrupts import only_if
from mdpgrad.backend.shards import rule_on_any_shards
from mdpgrad.backend.tracing import moving_leaves
from mdpgrad.backend.types import AnyArray, PairFlags, PerPair, PerState, PyTree
from mdpgrad.linear.criteria import Total, criterion_of
from mdpgrad.linear.kernel import Kernel
from mdpgrad.linear.kernels.iterative import Iterative
from mdpgrad.linear.system import System
from mdpgrad.model.mdp import MDP, following
from mdpgrad.values.absorbing import going_on, resting_states, with_ends_at
from mdpgrad.values.formulas import backup
from mdpgrad.values.greedy import greedy
from mdpgrad.values.policy_iteration import iterate_policies
from mdpgrad.values.undiscounted import Optimum, settle_ties

Tables = tuple[Array, Array]


@jax.custom_jvp
def find_optimum(
    mdp: MDP, entropy: Array | None, tolerance: Array, kernel: Kernel, start: Array | None = None
) -> Optimum:
    """NaN if there is none, or it was not found."""
    rests = resting_states(mdp, entropy, kernel)
    mdp = with_ends_at(mdp, rests)
    v, q, actions = iterate_policies(mdp, entropy, tolerance, kernel, start, rests)
    criterion = criterion_of(mdp, kernel)
    found = Optimum.discounted(mdp, v, q)
    if not isinstance(criterion, Total):
        return found

    def settle(found: Optimum, needed: Array) -> Optimum:
        return settle_ties(mdp, found.v, found.q, actions, entropy, kernel, needed)

    return only_if(criterion.must_end, settle, found)


@functools.partial(find_optimum.defjvp, symbolic_zeros=True)
@rule_on_any_shards
def _implicit_derivative(primals: tuple, tangents: tuple) -> tuple[Optimum, Optimum]:
    """Differentiate V = T(V): the change in T at fixed V, carried along the optimal policy.

    With π that policy, dV = (I - γ P_π)⁻¹ ∂T and dQ = ∂Q + γ P dV.
    """
    mdp, entropy, tolerance, kernel, _ = primals
    optimum = find_optimum(*primals)
    moved, changes, rebuilt = moving_leaves((mdp, entropy), tangents[:2])

    def bellman(moved: list[Array]) -> tuple[tuple[PerState, PerPair], PerPair]:
        mdp, entropy = rebuilt(moved)
        q = backup(mdp, optimum.v)
        best = greedy(mdp, q, entropy, optimum.actions)
        return (best.v, q), best.policy.pi

    _, (change, q_change), pi = jax.jvp(bellman, (moved,), (changes,), has_aux=True)
    followed = mdp
    if isinstance(kernel, Iterative):
        kernel = dataclasses.replace(kernel, tolerance=tolerance, merged=(), predecessors=None)
        if entropy is None:
            followed, pi = following(mdp, optimum.actions), jnp.ones_like(pi[:, :1])
    rests = resting_states(mdp, entropy, kernel)
    v_change = System(followed, going_on(pi, rests), kernel).values(change)
    # Without the checkpoint, a bare `grad` would keep rearranged copies of the transitions.
    onward = jax.checkpoint(type(mdp.storage).expect, prevent_cse=False)(mdp.storage, v_change)
    q_change += mdp.gamma * going_on(onward, rests)
    nothing: Any = zero_from_primal(optimum.actions, symbolic_zeros=True)
    zero = jnp.zeros_like(optimum.horizon)
    return optimum, Optimum(v_change, q_change, nothing, zero, zero)


def among_ties(mdp: MDP, tied: PairFlags) -> MDP:
    """The model whose soft optimum at τ = 1 is the most entropy that an optimal policy can collect."""
    return dataclasses.replace(mdp, rewards=jnp.zeros_like(mdp.rewards), mask=tied)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_slope_at_zero[T](slopes: Callable[..., T], optimal: T, entropy: AnyArray, *operands: PyTree) -> T:
    """`optimal`, such as V* and Q*, with the derivative in τ at τ = 0 that `slopes(optimal, *operands)` gives.

    The hard policy has no entropy. But the least bonus spreads it over all tied actions, so that V* grows
    like τ times the most entropy that they can collect.
    """
    return optimal


@functools.partial(with_slope_at_zero.defjvp, symbolic_zeros=True)
@rule_on_any_shards
def _add_slope[T](slopes: Callable[..., T], primals: tuple, tangents: tuple) -> tuple[T, T]:
    (optimal, entropy, *operands), (changes, entropy_change, *_) = primals, tangents
    if not isinstance(entropy_change, SymbolicZero):
        none = jax.tree.map(jnp.zeros_like, optimal)
        at_zero = lax.cond(entropy == 0, lambda: slopes(optimal, *operands), lambda: none)
        changes = jax.tree.map(lambda change, slope: change + slope * entropy_change, changes, at_zero)
    return with_slope_at_zero(slopes, *primals), changes
