"""The one kind of loop nest that a GPU runs. Contractions, reductions and assignments are all folds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tropc.ir.expression import IDENTITY, Expression, has_multiply, result_type
from tropc.ir.operations import FLOAT16, FLOAT32, INT16, INT32, Reducer, Shape
from tropc.ir.view import View, coalesce

_WIDER = {INT16: INT32, FLOAT16: FLOAT32}


@dataclass(frozen=True, kw_only=True)
class Fold:
    """`target = epilogue(CHANNEL of (scale * WINDOW of term(*sources)), *extras)`.

    The views share one shape: parallel axes, then channel axes, then tap axes. With no reduced axis it is an
    assignment. The first source is padded: where one of `coordinates` falls outside its buffer, it is `fill`.
    """

    parallel_axes: int
    channel_axes: int = 0
    target: View
    term: Expression
    sources: tuple[View, ...]
    window: Reducer = "sum"
    channel: Reducer = "sum"
    scale: View | None = None
    epilogue: Expression = IDENTITY
    extras: tuple[View, ...] = ()
    offsets: View | None = None  # as in an assignment
    coordinates: tuple[View, ...] = ()
    fill: float = 0
    # If `term` can give a NaN that does not belong, a result that is NaN is computed again with this term,
    # which on padding is `fill` itself if `skips_padding`.
    exact_term: Expression | None = None
    skips_padding: bool = False
    # If given, terms of this 16-bit type are taken two at a time. An element of each source, and of the
    # scale, has its partner that much further on; but an int32 holds both.
    paired: np.dtype | None = None
    partners: tuple[int, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.target.shape

    @property
    def parallel(self) -> range:
        return range(self.parallel_axes)

    @property
    def channels(self) -> range:
        return range(self.parallel_axes, self.parallel_axes + self.channel_axes)

    @property
    def taps(self) -> range:
        return range(self.channels.stop, len(self.shape))

    @property
    def reduced(self) -> range:
        return range(self.parallel_axes, len(self.shape))

    @property
    def depth(self) -> int:
        """Terms per result."""
        return math.prod(self.shape[self.parallel_axes :])

    @property
    def has_two_stages(self) -> bool:
        """Whether each channel's window must be finished before it joins the other channels."""
        return self.window != self.channel or self.scale is not None

    @property
    def operands(self) -> tuple[View, ...]:
        """What is read while reducing."""
        return (*self.sources, *self.scales)

    @property
    def scales(self) -> tuple[View, ...]:
        """The scale if there is one, and then its partner's."""
        if self.scale is None:
            return ()
        shifts = (0, *self.partners[len(self.sources) :])
        return tuple(replace(self.scale, offset=self.scale.offset + shift) for shift in shifts)

    @property
    def is_assignment(self) -> bool:
        return not (self.reduced or self.has_two_stages or self.exact_term or self.partners)

    @cached_property
    def term_type(self) -> np.dtype:
        return self.paired or result_type(self.term, [view.buffer.dtype for view in self.sources])

    @property
    def total_type(self) -> np.dtype:
        """Tropical windows of 16 bits widen when they are summed or scaled."""
        widens = self.window in ("min", "max") and (self.channel == "sum" or self.scale is not None)
        return _WIDER.get(self.term_type, self.term_type) if widens else self.term_type

    @property
    def register_type(self) -> np.dtype:
        """What a thread holds a total in."""
        return INT32 if self.partners else self.total_type

    @property
    def multiplies(self) -> bool:
        is_product = self.window == "product" and self.depth > 1
        return is_product or self.scale is not None or has_multiply(self.term) or has_multiply(self.epilogue)

    @property
    def views(self) -> tuple[View, ...]:
        optional = (view for view in (self.scale, self.offsets) if view)
        return (self.target, *self.sources, *self.extras, *self.coordinates, *optional)

    def with_views(self, views: Sequence[View]) -> "Fold":
        rest = iter(views)
        return replace(
            self,
            target=next(rest),
            sources=tuple(next(rest) for _ in self.sources),
            extras=tuple(next(rest) for _ in self.extras),
            coordinates=tuple(next(rest) for _ in self.coordinates),
            scale=self.scale and next(rest),
            offsets=self.offsets and next(rest),
        )

    def simplified(self) -> "Fold":
        """The same work in the fewest stages and axes, with parallel axes in the target's memory order."""
        fold = self
        if self.scale is None and self.total_type == self.term_type and not self.partners:
            taps = math.prod(self.shape[self.taps.start :])
            if self.window == self.channel or taps in (1, self.depth):
                reducer = self.channel if taps == 1 else self.window
                fold = replace(self, channel_axes=0, window=reducer, channel=reducer)
        order = [*(axis for axis in fold.target.order if axis in fold.parallel), *fold.reduced]
        views, ranks = [view.permute(order) for view in fold.views], []
        for axes in (fold.taps, fold.channels, fold.parallel):
            before = views[0].rank
            views = coalesce(views, axes.start, axes.stop)
            ranks.append(len(axes) + views[0].rank - before)
        return replace(fold.with_views(views), channel_axes=ranks[1], parallel_axes=ranks[2])
