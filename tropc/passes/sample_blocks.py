"""Run the samples of a large batch eight at a time, where dense layers would read their weights for each.

Before:  for each sample: y[1, N] = x[1, K] * W
After:   for each block:  y[8, N] = x[8, K] * W;  and the graph for one sample serves what is left over

Only if every tensor has the batch as its first axis, and dense layers are much of the work.
"""

from dataclasses import fields, replace
from typing import Any

from tropc.ir.graph import Graph, Port
from tropc.ir.operations import (
    Concat,
    Contraction,
    Convolution,
    Elementwise,
    Gather,
    Lookup,
    MatMul,
    Operation,
    Reduce,
    Restride,
    Transpose,
    Value,
)
from tropc.ir.view import MAX_BUFFER_ELEMENTS

BLOCK_BITS = 3
BLOCK = 1 << BLOCK_BITS
MOST_GROWTH = 1.25  # of the constants, through layers that a block packs in another way
_CACHED_BYTES = 32 << 10  # weights that stay in the first-level cache from one sample to the next
_LEAST_DENSE_SHARE = 0.2


def _is_dense_layer(op: Operation) -> bool:
    return isinstance(op, MatMul) and op.w.data is not None and len(op.w.shape) == 2


def _is_worth_it(graph: Graph) -> bool:
    """Blocks multiply the arena, so a sample's tensors must be small beside the weights."""
    contractions = [op for op in graph.operations if isinstance(op, Contraction)]
    weights = sum(op.w.nbytes for op in contractions if _is_dense_layer(op) and op.x.size == op.channels)
    work = sum(op.output.size * op.channels * op.taps * op.w.dtype.itemsize for op in contractions)
    largest = max((op.output.nbytes for op in graph.operations), default=0)
    return weights > max(_CACHED_BYTES, _LEAST_DENSE_SHARE * work, 2 * BLOCK * largest)


def _carries_first_axis(op: Operation) -> bool:
    """Whether it takes each index of its run-time inputs' first axis to the same of its output, alone."""
    fed, rank = [value for value in op.inputs if value.data is None], len(op.output.shape)
    if not fed or any(value.shape[:1] != (1,) for value in (op.output, *fed)):
        return False

    def aligned(values: tuple[Value, ...], rank: int) -> bool:
        return all(len(value.shape) == rank for value in values if value.data is None)

    match op:
        case Contraction():
            is_shared = op.w.data is not None and not (isinstance(op, Convolution) and op.scale in fed)
            return is_shared and op.x in fed and len(op.x.shape) >= rank and aligned(op.extras, rank)
        case Elementwise():
            return aligned(op.operands, rank)
        case Reduce():
            has_batch = any(value in fed for value in op.operands) and 0 not in op.axes
            return has_batch and aligned(op.operands, len(op.domain)) and aligned(op.extras, rank)
        case Concat():
            return op.axis != 0 and len(fed) == len(op.parts)
        case Transpose():
            return op.order[0] == 0
        case Lookup():
            return True
        case Gather():
            return op.axis != 0 and op.indices.data is not None
    return True


def in_blocks(graph: Graph) -> Graph | None:
    """The graph for a block, with an operation for each of `graph`'s, or None if there should be none."""
    ports = graph.inputs + graph.outputs
    if not all(port.batched and port.value.data is None and port.value.shape[:1] == (1,) for port in ports):
        return None
    if any(port.value.size * BLOCK > MAX_BUFFER_ELEMENTS for port in ports):
        return None
    if not _is_worth_it(graph) or not all(map(_carries_first_axis, graph.operations)):
        return None
    values = [*(port.value for port in graph.inputs), *(op.output for op in graph.operations)]
    grown = {value: replace(value, shape=(BLOCK, *value.shape[1:])) for value in values}

    def grow(field: Any) -> Any:
        if isinstance(field, tuple):
            return tuple(map(grow, field))
        return grown.get(field, field) if isinstance(field, Value) else field

    def for_block(op: Operation) -> Operation:
        op = replace(op, **{field.name: grow(getattr(op, field.name)) for field in fields(op)})
        return replace(op, steps=((0, 1), *op.steps[1:])) if isinstance(op, Restride) else op

    def grown_ports(ports: tuple[Port, ...]) -> tuple[Port, ...]:
        return tuple(replace(port, value=grown[port.value]) for port in ports)

    operations = tuple(map(for_block, graph.operations))
    return replace(
        graph, inputs=grown_ports(graph.inputs), operations=operations, outputs=grown_ports(graph.outputs)
    )
