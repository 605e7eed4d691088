"""Choose a stencil's register tile: rows by vectors by output channels, and the size of its bunches."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

from tropc.ir.choice import TileShape
from tropc.ir.machine import VectorUnit
from tropc.ir.stencil import Stencil
from tropc.passes.bunching import terms_as_integers
from tropc.passes.stencils.geometry import Problem
from tropc.passes.tiling import CROWDED, IN_ORDER_LOAD, LATENCY, share_rows

MAX_ROWS, MAX_OUTPUTS, MAX_VECTORS = 8, 12, 7
# Terms in a kernel's code. More take long to compile, and overflow the decoded-instruction cache.
MAX_TERMS = 2400
_BUNCH_SIZES = (3, 5, 7, 9)
_AVX512_SHUFFLE = 1.6  # slots: it crosses lanes, and overwrites an operand
_STALLS = 1.25  # on an in-order core, for the shuffles at the borders and a window's chain of comparisons
_MOST_STRIDED_ROWS = 3  # with more, LLVM spills
_TEMPORARIES = 5  # registers: two for the scan, and the sums in flight
# In cycles, fitted to the times of random layers on Zen 5, with AVX-512 and with AVX2. A slot is 1/2.
_INTEGER_COMPARE, _X_LOAD, _WEIGHT_LOAD, _STEP, _STORE = 0.12, 0.1, 0.04, 1.5, 0.1
_LONG_CODE = 3
# A tile that reads more lines of x loses the cache lines that it shares with the next.
_CACHED_LINES, _LINE_FETCHED_AGAIN = 160, 1.3
_FLAT_LOAD = 0.6  # more, for 64 bytes: in a flat window, no add hides a load's wait
_SCAN, _SCAN_BESIDE_INTEGERS, _SPARE_PIPES = 0.3, 0.7, 0.87
# What a tile loses, as a share: for each new line of x, each further vector, and `MAX_TERMS` of code.
_PER_LINE, _PER_VECTOR, _FOR_CODE, _FOR_AVX512_CODE = 0.007, 0.05, 0.06, 0.25


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    outputs: int
    bunch: int

    @property
    def shape(self) -> TileShape:
        return TileShape(self.rows, self.vectors, outputs=self.outputs, taps=self.bunch)


def _fits(problem: Problem, tile: Tile) -> bool:
    bunches, places = problem.bunches(tile.bunch), tile.rows * tile.vectors
    size, cells = max(len(bunch.taps) for bunch in bunches), places * tile.outputs
    if problem.flat:
        return (
            cells * (1 + problem.widens) + places * (1 + (tile.rows > 1)) + _TEMPORARIES
            <= problem.unit.registers
        )
    stages = 1 + (
        problem.has_two_stages and len(bunches) * bunches[0].repeats * problem.planes * problem.phases > 1
    )
    kept_x = size if tile.rows > 1 or tile.outputs > 1 else 0
    if tile.rows > 1 and len({row for row, _ in problem.taps}) > size:  # a column's parts share vectors
        kept_x = max(kept_x, problem.fetches(tile.rows, tile.bunch).lines // 2 * tile.vectors)
    if problem.lane_stride > 1:
        # Bunches by rows meet the same vectors again, which LLVM keeps; and shuffles have their patterns.
        if tile.rows > _MOST_STRIDED_ROWS:
            return False
        shared = len(bunches) > 1 and tile.rows > 1
        kept_x = problem.fetches(tile.rows, tile.bunch).vectors * tile.vectors if shared else kept_x
        kept_x += 2 * problem.across.stride - 2
    kept_w = size * tile.outputs if places > 1 else 0
    if problem.unit.hoists_sums:
        stages += 1
    return cells * (stages + problem.widens) + kept_x + kept_w + _TEMPORARIES <= problem.unit.registers


def written_terms(problem: Problem, tile: Tile) -> int:
    """In the kernel's code."""
    before, looped, after = problem.columns(tile.vectors)
    vectors = sum(map(len, before + after)) + tile.vectors * bool(looped)
    if problem.flat:
        return vectors * problem.fetches(tile.rows, tile.bunch).written
    outputs = sum(size for _, size in share_rows(problem.outputs, tile.outputs))
    return vectors * tile.rows * outputs * sum(len(bunch.taps) for bunch in problem.bunches(tile.bunch))


def compares_bits(problem: Problem, tile: Tile) -> bool:
    """Whether bunches use the spare pipes. Beside few terms, shuffles or the scan take those."""
    are_taken = tile.outputs == 1 and (problem.lane_stride > 1 or len(problem.taps) < 4 * problem.down.stride)
    return problem.unit.spare_integer_pipes and not (problem.flat or problem.careful or are_taken)


def _window_slots(problem: Problem, tile: Tile) -> float:
    """For one cell."""

    def slots(terms: int) -> float:
        integers = terms_as_integers(terms) if compares_bits(problem, tile) else 0
        return 2 * terms + (4 * _INTEGER_COMPARE * (integers - 1) - (integers - 2) if integers else 0)

    return sum(bunch.repeats * slots(len(bunch.taps)) for bunch in problem.bunches(tile.bunch))


