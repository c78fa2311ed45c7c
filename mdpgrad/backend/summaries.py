"""Results as a few lines of text, for a notebook."""

import dataclasses
from collections.abc import Mapping
from typing import TypeGuard

import jax
import numpy as np

from mdpgrad.backend.types import AnyArray, PyTree

#: An array with more entries is shown by its shape.
_SHOWN_ENTRIES = 4


def has_numbers(x: object) -> TypeGuard[AnyArray]:
    """JAX also fills results with tracers, with shapes alone, and with whatever `tree.map` gives."""
    return isinstance(x, np.ndarray | np.generic | jax.Array) and not isinstance(x, jax.core.Tracer)


def brief(x: PyTree) -> str:
    """A few numbers themselves, and otherwise what there is of them."""
    if isinstance(x, str):
        return x
    if not hasattr(x, "shape"):
        leaves = jax.tree.leaves(x)
        return f"{type(x).__name__} of {len(leaves)} arrays" if any(map(np.ndim, leaves)) else f"{x!r:.60}"
    if has_numbers(x) and x.size <= _SHOWN_ENTRIES:
        text = np.array2string(np.asarray(x), separator=", ", formatter={"float_kind": "{:.6g}".format})
        return " ".join(text.split())
    return f"{x.dtype}{list(x.shape)}"


def summary(result: PyTree, fields: Mapping[str, PyTree] | None = None) -> str:
    """A line for each public field of a dataclass or a named tuple, or for each of `fields`."""
    if fields is None:
        fields = vars(result) if dataclasses.is_dataclass(result) else result._asdict()
    lines = (f"  {name}: {brief(x)}" for name, x in fields.items() if not name.startswith("_"))
    return "\n".join([type(result).__name__, *lines])
