"""What both GPU schedules do in a thread: find a tile, load its footprints, and finish its results."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tropc.backends import tir
from tropc.backends.cuda.algebra import pair
from tropc.backends.cuda.scalars import Code, Typed, all_of, digits, least, quotient
from tropc.backends.tir import Expr, TirBuffer
from tropc.ir.view import Buffer, View, row_major_strides
from tropc.passes.gpu.tiles import WIDEST_ACCESS, Footprint, Tile

Index = dict[int, Expr]  # by axis; those left out are 0


def offset_of(index: Index, strides: Sequence[int]) -> Expr:
    return tir.position(list(index.values()), [strides[axis] for axis in index])


def moved(start: Index, by: Index) -> Index:
    return {axis: start[axis] + by[axis] for axis in start}


def read_footprints(
    footprints: Sequence[Footprint], loaded: Sequence[TirBuffer], index: Index
) -> list[Typed]:
    """The elements for an index within the tile, from footprints that are in registers."""
    return [
        (tir.load(registers, offset_of(index, footprint.slots)), footprint.dtype)
        for registers, footprint in zip(loaded, footprints, strict=False)
    ]


def within(position: Expr, size: int) -> Expr:
    return tirx.LT(tirx.Cast("uint32", position), tirx.const(size, "uint32"))


class Thread:
    """`batch` is the extent of axis 0: the kernel's parameter, or 1 in a model without a batch."""

    def __init__(self, code: Code, tile: Tile, memory: Mapping[Buffer, TirBuffer], batch: Expr) -> None:
        self.code, self.tile, self.fold, self.memory = code, tile, tile.fold, memory
        self.shape = [batch, *tile.fold.shape[1:]]
        self.counts = [code.bind(quotient(batch + (tile.extents[0] - 1), tile.extents[0])), *tile.counts[1:]]

    def count(self, axes: Sequence[int]) -> Expr:
        return math.prod(self.counts[axis] for axis in axes)

    def start_of(self, number: Expr, axes: Sequence[int]) -> Index:
        """Where a tile begins along `axes`, given its number among the tiles along them."""
        start = {}
        for axis, digit in zip(axes, digits(self.code, number, [self.counts[a] for a in axes]), strict=True):
            whole, part = self.shape[axis], self.tile.extents[axis]
            divides = part == 1 or (axis > 0 and whole % part == 0)
            start[axis] = self.code.bind(
                digit * part if divides else least(digit * part, whole - part), "start"
            )
        return start

    def position(self, view: View, index: Index) -> Expr:
        return self.code.bind(offset_of(index, view.strides) + view.offset, "at")

    def element(self, view: View, index: Index) -> Typed:
        return tir.load(self.memory[view.buffer], self.position(view, index)), view.buffer.dtype

    def fill(self, footprint: Footprint) -> Expr:
        value = tir.constant(self.fold.fill, footprint.view.buffer.dtype.name)
        return tir.splat(value if footprint.partner is None else pair(value, value), footprint.width)

    @contextmanager
    def accesses(self, footprint: Footprint, start: Index) -> Iterator["Access"]:
        """An unrolled loop over the aligned pieces of the footprint of the tile at `start`."""
        memory = self.code.shifted(self.memory[footprint.view.buffer], self.position(footprint.view, start))
        corners = [self.position(coordinate, start) for coordinate in footprint.coordinates]
        shape = footprint.shape or (1,)
        with self.code.loops([*shape[:-1], shape[-1] // footprint.width], unrolled=True) as (*outer, piece):
            index = [*outer, piece * footprint.width]
            at, *shifts = (tir.position(index, strides) for strides in footprint.strides)
            inside = [
                self._is_inside(coordinate, corner, shift)
                for coordinate, corner, shift in zip(footprint.coordinates, corners, shifts, strict=True)
            ]
            slot = tir.position(index, row_major_strides(shape))
            yield Access(
                footprint, memory, at, slot, self.code.bind(all_of(inside), "inside") if inside else None
            )

    def _is_inside(self, coordinate: View, corner: Expr, shift: Expr) -> Expr:
        """Unrolling makes `shift` a constant, and so removes the test where no tile can fail it."""
        spans = zip(self.fold.shape, self.tile.extents, coordinate.strides, strict=True)
        last_corner = coordinate.offset + sum((whole - part) * stride for whole, part, stride in spans)
        safe = max(0, coordinate.buffer.size - last_corner + coordinate.offset)
        return tirx.Or(
            within(shift + coordinate.offset, safe), within(corner + shift, coordinate.buffer.size)
        )

    def load(self, footprint: Footprint, start: Index) -> TirBuffer:
        """The footprint, from global memory into registers, with room to fill a last vector."""
        code = self.code
        registers = code.array(footprint.size + -footprint.size % WIDEST_ACCESS, footprint.dtype, "operand")
        with self.accesses(footprint, start) as access:
            if access.inside is not None:
                code.add(tir.store(registers, access.slot, self.fill(footprint)))
            with code.when(True if access.inside is None else access.inside):
                code.add(tir.store(registers, access.slot, access.value))
        return registers

    def finished(self, total: Expr, extras: Sequence[Typed]) -> Expr:
        return self.code.compute(self.fold.epilogue, (total, self.fold.total_type), *extras)

    def write(self, total: Expr, index: Index) -> None:
        """Finish and store one result."""
        value = self.finished(total, [self.element(view, index) for view in self.fold.extras])
        target = self.fold.target
        self.code.add(tir.store(self.memory[target.buffer], self.position(target, index), value))


@dataclass(frozen=True)
class Access:
    footprint: Footprint
    memory: TirBuffer
    at: Expr
    slot: Expr
    inside: Expr | None  # False on padding

    @property
    def value(self) -> Expr:
        first, partner = tir.load(self.memory, self.at, self.footprint.width), self.footprint.partner
        return first if partner is None else pair(first, tir.load(self.memory, self.at + partner))
