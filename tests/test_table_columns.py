"""Which columns of a table are read, ignored or rejected, and which state names are rejected."""

import io

import numpy as np
import pandas
import pytest

import mdpgrad as mg
from mdpgrad.io import table_text

GAMMA = 0.5
HEADER = "state,action,next_state,probability,reward\n"
ROWS = "good,run,good,0.5,3\ngood,run,worn,0.5,3\nworn,run,worn,1,0\nworn,repair,good,1,-1\n"
#: v(good) = 3 + (v(good) + v(worn)) / 4 and v(worn) = -1 + v(good) / 2.
VALUES = [4.4, 1.2]
INDICES = {"state": 0, "action": 1, "next_state": 2, "probability": 3, "reward": 4}


def assert_values(mdp, expected=VALUES):
    np.testing.assert_allclose(mg.solve(mdp).v, expected, rtol=1e-12)


def append_column(header):
    return HEADER.replace("\n", f",{header}\n") + ROWS.replace("\n", ",2\n")


UNSUPPORTED_HEADERS = {
    "duration": "duration|Duration (h)|DURATION_MIN|Sojourn time|meanSojourn|holding_time|HoldingTime|holdingtime|Time"
    "|time [s]|Time/h|Repair time|Length (days)|Hours per visit|days|dt|Δt|tau|t_s|Dauer"
    "|Updated duration|repairtime|Cycle length",
    "stage": "stage|Stage No.|next_stage|idstage|Period|t|T|t (weeks)|Decision epoch|time_step|timestep|Step|Year"
    "|Cycle",
    "discount": "gamma|Gamma|γ|β|beta|discount|Discount rate (%)|discountfactor|interest_rate|Modified discount",
    "episode end": "dones|next_is_terminal|Absorbing|game_over|is_final|End of episode|episode_done|Terminal reward",
}


@pytest.mark.parametrize("header", "|".join(UNSUPPORTED_HEADERS.values()).split("|"))
def test_duration_stage_or_discount_column_raises_unless_ignored(header, load):
    with pytest.raises(mg.InputError, match=r"looks like an? (duration|stage|discount|episode end).*ignore=") as error:
        load(append_column(header))
    assert repr(header) in str(error.value)
    assert_values(load(append_column(header), ignore=[header]))


@pytest.mark.parametrize(
    "header",
    [
        *("comment", "Notes on duration", "Stage description", "Timestamp", "Time updated", "Date", "id", ""),
        *("Revenue per year", "Output/day", "Weight (t)", "Estimated by", "Wastage", "Min"),
        *("Done by", "Times observed", "datetime", "last_modified_time", "truncated"),
    ],
)
def test_comment_column_is_ignored(header, load):
    assert_values(load(append_column(header)))


def test_mapped_duration_column_is_read(load):
    mdp = load(HEADER.replace("reward", "Duration (h)") + ROWS, columns={"cost": "Duration (h)"})
    np.testing.assert_array_equal(mdp.rewards, [[-3, 0], [0, 1]])


def test_stage_raises_in_index_parquet_and_reward_table(load, tmp_path):
    load(append_column("stage"), ignore="stage")
    frame = pandas.read_csv(tmp_path / "model.csv")
    frame.set_index("stage").to_parquet(tmp_path / "model.parquet")
    rewards = pandas.DataFrame({"state": ["good", "worn"], "reward": [1, 0], "stage": 0})
    for source, options in (
        (frame.set_index("stage", append=True), {}),
        (tmp_path / "model.parquet", {}),
        (frame.drop(columns="stage"), {"rewards": rewards}),
    ):
        with pytest.raises(mg.InputError, match="the column 'stage'"):
            mg.load(source, gamma=GAMMA, **options)


