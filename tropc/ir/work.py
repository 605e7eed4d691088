"""Each layer's operations and bytes: as written, as compiled, and if it were an ordinary layer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from tropc.ir.counts import count_by_type
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import (
    FLOAT32,
    LINEAR,
    Contraction,
    Convolution,
    Gather,
    Operation,
    Reshape,
    Restride,
    Transpose,
    Value,
)

Work = dict[str, Any]
Groups = list[list[Operation]]
_View = Reshape | Transpose | Restride
# Along a chain of skip connections, the list would grow with the depth.
_MOST_CANDIDATES = 8


class Windows(NamedTuple):
    """What all the windows of a tropical operation take, before its channels are reduced."""

    adds: int
    compares: int


# By encoded operation, for those whose kernels depart from the operator's formulas.
Shortcuts = Mapping[Operation, Windows]


def _bytes_read(value: Value, ops: Sequence[Operation]) -> int:
    """A slice or a gather reads no more than it yields."""
    picked = (
        op.output.nbytes if isinstance(op, Restride | Gather) and op.x is value else value.nbytes
        for op in ops
        if value in op.inputs
    )
    return min(value.nbytes, sum(picked))


def _work(
    ops: Sequence[Operation], users: Mapping[Value, list[Operation | Port]], counts: dict[str, dict[str, int]]
) -> Work:
    """What enters or leaves the layer moves once. A layer that is only another view moves nothing."""
    made = {op.output for op in ops}
    read = {value for op in ops for value in op.inputs} - made
    handed_on = [value for value in made if any(user not in ops for user in users[value])]
    moved = sum(_bytes_read(value, ops) for value in read) + sum(value.nbytes for value in handed_on)
    return {
        "operations": counts,
        "weight_bytes": sum(value.nbytes for value in read if value.data is not None),
        "moved_bytes": 0 if all(isinstance(op, _View) for op in ops) else moved,
    }


def _nearest_layers(
    ops: Sequence[Operation], neighbours: Callable[[Operation], list[Operation]], own: Mapping[Operation, int]
) -> dict[Operation, list[int]]:
    """The nearest first. Neighbours come earlier among `ops`."""
    nearest: dict[Operation, list[int]] = {}
    for op in ops:
        beyond = (
            number for rank in zip_longest(*map(nearest.__getitem__, neighbours(op))) for number in rank
        )
        found = [own[op]] if op in own else [number for number in dict.fromkeys(beyond) if number is not None]
        nearest[op] = found[:_MOST_CANDIDATES]
    return nearest


def _grouped_like(layers: Groups, graph: Graph) -> Groups:
    """Of another form of the model. An operation with no layer of its own joins the one that took it in."""
    ops, users, producers = graph.operations, graph.users(), graph.producers()
    numbers = {(first.name, first.kind): number for number, (first, *_) in enumerate(layers)}
    own = {op: numbers[op.name, op.kind] for op in ops if (op.name, op.kind) in numbers}
    before = _nearest_layers(ops, lambda op: [producers[v] for v in op.inputs if v in producers], own)
    after = _nearest_layers(
        ops[::-1], lambda op: [u for u in users[op.output] if isinstance(u, Operation)], own
    )
    groups = defaultdict(list)
    for op in ops:
        near = [*sorted(before[op], reverse=True), *after[op]]
        fusing = (number for number in near if any(op.kind in each.fused for each in layers[number]))
        groups[next(iter([*fusing, *near]), 0)].append(op)
    return [groups[number] for number in range(len(layers))]


def _ordinary(op: Operation) -> Operation:
    if not isinstance(op, Contraction) or op.arithmetic == LINEAR:
        return op
    w = op.w if op.w.dtype == op.x.dtype else replace(op.w, dtype=op.x.dtype)
    op = replace(op, arithmetic=LINEAR, w=w)
    return replace(op, scale=None) if isinstance(op, Convolution) else op


def _each_layer(graph: Graph, groups: Groups, *, ordinary: bool = False) -> list[Work]:
    twins = {op: _ordinary(op) if ordinary else op for op in graph.operations}
    users = {
        value: [twins[user] if isinstance(user, Operation) else user for user in its_users]
        for value, its_users in graph.users().items()
    }
    groups = [[twins[op] for op in ops] for ops in groups]
    return [_work(ops, users, count_by_type(ops)) for ops in groups]


def _encoded_twins(graph: Graph, encoded: Graph) -> dict[Contraction, Contraction]:
    plain, coded = (
        [op for op in each.operations if isinstance(op, Contraction)] for each in (graph, encoded)
    )
    return dict(zip(plain, coded, strict=True))


def _operand_types(graph: Graph, encoded: Graph) -> dict[Operation, np.dtype]:
    return {op: twin.arithmetic.packed or twin.x.dtype for op, twin in _encoded_twins(graph, encoded).items()}


def _spared(graph: Graph, encoded: Graph, shortcuts: Shortcuts) -> dict[Operation, Windows]:
    spared: dict[Operation, Windows] = {}
    for op, twin in _encoded_twins(graph, encoded).items():
        if done := shortcuts.get(twin):
            count = op.output.size * op.channels
            spared[op] = Windows(count * op.taps - done.adds, count * (op.taps - 1) - done.compares)
    return spared


def _compiled_counts(
    ops: Sequence[Operation], types: Mapping[Operation, np.dtype], spared: Mapping[Operation, Windows]
) -> dict[str, dict[str, int]]:
    counts = count_by_type(ops, types)
    for op in filter(spared.__contains__, ops):
        counts[types[op].name]["add"] -= spared[op].adds
        counts[types[op].name]["compare"] -= spared[op].compares
    return counts


def pairs_of_layers(graph: Graph, encoded: Graph, shortcuts: Shortcuts) -> list[Counter[str]]:
    """By type, how often each layer adds a weight and takes a min or max. Either alone is half a pair."""
    types, spared = _operand_types(graph, encoded), _spared(graph, encoded, shortcuts)
    pairs = [Counter[str]() for _ in graph.layers()]
    for op, number in zip(graph.operations, graph.layer_numbers(graph.operations), strict=True):
        if isinstance(op, Contraction) and op.arithmetic.combine == "add":
            terms = op.output.size * op.channels * op.taps
            pairs[number][types[op].name] += terms - sum(spared.get(op, ())) // 2
    return pairs


def peak_tensor_bytes(graph: Graph) -> int:
    """The most that is alive at once between the inputs and the outputs, if no copy is made for a layout."""
    ports, users = {port.value for port in graph.outputs}, graph.users()
    steps: dict[Operation | Port, int] = {op: step for step, op in enumerate(graph.operations)}
    ends: dict[Operation | Port, int] = {}
    alive = np.zeros(len(steps), np.int64)
    for op in reversed(graph.operations):
        # A view keeps alive what it looks at.
        ends[op] = max(
            (
                ends[user] if isinstance(user, _View) else steps.get(user, len(steps))
                for user in users[op.output]
            ),
            default=steps[op],
        )
        if not isinstance(op, _View) and op.output not in ports:
            alive[steps[op] : ends[op] + 1] += op.output.nbytes
    return int(alive.max(initial=0))


def work_of_layers(graph: Graph, encoded: Graph, shortcuts: Shortcuts) -> list[dict[str, Work]]:
    """For each of the graph's layers. `encoded` is the graph with its operands as the kernels take them."""
    layers, written, types = graph.layers(), graph.written or graph, _operand_types(graph, encoded)
    as_written, users = _grouped_like(layers, written), encoded.users()
    spared = _spared(graph, encoded, shortcuts)
    views = {
        "written": _each_layer(written, as_written),
        "compiled": [
            _work(kernel_ops, users, _compiled_counts(ops, types, spared))
            for ops, kernel_ops in zip(layers, _grouped_like(layers, encoded), strict=True)
        ],
        "ordinary": _each_layer(written, as_written, ordinary=True),
    }
    if any(isinstance(op, Contraction) and op.x.dtype != FLOAT32 for op in graph.operations):
        views["ordinary_narrow"] = _each_layer(graph, layers, ordinary=True)
    return [dict(zip(views, each, strict=True)) for each in zip(*views.values(), strict=True)]
