"""Tables say something about every term of a layer, such as which element it reads or what is added.

A table has the axes of the value that it describes, then a channel axis and a tap axis. An axis along which
nothing changes has length one. That keeps indices and weights far smaller than their broadcast sum.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tropc.ir.operations import Gather, Operation, Reshape, Restride, Shape, Transpose
from tropc.passes.lifting.misses import Miss, require

MAX_ELEMENTS = 1 << 26
CHANNELS, TAPS = -2, -1


def check_size(shape: Sequence[int]) -> None:
    require(math.prod(shape) <= MAX_ELEMENTS, Miss.TOO_LARGE)


def table_of(array: np.ndarray, shape: Shape) -> np.ndarray:
    """`array` broadcasts to a value of `shape`."""
    return array.reshape(*[1] * (len(shape) - array.ndim), *array.shape, 1, 1)


def spread(table: np.ndarray, shape: Shape, axes: Iterable[int]) -> np.ndarray:
    """Give `axes` their full length in `shape`."""
    extents = list(table.shape)
    for axis in axes:
        extents[axis] = shape[axis]
    check_size(extents)
    return np.broadcast_to(table, extents)


def collapse(table: np.ndarray, axes: Iterable[int]) -> np.ndarray:
    """Give length one to those of `axes` along which the entries turn out not to change."""
    for axis in axes:
        if table.shape[axis] > 1:
            first, *rest = np.split(table, [1, 2], axis)
            if all((part == first).all() for part in rest):
                table = first
    return table


def reshape_broadcast(extents: Shape, before: Shape, after: Shape) -> tuple[Shape, Shape]:
    """For an array that broadcasts to `before`: the least that it must expand to, and that reshaped.

    Axes split and merge in independent runs. Only a run along which the array changes is expanded.
    """
    expanded, reshaped = list(extents), list(after)
    start = new_start = new_stop = 0
    for stop in range(1, len(before) + 1):
        while math.prod(after[:new_stop]) < math.prod(before[:stop]):
            new_stop += 1
        if math.prod(after[:new_stop]) == math.prod(before[:stop]):
            if math.prod(extents[start:stop]) > 1:
                expanded[start:stop] = before[start:stop]
            else:
                reshaped[new_start:new_stop] = [1] * (new_stop - new_start)
            start, new_start = stop, new_stop
    return tuple(expanded), tuple(reshaped)


def _reshape(table: np.ndarray, move: Reshape) -> np.ndarray:
    expanded, reshaped = reshape_broadcast(table.shape[:CHANNELS], move.x.shape, move.output.shape)
    return spread(table, expanded, range(len(expanded))).reshape(*reshaped, *table.shape[CHANNELS:])


def _restride(table: np.ndarray, move: Restride) -> np.ndarray:
    whole = np.broadcast_to(table, (*move.x.shape, *table.shape[CHANNELS:]))
    strides = [step and step * whole.strides[axis] for axis, step in move.steps]
    extents = [extent if stride else 1 for extent, stride in zip(move.output.shape, strides, strict=True)]
    first = whole[move.starts]
    return as_strided(first, (*extents, *first.shape), (*strides, *first.strides), writeable=False)


def rearrange(table: np.ndarray, move: Operation) -> np.ndarray:
    """Follow a move that brings in no new elements."""
    match move:
        case Reshape():
            return _reshape(table, move)
        case Transpose():
            return table.transpose(*move.order, CHANNELS, TAPS)
        case Restride():
            return _restride(table, move)
        case Gather() if move.indices.data is not None:
            indices = move.indices.data
            if table.shape[move.axis] == 1:
                indices = np.zeros([1] * indices.ndim, int)
            check_size([table.size // table.shape[move.axis], indices.size])
            return np.take(table, indices, move.axis)
    raise TypeError(move)


def concatenate(parts: Sequence[np.ndarray], extents: Sequence[int], axis: int, *, share: bool) -> np.ndarray:
    """With `share`, parts that are all alike, and unchanging along `axis`, are kept once."""
    if share and parts[0].shape[axis] == 1 and all(np.array_equal(part, parts[0]) for part in parts[1:]):
        return parts[0]
    shape = [max(lengths) for lengths in zip(*(part.shape for part in parts), strict=True)]
    shape[axis] = sum(extents)
    check_size(shape)
    joined = np.empty(shape, parts[0].dtype)
    for part, place in zip(parts, np.split(joined, np.cumsum(extents)[:-1], axis), strict=True):
        place[...] = part
    return joined


def fold(table: np.ndarray, shape: Shape, axes: Shape, into: int) -> np.ndarray:
    """Merge `axes` into the channel or tap axis, leaving them with length one. `shape` is the full shape."""
    merged = [*axes, into % len(shape)]
    if any(table.shape[axis] > 1 for axis in merged):
        table = spread(table, shape, merged)
    extents = [1 if axis in axes else extent for axis, extent in enumerate(table.shape)]
    extents[into] = -1
    return np.moveaxis(table, axes, range(into - len(axes), into)).reshape(extents)
