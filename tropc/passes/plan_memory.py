"""Give every temporary an offset in one arena. Buffers that are never alive together share bytes."""

from dataclasses import dataclass

from tropc.ir.program import Program, kernels_of
from tropc.ir.view import Buffer, Storage

ALIGNMENT = 64  # a cache line, and the widest vector


@dataclass(frozen=True)
class Arena:
    """`size` leaves room to align the caller's pointer, and for a vector that overhangs the last buffer."""

    size: int
    offsets: dict[Buffer, int]


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _lifetimes(program: Program) -> dict[Buffer, tuple[int, int]]:
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for time, step in enumerate(program.steps):
        for kernel in kernels_of([step]):
            for buffer in kernel.buffers:
                if buffer.storage is Storage.ARENA:
                    lifetimes[buffer] = lifetimes.get(buffer, (time, time))[0], time
    return lifetimes


def plan_memory(program: Program) -> Arena:
    """Largest first, each into the lowest gap that is free for its whole life."""
    lifetimes = _lifetimes(program)
    placed_at: list[list[tuple[int, int]]] = [[] for _ in program.steps]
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
    return Arena(peak + 2 * ALIGNMENT, offsets)
