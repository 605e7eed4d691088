"""Reductions, and the positions of extremes."""

import math
from collections.abc import Sequence

from tropc.frontend.node import FLOATS, Attribute, Node, operator
from tropc.frontend.translate.formulas import (
    X,
    Y,
    Z,
    absolute,
    add,
    convert,
    divide,
    either,
    equal,
    exp,
    is_nan,
    less,
    log,
    multiply,
    power,
    sqrt,
    subtract,
    where,
)
from tropc.ir.expression import Expression
from tropc.ir.operations import Reducer, Value

_ATTRIBUTES = {"axes": Attribute.INTS, "keepdims": Attribute.INT, "noop_with_empty_axes": Attribute.INT}
_PLAIN: dict[str, Reducer] = {"ReduceMax": "max", "ReduceMin": "min", "ReduceProd": "product"}
_Sums = dict[str, tuple[Expression, Expression]]  # what each does to the terms, and then to their sum
_SUMS: _Sums = {"ReduceSum": (X, X), "ReduceL1": (absolute(X), X), "ReduceSumSquare": (multiply(X, X), X)}
_FLOAT_SUMS: _Sums = {"ReduceL2": (multiply(X, X), sqrt(X)), "ReduceLogSum": (X, log(X))}


def summed(
    node: Node,
    x: Value,
    axes: Sequence[int],
    term: Expression = X,
    finish: Expression = X,
    *,
    keep_axes: bool,
) -> Value:
    """finish(sum(term(x)))."""
    total = node.reduce(x if term == X else node.elementwise(term, x), "sum", axes, keep_axes=keep_axes)
    return total if finish == X else node.elementwise(finish, total)


def mean(node: Node, x: Value, axes: Sequence[int], term: Expression = X, *, keep_axes: bool = True) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)
    return summed(node, x, axes, term, X if count == 1 else divide(X, count), keep_axes=keep_axes)


def norm(node: Node, x: Value, axes: Sequence[int], *, keep_axes: bool) -> Value:
    """The p-norm, for the node's attribute 'p'."""
    p = node.positive("p")
    return summed(node, x, axes, power(absolute(X) if p % 2 else X, p), power(X, 1 / p), keep_axes=keep_axes)


def position_of(
    node: Node, x: Value, extreme: Value, positions: Value, axes: Sequence[int], *, last: bool = False
) -> Value:
    """The least or greatest of `positions` at which `x` is `extreme`. As in NumPy, NaN is the most extreme.

    The reduced axes are kept.
    """
    found = either(equal(X, Y), is_nan(X)) if x.dtype.kind == "f" else equal(X, Y)
    candidates = node.elementwise(where(found, Z, -1 if last else 2**31 - 1), x, extreme, positions)
    return node.reduce(candidates, "max" if last else "min", axes, keep_axes=True)


def _axes(node: Node) -> list[int]:
    rank = len(node.tensor(0).shape)
    axes = node.axes(node.constant("axes", []), rank)
    return axes if axes or node.attribute("noop_with_empty_axes") else list(range(rank))


def _drop_unless_kept(node: Node, x: Value, axes: Sequence[int]) -> Value:
    if node.attribute("keepdims"):
        return x
    return node.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


@operator(*_PLAIN, constants=("axes",), attributes=_ATTRIBUTES)
def plain(node: Node) -> Value:
    x, reducer, keep_axes = node.tensor(0), _PLAIN[node.kind], node.attribute("keepdims")
    if x.dtype != bool:
        return node.reduce(x, reducer, _axes(node), keep_axes=keep_axes)
    bytes_ = node.reduce(node.elementwise(convert(X, "uint8"), x), reducer, _axes(node), keep_axes=keep_axes)
    return node.elementwise(convert(X, "bool"), bytes_)


@operator(*_SUMS, constants=("axes",), attributes=_ATTRIBUTES)
@operator(*_FLOAT_SUMS, types=FLOATS, constants=("axes",), attributes=_ATTRIBUTES)
def sums(node: Node) -> Value:
    term, finish = (_SUMS | _FLOAT_SUMS)[node.kind]
    return summed(node, node.tensor(0), _axes(node), term, finish, keep_axes=node.attribute("keepdims"))


@operator("ReduceMean", constants=("axes",), attributes=_ATTRIBUTES)
def reduce_mean(node: Node) -> Value:
    return mean(node, node.tensor(0), _axes(node), keep_axes=node.attribute("keepdims"))


@operator("ReduceLogSumExp", types=FLOATS, constants=("axes",), attributes=_ATTRIBUTES)
def log_sum_exp(node: Node) -> Value:
    x, axes = node.tensor(0), _axes(node)
    largest = node.reduce(x, "max", axes, keep_axes=True)
    # Subtracting an infinite maximum from itself would give NaN.
    shift = node.elementwise(where(less(absolute(X), math.inf), X, 0.0), largest)
    total = node.reduce(node.elementwise(exp(subtract(X, Y)), x, shift), "sum", axes, keep_axes=True)
    return _drop_unless_kept(node, node.elementwise(add(log(X), Y), total, shift), axes)


@operator("ArgMax", "ArgMin", axis=Attribute.INT, keepdims=Attribute.INT, select_last_index=Attribute.INT)
def arg_extreme(node: Node) -> Value:
    x = node.tensor(0)
    axis, last = node.axis(x), bool(node.attribute("select_last_index"))
    if not x.shape[axis]:
        node.refuse(f"axis {axis} of {list(x.shape)} is empty")
    extreme = node.reduce(x, "max" if node.kind == "ArgMax" else "min", [axis], keep_axes=True)
    position = position_of(node, x, extreme, node.positions(x, axis), [axis], last=last)
    return _drop_unless_kept(node, node.elementwise(convert(X, "int64"), position), [axis])
