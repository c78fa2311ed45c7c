"""The plots and the report."""

import re

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import mdpgrad as mg
from mdpgrad.cli.report import page
from mdpgrad.cli.report.findings import Claim, Finding


@pytest.fixture(scope="module")
def runs():
    grid = {"seed": range(3), "gamma": [0.5, 0.9], "barrier": [0, 0.01, 0.1], "step_size": [1, 0.1]}
    return mg.sweep(mg.envs.polytope(), steps=10, record={"v": lambda point: point.v}, **grid)


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.quick
def test_convergence_draws_medians_and_bounds(runs, ax):
    chosen = runs.sel(gamma=0.9, step_size=1)
    assert mg.plot.convergence(chosen, bound=lambda curve: 5 * curve.barrier, ax=ax) is ax
    np.testing.assert_allclose(ax.lines[2].get_ydata(), chosen.gap.median("seed")[1])
    np.testing.assert_allclose(ax.lines[3].get_ydata(), 0.05)
    assert (ax.lines[2].get_label(), len(ax.collections), ax.get_yscale()) == ("λ = 0.01", 3, "log")


def test_one_run_is_drawn_and_its_results_print_in_a_few_lines(ax):
    mdp = mg.envs.forest(40)
    run = mg.optimize(mdp, steps=300, step_size=0.1)
    np.testing.assert_array_equal(
        mg.plot.convergence(run, ax=ax).lines[0].get_xydata().T, [run.history.step, run.history.gap]
    )
    assert f"last gap: {run.history.gap[-1]:.6g}" in repr(run) and "params: float64[40, 2]" in repr(run)
    for result in (run, run.history, mg.evaluate(mdp, mg.softmax(run.params))):
        assert len(repr(result)) < 400


def test_results_print_briefly_also_when_batched_abstract_or_failed():
    mdp = mg.envs.bandit([1, 0], gamma=0.5)
    several = jax.vmap(lambda gamma: mg.solve(mdp.replace(gamma=gamma)))(np.append(np.full(149, 0.5), 2))
    assert "value: float64[150]" in repr(several) and "float64[]" in repr(jax.eval_shape(lambda: mg.solve(mdp)))
    assert "converged: False" in repr(jax.tree.map(lambda x: x[-1], several))
    assert "from the start: 2 (" in repr(jax.tree.map(lambda x: x[0], several))
    run = mg.optimize(mdp, steps=3, step_size=1, record={"mine": lambda point: point.step + 0.5})
    assert "last step: 3" in repr(run) and "last mine: 3.5" in repr(run)
    assert "last" not in repr(jax.eval_shape(lambda: run))
    assert repr(mg.policies.LogLinear(np.zeros((20, 3, 8)))) == "LogLinear(features=float64[20, 3, 8])"


def test_a_diverged_seed_is_counted_in_the_legend_and_the_figure_still_draws(runs):
    broken = runs.sel(gamma=0.9, barrier=0).copy(deep=True)
    broken["gap"][{"seed": 1}] = np.nan
    for ax in (mg.plot.convergence(broken), mg.plot.step_size_sensitivity(broken)):
        ax.figure.draw_without_rendering()
        assert ax.lines[0].get_label().endswith("1 of 3 diverged")


def test_a_bound_of_the_theory_takes_a_curves_coordinates_and_a_long_legend_covers_nothing(runs):
    def bound(step_size, steps):
        return mg.theory.natural_gradient_gap_bound(mg.envs.polytope(), step_size=step_size, steps=steps)

    ax = mg.plot.convergence(runs.isel(step=slice(1, None)), bound=lambda curve: bound(curve.step_size, curve.step))
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), bound(1, np.arange(1, 11)))
    ax.figure.draw_without_rendering()
    assert ax.get_legend().get_window_extent().x0 >= ax.get_window_extent().x1


def test_heatmap_and_sensitivity_draw_final_medians(runs, ax):
    final = runs.gap.isel(step=-1).median("seed")
    np.testing.assert_allclose(mg.plot.heatmap(runs.sel(step_size=1), ax=ax).images[0].get_array(), final[..., 0])
    line = mg.plot.step_size_sensitivity(runs.sel(gamma=0.5, barrier=0), ax=Figure().subplots()).lines[0]
    np.testing.assert_allclose(line.get_xydata(), [[0.1, final[0, 0, 1]], [1, final[0, 0, 0]]])
    with pytest.raises(mg.InputError, match="choose one step_size"):
        mg.plot.heatmap(runs, ax=ax)


def test_grid_arrows_point_where_the_policy_goes(ax):
    solution = mg.solve(mg.envs.gridworld("S#\n.G", gamma=0.5))
    arrows = mg.plot.grid("S#\n.G", solution.v, solution.actions, ax=ax).collections[0]
    np.testing.assert_array_equal(
        [arrows.X, arrows.Y, np.sign(arrows.U), np.sign(arrows.V)], [[0, 0], [0, 1], [0, 1], [1, 0]]
    )


def test_the_polytope_has_the_optimum_at_a_corner_and_shows_names_as_text(runs, ax):
    mdp = mg.envs.polytope()
    mg.plot.value_polytope(mdp, {r"$\unknown$": runs.v[0, 1, 0, 0]}, ax=ax)
    np.testing.assert_allclose(ax.collections[1].get_offsets().max(0), mg.solve(mdp).v)
    ax.figure.draw_without_rendering()


def test_the_report_is_self_contained_and_nothing_is_violated(tmp_path, command):
    code, html = command("report --out page.html")[0], (tmp_path / "page.html").read_text(encoding="utf-8")
    assert code == 0
    assert re.findall(r'(?:src|href)="(.{5})', html) == ["data:"] * html.count("<h2>") == ["data:"] * 8
    assert set(re.findall(r'<td class="(.*?)"', html)) == {"holds", "hypothesis unmet"}


@pytest.mark.parametrize("measured", [[0.5, 1.1, 9], [0.5, np.nan, 9]])
def test_a_violation_fails_the_command(measured, tmp_path, monkeypatch, command):
    claim = Claim("x < 1", ("x", measured), ("one", 1.0), [True, True, False])
    monkeypatch.setattr(page, "EXPERIMENTS", [lambda: Finding("Title", "Text", Figure(), [claim])])
    code, html = command("report --out page.html")[0], (tmp_path / "page.html").read_text(encoding="utf-8")
    assert code == 1
    assert f'x &lt; 1<td>{measured[1]}<small>x</small><td>1<small>one</small><td class="violated"' in html
