"""The user's own words for a model: names of states and actions, and whether rewards are costs."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdpgrad.backend.errors import InputError

Name = str | int | float | tuple
#: As a constructor takes them: None stands for the numbers from 0.
Names = Iterable[Name] | None
PAIR = ("state", "action")
TRANSITION = (*PAIR, "next state")


def as_name(value: Any) -> Name | None:
    """None if it cannot be one. Files give a tuple back as a list."""
    if isinstance(value, tuple | list):
        parts = tuple(map(as_name, value))
        return None if None in parts else parts
    value = value.item() if hasattr(value, "item") and not getattr(value, "ndim", 0) else value
    return value if type(value) in (str, int, float, bool) else None


def _checked(argument: str, names: Names, count: int) -> tuple[Name, ...] | None:
    if names is None:
        return None
    given: tuple[Any, ...] = tuple(names.tolist() if hasattr(names, "tolist") else names)
    if not set(map(type, given)) <= {str, int, float}:
        given = tuple(map(as_name, given))
    if len(given) != count or None in given:
        raise InputError(f"{argument} must be {count} names, each a string, a number or a tuple of those")
    if len(set(given)) != count:
        raise InputError(f"{argument} has the name {Counter(given).most_common(1)[0][0]!r} more than once")
    return None if given == tuple(range(count)) else given


@dataclass(frozen=True)
class Labels:
    """None stands for the numbers from 0."""

    states: tuple[Name, ...] | None = None
    actions: tuple[Name, ...] | None = None
    minimize: bool = False

    @classmethod
    def of(cls, shape: Sequence[int], states: Names, actions: Names, minimize: bool) -> "Labels":
        return cls(_checked("states", states, shape[0]), _checked("actions", actions, shape[1]), bool(minimize))

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.states, self.actions, self.minimize))

    def __hash__(self) -> int:
        return self._hash  # `jit` asks at every call

    def __reduce__(self) -> tuple:
        return Labels, (self.states, self.actions, self.minimize)  # string hashes differ between processes

    def along(self, axis: str, length: int) -> Sequence[Name]:
        names = {"state": self.states, "next state": self.states, "action": self.actions}.get(axis)
        return range(length) if names is None else names[:length]

    def positions(self, argument: str, names: Iterable[Any], axis: str, length: int) -> np.ndarray:
        """A name may also be given as its text, as on the command line."""
        own = self.along(axis, length)
        known: dict[Any, int] = {str(name): i for i, name in enumerate(own)} | {name: i for i, name in enumerate(own)}
        wanted = [as_name(name) for name in names]
        if unknown := [name for name in wanted if name not in known and str(name) not in known]:
            raise InputError(f"{argument} names the {axis} {unknown[0]!r}, which the model does not have")
        return np.array([known.get(name, known.get(str(name))) for name in wanted], int)

    def ordered(self, value: Any, shape: Sequence[int], missing: float) -> Any:
        """A dict, or a pandas object that is labelled with these names, as an array in their order. Else `value`."""
        if isinstance(value, Mapping):
            axes, entries = [list(value)], np.array(list(value.values()))
        elif hasattr(value, "iloc") and type(value.index).__name__ != "RangeIndex" and value.values.dtype != object:
            axes, entries = value.axes, value.values
        else:
            return value
        try:
            places = [self.positions("a dict", *each) for each in zip(axes, PAIR, shape, strict=False)]
        except InputError:
            if isinstance(value, Mapping):
                raise
            return value
        array = np.full(shape[: len(axes)], missing, np.result_type(entries, missing))
        array[np.ix_(*places)] = entries
        return array

    def coordinate(self, axis: str, length: int) -> np.ndarray:
        """For a Dataset, whose files can hold a tuple only as text."""
        return np.array([str(name) if isinstance(name, tuple) else name for name in self.along(axis, length)])

    def place(self, index: Sequence[int], axes: Sequence[str] = TRANSITION) -> str:
        """Such as "state 'idle', action 2"."""
        pairs = zip(axes, index, strict=False)
        return ", ".join(f"{axis} {self.along(axis, position + 1)[position]!r}" for axis, position in pairs)


UNNAMED = Labels()
