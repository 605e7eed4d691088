"""The lowered form: a sequence of steps, each a few loop nests over strided views."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntFlag
from itertools import groupby
from typing import Any

import numpy as np

from tropc.ir.choice import Choice
from tropc.ir.expression import IDENTITY, Expression, has_multiply
from tropc.ir.fold import Fold
from tropc.ir.operations import FLOAT16, FLOAT32, INT32, Arithmetic, Reducer, Shape
from tropc.ir.stencil import Stencil
from tropc.ir.view import Buffer, Storage, View, coalesce

Rewrite = Callable[[View], View]
# A kernel that threads share is told which stretch of its work to do, out of 2 ** LOOP_BITS.
LOOP_BITS = 20


class Special(IntFlag):
    """Non-finite values present in a tensor. The C glue uses the same bits."""

    NONE = 0
    NAN = 1
    POSITIVE_INFINITY = 2
    NEGATIVE_INFINITY = 4
    ANY = 7

    @classmethod
    def found_in(cls, data: np.ndarray | float) -> "Special":
        nan, positive, negative = (bool(np.any(test(data))) for test in (np.isnan, np.isposinf, np.isneginf))
        return cls(cls.NAN * nan | cls.POSITIVE_INFINITY * positive | cls.NEGATIVE_INFINITY * negative)

    def sum_may_be_nan(self, other: "Special") -> bool:
        both = self | other
        return Special.NAN in both or bool(self and other and both == ~Special.NAN)


@dataclass(frozen=True)
class Assignment:
    """`target = expression(*sources)` for each element. Without a target, the sources are only scanned.

    With `offsets`, each element of the one source is read that many elements further on.
    """

    target: View | None
    expression: Expression
    sources: tuple[View, ...]
    offsets: View | None = None

    @property
    def views(self) -> tuple[View, ...]:
        return tuple(view for view in (self.target, *self.sources, self.offsets) if view)

    @property
    def multiplies(self) -> bool:
        return has_multiply(self.expression)

    def with_views(self, views: Sequence[View]) -> "Assignment":
        sources = list(views)
        target, offsets = sources.pop(0) if self.target else None, sources.pop() if self.offsets else None
        return replace(self, target=target, sources=tuple(sources), offsets=offsets)

    def simplified(self) -> "Assignment":
        """The fewest loops, in the memory order of the first view, and at least one."""
        views = coalesce([view.permute(self.views[0].order) for view in self.views])
        return self.with_views([view if view.rank else view.repeat(0, 1) for view in views])


@dataclass(frozen=True)
class Reduction:
    """`target = epilogue(reducer of expression(*sources), *extras)`, over all but the first `kept_axes`.

    With a `vector_axis`, which is the last kept axis or the last of all, the axes are in loop order. Results
    along the last `abreast` of the other kept axes are then computed together, and share their loads.
    """

    reducer: Reducer
    kept_axes: int
    target: View
    expression: Expression
    sources: tuple[View, ...]
    epilogue: Expression = IDENTITY
    extras: tuple[View, ...] = ()
    vector_axis: int | None = None
    abreast: int = 0
    prefetched: int | None = None  # the number of a source that is read in order, and worth fetching early
    prefetch_distance: int = 2048  # in elements
    vectors: int | None = None  # along a kept vector axis, how many are computed together
    # With `drops_nan`, a min or max is right only if no term is NaN. Source `scanned` is then reported.
    drops_nan: bool = False
    scanned: int | None = None

    @property
    def views(self) -> tuple[View, ...]:
        return (self.target, *self.sources, *self.extras)

    @property
    def multiplies(self) -> bool:
        reduces = self.target.size > math.prod(self.target.shape[: self.kept_axes])
        return (
            (self.reducer == "product" and reduces)
            or has_multiply(self.expression)
            or has_multiply(self.epilogue)
        )

    def with_views(self, views: Sequence[View]) -> "Reduction":
        count = 1 + len(self.sources)
        return replace(self, target=views[0], sources=tuple(views[1:count]), extras=tuple(views[count:]))


@dataclass(frozen=True)
class Nest:
    """A contraction over views that share one shape: parallel axes, then channel axes, then tap axes.

    The last parallel axis is the one to vectorise: along it, `target` is contiguous, and every other view
    is contiguous or unchanging. Those may be read past their end, up to a whole vector. A microcontroller's
    `target` may have any stride, and with one lane so may the others.
    """

    arithmetic: Arithmetic
    parallel_axes: int
    channel_axes: int
    target: View
    x: View
    w: View
    scale: View | None = None
    inside: View | None = None  # zero where a tap falls on padding that must be skipped
    epilogue: Expression = IDENTITY
    extras: tuple[View, ...] = ()
    # Without `careful`, the result is right only if x + w is never NaN.
    careful: bool = False
    # Each weight is stored once per lane, so that a plain load broadcasts it.
    w_is_splat: bool = False
    # Each step of the reduction covers the taps at these further offsets into x and w.
    bunch: tuple[tuple[int, int], ...] = ((0, 0),)
    choice: Choice | None = None  # whose tile is to be used

    @property
    def shape(self) -> Shape:
        return self.x.shape

    @property
    def vector_axis(self) -> int:
        return self.parallel_axes - 1

    @property
    def channels(self) -> Shape:
        return self.shape[self.parallel_axes : self.parallel_axes + self.channel_axes]

    @property
    def taps(self) -> Shape:
        return self.shape[self.parallel_axes + self.channel_axes :]

    @property
    def is_on_words(self) -> bool:
        """Whether its operands are integers or codes. They are int32, except on a microcontroller."""
        return self.w.buffer.dtype.kind != "f"

    @property
    def result_type(self) -> np.dtype:
        """Of the reduced value. Windows of halves widen before they are scaled or summed."""
        if self.x.buffer.dtype.kind == "i":
            return INT32
        widens = self.scale is not None or (self.arithmetic.channel == "sum" and bool(self.channels))
        return FLOAT32 if widens and self.x.buffer.dtype == FLOAT16 else self.x.buffer.dtype

    @property
    def has_two_stages(self) -> bool:
        """Whether each channel's window must be finished before it joins the other channels."""
        has_channels = bool(self.channels) or self.arithmetic.packed is not None
        differs = self.arithmetic.window != self.arithmetic.channel and has_channels
        return bool(self.taps) and (differs or self.scale is not None)

    @property
    def multiplies(self) -> bool:
        return self.arithmetic.multiplies or self.scale is not None or has_multiply(self.epilogue)

    @property
    def reduced_views(self) -> tuple[View, ...]:
        return tuple(view for view in (self.x, self.w, self.scale, self.inside) if view)

    @property
    def views(self) -> tuple[View, ...]:
        return (self.target, *self.reduced_views, *self.extras)

    def with_views(self, views: Sequence[View]) -> "Nest":
        target, x, w, *rest = views
        scale = rest.pop(0) if self.scale else None
        inside = rest.pop(0) if self.inside else None
        return replace(self, target=target, x=x, w=w, scale=scale, inside=inside, extras=tuple(rest))

    def rewrite(self, rewrite: Rewrite) -> "Nest":
        """Change every view alike. Axes that this adds or removes must be parallel ones."""
        nest = self.with_views([rewrite(view) for view in self.views])
        return replace(nest, parallel_axes=self.parallel_axes + nest.x.rank - self.x.rank)

    def simplified(self) -> "Nest":
        """The same work in the fewest loops."""
        reduced = self.parallel_axes + self.channel_axes
        taps_done = coalesce(self.views, reduced)
        views = coalesce(taps_done, self.parallel_axes, reduced)
        nest = replace(
            self.with_views(views), channel_axes=self.channel_axes + views[0].rank - taps_done[0].rank
        )
        # A vector axis of length one stays, or an axis with other strides would take its place.
        stop = self.parallel_axes if self.shape[self.vector_axis] > 1 else self.vector_axis
        merged = dict(zip(views, coalesce(views, 0, stop), strict=True))
        return nest.rewrite(merged.__getitem__)


