"""Select the worksheets of an Excel workbook and read them as one table."""

import bisect
import contextlib
import itertools
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mdpgrad.backend.errors import InputError
from mdpgrad.io.headers import (
    HEADERS,
    MAX_HEADER_ROWS,
    NUMBER_FIELDS,
    Header,
    TableOptions,
    find_header,
    find_model_quantity,
)
from mdpgrad.io.table_text import Table, check_table_size, drop_blank_rows

#: A header with this many fields marks a table even if another is missing, so that a typo cannot hide a worksheet.
_MIN_MATCHED_FIELDS = 3
#: Replaces the value of a formula that has none saved. It matches `SPREADSHEET_ERROR`.
_UNEVALUATED = "#UNEVALUATED!"


class _Worksheet(NamedTuple):
    """An openpyxl worksheet as its saved values and, if any of them may be missing, as its formulas."""

    values: Any
    formulas: Any
    #: Whether the workbook requests recalculation on opening. XlsxWriter does, and saves 0 for every formula.
    needs_recalculation: bool

    def convert_cell(self, cell: Any, formula_cell: Any = None) -> object:
        """Return the value. An error cell keeps its text, which pandas would turn into NaN."""
        value = cell.value
        is_placeholder = cell.data_type == "n" and (value is None or (value == 0 and self.needs_recalculation))
        if is_placeholder and formula_cell is not None and formula_cell.data_type == "f":
            return _UNEVALUATED
        if isinstance(value, float) and value.is_integer():
            return int(value)
        return None if isinstance(value, str) and not value.strip() else value

    def read_rows(self, row_count: int | None = None) -> list[list[object]]:
        """Return the rows without their trailing blanks."""
        views = [view for view in (self.values, self.formulas) if view is not None]
        for view in views:
            view.reset_dimensions()  # some programs write wrong dimensions
        aligned_rows = zip(*(view.iter_rows(max_row=row_count) for view in views), strict=True)
        rows = [list(map(self.convert_cell, *cells)) for cells in aligned_rows]
        for row in rows:
            while row and row[-1] is None:
                row.pop()
        return rows or [[]]


def _has_table(rows: list[list[object]], header: Header, options: TableOptions) -> bool:
    matched = {field.replace("cost", "reward") for field in header.matches} & {*options.required, "action"}
    field_count = len(matched) + any(map(find_model_quantity, header.unused))
    return (not header.missing or field_count >= _MIN_MATCHED_FIELDS) and any(rows[header.data_index :])


def _is_continuation(rows: list[list[object]], header: Header) -> bool:
    """Return whether the first row below any titles has a value for each field of `header`, and a valid probability."""
    row = next((row for row in rows if len(row) - row.count(None) > 1), [])
    cells = {field: row[indices[0]] if indices[0] < len(row) else None for field, indices in header.matches.items()}
    return None not in cells.values() and isinstance(p := cells.get("probability"), int | float) and 0 <= p <= 1


def _find_tables(worksheets: Mapping[str, _Worksheet], options: TableOptions) -> list[str]:
    """Return the titles of the worksheets that hold a table, or that continue one without repeating its header."""
    rows = {title: worksheet.read_rows(2 * MAX_HEADER_ROWS) for title, worksheet in worksheets.items()}
    headers = {title: find_header(rows[title][:MAX_HEADER_ROWS], options) for title in rows}
    tables = {title: header for title, header in headers.items() if _has_table(rows[title], header, options)}
    return [x for x in rows if x in tables or any(_is_continuation(rows[x], header) for header in tables.values())]


def _select_worksheets(worksheets: Mapping[str, _Worksheet], options: TableOptions) -> list[str]:
    """Return the titles that `options.sheets` selects, or else that of the one visible worksheet with a table."""
    visible = {title: worksheet for title, worksheet in worksheets.items() if worksheet.values.sheet_state == "visible"}
    listing = ", ".join(repr(title) + " (hidden)" * (title not in visible) for title in worksheets)
    if options.sheets is None:
        titles = list(visible) if len(worksheets) == 1 else _find_tables(visible, options)
        if len(titles) > 1:
            raise InputError(
                f"the worksheets {', '.join(map(repr, titles))} each hold a table; pass sheet= with one of them, or "
                "with a list to concatenate (--read sheet=..., repeated)"
            )
        if not titles:
            raise InputError(
                f"no visible worksheet has a table with the fields {', '.join(options.required)}; the worksheets are "
                f"{listing}. Pass columns= for other headers, or sheet= to select a worksheet"
            )
        return titles
    known = {str(index): title for index, title in enumerate(worksheets)}
    titles = [x if isinstance(x, str) and x in worksheets else known.get(str(x), "") for x in options.sheets]
    if not titles or not all(titles) or len(set(titles)) < len(titles):
        raise InputError(f"sheet is {options.sheets}, expected distinct names, or indices from 0, among {listing}")
    return titles


