"""The user's own objectives, checks of second order, and the two methods that use only public names."""

import ast
import inspect

import by_hand
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import entr
from jax.test_util import check_grads
from models import dense_table, logits, random_mdp
from scipy.linalg import block_diag
from scipy.optimize import linprog

import mdpgrad as mg
from mdpgrad import methods, policies

MDP = random_mdp(0, 4, 3, masked=True, ending=True)
THETA, MASK = np.asarray(logits(0, MDP)), np.asarray(MDP.mask)
TABLE = np.random.default_rng(0).normal(size=(4, 3))


def of_everything(e, scale=1.0):
    direct = (TABLE * e.pi**2).sum() + (TABLE * e.log_pi).sum() * e.visits[0]
    return scale * e.value**2 / 10 + (TABLE * e.state_action_occupancy).sum() ** 3 - (e.occupancy**2).sum() + direct


def exploring(e):
    return entr(e.state_action_occupancy).sum()


@pytest.mark.parametrize("policy", [policies.Softmax(), policies.Direct()], ids=["softmax", "direct"])
def test_both_routes_match_a_complex_step(policy):
    params, options = (THETA if policy.has_logits else by_hand.softmax(THETA, MASK)), {"barrier": 0.1, "entropy": 0.2}
    plain = options | {"utility": of_everything, "policy": by_hand.softmax if policy.has_logits else np.multiply}
    options |= {"utility": of_everything, "policy": policy}
    np.testing.assert_allclose(
        mg.objective(params, MDP, **options), by_hand.objective(MDP, params, **plain), rtol=1e-12
    )
    report = mg.check_gradient(params, MDP, **options)
    np.testing.assert_allclose(
        [report.formula, report.autodiff], [by_hand.gradient(MDP, params, **plain)] * 2, atol=1e-11
    )
    assert report.verdict == "agrees"
    assert mg.check_gradient(params, MDP, gradient=lambda *_: 1.001 * report.formula, **options).verdict == "differs"


def test_a_utility_takes_an_evaluation_too():
    evaluation = mg.evaluate(MDP, mg.softmax(THETA, MASK))
    np.testing.assert_allclose(of_everything(evaluation), by_hand.objective(MDP, THETA, utility=of_everything))


def test_right_formulas_never_differ_however_deterministic_the_policy():
    for seed in range(12):
        mdp, scale = (
            random_mdp(seed, 4, 3, [0.5, 0.9, 0.999][seed % 3], masked=True, ending=True),
            [1, 5, 30][seed // 4],
        )
        theta = scale * np.asarray(logits(seed, mdp))

        def natural(theta, mdp):
            return mg.evaluate(mdp, mg.softmax(theta, mdp.mask)).advantage / (1 - mdp.gamma)

        reports = [mg.check_gradient(theta, mdp, utility=utility) for utility in (exploring, of_everything)]
        reports += [
            mg.check_hessian_product(theta, mdp, barrier=seed % 2),
            mg.check_natural_gradient(theta, mdp, direction=natural),
        ]
        assert all(report.verdict == "agrees" if seed < 2 else report.ok for report in reports), (seed, reports)


def test_a_varied_utility_is_climbed_and_leaves_value_and_gap_to_the_rewards():
    utility = mg.vary(lambda scale: lambda e: of_everything(e, scale), scale=[1.0, -2.0])
    runs = mg.sweep(MDP, steps=3, step_size=0.01, init=THETA, utility=utility, batch_size=2)
    for scale in (1.0, -2.0):
        own, run = (lambda e, scale=scale: of_everything(e, scale)), runs.sel(scale=scale).isel(step=-1)
        theta = by_hand.ascend(MDP, THETA, 3, 0.01, utility=own)
        value, norm = by_hand.objective(MDP, theta), np.linalg.norm(by_hand.gradient(MDP, theta, utility=own))
        expected = [by_hand.objective(MDP, theta, utility=own), norm, value, mg.solve(MDP).value - value]
        np.testing.assert_allclose([run.objective, run.gradient_norm, run.value, run.gap], expected, rtol=1e-10)


def test_the_search_and_the_stopping_rule_follow_a_utility_to_its_optimum():
    """With one state the occupancy is the policy, so the most entropy is that of the uniform one."""
    bandit = mg.envs.bandit([0.0, 0, 0], gamma=0.5)
    result = mg.optimize(bandit, steps=500, utility=exploring, stop=mg.stopping.GradientBelow(1e-14))
    assert result.stopped and result.stopped_at > 3
    np.testing.assert_allclose(mg.softmax(result.params), 1 / 3, rtol=1e-12)


class OnAdvantages(methods.Method):
    def direction(self, point):
        return point.advantage


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"method": x}, "cannot serve a utility")
            for x in (methods.NaturalGradient(), methods.PPO(), OnAdvantages())
        ),
        ({"entropy": 0.1}, "put the bonus in the utility"),
        ({"utility": lambda e: e.visits}, "must return a single number"),
        ({"utility": 3}, "utility must be a function"),
    ],
)
def test_what_cannot_serve_a_utility_says_so(options, message, compilations):
    with pytest.raises(mg.InputError, match=message):
        mg.optimize(MDP, steps=1, **{"utility": exploring} | options)
    assert not compilations


