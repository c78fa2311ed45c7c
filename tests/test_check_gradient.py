import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import dense_table, logits, random_mdp

import mdpgrad as mg


def textbook(theta, mdp, *, baseline=True, normalised=False):
    """The lemma as it is usually typed."""
    P, pi, gamma = dense_table(mdp), np.asarray(jax.nn.softmax(theta)), float(mdp.gamma)
    matrix = np.eye(mdp.n_states) - gamma * np.einsum("sa,sat->st", pi, P)
    v, visits = np.linalg.solve(matrix, (pi * mdp.rewards).sum(1)), np.linalg.solve(matrix.T, mdp.start)
    q = mdp.rewards + gamma * P @ v
    return (1 - gamma if normalised else 1) * visits[:, None] * pi * (q - baseline * v[:, None])


@settings(max_examples=120)
@given(
    seed=st.integers(0, 10**6),
    gamma=st.sampled_from([0.0, 0.5, 0.99, 0.9999]),
    scale=st.sampled_from([0, 1, 5, 30, 400]),
    reward_scale=st.sampled_from([1, 1e-150, 1e12]),
    barrier=st.sampled_from([0, 0.01]),
    entropy=st.sampled_from([0.0, 0.1]),
    features=st.fixed_dictionaries(
        {"masked": st.booleans(), "ending": st.booleans(), "density": st.sampled_from([0.1, 1])}
    ),
)
@pytest.mark.parametrize(("solver", "dtype"), [("auto", "float64"), ("auto", "float32"), ("iterative", "float64")])
def test_a_right_gradient_never_differs(solver, dtype, seed, gamma, scale, reward_scale, barrier, entropy, features):
    mdp = random_mdp(seed, 6, 3, gamma, dtype=dtype, **features)
    mdp = mdp.replace(rewards=reward_scale * np.asarray(mdp.rewards, float))
    report = mg.check_gradient(logits(seed, mdp, scale), mdp, barrier=barrier, entropy=np.array(entropy), solver=solver)
    assert report.ok, report


REGIMES = {
    "generic": lambda: (random_mdp(0, 6, 3), 1),
    "gamma near 1": lambda: (random_mdp(1, 6, 3, 0.9999), 1),
    "nearly deterministic": lambda: (random_mdp(2, 6, 3), 40),
    "vanishing": lambda: (mg.envs.chain(80), 0.1),
}


@pytest.mark.parametrize("regime", REGIMES)
def test_wrong_gradients_differ_however_small_the_gradient(regime):
    mdp, scale = REGIMES[regime]()
    theta = logits(0, mdp, scale)
    right = mg.policy_gradient(theta, mdp)

    def report(wrong):
        result = mg.check_gradient(theta, mdp, gradient=lambda *_: wrong)
        assert (result.verdict, result.ok, bool(result)) == ("differs", False, False)
        return result

    assert mg.check_gradient(theta, mdp).verdict == "agrees"
    assert "only zeros" in str(report(0 * right))
    assert "NaN" in str(report(right.at[1, 1].set(np.nan)))
    assert b"1/(1 - gamma) missing" in str(report((1 - mdp.gamma) * right)).encode("cp1252")
    assert "constant multiple of the gradient, 3 times" in str(report(3 * right))
    result = mg.evaluate(mdp, mg.softmax(theta))
    report(result.visits[:, None] * mg.softmax(theta) * result.q)
    for index in [(state, action) for state in range(1, 6) for action in range(3)]:
        nudged = report(right.at[index].multiply(1.001))
        assert (nudged.worst.index, nudged.n_differing) == (index, 1)
        assert f"state {index[0]}, action {index[1]}, relative error 0.001" in str(nudged)
        assert "multiple" not in str(nudged)


