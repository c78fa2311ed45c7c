"""Elementary functions of float64 registers, within 2 ULPs and without branches or library calls.

A pair (high, low) stands for the unevaluated sum high + low, which has about twice the precision of a float64.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from mdpgrad.compiler.emitter import Index, Operand, Register, call_intrinsic, is_true_in_any_lane, select
from mdpgrad.compiler.memory import create_constant_buffer

type Pair = tuple[Register, Register]

#: The high part has 32 significant bits, so its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42feep-1"), 1.9082149292705877e-10
_HALF_PI_HIGH, _HALF_PI_LOW = math.pi / 2, 6.123233995736766e-17
#: Adding it rounds a small number to an integer, which is then in the low bits of the sum.
_ROUNDING_SHIFT = 1.5 * 2.0**52
_SMALLEST_NORMAL = 2.0**-1022


def _fma(x: Operand, y: Operand, z: Operand) -> Register:
    return call_intrinsic("fma", x, y, z)


def _evaluate_polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """Return Σ coefficients[k] xᵏ by Estrin's scheme, whose operations do not all wait for one another."""
    terms: list[Operand] = list(coefficients)
    while len(terms) > 2:
        terms = [
            *(_fma(x, odd, even) for even, odd in zip(terms[::2], terms[1::2], strict=False)),
            *terms[-1:] * (len(terms) % 2),
        ]
        x *= x
    return _fma(x, terms[1], terms[0])


def _add_exactly(x: Register, y: Operand) -> Pair:
    high = x + y
    rounded_y = high - x
    return high, (x - (high - rounded_y)) + (y - rounded_y)


def _multiply_exactly(x: Register, y: Operand) -> Pair:
    return (high := x * y), _fma(x, y, -high)


def _divide_pairs(numerator: Pair, denominator: Pair) -> Pair:
    high = numerator[0] / denominator[0]
    remainder = _fma(-high, denominator[0], numerator[0]) + _fma(-high, denominator[1], numerator[1])
    return high, remainder / denominator[0]


