"""The fields of a float32, read as an int32."""

MANTISSA_BITS, EXPONENT_BIAS = 23, 127
SIGN, MAGNITUDE = -(2**31), 2**31 - 1


def exponent_field(exponent: int) -> int:
    return exponent << MANTISSA_BITS
