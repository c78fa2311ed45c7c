"""Policy classes: how parameters become a policy."""

from mdpgrad.backend.tracing import pytree
from mdpgrad.policies.approximate import MLP, LogLinear, Neural
from mdpgrad.policies.base import Policy
from mdpgrad.policies.proportional import Escort, Proportional
from mdpgrad.policies.tabular import Direct, Softmax

__all__ = ["MLP", "Direct", "Escort", "LogLinear", "Neural", "Policy", "Proportional", "Softmax", "pytree"]
