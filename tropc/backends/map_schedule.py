"""The CPU schedule for assignments: copies, fills, elementwise arithmetic and scans.

Vectors run along the target's fastest axis. A source that is contiguous along another axis is read in
blocks and transposed in registers.
Tail policy: the last vector moves back to overlap its neighbour, so nothing outside a view is touched.
"""

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from tropc.backends import tir
from tropc.backends.arithmetic import compute
from tropc.backends.loads import cover, load_row, load_transposed
from tropc.backends.shared_loops import unit_of_work
from tropc.backends.tir import Block, Expr, Stmt, TirBuffer
from tropc.ir.expression import calls
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import FLOAT16, FLOAT32
from tropc.ir.program import Assignment, Special
from tropc.ir.view import Buffer, View
from tropc.passes.staging import SHORT_STRIDE, floor_power_of_two, move_width

_UNROLL = 4


class Scan:
    """Finds non-finite values with two integer maxima per vector.

    Read as signed, the largest bit pattern is the most positive float or a NaN above it; read as unsigned,
    it is the most negative float or a NaN beyond that.
    """

    _LIMITS = (
        ("int", "llvm.vector.reduce.smax", np.inf, Special.POSITIVE_INFINITY),
        ("uint", "llvm.vector.reduce.umax", -np.inf, Special.NEGATIVE_INFINITY),
    )

    def __init__(self, block: Block, width: int, dtype: np.dtype) -> None:
        self._width, self.dtype = width, dtype
        self._maxima = [block.local(width, f"{kind}{8 * dtype.itemsize}") for kind, *_ in self._LIMITS]
        block.add(*(tir.store(m, 0, tir.splat(tirx.const(0, m.dtype), width)) for m in self._maxima))

    @property
    def so_far(self) -> list[Expr]:
        return [tir.load(maximum, 0, self._width) for maximum in self._maxima]

    def include(self, block: Block, vector: Expr) -> None:
        for maximum, so_far in zip(self._maxima, self.so_far, strict=True):
            block.add(tir.store(maximum, 0, tirx.Max(so_far, tirx.reinterpret(so_far.ty, vector))))

    def result(self) -> Expr:
        found = tirx.const(0, "int32")
        for maximum, (_, reduce, infinity, special) in zip(self._maxima, self._LIMITS, strict=True):
            dtype = tir.element_type(bits := tir.load(maximum, 0, self._width))
            limit = tirx.const(self.dtype.type(infinity).view(dtype).item(), dtype)
            bits = bits if self._width == 1 else tirx.call_llvm_pure_intrin(dtype, reduce, bits)
            found |= tirx.Select(
                bits > limit, int(Special.NAN), tirx.Select(tirx.EQ(bits, limit), int(special), 0)
            )
        return found


def _transposed_axis(sources: Sequence[View], width: int) -> int | None:
    """An axis along which some source, scattered along the vector axis, is contiguous."""
    scattered = [view for view in sources if width > 1 and abs(view.strides[-1]) > SHORT_STRIDE]
    return next((view.strides.index(1) for view in scattered if 1 in view.strides), None)


def _look_up(
    block: Block,
    table: TirBuffer,
    stride: int,
    offsets: TirBuffer,
    view: View,
    indices: list[Expr],
    width: int,
) -> Expr:
    """One offset serves the whole vector, unless the offsets change along it."""
    at = tir.position(indices, view.strides)
    if width > 1 and view.strides[-1]:
        return tirx.BufferLoad(table, [block.bind(load_row(offsets, at, view.strides[-1], width))])
    return load_row(block.memory_at(tir.address(table, block.bind(tir.load(offsets, at)))), 0, stride, width)


def assignment_loops(
    assignment: Assignment, pointers: dict[Buffer, Expr], unit: VectorUnit, report: Expr | None
) -> Stmt:
    """If `report` is a pointer, the `Special` values that were read are stored there."""
    assignment = assignment.simplified()
    first = assignment.views[0]
    unit = unit.on(*(view.buffer.dtype for view in assignment.views))
    width = move_width(first, unit)
    row_axis = None if assignment.offsets else _transposed_axis(assignment.sources, width)
    if row_axis is None:
        rows, views = 1, [view.repeat(first.rank - 1, 1) for view in assignment.views]
    else:
        order = [*(axis for axis in range(first.rank - 1) if axis != row_axis), row_axis, first.rank - 1]
        rows = floor_power_of_two(min(width, first.shape[row_axis]))
        views = [view.permute(order) for view in assignment.views]
    assignment = assignment.with_views(views)

    outside = Block()
    target = outside.declare(assignment.target, pointers) if assignment.target else None
    sources = [(view, outside.declare(view, pointers)) for view in assignment.sources]
    offsets = outside.declare(assignment.offsets, pointers) if assignment.offsets else None
    scanned = FLOAT16 if any(view.buffer.dtype == FLOAT16 for view in assignment.sources) else FLOAT32
    scanner = None if report is None else Scan(outside, width, scanned)

    def load_rows(block: Block, view: View, memory: TirBuffer, indices: list[Expr]) -> list[Expr]:
        start, (row_stride, stride) = tir.position(indices, view.strides), view.strides[-2:]
        if assignment.offsets:
            table = block.memory_at(tir.address(memory, start))
            return [_look_up(block, table, stride, offsets, assignment.offsets, indices, width)]
        if rows > 1 and row_stride == 1 and abs(stride) > SHORT_STRIDE:
            return load_transposed(block, memory, start, stride, rows, width)
        return [block.bind(load_row(memory, start + row * row_stride, stride, width)) for row in range(rows)]

    def one_block(indices: list[Expr]) -> Stmt:
        block = Block()
        loaded = [load_rows(block, view, memory, indices) for view, memory in sources]
        for row in range(rows):
            operands = [
                (vectors[row], v.buffer.dtype) for vectors, (v, _) in zip(loaded, sources, strict=True)
            ]
            value = compute(block, assignment.expression, operands, width, unit)
            for vector, dtype in operands:
                if scanner and dtype == scanner.dtype:
                    scanner.include(block, vector)
            if assignment.target:
                start = tir.position(indices, assignment.target.strides) + row * assignment.target.strides[-2]
                block.add(tir.store(target, start, value))
        return block.finish()

    *outer, row_extent, extent = views[0].shape
    # Long expressions hide the loop's overhead without help.
    together = _UNROLL if rows == 1 and len(calls(assignment.expression)) < _UNROLL else 1

    def one_plane(indices: list[Expr]) -> Stmt:
        def one_band(row: list[Expr]) -> Stmt:
            def some_blocks(starts: list[Expr]) -> Stmt:
                blocks = (one_block([*indices, *row, start]) for start in starts)
                return unit_of_work(tirx.stmt_seq(*blocks), len(starts))

            return cover(extent, width, together, some_blocks)

        return cover(row_extent, rows, 1, one_band)

    outside.add(tir.loops(outer, one_plane))
    if scanner:
        outside.add(tir.store(outside.memory_at(report), 0, scanner.result()))
    return outside.finish()
