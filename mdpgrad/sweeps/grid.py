"""Expanding a sweep's arguments into a grid of runs, without an object for each run."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.memory import require_memory
from mdpgrad.backend.tracing import is_traced
from mdpgrad.backend.types import Numbers, PyTree
from mdpgrad.driver.settings import checked_seed, checked_step_size
from mdpgrad.driver.vary import Label, Vary, labelled
from mdpgrad.model.checks import Checks, as_array

MEMORY_ADVICE = "raise record_every, or split the grid into several sweeps and save each one"
_LEAST_BYTES_PER_RUN = 80
#: The arguments that can be one number for each run, in the order of their dimensions, and their checks.
NUMBERS: dict[str, Callable[[Numbers, np.dtype], object]] = {
    "seed": lambda value, _: checked_seed(value),
    "gamma": lambda value, dtype: Checks().discount(value, dtype),
    "barrier": lambda value, dtype: Checks().weight("barrier", value, dtype),
    "entropy": lambda value, dtype: Checks().weight("entropy", value, dtype),
    "step_size": lambda value, dtype: checked_step_size(Checks(), value, dtype),
}
#: The arguments that may be a dict, and the dimension that it gives.
_NAMED = {"mdp": "model", "method": "algorithm"}


class Varied(NamedTuple):
    """An argument's values, flat and in C order over its own dimensions. A constant has no dimension."""

    dims: tuple[str, ...]
    values: list | np.ndarray


@contextlib.contextmanager
def naming(point: Mapping[str, Label]) -> Iterator[None]:
    """Errors say at which point of the grid they arose."""
    place = ", ".join(f"{dim}={np.asarray(label).item()!r}" for dim, label in point.items())
    try:
        yield
    except Exception as error:
        if point and isinstance(error, InputError):
            raise InputError(f"at {place}: {error}") from error.__cause__
        if point:
            error.add_note(f"This is at {place}.")
        raise


