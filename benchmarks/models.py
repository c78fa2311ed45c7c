"""The models of the benchmarks, and the forms in which the baselines take them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

import mdpgrad as mg

#: For the wide benchmarks: the actions at each number of states, and the numbers of states of each kind of model.
ACTIONS = {3: 2, 7: 50, 21: 4, 33: 3, 48: 10, 100: 5, 350: 2, 1000: 3}
STATES = {"dense": list(ACTIONS), "sparse": [21, 48, 350], "narrow": [33, 100, 1000]}


def dense(n_states: int, n_actions: int, concentration: float = 1) -> mg.MDP:
    rng = np.random.default_rng(0)
    P, r = rng.dirichlet(np.full(n_states, concentration), (n_states, n_actions)), rng.random((n_states, n_actions))
    return mg.MDP.from_arrays(P, r, gamma=0.9)


def garnet(n_states: int, gamma: float) -> mg.MDP:
    return mg.envs.garnet(0, n_states, 4, 5, gamma=gamma)


def grid(n_states: int, gamma: float) -> mg.MDP:
    """A square on which one move in five slips sideways, with a reward for being in the far corner."""
    side, moves = round(n_states**0.5), jnp.array([(0, -1), (1, 0), (0, 1), (-1, 0)])

    def step(state: Array, action: Array) -> tuple:
        cells = jnp.clip(jnp.stack(divmod(state, side)) + moves[(action + jnp.array([0, 1, 3])) % 4], 0, side - 1)
        return cells @ jnp.array([side, 1]), jnp.array([0.8, 0.1, 0.1]), 1.0 * (state == side**2 - 1)

    return mg.MDP.from_function(step, side**2, 4, gamma=gamma)


def scattered_grid(n_states: int, gamma: float) -> mg.MDP:
    """With a random reward for each state."""
    mdp = grid(n_states, gamma)
    return mdp.replace(rewards=np.repeat(np.random.default_rng(0).random((mdp.n_states, 1)), 4, 1))


def ring_operator(n_states: int, gamma: float) -> mg.MDP:
    """Each of four actions jumps its own distance along a ring, or with chance 0.3 slips back by one."""

    def expect(v: Array) -> Array:
        return jnp.stack([0.7 * jnp.roll(v, -jump) + 0.3 * jnp.roll(v, 1) for jump in (1, 3, 1000, 70001)], 1)

    return mg.MDP.from_operator(expect, np.random.default_rng(0).random((n_states, 4)), gamma=gamma)


def maze(seed: int, side: int) -> mg.MDP:
    cells = np.where(np.random.default_rng(seed).random((side, side)) < 0.25, "#", ".")
    cells[0, 0], cells[-1, -1] = "S", "G"
    return mg.envs.gridworld(list(map("".join, cells)), gamma=0.95, slip=0.1)


def drawn(kind: str, n_states: int, n_actions: int, key: Array) -> mg.MDP:
    """A random model that is "dense", or has three successors: anywhere ("sparse") or nearby ("narrow")."""
    if kind == "sparse":
        return mg.envs.garnet(key, n_states, n_actions, 3, gamma=0.9)
    draws = jax.random.uniform(key, (n_states, n_actions, 1 + (n_states if kind == "dense" else 6)))
    rewards, weights = draws[..., 0], draws[..., 1 : None if kind == "dense" else 4] ** 4
    probabilities = weights / weights.sum(2, keepdims=True)
    if kind == "dense":
        return mg.MDP.from_arrays(probabilities, rewards, gamma=0.9)
    nearby = jnp.arange(n_states)[:, None, None] + (7 * draws[..., 4:]).astype(int) - 3
    return mg.MDP.from_successors(nearby % n_states, probabilities, rewards, gamma=0.9)


def wide_models(words: list[str], turn: int) -> list[tuple[str, int, int]]:
    """The kinds and numbers of states that are among `words`, or else every third model, beginning at `turn`."""
    kinds, sizes = ([each for each in known if str(each) in words] for known in (STATES, ACTIONS))
    models = [(kind, x, ACTIONS[x]) for kind in kinds or STATES for x in STATES[kind] if x in (sizes or ACTIONS)]
    return models if kinds or sizes else models[turn % 3 :: 3]


def dense_table(mdp: mg.MDP) -> Array:
    if mdp.successors is None:
        return mdp.transitions
    states, actions, _ = np.indices(mdp.successors.shape)
    empty = jnp.zeros((mdp.n_states, mdp.n_actions, mdp.n_states))
    return empty.at[states, actions, mdp.successors].add(mdp.transitions)


def pair_matrix(mdp: mg.MDP) -> sparse.csr_array:
    rows = np.repeat(np.arange(mdp.rewards.size), mdp.successors.shape[2])
    return sparse.csr_array(
        (np.ravel(mdp.transitions), (rows, np.ravel(mdp.successors))), (mdp.rewards.size, mdp.n_states)
    )
