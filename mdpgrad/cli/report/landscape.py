"""Results on the shape of the objective."""

import jax
import numpy as np

import mdpgrad as mg
from mdpgrad import envs, theory
from mdpgrad.cli.report.findings import Claim, Finding
from mdpgrad.plot.axes import new_figure


def non_concavity() -> Finding:
    mdp, theta = envs.non_concave(), np.zeros((5, 2))
    theta[0, 1] = theta[1, 0] = np.log(3)
    positions = np.linspace(-1, 1, 41)
    values = np.asarray(jax.vmap(lambda x: mg.objective(x * theta, mdp))(positions))
    figure, (ax,) = new_figure()
    ax.plot(positions, values, label="value")
    ax.plot([-1, 1], values[[0, -1]], "--", color="grey", label="chord")
    ax.set(xlabel="position on the line from −θ to θ", ylabel="V(start)", title="the value itself; no steps are taken")
    text = (
        "A concave function lies above its chords. On this model of five states the value is γ times a product "
        "of two probabilities, and it lies below one."
    )
    below = Claim(
        "V(0) is below the chord's midpoint by γ/16",
        ("V(0) + γ/16", values[20] + 0.9 / 16),
        ("the midpoint", values[[0, -1]].mean()),
    )
    return Finding("The value is not concave", text, figure, [below])


def stationary_points() -> Finding:
    mdp, steps = envs.polytope(gamma=0.5), 20_000
    beta, step_size = theory.smoothness(mdp), theory.safe_step_size(mdp)
    history = mg.optimize(mdp, steps=steps, step_size=step_size, init="uniform", record_every=1).history
    horizons = np.arange(1, steps + 2)
    smallest = np.minimum.accumulate(history.gradient_norm**2)
    initial_gap = mg.solve(mdp).value - history.value[0]
    bound = theory.stationary_point_bound(smoothness=beta, initial_gap=initial_gap, step_size=step_size, steps=horizons)
    figure, (ax,) = new_figure()
    ax.loglog(horizons, smallest, label="smallest so far")
    ax.loglog(horizons, bound, "--", color="grey", label="2βΔ/T")
    ax.set(xlabel="steps T", ylabel="squared gradient norm", title="fixed step η = 1/β")
    text = "With step 1/β, gradient ascent on a β-smooth objective finds a small gradient, concave or not."
    small = Claim("min ‖∇V‖² ≤ 2βΔ/T, for every T", ("min ‖∇V‖²", smallest), ("2βΔ/T", bound))
    return Finding("Gradient ascent finds stationary points", text, figure, [small])


def _values_on_chains(lengths: np.ndarray) -> np.ndarray:
    """V(0), with each chain made from the longest by absorbing early, so that all share one program."""
    longest, values = envs.chain(int(lengths.max())), []
    states, pi = np.arange(longest.n_states), np.tile([0.249, 0.25, 0.25, 0.251], (longest.n_states, 1))
    for H in lengths:
        # Staying at the top for ever is worth H + 1, which is paid at once.
        options = {"gamma": H / (H + 1), "start": states == 0, "ending": np.outer(states > H, np.ones(4))}
        moves = np.asarray(longest.transitions) * (states <= H)[:, None, None]
        chain = mg.MDP.from_successors(longest.successors, moves, (H + 1) * (states == H + 1), **options)
        values.append(mg.evaluate(chain, pi).value)
    return np.array(values)


def vanishing_derivatives() -> Finding:
    policy, short, long = mg.policies.Direct(last_takes_rest=True), 10, 562
    highest_orders, norms, claims = {short: 3, long: 1}, {}, []
    for H, highest in highest_orders.items():
        mdp, theta = envs.chain(H), np.tile([0.249, 0.25, 0.25], (H + 2, 1))
        norms[H] = [float(theory.derivative_norm(theta, mdp, k, policy=policy).upper) for k in range(highest + 1)]
        bounds, applies = theory.chain_derivative_bound(H, np.arange(highest + 1))
        claims += [
            Claim(f"order {k}, H = {H}: the norm is at most 3^(−H/4)", ("norm", norm), ("3^(−H/4)", bounds), applies[k])
            for k, norm in enumerate(norms[H])
        ]
    figure, (against_length, against_order) = new_figure(2)
    lengths = np.geomspace(2, long, 40).round().astype(int)
    against_length.semilogy(lengths, _values_on_chains(lengths), label="V(0), the derivative of order 0")
    against_length.semilogy(
        lengths, theory.chain_derivative_bound(lengths, 0).bound, "--", color="grey", label="3^(−H/4)"
    )
    against_length.set(xlabel="length H of the chain", ylabel="V(0)", title="one policy; no steps are taken")
    against_order.semilogy(norms[short], "o-", label=f"H = {short}")
    against_order.axhline(3 ** (-short / 4), linestyle="--", color="grey", label="3^(−H/4)")
    against_order.set(
        xlabel="order of the derivative", xticks=range(4), ylabel="norm", title="a short chain; no steps are taken"
    )
    text = (
        "On the chain, a policy that moves up with probability 0.249 is far from optimal, yet its value and "
        "derivatives shrink like 3^(−H). The theorem's bound applies from H = 249 for the value, 562 for the "
        "gradient, 900 for the Hessian and 1,253 for order 3."
    )
    return Finding("Derivatives vanish on the chain", text, figure, claims)