def test_a_utility_that_is_not_finite_is_named():
    with pytest.raises(mg.SolveError, match="entr"):
        mg.objective(THETA, MDP, utility=lambda e: (e.pi * jnp.log(e.pi)).sum())


def test_a_hessian_product_is_checked():
    def by_differences(theta, mdp, vector, h=1e-3):
        at = [by_hand.gradient(mdp, np.asarray(theta + k * h * vector)) for k in (-2, -1, 1, 2)]
        return (at[0] - 8 * at[1] + 8 * at[2] - at[3]) / (12 * h)

    report = mg.check_hessian_product(THETA, MDP, vector=TABLE)
    np.testing.assert_allclose(report.autodiff, by_differences(THETA, MDP, TABLE), atol=1e-9)
    assert report.verdict == "agrees"
    wrong = mg.check_hessian_product(THETA, MDP, vector=TABLE, product=lambda *_: report.formula * 1.0001)
    assert wrong.verdict == "differs" and "1.0001 times" in wrong.notes[0]
    network = policies.MLP((3,))
    assert mg.check_hessian_product(network.uniform(MDP), MDP, policy=network).ok


def test_any_solution_of_the_fisher_system_is_a_natural_gradient():
    features = np.random.default_rng(0).normal(size=(4, 3, 5))
    theta, policy = np.linspace(-1, 1, 5), policies.LogLinear(features)
    e = by_hand.evaluate(MDP, by_hand.softmax(features @ theta, MASK))
    scores = (features - (e.pi[..., None] * features).sum(1, keepdims=True)).reshape(12, 5)
    weights = np.sqrt(e.state_action_occupancy.ravel())
    fit = np.linalg.lstsq(weights[:, None] * scores, weights * e.advantage.ravel())[0]
    assert mg.check_natural_gradient(theta, MDP, policy=policy, direction=lambda *_: fit / 0.1).verdict == "agrees"
    unscaled = mg.check_natural_gradient(theta, MDP, policy=policy, direction=lambda *_: fit)
    assert unscaled.verdict == "differs" and "1/(1 - γ) missing" in unscaled.notes[0]
    shifted = by_hand.evaluate(MDP, by_hand.softmax(THETA, MASK)).advantage / 0.1 + np.arange(4)[:, None]
    assert mg.check_natural_gradient(THETA, MDP, direction=lambda *_: shifted).verdict == "agrees"


