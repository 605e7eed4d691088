"""The register tile of an integer contraction on a microcontroller.

Operands keep their width in memory. Either each lane widens one as it is loaded, or words hold several
channels, for Helium's narrow lanes or the DSP extension's. Cells are written out in the order that needs the
fewest registers, since LLVM does not move the DSP instructions, which set flags.
Tail policy: the innermost reduced axis is unrolled as far as `passes/core_costs.py` allows, and what remains
of it follows the loop.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from tvm import tirx

from tropc.backends import tir
from tropc.backends.arithmetic import compute
from tropc.backends.cortex_m.listing import PIN
from tropc.backends.loads import cover
from tropc.backends.tir import Block, Expr, Stmt, TirBuffer
from tropc.backends.word_tile import STEPS, as_numbers, pairs_reduced, reduction_types
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import INT8, INT16, INT32, Reducer, identity_of
from tropc.ir.program import Nest
from tropc.passes.core_costs import CoreCosts


class _Lanes:
    """Arithmetic on the numbers of a type that a register of words holds."""

    def numbers(self, words: Expr, dtype: np.dtype) -> Expr:
        return as_numbers(words, dtype)

    def step(self, block: Block, reducer: Reducer, dtype: np.dtype, a: Expr, b: Expr) -> Expr:
        return STEPS[reducer](a, b)

    def widened(self, block: Block, a: Expr, reducer: Reducer, narrow: np.dtype, wide: np.dtype) -> Expr:
        return pairs_reduced(block, a, reducer, wide)


def pinned(word: Expr) -> Expr:
    """LLVM computes it here, and does not regroup a step's terms with the next one's, which would spill."""
    return tirx.call_extern("int32", PIN, word)


def _dsp(block: Block, instruction: str, *words: Expr) -> Expr:
    return block.bind(tirx.call_llvm_intrin("int32", f"llvm.arm.{instruction}", *words))


def _halves(block: Block, word: Expr, dtype: np.dtype) -> list[Expr]:
    """The word's numbers, as words of two int16."""
    if dtype == INT16:
        return [word]
    rotated = tir.intrinsic("llvm.fshr")(word, word, tirx.const(8, "int32"))
    return [block.bind(tir.intrinsic("llvm.arm.sxtb16")(each)) for each in (word, rotated)]


class _DspLanes(_Lanes):
    """The numbers stay in one int32."""

    def numbers(self, words: Expr, dtype: np.dtype) -> Expr:
        return words

    def step(self, block: Block, reducer: Reducer, dtype: np.dtype, a: Expr, b: Expr) -> Expr:
        if dtype == INT32:
            return STEPS[reducer](a, b)
        if reducer == "sum":
            return _dsp(block, f"sadd{8 * dtype.itemsize}", a, b)
        _dsp(block, f"ssub{8 * dtype.itemsize}", a, b)  # for its flags, by which `sel` picks
        return _dsp(block, "sel", *((a, b) if reducer == "max" else (b, a)))

    def widened(self, block: Block, a: Expr, reducer: Reducer, narrow: np.dtype, wide: np.dtype) -> Expr:
        if narrow == INT8 != wide:
            a, narrow = self.step(block, reducer, INT16, *_halves(block, a, INT8)), INT16
        return a if narrow == wide else STEPS[reducer]((a << 16) >> 16, a >> 16)


