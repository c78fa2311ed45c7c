"""Built-in models."""

from mdpgrad.envs.grid import gridworld
from mdpgrad.envs.random import garnet
from mdpgrad.envs.textbook import bandit, chain, deep_sea, forest, non_concave, polytope, river_swim

__all__ = ["bandit", "chain", "deep_sea", "forest", "garnet", "gridworld", "non_concave", "polytope", "river_swim"]