def _read_worksheet(worksheet: _Worksheet, options: TableOptions) -> Table:
    import pandas

    rows, name = worksheet.read_rows(), f"worksheet {worksheet.values.title!r}"
    header = find_header(rows[:MAX_HEADER_ROWS], options)
    indices = header.resolve_indices(f"{name}, row {header.row_index + 1},", options)
    width = max(map(len, rows))
    data = [row + [None] * (width - len(row)) for row in rows[header.data_index :]]
    frame = pandas.DataFrame(data, columns=[*header.cells, *map(str, range(len(header.cells), width))], dtype=object)
    table = drop_blank_rows(Table.from_frame(frame, indices, lambda row: f"{name}, row {header.data_index + 1 + row}"))
    for field, column in table.fields.items():
        if (is_unevaluated := column == _UNEVALUATED).any():
            raise InputError(
                f"{table.locate(int(is_unevaluated.argmax()))}: the {field} is a formula with no saved value; "
                "recalculate and save the workbook in a spreadsheet program"
            )
    return table


def _get_units(table: Table) -> dict[str, str]:
    """Map each field to its header if that may carry a unit, as "Cost (EUR)" does, and otherwise to ""."""
    headers = {field: re.sub(r"[\s_]", "", str(column.name).lower()) for field, column in table.fields.items()}
    return {field: x if field in NUMBER_FIELDS and x not in HEADERS[field] else "" for field, x in headers.items()}


def _concatenate_tables(tables: Sequence[Table]) -> Table:
    import pandas

    first, *others = tables
    for table in others:
        if _get_units(table) != _get_units(first):
            expected, actual = ([column.name for column in compared.fields.values()] for compared in (first, table))
            raise InputError(
                f"the table at {table.locate(0)} has the columns {actual}, expected the same fields and units as in "
                f"the first worksheet of sheet, {expected}"
            )
    offsets = [0, *itertools.accumulate(len(table.frame) for table in tables)]

    def locate(row: int) -> str:
        index = bisect.bisect(offsets, row) - 1
        return tables[index].locate(row - offsets[index])

    fields = {
        field: pandas.concat([table.fields[field] for table in tables], ignore_index=True).rename(column.name)
        for field, column in first.fields.items()
    }
    frames = [table.frame.loc[:, ~table.frame.columns.duplicated()] for table in tables]
    return Table(fields, pandas.concat(frames, ignore_index=True), locate)


def read_workbook(path: Path, options: TableOptions) -> Table:
    import openpyxl  # type: ignore[import-untyped]

    with zipfile.ZipFile(path) as archive:
        check_table_size(sum(member.file_size for member in archive.infolist()))
        xml = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".xml"))
    needs_recalculation = bool(re.search(rb'fullCalcOnLoad="(1|true)"', xml))
    # openpyxl parses either values or formulas. Skip the second pass if a reliable value follows every formula.
    has_suspect_formula = re.search(rb"[/:]f>" if needs_recalculation else rb"[/:]f>(?!<v>[^<])", xml)
    with contextlib.ExitStack() as stack:

        def open_workbook(data_only: bool) -> Any:
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=data_only, keep_links=False)
            return stack.enter_context(contextlib.closing(workbook))

        formulas = open_workbook(data_only=False) if has_suspect_formula else None
        worksheets = {
            values.title: _Worksheet(values, None if formulas is None else formulas[values.title], needs_recalculation)
            for values in open_workbook(data_only=True).worksheets
        }
        titles = _select_worksheets(worksheets, options)
        return _concatenate_tables([_read_worksheet(worksheets[title], options) for title in titles])
