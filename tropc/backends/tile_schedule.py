"""The CPU schedule for contractions: a register tile, walked over a region.

The tile is rows x vectors accumulators, fully unrolled. Channels are a rolled loop around it, and so are
taps, except the innermost ones while the code stays small. With two stages, each channel's window is reduced
in a second tile, which then joins the first. The epilogue runs on the registers, just before the store.
"""

import math
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tropc.backends import tir
from tropc.backends.arithmetic import compute
from tropc.backends.contraction import RESULT_BLOCK, WINDOW_BLOCK, define
from tropc.backends.cortex_m.tile import core_tile
from tropc.backends.settled_signs import switching
from tropc.backends.shared_loops import unit_of_work
from tropc.backends.tap_table import TapTable
from tropc.backends.tir import Block, Expr, Stmt, TirBuffer
from tropc.backends.word_tile import takes_word_tile, word_tile
from tropc.ir.machine import VectorUnit
from tropc.ir.program import Nest
from tropc.ir.view import Buffer, row_major_strides
from tropc.passes.core_costs import CoreCosts
from tropc.passes.integer_order import settled_form
from tropc.passes.tiling import tile_regions, vector_count

# Pairs of instructions in an unrolled loop body. More would crowd the decoded-instruction cache.
_UNROLLED_PAIRS = 320
# In elements.
_UNCACHED_WEIGHTS, _LINE = 1 << 16, 16
_MAX_PREFETCHES = 16
_CHANNELS_A_STEP = 4

_TO_LOOPS = tvm.transform.Sequential(
    [
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
    ]
)


def _unrolled_taps(tile: Nest, unit: VectorUnit) -> int:
    """How many trailing tap axes to unroll. A whole window saves initialising its accumulators."""
    # The decoded weights, the hoisted operands or the bunches of several taps would not fit the registers.
    if tile.careful or unit.compact or tile.arithmetic.powers or unit.hoists_loads or len(tile.bunch) > 1:
        return 0
    # On integers, LLVM keeps what neighbouring taps share, and spills.
    if tile.arithmetic.orders_as_integers and unit.compares_integers and not tile.has_two_stages:
        return 0
    cells = math.prod(tile.shape[:2])
    if unit.core and tile.taps:
        return int(CoreCosts.of(tile, unit).unrolled_steps(cells, tile.taps[-1]) == tile.taps[-1])
    # Given a whole window at once, a scheduler for in-order cores starts more loads than there are registers.
    whole = tile.has_two_stages or not (tile.channels or unit.hoists_sums)
    most = len(tile.taps) if whole else min(1, len(tile.taps))
    return max(
        n for n in range(most + 1) if cells * math.prod(tile.taps[len(tile.taps) - n :]) <= _UNROLLED_PAIRS
    )


def _schedule(tile: Nest, unit: VectorUnit) -> Any:
    schedule = s_tir.Schedule(define(tile, unit))

    def in_registers(block: Any, registers: list[Any], reductions: list[Any], unrolled: int) -> None:
        rows, vectors, lanes = registers
        schedule.reorder(*reductions, *registers)
        for loop in (*reductions[len(reductions) - unrolled :], rows, vectors):
            schedule.unroll(loop)
        schedule.vectorize(lanes)

    result = schedule.get_sblock(RESULT_BLOCK)
    loops = schedule.get_loops(result)
    registers, reductions = loops[:3], loops[3:]
    in_registers(result, registers, reductions, 0 if tile.has_two_stages else _unrolled_taps(tile, unit))
    if tile.has_two_stages:
        window = schedule.get_sblock(WINDOW_BLOCK)
        schedule.compute_at(window, reductions[-1], preserve_unit_loops=True)
        schedule.set_scope(window, 0, "local")
        loops = schedule.get_loops(window)[len(reductions) :]
        taps = loops[len(loops) - len(tile.taps) :]
        in_registers(window, loops[:3], taps, _unrolled_taps(tile, unit))
        schedule.decompose_reduction(window, taps[0])
    schedule.decompose_reduction(result, reductions[0])
    return _TO_LOOPS(schedule.mod)["main"]


def _one_tile(region: Nest, unit: VectorUnit) -> Nest:
    """The region's first tile, as [rows, vectors, lanes], its width rounded up to whole vectors."""
    axis = region.vector_axis
    width = vector_count(region.shape[axis], unit) * unit.lanes
    tile = region.rewrite(
        lambda view: (
            replace(view, offset=0)
            .with_axes(
                0,
                axis + 1,
                [view.shape[axis - 1], width],
                [view.strides[axis - 1], view.strides[axis] * view.varies(axis)],
            )
            .split(1, unit.lanes)
        )
    )
    return replace(tile, w=tile.w.with_axes(2, 3, [unit.lanes], [1])) if tile.w_is_splat else tile


