"""A policy class that holds the user's code, as compiled programs take it."""

from jax import Array

from mdpgrad.backend.traces import Traced, is_built_in, trace
from mdpgrad.backend.tracing import pytree, static
from mdpgrad.backend.types import PyTree
from mdpgrad.policies.base import Policy


@pytree
class TracedPolicy:
    """What the objective and its gradient need of a `Policy`."""

    scores: Traced
    project: Traced
    own_bound: Traced | None
    has_logits: bool = static()

    def pull_back_bound(self, params: PyTree, mask: Array, bound: Array) -> PyTree:
        if self.own_bound is not None:
            return self.own_bound(params, mask, bound)
        return Policy.pull_back_bound(self, params, mask, bound)  # type: ignore[arg-type]


def as_it_is_now(policy: Policy, params: PyTree, mask: Array, like_scores: Array) -> Policy | TracedPolicy:
    """For parameters of these shapes."""
    if is_built_in(policy):
        return policy
    has_own_bound = type(policy).pull_back_bound is not Policy.pull_back_bound
    return TracedPolicy(
        trace(policy.scores, params, mask),
        trace(policy.project, params, mask),
        trace(policy.pull_back_bound, params, mask, like_scores) if has_own_bound else None,
        policy.has_logits,
    )
