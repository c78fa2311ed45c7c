"""The annotations, shapes among them, hold at run time on a tour of the public calls."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

HOOKED = ["mdpgrad"]


def short(name):
    return ".".join(name.split(".")[-2:])


@pytest.fixture(scope="module")
def found():
    return json.loads(subprocess.check_output([sys.executable, Path(__file__).with_name("shape_tour.py"), *HOOKED]))


def test_every_annotation_on_the_tour_holds(found):
    wrong = [f"{name}: {reason}" for name, reason in found["wrong"].items()]
    assert not wrong, "\n\n".join(wrong)


def test_the_tour_checks_the_public_calls_and_their_results(found):
    calls = {"evaluate", "solve", "objective", "policy_gradient", "check_gradient", "rollout", "optimize", "sweep"}
    assert calls <= {name.split(".")[-1] for name in found["checked"]}
    assert {"MDP.rewards", "Evaluation.q", "Solution.actions", "Episodes.states"} <= set(found["checked"])


def test_a_wrong_shape_is_noticed_in_a_call_and_in_a_field(found):
    assert {"constants.largest_ratio", "barrier.mean_divergence", "MDP.mask"} <= set(map(short, found["mistakes"]))
