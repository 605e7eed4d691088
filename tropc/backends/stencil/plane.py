"""Read a stencil's input in place, scanning and prefetching on the way."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, product

from tropc.backends import tir
from tropc.backends.stencil.kernel import StencilKernel
from tropc.backends.tir import Block, Expr, Stmt, TirBuffer


class Plane:
    """One plane of one channel of x, as a tile sees it: `lines` count from the band's first.

    Columns count as they would for `starts`, which for the tiles of a loop are those of its first round.
    Each vector is loaded when it is first needed, so that few wait in registers.
    """

    def __init__(
        self,
        kernel: StencilKernel,
        block: Block,
        starts: Sequence[int],
        line: Callable[[int], tuple[TirBuffer, int]],
        shift: Expr = 0,
    ) -> None:
        self.kernel, self.block, self.starts, self._line, self._shift = kernel, block, starts, line, shift
        self._length, self._width = kernel.stencil.x.shape[-1], kernel.width
        self._origin, self._unscanned = origin(kernel, starts), set[tuple[int, int]]()
        self._prefetches: Iterator[Stmt | None] = iter(())
        self._dense, self.vector = functools.cache(self._load), functools.cache(self._vector)

    def shifted(self, block: Block, columns: Expr) -> "Plane":
        return Plane(self.kernel, block, self.starts, self._line, columns)

    def _read(self, line: int, column: int) -> Expr:
        """The neighbours from that column on, with padding for those outside the row."""
        (memory, offset), padding = self._line(line), self.kernel.padding
        start, columns = self._shift + (offset - self._origin), range(column, column + self._width)
        inside = [0 <= each < self._length for each in columns]
        if all(inside):
            return tir.load(memory, start + column, self._width)
        if not any(inside):
            return padding
        if self.kernel.unit.masks_loads:
            return tir.masked_load(memory, start + column, inside, padding)
        nearest = max(0, min(column, self._length - self._width))
        rotated = [(each - nearest) % (2 * self._width) for each in columns]
        return tir.shuffle([tir.load(memory, start + nearest, self._width), padding], rotated)

    def _load(self, line: int, column: int) -> Expr:
        vector = self.block.bind(self._read(line, column))
        self.block.add(*filter(None, islice(self._prefetches, 1)))
        if self.kernel.scan and (line, column) in self._unscanned:
            self.kernel.scan.include(self.block, vector)
            self.kernel.pin(self.block, *self.kernel.scan.so_far)
        return vector

    def _vector(self, line: int, vector: int, tap: int) -> Expr:
        problem, width = self.kernel.problem, self._width
        first, stride = problem.across.reach(self.starts[vector], tap), problem.lane_stride
        if stride == 1:
            return self._dense(line, first)
        # The taps of one stride share their loads.
        phase = (problem.across.reach(0, tap) - problem.span.start) % stride
        dense = [self._dense(line, first - phase + n * width) for n in range(stride)]
        return self.block.bind(tir.shuffle(dense, range(phase, stride * width, stride)))

    @contextmanager
    def passing(self, lines: Sequence[int], prefetches: Sequence[Stmt]) -> Iterator[None]:
        """Scans the tile's share of the lines, and prefetches between loads, since a burst would stall."""
        loads = self.kernel.problem.fetches(self.kernel.stencil.rows, self.kernel.tile.bunch).written
        pause = [None] * (loads * len(self.starts) // max(1, len(prefetches)) - 1)
        self._prefetches = (each for prefetch in prefetches for each in (prefetch, *pause))
        for start in self.starts if self.kernel.scan else ():
            self._unscanned.update(product(lines, self.kernel.problem.scanned(start)))
        yield
        for line, column in sorted(self._unscanned):
            self._dense(line, column)
        self.block.add(*filter(None, self._prefetches))


def origin(kernel: StencilKernel, starts: Sequence[int]) -> int:
    """The column that a tile's row pointers point to."""
    first = starts[0] * kernel.stencil.sweeps[2].stride + kernel.problem.span.start
    return max(0, min(first, kernel.stencil.x.shape[-1] - kernel.width))
