"""Elementary functions of float32 vectors. A bundle has no libm, and libm would not be vectorised."""

import math
from collections.abc import Sequence
from functools import reduce

from tropc.backends.vectors import Vector
from tropc.ir.floats import EXPONENT_BIAS, MANTISSA_BITS

_ALL_INTEGERS = 2.0**MANTISSA_BITS  # from here up, a float has no fraction
# The high part has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Lowest power first."""
    return reduce(lambda total, c: total * x + c, coefficients[-2::-1], x.like(coefficients[-1]))


def _with_sign_of(magnitude: Vector, x: Vector) -> Vector:
    return magnitude.intrinsic("llvm.copysign", x)


def round_to_even(x: Vector) -> Vector:
    return (abs(x) < _ALL_INTEGERS).select(_with_sign_of(abs(x) + _ALL_INTEGERS - _ALL_INTEGERS, x), x)


def floor(x: Vector) -> Vector:
    nearest = round_to_even(x)
    return (nearest > x).select(nearest - 1, nearest)


def ceil(x: Vector) -> Vector:
    nearest = round_to_even(x)
    return (nearest < x).select(nearest + 1, nearest)


def _power_of_two(exponent: Vector) -> Vector:
    return ((exponent + EXPONENT_BIAS) << MANTISSA_BITS).reinterpret("float32")


def exp(x: Vector) -> Vector:
    """exp(r) * 2^n with |r| <= ln(2) / 2. 2^n is applied in halves, so that it can overflow and underflow."""
    x = x.clamp(-105, 89)
    shift = x.like(1.5 * _ALL_INTEGERS)  # adding it leaves the nearest integer in the low bits
    shifted = x * (1 / math.log(2)) + shift
    n, whole = shifted - shift, shifted.reinterpret("int32") - shift.reinterpret("int32")
    r = x + n * -_LN2_HIGH + n * -_LN2_LOW
    half = whole >> 1
    series = _polynomial(r, [1 / math.factorial(k) for k in range(8)])
    return series * _power_of_two(half) * _power_of_two(whole - half)


def log(x: Vector) -> Vector:
    """n ln(2) + 2 atanh((m - 1) / (m + 1)), where x = m * 2^n and m is within a factor sqrt(2) of 1."""
    denormal = x < 2.0 ** (1 - EXPONENT_BIAS)
    bits = abs(denormal.select(x * _ALL_INTEGERS, x)).reinterpret("int32")
    whole = (bits - x.like(math.sqrt(0.5)).reinterpret("int32")) >> MANTISSA_BITS
    m = (bits - (whole << MANTISSA_BITS)).reinterpret("float32")
    n = whole.cast("float32") - denormal.select(x.like(MANTISSA_BITS), 0)
    s = (m - 1) / (m + 1)
    result = n * _LN2_HIGH + (n * _LN2_LOW + s * _polynomial(s * s, [2 / k for k in range(1, 11, 2)]))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def tanh(x: Vector) -> Vector:
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return (abs(x) < 0.3).select(series, _with_sign_of(1 - 2 / (exp(abs(x) * 2) + 1), x))


def erf(x: Vector) -> Vector:
    """The Maclaurin series near 0; elsewhere formula 7.1.26 of Abramowitz and Stegun."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(8)]
    t = 1 / (abs(x) * 0.3275911 + 1)
    tail = _polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return (abs(x) < 0.75).select(x * _polynomial(x * x, terms), _with_sign_of(1 - tail * exp(0 - x * x), x))


def power(base: Vector, exponent: Vector) -> Vector:
    magnitude = abs(base).equals(1).select(1, exp(exponent * log(abs(base))))
    whole, even = (round_to_even(value).equals(value) for value in (exponent, exponent * 0.5))
    signed = (whole & ~even).select(_with_sign_of(magnitude, base), magnitude)
    undefined = (base < 0) & (base > -math.inf) & ~whole
    return exponent.equals(0).select(1, undefined.select(math.nan, signed))
