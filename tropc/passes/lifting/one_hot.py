"""Spell a convolution that only copies its input as moves.

Before:  y = Convolution(x, w), where each filter is a single 1 among zeros
After:   y = Gather(the windows of x)

This drops the NaN that 0 * inf makes in the convolution. Where the model guards against that NaN, the
moves replace the guard too.
"""

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.graph import Graph
from tropc.ir.operations import Convolution, Elementwise, Operation, Reshape, Value
from tropc.passes.lifting.guards import copies_its_input, unguarded


def _windows(builder: Builder, copy: Convolution, x: Value) -> Value:
    assert copy.w.data is not None
    (batch, channels), kernel, positions = x.shape[:2], copy.w.shape[2:], copy.output.shape[2:]
    padded = builder.pad(x, ((0, 0), (0, 0), *copy.pads), value=copy.pad_value or 0)
    steps = [(0, 1), (1, 1), *enumerate(copy.dilations, 2), *enumerate(copy.strides, 2)]
    windows = builder.restride(padded, [batch, channels, *kernel, *positions], [0] * len(x.shape), steps)
    filters = copy.w.data.reshape(copy.groups, -1, copy.channels * copy.taps)
    picked = filters.argmax(axis=-1) + np.arange(copy.groups)[:, None] * filters.shape[-1]
    columns = builder.reshape(windows, [batch, channels * copy.taps, *positions])
    return builder.gather(columns, builder.array(picked.ravel(), np.int64), axis=1)


def _replayed(last: Operation, x: Value, path: list[Operation]) -> list[Operation]:
    builder = Builder(last.name, last.kind, last.output.name)
    for operation in path:
        match operation:
            case Convolution():
                x = _windows(builder, operation, x)
            case Reshape():
                x = builder.reshape(x, operation.output.shape)
            case Elementwise():
                operands = (x if value.data is None else value for value in operation.operands)
                x = builder.elementwise(operation.expression, *operands)
    return builder.ending_in(last.output)


def spell_as_moves(graph: Graph) -> dict[Value, list[Operation]]:
    """Other operations for the values that have them. The last one in each list defines the value."""
    spellings = {
        op.output: _replayed(op, op.inputs[0], [op]) for op in graph.operations if copies_its_input(op)
    }
    if spellings:
        producers = graph.producers()
        for operation in graph.operations:
            if found := unguarded(operation, producers):
                spellings[operation.output] = _replayed(operation, *found)
    return spellings
