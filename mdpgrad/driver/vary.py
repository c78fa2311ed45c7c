"""`vary`: an argument of `sweep` that takes a value at each point of a grid."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.types import PyTree

Label = str | int | float


@dataclasses.dataclass(frozen=True)
class Vary:
    """What `vary` returns. The function is called when a sweep starts."""

    function: Callable[..., PyTree] | None
    #: For each dimension, its labels and their values.
    dimensions: dict[str, dict[Label, PyTree]]
    fixed: dict[str, PyTree]

    def __repr__(self) -> str:
        return f"<mg.vary, a whole argument of sweep or vary, over {', '.join(dict(self.all_dimensions()))}>"

    def all_dimensions(self) -> Iterator[tuple[str, list[Label]]]:
        """With those of any values that vary themselves."""
        yield from ((name, list(values)) for name, values in self.dimensions.items())
        for value in (*(x for values in self.dimensions.values() for x in values.values()), *self.fixed.values()):
            yield from value.all_dimensions() if isinstance(value, Vary) else ()

    def at(self, point: Mapping[str, Label]) -> PyTree:
        given = {name: values[point[name]] for name, values in self.dimensions.items()} | self.fixed
        given = {name: value.at(point) if isinstance(value, Vary) else value for name, value in given.items()}
        return self.function(**given) if self.function is not None else given.popitem()[1]


def vary(function: Callable[..., PyTree] | None = None, /, **dimensions: PyTree) -> Vary:
    """`function(**values)` at each point of a grid, as any argument of `sweep` but `steps` and the records.

    Each keyword becomes a dimension of the results, and dimensions of one name are one dimension.

    Args:
        function: makes the argument. With none and one dimension, the value itself is the argument.
        dimensions: each is a sequence of labels, which are the values too, or a dict from labels to values.
            A number, a string, a function or an array of several axes is passed on as it is.

    Examples:
        >>> import mdpgrad as mg
        >>> chains, ppo = mg.vary(mg.envs.chain, H=[2, 3]), mg.vary(mg.methods.PPO, clip=[0.1, 0.2])
        >>> mg.sweep(chains, method=ppo, steps=5).gap.dims
        ('H', 'clip', 'step')
    """
    grid = {name: labelled(name, values) for name, values in dimensions.items() if _is_dimension(values)}
    if function is not None and not callable(function):
        raise InputError(
            f"vary takes a function and named dimensions, as in vary(clip=[0.1, 0.2]); got {function!r:.80}"
        )
    is_nested = function is not None and any(isinstance(value, Vary) for value in dimensions.values())
    if not (grid or is_nested) or (function is None and len(dimensions) > 1):
        raise InputError("vary needs a function and at least one sequence or dict, or else just one sequence or dict")
    return Vary(function, grid, {name: value for name, value in dimensions.items() if name not in grid})


def _is_dimension(values: object) -> bool:
    return (
        isinstance(values, Iterable)
        and not isinstance(values, str | bytes)
        and getattr(values, "ndim", 1) == 1
        and not hasattr(values, "_fields")
    )


def labelled(name: str, values: Iterable) -> dict[Label, PyTree]:
    """Labels that NetCDF cannot hold together become text."""
    entries = (
        list(values.items())
        if isinstance(values, Mapping)
        else [(x, x) for x in (values.tolist() if hasattr(values, "tolist") else values)]
    )
    keys = [key.item() if getattr(key, "shape", None) == () else key for key, _ in entries]
    if not keys:
        raise InputError(f"{name} is an empty {'dict' if isinstance(values, Mapping) else 'sequence'}")
    is_plain = any(all(isinstance(key, kind) for key in keys) for kind in (int | float, str))
    labels = (
        keys if is_plain and np.array(keys).dtype != object else [str(getattr(key, "__name__", key)) for key in keys]
    )
    if any(x != x or "\0" in str(x) or str(x) != str(x).encode(errors="replace").decode() for x in labels):
        raise InputError(f"the labels of {name} must be numbers or valid text, got {keys!r:.200}")
    if len(set(labels)) < len(labels):
        twice = Counter(labels).most_common(1)[0][0]
        raise InputError(
            f"{name} lists {twice!r:.80} more than once; labels must be distinct as text, and a dict can give any"
        )
    return dict(zip(labels, (value for _, value in entries), strict=True))
