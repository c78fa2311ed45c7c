import os
import subprocess
import sys

import pytest
import xarray


def test_solve_and_check(command):
    code, text = command("solve FrozenLake-v1:is_slippery=false --gamma 0.5")
    assert code == 0
    assert f"from the start: {0.5**5} " in text
    code, text = command("check chain:30 --barrier 0.01")
    assert code == 0
    assert "agrees: all 128 entries" in text


def test_sweep_writes_its_results_and_never_overwrites_unasked(command, tmp_path):
    line = "sweep garnet:5,2,3 --steps 20 --seeds 4 --gamma 0.5,0.9 --barrier 0 --barrier 0.1"
    code, text = command(f"{line} --out runs.nc")
    assert code == 0
    runs = xarray.load_dataset(tmp_path / "runs.nc")
    assert dict(runs.gap.sizes) == {"seed": 4, "gamma": 2, "barrier": 2, "step": 21}
    assert f"{runs.gap[:, 1, 1, -1].median().item():.6g}" in text
    assert (tmp_path / "runs.png").read_bytes().startswith(b"\x89PNG")
    assert command(f"{line} --out runs.nc")[0] == 2
    assert command(f"{line} --out runs.nc --overwrite")[0] == 0
    assert command("sweep chain:2 --steps 1 --seeds 1")[0] == command("sweep chain:2 --steps 1 --seeds 1")[0] == 0
    assert len(list(tmp_path.iterdir())) == 6


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("solve Nowhere-v0", "Gymnasium cannot make"),
        ("solve chain:long", "H must be an integer"),
        ("solve garnet:1,2,3,4,5,6", "write it as garnet:S,A,branching,seed"),
        ("check chain --gamma 2", "gamma is 2.0"),
        ("sweep chain --barrier a,b", "--barrier takes numbers"),
        ("sweep chain --out missing/runs.nc", "cannot write"),
    ],
)
def test_mistakes_get_one_line(command, line, message):
    code, text = command(line)
    assert (code, text.count("\n")) == (2, 1)
    assert message in text


@pytest.mark.parametrize(("setting", "dtype"), [({}, "float64"), ({"JAX_ENABLE_X64": "0"}, "float32")])
def test_import_is_light_and_sets_the_precision(setting, dtype):
    program = (
        "import sys, mdpgrad as mg; assert not {'xarray', 'matplotlib', 'gymnasium'} & set(sys.modules);"
        "print(mg.sweep(mg.envs.garnet(0, 3, 2, 2, gamma=0.9), steps=2, seed=range(8)).gap.dtype)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "JAX_ENABLE_X64"} | setting
    output = subprocess.check_output([sys.executable, "-W", "error::UserWarning", "-c", program], env=environment)
    assert output.decode().strip() == dtype


def test_sweep_says_when_runs_end_on_a_plateau(command):
    code, text = command("sweep river_swim --seeds 16 --barrier 0,10")
    assert code == 0
    assert "4 of 32 runs ended on a plateau" in text
    assert "--mu uniform" in text and "--barrier" in text and "--method natural" in text
    assert "plateau" not in command("sweep river_swim --seeds 16 --barrier 10,20")[1]
