"""Choose a stencil's register tile: rows by vectors by output channels.

Taps are taken in bunches, each a few whole columns or a part of one; under a stride, whose phases share their
loads, rows take the columns' place. A bunch's vectors of x are loaded once, and serve every row and output
channel of the tile that they reach.
Tail policy: the last band and the last vector overlap their neighbours, and output channels are shared out
between two neighbouring sizes. A vector that reaches into the padding gets code of its own.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from tropc.ir.choice import TileShape, chosen_tile
from tropc.ir.expression import calls
from tropc.ir.machine import VectorUnit
from tropc.ir.stencil import Stencil, Sweep, Tap
from tropc.passes.bunching import terms_as_integers
from tropc.passes.staging import even_runs, floor_power_of_two
from tropc.passes.tiling import CROWDED, IN_ORDER_LOAD, LATENCY, share_rows

MAX_ROWS, MAX_OUTPUTS, VECTORS = 8, 12, (1, 2, 4)
# Terms in a kernel's code. More take long to compile, and overflow the decoded-instruction cache.
MAX_TERMS = 2400
_BUNCH_SIZES = (3, 5, 7, 9)
_SHUFFLE = 1.2  # slots, with its pattern
_STALLS = 1.25  # on an in-order core, for the shuffles at the borders and a window's chain of comparisons
_MOST_STRIDED_ROWS = 3  # with more, LLVM spills
_TEMPORARIES = 5  # registers: two for the scan, and the sums in flight
# In cycles, fitted to the times of random layers on Zen 5, with AVX-512 and with AVX2. A slot is 1/2.
_INTEGER_COMPARE, _X_LOAD, _WEIGHT_LOAD, _STEP, _STORE = 0.16, 0.09, 0.02, 1.5, 0.2
_SCAN, _SCAN_BESIDE_INTEGERS, _SPARE_PIPES = 0.3, 0.75, 0.81
# What a tile loses, as a share: for each line of x, each further vector, and `MAX_TERMS` of code.
_PER_LINE, _PER_VECTOR, _FOR_CODE, _FOR_AVX512_CODE = 0.005, 0.02, 0.06, 0.25


@dataclass(frozen=True)
class Bunch:
    """Its taps, and `repeats` - 1 more like them, each `step` columns further on."""

    taps: tuple[Tap, ...]
    repeats: int = 1
    step: int = 0


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    outputs: int
    bunch: int

    @property
    def shape(self) -> TileShape:
        return TileShape(self.rows, self.vectors, outputs=self.outputs, taps=self.bunch)


@lru_cache(256)
def _bunched(taps: tuple[Tap, ...], most: int, flat: bool, by_rows: bool) -> list[tuple[Tap, ...]]:
    columns: dict[int, list[Tap]] = defaultdict(list)
    for tap in sorted(taps):
        columns[tap[0] if by_rows and not flat else tap[1]].append(tap)
    if flat:  # columns with the same rows are merged first, and their rows compared once
        alike: dict[tuple[int, ...], list[Tap]] = defaultdict(list)
        for column in columns.values():
            alike[tuple(row for row, _ in column)] += column
        return list(map(tuple, alike.values()))
    bunches: list[tuple[Tap, ...]] = [()]
    for _, column in sorted(columns.items()):
        size = math.ceil(len(column) / math.ceil(len(column) / most))
        for start in range(0, len(column), size):
            part = tuple(column[start : start + size])
            bunches[-1:] = [bunches[-1] + part] if len(bunches[-1] + part) <= most else [bunches[-1], part]
    return bunches


@lru_cache(256)
def _rolled(bunches: tuple[tuple[Tap, ...], ...]) -> list[Bunch]:
    alike: dict[tuple[Tap, ...], list[tuple[Tap, ...]]] = defaultdict(list)
    for taps in bunches:
        alike[tuple((row, column - taps[0][1]) for row, column in taps)].append(taps)
    return [
        Bunch(group[first], count, step)
        for group in alike.values()
        for first, count, step in even_runs([taps[0][1] for taps in group])
    ]


@dataclass(frozen=True)
class Problem:
    """All that the choice of a tile depends on."""

    unit: VectorUnit
    taps: tuple[Tap, ...]
    down: Sweep
    across: Sweep
    outputs: int
    channels: int
    planes: int  # of the kernel
    height: int
    length: int  # of a row of the result
    x_length: int
    has_two_stages: bool
    widens: bool  # a sum of halves takes two registers
    flat: bool
    phases: int
    careful: bool
    epilogue_calls: int
    chosen: TileShape | None

    @classmethod
    def of(cls, stencil: Stencil, unit: VectorUnit) -> "Problem":
        arithmetic, (_, outputs, channels, planes, *_) = stencil.arithmetic, stencil.w.shape
        return cls(
            unit,
            stencil.taps,
            replace(stencil.sweeps[1], before=0),
            stencil.sweeps[2],
            outputs,
            channels,
            planes,
            height=stencil.target.shape[-2],
            length=stencil.target.shape[-1],
            x_length=stencil.x.shape[-1],
            has_two_stages=channels > 1 and arithmetic.window != arithmetic.channel,
            widens=channels > 1 and arithmetic.total_type(stencil.x.buffer.dtype) != stencil.x.buffer.dtype,
            flat=stencil.flat,
            phases=stencil.phases,
            careful=stencil.careful,
            epilogue_calls=len(calls(stencil.epilogue)),
            chosen=chosen_tile(stencil.choice, unit),
        )

    @cached_property
    def width(self) -> int:
        """The lanes that are used. If a row of the result is shorter, they are stored in part."""
        widest = self.unit.lanes if self.unit.masks_loads else min(self.unit.lanes, self.x_length)
        return floor_power_of_two(min(widest, 2 * self.length * self.phases - 1))

    @cached_property
    def results(self) -> int:
        """In one vector."""
        return self.width // self.phases

    @cached_property
    def lane_stride(self) -> int:
        """The columns of x between neighbouring lanes."""
        return self.across.stride // self.phases

    @cached_property
    def span(self) -> range:
        """The columns of x that the vector at the start of a row reads, in whole strides."""
        columns, stride = [column for _, column in self.taps], self.lane_stride
        first, last = (self.across.reach(0, pick(columns)) for pick in (min, max))
        return range(first, first + (last - first) // stride * stride + self.width * stride)

    @cached_property
    def interior(self) -> range:
        """The starts of the vectors that can share one loop: all but the last, if they stay inside x."""
        step = self.results * self.across.stride
        first = max(0, math.ceil(-self.span.start / step))
        stop = min((self.x_length - self.span.stop) // step + 1, (self.length - 1) // self.results)
        return range(first * self.results, max(first, stop) * self.results, self.results)

    def scanned(self, start: int) -> list[int]:
        """Where the vectors begin that are scanned for NaN along with the results from `start`.

        Together, those of a row hold all that it reads. They are chosen among those that its taps load.
        """
        span, stride = self.span, self.lane_stride
        loaded = (
            span.start + (self.across.reach(0, tap) - span.start) // stride * stride for _, tap in self.taps
        )
        origin = start * self.across.stride
        first = origin + max(offset for offset in loaded if offset <= max(0, span.start))
        is_last = start + self.results >= self.length
        stop = min(
            self.x_length, origin + span.stop if is_last else first + self.results * self.across.stride
        )
        return [min(column, origin + span.stop - self.width) for column in range(first, stop, self.width)]

    def columns(self, vectors: int) -> tuple[list[list[int]], range, list[list[int]]]:
        """The starts of the tiles before the loop, in it, and after it."""
        looped = self.interior[: len(self.interior) // vectors * vectors]
        last = max(0, self.length - self.results)

        def tiles(start: int, stop: int) -> list[list[int]]:
            starts = [min(each, last) for each in range(start, min(stop, self.length), self.results)]
            return [starts[n : n + vectors] for n in range(0, len(starts), vectors)]

        if not looped:
            return [], looped, tiles(0, self.length)
        return tiles(0, looped.start), looped[::vectors], tiles(looped[-1] + self.results, self.length)

    @cached_property
    def rolls(self) -> bool:
        """Whether like bunches can share a loop, which they can if every load is a plain one."""
        stop = (self.length - self.results) * self.across.stride + self.span.stop
        is_inside = self.span.start >= 0 and stop <= self.x_length and self.length >= self.results
        return is_inside and self.lane_stride == 1 and not self.flat

    def bunches(self, most: int) -> list[Bunch]:
        bunches = _bunched(self.taps, most, self.flat, by_rows=self.lane_stride > 1)
        return _rolled(tuple(bunches)) if self.rolls and len(bunches) > 3 else list(map(Bunch, bunches))

    @lru_cache(4096)  # noqa: B019
    def _fetches(self, rows: int, most: int) -> tuple[int, int, int]:
        """For one vector: how many it takes from x, how many of those are written out, and from what rows."""

        def fetched(taps: tuple[Tap, ...]) -> set[Tap]:
            return {(self.down.reach(row, tap), column) for row in range(rows) for tap, column in taps}

        counts = [(len(fetched(bunch.taps)), bunch.repeats) for bunch in self.bunches(most)]
        lines = len({row for row, _ in fetched(self.taps)})
        return sum(n * repeats for n, repeats in counts), sum(n for n, _ in counts), lines

    def _fits(self, tile: Tile) -> bool:
        bunches, places = self.bunches(tile.bunch), tile.rows * tile.vectors
        size, cells = max(len(bunch.taps) for bunch in bunches), places * tile.outputs
        if self.flat:
            return (
                cells * (1 + self.widens) + places * (1 + (tile.rows > 1)) + _TEMPORARIES
                <= self.unit.registers
            )
        stages = 1 + (
            self.has_two_stages and len(bunches) * bunches[0].repeats * self.planes * self.phases > 1
        )
        kept_x = size * tile.vectors if tile.rows > 1 else size if tile.outputs > 1 else 0
        if tile.rows > 1 and len({row for row, _ in self.taps}) > size:  # a column's parts share vectors
            kept_x = max(kept_x, self._fetches(tile.rows, tile.bunch)[2] // 2 * tile.vectors)
        if self.lane_stride > 1:
            # Bunches by rows meet the same vectors again, which LLVM keeps; and shuffles have their patterns.
            if tile.rows > _MOST_STRIDED_ROWS:
                return False
            shared = len(bunches) > 1 and tile.rows > 1
            kept_x = self._fetches(tile.rows, tile.bunch)[0] * tile.vectors if shared else kept_x
            kept_x += 2 * self.across.stride - 2
        kept_w = size * tile.outputs if places > 1 else 0
        if self.unit.hoists_sums:
            stages += 1
        return cells * (stages + self.widens) + kept_x + kept_w + _TEMPORARIES <= self.unit.registers

    def terms(self, tile: Tile) -> int:
        """In the kernel's code."""
        before, looped, after = self.columns(tile.vectors)
        vectors = sum(map(len, before + after)) + tile.vectors * bool(looped)
        if self.flat:
            return vectors * self._fetches(tile.rows, tile.bunch)[1]
        outputs = sum(size for _, size in share_rows(self.outputs, tile.outputs))
        return vectors * tile.rows * outputs * sum(len(bunch.taps) for bunch in self.bunches(tile.bunch))

    def compares_bits(self, tile: Tile) -> bool:
        """Whether bunches use the spare pipes. Beside few terms, shuffles or the scan take those."""
        are_taken = tile.outputs == 1 and (self.lane_stride > 1 or len(self.taps) < 4 * self.down.stride)
        return self.unit.spare_integer_pipes and not (self.flat or self.careful or are_taken)

    def _window_slots(self, tile: Tile) -> float:
        """For one cell."""

        def slots(terms: int) -> float:
            integers = terms_as_integers(terms) if self.compares_bits(tile) else 0
            return 2 * terms + (4 * _INTEGER_COMPARE * (integers - 1) - (integers - 2) if integers else 0)

        return sum(bunch.repeats * slots(len(bunch.taps)) for bunch in self.bunches(tile.bunch))

    def _step_cycles(self, tile: Tile, outputs: int) -> float:
        """For one plane of one channel, on a core with two arithmetic pipes and two load ports."""
        unit, stride = self.unit, self.lane_stride
        fetches, _, lines = self._fetches(tile.rows, tile.bunch)
        cells, count = tile.rows * tile.vectors * outputs, sum(b.repeats for b in self.bunches(tile.bunch))
        slots: float
        if self.flat:
            weights, slots = outputs, tile.vectors * (fetches + 2 * tile.rows * count) + cells
        else:
            weights, slots = len(self.taps) * outputs, cells * self._window_slots(tile)
        slots += tile.vectors * fetches * (stride - 1) * _SHUFFLE
        if self.width % self.phases:  # a weight is then blended from broadcasts
            slots, weights = slots + weights * (self.phases - 1), weights * self.phases
        # Neighbouring phases of a stride share their loads, most of which straddle cache lines.
        x_loads = tile.vectors * (fetches + lines * (stride - 1))
        loads = x_loads * (1 + unit.bytes / 64) + weights
        if unit.loads_take_slots:  # as `tiling` estimates a nest there
            return (slots + IN_ORDER_LOAD * loads) / 2 * _STALLS + 2
        slots += weights * unit.broadcast_takes_slot
        per_scan = 0 if unit.propagates_nan else _SCAN_BESIDE_INTEGERS if unit.spare_integer_pipes else _SCAN
        arithmetic = slots / 2 + per_scan * tile.vectors * lines * stride
        traffic = _X_LOAD * x_loads + _WEIGHT_LOAD * weights
        return max(arithmetic, loads / 2, LATENCY * count) + traffic + _STEP

    def cycles(self, tile: Tile) -> float:
        """For one plane of one group's result."""
        folds = (self.phases - 1) * (self.channels if self.has_two_stages else 1)

        def tile_cycles(outputs: int) -> float:
            finishing = tile.rows * tile.vectors * outputs * (_STORE + (folds + self.epilogue_calls) / 2)
            return self._step_cycles(tile, outputs) * self.channels * self.planes + finishing + _STEP

        column = sum(count * tile_cycles(size) for count, size in share_rows(self.outputs, tile.outputs))
        tiles = math.ceil(self.height / tile.rows) * math.ceil(self.length / self.results) / tile.vectors
        losses = _PER_LINE * self._fetches(tile.rows, tile.bunch)[2] + _PER_VECTOR * (tile.vectors - 1)
        losses += self.terms(tile) / MAX_TERMS * (_FOR_AVX512_CODE if self.unit.bytes == 64 else _FOR_CODE)
        return column * tiles * (1 + losses) * (_SPARE_PIPES if self.unit.spare_integer_pipes else 1)

    def _tiles(self, rows: int | None) -> Iterator[Tile]:
        heights = [rows] if rows else range(1, min(MAX_ROWS, self.height) + 1)
        outputs = {share_rows(self.outputs, most)[0][1] for most in range(1, MAX_OUTPUTS + 1)}
        vectors = [n for n in VECTORS if n == 1 or n <= len(self.interior)]
        sizes = _BUNCH_SIZES[:1] if self.flat else _BUNCH_SIZES
        return itertools.starmap(Tile, itertools.product(heights, vectors, sorted(outputs), sizes))


