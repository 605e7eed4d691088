"""Move a reduction up to the broadcast that it reads, so that it can be lifted or fused there.

Before:  Reduce(Concat(a, b))        Reduce max(maximum(a, b))        Reduce(f(a, constant))
After:   Reduce(a) with Reduce(b)    maximum(Reduce(a), Reduce(b))    f(Reduce(a), constant)

Only if `a` or `b` comes from a broadcast, and nothing else reads what is passed over. In the third form the
constant is finite and the same along the reduced axes, and `f` either never decreases, which commutes
exactly with min and max, or adds, under a sum.
"""

from dataclasses import replace
from math import prod

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.expression import Operand, call
from tropc.ir.graph import Graph
from tropc.ir.operations import (
    FLOAT32,
    REDUCER_FUNCTION,
    Concat,
    Elementwise,
    Move,
    Operation,
    Reduce,
    Value,
    single_call,
)
from tropc.ir.recursion import Deep, in_turn, unwound

_X, _Y = Operand(0), Operand(1)


def _arguments(op: Operation | None) -> tuple[str, list[Value]]:
    """The function and arguments of a float operation that is one call on two of them."""
    called = single_call(op) if op and op.output.dtype == FLOAT32 else None
    return called if called and len(called[1]) == 2 else ("", [])


class _Distribution:
    def __init__(self, graph: Graph) -> None:
        self.users = graph.users()
        self.producers: dict[Value, Operation] = {}
        self.wide: set[Value] = set()  # broadcasts, and what is computed from them short of a contraction

    def _keep(self, op: Operation) -> None:
        self.producers[op.output] = op
        expands = isinstance(op, Elementwise) and op.expands
        if expands or (
            isinstance(op, Elementwise | Move | Concat | Reduce) and not self.wide.isdisjoint(op.inputs)
        ):
            self.wide.add(op.output)

    def _commuting_constant(self, function: str, x: Value, other: Value, op: Reduce) -> np.ndarray | None:
        """What `other` becomes on the far side of the reduction, if `function(x, other)` can move there."""
        if other.data is None or x not in self.wide or not np.isfinite(other.data).all():
            return None
        data = other.data.reshape((1,) * (len(x.shape) - other.data.ndim) + other.shape)
        if np.broadcast_shapes(x.shape, data.shape) != x.shape or any(
            data.shape[axis] > 1 for axis in op.axes
        ):
            return None
        if len(op.output.shape) < len(op.domain):
            data = data.squeeze(op.axes)
        if op.reducer == "sum" and function in ("add", "subtract"):
            return data * prod(x.shape[axis] for axis in op.axes)
        rises = function in ("add", "subtract", "maximum", "minimum") or (
            function in ("multiply", "divide") and (data > 0).all()
        )
        return data if rises and op.reducer in ("min", "max") else None

    def _distributed(self, builder: Builder, x: Value, op: Reduce) -> Deep[Value | None]:
        producer = self.producers.get(x) if x in self.wide and len(self.users[x]) <= 1 else None
        combine, keeps_axes = REDUCER_FUNCTION[op.reducer], len(op.output.shape) == len(op.domain)

        def reduced(part: Value) -> Deep[Value]:
            distributed = yield self._distributed(builder, part, op)
            return distributed or builder.reduce(part, op.reducer, op.axes, keep_axes=keeps_axes)

        def combined(parts: list[Value]) -> Deep[Value]:
            total = yield reduced(parts[0])
            for part in parts[1:]:
                total = builder.elementwise(call(combine, _X, _Y), total, (yield reduced(part)))
            return total

        if isinstance(producer, Concat):
            if producer.axis in op.axes:
                return (yield combined(list(producer.parts)))
            dropped = 0 if keeps_axes else sum(axis < producer.axis for axis in op.axes)
            return builder.concat((yield in_turn(map(reduced, producer.parts))), producer.axis - dropped)
        function, arguments = _arguments(producer)
        if function == combine and all(each in self.wide and each.shape == x.shape for each in arguments):
            return (yield combined(arguments))
        orders = [arguments] if function in ("subtract", "divide") else [arguments, arguments[::-1]]
        for first, second in filter(None, orders):
            if (constant := self._commuting_constant(function, first, second, op)) is not None:
                total = yield reduced(first)
                return builder.elementwise(call(function, _X, _Y), total, builder.array(constant))
        return None

    def add(self, op: Operation) -> None:
        builder = Builder(op.name, op.kind, op.output.name)
        if isinstance(op, Reduce) and unwound(self._distributed(builder, op.operands[0], op)):
            for each in builder.ending_in(op.output):
                self._keep(each)
        else:
            self._keep(op)


def distribute_reductions(graph: Graph) -> Graph:
    """On a graph that is not yet fused. Returns the same object if nothing changes."""
    distribution = _Distribution(graph)
    for operation in graph.operations:
        distribution.add(operation)
    operations = tuple(distribution.producers.values())
    return graph if operations == graph.operations else replace(graph, operations=operations).pruned()