def test_primal_dual_takes_the_papers_steps_and_meets_the_linear_programme():
    mdp = random_mdp(1, 4, 3, 0.8)
    constraint, P, mask = np.random.default_rng(2).random((4, 3)), np.asarray(dense_table(mdp)), np.ones((4, 3), bool)
    free, most = (
        mg.evaluate(mdp.replace(rewards=constraint), mg.solve(mdp).policy).value,
        mg.solve(mdp.replace(rewards=constraint)).value,
    )
    threshold = float(free + most) / 2
    flow = np.repeat(np.eye(4), 3, 1) - 0.8 * P.reshape(12, 4).T
    best = linprog(-np.ravel(mdp.rewards), -constraint.reshape(1, 12), [-threshold], flow, mdp.start)

    options = {"method": methods.PrimalDual(constraint, threshold, 0.1), "step_size": 0.002, "init": "uniform"}
    history = mg.optimize(mdp, steps=200_000, record_every=5, **options).history
    theta, multiplier = np.zeros((4, 3)), 0
    for _ in range(5):
        main, side = (by_hand.evaluate(mdp, by_hand.softmax(theta, mask), rewards=r) for r in (None, constraint))
        theta = theta + 0.002 * (main.advantage + multiplier * side.advantage) / 0.2
        multiplier = max(0, multiplier - 0.1 * (side.value - threshold))
    np.testing.assert_allclose(
        [history.value[1], history.multiplier[1]], [by_hand.objective(mdp, theta), multiplier], rtol=1e-11
    )
    averages = [history.average_value[-1], history.average_constraint_value[-1], history.multiplier.mean()]
    np.testing.assert_allclose(averages, [-best.fun, threshold, -best.ineqlin.marginals[0]], rtol=1e-2)
    assert mg.solve(mdp).value > -1.05 * best.fun


def test_the_actor_critic_takes_its_expected_steps():
    features, P = np.random.default_rng(0).normal(size=(4, 2)), np.asarray(dense_table(MDP))
    result = mg.optimize(MDP, steps=4, step_size=0.1, init=THETA, method=methods.ActorCritic(features, 0.5))
    theta, w = THETA, np.zeros(2)
    for _ in range(4):
        e, v = by_hand.evaluate(MDP, by_hand.softmax(theta, MASK)), features @ w
        weighted = e.pi * (np.asarray(MDP.rewards) + 0.9 * P @ v - v[:, None])
        w = w + 0.5 * features.T @ (e.occupancy * weighted.sum(1))
        theta = theta + 0.1 * e.visits[:, None] * (weighted - e.pi * weighted.sum(1, keepdims=True))
    np.testing.assert_allclose([*result.params.ravel(), *result.state], [*theta.ravel(), *w], atol=1e-12)


@pytest.mark.parametrize("method", [methods.PrimalDual, methods.ActorCritic])
def test_they_use_only_public_names(method):
    nodes = list(ast.walk(ast.parse(inspect.getsource(inspect.getmodule(method)))))
    imported = {
        x.name for node in nodes if isinstance(node, ast.ImportFrom) and "mdpgrad" in node.module for x in node.names
    }
    assert imported <= {*methods.__all__, *policies.__all__}
    assert not [
        node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith(("_", "storage"))
    ]


def test_the_model_can_move_an_occupancy_of_zero():
    def slope(utility, fire):
        return jax.grad(
            lambda x: mg.objective(np.zeros((3, 2)), mg.envs.forest(fire=x).replace(start=[1, 0, 0]), utility=utility)
        )(fire)

    rewards = np.asarray(mg.envs.forest().rewards)
    np.testing.assert_allclose(slope(lambda e: (e.visits[:, None] * e.pi * rewards).sum(), 1.0), -2.25)
    assert not np.isfinite(slope(lambda e: entr(e.occupancy).sum(), 1.0))


