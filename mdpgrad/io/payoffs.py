"""Whether a file's numbers are rewards or costs."""

import re

from mdpgrad.backend.errors import InputError


def is_minimised(name: object, minimize: bool | None, is_cost: bool) -> bool:
    """For the column or array of this `name`, which was taken for the costs or else for the rewards."""
    if is_cost and minimize is not None and not minimize:
        raise InputError(f"{str(name).strip()!r} is read as costs; to maximise it, also name it as the reward")
    if not is_cost and minimize is None and re.search(r"(?:(?<![A-Za-z])(?i:costs?)|Costs?)(?![a-z])", str(name)):
        raise InputError(
            f"{str(name).strip()!r} looks like costs, but is read as rewards; name it as the cost to minimise it, or "
            "pass minimize=False (--read maximize) to maximise it"
        )
    return is_cost or bool(minimize)
