"""What the passes know about a processor."""

from dataclasses import dataclass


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
    # Whether LLVM orders instructions for in-order cores: it then starts a tile's adds long before its
    # comparisons, and the sums wait in registers.
    hoists_sums: bool = False

    @property
    def lanes(self) -> int:
        return self.bytes // 4


@dataclass(frozen=True)
class Gpu:
    """What kernels are tuned for. They run on any GPU."""

    multiprocessors: int
