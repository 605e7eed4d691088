"""Cut a contraction's nest into register tiles.

A tile is `rows` steps along one parallel axis by `width` elements of the vector axis. Its accumulators stay
in registers for the whole reduction. Tail policy: rows are shared out between two neighbouring heights, so
that no tile is short; the vector axis ends in one narrower tile, whose last vector is computed whole and
stored in part. A nest therefore becomes at most four regions, and none tests an index at run time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tropc.ir.expression import calls
from tropc.ir.machine import VectorUnit
from tropc.ir.program import Nest
from tropc.ir.view import View

MAX_ROWS = 14
MAX_VECTORS = 8
MAX_CAREFUL_ROWS = 4
LATENCY = 4  # cycles between dependent operations, on the slower cores
TILE_OVERHEAD = 6  # cycles to enter and leave a tile


@dataclass(frozen=True)
class Tile:
    row_axis: int | None
    rows: int
    width: int


def vector_count(elements: int, unit: VectorUnit) -> int:
    return math.ceil(elements / unit.lanes)


def _loads(view: View, nest: Nest, tile: Tile, unit: VectorUnit) -> tuple[int, int]:
    """Vector loads and broadcasts of one operand, for one step of the reduction."""
    rows = tile.rows if tile.row_axis is not None and view.varies(tile.row_axis) else 1
    return (rows * vector_count(tile.width, unit), 0) if view.varies(nest.vector_axis) else (0, rows)


def _fits(nest: Nest, tile: Tile, unit: VectorUnit) -> bool:
    vectors = vector_count(tile.width, unit)
    accumulators = tile.rows * vectors * (2 if nest.has_two_stages else 1)
    operands = vectors if tile.rows > 1 else 1
    return accumulators + operands + 2 <= unit.registers


def _tile_cycles(nest: Nest, tile: Tile, unit: VectorUnit) -> float:
    """A core with two arithmetic pipes and two load ports."""
    cells = tile.rows * vector_count(tile.width, unit)
    (x_vectors, x_broadcasts), (w_vectors, w_broadcasts) = (
        _loads(v, nest, tile, unit) for v in (nest.x, nest.w)
    )
    broadcasts = x_broadcasts + w_broadcasts
    # Windows slide by single elements, so wide loads of x straddle cache lines.
    loads = x_vectors * (1 + unit.bytes / 64) + w_vectors + broadcasts
    slots = (
        cells * (1 if nest.arithmetic.combine == "multiply" else 2) + broadcasts * unit.broadcast_takes_slot
    )
    step = max(slots / 2, loads / 2, LATENCY) + loads / 16
    finish = cells * (2 + len(calls(nest.epilogue)) / 2)
    return step * math.prod(nest.channels + nest.taps) + finish + TILE_OVERHEAD


def _share_rows(extent: int, most: int) -> list[tuple[int, int]]:
    """(count, height) of the tiles that cover `extent`."""
    count = math.ceil(extent / most)
    height, taller = divmod(extent, count)
    return [(n, rows) for n, rows in ((taller, height + 1), (count - taller, height)) if n]


def _share_columns(extent: int, width: int) -> list[tuple[int, int]]:
    return [(n, columns) for n, columns in ((extent // width, width), (1, extent % width)) if n and columns]


def _row_choices(nest: Nest, width: int, unit: VectorUnit) -> Iterator[list[tuple[int, Tile]]]:
    yield [(1, Tile(None, 1, width))]
    for axis in reversed(range(nest.vector_axis)):
        extent = nest.shape[axis]
        for most in range(2, min(extent, MAX_CAREFUL_ROWS if nest.careful else MAX_ROWS) + 1):
            if _fits(nest, Tile(axis, most, width), unit) and not (nest.careful and extent % most):
                yield [(count, Tile(axis, rows, width)) for count, rows in _share_rows(extent, most)]


def _column_cycles(nest: Nest, tiles: list[tuple[int, Tile]], unit: VectorUnit) -> float:
    """The cycles for one column of tiles, through all the other parallel axes."""
    rows_covered = sum(count * tile.rows for count, tile in tiles)
    passes = math.prod(nest.shape[: nest.vector_axis]) / rows_covered
    return passes * sum(count * _tile_cycles(nest, tile, unit) for count, tile in tiles)


def _best_rows(nest: Nest, width: int, unit: VectorUnit) -> list[tuple[int, Tile]]:
    return min(_row_choices(nest, width, unit), key=lambda tiles: _column_cycles(nest, tiles, unit))


def _cycles_at(nest: Nest, width: int, unit: VectorUnit) -> float:
    return sum(
        count * _column_cycles(nest, _best_rows(nest, columns, unit), unit)
        for count, columns in _share_columns(nest.shape[nest.vector_axis], width)
    )


def best_width(nest: Nest, unit: VectorUnit) -> int:
    """The tile width in elements, a whole number of vectors."""
    most = 1 if nest.careful else min(MAX_VECTORS, vector_count(nest.shape[nest.vector_axis], unit))
    widths = [vectors * unit.lanes for vectors in range(1, most + 1)]
    fitting = [width for width in widths if _fits(nest, Tile(None, 1, width), unit)]
    return min(fitting, key=lambda width: _cycles_at(nest, width, unit))


def nest_cycles(nest: Nest, unit: VectorUnit) -> float:
    return _cycles_at(nest, best_width(nest, unit), unit)


def _cut(nest: Nest, axis: int, shares: list[tuple[int, int]]) -> Iterator[Nest]:
    """For each (count, size), the next stretch of `axis`, as those two axes."""
    start = 0
    for count, size in shares:
        yield nest.with_views([v.narrow(axis, start, count * size) for v in nest.views]).rewrite(
            lambda view, size=size: view.split(axis, size)  # type: ignore[misc]
        )
        start += count * size


def cut_columns(nest: Nest, width: int) -> list[Nest]:
    """Split the vector axis into (column, element): the full columns, then what remains."""
    return list(_cut(nest, nest.vector_axis, _share_columns(nest.shape[nest.vector_axis], width)))


def _order_loops(nest: Nest, rows: int) -> Nest:
    """Move `rows` beside the vector axis, and loops that reuse the vector operand's data innermost."""
    vector_operand = nest.x if nest.x.varies(nest.vector_axis) else nest.w
    loops = [axis for axis in range(nest.vector_axis) if axis != rows and nest.shape[axis] > 1]
    loops.sort(key=lambda axis: not vector_operand.varies(axis))
    return nest.rewrite(lambda view: view.permute([*loops, rows, *range(nest.vector_axis, view.rank)]))


def tile_regions(nest: Nest, unit: VectorUnit) -> Iterator[Nest]:
    """Nests whose last two parallel axes are one tile's rows and width, and whose others are loops."""
    for column in cut_columns(nest, best_width(nest, unit)):
        tiles = _best_rows(nest, column.shape[column.vector_axis], unit)
        axis = tiles[0][1].row_axis
        if axis is None:
            yield _order_loops(column.rewrite(lambda view: view.repeat(0, 1)), 0)
        else:
            for region in _cut(column, axis, [(count, tile.rows) for count, tile in tiles]):
                yield _order_loops(region, axis + 1)
