"""Finite differences as a third witness to a gradient."""

import numpy as np

from mdpgrad.backend.types import PyTree
from mdpgrad.gradients.entries import flattened, shaped_like
from mdpgrad.gradients.objective import objective_at
from mdpgrad.gradients.problem import Problem
from mdpgrad.gradients.verdict import RESOLUTION, Verdict


def finite_differences(
    params: PyTree,
    problem: Problem,
    claimed: np.ndarray,
    reference: np.ndarray,
    bound: np.ndarray,
    worst: int,
    objective_error: float,
) -> Verdict:
    """Test the formula along the gradient's signs, the worst entry, and a random direction.

    The slope along d is (L(θ + h d) - L(θ - h d)) / 2h, with h near eps^(1/4). Its error is the spread of that over
    h, 2h and 4h, plus the rounding of L divided by h, plus the gradient's own `bound` along d.
    """
    centre, eps = flattened(params), np.finfo(problem.mdp.dtype).eps
    length = 2.0 ** np.round(np.log2(eps) / 4)
    along_worst = np.arange(len(centre)) == worst
    outcome: Verdict = "unresolved"
    for direction in (np.sign(reference), along_worst, np.random.default_rng(0).choice([-1, 1], len(centre))):
        if not problem.policy.has_logits:
            # Probabilities move in proportion to their size, and must all stay probabilities.
            direction = direction * centre * max(1 - float(problem.mdp.gamma), 1e-4)
            ends = (shaped_like(params, centre + sign * 8 * length * direction) for sign in (1, -1))
            if any(problem.scores(end).min() < 0 for end in ends):
                continue
        lengths = length * np.array([1, 2, 4])
        # All six are under way before the first is waited for.
        levels = [objective_at(shaped_like(params, centre + h * direction), problem) for h in (*lengths, *-lengths)]
        ahead, behind = np.reshape([np.asarray(level, float) for level in levels], (2, -1))
        slopes = (ahead - behind) / (2 * lengths)
        # Truncation shows in the change with h. The parameters are rounded too when h is added to them.
        error = np.ptp(slopes) + (2 * objective_error + eps * abs(centre * reference) @ (direction != 0)) / length
        error += bound @ abs(direction)
        # At a kink, as of a utility with absolute values, the two sides differ. These weights cancel a parabola.
        error += abs((ahead + behind) @ [4, -5, 1]) / (4 * length)
        if error < RESOLUTION * abs(slopes[0]):
            if not abs(claimed @ direction - slopes[0]) <= error:
                return "differs"
            outcome = "agrees"
    return outcome
