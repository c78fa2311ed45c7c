"""Validation that raises on concrete values and turns into NaN on traced ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mdpgrad.backend.errors import InputError
from mdpgrad.backend.tracing import is_traced, namespace
from mdpgrad.backend.types import AnyArray, Numbers, PyTree
from mdpgrad.model.labels import PAIR, UNNAMED, Labels

#: The most by which a distribution may miss 1 if it is then renormalised, and if it is used as given.
_MOST_RENORMALISED, _MOST_AS_GIVEN = 0.02, 1e-4
SEVERAL = "; to sweep over several values, use mg.vary"


def _is_several(value: object) -> bool:
    return isinstance(value, list | tuple | range | dict) or bool(getattr(value, "ndim", 0))


def _is_real(array: AnyArray) -> bool:
    return getattr(array.dtype, "kind", "key") in "biuf"


def as_array(name: str, value: Numbers) -> Any:
    """A NumPy array of real numbers, or a JAX one if `value` is traced."""
    try:
        array = value if isinstance(value, jax.core.Tracer) else namespace(value).asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not _is_real(array):
        raise InputError(f"{name} must hold real numbers, got {value!r:.80}{SEVERAL * _is_several(value)}")
    return array


def as_operand(name: str, value: Numbers) -> Any:
    """As `as_array`, for an argument that goes straight to compiled code: a JAX array stays on its device."""
    return value if isinstance(value, jax.Array) and _is_real(value) else as_array(name, value)


def as_shaped(name: str, value: Numbers, shape: tuple[int, ...], axes: Sequence[str] = PAIR) -> Any:
    return require_shape(name, as_array(name, value), shape, axes)


def require_shape(name: str, array: AnyArray, shape: tuple[int, ...], axes: Sequence[str] = PAIR) -> Any:
    if array.shape == shape:
        return array
    if not shape:
        raise InputError(f"{name} must be a single number, got shape {array.shape}{SEVERAL}")
    hint = f"; it fits [{axes[1]}, {axes[0]}], so transpose it" if array.shape == shape[::-1] else ""
    layout = ", ".join(axes[: len(shape)])
    raise InputError(f"{name} must have shape {shape}, [{layout}], got {array.shape}{hint}")


def as_count(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise InputError(
            f"{name} must be an integer of at least {minimum}, got {value!r:.80}{SEVERAL * _is_several(value)}"
        )
    return int(value)


def _are_flags(value: Any, length: int) -> bool:
    """Whether it is meant as one flag for each state, and not as a list of states."""
    if is_traced(value) or getattr(value, "ndim", 1) > 1 or getattr(value, "dtype", None) == np.bool_:
        return True
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple) or not items:
        return isinstance(items, bool)
    if any(isinstance(item, bool | np.bool_) for item in items):
        return True
    return all(item in (0, 1) for item in items) and (len(items) == length or len(set(map(int, items))) < len(items))


def is_concrete_and_not_finite(tree: PyTree) -> bool:
    """Whether a bare call has to raise. This waits for the result, and is part of every such call."""
    for leaf in jax.tree.leaves(tree):
        if not isinstance(leaf, jax.core.Tracer):
            array = np.asarray(leaf)
            if not (np.count_nonzero(np.isfinite(array)) == array.size if array.ndim else math.isfinite(array)):
                return True
    return False


def rounding_allowance(entries: ArrayLike, limit: float = _MOST_RENORMALISED) -> Any:
    """How far from 1 a sum of this many probabilities can be after printing each to six decimals.

    Past `limit` the printing has destroyed the distribution, and a mistake is the likelier cause.
    """
    if isinstance(entries, int):  # a Python number takes any dtype
        return min(5e-7 * entries + 1e-6, limit)
    return namespace(entries).minimum(5e-7 * entries + 1e-6, limit)


class Checks:
    """Collects conditions. A concrete one that fails raises; traced ones are kept for `poison`."""

    def __init__(self, labels: Labels = UNNAMED) -> None:
        self.labels, self.place = labels, labels.place
        self._traced: list[jax.Array] = []

    @property
    def are_pending(self) -> bool:
        return bool(self._traced)

    def require(self, holds: Any, explain: Callable[[tuple[int, ...]], str]) -> None:
        """`explain` gets the index of the first entry of `holds` that is false."""
        if is_traced(holds):
            self._traced.append(holds.all())
        elif not holds.all():
            first = np.unravel_index(np.argmin(holds), np.shape(holds))
            raise InputError(explain(tuple(map(int, first))))

    def entries(self, name: str, values: Any, holds: Any, rule: str, axes: Sequence[str] = PAIR) -> None:
        def explain(index: tuple[int, ...]) -> str:
            where = f" at {self.place(index, axes)}" if index else ""
            return f"{name} is {values[index]}{where}; {rule}"

        self.require(holds, explain)

    def flags(self, name: str, value: Numbers, shape: tuple[int, ...]) -> Any:
        array = as_shaped(name, value, shape)
        if array.dtype != bool:
            self.entries(name, array, (array == 0) | (array == 1), "it must be True or False")
        return array.astype(bool)

    def mask_and_terminal(self, mask: Numbers, terminal: Numbers, shape: tuple[int, ...]) -> tuple[Any, Any]:
        """As flags. `terminal` may also list states."""
        mask, terminal = (self.labels.ordered(flags, shape, False) for flags in (mask, terminal))
        mask = np.ones(shape, bool) if mask is None else self.flags("mask", mask, shape)
        if terminal is None:
            return mask, np.zeros(shape[0], bool)
        if _are_flags(terminal, shape[0]):
            return mask, self.flags("terminal", terminal, shape[:1])
        names = terminal if np.iterable(terminal) and not isinstance(terminal, str) else [terminal]
        counts = np.bincount(self.labels.positions("terminal", names, "state", shape[0]), minlength=shape[0])
        self.require(counts < 2, lambda at: f"terminal lists {self.place(at)} twice; give flags, or each state once")
        return mask, counts > 0

    def start(self, value: Numbers, n_states: int, dtype: np.dtype, as_given: bool = False) -> Any:
        """A distribution, which may be a dict from states to their probabilities."""
        return self.distribution("start", self.labels.ordered(value, (n_states,), 0), n_states, dtype, as_given)

    def discount(self, value: Numbers, dtype: np.dtype) -> Any:
        if np.size(value := as_array("gamma", value)) > 1:
            raise InputError(
                f"gamma must be a single number, got shape {value.shape}{SEVERAL}. For a discount that differs by "
                "state, pass the largest, scale each row of P by its share of that, and put the rest in ending"
            )
        given = as_shaped("gamma", value, ())
        gamma = given.astype(dtype)
        self.entries("gamma", given, (gamma != 1) | (given == 1), f"in {dtype} that rounds to 1")
        self.entries("gamma", gamma, (gamma >= 0) & (gamma <= 1), "it must be between 0 and 1")
        return gamma

    def weight(self, name: str, value: Numbers, dtype: np.dtype) -> Any:
        if type(value) in (int, float) and 0 <= value < 1e38:  # the full check costs as much as a small solve
            return np.asarray(value, dtype)
        weight = as_shaped(name, value, ()).astype(dtype)
        self.entries(name, weight, (weight >= 0) & (weight < np.inf), "it must be finite and at least 0")
        return weight

    def distribution(self, name: str, value: Numbers, n_states: int, dtype: np.dtype, as_given: bool = False) -> Any:
        weights = as_shaped(name, value, (n_states,)).astype(dtype)
        self.entries(name, weights, weights >= 0, "a probability must be a number of at least 0")
        mass = weights.sum()
        limit = _MOST_AS_GIVEN if as_given else _MOST_RENORMALISED
        close = abs(mass - 1) <= rounding_allowance((weights > 0).sum().astype(mass.dtype), limit)
        self.require(close, lambda _: f"{name} sums to {mass:.9g}; a distribution over states sums to 1")
        return weights

    def poison[T](self, tree: T) -> T:
        """`tree`, with NaN for its floats if a traced condition failed. It multiplies, so derivatives are NaN too."""
        if not self._traced:
            return tree
        factor = jnp.where(jnp.stack(self._traced).all(), 1, jnp.nan)
        return jax.tree.map(lambda x: x * factor.astype(x.dtype) if x.dtype.kind not in "biu" else x, tree)
