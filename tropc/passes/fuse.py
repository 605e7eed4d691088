"""Merge elementwise operations into the operation that feeds them.

Before:  t = Contraction or Elementwise(...);  y = Elementwise(t, others...)
After:   y = Contraction or Elementwise(..., others...), with the second expression applied to the first.

Only if nothing else reads `t`, `t` is not broadcast, and a multiplication-free contraction stays so.
The arithmetic and its order do not change.
"""

from dataclasses import replace

from tropc.ir.counts import multiplies
from tropc.ir.expression import Expression, Operand, calls, substitute
from tropc.ir.graph import Graph
from tropc.ir.operations import Contraction, Elementwise, Operation, Value

# An epilogue is repeated for every register of a tile, so its size multiplies the code's.
MAX_CALLS = 24


def _merge(producer: Operation, consumer: Elementwise) -> Operation | None:
    if producer.output.shape != consumer.output.shape:
        return None
    if isinstance(producer, Contraction) and (multiplies(producer) or not multiplies(consumer)):
        first, operands = producer.epilogue, [producer.output, *producer.extras]
    elif isinstance(producer, Elementwise):
        first, operands = producer.expression, list(producer.operands)
    else:
        return None

    def operand(value: Value) -> Expression:
        if value is producer.output:
            return first
        if value not in operands:
            operands.append(value)
        return Operand(operands.index(value))

    expression = substitute(consumer.expression, [operand(value) for value in consumer.operands])
    if len(calls(expression)) > MAX_CALLS:
        return None
    # One node can import as several operations, as a convolution and its bias do.
    kinds = consumer.fused if consumer.name == producer.name else (consumer.kind, *consumer.fused)
    merged = replace(producer, output=consumer.output, fused=(*producer.fused, *kinds))
    if isinstance(merged, Contraction):
        return replace(merged, epilogue=expression, extras=tuple(operands[1:]))
    return replace(merged, expression=expression, operands=tuple(operands))


def fuse(graph: Graph) -> Graph:
    users = graph.users()
    # A merged operation takes the consumer's place in the order, where all of its operands exist.
    producers: dict[Value, Operation] = {}
    for operation in graph.operations:
        if isinstance(operation, Elementwise):
            for value in operation.operands:
                if (
                    value in producers
                    and len(users[value]) == 1
                    and (merged := _merge(producers[value], operation))
                ):
                    del producers[value]
                    operation = merged
                    break
        producers[operation.output] = operation
    return replace(graph, operations=tuple(producers.values()))
