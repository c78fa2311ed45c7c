"""Read the rows of a table from a file in any supported format, or from a DataFrame."""

import contextlib
import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mdpgrad.backend.errors import InputError
from mdpgrad.io import table_text
from mdpgrad.io.headers import SPREADSHEET_ERROR, Header, TableOptions
from mdpgrad.io.table_text import Table, check_table_size, drop_blank_rows, parse_text
from mdpgrad.io.workbooks import read_workbook

if TYPE_CHECKING:
    import pandas

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".gz", ".xlsx", ".parquet")
#: A cell that is not a comment: a number with an optional unit, a flag or a spreadsheet error.
_DATA_CELL = re.compile(rf"(?i)\W*\d[\W\d]*(e[+-]?\d+)?\s*[^\W\d]*|true|false|yes|no|{SPREADSHEET_ERROR.pattern}")


@contextlib.contextmanager
def _translate_read_errors(suffix: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ImportError:
        raise ImportError(f'reading {suffix} files needs pip install "mdpgrad[tables]"') from None
    except Exception as error:  # the libraries raise many exception types for a corrupt file
        raise InputError(f"it cannot be read as {suffix}: {error}") from None


def _read_text(path: Path, encoding: str | None) -> bytes:
    """Return the contents as UTF-8, without a byte-order mark."""
    is_compressed = path.suffix.lower() == ".gz"
    with (gzip.open if is_compressed else open)(path, "rb") as file:
        check_table_size(len(data := file.read(table_text.MAX_TABLE_BYTES + 1 if is_compressed else -1)))
    try:
        is_ascii = not encoding and data.isascii()
        return data if is_ascii else data.decode(encoding or "utf-8").removeprefix("\ufeff").encode()
    except UnicodeError:
        raise InputError(f"the file is not {encoding or 'UTF-8'} text; pass its encoding, such as cp1252") from None


def _read_parquet(path: Path) -> "pandas.DataFrame":
    """Decode in batches up to the size limit. The sizes in the file's metadata are those of the encoded columns."""
    import pyarrow.dataset  # type: ignore[import-untyped]

    # For a single file, partitioning would turn parent directories such as gamma=0.9 into columns.
    dataset, batches, byte_count = pyarrow.dataset.dataset(path, partitioning="hive" if path.is_dir() else None), [], 0
    for batch in dataset.to_batches():
        # The batches of a categorical column share its dictionary, so only the indices count.
        byte_count += sum(getattr(column, "indices", column).nbytes for column in batch.columns)
        check_table_size(byte_count)
        batches.append(batch)
    return pyarrow.Table.from_batches(batches, dataset.schema).to_pandas()


def _convert_frame(frame: "pandas.DataFrame", options: TableOptions) -> Table:
    """Treat the named levels of the index as columns."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    indices = Header.from_cells(list(frame.columns), options).resolve_indices("the table", options)
    return Table.from_frame(frame, indices, lambda row: f"row {frame.index[row]}")


def _reject_unlisted_data(table: Table, options: TableOptions) -> None:
    """Without a header, only its cells distinguish a column of comments from one of durations."""
    listed = set(map(str, [*options.columns.values(), *options.ignore]))
    for index, column in table.frame.items():
        is_unlisted = str(index).isdecimal() and str(index) not in listed
        for cell in column.dropna().unique() if is_unlisted else ():
            if _DATA_CELL.fullmatch(text := str(cell).strip()):
                raise InputError(
                    f"{table.locate(int(column.isin([cell]).argmax()))} has {text!r} in column {index}, which columns "
                    f"does not list. It could be a duration or a stage; map it to a field with columns, or pass "
                    f"ignore=[{index}] (--read ignore={index}) to load the model without it"
                )


def _read_file(path: Path, options: TableOptions) -> Table:
    check_table_size(path.stat().st_size)
    with _translate_read_errors(suffix := path.suffix.lower()):
        if suffix == ".xlsx":
            return read_workbook(path, options)
        contents = _read_parquet(path) if suffix == ".parquet" else _read_text(path, options.encoding)
    return drop_blank_rows((parse_text if isinstance(contents, bytes) else _convert_frame)(contents, options))


def read_table(source: "Path | pandas.DataFrame", options: TableOptions) -> Table:
    suffix = source.suffix.lower() if isinstance(source, Path) else None
    if options.sheets is not None and suffix != ".xlsx":
        raise InputError(f"sheet is {options.sheets}, but applies only to .xlsx, got {suffix or 'a DataFrame'}")
    table = drop_blank_rows(_convert_frame(source, options)) if suffix is None else _read_file(source, options)
    if not options.has_header:
        _reject_unlisted_data(table, options)
    return table
