"""The report as one self-contained HTML page."""

import base64
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from html import escape

import jax

from mdpgrad.backend import machine
from mdpgrad.backend.version import __version__
from mdpgrad.cli.report import comparison, convergence, landscape
from mdpgrad.cli.report.findings import Claim, Finding

EXPERIMENTS = (
    landscape.non_concavity,
    landscape.stationary_points,
    landscape.vanishing_derivatives,
    convergence.coverage,
    convergence.softmax_plateaus,
    convergence.barrier_guarantee,
    convergence.steps_needed,
    comparison.methods_compared,
)

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
img { display: block; max-width: 100%; max-height: 24rem; margin: auto }
table { border-collapse: collapse; width: 100%; margin: 1rem 0 3rem }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #ddd; text-align: left }
td + td { font-variant-numeric: tabular-nums } small { display: block; color: #666 }
.holds { color: #17692e } .violated { color: #b00020; font-weight: bold } .hypothesis { color: #7a5c00 }
"""


def findings() -> Iterator[Finding]:
    """Compiling takes most of the time and leaves Python free, so the experiments run side by side."""
    pool = ThreadPoolExecutor(machine.cpu_cores())
    try:
        # The last take longest, and so start first. Each figure is drawn while later experiments compile.
        started = [pool.submit(experiment) for experiment in reversed(EXPERIMENTS)]
        for each in as_completed(started):
            each.result().draw()
        yield from (each.result() for each in reversed(started))
    finally:
        pool.shutdown(cancel_futures=True)


def tally(findings: list[Finding]) -> str:
    verdicts = [claim.verdict for finding in findings for claim in finding.claims]
    return ", ".join(f"{verdict}: {verdicts.count(verdict)}" for verdict in ("holds", "violated", "hypothesis unmet"))


def _row(claim: Claim) -> str:
    return (
        f"<tr><td>{escape(claim.text)}<td>{claim.measured:.4g}<small>{escape(claim.measured_name)}</small>"
        f"<td>{claim.bound:.4g}<small>{escape(claim.bound_name)}</small>"
        f'<td class="{claim.verdict}">{claim.verdict}'
    )


def _section(finding: Finding) -> str:
    return f"""<h2>{escape(finding.title)}</h2>
<p>{escape(finding.text)}</p>
<img alt="{escape(finding.title)}" src="data:image/png;base64,{base64.b64encode(finding.draw()).decode()}">
<table><tr><th>Claim<th>This<th>is at most this<th>Verdict
{"".join(map(_row, finding.claims))}</table>"""


def render(findings: list[Finding]) -> str:
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Policy gradient theory, measured</title><style>{_STYLE}</style>
<h1>Policy gradient theory, measured</h1>
<p>Every number here was computed by mdpgrad {__version__} on JAX {jax.__version__}. A claim about many cases shows
the one with the least room to spare. Verdicts: {tally(findings)}.</p>
{"".join(map(_section, findings))}
</html>"""
