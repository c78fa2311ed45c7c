"""What `optimize` returns, and takes back to go on."""

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.summaries import has_numbers, summary
from mdpgrad.backend.tracing import pytree, static
from mdpgrad.backend.types import AnyArray, PerRun, PyTree

FROM_THE_START = "to start afresh from its parameters, pass init=result.params"
OTHER_STATE = f"init holds the state of another method; {FROM_THE_START}"


@pytree
class History:
    """The recorded steps of a run, read as `history.gap` or `history["gap"]`.

    It has `step`, `value`, `gap`, `objective`, `gradient_norm`, and the names in `record`. `value` and `gap`
    are unregularised and taken under `mdp.start`. Where a search, a schedule or the method chose η, `step_taken` is
    the one that led to each point. After an early stop the last record is repeated.
    """

    series: dict[str, PyTree]

    def __getitem__(self, name: str) -> PyTree:
        return self.series[name]

    def __getattr__(self, name: str) -> PyTree:
        if name not in vars(self).get("series", ()):
            raise AttributeError(f"nothing called {name} was recorded")
        return self.series[name]

    def __repr__(self) -> str:
        return summary(self, self.series)


@pytree
class Result:
    """What `optimize` returns. Pass it as `init` to go on from it."""

    params: PyTree
    history: History
    #: Whether a stopping rule ended the run, and the step that `params` belong to.
    stopped: Bool[Array, ""]
    stopped_at: Int[Array, ""]
    #: The method's state at that step.
    state: PyTree
    _seed: Int[Array, ""]
    #: The step size that was given, and the one that a line search would try next.
    _step_size: PerRun | None
    _next_trial: PerRun | None
    #: The names of the policy class and of the method.
    _classes: tuple[str, str] = static()

    def __repr__(self) -> str:
        step, series = self.history.step, self.history.series
        fields: dict[str, PyTree] = {}
        if has_numbers(step) and step.ndim:
            curves = {name: x for name, x in series.items() if has_numbers(x) and x.shape == step.shape}
            fields = {f"last {name}": np.asarray(x)[..., -1] for name, x in curves.items()}
        fields |= {"stopped": self.stopped, "params": self.params}
        fields |= {"state": self.state} if jax.tree.leaves(self.state) else {}
        return summary(self, fields | {"history": ", ".join(series)})


@pytree
class Earlier:
    """Where an earlier run ended."""

    step: Int[Array, ""]
    seed: Int[AnyArray, ""]
    state: PyTree
    step_size: PerRun | None
    next_trial: PerRun | None
    step_taken: PerRun | None

    @classmethod
    def of(cls, result: Result, classes: tuple[str, str]) -> "Earlier":
        """For a run with this policy class and method."""
        (policy, method), (earlier_policy, earlier_method) = classes, result._classes
        if result.stopped_at.ndim:
            raise InputError("init holds the results of several runs; go on with each under jax.vmap")
        if policy != earlier_policy:
            raise InputError(
                f"init holds parameters of {earlier_policy}, not {policy}; pass that run's policy and method"
            )
        if method != earlier_method and jax.tree.leaves(result.state):
            raise InputError(OTHER_STATE)
        with jax.debug_nans(False):  # it is NaN where no step led to the point
            taken = result.history.step_taken[-1] if "step_taken" in result.history.series else result._step_size
        return cls(result.stopped_at, result._seed, result.state, result._step_size, result._next_trial, taken)
