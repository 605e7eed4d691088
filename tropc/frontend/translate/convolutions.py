"""Ordinary and tropical convolution."""

from collections.abc import Sequence

from tropc.frontend.node import FLOATS, Attribute, Node, operator, tropical_operator
from tropc.frontend.operators import read_attributes
from tropc.frontend.translate.formulas import X, Y, add
from tropc.frontend.translate.windows import (
    WINDOW_ATTRIBUTES,
    Window,
    read_windows,
)
from tropc.ir.operations import LINEAR, Arithmetic, Convolution, Value

LIMITS = "1 to 3 spatial axes"


def _require_shape(node: Node, value: Value | None, shape: Sequence[int]) -> None:
    if value and value.shape != tuple(shape):
        node.refuse(f"input {value.name!r} has shape {list(value.shape)}, but the weights need {list(shape)}")


def read_operands(node: Node, *, transposed: bool = False) -> tuple[Value, Value, Value | None]:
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


def convolve(
    node: Node,
    x: Value,
    w: Value,
    windows: Sequence[Window],
    arithmetic: Arithmetic = LINEAR,
    pad_value: float | None = 0.0,
    scale: Value | None = None,
) -> Value:
    node.check_size([*x.shape[:2], *(window.padded for window in windows)], "the padded input")
    return node.emit(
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


def add_bias(node: Node, y: Value, bias: Value | None) -> Value:
    if bias is None:
        return y
    return node.elementwise(add(X, Y), y, node.reshape(bias, [bias.size, *[1] * (len(y.shape) - 2)]))


@operator("Conv", limits=LIMITS, types=FLOATS, attributes=WINDOW_ATTRIBUTES, group=Attribute.INT)
def conv(node: Node) -> Value:
    x, w, bias = read_operands(node)
    return add_bias(node, convolve(node, x, w, read_windows(node, x.shape[2:], w.shape[2:])), bias)


@tropical_operator("TropicalConv", limits=LIMITS)
def tropical_conv(node: Node) -> Value:
    settings = read_attributes(node.proto)
    arithmetic = Arithmetic("add", settings["window"], settings["channel"], masks=True)
    (x, w, bias), scale = read_operands(node), node.optional(3)
    _require_shape(node, scale, w.shape[:2])
    windows = read_windows(node, x.shape[2:], w.shape[2:])
    return add_bias(node, convolve(node, x, w, windows, arithmetic, settings.get("pad_value"), scale), bias)
