"""A register tile of points by outputs, and the windows under it. No sum of input and weight may be NaN.

Tail policy: a tile past the last output repeats that output, and one past the last point repeats the first.
Their results go to spare slots, and their gradients are zero.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tropc.backends import tir
from tropc.backends.tir import Expr, TirBuffer
from tropc.backends.training.code import Code, Register
from tropc.backends.vectors import Vector
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import REDUCER_IDENTITY
from tropc.ir.training import Operands, Packing, Sizes, Variant

NO_WINNER = -1
EXTREME = {"max": tirx.Max, "min": tirx.Min}
_BEATS = {"max": tirx.GT, "min": tirx.LT}

Cell = tuple[int, int]


@dataclass(frozen=True)
class Frame:
    """What one task works with. `x`, `to_x` and `y` are packed; `memory` holds the caller's tensors."""

    code: Code
    variant: Variant
    sizes: Sizes
    memory: Operands
    x_packing: Packing
    y_packing: Packing
    x: TirBuffer
    to_x: TirBuffer
    y: TirBuffer
    lane_sums: TirBuffer
    unit: VectorUnit

    @property
    def taps(self) -> Expr:
        return 1 if self.variant.single_tap else self.sizes.taps

    def offset(self, tap: Expr) -> Expr:
        return self.code.bind(tir.load(self.memory.plan, self.sizes.offset_table + tap))

    def filters(self, group: Expr, output: Expr) -> list[Expr]:
        """A tile's outputs, numbered through all groups."""
        count = self.sizes.outputs
        return [
            self.code.bind(group * count + tirx.Min(output + i, count - 1))
            for i in range(self.variant.outputs)
        ]


class Tile:
    def __init__(self, frame: Frame, filters: list[Expr], output: Expr, point: Expr) -> None:
        self._frame, self._output = frame, output
        # Neighbours share their input. But their gradients go to the same places, and would wait there.
        rows, apart = frame.variant.points, frame.variant.backward
        self._points = [point + i * frame.sizes.points if apart else point * rows + i for i in range(rows)]
        self.filters = filters
        self.origins = [
            frame.code.bind(tir.load(frame.memory.plan, frame.sizes.origin_table + each))
            for each in self._points
        ]
        self.cells = list(itertools.product(range(len(self.origins)), range(len(filters))))
        # Always 1, but the optimiser can neither fold it nor hoist it to where it would be spilled.
        self._one = frame.code.splat(tirx.Cast("float32", self.origins[0] >= 0))

    def _add(self, a: Vector, b: Vector) -> Vector:
        """`a * 1 + b` is exactly `a + b`, and leaves the adders to the comparisons where they share pipes."""
        return a.intrinsic("llvm.fma", self._one, b) if self._frame.unit.spare_integer_pipes else a + b

    @contextmanager
    def taps(self, channel: Expr, start: int) -> Iterator[tuple[Expr, Vector]]:
        """A channel's taps from `start` on, numbered through the filter: as a scalar, and in every lane."""
        frame, code = self._frame, self._frame.code
        first = code.bind(channel * frame.taps)
        # Counted, because LLVM would repeat a slow broadcast at every use.
        number = Register(code, code.splat(tirx.Cast("int32", first + start)))
        with code.loop(first + start, first + frame.taps) as tap:
            yield tap, number.get()
            number.set(number.get() + 1)

    def slot(self, cell: Cell) -> Expr:
        """In the packed output."""
        frame = self._frame
        return (self._output + cell[1]) * frame.y_packing.plane + self._points[cell[0]] * frame.code.lanes

    def factor(self, cell: Cell, channel: Expr) -> Vector:
        frame = self._frame
        at = self.filters[cell[1]] * frame.sizes.channels + channel
        return frame.code.splat(tir.load(frame.memory.scale, at))

    def scaled(self, value: Vector, cell: Cell, channel: Expr) -> Vector:
        return value * self.factor(cell, channel) if self._frame.variant.scaled else value

    def _sums(self, tap: Expr) -> dict[Cell, Vector]:
        """`tap` is numbered through all the channels of a filter."""
        frame, code = self._frame, self._frame.code
        offset, depth = frame.offset(tap), frame.sizes.channels * frame.taps
        inputs = [code.read(frame.x, origin + offset) for origin in self.origins]
        weights = [code.splat(tir.load(frame.memory.weight, each * depth + tap)) for each in self.filters]
        return {(point, output): self._add(inputs[point], weights[output]) for point, output in self.cells}

    def windows(
        self, channel: Expr, *, winners: bool = False
    ) -> tuple[dict[Cell, Vector], dict[Cell, Vector]]:
        """Each window's value and, if asked, its first winning tap: `NO_WINNER` if all are skipped."""
        code, variant, taps = self._frame.code, self._frame.variant, self._frame.taps
        first = code.bind(channel * taps)
        sums = self._sums(first)
        best = {cell: Register(code, value) for cell, value in sums.items()}
        winning = {}
        if winners:
            number = code.splat(tirx.Cast("int32", first))
            for cell, value in sums.items():
                counted = value.apply(_BEATS[variant.window], REDUCER_IDENTITY[variant.window])
                winning[cell] = Register(code, counted.select(number, NO_WINNER) if variant.masks else number)
        with self.taps(channel, 1) as (tap, number):
            for cell, value in self._sums(tap).items():
                so_far = best[cell].get()
                if winners:
                    beats = value.apply(_BEATS[variant.window], so_far)
                    winning[cell].set(beats.select(number, winning[cell].get()))
                best[cell].set(so_far.apply(EXTREME[variant.window], value))
        return {cell: r.get() for cell, r in best.items()}, {cell: r.get() for cell, r in winning.items()}


@contextmanager
def every_tile(frame: Frame, group: Expr) -> Iterator[Tile]:
    """Outputs are the outer loop, so that their weights stay in the first-level cache."""
    with frame.code.loop(0, frame.sizes.outputs, frame.variant.outputs) as output:
        filters = frame.filters(group, output)
        with frame.code.loop(0, frame.sizes.points) as point:
            yield Tile(frame, filters, output, point)
