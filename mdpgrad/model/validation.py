"""The rules that a model's numbers obey, and the repair of rounding in them.

Each rule is written once, here or in `Checks`. Constructors, `MDP.replace` and the reader of saved models apply them.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mdpgrad.backend.tracing import is_traced, namespace
from mdpgrad.backend.types import AnyArray
from mdpgrad.model.checks import Checks, as_array, rounding_allowance
from mdpgrad.model.operator import Operator, row_sums
from mdpgrad.model.storage import Storage, divided_by

#: `1 - sum(others)` can come out this far below zero in single precision.
_NEGATIVE_ROUNDING = 2.4e-7
#: An operator's number of terms may be a wild overestimate, and is not allowed to excuse the rounding of more.
_MOST_PRINTED = 200

#: From a state and an action whose row does not sum to 1, to more words for the error.
type Hint = Callable[[tuple[int, ...]], str]


def _zero_unless(keep: AnyArray, values: AnyArray) -> Any:
    xp = namespace(keep, values)
    return values if xp is np and keep.all() else xp.where(keep, values, 0)


def _lift_rounding(probabilities: AnyArray) -> Any:
    """Raise entries that rounding took below zero to zero, leaving derivatives as they are."""
    if not is_traced(probabilities) and not probabilities.min() < 0:
        return probabilities
    below = _zero_unless((probabilities < 0) & (probabilities >= -_NEGATIVE_ROUNDING), probabilities)
    return probabilities - (jax.lax.stop_gradient(below) if is_traced(below) else below)


def check_mask(checks: Checks, mask: AnyArray) -> None:
    checks.require(
        mask.any(1),
        lambda at: f"mask leaves {checks.place(at)} with no action; if the episode ends there, mark it in terminal",
    )


def are_terminal(mask: AnyArray, ending: AnyArray, rewards: AnyArray | float, among: AnyArray | bool = True) -> Any:
    """The states whose only action pays nothing and ends the episode."""
    mask, ending, rewards, among = map(namespace(mask, ending, rewards, among).asarray, (mask, ending, rewards, among))
    return among & (mask.sum(-1) == 1) & (mask & (ending == 1) & (rewards == 0)).any(-1)


def check_rewards(checks: Checks, name: str, rewards: AnyArray, mask: AnyArray, terminal: AnyArray) -> Any:
    """The rewards, with zeros in terminal states and for non-finite ones of unavailable actions."""
    finite, terminal = namespace(rewards).isfinite(rewards), namespace(terminal).asarray(terminal)
    rewards = _zero_unless((mask | finite) & ~terminal[:, None], rewards)
    rule = "rewards must be finite (to forbid an action, use mask)"
    checks.entries(name, rewards, namespace(rewards).isfinite(rewards), rule)
    return rewards


def check_exit_rewards(checks: Checks, rewards: AnyArray, terminal: AnyArray) -> None:
    """Where rewards belong to states, some textbooks pay a terminal state's own and others do not.

    One that other states pay too, such as -1 everywhere, is taken for a filler.
    """
    if is_traced(rewards, terminal) or not terminal.any():
        return
    rewards, by_state = np.asarray(rewards), np.asarray(rewards)[:, 0]
    if ((rewards == by_state[:, None]) | ~np.isfinite(rewards)).all():
        checks.entries(
            "r",
            by_state,
            ~terminal | ~np.isfinite(by_state) | np.isin(by_state, [0, *by_state[~terminal]]),
            "that state is terminal, so it is unclear whether this is paid. If not, set it to 0. If it is paid once, "
            "as in Russell and Norvig, leave the state out of terminal, and give it ending 1 and rows of zeros (in a "
            "table, a row that is terminated)",
        )


def check_rows(
    checks: Checks, name: str, storage: Storage | Operator, ending: AnyArray, mask: AnyArray, hint: Hint | None = None
) -> Any:
    """Require each available row and its `ending` to be a distribution, and return their sums."""
    rule = "a probability must be a number of at least 0"
    if isinstance(storage, Operator):
        sums, allowance = as_array(name, row_sums(storage)), rounding_allowance(min(storage.n_terms, _MOST_PRINTED))
    else:
        weights = storage.probabilities()
        checks.require(
            weights >= 0, lambda at: f"{name} is {weights[at]} at {checks.place(storage.locate(at))}; {rule}"
        )
        sums = storage.pair_sums(weights)
        allowance = rounding_allowance(storage.pair_sums(weights > 0).astype(sums.dtype))
    checks.entries("ending", ending, ending >= 0, rule)
    mass = sums + ending

    def explain(at: tuple[int, ...]) -> str:
        subject = f"{name} and ending sum" if ending[at] else f"{name} sums"
        advice = hint(at) if hint else ""
        if mass[at] == 0:
            advice += "; if that action is unavailable there, say so in mask, and if the episode ends, in terminal"
        elif mass[at] < 1:
            advice += "; if its tail was cut off, renormalise it by dividing by its sum, or put the rest in ending"
        return f"{subject} to {mass[at]:.9g} at {checks.place(at)}, not 1{advice}"

    checks.require(~mask | (abs(mass - 1) <= allowance), explain)
    return mass


def check_contraction(checks: Checks, mass: AnyArray, gamma: AnyArray, mask: AnyArray) -> None:
    """Rows that are used as given may exceed 1 by rounding, but not by enough to undo the discount."""
    xp = namespace(mass, gamma, mask)
    excess = xp.asarray(mass) - 1 - 64 * np.finfo(mass.dtype).eps
    checks.require(
        ~xp.asarray(mask) | (excess <= (1 - xp.asarray(gamma)) / 10),
        lambda at: f"transitions sums to {mass[at]:.12g} at {checks.place(at)}, which is too much for this gamma",
    )


def renormalised(storage: Storage | Operator, mass: AnyArray) -> Storage | Operator:
    if not isinstance(storage, Operator):
        return divided_by(storage, mass)
    # A table of factors is as large as the rewards, so none is kept for the last bits.
    is_exact = not is_traced(mass) and max(mass.max() - 1, 1 - mass.min()) <= 4 * np.finfo(mass.dtype).eps
    return storage if is_exact else storage.scaled(1 / mass)


def without_ignored_rows(storage: Storage | Operator, ending: AnyArray, given: AnyArray) -> tuple[Any, Any]:
    """With zeros for the pairs that are not `given`, and for entries that rounding took below zero."""
    ending = _lift_rounding(_zero_unless(given, ending))
    if isinstance(storage, Operator):
        return storage if not is_traced(given) and given.all() else storage.scaled(given), ending
    probabilities = _lift_rounding(_zero_unless(storage.per_entry(given), storage.probabilities()))
    return storage.with_probabilities(probabilities), ending


def mean_rewards(storage: Storage, transition_rewards: Any) -> Any:
    """r(s, a) = Σ_t P(t | s, a) r(s, a, t). A transition that never happens may carry any reward."""
    probabilities = storage.probabilities()
    usable = (probabilities > 0) | namespace(transition_rewards).isfinite(transition_rewards)
    return storage.pair_sums(probabilities * _zero_unless(usable, transition_rewards))