@pytest.mark.parametrize("header", ["cost", "Cost (EUR)"])
def test_cost_beside_reward_raises_unless_ignored(header, load):
    with pytest.raises(mg.InputError, match="a reward and a cost"):
        load(append_column(header))
    with pytest.raises(mg.InputError, match="a reward and a cost"):
        load(append_column(header), rewards=[1, 1])
    assert_values(load(append_column(header), ignore=header))
    assert_values(load(append_column(header), rewards=[1, 1], minimize=False), [2, 2])


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        "\ufeff\r\n,,,,\r\n" + ROWS.replace("\n", "\r\n"),
        ROWS.replace(",", ";").replace(".", ","),
        ROWS.replace(",", "\t").replace("\n", "\ta, b, c, d, e\n"),
        "0,1,2,3,4\n" + ROWS,
        ",0,1,2,3,4\n" + "".join(f"{index},{row}\n" for index, row in enumerate(ROWS.split())),
        ROWS.replace("\n", ",3 failures were seen,\n"),
    ],
)
def test_file_without_header_is_read_by_column_index(text, load):
    assert_values(load(text, columns=INDICES))


def test_first_row_without_header_is_data(load):
    assert load("07,0,7,1,1\n7,0,7,1,0\n", columns=INDICES).states == ("07", "7")
    columns = {"state": 0, "probability": 1, "next_state": 2, "reward": 3}
    assert_values(load("0,1,2,3\n", columns=columns), [3, 0])


def test_column_indices_do_not_apply_to_reward_table(load, tmp_path):
    (tmp_path / "rewards.csv").write_text("reward,state\n0,worn\n2,good\n")
    for rewards in (tmp_path / "rewards.csv", pandas.read_csv(tmp_path / "rewards.csv")):
        assert load(ROWS, columns=INDICES, rewards=rewards).rewards[:, 0].tolist() == [2, 0]


@pytest.mark.parametrize("cell", ["20", "1e-3", '"0,5"', "2 h", "1:30", "95%", "True", "#REF!"])
def test_unlisted_data_column_without_header_raises_unless_ignored(cell, load):
    text = ROWS.replace("\n", ",\n").replace("-1,", f"-1,{cell}")
    with pytest.raises(mg.InputError, match=r"line 4 has .* in column 5.*ignore=\[5\]"):
        load(text, columns=INDICES)
    with pytest.raises(mg.InputError, match="in column 5"):
        mg.load(pandas.read_csv(io.StringIO(text), header=None), gamma=GAMMA, columns=INDICES)
    for ignore in (5, ["5"]):
        assert_values(load(text, columns=INDICES, ignore=ignore))


def test_numeric_headers_are_not_indices(load):
    assert_values(load("2023,action,2024,probability,reward\n" + ROWS, columns={"state": 2023, "next_state": 2024}))


def test_table_without_action_column_is_markov_chain(load):
    mdp = load("from,to,prob,reward\nwell,well,0.9,2\nwell,dead,0.1,2\n", gamma=1)
    assert mdp.n_actions == 1
    assert_values(mdp, [20, 0])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (ROWS, {}, "index from 0 if the file has no header"),
        (ROWS, {"columns": INDICES | {"reward": 5}}, r"lacks reward \(5\)"),
        (ROWS, {"columns": INDICES | {"reward": -1}}, r"columns\['reward'\] is -1"),
        (ROWS, {"columns": list(INDICES)}, "columns must be a dict"),
        ("good,run\n" + ROWS, {"columns": INDICES}, "line 1.*lacks next_state"),
        (ROWS.replace("-1", "x"), {"columns": INDICES}, "line 4: the reward 'x'"),
        (HEADER + ROWS, {"columns": INDICES}, "line 1: the probability 'probability'"),
        (HEADER.replace("action", "Decision") + ROWS, {}, "no column was read as the action.*'Decision'"),
        (HEADER + ROWS, {"columns": {"action": "Decision"}}, r"lacks action \('Decision'\)"),
        (HEADER + ROWS, {"columns": {"cost": "reward"}, "ignore": "Reward"}, "which ignore also lists"),
        (HEADER + ROWS, {"sheet": "Model"}, r"applies only to \.xlsx, got \.csv"),
        (HEADER + ROWS.replace("repair,good", "repair,#N/A"), {}, "line 5: the next_state is the spreadsheet error"),
        (append_column("#REF!"), {}, "the column '#REF!'"),
    ],
)
def test_invalid_columns_raise(text, options, message, load):
    with pytest.raises(mg.InputError, match=message):
        load(text, **options)


