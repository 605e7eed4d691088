"""Normalisations, and Softmax with its relatives."""

import math
from collections.abc import Sequence

from tropc.frontend.node import FLOATS, Attribute, Node, UnsupportedError, operator
from tropc.frontend.translate.formulas import (
    X,
    Y,
    Z,
    add,
    convert,
    divide,
    equal,
    exp,
    log_one_plus,
    multiply,
    power,
    sqrt,
    subtract,
    where,
)
from tropc.frontend.translate.reductions import mean, norm, position_of, summed
from tropc.frontend.translate.validation import type_name
from tropc.frontend.translate.windows import Window, slide
from tropc.ir.operations import Value

_STASHING = {"epsilon": Attribute.FLOAT, "stash_type": Attribute.INT}


def _per_channel(node: Node, index: int, shape: Sequence[int], rank: int) -> Value:
    """An input of the given shape, lined up with the axes that follow the batch in a tensor of that rank."""
    value = node.tensor(index)
    if value.shape != tuple(shape):
        node.refuse(f"input {value.name!r} has shape {list(value.shape)}, but the data needs {list(shape)}")
    return node.reshape(value, [*shape, *[1] * (rank - 1 - len(shape))])


def _affine(node: Node, x: Value, scale: Value, shift: Value | None) -> Value:
    for parameter in filter(None, (scale, shift)):
        node.check_broadcast(parameter, x.shape)
    if shift is None:
        return node.elementwise(multiply(X, Y), x, scale)
    return node.elementwise(add(multiply(X, Y), Z), x, scale, shift)


def _inverse_deviation(node: Node, centred: Value, axes: Sequence[int]) -> Value:
    stash_type = type_name(node.attribute("stash_type", 1))
    if stash_type != "float32":
        node.refuse(f"attribute 'stash_type' asks for {stash_type}; use float32", UnsupportedError)
    variance = mean(node, centred, axes, multiply(X, X))
    return node.elementwise(divide(1.0, sqrt(add(X, node.attribute("epsilon")))), variance)


