"""Rows on one large model: value and gradient, and the optimum."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import plain_jax
from models import dense, drawn, garnet, grid, maze, pair_matrix, scattered_grid
from scipy import sparse, special
from scipy.sparse import linalg
from timing import Race, Row, apart

import mdpgrad as mg


def errors_within(limit: float, truth: Callable[[], np.ndarray]) -> Callable[..., tuple[str, bool]]:
    def check(*answers: np.ndarray) -> tuple[str, bool]:
        exact = truth()
        ours, theirs = (
            np.abs(np.concatenate([np.ravel(x) for x in jax.tree.leaves(answer)]) - exact).max() for answer in answers
        )
        return f"errors {ours:.0e}, {theirs:.0e}", bool(max(ours, theirs) <= limit)

    return check


def dense_gradient() -> Race:
    mdp = dense(2700, 4, concentration=0.05).replace(gamma=0.99)
    theta, problem = (
        jax.random.normal(jax.random.key(0), (2700, 4)),
        (mdp.transitions, mdp.rewards, mdp.start, 0.99, 0.0),
    )
    ours, plain = (jax.jit(jax.value_and_grad(f)) for f in (mg.objective, plain_jax.objective))
    check = errors_within(1e-9, lambda: np.append(*jax.value_and_grad(mg.objective)(theta, mdp, solver="direct")))
    return Race(lambda: ours(theta, mdp), {"plain JAX": lambda: plain(theta, *problem)}, check)


def sparse_gradient(mdp: mg.MDP, with_lu: bool) -> Race:
    theta = np.random.default_rng(0).normal(size=mdp.rewards.shape)
    P, r, mu, gamma = pair_matrix(mdp), np.asarray(mdp.rewards), np.asarray(mdp.start), float(mdp.gamma)

    noise = np.random.default_rng(1).random(len(r))  # from a start of zero, bicgstab breaks down on the grid

    def with_scipy(rtol: float | None) -> tuple[float, np.ndarray]:
        """By `bicgstab`, or without a tolerance by `splu`."""
        pi = special.softmax(theta, 1)
        mixing = sparse.csr_array((pi.ravel(), np.arange(pi.size), np.arange(0, pi.size + 1, pi.shape[1])))
        matrix, rewards = sparse.eye_array(len(r), format="csr") - gamma * (mixing @ P), (pi * r).sum(1)
        if rtol is None:
            lu = linalg.splu(matrix.T, permc_spec="MMD_AT_PLUS_A")
            v, visits = lu.solve(rewards, "T"), lu.solve(mu)
        else:
            v, visits = (
                linalg.bicgstab(m, b, b + b.mean() * noise, rtol=rtol)[0]
                for m, b in ((matrix, rewards), (matrix.T, mu))
            )
        return mu @ v, visits[:, None] * pi * (r + gamma * (P @ v).reshape(r.shape) - v[:, None])

    ours = functools.partial(
        jax.jit(jax.value_and_grad(lambda theta: mg.objective(theta, mdp, tol=1e-8))), jnp.asarray(theta)
    )
    truth = np.append(*with_scipy(None if with_lu else 1e-14))

    @functools.cache
    def loosest_tolerance() -> float:
        """With which SciPy comes within a factor of ten of our error, and within 1e-8."""
        limit = min(1e-8, 10 * abs(np.append(*ours()) - truth).max())
        return next(
            rtol for rtol in 10.0 ** -np.arange(4, 15) if abs(np.append(*with_scipy(rtol)) - truth).max() <= limit
        )

    baselines = {"SciPy bicgstab": lambda: with_scipy(loosest_tolerance())}
    baselines |= {"SciPy splu": lambda: with_scipy(None)} if with_lu else {}
    return Race(ours, baselines, errors_within(1e-8, lambda: truth))


def optimum(mdp: mg.MDP) -> Race:
    import peers  # numba would add to the memory of every other row

    quantecon = functools.partial(peers.modified_policy_iteration, peers.for_quantecon(mdp))
    return Race(
        lambda: mg.solve(mdp, tol=1e-6).v,
        {"QuantEcon": lambda: quantecon(1e-6)},
        errors_within(1e-6, lambda: quantecon(5e-9)),
    )


def optimum_under_jit(mdp: mg.MDP) -> Race:
    import peers

    ours, peer = jax.jit(lambda mdp: mg.solve(mdp).v), peers.for_quantecon(mdp)
    baselines = {
        "QuantEcon": lambda: peer.solve().v,
        "QuantEcon modified": lambda: peers.modified_policy_iteration(peer, 1e-9),
    }
    return Race(lambda: ours(mdp), baselines, apart(1e-8))


def many_mazes() -> Race:
    """Each call builds a new maze and solves it. Its first call compiles for all."""
    import peers

    ours, theirs = (map(functools.partial(maze, side=20), itertools.count()) for _ in range(2))
    return Race(
        lambda: mg.solve(next(ours)).v,
        {"QuantEcon": lambda: peers.modified_policy_iteration(peers.for_quantecon(next(theirs)), 1e-9)},
        apart(1e-8),
    )


def states_for_optimum() -> int:
    return 10**5 if jax.default_backend() == "cpu" else 10**6


ROWS = {
    "gradient-dense": Row("value and gradient under `jit`, dense 2,700 × 4", dense_gradient, 4),
    "gradient-garnet": Row(
        "value and gradient to 1e-8, Garnet 10⁵", lambda: sparse_gradient(garnet(10**5, 0.99), False), 1.8
    ),
    "gradient-grid": Row(
        "value and gradient to 1e-8, grid 300²", lambda: sparse_gradient(grid(300**2, 0.99), True), 1.8
    ),
    **{
        f"solve-{name}-{gamma}": Row(
            f"`solve` to 1e-6, {words}, γ = {gamma}",
            lambda make=make, gamma=gamma: optimum(make(gamma)),
            target if states_for_optimum() < 10**6 else 30,
        )
        for name, words, target, make in (
            ("garnet", "Garnet", 2, lambda gamma: garnet(states_for_optimum(), gamma)),
            ("grid", "grid with one goal", 3, lambda gamma: grid(int(0.9 * states_for_optimum()), gamma)),
            (
                "scattered",
                "grid with scattered rewards",
                3,
                lambda gamma: scattered_grid(int(0.9 * states_for_optimum()), gamma),
            ),
        )
        for gamma in (0.99, 0.999)
    },
    "solve-jit": Row(
        "`solve` of a `jit` argument, narrow 1,000 × 3",
        lambda: optimum_under_jit(drawn("narrow", 1000, 3, jax.random.key(0))),
    ),
    "solve-mazes": Row("building and solving a new 20 × 20 maze", many_mazes, 0, repeats=60),
}
