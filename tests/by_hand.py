"""Policy gradients in plain NumPy, as a check on the library's loops."""

import types

import numpy as np
from models import dense_table


def softmax(theta, mask):
    weights = np.where(mask, np.exp(theta - np.where(mask, theta.real, -np.inf).max(1, keepdims=True)), 0)
    return weights / weights.sum(1, keepdims=True)


def evaluate(mdp, pi, *, rewards=None, entropy=0, mu=None, gamma=None):
    """It takes complex numbers too, for `slope`."""
    P, mask, gamma = np.asarray(dense_table(mdp)), np.asarray(mdp.mask), float(mdp.gamma) if gamma is None else gamma
    mu, log_pi = np.asarray(mdp.start if mu is None else mu), np.log(np.where(mask, pi, 1))
    r = np.asarray(mdp.rewards if rewards is None else rewards) - entropy * log_pi
    matrix = np.eye(len(P)) - gamma * np.einsum("sa,sat->st", pi, P)
    v, visits = np.linalg.solve(matrix, (pi * r).sum(1)), np.linalg.solve(matrix.T, mu)
    advantage, occupancy = np.where(mask, r + gamma * P @ v - v[:, None], 0), (1 - gamma) * visits
    fields = {"pi": pi, "log_pi": log_pi, "v": v, "value": mu @ v, "visits": visits, "advantage": advantage}
    return types.SimpleNamespace(**fields, occupancy=occupancy, state_action_occupancy=occupancy[:, None] * pi)


def objective(mdp, theta, *, barrier=0, utility=lambda e: e.value, policy=softmax, **options):
    mask = np.asarray(mdp.mask)
    e, uniform = evaluate(mdp, policy(theta, mask), **options), mask / mask.sum(1, keepdims=True)
    return utility(e) - barrier * (uniform * (np.log(np.where(mask, uniform, 1)) - e.log_pi)).sum(1).mean()


def slope(function, theta):
    """By a complex step, which is exact to rounding and uses no formula for the gradient."""
    units = np.eye(theta.size).reshape(-1, *theta.shape)
    return np.reshape([function(theta + 1e-30j * unit).imag / 1e-30 for unit in units], theta.shape)


def gradient(mdp, theta, **options):
    return slope(lambda x: objective(mdp, x, **options), theta)


def ascend(mdp, theta, steps, step_size, **options):
    """Each of `step_size`, `barrier` and `entropy` may be a function of the step."""
    for step in range(steps):
        now = {name: x(step) if name in ("barrier", "entropy") and callable(x) else x for name, x in options.items()}
        theta = theta + float(step_size(step) if callable(step_size) else step_size) * gradient(mdp, theta, **now)
    return theta
