"""Merge elementwise operations into their neighbours. The arithmetic and its order do not change.

Before:  t = Contraction or Reduce(...);  y = Elementwise(t, others...)
After:   y = Contraction or Reduce(...), with the expression as its epilogue
Only if nothing else reads `t`, `t` is not broadcast, and what was multiplication-free stays so.

Before:  t = Elementwise(operands...);  y = Elementwise or Reduce(t, others...)
After:   y = Elementwise or Reduce(operands..., others...)
Only if `t` is not broadcast, and nothing else reads it or it is larger than all of its operands: such a
tensor is cheaper to compute again than to store.
"""

from dataclasses import replace

import numpy as np

from tropc.ir.counts import multiplies
from tropc.ir.expression import Expression, Operand, calls, substitute
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import (
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    Contraction,
    Elementwise,
    Operation,
    Reduce,
    Value,
)

# An epilogue is repeated for every register of a tile, so its size multiplies the code's.
MAX_CALLS = 24
MAX_OPERANDS = 8


def _compose(
    consumer: Elementwise | Reduce, value: Value, inner: Expression, operands: list[Value]
) -> Expression | None:
    """The consumer's expression with `inner` for `value`. Its other operands are added to `operands`."""
    operands += [other for other in consumer.operands if other is not value and other not in operands]
    arguments = [inner if other is value else Operand(operands.index(other)) for other in consumer.operands]
    expression = substitute(consumer.expression, arguments)
    return expression if len(calls(expression)) <= MAX_CALLS and len(operands) <= MAX_OPERANDS else None


def _kinds(layer: Operation, other: Operation) -> tuple[str, ...]:
    # One node can import as several operations, as a convolution and its bias do.
    return (*layer.fused, *([] if other.name == layer.name else [other.kind]), *other.fused)


def _as_epilogue(producer: Contraction | Reduce, consumer: Elementwise) -> Operation | None:
    if producer.output.shape != consumer.output.shape or (multiplies(consumer) and not multiplies(producer)):
        return None
    if isinstance(producer, Contraction):
        types = (FLOAT32, FLOAT16) if producer.x.dtype.kind == "f" else (FLOAT32, INT8, INT16, INT32)
        if any(value.dtype not in types for value in (consumer.output, *consumer.inputs)):
            return None
    operands = [producer.output, *producer.extras]
    epilogue = _compose(consumer, producer.output, producer.epilogue, operands)
    if epilogue is None:
        return None
    fused = _kinds(producer, consumer)
    return replace(
        producer, output=consumer.output, fused=fused, epilogue=epilogue, extras=tuple(operands[1:])
    )


def _inlined(producer: Elementwise, consumer: Elementwise | Reduce) -> Operation | None:
    operands = list(producer.operands)
    expression = _compose(consumer, producer.output, producer.expression, operands)
    layer: Operation
    other: Operation
    if isinstance(consumer, Reduce):
        keeps_shape = (
            producer.output.shape == consumer.domain == np.broadcast_shapes(*(v.shape for v in operands))
        )
        layer, other = consumer, producer
    else:
        keeps_shape = producer.output.shape == consumer.output.shape
        layer, other = producer, consumer
    if not expression or not keeps_shape:
        return None
    return replace(
        consumer,
        name=layer.name,
        kind=layer.kind,
        fused=_kinds(layer, other),
        expression=expression,
        operands=tuple(operands),
    )


def _merged(
    producer: Operation | None, consumer: Elementwise | Reduce, users: list[Operation | Port]
) -> Operation | None:
    if isinstance(producer, Contraction | Reduce) and isinstance(consumer, Elementwise) and len(users) == 1:
        return _as_epilogue(producer, consumer)
    if not isinstance(producer, Elementwise):
        return None
    if len(users) == 1 or (
        producer.expands and all(isinstance(user, Elementwise | Reduce) for user in users)
    ):
        return _inlined(producer, consumer)
    return None


def fuse(graph: Graph) -> Graph:
    users = graph.users()
    # A merged operation takes the consumer's place in the order, where all of its operands exist.
    producers: dict[Value, Operation] = {}
    for operation in graph.operations:
        for value in operation.inputs:
            if isinstance(operation, Elementwise | Reduce) and value in operation.operands:
                operation = _merged(producers.get(value), operation, users[value]) or operation
        producers[operation.output] = operation
    return replace(graph, operations=tuple(producers.values())).pruned()