def _clamp(x: Register, low: float, high: float) -> Register:
    """NaN stays NaN."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def _reduce_exponent(x: Register) -> tuple[Register, Register, Register]:
    """Return (n, r, tail) with eˣ = 2ⁿ (1 + r + tail) and |r| ≤ ln(2)/2. The tail omits the rounding of r."""
    n = _fma(x, 1 / math.log(2), _ROUNDING_SHIFT) - _ROUNDING_SHIFT
    r = _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x))
    return n, r, r * r * _evaluate_polynomial(r, [1 / math.factorial(k) for k in range(2, 14)])


def _compute_power_of_two(n: Register) -> Register:
    return ((n + (_ROUNDING_SHIFT + 1023)).bitcast(np.int64) << 52).bitcast(float)


def _scale_by_power_of_two(x: Register, n: Register) -> Register:
    """Return x 2ⁿ. Two factors reach the subnormal numbers and the largest ones."""
    half = _fma(n, 0.5, _ROUNDING_SHIFT) - _ROUNDING_SHIFT
    return x * _compute_power_of_two(half) * _compute_power_of_two(n - half)


def compute_exp(x: Register, low: Register | None = None) -> Register:
    """Return exp(x + low), for a `low` that is below the rounding of x."""
    n, r, tail = _reduce_exponent(_clamp(x, -746, 710))
    return _scale_by_power_of_two(1 + (r + (tail if low is None else _fma(low, 1 + r + tail, tail))), n)


def _compute_expm1_pair(x: Register) -> Pair:
    """Return eˣ - 1 = (2ⁿ - 1) + 2ⁿ r + 2ⁿ tail, for |x| ≤ 40."""
    n, r, tail = _reduce_exponent(x)
    rounding_of_r = _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x) - r)
    scale = _compute_power_of_two(n)
    offset, offset_low = _add_exactly(scale, -1.0)
    high, low = _add_exactly(offset, scale * r)
    return _add_exactly(high, _fma(scale, tail + rounding_of_r, low + offset_low))


def compute_expm1(x: Register) -> Register:
    result = select(x > 40, compute_exp(x), _compute_expm1_pair(_clamp(x, -40, 40))[0])
    return select(x.equals(0), x, result)


def compute_tanh(x: Register) -> Register:
    """Return m/(m + 2) for m = exp(2|x|) - 1, with the sign of x."""
    high, low = _compute_expm1_pair(_clamp(2 * abs(x), 0, 40))
    denominator, denominator_low = _add_exactly(high, 2.0)
    quotient, quotient_low = _divide_pairs((high, low), (denominator, denominator_low + low))
    return select(abs(x) < 2.0**-28, x, call_intrinsic("copysign", quotient + quotient_low, x))


def _split_exponent(x: Register) -> Pair:
    """Return (e, f) with x = 2ᵉ (1 + f) and √½ ≤ 1 + f < √2, for finite x above 0."""
    is_subnormal = x < _SMALLEST_NORMAL
    bits = select(is_subnormal, x * 2.0**54, x).bitcast(np.uint64)
    biased = (bits + (0x3FF0000000000000 - 0x3FE6A09E667F3BCD)) >> 52
    exponent = (biased | 0x4330000000000000).bitcast(float) - select(is_subnormal, 2.0**52 + 1077, 2.0**52 + 1023)
    return exponent, (bits - ((biased - 1023) << 52)).bitcast(float) - 1


def _select_log_special_cases(x: Register, result: Register) -> Register:
    return select(x > 0, select(x < math.inf, result, x), select(x.equals(0), -math.inf, math.nan))


def compute_log(x: Register, low: Register | None = None) -> Register:
    """Return log(x) + low, from log(1 + f) = 2 atanh(s) = f - f²/2 + s (f²/2 + 2s²/3 + ...) with s = f/(2 + f)."""
    exponent, f = _split_exponent(x)
    s, half_square = f / (2 + f), 0.5 * f * f
    series = _fma(s * s, _evaluate_polynomial(s * s, [2 / (2 * k + 1) for k in range(1, 11)]), half_square)
    tail = _fma(s, series, exponent * _LN2_LOW if low is None else _fma(exponent, _LN2_LOW, low))
    return _select_log_special_cases(x, _fma(exponent, _LN2_HIGH, f - (half_square - tail)))


def compute_log1p(x: Register) -> Register:
    high, low = _add_exactly(x, 1.0)
    return select(abs(x) < 2.0**-54, x, compute_log(high, low / high))


def _compute_log_pair(x: Register) -> Pair:
    """Return e ln(2) + 2s + 2s³/3 + 2s⁵/5 + ..., with a relative error near 2⁻⁶⁴."""
    exponent, f = _split_exponent(x)
    s, s_low = _divide_pairs((f, 0 * f), _add_exactly(f, 2.0))
    square, square_low = _multiply_exactly(s, s)
    cube, cube_low = _multiply_exactly(square, s)
    cube_low = _fma(3 * square, s_low, _fma(square_low, s, cube_low))
    term, term_low = _multiply_exactly(cube, 2 / 3)
    term_low = _fma(cube, float(Fraction(2, 3) - Fraction(2 / 3)), _fma(cube_low, _fma(square, 2 / 3, 2 / 3), term_low))
    series = cube * square * _evaluate_polynomial(square, [2 / (2 * k + 1) for k in range(2, 14)])
    high, first_low = _add_exactly(exponent * _LN2_HIGH, 2 * s)
    high, second_low = _add_exactly(high, term)
    high, low = _add_exactly(high, _fma(exponent, _LN2_LOW, first_low + second_low + 2 * s_low + term_low) + series)
    return _select_log_special_cases(x, high), low


def _is_integer(x: Register) -> Register:
    return call_intrinsic("floor", x).equals(x)


def compute_power(x: Register, y: Register) -> Register:
    """Return exp(y log|x|), with the sign and the special cases of C's `pow`."""
    logarithm, logarithm_low = _compute_log_pair(abs(x))
    high, low = _multiply_exactly(logarithm, y)
    result = compute_exp(high, select(abs(high) < 750, _fma(logarithm_low, y, low), 0))
    result = select(abs(x).equals(1) & y.equals(y), 1, result)
    result = select(_is_integer(y) & ~_is_integer(0.5 * y), call_intrinsic("copysign", result, x), result)
    result = select((x < 0) & (x > -math.inf) & ~_is_integer(y), math.nan, result)
    return select(x.equals(1) | y.equals(0), 1, result)