Part = Assignment | Reduction | Nest | Stencil | Fold


@dataclass(frozen=True)
class Kernel:
    """One compiled function, called with a pointer to each buffer that it touches.

    With `reports_to`, it also reports the `Special` values that it read, as those of that operand.
    """

    parts: tuple[Part, ...]
    reports_to: str | None = None
    reports_status: bool = False  # if so, it writes one int32, and anything but 0 ends the run as its status
    refuses_nan: bool = False  # if so, a NaN among the values that it reports ends the run with an error
    slice_number: int | None = None  # in a layer whose slices are independent of each other
    tasks: int = 1  # how finely threads may share its loops, as a power of two

    @property
    def buffers(self) -> dict[Buffer, int]:
        """The buffers in order of first use, each with the element that its pointer points to."""
        origins: dict[Buffer, int] = {}
        for part in self.parts:
            for view in part.views:
                origins.setdefault(view.buffer, view.offset)
        return origins

    @property
    def multiplies(self) -> bool:
        return any(part.multiplies for part in self.parts)

    def on_parameters(self) -> "Kernel":
        """As its function sees it: numbered buffers, and offsets from its pointers."""
        origins = self.buffers
        parameters = {buffer: Buffer(n, Storage.ARENA, buffer.dtype) for n, buffer in enumerate(origins)}

        def relative(view: View) -> View:
            return View(parameters[view.buffer], view.shape, view.strides, view.offset - origins[view.buffer])

        parts = tuple(part.with_views(list(map(relative, part.views))) for part in self.parts)
        return Kernel(parts, self.reports_to and "any", tasks=self.tasks)


