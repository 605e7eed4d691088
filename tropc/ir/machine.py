"""What the passes know about a processor."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Core:
    """What a microcontroller has beyond Armv6-M, whose instructions reach only eight registers."""

    thumb2: bool = False
    dsp: bool = False  # arithmetic on the bytes or halves of a word
    fpu: bool = False
    has_maxnum: bool = False  # a float maximum in one instruction, which drops NaN
    helium: bool = False
    float_vectors: bool = False


@dataclass(frozen=True)
class VectorUnit:
    bytes: int
    registers: int
    # Whether the one-instruction min and max return NaN if either operand is NaN.
    propagates_nan: bool
    # Whether repeating a scalar across a register occupies an arithmetic pipe.
    broadcast_takes_slot: bool
    # Whether float add, min and max share their pipes, while integer min and max can use others too.
    spare_integer_pipes: bool = False
    # Whether the min and max of int32 are one instruction, and on some cores quicker than those of floats.
    compares_integers: bool = False
    # Whether LLVM orders instructions for in-order cores: it then starts a tile's adds long before its
    # comparisons, and the sums wait in registers.
    hoists_sums: bool = False
    # Whether the code is compiled again by a WebAssembly engine. Some of those start every load of a loop's
    # body before its arithmetic, and all the operands wait in registers.
    hoists_loads: bool = False
    # Whether one instruction shifts each lane by a count of its own, or a few do.
    shifts_by_lane: bool = True
    # LLVM's name for the dot products of pairs of int16, where it would not find the instruction by itself.
    dot_intrinsic: str | None = None
    lane_bytes: int = 4
    # Only for a microcontroller. Without Helium, its vectors are single words.
    core: Core | None = None
    # The widest integers that one instruction converts to and from floats, and that one divides.
    converts_bits: int = 64
    divides_bits: int = 64
    # Whether vector arithmetic takes denormal floats for 0.
    flushes_denormals: bool = False
    # If not 0, tropc orders the instructions itself, for a core that issues so many before a result is ready.
    in_order_latency: int = 0
    # Whether loads hold up arithmetic, so that the best tile is the one with the fewest.
    loads_take_slots: bool = False
    # For code that seldom runs: the same tiles, with their taps left rolled.
    compact: bool = False

    @property
    def lanes(self) -> int:
        return self.bytes // self.lane_bytes

    @property
    def masks_loads(self) -> bool:
        """Whether one load fills some lanes from memory, and the others from a register."""
        return self.bytes == 64

    @property
    def widths(self) -> list[int]:
        """Of the vectors worth using, widest first. LLVM makes two lanes of Helium slower than scalars."""
        halved = [self.lanes >> halvings for halvings in range(self.lanes.bit_length())]
        return [width for width in halved if not self.core or width in (self.lanes, 1)]

    def width_within(self, extent: int) -> int:
        return next((width for width in self.widths if width <= extent), 1)

    def on(self, *dtypes: np.dtype) -> "VectorUnit":
        """For a kernel that handles these types. Halves fill a register, and float32 then take two."""
        return replace(self, lane_bytes=2) if np.float16 in dtypes else self


@dataclass(frozen=True)
class Gpu:
    """What kernels are tuned for. They run on any GPU."""

    multiprocessors: int
