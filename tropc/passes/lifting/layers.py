"""Emit the convolution or the matrix product that a form computes, with the views around it."""

import math

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.expression import Operand, call
from tropc.ir.operations import (
    REDUCER_FUNCTION,
    REDUCER_IDENTITY,
    Arithmetic,
    Convolution,
    MatMul,
    Value,
)
from tropc.passes.lifting.arrange import arrange
from tropc.passes.lifting.filters import Filters
from tropc.passes.lifting.form import Form
from tropc.passes.lifting.misses import require
from tropc.passes.lifting.windows import Windows


def _signed(builder: Builder, x: Value, sign: int) -> Value:
    return x if sign > 0 else builder.elementwise(call("negative", Operand(0)), x)


def _finished(builder: Builder, form: Form, y: Value, indices: np.ndarray) -> Value:
    y = arrange(builder, y, np.broadcast_to(indices, form.shape))
    if form.constant is None:
        return y
    expression = call(REDUCER_FUNCTION[form.last_reducer], Operand(0), Operand(1))
    return builder.elementwise(expression, y, builder.array(form.constant[..., 0, 0]))


def emit_product(builder: Builder, filters: Filters) -> Value:
    form, source = filters.form, filters.form.source.value
    assert form.window
    require(not form.has_two_stages and filters.index.min() >= 0)
    groups, rows, inner = filters.index.shape
    # A min or max takes its terms in any order, and the source's own needs no move.
    order = np.argsort(filters.index[0, 0], stable=True)
    index, weight = filters.index[..., order], filters.weight[..., order].swapaxes(1, 2)

    leading: tuple[int, ...] = (groups, rows) if groups > 1 else (rows,)
    as_given = source.shape[:-1]
    if as_given and math.prod(as_given) == groups * rows and (groups == 1 or as_given[-1] == rows):
        leading = as_given
    weight = weight.reshape(*(leading[:-1] if groups > 1 else ()), inner, filters.outputs)
    x = arrange(builder, _signed(builder, source, form.sign), index.reshape(*leading, inner))
    if form.weight_source:
        w = arrange(builder, _signed(builder, form.weight_source, form.weight_sign), weight)
    else:
        w = builder.array(np.ascontiguousarray(weight))
    arithmetic = Arithmetic("add", form.window, form.window, masks=form.masks)
    y = builder.emit(MatMul, [*leading, filters.outputs], arithmetic=arithmetic, x=x, w=w)
    group, output = np.divmod(filters.filter_of, filters.outputs)
    return _finished(builder, form, y, (group * rows + filters.position_of) * filters.outputs + output)


def _kernel(filters: Filters, windows: Windows, identity: float) -> np.ndarray:
    """[filter, channel, *kernel], with the slots that no term fills masked."""
    weight = np.where(windows.skipped[:, None], np.float32(identity), filters.weight[..., windows.terms])
    kernel = np.full((*weight.shape[:2], windows.channels * math.prod(windows.kernel)), identity, np.float32)
    kernel[..., windows.slot_of] = weight
    return kernel.reshape(-1, windows.channels, *windows.kernel)


def _factors(filters: Filters, windows: Windows) -> np.ndarray | None:
    if filters.scale is None:
        return None
    factors = np.empty_like(filters.scale)
    factors[..., windows.channel_of] = filters.scale[..., windows.terms // filters.form.taps]
    return factors.reshape(-1, windows.channels)


def emit_convolution(builder: Builder, filters: Filters, windows: Windows) -> Value:
    form, source = filters.form, filters.form.source.value
    assert form.window
    samples, planes, *extents = windows.image.shape
    # One filter for every channel looks like a larger batch. As groups, it needs no reshaping.
    copies = source.shape[1] if planes == 1 and source.shape[2:] == tuple(extents) else 1
    copies = 1 if samples % copies else copies

    def per_filter(array: np.ndarray) -> Value:
        return builder.array(np.concatenate([array] * copies))

    image = windows.image.reshape(samples // copies, planes * copies, *extents)
    x, pads = arrange(builder, _signed(builder, source, form.sign), image), windows.pads
    if windows.wraps:
        x, pads = builder.pad(x, ((0, 0), (0, 0), *pads), "wrap"), ((0, 0),) * len(pads)
    channel = form.last_reducer if windows.channels == form.channels else form.window
    count, factors = filters.groups * filters.outputs, _factors(filters, windows)
    y = builder.emit(
        Convolution,
        [samples // copies, count * copies, *windows.positions],
        arithmetic=Arithmetic("add", form.window, channel, masks=True),
        x=x,
        w=per_filter(_kernel(filters, windows, REDUCER_IDENTITY[form.window])),
        scale=None if factors is None else per_filter(factors),
        strides=tuple(slide.stride for slide in windows.slides),
        dilations=tuple(slide.dilation for slide in windows.slides),
        pads=pads,
        groups=filters.groups * copies,
        pad_value=windows.fill,
    )
    plane = windows.sample_of[filters.position_of] * count + filters.filter_of
    indices = plane * math.prod(windows.positions) + windows.place_of[filters.position_of]
    return _finished(builder, form, y, indices)
