"""Ordinary, transposed and tropical convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tropc.frontend.node import FLOATS, Attribute, Node, operator, tropical_operator
from tropc.frontend.operators import read_attributes
from tropc.frontend.translate.formulas import X, Y, add
from tropc.frontend.translate.windows import (
    WINDOW_ATTRIBUTES,
    Window,
    read_windows,
    share_padding,
    sizes,
    stated_pads,
)
from tropc.ir.operations import LINEAR, Arithmetic, Convolution, Value

_LIMITS = "1 to 3 spatial axes"


def _require_shape(node: Node, value: Value | None, shape: Sequence[int]) -> None:
    if value and value.shape != tuple(shape):
        node.refuse(f"input {value.name!r} has shape {list(value.shape)}, but the weights need {list(shape)}")


def _operands(node: Node, *, transposed: bool = False) -> tuple[Value, Value, Value | None]:
    """The input, the weights and the bias, checked against each other."""
    x, w, bias, groups = node.tensor(0), node.tensor(1), node.optional(2), node.attribute("group", 1)
    if not 3 <= len(x.shape) <= 5 or len(w.shape) != len(x.shape):
        node.refuse(
            f"input {list(x.shape)} and weights {list(w.shape)} must both have 1, 2 or 3 spatial axes"
        )
    whole, per_group, *kernel = w.shape
    if groups < 1 or whole % groups:
        node.refuse(f"attribute 'group' is {groups}, which does not divide the weights' {whole} channels")
    channels, outputs = (whole, per_group * groups) if transposed else (per_group * groups, whole)
    if x.shape[1] != channels:
        node.refuse(f"the input has {x.shape[1]} channels, but the weights take {channels}")
    if node.attribute("kernel_shape", kernel) != kernel:
        node.refuse(f"attribute 'kernel_shape' disagrees with the weights' {kernel}")
    if not w.size:
        node.refuse(f"the weights {list(w.shape)} are empty")
    _require_shape(node, bias, [outputs])
    return x, w, bias


def _convolve(
    node: Node,
    x: Value,
    w: Value,
    bias: Value | None,
    windows: Sequence[Window],
    arithmetic: Arithmetic = LINEAR,
    pad_value: float | None = 0.0,
    scale: Value | None = None,
) -> Value:
    node.check_size([*x.shape[:2], *(window.padded for window in windows)], "the padded input")
    y = node.emit(
        Convolution,
        [x.shape[0], w.shape[0], *(window.positions for window in windows)],
        arithmetic=arithmetic,
        x=x,
        w=w,
        strides=tuple(window.stride for window in windows),
        dilations=tuple(window.dilation for window in windows),
        pads=tuple(window.pads for window in windows),
        groups=node.attribute("group", 1),
        pad_value=pad_value,
        scale=scale,
    )
    if bias is None:
        return y
    return node.elementwise(add(X, Y), y, node.reshape(bias, [w.shape[0], *[1] * len(windows)]))


@operator("Conv", limits=_LIMITS, types=FLOATS, attributes=WINDOW_ATTRIBUTES, group=Attribute.INT)
def conv(node: Node) -> Value:
    x, w, bias = _operands(node)
    return _convolve(node, x, w, bias, read_windows(node, x.shape[2:], w.shape[2:]))


@tropical_operator("TropicalConv", limits=_LIMITS)
def tropical_conv(node: Node) -> Value:
    settings = read_attributes(node.proto)
    arithmetic = Arithmetic("add", settings["window"], settings["channel"], masks=True)
    (x, w, bias), scale = _operands(node), node.optional(3)
    _require_shape(node, scale, w.shape[:2])
    windows = read_windows(node, x.shape[2:], w.shape[2:])
    return _convolve(node, x, w, bias, windows, arithmetic, settings.get("pad_value"), scale)


@dataclass(frozen=True)
class _Phases:
    """One axis of a transposed convolution, as `stride` ordinary ones whose results interleave.

    Input i and tap k meet at output i * stride + k * dilation. So the outputs of one phase, which are those
    with the same remainder by the stride, use only some of the taps, and slide them one input at a time.
    """

    window: Window
    taps: np.ndarray  # [phase, tap of the window]: the original tap, or one past the last for a zero weight
    kept: range  # the outputs that remain after cropping


def _phases(node: Node, original: Window, crop: int, length: int) -> _Phases:
    stride = original.stride
    node.check_size([stride, original.span // stride + 1], "the strided kernel")
    lags, phases = np.divmod(np.arange(original.size) * original.dilation, stride)
    longest, dilation = int(lags[-1]), math.gcd(*lags.tolist()) or 1
    taps = np.full((stride, longest // dilation + 1), original.size)
    taps[phases, (longest - lags) // dilation] = np.arange(original.size)
    before = max(0, longest - crop // stride)
    after = max(
        0, (crop + length - 1) // stride + 1 - original.extent, longest + 1 - before - original.extent
    )
    start = crop - (longest - before) * stride
    window = Window(original.extent, taps.shape[1], 1, dilation, (before, after))
    return _Phases(window, taps, range(start, start + length))


def _read_phases(node: Node, extents: Sequence[int], kernel: Sequence[int]) -> list[_Phases]:
    rank = len(extents)
    strides, dilations = sizes(node, "strides", rank, 1), sizes(node, "dilations", rank, 1)
    pads, extra = stated_pads(node, rank), sizes(node, "output_padding", rank, 0)
    lengths = sizes(node, "output_shape", rank, 1) if node.attribute("output_shape") else None
    axes = []
    for axis, window in enumerate(map(Window, extents, kernel, strides, dilations)):
        whole = (window.extent - 1) * window.stride + window.span + extra[axis]
        if pads is not None and lengths is None:
            crop, length = pads[axis][0], whole - sum(pads[axis])
        else:
            length = window.extent * window.stride if lengths is None else lengths[axis]
            crop, _ = share_padding(node, whole - length)
        if length < 1:
            node.refuse(f"its pads leave nothing of the {whole} outputs along axis {axis + 2}")
        axes.append(_phases(node, window, crop, length))
    return axes


def _phase_weights(node: Node, w: Value, axes: Sequence[_Phases]) -> Value:
    """From [groups*C, O, *kernel] to [groups*O*phases, C, *taps]."""
    groups, rank = node.attribute("group"), len(axes)
    zeros = tuple((0, int(axis.taps.size > size)) for axis, size in zip(axes, w.shape[2:], strict=True))
    if any(map(any, zeros)):
        w = node.pad(w, ((0, 0), (0, 0), *zeros))
    for index in reversed(range(rank)):
        w = node.gather(w, node.array(axes[index].taps, np.int64), 2 + index)
    channels = w.shape[0] // groups
    w = node.reshape(w, [groups, channels, *w.shape[1:]])
    w = node.transpose(w, [0, 2, *range(3, 3 + 2 * rank, 2), 1, *range(4, 4 + 2 * rank, 2)])
    return node.reshape(w, [math.prod(w.shape[: 2 + rank]), *w.shape[2 + rank :]])


@operator(
    "ConvTranspose",
    limits=_LIMITS,
    types=FLOATS,
    attributes=WINDOW_ATTRIBUTES,
    group=Attribute.INT,
    output_padding=Attribute.INTS,
    output_shape=Attribute.INTS,
)
def conv_transpose(node: Node) -> Value:
    x, w, bias = _operands(node, transposed=True)
    axes = _read_phases(node, x.shape[2:], w.shape[2:])
    rank, strides = len(axes), [len(axis.taps) for axis in axes]
    leading = [x.shape[0], w.shape[1] * node.attribute("group")]
    if bias:
        bias = node.restride(bias, [bias.size, math.prod(strides)], [0], [(0, 1), (0, 0)])
    y = _convolve(node, x, _phase_weights(node, w, axes), bias, [axis.window for axis in axes])
    positions = y.shape[2:]
    interleaved = [0, 1, *(axis for index in range(2, 2 + rank) for axis in (index + rank, index))]
    y = node.transpose(node.reshape(y, [*leading, *strides, *positions]), interleaved)
    y = node.reshape(
        y, [*leading, *(count * stride for count, stride in zip(positions, strides, strict=True))]
    )
    return node.slice(y, {index: axis.kept for index, axis in enumerate(axes, 2)})
