"""Sort a form's output axes into groups, positions and outputs, by what changes along each.

Only the index changes along a position axis, and only the weights along an output axis. Where both do,
filters that read the same elements make up a group.
"""

import math
from dataclasses import dataclass

import numpy as np

from tropc.ir.operations import Shape
from tropc.passes.lifting import tables
from tropc.passes.lifting.form import Form
from tropc.passes.lifting.misses import Miss, require

_OVERLAP_SAMPLE = 1 << 20  # windows that overlap at all do so among their first rows


@dataclass(frozen=True)
class Filters:
    """A form as matrices. A term is a channel and a tap, and a filter is a group and an output in it."""

    form: Form
    index: np.ndarray  # [group, position, term]
    weight: np.ndarray  # [group, output, term]
    scale: np.ndarray | None  # [group, output, channel]
    filter_of: np.ndarray  # for each element of the value, as an array that broadcasts to it
    position_of: np.ndarray  # likewise

    @property
    def groups(self) -> int:
        return len(self.index)

    @property
    def positions(self) -> int:
        return self.index.shape[1]

    @property
    def outputs(self) -> int:
        return self.weight.shape[1]

    def overlap(self) -> Miss | None:
        """If windows overlap, so that this is no dense layer: the likely reason that it is no convolution."""
        if _overlaps(self.index[0]):
            return Miss.UNEVEN
        return Miss.POSITIONAL_WEIGHTS if _overlaps(self.index[:, 0]) else None


def _overlaps(index: np.ndarray) -> bool:
    """Whether some element is read by different terms of different rows."""
    rows, terms = np.nonzero(index[: max(_OVERLAP_SAMPLE // index.shape[1], 2)] >= 0)
    elements = index[rows, terms]
    reader = np.empty(elements.max(initial=0) + 1, int)
    reader[elements] = np.arange(len(elements))
    return bool(((rows != rows[reader[elements]]) & (terms != terms[reader[elements]])).any())


def _matrix(table: np.ndarray, shape: Shape, *axis_sets: list[int]) -> np.ndarray:
    """One axis for each set of the value's axes, and one for the terms."""
    axes = [*(axis for axes in axis_sets for axis in axes), len(shape) - 2, len(shape) - 1]
    extents = [math.prod(shape[axis] for axis in axes) for axes in axis_sets]
    return np.moveaxis(tables.spread(table, shape, axes), axes, range(len(axes))).reshape(*extents, -1)


def _numbered(numbers: np.ndarray, shape: Shape, axes: list[int]) -> np.ndarray:
    """Lay `numbers` out along `axes`, in their order."""
    others = [axis for axis in range(len(shape)) if axis not in axes]
    laid = numbers.reshape([shape[axis] for axis in axes] + [1] * len(others))
    return laid.transpose(np.argsort(np.array(axes + others, int)))


def sort_into_filters(form: Form) -> Filters:
    axes, shape = range(len(form.shape)), form.full_shape
    index = tables.collapse(form.index, axes)
    indexed = [axis for axis in axes if index.shape[axis] > 1]
    weight = tables.collapse(form.weights, indexed)
    scale = None if form.scale is None else tables.collapse(form.scale, indexed)
    shared = [a for a in indexed if weight.shape[a] > 1 or (scale is not None and scale.shape[a] > 1)]
    position_axes = [axis for axis in indexed if axis not in shared]
    filter_axes = shared + [axis for axis in axes if axis not in indexed]

    index = _matrix(index, shape, shared, position_axes)
    last_reached = index.reshape(len(index), -1).max(axis=1)
    _, leaders, group_of, sizes = np.unique(
        last_reached, return_index=True, return_inverse=True, return_counts=True
    )
    if len(leaders) < len(index):
        alike = all(np.array_equal(rows, index[leaders[g]]) for rows, g in zip(index, group_of, strict=True))
        if not alike or sizes.min() != sizes.max():
            leaders = group_of = np.arange(len(index))
    if not np.array_equal(leaders, np.arange(len(index))):
        index = index[leaders]
    require(index.max() >= 0)

    weight = _matrix(weight, shape, filter_axes)
    order = np.argsort(np.repeat(group_of, len(weight) // len(group_of)), stable=True)
    if scale is not None:
        scale = _matrix(scale, (*shape[:-1], 1), filter_axes)[order].reshape(len(index), -1, form.channels)
    return Filters(
        form,
        index,
        weight[order].reshape(len(index), -1, index.shape[-1]),
        scale,
        filter_of=_numbered(np.argsort(order), form.shape, filter_axes),
        position_of=_numbered(np.arange(index.shape[1]), form.shape, position_axes),
    )