class Grid:
    """The product of all arguments' dimensions. Its runs are numbered in C order."""

    def __init__(self, **arguments: PyTree) -> None:
        given = {name: _in_full(name, value) for name, value in arguments.items()}
        self.labels: dict[str, list | np.ndarray] = {}
        dims = {name: self._add_dimensions(name, value) for name, value in given.items()}
        self.shape = tuple(map(len, self.labels.values()))
        self.size = math.prod(self.shape)
        require_memory(_LEAST_BYTES_PER_RUN * self.size, "the results", MEMORY_ADVICE)
        self.arguments = {name: Varied(dims[name], self._values(name, given[name], dims[name])) for name in given}
        #: The arguments that are numbers throughout, which are looked up for many runs at once.
        self.numbers = {name: x.values for name, x in self.arguments.items() if isinstance(x.values, np.ndarray)}
        self.check_numbers(np.dtype(float))
        for name in self.labels.keys() & self.numbers.keys():
            if name not in dims[name]:
                raise InputError(f"a dimension is called {name}, so pass the same labels as {name}=, or rename it")
        #: The dimensions along which more than `numbers` vary.
        self.setting_dims = [
            x for x in self.labels if any(x in dims[name] for name in dims.keys() - self.numbers.keys())
        ]

    def _add_dimensions(self, name: str, value: PyTree) -> tuple[str, ...]:
        own: list = [(name, value)] if name in NUMBERS and isinstance(value, np.ndarray) and value.ndim else []
        for dim, labels in (own := list(value.all_dimensions()) if isinstance(value, Vary) else own):
            known = self.labels.setdefault(dim, labels)
            if known is not labels and set(known) != set(labels):
                first, second = (np.asarray(x).tolist() for x in (known, labels))
                raise InputError(
                    f"the dimension {dim} has the labels {first!r:.200}, but {name} gives it {second!r:.200}"
                )
        return tuple(dim for dim in self.labels if dim in dict(own))

    def _values(self, name: str, value: PyTree, dims: tuple[str, ...]) -> list | np.ndarray:
        if name in NUMBERS and isinstance(value, np.ndarray):
            return np.asarray(self.labels[name], value.dtype) if dims else value.ravel()
        values = [] if isinstance(value, Vary) else [value]
        for labels in itertools.product(*(np.asarray(self.labels[dim]).tolist() for dim in dims)) if dims else ():
            with naming(point := dict(zip(dims, labels, strict=True))):
                values.append(value.at(point))
                if name in NUMBERS and not _is_other(name, values[-1]):
                    NUMBERS[name](values[-1], np.dtype(float))
        if is_traced(values):
            raise InputError(_TRACED)
        is_numeric = name in NUMBERS and not any(_is_other(name, x) for x in values)
        return np.array(values, np.int64 if name == "seed" else float) if is_numeric else values

    def check_numbers(self, dtype: np.dtype) -> None:
        """The dtype matters: a discount can round to 1, and a step to 0, in single precision."""
        for name, values in self.numbers.items():
            for extreme in {values.min(), values.max()}:
                NUMBERS[name](extreme, dtype)

    def position(self, dims: Iterable[str], runs: np.ndarray | np.integer) -> np.ndarray | np.integer:
        """The number of each run's point in the grid of only these dimensions."""
        flat = runs * 0
        for axis in map(list(self.labels).index, dims):
            flat = flat * self.shape[axis] + runs // math.prod(self.shape[axis + 1 :]) % self.shape[axis]
        return flat

    def at(self, name: str, runs: np.ndarray | np.integer) -> PyTree:
        """An argument's value in one run or, for one of `numbers`, in many."""
        dims, values = self.arguments[name]
        return values[self.position(dims, runs)]

    def setting_of(self, run: np.integer) -> dict[str, Label]:
        return {dim: self.labels[dim][self.position([dim], run)] for dim in self.setting_dims}

    def runs_of_each_setting(self) -> np.ndarray:
        """`[settings, runs]`, where the runs of a setting differ only in `numbers`."""
        axes = [list(self.labels).index(dim) for dim in self.setting_dims]
        runs = np.moveaxis(np.arange(self.size).reshape(self.shape), axes, range(len(axes)))
        return runs.reshape(math.prod(runs.shape[: len(axes)]), -1)


_TRACED = "sweep cannot run under jit, vmap or grad; use optimize there"


def _is_other(name: str, value: object) -> bool:
    """Whether it is a valid value of one of `NUMBERS`, but no number: a schedule, or None for the default."""
    return name in ("gamma", "step_size") if value is None else callable(value) and name not in ("seed", "gamma")


def _in_full(name: str, value: PyTree) -> PyTree:
    """Dicts and sequences are short for `vary`. Plain numbers become an array, since there may be millions."""
    if name in _NAMED and isinstance(value, Mapping):
        return Vary(None, {_NAMED[name]: labelled(name, value)}, {})
    if name not in NUMBERS or isinstance(value, Vary) or _is_other(name, value):
        return value
    if isinstance(value, range):
        require_memory(_LEAST_BYTES_PER_RUN * len(value), "the results", MEMORY_ADVICE)
        value = np.arange(value.start, value.stop, value.step)
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping) and not hasattr(value, "shape"):
        value = list(value)
        if any(_is_other(name, x) for x in value):
            return Vary(None, {name: labelled(name, value)}, {})
    if is_traced(values := as_array(name, value)):
        raise InputError(_TRACED)
    if values.ndim > 1 or not values.size:
        raise InputError(f"{name} must be a number or a non-empty sequence of numbers, got shape {values.shape}")
    distinct, counts = np.unique(values, return_counts=True)
    NUMBERS[name](distinct[-1], np.dtype(float))
    if counts.max() > 1:
        raise InputError(f"{name} lists {distinct[counts.argmax()]} more than once")
    return values.astype(np.int64 if name == "seed" else float)
