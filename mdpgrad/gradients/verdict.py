"""What the checks of a gradient conclude."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["agrees", "differs", "unresolved"]

#: A comparison counts where its own error is below this share of the derivative.
RESOLUTION = 0.01


@dataclass(frozen=True, repr=False)
class Report:
    #: "unresolved" means that nothing differs, but a wrong gradient could have passed too.
    verdict: Verdict

    @property
    def ok(self) -> bool:
        """Whether no error was found, which includes "unresolved". The report itself is true only for "agrees"."""
        return self.verdict != "differs"

    def __bool__(self) -> bool:
        return self.verdict == "agrees"