def compute_cbrt(x: Register) -> Register:
    """Return exp(log|x|/3), with the sign of x."""
    three = x.emitter.create_constant(3, float)
    high, low = _divide_pairs(_compute_log_pair(abs(x)), (three, 0 * three))
    return select((abs(x) > 0) & (abs(x) < math.inf), call_intrinsic("copysign", compute_exp(high, low), x), x)


@functools.cache
def _compute_reduction_table() -> np.ndarray:
    """Return `[972, 4]`: for each k, 2ᵏ · 2/π modulo 4 as a sum of four floats."""
    one = 1 << 1400

    def compute_arccot(n: int) -> int:
        return sum((-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(310))

    # Machin's formula: π/4 = 4 arccot(5) - arccot(239).
    two_over_pi, rows = one * one // (8 * compute_arccot(5) - 2 * compute_arccot(239)), []
    for k in range(972):
        remainder = (two_over_pi << k) % (4 * one) >> 1100
        for _ in range(4):
            rows.append(math.ldexp(part := float(remainder), -300))
            remainder -= int(part)
    return np.reshape(rows, (-1, 4))


def _reduce_angle(x: Register) -> tuple[Register, Pair]:
    """Return (n, r) with x = n π/2 + r modulo 2π and |r| ≤ π/4, by the method of Payne and Hanek.

    With x = m 2ᵏ for an integer m, only 2ᵏ · 2/π modulo 4 affects x · 2/π modulo 4.
    """
    emitter = x.emitter
    k = ((x.bitcast(np.uint64) >> 52) & 0x7FF).bitcast(np.int64) - 1075
    k = call_intrinsic("smin", call_intrinsic("smax", k, 0), 971)
    m, row = x * ((1023 - k) << 52).bitcast(float), Index.from_register(k.cast("trunc", np.int32))
    table = create_constant_buffer(emitter, _compute_reduction_table())
    first, *products = (_multiply_exactly(m, table.load(Index(i).add_scaled(row, 4))) for i in range(4))
    high, error = _add_exactly(_fma(call_intrinsic("roundeven", first[0] / 4), -4, first[0]), first[1])
    high, low = _add_exactly(high, products[0][0])
    n = call_intrinsic("roundeven", high)
    high, terms, low = high - n, (error, low, products[0][1], products[1][0]), products[1][1] + products[2][0]
    for term in terms:
        high, error = _add_exactly(high, term)
        low += error
    r, r_low = _multiply_exactly(high, _HALF_PI_HIGH)
    return n, _add_exactly(r, _fma(high, _HALF_PI_LOW, _fma(low, _HALF_PI_HIGH, r_low)))


def _compute_sine_and_cosine(x: Register) -> tuple[Pair, Pair]:
    n, (r, r_low) = _reduce_angle(x)
    square, square_low = _multiply_exactly(r, r)
    odd = _evaluate_polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 10)])
    even = _evaluate_polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in range(2, 11)])
    sine = _add_exactly(r, _fma(r * square, odd, _fma(-0.5 * square, r_low, r_low)))
    cosine, cosine_low = _add_exactly(-0.5 * square, 1.0)
    cosines = _add_exactly(cosine, _fma(square * square, even, cosine_low - _fma(r, r_low, 0.5 * square_low)))
    quadrant = (n + _ROUNDING_SHIFT).bitcast(np.int64)

    def rotate_quadrant(quadrant: Register) -> Pair:
        is_odd, sign = (quadrant & 1).differs(0), select((quadrant & 2).differs(0), -1.0, 1.0)
        return sign * select(is_odd, cosines[0], sine[0]), sign * select(is_odd, cosines[1], sine[1])

    return rotate_quadrant(quadrant), rotate_quadrant(quadrant + 1)


