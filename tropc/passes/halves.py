"""Give tropical layers operands of float16. docs/precision.md has the rules.

Before:  y = Contraction(x: float32, w: float32), which adds x and w
After:   y = Contraction(to_float16(x), to_float16(w)), whose result is still float32

Rounding keeps the order of values, so it moves back past moves and pooling, and fuses into the operation that
computed x. The tensors in between are then half the size.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.expression import IDENTITY
from tropc.ir.graph import Graph
from tropc.ir.operations import (
    FLOAT16,
    Concat,
    Contraction,
    Convolution,
    Gather,
    Move,
    Operation,
    Reduce,
    Value,
    selected_by,
)
from tropc.ir.recursion import Deep, in_turn, unwound


@np.errstate(over="ignore")
def _rounded(number: float) -> float:
    return float(np.float16(number))


def _commutes_with_rounding(op: Operation) -> bool:
    if isinstance(op, Reduce):
        is_plain = op.expression == op.epilogue == IDENTITY and len(op.inputs) == 1
        return is_plain and op.reducer in ("min", "max")
    return isinstance(op, Move | Concat) and not isinstance(op, Gather)


class _Rounder:
    def __init__(self, graph: Graph) -> None:
        self.operations: list[Operation] = []
        self._users, self._producers = graph.users(), graph.producers()
        self._halves: dict[Value, Value] = {}
        # Values that only one operation reads, and whose rounding would fuse into another, or be folded.
        self._free = set[Value]()
        for op in graph.operations:
            passed = op.inputs if _commutes_with_rounding(op) else ()
            if self._sole_producer(op.output) and all(v.data is not None or v in self._free for v in passed):
                self._free.add(op.output)

    def _sole_producer(self, value: Value) -> Operation | None:
        return self._producers.get(value) if len(self._users[value]) == 1 else None

    def _converted(self, value: Value, reader: Operation) -> Deep[Value]:
        op = self._sole_producer(value)
        if op and _commutes_with_rounding(op) and value in self._free:
            halves = yield in_turn(self._half(each, op) for each in selected_by(op))
            return Builder.for_layer_of(op, self.operations).select_from(op, halves)
        layer = op if op and not _commutes_with_rounding(op) else reader
        if value.data is not None:
            with np.errstate(over="ignore"):
                return Value.constant(value.name, value.data.astype(FLOAT16))
        return Builder.for_layer_of(layer, self.operations).apply("to_float16", value)

    def _half(self, value: Value, reader: Operation) -> Deep[Value]:
        if value not in self._halves:
            self._halves[value] = yield self._converted(value, reader)
        return self._halves[value]

    def layer(self, op: Contraction) -> Contraction:
        if isinstance(op, Convolution) and op.pad_value is not None:
            op = replace(op, pad_value=_rounded(op.pad_value))
        return replace(op, x=unwound(self._half(op.x, op)), w=unwound(self._half(op.w, op)))


def in_halves(graph: Graph, layers: Collection[Contraction]) -> Graph:
    """`layers` are tropical."""
    rounder = _Rounder(graph)
    for op in graph.operations:
        changed = rounder.layer(op) if isinstance(op, Contraction) and op in layers else op
        rounder.operations.append(changed)
    return replace(graph, operations=tuple(rounder.operations)).pruned()
