"""The register tile of a contraction on words: packed integers, or codes of shifts. See `passes/words.py`.

TE cannot say that a lane holds several numbers, so this tile is built as TIR. Packed numbers keep to their
own part of the word until the reduction ends, or until a sum would outgrow them.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tropc.backends import tir
from tropc.backends.arithmetic import compute
from tropc.backends.tir import Block, Expr, Stmt, TirBuffer
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import INT8, INT16, INT32, Reducer, identity_of
from tropc.ir.program import Nest
from tropc.ir.view import View

_STEPS = {"sum": tirx.Add, "min": tirx.Min, "max": tirx.Max}
# So many pairs of int8 can be summed in an int16.
_PAIRS_IN_INT16 = 128


def _lanes(vector: Expr, dtype: np.dtype) -> int:
    return tir.lanes_of(vector) * np.dtype(tir.element_type(vector)).itemsize // dtype.itemsize


def _as(vector: Expr, dtype: np.dtype) -> Expr:
    return tirx.reinterpret(tir.vector_type(dtype.name, _lanes(vector, dtype)), vector)


def _pairs_reduced(block: Block, vector: Expr, reducer: Reducer, dtype: np.dtype) -> Expr:
    """Neighbouring lanes are reduced, and widen, until the lanes are of that type."""
    while (bits := 8 * np.dtype(tir.element_type(vector)).itemsize) < 8 * dtype.itemsize:
        pairs = block.bind(_as(vector, np.dtype(f"int{2 * bits}")))
        half = tir.splat(tir.constant(bits, f"int{2 * bits}"), tir.lanes_of(pairs))
        vector = _STEPS[reducer](tirx.RShift(tirx.LShift(pairs, half), half), tirx.RShift(pairs, half))
    return vector


def _dot(block: Block, x: Expr, w: Expr) -> Expr:
    """Of pairs of int16, in the form that LLVM recognises as x86's one instruction."""
    lanes = tir.lanes_of(x)
    products = block.bind(tirx.Mul(*(tirx.Cast(tir.vector_type("int32", lanes), each) for each in (x, w))))
    return tirx.Add(*(tir.shuffle([products], range(first, lanes, 2)) for first in (0, 1)))


class _Registers:
    """One vector for each cell of the tile, which starts as the reducer's identity."""

    def __init__(self, block: Block, tile: Nest, reducer: Reducer, dtype: np.dtype) -> None:
        rows, self._vectors, words = tile.shape[:3]
        self._lanes, self._reducer = words * 4 // dtype.itemsize, reducer
        self._memory = block.local(rows * self._vectors * self._lanes, dtype.name)
        empty = tir.splat(tir.constant(identity_of(reducer, dtype), dtype.name), self._lanes)
        block.add(tir.unrolled(tile.shape[:2], lambda cell: tir.store(self._memory, self.place(cell), empty)))

    def place(self, cell: Sequence[Expr]) -> Expr:
        return tir.position(cell, [self._vectors * self._lanes, self._lanes])

    def __getitem__(self, cell: Sequence[Expr]) -> Expr:
        return tir.load(self._memory, self.place(cell), self._lanes)

    def include(self, cell: Sequence[Expr], vector: Expr) -> Stmt:
        return tir.store(self._memory, self.place(cell), _STEPS[self._reducer](self[cell], vector))


def word_tile(
    tile: Nest, memory: Sequence[TirBuffer], result: TirBuffer, unrolled_taps: int, unit: VectorUnit
) -> Stmt:
    """`tile` is [rows, vectors, lanes, *channels, *taps], and `memory` starts at its x and at its w."""
    arithmetic, packed, outer = tile.arithmetic, tile.arithmetic.packed, Block()
    word_type = tile.x.buffer.dtype
    term_type = packed if packed and arithmetic.combine == "add" else word_type
    total_type = term_type
    if arithmetic.channel == "sum" and term_type != word_type:
        total_type = INT16 if packed == INT8 and math.prod(tile.channels) <= _PAIRS_IN_INT16 else INT32

    def each_cell(body: Callable[[Block, list[Expr]], Stmt]) -> Stmt:
        def one(cell: list[Expr]) -> Stmt:
            block = Block()
            block.add(body(block, cell))
            return block.finish()

        return tir.unrolled(tile.shape[:2], one)

    def term(block: Block, index: list[Expr]) -> Expr:
        def load(view: View, start: TirBuffer) -> Expr:
            return block.bind(tir.load(start, tir.position(index, view.strides), unit.lanes, view.strides[2]))

        x, w = map(load, (tile.x, tile.w), memory)
        if arithmetic.product:
            return compute(block, arithmetic.product, [(x, word_type), (w, INT32)], unit.lanes, unit)
        if packed:
            x, w = _as(x, packed), _as(w, packed)
        return (
            tirx.Add(x, w) if arithmetic.combine == "add" else _dot(block, x, w) if packed else tirx.Mul(x, w)
        )

    def over_taps(registers: _Registers, channel: list[Expr], dtype: np.dtype) -> Stmt:
        def one_tap(tap: list[Expr]) -> Stmt:
            return each_cell(
                lambda block, cell: registers.include(
                    cell, _pairs_reduced(block, term(block, [*cell, 0, *channel, *tap]), "sum", dtype)
                )
            )

        rolled = len(tile.taps) - unrolled_taps
        return tir.loops(
            tile.taps[:rolled],
            lambda slow: tir.unrolled(tile.taps[rolled:], lambda fast: one_tap(slow + fast)),
        )

    def one_channel(channel: list[Expr]) -> Stmt:
        if not tile.has_two_stages:
            return over_taps(totals, channel, total_type)
        block = Block()
        windows = _Registers(block, tile, arithmetic.window, term_type)
        block.add(over_taps(windows, channel, term_type))
        block.add(
            each_cell(
                lambda inner, cell: totals.include(
                    cell, _pairs_reduced(inner, windows[cell], "sum", total_type)
                )
            )
        )
        return block.finish()

    def finish(block: Block, cell: list[Expr]) -> Stmt:
        start = tir.position(cell, [tile.shape[1] * unit.lanes, unit.lanes])
        return tir.store(result, start, _pairs_reduced(block, totals[cell], arithmetic.channel, word_type))

    is_one_window = bool(tile.taps) and not tile.has_two_stages
    totals = _Registers(outer, tile, arithmetic.window if is_one_window else arithmetic.channel, total_type)
    outer.add(tir.loops(tile.channels, one_channel), each_cell(finish))
    return outer.finish()
