"""Which steps are recorded, and how a long run is cut into chunks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mdpgrad.backend import machine
from mdpgrad.backend.runs import with_ndim
from mdpgrad.backend.tracing import namespace, registered
from mdpgrad.backend.types import PyTree

RECORDED = ("value", "gap", "objective", "gradient_norm")
#: For each name, a pytree of `[slots, ..., *runs]`.
type Records = dict[str, PyTree]
#: A first step, and the one after the last.
type Span = tuple[int | Array, int | Array]
#: The passes in a block of the GPU's loop, or None on a CPU.
type Block = int | Array | None
#: Steps or slots, on the host or in a program.
Count = TypeVar("Count", int, np.ndarray, Array, int | Array)


_CHUNK_SECONDS, _MOST_GROWTH = 0.25, 64
_DEFAULT_RECORDS = 200
#: A block's passes after the first come in strides of this many, between which a GPU waits for the host.
STRIDE = 4
_BLOCKS = range(1, 34, STRIDE)
_PER_DOUBLING = 16


@dataclass(frozen=True)
class Recording(ABC):
    """Step 0, the last step, and some between. As a pytree, its numbers may be traced."""

    steps: int

    @abstractmethod
    def slot(self, step: Count) -> Count:
        """The index of the first record at or after `step`."""

    @abstractmethod
    def step_of(self, slot: Count) -> Count:
        """The step of a record, if the run were to go on for ever."""

    @abstractmethod
    def spacing(self, step: Count) -> Count | int:
        """Around `step`, the multiples of this are recorded."""

    def is_due(self, step: Array) -> Array:
        return (step == self.steps) | (lax.rem(step, lax.convert_element_type(self.spacing(step), step.dtype)) == 0)

    def next_due(self, step: Array) -> Array:
        """The first recorded step from `step` on."""
        return jnp.minimum(step + -step % self.spacing(step), self.steps)

    @property
    def n_records(self) -> int:
        return int(self.slot(self.steps)) + 1

    def recorded_steps(self) -> np.ndarray:
        return np.minimum(self.step_of(np.arange(self.n_records)), self.steps)

    def held[Series: (np.ndarray, Array)](self, series: Series, last_step: Series) -> Series:
        """`[..., slots, entries]`, in which each run's record of its `last_step` fills the slots after it."""
        xp = namespace(series, last_step)
        slots = xp.minimum(xp.arange(self.n_records), xp.asarray(self.slot(last_step))[..., None])
        return xp.take_along_axis(xp.asarray(series), with_ndim(slots, series.ndim), slots.ndim - 1)

    def block(self, is_asynchronous: bool) -> int | None:
        """A run that is due for a record idles until the next block.

        Blocks are therefore fitted between records, and kept short where runs arrive at different times.
        """
        if not machine.on_accelerator():
            return None
        room = -(-int(self.spacing(self.steps // 2)) // (4 if is_asynchronous else 1))
        return min(_BLOCKS, key=lambda length: -(-room // length) * (length + 1))

    def n_blocks(self, block: int) -> int:
        return 1 + int((-(-np.diff(self.recorded_steps()) // block)).sum())


@registered
@dataclass(frozen=True)
class Even(Recording):
    every: int

    @classmethod
    def of(cls, steps: int, every: int | None) -> "Even":
        return cls(steps, min(every or -(-steps // _DEFAULT_RECORDS), steps) or 1)

    def slot(self, step: Count) -> Count:
        return -(-step // self.every)

    def step_of(self, slot: Count) -> Count:
        return slot * self.every

    def spacing(self, step: Count) -> Count | int:
        return self.every


@registered
@dataclass(frozen=True)
class Logarithmic(Recording):
    """Every step up to 32, and from there on 16 for each doubling."""

    @staticmethod
    def _doublings(step: Count) -> Count:
        xp = namespace(step)
        bits = xp.frexp(xp.asarray(step, float))[1].astype(xp.asarray(step).dtype)
        return xp.maximum(bits - _PER_DOUBLING.bit_length(), 0)

    def slot(self, step: Count) -> Count:
        return _PER_DOUBLING * self._doublings(step) - (-step // self.spacing(step))

    def step_of(self, slot: Count) -> Count:
        doublings = np.maximum(slot // _PER_DOUBLING - 1, 0)
        return (slot - _PER_DOUBLING * doublings) << doublings

    def spacing(self, step: Count) -> Count | int:
        return 1 << self._doublings(step)


class SingleRecord(NamedTuple):
    """What the loop needs of a `Recording` between two records, of which the later is at `due_step`."""

    steps: Array
    due_step: Array

    def slot(self, step: Array) -> Array:
        return jnp.zeros((), step.dtype)

    def is_due(self, step: Array) -> Array:
        return step == self.due_step


def next_chunk(planned: int, taken: int, seconds: float) -> int:
    """The steps for the next chunk, after one that was `planned` and took so many steps in so much time.

    Between chunks Python sees Ctrl-C, and can report progress.
    """
    return max(1, int(min(_CHUNK_SECONDS * taken / seconds, _MOST_GROWTH * planned)))
