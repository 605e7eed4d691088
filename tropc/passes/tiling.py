"""Cut a contraction's nest into register tiles.

A tile is `rows` steps along one parallel axis by `width` elements of the vector axis. Its accumulators stay
in registers for the whole reduction. Tail policy: rows are shared out between two neighbouring heights, so
that no tile is short; the vector axis ends in one narrower tile, whose last vector is computed whole and
stored in part. A nest therefore becomes at most four regions, and none tests an index at run time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from tropc.ir.choice import TileShape, chosen_tile
from tropc.ir.expression import calls
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import Shape
from tropc.ir.program import Nest
from tropc.ir.view import View
from tropc.passes.bunching import bunch_taps
from tropc.passes.core_costs import CoreCosts
from tropc.passes.integer_order import settled_form
from tropc.passes.sliding import Slide, slides_of

MAX_ROWS = 14
MAX_DECODING_ROWS = 22  # the rows share the work of decoding a weight
MAX_VECTORS = 8
MAX_CAREFUL_ROWS = 4
BUNCH_TEMPORARIES = 10  # registers for the sums in flight, and for operands that neighbouring rows share
BUNCHED_SLOTS = 1.6  # what a term in a bunch costs, against 2 for a float add and max
SETTLED_SLOTS = 1.36  # and what it is expected to cost in a long max or min, which may finish on integers
LANE_SHIFT_SLOTS = 6  # to shift four lanes one by one, beside other work on the vector pipes
# The largest tiles that LLVM keeps in 32 registers when it hoists sums, by the reduction's stages.
HOISTED_CELLS, HOISTED_VECTORS = {1: 16, 2: 6}, 4
TEMPORARIES = {16: 2, 32: 5}  # by registers; with 32, a tile that fills them gains nothing and may spill
PANEL_BYTES = 600 << 10  # beyond this, the weights of one column of tiles leave a second-level cache
LATENCY = 4  # cycles between dependent operations, on the slower cores
CHAINS = 4  # independent totals that a reduction keeps, to cover that latency
IN_ORDER_CELLS = {16: 9, 32: 20}  # by registers; with more, LLVM's allocator spills although all would fit
IN_ORDER_LOAD = 2  # cycles, for a vector's two halves, or for a broadcast and its address
CROWDED = 1.35  # what a tile typically loses that is not known to fit the registers
TILE_OVERHEAD = 6  # cycles to enter and leave a tile

Shares = tuple[tuple[int, int], ...]  # (count, size) of the stretches that cover an axis


def _slots_per_term(nest: Nest, unit: VectorUnit) -> float:
    if not nest.is_on_words and not nest.arithmetic.orders_as_integers:
        return 1 if nest.arithmetic.combine == "multiply" else 2 if len(nest.bunch) == 1 else BUNCHED_SLOTS
    powers = nest.arithmetic.powers
    if (
        powers
        and not unit.shifts_by_lane
        and nest.x.buffer.dtype.kind == "i"
        and nest.w.varies(nest.vector_axis)
    ):
        return powers.fields + powers.terms * LANE_SHIFT_SLOTS
    return (powers.fields + powers.terms if powers else 2) / (2 if unit.spare_integer_pipes else 1)


@dataclass(frozen=True)
class _Problem:
    """All that the choice of a tile depends on."""

    unit: VectorUnit
    extents: Shape
    x_varies: tuple[bool, ...]
    w_varies: tuple[bool, ...]
    w_is_splat: bool
    steps: int
    bunch: int
    slots_per_term: float
    w_fields: int  # the registers that one weight is decoded into
    stages: int
    epilogue_calls: int
    careful: bool
    is_on_words: bool
    slides: tuple[Slide, ...]  # for each parallel axis, on an in-order core
    core_costs: CoreCosts | None
    chosen: TileShape | None

    @classmethod
    def of(cls, nest: Nest, unit: VectorUnit) -> "_Problem":
        axes, powers = range(nest.parallel_axes), nest.arithmetic.powers
        return cls(
            unit,
            extents=nest.shape[: nest.parallel_axes],
            x_varies=tuple(map(nest.x.varies, axes)),
            w_varies=tuple(map(nest.w.varies, axes)),
            w_is_splat=nest.w_is_splat,
            steps=math.prod(nest.channels + nest.taps),
            bunch=len(nest.bunch),
            slots_per_term=_slots_per_term(nest, unit),
            w_fields=powers.fields if powers else 1,
            stages=2 if nest.has_two_stages else 1,
            epilogue_calls=len(calls(nest.epilogue)),
            careful=nest.careful,
            slides=slides_of(nest) if unit.in_order_latency else (),
            is_on_words=nest.is_on_words or nest.arithmetic.orders_as_integers,
            core_costs=CoreCosts.of(nest, unit) if unit.core else None,
            chosen=None if nest.careful else chosen_tile(nest.choice, unit),
        )

    def rows_share(self, axis: int | None) -> str | None:
        if axis is None:
            return None
        return "input" if not self.x_varies[axis] else "weights" if not self.w_varies[axis] else "nothing"

    @property
    def most_rows(self) -> int:
        return MAX_CAREFUL_ROWS if self.careful else MAX_DECODING_ROWS if self.w_fields > 1 else MAX_ROWS

    def _fits_in_order(self, axis: int | None, rows: int, vectors: int) -> bool:
        """Cells are visited row by row, so only what the rows share stays in registers."""
        x_width, w_width = (vectors if varies[-1] else 1 for varies in (self.x_varies, self.w_varies))
        held = 1 + self.w_fields
        if axis is not None:
            held = self.slides[axis].held(rows) * x_width + 1 if self.x_varies[axis] else x_width
            held += (1 if self.w_varies[axis] else w_width) * self.w_fields
        cells, registers, in_flight = rows * vectors, self.unit.registers, self.unit.in_order_latency
        return cells <= IN_ORDER_CELLS[registers] and cells * self.stages + held + in_flight <= registers

    def fits(self, rows: int, vectors: int, axis: int | None = None) -> bool:
        if self.unit.in_order_latency:
            return self._fits_in_order(axis, rows, vectors)
        if self.core_costs:
            return self.core_costs.fits(rows, vectors, self.x_varies[-1], self.w_varies[-1], self.unit.lanes)
        if self.unit.hoists_sums and self.slots_per_term > 1 and self.w_fields == 1:
            return rows * vectors <= HOISTED_CELLS[self.stages] and vectors <= HOISTED_VECTORS
        if self.unit.hoists_loads:
            # With two stages, the totals wait on the stack, and are fetched once for each window.
            both_are_vectors = self.x_varies[-1] and self.w_varies[-1]
            operands = rows * (vectors if both_are_vectors else 1) + vectors
            seconds = rows * vectors // 2 * self.unit.spare_integer_pipes  # for cells that compare bits
            return (
                rows * vectors + seconds + operands + TEMPORARIES[self.unit.registers] <= self.unit.registers
            )
        operands = (vectors * self.bunch if rows > 1 else 1) * self.w_fields
        if self.x_varies[-1] and self.w_varies[-1]:
            # Depthwise: no operand is a broadcast, and LLVM keeps each vector of x for the next tap.
            operands += 2 * rows * vectors
        temporaries = TEMPORARIES[self.unit.registers] if self.bunch == 1 else BUNCH_TEMPORARIES
        return rows * vectors * self.stages + operands + temporaries <= self.unit.registers

    def _in_order_cycles(
        self, axis: int | None, rows: int, cells: int, x_loads: float, w_loads: int
    ) -> float:
        """Loads hold up arithmetic there. Halved, to compare with estimates for two pipes."""
        if axis is not None:
            x_loads *= self.slides[axis].loaded_share(rows)
        slots = (cells + w_loads * (self.w_fields > 1)) * self.slots_per_term
        step = max(slots + IN_ORDER_LOAD * (x_loads + w_loads), 2 * self.unit.in_order_latency) / 2
        return step * self.steps + cells * (2 + self.epilogue_calls / 2) + TILE_OVERHEAD

    def tile_cycles(self, axis: int | None, rows: int, vectors: int) -> float:
        """On a core with two arithmetic pipes and two load ports."""

        def loads_and_broadcasts(varies: tuple[bool, ...]) -> tuple[int, int]:
            distinct_rows = rows if axis is not None and varies[axis] else 1
            return (distinct_rows * vectors, 0) if varies[-1] else (0, distinct_rows)

        (x_loads, x_broadcasts), (w_loads, w_broadcasts) = map(
            loads_and_broadcasts, (self.x_varies, self.w_varies)
        )
        if self.w_is_splat:
            w_loads, w_broadcasts = w_broadcasts, 0
        cells, broadcasts = rows * vectors, x_broadcasts + w_broadcasts
        if self.core_costs:
            x, w = x_loads + x_broadcasts, w_loads + w_broadcasts
            far = w if axis is not None and self.w_varies[axis] else 0
            return self.core_costs.cycles(cells, self.steps, x, w, broadcasts, far)
        if self.unit.loads_take_slots:
            return self._in_order_cycles(axis, rows, cells, x_loads + x_broadcasts, w_loads + w_broadcasts)
        # Windows slide by single elements, so wide loads of x straddle cache lines.
        loads = x_loads * (1 + self.unit.bytes / 64) + w_loads + broadcasts
        slots = cells * self.slots_per_term + broadcasts * self.unit.broadcast_takes_slot
        slots += (w_loads + w_broadcasts) * self.slots_per_term * (self.w_fields > 1)
        # Loads rarely bound a step, but fewer is better, and a whole vector takes more cache bandwidth.
        traffic = (x_loads + w_loads) / 8 + broadcasts / 16
        traffic += (
            x_loads * self.unit.bytes / 512 * self.is_on_words
        )  # quicker steps hide less of a split load
        if self.w_varies[-1] and self.steps * self.bunch * vectors * self.unit.bytes > PANEL_BYTES:
            traffic += w_loads
        step = max(self.bunch * max(slots, loads) / 2, LATENCY) + self.bunch * traffic
        return step * self.steps + cells * (2 + self.epilogue_calls / 2) + TILE_OVERHEAD


@dataclass(frozen=True)
class _Column:
    """Tiles of one width, through all the other parallel axes."""

    cycles: float
    row_axis: int | None
    heights: Shares

    def tile(self, problem: _Problem, vectors: int) -> TileShape:
        return TileShape(
            self.heights[0][1] if self.heights else 1, vectors, problem.rows_share(self.row_axis)
        )


def vector_count(elements: int, unit: VectorUnit) -> int:
    return math.ceil(elements / unit.lanes)


def share_rows(extent: int, most: int) -> Shares:
    count = math.ceil(extent / most)
    height, taller = divmod(extent, count)
    return tuple((n, rows) for n, rows in ((taller, height + 1), (count - taller, height)) if n)


def _share_columns(extent: int, width: int) -> Shares:
    return tuple((n, size) for n, size in ((extent // width, width), (1, extent % width)) if n and size)


def _columns(problem: _Problem, vectors: int, *, crowded: bool = False) -> Iterator[_Column]:
    """With `crowded`, also those that leave registers for little but their accumulators."""
    *outer, _ = problem.extents
    yield _Column(math.prod(outer) * problem.tile_cycles(None, 1, vectors), None, ())
    for axis, extent in reversed(list(enumerate(outer))):
        for most in range(2, min(extent, problem.most_rows) + 1):
            # The careful kernel rarely runs, so it is kept small: one height, one vector.
            fits = problem.fits(most, vectors, axis) or (crowded and most * vectors < problem.unit.registers)
            if fits and not (problem.careful and extent % most):
                heights = share_rows(extent, most)
                cycles = sum(count * problem.tile_cycles(axis, rows, vectors) for count, rows in heights)
                yield _Column(cycles * math.prod(outer) / extent, axis, heights)


@lru_cache(4096)
def _best_column(problem: _Problem, width: int) -> _Column:
    vectors = vector_count(width, problem.unit)
    possible = _columns(problem, vectors, crowded=True) if problem.chosen else ()
    chosen = [column for column in possible if column.tile(problem, vectors) == problem.chosen]
    return min(chosen or _columns(problem, vectors), key=lambda column: column.cycles)


def _cycles(problem: _Problem, width: int) -> float:
    shares = _share_columns(problem.extents[-1], width)
    return sum(count * _best_column(problem, size).cycles for count, size in shares)


def _vector_counts(problem: _Problem) -> range:
    most = 1 if problem.careful else min(MAX_VECTORS, vector_count(problem.extents[-1], problem.unit))
    return range(1, most + 1)


@lru_cache(4096)
def _best_width(problem: _Problem) -> int:
    if problem.chosen and problem.chosen.vectors in _vector_counts(problem):
        return problem.chosen.vectors * problem.unit.lanes
    widths = [vectors * problem.unit.lanes for vectors in _vector_counts(problem) if problem.fits(1, vectors)]
    return min(widths, key=partial(_cycles, problem))


def _expected_share(nest: Nest, unit: VectorUnit) -> float:
    settles = unit.spare_integer_pipes and settled_form(nest, unit)
    return SETTLED_SLOTS / _slots_per_term(bunch_taps(nest, unit), unit) if settles else 1


def nest_cycles(nest: Nest, unit: VectorUnit) -> float:
    problem = _Problem.of(bunch_taps(nest, unit), unit)
    return _cycles(problem, _best_width(problem)) * _expected_share(nest, unit)


def nest_tile(nest: Nest, unit: VectorUnit) -> TileShape:
    """That of its widest and tallest region."""
    problem = _Problem.of(bunch_taps(nest, unit), unit)
    width = _best_width(problem)
    return _best_column(problem, width).tile(problem, vector_count(width, unit))


def nest_tiles(nest: Nest, unit: VectorUnit) -> dict[TileShape, float]:
    """Every tile that may be chosen, with the nest's estimated cycles."""
    problem, found = _Problem.of(bunch_taps(replace(nest, choice=None), unit), unit), dict[TileShape, float]()
    for vectors in _vector_counts(problem):
        (count, _), *tail = _share_columns(problem.extents[-1], vectors * unit.lanes)
        rest = sum(_best_column(problem, size).cycles for _, size in tail)
        for column in _columns(problem, vectors, crowded=True):
            tile = column.tile(problem, vectors)
            spills = 1 if problem.fits(tile.rows, vectors, column.row_axis) else CROWDED
            found[tile] = min(found.get(tile, math.inf), count * column.cycles * spills + rest)
    return {tile: cycles * _expected_share(nest, unit) for tile, cycles in found.items()}


