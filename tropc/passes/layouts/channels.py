"""Layouts whose vectors run across channels, or across a product's columns or rows."""

from dataclasses import replace

from tropc.ir.operations import Convolution, MatMul
from tropc.ir.program import Nest
from tropc.ir.view import View
from tropc.passes.layouts.attempt import Attempt, Layout
from tropc.passes.layouts.streamed import FEW_ROWS
from tropc.passes.layouts.windows import GROUP_AXIS, OUTPUT_AXIS, convolution_nest, padded_input, window_view
from tropc.passes.placement import Placement

_CACHED_BYTES, _DOWN_COLUMNS = 512 << 10, 1.15
_UNPREFETCHED_CYCLES, _ONE_STREAM_CYCLES, _READ_TWICE_CYCLES = 0.8, 0.08, 0.2  # per element


def channels_last(op: Convolution) -> list[int]:
    return [0, *range(2, len(op.x.shape)), 1]


def channel_tiled_layout(op: Convolution, attempt: Attempt) -> Layout:
    padded = padded_input(op, attempt)
    nest = convolution_nest(op, attempt.placement, window_view(op, padded), attempt.target(channels_last(op)))
    layout = attempt.finish("channel-tiled", nest, OUTPUT_AXIS, panels=True)
    if padded.buffer.nbytes < _CACHED_BYTES or padded.is_contiguous_along(1):
        return layout
    # A tile then reads a little of every channel's plane: more streams than a prefetcher follows.
    return replace(layout, cycles=layout.cycles + padded.size * _UNPREFETCHED_CYCLES)


def depthwise_layout(op: Convolution, attempt: Attempt) -> Layout:
    padded = padded_input(op, attempt, channels_last(op))
    if not attempt.before.is_vector_ready(padded, 1):
        padded = attempt.before.dense(padded, channels_last(op))
    nest = convolution_nest(op, attempt.placement, window_view(op, padded), attempt.target(channels_last(op)))
    return attempt.finish("depthwise", nest, GROUP_AXIS)


def product_nest(op: MatMul, placement: Placement, target: View) -> Nest:
    """Axes: those of the output, then the reduced one."""
    shape, rank, depth = op.output.shape, len(op.output.shape), op.channels
    x, w = placement[op.x], placement[op.w]
    x = x.repeat(x.rank - 1, 1).broadcast((*shape, depth))
    w = (
        w.permute([*range(w.rank - 2), w.rank - 1, w.rank - 2])
        .repeat(w.rank - 2, 1)
        .broadcast((*shape, depth))
    )
    target, *extras = (view.repeat(rank, depth) for view in (target, *placement.extras(op)))
    return Nest(op.arithmetic, rank, 1, target, x, w, epilogue=op.epilogue, extras=tuple(extras))


def product_layout(op: MatMul, attempt: Attempt, axis: int) -> Layout:
    rank = len(op.output.shape)
    nest = product_nest(op, attempt.placement, attempt.target([*(a for a in range(rank) if a != axis), axis]))
    layout = attempt.finish("channel-tiled" if axis == rank - 1 else "row-tiled", nest, axis, panels=True)
    if op.arithmetic.combine == "add" and op.w.data is None and op.output.shape[-2] <= FEW_ROWS:
        # It is scanned, and then read again down its columns.
        layout = replace(layout, cycles=layout.cycles + op.w.size * _READ_TWICE_CYCLES)
    if axis != rank - 1 and op.w.data is None:  # each step then broadcasts from another cache line
        layout = replace(layout, cycles=layout.cycles * _DOWN_COLUMNS)
    if op.w.nbytes < _CACHED_BYTES or op.w.size < nest.w.size:
        return layout
    # Weights that are read once have no later pass to prefetch them, and one stream leaves memory idle.
    return replace(layout, cycles=layout.cycles + op.w.size * _ONE_STREAM_CYCLES)
