"""The jobs that QuantEcon and jaxdp share with mdpgrad."""

import chex
import jax.numpy as jnp
import jaxdp
import numpy as np
from jax import Array, lax
from models import dense_table, pair_matrix
from quantecon.markov import DiscreteDP
from scipy import sparse

import mdpgrad as mg

chex.disable_asserts()


def for_quantecon(mdp: mg.MDP) -> DiscreteDP:
    if mdp.successors is None:
        return DiscreteDP(np.array(mdp.rewards), np.array(mdp.transitions), float(mdp.gamma))
    pairs = np.divmod(np.arange(mdp.rewards.size), mdp.n_actions)
    # QuantEcon's episodes never end, so terminal states are absorbing.
    stays = np.flatnonzero(np.repeat(mdp.is_terminal, mdp.n_actions))
    matrix = pair_matrix(mdp)
    if stays.size:
        matrix += sparse.csr_array((np.ones(len(stays)), (stays, pairs[0][stays])), matrix.shape)
    return DiscreteDP(np.ravel(mdp.rewards).copy(), sparse.csr_matrix(matrix), float(mdp.gamma), *pairs)


def modified_policy_iteration(peer: DiscreteDP, tol: float) -> np.ndarray:
    """QuantEcon's values are within half of its epsilon."""
    return peer.solve("modified_policy_iteration", epsilon=2 * tol, max_iter=10**5).v


def for_jaxdp(mdp: mg.MDP) -> jaxdp.MDP:
    table = dense_table(mdp)
    rewards = jnp.broadcast_to(mdp.rewards[..., None], table.shape)
    return jaxdp.MDP(
        transition=table.transpose(1, 2, 0),
        reward=rewards.transpose(1, 0, 2),
        initial=mdp.start,
        terminal=jnp.zeros(mdp.n_states),
    )


def jaxdp_values(pi: Array, peer: jaxdp.MDP, gamma: Array) -> Array:
    return jaxdp.policy_eval.v(peer, pi.T, gamma)


def jaxdp_optimum(peer: jaxdp.MDP, gamma: Array) -> Array:
    """jaxdp leaves the loop to its caller. This one stops before it would evaluate a policy again."""
    method = jaxdp.PolicyIteration(gamma=gamma)
    first = method.init(peer, jaxdp.greedy_map.v(peer, jnp.zeros_like(peer.initial), gamma))

    def can_improve(state: jaxdp.PolicyIteration.State) -> Array:
        return (jaxdp.greedy_map.v(peer, state.v_val, gamma) != state.policy).any()

    return lax.while_loop(can_improve, lambda state: method.update(peer, state), first).v_val
