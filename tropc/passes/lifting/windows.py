"""Fit strides, dilations and padding to the indices that filters read, and prove the fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tropc.ir.operations import REDUCER_IDENTITY, Pads, Shape
from tropc.ir.view import row_major_strides
from tropc.passes.lifting.coordinates import split_padded, split_wrapped
from tropc.passes.lifting.filters import Filters
from tropc.passes.lifting.misses import Miss, NotLifted, require
from tropc.passes.lifting.tables import check_size

MAX_SPATIAL_AXES = 3
# Crosses and diamonds leave holes in their kernel, which vector code passes faster than it could avoid them.
MAX_SLOTS_PER_TAP = 3
_PROOF_CHUNK = 1 << 20


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis of the source, reading `kept` and the padding around it."""

    kept: range
    pads: tuple[int, int]
    stride: int
    dilation: int
    positions: int
    taps: int
    position_of: np.ndarray
    tap_of: np.ndarray


@dataclass(frozen=True)
class Windows:
    """A convolution's geometry. Rows are the filters' positions, and columns their `terms`."""

    image: np.ndarray  # the source's indices, as [batch, groups * channels, *spatial]
    channels: int
    slides: list[Slide]
    wraps: bool
    sample_of: np.ndarray  # by row
    channel_of: np.ndarray  # by column
    terms: np.ndarray  # those that some group does not skip
    skipped: np.ndarray  # [group, column]
    fill: float | None = None

    @property
    def pads(self) -> Pads:
        return tuple(slide.pads for slide in self.slides)

    @property
    def kernel(self) -> Shape:
        return tuple(slide.taps for slide in self.slides)

    @property
    def positions(self) -> Shape:
        return tuple(slide.positions for slide in self.slides)

    @property
    def is_sliding(self) -> bool:
        return any(slide.taps > 1 and slide.positions > 1 for slide in self.slides)

    @property
    def slot_of(self) -> np.ndarray:
        """Where each column lies in a filter of shape [channels, *kernel]."""
        taps = (slide.tap_of for slide in self.slides)
        return np.ravel_multi_index((self.channel_of, *taps), (self.channels, *self.kernel))

    @property
    def place_of(self) -> np.ndarray:
        """Where each row lies in one output channel of its sample."""
        return np.ravel_multi_index(tuple(slide.position_of for slide in self.slides), self.positions)


def _progression(coordinates: np.ndarray) -> tuple[int, int, np.ndarray]:
    """The start, the longest step, and the number of steps to each coordinate."""
    start = int(coordinates.min())
    step = int(np.gcd.reduce(coordinates - start)) or 1
    return start, step, (coordinates - start) // step


def _slide(rows: np.ndarray, columns: np.ndarray, extent: int) -> Slide:
    (origin, stride, position_of), (offset, dilation, tap_of) = _progression(rows), _progression(columns)
    first, stop = origin + offset, int(rows.max()) + int(columns.max()) + 1
    # A remainder too short for another position needs no cropping.
    kept = range(max(first, 0), extent if extent - stop < stride else stop)
    require(kept, Miss.UNEVEN)
    pads = (max(-first, 0), max(stop - extent, 0))
    return Slide(kept, pads, stride, dilation, position_of.max() + 1, tap_of.max() + 1, position_of, tap_of)


def _varies(coordinates: np.ndarray) -> np.ndarray:
    return (coordinates != coordinates[0]).any(axis=0)


def _spatial_axes(windowed: np.ndarray, free: np.ndarray) -> list[int]:
    """The axes that windows extend along, and then those that PyTorch's axis order makes spatial."""
    axes = np.flatnonzero(windowed).tolist()
    spare = [axis for axis in np.flatnonzero(free & ~windowed).tolist() if axis >= 2]
    return sorted(axes + spare[::-1][: max(MAX_SPATIAL_AXES - len(axes), 0)])