def test_a_state_that_no_policy_reaches_leaves_an_entropy_differentiable():
    def spread(e):
        return entr(e.occupancy).sum()

    grid, direct = mg.envs.gridworld(["S.", "#."], gamma=0.9), policies.Direct()
    pi, options = np.asarray(direct.uniform(grid)), {"utility": spread, "policy": direct}
    plain = {"utility": lambda e: -e.occupancy[[0, 1, 3]] @ np.log(e.occupancy[[0, 1, 3]]), "policy": np.multiply}
    report = mg.check_gradient(pi, grid, **options)
    np.testing.assert_allclose([report.formula, report.autodiff], [by_hand.gradient(grid, pi, **plain)] * 2, atol=1e-12)
    with pytest.raises(mg.SolveError, match="keep the probabilities of Direct above 0"):
        mg.policy_gradient(np.eye(4)[[0, 0, 0, 0]], grid, **options)


def test_a_derivative_that_a_weight_of_zero_hides_is_never_a_number():
    @policies.pytree
    class Linear(policies.Proportional):
        def init(self, key, mdp):
            return jnp.ones_like(mdp.rewards)

        def weights(self, params, mask):
            return params

    mdp, theta, escort = random_mdp(0, 4, 3), 1 - np.eye(4, 3), policies.Escort()
    np.testing.assert_allclose(mg.objective(theta, mdp, policy=Linear()), mg.objective(theta, mdp, policy=escort))
    for call, policy in (
        (mg.policy_gradient, Linear()),
        (mg.check_gradient, Linear()),
        (mg.check_hessian_product, escort),
    ):
        with pytest.raises(mg.SolveError, match="policy at state 0, action 0 is 0"):
            call(theta, mdp, policy=policy)
    with pytest.raises(mg.SolveError, match="a weight must be finite and at least 0"):
        mg.objective(theta - 0.5, mdp, policy=Linear())
    history = mg.optimize(mdp, steps=3, init=theta, policy=escort, method=methods.TRPO()).history
    assert (np.diff(history.objective) > 0).all()
    with pytest.raises(mg.InputError, match="needs a step_size for Escort"):
        mg.optimize(mdp, steps=1, policy=policies.Escort(1))


def test_a_radius_that_binds_is_differentiable():
    policy = policies.LogLinear(np.random.default_rng(0).normal(size=(4, 3, 2)))

    def final(radius, init):
        return mg.optimize(
            MDP, steps=2, step_size=0.5, init=init, policy=policy, method=methods.QNaturalGradient(radius)
        ).params

    for radius in (0.05, 1e3):
        check_grads(jax.jit(final), (radius, np.ones(2)), order=1, eps=1e-6)


def test_a_kink_in_a_utility_and_a_general_solver_are_not_taken_for_errors():
    target = mg.evaluate(MDP, mg.softmax(THETA, MASK)).occupancy + 1e-12
    assert mg.check_gradient(THETA, MDP, utility=lambda e: -abs(e.occupancy - target).sum()).ok
    for seed in range(8):
        theta = 4 * np.asarray(logits(seed, MDP))
        e = by_hand.evaluate(MDP, by_hand.softmax(theta, MASK))
        fisher = block_diag(*(d * (np.diag(pi) - np.outer(pi, pi)) for d, pi in zip(e.occupancy, e.pi, strict=True)))
        x = (np.linalg.pinv(fisher, 1e-13) @ np.ravel(mg.policy_gradient(theta, MDP))).reshape(4, 3)
        assert mg.check_natural_gradient(theta, MDP, direction=lambda *_, x=x: x).ok


def test_a_field_out_of_range_is_an_error_or_nan():
    with pytest.raises(mg.InputError, match="needs a dual_step_size between 0 and inf"):
        mg.optimize(MDP, steps=1, step_size=0.1, method=methods.PrimalDual(TABLE, 0, np.float32(-0.1)))

    def final(rate):
        return mg.optimize(MDP, steps=1, step_size=0.1, method=methods.ActorCritic(TABLE, rate)).history.value[-1]

    assert np.isnan(jax.vmap(final)(np.array([-0.1, 0.1]))).tolist() == [True, False]
