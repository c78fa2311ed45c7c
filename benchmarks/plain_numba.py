"""What a researcher in a hurry would write: the closed form in plain loops, with one LU for both solves."""

import numba
import numpy as np


@numba.njit(fastmath=True, error_model="numpy", inline="always")
def _solve_both(matrix: np.ndarray, v: np.ndarray, visits: np.ndarray) -> None:
    """In place: v ← M⁻¹ v and visits ← M⁻ᵀ visits. M is diagonally dominant, so no row is swapped."""
    # Unsigned indices spare Numba its test for negative ones, which would keep the loops from vectorising.
    n = np.uint64(len(v))
    for k in range(n):
        reciprocal, after = 1 / matrix[k, k], np.uint64(k + 1)
        for i in range(after, n):
            factor = matrix[i, k] = matrix[i, k] * reciprocal
            for j in range(after, n):
                matrix[i, j] -= factor * matrix[k, j]
            v[i] -= factor * v[k]
        share = visits[k] = visits[k] * reciprocal
        for j in range(after, n):
            visits[j] -= matrix[k, j] * share
    for back in range(n):
        k = np.uint64(n - np.uint64(back + 1))
        rest, share = v[k], visits[k]
        for j in range(np.uint64(k + 1), n):
            rest -= matrix[k, j] * v[j]
        v[k] = rest / matrix[k, k]
        for j in range(k):
            visits[j] -= matrix[k, j] * share


@numba.njit(fastmath=True, error_model="numpy", parallel=True)
def ascend(
    starts: np.ndarray,
    P: np.ndarray,
    r: np.ndarray,
    mu: np.ndarray,
    gammas: np.ndarray,
    barriers: np.ndarray,
    steps: int,
    step_size: float,
) -> np.ndarray:
    """The last logits of each run of gradient ascent."""
    thetas, (n_states, n_actions) = starts.copy(), r.shape
    for run in numba.prange(len(thetas)):
        theta, gamma, weight = thetas[run], gammas[run], barriers[run] / n_states
        pi, matrix, v, visits = np.empty(r.shape), np.empty((n_states, n_states)), np.empty(n_states), mu.copy()
        for _ in range(steps):
            for s in range(n_states):
                top, mass = theta[s, 0], 0.0
                for a in range(1, n_actions):
                    top = max(top, theta[s, a])
                for a in range(n_actions):
                    pi[s, a] = np.exp(theta[s, a] - top)
                    mass += pi[s, a]
                for t in range(n_states):
                    matrix[s, t] = 0
                matrix[s, s], v[s], visits[s] = 1, 0, mu[s]
                for a in range(n_actions):
                    pi[s, a] /= mass
                    v[s] += pi[s, a] * r[s, a]
                    share = gamma * pi[s, a]
                    for t in range(n_states):
                        matrix[s, t] -= share * P[s, a, t]
            _solve_both(matrix, v, visits)
            for s in range(n_states):
                for a in range(n_actions):
                    onward = 0.0
                    for t in range(n_states):
                        onward += P[s, a, t] * v[t]
                    advantage = r[s, a] + gamma * onward - v[s]
                    theta[s, a] += step_size * (visits[s] * pi[s, a] * advantage + weight * (1 / n_actions - pi[s, a]))
    return thetas
