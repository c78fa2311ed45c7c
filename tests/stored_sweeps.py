"""The sweeps whose checkpoints and results commit 98e6d0a wrote to `stored/format-2`. They use only public names."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

import mdpgrad as mg
from mdpgrad import methods, policies

FEATURES = np.cos(np.arange(18.0).reshape(3, 2, 3))


@dataclasses.dataclass(frozen=True)
class HeavyBall(methods.Method):
    decay: float

    def init(self, params):
        return {"velocity": jnp.zeros_like(params), "count": 0}

    def step(self, point, state):
        velocity = self.decay * state["velocity"] + point.gradient
        return point.moved(velocity, point.step_size), {"velocity": velocity, "count": state["count"] + 1}


def build_dense_model(dtype="float64"):
    weights = np.arange(18.0).reshape(3, 2, 3) % 4 + 1
    transitions, rewards = weights / 16, np.array([[1, 0], [0.5, 2], [0, 0.25]])
    transitions[..., 0] += 1 - transitions.sum(2)
    return mg.MDP.from_arrays(transitions, rewards, gamma=0.75, states=["low", "mid", "high"], dtype=dtype)


def build_sparse_model(state_count=32):
    """With 1,024 states, the full row of state 0 exceeds the number of slots and uses the overflow arrays."""
    advance, stay = np.roll(np.eye(state_count), 1, 1), np.eye(state_count)
    stay[0] = 1 / state_count
    matrices = [scipy.sparse.csr_array(advance), scipy.sparse.csr_array(stay)]
    return mg.MDP.from_arrays(matrices, np.arange(2 * state_count).reshape(-1, 2) % 3, gamma=0.75, terminal=[31])


def build_operator_model(key):
    successors = (np.arange(5) + int(jax.random.randint(key, (), 1, 4))) % 5
    return mg.MDP.from_operator(lambda v: jnp.stack([v[successors], jnp.roll(v, 1)], 1), np.eye(5, 2), gamma=0.75)


def compute_cautious_utility(visitation):
    return visitation.value - (visitation.state_action_occupancy**2).sum()


#: For each sweep, a function that returns its arguments.
ARGUMENTS = {
    "sparse": lambda: {"mdp": build_sparse_model(), "step_size": 0.5, "solver": "iterative"},
    "gymnasium": lambda: {"mdp": mg.from_gymnasium("FrozenLake-v1", gamma=0.9), "step_size": 2.0, "mu": "uniform"},
    "optax": lambda: {
        "mdp": build_dense_model("float32"),
        "method": {
            "function": methods.GradientAscent(optax.adam),
            "optimiser": methods.GradientAscent(optax.sgd(0.1, 0.5)),
        },
    },
    "line-search": lambda: {"entropy": 0.125, "barrier": [0, 0.25], "stop": mg.stopping.GradientBelow(1e-3)},
    "features": lambda: {"policy": policies.LogLinear(FEATURES), "method": methods.NaturalGradient(), "step_size": 0.1},
    "user-method": lambda: {
        "method": mg.vary(HeavyBall, decay=[0.5, 0.75]),
        "step_size": lambda step: 1 / (2 + step),
        "utility": compute_cautious_utility,
        "record": {"velocity": lambda point: point.state["velocity"]},
    },
    "average-reward": lambda: {"criterion": "average", "step_size": 0.5},
    "operator-family": lambda: {"mdp": build_operator_model, "step_size": 0.5},
    "primal-dual": lambda: {"method": methods.PrimalDual(np.eye(3, 2), 2.0, 0.5), "step_size": 0.1},
    "network": lambda: {"policy": policies.MLP((2,)), "method": methods.PPO(), "step_size": 0.1},
}


def run_sweep(name, **options):
    defaults = {"mdp": build_dense_model(), "steps": 12, "record_every": 3, "seed": range(2), "progress": False}
    return mg.sweep(**defaults | ARGUMENTS[name]() | options)
