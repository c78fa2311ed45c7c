"""Claims, and the verdicts that measurements give them."""

import io
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from mdpgrad.backend.types import Numbers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Outcome = Literal["holds", "violated", "hypothesis unmet"]
#: What a quantity is, and its values.
Named = tuple[str, Numbers]

#: Relative room for rounding where a bound is attained.
_ROUNDING = 1e-9


class Claim:
    """That one quantity is at most another, which a theorem promises if its hypothesis is met.

    Of arrays it keeps the case with the least room to spare, among those that meet the hypothesis if any does.
    """

    def __init__(self, text: str, smaller: Named, larger: Named, hypothesis_met: Numbers = True) -> None:
        (self.measured_name, measured), (self.bound_name, bound) = smaller, larger
        measured, bound, met = (x.ravel() for x in np.broadcast_arrays(measured, bound, hypothesis_met))
        with np.errstate(invalid="ignore", divide="ignore"):
            excess = np.where(bound > 0, measured / bound - 1, measured - bound)
        worst = np.argmax(np.where(met | ~met.any(), excess, -np.inf))
        self.text, self.hypothesis_met = text, bool(met[worst])
        self.measured, self.bound = float(measured[worst]), float(bound[worst])

    @property
    def verdict(self) -> Outcome:
        if not self.hypothesis_met:
            return "hypothesis unmet"
        return "holds" if self.measured <= self.bound + _ROUNDING * abs(self.bound) else "violated"


@dataclass(frozen=True)
class Finding:
    """A section of the report."""

    title: str
    text: str
    figure: "Figure"
    claims: list[Claim]
    _image: io.BytesIO = field(default_factory=io.BytesIO, init=False)

    def draw(self) -> bytes:
        """The figure as a PNG, with a legend below each panel, where it can cover no curve. It is drawn once."""
        if not self._image.tell():
            for ax in self.figure.axes:
                ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3, fontsize="small", frameon=False)
            self.figure.set_figheight(4.3)
            self.figure.savefig(self._image, format="png", dpi=140)
        return self._image.getvalue()
