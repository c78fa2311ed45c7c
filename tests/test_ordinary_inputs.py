"""Models as textbooks and other projects write them."""

import gzip
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pandas
import pytest

import mdpgrad as mg

COSTS = """state,action,next_state,probability,cost
good,run,good,0.75,12.5
good,run,worn,0.25,12.5
worn,run,worn,0.6,140
worn,run,broken,0.4,1250.75
worn,service,good,1,300
broken,replace,good,1,4800
"""
#: With γ = 0.9 and a service when worn: c = 12.5 + 0.675 c + 0.225 (300 + 0.9 c).
COST_WHEN_GOOD = 80 / 0.1225
HEADER = "state,action,next_state,probability,reward\n"
#: The discount with which `load` reads.
GAMMA = 0.9


def assert_is_the_machine(mdp):
    np.testing.assert_allclose(mg.solve(mdp).to_frame().cost["good"], COST_WHEN_GOOD, rtol=1e-12)


@pytest.mark.parametrize(
    "text",
    [
        *(COSTS.replace("cost", x) for x in ("Cost (EUR)", "cost [€/day]", "Costs in USD", "cost_eur", "Cost per day")),
        COSTS.replace("1250.75", '"$1,250.75"').replace("300", "$ 300"),
        COSTS.replace(",", ";").replace(".", ",").replace("1250,75", "1.250,75 €").replace("140", "140 €"),
        COSTS.replace("300", "300 EUR"),
        COSTS.replace("probability", "Probability (%)").replace(",0.75", ",75").replace(",0.25", ",25")
        .replace("0.6", "60").replace("0.4", "40").replace(",1,", ",100,"),
        COSTS + "Total,,,4,6515.75\n",
        COSTS + "Total,-,-,1,6515.75\n",
        COSTS.replace("\n", ",yes\n").replace("cost,yes", "cost,Done (checked)"),
    ],
)  # fmt: skip
def test_units_currencies_and_totals(text, load):
    assert_is_the_machine(load(text))


def test_a_cost_is_maximised_only_if_the_user_says_so(load, tmp_path):
    text, columns = COSTS.replace("cost", "Repair cost"), {"reward": "Repair cost"}
    with pytest.raises(mg.InputError, match="lacks reward or cost"):
        load(text)
    with pytest.raises(mg.InputError, match="'Repair cost' looks like costs"):
        load(text, columns=columns)
    assert_is_the_machine(load(text, columns=columns, minimize=True))
    assert load(text, columns=columns, minimize=False).rewards[0, 0] == 12.5
    np.savez(tmp_path / "m.npz", P=[[[1.0]]], costs=[2.0])
    assert mg.load(tmp_path / "m.npz", gamma=0.5).rewards == -2
    with pytest.raises(mg.InputError, match="'costs' looks like costs"):
        mg.load(tmp_path / "m.npz", gamma=0.5, keys={"r": "costs"})


@pytest.mark.parametrize("slip", ["brokn", "brokken", "brokan", "br0ken", "borken", "broken.", "bro ken", "Broken"])
def test_a_misspelt_next_state_is_refused_unless_it_is_listed(slip, load):
    text = COSTS.replace("run,broken", f"run,{slip}")
    with pytest.raises(mg.InputError, match=r"line 5.*misspelling of 'broken'.*list it in terminal"):
        load(text)
    assert load(text, terminal=[slip]).is_terminal.sum() == 1


@pytest.mark.parametrize(
    "names",
    [
        ("A", "B"),
        ("s1", "s10"),
        ("a1", "b1"),
        ("row1col", "row2col"),
        ("r1c1", "r2c1"),
        ("room 1", "room 2"),
        ("x_1", "x_-1"),
        ("stage II", "stage III"),
        ("goalA", "goalB"),
    ],
)
def test_numbered_names_are_not_slips(names, load):
    assert load(HEADER + "{0},stay,{0},1,1\n{0},go,{1},1,0\n".format(*names)).states == names


def test_every_digit_counts(load):
    filler = "".join(f"{s},0,{s},1,0\n" for s in range(100, 160))
    mdp = load(HEADER + filler + "7,0,7,1,0.00000000000000000123\n07,0,07,1,0.30000000000000004\n")
    assert mdp.states[-2:] == ("7", "07") and mdp.rewards[-2:, 0].tolist() == [1.23e-18, 0.1 + 0.2]


