"""Joining the groups' results into one labelled Dataset."""

from typing import TYPE_CHECKING

import numpy as np

from mdpgrad.backend.types import PyTree
from mdpgrad.sweeps.grid import Grid
from mdpgrad.sweeps.results import GroupResults, Variable
from mdpgrad.sweeps.variables import record_dims

if TYPE_CHECKING:
    import xarray


def _common_axis(names: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """One coordinate along which each of `names` keeps its own order, and their positions on it.

    That is their union if it allows this, and otherwise the positions themselves.
    """
    plain = [np.arange(len(each)) for each in names]
    if all(np.array_equal(each, names[0]) for each in names):
        return names[0], plain
    texts = [each.astype(str) for each in names] if len({each.dtype.kind for each in names}) > 1 else names
    union = list(dict.fromkeys(np.concatenate(texts).tolist()))
    union = sorted(union) if all((each[:-1] < each[1:]).all() for each in texts) else union
    position = {name: number for number, name in enumerate(union)}
    positions = [np.array([position[name] for name in each.tolist()], int) for each in texts]
    return (
        (np.array(union), positions) if all((np.diff(x) > 0).all() for x in positions) else (max(plain, key=len), plain)
    )


def dataset(grid: Grid, results: list[GroupResults]) -> "xarray.Dataset":
    """What a group lacks, such as the last states of a smaller model, is NaN."""
    import xarray

    parts: dict[str, dict[int, Variable]] = {}
    groups = [collected.group for collected in results]
    dims_of_records = record_dims([(group.models.first.mask.shape, group.records_like) for group in groups])
    for number, collected in enumerate(results):
        for name, variable in collected.variables(dims_of_records, any(group.first.stop for group in groups)).items():
            if name in parts and list(next(iter(parts[name].values())).labels) != list(variable.labels):
                name = "_".join([name, "by", *variable.labels])
            parts.setdefault(name, {})[number] = variable
    coords: dict[str, PyTree] = {}
    for name, values in grid.numbers.items():
        dims = grid.arguments[name].dims
        coords[name] = (dims, values.reshape([len(grid.labels[dim]) for dim in dims]))
    coords |= grid.labels
    positions: dict[tuple[str, int, str], np.ndarray] = {}
    for dim in dict.fromkeys(dim for each in parts.values() for variable in each.values() for dim in variable.labels):
        own = {
            (name, i, dim): x.labels[dim] for name, each in parts.items() for i, x in each.items() if dim in x.labels
        }
        coords[dim], found = _common_axis(list(own.values()))
        positions |= zip(own, found, strict=True)

    def joined(name: str, by_group: dict[int, Variable]) -> tuple[tuple[str, ...], np.ndarray, dict[str, str]]:
        dims, values, attrs = next(iter(by_group.values()))
        shape = (grid.size, *(len(coords[dim]) for dim in dims))
        if values.shape != shape:
            dtype = np.result_type(*(each.values for each in by_group.values()))
            is_whole = sum(each.values.size for each in by_group.values()) == np.prod(shape)
            values = (
                np.empty(shape, dtype) if is_whole else np.full(shape, np.nan, dtype if dtype.kind == "f" else float)
            )
            for i, each in by_group.items():
                values[np.ix_(results[i].group.runs, *(positions[name, i, dim] for dim in dims))] = each.values
        return (*grid.labels, *dims), values.reshape((*grid.shape, *shape[1:])), attrs

    return xarray.Dataset({name: joined(name, by_group) for name, by_group in parts.items()}, coords)
