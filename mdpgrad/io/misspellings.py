"""Detect misspelt state names, each of which would otherwise become an additional state."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.tracing import is_traced
from mdpgrad.backend.types import Numbers
from mdpgrad.model.checks import Checks
from mdpgrad.model.labels import Name


def _generate_spellings(name: str) -> Iterator[str]:
    """Yield keys, of which two names share one if they differ in case, in punctuation at the ends, or by one letter.

    A "?" stands for a letter that is missing or wrong. Single letters are identifiers, so they must match.
    """
    yield (normalized := re.sub(r"^(\d+)\.0+$", r"\1", unicodedata.normalize("NFKC", name).casefold().strip(".,; ")))
    for word in re.finditer(r"[^\W\d_]{2,}", normalized):
        yield f"{normalized[: word.end()]}?{normalized[word.end() :]}"
        for index in range(*word.span()):
            yield from (f"{normalized[:index]}?{normalized[index:]}", f"{normalized[:index]}?{normalized[index + 1 :]}")
            if index + 1 < word.end():  # two swapped letters
                yield (
                    normalized[:index] + "<" + "".join(sorted(normalized[index : index + 2])) + normalized[index + 2 :]
                )
    yield "!" + re.sub(r"[\s_-]+(?=[^\W\d_])|(?<=[^\W\d_])[\s_]+", "", normalized)  # no spaces beside letters


def _extract_numbering(name: str) -> str:
    """Return the digits, Roman numerals, and a capital at the end of a word, as in goalA."""
    return "".join(re.findall(r"\d|\b[IVX]{1,4}\b|(?<=[a-z])[A-Z]\b", re.sub(r"\.0+$", "", name)))


def reject_misspelled_successors(names: list[Name], is_suspect: np.ndarray, locate_state: Callable[[int], str]) -> None:
    """Reject a state that has no rows if its name resembles another state's."""
    suspects = [(state, name) for state in np.flatnonzero(is_suspect).tolist() if isinstance(name := names[state], str)]
    # A digit within a word, as in w0rn, may be a wrong letter and not a number.
    suspects += [(state, re.sub(r"(?<=[^\W\d_])\d(?=[^\W\d_])", "x", name, count=1)) for state, name in suspects]
    state_by_spelling = {
        (_extract_numbering(name), x): state for state, name in suspects for x in _generate_spellings(name)
    }
    numbers = {numbering for numbering, _ in state_by_spelling}
    for other in (x for x in names if isinstance(x, str) and _extract_numbering(x) in numbers) if suspects else ():
        matches = (state_by_spelling.get((_extract_numbering(other), x)) for x in _generate_spellings(other))
        for state in (x for x in matches if x is not None and names[x] != other):
            raise InputError(
                f"{locate_state(state)}: the next state {names[state]!r} has no rows, and looks like a misspelling "
                f"of {other!r}; correct it, or list it in terminal if the episode does end there"
            )


def _is_start_state(checks: Checks, start: Numbers, state: int, state_count: int) -> bool:
    """Return whether `start` has `state` as a key or gives it a positive probability."""
    if isinstance(start, Mapping):
        return state in checks.labels.positions("start", start, "state", state_count)
    return start is not None and (is_traced(start) or checks.start(start, state_count, np.dtype(float))[state] > 0)


def reject_case_variants(
    checks: Checks, successors: np.ndarray, terminal: np.ndarray, start: Numbers, locate_state: Callable[[int], str]
) -> None:
    """Reject a state that nothing leads to if its name differs from another only in case.

    A name in `start` or `terminal` is intentional.
    """
    is_unreached = ~terminal
    is_unreached[successors] = False
    if not is_unreached.any():
        return
    names, variants = checks.labels.along("state", len(terminal)), dict[str, list[int]]()
    for state in np.flatnonzero(~terminal).tolist():
        if isinstance(name := names[state], str):
            variants.setdefault(name.casefold(), []).append(state)
    for group in (group for group in variants.values() if len(group) > 1):
        for state in reversed(group):  # the later spelling is more likely to be the mistake
            if is_unreached[state] and not _is_start_state(checks, start, state, len(names)):
                other = next(names[index] for index in group if index != state)
                raise InputError(
                    f"{locate_state(state)}: the state {names[state]!r} differs from {other!r} only in case, and no "
                    "transition leads to it; correct it, or name it in start if it is a separate state"
                )
