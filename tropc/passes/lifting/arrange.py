"""Emit the free views that pick given elements of a value."""

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.operations import Value
from tropc.ir.progressions import fit_progressions
from tropc.ir.view import row_major_strides
from tropc.passes.lifting.misses import Miss, NotLifted

Runs = list[tuple[int, int]]


def reshaped(builder: Builder, x: Value, shape: tuple[int, ...]) -> Value:
    return x if x.shape == shape else builder.reshape(x, shape)


def _restrided(builder: Builder, x: Value, start: int, runs: Runs) -> Value | None:
    """A view in which each run keeps to one axis of `x`, if there is one."""
    strides = row_major_strides(x.shape)
    starts = [int(coordinate) for coordinate in np.unravel_index(start, x.shape)]
    lowest, highest, steps = list(starts), list(starts), []
    for count, step in runs:
        axis = next(axis for axis, stride in enumerate(strides) if step % stride == 0)
        steps.append((axis, step // strides[axis]))
        (highest if step > 0 else lowest)[axis] += (count - 1) * step // strides[axis]
    if min(lowest) < 0 or any(high >= extent for high, extent in zip(highest, x.shape, strict=True)):
        return None
    return builder.restride(x, [count for count, _ in runs], starts, steps)


def arrange(builder: Builder, x: Value, indices: np.ndarray) -> Value:
    """`x.flat[indices]`, with no operation if that is `x`."""
    if indices.size == x.size and np.array_equal(indices.ravel(), np.arange(x.size)):
        return reshaped(builder, x, indices.shape)
    if fitted := fit_progressions(indices):
        # Flattening can cost a copy, as `x` may be stored in any axis order.
        view = _restrided(builder, x, *fitted) if x.shape else None
        if view := view or _restrided(builder, builder.reshape(x, [x.size]), *fitted):
            return reshaped(builder, view, indices.shape)
    raise NotLifted(Miss.UNEVEN)
