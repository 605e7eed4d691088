"""Pooling: a reduction over a view of the windows."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tropc.frontend.node import FLOATS, INDEX_BYTES, Attribute, Node, operator
from tropc.frontend.translate.formulas import X, Y, add, convert, divide
from tropc.frontend.translate.reductions import mean, norm, position_of
from tropc.frontend.translate.windows import WINDOW_ATTRIBUTES, Window, read_windows, sizes, slide
from tropc.ir.operations import Value, identity_of

_ATTRIBUTES = {**WINDOW_ATTRIBUTES, "ceil_mode": Attribute.INT}
_STEPS_PER_COUNT = 16


def _windows(node: Node) -> list[Window]:
    extents = node.tensor(0, least_rank=3).shape[2:]
    return read_windows(node, extents, sizes(node, "kernel_shape", len(extents), 1), crops=True)


def _last_axes(x: Value, count: int) -> range:
    return range(len(x.shape) - count, len(x.shape))


def _indices(node: Node, windows: Sequence[Window], taps: Value, largest: Value) -> Value:
    """Where each maximum lies in the flattened input."""
    batch, channels, *extents = node.tensor(0).shape
    area, units = math.prod(extents), [1] * len(extents)
    node.check_size(node.tensor(0).shape, "the input")
    node.spend(memory=INDEX_BYTES * (area + batch * channels))
    # Padding gets the highest position, so that it never wins a tie.
    positions = slide(node, node.array(np.arange(area).reshape(extents), np.int32), windows, area - 1, 0)
    extreme = node.reshape(largest, [*largest.shape, *units])
    found = position_of(node, taps, extreme, positions, _last_axes(taps, len(windows)))
    within = node.reshape(found, largest.shape)
    if node.choice("storage_order", (0, 1)):
        column_major = np.arange(area).reshape(extents, order="F").ravel()
        within = node.gather(node.array(column_major, np.int32), within, 0)
    planes = node.array(area * np.arange(batch * channels).reshape(batch, channels, *units), np.int64)
    return node.elementwise(add(convert(X, "int64"), Y), within, planes)


@operator("MaxPool", attributes=_ATTRIBUTES, storage_order=Attribute.INT)
def max_pool(node: Node) -> list[Value]:
    x, windows = node.tensor(0), _windows(node)
    taps = slide(node, x, windows, identity_of("max", x.dtype))
    largest = node.reduce(taps, "max", _last_axes(taps, len(windows)))
    return [largest, _indices(node, windows, taps, largest)] if node.has_output(1) else [largest]


def _tap_counts(window: Window, with_pads: bool) -> np.ndarray:
    """How many taps count at each position, or one number if all agree. Those past the pads never do."""
    low, high = (0, window.padded) if with_pads else (window.pads[0], window.pads[0] + window.extent)
    starts = np.arange(window.positions) * window.stride
    first, stop = (np.clip(-((starts - edge) // window.dilation), 0, window.size) for edge in (low, high))
    counts = stop - first
    return (counts[:1] if np.ptp(counts) == 0 else counts).astype(np.float32)


@operator(
    "AveragePool",
    types=FLOATS,
    limits="with `count_include_pad`, a dilated window may not reach past the pads",
    attributes=_ATTRIBUTES,
    count_include_pad=Attribute.INT,
)
def average_pool(node: Node) -> Value:
    windows, with_pads = _windows(node), node.attribute("count_include_pad")
    # ONNX's reference counts the taps past the pads, and onnxruntime does not. PyTorch's models settle it
    # for onnxruntime, but they have no dilation.
    if with_pads and any(w.dilation > 1 and w.reached_pads[1] > w.pads[1] for w in windows):
        node.refuse(
            "runtimes disagree on 'count_include_pad' with 'ceil_mode' and 'dilations'; "
            "use 'pads' instead of 'ceil_mode'"
        )
    taps = slide(node, node.tensor(0), windows, 0.0)
    total = node.reduce(taps, "sum", _last_axes(taps, len(windows)))
    positions = sum(window.positions for window in windows)
    node.spend(steps=_STEPS_PER_COUNT * positions, scratch=4 * INDEX_BYTES * positions)
    counts = [_tap_counts(window, with_pads) for window in windows]
    node.spend(memory=total.dtype.itemsize * math.prod(map(len, counts)))
    return node.elementwise(divide(X, Y), total, node.array(reduce(np.multiply.outer, counts)))


@operator("LpPool", types=FLOATS, attributes=_ATTRIBUTES, p=Attribute.INT)
def lp_pool(node: Node) -> Value:
    windows = _windows(node)
    taps = slide(node, node.tensor(0), windows, 0.0)
    return norm(node, taps, _last_axes(taps, len(windows)), keep_axes=False)


@operator("GlobalMaxPool", "GlobalAveragePool", types=FLOATS)
@operator("GlobalLpPool", types=FLOATS, p=Attribute.INT)
def global_pool(node: Node) -> Value:
    x = node.tensor(0, least_rank=2)
    axes = range(2, len(x.shape))
    if node.kind == "GlobalMaxPool":
        return node.reduce(x, "max", axes, keep_axes=True)
    return mean(node, x, axes) if node.kind == "GlobalAveragePool" else norm(node, x, axes, keep_axes=True)
