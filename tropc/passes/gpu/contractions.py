"""A contraction as one fold. It reads its input in place, padding as it goes, and writes a planar result."""

from dataclasses import replace

from tropc.ir.expression import Operand, call
from tropc.ir.fold import Fold
from tropc.ir.operations import Contraction, Convolution, InnerProduct, MatMul
from tropc.ir.program import Nest
from tropc.ir.view import Buffer, Storage, View
from tropc.passes.guard import exact_term, may_mask
from tropc.passes.layouts.channels import product_nest
from tropc.passes.layouts.streamed import inner_product_nest
from tropc.passes.layouts.windows import border_value, convolution_nest, skipped_padding_matters, window_view
from tropc.passes.placement import Placement
from tropc.passes.staging import Emitter

# Kernels index with 32 bits, and a tensor takes up to 30 of them.
_MOST_REACH = 2**29


def _as_fold(op: Contraction, nest: Nest) -> Fold:
    arithmetic = op.arithmetic
    return Fold(
        parallel_axes=nest.parallel_axes,
        channel_axes=nest.channel_axes,
        target=nest.target,
        term=call(arithmetic.combine, Operand(0), Operand(1)),
        sources=(nest.x, nest.w),
        window=arithmetic.window,
        channel=arithmetic.channel,
        scale=nest.scale,
        epilogue=nest.epilogue,
        extras=nest.extras,
        exact_term=exact_term(op) if may_mask(op) or skipped_padding_matters(op) else None,
    )


def _input_of(op: Convolution, placement: Placement, emitter: Emitter) -> View:
    """Wide padding around a slice of a far larger tensor could reach further than an index can."""
    source = placement[op.x]
    reach = sum(sum(pads) * abs(stride) for pads, stride in zip(op.pads, source.strides[2:], strict=True))
    return source if reach <= _MOST_REACH else emitter.dense(source)


def _convolution_fold(op: Convolution, placement: Placement, x: View, target: View) -> Fold:
    def nest_over(source: View) -> Nest:
        for axis, (before, _) in enumerate(op.pads, 2):
            source = source.narrow(axis, -before, source.shape[axis])
        return convolution_nest(op, placement, window_view(op, source), target)

    def coordinate(axis: int) -> View:
        strides = tuple(int(other == axis) for other in range(len(op.x.shape)))
        return nest_over(View(Buffer(op.x.shape[axis], Storage.NOWHERE), op.x.shape, strides)).x

    return replace(
        _as_fold(op, nest_over(x)),
        coordinates=tuple(coordinate(axis) for axis, pads in enumerate(op.pads, 2) if any(pads)),
        fill=border_value(op),
        skips_padding=op.pad_value is None,
    )


def fold_contraction(op: Contraction, placement: Placement, emitter: Emitter) -> View:
    target = placement.destination(op.output, range(len(op.output.shape)))
    if isinstance(op, Convolution):
        emitter.emit(_convolution_fold(op, placement, _input_of(op, placement, emitter), target))
    elif isinstance(op, InnerProduct):
        emitter.emit(_as_fold(op, inner_product_nest(op, placement, target)))
    else:
        assert isinstance(op, MatMul)
        emitter.emit(_as_fold(op, product_nest(op, placement, target)))
    return target
