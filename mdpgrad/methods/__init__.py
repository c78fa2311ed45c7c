"""Update rules."""

from mdpgrad.methods.actor_critic import ActorCritic
from mdpgrad.methods.base import Method
from mdpgrad.methods.gradient_ascent import Armijo, GradientAscent, NormalizedGradient, ProjectedGradient
from mdpgrad.methods.natural import MirrorDescent, NaturalGradient, QNaturalGradient
from mdpgrad.methods.point import Point, Values
from mdpgrad.methods.primal_dual import PrimalDual
from mdpgrad.methods.reinforce import Reinforce
from mdpgrad.methods.trust_region import PPO, TRPO

__all__ = [
    "PPO",
    "TRPO",
    "ActorCritic",
    "Armijo",
    "GradientAscent",
    "Method",
    "MirrorDescent",
    "NaturalGradient",
    "NormalizedGradient",
    "Point",
    "PrimalDual",
    "ProjectedGradient",
    "QNaturalGradient",
    "Reinforce",
    "Values",
]