@dataclass(frozen=True)
class Guard:
    """Runs `careful` if x + w may be NaN, else `fast`.

    `x` and `w` hold what is known at compile time; earlier kernels of the layer report the rest. If `fast`
    itself reports, it runs first in any case, and `careful` may then overwrite its result.
    """

    x: Special
    w: Special
    fast: Kernel
    careful: Kernel


Step = Kernel | Guard


def usual_kernel(step: Step) -> Kernel:
    return step.fast if isinstance(step, Guard) else step


def with_fields(step: Step, **fields: Any) -> Step:
    """Change each of the step's kernels alike."""
    if isinstance(step, Guard):
        return replace(step, fast=replace(step.fast, **fields), careful=replace(step.careful, **fields))
    return replace(step, **fields)


def kernels_of(steps: Sequence[Step]) -> Iterator[Kernel]:
    for step in steps:
        yield from (step.fast, step.careful) if isinstance(step, Guard) else (step,)


@dataclass(frozen=True)
class Layer:
    """The steps of one operation of the graph."""

    steps: tuple[Step, ...]
    schedule: str | None = None
    side_by_side: bool = False  # whether threads may each run slices of their own
    panel_width: int | None = None  # if its weights are packed in panels

    @property
    def before_slices(self) -> list[Step]:
        return [step for step in self.steps if usual_kernel(step).slice_number is None]

    @property
    def slices(self) -> list[list[Step]]:
        groups = groupby(self.steps, lambda step: usual_kernel(step).slice_number)
        return [list(steps) for number, steps in groups if number is not None]


@dataclass(frozen=True)
class Program:
    """`layers` matches the graph's operations. `closing` copies any outputs that no operation wrote.

    `block` does the same for several samples at once, on the same tensors, constants and arena.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    layers: tuple[Layer, ...]
    closing: Layer
    block: "Program | None" = None

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        return (*self.layers, self.closing, *(self.block.all_layers if self.block else ()))

    @property
    def steps(self) -> list[Step]:
        return [step for layer in self.all_layers for step in layer.steps]

    def with_layers(self, change: Callable[[Layer], Layer]) -> "Program":
        """Change `all_layers`, in their order."""
        layers, closing = tuple(map(change, self.layers)), change(self.closing)
        return replace(
            self, layers=layers, closing=closing, block=self.block and self.block.with_layers(change)
        )
