"""A compiled simulator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from mdpgrad.backend.memory import require_memory
from mdpgrad.backend.programs import program
from mdpgrad.backend.shards import varying
from mdpgrad.backend.summaries import summary
from mdpgrad.backend.types import Numbers
from mdpgrad.model.checks import Checks, as_array, as_count
from mdpgrad.model.mdp import MDP, check_single, start_distribution
from mdpgrad.model.storage import pick
from mdpgrad.values.evaluation import checked_policy


class Episodes(NamedTuple):
    """What `rollout` returns. After an episode's end `active` is false, rewards are 0, and its state stays."""

    states: Int[Array, "episodes horizon"]
    actions: Int[Array, "episodes horizon"]
    #: The model's mean reward for the state and action.
    rewards: Float[Array, "episodes horizon"]
    active: Bool[Array, "episodes horizon"]

    def __repr__(self) -> str:
        return summary(self)


def first_states(key: Array, mu: Float[Array, " S"], episodes: int) -> Int[Array, " episodes"]:
    return jax.random.choice(jax.random.fold_in(key, 0), len(mu), (episodes,), p=mu).astype(jnp.int32)


def transition(key: Array, time: Array, mdp: MDP, pi: Array, states: Array) -> tuple[Array, Array, Array]:
    """Each episode's action, its next state, and whether it goes on."""
    key = jax.random.fold_in(key, time + 1)
    for_action, for_ending, for_state = jax.random.uniform(key, (3, len(states)), mdp.dtype)
    actions = pick(pi[states], for_action)
    goes_on = for_ending >= mdp.ending[states, actions]
    return actions, jnp.where(goes_on, mdp.storage.sample(states, actions, for_state), states), goes_on


def rollout(key: Array, mdp: MDP, pi: Numbers, *, horizon: int, episodes: int = 1, mu: Numbers = None) -> Episodes:
    """Sample `episodes` episodes of at most `horizon` steps, starting from `mu` (by default `mdp.start`).

    `pi` is probabilities `[S, A]` or integer actions `[S]`. The discount plays no part.

    Examples:
        >>> import jax
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> mg.rollout(jax.random.key(0), bandit, [0], horizon=3).rewards.tolist()
        [[1.0, 1.0, 1.0]]
    """
    check_single(mdp)
    checks = Checks(mdp.labels)
    mu, pi = start_distribution(checks, mdp, mu), checked_policy(checks, mdp, as_array("pi", pi))
    horizon, episodes = as_count("horizon", horizon), as_count("episodes", episodes)
    # A step has two 32-bit integers, a reward and a flag, and transposing them makes a copy.
    size = 2 * episodes * horizon * (9 + mdp.dtype.itemsize)
    require_memory(size, f"episodes={episodes} with horizon={horizon}", "lower either, and sample in several calls")
    sampled = _rollout(key, mdp, pi, mu, horizon, episodes)
    return sampled._replace(rewards=checks.poison(sampled.rewards))


@program(n_static=2)
def _rollout(key: Array, mdp: MDP, pi: Array, mu: Array | None, horizon: int, episodes: int) -> Episodes:
    def one_step(carry: tuple[Array, Array], time: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        states, active = carry
        actions, following, goes_on = transition(key, time, mdp, pi, states)
        now = (states, actions, jnp.where(active, mdp.rewards[states, actions], 0), active)
        return (jnp.where(active, following, states), active & goes_on), now

    start = (first_states(key, mdp.start if mu is None else mu, episodes), jnp.ones(episodes, bool))
    _, by_time = lax.scan(one_step, varying(start), jnp.arange(horizon))
    return Episodes(*(table.T for table in by_time))
