"""The public functions under JAX's transformations, in mixed orders."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from models import dense_table, logits, random_mdp, ring

import mdpgrad as mg

MODELS = {
    "blocks": (lambda: random_mdp(0, 4, 2, masked=True), "auto"),
    "lu": (lambda: random_mdp(0, 26, 2), "auto"),
    "elimination": (lambda: ring(26, 0.9, (1, -2)), "auto"),
    "iterative": (lambda: random_mdp(0, 4, 2, storage="sparse", ending=True), "iterative"),
}


@pytest.mark.parametrize("name", MODELS)
def test_mixed_transformations_match_plain_jax(name):
    make, solver = MODELS[name]
    mdp = make()
    P, thetas = dense_table(mdp), jnp.stack([logits(seed, mdp) for seed in range(2)])

    def plain(theta):
        pi = jax.nn.softmax(theta, where=mdp.mask)
        matrix = jnp.eye(mdp.n_states) - mdp.gamma * jnp.einsum("sa,sat->st", pi, P)
        return mdp.start @ jnp.linalg.solve(matrix, (pi * mdp.rewards).sum(1))

    def ours(theta):
        return mg.objective(theta, mdp, solver=solver)

    def along(f):
        return lambda theta: jax.jvp(f, (theta,), (thetas[0],))[1]

    for transform in (
        lambda f: jax.vmap(jax.hessian(f))(thetas),
        lambda f: jax.grad(lambda x: jax.vmap(jax.jit(f))(x).sum())(thetas),
        lambda f: jax.grad(along(along(f)))(thetas[1]),
    ):
        expected, result = (jax.jit(lambda f=f, transform=transform: transform(f))() for f in (plain, ours))
        np.testing.assert_allclose(result, expected, atol=1e-11)


@pytest.mark.quick
class TestWithAndWithoutJit(chex.TestCase):
    """On a bandit every answer is known: with γ = 1/2 and π = (3/4, 1/4), V is twice the mean reward of 3."""

    mdp, theta, pi = mg.envs.bandit([4, 0], gamma=0.5), np.log([[3.0, 1.0]]), np.array([[0.75, 0.25]])

    def check(self, actual, expected):
        chex.assert_trees_all_close(actual, jax.tree.map(np.float64, expected), rtol=1e-14, strict=True)

    @chex.variants(with_jit=True, without_jit=True)
    def test_softmax(self):
        self.check(self.variant(mg.softmax)(self.theta), self.pi)
        self.check(self.variant(mg.log_softmax)(self.theta), np.log(self.pi))

    @chex.variants(with_jit=True, without_jit=True)
    def test_evaluate(self):
        result = self.variant(mg.evaluate)(self.mdp, self.pi)
        self.check((result.value, result.v, result.visits), (6, np.array([6]), np.array([2])))
        self.check((result.q, result.advantage), (np.array([[7, 3]]), np.array([[1, -3]])))

    @chex.variants(with_jit=True, without_jit=True)
    def test_solve(self):
        solution = self.variant(mg.solve)(self.mdp)
        self.check((solution.value, solution.q, solution.policy), (8, np.array([[8, 4]]), np.array([[1, 0]])))

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_objective_and_its_gradient(self):
        self.check(self.variant(mg.objective)(self.theta, self.mdp), 6)
        for gradient in (mg.policy_gradient, jax.grad(mg.objective)):
            self.check(self.variant(gradient)(self.theta, self.mdp), np.array([[1.5, -1.5]]))

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_gap_and_its_bound(self):
        for function in (mg.theory.gap, mg.theory.gap_bound):
            self.check(self.variant(function)(self.mdp, self.pi), 2)

    @chex.variants(with_jit=True, without_jit=True)
    def test_one_step_of_optimize(self):
        step = self.variant(lambda mdp, theta: mg.optimize(mdp, steps=1, step_size=2, init=theta).params)
        self.check(step(self.mdp, self.theta), self.theta + np.array([[3, -3]]))

    @chex.variants(with_jit=True, without_jit=True)
    def test_rollout(self):
        sample = self.variant(lambda key, mdp: mg.rollout(key, mdp, [0], horizon=3, episodes=2))
        episodes = sample(jax.random.key(0), self.mdp)
        chex.assert_shape(episodes, (2, 3))
        self.check(episodes.rewards, np.full((2, 3), 4))


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_models_of_one_size_and_their_results_share_a_trace(storage):
    """Nothing but sizes and names is static, and no leaf is weakly typed in one call and not in the next."""
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def use(mdp, evaluation, solution):
        return (solution.value - evaluation.value) * mdp.gamma

    models = [random_mdp(0, 3, 2, 0.5, storage), random_mdp(1, 3, 2, 0, storage, masked=True, ending=True)]
    for mdp in (*models, models[0].replace(gamma=0.25, rewards=np.ones((3, 2), int))):
        assert use(mdp, mg.evaluate(mdp, mg.softmax(logits(0, mdp), mdp.mask)), mg.solve(mdp)) >= -1e-15


def test_gradient_with_respect_to_the_whole_model():
    mdp = random_mdp(0, 4, 2, storage="sparse")
    theta = logits(0, mdp)
    slopes, result = jax.grad(mg.objective, 1, allow_int=True)(theta, mdp), mg.evaluate(mdp, mg.softmax(theta))
    flow = result.visits[:, None] * mg.softmax(theta)
    chex.assert_trees_all_equal_shapes(slopes, mdp)
    chex.assert_trees_all_close(
        (slopes.rewards, slopes.start, slopes.transitions),
        (flow, result.v, 0.9 * flow[..., None] * result.v[mdp.successors]),
        rtol=1e-12,
    )


def test_probabilities_are_free_in_derivatives_of_evaluate():
    mdp, pi = random_mdp(0, 4, 2), np.tile([0.0, 1.0], (4, 1))
    result = mg.evaluate(mdp, pi)
    slope = jax.grad(lambda pi: mg.evaluate(mdp, pi).value)(pi)
    np.testing.assert_allclose(slope, result.visits[:, None] * result.q, rtol=1e-12)
    np.testing.assert_array_equal(mg.evaluate(mdp, [1, 1, 1, 1]).v, result.v)


@pytest.mark.parametrize("entropy", [0.0, 0.5])
def test_solve_is_differentiable_through_a_constructor(entropy):
    def values(scores, r, gamma):
        mdp = mg.MDP.from_arrays(jax.nn.softmax(scores), r, gamma=gamma)
        return mg.solve(mdp, entropy=entropy).v

    rng = np.random.default_rng(0)
    check_grads(jax.jit(values), (rng.normal(size=(3, 2, 3)), rng.normal(size=(3, 2)), 0.8), order=2, eps=1e-5)


def test_other_values_compile_nothing(compilations):
    def everything(seed, barrier):
        mdp = random_mdp(seed, 3, 2, gamma=0.5 + seed / 10)
        theta = logits(seed, mdp)
        mg.objective(theta, mdp, barrier=barrier), mg.policy_gradient(theta, mdp, barrier=barrier)
        mg.evaluate(mdp, mg.softmax(theta)), mg.solve(mdp)
        mg.optimize(mdp, steps=5, seed=seed, barrier=barrier, step_size=0.1 + barrier)
        mg.sweep(mdp, steps=5 + seed, seed=range(seed, seed + 9), barrier=barrier, progress=False)

    everything(0, 0)
    assert compilations
    compilations.clear()
    everything(1, 0.5)
    assert not compilations


MDP = random_mdp(0, 3, 2).replace(mask=[[1, 1], [1, 1], [1, 0]])
THETA = np.zeros((3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mg.objective(THETA.T, MDP), r"params must have shape \(3, 2\)"),
        (lambda: mg.objective(MDP, THETA), "mdp must be an MDP"),
        (lambda: mg.policy_gradient(THETA + np.nan, MDP), "params is nan at state 0, action 0"),
        (lambda: mg.objective(THETA, MDP, barrier=-1), "barrier is -1"),
        (lambda: mg.objective(THETA, MDP, entropy=np.inf), "entropy is inf"),
        (lambda: mg.objective(THETA, MDP, mu=[1, 1, 1]), "mu sums to 3"),
        (lambda: mg.objective(THETA, MDP, mu="flat"), "mu must be a distribution"),
        (lambda: mg.objective(THETA, MDP, solver="gmres"), "solver must be"),
        (lambda: mg.objective(THETA, MDP, policy="softmax"), "policy must be a policy class"),
        (lambda: mg.evaluate(MDP, THETA), "pi sums to 0 at state 0"),
        (lambda: mg.evaluate(MDP, THETA - 1), "pi is -1.0 at state 0, action 0"),
        (lambda: mg.evaluate(MDP, THETA + 0.5), "at state 2, action 1; that action is not available"),
        (lambda: mg.evaluate(MDP, [0, 2, 0]), "pi is 2 at state 1"),
        (lambda: mg.solve(MDP, tol=0), "tol is 0"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(mg.InputError, match=message):
        call()


def test_bad_traced_arguments_give_nan():
    for function in (mg.objective, mg.policy_gradient, jax.grad(mg.objective)):
        assert np.isnan(jax.jit(lambda x, f=function: f(THETA, MDP, barrier=x))(-1.0)).any()
    assert not jax.jit(mg.evaluate)(MDP, THETA).converged
    assert not jax.jit(lambda x: mg.solve(MDP, entropy=x))(-1.0).converged


def test_overflow_raises():
    with pytest.raises(mg.SolveError, match="overflow"):
        mg.solve(MDP.replace(rewards=THETA + 1e308))


def test_a_batch_of_free_probabilities_is_differentiable_as_a_whole():
    mdp = random_mdp(0, 3, 2)
    policies = np.random.default_rng(0).dirichlet(np.ones(2), (4, 3))

    def value(pi):
        return mg.evaluate(mdp, pi, entropy=0.1).value + mg.objective(pi, mdp, policy=mg.policies.Direct(), barrier=0.1)

    together = jax.grad(lambda batch: jax.vmap(value)(batch).sum())(policies)
    np.testing.assert_allclose(together[2], jax.grad(value)(policies[2]), rtol=1e-12)
