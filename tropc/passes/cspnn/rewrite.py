"""Compute only the points of a CSPNN that are read, each once, if that is cheaper than all of its stages.

Before:  y = stages(x);  z = moves(y), which may end in a Gather with run-time indices
After:   t = MatMul(x, the rows of the collapsed matrix that z reads);  z = Gather(t, constant)

Where the weights cannot be collapsed, t comes from stages that hold only the planes of those points.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import Gather, InnerProduct, Operation, Value
from tropc.ir.reference import run_operation
from tropc.passes.cspnn.forms import compute_points, points_cost, staged_cost
from tropc.passes.cspnn.hoisting import Selection, hoist_selections
from tropc.passes.cspnn.transform import Transform

Users = dict[Value, list[Operation | Port]]


@dataclass(frozen=True)
class _Reading:
    """An operation whose result is made of the transform's outputs, and is used as it is.

    `samples` and `points` say which outputs: those of its result, or if it picks at run time, of its input.
    """

    op: Operation
    samples: np.ndarray
    points: np.ndarray

    @property
    def picks(self) -> bool:
        return isinstance(self.op, Gather) and self.op.indices.data is None


def _readings(last: Operation, positions: np.ndarray, points: int, users: Users) -> Iterator[_Reading]:
    """`positions` is where each element of an operation's result lies in the transform's."""

    def is_followed(user: Operation | Port, samples: np.ndarray) -> bool:
        if isinstance(user, Gather) and user.indices.data is None:
            return not np.ptp(samples, user.axis).any()
        return isinstance(user, Selection) and user.output.size <= user.x.size

    pending = [(last, positions)]
    while pending:
        op, positions = pending.pop()
        reading = _Reading(op, *np.divmod(positions, points))
        if reading.picks or not all(is_followed(user, reading.samples) for user in users[op.output]):
            yield reading
            continue
        for user in reversed(users[op.output]):
            assert isinstance(user, Operation)
            picks = replace(reading, op=user).picks
            pending.append((user, positions if picks else run_operation(user, {op.output: positions})))


def _choices(reading: _Reading) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For a run-time pick: the points behind each index, as a table with the fewest columns. Then, for the
    elements that one index picks, their columns in that table and their samples."""
    assert isinstance(reading.op, Gather)
    points, samples = (np.moveaxis(each, reading.op.axis, 0) for each in (reading.points, reading.samples))
    table, seen = points.reshape(len(points), -1), dict[bytes, int]()
    firsts = [seen.setdefault(column.tobytes(), number) for number, column in enumerate(table.T)]
    kept, columns = np.unique(firsts, return_inverse=True)
    return table[:, kept], columns.reshape(points.shape[1:]), samples[0]


def _arranged(op: Operation, computed: Value, samples: np.ndarray, columns: np.ndarray) -> list[Operation]:
    """Operations that give `op`'s result as computed[samples, columns]."""
    builder = Builder(op.name, op.kind, op.output.name)
    positions = samples * computed.shape[1] + columns
    if np.array_equal(positions.ravel(), np.arange(computed.size)):
        builder.reshape(computed, op.output.shape)
    else:
        builder.gather(builder.reshape(computed, [computed.size]), builder.array(positions, np.int64), 0)
    return builder.ending_in(op.output)


def _picked(reading: _Reading, transform: Transform, builder: Builder) -> list[Operation]:
    op = reading.op
    assert isinstance(op, Gather)
    table, columns, samples = _choices(reading)
    points = builder.gather(builder.array(table, np.int32), op.indices, 0)
    computed = compute_points(builder, transform, builder.reshape(points, [points.size]))
    starts = np.arange(0, points.size, table.shape[1]).reshape(-1, *[1] * columns.ndim)
    samples, columns = (
        np.moveaxis(each, 0, op.axis).reshape(op.output.shape)
        for each in np.broadcast_arrays(samples, starts + columns)
    )
    return [*builder.emitted, *_arranged(op, computed, samples, columns)]


def _replacements(transform: Transform, users: Users) -> dict[Value, list[Operation]]:
    last = transform.stages[-1]
    positions = np.arange(last.output.size).reshape(last.output.shape)
    readings = list(_readings(last, positions, transform.points, users))
    fixed, picking = ([each for each in readings if each.picks == wanted] for wanted in (False, True))
    same = transform.representatives

    def needed_by(readings: list[_Reading]) -> np.ndarray:
        """In order of first use, which often leaves nothing to rearrange."""
        wanted = same[np.concatenate([np.zeros(0, int), *(each.points.ravel() for each in readings)])]
        return wanted[np.sort(np.unique(wanted, return_index=True)[1])]

    def cost(fixed: list[_Reading], picking: list[_Reading]) -> int:
        counts = (each.op.inputs[1].size * _choices(each)[0].shape[1] for each in picking)
        picks = sum(points_cost(transform, count, at_run_time=True) for count in counts)
        return points_cost(transform, len(needed_by(fixed)), at_run_time=False) + picks

    # Many run-time indices cost more than computing every point that they could pick.
    everything = [_Reading(last, *np.divmod(positions, transform.points))]
    fixed, picking = min((fixed, picking), (everything, []), key=lambda option: cost(*option))
    if cost(fixed, picking) >= staged_cost(transform):
        return {}

    replacements: dict[Value, list[Operation]] = defaultdict(list)
    if fixed:
        builder, needed = Builder(last.name, last.kind, last.output.name), needed_by(fixed)
        computed = compute_points(builder, transform, builder.array(needed, np.int64))
        replacements[last.output] += builder.emitted
        column_of = np.zeros(transform.points, int)
        column_of[needed] = np.arange(len(needed))
        for each in fixed:
            replacements[each.op.output] += _arranged(
                each.op, computed, each.samples, column_of[same[each.points]]
            )
    for each in picking:
        replacements[each.op.output] += _picked(
            each, transform, Builder(last.name, last.kind, last.output.name)
        )
    return replacements


def choose_cspnn_forms(graph: Graph) -> Graph:
    graph = hoist_selections(graph)
    for name in dict.fromkeys(op.name for op in graph.operations if isinstance(op, InnerProduct)):
        stages = [op for op in graph.operations if isinstance(op, InnerProduct) and op.name == name]
        # With a constant input, the first stages may have been folded away.
        if stages[0].x.data is None:
            graph = graph.spliced(_replacements(Transform(stages), graph.users()))
    return graph
