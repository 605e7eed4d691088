"""Which vectors a stencil reads, and in what order.

Taps are taken in bunches, each a few whole columns or a part of one; where shuffles undo a stride, whose
phases share their loads, rows take the columns' place. A bunch's vectors of x are loaded once, and serve
every row and output channel of the tile that they reach.
Tail policy: the last band and the last vector overlap their neighbours, and output channels are shared out
between two neighbouring sizes. A vector that reaches into the padding gets code of its own.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

from tropc.ir.choice import TileShape, chosen_tile
from tropc.ir.expression import calls
from tropc.ir.machine import VectorUnit
from tropc.ir.stencil import Stencil, Sweep, Tap
from tropc.passes.staging import even_runs, floor_power_of_two

T = TypeVar("T")


@dataclass(frozen=True)
class Bunch:
    """Its taps, and `repeats` - 1 more like them, each `step` columns further on."""

    taps: tuple[Tap, ...]
    repeats: int = 1
    step: int = 0


class Fetches(NamedTuple):
    """What one column of a tile's vectors takes from a plane of x."""

    vectors: int
    written: int  # those that are written out: a loop's count once
    lines: int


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
    def vectors(self) -> int:
        """In a row of the result."""
        return math.ceil(self.length / self.results)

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
    def fetches(self, rows: int, most: int) -> Fetches:
        def fetched(taps: tuple[Tap, ...]) -> set[Tap]:
            return {(self.down.reach(row, tap), column) for row in range(rows) for tap, column in taps}

        counts = [(len(fetched(bunch.taps)), bunch.repeats) for bunch in self.bunches(most)]
        lines = len({row for row, _ in fetched(self.taps)})
        return Fetches(sum(n * repeats for n, repeats in counts), sum(n for n, _ in counts), lines)


def shared_extremes(
    windows: Sequence[frozenset[int]],
    line: Callable[[int], T],
    extreme: Callable[[list[T]], T],
    done: list[T],
) -> Iterator[T]:
    """The extreme of each window's lines. What all have is compared once, and so on for each half."""
    common = frozenset.intersection(*windows)
    if common:
        done = [extreme([*done, *map(line, sorted(common))])]
    if len(windows) == 1:
        yield from done
        return
    rest, half = [window - common for window in windows], len(windows) // 2
    for part in (rest[:half], rest[half:]):
        yield from shared_extremes(part, line, extreme, done)