@pytest.mark.parametrize(
    "mdp", [random_mdp(0, 6, 3), random_mdp(1, 6, 3, 0.9999), mg.from_gymnasium("FrozenLake-v1", gamma=0.99)]
)
def test_the_textbook_formula_agrees_where_it_is_accurate(mdp):
    for seed in range(10):
        assert mg.check_gradient(logits(seed, mdp, 2), mdp, gradient=textbook).verdict == "agrees"
    assert not mg.check_gradient(logits(0, mdp), mdp, gradient=lambda *x: textbook(*x, baseline=False)).ok


def test_cancellation_in_the_advantage_is_pointed_out():
    mdp = random_mdp(0, 6, 3)
    report = mg.check_gradient(np.tile([30.0, -30, -30], (6, 1)), mdp, gradient=textbook)
    assert report.verdict == "differs"
    assert "cancellation in Q - V" in str(report)


def test_an_optimum_is_unresolved():
    mdp = random_mdp(0, 6, 3)
    theta = jnp.log(mg.solve(mdp, entropy=0.5).policy)
    assert mg.check_gradient(theta, mdp, entropy=0.5).verdict == "unresolved"
    assert mg.check_gradient(theta, mdp, entropy=0.5, gradient=lambda theta, _: 0 * theta).ok
    assert not mg.check_gradient(theta, mdp, entropy=0.5, gradient=lambda theta, _: 1e-9 + 0 * theta).ok
    assert mg.check_gradient(theta, mdp.replace(rewards=np.ones((6, 3)))).verdict == "unresolved"


def test_finite_differences_catch_two_routes_that_are_wrong_alike():
    @mg.policies.pytree
    class TooSteep(mg.policies.Softmax):
        """The logits are the parameters, but claim the slope 1.1. Autodiff and the lemma both believe it."""

        def scores(self, params, mask):
            return params + 0.1 * (params - jax.lax.stop_gradient(params))

    mdp = random_mdp(0, 6, 3)
    assert mg.check_gradient(logits(0, mdp), mdp).finite_differences == "agrees"
    report = mg.check_gradient(logits(0, mdp), mdp, policy=TooSteep())
    assert (report.n_differing, report.finite_differences, report.verdict) == (0, "differs", "differs")


def test_a_formula_of_the_wrong_shape_is_an_error():
    mdp = random_mdp(0, 6, 3)
    with pytest.raises(mg.InputError, match="result of gradient must have shape"):
        mg.check_gradient(logits(0, mdp), mdp, gradient=lambda theta, _: theta[0])


@pytest.mark.parametrize(("solver", "dtype"), [("auto", "float64"), ("auto", "float32"), ("iterative", "float64")])
def test_agrees_means_that_an_error_in_any_entry_would_have_shown(solver, dtype):
    verdicts = []
    for seed, (gamma, offset, span) in enumerate(itertools.product([0.9, 0.9999], [0, 1e4, 1e8], [0, 15])):
        mdp = random_mdp(seed, 6, 3, gamma, dtype=dtype)
        # Each state leads only to later ones, which pay ever less.
        P = np.triu(np.ones((6, 6)))[:, None] * (dense_table(mdp) + 0.1)
        rewards = (mdp.rewards + offset) * 10.0 ** (-span * np.arange(6) / 5)[:, None]
        mdp = mg.MDP.from_arrays(P / P.sum(2, keepdims=True), rewards, gamma=gamma, dtype=dtype)
        check = functools.partial(
            mg.check_gradient, logits(seed, mdp), mdp, barrier=0, entropy=np.array(0.0), solver=solver
        )
        report = check()
        verdicts.append(report.verdict)
        assert (report.verdict == "unresolved") == (report.n_unresolved > 0)
        assert f"{report.n_unresolved} of 18 entries could not be resolved" in str(report)
        result = mg.evaluate(mdp, mg.softmax(check.args[0].astype(dtype)), entropy=np.array(0.0), solver=solver)
        is_tied = abs(result.advantage).max(1) < 256 * np.finfo(dtype).eps * abs(result.v)
        for state in np.flatnonzero(~is_tied):
            wrong = report.formula.at[state].multiply(1.5)
            assert check(gradient=lambda *_, wrong=wrong: wrong).verdict != "agrees"
    assert set(verdicts) == {"agrees", "unresolved"}