def _step_cycles(problem: Problem, tile: Tile, outputs: int) -> float:
    """For one plane of one channel, on a core with two arithmetic pipes and two load ports."""
    unit, stride = problem.unit, problem.lane_stride
    fetches, _, lines = problem.fetches(tile.rows, tile.bunch)
    cells, count = tile.rows * tile.vectors * outputs, sum(b.repeats for b in problem.bunches(tile.bunch))
    slots: float
    if problem.flat:
        weights, slots = outputs, tile.vectors * (fetches + 2 * tile.rows * count)
        slots += cells * (1 + (problem.channels * problem.planes > 1))
    else:
        weights, slots = len(problem.taps) * outputs, cells * _window_slots(problem, tile)
    slots += tile.vectors * fetches * (stride - 1) * (_AVX512_SHUFFLE if unit.bytes == 64 else 1)
    if problem.width % problem.phases:  # a weight is then blended from broadcasts
        slots, weights = slots + weights * (problem.phases - 1), weights * problem.phases
    # Neighbouring phases of a stride share their loads, most of which straddle cache lines.
    x_loads = tile.vectors * (fetches + lines * (stride - 1))
    loads = x_loads * (1 + unit.bytes / 64) + weights
    if unit.loads_take_slots:  # as `tiling` estimates a nest there
        return (slots + IN_ORDER_LOAD * loads) / 2 * _STALLS + 2
    slots += weights * unit.broadcast_takes_slot
    per_scan = 0 if unit.propagates_nan else _SCAN_BESIDE_INTEGERS if unit.spare_integer_pipes else _SCAN
    arithmetic = slots / 2 + per_scan * tile.vectors * lines * stride
    per_load = _X_LOAD + _FLAT_LOAD * unit.bytes / 64 * problem.flat
    traffic = per_load * x_loads + _WEIGHT_LOAD * weights
    if problem.channels * problem.planes * lines > _CACHED_LINES and tile.vectors < problem.vectors:
        traffic += _LINE_FETCHED_AGAIN * lines
    return max(arithmetic, loads / 2, LATENCY * count) + traffic + _STEP


def _cycles(problem: Problem, tile: Tile) -> float:
    """For one plane of one group's result."""
    folds = (problem.phases - 1) * (problem.channels if problem.has_two_stages else 1)

    def tile_cycles(outputs: int) -> float:
        finishing = tile.rows * tile.vectors * outputs * (_STORE + (folds + problem.epilogue_calls) / 2)
        return _step_cycles(problem, tile, outputs) * problem.channels * problem.planes + finishing + _STEP

    column = sum(count * tile_cycles(size) for count, size in share_rows(problem.outputs, tile.outputs))
    tiles = math.ceil(problem.height / tile.rows) * problem.vectors / tile.vectors
    losses = _PER_LINE * tile.rows * problem.down.stride + _PER_VECTOR * (tile.vectors - 1) * (
        not problem.flat
    )
    for_code = _FOR_AVX512_CODE if problem.unit.bytes == 64 else _FOR_CODE
    code = written_terms(problem, tile) / MAX_TERMS
    reads_each_weight = tile.rows * tile.vectors == 1  # in its add, which then takes more room
    losses += for_code * code * (1 + _LONG_CODE * code * reads_each_weight)
    gain = _SPARE_PIPES if problem.unit.spare_integer_pipes and not problem.flat else 1
    return column * tiles * (1 + losses) * gain


def _tiles(problem: Problem, rows: int | None) -> Iterator[Tile]:
    heights = [rows] if rows else range(1, min(MAX_ROWS, problem.height) + 1)
    outputs = {share_rows(problem.outputs, most)[0][1] for most in range(1, MAX_OUTPUTS + 1)}
    vectors = [n for n in (1, 2, 4) if n == 1 or n <= len(problem.interior)]
    vectors += [problem.vectors] * (1 < problem.vectors <= MAX_VECTORS)  # a whole row
    sizes = _BUNCH_SIZES[:1] if problem.flat else _BUNCH_SIZES
    return itertools.starmap(Tile, itertools.product(heights, vectors, sorted(outputs), sizes))


@lru_cache(1024)
def best_tile(problem: Problem, rows: int | None = None) -> Tile:
    """With that many rows, if given. The smallest tile is the answer if none fits, and if it rarely runs."""
    smallest = Tile(rows or 1, 1, 1, _BUNCH_SIZES[0])
    if problem.careful:
        return smallest
    for tile in _tiles(problem, rows) if problem.chosen else ():
        if tile.shape == problem.chosen and written_terms(problem, tile) <= MAX_TERMS:
            return tile
    tiles = (
        tile
        for tile in _tiles(problem, rows)
        if _fits(problem, tile) and written_terms(problem, tile) <= MAX_TERMS
    )
    return min(tiles, key=partial(_cycles, problem), default=smallest)


def stencil_tile(stencil: Stencil, unit: VectorUnit) -> TileShape:
    return best_tile(Problem.of(stencil, unit), stencil.rows).shape


def _planes_of_result(stencil: Stencil) -> int:
    batch, groups, _, depth, *_ = stencil.target.shape
    return batch * groups * depth


def stencil_tiles(stencil: Stencil, unit: VectorUnit) -> dict[TileShape, float]:
    """Every distinct tile that may be chosen, with the stencil's estimated cycles."""
    problem, planes = Problem.of(stencil, unit), _planes_of_result(stencil)
    sizes = {tuple(problem.bunches(size)): size for size in reversed(_BUNCH_SIZES)}.values()
    return {
        tile.shape: _cycles(problem, tile) * planes * (1 if _fits(problem, tile) else CROWDED**2)
        for tile in _tiles(problem, None)
        if tile.rows * tile.vectors * tile.outputs < unit.registers
        and tile.bunch in sizes
        and written_terms(problem, tile) <= MAX_TERMS
    }


def stencil_cycles(stencil: Stencil, unit: VectorUnit) -> float:
    problem = Problem.of(stencil, unit)
    return _cycles(problem, best_tile(problem, stencil.rows)) * _planes_of_result(stencil)