def test_other_formats_and_encodings(load, tmp_path):
    load(COSTS)
    frame = pandas.read_csv(tmp_path / "model.csv")
    frame.to_excel(tmp_path / "m.xlsx", startrow=2, startcol=1, index=False)
    frame.set_index(["state", "action"]).to_parquet(tmp_path / "m.parquet")
    for mdp in (
        *(mg.load(tmp_path / name, gamma=0.9) for name in ("m.xlsx", "m.parquet")),
        load(gzip.compress(COSTS.encode()), "m.csv.gz"),
        *(load(COSTS.replace("worn", "usé").encode(x), encoding=x) for x in ("cp1252", "utf-16")),
    ):
        assert_is_the_machine(mdp)
    for name in ("m.xlsx", "m.parquet", "m.csv.gz"):
        with pytest.raises(mg.InputError, match="cannot be read as"):
            load((tmp_path / name).read_bytes()[:-20], name)


def test_rewards_from_a_second_table_or_an_array(load, tmp_path):
    moves = "\n".join(line.rpartition(",")[0] for line in COSTS.splitlines())
    (tmp_path / "costs.csv").write_text("action,state,cost\nrun,good,12.5\nrun,worn,584.3\nservice,worn,300\n")
    with pytest.raises(mg.InputError, match="no row for state 'broken', action 'replace'"):
        load(moves, rewards=tmp_path / "costs.csv")
    by_pair = pandas.read_csv(tmp_path / "costs.csv")
    by_pair.loc[3] = "replace", "broken", 4800
    (tmp_path / "all.csv").write_text(COSTS)
    for rewards in (by_pair, tmp_path / "all.csv"):
        assert_is_the_machine(load(moves, rewards=rewards))
    assert_is_the_machine(load(moves, rewards=[[12.5, 0, 0], [584.3, 300, 0], [0, 0, 4800]], minimize=True))
    by_state = pandas.DataFrame({"state": ["worn", "good", "broken"], "reward": [2, 1, 3]})
    assert load(moves, rewards=by_state).rewards[:, 0].tolist() == [1, 2, 3]


def test_what_is_labelled_is_read_by_its_labels(load):
    text, per_state = "s,a,s',p,cost\nb,x,a,1,0\na,x,b,1,0\n", pandas.Series({"a": 1.0, "b": 0.0})
    mdp = load(text, rewards=per_state, start=per_state)
    assert (mdp.rewards[:, 0].tolist(), mdp.start.tolist()) == ([0, -1], [0, 1])
    for terminal in (per_state > 0, {"a": True, "b": False}):
        assert load(text, terminal=terminal).is_terminal.tolist() == [False, True]


def test_a_number_in_a_workbook_is_not_read_as_text(tmp_path):
    frame = pandas.DataFrame({"s": [0, 1], "a": 0, "s'": 0, "p": 1, "r": [1.125, "2,5"]})
    frame.to_excel(tmp_path / "m.xlsx")
    for source in (frame, tmp_path / "m.xlsx"):
        assert mg.load(source, gamma=0.5).rewards[:, 0].tolist() == [1.125, 2.5]


def test_start_terminal_and_mask_go_with_every_source(load, tmp_path):
    P, r = np.array([[[0, 1, 0], [0, 0, 1]]] * 3), np.array([[1.0, 5], [2, 3], [7, 8]])
    np.savez(tmp_path / "theirs.npz", P=P, r=r)
    mg.save(mg.MDP.from_arrays(P, r, gamma=0.5), tmp_path / "ours.npz")
    frame = pandas.DataFrame(
        [(s, a, a + 1, 1, r[s, a]) for s, a in np.ndindex(3, 2)], columns=["s", "a", "s'", "p", "r"]
    )
    options = {"gamma": 1, "start": {0: 1}, "terminal": [2], "mask": [[1, 0], [0, 1], [1, 1]]}
    for source in (frame, tmp_path / "theirs.npz", tmp_path / "ours.npz"):
        assert mg.solve(mg.load(source, **options)).value == 4


def test_an_exits_own_reward_is_neither_dropped_nor_guessed():
    P = [[[0, 1]], [[0, 0]]]
    with pytest.raises(mg.InputError, match=r"r is 1\.0 at state 1.*set it to 0.*ending 1"):
        mg.MDP.from_arrays(P, [-0.04, 1], gamma=1, terminal=[False, True])
    np.testing.assert_allclose(mg.solve(mg.MDP.from_arrays(P, [-0.04, 1], gamma=1, ending=[[0], [1]])).v, [0.96, 1])
    assert mg.solve(mg.MDP.from_arrays(P, [-1, -1], gamma=1, terminal=[1])).v.tolist() == [-1, 0]


def test_a_dropped_row_may_lead_out_of_range():
    walk = mg.MDP.from_function(lambda s, a: (s + 1, 1.0, 1.0), 3, 1, gamma=1, terminal=[2])
    assert mg.solve(walk).v.tolist() == [2, 1, 0]
    inside = np.arange(3)[:, None] + np.arange(2) < 3
    hops = mg.MDP.from_function(lambda s, a: (s + a, 1.0, 1.0 * a), 3, 2, gamma=0.5, mask=inside)
    np.testing.assert_allclose(mg.solve(hops).v, [1.5, 1, 0])


