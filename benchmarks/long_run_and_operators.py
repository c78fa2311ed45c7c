"""Rows for the average reward, and for a model that is given as an operator."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from large_models import errors_within
from models import garnet, pair_matrix
from scipy import stats
from timing import Race, Row

import mdpgrad as mg

TOL = 1e-6


def savings(n_assets: int, n_incomes: int, gamma: float) -> Race:
    """Log income is an AR(1) by Tauchen's method, utility is CRRA, and the action is next period's assets."""
    shocks = np.linspace(-3, 3, n_incomes) * 0.1 / np.sqrt(1 - 0.9**2)
    edges = np.concatenate([[-np.inf], (shocks[1:] + shocks[:-1]) / 2, [np.inf]])
    Q = np.diff(stats.norm.cdf(edges[None], 0.9 * shocks[:, None], 0.1))
    assets = np.linspace(0.01, 5, n_assets)
    spent = 1.01 * assets[:, None, None] + np.exp(shocks)[None, :, None] - assets
    rewards = np.where(spent > 0, -1 / np.where(spent > 0, spent, 1), -np.inf)
    shape = (n_assets * n_incomes, n_assets)
    mdp = mg.MDP.from_operator(
        lambda v: (v.reshape(n_assets, n_incomes) @ Q.T).ravel(),
        rewards.reshape(shape),
        gamma=gamma,
        mask=spent.reshape(shape) > 0,
        afterstates=np.arange(n_assets) * n_incomes + np.arange(shape[0])[:, None] % n_incomes,
    )

    @jax.jit
    def optimistic_policy_iteration(rewards: Array, Q: Array, tol: float) -> Array:
        """With 100 steps a round, until a round moves v by no more than `tol`."""

        def one_round(last: tuple[Array, Array]) -> tuple[Array, Array]:
            v, _ = last
            policy = (rewards + gamma * (v @ Q.T).T[None]).argmax(2)
            paid = jnp.take_along_axis(rewards, policy[..., None], 2)[..., 0]
            new = lax.fori_loop(0, 100, lambda _, v: paid + gamma * jnp.take_along_axis(v @ Q.T, policy, 0), v)
            return new, abs(new - v).max()

        return lax.while_loop(lambda last: last[1] > tol, one_round, (jnp.zeros(rewards.shape[:2]), jnp.inf))[0].ravel()

    plain = functools.partial(optimistic_policy_iteration, *jax.device_put((rewards, Q)))
    return Race(
        lambda: mg.solve(mdp, tol=TOL).v, {"plain JAX": lambda: plain(TOL)}, errors_within(TOL, lambda: plain(1e-11))
    )


def queue(n_states: int, gamma: float) -> mg.MDP:
    """Jobs arrive with chance 0.3, and a faster server costs more. Each waiting job costs too."""
    speeds, length = np.array([0.2, 0.35, 0.5, 0.65]), np.arange(n_states)[:, None]
    successors = np.clip(length[..., None] + np.array([[[1, -1, 0]]]), 0, n_states - 1).repeat(4, 1)
    probabilities = np.broadcast_to(np.stack([0.3 + 0 * speeds, speeds, 0.7 - speeds], 1), successors.shape)
    return mg.MDP.from_successors(successors, probabilities, -length / n_states - speeds**2, gamma=gamma)


def average(model: Callable[[int, float], mg.MDP], n_states: int) -> Race:
    import mdpsolver

    mdp = model(n_states, 0.99)
    P, r = pair_matrix(mdp), np.asarray(mdp.rewards)
    # Actions first, since NumPy is slow to reduce a short last axis.
    by_action = P[np.arange(r.size).reshape(r.shape).T.ravel()], r.T.copy()

    def bounds(v: np.ndarray) -> tuple[np.ndarray, float, float]:
        new = (by_action[1] + (by_action[0] @ v).reshape(by_action[1].shape)).max(0)
        return new, (change := new - v).min(), change.max()

    def relative_value_iteration(tol: float) -> float:
        v, low, high = bounds(np.zeros(len(r)))
        while high - low > 2 * tol:
            v, low, high = bounds(v - v[0])
        return (low + high) / 2

    peer = mdpsolver.model()
    tables = {"rewards": r, "tranMatProbs": mdp.transitions, "tranMatColumns": mdp.successors}
    peer.mdp(**{name: np.asarray(x).tolist() for name, x in tables.items()})

    def with_mdpsolver(**options: object) -> float:
        """It would otherwise start from its last answer."""
        peer.solve(tolerance=2 * TOL, criterion="average", **start, **options)
        return sum(bounds(np.array(peer.getValueVector()))[1:]) / 2

    start = {"initPolicy": r.argmax(1).tolist(), "initValueVector": r.max(1).tolist()}
    baselines = {"SciPy": lambda: relative_value_iteration(TOL), "mdpsolver": with_mdpsolver}
    baselines["mdpsolver, value iteration"] = functools.partial(with_mdpsolver, algorithm="vi")
    check = errors_within(TOL, lambda: relative_value_iteration(1e-9))
    return Race(lambda: mg.solve(mdp, criterion="average", tol=TOL).value, baselines, check)


ROWS = {
    "savings": Row("`solve` to 1e-6, savings 150 × 100 × 150", lambda: savings(150, 100, 0.98), 1.5),
    "savings-odd": Row("`solve` to 1e-6, savings 310 × 23 × 310", lambda: savings(310, 23, 0.96), 1.5),
    "average-small": Row("average reward to 1e-6, Garnet 10⁴", lambda: average(garnet, 10**4), 2),
    "average-large": Row("average reward to 1e-6, Garnet 10⁵", lambda: average(garnet, 10**5), 2),
    "average-queue": Row("average reward to 1e-6, queue of 10⁴", lambda: average(queue, 10**4), 2, repeats=1),
}
