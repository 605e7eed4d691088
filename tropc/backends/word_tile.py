"""The register tile of a contraction on words: packed integers, or codes of shifts. See `passes/words.py`.

TE cannot say that a lane holds several numbers, so this tile is built as TIR. Packed numbers keep to their
own part of the word until the reduction ends, or until a sum would outgrow them. For a WebAssembly engine,
floats take this tile too, since TE can say neither a `TapTable` nor `_SplitRegisters`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tropc.backends import tir
from tropc.backends.arithmetic import compute
from tropc.backends.extrema import on_bits, reduction_step
from tropc.backends.tap_table import TapTable
from tropc.backends.tir import Block, Expr, Stmt, TirBuffer
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import FLOAT32, INT8, INT16, INT32, Reducer, identity_of
from tropc.ir.program import Nest
from tropc.ir.view import View

STEPS = {"sum": tirx.Add, "min": tirx.Min, "max": tirx.Max}
_OPPOSITE = {"min": "max", "max": "min"}
_Take = Callable[[Sequence[Expr], Expr], Stmt]
# So many pairs of int8 can be summed in an int16.
_PAIRS_IN_INT16 = 128


def _lanes(vector: Expr, dtype: np.dtype) -> int:
    return tir.lanes_of(vector) * np.dtype(tir.element_type(vector)).itemsize // dtype.itemsize


def as_numbers(vector: Expr, dtype: np.dtype) -> Expr:
    return tirx.reinterpret(tir.vector_type(dtype.name, _lanes(vector, dtype)), vector)


def pairs_reduced(block: Block, vector: Expr, reducer: Reducer, dtype: np.dtype) -> Expr:
    """Neighbouring lanes are reduced, and widen, until the lanes are of that type."""
    while (bits := 8 * np.dtype(tir.element_type(vector)).itemsize) < 8 * dtype.itemsize:
        pairs = block.bind(as_numbers(vector, np.dtype(f"int{2 * bits}")))
        half = tir.splat(tir.constant(bits, f"int{2 * bits}"), tir.lanes_of(pairs))
        vector = STEPS[reducer](tirx.RShift(tirx.LShift(pairs, half), half), tirx.RShift(pairs, half))
    return vector


def _dot(block: Block, x: Expr, w: Expr, unit: VectorUnit) -> Expr:
    """Of pairs of int16, by name or else in the form that LLVM recognises as x86's one instruction."""
    lanes = tir.lanes_of(x)
    if unit.dot_intrinsic:
        return tirx.call_llvm_pure_intrin(tir.vector_type("int32", lanes // 2), unit.dot_intrinsic, x, w)
    products = block.bind(tirx.Mul(*(tirx.Cast(tir.vector_type("int32", lanes), each) for each in (x, w))))
    return tirx.Add(*(tir.shuffle([products], range(first, lanes, 2)) for first in (0, 1)))


def reduction_types(tile: Nest, word_type: np.dtype) -> tuple[np.dtype, np.dtype]:
    """Those of the numbers in a term, and in a total over the channels."""
    arithmetic, packed = tile.arithmetic, tile.arithmetic.packed
    if not packed or arithmetic.combine != "add":
        return word_type, word_type
    if arithmetic.channel != "sum":
        return packed, packed
    return packed, INT16 if packed == INT8 and math.prod(tile.channels) <= _PAIRS_IN_INT16 else INT32


class _Registers:
    """One vector for each cell of the tile, which starts as the reducer's identity."""

    def __init__(self, block: Block, tile: Nest, reducer: Reducer, dtype: np.dtype, unit: VectorUnit) -> None:
        on_floats = reduction_step(reducer, tile.arithmetic, unit, may_meet_nan=False)
        self._step = on_floats if dtype == FLOAT32 else STEPS[reducer]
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
        return self.start(cell, self._step(self[cell], vector))

    def start(self, cell: Sequence[Expr], vector: Expr) -> Stmt:
        """In place of `include`, for a cell's first term."""
        return tir.store(self._memory, self.place(cell), vector)


class _SplitRegisters(_Registers):
    """For the min or max of floats. Half of the cells compare bit patterns, on the integer pipes.

    Such a cell keeps both the signed and the unsigned extreme, and one of the two is the floats' own.
    """

    def __init__(self, block: Block, tile: Nest, reducer: Reducer, dtype: np.dtype, unit: VectorUnit) -> None:
        super().__init__(block, tile, reducer, dtype, unit)
        self._signed, self._unsigned = (_Registers(block, tile, reducer, dtype, unit) for _ in range(2))
        self._on_bits = math.prod(tile.shape[:2]) // 2 * self._lanes

    def __getitem__(self, cell: Sequence[Expr]) -> Expr:
        # The unsigned extreme is right if it is negative. If not, it becomes a pattern that cannot win.
        losing = tir.splat(tir.constant(-(self._reducer == "max"), "int32"), self._lanes)
        negative = as_numbers(tirx.Min(as_numbers(self._unsigned[cell], INT32), losing), FLOAT32)
        from_bits = on_bits(STEPS[_OPPOSITE[self._reducer]], "uint32", (self._signed[cell], negative))
        return tirx.Select(tirx.LT(self.place(cell), self._on_bits), from_bits, super().__getitem__(cell))

    def start(self, cell: Sequence[Expr], vector: Expr) -> Stmt:
        """LLVM drops whatever `__getitem__` does not read."""
        starts = (super().start, self._signed.start, self._unsigned.start)
        return tirx.stmt_seq(*(start(cell, vector) for start in starts))

    def include(self, cell: Sequence[Expr], vector: Expr) -> Stmt:
        signed, unsigned, reducer = self._signed, self._unsigned, self._reducer
        return tirx.stmt_seq(
            super().start(cell, self._step(super().__getitem__(cell), vector)),
            signed.start(cell, on_bits(STEPS[reducer], "int32", (signed[cell], vector))),
            unsigned.start(cell, on_bits(STEPS[_OPPOSITE[reducer]], "uint32", (unsigned[cell], vector))),
        )


def takes_word_tile(tile: Nest, unit: VectorUnit) -> bool:
    return tile.is_on_words or (unit.hoists_loads and not (tile.careful or tile.scale))


def word_tile(
    tile: Nest,
    memory: Sequence[TirBuffer],
    result: TirBuffer,
    taps: TapTable | int,
    unit: VectorUnit,
) -> Stmt:
    """`tile` is [rows, vectors, lanes, *channels, *taps], and `memory` starts at its x and at its w.

    `taps` is their table, or how many of their axes to unroll.
    """
    arithmetic, packed, outer = tile.arithmetic, tile.arithmetic.packed, Block()
    word_type = tile.x.buffer.dtype
    term_type, total_type = reduction_types(tile, word_type)

    def each_cell(body: Callable[[Block, list[Expr]], Stmt]) -> Stmt:
        def one(cell: list[Expr]) -> Stmt:
            block = Block()
            block.add(body(block, cell))
            return block.finish()

        return tir.unrolled(tile.shape[:2], one)

    def term(block: Block, operands: Sequence[TirBuffer], index: list[Expr]) -> Expr:
        def load(view: View, start: TirBuffer) -> Expr:
            return block.bind(tir.load(start, tir.position(index, view.strides), unit.lanes, view.strides[2]))

        x, w = map(load, (tile.x, tile.w), operands)
        if arithmetic.product:
            return compute(block, arithmetic.product, [(x, word_type), (w, INT32)], unit.lanes, unit)
        if packed:
            x, w = as_numbers(x, packed), as_numbers(w, packed)
        return (
            tirx.Add(x, w)
            if arithmetic.combine == "add"
            else _dot(block, x, w, unit)
            if packed
            else tirx.Mul(x, w)
        )

    def over_taps(registers: _Registers, channel: list[Expr], dtype: np.dtype) -> Stmt:
        def one_tap(operands: Sequence[TirBuffer], at: list[Expr], take: _Take = registers.include) -> Stmt:
            return each_cell(
                lambda block, cell: take(
                    cell, pairs_reduced(block, term(block, operands, [*cell, 0, *at]), "sum", dtype)
                )
            )

        if isinstance(taps, TapTable):
            # A window that starts from its first tap saves one comparison.
            first = [one_tap(memory, channel, registers.start)] if tile.has_two_stages else []
            starts = [
                tir.address(start, tir.position(channel, view.strides[3:]))
                for view, start in zip((tile.x, tile.w), memory, strict=True)
            ]
            return tirx.stmt_seq(*first, taps.walk(starts, len(first), lambda moved: one_tap(moved, [])))
        rolled = len(tile.taps) - taps
        return tir.loops(
            tile.taps[:rolled],
            lambda slow: tir.unrolled(
                tile.taps[rolled:], lambda fast: one_tap(memory, channel + slow + fast)
            ),
        )

    def busiest_registers(block: Block, reducer: Reducer, dtype: np.dtype) -> _Registers:
        compares_floats = dtype == FLOAT32 and reducer != "sum" and not arithmetic.orders_as_integers
        splits = compares_floats and unit.spare_integer_pipes
        return (_SplitRegisters if splits else _Registers)(block, tile, reducer, dtype, unit)

    def one_channel(channel: list[Expr]) -> Stmt:
        if not tile.has_two_stages:
            return over_taps(totals, channel, total_type)
        block = Block()
        windows = busiest_registers(block, arithmetic.window, term_type)
        block.add(over_taps(windows, channel, term_type))
        block.add(
            each_cell(
                lambda inner, cell: totals.include(
                    cell, pairs_reduced(inner, windows[cell], "sum", total_type)
                )
            )
        )
        return block.finish()

    def finish(block: Block, cell: list[Expr]) -> Stmt:
        start = tir.position(cell, [tile.shape[1] * unit.lanes, unit.lanes])
        return tir.store(result, start, pairs_reduced(block, totals[cell], arithmetic.channel, word_type))

    if tile.has_two_stages:
        totals = _Registers(outer, tile, arithmetic.channel, total_type, unit)
    else:
        totals = busiest_registers(outer, arithmetic.window if tile.taps else arithmetic.channel, total_type)
    outer.add(tir.loops(tile.channels, one_channel), each_cell(finish))
    return outer.finish()