def compute_sine(x: Register) -> Register:
    return select(abs(x) < 2.0**-28, x, _compute_sine_and_cosine(x)[0][0])


def compute_cosine(x: Register) -> Register:
    return _compute_sine_and_cosine(x)[1][0]


def compute_tan(x: Register) -> Register:
    high, low = _divide_pairs(*_compute_sine_and_cosine(x))
    return select(abs(x) < 2.0**-28, x, high + low)


def compute_atan2(y: Register, x: Register) -> Register:
    """Return k π/4 ± atan(t) for |t| ≤ tan(π/8), by atan(a/b) = π/4 + atan((a - b)/(a + b))."""
    is_steep = abs(y) > abs(x)
    small, large = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
    # Infinities become 1 and 0, and a scale keeps the sum finite and the low parts normal.
    is_infinite, scale = (
        large.equals(math.inf),
        select(large > 2.0**500, 0.25, select(large < 2.0**-500, 2.0**600, 1.0)),
    )
    small = select(is_infinite, select(small.equals(math.inf), 1.0, 0.0), small * scale)
    large = select(is_infinite | large.equals(0), 1, large * scale)
    is_shifted = small > math.tan(math.pi / 8) * large
    t, t_low = _divide_pairs(
        _add_exactly(small, select(is_shifted, -large, 0)), _add_exactly(large, select(is_shifted, small, 0))
    )
    series = _evaluate_polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(1, 22)])
    tail = _fma(t * (t * t), series, select(abs(t) < 2.0**-500, 0, _fma(-t_low, t * t, t_low)))
    is_left, half_turns = x.bitcast(np.int64) < 0, select(is_shifted, 0.5, 0.0)
    half_turns = select(is_steep, 1 - half_turns, half_turns)
    half_turns, sign = select(is_left, 2 - half_turns, half_turns), select(is_left ^ is_steep, -1.0, 1.0)
    offset, offset_low = _multiply_exactly(half_turns, _HALF_PI_HIGH)
    high, low = _add_exactly(offset, sign * t)
    result = high + (_fma(sign, tail, low) + _fma(half_turns, _HALF_PI_LOW, offset_low))
    return select(x.equals(x) & y.equals(y), call_intrinsic("copysign", result, y), math.nan)


def compute_remainder(x: Register, y: Register) -> Register:
    """Return C's `fmod`, which is exact. Each iteration removes up to 50 bits of the quotient."""
    divisor = abs(y)
    is_valid = (abs(x) < math.inf) & (divisor > 0)

    def subtract_multiple(remainder: Register) -> list[Register]:
        excess = _split_exponent(remainder)[0] - _split_exponent(divisor)[0] - 50
        scaled = _scale_by_power_of_two(divisor, _clamp(excess, 0, 2046))
        # A quotient that has been rounded up to an integer is one too large.
        quotient = call_intrinsic("floor", remainder / scaled)
        result = _fma(-quotient, scaled, remainder)
        return [select(remainder >= divisor, select(result < 0, result + scaled, result), remainder)]

    (remainder,) = x.emitter.emit_while(
        [select(is_valid, abs(x), math.nan)],
        lambda remainder: is_true_in_any_lane(remainder >= divisor),
        subtract_multiple,
    )
    return call_intrinsic("copysign", remainder, x)
