"""The reduction itself: a tile of running totals, and the slow path for a result that is NaN."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from tvm import tirx

from tropc.backends import tir
from tropc.backends.cuda.algebra import algebra_of, combine, half_of, identity, widened
from tropc.backends.cuda.scalars import Typed, all_of, digits
from tropc.backends.cuda.thread import Index, Thread, offset_of, read_footprints, within
from tropc.backends.tir import Expr, TirBuffer
from tropc.ir.operations import INT32, Reducer
from tropc.ir.view import View, row_major_strides


def is_nan(value: Expr) -> Expr:
    return tirx.Not(tirx.EQ(value, value))


class Totals:
    """One total for each result of a tile, laid out with the parallel axes in `order`."""

    def __init__(self, thread: Thread, order: Sequence[int]) -> None:
        self._code, self._tile, self._fold, self._order = thread.code, thread.tile, thread.fold, order
        self.algebra = algebra_of(self._code, self._fold)
        self.slots = row_major_strides(self._tile.extents[: self._fold.parallel_axes], order)
        self.registers = self._filled("total", self.algebra.empty_total)
        # A window that spans several steps waits here between them.
        waits = self._tile.steps_per_window > 1
        self._windows = self._filled("window", self.algebra.empty_window) if waits else None

    def _filled(self, name: str, value: Expr) -> TirBuffer:
        registers = self._code.array(self._tile.results, np.dtype(tir.element_type(value)), name)
        with self._code.loop(self._tile.results, unrolled=True) as slot:
            self._code.add(tir.store(registers, slot, value))
        return registers

    @contextmanager
    def each(self, *, unrolled: bool = True) -> Iterator[Index]:
        with self._code.loops([self._tile.extents[axis] for axis in self._order], unrolled=unrolled) as index:
            yield dict(zip(self._order, index, strict=True))

    def _read(self, operands: Sequence[TirBuffer], index: Index) -> list[Typed]:
        return read_footprints(self._tile.operands, operands, index)

    def _tap(self, number: Expr) -> Index:
        taps = self._fold.taps
        return dict(zip(taps, digits(self._code, number, self._tile.extents[taps.start :]), strict=True))

    def _include(self, registers: TirBuffer, slot: Expr, sources: Sequence[Typed]) -> None:
        self._code.add(tir.store(registers, slot, self.algebra.with_term(tir.load(registers, slot), sources)))

    def _join(self, window: Expr, operands: Sequence[TirBuffer], index: Index) -> None:
        scales = [scale for scale, _ in self._read(operands, index)[len(self._fold.sources) :]]
        slot = offset_of(index, self.slots)
        total = self.algebra.with_window(tir.load(self.registers, slot), window, scales)
        self._code.add(tir.store(self.registers, slot, total))

    def take_step(self, operands: Sequence[TirBuffer], ends_window: Expr) -> None:
        """Reduce one step's footprints, which are in registers."""
        code, fold, taps = self._code, self._fold, self._tile.size(self._fold.taps)
        sources = operands[: len(fold.sources)]
        if fold.has_two_stages and self._windows is None:
            with self.each() as index:
                window = code.variable(self.algebra.term(self._read(sources, index)), "window")
                if taps > 1:
                    with code.loop(taps - 1, unrolled=True, name="tap") as tap:
                        self._include(window, 0, self._read(sources, index | self._tap(tap + 1)))
                self._join(tir.load(window, 0), operands, index)
            return
        running = self.registers if self._windows is None else self._windows
        with code.loop(taps, unrolled=True, name="tap") as tap, self.each() as index:
            self._include(running, offset_of(index, self.slots), self._read(sources, index | self._tap(tap)))
        if self._windows is not None:
            with code.when(ends_window), self.each() as index:
                slot = offset_of(index, self.slots)
                self._join(tir.load(self._windows, slot), operands, index)
                code.add(tir.store(self._windows, slot, self.algebra.empty_window))

    def settle(self) -> None:
        """After the last step."""
        if self._fold.partners:
            with self._code.loop(self._tile.results, unrolled=True) as slot:
                total = self.algebra.settled(tir.load(self.registers, slot))
                self._code.add(tir.store(self.registers, slot, total))

    def value(self, slot: Expr) -> Expr:
        """Once settled."""
        return self.algebra.value(tir.load(self.registers, slot))


def _include(thread: Thread, registers: TirBuffer, reducer: Reducer, value: Expr) -> None:
    total = combine(thread.code, reducer, np.dtype(tir.element_type(value)), tir.load(registers, 0), value)
    thread.code.add(tir.store(registers, 0, total))


def _exact_window(thread: Thread, index: Index, place: int) -> Expr:
    """With pairs, the window of the terms that have that place in them."""
    code, fold, dtype = thread.code, thread.fold, thread.fold.term_type
    assert fold.exact_term

    def source(number: int, term: Index) -> Expr:
        view: View = fold.sources[number]
        if view.buffer.dtype == INT32:
            return half_of(thread.element(view, term)[0], place)
        return thread.element(replace(view, offset=view.offset + (place and fold.partners[number])), term)[0]

    window, fill = code.variable(identity(fold.window, dtype), "window"), tir.constant(fold.fill, dtype.name)
    with code.loops([fold.shape[axis] for axis in fold.taps], unrolled=False) as tap:
        term = index | dict(zip(fold.taps, tap, strict=True))
        inside = [within(thread.position(view, term), view.buffer.size) for view in fold.coordinates]
        x = code.variable(fill, "x")
        with code.when(*inside):
            code.add(tir.store(x, 0, source(0, term)))
        value = code.compute(fold.exact_term, (tir.load(x, 0), dtype), (source(1, term), dtype))
        if inside and fold.skips_padding:
            value = tirx.Select(all_of(inside), value, fill)
        _include(thread, window, fold.window, value)
    return tir.load(window, 0)


def exact_total(thread: Thread, result: Index) -> Expr:
    """One result again, term by term, leaving out the taps that are masked or skipped."""
    code, fold = thread.code, thread.fold
    total = code.variable(identity(fold.channel, fold.total_type), "exact")
    with code.loops([fold.shape[axis] for axis in fold.channels], unrolled=False) as channel:
        index = result | dict(zip(fold.channels, channel, strict=True))
        for place in range(2 if fold.paired else 1):
            scale = thread.element(fold.scales[place], index)[0] if fold.scale else None
            window = _exact_window(thread, index, place)
            _include(thread, total, fold.channel, widened(code, window, fold.total_type, scale))
    return tir.load(total, 0)
