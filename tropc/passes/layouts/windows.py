"""A convolution as a nest over sliding windows of its padded input."""

from collections.abc import Sequence

import numpy as np

from tropc.ir.operations import REDUCER_IDENTITY, Contraction, Convolution
from tropc.ir.program import Nest, Special
from tropc.ir.view import View
from tropc.passes.layouts.attempt import Attempt
from tropc.passes.placement import Placement, allocate_activation, border_of
from tropc.passes.staging import padded_shape

GROUP_AXIS, OUTPUT_AXIS, POSITIONS_AXIS = 1, 2, 3
_FEW_TERMS = 32


def skipped_padding_matters(op: Contraction) -> bool:
    """Whether the window's identity cannot stand in for padding, because a weight could turn it to NaN."""
    if not isinstance(op, Convolution) or op.pad_value is not None or not border_of(op):
        return False
    weights = Special.ANY if op.w.data is None else Special.found_in(op.w.data)
    return Special.found_in(REDUCER_IDENTITY[op.arithmetic.window]).sum_may_be_nan(weights)


def has_few_terms(op: Convolution) -> bool:
    """So few for each result that the arithmetic does not hide a store's wait for memory."""
    return op.channels * op.taps <= _FEW_TERMS


def border_value(op: Convolution) -> float:
    return REDUCER_IDENTITY[op.arithmetic.window] if op.pad_value is None else op.pad_value


def padded_input(op: Convolution, attempt: Attempt, order: Sequence[int] | None = None) -> View:
    """The input inside its border. If `order` is given, the fastest axis of that order is contiguous."""
    source, border = attempt.placement[op.x], border_of(op)
    suits = order is None or source.is_contiguous_along(order[-1])
    if not border:
        return source if suits else attempt.before.dense(source, order)
    frame = attempt.placement.frame(op) if suits else None
    frame = frame or allocate_activation(
        padded_shape(source.shape, border),
        order or source.order,
        attempt.before.storage_for(source),
        op.x.dtype,
    )
    return attempt.before.pad(source, frame, border, "constant", border_value(op))


def window_view(op: Convolution, padded: View) -> View:
    """[N, channels, *spatial] as [N, channels, *positions, *taps]."""
    steps = padded.strides[2:]
    position_strides = [step * stride for step, stride in zip(steps, op.strides, strict=True)]
    tap_strides = [step * dilation for step, dilation in zip(steps, op.dilations, strict=True)]
    return padded.with_axes(
        2, padded.rank, op.output.shape[2:] + op.w.shape[2:], position_strides + tap_strides
    )


def convolution_nest(op: Convolution, placement: Placement, windows: View, target: View) -> Nest:
    """Axes: batch, group, output channel, *positions, input channel, *taps. Windows may have split taps."""
    positions = op.output.shape[2:]
    parallel, outputs = POSITIONS_AXIS + len(positions), op.output.shape[1] // op.groups
    taps = windows.shape[2 + len(positions) :]
    shape = (op.output.shape[0], op.groups, outputs, *positions, op.channels, *taps)

    def like_input(view: View) -> View:
        grouped = view.broadcast(windows.shape).split(1, op.channels)
        return grouped.permute([0, 1, *range(3, parallel), 2, *range(parallel, grouped.rank)]).repeat(
            2, outputs
        )

    def like_weight(view: View, trailing: Sequence[int]) -> View:
        split = view.reshape((op.groups, outputs, op.channels, *trailing))
        assert split, "splitting axes never needs a copy"
        return split.repeat(2, *positions).broadcast(shape)

    def like_output(view: View) -> View:
        return view.split(1, outputs).repeat(parallel, *shape[parallel:])

    inside = None
    if skipped_padding_matters(op):
        plane = np.pad(np.ones(op.x.shape[2:], np.float32), op.pads)
        inside = like_input(window_view(op, View.of(plane[None, None])))
    return Nest(
        op.arithmetic,
        parallel_axes=parallel,
        channel_axes=1,
        target=like_output(target),
        x=like_input(windows),
        w=like_weight(placement[op.w], taps),
        scale=like_weight(placement[op.scale], [1] * len(taps)) if op.scale else None,
        inside=inside,
        epilogue=op.epilogue,
        extras=tuple(map(like_output, placement.extras(op))),
    )
