"""Give every temporary an offset in one arena. Buffers that are never alive together share bytes.

Where the slices of a layer may run side by side, the buffers that live within one slice are gathered in a
block of scratch memory, so that each thread can have a block of its own.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tropc.ir.program import Program, Step, kernels_of
from tropc.ir.view import Buffer, Storage

ALIGNMENT = 64  # a cache line, and the widest vector


@dataclass(frozen=True)
class Arena:
    """`size` leaves room to align the caller's pointer, and for a vector that overhangs the last buffer."""

    size: int
    offsets: dict[Buffer, int]
    scratch_bytes: int = 0  # for the largest block, and such a vector
    scratch_offsets: dict[Buffer, int] = field(default_factory=dict)  # within their block
    scratch_places: dict[int, int] = field(default_factory=dict)  # the first thread's block, by layer
    copies: dict[Buffer, int] = field(default_factory=dict)  # room for tensors that come misaligned


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _temporaries(steps: Sequence[Step]) -> list[Buffer]:
    buffers = (buffer for kernel in kernels_of(steps) for buffer in kernel.buffers)
    return list(dict.fromkeys(buffer for buffer in buffers if buffer.storage is Storage.ARENA))


def _lifetimes(moments: Iterable[Collection[Buffer]]) -> dict[Buffer, tuple[int, int]]:
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for time, buffers in enumerate(moments):
        for buffer in buffers:
            lifetimes[buffer] = lifetimes.get(buffer, (time, time))[0], time
    return lifetimes


def _place(moments: Sequence[Collection[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Offsets and their peak. Largest first, each into the lowest gap that is free for its whole life."""
    lifetimes = _lifetimes(moments)
    placed_at: list[list[tuple[int, int]]] = [[] for _ in moments]
    offsets, peak = {}, 0
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.nbytes):
        first, last = lifetimes[buffer]
        offset, size = 0, aligned(buffer.nbytes)
        for start, stop in sorted({span for spans in placed_at[first : last + 1] for span in spans}):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        for spans in placed_at[first : last + 1]:
            spans.append((offset, offset + size))
        offsets[buffer], peak = offset, max(peak, offset + size)
    return offsets, peak


def plan_memory(program: Program, *, with_copies: bool = False) -> Arena:
    # Each slice is one group of steps, so a buffer is its own if the buffer's life is that one group.
    groups = [
        group
        for layer in program.all_layers
        for group in ([layer.before_slices, *layer.slices] if layer.side_by_side else [layer.steps])
    ]
    local = {
        buffer for buffer, (first, last) in _lifetimes(map(_temporaries, groups)).items() if first == last
    }
    moments: list[list[Buffer]] = []
    scratch_offsets: dict[Buffer, int] = {}
    blocks = {}
    for number, layer in enumerate(program.all_layers):
        moments += (
            _temporaries([step]) for step in (layer.before_slices if layer.side_by_side else layer.steps)
        )
        if layer.side_by_side:
            sliced = [step for steps in layer.slices for step in steps]
            inside, peak = _place(
                [[each for each in _temporaries([step]) if each in local] for step in sliced]
            )
            scratch_offsets |= inside
            blocks[number] = Buffer(peak, Storage.ARENA, np.dtype(np.uint8))
            moments.append([blocks[number], *(each for each in _temporaries(sliced) if each not in local)])
    offsets, peak = _place(moments)
    places = {number: offsets.pop(block) for number, block in blocks.items()}
    copies = {}
    for buffer in program.inputs + program.outputs if with_copies else ():
        if buffer.dtype.itemsize > 1:
            copies[buffer], peak = peak, peak + aligned(buffer.nbytes)
    scratch_bytes = max((block.size + ALIGNMENT for block in blocks.values()), default=0)
    return Arena(peak + 2 * ALIGNMENT, offsets, scratch_bytes, scratch_offsets, places, copies)