def _cut(nest: Nest, axis: int, shares: Shares) -> Iterator[Nest]:
    """For each (count, size), the next stretch of `axis`, as those two axes."""
    start = 0
    for count, size in shares:
        stretch = nest.rewrite(partial(View.narrow, axis=axis, start=start, count=count * size))
        yield stretch.rewrite(partial(View.split, axis=axis, inner=size))
        start += count * size


def tile_width(nest: Nest, unit: VectorUnit) -> int:
    return _best_width(_Problem.of(bunch_taps(nest, unit), unit))


def cut_into(nest: Nest, axis: int, size: int) -> Iterator[Nest]:
    """Split a parallel axis into (stretch, element): the full stretches, then what remains."""
    return _cut(nest, axis, _share_columns(nest.shape[axis], size))


def cut_columns(nest: Nest, width: int) -> Iterator[Nest]:
    return cut_into(nest, nest.vector_axis, width)


def _order_loops(nest: Nest, rows: int) -> Nest:
    """Move `rows` beside the vector axis, and loops that reuse the vector operand's data innermost."""
    vector_operand = nest.x if nest.x.varies(nest.vector_axis) else nest.w
    loops = [axis for axis in range(nest.vector_axis) if axis != rows and nest.shape[axis] > 1]
    loops.sort(key=lambda axis: not vector_operand.varies(axis))
    return nest.rewrite(lambda view: view.permute([*loops, rows, *range(nest.vector_axis, view.rank)]))


def tile_regions(nest: Nest, unit: VectorUnit) -> Iterator[Nest]:
    """Nests whose last two parallel axes are one tile's rows and width, and whose others are loops."""
    nest = bunch_taps(nest, unit)
    for columns in cut_columns(nest, tile_width(nest, unit)):
        best = _best_column(_Problem.of(nest, unit), columns.shape[columns.vector_axis])
        if best.row_axis is None:
            yield _order_loops(columns.rewrite(lambda view: view.repeat(0, 1)), 0)
        else:
            for region in _cut(columns, best.row_axis, best.heights):
                yield _order_loops(region, best.row_axis + 1)
