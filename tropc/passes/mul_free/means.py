"""Take the rounding of a mean out of what is centred on it.

Before:  y = x - sum(x) * (1 / n)
After:   d = x - sum(x) * (1 / n);  y = d - sum(d) * (1 / n)

The mean's last bits depend on the order of the sum, and on a product that is only right to a bit or two.
Where the mean dwarfs the deviation, a norm magnifies them. Beside its products, one more sum costs little.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from tropc.ir.builder import Builder
from tropc.ir.expression import Operand, call
from tropc.ir.graph import Graph
from tropc.ir.operations import FLOAT32, Operation, Reduce, Value, single_call

_A, _B = Operand(0), Operand(1)


def _arguments(op: Operation | None, function: str) -> list[Value]:
    called = single_call(op) if op and op.output.dtype == FLOAT32 else None
    return called[1] if called and called[0] == function else []


def _sum_behind(op: Operation, producers: Mapping[Value, Operation]) -> Reduce | None:
    """If `op` subtracts from a tensor its own mean."""
    x, mean = _arguments(op, "subtract") or (None, None)
    if x is None or mean is None or x.shape != op.output.shape:
        return None
    total, factor = _arguments(producers.get(mean), "multiply") or (mean, None)
    summing = producers.get(total)
    if not isinstance(summing, Reduce) or (summing.reducer, summing.operands) != ("sum", (x,)):
        return None
    if factor is None or factor.data is None or factor.size != 1 or len(total.shape) != len(x.shape):
        return None
    return summing if math.isclose(factor.data.item() * x.size, total.size, rel_tol=1e-6) else None


def recentred(graph: Graph) -> Graph:
    """`graph` is split."""
    producers, operations = graph.producers(), list[Operation]()
    for op in graph.operations:
        if (summing := _sum_behind(op, producers)) is None:
            operations.append(op)
            continue
        builder = Builder.for_layer_of(op, operations)
        centred = builder.like(op, FLOAT32)
        total = builder.reduce(centred, "sum", summing.axes, keep_axes=True)
        left = builder.apply("multiply", total, total.size / centred.size)
        finite = builder.elementwise(
            call("where", call("less", call("absolute", _A), math.inf), _A, 0.0), left
        )
        builder.define(op.output, builder.elementwise(call("subtract", _A, _B), centred, finite))
    return replace(graph, operations=tuple(operations))
