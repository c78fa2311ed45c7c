"""Worksheet selection and error cells in Excel workbooks."""

import re
import zipfile

import numpy as np
import openpyxl
import pytest

import mdpgrad as mg

HEADER = ["state", "action", "next_state", "probability", "reward"]
RUN = [HEADER, ["good", "run", "good", 1, 2], ["worn", "run", "worn", 1, 0]]
REPAIR = [HEADER, ["worn", "repair", "good", 1, -1]]
MODEL = RUN + REPAIR[1:]
NOTES = [["Version", 2], ["state", "meaning"], ["good", "as new"]]
#: The optimal values for gamma = 0.9, with and without the rows of REPAIR.
VALUES, RUN_VALUES = [20, 17], [20, 0]


@pytest.fixture
def solve_workbook(tmp_path):
    """Write a dict from titles to rows as model.xlsx, and return the optimal values of the model that it loads as."""

    def solve_workbook(worksheets, hidden=(), **options):
        workbook = openpyxl.Workbook()
        workbook.remove(workbook.active)
        for title, rows in worksheets.items():
            worksheet = workbook.create_sheet(title)
            worksheet.sheet_state = "hidden" if title in hidden else "visible"
            for row in rows:
                worksheet.append(row)
        workbook.save(tmp_path / "model.xlsx")
        return pytest.approx(np.asarray(mg.solve(mg.load(tmp_path / "model.xlsx", gamma=0.9, **options)).v), rel=1e-12)

    return solve_workbook


def test_only_visible_table_is_read(solve_workbook):
    worksheets = {"Old": RUN, "Notes": NOTES, "Empty": [], "Template": [HEADER], "Model": [["Title"], [], *MODEL]}
    assert solve_workbook(worksheets, hidden=["Old"]) == VALUES
    assert solve_workbook(worksheets, hidden=["Old"], sheet="Old") == RUN_VALUES
    assert solve_workbook(worksheets, sheet=0) == RUN_VALUES
    assert solve_workbook(worksheets, sheet="4") == VALUES


@pytest.mark.parametrize(
    "rows",
    [
        REPAIR,
        [["state", "action", "next_state", "probabilty", "reward"], REPAIR[1]],
        REPAIR[1:],
        [["Repairs"], [], REPAIR[1]],
        [["state", "action", "duration"], ["worn", "run", 3]],
    ],
    ids=["same-header", "misspelt-header", "no-header", "title-without-header", "durations"],
)
def test_several_tables_require_sheet(rows, solve_workbook):
    with pytest.raises(mg.InputError, match="the worksheets 'run', 'repair' each hold a table; pass sheet="):
        solve_workbook({"run": RUN, "Notes": NOTES, "repair": rows})


def test_listed_worksheets_are_concatenated(solve_workbook, command):
    reordered = [["Title"], ["R", "Prob", "To", "Action", "From", "Note"], REPAIR[1][::-1]]
    assert solve_workbook({"run": [*RUN, ["Total", None, None, 2, 2]], "2": reordered}, sheet=["run", "2"]) == VALUES
    assert "from the start: 18.5 " in command("solve model.xlsx --gamma 0.9 --read sheet=run --read sheet=2")[1]


@pytest.mark.parametrize(
    ("rows", "sheet", "message"),
    [
        (REPAIR, "Repairs", r"sheet is \['Repairs'\], expected .* among 'run', 'repair'"),
        (REPAIR, ["run", 0], "expected distinct names"),
        (REPAIR, [], r"sheet is \[\]"),
        (NOTES, [0, 1], "worksheet 'repair', row 2, lacks next_state"),
        ([[*HEADER[:4], "cost"], REPAIR[1]], [0, 1], "expected the same fields and units"),
        ([[*HEADER[:4], "Reward ($1000)"], REPAIR[1]], [0, 1], "expected the same fields and units"),
        ([[*HEADER, "Duration"], [*REPAIR[1], 3]], [0, 1], "worksheet 'repair', row 1, has the column 'Duration'"),
        ([HEADER, [], ["worn", "repair", "good", 2, 0]], [0, 1], "worksheet 'repair', row 3: the probability is 2"),
    ],
)
def test_invalid_worksheet_selection_raises(rows, sheet, message, solve_workbook):
    with pytest.raises(mg.InputError, match=message):
        solve_workbook({"run": RUN, "repair": rows}, sheet=sheet)


