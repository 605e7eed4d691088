"""A program as the launcher sees it: CUDA source, and the launches that run it."""

from dataclasses import dataclass

import numpy as np

from tropc.ir.view import Buffer, Storage

# Kernels count on every pointer that they are given being a multiple of this.
POINTER_ALIGNMENT = 16
# The launcher's own word. A kernel stores 1 there if a Gather's index is out of range, and never reads it.
STATUS_WORD = Buffer(1, Storage.CALLER, np.dtype(np.int32))


@dataclass(frozen=True)
class Grid:
    """A one-dimensional grid of `ceil(ceil(batch / samples) * items / items_per_block) * repeats` blocks."""

    samples: int
    items: int
    items_per_block: int
    repeats: int


@dataclass(frozen=True)
class Launch:
    """`symbol<<<grid, threads>>>(a pointer to the start of each buffer..., int batch)`, for some `batches`.

    A buffer holds its samples one after another, so one in the arena starts at its planned offset times the
    number of samples that the arena is sized for. Shared memory is static.
    """

    symbol: str
    layer: int | None  # among the manifest's layers; None for a copy to an output
    grid: Grid
    threads: int
    buffers: tuple[Buffer, ...]
    batches: range
    multiplies: bool = False
    schedule: str | None = None


@dataclass(frozen=True)
class Module:
    """Kernels index with 32 bits, so a batch of more than `most_samples` runs in passes of that many.

    `source` leaves out the prelude, which defines the intrinsics and which the emulator replaces.
    """

    source: str
    launches: tuple[Launch, ...]
    most_samples: int
