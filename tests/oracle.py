"""Reference values from the definitions, in 120-digit arithmetic. Derivatives are central differences."""

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 120
STEP = mp.mpf(10) ** -30


def exact(x):
    return np.vectorize(mp.mpf, otypes=[object])(np.asarray(x, object) if np.ndim(x) else x)


def rounded(x):
    """To float64, with the differences' own noise at an exact zero removed."""
    x = np.asarray(x, object).astype(float)
    return np.where(abs(x) < 1e-55, 0, x)


def softmax(theta, mask=True):
    weights = np.vectorize(mp.exp, otypes=[object])(theta) * mask
    return weights / weights.sum(1, keepdims=True)


def log(x):
    return np.vectorize(lambda p: mp.log(p) if p else mp.mpf(0), otypes=[object])(x)


def linear_solve(matrix, b):
    return np.array(mp.lu_solve(mp.matrix(matrix.tolist()), mp.matrix(list(b))).T.tolist()[0], object)


def evaluate(pi, P, r, gamma, mu, entropy=0, **_):
    matrix = np.eye(len(r)) - (pi[:, :, None] * P).sum(1) * gamma
    bonus = -log(pi) * entropy
    v = linear_solve(matrix, (pi * (r + bonus)).sum(1))
    q = r + (P @ v) * gamma
    visits = linear_solve(matrix.T, mu)
    return {"v": v, "q": q, "advantage": q + bonus - v[:, None], "value": mu @ v, "visits": visits}


def objective(theta, mask, barrier=0, **model):
    pi = softmax(theta, mask)
    counts = exact(mask.sum(1).tolist())
    divergence = (-log(counts) - log(pi).sum(1) / counts).sum() / len(pi)
    return evaluate(pi, **model)["value"] - divergence * barrier


def gradient(function, x):
    result = np.empty(np.shape(x), object)
    for index in np.ndindex(result.shape):
        unit = np.zeros(result.shape, int)
        unit[index] = 1
        result[index] = directional(function, x, unit)
    return result


def directional(function, x, direction):
    step = direction.astype(object) * STEP
    return (function(x + step) - function(x - step)) / (2 * STEP)


def optimal_values(P, r, gamma, mask, **_):
    """Policy iteration, which is exact here."""
    actions = mask.argmax(1)
    while True:
        pi = exact(np.eye(mask.shape[1])[actions])
        result = evaluate(pi, P, r, gamma, pi[:, 0])
        gain = np.where(mask, result["advantage"], -1)
        if gain.max() < STEP:
            return result["v"]
        actions = gain.argmax(1)


def long_run(pi, P, r, entropy=0):
    """For one recurrent class. What a row lacks of 1 stays, so that P's rounding hides no tiny chance to leave."""
    moves = (pi[:, :, None] * P).sum(1)
    matrix, n = np.diag(moves.sum(1)) - moves + 1, len(r)
    rewards = (pi * (r - log(pi) * entropy)).sum(1)
    law = linear_solve(matrix.T, exact(np.ones(n)))
    gain = law @ rewards
    bias = linear_solve(matrix, rewards - gain)
    return {"value": gain, "v": bias - law @ bias, "occupancy": law}
