"""A convolution that reads a planar input where it lies: no copy pads it, or splits its strides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tropc.ir.choice import Choice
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

    Windows that reach past the first or last row or plane read `border` there. If they reach past planes,
    `real_planes` has a 0 for each plane of padding, and a 1 for each of `x`.

    If it is `interleaved`, each of `taps` stands for as many neighbouring ones as the stride along a row. A
    result then has that many lanes, so vectors of `x` are used as they lie, and only winners are shuffled.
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
    real_planes: View | None = None
    epilogue: Expression = IDENTITY
    extras: tuple[View, ...] = ()
    # Whether the taps of each window have one weight, which can then be added once, to the winner.
    flat: bool = False
    interleaved: bool = False
    # Without `careful`, the result is right only if x + w is never NaN.
    careful: bool = False
    choice: Choice | None = None  # whose tile is to be used

    @property
    def views(self) -> tuple[View, ...]:
        optional = (view for view in (self.border, self.real_planes) if view)
        return (self.target, self.x, self.w, self.bands, *optional, *self.extras)

    @property
    def phases(self) -> int:
        """The lanes that one result has."""
        return self.sweeps[2].stride if self.interleaved else 1

    @property
    def multiplies(self) -> bool:
        return self.arithmetic.multiplies or has_multiply(self.epilogue)

    def with_views(self, views: Sequence[View]) -> "Stencil":
        target, x, w, bands, *rest = views
        border, real_planes = (rest.pop(0) if view else None for view in (self.border, self.real_planes))
        changed = replace(self, target=target, x=x, w=w, bands=bands, extras=tuple(rest))
        return replace(changed, border=border, real_planes=real_planes)

    def may_be_padding(self, line: int) -> bool:
        """Whether that row of x, counted from the first that a band reaches, is outside x for any band."""
        down, last_band = self.sweeps[1], self.target.shape[-2] - self.rows
        return line < down.before or down.reach(last_band, 0) + line >= self.x.shape[-2]