class _Tile:
    def __init__(self, tile: Nest, memory: Sequence[TirBuffer], unit: VectorUnit) -> None:
        self.tile, self.memory, self.unit, self.arithmetic = tile, memory, unit, tile.arithmetic
        self.lanes = _DspLanes() if tile.arithmetic.packed and unit.lanes == 1 else _Lanes()
        self.term_type, self.total_type = reduction_types(tile, tile.result_type)
        self.is_thumb1 = bool(unit.core and not unit.core.thumb2)
        self.cells = list(np.ndindex(*tile.shape[:2]))

    def registers(self, block: Block, reducer: Reducer, dtype: np.dtype) -> list[Expr]:
        """One for each cell, which starts as the reducer's identity."""
        identity = identity_of(reducer, dtype)
        if dtype.kind == "i":
            identity = np.full(4 // dtype.itemsize, identity, dtype).view(INT32).item()
        words = block.bind(tir.splat(tir.constant(identity, self.tile.result_type.name), self.unit.lanes))
        return [block.bind(self.lanes.numbers(words, dtype)) for _ in self.cells]

    def include(self, block: Block, register: Expr, value: Expr, reducer: Reducer, dtype: np.dtype) -> None:
        """`value` is of the terms' type. Only a sum is ever wider."""
        value = self.lanes.widened(block, value, "sum", self.term_type, dtype)
        # LLVM moves nothing in the usual case if they come in this order.
        operands = (register, value) if self.is_thumb1 else (value, register)
        total = self.lanes.step(block, reducer, dtype, *operands)
        is_plain = self.unit.lanes == 1 and dtype == INT32
        block.add(_assignment(register, pinned(total) if is_plain else total))

    def _operand(self, block: Block, number: int, index: list[Expr]) -> list[Expr]:
        view, packed = (self.tile.x, self.tile.w)[number], self.arithmetic.packed
        width = self.unit.lanes if view.strides[2] else 1
        value = tir.load(self.memory[number], tir.position(index, view.strides), width)
        if self.is_thumb1 and view.buffer.dtype in (INT8, INT16):
            # LLVM's signed load takes its offset in a register, of which there is none to spare.
            unsigned = tirx.Cast("int32", tirx.reinterpret(f"u{view.buffer.dtype}", value))
            value = tirx.Cast(view.buffer.dtype.name, pinned(unsigned))
        if view.buffer.dtype.itemsize < 4:
            value = tirx.Cast(tir.vector_type("int32", width), value)
        value = block.bind(tir.splat(value, self.unit.lanes // width))
        if packed and self.arithmetic.combine == "multiply":
            return _halves(block, value, packed)
        return [self.lanes.numbers(value, packed) if packed else value]

    def _term(self, block: Block, x: Expr, w: Expr) -> Expr:
        if product := self.arithmetic.product:
            return compute(block, product, [(x, self.term_type), (w, INT32)], self.unit.lanes, self.unit)
        if self.arithmetic.combine == "multiply":
            return tirx.Mul(x, w)
        return self.lanes.step(block, "sum", self.term_type, x, w)

    def _one_step(self, registers: list[Expr], at: list[Expr], reducer: Reducer, dtype: np.dtype) -> Stmt:
        block = Block()

        @cache
        def operand(number: int, *cell: int) -> list[Expr]:
            return self._operand(block, number, [*cell, 0, *at])

        for cell, register in zip(self.cells, registers, strict=True):
            xs, ws = (
                operand(number, *(place * view.varies(axis) for axis, place in enumerate(cell)))
                for number, view in enumerate((self.tile.x, self.tile.w))
            )
            for x, w in zip(xs, ws, strict=True):
                if self.arithmetic.packed and self.arithmetic.combine == "multiply":
                    block.add(_assignment(register, _dsp(block, "smlad", x, w, register)))
                else:
                    self.include(block, register, self._term(block, x, w), reducer, dtype)
        return block.finish()

    def reduce(self, block: Block, fixed: list[Expr], reducer: Reducer, dtype: np.dtype) -> list[Expr]:
        """Over the reduced axes that follow those with `fixed` indices."""
        registers, extents = self.registers(block, reducer, dtype), self.tile.shape[3 + len(fixed) :]
        *slow, last = extents or (1,)
        together = CoreCosts.of(self.tile, self.unit).unrolled_steps(len(self.cells), last)

        def some_steps(indices: list[Expr], steps: list[Expr]) -> Stmt:
            return tirx.stmt_seq(
                *(self._one_step(registers, [*fixed, *indices, step], reducer, dtype) for step in steps)
            )

        block.add(tir.loops(slow, lambda at: cover(last, 1, together, lambda steps: some_steps(at, steps))))
        return registers


def _assignment(register: Expr, value: Expr) -> Stmt:
    """`register` is what `Block.bind` returned."""
    return tir.store(register.source, 0, value)


def core_tile(tile: Nest, memory: Sequence[TirBuffer], result: TirBuffer, unit: VectorUnit) -> Stmt:
    """`tile` is [rows, vectors, lanes, *channels, *taps], and `memory` starts at its x and at its w."""
    emitter, arithmetic, outer = _Tile(tile, memory, unit), tile.arithmetic, Block()

    def one_channel(channel: list[Expr]) -> Stmt:
        block = Block()
        windows = emitter.reduce(block, channel, arithmetic.window, emitter.term_type)
        for total, window in zip(totals, windows, strict=True):
            emitter.include(block, total, window, arithmetic.channel, emitter.total_type)
        return block.finish()

    if tile.has_two_stages:
        totals = emitter.registers(outer, arithmetic.channel, emitter.total_type)
        outer.add(tir.loops(tile.channels, one_channel))
    else:
        reducer = arithmetic.window if tile.taps else arithmetic.channel
        totals = emitter.reduce(outer, [], reducer, emitter.total_type)
    for number, total in enumerate(totals):
        value = emitter.lanes.widened(outer, total, arithmetic.channel, emitter.total_type, tile.result_type)
        outer.add(tir.store(result, number * unit.lanes, value))
    return outer.finish()
