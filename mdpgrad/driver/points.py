"""From a batch's arrays to the `Point` that methods, stopping rules and recorders get."""

from typing import cast

import jax.numpy as jnp
from jax import Array

from mdpgrad.backend.runs import norms, total, with_ndim
from mdpgrad.backend.types import PerPair, PerRun, PerState, PyTree
from mdpgrad.driver.run import Run
from mdpgrad.gradients.closed_form import objective_of
from mdpgrad.methods import Point
from mdpgrad.policies import Policy


class Evaluated:
    """The runs of a batch at their current parameters. An iterative kernel starts from the guesses."""

    def __init__(self, run: Run, params: PyTree, step: Array, method_state: PyTree, *guesses: PerState) -> None:
        self._run = run.at(step, run.step_rule.lag(method_state)) if run.schedules else run
        self._step, self._state = run.counted(step), run.step_rule.methods_state(method_state)
        self.here = objective_of(self._run.problem, params, *guesses)
        self._advantage, self._gradient = self.here.values.advantage, self.here.gradient()

    def _value_and_gap(self, regrets: PerPair) -> list[PerRun]:
        """Σ visits · π · r and Σ visits · π · (V* - Q*), with the visits from `mdp.start`.

        Summing regrets keeps the gap accurate and non-negative far below the rounding of V* - V.
        """
        here, mdp, pi = self.here, self.here.problem.mdp, self.here.policy.pi
        visits = here.visits if here.problem.mu is None else here.values.visits_from(mdp.start)
        return [total(visits * total(pi * with_ndim(x, pi.ndim), 1)) for x in (mdp.rewards, regrets)]

    def point(self, regrets: PerPair | None) -> Point:
        """With a run axis on every array. `value` and `gap` can take a solve, and are NaN without the regrets.

        It is made anew for a record, so that the other steps need not compute what only a record reads.
        """
        run, here, problem, runs = self._run, self.here, self.here.problem, self.here.problem.runs
        v, mask = here.values.v, with_ndim(problem.mdp.mask, here.policy.pi.ndim)
        unknown, (norm, biggest) = jnp.full(runs, jnp.nan, v.dtype), norms(self._gradient, runs)
        value, gap = (unknown, unknown) if regrets is None else self._value_and_gap(regrets)
        return Point(
            step=jnp.broadcast_to(self._step, runs),
            seed=jnp.asarray(run.seed),
            step_size=unknown if run.step_size is None else run.step_size,
            params=here.params,
            state=self._state,
            objective=here.objective(),
            rounding=problem.kernel.residual_units * jnp.finfo(v.dtype).eps * here.size_of_terms(),
            gradient=self._gradient,
            gradient_norm=norm,
            gradient_max=biggest,
            pi=here.policy.pi,
            log_pi=jnp.where(mask, here.policy.log_pi, 0),
            v=v,
            q=jnp.where(mask, here.values.q, 0),
            advantage=jnp.where(mask, self._advantage, 0),
            visits=here.visits,
            value=value,
            gap=gap,
            barrier=problem.barrier,
            entropy=problem.entropy,
            mu=jnp.broadcast_to(problem.start, v.shape),
            mdp=problem.given_mdp,
            policy=cast(Policy, problem.policy),
            _problem=problem,
            _factors=here.values.factors_by_run(),
            step_size_is_default=run.step_size is None,
        )
