"""Tables, arrays and peers' objects in; models and solutions out."""

import io
import json
import zipfile

import chex
import numpy as np
import pandas
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from models import build, dense_table, random_arrays, random_mdp
from quantecon.markov import DiscreteDP
from scipy import sparse

import mdpgrad as mg

reuses_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
CLEAN = """state,action,next_state,probability,reward
new,run,new,0.75,1200
new,run,NA,0.25,-2.5
NA,run,scrap,1,0
NA,fix,new,0.5,-10
NA,fix,new,0.5,-30
"""
#: The discount with which `load` reads.
GAMMA = 0.5


def assert_identical(a, b):
    chex.assert_trees_all_equal(a, b, strict=True)


def test_a_table_means_what_it_says(load):
    mdp = load(CLEAN, start={"NA": 1})
    assert (mdp.states, mdp.actions) == (("new", "NA", "scrap"), ("run", "fix"))
    np.testing.assert_array_equal(mdp.rewards, [[899.375, 0], [0, -20], [0, 0]])
    np.testing.assert_array_equal(dense_table(mdp)[:2], [[[0.75, 0.25, 0], [0, 0, 0]], [[0, 0, 1], [1, 0, 0]]])
    np.testing.assert_array_equal([mdp.mask[:, 1], mdp.is_terminal, mdp.start], [[0, 1, 0], [0, 0, 1], [0, 1, 0]])
    assert mg.solve(mdp).to_frame().action.to_dict() == {"new": "run", "NA": "fix", "scrap": None}
    with pytest.raises(mg.InputError, match="state 'new', action 'fix'; that action is not available"):
        mg.evaluate(mdp, [1, 0, 0])
    assert "state '" in str(mg.check_gradient(np.zeros((3, 2)), mdp))
    assert list(mg.sweep({"a": mdp, "b": mg.envs.bandit()}, steps=0).state) == ["new", "NA", "scrap", "0"]


SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        SEMICOLONS,
        SEMICOLONS.replace("1200", "1.200"),
        CLEAN.replace("1200", '"1,200"').replace("0.75", "75%").replace("0.25", "1/4"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n\n,,,,\n  \n"),
        'A "model, 2nd draft;\n\n' + CLEAN,
        CLEAN.replace("state,action,next_state", '"From State", IDACTION,To_State'),
        "\n".join(",".join(["note", *line.split(",")[::-1]]) for line in CLEAN.splitlines()),
    ],
)
def test_a_table_as_people_save_it(text, load):
    assert_identical(load(text), load(CLEAN))


def test_a_dataframe_names_what_it_lacks_and_its_own_rows():
    frame = pandas.read_csv(io.StringIO(CLEAN), keep_default_na=False).set_axis(list("abcde"))
    with pytest.raises(mg.InputError, match="the table lacks reward"):
        mg.load(frame.drop(columns="reward"), gamma=0.5)
    with pytest.raises(mg.InputError, match="row c: the probability is 2"):
        mg.load(frame.replace({"probability": {1: 2}}), gamma=0.5)


