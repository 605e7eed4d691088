"""The plans worth estimating for a fold."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from tropc.ir.fold import Fold
from tropc.passes.gpu.plans import MAX_SHARED_BYTES, MAX_THREADS, WARP, Plan, Sides, Staged, Streamed
from tropc.passes.gpu.tiles import WIDEST_ACCESS, WORD_BYTES, Tile

Extents = dict[int, int]  # by axis; those left out are 1

_MAX_RESULTS, _MAX_TAPS, _MAX_TERMS = 64, 49, 1024
_MAX_REGISTER_WORDS = 160  # of data: the rest of a thread's 255 are for addresses
_SIDE_ITEMS = (1, 2, 4, 8, 16, 32, 64, 128)
_CHUNK_TERMS = (512, 1200)  # per thread and barrier


def _lengths(fold: Fold, axis: int, longest: int) -> list[int]:
    """Powers of two, and what leaves no tail."""
    extent = fold.shape[axis]
    if axis == 0:
        return [n for n in (1, 4, 8) if n <= min(extent, longest)]
    exact = [n for n in (7, 6, 5, 3) if extent % n == 0 and n <= longest][:1] if extent % 8 else []
    return [n for n in (1, 2, 4, 8, 16) if n <= min(extent, longest)] + exact


def _side_tiles(fold: Fold, axes: Sequence[int], longest: int) -> list[Extents]:
    """Along the fastest axis, and the next one too where windows overlap along it or the first is short."""
    axes = [axis for axis in axes if fold.shape[axis] > 1]
    if not axes:
        return [{}]
    tiles = [{axes[-1]: n} for n in _lengths(fold, axes[-1], longest)]
    if len(axes) > 1 and (len(fold.taps) > 1 or fold.shape[axes[-1]] < WIDEST_ACCESS):
        wide = [tile for tile in tiles if tile[axes[-1]] in (WIDEST_ACCESS, fold.shape[axes[-1]])]
        tiles += [tile | {axes[-2]: n} for tile in wide for n in _lengths(fold, axes[-2], 4) if n in (2, 4)]
    return tiles


def _parallel_tiles(fold: Fold, sides: Sides | None) -> list[Extents]:
    if sides and sides.columns:
        columns, rows = _side_tiles(fold, sides.columns, 8), _side_tiles(fold, sides.rows, 16)
        return [a | b for a, b in product(columns, rows)]
    tiles = _side_tiles(fold, fold.parallel[1:], 8 if fold.reduced else WIDEST_ACCESS)
    # A square tile lets a transposed source be read in vectors too.
    across = {axis for view in fold.sources for axis in fold.parallel[1:-1] if view.strides[axis] == 1}
    return tiles + [tiles[-1] | {axis: WIDEST_ACCESS} for axis in across if fold.shape[axis] >= WIDEST_ACCESS]


def _tap_tiles(fold: Fold) -> list[Extents]:
    """Whole trailing axes, or else a vector's worth of the last."""
    tiles: list[Extents] = [{}]
    for axis in reversed(fold.taps):
        if math.prod(fold.shape[axis:]) <= _MAX_TAPS:
            tiles.append(tiles[-1] | {axis: fold.shape[axis]})
    if (
        len(tiles) <= 2
        and fold.taps
        and fold.shape[-1] > WIDEST_ACCESS
        and fold.shape[-1] % WIDEST_ACCESS == 0
    ):
        tiles.append({fold.taps[-1]: WIDEST_ACCESS})
    return tiles if len(fold.taps) == 1 else tiles[-2:]


def register_words(tile: Tile) -> int:
    """Roughly what a thread must hold at once: its totals, and its operands but for the largest."""
    words = [
        footprint.size * -(-footprint.view.buffer.dtype.itemsize // WORD_BYTES) for footprint in tile.operands
    ]
    totals = (
        tile.results * -(-tile.fold.total_type.itemsize // WORD_BYTES) * (1 + (tile.steps_per_window > 1))
    )
    return totals + sum(words) - max(words, default=0) // 2


def tiles(fold: Fold, sides: Sides | None) -> Iterator[Tile]:
    for parallel, taps in product(_parallel_tiles(fold, sides), _tap_tiles(fold)):
        tile = Tile(fold, tuple((parallel | taps).get(axis, 1) for axis in range(len(fold.shape))))
        fits = tile.results <= _MAX_RESULTS and tile.terms <= _MAX_TERMS
        if tile.results == 1 or (fits and register_words(tile) <= _MAX_REGISTER_WORDS):
            yield tile


def _splits(tile: Tile, most: int, enough_threads: int) -> list[int]:
    """Splitting adds threads, which pays only while the GPU has room for more."""
    items, windows = tile.count(tile.fold.parallel), tile.steps // tile.steps_per_window
    return [
        n
        for n in (2**k for k in range(11))
        if n == 1 or (n <= min(most, windows) and items * n <= enough_threads)
    ]


def _streamed(tile: Tile, enough_threads: int) -> Iterator[Streamed]:
    along_steps = any(
        0 < tile.nearest(view, tile.fold.reduced) <= WIDEST_ACCESS for view in tile.fold.sources
    )
    registers_allow = MAX_THREADS if register_words(tile) <= 24 else 256
    for split in _splits(tile, MAX_THREADS, enough_threads * (WARP if along_steps else 1)):
        for threads in (64, 128, 256, 512, 1024) if split > 1 else (64, 128, 256):
            if (
                split <= threads <= max(256, min(registers_allow, split * WARP))
                and threads <= registers_allow
            ):
                yield Streamed(tile, threads // split, split)
                if along_steps and 1 < split < threads:
                    yield Streamed(tile, threads // split, split, split_is_fastest=True)


def _staged(tile: Tile, sides: Sides, enough_threads: int) -> Iterator[Staged]:
    columns, rows = (
        [n for n in _SIDE_ITEMS if n < 2 * tile.count(axes)] for axes in (sides.columns, sides.rows)
    )
    splits = _splits(tile, 16, enough_threads) if tile.steps_per_window == 1 else [1]
    for across, down, split in product(columns, rows, splits):
        if across * down * split in (128, 256) and across >= min(4, columns[-1]) and down >= min(2, rows[-1]):
            step_bytes = Staged(tile, sides, across, down, split, 1).chunk_words * WORD_BYTES
            fitting = MAX_SHARED_BYTES // (2 * step_bytes * split)
            turns = {
                min(fitting, max(1, terms // tile.terms), -(-tile.steps // split)) for terms in _CHUNK_TERMS
            }
            for chunk in {split << (n.bit_length() - 1) for n in turns if n}:
                yield Staged(tile, sides, across, down, split, chunk)


def candidates(fold: Fold, enough_threads: int) -> Iterator[Plan]:
    sides = Sides.of(fold)
    types = {view.buffer.dtype for view in fold.operands} | {fold.total_type}
    can_stage = bool(fold.partners) or (len(types) == 1 and fold.total_type.itemsize == WORD_BYTES)
    for tile in tiles(fold, sides):
        plans: list[Plan] = list(_streamed(tile, enough_threads))
        if can_stage and sides and sides.columns and sides.rows and tile.results >= WIDEST_ACCESS:
            plans += _staged(tile, sides, enough_threads)
        yield from (plan for plan in plans if plan.shared_bytes <= MAX_SHARED_BYTES)
