"""Ordinary layers in integers. Input and weights share the bits that the largest sum leaves in an int32.

Each output's weights have a scale of their own, and a shift brings the sums to a common one.
"""

import math
from dataclasses import replace

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.operations import INT16, INT32, Contraction, Convolution, Value
from tropc.ir.powers import Powers, exact_form, unit_exponents
from tropc.passes.fixed_point.formats import WIDE_LIMIT, Format
from tropc.passes.fixed_point.numbers import Fixed, Numbers

# A single term, and so an input that is shifted left by this much, stays well within an int32.
_MOST_REACH = 13


class _Sums:
    """What each output's weights can make of inputs in a range that includes 0."""

    def __init__(self, weights: np.ndarray, axes: tuple[int, ...]) -> None:
        self.gains, self.losses = (np.maximum(sign * weights, 0).sum(axes, keepdims=True) for sign in (1, -1))

    def largest(self, low: float, high: float) -> np.ndarray:
        """The magnitude of a sum, or of any part of it."""
        return np.maximum(self.gains * high - self.losses * low, self.losses * high - self.gains * low)


def _emit(op: Contraction, builder: Builder, x: Value, w: Value, powers: Powers | None = None) -> Value:
    fields = {"pad_value": 0} if isinstance(op, Convolution) else {}
    return builder.like(op, INT32, arithmetic=replace(op.arithmetic, powers=powers), x=x, w=w, **fields)


def _with_run_time_weights(op: Contraction, numbers: Numbers, builder: Builder, dtype: np.dtype) -> Fixed:
    terms = op.channels * op.taps
    limit = min(int(np.iinfo(dtype).max), math.isqrt(WIDE_LIMIT // terms))
    x, w = (numbers.read(v, builder, numbers.narrow_format(v, builder, dtype, limit)) for v in (op.x, op.w))
    reached = terms * x.format.largest * w.format.largest
    result = Format(INT32, x.format.exponent + w.format.exponent, -reached, reached)
    return Fixed(_emit(op, builder, x.value, w.value), result, terms * x.error_times(w))


def linear(
    op: Contraction, numbers: Numbers, builder: Builder, dtype: np.dtype, form: Powers | None
) -> Fixed:
    """With a `form`, weights are rounded to it, unless they already have one."""
    if op.w.data is None:
        return _with_run_time_weights(op, numbers, builder, dtype)
    numbers.range(op.w, builder)
    real, axes, most = op.w.data.astype(float), op.reduced_axes, int(np.iinfo(dtype).max)
    form = form and (exact_form(real, axes) or form)
    units = unit_exponents(real if form else real * (most + 1) / most, axes)
    reach, x_limit = _MOST_REACH if form else most.bit_length(), most
    real_sums = _Sums(real, axes)
    while True:
        x_format = numbers.narrow_format(op.x, builder, dtype, x_limit)
        if np.ldexp(real_sums.largest(x_format.low, x_format.high), units + reach).max() <= WIDE_LIMIT:
            form, scaled = form and replace(form, reach=reach), np.ldexp(real, units + reach)
            weights = form.nearest(scaled) if form else np.rint(scaled)
            if (reached := _Sums(weights, axes).largest(x_format.low, x_format.high).max()) <= WIDE_LIMIT:
                break
        if x_format.largest >> reach:
            x_limit = x_format.largest // 2 + 1
        else:
            reach -= 1
    x = numbers.read(op.x, builder, x_format)
    total = _emit(op, builder, x.value, builder.array(weights, INT16 if form else dtype), form)

    rounded, (low, high) = np.ldexp(weights.astype(float), -units - reach), x_format.range
    errors = np.abs(rounded).sum(axes, keepdims=True) * x.error
    errors += _Sums(rounded - real, axes).largest(low - x.error, high + x.error)
    result = Format(INT32, x_format.exponent + reach + int(units.min()), -int(reached), int(reached))
    if (shifts := np.minimum(units - units.min(), 31)).any():
        total = builder.apply("shift_right", total, builder.array(op.per_output(shifts), INT32))
        errors += result.step
    return Fixed(total, result, float(errors.max()))
