"""The CPU schedule for assignments: copies, fills, elementwise arithmetic and scans.

Vectors run along the target's fastest axis. A source that is contiguous along another axis is read in
blocks and transposed in registers; one with a short stride is read densely and thinned by a shuffle.
Tail policy: the last vector moves back to overlap its neighbour, so nothing outside a view is touched.
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from tropc.backends import tir
from tropc.backends.arithmetic import compute
from tropc.backends.tir import Block, Expr, Stmt, TirBuffer
from tropc.ir.machine import VectorUnit
from tropc.ir.program import Assignment, Special
from tropc.ir.view import Buffer, View
from tropc.passes.staging import floor_power_of_two, move_width

_UNROLL = 4
_SHORT_STRIDE = 4


def _cover(extent: int, step: int, unroll: int, body: Callable[[Expr], Stmt]) -> Stmt:
    """Run `body` at starts `step` apart until `extent` is covered."""
    stride = step * unroll
    rounds = extent // stride
    statements = [body(min(start, extent - step)) for start in range(rounds * stride, extent, step)]
    if rounds:
        statements.insert(
            0,
            tir.loop(rounds, lambda i: tirx.stmt_seq(*(body(i * stride + k * step) for k in range(unroll)))),
        )
    return tirx.stmt_seq(*statements)


def _load_row(memory: TirBuffer, start: Expr, stride: int, width: int) -> Expr:
    if width == 1 or stride in (0, 1) or abs(stride) > _SHORT_STRIDE:
        return tir.load(memory, start, width, stride)
    lowest, span = min(0, (width - 1) * stride), (width - 1) * abs(stride) + 1
    starts = [lowest + min(offset, span - width) for offset in range(0, span, width)]
    lane_at = {first + lane: n * width + lane for n, first in enumerate(starts) for lane in range(width)}
    vectors = [tir.load(memory, start + first, width) for first in starts]
    return tir.shuffle(vectors, [lane_at[lane * stride] for lane in range(width)])


def _load_transposed(
    block: Block, memory: TirBuffer, start: Expr, stride: int, rows: int, width: int
) -> list[Expr]:
    """Each round moves even lanes to the first half and odd ones to the second; log2(rows) do it all."""
    columns = [tir.load(memory, start + column * stride, rows) for column in range(width)]
    joined = width // rows
    vectors = [
        block.bind(tir.shuffle(columns[i : i + joined], range(width))) for i in range(0, width, joined)
    ]
    for _ in range(rows.bit_length() - 1):
        vectors = [
            block.bind(tir.shuffle(vectors[i : i + 2], range(parity, 2 * width, 2)))
            for parity in (0, 1)
            for i in range(0, rows, 2)
        ]
    return vectors


class Scan:
    """Finds non-finite values with two integer maxima per vector.

    Read as signed, the largest bit pattern is the most positive float or a NaN above it; read as unsigned,
    it is the most negative float or a NaN beyond that.
    """

    _LIMITS = (
        ("int32", "llvm.vector.reduce.smax", 0x7F800000, Special.POSITIVE_INFINITY),
        ("uint32", "llvm.vector.reduce.umax", 0xFF800000, Special.NEGATIVE_INFINITY),
    )

    def __init__(self, block: Block, width: int) -> None:
        self._width = width
        self._maxima = [block.local(width, dtype) for dtype, *_ in self._LIMITS]
        block.add(*(tir.store(m, 0, tir.splat(tirx.const(0, m.dtype), width)) for m in self._maxima))

    def include(self, block: Block, vector: Expr) -> None:
        for maximum in self._maxima:
            so_far = tir.load(maximum, 0, self._width)
            block.add(tir.store(maximum, 0, tirx.Max(so_far, tirx.reinterpret(so_far.ty, vector))))

    def result(self) -> Expr:
        found = tirx.const(0, "int32")
        for maximum, (dtype, reduce, infinity, special) in zip(self._maxima, self._LIMITS, strict=True):
            bits, limit = tir.load(maximum, 0, self._width), tirx.const(infinity, dtype)
            bits = bits if self._width == 1 else tirx.call_llvm_pure_intrin(dtype, reduce, bits)
            found |= tirx.Select(
                bits > limit, int(Special.NAN), tirx.Select(tirx.EQ(bits, limit), int(special), 0)
            )
        return found


def _transposed_axis(sources: Sequence[View], width: int) -> int | None:
    """An axis along which some source, scattered along the vector axis, is contiguous."""
    scattered = [view for view in sources if width > 1 and abs(view.strides[-1]) > _SHORT_STRIDE]
    return next((view.strides.index(1) for view in scattered if 1 in view.strides), None)


def assignment_loops(
    assignment: Assignment, pointers: dict[Buffer, Expr], unit: VectorUnit, report: Expr | None
) -> Stmt:
    """If `report` is a pointer, the `Special` values that were read are stored there."""
    assignment = assignment.simplified()
    first = assignment.views[0]
    width = move_width(first, unit)
    row_axis = _transposed_axis(assignment.sources, width)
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
    scanner = None if report is None else Scan(outside, width)

    def load_rows(block: Block, view: View, memory: TirBuffer, indices: list[Expr]) -> list[Expr]:
        start, (row_stride, stride) = tir.position(indices, view.strides), view.strides[-2:]
        if rows > 1 and row_stride == 1 and abs(stride) > _SHORT_STRIDE:
            return _load_transposed(block, memory, start, stride, rows, width)
        return [block.bind(_load_row(memory, start + row * row_stride, stride, width)) for row in range(rows)]

    def one_block(indices: list[Expr]) -> Stmt:
        block = Block()
        loaded = [load_rows(block, view, memory, indices) for view, memory in sources]
        for row in range(rows):
            value = compute(assignment.expression, [vectors[row] for vectors in loaded], width, unit)
            if scanner:
                scanner.include(block, value)
            if assignment.target:
                start = tir.position(indices, assignment.target.strides) + row * assignment.target.strides[-2]
                block.add(tir.store(target, start, value))
        return block.finish()

    *outer, row_extent, extent = views[0].shape
    unroll = _UNROLL if rows == 1 else 1

    def one_plane(indices: list[Expr]) -> Stmt:
        return _cover(
            row_extent,
            rows,
            1,
            lambda row: _cover(extent, width, unroll, lambda at: one_block([*indices, row, at])),
        )

    outside.add(tir.loops(outer, one_plane))
    if scanner:
        outside.add(tir.store(outside.memory_at(report), 0, scanner.result()))
    return outside.finish()
