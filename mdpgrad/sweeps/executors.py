"""The interface through which a batch runs, and the choice among its implementations."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

import jax

from mdpgrad.backend import machine
from mdpgrad.backend.compiling import is_debugged
from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import AnyArray
from mdpgrad.compiler.graph import KernelError, UnsupportedError
from mdpgrad.driver.loop import State
from mdpgrad.driver.recording import Recording, Records, Span
from mdpgrad.sweeps import sizing
from mdpgrad.sweeps.groups import Batch, Group
from mdpgrad.sweeps.programs import Programs

type ExecutorName = Literal["auto", "fused", "xla"]


@runtime_checkable
class Executor(Protocol):
    """The compiled code of one batch. All arrays have a trailing run axis."""

    #: The most records that one call of `advance` can write.
    n_slots: int

    def prepare(self) -> Iterator[Callable[[], object]]:
        """Trace each function of the batch, and yield a call that compiles it, which may run in another thread."""

    def set_up(self) -> tuple[State, AnyArray]:
        """Return the runs at step 0, and their action gaps V* - Q*."""

    def advance(self, state: State, action_gaps: Any, span: Span, /) -> tuple[State, Records]:
        """Return the runs after the steps in `range(*span)`, and the records from the slot of the first step on.

        `action_gaps` is the array that `set_up` returned.
        """


def create_executor(batch: Batch, recording: Recording, layout: sizing.Layout, device: jax.Device) -> Executor:
    if not layout.is_fused:
        return Programs(batch, recording, layout.in_turn)
    from mdpgrad.sweeps.fused import FusedExecutor  # LLVM is slow to import, and only a sweep needs it

    return FusedExecutor(batch, recording, device, is_sequential=layout.run_multiple == 1)


class ExecutorChoice:
    """Chooses each group's layout, and keeps what it chose and why for the Dataset's attributes."""

    def __init__(self, requested: ExecutorName, workers: Sequence[jax.Device], batch_size: int | None) -> None:
        if not isinstance(requested, str) or requested not in ("auto", "fused", "xla"):
            raise InputError(f'executor must be "auto", "fused" or "xla", got {requested!r:.80}')
        self._requested, self.workers, self._batch_size = requested, workers, batch_size
        self._reasons: dict[Group, tuple[str, str]] = {}

    def _find_fallback_reason(self, group: Group) -> str | None:
        """Return why XLA runs this group, or None if the fused executor should."""
        if self._requested != "auto":
            return 'executor="xla" was passed' if self._requested == "xla" else None
        if machine.on_accelerator():
            return "it is the default on a GPU"
        if is_debugged():
            return "JAX's debugging options apply only to XLA"
        return group.find_fallback_reason()

    def choose_layout(self, group: Group, steps: int, failure: UnsupportedError | None = None) -> sizing.Layout:
        """`failure` is the error with which the fused executor has rejected this group."""
        reason = self._find_fallback_reason(group) if failure is None else self._describe_failure(failure)
        if reason is None:
            from mdpgrad.sweeps.fused import find_target

            try:
                multiple = find_target(self.workers[0], group.has_few_runs(len(self.workers))).run_multiple
            except UnsupportedError as error:
                return self.choose_layout(group, steps, error)
            layout = group.choose_layout(steps, self.workers, self._batch_size, multiple)
            reason = 'executor="fused" was passed' if self._requested == "fused" else "a run's arrays are small"
        else:
            layout = group.choose_layout(steps, self.workers, self._batch_size)
        self._reasons[group] = "fused" if layout.is_fused else "xla", reason
        return layout

    def _describe_failure(self, failure: UnsupportedError) -> str:
        if isinstance(failure, KernelError):
            warnings.warn(f"{failure}; the sweep falls back to XLA", RuntimeWarning, stacklevel=5)
            return str(failure)
        if self._requested == "fused":
            raise InputError(f'executor="fused" does not support {failure}; pass executor="auto"') from None
        return f"the fused executor does not support {failure}"

    def describe(self) -> dict[str, str]:
        """Return the attributes `executor` and `executor_reason`, which list each distinct choice."""
        choices = dict.fromkeys(self._reasons.values()) or [("none", "this process had no run to compute")]
        return {"executor": "; ".join(name for name, _ in choices), "executor_reason": "; ".join(x for _, x in choices)}
