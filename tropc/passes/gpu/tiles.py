"""The part of a fold that one thread holds in registers, and the memory that it covers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from tropc.ir.fold import Fold
from tropc.ir.operations import INT32, Shape
from tropc.ir.view import View, row_major_strides

WORD_BYTES = 4
WIDEST_ACCESS = 4  # words


@dataclass(frozen=True)
class Footprint:
    """The elements of a view that one step of one tile touches, as a dense box.

    `strides` holds the box's steps through the view and then through each coordinate. The element for an
    index within the tile is at `slots` times that index.
    """

    view: View
    coordinates: tuple[View, ...]
    shape: Shape
    strides: tuple[Shape, ...]
    slots: Shape
    width: int  # elements per aligned access to the view's memory
    partner: int | None = None  # if given, each element makes a word with the one this much further on

    @property
    def dtype(self) -> np.dtype:
        return self.view.buffer.dtype if self.partner is None else INT32

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class _Run:
    extent: int
    direction: Shape  # one step, in the view and in each coordinate
    multiples: dict[int, int]  # steps that each axis of the fold takes

    @classmethod
    def along(cls, axis: int, extent: int, views: Sequence[View]) -> "_Run":
        return cls(extent, tuple(view.strides[axis] for view in views), {axis: 1})

    def joined(self, other: "_Run") -> "_Run | None":
        """One run for both, if they overlap, as the positions and the taps of a sliding window do."""
        a, b = math.gcd(*self.direction), math.gcd(*other.direction)
        if [step * b for step in self.direction] != [step * a for step in other.direction]:
            return None
        a, b = a // math.gcd(a, b), b // math.gcd(a, b)
        extent = (self.extent - 1) * a + (other.extent - 1) * b + 1
        if extent >= self.extent * other.extent:
            return None
        multiples = {axis: m * by for run, by in ((self, a), (other, b)) for axis, m in run.multiples.items()}
        return _Run(extent, tuple(step // a for step in self.direction), multiples)


def _joined(runs: list[_Run]) -> list[_Run]:
    for first, second in combinations(runs, 2):
        if both := first.joined(second):
            return _joined([both, *(run for run in runs if run is not first and run is not second)])
    return runs


@dataclass(frozen=True)
class Tile:
    """A thread takes `extents` of each axis at a time: results along parallel axes, terms along reduced ones.

    Axis 0 of the fold is the batch, and its extent is only a typical one. Along a reduced axis, the extent
    divides the fold's. Along a parallel axis, the last tile moves back to overlap its neighbour.
    """

    fold: Fold
    extents: Shape

    @cached_property
    def counts(self) -> Shape:
        return tuple(-(-whole // part) for whole, part in zip(self.fold.shape, self.extents, strict=True))

    def count(self, axes: Iterable[int]) -> int:
        return math.prod(self.counts[axis] for axis in axes)

    def size(self, axes: Iterable[int]) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    @cached_property
    def results(self) -> int:
        return self.size(self.fold.parallel)

    @cached_property
    def terms(self) -> int:
        return math.prod(self.extents)

    @cached_property
    def steps(self) -> int:
        return self.count(self.fold.reduced)

    @cached_property
    def steps_per_window(self) -> int:
        """Steps that one thread must take in a row, because a window is unfinished between them."""
        return self.count(self.fold.taps) if self.fold.has_two_stages else 1

    def nearest(self, view: View, axes: Sequence[int]) -> int:
        """How far apart in `view` two tiles are that follow each other along `axes`."""
        axis = next((axis for axis in reversed(axes) if self.counts[axis] > 1), None)
        return 0 if axis is None else abs(view.strides[axis]) * self.extents[axis]

    def _grain(self, axis: int) -> int:
        """What the start of every tile is a multiple of."""
        whole, part = self.fold.shape[axis], self.extents[axis]
        return 1 if axis == 0 else math.gcd(whole, part) * (whole > part)

    def footprint(self, view: View, coordinates: tuple[View, ...] = ()) -> Footprint:
        views = view, *coordinates
        runs = [_Run.along(axis, extent, views) for axis, extent in enumerate(self.extents) if extent > 1]
        runs = _joined([run for run in runs if any(run.direction)])
        runs.sort(key=lambda run: -abs(run.direction[0]))
        shape = tuple(run.extent for run in runs)
        slots = [0] * len(self.extents)
        for run, pitch in zip(runs, row_major_strides(shape), strict=True):
            for axis, multiple in run.multiples.items():
                slots[axis] = multiple * pitch
        strides = tuple(tuple(run.direction[index] for run in runs) for index in range(len(views)))
        width = 1
        if (
            runs
            and runs[-1].direction == (1, *[0] * len(coordinates))
            and view.buffer.dtype.itemsize == WORD_BYTES
        ):
            starts = (stride * self._grain(axis) for axis, stride in enumerate(view.strides))
            width = math.gcd(WIDEST_ACCESS, shape[-1], view.offset, *strides[0][:-1], *starts)
        return Footprint(view, coordinates, shape, strides, tuple(slots), width)

    @cached_property
    def operands(self) -> tuple[Footprint, ...]:
        if not self.fold.sources:
            return ()
        first, *others = self.fold.operands
        footprints = [self.footprint(first, self.fold.coordinates), *map(self.footprint, others)]
        for index, partner in enumerate(self.fold.partners):
            if footprints[index].dtype == self.fold.paired:
                footprints[index] = replace(footprints[index], partner=partner)
        return tuple(footprints)

    @cached_property
    def target(self) -> Footprint:
        return self.footprint(self.fold.target)
