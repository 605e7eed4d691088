"""Compute some of a transform's points, in the collapsed form or through the planes that they switch in."""

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.operations import MatMul, Value
from tropc.ir.stages import emit_stages
from tropc.passes.cspnn.transform import Transform

# A weight that is picked at run time is copied, and then read.
_PICKING_COST = 2


def staged_cost(transform: Transform) -> int:
    """Costs count the values that pass through memory for one sample, since each weight is used once."""
    return sum(stage.w.size + 2 * stage.output.size // transform.batch for stage in transform.stages)


def _collapses(transform: Transform, at_run_time: bool) -> bool:
    """Points that are picked at run time need every point's row stored, which must not enlarge the bundle."""
    stored = len(np.unique(transform.representatives)) * transform.pixels if at_run_time else 0
    return transform.distributes and stored <= staged_cost(transform)


def points_cost(transform: Transform, count: int, *, at_run_time: bool) -> int:
    """What `compute_points` costs for `count` points."""
    if _collapses(transform, at_run_time):
        return count * (transform.pixels * (_PICKING_COST if at_run_time else 1) + 2)
    # A point's factors shrink from layer to layer, and each is as large as the input of its stage.
    sizes = np.cumprod([stage.channels for stage in reversed(transform.stages)])
    return count * int(_PICKING_COST * sizes.sum() + 2 * sizes[:-1].sum() + 2)


def _collapsed(builder: Builder, transform: Transform, points: Value) -> Value | None:
    stored, rows = np.unique(transform.representatives, return_inverse=True)
    matrix = transform.collapsed(stored if points.data is None else points.data)
    if matrix is None:
        return None
    w = builder.array(matrix)
    if points.data is None:
        w = builder.gather(w, builder.gather(builder.array(rows, np.int32), points, 0), 0)
    x = builder.reshape(transform.images(builder), [transform.batch, transform.pixels])
    return builder.emit(
        MatMul,
        [transform.batch, points.size],
        arithmetic=transform.arithmetic,
        x=x,
        w=builder.transpose(w, [1, 0]),
    )


def _switched(builder: Builder, transform: Transform, points: Value) -> Value:
    """Stages in which each point has a plane of its own."""
    weights = []
    for table, rows in transform.factor_tables(builder):
        factors = builder.gather(table, builder.gather(builder.array(rows, np.int32), points, 0), 0)
        count, jy, jx, uy, ux = factors.shape
        weights.append(builder.reshape(factors, [count, jy, 1, jx, uy, ux]))
    y = emit_stages(builder, transform.images(builder), weights, transform.arithmetic)
    return builder.reshape(y, [transform.batch, points.size])


def compute_points(builder: Builder, transform: Transform, points: Value) -> Value:
    """[N, len(points)], for a vector of point numbers."""
    collapses = _collapses(transform, at_run_time=points.data is None)
    return (collapses and _collapsed(builder, transform, points)) or _switched(builder, transform, points)
