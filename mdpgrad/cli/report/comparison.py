"""The methods side by side."""

import numpy as np

import mdpgrad as mg
from mdpgrad import methods, theory
from mdpgrad.cli.report.findings import Claim, Finding
from mdpgrad.plot.axes import new_figure


def methods_compared() -> Finding:
    import optax

    mdp, steps = mg.envs.garnet(0, 5, 3, 3, gamma=0.8), 100
    contenders = {
        "gradient": methods.GradientAscent(),
        "normalised gradient": methods.NormalizedGradient(),
        "Adam": methods.GradientAscent(optax.adam),
        "natural gradient": methods.NaturalGradient(),
        "projected gradient": methods.ProjectedGradient(),
        "TRPO": methods.TRPO(),
        "PPO": methods.PPO(),
        "REINFORCE": methods.Reinforce(),
    }
    figure, (defaults, bounded) = new_figure(2)
    for name, method in contenders.items():
        history = mg.optimize(mdp, steps=steps, method=method, init="uniform", record_every=1).history
        defaults.semilogy(history.step, history.gap, label=name)
    defaults.set(xlabel="step", ylim=(1e-12, 10), ylabel="V* − V", title="each method's own step rule")

    later, claims = np.arange(1, steps + 1), []
    natural_bound = theory.natural_gradient_gap_bound(mdp, step_size=0.1, steps=later)
    mirror_bound = theory.mirror_descent_gap_bound(mdp, step_size=0.1, steps=later, growing=True)
    for name, method, bound in (
        ("natural gradient", methods.NaturalGradient(), natural_bound),
        ("growing mirror descent", methods.MirrorDescent(growing=True), mirror_bound),
    ):
        run = mg.optimize(mdp, steps=steps, method=method, step_size=0.1, init="uniform", record_every=1)
        gap = run.history.gap[1:]
        (line,) = bounded.semilogy(later, gap, label=name)
        bounded.semilogy(later, bound, "--", color=line.get_color(), linewidth=1)
        claims.append(Claim(f"{name}: the gap is within its bound at every step", ("gap", gap), ("its bound", bound)))
    bounded.set(xlabel="step", ylim=(1e-12, 1e3), ylabel="V* − V", title="η = 0.1, fixed or growing; bounds dashed")
    text = (
        "A random model of 5 states, from the uniform policy. "
        "On the left, the two gradient methods use a line search, Adam a rate of 0.1, "
        "and the others their default steps. "
        "A curve that leaves the bottom has reached the optimum. Steps differ in cost between methods."
    )
    return Finding("The methods compared", text, figure, claims)
