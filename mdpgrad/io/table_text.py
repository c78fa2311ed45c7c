"""The table that every reader returns, and the parser of delimited text."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.io.headers import LABEL_FIELDS, MAX_HEADER_ROWS, NUMBER_FIELDS, TableOptions, find_header

if TYPE_CHECKING:
    import pandas

#: The size limit of a table in any format, after decompression.
MAX_TABLE_BYTES = 2**30
#: The comma is last because the first separator that yields every field is used, and it may be a decimal mark.
_SEPARATORS = "\t;|,"
_MAX_HEADER_LENGTH = 2**16
_TOTAL = re.compile(r"(?i)\s*(grand )?(total|sum)s?\W*")


class Table(NamedTuple):
    #: The column of each field that the table has.
    fields: dict[str, "pandas.Series"]
    #: Every column.
    frame: "pandas.DataFrame"
    #: Formats a row index for an error message, as in "line 7".
    locate: Callable[[int], str]
    separator: str = ","

    @classmethod
    def from_frame(
        cls, frame: "pandas.DataFrame", indices: Mapping[str, int], locate: Callable[[int], str], separator: str = ","
    ) -> "Table":
        return cls({field: frame.iloc[:, index] for field, index in indices.items()}, frame, locate, separator)


def check_table_size(byte_count: int) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise InputError(
            f"the table takes at least {byte_count:,} bytes once unpacked, above the limit of {MAX_TABLE_BYTES:,}; "
            "use .npz"
        )


def drop_blank_rows(table: Table) -> Table:
    """Drop blank rows and a final row of totals. Raise if a row lacks only some fields."""
    empty = np.stack([column.isna().to_numpy() for column in table.fields.values()])
    kept = np.flatnonzero(~empty.all(0))
    if kept.size and _TOTAL.fullmatch(str(label := (last := table.frame.iloc[kept[-1]]).dropna().iloc[0])):
        is_name = sum((column == label).sum() for column in table.fields.values()) > 1
        kept = kept[:-1] if not is_name and (empty[:, kept[-1]].any() or (last == "-").any()) else kept
    if not kept.size:
        raise InputError("the table has no rows")
    if (partial := np.asarray(empty.any(0))[kept]).any():
        row = kept[partial.argmax()]
        is_truncated = (
            row == kept[-1] and (gaps := table.frame.iloc[row].isna()).is_monotonic_increasing and not gaps.iloc[1]
        )
        hint = "is the file cut short?" if is_truncated else "fill it in, or delete the row if it is a total or a note"
        raise InputError(f"{table.locate(row)} has no {list(table.fields)[empty[:, row].argmax()]}; {hint}")
    if len(kept) == empty.shape[1]:
        return table
    fields = {name: column.iloc[kept] for name, column in table.fields.items()}
    return Table(fields, table.frame.iloc[kept], lambda row: table.locate(kept[row]), table.separator)


def _has_leading_zeros(text: bytes) -> bool:
    """Return whether any cell begins like 07. Chunks that fit the cache make this several times faster."""
    for piece in (np.frombuffer(text[at : at + 2**17 + 2], np.uint8) for at in range(0, len(text), 2**17)):
        found = np.flatnonzero((piece[1:-1] == ord("0")) & (piece[:-2] - np.uint8(ord(".")) > 11))  # after no digit
        if np.isin(piece[found[piece[found + 2] - np.uint8(ord("0")) < 10]], list(b',;\t| "\r\n')).any():
            return True
    return text.startswith(b"0") and text[1:2].isdigit()


def parse_text(text: bytes, options: TableOptions) -> Table:
    """Parse UTF-8 `text`, after detecting its separator and its header row."""
    import pandas

    lines = list(itertools.islice(io.TextIOWrapper(io.BytesIO(text), "utf-8", newline=""), MAX_HEADER_ROWS))
    if not lines:
        raise InputError("the file is empty")
    if (position := text.find(b"\0")) >= 0:  # pandas would silently end the cell there
        raise InputError(f"line {len(text[: position + 1].splitlines())} has a NUL byte; pass encoding, if it is whole")

    def split_line(line: str, separator: str) -> list[str]:
        return next(csv.reader([line[:_MAX_HEADER_LENGTH]], delimiter=separator, skipinitialspace=True))

    separators = [separator for separator in _SEPARATORS if any(separator in line for line in lines)] or [","]
    headers = {x: find_header([split_line(line, x) for line in lines], options) for x in separators}
    separator, header = min(headers.items(), key=lambda item: (len(item[1].missing), item[1].row_index))
    skipped, first_line = header.row_index, header.data_index + 1
    location = f"line {skipped + 1}, {lines[skipped].strip()[:100]!r},"
    location += f" the likeliest header of the first {MAX_HEADER_ROWS}," * bool(options.has_header and header.missing)
    indices = header.resolve_indices(location, options)
    # An unbalanced quote in a title would consume the table. Blank lines preserve the line numbers.
    text = b"\n" * skipped + text[len("".join(lines[:skipped]).encode()) :]
    arguments = {"sep": separator, "skiprows": skipped, "header": 0 if header.data_index > skipped else None}
    arguments |= {"index_col": False, "skip_blank_lines": False, "skipinitialspace": True}
    arguments |= {"keep_default_na": False, "na_values": [""]}

    def read_frame(text_indices: list[int]) -> "pandas.DataFrame":
        try:
            with warnings.catch_warnings(action="error", category=pandas.errors.ParserWarning):
                warnings.simplefilter("ignore", pandas.errors.DtypeWarning)  # such columns are read again as text
                return pandas.read_csv(io.BytesIO(text), dtype=dict.fromkeys(text_indices, str), **arguments)
        except (pandas.errors.ParserError, pandas.errors.ParserWarning) as error:
            cause = f"line {first_line} has more cells than the header" if isinstance(error, Warning) else str(error)
            cause = cause.removeprefix("Error tokenizing data. C error: ").strip()
            raise InputError(f"{cause}; is the file cut short, or does a cell hold an unquoted separator?") from None

    # Type inference is several times faster, but only the text distinguishes 1.10 from 1.1, or 1.200 from 1200.
    frame, labels = read_frame([]), [field for field in LABEL_FIELDS if field in indices]
    kinds = {field: pandas.api.types.infer_dtype(frame.iloc[:, index]) for field, index in indices.items()}
    is_same_kind = kinds["state"] == kinds.get("next_state", kinds["state"])
    others = {kinds[field] for field in labels} - {"string"}
    is_lossless = is_same_kind and (not others or (others == {"integer"} and not _has_leading_zeros(text)))
    text_fields, numbers = [] if is_lossless else labels, [field for field in NUMBER_FIELDS if field in indices]
    if separator == ";" or options.decimal == "," or any(kinds[x] not in ("integer", "floating") for x in numbers):
        text_fields += numbers
    frame = read_frame([indices[field] for field in text_fields]) if text_fields else frame
    return Table.from_frame(frame, indices, lambda row: f"line {first_line + row}", separator)
