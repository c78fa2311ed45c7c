"""One contract for every method, and the equivalences and bounds that theory gives them."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import logits, random_mdp
from test_theory import assert_at_most, on_all_cases

import mdpgrad as mg
from mdpgrad import methods, theory
from mdpgrad.policies import MLP, Direct, LogLinear

MDP = random_mdp(5, 4, 3, 0.7, masked=True, ending=True)
SPANNING = LogLinear(np.random.default_rng(0).normal(size=(4, 3, 14)))


@dataclasses.dataclass(frozen=True)
class HeavyBall(methods.Method):
    def init(self, params):
        return jnp.zeros_like(params)

    def step(self, point, velocity):
        velocity = 0.9 * velocity + point.gradient
        return point.moved(velocity, point.step_size), velocity

    def default_step_size(self, point):
        return 1.0


clipped = optax.chain(optax.clip_by_global_norm(0.05), optax.sgd(20.0))
#: Of an int32 count, optax computes this in float32, which the executors may round differently.
linear_schedule = optax.linear_schedule(1.0, 30.0, 300)
#: The method, its policy class, and the gap that 400 steps must reach.
CONTRACT = {
    "gradient": (methods.GradientAscent(), None, 1e-6),
    "normalised": (methods.NormalizedGradient(), None, 1e-6),
    "adam": (methods.GradientAscent(optax.adam), None, 5e-3),
    "clipped": (methods.GradientAscent(clipped), None, 5e-3),
    "schedule": (methods.GradientAscent(lambda count: linear_schedule(jnp.asarray(count, float))), None, 5e-3),
    "l-bfgs": (methods.GradientAscent(optax.lbfgs()), None, 1e-6),
    "projected": (methods.ProjectedGradient(), None, 1e-6),
    "natural": (methods.NaturalGradient(), None, 1e-6),
    "natural, log-linear": (methods.NaturalGradient(), SPANNING, 1e-6),
    "natural, neural": (methods.NaturalGradient(), MLP((8,)), 5e-3),
    "q-npg": (methods.QNaturalGradient(), SPANNING, 1e-6),
    "mirror": (methods.MirrorDescent(), None, 1e-6),
    "mirror, growing": (methods.MirrorDescent(growing=True), None, 1e-6),
    "mirror, euclidean": (methods.MirrorDescent("euclidean", growing=True), None, 1e-6),
    "trpo": (methods.TRPO(), None, 1e-6),
    "ppo": (methods.PPO(), None, 1e-6),
    "reinforce": (methods.Reinforce(), None, 0.1),
    "reinforce, no baseline": (methods.Reinforce(baseline=False), None, 0.1),
    "the user's own": (HeavyBall(), None, 5e-3),
}


@pytest.mark.parametrize("name", CONTRACT)
@pytest.mark.parametrize("executor", ["auto", "xla"])
def test_contract(name, executor, compilations):
    method, policy, tolerance = CONTRACT[name]
    options = {"steps": 400, "method": method, "policy": policy, "mu": "uniform", "record_every": 2}
    runs, alone = mg.sweep(MDP, seed=range(8), executor=executor, **options), mg.optimize(MDP, seed=3, **options)
    assert (runs.status == "ok").all()
    assert runs.gap[:, -1].median() < tolerance < runs.gap[:, 0].median() / 4
    np.testing.assert_allclose(runs.objective[3, :4], alone.history.objective[:4], rtol=1e-7)
    np.testing.assert_allclose(runs.objective[3, -1], alone.history.objective[-1], rtol=1e-7)
    assert not (policy or method.default_policy()).probabilities(alone.params, MDP)[~MDP.mask].any()

    compilations.clear()
    mg.sweep(MDP.replace(gamma=0.6), seed=range(1, 9), executor=executor, **options)
    assert not compilations
    single = random_mdp(5, 4, 3, dtype="float32")
    shapes = jax.eval_shape(lambda: mg.optimize(single, **options))
    assert {leaf.dtype for leaf in jax.tree.leaves((shapes.params, shapes.history.gap))} == {np.dtype("float32")}


@pytest.mark.parametrize(
    "method",
    [methods.NaturalGradient(), methods.MirrorDescent(growing=True), methods.TRPO(), methods.PPO()],
    ids=repr,
)
def test_entropy_leads_to_the_soft_optimum(method):
    params = mg.optimize(MDP, steps=2000, method=method, entropy=0.3, mu="uniform").params
    tolerance = 5e-3 if isinstance(method, methods.PPO) else 1e-6
    np.testing.assert_allclose(mg.softmax(params, MDP.mask), mg.solve(MDP, entropy=0.3).policy, atol=tolerance)


def policy_after(method, step_size, theta, steps=1, **options):
    params = mg.optimize(
        MDP, steps=steps, method=method, step_size=step_size, init=theta, mu="uniform", **options
    ).params
    return options.get("policy", mg.policies.Softmax()).probabilities(params, MDP)


@pytest.mark.parametrize("entropy", [0.0, 0.2])
def test_the_natural_gradient_is_the_fisher_pseudo_inverse(entropy):
    theta = logits(0, MDP)
    weights = np.asarray(mg.evaluate(MDP, mg.softmax(theta, MDP.mask), mu="uniform").state_action_occupancy).ravel()
    scores = np.asarray(jax.jacfwd(lambda x: jnp.where(MDP.mask, mg.log_softmax(x, MDP.mask), 0))(theta)).reshape(
        12, 12
    )
    gradient = np.ravel(mg.policy_gradient(theta, MDP, mu="uniform", entropy=entropy))
    step = np.linalg.pinv(scores.T @ (weights[:, None] * scores), rcond=1e-12) @ gradient
    expected, natural = mg.softmax(theta + 0.2 * step.reshape(4, 3), MDP.mask), methods.NaturalGradient()
    np.testing.assert_allclose(policy_after(natural, 0.2, theta, entropy=entropy), expected, atol=1e-11)
    one_hot = LogLinear(np.eye(12).reshape(4, 3, 12))
    np.testing.assert_allclose(
        policy_after(natural, 0.2, theta.ravel(), entropy=entropy, policy=one_hot), expected, atol=1e-11
    )
    table = mg.policies.Neural(lambda table, x: x @ table)
    np.testing.assert_allclose(policy_after(natural, 0.2, theta, entropy=entropy, policy=table), expected, atol=1e-3)


def test_natural_gradient_mirror_descent_and_policy_iteration_coincide():
    theta = logits(0, MDP)
    natural = policy_after(methods.NaturalGradient(), 0.3 * 0.5, theta, steps=5)
    np.testing.assert_allclose(policy_after(methods.MirrorDescent(), 0.5, theta, steps=5), natural, atol=1e-13)
    one_hot = {"policy": LogLinear(np.eye(12).reshape(4, 3, 12))}
    np.testing.assert_allclose(
        policy_after(methods.QNaturalGradient(), 0.5, theta.ravel(), 5, **one_hot), natural, atol=1e-10
    )
    greedy = np.where(MDP.mask, mg.evaluate(MDP, mg.softmax(theta, MDP.mask)).q, -np.inf).argmax(1)
    np.testing.assert_array_equal(policy_after(methods.NaturalGradient(), 1e9, theta), np.eye(3)[greedy])


def test_ppo_starts_along_the_gradient_and_is_flat_beyond_its_clip():
    def slope(shift):
        return lambda point: jax.grad(methods.PPO().surrogate)(point.params + shift * jnp.sign(point.advantage), point)

    options = {"steps": 0, "record": {"here": slope(0), "far": slope(50)}, "init": np.array([[0.3, -0.2]])}
    assert not mg.optimize(mg.envs.bandit(), **options).history.far.any()
    theta = logits(0, MDP)
    history = mg.optimize(MDP, **options | {"init": theta}, entropy=0.1).history
    np.testing.assert_allclose(history.here[0], mg.policy_gradient(theta, MDP, entropy=0.1), atol=1e-14)


def test_trpo_stays_in_its_trust_region_and_uses_most_of_it():
    record = {
        "pi": lambda point: point.pi,
        "log_pi": lambda point: point.log_pi,
        "visits": lambda point: point.visits,
    }
    history = mg.optimize(MDP, steps=8, method=methods.TRPO(), step_size=1e-3, record=record).history
    divergences = -(0.3 * history.visits[:-1, :, None] * history.pi[:-1] * np.diff(history.log_pi, axis=0)).sum((1, 2))
    assert 2e-4 < divergences.min() <= divergences.max() <= 1e-3


def test_the_step_size_of_an_optax_optimiser_is_sweepable():
    contenders = {
        "factory": methods.GradientAscent(optax.adam),
        "scaled": methods.GradientAscent(optax.adam(1.0)),
    }
    theta = logits(0, MDP)
    runs = mg.sweep(MDP, steps=3, method=contenders, step_size=[0.01, 0.3], init=theta)
    adam = optax.adam(0.3)
    state = adam.init(theta)
    for _ in range(3):
        update, state = adam.update(-mg.policy_gradient(theta, MDP), state)
        theta = theta + update
    np.testing.assert_allclose(runs.params.sel(step_size=0.3), np.stack([theta] * 2), atol=1e-9)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (methods.NaturalGradient(), {"barrier": 0.1}, "no tabular step with a barrier"),
        (methods.NaturalGradient(), {"policy": Direct()}, "needs a softmax policy class"),
        (methods.QNaturalGradient(), {}, "needs policy=LogLinear"),
        (methods.ProjectedGradient(), {"policy": SPANNING}, r"needs policy=Direct\(\)"),
        (methods.MirrorDescent("euclidean"), {"entropy": 0.1}, "takes no barrier or entropy"),
        (methods.PPO(), {"barrier": 0.1}, "PPO takes no barrier"),
    ],
)
def test_a_method_says_what_it_cannot_serve(method, options, message, compilations):
    for function in (mg.optimize, mg.sweep):
        with pytest.raises(mg.InputError, match=message):
            function(MDP, steps=1, method=method, **options)
    assert not compilations


def test_each_method_meets_its_bound():
    later = np.arange(1, 31)

    def runs(mdp, theta, mu):
        mdp = mdp.replace(start=mu, gamma=jnp.maximum(mdp.gamma, 0.1))
        step_size = 0.5 / theory.reward_range(mdp)

        def history(method, step_size=step_size, **options):
            return mg.optimize(mdp, steps=30, method=method, step_size=step_size, init="uniform", **options).history

        pairs = [
            (
                history(methods.NaturalGradient()).gap[1:],
                theory.natural_gradient_gap_bound(mdp, step_size=step_size, steps=later),
            )
        ]
        for geometry, growing in (("kl", False), ("kl", True), ("euclidean", False), ("euclidean", True)):
            bound = theory.mirror_descent_gap_bound(
                mdp, step_size=step_size, steps=later, geometry=geometry, growing=growing
            )
            pairs.append((history(methods.MirrorDescent(geometry, growing)).gap[1:], bound))

        soft = {"entropy": 0.3, "step_size": (1 - mdp.gamma) / 0.6}
        q = history(methods.NaturalGradient(), record={"q": lambda point: point.q}, **soft).q[1:]
        distance = jnp.where(mdp.mask[None], abs(q - mg.solve(mdp, entropy=0.3).q[None]), 0).max((1, 2))
        pairs.append((distance, theory.soft_natural_gradient_bound(mdp, steps=later, **soft)))
        pairs.append(theory.surrogate_error(mdp, mg.softmax(theta, mdp.mask), mg.softmax(0.7 * theta, mdp.mask)))

        features, radius = SPANNING.features[..., :6], 2 * abs(mdp.rewards).max() / (1 - mdp.gamma)
        settings = {"features": features, "radius": 1.0, "steps": 30}
        unit = mdp.replace(rewards=mdp.rewards / radius)
        eta, _ = theory.q_natural_gradient_gap_bound(unit, **settings, approximation_error=0)
        fitted = mg.optimize(
            unit,
            steps=29,
            method=methods.QNaturalGradient(1.0),
            step_size=eta,
            init="uniform",
            policy=LogLinear(features),
        ).history
        pairs.append(
            (
                fitted.gap.min(),
                theory.q_natural_gradient_gap_bound(
                    unit, **settings, approximation_error=fitted.approximation_error.max()
                )[1],
            )
        )

        projected = history(methods.ProjectedGradient(), theory.safe_step_size(mdp, policy=Direct()))
        return pairs, theory.projected_gradient_steps(mdp, jnp.maximum(projected.gap.min(), 1e-6))

    pairs, promised = on_all_cases(runs)
    for measured, bound in pairs:
        assert_at_most(measured, bound, 0.02)
    assert (promised > 30).all()


def test_the_bounds_hold_with_little_entropy_and_large_steps():
    """Probabilities underflow at the first step here, and many of those actions must come back."""
    later = np.arange(1, 41)

    def runs(mdp, theta, mu):
        mdp, scale = mdp.replace(start=mu), theory.reward_range(mdp)

        def history(method, **options):
            record = {"q": lambda point: point.q}
            return mg.optimize(mdp, steps=40, method=method, init="uniform", record=record, **options).history

        def soft(entropy, share):
            step_size = share * (1 - mdp.gamma) / entropy
            # Mirror descent takes the same step with η/(1 - γ - ητ).
            mirror_step = step_size / (1 - mdp.gamma) / jnp.maximum(1 - share, 1e-15)
            q = [
                history(methods.NaturalGradient(), entropy=entropy, step_size=step_size).q[1:],
                history(methods.MirrorDescent(), entropy=entropy, step_size=mirror_step).q[1:],
            ]
            distance = jnp.where(mdp.mask, 1, 0)[None, None] * (jnp.stack(q) - best(entropy)[None, None])
            bound = theory.soft_natural_gradient_bound(mdp, entropy=entropy, step_size=step_size, steps=later)
            return abs(distance).max((0, 2, 3)) / scale, bound / scale

        def best(entropy):
            return jnp.where(mdp.mask, mg.solve(mdp, entropy=entropy).q, 0)

        large = {"step_size": 1e4 / scale}
        pairs = [jax.vmap(soft)(scale * jnp.array([1e-4, 1e-7]), jnp.array([1, 0.5]))]
        for method, bound in [
            (methods.NaturalGradient(), theory.natural_gradient_gap_bound(mdp, steps=later, **large)),
            (
                methods.MirrorDescent(growing=True),
                theory.mirror_descent_gap_bound(mdp, steps=later, growing=True, **large),
            ),
        ]:
            pairs.append((history(method, **large).gap[1:], bound))
        return pairs

    (distance, bound), *pairs = on_all_cases(runs)
    # Q is some thousand times the range of the rewards in a few cases, and is rounded.
    assert_at_most(distance - 1e-10, bound, 0.02)
    for measured, bound in pairs:
        assert_at_most(measured, bound)


def test_projected_ascent_with_little_entropy_is_not_held_up_by_the_edge():
    mdp = mg.envs.garnet(0, 6, 3, 3, gamma=0.9)
    history = mg.optimize(mdp, steps=300, method=methods.ProjectedGradient(), entropy=0.01).history
    np.testing.assert_allclose(history.objective[-1], mg.solve(mdp, entropy=0.01).value, rtol=1e-7)


def test_a_natural_step_that_is_sure_to_diverge_draws_a_warning_and_no_other_does():
    mdp, options = mg.envs.bandit([1, 0], gamma=0.5), {"steps": 50, "method": mg.methods.NaturalGradient()}
    with pytest.warns(UserWarning, match="diverges where"):
        assert np.ptp(mg.optimize(mdp, step_size=1.2, entropy=1, **options).params) > 1e6
    with pytest.warns(UserWarning, match="diverges where"):
        mg.sweep(mdp, step_size=[0.1, 1.2], entropy=[0.1, 1], **options)
    with warnings.catch_warnings(action="error", category=UserWarning):
        # The largest step and the largest τ are in no run together.
        together = {"step_size": mg.vary(lambda tau: 0.8 / tau, tau=[0.1, 1]), "entropy": mg.vary(tau=[0.1, 1])}
        assert (mg.sweep(mdp, **together, **options).gradient_norm.sel(step=50) < 1e-9).all()
