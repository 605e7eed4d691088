"""A stencil's tile, and the loops around it."""

import functools
from collections.abc import Callable, Sequence
from itertools import islice, product

from tvm import tirx

from tropc.backends import tir
from tropc.backends.arithmetic import compute
from tropc.backends.shared_loops import unit_of_work
from tropc.backends.stencil.kernel import StencilKernel, Totals
from tropc.backends.stencil.plane import Plane, origin
from tropc.backends.tir import Block, Expr, Stmt, TirBuffer
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import REDUCER_IDENTITY
from tropc.ir.stencil import Stencil, Tap
from tropc.ir.view import Buffer, View
from tropc.passes.stencils.geometry import Bunch, shared_extremes
from tropc.passes.tiling import share_rows

# In elements.
_LINE, _AHEAD, _LEAST_AHEAD, _CACHED = 16, 1536, 128, 8192


def _either(block: Block, condition: Expr, if_true: TirBuffer, if_false: TirBuffer) -> TirBuffer:
    pointers = [tir.address(memory, 0) for memory in (if_true, if_false)]
    chosen = tirx.Select(condition, *(tirx.reinterpret("uint64", pointer) for pointer in pointers))
    return block.memory_at(tirx.reinterpret(pointers[0].ty, chosen))


def _in_turn(memory: TirBuffer, start: Expr, stride: int, count: int, width: int) -> Expr:
    """So many elements, again and again."""
    if count == 1:
        return tir.load(memory, start, width, 0)
    if width % count == 0:
        return tir.shuffle([tir.load(memory, start, count, stride)], [lane % count for lane in range(width)])
    # As blends of broadcasts: LLVM would piece the vector together.
    vector, *others = (tir.opaque(tir.load(memory, start + n * stride, width, 0)) for n in range(count))
    for n, other in enumerate(others, 1):
        vector = tir.shuffle([vector, other], [lane + width * (lane % count == n) for lane in range(width)])
    return vector


