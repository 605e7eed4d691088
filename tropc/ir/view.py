"""Buffers, and strided views of them. A layout is nothing more than a view's strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from tropc.ir.operations import FLOAT32, Shape

# Kernels index and count with 32 bits.
MAX_BUFFER_ELEMENTS = 2**30


class Storage(Enum):
    CALLER = auto()  # a model input or output: not a byte outside it may be touched
    ARENA = auto()
    CONSTANT = auto()
    NOWHERE = auto()  # never read: it only matters whether a position falls inside the buffer


@dataclass(frozen=True, eq=False)
class Buffer:
    """A flat run of elements, compared by identity. A constant without `data` is derived from others."""

    size: int
    storage: Storage
    dtype: np.dtype = FLOAT32
    data: np.ndarray | None = field(default=None, repr=False)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def row_major_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides of a dense array whose axes lie in memory in `order`, slowest first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


@dataclass(frozen=True)
class View:
    """Element `i` lives at `offset + sum(i * strides)`. Strides count elements, and may be any integer."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def allocate(
        cls,
        shape: Sequence[int],
        storage: Storage,
        order: Sequence[int] | None = None,
        dtype: np.dtype = FLOAT32,
    ) -> "View":
        return cls(Buffer(math.prod(shape), storage, dtype), tuple(shape), row_major_strides(shape, order))

    @classmethod
    def of(cls, data: np.ndarray) -> "View":
        buffer = Buffer(data.size, Storage.CONSTANT, data.dtype, data)
        return cls(buffer, data.shape, row_major_strides(data.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """One past the highest position addressed."""
        return (
            self.offset + 1 + sum((n - 1) * max(s, 0) for n, s in zip(self.shape, self.strides, strict=True))
        )

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest in memory. Those that address nothing new come first."""
        return tuple(
            sorted(range(self.rank), key=lambda a: -abs(self.strides[a]) if self.varies(a) else -math.inf)
        )

    def varies(self, axis: int) -> bool:
        return self.shape[axis] > 1 and self.strides[axis] != 0

    def is_contiguous_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def with_axes(self, start: int, stop: int, shape: Sequence[int], strides: Sequence[int]) -> "View":
        """Replace the axes from `start` up to `stop`."""
        return View(
            self.buffer,
            (*self.shape[:start], *shape, *self.shape[stop:]),
            (*self.strides[:start], *strides, *self.strides[stop:]),
            self.offset,
        )

    def permute(self, order: Sequence[int]) -> "View":
        """Reorder the axes. One left out is fixed at its first index."""
        return self.with_axes(0, self.rank, [self.shape[a] for a in order], [self.strides[a] for a in order])

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        moved = View(self.buffer, self.shape, self.strides, self.offset + start * self.strides[axis])
        return moved.with_axes(axis, axis + 1, [count], [self.strides[axis] * step])

    def restride(
        self, shape: Sequence[int], starts: Sequence[int], steps: Sequence[tuple[int, int]]
    ) -> "View":
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        return View(
            self.buffer, tuple(shape), tuple(step and step * self.strides[a] for a, step in steps), offset
        )

    def split(self, axis: int, inner: int) -> "View":
        stride = self.strides[axis]
        return self.with_axes(axis, axis + 1, [self.shape[axis] // inner, inner], [stride * inner, stride])

    def repeat(self, axis: int, *counts: int) -> "View":
        """Insert axes along which nothing changes."""
        return self.with_axes(axis, axis, counts, [0] * len(counts))

    def broadcast(self, shape: Sequence[int]) -> "View":
        strides = [self.strides[axis] if self.varies(axis) else 0 for axis in range(self.rank)]
        return self.with_axes(0, self.rank, shape, [0] * (len(shape) - self.rank) + strides)

    def distinct(self) -> "View":
        """Undo broadcasting: axes along which nothing changes get length one."""
        return replace(self, shape=tuple(n if self.varies(a) else 1 for a, n in enumerate(self.shape)))

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """The same elements under another shape, or None if strides cannot express that."""
        (merged,) = coalesce([self])
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides, (remaining, stride) = [], (1, 1)
        for extent in reversed(shape):
            if remaining == 1 and extent > 1:
                remaining, stride = runs.pop()
            if remaining % extent:
                return None
            strides.append(stride)
            remaining, stride = remaining // extent, stride * extent
        return self.with_axes(0, self.rank, shape, strides[::-1])

    def select(self, memory: np.ndarray) -> np.ndarray:
        """This view of the buffer's contents, as a NumPy view."""
        size = memory.itemsize
        return np.ndarray(
            self.shape, memory.dtype, memory, self.offset * size, [s * size for s in self.strides]
        )


def coalesce(views: Sequence[View], start: int = 0, stop: int | None = None) -> list[View]:
    """Within a range of axes, drop those of length one, and merge neighbours that all views cross evenly."""
    shape = views[0].shape
    stop = len(shape) if stop is None else stop
    extents: list[int] = []
    kept: list[int] = []
    for axis in range(start, stop):
        if shape[axis] == 1:
            continue
        if kept and all(v.strides[kept[-1]] == v.strides[axis] * shape[axis] for v in views):
            extents[-1], kept[-1] = extents[-1] * shape[axis], axis
        else:
            extents.append(shape[axis])
            kept.append(axis)
    return [view.with_axes(start, stop, extents, [view.strides[axis] for axis in kept]) for view in views]
