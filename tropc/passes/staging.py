"""Copies that put an operand into the arrangement that a kernel needs."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tropc.ir.expression import IDENTITY, Literal
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import PadMode, Pads
from tropc.ir.program import Assignment, Kernel, Part
from tropc.ir.progressions import leading_run
from tropc.ir.view import Storage, View

# Cycles to move 64 bytes, by how many the copy writes: each level of cache, then memory.
_LINE_CYCLES = ((16 << 10, 0.5), (256 << 10, 2.0), (4 << 20, 6.0), (math.inf, 14.0))
_CALL_CYCLES = 10
SHORT_STRIDE = 4  # up to this, loading everything and shuffling beats loading element by element


def floor_power_of_two(n: int) -> int:
    return 1 << (n.bit_length() - 1)


def copy(target: View, source: View) -> Assignment:
    return Assignment(target, IDENTITY, (source,))


def interior(frame: View, pads: Pads) -> View:
    for axis, (before, after) in enumerate(pads):
        frame = frame.narrow(axis, before, frame.shape[axis] - before - after)
    return frame


def padded_shape(shape: Sequence[int], pads: Pads) -> tuple[int, ...]:
    return tuple(before + extent + after for extent, (before, after) in zip(shape, pads, strict=True))


def even_runs(indices: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Cover `indices` with evenly spaced runs, as (position, count, step)."""
    position = 0
    while position < len(indices):
        count, step = leading_run(indices[position:])
        yield position, count, step
        position += count


def _border(frame: View, pads: Pads, mode: PadMode, value: float) -> Iterator[Assignment]:
    """Fill the border axis by axis, each pass spanning the borders that are done."""
    for axis in reversed(range(frame.rank)):
        before, after = pads[axis]
        slab = interior(frame, (*pads[:axis], *[(0, 0)] * (frame.rank - axis)))
        extent = frame.shape[axis] - before - after
        for start, count in ((0, before), (before + extent, after)):
            if count and mode == "constant":
                yield Assignment(slab.narrow(axis, start, count), Literal(value, frame.buffer.dtype.name), ())
            elif count:
                sources = np.pad(np.arange(before, before + extent), pads[axis], mode)[start:][
                    :count
                ].tolist()
                for position, length, step in even_runs(sources):
                    source = slab.narrow(axis, sources[position], length, step)
                    yield copy(slab.narrow(axis, start + position, length), source)


def move_width(view: View, unit: VectorUnit) -> int:
    """How many elements an assignment handles at once, if `view` is its first view."""
    return unit.width_within(view.shape[-1]) if view.strides[-1] == 1 else 1


def assignment_cycles(assignment: Assignment, unit: VectorUnit) -> float:
    views = assignment.simplified().views
    first, run = views[0], views[0].shape[-1]
    width = move_width(first, unit)
    vectors = first.size / run * math.ceil(run / width)
    per_line = next(cycles for limit, cycles in _LINE_CYCLES if first.size * 4 <= limit)
    shuffles = sum(min(abs(v.strides[-1]), math.log2(unit.lanes)) for v in views if abs(v.strides[-1]) > 1)
    return vectors * (1 + shuffles / 2) + first.size / 16 * per_line


def _cycles(parts: Sequence[Part], unit: VectorUnit) -> float:
    return sum(assignment_cycles(part, unit) for part in parts if isinstance(part, Assignment))


class Emitter:
    """Collects kernels. Copies from constants land in constant buffers, and are folded away later."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []

    @staticmethod
    def storage_for(source: View) -> Storage:
        return Storage.CONSTANT if source.buffer.storage is Storage.CONSTANT else Storage.ARENA

    def emit(self, *parts: Part) -> None:
        if parts:
            self.kernels.append(Kernel(parts))

    def flooding_pays(self, flood: Assignment, border: Sequence[Assignment]) -> bool:
        return False

    def dense(self, source: View, order: Sequence[int] | None = None) -> View:
        target = View.allocate(source.shape, self.storage_for(source), order, source.buffer.dtype)
        self.emit(copy(target, source))
        return target

    def pad(self, source: View, frame: View, pads: Pads, mode: PadMode, value: float) -> View:
        """Put `source` inside `frame`, unless it was computed there, and fill the border."""
        border, flood = (
            list(_border(frame, pads, mode, value)),
            Assignment(frame, Literal(value, frame.buffer.dtype.name), ()),
        )
        if source == interior(frame, pads):
            self.emit(*border)
        elif mode == "constant" and self.flooding_pays(flood, border):
            self.emit(flood)
            self.emit(copy(interior(frame, pads), source))
        else:
            self.emit(copy(interior(frame, pads), source))
            self.emit(*border)
        return frame


class Stager(Emitter):
    """An emitter that knows what copies cost on a CPU."""

    def __init__(self, unit: VectorUnit) -> None:
        super().__init__()
        self.unit = unit

    def cycles(self) -> float:
        run_time = (k for k in self.kernels if k.parts[0].views[0].buffer.storage is not Storage.CONSTANT)
        return sum(_CALL_CYCLES + _cycles(kernel.parts, self.unit) for kernel in run_time)

    def flooding_pays(self, flood: Assignment, border: Sequence[Assignment]) -> bool:
        """Beside short rows, filling everything is quicker than filling the strips."""
        return _cycles([flood], self.unit) < _cycles(border, self.unit)

    def is_vector_ready(self, view: View, axis: int) -> bool:
        """Whether whole vectors can be loaded along `axis`, the last of which may overhang."""
        if not view.varies(axis) or self.unit.lanes == 1:
            return True
        overhang = -view.shape[axis] % self.unit.lanes
        in_bounds = view.buffer.storage is not Storage.CALLER or view.end + overhang <= view.buffer.size
        return view.strides[axis] == 1 and in_bounds

    def pack(self, source: View, axis: int) -> View:
        """A copy in loop order, but with `axis` last."""
        order = [*(other for other in range(source.rank) if other != axis), axis]
        return self.dense(source.distinct(), order).broadcast(source.shape)
