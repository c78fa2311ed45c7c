"""Single calls, bare and under `jit` and `vmap`: `python benchmarks/calls.py [WORD ...]`.

Words narrow the work to operations, interfaces, kinds of model, and numbers of states.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import peers
import plain_jax
from jax import Array
from jax.test_util import check_grads
from models import dense_table, drawn, wide_models
from quantecon.markov import backward_induction
from timing import BLAS_PAUSE, Race, apart, print_cell, print_ranges, run_race

import mdpgrad as mg

INTERFACES = ("bare", "jit", "vmap")
BARRIER, ENTROPY, HORIZON, EPISODES, STEPS, STEP_SIZE = 0.01, 0.1, 50, 200, 50, 0.1
KEY = jax.random.key(0)
TABLES = ("v", "q", "advantage", "value", "visits", "occupancy", "state_action_occupancy")


class Operation(NamedTuple):
    """Each function takes the argument, and then its own form of the model."""

    #: "logits", "pi" or "actions". With "rewards" the model is all there is, and `vmap` maps over its rewards.
    argument: str
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    jaxdp: Callable[..., Any] | None = None
    quantecon: tuple[Callable[..., Any], ...] = ()
    check: Callable[[Any, Any], tuple[str, bool]] = apart(1e-9)
    #: Whether the plain function is called bare as it stands, because it compiles its own parts.
    is_eager: bool = False


def plain_gradient(theta: Array, *model: Array) -> Array:
    return plain_jax.gradient(lambda x: x, theta, *model, BARRIER)


def plain_gap(pi: Array, P: Array, r: Array, mu: Array, gamma: Array) -> Array:
    best = plain_jax.optimum(P, r, gamma)
    return mu @ (best - plain_jax.values(pi, P, r, gamma))


def optimize(theta: Array, mdp: mg.MDP, step_size: float | None) -> Array:
    return mg.optimize(mdp, steps=STEPS, step_size=step_size, init=theta, barrier=BARRIER, record_every=STEPS).params


def induction(_: None, mdp: mg.MDP) -> tuple[Array, Array]:
    solution = mg.solve(mdp, horizon=HORIZON)
    return solution.v, solution.actions


def same_first_values(ours: tuple, theirs: tuple) -> tuple[str, bool]:
    return apart(1e-9)(ours[0][..., 0, :], theirs[0][..., 0, :])


def same_mean_reward(ours: tuple, theirs: tuple) -> tuple[str, bool]:
    return apart(0.03)(ours[2].mean(), theirs[2].mean())


def evaluation(pi: Array, mdp: mg.MDP) -> list[Array]:
    result = mg.evaluate(mdp, pi)
    return [getattr(result, name) for name in TABLES]


compiled_objective = jax.jit(plain_jax.objective)
OPERATIONS = {
    "softmax": Operation("logits", lambda theta, _: mg.softmax(theta), lambda theta, *_: jax.nn.softmax(theta)),
    "log_softmax": Operation(
        "logits", lambda theta, _: mg.log_softmax(theta), lambda theta, *_: jax.nn.log_softmax(theta)
    ),
    "evaluate": Operation("pi", evaluation, plain_jax.evaluation),
    "evaluate-v": Operation(
        "actions",
        lambda actions, mdp: mg.evaluate(mdp, actions).v,
        lambda actions, P, r, _, gamma: plain_jax.values(jax.nn.one_hot(actions, r.shape[1]), P, r, gamma),
        lambda actions, peer, gamma: peers.jaxdp_values(jax.nn.one_hot(actions, peer.action_size), peer, gamma),
        (lambda actions, peer: peer.evaluate_policy(actions),),
    ),
    "objective": Operation(
        "logits",
        lambda theta, mdp: mg.objective(theta, mdp, barrier=BARRIER),
        lambda theta, P, r, *rest: plain_jax.objective(theta, P, r, *rest, BARRIER) + BARRIER * np.log(r.shape[1]),
    ),
    "grad": Operation(
        "logits",
        lambda theta, mdp: jax.grad(mg.objective)(theta, mdp, barrier=BARRIER),
        lambda theta, *model: jax.grad(compiled_objective)(theta, *model, BARRIER),
        is_eager=True,
    ),
    "policy_gradient": Operation(
        "logits", lambda theta, mdp: mg.policy_gradient(theta, mdp, barrier=BARRIER), plain_gradient
    ),
    "check_gradient": Operation(
        "logits",
        lambda theta, mdp: mg.check_gradient(theta, mdp, barrier=BARRIER).verdict,
        lambda theta, *model: check_grads(lambda x: compiled_objective(x, *model, BARRIER), (theta,), 1, ["rev"]),
        check=lambda verdict, _: (verdict, verdict == "agrees"),
        is_eager=True,
    ),
    "solve": Operation(
        "rewards",
        lambda _, mdp: mg.solve(mdp).v,
        lambda _, P, r, mu, gamma: plain_jax.optimum(P, r, gamma),
        lambda _, peer, gamma: peers.jaxdp_optimum(peer, gamma),
        (lambda _, peer: peer.solve().v, lambda _, peer: peers.modified_policy_iteration(peer, 1e-12)),
    ),
    "solve-soft": Operation(
        "rewards",
        lambda _, mdp: mg.solve(mdp, entropy=ENTROPY).v,
        lambda _, P, r, mu, gamma: plain_jax.optimum(P, r, gamma, ENTROPY),
    ),
    "solve-horizon": Operation(
        "rewards",
        induction,
        lambda _, P, r, mu, gamma: plain_jax.backward_induction(P, r, gamma, HORIZON),
        quantecon=(lambda _, peer: backward_induction(peer, HORIZON),),
        check=same_first_values,
    ),
    "theory.gap": Operation("pi", lambda pi, mdp: mg.theory.gap(mdp, pi), plain_gap),
    "rollout": Operation(
        "pi",
        lambda pi, mdp: mg.rollout(KEY, mdp, pi, horizon=HORIZON, episodes=EPISODES)[:3],
        lambda pi, P, r, mu, _: plain_jax.rollout(KEY, pi, P, r, mu, HORIZON, EPISODES),
        check=same_mean_reward,
    ),
    "optimize": Operation(
        "logits",
        functools.partial(optimize, step_size=STEP_SIZE),
        lambda theta, *model: plain_jax.optimizer("gradient", lambda x: x, STEPS, STEP_SIZE)(theta, *model, BARRIER),
    ),
    "optimize-search": Operation(
        "logits",
        functools.partial(optimize, step_size=None),
        lambda theta, *model: plain_jax.line_search(STEPS, theta, *model, BARRIER),
        check=apart(1e-4),
    ),
}


def arguments(kind: str, mdp: mg.MDP, count: int) -> Array:
    logits = jax.random.normal(KEY, (count, *mdp.rewards.shape))
    forms = {"logits": logits, "pi": jax.nn.softmax(logits), "actions": logits.argmax(2)}
    return forms.get(kind, jax.nn.sigmoid(logits))


def race(operation: Operation, interface: str, mdp: mg.MDP) -> Race:
    model = (dense_table(mdp), mdp.rewards, mdp.start, mdp.gamma)
    ours, plain, of_rewards = operation.ours, operation.plain, operation.argument == "rewards"
    if interface == "vmap":
        many = arguments(operation.argument, mdp, 100 if mdp.n_states < 100 else 10 if mdp.n_states < 1000 else 3)
        if of_rewards:
            ours = lambda rewards, mdp: operation.ours(None, mdp.replace(rewards=rewards))  # noqa: E731
            plain = lambda rewards, P, _, *rest: operation.plain(None, P, rewards, *rest)  # noqa: E731
        elif operation.is_eager:
            plain = plain_gradient
        ours, plain = jax.jit(jax.vmap(ours, (0, None))), jax.jit(jax.vmap(plain, (0, *[None] * 4)))
        return Race(lambda: ours(many, mdp), {"plain JAX": lambda: plain(many, *model)}, operation.check)

    one = None if of_rewards else arguments(operation.argument, mdp, 1)[0]
    ours = jax.jit(ours) if interface == "jit" else ours
    plain = plain if interface == "bare" and operation.is_eager else jax.jit(plain)
    baselines = {"plain JAX": functools.partial(plain, one, *model)}
    if operation.jaxdp:
        baselines["jaxdp"] = functools.partial(jax.jit(operation.jaxdp), one, peers.for_jaxdp(mdp), mdp.gamma)
    for number, method in enumerate(operation.quantecon):
        name = "QuantEcon" + " modified" * number
        baselines[name] = functools.partial(method, jax.device_get(one), peers.for_quantecon(mdp))
    return Race(functools.partial(ours, one, mdp), baselines, operation.check)


def main(words: list[str]) -> bool:
    outcomes, by_size, passed = defaultdict(list), defaultdict(list), True
    for name in [name for name in OPERATIONS if name in words] or OPERATIONS:
        for interface in [each for each in INTERFACES if each in words] or INTERFACES:
            turn = list(OPERATIONS).index(name) + INTERFACES.index(interface)
            for kind, n_states, n_actions in wide_models(words, turn):
                mdp = drawn(kind, n_states, n_actions, KEY)
                if (name == "check_gradient" and interface != "bare") or ("softmax" in name and kind != "dense"):
                    continue
                outcome = run_race(race(OPERATIONS[name], interface, mdp), 3, pause=BLAS_PAUSE * (n_states > 100) / 2)
                passed &= print_cell((name, f"{kind} {n_states} × {n_actions}", interface), outcome, 0.9)
                outcomes[f"`{name}`", interface].append(outcome)
                by_size["up to 100" if n_states <= 100 else "350 and 1,000", interface].append(outcome)
        jax.clear_caches()  # thousands of programs would exhaust the process's memory maps
    print_ranges("Operation", outcomes)
    print_ranges("States", by_size)
    return passed


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
