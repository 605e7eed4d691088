"""Give a first layer with one channel something to pack into words: the taps of its kernel's last axis.

Before:  y = Convolution(x[N, 1, H, W], w[O, 1, KH, KW])
After:   y = Convolution(windows of x[N, KW, H, positions], w[O, KW, KH, 1])

Only for integers, whose padding has a value, and only if the words are not much larger than the result.
"""

import math
from dataclasses import replace

from tropc.ir.builder import Builder
from tropc.ir.expression import Operand, call
from tropc.ir.operations import Convolution

_MOST_GROWTH = 2


def taps_as_channels(op: Convolution, builder: Builder) -> Convolution:
    """`op` itself where that does not pay."""
    rank, taps, positions = len(op.x.shape), op.w.shape[-1], op.output.shape[-1]
    per_word = 4 // op.x.dtype.itemsize
    words = math.ceil(taps / per_word) * positions * op.x.size // op.x.shape[-1]
    if op.x.shape[1] > 1 or taps <= per_word // 2 or 4 * words > _MOST_GROWTH * op.output.nbytes:
        return op

    x, between = op.x, range(2, rank - 1)
    if any(op.pads[-1]):
        x = builder.pad(x, (*[(0, 0)] * (rank - 1), op.pads[-1]), value=op.pad_value or 0)
    steps = [
        (0, 1),
        (rank - 1, op.dilations[-1]),
        *((axis, 1) for axis in between),
        (rank - 1, op.strides[-1]),
    ]
    total = call(f"to_{op.arithmetic.total_type(op.x.dtype)}", Operand(0))
    return replace(
        op,
        x=builder.restride(x, [x.shape[0], taps, *x.shape[2:-1], positions], [0] * rank, steps),
        w=builder.transpose(op.w, [0, rank - 1, *between, 1]),
        arithmetic=replace(op.arithmetic, channel=op.arithmetic.window),
        strides=(*op.strides[:-1], 1),
        dilations=(*op.dilations[:-1], 1),
        pads=(*op.pads[:-1], (0, 0)),
        epilogue=op.epilogue_after(total),
    )
