"""Estimated cycles for a plan: what each warp issues, what it loads and waits for, and how blocks pack."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tropc.ir.expression import calls
from tropc.ir.machine import Gpu
from tropc.passes.gpu.candidates import register_words
from tropc.passes.gpu.plans import WARP, Plan, Staged, Streamed
from tropc.passes.gpu.tiles import Footprint, Tile

_LINE, _SECTOR = 128, 32  # bytes
_SCHEDULERS = 4

Lanes = list[tuple[int, Sequence[int]]]  # how many threads lie side by side along which axes, fastest first


@dataclass
class Work:
    """Per warp, apart from `traffic`."""

    arithmetic: float = 0
    overhead: float = 0  # other instructions
    shared: float = 0  # passes through shared memory
    lines: float = 0  # cache lines touched
    waits: float = 0  # round trips to memory, one after another
    barriers: float = 0
    traffic: float = 0  # bytes that a block reads from the second-level cache
    written: float = 0  # sectors


def _spread(tile: Tile, footprint: Footprint, lanes: Lanes, threads: int) -> Iterator[tuple[int, int]]:
    """(count, stride) for each axis that `threads` neighbouring threads spread along."""
    for count, axes in lanes:
        left = min(count, threads)
        threads = -(-threads // left)
        for axis in reversed(axes):
            taken = min(left, tile.counts[axis])
            left = -(-left // taken)
            if taken > 1 and footprint.view.strides[axis]:
                yield taken, abs(footprint.view.strides[axis]) * tile.extents[axis]


def _touched(spread: Sequence[tuple[int, int]], run: int, granule: int) -> float:
    """How many aligned granules a pattern of runs falls in."""
    pieces = 1
    for count, stride in sorted(spread, key=lambda pair: pair[1]):
        if stride <= max(run, granule):
            run += (count - 1) * stride
        else:
            pieces *= count
    return pieces * max(1, run / granule)


def _access(work: Work, tile: Tile, footprint: Footprint, lanes: Lanes, times: float) -> float:
    """Add a warp's accesses to global memory, and return the sectors that they touch."""
    accesses, size = times * footprint.size / footprint.width, footprint.view.buffer.dtype.itemsize
    spread = list(_spread(tile, footprint, lanes, WARP))
    work.overhead += accesses * (2 if footprint.coordinates else 1) + times * (
        4 + 3 * len(footprint.coordinates)
    )
    work.lines += accesses * _touched(spread, footprint.width, _LINE // size)
    return accesses * _touched(spread, footprint.width, _SECTOR // size)


def _block_bytes(tile: Tile, footprint: Footprint, lanes: Lanes, threads: int) -> float:
    """What the threads of a block read in one step, if the first-level cache serves the repeats."""
    size, box = (
        footprint.view.buffer.dtype.itemsize,
        zip(footprint.shape, map(abs, footprint.strides[0]), strict=True),
    )
    return _SECTOR * _touched([*_spread(tile, footprint, lanes, threads), *box], 1, _SECTOR // size)


def _common(tile: Tile, steps: float) -> Work:
    fold = tile.fold
    is_fused = fold.window == "sum" and fold.multiplies
    per_term = len(calls(fold.term)) + bool(fold.reduced and not is_fused)
    return Work(
        arithmetic=steps * tile.terms * per_term + tile.results * len(calls(fold.epilogue)),
        overhead=6 * fold.parallel_axes + 2 * tile.results,
    )


def _streamed_work(plan: Streamed) -> Work:
    tile, fold = plan.tile, plan.tile.fold
    steps = -(-tile.steps // tile.steps_per_window // plan.split) * tile.steps_per_window
    lanes: Lanes = [(plan.items, fold.parallel), (plan.split, fold.channels or fold.taps)]
    lanes = lanes[::-1] if plan.split_is_fastest else lanes
    work = _common(tile, steps)
    for footprint in tile.operands:
        _access(work, tile, footprint, lanes, steps)
        work.traffic += steps * _block_bytes(tile, footprint, lanes, plan.threads)
    work.overhead += steps * 4 * sum(tile.counts[axis] > 1 for axis in fold.reduced)
    work.waits = -(-steps // (4 if tile.terms <= 64 else 1)) + bool(fold.extras)
    finishers = max(1, plan.threads if plan.split_is_fastest else plan.items) / plan.threads
    work.written = _access(work, tile, tile.target, [(min(plan.items, WARP), fold.parallel)], finishers)
    if plan.split > 1:
        work.barriers = math.ceil(math.log(plan.split, 8))
        work.shared = 2 * tile.results
        work.overhead += tile.results * (3 + 14 * work.barriers * finishers)
    return work


def _staged_work(plan: Staged) -> Work:
    tile, fold, sides = plan.tile, plan.tile.fold, plan.sides
    steps = -(-tile.steps // plan.split)
    work = _common(tile, steps)
    for stage, on_columns in zip(plan.stages, sides.on_columns, strict=True):
        lanes: Lanes = [(stage.items, stage.axes), (plan.chunk, fold.reduced)]
        lanes = lanes[::-1] if stage.steps_are_closer else lanes
        footprints = plan.chunk * stage.items
        turns = plan.chunks * max(footprints, WARP) / plan.threads
        _access(work, tile, stage.footprint, lanes, turns)
        work.overhead += 6 * turns + steps * stage.groups
        work.traffic += plan.chunks * _block_bytes(tile, stage.footprint, lanes, footprints)
        distinct = min(WARP, plan.columns) if on_columns else max(1, WARP // plan.columns)
        work.shared += steps * stage.groups * max(stage.group / 2, distinct * stage.group / WARP)
        work.shared += turns * stage.footprint.size * stage.group / stage.footprint.width
    rounds = tile.size(sides.rows) // plan.rows_per_round
    passes = rounds * plan.columns * tile.size(sides.columns) // plan.writers
    work.overhead += (
        8 * plan.chunks + 2 * steps + tile.results * (2 + 8 / plan.split) + passes * 6 * len(sides.columns)
    )
    work.shared += 3 * tile.results
    stores = tile.results / plan.split
    work.written = stores * WARP / min(plan.writers, _SECTOR // 4)
    work.lines += stores * WARP / min(plan.writers, WARP)
    work.waits, work.barriers = 1 + bool(fold.extras), plan.chunks + 2 * rounds
    return work


def work_of(plan: Plan) -> Work:
    return _staged_work(plan) if isinstance(plan, Staged) else _streamed_work(plan)


def resident_blocks(plan: Plan) -> int:
    registers = min(255, register_words(plan.tile) + 32)
    by_registers = 65536 // (plan.threads * (registers + -registers % 8))
    return max(1, min(32, 2048 // plan.threads, by_registers, (227 << 10) // (plan.shared_bytes + 1024)))


def _overlapped(*cycles: float) -> float:
    """Resources that work side by side, though not perfectly."""
    return sum(each**2.5 for each in cycles) ** 0.4


def cycles(plan: Plan, gpu: Gpu) -> float:
    work, warps = work_of(plan), plan.threads // WARP
    instructions = work.arithmetic + work.overhead
    alone = 1.2 * instructions + 500 * work.waits + 60 * work.barriers + 300

    def wave(blocks: int) -> float:
        issuing = math.ceil(blocks * warps / _SCHEDULERS) * instructions
        return _overlapped(issuing, blocks * warps * (work.shared + work.lines), alone) if blocks else 0

    resident = resident_blocks(plan)
    waves, rest = divmod(-(-plan.blocks // gpu.multiprocessors), resident)
    transfers = plan.blocks * (work.traffic + warps * work.written * _SECTOR) / (20 * gpu.multiprocessors)
    return _overlapped(waves * wave(resident) + wave(rest), transfers)
