"""A convolution that reads a planar input where it lies: no copy pads it, or splits its strides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tropc.ir.expression import IDENTITY, Expression, has_multiply
from tropc.ir.operations import Arithmetic
from tropc.ir.view import View

Tap = tuple[int, int]  # row and column


@dataclass(frozen=True)
class Sweep:
    """How windows move along one axis. The first one starts `before` the input does."""

    stride: int = 1
    dilation: int = 1
    before: int = 0

    def reach(self, position: int, tap: int) -> int:
        return position * self.stride + tap * self.dilation - self.before


@dataclass(frozen=True)
class Stencil:
    """`target` and `extras` are [N, G, O, D, H, W], `x` is [N, G, C, D, H, W], and `w` is [G, O, C, *kernel].

    Rows of `target` and `x` are contiguous, and nothing outside a view is touched. `rows` rows of the result
    make a band. The last band overlaps its neighbour, so `bands` tells where each one starts: the number of
    its first row of `x`, and then its offset in `x`, in `target` and in each of `extras`.

    If windows reach past the first or last row or plane, they read `border` there. `heights` then has the
    number of rows in each plane, padding included, where it is 0.
    """

    arithmetic: Arithmetic
    sweeps: tuple[Sweep, Sweep, Sweep]
    taps: tuple[Tap, ...]  # of each plane of the kernel; the others are masked
    rows: int
    target: View
    x: View
    w: View
    bands: View
    padding: float
    border: View | None = None
    heights: View | None = None
    epilogue: Expression = IDENTITY
    extras: tuple[View, ...] = ()
    # Whether the taps of each window have one weight, which can then be added once, to the winner.
    flat: bool = False
    # Without `careful`, the result is right only if x + w is never NaN.
    careful: bool = False

    @property
    def views(self) -> tuple[View, ...]:
        optional = (view for view in (self.border, self.heights) if view)
        return (self.target, self.x, self.w, self.bands, *optional, *self.extras)

    @property
    def multiplies(self) -> bool:
        return self.arithmetic.multiplies or has_multiply(self.epilogue)

    def with_views(self, views: Sequence[View]) -> "Stencil":
        target, x, w, bands, *rest = views
        border, heights = (rest.pop(0), rest.pop(0)) if self.border else (None, None)
        return replace(
            self, target=target, x=x, w=w, bands=bands, border=border, heights=heights, extras=tuple(rest)
        )