class _Tile:
    """`place` is the sample, group, first output and plane, and `band` a row of the table of bands."""

    def __init__(
        self,
        kernel: StencilKernel,
        place: list[Expr],
        band: list[Expr],
        outputs: int,
        starts: Sequence[int],
        moved: Expr,
    ) -> None:
        self.kernel, self.stencil, self.place, self.band = kernel, kernel.stencil, place, band
        self.outputs, self.starts, self.moved = outputs, starts, moved
        self.places = [(row, vector) for vector in range(len(starts)) for row in range(self.stencil.rows)]
        self.cells = [(*place, output) for place in self.places for output in range(outputs)]
        self.bunches, rows = kernel.problem.bunches(kernel.tile.bunch), range(self.stencil.rows)
        self.lines = sorted({self._line(row, tap) for row in rows for tap, _ in self.stencil.taps})

    def _line(self, row: int, tap: int) -> int:
        down = self.stencil.sweeps[1]
        return row * down.stride + tap * down.dilation

    def _plane(self, block: Block, channel: Expr, depth: Expr) -> tuple[Plane, list[Stmt]]:
        stencil, kernel, (sample, group, _, position) = self.stencil, self.kernel, self.place
        (planes, down, across), (*_, height, _), pitch = (
            stencil.sweeps,
            stencil.x.shape,
            stencil.x.strides[-2],
        )
        padded = position * planes.stride + depth * planes.dilation
        start = tir.position([sample, group, channel, padded - planes.before], stencil.x.strides)
        plane = kernel.at(block, stencil.x, start + self.moved * across.stride + origin(kernel, self.starts))
        first = block.memory_at(tir.address(plane, self.band[1]))
        overlap = max(0, self.lines[-1] + 1 - stencil.rows * down.stride)  # with the next band
        ahead = self._prefetches(
            block, stencil.x, start + overlap * pitch, self.band[1], down.stride, across.stride
        )
        border = kernel.memory[stencil.border] if stencil.border else None
        if stencil.real_planes:
            is_real = tirx.NE(tir.load(kernel.memory[stencil.real_planes], padded), 0)
            first = _either(block, is_real, first, border)

        @functools.cache
        def line(number: int) -> tuple[TirBuffer, int]:
            if not stencil.may_be_padding(number):
                return first, number * pitch
            memory = block.memory_at(tir.address(first, number * pitch))
            is_inside = tirx.LT(tirx.Cast("uint32", self.band[0] + number), tirx.const(height, "uint32"))
            return _either(block, is_inside, memory, border), 0

        if any(bunch.repeats > 1 for bunch in self.bunches):  # their loops find the pointers ready
            list(map(line, self.lines))
        return Plane(kernel, block, self.starts, line), ahead

    def _weights(
        self, block: Block, channel: Expr, depth: Expr, column: Expr = 0
    ) -> Callable[[int, Tap], Expr]:
        w, kernel = self.stencil.w, self.kernel
        memory = kernel.at(block, w, tir.position([*self.place[1:3], channel, depth, 0, column], w.strides))

        @functools.cache
        def weight(output: int, tap: Tap) -> Expr:
            at = tir.position([0, output, 0, 0, *tap], w.strides)
            return block.bind(_in_turn(memory, at, w.strides[-1], kernel.problem.phases, kernel.width))

        return weight

    def _term(self, x: Expr, w: Expr) -> Expr:
        arithmetic = self.stencil.arithmetic
        if not (self.stencil.careful and arithmetic.masks):
            return tirx.Add(x, w)
        mask = self.kernel.splat(REDUCER_IDENTITY[arithmetic.window])
        return tirx.Select(tirx.EQ(w, mask), mask, tirx.Add(x, w))

    def _bunch(self, plane: Plane, weight: Callable[[int, Tap], Expr], bunch: Bunch, totals: Totals) -> None:
        for row, vector, output in self.cells:
            terms = [
                self._term(plane.vector(self._line(row, tap[0]), vector, tap[1]), weight(output, tap))
                for tap in bunch.taps
            ]
            totals.include(plane.block, (row, vector, output), self.kernel.extreme(plane.block, terms))

    def _flat_windows(self, plane: Plane) -> Totals:
        block, extreme = plane.block, functools.partial(self.kernel.extreme, plane.block)
        winners = Totals(block, self.places, self.stencil.arithmetic.window, self.kernel)
        for bunch, vector in product(self.bunches, range(len(self.starts))):
            taps, columns = (sorted(set(each)) for each in zip(*bunch.taps, strict=True))

            @functools.cache
            def line(number: int, vector: int = vector, columns: list[int] = columns) -> Expr:
                return extreme([plane.vector(number, vector, column) for column in columns])

            windows = [frozenset(self._line(row, tap) for tap in taps) for row in range(self.stencil.rows)]
            for row, winner in enumerate(shared_extremes(windows, line, extreme, [])):
                winners.include(block, (row, vector), winner)
        return winners

    def _one_plane(self, channel: Expr, depth: Expr, totals: Totals) -> Stmt:
        block = Block()
        (plane, ahead), weight = self._plane(block, channel, depth), self._weights(block, channel, depth)

        def one_round(bunch: Bunch, index: Expr) -> Stmt:
            inner, columns = Block(), index * bunch.step
            moved = plane.shifted(inner, columns * self.stencil.sweeps[2].dilation)
            self._bunch(moved, self._weights(inner, channel, depth, columns), bunch, totals)
            return inner.finish()

        with plane.passing(self.lines, ahead):
            if self.stencil.flat:
                winners, tap = self._flat_windows(plane), self.stencil.taps[0]
                for cell in self.cells:
                    totals.include(block, cell, self._term(winners[cell[:2]], weight(cell[2], tap)))
            for bunch in () if self.stencil.flat else self.bunches:
                if bunch.repeats == 1:
                    self._bunch(plane, weight, bunch, totals)
                else:
                    block.add(tir.loop(bunch.repeats, functools.partial(one_round, bunch)))
        return block.finish()

    def _prefetches(
        self, block: Block, view: View, plane: Expr, band: Expr, down: int, across: int
    ) -> list[Stmt]:
        """Hardware prefetchers lose track of many rows side by side. So the tiles of a band fetch a later
        one, each its share in the order of memory. The strides are `down` and `across`."""
        if view.size <= _CACHED:
            return []
        height = view.shape[-2]
        lines, pitch = self.stencil.rows * down if height > 1 else 1, view.strides[-2] if height > 1 else 0
        problem = self.kernel.problem
        streams = problem.channels * problem.planes if view is self.stencil.x else 1
        ahead = max(lines * pitch, _AHEAD // streams, _LEAST_AHEAD)  # or they would evict each other
        share = self.kernel.at(block, view, plane + ahead + (self.moved + self.starts[0]) * (across * lines))
        first = block.memory_at(tir.address(share, band))
        count = len(self.starts) * problem.results * across * lines
        return [tir.prefetch(first, offset, cache_level=1) for offset in range(0, count, _LINE)]

    def _store(self, block: Block, totals: Totals) -> None:
        stencil, kernel, problem = self.stencil, self.kernel, self.kernel.problem
        count, views = min(problem.results, problem.length), (stencil.target, *stencil.extras)
        planes = (
            kernel.at(block, view, tir.position([*self.place, 0, self.moved], view.strides)) for view in views
        )
        target, *extras = (
            block.memory_at(tir.address(plane, offset))
            for plane, offset in zip(planes, self.band[2:], strict=True)
        )
        first, step = tir.position(self.place, stencil.target.strides), stencil.target.strides[2]
        ahead = [
            iter(self._prefetches(block, stencil.target, first + n * step, self.band[2], 1, 1))
            for n in range(self.outputs)
        ]
        kept = range(0, count * problem.phases, problem.phases)
        for row, vector, output in self.cells:
            index, values = [0, 0, output, 0, row, self.starts[vector]], [totals[row, vector, output]]
            for view, memory in zip(stencil.extras, extras, strict=True):
                loaded = tir.load(memory, tir.position(index, view.strides), count, view.strides[-1])
                values.append(loaded)
            if problem.phases > 1 and not problem.has_two_stages:
                values[0] = kernel.winners(block, values[0])
            if count < kernel.width:
                values[0] = block.bind(tir.shuffle(values[:1], kept))
            types = [totals.dtype, *(view.buffer.dtype for view in stencil.extras)]
            value = compute(
                block, stencil.epilogue, list(zip(values, types, strict=True)), count, kernel.unit
            )
            block.add(tir.store(target, tir.position(index, stencil.target.strides), value))
            block.add(*islice(ahead[output], 1))

    def code(self) -> Stmt:
        block, problem, arithmetic = Block(), self.kernel.problem, self.stencil.arithmetic
        totals = Totals(
            block, self.cells, arithmetic.channel if problem.channels > 1 else arithmetic.window, self.kernel
        )
        is_one_piece = problem.planes == problem.phases == 1 and (
            self.stencil.flat or sum(b.repeats for b in self.bunches) == 1
        )

        def one_channel(channel: Expr) -> Stmt:
            if not problem.has_two_stages or is_one_piece:
                return tir.loop(problem.planes, lambda depth: self._one_plane(channel, depth, totals))
            inner = Block()
            windows = Totals(inner, self.cells, arithmetic.window, self.kernel)
            inner.add(tir.loop(problem.planes, lambda depth: self._one_plane(channel, depth, windows)))
            for cell in self.cells:
                totals.include(inner, cell, self.kernel.winners(inner, windows[cell]))
            return inner.finish()

        block.add(tir.loop(problem.channels, one_channel))
        self._store(block, totals)
        return unit_of_work(block.finish(), len(self.cells))


def _row_of_tiles(kernel: StencilKernel, place: list[Expr], band: list[Expr], outputs: int) -> Stmt:
    before, looped, after = kernel.problem.columns(kernel.tile.vectors)

    def tile(starts: Sequence[int], moved: Expr = 0) -> Stmt:
        return _Tile(kernel, place, band, outputs, starts, moved).code()

    first = range(looped.start, looped.start + looped.step, kernel.problem.results)
    loop = [tir.loop(len(looped), lambda index: tile(first, index * looped.step))] if looped else []
    return tirx.stmt_seq(*map(tile, before), *loop, *map(tile, after))


def stencil_loops(
    stencil: Stencil, pointers: dict[Buffer, Expr], unit: VectorUnit, report: Expr | None
) -> Stmt:
    """If `report` is a pointer, the `Special` values that were read are stored there."""
    kernel = StencilKernel(stencil, pointers, unit.on(stencil.x.buffer.dtype), report is not None)
    batch, groups, outputs, depth, *_ = stencil.target.shape
    count, fields = stencil.bands.shape

    def one_band(indices: list[Expr]) -> Stmt:
        block, (sample, group, plane, number), done = Block(), indices, 0
        table = kernel.memory[stencil.bands]
        band = [block.bind(tir.load(table, number * fields + field)) for field in range(fields)]

        def some_outputs(first: int, size: int, index: Expr) -> Stmt:
            return _row_of_tiles(kernel, [sample, group, first + index * size, plane], band, size)

        for repeats, size in share_rows(outputs, kernel.tile.outputs):
            block.add(tir.loop(repeats, functools.partial(some_outputs, done, size)))
            done += repeats * size
        return block.finish()

    outside = kernel.outside
    outside.add(tir.loops([batch, groups, depth, count], one_band))
    if kernel.scan:
        outside.add(tir.store(outside.memory_at(report), 0, kernel.scan.result()))
    return outside.finish()
