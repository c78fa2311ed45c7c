"""Comparing a formula with autodiff, entry by entry, and saying what was found."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mdpgrad.backend.types import PyTree
from mdpgrad.gradients.entries import flattened, locate, shaped_like
from mdpgrad.gradients.problem import Problem
from mdpgrad.gradients.rounding import RoundingBounds
from mdpgrad.gradients.verdict import RESOLUTION, Report, Verdict
from mdpgrad.policies import Policy

#: A formula may lose digits to Q - V or to row swaps, as long as an entry keeps this share of them.
DIGITS_KEPT = 0.4


@dataclass(frozen=True)
class Entry:
    """One entry of the gradient, by both routes."""

    name: str
    index: tuple[int, ...]
    formula: float
    autodiff: float
    #: The largest difference that rounding explains.
    bound: float

    @property
    def relative_error(self) -> float:
        difference = abs(self.formula - self.autodiff)
        return difference / abs(self.autodiff) if self.autodiff else difference and difference * np.inf


@dataclass(frozen=True, repr=False)
class GradientReport(Report):
    """What `check_gradient` or a check of second order found. Print it for a summary."""

    #: The entry that comes closest to its bound, or exceeds it most.
    worst: Entry
    n_entries: int
    n_differing: int
    #: Entries in which an error of 1% could pass, and others that are 0 to rounding, as at a tie.
    n_unresolved: int
    n_zero: int
    #: What directional finite differences say of a formula for the gradient.
    finite_differences: Verdict | None
    #: Likely causes of a mismatch.
    notes: tuple[str, ...]
    formula: PyTree
    autodiff: PyTree
    #: For each entry, the largest difference that rounding explains.
    bound: PyTree

    def __repr__(self) -> str:
        summary = f"{self.n_differing} of {self.n_entries} entries differ from autodiff by more than rounding"
        if self.verdict == "agrees":
            summary = f"all {self.n_entries} entries match autodiff within their own rounding bounds"
        elif self.verdict == "unresolved":
            summary = "no entry differs from autodiff, but rounding could hide an error here"
        witness = {"agrees": "agree", "differs": "contradict the formula", "unresolved": "cannot resolve it"}
        worst, zeros = self.worst, f", and {self.n_zero} are zero to rounding" * bool(self.n_zero)
        return "\n  ".join(
            [
                f"{self.verdict}: {summary}",
                f"{self.n_unresolved} of {self.n_entries} entries could not be resolved to {RESOLUTION:.0%}{zeros}",
                f"worst entry: {worst.name}, relative error {worst.relative_error:.2g}",
                f"formula {worst.formula:.17g}, autodiff {worst.autodiff:.17g}, bound {worst.bound:.2g}",
                *([f"finite differences {witness[self.finite_differences]}"] if self.finite_differences else []),
                *(note.replace("γ", "gamma") for note in self.notes),  # a pipe on Windows has no Greek
            ]
        )


def compared(
    quantity: str,
    formula: PyTree,
    autodiff: PyTree,
    bounds: RoundingBounds,
    problem: Problem,
    policy: Policy,
    input_dtype: np.dtype,
    third_witness: Callable[[np.ndarray, np.ndarray, np.ndarray, int], Verdict] | None = None,
) -> GradientReport:
    """`input_dtype` is that of the user's model, which `problem` may hold in a higher precision.

    `third_witness` gets the formula, autodiff, the bounds and the position of the worst entry.
    """
    mdp = problem.mdp
    claimed, reference, careful, textbook = map(flattened, (formula, autodiff, bounds.careful, bounds.textbook))
    eps = float(np.finfo(mdp.dtype).eps)
    # An exact zero has no digits of its own to keep, so it is measured against the largest entry.
    size = np.where(abs(reference) <= careful, abs(reference).max() * (reference == 0), abs(reference))
    bound = careful + np.minimum(textbook, size * eps**DIGITS_KEPT)
    if (input_eps := float(np.finfo(input_dtype).eps)) > eps:
        # The formula may use the constants from which the model was rounded, such as 0.99 for float32(0.99).
        bound += np.minimum(textbook * (input_eps / eps), size * input_eps**0.5)
    difference = np.nan_to_num(abs(claimed - reference), nan=np.inf, posinf=np.inf)
    differing = difference > bound
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        worst = int(np.lexsort((difference, np.where(difference > 0, difference / bound, 0)))[-1])

    witness = third_witness(claimed, reference, bound, worst) if third_witness else None
    resolved = bound < RESOLUTION * abs(reference)
    # A zero has no digits to check. Its bound must be small beside its own terms, and beside the gradient.
    residue, is_narrow = flattened(bounds.residue), bound <= RESOLUTION * abs(reference).max()
    could_be_zero = abs(reference) <= np.minimum(residue, bound + np.finfo(mdp.dtype).tiny / eps**2)
    is_zero = ~resolved & resolved.any() & could_be_zero & (careful <= residue / eps**0.5) & is_narrow
    unresolved = ~resolved & ~is_zero
    verdict: Verdict = "unresolved" if unresolved.any() else "agrees"
    if differing.any() or witness == "differs":
        verdict = "differs"
    entry = Entry(*locate(autodiff, policy, mdp, worst), *(float(x[worst]) for x in (claimed, reference, bound)))
    notes = _likely_causes(quantity, claimed, reference, bound, textbook, float(mdp.gamma)) if differing.any() else ()
    if verdict == "unresolved" and not problem.kernel.by_entry:
        notes += ('solver="iterative" is accurate only relative to the largest value; leave it out',)
    if mdp.dtype == np.float32 and verdict != "differs":
        notes += ("the formula or the operator computes in float32, so the bounds are wide; use float64 in it",)
    return GradientReport(
        verdict=verdict,
        worst=entry,
        n_entries=len(bound),
        n_differing=int(differing.sum()),
        n_unresolved=int(unresolved.sum()),
        n_zero=int(is_zero.sum()),
        finite_differences=witness,
        notes=notes,
        formula=formula,
        autodiff=autodiff,
        bound=shaped_like(autodiff, bound),
    )


def _likely_causes(
    quantity: str, claimed: np.ndarray, reference: np.ndarray, bound: np.ndarray, textbook: np.ndarray, gamma: float
) -> tuple[str, ...]:
    if not np.isfinite(claimed).all():
        return ("the formula gives NaN or infinity",)
    if not claimed.any():
        return ("the formula gives only zeros",)
    clearest = np.argmax(abs(reference) / np.maximum(bound, np.finfo(float).tiny))
    if abs(reference[clearest]) > 100 * bound[clearest] and abs(claimed - reference)[clearest] > bound[clearest]:
        factor = claimed[clearest] / reference[clearest]
        uncertainty = 2 * bound[clearest] / abs(reference[clearest])
        if factor and (abs(claimed / factor - reference) <= bound + uncertainty * abs(reference)).all():
            known = {
                1 - gamma: ", which is 1 - γ: is a factor 1/(1 - γ) missing?",
                1 / (1 - gamma or 1): ", which is 1/(1 - γ): is that factor applied twice?",
                -1: ": is it the gradient of a loss?",
            }
            meaning = next((text for value, text in known.items() if np.isclose(factor, value, 1e-4, 0)), "")
            return (f"the formula is a constant multiple of the {quantity}, {factor:.9g} times it{meaning}",)
    if (abs(claimed - reference) <= bound + textbook).all():
        return (
            "cancellation in Q - V, or row swaps in a linear solve, may explain the mismatch: take Q "
            "relative to the leading action before averaging, as evaluate(...).advantage does",
        )
    return ()
