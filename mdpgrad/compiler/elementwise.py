"""StableHLO's elementwise operations on registers, with XLA's results where LLVM's are undefined."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mdpgrad.compiler import elementary
from mdpgrad.compiler.emitter import Register, call_intrinsic, select
from mdpgrad.compiler.graph import BOOL

type _Function = Callable[..., Register]


def _apply_arithmetic(symbol: str, x: Register, y: Register) -> Register:
    if x.dtype == BOOL:
        return x | y if symbol == "+" else x & y
    return x.emitter.apply(symbol, x, y, " contract" if x.dtype.kind == "f" else "")


def _divide(x: Register, y: Register) -> Register:
    """For integers, x/0 has all bits set, and the lowest integer divided by -1 is itself."""
    if x.dtype.kind == "f":
        return x / y
    if x.dtype.kind == "u":
        return select(y.equals(0), -1, x / select(y.equals(0), 1, y))
    return select(y.equals(0), -1, select(y.equals(-1), -x, x / select(y.equals(0) | y.equals(-1), 1, y)))


def _compute_remainder(x: Register, y: Register) -> Register:
    """For integers, x % 0 is x."""
    if x.dtype.kind == "f":
        return _apply_in_float64(elementary.compute_remainder, x, y)
    is_trivial = y.equals(0) | y.equals(-1) if x.dtype.kind == "i" else y.equals(0)
    return select(y.equals(0), x, x % select(is_trivial, 1, y))


def _choose_extreme(direction: str, x: Register, y: Register) -> Register:
    """The result is NaN if either operand is."""
    is_first = x.emitter.apply(direction, x, y)
    return select(is_first | x.differs(x) if x.dtype.kind == "f" else is_first, x, y)


def _shift(symbol: str, kind: str, x: Register, count: Register) -> Register:
    """A shift by the bit width or more leaves only zeros, or copies of the sign bit."""
    width, bits = 8 * x.dtype.itemsize, x.bitcast(f"{kind}{x.dtype.itemsize}")
    is_valid = count.bitcast(f"u{x.dtype.itemsize}") < width
    shifted = x.emitter.apply(symbol, bits, select(is_valid, count.bitcast(bits.dtype), width - 1))
    return (shifted if kind == "i" else select(is_valid, shifted, 0)).bitcast(x.dtype)


def _compute_sign(x: Register) -> Register:
    return select(x > 0, 1, select(x < 0, -1, x))


def _compare(x: Register, y: Register, direction: str, is_total_order: bool = False) -> Register:
    def to_ordered_integer(number: Register) -> Register:
        bits = number.bitcast(f"i{number.dtype.itemsize}")
        return select(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)

    return x.emitter.apply(direction, *(map(to_ordered_integer, (x, y)) if is_total_order else (x, y)))


def convert_register(x: Register, dtype: np.dtype) -> Register:
    """Floats saturate at the limits of an integer dtype, and NaN gives 0."""
    is_signed, is_wider = x.dtype.kind == "i", dtype.itemsize > x.dtype.itemsize or x.dtype == BOOL
    if dtype == BOOL:
        return x.differs(0)
    if x.dtype.kind != "f":
        integer_cast = "trunc" if not is_wider else "sext" if is_signed else "zext"
        return x.cast(integer_cast if dtype.kind != "f" else "sitofp" if is_signed else "uitofp", dtype)
    if dtype.kind == "f":
        return x.cast("fpext" if is_wider else "fptrunc", dtype)
    return x.emitter.call(f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat", [x], dtype, x.is_vector)


def _reduce_precision(x: Register, exponent_bits: int, mantissa_bits: int) -> Register:
    """Round to nearest even. An exponent outside the range gives 0 or infinity."""
    info, bits = np.finfo(x.dtype), x.bitcast(f"u{x.dtype.itemsize}")
    if (dropped := info.nmant - mantissa_bits) > 0:
        bits = (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) & -(2**dropped)
    result = bits.bitcast(x.dtype)
    if exponent_bits < info.nexp:
        bias = 2 ** (exponent_bits - 1) - 1
        magnitude = select(
            abs(result) < 2.0 ** (1 - bias), 0, select(abs(result) < 2.0 ** (bias + 1), result, math.inf)
        )
        result = call_intrinsic("copysign", magnitude, x)
    return select(x.differs(x), x, result)


def _apply_in_float64(function: _Function, *operands: Register) -> Register:
    results = function(*operands[0].emitter.unify(*(convert_register(x, np.dtype(float)) for x in operands)))
    return convert_register(results, operands[0].dtype)


_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "fma": "fma"}
_INTRINSICS |= {"round_nearest_even": "roundeven", "round_nearest_afz": "round"}
ELEMENTARY_FUNCTIONS: dict[str, _Function] = {
    "exponential": elementary.compute_exp,
    "exponential_minus_one": elementary.compute_expm1,
    "log": elementary.compute_log,
    "log_plus_one": elementary.compute_log1p,
    "power": elementary.compute_power,
    "cbrt": elementary.compute_cbrt,
    "tanh": elementary.compute_tanh,
    "sine": elementary.compute_sine,
    "cosine": elementary.compute_cosine,
    "tan": elementary.compute_tan,
    "atan2": elementary.compute_atan2,
}
#: For each operation, NumPy's kinds of the dtypes that its last operand may have, and its function.
_FUNCTIONS: dict[str, tuple[str, _Function]] = {
    "add": ("fiub", functools.partial(_apply_arithmetic, "+")),
    "subtract": ("fiu", functools.partial(_apply_arithmetic, "-")),
    "multiply": ("fiub", functools.partial(_apply_arithmetic, "*")),
    "divide": ("fiu", _divide),
    "remainder": ("fiu", _compute_remainder),
    "negate": ("fiu", lambda x: -x),
    "abs": ("fi", abs),
    "sign": ("fi", _compute_sign),
    "maximum": ("fiub", functools.partial(_choose_extreme, "GT")),
    "minimum": ("fiub", functools.partial(_choose_extreme, "LT")),
    "clamp": ("fiu", lambda low, x, high: _choose_extreme("LT", _choose_extreme("GT", x, low), high)),
    "and": ("iub", lambda x, y: x & y),
    "or": ("iub", lambda x, y: x | y),
    "xor": ("iub", lambda x, y: x ^ y),
    "not": ("iub", lambda x: ~x),
    "shift_left": ("iu", functools.partial(_shift, "<<", "u")),
    "shift_right_logical": ("iu", functools.partial(_shift, ">>", "u")),
    "shift_right_arithmetic": ("iu", functools.partial(_shift, ">>", "i")),
    "popcnt": ("iu", functools.partial(call_intrinsic, "ctpop")),
    "count_leading_zeros": ("iu", lambda x: x.emitter.call("llvm.ctlz", [x, "i1 0"], x.dtype, x.is_vector)),
    "compare": ("fiub", _compare),
    "select": ("fiub", select),
    "convert": ("fiub", convert_register),
    "bitcast_convert": ("fiu", Register.bitcast),
    "reduce_precision": ("f", _reduce_precision),
    "is_finite": ("f", lambda x: abs(x) < math.inf),
    "rsqrt": ("f", lambda x: 1 / call_intrinsic("sqrt", x)),
    **{name: ("f", functools.partial(call_intrinsic, intrinsic)) for name, intrinsic in _INTRINSICS.items()},
    **{name: ("f", functools.partial(_apply_in_float64, function)) for name, function in ELEMENTARY_FUNCTIONS.items()},
}
OPERAND_KINDS = {name: kinds for name, (kinds, _) in _FUNCTIONS.items()}


def apply_elementwise(name: str, operands: list[Register], dtype: np.dtype, attributes: dict[str, Any]) -> Register:
    """Return one element of the operation `name`, whose result has `dtype`."""
    if name in ("convert", "bitcast_convert"):
        return _FUNCTIONS[name][1](*operands, dtype)
    return _FUNCTIONS[name][1](*operands, **attributes)
