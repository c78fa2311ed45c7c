"""Models from transition tables."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import DTypeLike

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import Numbers
from mdpgrad.io.cells import as_numbers, numbered
from mdpgrad.io.headers import LABEL_FIELDS, TableOptions
from mdpgrad.io.misspellings import reject_case_variants, reject_misspelled_successors
from mdpgrad.io.payoffs import is_minimised
from mdpgrad.io.table_sources import read_table
from mdpgrad.io.table_text import Table
from mdpgrad.model import layouts
from mdpgrad.model.checks import Checks
from mdpgrad.model.labels import TRANSITION, Labels
from mdpgrad.model.mdp import MDP
from mdpgrad.model.storage import Sparse

if TYPE_CHECKING:
    import pandas

#: The most states times actions that a table may imply.
MAX_PAIRS = 50_000_000
_FLAGS = dict.fromkeys(["true", "yes", "1", "1.0"], True) | dict.fromkeys(["false", "no", "0", "0.0"], False)


def _parse_terminated(table: Table) -> np.ndarray:
    if (column := table.fields.get("terminated")) is None:
        return np.zeros(len(table.frame), bool)
    flags = column.map({cell: _FLAGS.get(str(cell).strip().lower()) for cell in column.unique()})
    if (unknown := flags.isna().to_numpy()).any():
        raise InputError(f"{table.locate(int(unknown.argmax()))}: terminated must be true or false")
    return flags.to_numpy(bool)


def _looked_up(second: Table, payoffs: np.ndarray, labels: Labels, wanted: list, shape: tuple) -> np.ndarray:
    """The payoffs of a second table, for the `wanted` states, actions and next states."""
    import pandas

    axes = [axis for axis, field in enumerate(LABEL_FIELDS) if field in second.fields]
    sizes, listed = [shape[axis % 2] for axis in axes], []
    for axis, size in zip(axes, sizes, strict=True):
        (codes,), names = numbered(second, LABEL_FIELDS[axis])
        listed.append(labels.positions("the table of rewards", names, TRANSITION[axis], size)[codes])
    keys = pandas.Index(np.ravel_multi_index(listed, sizes))
    if keys.has_duplicates:
        raise InputError(f"in the table of rewards, {second.locate(int(keys.duplicated().argmax()))} repeats another")
    rows = keys.get_indexer(np.ravel_multi_index([wanted[axis] for axis in axes], sizes))
    if 1 in axes and (is_lost := ~np.isin(listed[0], wanted[0]) & (payoffs != 0)).any():
        row = second.locate(int(is_lost.argmax()))
        raise InputError(
            f"in the table of rewards, {row} pays in a terminal state; give that a row which is terminated"
        )
    if rows[row := rows.argmin()] < 0:
        place = labels.place([wanted[axis][row] for axis in axes], [TRANSITION[axis] for axis in axes])
        raise InputError(f"the table of rewards has no row for {place}; add one, with 0 if it pays nothing")
    return payoffs[rows]


def _hint(table: Table, is_of_pair: np.ndarray, probabilities: np.ndarray) -> str:
    """For a pair whose probabilities do not sum to 1. They may do so for each value of another column."""
    where = f" (its first row is {table.locate(int(is_of_pair.argmax()))})"
    used = [column.name for column in table.fields.values()]
    if "action" not in table.fields:
        where += "; no column was read as the action, so name it with columns if the table has one"
    for name, column in table.frame[is_of_pair].items():
        sums = np.bincount(column.astype(str).factorize(use_na_sentinel=False)[0], probabilities[is_of_pair])
        if name not in used and len(sums) > 1 and np.allclose(sums, 1, atol=1e-3):
            return f"{where}; the column {name!r} seems to tell several models apart, so load the rows of one"
    return f"{where}; look for a missing or misspelt row"


def _convert_to_list(value: Any) -> list:
    """Wrap a single header or worksheet in a list."""
    return list(value) if np.iterable(value) and not isinstance(value, str) else [value]


def _read_reward_table(source: Any, options: TableOptions) -> Table:
    """Read the table that `rewards=` names. `sheet` and column indices describe the transitions' file only."""
    is_frame = hasattr(source, "iloc")
    source = source if is_frame else Path(source).expanduser()
    columns = options.columns if options.has_header or (is_frame and options.columns["state"] in source) else {}
    is_workbook = not is_frame and source.suffix.lower() == ".xlsx"
    advice = " (sheet= does not apply to rewards; to select a worksheet, pass it as a DataFrame)" * is_workbook
    options = dataclasses.replace(options, required=["state", "reward"], columns=columns, sheets=None)
    try:
        return read_table(source, options)
    except InputError as error:
        raise InputError(f"in the table of rewards, {error}{advice}") from None


