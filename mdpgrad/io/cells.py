"""The numbers and names in a table's cells, as people type them."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.io.headers import CURRENCY_CODES, SPREADSHEET_ERROR
from mdpgrad.io.table_text import Table
from mdpgrad.model.labels import Name

_DECIMAL = re.compile(r"(?!0\d)[+-]?\d{1,18}(\.\d*)?")
_SIGN = rf"(?:[A-Z]{{0,2}}\$|[¢£¥₠-⃀]|{CURRENCY_CODES})"
_AMOUNT = re.compile(rf"([-+−(]?)\s*({_SIGN})?\s*(.*?)\s*({_SIGN})?(\)?)", re.DOTALL)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:([.,])\d{3})+")
_COMMA, _POINT = re.compile(r",\d*[^.]*$"), re.compile(r"\.\d*[^,]*$")


def decimal_mark(texts: Sequence[str], separator: str) -> str | None:
    """The mark that the numbers show beyond doubt, or that goes with the separator. None if unknown."""
    clear = [text for text in texts if not _GROUPED.fullmatch(text)]
    marks = {mark for mark, pattern in ((",", _COMMA), (".", _POINT)) if any(map(pattern.search, clear))}
    if marks:
        return marks.pop() if len(marks) == 1 else None
    return "." if separator != ";" and not any("," in text for text in texts) else None


def number(text: str, decimal: str | None) -> float:
    """A cell such as 0.25, 0,25, 25%, 1/4 or 10,000. Raises ValueError with the reason."""
    text = re.sub(r"^\((.*)\)$", r"-\1", text.replace("−", "-"))  # accountants put a loss in brackets
    if decimal is None and _GROUPED.fullmatch(text):
        raise ValueError('could have a decimal mark or a thousands mark; pass decimal="." or ","')
    decimal = decimal or ("," if _COMMA.search(text) else ".")
    grouping = "[" + (",.".replace(decimal, "")) + r"\s']"
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({grouping}\d{{3}})+({re.escape(decimal)}\d*)?", text):
        text = re.sub(grouping, "", text)
    try:
        if (decimal == "," and "." in text) or "_" in text:
            raise ValueError
        text = text.replace(decimal, ".")
        return float(text[:-1]) / 100 if text.endswith("%") else float(Fraction(text) if "/" in text else text)
    except (ValueError, ArithmeticError):
        raise ValueError("is not a number") from None


def _without_currency(name: str, cells: Sequence[object]) -> tuple[list[str], bool]:
    """And whether there was one."""
    parts = [_AMOUNT.fullmatch(str(cell).strip()).groups("") for cell in cells]  # type: ignore[union-attr]
    if len(signs := sorted({sign for _, before, _, after, _ in parts for sign in (before, after) if sign})) > 1:
        raise InputError(f"the {name} is in both {signs[0]} and {signs[1]}; convert it to one currency")
    return [opening + amount + closing for opening, _, amount, _, closing in parts], bool(signs)


def as_numbers(table: Table, names: Sequence[str], decimal: str | None) -> dict[str, np.ndarray]:
    """Columns as floats. Those that pandas left as text are read one distinct cell at a time."""
    import pandas

    fields = {name: table.fields[name] for name in names}
    numeric = {name: column.to_numpy(float) for name, column in fields.items() if column.dtype.kind in "iuf"}
    distinct = {name: pandas.factorize(fields[name]) for name in fields if name not in numeric}
    stripped = {name: _without_currency(name, cells) for name, (_, cells) in distinct.items()}
    if distinct and decimal is None:
        seen = ["0.5"] * any((values % 1 > 0).any() for values in numeric.values())
        for name, (texts, _) in stripped.items():
            seen += [text for text, cell in zip(texts, distinct[name][1], strict=True) if isinstance(cell, str)]
        # Money seldom has three decimals, so there 1.200 is in doubt whatever the separator.
        decimal = decimal_mark(seen, ";" if any(is_money for _, is_money in stripped.values()) else table.separator)
    for name, (codes, cells) in distinct.items():
        values = np.empty(len(cells))
        for code, (cell, text) in enumerate(zip(cells, stripped[name][0], strict=True)):
            try:
                values[code] = cell if isinstance(cell, float) else number(text, decimal)
            except ValueError as error:
                where = table.locate(int(np.argmax(codes == code)))
                raise InputError(f"{where}: the {name} {str(cell).strip()[:40]!r} {error}") from None
        numeric[name] = values[codes]
    for name, values in numeric.items():
        is_valid, rule = np.isfinite(values), "finite; to forbid an action, leave its rows out"
        if name == "probability":
            values = numeric[name] = values / (100 if "%" in str(fields[name].name) and values.max() > 1 else 1)
            is_valid, rule = (values >= -1e-9) & (values <= 1 + 1e-6), "between 0 and 1"
        if not is_valid[row := int(is_valid.argmin())]:
            raise InputError(f"{table.locate(row)}: the {name} is {values[row]:g}; it must be {rule}")
    return numeric


def _as_numbers_if_distinct(texts: np.ndarray) -> np.ndarray:
    """2 and 2.0 are one state, but 1.1 and 1.10, or 01 and 1, may be two."""
    if not all(isinstance(text, str) and _DECIMAL.fullmatch(text) for text in texts):
        return texts
    whole = [re.sub(r"\.0*$", "", text) for text in texts]
    if not any("." in text for text in whole):
        return np.array(list(map(int, whole)))
    return texts.astype(float) if len(set(whole)) == len(set(map(float, whole))) else texts


def numbered(table: Table, *fields: str) -> tuple[list[np.ndarray], list[Name]]:
    """Each cell's position among the names. Numbers are sorted, and other names keep their first order."""
    import pandas

    joined = pandas.concat([table.fields[field] for field in fields], ignore_index=True)
    # Parquet keeps a tuple as a list.
    codes, cells = pandas.factorize(joined.map(tuple) if isinstance(joined[0], list | np.ndarray) else joined)
    if cells.dtype.kind in "iuf":
        values = cells.to_numpy()
    else:
        texts = (x if isinstance(x, tuple) else unicodedata.normalize("NFC", str(x).strip()) for x in cells.tolist())
        values = np.fromiter(texts, object)
        for code, name in enumerate(values):
            if name == "" or (name[:1] == "#" and SPREADSHEET_ERROR.fullmatch(name)):
                column, row = divmod(int(np.argmax(codes == code)), len(table.frame))
                cause = f"the spreadsheet error {name}" if name else "blank"
                raise InputError(f"{table.locate(row)}: the {fields[column]} is {cause}, expected a name")
        values = _as_numbers_if_distinct(values)
    if values.dtype.kind == "f" and (abs(values) < 2**53).all() and (values % 1 == 0).all():
        values = values.astype(np.int64)
    positions, names = pandas.factorize(values, sort=values.dtype != object)
    return np.split(positions[codes], len(fields)), names.tolist()
