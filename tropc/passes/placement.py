"""Where each value of the graph lives, and where its producer had best put it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from tropc.ir.operations import (
    FLOAT32,
    Concat,
    Contraction,
    Convolution,
    Operation,
    Pad,
    Pads,
    Reshape,
    Transpose,
    Value,
)
from tropc.ir.view import Storage, View
from tropc.passes.staging import interior, padded_shape

# Rows this many bytes apart, or a multiple, compete for the same few cache sets.
_ALIASING_PITCH = 1024
_CACHE_LINE = 64


def border_of(operation: Operation) -> Pads | None:
    """The padding that an operation puts around its input `x`, on every axis."""
    if isinstance(operation, Convolution | Pad) and any(map(any, operation.pads)):
        return ((0, 0),) * (len(operation.x.shape) - len(operation.pads)) + operation.pads
    return None


def allocate_activation(
    shape: Sequence[int], order: Sequence[int], storage: Storage = Storage.ARENA, dtype: np.dtype = FLOAT32
) -> View:
    """A buffer for `shape`. Channels-last rows get a cache line of slack where they would alias."""
    pitched = list(shape)
    if order and order[-1] != len(shape) - 1 and shape[order[-1]] * 4 % _ALIASING_PITCH == 0:
        pitched[order[-1]] += _CACHE_LINE // 4
    return replace(View.allocate(pitched, storage, order, dtype), shape=tuple(shape))


def places_of_parts(operation: Concat, whole: View) -> list[View]:
    extents = [part.shape[operation.axis] for part in operation.parts]
    return [
        whole.narrow(operation.axis, end - n, n) for n, end in zip(extents, accumulate(extents), strict=True)
    ]


def _needs_row_major(reshape: Reshape) -> bool:
    """Whether it would have to copy a channels-last input."""
    rank = len(reshape.x.shape)
    return rank > 2 and not View.allocate(reshape.x.shape, Storage.ARENA, [0, *range(2, rank), 1]).reshape(
        reshape.output.shape
    )


class Placement:
    """Three wishes each save a copy. A value that ends as a model output has a *home* in the caller's buffer;
    one that its reader pads is computed inside a *frame* with room for the border; and one that is flattened
    is written in row-major order."""

    def __init__(
        self, views: dict[Value, View], homes: dict[Value, View], operations: Sequence[Operation] = ()
    ) -> None:
        self._views, self._homes = views, homes
        self._padders: dict[Value, Convolution | Pad] = {}
        self._row_major: set[Value] = set()
        self._frames: dict[View, tuple[Operation, View]] = {}
        for operation in reversed(operations):
            self._note_wishes(operation)

    def _note_wishes(self, operation: Operation) -> None:
        home = self._homes.get(operation.output)
        if isinstance(operation, Convolution | Pad) and border_of(operation):
            self._padders[operation.x] = operation
        elif home and isinstance(operation, Transpose):
            self._homes.setdefault(operation.x, home.permute(np.argsort(operation.order).tolist()))
        elif home and isinstance(operation, Reshape) and (source := home.reshape(operation.x.shape)):
            self._homes.setdefault(operation.x, source)
        elif isinstance(operation, Reshape) and _needs_row_major(operation):
            self._row_major.add(operation.x)
        elif home and isinstance(operation, Concat):
            for part, place in zip(operation.parts, places_of_parts(operation, home), strict=True):
                self._homes.setdefault(part, place)

    def __getitem__(self, value: Value) -> View:
        if value not in self._views and value.data is not None:
            self._views[value] = View.of(value.data)
        return self._views[value]

    def __setitem__(self, value: Value, view: View) -> None:
        self._views[value] = view

    def extras(self, operation: Contraction) -> list[View]:
        return [self[value].broadcast(operation.output.shape) for value in operation.extras]

    def home(self, value: Value) -> View | None:
        return self._homes.get(value)

    def has_wish(self, value: Value) -> bool:
        return value in self._homes or value in self._padders or value in self._row_major

    def destination(self, value: Value, order: Sequence[int]) -> View:
        """Where to write `value`: its home, or else a new buffer with its axes in `order`."""
        if value in self._homes:
            return self._homes[value]
        padder = self._padders.get(value)
        if padder is None or (border := border_of(padder)) is None:
            order = range(len(value.shape)) if value in self._row_major else order
            return allocate_activation(value.shape, order, dtype=value.dtype)
        frame = allocate_activation(padded_shape(value.shape, border), order, dtype=value.dtype)
        view = interior(frame, border)
        self._frames[view] = padder, frame
        return view

    def frame(self, operation: Convolution | Pad) -> View | None:
        """The frame around the operation's input, if it was made for this operation."""
        padder, frame = self._frames.get(self[operation.x], (None, None))
        return frame if padder is operation else None