@lru_cache(1024)
def best_tile(problem: Problem, rows: int | None = None) -> Tile:
    """With that many rows, if given. The smallest tile is the answer if none fits, and if it rarely runs."""
    smallest = Tile(rows or 1, 1, 1, _BUNCH_SIZES[0])
    if problem.careful:
        return smallest
    for tile in problem._tiles(rows) if problem.chosen else ():
        if tile.shape == problem.chosen and problem.terms(tile) <= MAX_TERMS:
            return tile
    tiles = (
        tile for tile in problem._tiles(rows) if problem._fits(tile) and problem.terms(tile) <= MAX_TERMS
    )
    return min(tiles, key=problem.cycles, default=smallest)


def stencil_tile(stencil: Stencil, unit: VectorUnit) -> TileShape:
    return best_tile(Problem.of(stencil, unit), stencil.rows).shape


def stencil_tiles(stencil: Stencil, unit: VectorUnit) -> dict[TileShape, float]:
    """Every distinct tile that may be chosen, with the stencil's estimated cycles."""
    problem, (batch, groups, _, depth, *_) = Problem.of(stencil, unit), stencil.target.shape
    sizes = {tuple(problem.bunches(size)): size for size in reversed(_BUNCH_SIZES)}.values()
    return {
        tile.shape: problem.cycles(tile) * batch * groups * depth * (1 if problem._fits(tile) else CROWDED**2)
        for tile in problem._tiles(None)
        if tile.rows * tile.vectors * tile.outputs < unit.registers
        and tile.bunch in sizes
        and problem.terms(tile) <= MAX_TERMS
    }


def stencil_cycles(stencil: Stencil, unit: VectorUnit) -> float:
    problem, (batch, groups, _, depth, *_) = Problem.of(stencil, unit), stencil.target.shape
    return problem.cycles(best_tile(problem, stencil.rows)) * batch * groups * depth
