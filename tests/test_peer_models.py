"""Labels and options of QuantEcon and pymdptoolbox models, and environments that store matrices."""

import gymnasium
import numpy as np
import pytest
from models import random_arrays
from quantecon.markov import DiscreteDP

import mdpgrad as mg

#: Action 0 stays in the state and action 1 switches to the other.
P = np.array([[[1.0, 0], [0, 1]], [[0, 1], [1, 0]]])
R = np.array([[1, 3], [2, -np.inf]])


def test_quantecon_values_become_names():
    labels = {"state_values": [[0.5, 1], [0.5, 2]], "action_values": ["stay", "switch"]}
    product = DiscreteDP(R, P, 0.5, **labels)
    labels["action_values"].append("never available")
    pairs = DiscreteDP([1, 3, 2], P.reshape(4, 2)[:3], 0.5, [0, 0, 1], [0, 1, 0], **labels)
    for ddp in (product, pairs):
        solution = mg.solve(mg.from_quantecon(ddp, start={(0.5, 1): 1}))
        assert solution.to_frame().action.to_dict() == {(0.5, 1): "switch", (0.5, 2): "stay"}
        assert solution.value == pytest.approx(5, rel=1e-12)


def test_quantecon_names_can_be_replaced_and_must_be_distinct():
    ddp = DiscreteDP(R, P, 0.5, state_values=[7, 7], action_values=[10, 20])
    assert (mg.from_quantecon(ddp).states, mg.from_quantecon(ddp).actions) == (range(2), (10, 20))
    mdp = mg.from_quantecon(ddp, states=["a", "b"], actions=None)
    assert (mdp.states, mdp.actions) == (("a", "b"), range(2))


def test_quantecon_mask_combines_with_infinite_rewards():
    mdp = mg.from_quantecon(DiscreteDP(R, P, 0.5), mask=[[True, False], [True, True]])
    assert mdp.mask.tolist() == [[True, False], [True, False]]
    np.testing.assert_allclose(mg.solve(mdp).v, [2, 4], rtol=1e-12)


def test_mdptoolbox_axes_apply_to_transitions_and_rewards():
    transitions, rewards = random_arrays(0, 3, 3)["P"], np.arange(27.0).reshape(3, 3, 3)
    mdp = mg.from_mdptoolbox(transitions.swapaxes(1, 2), rewards.swapaxes(1, 2), gamma=0.5, axes="state next action")
    np.testing.assert_allclose(mdp.transitions, transitions, rtol=1e-12)
    np.testing.assert_allclose(mdp.rewards, (transitions * rewards).sum(2), rtol=1e-12)


class MatrixEnvironment(gymnasium.Env):
    transition_matrix, reward_matrix, initial_state_dist = P, np.array([1, 4]), np.array([1.0, 0])
    horizon = 1

    def terminal(self, state, step_count):
        return step_count >= self.horizon

    def initial_state(self):
        return 0

    def reward(self, state, action, next_state):
        return self.reward_matrix[(state, action, next_state)[: self.reward_matrix.ndim]]


def make_environment(**attributes):
    return type("Variant", (MatrixEnvironment,), attributes)()


@pytest.mark.parametrize(
    ("attributes", "start", "expected"),
    [
        ({}, None, 5),
        ({}, {1: 1}, 8),
        ({"initial_state_dist": None}, None, 6.5),
        ({"reward_matrix": np.array([[1, 0], [4, 0]])}, None, 4),
        ({"reward_matrix": np.broadcast_to([1, 4], P.shape)}, None, 8),
        ({"terminal": lambda self, state, step_count: state == 1}, None, 2),
        ({"initial_state": lambda self: 1}, {1: 1}, 8),
    ],
)
def test_matrix_environment_value(attributes, start, expected):
    env = gymnasium.wrappers.TimeLimit(make_environment(**attributes), 5)
    assert mg.solve(mg.from_gymnasium(env, gamma=0.5, start=start)).value == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (gymnasium.wrappers.TransformReward(make_environment(), abs), "wrapper TransformReward"),
        (make_environment(reward_matrix=None), "no reward_matrix"),
        (make_environment(transition_matrix=P / 2), r"transition_matrix.*sums to 0\.5 at state 0, action 0"),
        (make_environment(reward=lambda self, *_: 0), r"overrides reward\(\)"),
        (make_environment(initial_state=lambda self: 1), r"overrides initial_state\(\).*pass start"),
        (make_environment(terminal=lambda self: False), r"terminal must accept \(state, step_count\)"),
        (make_environment(terminal=np.array([False, True])), "terminal must accept"),
    ],
)
def test_environment_that_matrices_do_not_describe_raises(env, message):
    with pytest.raises(mg.InputError, match=message):
        mg.from_gymnasium(env, gamma=0.5)
