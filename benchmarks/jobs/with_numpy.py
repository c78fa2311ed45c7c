"""The jobs in NumPy, by the closed form and with all runs in one array. It reads JAX's random starts from a file."""

import numpy as np
from problems import BARRIER, DECAYS, MOMENTA, Job, report

job = Job.asked_for()


def run(theta: np.ndarray, P: np.ndarray, r: np.ndarray, mu: np.ndarray, gamma: float) -> np.ndarray:
    (n_states, n_actions), velocity, curve = r.shape, 0, []
    if job.name == "rule":
        theta = np.broadcast_to(theta, (len(MOMENTA), len(DECAYS), *theta.shape))
    for _ in range(job.steps + 1):
        pi = np.exp(theta - theta.max(-1, keepdims=True))
        pi /= pi.sum(-1, keepdims=True)
        matrix = np.eye(n_states) - gamma * (pi[..., None, :] @ P)[..., 0, :]
        v = np.linalg.solve(matrix, (pi * r).sum(-1, keepdims=True))
        visits = np.linalg.solve(matrix.mT, mu[:, None])
        q = r + gamma * (v.reshape(-1, n_states) @ P.reshape(-1, n_states).T).reshape(pi.shape)
        move = visits * pi * (q - v) + BARRIER / n_states * (1 / n_actions - pi)
        if job.name == "rule":
            move = velocity = MOMENTA.reshape(-1, 1, 1, 1, 1) * velocity + move - DECAYS.reshape(-1, 1, 1, 1) * theta
        theta = theta + job.step_size * move
        curve.append(v[..., 0] @ mu)
    return curve[-1]


starts = np.load("starts.npz").values()
report([run(theta, *model) for theta, model in zip(starts, job.models(), strict=True)])
