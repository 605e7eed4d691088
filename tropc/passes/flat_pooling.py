"""Give pooling whose windows overlap much the layouts of a flat tropical layer, which share comparisons.

Before:  y = Reduce(max, over the windows of Pad(x))
After:   y = Convolution(x, w), a max/max layer with one channel in each group

Each weight is -0, the one number whose addition changes nothing.
The Pad and the view stay in the graph, unused.
"""

import math
from dataclasses import replace

import numpy as np

from tropc.ir.expression import IDENTITY
from tropc.ir.graph import Graph
from tropc.ir.operations import (
    FLOAT32,
    REDUCER_IDENTITY,
    Arithmetic,
    Convolution,
    Operation,
    Pad,
    Reduce,
    Restride,
    Value,
)

_LEAST_OVERLAP = 9  # windows that hold each input


def _slides(view: Restride, op: Reduce) -> bool:
    """Whether the view is [N, C, *positions, *taps], from its input's corner, with the taps reduced."""
    rank = len(view.x.shape)
    axes, steps = zip(*view.steps, strict=True)
    return (
        3 <= rank <= 5
        and axes == (*range(rank), *range(2, rank))
        and steps[:2] == (1, 1)
        and min(steps) > 0
        and not any(view.starts)
        and op.axes == tuple(range(rank, len(axes)))
        and op.output.shape == view.output.shape[:rank]
        and op.output.shape[:2] == view.x.shape[:2]
    )


def _as_convolution(op: Operation, producers: dict[Value, Operation]) -> Convolution | None:
    if not isinstance(op, Reduce) or op.reducer not in ("min", "max") or op.expression != IDENTITY:
        return None
    view = producers.get(op.operands[0])
    is_float = all(value.dtype == FLOAT32 for value in (op.output, *op.inputs))
    if not (is_float and len(op.operands) == 1 and isinstance(view, Restride) and _slides(view, op)):
        return None
    rank, channels, steps = len(view.x.shape), view.x.shape[1], tuple(step for _, step in view.steps)
    kernel, strides = view.output.shape[rank:], steps[2:rank]
    if math.prod(kernel) < _LEAST_OVERLAP * math.prod(strides):
        return None
    layer = Convolution(
        name=op.name,
        kind=op.kind,
        output=op.output,
        fused=op.fused,
        arithmetic=Arithmetic("add", op.reducer, op.reducer),
        x=view.x,
        w=Value.constant(op.name, np.full((channels, 1, *kernel), -0.0, FLOAT32)),
        epilogue=op.epilogue,
        extras=op.extras,
        strides=strides,
        dilations=steps[rank:],
        pads=((0, 0),) * (rank - 2),
        groups=channels,
    )
    pad = producers.get(view.x)
    if not isinstance(pad, Pad) or pad.mode != "constant" or any(map(any, pad.pads[:2])):
        return layer
    is_skipped = pad.value == REDUCER_IDENTITY[op.reducer]
    return replace(layer, x=pad.x, pads=pad.pads[2:], pad_value=None if is_skipped else pad.value)


def pooling_as_flat_layers(graph: Graph) -> Graph:
    producers = graph.producers()
    return replace(graph, operations=tuple(_as_convolution(op, producers) or op for op in graph.operations))
