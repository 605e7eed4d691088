"""How integers stand for reals, and the expressions that go from one such format to another."""

import math
from dataclasses import dataclass

import numpy as np

from tropc.ir.expression import IDENTITY, Expression, call
from tropc.ir.floats import MANTISSA_BITS, exponent_field
from tropc.ir.operations import INT32

# No int32 is larger than 2^30, so that rounding cannot overflow.
WIDE_LIMIT = 2**30
# What one float add can round to an integer.
INPUT_LIMIT = 2**21
# Every step is at least 2^-90, so that integers convert to normal floats.
FINEST = 90


def finest_exponent(magnitude: float, limit: int) -> int:
    """The greatest e for which magnitude * 2^e is within `limit`."""
    if not magnitude:
        return FINEST
    exponent = math.frexp(limit)[1] - math.frexp(magnitude)[1]
    return min(FINEST, exponent - (math.ldexp(magnitude, exponent) > limit))


@dataclass(frozen=True)
class Format:
    """The integers from `low` to `high`, each standing for itself over 2^exponent."""

    dtype: np.dtype
    exponent: int
    low: int
    high: int

    @classmethod
    def covering(cls, low: float, high: float, exponent: int, dtype: np.dtype = INT32) -> "Format":
        """It covers 0 too, which is what pads and fills."""
        ends = (round(math.ldexp(end, exponent)) for end in (min(low, 0), max(high, 0)))
        return cls(dtype, exponent, *ends)

    @property
    def step(self) -> float:
        return 2.0**-self.exponent

    @property
    def range(self) -> tuple[float, float]:
        return self.low * self.step, self.high * self.step

    @property
    def largest(self) -> int:
        return max(-self.low, self.high)

    @property
    def magnitude(self) -> float:
        return self.largest * self.step

    def rounded(self, reals: np.ndarray) -> tuple[np.ndarray, float]:
        """The nearest integers, and the largest error of those that were not clamped."""
        scaled = np.ldexp(np.asarray(reals, float), self.exponent)
        integers = np.clip(np.rint(scaled), self.low, self.high)
        errors = np.abs(integers - scaled)
        return np.asarray(integers, self.dtype), float(errors.max(initial=0, where=errors <= 0.5)) * self.step


def _clamped(x: Expression, reached: tuple[int, int], low: int, high: int) -> Expression:
    x = call("maximum", x, low) if reached[0] < low else x
    return call("minimum", x, high) if reached[1] > high else x


def _cast(x: Expression, source: np.dtype, target: np.dtype) -> Expression:
    return x if source == target else call(f"to_{target}", x)


def rescaling(source: Format, target: Format) -> Expression:
    """Rounds half up, and clamps."""
    x, shift = _cast(IDENTITY, source.dtype, INT32), target.exponent - source.exponent
    reached = source.low, source.high
    if shift < -30:  # nothing is over half a step, and adding that half could overflow
        x, reached = call("bitwise_and", x, 0), (0, 0)
    elif shift < 0:
        shift = -shift
        half = 1 << shift - 1
        x = call("shift_right", call("add", x, half), shift)
        reached = source.low + half >> shift, source.high + half >> shift
    elif shift > 0:
        shift = min(shift, 30)
        low, high = target.low >> shift, -(-target.high >> shift)
        x = call("shift_left", _clamped(x, reached, low, high), shift)
        reached = max(low, source.low) << shift, min(high, source.high) << shift
    return _cast(_clamped(x, reached, target.low, target.high), INT32, target.dtype)


def from_float(low: float, high: float, target: Format) -> Expression:
    """Clamps. Adding a float whose last bit is worth one step then leaves the integer in the low bits."""
    offset = np.float32(math.ldexp(1.5, MANTISSA_BITS - target.exponent))
    shifted = call("add", call("minimum", call("maximum", IDENTITY, low), high), float(offset))
    return _cast(call("subtract", call("as_int32", shifted), int(offset.view(INT32))), INT32, target.dtype)


def to_float(source: Format) -> Expression:
    """The scale is taken off the float's exponent."""
    bits = call("as_int32", call("to_float32", IDENTITY))
    scaled = call("subtract", bits, exponent_field(source.exponent))
    return call("as_float32", call("where", call("equal", IDENTITY, 0), 0, scaled))
