"""What all the tiles of a stencil share, and the registers in which they reduce."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import tirx

from tropc.backends import tir
from tropc.backends.extrema import extreme_of, reduction_step
from tropc.backends.map_schedule import Scan
from tropc.backends.tir import Block, Expr, TirBuffer
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import FLOAT32, REDUCER_IDENTITY, Reducer
from tropc.ir.stencil import Stencil
from tropc.ir.view import Buffer, View
from tropc.passes.stencils.geometry import Problem
from tropc.passes.stencils.tiling import best_tile, compares_bits

Cell = tuple[int, ...]  # row, vector and output channel
_FEW_OUTPUTS = 4


class StencilKernel:
    def __init__(self, stencil: Stencil, pointers: dict[Buffer, Expr], unit: VectorUnit, scans: bool) -> None:
        if stencil.flat:  # it compares x alone, of whose sign nothing was proved
            stencil = replace(stencil, arithmetic=replace(stencil.arithmetic, orders_as_integers=False))
        self.stencil, self.unit, self.outside = stencil, unit, Block()
        self.problem, self.dtype = Problem.of(stencil, unit), stencil.x.buffer.dtype
        self.tile, self.width = best_tile(self.problem, stencil.rows), self.problem.width
        self.memory = {view: self.outside.declare(view, pointers) for view in stencil.views}
        self.scan = Scan(self.outside, self.width, self.dtype) if scans else None
        # If LLVM knows the value, it inserts it lane by lane.
        self.padding = self.outside.bind(tir.opaque(self.splat(stencil.padding)))

    def splat(self, value: float) -> Expr:
        return tir.splat(tir.constant(value, self.dtype.name), self.width)

    def step(self, reducer: Reducer) -> Callable[[Expr, Expr], Expr]:
        return reduction_step(reducer, self.stencil.arithmetic, self.unit, may_meet_nan=self.stencil.careful)

    def extreme(self, block: Block, vectors: Sequence[Expr]) -> Expr:
        arithmetic = self.stencil.arithmetic
        if not compares_bits(self.problem, self.tile):
            return functools.reduce(lambda a, b: block.bind(self.step(arithmetic.window)(a, b)), vectors)
        by_sign = self.tile.outputs > _FEW_OUTPUTS
        return extreme_of(list(map(block.bind, vectors)), arithmetic, self.unit, by_sign=by_sign)

    def pin(self, block: Block, *vectors: Expr) -> None:
        if not (self.unit.in_order_latency or self.unit.hoists_loads):  # where others have the last word
            block.add(*map(tir.pin, vectors))

    def winners(self, block: Block, vector: Expr) -> Expr:
        """The first of each result's lanes gets the extreme of them all."""
        step, phases = self.step(self.stencil.arithmetic.window), self.problem.phases
        vector = block.bind(vector)
        for turn in range((phases + 1) // 2, 0, -1):
            lanes = (lane - lane % phases + (lane + turn) % phases for lane in range(self.width))
            turned = block.bind(tir.shuffle([vector], [lane % self.width for lane in lanes]))
            vector = block.bind(step(vector, turned))
        return vector

    def at(self, block: Block, view: View, index: Expr) -> TirBuffer:
        return block.memory_at(tir.address(self.memory[view], index))


class Totals:
    """A vector for each cell, which starts as the reducer's identity. Sums of halves are float32."""

    def __init__(self, block: Block, cells: Sequence[Cell], reducer: Reducer, kernel: StencilKernel) -> None:
        self._width, self._step, self._pin = kernel.width, kernel.step(reducer), kernel.pin
        self.dtype = FLOAT32 if reducer == "sum" else kernel.dtype
        self._registers = {cell: block.local(self._width, self.dtype.name) for cell in cells}
        empty = tir.splat(tir.constant(REDUCER_IDENTITY[reducer], self.dtype.name), self._width)
        block.add(*(tir.store(register, 0, empty) for register in self._registers.values()))

    def __getitem__(self, cell: Cell) -> Expr:
        return tir.load(self._registers[cell], 0, self._width)

    def include(self, block: Block, cell: Cell, vector: Expr) -> None:
        if tir.element_type(vector) != self.dtype.name:
            vector = tirx.Cast(self[cell].ty, vector)
        block.add(tir.store(self._registers[cell], 0, self._step(self[cell], vector)))
        self._pin(block, self[cell])
