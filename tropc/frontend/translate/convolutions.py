"""Ordinary and tropical convolution."""

import math
from collections.abc import Sequence

from tropc.frontend.node import Attribute, Node, check_size, describe, operator, tropical_operator
from tropc.frontend.operators import read_attributes
from tropc.ir.expression import Operand, call
from tropc.ir.operations import LINEAR, Arithmetic, Convolution, Pads, Value


def _sizes(node: Node, name: str, count: int, least: int) -> tuple[int, ...]:
    sizes = tuple(node.attribute(name, [least] * count))
    if len(sizes) != count or min(sizes) < least:
        node.refuse(f"attribute {name!r} is {list(sizes)}, but needs {count} values of at least {least}")
    return sizes


def _pads(node: Node, extents: Sequence[int], spans: Sequence[int], strides: Sequence[int]) -> Pads:
    rank = len(extents)
    pads = _sizes(node, "pads", 2 * rank, 0)
    auto_pad = node.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "NOTSET")
    if auto_pad != "NOTSET" and any(pads):
        node.refuse("attributes 'pads' and 'auto_pad' are both set; keep one")
    if auto_pad in ("NOTSET", "VALID"):
        return tuple(zip(pads[:rank], pads[rank:], strict=True))
    totals = [
        max(0, (math.ceil(extent / stride) - 1) * stride + span - extent)
        for extent, span, stride in zip(extents, spans, strides, strict=True)
    ]
    befores = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
    return tuple((before, total - before) for before, total in zip(befores, totals, strict=True))


def _require_shape(node: Node, value: Value | None, shape: Sequence[int]) -> None:
    if value and value.shape != tuple(shape):
        node.refuse(f"input {value.name!r} has shape {list(value.shape)}, but the weights need {list(shape)}")


def _convolution(node: Node, arithmetic: Arithmetic, pad_value: float | None, scale: Value | None) -> Value:
    x, w, bias = node.tensor(0), node.tensor(1), node.optional(2)
    rank, groups = len(x.shape) - 2, node.attribute("group", 1)
    if not 1 <= rank <= 3 or len(w.shape) != len(x.shape):
        node.refuse(
            f"input {list(x.shape)} and weights {list(w.shape)} must both have 1, 2 or 3 spatial axes"
        )
    (batch, channels, *extents), (outputs, per_group, *kernel) = x.shape, w.shape
    if groups < 1 or outputs % groups:
        node.refuse(f"attribute 'group' is {groups}, which does not divide the {outputs} output channels")
    if channels != per_group * groups:
        node.refuse(f"the input has {channels} channels, but the weights take {per_group * groups}")
    if node.attribute("kernel_shape", kernel) != kernel:
        node.refuse(f"attribute 'kernel_shape' disagrees with the weights' {kernel}")
    _require_shape(node, bias, [outputs])
    _require_shape(node, scale, [outputs, per_group])

    strides, dilations = _sizes(node, "strides", rank, 1), _sizes(node, "dilations", rank, 1)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    pads = _pads(node, extents, spans, strides)
    padded = [extent + sum(pad) for extent, pad in zip(extents, pads, strict=True)]
    check_size([batch, channels, *padded], f"{describe(node.proto)}: the padded input")
    positions = [
        (extent - span) // stride + 1 for extent, span, stride in zip(padded, spans, strides, strict=True)
    ]
    if min(positions) < 1:
        node.refuse(f"the window {spans} is larger than the padded input {padded}")

    y = node.emit(
        Convolution,
        [batch, outputs, *positions],
        arithmetic=arithmetic,
        x=x,
        w=w,
        strides=strides,
        dilations=dilations,
        pads=pads,
        groups=groups,
        pad_value=pad_value,
        scale=scale,
    )
    if bias is None:
        return y
    per_channel = node.reshape(bias, [outputs, *[1] * rank])
    return node.elementwise(call("add", Operand(0), Operand(1)), y, per_channel)


@operator(
    "Conv",
    limits="1 to 3 spatial axes",
    auto_pad=Attribute.STRING,
    dilations=Attribute.INTS,
    group=Attribute.INT,
    kernel_shape=Attribute.INTS,
    pads=Attribute.INTS,
    strides=Attribute.INTS,
)
def conv(node: Node) -> Value:
    return _convolution(node, LINEAR, pad_value=0.0, scale=None)


@tropical_operator("TropicalConv", limits="1 to 3 spatial axes")
def tropical_conv(node: Node) -> Value:
    settings = read_attributes(node.proto)
    arithmetic = Arithmetic("add", settings["window"], settings["channel"], masks=True)
    return _convolution(node, arithmetic, settings.get("pad_value"), node.optional(3))
