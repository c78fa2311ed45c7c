"""Results on where gradient ascent ends up, and how soon."""

import warnings

import jax
import numpy as np

import mdpgrad as mg
from mdpgrad import envs, theory
from mdpgrad.cli.report.findings import Claim, Finding
from mdpgrad.plot.axes import new_figure

_SAFE_STEP = "fixed step η = 1/β"


def coverage() -> Finding:
    mdp = mg.MDP.from_arrays(np.stack([np.eye(2)] * 2, 1), [[1, 0], [1, 0]], gamma=0.5)
    figure, (ax,) = new_figure()
    steps, step_size, claims = 20_000, theory.safe_step_size(mdp), []
    for mu in ((0.5, 0.5), (1.0, 0.0)):
        history = mg.optimize(mdp, steps=steps, step_size=step_size, init="uniform", mu=mu, record_every=20).history
        ax.loglog(history.step[1:], history.gap[1:], label=f"μ = {mu}")
        # The best arm's probability starts at 1/2 and never falls.
        with warnings.catch_warnings(action="ignore"):
            bound = theory.softmax_gap_bound(mdp, steps=steps, least_probability=0.5, mu=mu)
        last = ("last gap", history.gap[-1])
        claims.append(Claim(f"μ = {mu}: the gap is within the 1/t bound", last, ("its bound", bound), min(mu) > 0))
    ax.set(xlabel="step", ylabel="V* − V", title=_SAFE_STEP)
    text = (
        "Two states that never lead to each other, judged from a uniform start. Softmax ascent with the safe step "
        "converges if the optimised start μ covers every state. A state that μ never reaches gets no gradient."
    )
    return Finding("The start distribution must cover the states", text, figure, claims)


def softmax_plateaus() -> Finding:
    mdp, steps = envs.bandit([1.0, 0.9, 0.1]), 150_000
    step_size, record = theory.safe_step_size(mdp), {"best": lambda point: point.pi[0, 0]}
    figure, (ax,) = new_figure()
    gaps, bounds, drops = [], [], []
    for best in (1 / 3, 0.05, 0.02):
        init = np.log([[best, (1 - best) / 2, (1 - best) / 2]])
        history = mg.optimize(mdp, steps=steps, step_size=step_size, init=init, record_every=1, record=record).history
        gap, step = np.asarray(history.gap), np.asarray(history.step)
        shown = np.unique(np.geomspace(1, steps, 300).astype(int))
        ax.loglog(shown, gap[shown], label=f"best arm starts at {best:.2g}")
        gaps.append(gap[1:])
        bounds.append(theory.softmax_gap_bound(mdp, steps=step[1:], least_probability=history.best.min()))
        drops.append(np.diff(gap).max())
    ax.set(xlabel="step", ylabel="V* − V", title=_SAFE_STEP)
    text = (
        "A bandit with rewards 1, 0.9 and 0.1. Softmax ascent with the safe step always converges, but it first "
        "settles on the second-best arm, for longer the less likely the best arm starts. The 1/t rate has a "
        "constant c, the least probability that the best arm ever has, which is known only after the run."
    )
    claims = [
        Claim("the gap never rises", ("largest change in a step", drops), ("no change", 0)),
        Claim("gap ≤ 16R/(c²t), at every step", ("gap", gaps), ("16R/(c²t)", bounds)),
    ]
    return Finding("Softmax converges, across plateaus", text, figure, claims)


def barrier_guarantee() -> Finding:
    mdp, barriers = envs.garnet(0, 5, 3, 3, gamma=0.8), np.geomspace(1e-4, 1, 5)
    stop = mg.stopping.Certified()
    runs = mg.sweep(mdp, steps=1000, seed=range(6), barrier=barriers, stop=stop, record_every=2, progress=False)

    def certify(params: jax.Array, barrier: jax.Array) -> theory.barrier.Certificate:
        return theory.barrier_certificate(params, mdp, barrier=barrier)

    proof = jax.device_get(jax.jit(jax.vmap(jax.vmap(certify), (0, None)))(runs.params.values, barriers))
    figure, (against_barrier, against_step) = new_figure(2)
    against_barrier.loglog(barriers, proof.gap.T, "o", color="C0", markersize=4)
    against_barrier.loglog([], [], "o", color="C0", markersize=4, label="gap when certified")
    against_barrier.loglog(barriers, proof.gap_bound.min(0), "--", color="grey", label="2λD/(1 − γ)")
    against_barrier.set(xlabel="barrier λ", ylabel="V* − V", title="line search, until certified")
    slope = proof.gap_bound.min(0)[0] / barriers[0]  # 2D/(1 - γ)
    shown = runs.isel(barrier=[0, 1, 2]).sel(step=slice(int(runs.stopped_at.max()) + 2))
    mg.plot.convergence(shown, bound=lambda curve: slope * curve.barrier, ax=against_step).set_title("line search")
    text = (
        "Once no entry of the regularised gradient exceeds λ/(2SA), the gap is at most 2λD/(1 − γ). Here 30 runs "
        "on a random model of 5 states each stop at that test. The proof goes through the first two claims."
    )
    met = proof.holds[..., None]
    claims = [
        Claim(
            "1/(2A) ≤ π(a|s) wherever the advantage is at least 0",
            ("1/(2A)", proof.probability_bound),
            ("least such π", proof.probability),
            met,
        ),
        Claim(
            "advantage ≤ 2λ/(μ(s) S)",
            ("largest advantage", proof.advantage),
            ("2λ/(μ(s) S)", proof.advantage_bound),
            met,
        ),
        Claim("gap ≤ 2λD/(1 − γ)", ("gap", proof.gap), ("2λD/(1 − γ)", proof.gap_bound), proof.holds),
    ]
    return Finding("The log barrier certifies a gap", text, figure, claims)


def steps_needed() -> Finding:
    mdp, targets = envs.bandit(gamma=0.5), np.geomspace(0.5, 0.005, 5)
    promised, needed = [], []
    for epsilon in targets:
        barrier, step_size, steps = theory.barrier_schedule(mdp, epsilon)
        stop = mg.stopping.GapBelow(epsilon)
        run = mg.optimize(mdp, steps=10**6, step_size=step_size, barrier=barrier, init="uniform", stop=stop)
        promised.append(float(steps))
        needed.append(float(run.stopped_at) if run.stopped else np.inf)
    figure, (ax,) = new_figure()
    ax.loglog(targets, needed, "o-", label="needed")
    ax.loglog(targets, promised, "--", color="grey", label="promised")
    ax.set(xlabel="target gap ε", ylabel="steps", title=_SAFE_STEP)
    text = "On a two-armed bandit, with the λ and η that the theory gives for each ε, from the uniform policy."
    in_time = Claim(
        "the gap reaches ε within T steps, for every ε", ("steps needed", needed), ("steps promised", promised)
    )
    return Finding("Steps needed against steps promised", text, figure, [in_time])
