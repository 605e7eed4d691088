"""The vocabulary in which translators write scalar expressions."""

from functools import partial

import numpy as np

from tropc.ir.expression import Expression, Operand, call

X, Y, Z = map(Operand, range(3))

add = partial(call, "add")
subtract = partial(call, "subtract")
multiply = partial(call, "multiply")
divide = partial(call, "divide")
maximum = partial(call, "maximum")
minimum = partial(call, "minimum")
negative = partial(call, "negative")
absolute = partial(call, "absolute")
sqrt = partial(call, "sqrt")
exp = partial(call, "exp")
log = partial(call, "log")
tanh = partial(call, "tanh")
less = partial(call, "less")
equal = partial(call, "equal")
where = partial(call, "where")
both = partial(call, "and")
either = partial(call, "or")
not_ = partial(call, "not")

_LARGEST_UNROLLED_POWER = 8


def convert(x: Expression, dtype: np.dtype | str) -> Expression:
    return call(f"to_{dtype}", x)


def is_nan(x: Expression) -> Expression:
    return not_(equal(x, x))


def log_one_plus(x: Expression) -> Expression:
    """Rounding 1 + x loses most of a tiny x. This puts it back, to first order."""
    rounded = add(x, 1.0)
    return add(log(rounded), divide(subtract(x, subtract(rounded, 1.0)), rounded))


def power(x: Expression, exponent: float) -> Expression:
    """Small whole exponents become multiplies, and a half becomes a square root."""
    if exponent == 0.5:
        return sqrt(x)
    if exponent % 1 or not 1 <= abs(exponent) <= _LARGEST_UNROLLED_POWER:
        return call("power", x, exponent)
    if exponent < 0:
        return power(divide(1.0, x), -exponent)
    if exponent == 1:
        return x
    root = power(x, exponent // 2)
    return multiply(multiply(root, root), x) if exponent % 2 else multiply(root, root)
