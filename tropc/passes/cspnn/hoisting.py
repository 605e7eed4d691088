"""Pick a CSPNN's points before the arithmetic on them, so that the transform can see which are read.

Before:  t = Elementwise(stages(x), others...);  y = moves(t), smaller than t
After:   y = Elementwise(moves(stages(x)), moves(others)...)

`t` may be a chain of elementwise operations. Only if nothing but those moves reads it.
"""

from collections.abc import Sequence
from dataclasses import replace

from tropc.ir.builder import Builder
from tropc.ir.graph import Graph
from tropc.ir.operations import (
    Elementwise,
    Gather,
    InnerProduct,
    Operation,
    Reshape,
    Restride,
    Transpose,
    Value,
)
from tropc.ir.recursion import Deep, in_turn, unwound
from tropc.ir.reference import run_operation

Selection = Reshape | Transpose | Restride | Gather


def _from_transforms(graph: Graph) -> set[Value]:
    values = set[Value]()
    for op in graph.operations:
        passes_on = isinstance(op, Selection | Elementwise) and not values.isdisjoint(op.inputs)
        if passes_on or isinstance(op, InnerProduct):
            values.add(op.output)
    return values


def _hoisted(moves: Sequence[Selection], arithmetic: dict[Value, Elementwise]) -> list[Operation]:
    shape, last = moves[0].x.shape, moves[-1]
    builder = Builder(last.name, last.kind, last.output.name)
    done: dict[Value, Value] = {}

    def moved_once(value: Value) -> Deep[Value]:
        if value not in done:
            done[value] = yield moved(value)
        return done[value]

    def moved(value: Value) -> Deep[Value]:
        if value in arithmetic and value.shape == shape:
            operands = tuple((yield in_turn(map(moved_once, arithmetic[value].operands))))
            output = replace(value, shape=last.output.shape)
            builder.emitted.append(replace(arithmetic[value], output=output, operands=operands))
            return output
        value = value if value.shape == shape else builder.expand(value, shape)
        for move in moves:
            op = replace(move, x=value, output=replace(move.output, dtype=value.dtype))
            if all(each.data is not None for each in op.inputs):
                value = builder.array(run_operation(op, {}), value.dtype)
            else:
                builder.emitted.append(op)
                value = op.output
        return value

    unwound(moved(moves[0].x))
    return builder.ending_in(last.output)


def _hoisted_once(graph: Graph) -> Graph | None:
    users, producers, derived = graph.users(), graph.producers(), _from_transforms(graph)
    arithmetic = {v: op for v, op in producers.items() if isinstance(op, Elementwise) and v in derived}
    for op in graph.operations if arithmetic else ():
        if not isinstance(op, Selection) or op.output.size >= op.x.size:
            continue
        moves = [op]
        while len(users[moves[0].x]) == 1 and isinstance(earlier := producers.get(moves[0].x), Selection):
            moves.insert(0, earlier)
        if moves[0].x in arithmetic and len(users[moves[0].x]) == 1 and op.output.size < moves[0].x.size:
            return graph.spliced({op.output: _hoisted(moves, arithmetic)})
    return None


def hoist_selections(graph: Graph) -> Graph:
    while hoisted := _hoisted_once(graph):
        graph = hoisted
    return graph
