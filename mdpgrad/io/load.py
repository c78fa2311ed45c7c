"""`load`: a model from whatever holds it."""

import inspect
import os
from pathlib import Path
from typing import Any

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import Numbers
from mdpgrad.io.arrays import load_arrays
from mdpgrad.io.table_sources import TABLE_SUFFIXES
from mdpgrad.io.tables import load_table
from mdpgrad.model.mdp import MDP


def load(source: Any, *, gamma: Numbers = None, **options: Any) -> MDP:
    """A model from a transition table (CSV, TSV, Excel, Parquet or a DataFrame) or a `.npz` file.

    A table has a row for each transition, with its state, action, next state, probability and reward (or
    cost), and optionally `terminated`. A pair with no rows is unavailable, and a state with none is terminal.
    A table with no action column is a Markov chain.

    Args:
        source: a path or a DataFrame.
        gamma: the discount. It is needed unless the file has one, which it then replaces.
        options: for any source `start`, `terminal`, `mask`, `minimize` and `dtype`, as in `MDP.from_arrays`, and
            `rewards`, an array that takes the place of the source's own. For a table, `rewards` may be a second
            table, `columns` is a dict from fields to your headers (or to indices from 0, for a file with no header),
            `ignore` lists headers to leave out, `sheet` is a worksheet or a list of them to concatenate, and
            `decimal` and `encoding` say how the text is written. For someone else's `.npz`, `keys` is a dict from
            `from_arrays`' arguments to its keys, `ignore` lists keys to leave out, and `axes` gives their order.

    Examples:
        >>> import pandas
        >>> import mdpgrad as mg
        >>> table = {"state": "on", "action": ["wait", "work"], "next_state": "on", "probability": 1, "reward": [0, 1]}
        >>> mg.load(pandas.DataFrame(table), gamma=0.5).actions
        ('wait', 'work')
    """
    reader: Any = load_table
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
        if (suffix := source.suffix.lower()) == ".npz":
            reader = load_arrays
        elif suffix not in TABLE_SUFFIXES:
            raise InputError(f"{source}: only .npz and tables ({', '.join(TABLE_SUFFIXES)}) can be loaded")
    elif not hasattr(source, "iloc") or source.ndim != 2:
        raise InputError(f"source must be a path or a pandas DataFrame, got {type(source).__name__}")
    try:
        if unknown := set(options) - set(inspect.signature(reader).parameters):
            raise InputError(f"the option {unknown.pop()} does not apply to this kind of source")
        return reader(source, gamma=gamma, **options)
    except InputError as error:
        raise (InputError(f"{source}: {error}") if isinstance(source, Path) else error) from None
