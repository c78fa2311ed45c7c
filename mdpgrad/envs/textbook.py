"""Small models from the literature."""

import numpy as np
from jax.typing import DTypeLike

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.tracing import namespace
from mdpgrad.backend.types import Numbers
from mdpgrad.model.checks import as_array, as_count, as_shaped
from mdpgrad.model.layouts import require_room
from mdpgrad.model.mdp import MDP


def chain(H: int, *, gamma: Numbers = None, dtype: DTypeLike | None = None) -> MDP:
    """The chain on which policy gradients vanish (Agarwal, Kakade, Lee and Mahajan).

    The states are 0 to H + 1 and the start is 0, which leads to 1. From 1 to H, action 0 moves up and
    the other three move down. State H + 1 absorbs and pays 1 per step. In the two end states the four
    actions are copies of one. `gamma` defaults to H/(H + 1).
    """
    H = as_count("H", H)
    require_room(H + 2, 4, 1)
    states, gamma = np.arange(H + 2), H / (H + 1) if gamma is None else gamma
    successors = states[:, None, None] + np.array([1, -1, -1, -1])[None, :, None]
    successors[0], successors[-1] = 1, H + 1
    probabilities, rewards = np.ones(successors.shape), states == H + 1
    return MDP.from_successors(successors, probabilities, rewards, gamma=gamma, start=states == 0, dtype=dtype)


def non_concave(*, gamma: Numbers = 0.9, dtype: DTypeLike | None = None) -> MDP:
    """Five states on which the value is not concave in the parameters: V(0) = γ π(1|0) π(0|1).

    From the start 0, action 0 leads to 2 and action 1 to 1. From 1, action 0 pays 1 and leads to 3, and
    action 1 leads to 4. States 2 to 4 absorb.
    """
    successors, rewards = np.array([[2, 1], [3, 4], [2, 2], [3, 3], [4, 4]]), np.zeros((5, 2))
    rewards[1, 0] = 1
    return MDP.from_arrays(np.eye(5)[successors], rewards, gamma=gamma, start=np.eye(5)[0], dtype=dtype)


def bandit(rewards: Numbers = (1, 0), *, gamma: Numbers = 0, dtype: DTypeLike | None = None) -> MDP:
    """One state, with an action for each of the `rewards`."""
    rewards = as_array("rewards", rewards)
    if rewards.ndim != 1 or not rewards.size:
        raise InputError(f"rewards must be a list with one number for each arm, got shape {rewards.shape}")
    return MDP.from_arrays(np.ones((1, len(rewards), 1)), rewards[None], gamma=gamma, dtype=dtype)


def polytope(*, gamma: Numbers = 0.9, dtype: DTypeLike | None = None) -> MDP:
    """Two states and two actions, the usual model for drawing the polytope of value functions."""
    P = [[[0.7, 0.3], [0.99, 0.01]], [[0.2, 0.8], [0.99, 0.01]]]
    return MDP.from_arrays(P, [[-0.45, -0.1], [0.5, 0.5]], gamma=gamma, dtype=dtype)


def _neighbours(S: int) -> np.ndarray:
    """`[S, 3]`: the state to the left, the same one, and the one to the right, stopping at the ends."""
    return np.clip(np.arange(S)[:, None] + np.array([[-1, 0, 1]]), 0, S - 1)


def river_swim(S: int = 6, *, gamma: Numbers = 0.9, dtype: DTypeLike | None = None) -> MDP:
    """Strehl and Littman's RiverSwim, starting in state 0.

    Action 0 drifts left, and pays 5 at the left bank. Action 1 swims right: it gains a state with
    probability 0.3 and loses one with 0.1. At the right end it stays with 0.3, which pays 10,000.
    """
    S = as_count("S", S, minimum=2)
    require_room(S, 2, 3)
    probabilities, rewards = np.tile([[1, 0, 0], [0.1, 0.6, 0.3]], (S, 1, 1)), np.zeros((S, 2, 3))
    probabilities[-1, 1], rewards[0, 0], rewards[-1, 1, 2] = [0.7, 0, 0.3], 5, 10_000
    successors = np.repeat(_neighbours(S)[:, None], 2, 1)
    return MDP.from_successors(successors, probabilities, rewards, gamma=gamma, start=np.arange(S) == 0, dtype=dtype)


def forest(
    S: int = 3,
    *,
    wait_reward: Numbers = 4,
    cut_reward: Numbers = 2,
    fire: Numbers = 0.1,
    gamma: Numbers = 0.9,
    dtype: DTypeLike | None = None,
) -> MDP:
    """The MDP Toolbox's forest. The state is its age; action 0 waits and action 1 cuts.

    A `fire` or a cut resets the age to 0. The oldest forest pays `wait_reward` or `cut_reward`, and cutting
    one that is neither new nor oldest pays 1.
    """
    S = as_count("S", S, minimum=2)
    require_room(S, 2, 2)
    oldest = [as_shaped("wait_reward", wait_reward, ()), as_shaped("cut_reward", cut_reward, ())]
    fire, successors, xp = as_shaped("fire", fire, ()), np.zeros((S, 2, 2), int), namespace(fire, oldest)
    successors[:, 0, 1] = _neighbours(S)[:, 2]
    rewards = xp.concatenate([np.outer(np.arange(S - 1) > 0, [0.0, 1.0]), xp.asarray([oldest], float)])
    probabilities = xp.tile(xp.asarray([[fire, 1 - fire], [1.0, 0.0]]), (S, 1, 1))
    return MDP.from_successors(successors, probabilities, rewards, gamma=gamma, dtype=dtype)


def deep_sea(N: int = 10, *, gamma: Numbers = 0.99, dtype: DTypeLike | None = None) -> MDP:
    """Deep Sea, in which only N moves to the right in a row find the reward.

    State `row*N + column` starts at 0. Each step goes down a row, and left (action 0) or right (action 1,
    which costs 0.01/N). The last row ends the episode, and moving right from its last column pays 1.
    """
    N = as_count("N", N)
    require_room(N * N, 2, 1)
    rows, columns = np.divmod(np.arange(N * N), N)
    ending = np.repeat((rows == N - 1)[:, None], 2, 1)
    successors = np.minimum(rows + 1, N - 1)[:, None] * N + _neighbours(N)[columns][:, ::2]
    rewards = np.tile([0, -0.01 / N], (N * N, 1))
    rewards[-1, 1] += 1
    options = {"gamma": gamma, "start": np.arange(N * N) == 0, "ending": ending, "dtype": dtype}
    return MDP.from_successors(successors[:, :, None], ~ending[:, :, None], rewards, **options)
