"""What the theorems on policy gradients promise for a model, beside the quantities that they bound.

Everything here works under `jit` and `vmap`, for any reward range, and with masks and episode ends.
"""

from mdpgrad.theory.barrier import barrier_certificate, barrier_schedule
from mdpgrad.theory.constants import (
    mismatch,
    monotone_step_size,
    reward_range,
    safe_step_size,
    smoothness,
    softmax_gap_bound,
    stationary_point_bound,
)
from mdpgrad.theory.derivatives import chain_derivative_bound, derivative_norm
from mdpgrad.theory.gaps import gap_bound, gradient_domination, lojasiewicz, performance_difference
from mdpgrad.theory.rates import (
    mirror_descent_gap_bound,
    natural_gradient_gap_bound,
    projected_gradient_steps,
    q_natural_gradient_gap_bound,
    soft_natural_gradient_bound,
    surrogate_error,
)
from mdpgrad.theory.regret import gap

__all__ = [
    "barrier_certificate",
    "barrier_schedule",
    "chain_derivative_bound",
    "derivative_norm",
    "gap",
    "gap_bound",
    "gradient_domination",
    "lojasiewicz",
    "mirror_descent_gap_bound",
    "mismatch",
    "monotone_step_size",
    "natural_gradient_gap_bound",
    "performance_difference",
    "projected_gradient_steps",
    "q_natural_gradient_gap_bound",
    "reward_range",
    "safe_step_size",
    "smoothness",
    "soft_natural_gradient_bound",
    "softmax_gap_bound",
    "stationary_point_bound",
    "surrogate_error",
]
