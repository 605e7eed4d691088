"""Single calls on floats, and sums, in int32."""

import math

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.expression import Call, Operand, call
from tropc.ir.operations import FLOAT32, INT16, INT32, Elementwise, Reduce, Value
from tropc.passes.fixed_point.formats import WIDE_LIMIT, Format
from tropc.passes.fixed_point.numbers import Fixed, Numbers, common_format, constant_format, refusal, rescaled
from tropc.passes.split import arguments_of

_COMPARISONS = ("less", "less_equal", "equal")
_PRODUCT = call("multiply", call("to_int32", Operand(0)), call("to_int32", Operand(1)))


def _aligned(values: list[Value], numbers: Numbers, builder: Builder, room: int = 1) -> list[Fixed]:
    formats = list(map(numbers.own_format, values))
    exponent = common_format(formats, room).exponent
    return [
        numbers.read(value, builder, Format.covering(*own.range, exponent))
        for value, own in zip(values, formats, strict=True)
    ]


def _fixed(value: Value, exponent: int, low: int, high: int, error: float) -> Fixed:
    return Fixed(value, Format(INT32, exponent, min(low, 0), max(high, 0)), error)


def _negative(x: Fixed, builder: Builder) -> Fixed:
    return _fixed(
        builder.apply("negative", x.value), x.format.exponent, -x.format.high, -x.format.low, x.error
    )


def _add(function: str, a: Fixed, b: Fixed, builder: Builder) -> Fixed:
    """Or subtract."""
    low, high = (b.format.low, b.format.high) if function == "add" else (-b.format.high, -b.format.low)
    total = builder.apply(function, a.value, b.value)
    return _fixed(total, a.format.exponent, a.format.low + low, a.format.high + high, a.error + b.error)


def plus_constant(x: Fixed, constant: np.ndarray, builder: Builder) -> Fixed:
    if not constant.any():
        return x
    own = constant_format(constant)
    exponent = common_format([x.format, own], room=2).exponent
    x, target = (
        rescaled(x, Format.covering(*x.format.range, exponent), builder),
        Format.covering(*own.range, exponent),
    )
    integers, error = target.rounded(constant)
    return _add("add", x, Fixed(builder.array(integers, INT32), target, error), builder)


def _extremum(function: str, values: list[Value], numbers: Numbers, builder: Builder) -> Fixed:
    x, limit = sorted(values, key=lambda value: value.data is not None)
    if limit.data is not None:  # one that never binds, such as infinity, must not set the scale
        low, high = numbers.own_format(x).range
        near = (
            np.maximum(limit.data, np.float64(low))
            if function == "maximum"
            else np.minimum(limit.data, np.float64(high))
        )
        limit = Value.constant(limit.name, np.asarray(near))
    (a, b), pick = _aligned([x, limit], numbers, builder), max if function == "maximum" else min
    low, high = pick(a.format.low, b.format.low), pick(a.format.high, b.format.high)
    return _fixed(
        builder.apply(function, a.value, b.value), a.format.exponent, low, high, max(a.error, b.error)
    )


def _multiply(values: list[Value], numbers: Numbers, builder: Builder) -> Fixed:
    x, factor = sorted(values, key=lambda value: value.data is not None)
    if factor.data is not None and factor.size == 1:
        fraction, exponent = math.frexp(factor.data.item())
        if abs(fraction) == 0.5:
            a = numbers.read(x, builder)
            error = math.ldexp(a.error, exponent - 1)
            a = _fixed(a.value, a.format.exponent - exponent + 1, a.format.low, a.format.high, error)
            return a if fraction > 0 else _negative(a, builder)
    a, b = (
        numbers.read(value, builder, numbers.narrow_format(value, builder, INT16)) for value in (x, factor)
    )
    ends = [p * q for p in (a.format.low, a.format.high) for q in (b.format.low, b.format.high)]
    product = builder.elementwise(_PRODUCT, a.value, b.value)
    return _fixed(product, a.format.exponent + b.format.exponent, min(ends), max(ends), a.error_times(b))


def _from_integer(op: Elementwise, x: Value, numbers: Numbers, builder: Builder) -> Fixed:
    low, high = (int(end) for end in np.rint(numbers.range(op.output, builder)))
    if max(-low, high) > WIDE_LIMIT:
        raise refusal(
            op, f"{x.name!r} can be {low:g} to {high:g}. Give --calibrate samples, or use --precision fp32."
        )
    error = numbers.span(x) if x in numbers.uncertain else 0
    if x.dtype.kind == "b":
        low, high = 0, 1  # whatever the samples showed, since it is not clamped
    else:
        limits = np.iinfo(x.dtype)
        x = builder.apply("maximum", x, low) if low > limits.min else x
        x = builder.apply("minimum", x, high) if high < limits.max else x
    return _fixed(builder.apply("to_int32", x), 0, low, high, error)


def float_call(op: Elementwise, numbers: Numbers, builder: Builder) -> Fixed:
    assert isinstance(op.expression, Call)
    function, values = op.expression.function, arguments_of(op)
    match function:
        case "add" | "subtract":
            a, b = _aligned(values, numbers, builder, room=2)
            return _add(function, a, b, builder)
        case "maximum" | "minimum":
            return _extremum(function, values, numbers, builder)
        case "multiply":
            return _multiply(values, numbers, builder)
        case "to_float32" if values[0].dtype != FLOAT32:
            return _from_integer(op, values[0], numbers, builder)
        case "to_float32":
            return numbers.read(values[0], builder)
        case "negative":
            return _negative(numbers.read(values[0], builder), builder)
        case "absolute":
            x = numbers.read(values[0], builder)
            return _fixed(builder.apply(function, x.value), x.format.exponent, 0, x.format.largest, x.error)
    raise refusal(op, f"it needs {function!r}. Use --precision fp32.")


def comparison(op: Elementwise, numbers: Numbers, builder: Builder) -> Value:
    """Any call that makes something else of floats."""
    assert isinstance(op.expression, Call)
    function, values = op.expression.function, arguments_of(op)
    if function not in _COMPARISONS:
        raise refusal(op, f"it converts floats to {op.output.dtype}. Use --precision fp32.")
    a, b = _aligned(values, numbers, builder)
    if a.error or b.error:
        numbers.uncertain.add(op.output)
    return builder.apply(function, a.value, b.value)


def total(op: Reduce, numbers: Numbers, builder: Builder) -> Fixed:
    if op.reducer != "sum":
        raise refusal(op, f"it takes a {op.reducer}. Use --precision fp32.")
    terms = op.operands[0].size // op.output.size
    (x,) = _aligned([op.operands[0]], numbers, builder, room=terms)
    summed = builder.like(op, INT32, operands=(x.value,))
    return _fixed(summed, x.format.exponent, terms * x.format.low, terms * x.format.high, terms * x.error)
