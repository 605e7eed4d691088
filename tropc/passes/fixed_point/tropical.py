"""Tropical layers in integers, with room for every sum, and with padding and masks that never win.

All is worked out for a max window; a min window is its mirror image. For an input from `low` to `high`, a
result lies between `low + floor` and `high + ceiling`, where those two are the least and the greatest result
for an input of zeros. So a weight that is further than `high - low` outside them can be moved to that
distance, and no result changes. That makes masks finite. `floor` is then taken out of the weights, and added
afterwards, so that only their spread needs bits.
"""

from dataclasses import replace
from itertools import count

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.operations import INT32, Contraction, Convolution, Pad, Value
from tropc.ir.reference import counted_taps
from tropc.passes.fixed_point.elementwise import plus_constant
from tropc.passes.fixed_point.formats import WIDE_LIMIT, Format, finest_exponent
from tropc.passes.fixed_point.numbers import Fixed, Numbers, refusal


def _sign(op: Contraction) -> int:
    return 1 if op.arithmetic.window == "max" else -1


def _mirrored(x: Format, op: Contraction) -> tuple[int, int]:
    return (x.low, x.high) if _sign(op) > 0 else (-x.high, -x.low)


def _skips_padding(op: Contraction) -> bool:
    return isinstance(op, Convolution) and op.pad_value is None and any(map(any, op.pads))


def _summed(op: Contraction) -> int:
    return op.channels if op.arithmetic.channel == "sum" else 1


def _limit(op: Contraction, dtype: np.dtype) -> int:
    return min(int(np.iinfo(dtype).max), WIDE_LIMIT // _summed(op))


def _floor_and_ceiling(op: Contraction, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each output; or if channels are summed, for each window. They broadcast against the weights."""
    if not isinstance(op, Convolution):
        best = weights.max(op.reduced_axes, keepdims=True)
        return best, best
    taps = weights.reshape(*weights.shape[:2], -1)
    patterns = np.unique(counted_taps(op), axis=1).T
    results = np.stack([taps.max(2, initial=-np.inf, where=counted) for counted in patterns])
    if op.arithmetic.channel != "sum":
        results = (np.max if op.arithmetic.channel == op.arithmetic.window else np.min)(
            results, 2, keepdims=True
        )
    shape = (*results.shape[1:], *[1] * len(op.strides))
    return results.min(0).reshape(shape), results.max(0).reshape(shape)


def _emit(op: Contraction, builder: Builder, x: Fixed, w: Value, padding: int) -> Value:
    fields = {"pad_value": _sign(op) * padding * _skips_padding(op)} if isinstance(op, Convolution) else {}
    arithmetic = replace(op.arithmetic, masks=False)
    total = builder.like(op, arithmetic.total_type(w.dtype), arithmetic=arithmetic, x=x.value, w=w, **fields)
    return total if total.dtype == INT32 else builder.apply("to_int32", total)


def _with_constant_weights(
    op: Contraction, numbers: Numbers, builder: Builder, dtype: np.dtype, real: np.ndarray
) -> Fixed:
    weights, limit = _sign(op) * real.astype(float), _limit(op, dtype)
    real_floor, real_ceiling = _floor_and_ceiling(op, weights)
    if not np.isfinite([real_floor, real_ceiling]).all() or np.isnan(weights).any():
        raise refusal(
            op, "its weights or its padding make some results infinite or NaN. Use --precision fp32."
        )
    x_range = numbers.range(op.x, builder, dtype)
    for exponent in count(finest_exponent(max(map(abs, x_range)), limit), -1):
        x_format = Format.covering(*x_range, exponent, dtype)
        low, high = _mirrored(x_format, op)
        rounded, floor, ceiling = (
            np.rint(np.ldexp(each, exponent)) for each in (weights, real_floor, real_ceiling)
        )
        spread = np.clip(rounded - floor, low - high, ceiling - floor + high - low)
        padding = low - int(spread.max()) * _skips_padding(op)
        least, most = padding + int(spread.min()), high + int(spread.max())
        if padding >= -limit and most - least <= 2 * limit:
            break
    centre = (least + most) // 2
    x = numbers.read(op.x, builder, x_format)
    total = _emit(op, builder, x, builder.array(_sign(op) * (spread - centre), dtype), padding)

    axes = op.reduced_axes
    moved = np.abs(np.where(np.isfinite(weights), rounded * x_format.step - weights, 0))
    worst = moved.max(axes[1:] if op.arithmetic.channel == "sum" else axes, keepdims=True).sum(axes).max()
    reached = (most - least + 1) // 2 * _summed(op)
    taken_out = _sign(op) * op.per_output((floor + centre).sum(axes, keepdims=True)) * x_format.step
    error = _summed(op) * x.error + float(worst)
    return plus_constant(Fixed(total, Format(INT32, exponent, -reached, reached), error), taken_out, builder)


def _with_run_time_weights(op: Contraction, numbers: Numbers, builder: Builder, dtype: np.dtype) -> Fixed:
    if isinstance(op, Convolution) and not counted_taps(op).any(0).all():
        raise refusal(op, "some of its windows hold nothing but padding. Use --precision fp32.")
    ranges, limit = [numbers.range(value, builder, dtype) for value in (op.x, op.w)], _limit(op, dtype)
    for exponent in count(finest_exponent(float(np.abs(ranges).max()), limit), -1):
        x_format, w_format = (Format.covering(*each, exponent, dtype) for each in ranges)
        (low, high), (w_low, w_high) = _mirrored(x_format, op), _mirrored(w_format, op)
        padding = low - (w_high - w_low) * _skips_padding(op)
        if max(-padding - w_low, high + w_high) <= limit:
            break
    x, w = numbers.read(op.x, builder, x_format), numbers.read(op.w, builder, w_format)
    low, high = (x_format.low + w_format.low) * _summed(op), (x_format.high + w_format.high) * _summed(op)
    total = _emit(op, builder, x, w.value, padding)
    return Fixed(total, Format(INT32, exponent, low, high), _summed(op) * (x.error + w.error))


def _without_losing_padding(op: Contraction, numbers: Numbers) -> Contraction:
    """Padding that never wins is skipped, or its value, often 10^4 or infinite, would set the scale."""
    pad = numbers.producers.get(op.x)
    if not isinstance(op, Convolution) or not isinstance(pad, Pad) or pad.mode != "constant":
        return op
    if any(map(any, (*pad.pads[:2], *op.pads))):
        return op
    skipping, highest = replace(op, x=pad.x, pads=pad.pads[2:], pad_value=None), _sign(op) * pad.value
    if op.w.data is not None and highest > -np.inf:
        weights = _sign(op) * op.w.data.astype(float)
        highest += (weights - _floor_and_ceiling(skipping, weights)[0]).max()
    elif highest > -np.inf:
        return op
    return skipping if highest <= min(_sign(op) * end for end in numbers.ranges.of(pad.x, INT32)) else op


@np.errstate(invalid="ignore")
def tropical(op: Contraction, numbers: Numbers, builder: Builder, dtype: np.dtype) -> Fixed:
    op = _without_losing_padding(op, numbers)
    if op.w.data is None:
        return _with_run_time_weights(op, numbers, builder, dtype)
    return _with_constant_weights(op, numbers, builder, dtype, op.w.data)
