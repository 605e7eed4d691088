"""Operators that rearrange or repeat all of their input."""

import math

import numpy as np

from tropc.frontend.node import Attribute, Node, operator
from tropc.ir.operations import Value


@operator("Identity")
def identity(node: Node) -> Value:
    return node.tensor(0)


@operator(
    "Dropout",
    limits="not in training mode",
    constants=("training_mode",),
    ratio=Attribute.FLOAT,
    seed=Attribute.INT,
)
def dropout(node: Node) -> list[Value]:
    if any(node.constant("training_mode", [False])):
        node.refuse("it is in training mode; export the model after calling eval()")
    x = node.tensor(0)
    mask_type = np.dtype(bool) if node.opset >= 10 else x.dtype
    return [x, node.full(x.shape, 1, mask_type)] if node.has_output(1) else [x]


@operator("Flatten", axis=Attribute.INT)
def flatten(node: Node) -> Value:
    x, axis = node.tensor(0), node.attribute("axis")
    if abs(axis) > len(x.shape):
        node.refuse(f"attribute 'axis' is {axis}, but the input has rank {len(x.shape)}")
    return node.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@operator("Reshape", constants=("shape",), allowzero=Attribute.INT)
def reshape(node: Node) -> Value:
    x, asked = node.tensor(0), node.constant("shape")
    copies_zeros = not node.attribute("allowzero")
    shape = [x.shape[i] if n == 0 and copies_zeros and i < len(x.shape) else n for i, n in enumerate(asked)]
    if shape.count(-1) == 1 and 0 not in shape:
        shape[shape.index(-1)] = x.size // -math.prod(shape)
    if math.prod(shape) != x.size or min(shape, default=0) < 0:
        node.refuse(f"cannot reshape {list(x.shape)} to {asked}")
    return node.reshape(x, shape)


@operator("Squeeze", constants=("axes",), axes=Attribute.INTS)
def squeeze(node: Node) -> Value:
    x = node.tensor(0)
    units = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    axes = node.axes(node.constant("axes", units), len(x.shape))
    if not set(axes) <= set(units):
        node.refuse(f"axes {axes} of {list(x.shape)} do not all have length 1")
    return node.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


@operator("Unsqueeze", constants=("axes",), axes=Attribute.INTS)
def unsqueeze(node: Node) -> Value:
    x, axes = node.tensor(0), node.constant("axes")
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


@operator("Expand", constants=("shape",))
def expand(node: Node) -> Value:
    """Even when nothing grows, this and Tile emit their view: at another batch size, something might."""
    x = node.tensor(0)
    return node.expand(x, node.broadcast(x.shape, node.constant("shape")))


@operator("Tile", constants=("repeats",))
def tile(node: Node) -> Value:
    x, repeats = node.tensor(0), node.constant("repeats")
    if len(repeats) != len(x.shape) or min(repeats, default=0) < 0:
        node.refuse(f"repeats are {repeats}, but need {len(x.shape)} values, none negative")
    pairs = list(zip(repeats, x.shape, strict=True))
    steps = [(axis, step) for axis in range(len(pairs)) for step in (0, 1)]
    copies = node.restride(x, [extent for pair in pairs for extent in pair], [0] * len(pairs), steps)
    return node.reshape(copies, list(map(math.prod, pairs)))


@operator("DepthToSpace", "SpaceToDepth", blocksize=Attribute.INT, mode=Attribute.STRING)
def shuffle_blocks(node: Node) -> Value:
    x, block = node.tensor(0), node.positive("blocksize")
    to_space = node.kind == "DepthToSpace"
    divisors = (1, block * block, 1, 1) if to_space else (1, 1, block, block)
    if len(x.shape) != 4 or np.remainder(x.shape, divisors).any():
        node.refuse(f"shape {list(x.shape)} does not divide into blocks of {block} by {block}")
    n, c, h, w = (extent // divisor for extent, divisor in zip(x.shape, divisors, strict=True))
    extents = {"n": n, "c": c, "h": h, "w": w, "i": block, "j": block}
    deep = "nijchw" if node.choice("mode", ("DCR", "CRD"), "DCR") == "DCR" else "ncijhw"
    source, target = (deep, "nchiwj") if to_space else ("nchiwj", deep)
    blocks = node.transpose(node.reshape(x, [extents[a] for a in source]), [source.index(a) for a in target])
    return node.reshape(blocks, [n, c, h * block, w * block] if to_space else [n, c * block * block, h, w])
