"""Figures of a sweep's results, or of one run's."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import Numbers
from mdpgrad.driver.result import History, Result
from mdpgrad.plot.axes import as_text, given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType
    from xarray import DataArray, Dataset

    Runs = Dataset | Result | History

_SYMBOLS = {"gamma": "γ", "barrier": "λ", "entropy": "τ", "step_size": "η"}
_NAMES = {"gap": "V* − V", "gradient_norm": "gradient norm", "step_size": "step size η"}
_LABELS_INSIDE = 5


def _is_logarithmic(variable: str) -> bool:
    return variable.endswith(("gap", "norm", "error"))


def _tick(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else as_text(value)


def setting_label(point: "DataArray | Dataset", dims: list[str]) -> str:
    """Text labels speak for themselves, and a number needs its dimension's name."""
    labels = {dim: point[dim].item() for dim in dims}
    return ", ".join(
        ("" if isinstance(x, str) and dim not in _SYMBOLS else f"{_SYMBOLS.get(dim, dim)} = ") + _tick(x)
        for dim, x in labels.items()
    )


def _as_dataset(runs: "Runs") -> "Dataset":
    """Of one run, the records that are a number at each step."""
    import xarray

    if isinstance(runs, xarray.Dataset):
        return runs
    if not isinstance(history := runs.history if isinstance(runs, Result) else runs, History):
        raise InputError(f"runs must be the result of sweep or of optimize, got {type(runs).__name__}")
    # `optimize` under `vmap` gives a first axis of runs, which count as seeds.
    step = np.asarray(history.step)
    curves = {name: x for name, x in history.series.items() if name != "step" and getattr(x, "shape", ()) == step.shape}
    flat = {name: (("seed", "step"), np.reshape(x, (-1, step.shape[-1]))) for name, x in curves.items()}
    return xarray.Dataset(flat, {"step": step.reshape(-1, step.shape[-1])[0]})


def _by_seed(runs: "Runs", variable: str, *needed: str) -> "DataArray":
    runs = _as_dataset(runs)
    if variable not in runs.data_vars:
        raise InputError(f"the results have no variable {variable!r}, only {', '.join(map(str, runs.data_vars))}")
    data = runs[variable]
    if missing := [dim for dim in needed if dim not in data.dims]:
        raise InputError(f"this figure needs a sweep over {' and '.join(missing)}")
    return data if "seed" in data.dims else data.expand_dims("seed")


def _final(data: "DataArray") -> "DataArray":
    return data.isel(step=-1) if "step" in data.dims else data


def _curves(ax: "Axes", data: "DataArray", x: str, marker: str = "") -> Iterator[tuple["DataArray", "ColorType"]]:
    """Draw the median over seeds and the band between the quartiles, for each of the other settings."""
    dims = [str(dim) for dim in data.dims if dim not in ("seed", x)]
    data = data.sortby(x).transpose(*dims, "seed", x)
    for position in np.ndindex(data.shape[:-2]):
        curves = data[position]
        # A diverged run leaves a hole, which hides less than a median of the survivors would.
        low, median, high = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
        n_diverged = int(_final(curves).isnull().values.reshape(len(curves), -1).any(1).sum())
        remarks = [setting_label(curves, dims), f"{n_diverged} of {len(curves)} diverged" * bool(n_diverged)]
        (line,) = ax.plot(data[x], median, marker=marker, label="; ".join(filter(None, remarks)) or None)
        ax.fill_between(data[x], low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        yield curves, line.get_color()


def _has_positive(ax: "Axes", axis: int) -> bool:
    """Whether anything that was drawn would show on a logarithmic x (0) or y (1) axis."""
    drawn = (np.asarray(line.get_xydata()) for line in ax.lines)
    return any((points[np.isfinite(points).all(1), axis] > 0).any() for points in drawn)


def _finish(ax: "Axes", data: "DataArray", x: str) -> "Axes":
    ax.set(xlabel=_NAMES.get(x, x), ylabel=_NAMES.get(str(data.name), as_text(data.name)))
    if _is_logarithmic(str(data.name)) and _has_positive(ax, 1):
        ax.set_yscale("log")
    if n_labels := len(ax.get_legend_handles_labels()[0]):
        # A long legend would cover curves. A figure that lays itself out makes room for it beside them.
        is_beside = n_labels > _LABELS_INSIDE and ax.figure.get_constrained_layout()
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if is_beside else {}
        ax.legend(fontsize="small", **place)
    return ax


def convergence(
    runs: "Runs",
    variable: str = "gap",
    *,
    bound: "Numbers | Callable[[DataArray], Numbers]" = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """A variable against the step: the median over seeds with its quartiles, a curve for each setting.

    `runs` is the result of `sweep`, or of `optimize` for a single curve.
    The step's axis is logarithmic if the records are, and the other if the variable's name ends in "gap", "norm" or
    "error". To change that or the range, call `.set(yscale=..., ylim=...)` on the result.
    `bound` is drawn dashed beside each curve. It is a number, an array along `step`, or a function that gets the
    curve. A curve has the coordinate `step`, and in a sweep its settings too: `lambda c: 2 * c.barrier * D / h`.
    """
    ax, data = given_or_new(ax), _by_seed(runs, variable, "step")
    for curve, colour in _curves(ax, data, "step"):
        if bound is not None:
            height = np.broadcast_to(bound(curve) if callable(bound) else bound, curve.step.shape)
            ax.plot(curve.step, height, "--", color=colour if callable(bound) else "grey", linewidth=1)
    if bound is not None:
        ax.plot([], [], "--", color="grey", linewidth=1, label="bound")
    if data.step.size > 2 and np.diff(data.step).max() > data.step[1] - data.step[0] and _has_positive(ax, 0):
        ax.set_xscale("log", nonpositive="mask")
    return _finish(ax, data, "step")


def step_size_sensitivity(runs: "Dataset", variable: str = "gap", *, ax: "Axes | None" = None) -> "Axes":
    """A variable's final median and quartiles against the step size, a curve for each other setting."""
    ax, data = given_or_new(ax), _final(_by_seed(runs, variable, "step_size"))
    list(_curves(ax, data, "step_size", marker="o"))
    ax.set_xscale("log" if _has_positive(ax, 0) else "linear")
    return _finish(ax, data, "step_size")


def heatmap(
    runs: "Dataset", variable: str = "gap", *, x: str = "barrier", y: str = "gamma", ax: "Axes | None" = None
) -> "Axes":
    """A variable's final median over seeds, for each γ and λ or any two other settings."""
    data = _final(_by_seed(runs, variable, x, y)).median("seed", skipna=False)
    if others := [str(dim) for dim in data.dims if dim not in (x, y)]:
        raise InputError(f"a heat map shows two settings; choose one {' and one '.join(others)} with runs.sel")
    ax, table = given_or_new(ax), data.transpose(y, x).values
    scale = "log" if _is_logarithmic(variable) and (table > 0).any() else "linear"
    image = ax.imshow(table, norm=scale, origin="lower", aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=_NAMES.get(variable, as_text(variable)))
    for (row, column), value in np.ndenumerate(table) if table.size <= 100 else ():
        is_dark = np.ma.filled(image.norm(value), 1) < 0.5
        ax.text(column, row, f"{value:.2g}", ha="center", va="center", color="white" if is_dark else "black")
    for axis, dim in ((ax.xaxis, x), (ax.yaxis, y)):
        axis.set_ticks(range(data.sizes[dim]), map(_tick, data[dim].values.tolist()))
        axis.set_label_text(_SYMBOLS.get(dim, dim))
    return ax
