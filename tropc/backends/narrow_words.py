"""What a 32-bit processor has no instruction for, where LLVM would call a helper routine.

A bundle links no such routines, and in an app its own would clash with the toolchain's.
"""

import numpy as np
from tvm import tirx

from tropc.backends import tir
from tropc.backends.vectors import Vector
from tropc.ir.floats import EXPONENT_BIAS, MANTISSA_BITS


def _magnitude(a: Vector, dtype: str) -> Vector:
    """In an unsigned `dtype`, which is at least as wide."""
    return a.cast(dtype) if a.dtype.startswith("uint") else _negated_if(a < 0, a.cast(dtype))


def _negated_if(condition: Vector, a: Vector) -> Vector:
    """Of an unsigned type. TVM tells LLVM that nothing wraps, so 0 is kept from the increment."""
    negated = a.equals(0).select(1, a).apply(tirx.bitwise_not) + 1
    return (condition & ~a.equals(0)).select(negated, a)


def quotient(a: Vector, b: Vector) -> Vector:
    """Rounded towards zero, by long division, a bit at a time."""
    block, lanes, bits = a.block, a.lanes, max(32, np.iinfo(a.dtype).bits)
    unsigned = f"uint{bits}"
    divisor = _magnitude(b, unsigned)
    # The dividend's bits leave `digits` at the top, as the quotient's enter at the bottom.
    digits, remainder = (block.local(lanes, unsigned) for _ in range(2))
    block.add(
        tir.store(digits, 0, _magnitude(a, unsigned).expr), tir.store(remainder, 0, divisor.like(0).expr)
    )
    with block.nested(lambda step: tir.loop(bits, lambda _: step)):
        old_digits, old = (
            Vector(block, block.bind(tir.load(each, 0, lanes))) for each in (digits, remainder)
        )
        brought_down = (old << 1).apply(tirx.bitwise_or, old_digits >> bits - 1)
        fits = divisor <= brought_down
        shifted = old_digits.apply(tirx.bitwise_and, 2 ** (bits - 1) - 1) << 1
        new_digits = shifted.apply(tirx.bitwise_or, fits.select(divisor.like(1), 0))
        new = brought_down - fits.select(divisor, 0)
        block.add(tir.store(digits, 0, new_digits.expr), tir.store(remainder, 0, new.expr))
    size = Vector(block, block.bind(tir.load(digits, 0, lanes)))
    if a.dtype.startswith("uint"):
        return size.cast(a.dtype)
    return _negated_if(a.apply(tirx.bitwise_xor, b) < 0, size).cast(a.dtype)


def long_to_float(a: Vector) -> Vector:
    """The top 31 bits, with the last set if any below is, round as the whole number does."""
    size = _magnitude(a, "uint64")
    dropped = 64 - (size >> 31).apply(_leading_zeros)
    kept = size >> dropped
    is_inexact = ~(kept << dropped).equals(size)
    rounded = kept.apply(tirx.bitwise_or, is_inexact.select(kept.like(1), 0)).cast("int32").cast("float32")
    scaled = (rounded.reinterpret("int32") + (dropped.cast("int32") << MANTISSA_BITS)).reinterpret("float32")
    return scaled if a.dtype == "uint64" else (a < 0).select(0 - scaled, scaled)


def _leading_zeros(value: tir.Expr) -> tir.Expr:
    return tir.intrinsic("llvm.ctlz")(value, tirx.const(False, "bool"))


def float_to_long(a: Vector, dtype: str) -> Vector:
    """Rounded towards zero. `dtype` must hold the result."""
    bits, one = abs(a).reinterpret("int32"), 1 << MANTISSA_BITS
    mantissa = bits.apply(tirx.bitwise_and, one - 1).apply(tirx.bitwise_or, one).cast("uint64")
    power = (bits >> MANTISSA_BITS) - (EXPONENT_BIAS + MANTISSA_BITS)
    left, right = (each.clamp(0, 63).cast("uint64") for each in (power, 0 - power))
    return _negated_if(a < 0, mantissa << left >> right).cast(dtype)