def load_table(
    source: "Path | pandas.DataFrame",
    *,
    gamma: Numbers,
    columns: Mapping[str, str | int] | None = None,
    ignore: str | int | Sequence[str | int] | None = None,
    sheet: str | int | Sequence[str | int] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    rewards: Any = None,
    minimize: bool | None = None,
    start: Numbers = None,
    terminal: Numbers = None,
    mask: Numbers = None,
    dtype: DTypeLike | None = None,
) -> MDP:
    if not isinstance(columns := {} if columns is None else columns, Mapping):
        raise InputError(f"columns must be a dict from fields to headers or indices, got {columns!r}")
    if gamma is None:
        raise InputError("a table has no discount; pass gamma")
    required = ["state", "next_state", "probability", *["reward"] * (rewards is None)]
    required += [field for field in ("action", "terminated") if field in columns]
    ignored, sheets = (None if value is None else _convert_to_list(value) for value in (ignore, sheet))
    table_options = TableOptions(required, columns, ignored or (), sheets, decimal, encoding)
    table = read_table(source, table_options)
    payoff_table = table if rewards is None else None
    if isinstance(rewards, str | os.PathLike) or (hasattr(rewards, "iloc") and rewards.ndim == 2):
        payoff_table = _read_reward_table(rewards, table_options)
    payoff_fields = (table if payoff_table is None else payoff_table).fields
    payoff = "cost" if "cost" in payoff_fields else "reward"
    if {"reward", "cost"} <= payoff_fields.keys() and (payoff_table is not None or minimize is None):
        raise InputError('the table has a reward and a cost; choose one, as in columns={"cost": "cost"}')
    if payoff_table is not None:
        minimize = is_minimised(payoff_table.fields[payoff].name, minimize, payoff == "cost")
    elif minimize is None:
        minimize = payoff == "cost"
    numbers = as_numbers(table, ["probability", *([payoff] if payoff_table is table else [])], decimal)
    probabilities, ends, dtype = numbers["probability"], _parse_terminated(table), layouts.float_dtype(dtype)

    (states, successors), state_names = numbered(table, "state", "next_state")
    (actions,), action_names = numbered(table, "action") if "action" in table.fields else ([0 * states], [0])
    shape = (len(state_names), len(action_names))
    if shape[0] * shape[1] > MAX_PAIRS:
        raise InputError(f"{shape[0]:,} states times {shape[1]:,} actions is past the limit of {MAX_PAIRS:,} pairs")
    checks, pairs = Checks(Labels.of(shape, state_names, action_names, bool(minimize))), states * shape[1] + actions

    def per_pair(weights: np.ndarray | None) -> np.ndarray:
        return np.bincount(pairs, weights, shape[0] * shape[1]).reshape(shape)

    def mean(payoffs: np.ndarray) -> np.ndarray:
        """r(s, a) = Σ p·payoff/Σ p over the pair's rows, since rounded probabilities will be renormalised."""
        mass = per_pair(probabilities)
        return per_pair(probabilities * payoffs) / np.where(mass > 0, mass, 1)

    has_rows, (mask, terminal) = per_pair(None) > 0, checks.mask_and_terminal(mask, terminal, shape)
    has_none = ~has_rows.any(1)

    def locate_state(state: int) -> str:
        return table.locate(int(np.argmax((states == state) | (successors == state))))

    reject_misspelled_successors(state_names, has_none & ~terminal, locate_state)
    reject_case_variants(checks, successors, terminal, start, locate_state)
    if payoff_table is table:
        rewards = mean(numbers[payoff])
    elif payoff_table is not None:
        payoffs = as_numbers(payoff_table, [payoff], decimal)[payoff]
        if payoff_table.fields.keys().isdisjoint(
            LABEL_FIELDS[1:]
        ):  # a terminal state may then have a reward of its own
            rewards = _looked_up(payoff_table, payoffs, checks.labels, [np.arange(shape[0])], shape)
        else:
            rewards = mean(_looked_up(payoff_table, payoffs, checks.labels, [states, actions, successors], shape))
    rewards = layouts.given_rewards(checks, rewards, shape, dtype)
    onward = ~ends if ends.any() else slice(None)
    entries = pairs[onward], successors[onward], probabilities[onward].astype(dtype, copy=False)
    storage = Sparse.from_entries(*entries, shape, layouts.SPARE_SLOTS)
    options = {"gamma": gamma, "start": start, "mask": has_rows & mask, "terminal": has_none | terminal}
    options["hint"] = lambda pair: _hint(table, pairs == pair[0] * shape[1] + pair[1], probabilities)
    return MDP.assemble(checks, "probability", storage, rewards, None, ending=per_pair(probabilities * ends), **options)
