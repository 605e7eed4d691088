"""Operators that only rearrange data."""

import math

from tropc.frontend.node import Attribute, Node, operator
from tropc.ir.operations import Value


@operator("Identity")
def identity(node: Node) -> Value:
    return node.tensor(0)


@operator("Dropout", limits="not in training mode; no mask output", ratio=Attribute.FLOAT, seed=Attribute.INT)
def dropout(node: Node) -> Value:
    if any(node.constant(2, "training_mode", [False])):
        node.refuse("it is in training mode; export the model after calling eval()")
    return node.tensor(0)


@operator("Flatten", axis=Attribute.INT)
def flatten(node: Node) -> Value:
    x, axis = node.tensor(0), node.attribute("axis", 1)
    if abs(axis) > len(x.shape):
        node.refuse(f"attribute 'axis' is {axis}, but the input has rank {len(x.shape)}")
    return node.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@operator("Reshape", limits="constant shape", allowzero=Attribute.INT)
def reshape(node: Node) -> Value:
    x, asked = node.tensor(0), node.constant(1, "shape")
    copies_zeros = not node.attribute("allowzero")
    shape = [x.shape[i] if n == 0 and copies_zeros and i < len(x.shape) else n for i, n in enumerate(asked)]
    if shape.count(-1) == 1 and 0 not in shape:
        shape[shape.index(-1)] = x.size // -math.prod(shape)
    if math.prod(shape) != x.size:
        node.refuse(f"cannot reshape {list(x.shape)} to {asked}")
    return node.reshape(x, shape)


@operator("Squeeze", limits="constant axes", axes=Attribute.INTS)
def squeeze(node: Node) -> Value:
    x = node.tensor(0)
    units = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    axes = node.axes(node.constant(1, "axes", units), len(x.shape))
    if not set(axes) <= set(units):
        node.refuse(f"axes {axes} of {list(x.shape)} do not all have length 1")
    return node.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


@operator("Unsqueeze", limits="constant axes", axes=Attribute.INTS)
def unsqueeze(node: Node) -> Value:
    x, axes = node.tensor(0), node.constant(1, "axes")
    shape = list(x.shape)
    for axis in sorted(node.axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return node.reshape(x, shape)


@operator("Transpose", perm=Attribute.INTS)
def transpose(node: Node) -> Value:
    x = node.tensor(0)
    axes = list(range(len(x.shape)))
    order = node.attribute("perm", axes[::-1])
    if sorted(order) != axes:
        node.refuse(f"attribute 'perm' is {order}, which is no order of {len(axes)} axes")
    return node.transpose(x, order)


@operator(
    "Pad",
    limits="constant pads, none negative",
    mode=Attribute.STRING,
    pads=Attribute.INTS,
    value=Attribute.FLOAT,
)
def pad(node: Node) -> Value:
    x, amounts = node.tensor(0), node.constant(1, "pads")
    rank = len(x.shape)
    axes = node.axes(node.constant(3, "axes", range(rank)), rank)
    if len(amounts) != 2 * len(axes) or min(amounts, default=0) < 0:
        node.refuse(f"pads are {amounts}, but need {2 * len(axes)} values, none negative")
    if not any(amounts):
        return x
    by_axis = dict(zip(axes, zip(amounts, amounts[len(axes) :], strict=False), strict=True))
    pads = tuple(by_axis.get(axis, (0, 0)) for axis in range(rank))
    value = node.constant(2, "value", 0.0)
    mode = node.choice("mode", ("constant", "reflect", "edge", "wrap"), "constant")
    return node.pad(x, pads, mode, next(iter(value), 0.0) if isinstance(value, list) else value)
