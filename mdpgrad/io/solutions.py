"""A solution as CSV or JSON."""

import json
import math
from pathlib import Path

from mdpgrad.backend.errors import InputError
from mdpgrad.io.atomic import atomic, check_writable
from mdpgrad.values.solution import Solution


def check_solution_path(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".csv", ".json"):
        raise InputError(f"a solution is written as .csv or .json, got {path.name!r}")
    check_writable(path, overwrite)


def _as_text(name: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if isinstance(name, str) and name.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else name


def write_solution(solution: Solution, path: Path) -> None:
    frame = solution.to_frame().reset_index()
    with atomic(path) as draft:
        if path.suffix.lower() == ".csv":
            # The byte-order mark tells spreadsheets that the names are UTF-8.
            frame.map(_as_text).to_csv(draft, index=False, encoding="utf-8-sig")
        else:
            frame = frame.astype(object).mask(frame.isin([math.inf, -math.inf]), frame.astype(str))  # JSON has no ∞
            draft.write_text(json.dumps(frame.to_dict("records"), indent=1), encoding="utf-8")