def test_workbook_without_visible_table_lists_worksheets(solve_workbook):
    with pytest.raises(mg.InputError, match=r"no visible worksheet .* 'Notes', 'Model' \(hidden\)"):
        solve_workbook({"Notes": NOTES, "Model": MODEL}, hidden=["Model"])


@pytest.mark.parametrize("error", ["#REF!", "#N/A", "#DIV/0!", "#NAME?"])
@pytest.mark.parametrize("indices", [range(5), [0], [1], [2], [4]])
def test_error_cell_raises_with_row_number(error, indices, solve_workbook):
    row = [error if index in indices else cell for index, cell in enumerate(REPAIR[1])]
    with pytest.raises(mg.InputError, match="worksheet 'Model', row 3: ") as raised:
        solve_workbook({"Model": [*RUN[:2], row, RUN[2]]})
    assert error in str(raised.value)


def test_error_cell_in_comment_column_is_ignored(solve_workbook):
    assert solve_workbook({"Model": [[*HEADER, "Check"], *([*row, "#N/A"] for row in MODEL[1:])]}) == VALUES


def test_worksheet_without_header_is_read_by_column_index(solve_workbook):
    columns = {field: index for index, field in enumerate(HEADER)}
    assert solve_workbook({"Notes": NOTES, "Model": [[], *MODEL[1:]]}, columns=columns) == VALUES
    worksheets = {"Model": [*RUN[1:], [*REPAIR[1], 20]]}
    with pytest.raises(mg.InputError, match="row 3 has '20' in column 5"):
        solve_workbook(worksheets, columns=columns)
    assert solve_workbook(worksheets, columns=columns, ignore=5) == VALUES


def test_reward_table_is_found_in_same_workbook(solve_workbook, tmp_path):
    worksheets = {"Rewards": [[*row[:2], row[4]] for row in MODEL], "Transitions": [row[:4] for row in MODEL]}
    assert solve_workbook(worksheets, rewards=tmp_path / "model.xlsx") == VALUES


FORMULAS = ['="worn"', '="repair"', '="good"', "=1", "=-1"]


def test_formula_without_saved_value_raises(solve_workbook):
    with pytest.raises(mg.InputError, match="row 4: the state is a formula with no saved value"):
        solve_workbook({"Model": [*RUN, FORMULAS]})
    with pytest.raises(mg.InputError, match="'run', 'repair' each hold a table"):
        solve_workbook({"run": RUN, "repair": [HEADER, FORMULAS]})


def test_formula_in_comment_or_total_needs_no_saved_value(solve_workbook):
    rows = [[*HEADER, "Check"], *([*row, "=1"] for row in MODEL[1:]), ["Total", None, None, "=SUM(D2:D4)"]]
    assert solve_workbook({"Model": rows}) == VALUES


@pytest.mark.parametrize(
    ("value", "needs_recalculation", "expected"),
    [("3", 1, 3), ("3", 0, 3), ("0", 0, 0), ("0", 1, None), ("", 0, None)],
)
def test_saved_formula_value_is_read_unless_placeholder(value, needs_recalculation, expected, tmp_path):
    workbook = openpyxl.Workbook()
    for row in (HEADER, ["on", "wait", "on", 1, "=B9"], ['=""']):
        workbook.active.append(row)
    workbook.calculation.fullCalcOnLoad = bool(needs_recalculation)
    workbook.save(tmp_path / "template.xlsx")
    with (
        zipfile.ZipFile(tmp_path / "template.xlsx") as source,
        zipfile.ZipFile(path := tmp_path / "model.xlsx", "w") as target,
    ):
        for name in source.namelist():
            xml = re.sub(r"<f>B9</f><v.*?</c>", f"<f>B9</f><v>{value}</v></c>", source.read(name).decode())
            target.writestr(name, xml.replace('<c r="A3">', '<c r="A3" t="str">'))
    if expected is None:
        with pytest.raises(mg.InputError, match="row 2: the reward is a formula with no saved value"):
            mg.load(path, gamma=0.5)
    else:
        assert mg.load(path, gamma=0.5).rewards.tolist() == [[expected]]
