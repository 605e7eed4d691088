"""Products and curves of float32, by integer arithmetic on its fields. Denormals count as 0."""

import math
from functools import partial, reduce

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.expression import Expression, Literal, Operand, call, evaluate
from tropc.ir.floats import EXPONENT_BIAS, MAGNITUDE, MANTISSA_BITS, SIGN, exponent_field
from tropc.ir.operations import FLOAT32, INT32, Lookup, Value

_A, _B, _C = map(Operand, range(3))
_NOT_FINITE = 2 * EXPONENT_BIAS + 1
_FRACTION = exponent_field(1) - 1
_GUARD_BITS = 6
# A curve is a straight line between points, of which each octave has 2^5.
_CELL_BITS = MANTISSA_BITS - 5
# 2^x has 2^8 lines for each whole step of x, and this many bits say where on its line x is.
_EXPONENTIAL_CELL_BITS, _EXPONENTIAL_STEP_BITS = MANTISSA_BITS - 8, 10


def _bits(x: Expression, mask: int) -> Expression:
    return call("bitwise_and", call("as_int32", x), mask)


def _exponent(x: Expression) -> Expression:
    return call("shift_right", _bits(x, MAGNITUDE), MANTISSA_BITS)


def times_power_of_two(builder: Builder, x: Value, power: Value) -> Value:
    old, sign = _exponent(_A), _bits(_A, SIGN)
    new = call("minimum", call("maximum", call("add", old, _B), 0), _NOT_FINITE)
    is_normal = call("and", call("less", 0, new), call("less", new, _NOT_FINITE))
    size = call(
        "add", call("shift_left", new, MANTISSA_BITS), call("where", is_normal, _bits(_A, _FRACTION), 0)
    )
    scaled = call("as_float32", call("bitwise_or", sign, call("where", call("equal", old, 0), 0, size)))
    return builder.elementwise(call("where", call("equal", old, _NOT_FINITE), _A, scaled), x, power)


def _mantissa_product(builder: Builder, a: Value, b: Value) -> Value:
    """Times 2^(MANTISSA_BITS + _GUARD_BITS). Only the bits that `b` can have take an add."""
    possible = _FRACTION if b.data is None else int(np.bitwise_or.reduce(b.data.view(INT32), None))
    whole = call("shift_left", call("bitwise_or", _bits(_A, _FRACTION), exponent_field(1)), _GUARD_BITS)
    parts = (
        call(
            "where", call("equal", _bits(_B, 1 << bit), 0), 0, call("shift_right", whole, MANTISSA_BITS - bit)
        )
        for bit in range(MANTISSA_BITS)
        if possible >> bit & 1
    )
    return builder.elementwise(call("to_float32", reduce(partial(call, "add"), parts, whole)), a, b)


def product(builder: Builder, a: Value, b: Value) -> Value:
    """Within one unit in the last place."""
    a, b = sorted((a, b), key=lambda value: value.data is not None)
    if b.data is not None and b.size == 1 and (split := math.frexp(b.data.item()))[0] == 0.5:
        return times_power_of_two(builder, a, builder.array(np.full(b.shape, split[1] - 1), INT32))
    exponents = _exponent(_A), _exponent(_B)
    power = call("subtract", call("add", *exponents), 2 * EXPONENT_BIAS + MANTISSA_BITS + _GUARD_BITS)
    usual = times_power_of_two(builder, _mantissa_product(builder, a, b), builder.elementwise(power, a, b))

    vanishes = call("equal", call("minimum", *exponents), 0)
    special = call("where", vanishes, math.nan, call("add", call("absolute", _A), call("absolute", _B)))
    is_special = call("equal", call("maximum", *exponents), _NOT_FINITE)
    size = call("where", is_special, special, call("where", vanishes, 0.0, _C))
    sign = call("bitwise_xor", _bits(_A, SIGN), _bits(_B, SIGN))
    return builder.elementwise(
        call("as_float32", call("bitwise_or", call("as_int32", size), sign)), a, b, usual
    )


def exponential(builder: Builder, x: Value) -> Value:
    """2^n * 2^f, for the whole part and the fraction of x / ln(2). Only the second needs a table."""
    limit, cell_bits = 2.0 * (EXPONENT_BIAS + 1) - 1, _EXPONENTIAL_CELL_BITS
    power = product(builder, x, builder.array(math.log2(math.e)))
    clamped = call("as_int32", call("minimum", call("maximum", _A, -limit), limit))
    fixed = builder.elementwise(
        call("to_int32", call("as_float32", call("add", clamped, exponent_field(MANTISSA_BITS)))), power
    )
    points = np.exp2(np.linspace(0, 1, (exponent_field(1) >> cell_bits) + 1)).astype(FLOAT32).view(INT32)
    cells = builder.elementwise(call("shift_right", call("bitwise_and", _A, _FRACTION), cell_bits), fixed)
    start, rise = (
        builder.emit(Lookup, x.shape, INT32, x=builder.array(table, INT32), indices=cells, axis=0)
        for table in (points[:-1], np.diff(points))
    )
    parts = (
        call(
            "where",
            call("equal", call("bitwise_and", _A, 1 << cell_bits - n), 0),
            0,
            call("shift_right", _C, n),
        )
        for n in range(1, _EXPONENTIAL_STEP_BITS + 1)
    )
    mantissa = builder.elementwise(
        call("as_float32", call("add", _B, reduce(partial(call, "add"), parts))), fixed, start, rise
    )
    result = times_power_of_two(builder, mantissa, builder.apply("shift_right", fixed, MANTISSA_BITS))
    return builder.elementwise(call("where", call("equal", _A, _A), _B, _A), x, result)


@np.errstate(all="ignore")
def _lines(expression: Expression) -> np.ndarray:
    """[cell, sign, 2]: the curve at the cell's start, and its rise across it. The last is infinity's."""
    sizes = (np.arange((exponent_field(_NOT_FINITE) >> _CELL_BITS) + 1, dtype=INT32) << _CELL_BITS).view(
        FLOAT32
    )
    starts = evaluate(expression, [np.stack([sizes, -sizes], 1)]).astype(FLOAT32)
    rises = np.nan_to_num(np.diff(starts, axis=0, append=starts[-1:]), posinf=0, neginf=0)
    return np.stack([starts, rises], 2)


def curve(builder: Builder, expression: Expression, x: Value) -> Value:
    lines = _lines(expression)
    # Cells at either end that are all alike need one entry.
    changes = np.flatnonzero(np.diff(lines.view(INT32), axis=0).any((1, 2)))
    first, last = (int(changes[0]), int(changes[-1]) + 1) if changes.size else (0, 0)
    cell = call(
        "minimum", call("maximum", call("shift_right", _bits(_A, MAGNITUDE), _CELL_BITS), first), last
    )
    row = call("shift_left", call("subtract", cell, first), 1)
    indices = builder.elementwise(call("subtract", row, call("shift_right", call("as_int32", _A), 31)), x)
    start, rise = (
        builder.emit(Lookup, x.shape, x=builder.array(table.ravel()), indices=indices, axis=0)
        for table in np.moveaxis(lines[first : last + 1], 2, 0)
    )
    within = call("shift_left", _bits(_A, 2**_CELL_BITS - 1), MANTISSA_BITS - _CELL_BITS)
    from_one = call("as_float32", call("bitwise_or", within, Literal(exponent_field(EXPONENT_BIAS))))
    climbed = product(builder, rise, builder.elementwise(call("subtract", from_one, 1.0), x))
    return builder.elementwise(
        call("where", call("equal", _A, _A), call("add", _B, _C), _A), x, start, climbed
    )