def test_tuples_are_names_everywhere(tmp_path):
    frame = pandas.DataFrame([[(0, 0), (0, 1), (0, 1), 1, 1]], columns=["state", "action", "next", "p", "r"])
    frame.to_parquet(tmp_path / "m.parquet")
    mg.save(mg.load(frame, gamma=0.9, start={(0, 0): 1}), tmp_path / "m.npz")
    for mdp in (mg.load(tmp_path / "m.npz"), mg.load(tmp_path / "m.parquet", gamma=0.9, start={(0, 0): 1})):
        assert mdp.states == ((0, 0), (0, 1)) and mg.solve(mdp).value == 1
    assert mg.solve(mdp).to_frame().action.to_dict() == {(0, 0): (0, 1), (0, 1): None}
    assert "(0, 0)" in str(mg.solve(mdp, horizon=2))
    mg.sweep(mdp, steps=0, out=tmp_path / "runs.nc")
    assert list(mg.load_results(tmp_path / "runs.nc").state) == ["(0, 0)", "(0, 1)"]


def test_gymnasium_tables_bare_on_wrappers_and_with_any_keys():
    table = {0: {0: [(1.0, 1, -1, False)]}, 1: {0: [(1.0, 1, -1, True)]}}
    cells = {(0, 0): {"east": [(1.0, None, -1, False)]}, None: {"east": [(1.0, "nowhere", -1, True)]}}
    wrapped = type("WithTable", (gymnasium.Wrapper,), {"P": table})(gymnasium.make("FrozenLake-v1"))
    for source, start, value in (
        (SimpleNamespace(P=table, isd=[1, 0]), None, -2),
        (SimpleNamespace(P=table, isd=[1, 0]), [0, 1], -1),
        (table, None, -1.5),
        (gymnasium.wrappers.TimeLimit(wrapped, 5), None, -1.5),
        (cells, {(0, 0): 1}, -2),
        ({9: table[1], 5: {0: [(1.0, 9, -1, False)]}}, {5: 1}, -2),
    ):
        assert mg.solve(mg.from_gymnasium(source, gamma=1, start=start)).value == value


def test_the_command_line_finds_modules_and_knows_files(command, tmp_path, monkeypatch):
    registration = "gymnasium.register('Pond-v0', 'gymnasium.envs.toy_text:FrozenLakeEnv', kwargs={'desc': ['SG']})"
    (tmp_path / "ponds.py").write_text(f"import gymnasium\n{registration}")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    assert "from the start: 1 " in command("solve ponds:Pond-v0:is_slippery=false")[1]
    (tmp_path / "model").write_text(COSTS)
    assert "only .npz and tables" in command("solve model")[1]
    (tmp_path / "m.csv").write_text(COSTS.replace("run,broken", "run,broke"))
    assert "start: 300 " in command("solve m.csv --gamma 0 --read start-at=worn --read end-at=broke")[1]


@pytest.mark.parametrize(
    ("attempt", "way_on"),
    [
        (lambda _: mg.MDP.from_arrays([[[1], [0]]], [[1, 0]], gamma=0.9), "in mask"),
        (lambda _: mg.MDP.from_arrays([[[1, 0]], [[0, 1]]], [1, 1], gamma=[0.5, 0.9]), "in ending"),
        (lambda _: mg.MDP.from_arrays([[[0.9966]]], [1], gamma=0.9), "renormalise"),
        (lambda load: load("s,a,s',p,r,idoutcome\n0,0,0,1,1,0\n0,0,0,1,2,1\n"), "the column 'idoutcome'"),
        (
            lambda load: load(COSTS + ",,,4,6515.75\n"),
            "line 8 has no state; fill it in, or delete the row if it is a total",
        ),
        (lambda load: load(COSTS.replace("140", "€140").replace("300", "$300")), "one currency"),
        (lambda load: load(COSTS.replace("140", "1.5 MIO")), "'1.5 MIO' is not a number"),
        (lambda load: load(COSTS.replace("140", "5€50")), "'5€50' is not a number"),
        (lambda load: load(HEADER + "0,0,0,1,€1.200\n"), "pass decimal"),
        (lambda load: load(COSTS.replace("cost", "reward_std")), "lacks reward or cost"),
        (lambda load: load(COSTS, minimize=False), "also name it as the reward"),
        (lambda load: load(HEADER + "a,x,sum,1,0\nsum,y,a,1"), "cut short"),
        (lambda load: load(COSTS, terminal=["good", "good"]), "twice"),
    ],
)
def test_a_refusal_gives_the_way_on(attempt, way_on, load):
    with pytest.raises(mg.InputError, match=way_on):
        attempt(load)
