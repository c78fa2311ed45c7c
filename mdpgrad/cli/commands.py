"""The command line: `mdpgrad sweep`, `mdpgrad check` and `mdpgrad solve`."""

import atexit
import gc
import io
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

import jax
import numpy as np
import typer

import mdpgrad as mg
from mdpgrad.backend import imports
from mdpgrad.backend.compiling import Tuning, skip_optimisation
from mdpgrad.backend.programs import program
from mdpgrad.backend.types import Criterion, Solver
from mdpgrad.cli.names import BUILT_IN, METHODS, named_methods, named_model
from mdpgrad.cli.report import page
from mdpgrad.cli.sweep_summary import save_gap_figure, summary
from mdpgrad.driver.settings import checked_seed
from mdpgrad.io.atomic import atomic, check_writable, unused_name
from mdpgrad.io.solutions import check_solution_path, write_solution
from mdpgrad.model.criterion import under
from mdpgrad.sweeps import hosts

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_MODELS = f"A table or .npz file, a Gymnasium id (Taxi-v4:is_rainy=true), or one of: {'  '.join(BUILT_IN)}"
Model = Annotated[str, typer.Argument(help=_MODELS)]
Gamma = Annotated[float | None, typer.Option(help="The discount. [default: a built-in model's own, else 0.99]")]
Mu = Annotated[Literal["start", "uniform"], typer.Option(help="The start distribution that is optimised.")]
Entropy = Annotated[float, typer.Option(help="The weight τ of the entropy bonus.")]
Read = Annotated[
    list[str] | None,
    typer.Option(
        help="How to read a file, repeatable: minimize, cost=Header, sheet=Name, ignore=Header, start-at=State, ..."
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is there.")]
CriterionOption = Annotated[Criterion, typer.Option(help="The discounted sum of rewards, or the reward per step.")]
SolverOption = Annotated[Solver, typer.Option(help="How linear systems are solved.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mdpgrad {mg.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Exact policy gradients for tabular MDPs."""


def _several(meaning: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="X,Y,...", help=f"{meaning}: one value, or several with commas between.")


def _numbers(name: str, texts: list[str] | None, default: float | None) -> float | list[float] | None:
    """One number, or a list if there are several."""
    if not texts:
        return default
    try:
        numbers = [float(piece) for text in texts for piece in text.split(",")]
    except ValueError:
        raise mg.InputError(f"--{name} takes numbers with commas between, got {' '.join(texts)!r}") from None
    return numbers if len(numbers) > 1 else numbers[0]


def _model(model: str, gamma: float | None, read: list[str] | None, criterion: Criterion) -> mg.MDP:
    """It carries the criterion into every call."""
    if criterion == "average" and gamma is not None:
        raise mg.InputError("the average reward has no discount, so leave --gamma out")
    return under(criterion, named_model(model, 1 if criterion == "average" else gamma, read))


def _result_path(model: str, out: Path | None) -> Path:
    if out is not None:
        return out if out.suffix == ".nc" or out.is_dir() else out.with_name(out.name + ".nc")
    return unused_name(Path("sweep-" + re.sub(r"[^\w.-]+", "-", Path(model).name) + ".nc"), ".png")


@app.command()
def sweep(
    model: Model,
    read: Read = None,
    steps: Annotated[int, typer.Option(min=0, help="Updates per run.")] = 1000,
    log_steps: Annotated[bool, typer.Option("--log-steps", help="Record and plot on a logarithmic axis.")] = False,
    seeds: Annotated[int, typer.Option(min=1, help="Random starts per setting.")] = 16,
    gamma: Annotated[list[str] | None, _several("The discount (a built-in model's own, else 0.99)")] = None,
    barrier: Annotated[list[str] | None, _several("The weight λ of the log barrier (0)")] = None,
    entropy: Annotated[list[str] | None, _several("The weight τ of the entropy bonus (0)")] = None,
    step_size: Annotated[list[str] | None, _several("A fixed step in place of the method's own choice")] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(metavar="X,Y,...", help=f"One or more of: {', '.join(METHODS)}. [default: gradient]"),
    ] = None,
    mu: Mu = "start",
    criterion: CriterionOption = "discounted",
    solver: SolverOption = "auto",
    out: Annotated[
        Path | None, typer.Option(help="The NetCDF file; the plot goes beside it. [default: a new name here]")
    ] = None,
    overwrite: Overwrite = False,
    checkpoint: Annotated[
        Path | None, typer.Option(help="A folder for progress; the same command goes on from it.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Runs per batch. [default: what suits the device]")
    ] = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Share the sweep among the tasks of a SLURM or MPI job.")
    ] = False,
) -> None:
    """Optimise over a grid, print a table, and write the results and a plot of the gap."""
    if distributed:
        hosts.join_launched_job()
    results = _result_path(model, out)
    with hosts.together():
        for path in (results, results.with_suffix(".png")) if hosts.is_leader() else ():
            check_writable(path, overwrite)
    imports.expect("h5netcdf", "matplotlib.figure", "matplotlib.backends.backend_agg")
    gammas = _numbers("gamma", gamma, None)
    mdp = _model(model, gammas[0] if isinstance(gammas, list) else gammas, read, criterion)
    runs = mg.sweep(
        mdp,
        steps=steps,
        record_every="log" if log_steps else None,
        method=named_methods(method),
        seed=range(seeds),
        gamma=float(mdp.gamma) if gammas is None and mdp.has_episodes else gammas,
        barrier=_numbers("barrier", barrier, 0),
        entropy=_numbers("entropy", entropy, 0),
        step_size=_numbers("step-size", step_size, None),
        mu=None if mu == "start" else mu,
        criterion=criterion,
        solver=solver,
        checkpoint=checkpoint,
        batch_size=batch_size,
    )
    with hosts.together():
        if hosts.is_leader():
            # Another command may have taken the name in the meantime.
            results = results if overwrite else unused_name(results, ".png")
            plot = results.with_suffix(".png")
            mg.save_results(runs, results, overwrite=overwrite)
            print(summary(runs, covers_all_states=mu == "uniform" or bool(np.all(mdp.start))))
            save_gap_figure(runs, model, plot)
            print(f"Wrote {results} and {plot}")


@program(tuning=Tuning(seldom=True))
def _random_logits(seed: jax.Array, mdp: mg.MDP) -> jax.Array:
    return mg.policies.Softmax().init(jax.random.key(seed), mdp)


@app.command()
def check(
    model: Model,
    read: Read = None,
    gamma: Gamma = None,
    barrier: Annotated[float, typer.Option(help="The weight λ of the log barrier.")] = 0,
    entropy: Entropy = 0,
    mu: Mu = "start",
    seed: Annotated[int, typer.Option(help="Draws the logits.")] = 0,
    scale: Annotated[float, typer.Option(help="The logits' standard deviation; 0 is the uniform policy.")] = 1,
    criterion: CriterionOption = "discounted",
    solver: SolverOption = "auto",
) -> None:
    """Check the closed-form gradient against autodiff. Exits with 1 unless the verdict is agrees."""
    mdp = _model(model, gamma, read, criterion)
    theta = scale * np.asarray(_random_logits(checked_seed(seed), mdp))
    start = None if mu == "start" else mu
    report = mg.check_gradient(theta, mdp, mu=start, barrier=barrier, entropy=entropy, solver=solver)
    print(mdp, report, sep="\n")
    raise typer.Exit(0 if report else 1)


@app.command()
def solve(
    model: Model,
    read: Read = None,
    gamma: Gamma = None,
    entropy: Entropy = 0,
    tol: Annotated[float | None, typer.Option(help="The error allowed in V*. [default: rounding]")] = None,
    criterion: CriterionOption = "discounted",
    solver: SolverOption = "auto",
    horizon: Annotated[int | None, typer.Option(help="Solve over this many steps.")] = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to print.")] = 20,
    out: Annotated[Path | None, typer.Option(help="Write every row to this .csv or .json file.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Print the optimal value, and the value and best action of each state."""
    if out is not None:
        check_solution_path(out, overwrite)
    mdp = _model(model, gamma, read, criterion)
    solution = mg.solve(mdp, entropy=entropy, tol=tol, horizon=horizon, solver=solver)
    print(mdp, solution.summary(rows), sep="\n")
    if out is not None:
        out = out if overwrite else unused_name(out)
        write_solution(solution, out)
        print(f"Wrote {out}")


@app.command()
def report(
    out: Annotated[Path | None, typer.Option(help="The HTML file. [default: a new name here]")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Run the theorems and write a page of bounds against measurements. Exits with 1 on a violation."""
    out = out or unused_name(Path("report.html"))
    check_writable(out, overwrite)
    skip_optimisation()
    findings = []
    for finding in page.findings():
        findings.append(finding)
        print(f"{finding.title} ({page.tally([finding])})", flush=True)
    out = out if overwrite else unused_name(out)
    with atomic(out) as draft:
        draft.write_text(page.render(findings), encoding="utf-8")
    print(f"Wrote {out}")
    raise typer.Exit(any(claim.verdict == "violated" for finding in findings for claim in finding.claims))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names and Greek letters, in any locale
    # Python would otherwise search JAX's objects for garbage as it exits. Every file is closed by then.
    atexit.register(gc.freeze)
    try:
        app(prog_name="mdpgrad")
    except (mg.InputError, mg.SolveError, ImportError, MemoryError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