def test_unreached_case_variant_raises_unless_start_names_it(load):
    text = HEADER + ROWS.replace("worn,repair", "Worn,repair")
    for start in (None, {"good": 1}, [1, 0, 0]):
        with pytest.raises(mg.InputError, match="line 5: the state 'Worn' differs from 'worn' only in case"):
            load(text, start=start)
    for start in ({"Worn": 1}, {"good": 1, "Worn": 0}, [0, 0, 1], pandas.Series({"Worn": 1.0})):
        assert_values(load(text, start=start), [4, 0, 1])


def test_genotypes_are_distinct_states(load):
    mdp = load("from,to,p,r\nAA,AA,1,0\nAa,AA,1/4,1\nAa,Aa,1/2,1\nAa,aa,1/4,1\naa,aa,1,0\n", gamma=1)
    assert mdp.states == ("AA", "Aa", "aa")
    assert_values(mdp, [0, 2, 0])


@pytest.mark.parametrize(("name", "row_count"), [(0, 50_000), ("x" * 1000, 2000)], ids=["numbers", "long-names"])
def test_parquet_size_limit_applies_to_decoded_columns(name, row_count, tmp_path, monkeypatch):
    frame = pandas.DataFrame({"state": [name] * row_count, "next_state": name, "p": 1 / row_count, "reward": 1})
    frame.to_parquet(path := tmp_path / "model.parquet")
    assert path.stat().st_size < 2**16
    assert_values(mg.load(path, gamma=GAMMA), [2])
    monkeypatch.setattr(table_text, "MAX_TABLE_BYTES", 2**20)
    with pytest.raises(mg.InputError, match="above the limit of 1,048,576"):
        mg.load(path, gamma=GAMMA)


def test_command_line_passes_ignore_and_column_indices(command, tmp_path):
    (tmp_path / "timed.csv").write_text(append_column("Duration"))
    (tmp_path / "rows.csv").write_text(ROWS)
    indices = " ".join(f"--read {field}={index}" for field, index in INDICES.items())
    assert command("solve timed.csv --gamma 0.5")[0] == 2
    for arguments in ("timed.csv --read ignore=Duration --read ignore=Stage", f"rows.csv {indices}"):
        assert "from the start: 2.8 " in command(f"solve {arguments} --gamma 0.5")[1]


def test_parquet_partition_columns_come_only_from_subdirectories(tmp_path):
    (directory := tmp_path / "gamma=0.9").mkdir()
    frame = pandas.read_csv(io.StringIO(HEADER + ROWS))
    frame.to_parquet(directory / "model.parquet")
    frame.to_parquet(directory / "partitioned.parquet", partition_cols=["state"])
    assert_values(mg.load(directory / "model.parquet", gamma=GAMMA))
    assert_values(mg.load(directory / "partitioned.parquet", gamma=GAMMA))


@pytest.mark.parametrize("header", ["is_done", "is_terminal", "isTerminated", "Episode end"])
def test_episode_end_column_is_read(header, load):
    assert_values(load(f"from,to,p,r,{header}\non,on,0.5,3,False\non,on,0.5,3,True\n"), [4])


@pytest.mark.parametrize("key", ["duration", "stage", "horizon", "discount_factor", "terminal_states"])
def test_npz_array_that_changes_model_raises_unless_ignored(key, tmp_path, command):
    np.savez(path := tmp_path / "model.npz", T=[[[1]]], r=[1], beta=0.5, seed=0, **{key: 0.75})
    with pytest.raises(mg.InputError, match=f"the array '{key}' looks like .*ignore="):
        mg.load(path)
    assert_values(mg.load(path, ignore=key), [2])
    assert_values(mg.load(path, keys={"gamma": key}), [4])
    assert "from the start: 2 " in command(f"solve model.npz --read ignore={key}")[1]


def test_mapped_episode_end_column_replaces_default(load):
    assert_values(load("from,to,p,r,done,terminal\non,on,1,3,True,False\n", columns={"terminated": "done"}), [3])