def test_ties_and_unreached_states_do_not_keep_a_check_from_agreeing():
    lake = mg.from_gymnasium("FrozenLake-v1", gamma=0.99)
    report = mg.check_gradient(logits(0, lake), lake)
    assert (report.verdict, report.n_unresolved, report.n_zero) == ("agrees", 0, 20)


def test_report_is_true_only_if_it_agrees(command):
    mdp = random_mdp(0, 6, 3)
    theta = logits(0, mdp)
    assert mg.check_gradient(theta, mdp)
    for report in (
        mg.check_gradient(theta, mdp.replace(rewards=np.ones((6, 3)))),
        mg.check_estimator(lambda key, theta, _: 1e3 * jax.random.normal(key, theta.shape), theta, mdp, samples=500),
    ):
        assert (report.verdict, report.ok, bool(report)) == ("unresolved", True, False)
    exit_code, output = command("check garnet:4,2,2 --scale 1e6")
    assert (exit_code, "unresolved" in output) == (1, True)


def compute_hessian_product(theta, mdp, vector):
    return jax.jvp(lambda x: mg.policy_gradient(x, mdp), (theta,), (vector,))[1]


def compute_natural_gradient(theta, mdp):
    return mg.evaluate(mdp, mg.softmax(theta)).advantage / (1 - mdp.gamma)


@pytest.mark.parametrize(
    ("check", "name", "formula"),
    [
        (mg.check_gradient, "gradient", textbook),
        (mg.check_hessian_product, "product", compute_hessian_product),
        (mg.check_natural_gradient, "direction", compute_natural_gradient),
    ],
)
@pytest.mark.parametrize("x64", [True, False])
def test_float32_model_is_checked_in_float64(check, name, formula, x64):
    with jax.enable_x64(x64):
        mdp = mg.envs.garnet(0, 6, 3, 3, gamma=0.999, dtype="float32")
        theta = logits(0, mdp).astype("float32")
        reports = [check(theta, mdp, **{name: lambda *x, k=factor: k * formula(*x)}) for factor in (1, 1.002, 2)]
        assert [report.verdict for report in reports] == ["agrees", "differs", "differs"]
        assert (2 * reports[0].autodiff).dtype == np.float64


def test_estimator_of_float32_model_is_checked_in_float64():
    mdp = random_mdp(0, 6, 3, 0.99999, dtype="float32")
    theta = logits(0, mdp)
    report = mg.check_estimator(lambda key, theta, mdp: mg.policy_gradient(theta, mdp), theta, mdp, samples=100)
    assert report
    np.testing.assert_allclose(report.exact, textbook(theta, random_mdp(0, 6, 3, float(mdp.gamma))), rtol=1e-5)


def test_correct_formula_with_own_constants_or_float32_arithmetic_does_not_differ():
    mdp, unrounded = (mg.envs.garnet(0, 6, 3, 3, gamma=0.999, dtype=dtype) for dtype in ("float32", "float64"))
    theta = logits(0, mdp)
    assert mg.check_gradient(theta, mdp, gradient=lambda theta, _: textbook(theta, unrounded))
    gradient = mg.policy_gradient(theta, mdp)
    for formula in (lambda *_: gradient, lambda theta, _: jax.lax.add(0 * theta, gradient)):
        report = mg.check_gradient(theta, mdp, gradient=formula)
        assert (report.verdict, "computes in float32" in str(report)) == ("unresolved", True)


def test_correct_formula_that_closes_over_the_float32_model_does_not_differ():
    mdp = mg.envs.garnet(0, 6, 3, 3, gamma=0.999, dtype="float32")
    theta = np.random.default_rng(0).normal(size=(6, 3))
    report = mg.check_gradient(theta, mdp, gradient=lambda theta, _: jax.grad(mg.objective)(theta, mdp))
    assert (report.verdict, "computes in float32" in str(report)) == ("unresolved", True)
