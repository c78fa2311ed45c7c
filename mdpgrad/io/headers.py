"""Locate a table's header row and assign its columns to fields."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from mdpgrad.backend.errors import InputError

#: The default headers of each field, in lower case and without spaces or punctuation.
HEADERS = {
    "state": ("state", "idstatefrom", "fromstate", "statefrom", "from", "source", "currentstate", "s"),
    "action": ("action", "idaction", "a"),
    "next_state": ("nextstate", "idstateto", "tostate", "stateto", "to", "next", "target", "successor", "s'"),
    "probability": ("probability", "prob", "p"),
    "reward": ("reward", "r"),
    "cost": ("cost",),
    "terminated": ("terminated", "done", "terminal", "isterminated", "isdone", "isterminal", "episodeend"),
}
LABEL_FIELDS, NUMBER_FIELDS = ("state", "action", "next_state"), ("probability", "reward", "cost")
#: The number of leading rows that are searched for the header.
MAX_HEADER_ROWS = 50
CURRENCY_CODES = "USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|NZD|INR|KRW|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|SGD|HKD|TRY|RUB"
#: The text of a failed spreadsheet formula, such as #REF!, in a workbook or in its CSV export.
SPREADSHEET_ERROR = re.compile(r"#(?:¡|¿)?[A-Z][A-Z/0_]+[!?]|#N/[AD]|#NV|#GETTING_DATA")
_BRACKETED_UNIT = re.compile(r"[(\[].*[)\]]\s*$")
#: A reward or cost header with a unit outside brackets, as in "cost_usd" or "Costs per day".
_UNIT = re.compile(rf"(?i)^\s*(cost|reward)s?(?:[\W_]+(?:in[\W_]+)?(?:{CURRENCY_CODES})?)?(?:\s*(?:/|per\b).*)?$")

_TIME_UNIT = "seconds|secs?|minutes?|mins|hours?|hrs?|days|weeks|months|quarters|years|steps|periods"
#: Quantities that change a model, so that their columns must not be dropped. Patterns search `_split_words(header)`.
_MODEL_QUANTITIES = {
    "an episode end": (
        r"\b(terminals?|terminat(ed|es|ions?)|absorbing|game over|dones|done flag|(episode|next|is) done)\b"
        r"|\bepisode (end(s|ed)?|over)$|\bends? (of )?episode|^(is )?(ends?|ended|ending|final)$"
    ),
    "a discount": r"discount|\b(gamma|beta|γ|β|interest rate)\b|^(df|disc( factor| rate)?)$",
    "a stage": (
        r"\b((id)?(stage|period|epoch)s?|timesteps?|time (step|index)|step|horizon|day|week|month|quarter|year|season"
        r"|p[eé]riod[eo]|stufe|[eé]tap[ae])\b|^(t|h|round|phase|cycle)$"
    ),
    "a duration": (
        r"duration|sojourn|dauer\b|zeit\b|\b((?!date)\w*time|times$|cycle length|elapsed|delay|interval"
        rf"|length of stay|{_TIME_UNIT}|dt|δ ?t|delta t|tau|τ|dur|dur[eé]e|temps|duraci[oó]n"
        r"|tiempo)\b|^(wait|stay|t (in )?(s|ms|min|h|d))$"
    ),
}
_EDIT_VERB = "created|updated|modified|edited|entered"
#: Words that mark a column as an annotation, as in "Notes on duration" or "Time updated".
_ANNOTATION = re.compile(
    r"\b(notes?|comments?|remarks?|descriptions?|time stamp)\b"
    rf"|\btime (last )?({_EDIT_VERB})$|\b({_EDIT_VERB}) time$"
)


def _normalize_header(header: object) -> str:
    return re.sub(r"[^\w']|_", "", str(header).lower())


def _split_words(header: str) -> str:
    """Return the lower-case words of `header`, without a trailing unit unless that is a unit of time."""
    if re.search(rf"(?i)[(\[](in )?({_TIME_UNIT}|min|ms|h)[)\]]\s*$", header):
        header = _BRACKETED_UNIT.sub(" duration", header)
    header = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _BRACKETED_UNIT.sub("", header))
    words = " ".join(re.findall(r"[^\W\d_]+", header.lower().replace("/", " per ")))
    return re.sub(r" per (unit (of )?)?(time step|\w+)$", "", words) or words


def find_model_quantity(header: str) -> str | None:
    """Return what a column or array with this name appears to hold, or None if dropping it is harmless."""
    if SPREADSHEET_ERROR.fullmatch(header):
        return "a spreadsheet error"
    words = _split_words(header)
    matches = (quantity for quantity, pattern in _MODEL_QUANTITIES.items() if re.search(pattern, words))
    return None if _ANNOTATION.search(words) else next(matches, None)


@dataclass(frozen=True)
class TableOptions:
    """The options of `load` that describe a table, and the fields that the table must have."""

    #: "cost" satisfies a required "reward".
    required: Sequence[str]
    columns: Mapping[str, str | int]
    ignore: Sequence[str | int]
    sheets: Sequence[str | int] | None
    decimal: str | None
    encoding: str | None

    def __post_init__(self) -> None:
        ignored = set(map(_normalize_header, self.ignore))
        for field, header in self.columns.items():
            if field not in HEADERS:
                raise InputError(f"columns has the key {field!r}, expected one of {', '.join(HEADERS)}")
            if isinstance(header, int) and header < 0:
                raise InputError(f"columns[{field!r}] is {header}, expected a header or an index of at least 0")
            if _normalize_header(header) in ignored:
                raise InputError(f"columns[{field!r}] is {header!r}, which ignore also lists; remove one of them")
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", got {self.decimal!r}')

    @property
    def has_header(self) -> bool:
        """False if `columns` holds indices. The state's alone could be a numeric header, such as a year."""
        return not all(isinstance(self.columns.get(field), Integral) for field in ("state", "probability"))