def test_other_headers_costs_numbers_and_endings(load):
    assert_identical(load(CLEAN.replace("reward", "gain"), columns={"reward": "Gain"}), load(CLEAN))
    costly = load(CLEAN.replace("reward", "cost"))
    assert_identical(costly, load(CLEAN, minimize=True))
    assert mg.solve(costly).to_frame().cost["NA"] == 0
    assert "optimal cost from the start: 479.666666667" in repr(mg.solve(costly))
    gaps = load("s,a,s',p,r,done\n10,1,2,1,3,false\n2,1,10.0,1,5,TRUE\n")
    assert (gaps.states, gaps.actions) == ((2, 10), (1,))
    np.testing.assert_allclose(mg.solve(gaps).v, [5, 5.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        (CLEAN[:43], "no rows"),
        (CLEAN.replace("reward", "gain"), "line 1.*lacks reward"),
        (CLEAN[:-5], "line 6 has no reward; is the file cut short"),
        (CLEAN[:-19], r"sums to 0.5 at state 'NA', action 'fix', not 1 \(its first row is line 5\)"),
        ("title\n\n" + CLEAN.replace("-2.5", "high"), "line 5: the reward 'high' is not a number"),
        ("title\n" + CLEAN.replace("0.25", "0,25"), "line 4, saw 6.*unquoted separator"),
        (CLEAN.replace("0.75", "0,75"), "line 2 has more cells"),
        (CLEAN.replace("0.75", "75"), "line 2: the probability is 75"),
        (CLEAN.replace("1200", "-inf"), "line 2: the reward is -inf"),
        (
            "s;a;s';p;r\n0;0;0;1;1.200\n",
            "line 2: the reward '1.200' could have a decimal mark or a thousands",
        ),
        (CLEAN.replace("reward", "reward,R"), "'reward' and 'R' could each be the reward"),
        (CLEAN.replace("run,NA", "run,na"), "line 3: the next state 'na' has no rows, and looks like"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("s,a,s',p,r\n" + "".join(f"{i},{i},0,1,0\n" for i in range(8000)), "past the limit"),
    ],
    ids=range(15),
)
def test_a_bad_table_names_the_cause_and_the_line(text, message, load):
    with pytest.raises(mg.InputError, match=f"model.csv: .*{message}"):
        load(text)


models = st.builds(
    random_arrays,
    st.integers(0, 10**6),
    st.integers(1, 7),
    st.integers(1, 4),
    ending=st.booleans(),
    masked=st.booleans(),
    density=st.just(0.5),
)


@reuses_folder
@given(models, st.sampled_from(["dense", "sparse"]), st.sampled_from(["float32", "float64"]), st.data())
def test_save_and_load_are_exact(tmp_path, arrays, storage, dtype, data):
    names = data.draw(
        st.lists(st.text() | st.integers(), min_size=len(arrays["P"]), max_size=len(arrays["P"]), unique=True)
    )
    mdp = build(arrays, storage, gamma=0.9, dtype=dtype, states=names, minimize=data.draw(st.booleans()))
    mdp = mdp.replace(transitions=np.asarray(mdp.transitions) * (1 - 1e-7))
    mg.save(mdp, tmp_path / "model.npz", overwrite=True)
    assert_identical(mg.load(tmp_path / "model.npz"), mdp)
    with pytest.raises(mg.InputError, match="exists"):
        mg.save(mdp, tmp_path / "model.npz")


def test_a_ragged_model_is_saved_without_padding(tmp_path):
    P = sparse.lil_array(sparse.eye_array(1100))
    P[0] = np.full(1100, 1 / 1100)
    mg.save(mdp := mg.MDP.from_arrays(P, np.ones(1100), gamma=0.9), tmp_path / "model.npz")
    assert_identical(mg.load(tmp_path / "model.npz", gamma=0.5), mdp.replace(gamma=0.5))
    assert (tmp_path / "model.npz").stat().st_size < 200_000


@reuses_folder
@given(models)
def test_random_models_survive_each_foreign_format(tmp_path, arrays):
    arrays["mask"][0] = True
    mdp, S = build(arrays, gamma=0.9), len(arrays["r"])
    table = np.concatenate([arrays["P"], arrays["ending"][..., None]], 2) * arrays["mask"][..., None]
    rows = [(s + 1, a, t % S + 1, table[s, a, t], arrays["r"][s, a], t == S) for s, a, t in np.argwhere(table)]
    frame = pandas.DataFrame(rows, columns=["state", "action", "next_state", "probability", "reward", "terminated"])
    frame.to_csv(tmp_path / "m.csv", sep=";", decimal=",", index=False)
    frame.sample(frac=1, random_state=0).to_csv(tmp_path / "m.tsv", sep="\t")
    np.savez_compressed(tmp_path / "m.npz", **arrays | {"P": 0, "moves": arrays["P"].swapaxes(0, 1), "discount": 0.9})
    for loaded in (
        *(mg.load(source, gamma=0.9) for source in (frame, tmp_path / "m.csv", str(tmp_path / "m.tsv"))),
        mg.load(tmp_path / "m.npz", keys={"P": "moves"}, axes="action state next"),
    ):
        np.testing.assert_allclose(dense_table(loaded), mdp.transitions, atol=1e-14)
        np.testing.assert_allclose(np.where(mdp.mask, np.subtract(loaded.rewards, arrays["r"]), 0), 0, atol=1e-14)
        np.testing.assert_allclose(loaded.ending, mdp.ending, atol=1e-14)
        np.testing.assert_array_equal(loaded.mask, mdp.mask)


def npz(**arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def test_a_mutated_file_gives_a_model_or_our_error(load, tmp_path):
    mg.save(random_mdp(0, 3, 2, storage="sparse"), tmp_path / "own.npz")
    samples = {
        "a.csv": CLEAN.encode(),
        "b.csv": SEMICOLONS.encode(),
        "c.npz": (tmp_path / "own.npz").read_bytes(),
    }
    samples["d.npz"] = npz(**random_arrays(0, 3, 2))
    rng, outcomes = np.random.default_rng(0), set()
    for name, sample in list(samples.items()) * 250:
        at, junk = (
            rng.integers(len(sample)),
            rng.choice([*b',;"\n\r .-e09\x00\xff', rng.integers(256)], rng.integers(3)),
        )
        mutated = sample[:at] + bytes(junk.tolist()) + sample[at + rng.choice([0, len(junk), 5, len(sample)]) :]
        try:
            outcomes.add((name, type(load(mutated, name))))
        except mg.InputError:
            outcomes.add((name, None))
    assert len(outcomes) == 8


def test_dishonest_or_ambiguous_arrays_are_refused(load):
    header, lying = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**6,) * 3})
    with zipfile.ZipFile(lying, "w") as archive:
        archive.writestr("P.npy", header.getvalue())
    for content, message in (
        (lying.getvalue(), "declares the shape"),
        (npz(P=np.array([{}]), r=0), "pickled objects"),
        (npz(P=np.full((2, 2, 2), 0.5), r=[0, 1]), "axis order is ambiguous"),
        (npz(moves=0, r=0), "found no P among the arrays moves, r"),
        (npz(mdpgrad_model_format=2, rewards=0), "upgrade mdpgrad"),
        (npz(P=0)[:-30], "cut short"),
    ):
        with pytest.raises(mg.InputError, match=message):
            load(content, "model.npz")


