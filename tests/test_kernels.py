"""One conformance test for all kernels, and the choice among them."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import as_dense, assert_entries_close, dense_table, logits, random_mdp, ring
from scipy import sparse

import mdpgrad as mg
from mdpgrad.backend.tracing import pytree, static
from mdpgrad.linear.choice import DIRECT_LIMIT, choose_kernel
from mdpgrad.linear.kernels.block_lu import BlockLU
from mdpgrad.linear.kernels.dense_lu import DenseLU
from mdpgrad.linear.kernels.elimination import Elimination
from mdpgrad.linear.kernels.elimination_plan import plan_elimination
from mdpgrad.linear.kernels.iterative import Iterative, JacobiOrLU
from mdpgrad.linear.kernels.reduction_plan import plan_reduction
from mdpgrad.linear.kernels.scalar_lu import ScalarLU
from mdpgrad.linear.system import System
from mdpgrad.model.transitions import Transitions

KERNELS = {
    "one block": lambda mdp: BlockLU(mdp.n_states, unrolled=False),
    "unrolled blocks": lambda mdp: BlockLU(3, unrolled=True),
    "lu": lambda mdp: DenseLU(),
    "elimination": lambda mdp: plan_elimination(*mdp.storage.rows.edges(), mdp.n_states, np.inf),
    "scalars": lambda mdp: ScalarLU(),
    "reduction": lambda mdp: plan_reduction(*mdp.storage.rows.edges(), mdp.n_states, lambda _: ScalarLU()),
    "iterative": lambda mdp: choose_kernel(mdp, "iterative"),
    "iterative, then lu": lambda mdp: JacobiOrLU(),
}
PLANNED = ("elimination", "reduction")


@pytree
class Walk(Transitions):
    """Action k moves `steps[k]` places round a circle, unless it slips and stays. No probability is stored."""

    size: int = static()
    steps: tuple[int, ...] = static()
    slip: jax.Array

    @property
    def pair_shape(self):
        return self.size, len(self.steps)

    def expect(self, v):
        return jnp.stack([(1 - self.slip) * jnp.roll(v, -step, 0) + self.slip * v for step in self.steps], 1)


def walks(S, gamma, slip):
    """One model with `Walk` for its transitions, and stored."""
    steps, states = (1, -2), np.arange(S)[:, None]
    successors = np.stack([(states + np.array([steps])) % S, np.tile(states, 2)], 2)
    probabilities = jnp.tile(jnp.array([1 - slip, slip]), (S, 2, 1))
    stored = mg.MDP.from_successors(successors, probabilities, np.random.default_rng(0).random((S, 2)), gamma=gamma)
    return dataclasses.replace(stored, storage=Walk(S, steps, jnp.asarray(slip))), stored


@pytest.mark.parametrize("under_jit", [False, True])
def test_transitions_with_only_expect_are_evaluated_and_solved_by_iteration(under_jit):
    operator, stored = walks(DIRECT_LIMIT + 1, 0.9, 0.25)
    assert isinstance(choose_kernel(operator, "auto"), Iterative)

    def everything(mdp):
        result, best = mg.evaluate(mdp, mg.softmax(logits(0, stored))), mg.solve(mdp)
        return result.v, result.visits, best.v, best.policy

    chex.assert_trees_all_close(
        (jax.jit(everything) if under_jit else everything)(operator), everything(stored), rtol=1e-10
    )


def test_transitions_with_only_expect_are_differentiated_and_sampled():
    def slope(which):
        return jax.grad(lambda slip: mg.solve(walks(20, 0.9, slip)[which], solver="iterative").value)(0.25)

    np.testing.assert_allclose(slope(0), slope(1), rtol=1e-10)
    states, actions, uniform = np.arange(20), np.arange(20) % 2, np.random.default_rng(0).random(20)
    operator, stored = walks(20, 0.9, 0.25)
    np.testing.assert_array_equal(
        operator.storage.sample(states, actions, uniform), as_dense(stored).storage.sample(states, actions, uniform)
    )
    v = np.random.default_rng(1).random(20)
    np.testing.assert_allclose(operator.storage.drift(v)[0], stored.storage.drift(v)[0], atol=1e-15)


@jax.jit
def both_solves(mdp, pi, b, kernel):
    system = System(mdp, pi, kernel)
    return system.values(b), system.visits(b)


@pytest.mark.parametrize(
    ("kernel", "storage"),
    [(k, s) for k in KERNELS for s in ("dense", "sparse", "operator") if k not in PLANNED or s == "sparse"],
)
@pytest.mark.parametrize("runs", [(), (3,)])
def test_kernel_solves_the_system_and_its_transpose(kernel, storage, runs):
    rng = np.random.default_rng(0)
    mdp = random_mdp(0, 9, 2, storage=storage, ending=True, density=0.15)
    if storage == "operator":
        mdp = dataclasses.replace(ring(9, 0.9, (1, -2)), storage=Walk(9, (1, -2), np.array(0.25)))
    pi = np.moveaxis(rng.dirichlet([0.3, 0.3], (9, *runs)), -1, 1)
    b, gammas = rng.normal(size=(9, *runs)), np.array([0.999, 0.0, 0.9]) if runs else np.array(0.99)
    values, visits = both_solves(dataclasses.replace(mdp, gamma=gammas), pi, b, KERNELS[kernel](mdp))
    for run in np.ndindex(runs):
        matrix = np.eye(9) - gammas[run] * np.einsum("sa,sat->st", pi[..., *run], dense_table(mdp))
        for x, system in ((values, matrix), (visits, matrix.T)):
            truth = np.linalg.solve(system, b[..., *run])
            np.testing.assert_allclose(x[..., *run], truth, rtol=0, atol=1e-11 * abs(truth).max())


@pytest.mark.parametrize("kernel", ["one block", "unrolled blocks", "lu", *PLANNED])
def test_direct_kernels_are_accurate_entry_by_entry(kernel):
    mdp, distance = ring(60, 0.25), -np.arange(60) % 60
    values, visits = both_solves(mdp, np.ones((60, 1)), mdp.rewards[:, 0], KERNELS[kernel](mdp))
    assert_entries_close(values, 0.25**distance / (1 - 0.25**60), 1e-13)
    assert_entries_close(visits, 0.25 ** np.arange(60) / (1 - 0.25**60), 1e-13)


def test_a_reduction_sums_the_many_edges_of_a_hub_in_pieces():
    mdp, rng = mg.envs.forest(150, gamma=0.95), np.random.default_rng(0)
    kernel, pi, b = KERNELS["reduction"](mdp), rng.dirichlet([1, 1], 150), rng.random(150)
    assert kernel.levels[0].into_pivots[True].pieces is not None
    matrix = np.eye(150) - 0.95 * np.einsum("sa,sat->st", pi, dense_table(mdp))
    for x, system in zip(both_solves(mdp, pi, b, kernel), (matrix, matrix.T), strict=True):
        np.testing.assert_allclose(x, np.linalg.solve(system, b), rtol=1e-12)


@pytest.mark.parametrize("gamma", [0.0, 0.99, 0.9999])
@pytest.mark.parametrize("rewards", ["one", "none", "constant", "tiny"])
def test_iteration_converges_on_a_cycle_where_krylov_methods_break_down(gamma, rewards):
    reward = {
        "one": np.eye(100)[0],
        "none": np.zeros(100),
        "constant": np.ones(100),
        "tiny": 1e-200 * np.eye(100)[0],
    }
    result = mg.evaluate(ring(100, gamma, rewards=reward[rewards]), np.zeros(100, int), solver="iterative")
    truth = sum(gamma**k * np.roll(reward[rewards], -k) for k in range(100)) / -np.expm1(100 * np.log(gamma or 1e-300))
    assert result.converged
    assert abs(result.v - truth).max() <= result.error_bound <= 1e-8 * truth.max()
    np.testing.assert_allclose(result.occupancy, 0.01, rtol=1e-8)


def test_iteration_on_the_chain_meets_its_bound():
    mdp, pi = mg.envs.chain(98), np.tile([0.6, 0.2, 0.1, 0.1], (100, 1))
    result = mg.evaluate(mdp, pi, solver="iterative")
    assert abs(result.v - mg.evaluate(mdp, pi, solver="direct").v).max() <= result.error_bound < 1e-9


def test_an_iteration_that_fails_says_so(monkeypatch):
    monkeypatch.setattr("mdpgrad.linear.kernels.in_norm._MAX_BELLMAN_STEPS", 1000)
    mdp, pi = ring(3001, 1 - 1e-9), np.zeros(3001, int)
    with pytest.raises(mg.SolveError, match="did not converge"):
        mg.evaluate(mdp, pi, solver="iterative")
    assert not jax.jit(lambda: mg.evaluate(mdp, pi, solver="iterative"))().converged
    with pytest.warns(RuntimeWarning):
        assert mg.sweep(mdp, steps=1, solver="iterative").status == "unconverged"


@pytest.mark.parametrize(
    ("model", "options", "kernel"),
    [
        (lambda: mg.from_gymnasium("Taxi-v4", gamma=0.9), {}, Elimination),
        (
            lambda: mg.from_gymnasium("CliffWalking-v1", gamma=0.9),
            {"repeated": True, "batched": True},
            Elimination,
        ),
        (lambda: mg.envs.chain(20_000), {}, Elimination),
        (lambda: mg.envs.garnet(0, 200, 5, 5, gamma=0.9), {}, DenseLU),
        (lambda: mg.envs.garnet(0, 200, 5, 5, gamma=0.9), {"repeated": True, "batched": True}, Iterative),
        (lambda: mg.envs.garnet(0, 20_000, 2, 3, gamma=0.9), {}, Iterative),
    ],
)
def test_auto_chooses_by_structure(model, options, kernel, on_cpu):
    assert isinstance(choose_kernel(model(), "auto", **options), kernel)


def test_direct_refuses_to_make_a_large_sparse_model_dense():
    with pytest.raises(mg.InputError, match="dense 20000 x 20000"):
        mg.solve(mg.envs.garnet(0, 20_000, 2, 3, gamma=0.9), solver="direct")


def test_one_dense_row_costs_only_its_own_memory():
    S = 5000
    P = sparse.lil_array(sparse.eye_array(S, k=1))
    P[-1] = np.full(S, 1 / S)
    mdp = mg.MDP.from_arrays(P, np.arange(S) / S, gamma=0.9)
    assert sum(leaf.size for leaf in jax.tree.leaves(mdp)) < 30 * S
    for solver in ("auto", "iterative"):
        result = mg.evaluate(mdp, np.zeros(S, int), solver=solver)
        np.testing.assert_allclose(result.v, np.arange(S) / S + 0.9 * (P @ result.v), atol=1e-11)
        np.testing.assert_allclose(result.visits, 1 / S + 0.9 * (P.T @ result.visits), atol=1e-12)


@pytest.mark.timeout(90)
@jax.default_device("cpu")
def test_two_mapped_factorisations_in_one_program_do_not_deadlock():
    mdp = random_mdp(0, 64, 2)
    assert isinstance(choose_kernel(mdp, "auto"), DenseLU)

    def both(theta):
        return jax.grad(mg.objective)(theta, mdp), mg.policy_gradient(-theta, mdp)

    thetas, program = np.stack([logits(seed, mdp) for seed in range(64)]), jax.jit(jax.vmap(both))
    for _ in range(40):
        results = jax.block_until_ready(program(thetas))
    np.testing.assert_allclose(results[0][5], mg.policy_gradient(thetas[5], mdp), atol=1e-13)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_changed_transitions_never_meet_a_stale_plan(storage):
    first, second = ring(40, 0.9, (1, 2)), ring(40, 0.9, (-3, 7))
    changes = {"transitions": second.transitions, "successors": second.successors}
    if storage == "dense":
        first, changes = (
            mg.MDP.from_arrays(dense_table(first), first.rewards, gamma=0.9),
            {"transitions": dense_table(second)},
        )
    options = {"steps": 1, "step_size": 1.0, "init": "uniform"}
    before, after = (mg.optimize(mdp, **options).history.value[0] for mdp in (first, first.replace(**changes)))
    weighted = first.replace(**changes, start=np.eye(40)[1])
    truth = np.linalg.solve(np.eye(40) - 0.9 * dense_table(second).mean(1), second.rewards[:, 0])
    assert before == pytest.approx(0.25) == after
    assert mg.optimize(weighted, **options).history.value[0] == pytest.approx(truth[1], rel=1e-12)


@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_every_float32_contraction_asks_for_full_precision(solver):
    mdp = random_mdp(0, 30, 2, dtype="float32")

    def everything(theta):
        hessian = jax.hessian(mg.objective)(theta, mdp, solver=solver)
        return hessian, mg.solve(mdp, solver=solver), mg.policy_gradient(theta, mdp, solver=solver)

    text = jax.jit(everything).lower(jnp.zeros((30, 2), jnp.float32)).as_text()
    contractions = [line for line in text.splitlines() if "dot_general" in line]
    assert contractions
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in contractions)


@pytest.mark.parametrize(("solver", "horizon"), [("direct", None), ("iterative", None), ("direct", 3)])
def test_an_invalid_traced_argument_turns_values_and_derivatives_to_nan(solver, horizon):
    mdp, options = ring(5, 0.9), {"solver": solver, "horizon": horizon}

    def values(rewards, tol):
        model = dataclasses.replace(mdp, rewards=rewards)
        return mg.solve(model, tol=tol, **options).value, mg.evaluate(model, np.zeros(5, int), tol=tol, **options).value

    with_slopes = jax.jit(lambda tol: (values(mdp.rewards, tol), jax.jacfwd(values)(mdp.rewards, tol)))
    chex.assert_tree_all_finite(with_slopes(1e-6))
    assert all(np.isnan(x).all() for x in jax.tree.leaves(with_slopes(-1.0)))
