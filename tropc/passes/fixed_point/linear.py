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


def _worst_sums(weights: np.ndarray, low: float, high: float, axes: tuple[int, ...]) -> np.ndarray:
    """For each output, the largest magnitude of a sum, or of any part of it. The range includes 0."""
    gains, losses = (np.maximum(sign * weights, 0).sum(axes, keepdims=True) for sign in (1, -1))
    return np.maximum(gains * high - losses * low, losses * high - gains * low)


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
    while True:
        x_format = numbers.narrow_format(op.x, builder, dtype, x_limit)
        scaled = np.ldexp(real, units + reach)
        reached = _worst_sums(scaled, x_format.low, x_format.high, axes).max()
        if reached <= WIDE_LIMIT:
            form = form and replace(form, reach=reach)
            weights = form.nearest(scaled) if form else np.rint(scaled)
            if (reached := _worst_sums(weights, x_format.low, x_format.high, axes).max()) <= WIDE_LIMIT:
                break
        if x_format.largest >> reach:
            x_limit = x_format.largest // 2 + 1
        else:
            reach -= 1
    x = numbers.read(op.x, builder, x_format)
    total = _emit(op, builder, x.value, builder.array(weights, INT16 if form else dtype), form)

    rounded, (low, high) = np.ldexp(weights.astype(float), -units - reach), x_format.range
    errors = np.abs(rounded).sum(axes, keepdims=True) * x.error
    errors += _worst_sums(rounded - real, low - x.error, high + x.error, axes)
    result = Format(INT32, x_format.exponent + reach + int(units.min()), -int(reached), int(reached))
    if (shifts := np.minimum(units - units.min(), 31)).any():
        total = builder.apply("shift_right", total, builder.array(op.per_output(shifts), INT32))
        errors += result.step
    return Fixed(total, result, float(errors.max()))
