"""How the rows of a tile share their input: one row reads at a later tap what the next read at an earlier."""

import math
from dataclasses import dataclass

from tropc.ir.program import Nest


@dataclass(frozen=True)
class Slide:
    """Rows lie `step` apart along a window of `taps`. Each of those taps stands for `inner` further ones."""

    step: int = 1
    taps: int = 1
    inner: int = 1

    def loaded_share(self, rows: int) -> float:
        return (self.step * (rows - 1) + self.taps) / (rows * self.taps)

    def held(self, rows: int) -> int:
        """How many loaded values wait for a later tap."""
        return (rows - 1) * self.inner * min(self.step, self.taps - self.step)


def slides_of(nest: Nest) -> tuple[Slide, ...]:
    """For rows along each parallel axis. Only taps that are unrolled share loads."""
    unrolled = len(nest.taps) if nest.has_two_stages or not nest.channels else min(1, len(nest.taps))
    shape, strides = nest.shape, nest.x.strides

    def slide(stride: int) -> Slide:
        for tap in range(len(shape) - unrolled, len(shape)):
            step, rest = divmod(stride, strides[tap] or math.inf)
            if not rest and 0 < step < shape[tap]:
                return Slide(int(step), shape[tap], math.prod(shape[tap + 1 :]))
        return Slide()

    return tuple(map(slide, strides[: nest.parallel_axes]))
