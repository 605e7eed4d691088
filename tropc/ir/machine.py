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

    @property
    def lanes(self) -> int:
        return self.bytes // 4
