"""The examples in the README and the docs, the layers that the docs describe, and the quick subset."""

import ast
import doctest
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib
import pytest
from conftest import FIRST_CASE, QUICK, SLOW
from matplotlib import pyplot

import mdpgrad as mg

ROOT = Path(__file__).parent.parent


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def assert_figures_are_those_shown(page, folder):
    shown = re.findall(r"images/(.*png)", page.read_text("utf-8"))
    assert {path.name for path in folder.glob("*.png")} == set(shown)


def test_the_readme_runs_in_a_new_process_with_xlas_defaults(tmp_path):
    """As a new user runs it. Its sweep is also long enough to repay the optimiser's time."""
    page, environment = ROOT / "README.md", os.environ | {"XLA_FLAGS": "", "MPLBACKEND": "agg"}
    subprocess.run([sys.executable, "-c", "\n".join(examples(page))], cwd=tmp_path, env=environment, check=True)
    assert_figures_are_those_shown(page, tmp_path)


PAGES = [page for page in sorted(ROOT.glob("docs/**/*.md")) if examples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_make_the_figures_that_they_show(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    program = "\n".join(examples(ROOT / "docs" / "index.md")[:1] + examples(page))
    with jax.numpy_rank_promotion("allow"):
        exec(compile(program, str(page), "exec"), {"__name__": "__main__"})
    pyplot.close("all")
    assert_figures_are_those_shown(page, tmp_path)


@pytest.mark.parametrize("name", [name for name in mg.__all__ if inspect.isfunction(getattr(mg, name))])
def test_each_top_level_function_has_an_example_that_holds(name):
    example = doctest.DocTestParser().get_doctest(getattr(mg, name).__doc__, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_everything_public_has_a_docstring():
    for module in (mg, mg.envs, mg.methods, mg.plot, mg.policies, mg.stopping, mg.theory):
        for owner in (getattr(module, name) for name in module.__all__ if name != "__version__"):
            members = vars(owner).items() if inspect.isclass(owner) else ()
            own = [name for name, x in members if name[0] != "_" and (callable(x) or isinstance(x, property))]
            assert owner.__doc__ and all(inspect.getdoc(getattr(owner, name)) for name in own), owner


def test_the_reference_lists_everything_public():
    listed = re.findall(r"::: mdpgrad\.(\w+)", (ROOT / "docs" / "api.md").read_text("utf-8"))
    assert sorted(listed) == sorted(set(mg.__all__) - {"__version__"})


def imported_names(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


@pytest.mark.quick
def test_imports_point_only_up_the_table_of_layers():
    table = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("##")[0]
    layers = [name for row in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"`(\w+)`", row)]
    for path in ROOT.glob("mdpgrad/*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for name in imported_names(node):
                package, *below = name.split(".")
                # The package as a whole includes every layer.
                used = below[0] if below else layers[-1]
                own = path.relative_to(ROOT).parts[1]
                assert package != "mdpgrad" or layers.index(used) <= layers.index(own), (path, name)


@pytest.mark.quick
def test_no_renamed_test_has_dropped_out_of_its_subset():
    for file, _, name in (entry.partition("::") for entry in QUICK + SLOW + FIRST_CASE):
        source = (ROOT / "tests" / file).read_text("utf-8")
        assert not name or f"def {name}(" in source