def _prefetching(reduction: Stmt, region: Nest, weights: TirBuffer, indices: list[Expr]) -> Stmt:
    """Large weights come from memory, so the tiles that pass over a panel each fetch part of the next."""
    w, loops = region.w, range(len(indices))
    moving, resting = ([axis for axis in loops if w.varies(axis) == wanted] for wanted in (True, False))
    passes = math.prod(w.shape[axis] for axis in resting)
    if not w.varies(region.vector_axis) or not moving or passes == 1 or w.distinct().size < _UNCACHED_WEIGHTS:
        return reduction
    panel = w.strides[moving[-1]]
    if panel != w.distinct().size // math.prod(w.shape[axis] for axis in moving):
        return reduction

    def with_prefetches(statement: Stmt) -> Stmt:
        if not isinstance(statement, tirx.For) or statement.kind != tirx.ForKind.SERIAL:
            return statement
        per_step = math.ceil(panel / passes / int(statement.extent))
        shares = row_major_strides([*(w.shape[axis] for axis in resting), int(statement.extent), per_step])
        start = tir.position(indices, w.strides) + panel
        start += tir.position([*(indices[axis] for axis in resting), statement.loop_var], shares)
        fetches = (
            tir.prefetch(weights, start + offset) for offset in range(0, per_step, _LINE)[:_MAX_PREFETCHES]
        )
        return tirx.For(
            statement.loop_var, 0, statement.extent, statement.kind, tirx.stmt_seq(*fetches, statement.body)
        )

    return tirx.stmt_seq(*map(with_prefetches, tirx.stmt_list(reduction)))


def _several_channels_a_step(reduction: Stmt, tile: Nest, unit: VectorUnit) -> Stmt:
    """An in-order core waits for the loads at the top of a loop, which weighs on a step without taps."""
    if not unit.in_order_latency or unit.compact or tile.taps or tile.careful or tile.arithmetic.powers:
        return reduction

    def unrolled(loop: Stmt) -> Stmt:
        if loop.kind != tirx.ForKind.SERIAL or done:  # the innermost loop comes first
            return loop
        done.append(loop)
        steps = next(steps for steps in range(_CHANNELS_A_STEP, 0, -1) if int(loop.extent) % steps == 0)
        return tir.loop(
            int(loop.extent) // steps,
            lambda slow: tir.unrolled(
                [steps], lambda fast: tir.substituted(loop.body, loop.loop_var, slow * steps + fast[0])
            ),
        )

    done: list[Stmt] = []
    return tvm_ffi.structural_map(reduction, (tirx.For, unrolled))


def _reduction(
    block: Block, tile: Nest, starts: list[Expr], result: TirBuffer, table: TapTable | None, unit: VectorUnit
) -> Stmt:
    """Reduces one tile into `result`. `starts` point to its operands, which are declared in `block`."""
    if tile.is_on_words and unit.core:
        return core_tile(tile, list(map(block.memory_at, starts)), result, unit)
    if takes_word_tile(tile, unit):
        taps = table or _unrolled_taps(tile, unit)
        reduction = word_tile(tile, list(map(block.memory_at, starts)), result, taps, unit)
        return _several_channels_a_step(reduction, tile, unit)
    function = _schedule(tile, unit)
    for parameter, start in zip(function.params, [*starts, tir.address(result, 0)], strict=True):
        block.add(tirx.DeclBuffer(parameter, data=start))
    return _several_channels_a_step(function.body, tile, unit)


def _region(region: Nest, pointers: dict[Buffer, Expr], unit: VectorUnit) -> Stmt:
    axis, lanes = region.vector_axis, unit.lanes
    rows, width = region.shape[axis - 1 : axis + 1]
    vectors = vector_count(width, unit)
    tile = _one_tile(region, unit)

    outside = Block()
    target, *extras = ((view, outside.declare(view, pointers)) for view in (region.target, *region.extras))
    operands = [(view, outside.declare(view, pointers)) for view in region.reduced_views]
    table = TapTable.for_tile(outside, tile, unit)

    types = [region.result_type, *(view.buffer.dtype for view in region.extras)]

    def one_tile(indices: list[Expr]) -> Stmt:
        block = Block()
        result = block.local(rows * vectors * lanes, region.result_type.name)
        starts = [tir.address(memory, tir.position(indices, view.strides)) for view, memory in operands]

        def reduction(form: Nest) -> Stmt:
            loops = _reduction(block, form, starts, result, table, unit)
            return loops if unit.core else _prefetching(loops, region, operands[1][1], indices)

        if settled := settled_form(tile, unit):
            totals = [tir.load(result, cell * lanes, lanes) for cell in range(rows * vectors)]
            block.add(switching(tile, reduction(tile), reduction(settled), totals))
        else:
            block.add(reduction(tile))

        for row in range(rows):
            for start in range(0, width, lanes):
                here, count = [*indices, row, start], min(lanes, width - start)
                values = [tir.load(result, row * vectors * lanes + start, lanes)]
                values += [
                    tir.load(m, tir.position(here, v.strides), lanes, int(v.varies(axis))) for v, m in extras
                ]
                value = compute(block, region.epilogue, list(zip(values, types, strict=True)), lanes, unit)
                stored = value if count == lanes else tir.shuffle([value], range(count))
                block.add(
                    tir.store(
                        target[1], tir.position(here, target[0].strides), stored, target[0].strides[axis]
                    )
                )
        return unit_of_work(block.finish(), rows * vectors)

    outside.add(tir.loops(region.shape[: axis - 1], one_tile))
    return outside.finish()


def contraction_loops(nest: Nest, pointers: dict[Buffer, Expr], unit: VectorUnit) -> Stmt:
    unit = unit.on(nest.x.buffer.dtype)
    return tirx.stmt_seq(*(_region(region, pointers, unit) for region in tile_regions(nest, unit)))