def test_quantecon_in_both_forms():
    arrays = random_arrays(0, 5, 3, masked=True)
    states, actions = np.nonzero(arrays["mask"])
    listed = arrays["P"][states, actions]
    for ddp in (
        DiscreteDP(np.where(arrays["mask"], arrays["r"], -np.inf), arrays["P"], 0.9),
        DiscreteDP(arrays["r"][states, actions], listed, 0.9, states, actions),
        DiscreteDP(
            arrays["r"][states, actions][::-1],
            sparse.csr_matrix(listed[::-1]),
            0.9,
            states[::-1],
            actions[::-1],
        ),
    ):
        ours, theirs = mg.solve(mg.from_quantecon(ddp)), ddp.solve()
        np.testing.assert_allclose(ours.v, theirs.v, rtol=1e-12)
        np.testing.assert_array_equal(ours.actions, theirs.sigma)


def test_pymdptoolbox_in_each_form():
    P, R = random_arrays(0, 3, 3)["P"].swapaxes(0, 1), np.random.default_rng(0).normal(size=(3, 3, 3))

    def forms(table):
        objects = np.empty(3, object)
        objects[:] = [sparse.csr_matrix(matrix) for matrix in table]
        return table, list(table), tuple(map(sparse.csr_matrix, table)), objects

    pair = (P * R).sum(2).T
    rewards = [
        *((each, pair) for each in (*forms(R), pair, sparse.csr_matrix(pair))),
        (pair[:, 0], pair[:, [0] * 3]),
    ]
    for transitions in forms(P):
        for given_rewards, expected in rewards:
            mdp = mg.from_mdptoolbox(transitions, given_rewards, gamma=0.9)
            np.testing.assert_allclose(dense_table(mdp), P.swapaxes(0, 1))
            np.testing.assert_allclose(mdp.rewards, expected, atol=1e-15)


def test_the_command_line_reads_a_file_and_writes_names_as_text(tmp_path, command):
    (tmp_path / "m.csv").write_text(CLEAN.replace("new", "=1+1").replace("reward", "Loss"))

    def run(line):
        return command(f"{line} --read cost=Loss")

    assert run("solve m.csv") == (2, "error: m.csv: a table has no discount; pass gamma\n")
    assert run("solve gone.csv")[0] == 2
    for line in ("solve m.csv --out s.csv", "solve m.csv --out s.json", "check m.csv"):
        assert run(f"{line} --gamma 0.5")[0] == 0
    assert run("solve m.csv --gamma 0.5 --out s.csv")[0] == 2
    assert pandas.read_csv("s.csv").state[0] == "'=1+1"
    assert json.loads((tmp_path / "s.json").read_text())[0] == {
        "state": "=1+1",
        "action": "run",
        "cost": 1439.0,
    }
    code, text = run("sweep m.csv --gamma 0.5 --steps 50 --seeds 2 --method natural,projected")
    assert code == 0
    assert "cost" in text and text.count("479.667") == 2


@pytest.mark.parametrize(("first", "second"), [("1.1", "1.10"), ("1", "01"), (10**16, 10**16 + 1), (0.5, 2.0)])
def test_names_that_look_like_numbers_stay_apart(first, second, load):
    assert load(f"s,a,s',p,r\n{first},a,{second},1,1\n\n{second},a,{first},1,5\n").states == (first, second)


def test_what_the_table_cannot_tell_is_not_guessed(load):
    assert load("s\ta\ts'\tp\tr\nx\ta\tx\t0,5\t1.200\nx\ta\ty\t0,5\t300\n").rewards[0, 0] == 750
    with pytest.raises(mg.InputError, match=r"lacks terminated \('finshed'\)"):
        load(CLEAN, columns={"terminated": "finshed"})
    with pytest.raises(mg.InputError, match=r"misspelling of '1\.0'"):
        load("s,a,s',p,r\n0.0,a,1,1,1\n1.0,a,end,1,5\n")
