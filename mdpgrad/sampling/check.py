"""A statistical check of a sampled gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from mdpgrad.backend.memory import require_memory
from mdpgrad.backend.types import Numbers, PyTree
from mdpgrad.gradients.entries import checked_like, locate
from mdpgrad.gradients.objective import DEFAULT_POLICY, policy_gradient
from mdpgrad.gradients.precision import run_in_float64
from mdpgrad.gradients.verdict import Report, Verdict
from mdpgrad.model.checks import as_count
from mdpgrad.model.mdp import MDP
from mdpgrad.policies import Policy

_BATCH = 250
#: The chance, if the means are normal, of calling an unbiased estimator biased.
_FALSE_ALARM = 1e-5
#: An entry's mean is far from normal if fewer samples than this carry its variance.
_ENOUGH_SAMPLES = 30
#: For "agrees", a bias of this share of the gradient's largest entry must have shown in any entry.
_RESOLUTION = 0.1


@dataclass(frozen=True, repr=False)
class EstimatorReport(Report):
    """What `check_estimator` found. Print it for a summary."""

    #: The largest bias of any entry in standard errors, that entry, and the limit for `differs`.
    bias: float
    worst: str
    limit: float
    #: The variance of one estimate, summed over the entries.
    variance: float
    #: Entries that too few samples touched to judge.
    n_unjudged: int
    mean: PyTree
    standard_error: PyTree
    exact: PyTree

    def __repr__(self) -> str:
        return (
            f"{self.verdict}: the largest bias is {self.bias:.3g} standard errors (limit {self.limit:.3g}), "
            f"at {self.worst}\n  variance {self.variance:.4g}; {self.n_unjudged} entries had too few samples"
        )


def check_estimator(
    estimator: Callable[[Array, PyTree, MDP], PyTree],
    params: PyTree,
    mdp: MDP,
    *,
    samples: int = 5000,
    seed: int = 0,
    policy: Policy = DEFAULT_POLICY,
    mu: Numbers = None,
    barrier: Numbers = 0,
    entropy: Numbers = 0,
) -> EstimatorReport:
    """Compare the mean of a sampled gradient with the exact one, entry by entry.

    Each entry's score is |mean - exact|/standard error. The limit is the normal quantile at which an unbiased
    estimator fails once in 100,000 checks, with that chance shared among the entries (Bonferroni's correction).

    Args:
        estimator: a JAX function `(key, params, mdp) -> gradient`.
        samples: how many estimates to draw.
        seed: from which their keys are split.
        params, mdp, policy, mu, barrier, entropy: as in `objective`. They define the exact gradient.

    Examples:
        >>> import jax
        >>> import mdpgrad as mg
        >>> bandit = mg.envs.bandit([1, 0], gamma=0.5)
        >>> def noisy(key, theta, mdp):
        ...     return mg.policy_gradient(theta, mdp) + 0.1 * jax.random.normal(key, (1, 2))
        >>> mg.check_estimator(noisy, [[0, 0]], bandit).verdict
        'agrees'
    """
    samples = as_count("samples", samples, minimum=100)

    def check(model: MDP, estimator: Callable) -> EstimatorReport:
        exact = policy_gradient(params, model, policy=policy, mu=mu, barrier=barrier, entropy=entropy)
        theta = jax.device_put(policy.checked("params", params, model))

        def estimate(key: Array) -> PyTree:
            return checked_like("the result of estimator", estimator(key, theta, model), theta, policy, model)

        return _compare_samples(estimate, exact, samples, seed, policy, mdp)

    return run_in_float64(check, mdp, "estimator", estimator)


def _compare_samples(
    estimate: Callable[[Array], PyTree], exact: PyTree, samples: int, seed: int, policy: Policy, mdp: MDP
) -> EstimatorReport:
    truth, unravel = ravel_pytree(exact)
    # Each sample has a key, and its errors are held in four arrays of float64.
    require_memory(samples * (16 + 32 * truth.size), f"samples={samples} of {truth.size} parameters", "lower samples")
    scale = float(abs(truth).max()) or 1.0

    def error(key: Array) -> Array:
        return (ravel_pytree(estimate(key))[0] - truth) / scale

    keys = jax.random.split(jax.random.key(seed), samples)
    errors = np.asarray(jax.jit(lambda keys: lax.map(error, keys, batch_size=_BATCH))(keys), float)
    bias, squares = errors.mean(0), (errors - errors.mean(0)) ** 2
    standard_error, size = np.sqrt(squares.sum(0) / (samples - 1) / samples), np.asarray(truth, float) / scale
    rounding = np.finfo(mdp.dtype).eps ** 0.5

    # (Σ x²)²/Σ x⁴ is the effective number of samples behind an entry's variance.
    with np.errstate(invalid="ignore"):
        is_rare = squares.sum(0) ** 2 < _ENOUGH_SAMPLES * (squares**2).sum(0)
    # An entry that never varies belongs to a state that was never visited, unless none varies at all.
    is_rare |= (np.ptp(errors, axis=0) == 0) & np.ptp(errors, axis=0).any()
    scores = np.nan_to_num(np.where(is_rare, 0, abs(bias) / (standard_error + rounding)), nan=np.inf, posinf=np.inf)
    limit, worst = -NormalDist().inv_cdf(_FALSE_ALARM / (2 * len(size))), int(scores.argmax())
    unseen = np.where(is_rare, abs(size), limit * (standard_error + rounding))
    verdict: Verdict = "agrees" if (unseen < _RESOLUTION * abs(size).max()).all() else "unresolved"
    return EstimatorReport(
        verdict="differs" if scores[worst] > limit else verdict,
        bias=float(scores[worst]),
        worst=locate(exact, policy, mdp, worst)[0],
        limit=limit,
        variance=float(samples * ((scale * standard_error) ** 2).sum()),
        n_unjudged=int((is_rare & (size != 0)).sum()),
        mean=unravel(jnp.asarray(scale * (size + bias), truth.dtype)),
        standard_error=unravel(jnp.asarray(scale * standard_error, truth.dtype)),
        exact=exact,
    )
