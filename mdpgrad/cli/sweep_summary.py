"""What `mdpgrad sweep` prints and draws about its runs."""

from pathlib import Path
from typing import TYPE_CHECKING

from mdpgrad.io.atomic import atomic
from mdpgrad.plot.axes import new_figure
from mdpgrad.plot.sweeps import convergence, setting_label

if TYPE_CHECKING:
    import xarray

#: On a plateau the gap falls by less than this share in the last 5% of a run. At the rate 1/t it falls by 5%.
_LEAST_PROGRESS = 0.01
#: A gap below this share of the value is as good as closed.
_CLOSED = 1e-9


def _on_a_plateau(runs: "xarray.Dataset") -> "xarray.DataArray":
    """A regulariser keeps the gap open on purpose, so only runs without one count."""
    final = runs.isel(step=-1, drop=True)
    earlier = runs.gap.sel(step=0.95 * int(runs.step[-1]), method="pad", drop=True)
    is_flat = (abs(earlier - final.gap) < _LEAST_PROGRESS * final.gap) & (runs.sizes["step"] > 1)
    return is_flat & (final.gap > _CLOSED * abs(final.value)) & (runs.barrier == 0) & (runs.entropy == 0)


def summary(runs: "xarray.Dataset", covers_all_states: bool) -> str:
    """A table with a row for each setting, and advice if runs have stalled."""
    final, stalled = runs.isel(step=-1), _on_a_plateau(runs)
    table = final[["cost" if "cost" in final else "value", "gap", "gradient_norm"]].median("seed")
    table["worst_gap"] = final.gap.max("seed")
    table["ok"] = (final.status == "ok").sum("seed")
    if stalled.any():
        table["plateau"] = stalled.sum("seed")
    table = table if table.dims else table.expand_dims("gamma" if "gamma" in table.coords else "barrier")
    frame = table.reset_coords(drop=True).to_dataframe().reset_index()
    lines = [
        f"After {int(final.step)} steps, medians over {runs.sizes['seed']} seeds:",
        frame.to_string(index=False, float_format=lambda x: f"{x:.6g}"),
    ]
    if stalled.any():
        remedies = ["--mu uniform, since the start leaves states out"] * (not covers_all_states)
        remedies += ["a larger --step-size, or none"] * ("step_size" in runs.coords)
        remedies += ["--barrier 0.01, which keeps every action in play", "--method natural"]
        lines.append(
            f"{int(stalled.sum())} of {stalled.size} runs ended on a plateau: they are not optimal, and their gap "
            f"changed by less than {_LEAST_PROGRESS:.0%} in the last 5% of the steps. Try one of:"
        )
        lines += [f"  {remedy}" for remedy in remedies]
    return "\n".join(lines)


def save_gap_figure(runs: "xarray.Dataset", title: str, path: Path) -> None:
    """One panel for each γ."""
    panels = [runs.isel(gamma=i) for i in range(runs.gamma.size)] if "gamma" in runs.dims else [runs]
    figure, axes = new_figure(len(panels))
    for panel, ax in zip(panels, axes, strict=True):
        convergence(panel, ax=ax).set_title(setting_label(panel, ["gamma"] * ("gamma" in panel.coords)))
    figure.suptitle(title, parse_math=False)
    with atomic(path) as draft:
        figure.savefig(draft, dpi=130)
