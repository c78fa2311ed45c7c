"""Rules that end a run early. Any function from a `methods.Point` to a Boolean is one too."""

from mdpgrad.driver.stopping import Certified, GapBelow, GradientBelow

__all__ = ["Certified", "GapBelow", "GradientBelow"]