def _fit(filters: Filters, index: np.ndarray, terms: np.ndarray, skipped: np.ndarray, wraps: bool) -> Windows:
    form = filters.form
    # One more axis, of length one, serves as the spatial axis of a layer that has none.
    shape = (*form.source.value.shape, 1)
    split: Callable[..., tuple[np.ndarray, np.ndarray]] = split_wrapped if wraps else split_padded
    coordinates, columns = split(index.reshape(-1, len(terms)), shape)
    rows = coordinates[: filters.positions]
    groups = coordinates[:: filters.positions] - rows[0]

    windowed = _varies(rows) & _varies(columns)
    if form.has_two_stages:
        _, first_terms, channel_of = np.unique(terms // form.taps, return_index=True, return_inverse=True)
        require(len(first_terms) == form.channels)
        windowed |= (columns != columns[first_terms[channel_of]]).any(axis=0)
    require(not (windowed & _varies(groups)).any(), Miss.POSITIONAL_WEIGHTS)
    free = ~(_varies(groups) | _varies(columns))
    spatial = _spatial_axes(windowed[:-1], free[:-1]) or [len(shape) - 1]
    slides = [_slide(rows[:, axis], columns[:, axis], shape[axis]) for axis in spatial]

    strides = np.array(row_major_strides(shape))
    across = np.where(np.isin(range(len(shape)), spatial), 0, strides)
    samples, sample_of = np.unique(rows @ across, return_inverse=True)
    channels, channel_of = np.unique(columns @ across, return_inverse=True)
    if form.has_two_stages:
        # The second reduction must be over exactly the channels.
        pairs = np.unique(terms // form.taps * len(channels) + channel_of)
        require(len(pairs) == len(channels) == form.channels)

    planes = np.add.outer(groups @ across, channels).ravel()
    lines = [np.array(slide.kept) * strides[axis] for axis, slide in zip(spatial, slides, strict=True)]
    check_size([len(samples), len(planes), *(len(slide.kept) + sum(slide.pads) for slide in slides)])
    image = np.asarray(sum(np.ix_(*(line.astype(np.int32) for line in (samples, planes, *lines)))))
    require(image.min() >= 0 and image.max() < math.prod(shape), Miss.UNEVEN)
    return Windows(image, len(channels), slides, wraps, sample_of, channel_of, terms, skipped)


def _fills_if_exact(windows: Windows, index: np.ndarray) -> set[int]:
    """Regenerate every index from the geometry, and compare. The result is the fills found in the padding."""
    widths = ((0, 0), (0, 0), *windows.pads)
    padded = np.pad(windows.image, widths, "wrap") if windows.wraps else np.pad(windows.image + 1, widths) - 1
    sample_stride, channel_stride, *strides = row_major_strides(padded.shape)
    starts, offsets = windows.sample_of * sample_stride, windows.channel_of * channel_stride
    for slide, stride in zip(windows.slides, strides, strict=True):
        starts = starts + slide.position_of * slide.stride * stride
        offsets = offsets + slide.tap_of * slide.dilation * stride

    fills: set[int] = set()
    chunk = max(_PROOF_CHUNK // len(offsets), 1)
    for group, skipped in enumerate(windows.skipped):
        columns = offsets[~skipped] + group * windows.channels * channel_stride
        for row in range(0, len(starts), chunk):
            found = index[group, row : row + chunk][:, ~skipped]
            regenerated = padded.ravel()[starts[row : row + chunk, None] + columns]
            require(np.array_equal(regenerated, np.maximum(found, -1)), Miss.UNEVEN)
            fills.update(np.unique(found[found < 0]).tolist())
    return fills


def _proven(filters: Filters, windows: Windows, index: np.ndarray) -> Windows:
    form, fills = filters.form, _fills_if_exact(windows, index)
    places = windows.sample_of * math.prod(windows.positions) + windows.place_of
    require(len(windows.image) * math.prod(windows.positions) == len(places), Miss.UNEVEN)
    require(np.bincount(places).max() == 1, Miss.UNEVEN)
    slots = windows.channels * math.prod(windows.kernel)
    require(slots <= MAX_SLOTS_PER_TAP * index.shape[-1] or slots <= filters.index.shape[-1], Miss.UNEVEN)
    require(np.bincount(windows.slot_of).max() == 1, Miss.REPEATED_TAPS)
    require(len(fills) <= 1, Miss.TWO_FILLS)
    require(len(windows.slides) <= MAX_SPATIAL_AXES, Miss.TOO_MANY_AXES if windows.is_sliding else None)
    return replace(windows, fill=form.sign * form.source.fills[-1 - fills.pop()]) if fills else windows


def fit_windows(filters: Filters) -> Windows:
    form, index = filters.form, filters.index
    assert form.window
    # A tap that holds the window's identity at every position is masked, and may lie anywhere.
    skipped = (index == form.index_of(REDUCER_IDENTITY[form.window])).all(axis=1)
    skipped &= form.can_skip_taps(form.window)
    terms = np.flatnonzero(~skipped.all(axis=0))
    if len(terms) < index.shape[-1]:
        index, skipped = index[..., terms], skipped[:, terms]
    try:
        return _proven(filters, _fit(filters, index, terms, skipped, wraps=False), index)
    except NotLifted as unwrapped:
        try:
            return _proven(filters, _fit(filters, index, terms, skipped, wraps=True), index)
        except NotLifted:
            raise unwrapped from None
