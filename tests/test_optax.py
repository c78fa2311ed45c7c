"""Every optimiser of optax increases the objective or is rejected."""

import inspect

import jax
import numpy as np
import optax
import pytest
from optax import contrib

import mdpgrad as mg

MDP = mg.envs.garnet(0, 6, 3, 3, gamma=0.9)
#: The functions whose first parameter is a learning rate, without the parts from which optimisers are chained.
FACTORIES = {
    name: function
    for module in (optax, contrib)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if not name.startswith(("_", "scale_by"))
    and next(iter(inspect.signature(function).parameters), "").endswith("learning_rate")
}
OTHERS = {
    "built dpsgd": contrib.dpsgd(0.1, 1.0, 0.01, 0),
    "lookahead": optax.lookahead(optax.sgd(0.1), 3, 0.5),
    "mechanize": contrib.mechanize(optax.adam(0.1)),
    "multi-steps": optax.MultiSteps(optax.adam(0.1), 2),
    "plateau": optax.chain(optax.adam(0.1), contrib.reduce_on_plateau()),
    "sam": contrib.sam(optax.sgd(0.1), optax.sgd(0.01)),
    "schedule_free": contrib.schedule_free(optax.sgd(0.1), 0.1),
    "scale_by_adam": optax.scale_by_adam,
    "noisy": optax.chain(optax.add_noise(1e-4, 0.5, 0), optax.add_decayed_weights(0.1), optax.sgd(1.0)),
    "warm-up": optax.adam(optax.linear_schedule(0, 0.1, 5)),
    "unbuilt mechanize": contrib.mechanize,
}
REJECTED = {
    **dict.fromkeys(("polyak_sgd", "momo", "momo_adam"), "lower bound on its loss"),
    **dict.fromkeys(("lookahead", "sam", "sophia"), "must support update"),
    **dict.fromkeys(("dpsgd", "unbuilt mechanize"), "must be built already"),
    "built dpsgd": "shape of params",
    "scale_by_adam": "oppose the gradient",
}


def compute_history(optimizer, mdp=MDP, steps=20):
    return mg.optimize(mdp, steps=steps, method=mg.methods.GradientAscent(optimizer), record_every=1).history


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTORIES | OTHERS)
def test_optimizer_ascends_or_is_rejected(name):
    optimizers = [(FACTORIES | OTHERS)[name]]
    if name in FACTORIES and name != "dpsgd":
        optimizers.append(FACTORIES[name](0.1))
    for optimizer in optimizers:
        if name in REJECTED:
            with pytest.raises(mg.InputError, match=REJECTED[name]):
                compute_history(optimizer)
        else:
            values = compute_history(optimizer).value
            assert values[-1] > values[0]


def test_polyak_step_with_valid_bound_matches_its_formula():
    history = compute_history(optax.polyak_sgd(1e300, f_min=-mg.solve(MDP).value), steps=1)
    theta = mg.policies.Softmax().init(jax.random.key(0), MDP)
    gradient = mg.policy_gradient(theta, MDP)
    expected = mg.objective(theta + history.gap[0] / (gradient**2).sum() * gradient, MDP)
    np.testing.assert_allclose(history.value[1], expected, rtol=1e-12)


@pytest.mark.parametrize("optimizer", [optax.polyak_sgd, contrib.momo])
def test_default_loss_bound_holds_for_costs_only(optimizer):
    values = compute_history(optimizer, MDP.replace(rewards=MDP.rewards - 1)).value
    assert values[-1] > values[0]
    with pytest.raises(mg.InputError, match="lower bound on its loss"):
        compute_history(optimizer)


def test_sweep_flags_only_the_runs_below_the_loss_bound():
    def build_method(bound):
        return mg.methods.GradientAscent(optax.polyak_sgd(scaling=optax.linear_schedule(0, 1, 2), f_min=bound))

    with pytest.warns(RuntimeWarning, match="1 of 2 runs"):
        runs = mg.sweep(MDP, steps=4, method=mg.vary(build_method, bound=[-10.0, -1.0]))
    assert runs.status.values.ravel().tolist() == ["ok", "diverged"]


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.scale_by_adam(),
        optax.scale,
        optax.sgd(-0.1),
        optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_schedule(optax.linear_schedule(0, 1, 5))),
        optax.MultiSteps(optax.scale_by_rms(), 4),
        optax.constant_schedule(-1.0),
    ],
)
def test_optimizer_with_reversed_sign_is_rejected(optimizer):
    for run in (mg.optimize, mg.sweep):
        with pytest.raises(mg.InputError, match="oppose the gradient"):
            run(MDP, steps=2, method=mg.methods.GradientAscent(optimizer))


def test_optimizer_may_close_over_a_traced_learning_rate():
    def compute_value(rate):
        return compute_history(optax.sgd(rate), steps=2).value[-1]

    expected = mg.optimize(MDP, steps=2, step_size=0.1).history.value[-1]
    np.testing.assert_allclose(jax.jit(compute_value)(0.1), expected, rtol=1e-12)


def test_polyak_step_rejects_a_bound_between_the_first_and_the_optimal_loss():
    def compute_value(bound, **options):
        method = mg.methods.GradientAscent(optax.polyak_sgd(100.0, f_min=-bound))
        return mg.optimize(MDP, steps=200, method=method, **options).history.value[-1]

    first, optimal = mg.objective(np.zeros((6, 3)), MDP), mg.solve(MDP).value
    with pytest.raises(mg.InputError, match="lower bound on its loss"):
        compute_value((first + optimal) / 2)
    assert optimal - compute_value(optimal) < 0.05
    # Off the simplex the objective exceeds the optimum, which must not count against the bound.
    options = {"policy": mg.policies.Direct(), "init": mg.solve(MDP).policy}
    np.testing.assert_allclose(compute_value(optimal, **options), optimal, rtol=1e-10)


def test_polyak_step_is_differentiable_in_the_step_size():
    def compute_value(step_size):
        method = mg.methods.GradientAscent(optax.polyak_sgd(100.0, f_min=-10.0))
        return mg.optimize(MDP, steps=2, method=method, step_size=step_size).history.value[-1]

    expected = (compute_value(0.5 + 1e-6) - compute_value(0.5 - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.grad(compute_value)(0.5), expected, rtol=1e-6)


def test_diverged_float32_run_blames_the_step_size():
    method, mdp = mg.methods.GradientAscent(optax.adamw), mg.envs.garnet(0, 6, 3, 3, gamma=0.9, dtype="float32")
    with pytest.raises(mg.SolveError, match="lower step_size"):
        mg.optimize(mdp, steps=5, method=method, step_size=1e30)