class Header(NamedTuple):
    """The match between one row of headers and the fields."""

    cells: list[str]
    #: The indices of the columns that match each field.
    matches: dict[str, list[int]]
    #: The required fields that no column matches.
    missing: list[str]
    #: The headers that match no field, are no field's default, and that neither `columns` nor `ignore` lists.
    unused: list[str]
    #: The index of the file's row that was matched, and of its first row of data. Without a header they are equal.
    row_index: int = 0
    data_index: int = 1

    @classmethod
    def from_cells(cls, row: Sequence[object], options: TableOptions) -> "Header":
        """Match `options.columns` first, then the default headers, then the default headers with a unit."""
        cells, columns = ["" if cell is None else str(cell).strip() for cell in row], options.columns
        names = list(map(_normalize_header, cells))
        listed = set(map(_normalize_header, [*columns.values(), *options.ignore]))
        matches = {
            field: [i for i, x in enumerate(names) if x == _normalize_header(columns[field])] for field in columns
        }
        unlisted = [index for index, name in enumerate(names) if name not in listed]
        unitless = [_normalize_header(_UNIT.sub(r"\1", _BRACKETED_UNIT.sub("", cell))) for cell in cells]
        excluded = {"reward", "cost"} if columns.keys() & {"reward", "cost"} else set()
        for candidates, fields in ((names, set(HEADERS)), (unitless, set(NUMBER_FIELDS))):
            for field in fields - matches.keys() - excluded:
                if indices := [index for index in unlisted if candidates[index] in HEADERS[field]]:
                    matches[field] = indices
        required = {"cost" if field == "reward" and "cost" in matches else field for field in options.required}
        missing = [field for field in HEADERS if field in required and not matches.get(field)]
        used, defaults = set[int]().union(*matches.values()), set[str]().union(*HEADERS.values())
        unused = [cells[index] for index in unlisted if index not in used and names[index] not in defaults]
        return cls(cells, {field: matches[field] for field in HEADERS if matches.get(field)}, missing, unused)

    def resolve_indices(self, location: str, options: TableOptions) -> dict[str, int]:
        """Return each field's column index. Raise if a field is missing or ambiguous, or if data would be dropped."""
        if self.missing:
            defaults = {field: field.replace("reward", "reward or cost") for field in self.missing}
            fields = [f"{x} ({options.columns[x]!r})" if x in options.columns else defaults[x] for x in self.missing]
            raise InputError(
                f"{location} lacks {', '.join(fields)}; pass columns with their headers, or with every field's "
                f"index from 0 if the file has no header{', or pass rewards' * ('reward or cost' in fields)}"
            )
        for field, indices in self.matches.items():
            if len(indices) > 1:
                headers = " and ".join(repr(self.cells[index]) for index in indices)
                raise InputError(f"the columns {headers} could each be the {field}; select one with columns")
        for header in self.unused:
            if quantity := find_model_quantity(header):
                raise InputError(
                    f"{location} has the column {header!r}, which looks like {quantity} and matches no field. A table "
                    "describes a stationary model with one step per transition and one gamma; map the column to a "
                    f"field with columns, or pass ignore=[{header!r}] (--read ignore=...) to load the model without it"
                )
        return {field: indices[0] for field, indices in self.matches.items()}


def find_header(rows: Sequence[Sequence[Any]], options: TableOptions) -> Header:
    """Return the first of a file's leading `rows` that lacks the fewest required fields.

    In a file with no header, the first non-blank row is data, and the column indices serve as headers.
    """
    if not options.has_header:
        index = next((i for i, row in enumerate(rows) if any(cell not in (None, "") for cell in row)), 0)
        cells = [str(cell) for cell in rows[index] if cell not in (None, "")]
        # pandas writes 0, 1, 2, ... above unnamed columns. That row cannot be data if its probability exceeds 1.
        if cells != list(map(str, range(len(cells)))) or int(options.columns["probability"]) <= 1:
            return Header.from_cells(range(len(rows[index])), options)._replace(row_index=index, data_index=index)
    headers = [Header.from_cells(row, options)._replace(row_index=i, data_index=i + 1) for i, row in enumerate(rows)]
    return min(headers, key=lambda header: len(header.missing))