def _standardize(node: Node, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The result, the mean and the inverse deviation. Centring comes first, so a large mean does no harm."""
    centre = mean(node, x, axes)
    centred = node.elementwise(subtract(X, Y), x, centre)
    inverse = _inverse_deviation(node, centred, axes)
    return node.elementwise(multiply(X, Y), centred, inverse), centre, inverse


@operator(
    "BatchNormalization",
    types=FLOATS,
    limits="not in training mode",
    epsilon=Attribute.FLOAT,
    momentum=Attribute.FLOAT,
    spatial=Attribute.INT,
    training_mode=Attribute.INT,
)
def batch_normalization(node: Node) -> Value:
    if node.attribute("training_mode") or any(node.proto.output[1:]):
        node.refuse("it is in training mode; export the model after calling eval()")
    x = node.tensor(0, least_rank=1)
    shape = (x.shape[1:2] if node.attribute("spatial", 1) else x.shape[1:]) or (1,)
    gain, bias, centre, variance = (_per_channel(node, i, shape, len(x.shape)) for i in range(1, 5))
    scale = node.elementwise(divide(X, sqrt(add(Y, node.attribute("epsilon")))), gain, variance)
    return _affine(node, x, scale, node.elementwise(subtract(X, multiply(Y, Z)), bias, centre, scale))


@operator("InstanceNormalization", types=FLOATS, epsilon=Attribute.FLOAT)
def instance_normalization(node: Node) -> Value:
    x = node.tensor(0, least_rank=2)
    scale, shift = (_per_channel(node, i, x.shape[1:2], len(x.shape)) for i in (1, 2))
    return _affine(node, _standardize(node, x, range(2, len(x.shape)))[0], scale, shift)


@operator("GroupNormalization", types=FLOATS, attributes=_STASHING, num_groups=Attribute.INT)
def group_normalization(node: Node) -> Value:
    x, groups = node.tensor(0, least_rank=2), node.positive("num_groups")
    batch, channels, *extents = x.shape
    if channels % groups:
        node.refuse(f"attribute 'num_groups' is {groups}, which does not divide the {channels} channels")
    grouped = node.reshape(x, [batch, groups, channels // groups, *extents])
    standard = node.reshape(_standardize(node, grouped, range(2, len(grouped.shape)))[0], x.shape)
    return _affine(node, standard, *(_per_channel(node, i, [channels], len(x.shape)) for i in (1, 2)))


@operator("LayerNormalization", types=FLOATS, attributes=_STASHING, axis=Attribute.INT)
def layer_normalization(node: Node) -> list[Value]:
    x = node.tensor(0)
    standard, *statistics = _standardize(node, x, range(node.axis(x), len(x.shape)))
    return [_affine(node, standard, node.tensor(1), node.optional(2)), *statistics]


@operator("RMSNormalization", types=FLOATS, attributes=_STASHING, axis=Attribute.INT)
def rms_normalization(node: Node) -> Value:
    x = node.tensor(0)
    inverse = _inverse_deviation(node, x, range(node.axis(x), len(x.shape)))
    return _affine(node, node.elementwise(multiply(X, Y), x, inverse), node.tensor(1), None)


@operator("MeanVarianceNormalization", types=FLOATS, axes=Attribute.INTS, epsilon=Attribute.FLOAT)
def mean_variance_normalization(node: Node) -> Value:
    x = node.tensor(0)
    axes = node.axes(node.attribute("axes") or range(len(x.shape)), len(x.shape))
    centred = node.elementwise(subtract(X, Y), x, mean(node, x, axes))
    deviation = node.elementwise(
        add(sqrt(X), node.attribute("epsilon", 1e-9)), mean(node, centred, axes, multiply(X, X))
    )
    return node.elementwise(divide(X, Y), centred, deviation)


@operator("LpNormalization", types=FLOATS, axis=Attribute.INT, p=Attribute.INT)
def lp_normalization(node: Node) -> Value:
    x = node.tensor(0)
    length = norm(node, x, [node.axis(x)], keep_axes=True)
    return node.elementwise(where(equal(Y, 0.0), 0.0, divide(X, Y)), x, length)


@operator(
    "LRN", types=FLOATS, alpha=Attribute.FLOAT, beta=Attribute.FLOAT, bias=Attribute.FLOAT, size=Attribute.INT
)
def local_response_normalization(node: Node) -> Value:
    x, size = node.tensor(0, least_rank=2), node.positive("size")
    neighbours = slide(node, x, [Window(x.shape[1], size, pads=((size - 1) // 2, size // 2))], 0.0, 1)
    damping = power(
        add(multiply(X, node.attribute("alpha") / size), node.attribute("bias")), node.attribute("beta")
    )
    divisor = summed(node, neighbours, [len(x.shape)], multiply(X, X), damping, keep_axes=False)
    return node.elementwise(divide(X, Y), x, divisor)


def _softmax_axes(node: Node, x: Value) -> range:
    """Before opset 13, the axis stands for itself and all later ones together."""
    axis = node.axis(x)
    return range(axis, axis + 1 if node.opset >= 13 else len(x.shape))


@operator("Softmax", types=FLOATS, axis=Attribute.INT)
def softmax(node: Node) -> Value:
    x = node.tensor(0)
    axes = _softmax_axes(node, x)
    weights = node.elementwise(exp(subtract(X, Y)), x, node.reduce(x, "max", axes, keep_axes=True))
    return node.elementwise(divide(X, Y), weights, summed(node, weights, axes, keep_axes=True))


@operator("LogSoftmax", types=FLOATS, axis=Attribute.INT)
def log_softmax(node: Node) -> Value:
    x = node.tensor(0)
    axes = _softmax_axes(node, x)
    shifted = node.elementwise(subtract(X, Y), x, node.reduce(x, "max", axes, keep_axes=True))
    # Each maximum adds 1 to the sum. Counting those apart keeps the log-probability of a sure class from 0.
    maxima = summed(node, shifted, axes, convert(equal(X, 0.0), "float32"), keep_axes=True)
    others = summed(node, shifted, axes, where(equal(X, 0.0), 0.0, exp(X)), keep_axes=True)
    log_total = node.elementwise(log_one_plus(add(subtract(X, 1.0), Y)), maxima, others)
    return node.elementwise(subtract(X, Y), shifted, log_total)


@operator("Hardmax", types=FLOATS, axis=Attribute.INT)
def hardmax(node: Node) -> Value:
    x = node.tensor(0)
    axes = _softmax_axes(node, x)
    axis = axes.start
    rows = node.reshape(x, [*x.shape[:axis], math.prod(x.shape[axis : axes.stop]), *x.shape[axes.stop :]])
    positions = node.positions(rows, axis)
    first = position_of(node, rows, node.reduce(rows, "max", [axis], keep_axes=True), positions, [axis])
    return node.reshape(node.elementwise(convert(equal(X, Y), "float32"), positions, first), x.shape)
