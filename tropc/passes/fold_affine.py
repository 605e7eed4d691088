"""Fold a per-channel scale and shift, such as a batch norm, into the ordinary layer beside it.

Before:  y = (x * W + b) * s + t            y = (x * s + t) * W
After:   y = x * (W s) + (b s + t)          y = x * (s W) + t * W

Only where that is exact in real arithmetic: the layer's weights are constants, nothing else reads the value
in between, and a layer that follows has no padding. A tropical layer takes no factor, so none is folded
into one.
"""

from dataclasses import replace

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.expression import IDENTITY, Call, Expression, Operand, call, evaluate, has_multiply
from tropc.ir.graph import Graph
from tropc.ir.operations import (
    FLOAT32,
    LINEAR,
    Contraction,
    Convolution,
    Elementwise,
    MatMul,
    Operation,
    Reshape,
    Value,
)
from tropc.ir.powers import exact_form

Affine = tuple[np.ndarray, np.ndarray]  # scale and shift, in float64
# A large shift cancels a large mean. Folded into the next layer, it would do so only after the sums rounded.
_MAX_SHIFT = 16
_LIMITS = np.finfo(np.float32)
_LEAST_WEIGHT = _LIMITS.tiny / _LIMITS.eps  # for the largest, so that none that counts beside it is denormal


def _degree(expression: Expression, variable: int) -> float:
    """Of the polynomial in one operand; infinite if the expression is none."""
    if not isinstance(expression, Call):
        return int(expression == Operand(variable))
    degrees = [_degree(argument, variable) for argument in expression.arguments]
    if expression.function == "multiply":
        return sum(degrees)
    keeps_degree = expression.function in ("add", "subtract", "negative")
    return max(degrees) if keeps_degree or (expression.function == "divide" and not degrees[1]) else np.inf


def _as_affine(op: Operation | None) -> tuple[Value, Affine] | None:
    """The operation's one run-time operand, and what it does to it."""
    if not isinstance(op, Elementwise) or op.output.dtype != FLOAT32:
        return None
    x, *others = (value for value in op.operands if value.data is None)
    if others or x.shape != op.output.shape or _degree(op.expression, op.operands.index(x)) != 1:
        return None
    shift, at_one = (
        evaluate(op.expression, [np.float64(point) if v.data is None else v.data for v in op.operands])
        for point in (0, 1)
    )
    return (
        (x, (np.asarray(at_one - shift), np.asarray(shift))) if np.isfinite([at_one, shift]).all() else None
    )


def _is_foldable(op: Operation | None) -> bool:
    return (
        isinstance(op, Convolution | MatMul)
        and op.arithmetic == LINEAR
        and op.w.data is not None
        and op.epilogue == IDENTITY
    )


def _per_channel(factors: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray | None:
    """The factors as a vector along `axis`, if they change along no other."""
    lines = np.moveaxis(np.broadcast_to(factors, shape), axis, -1)
    first = lines[(0,) * (len(shape) - 1)]
    return first if factors.size == 1 or (lines == first).all() else None


def _rebuilt(
    layer: Contraction, x: Value, weights: np.ndarray, shift: np.ndarray, output: Value, folded: Operation
) -> list[Operation] | None:
    """None if float32 cannot hold the new constants. An infinite weight does not distribute over a shift."""
    largest = np.abs(weights).max()
    if not (largest <= _LIMITS.max and np.abs(shift).max() <= _LIMITS.max) or 0 < largest < _LEAST_WEIGHT:
        return None
    builder = Builder(layer.name, layer.kind, output.name)
    scaled = replace(
        layer, x=x, w=builder.array(weights), output=replace(layer.output), fused=(*layer.fused, folded.kind)
    )
    builder.elementwise(call("add", Operand(0), Operand(1)), scaled.output, builder.array(shift))
    return [scaled, *builder.ending_in(output)]


class _Folder:
    def __init__(self, graph: Graph, keep_powers: bool) -> None:
        self.users, self.keep_powers = graph.users(), keep_powers
        self.producers: dict[Value, Operation] = {}
        self._unfolded: set[Value] = set()  # a later scale need not walk back through these again

    def _sole_producer(self, value: Value) -> Operation | None:
        """The operation that computes `value`, unless something else reads it too."""
        return self.producers.get(value) if len(self.users[value]) <= 1 else None

    def _is_kept(self, layer: Contraction) -> bool:
        weights = layer.w.data
        return self.keep_powers and weights is not None and bool(exact_form(weights, layer.reduced_axes))

    def into_previous(self, op: Operation) -> list[Operation] | None:
        if (
            not isinstance(op, Elementwise)
            or not has_multiply(op.expression)
            or not (found := _as_affine(op))
        ):
            return None
        x, (scale, shift) = found
        self._unfolded.add(op.output)
        while x not in self._unfolded and (earlier := _as_affine(self._sole_producer(x))):
            x, (earlier_scale, earlier_shift) = earlier
            scale, shift = scale * earlier_scale, scale * earlier_shift + shift
        layer = self._sole_producer(x)
        if not isinstance(layer, Contraction) or not _is_foldable(layer) or self._is_kept(layer):
            return None
        factors = _per_channel(scale, x.shape, 1 if isinstance(layer, Convolution) else -1)
        if factors is None:
            return None
        weights = (layer.w.data.T * factors).T if isinstance(layer, Convolution) else layer.w.data * factors  # type: ignore[union-attr]
        if rebuilt := _rebuilt(layer, layer.x, weights, shift, op.output, op):
            self._unfolded.remove(op.output)
        return rebuilt

    def from_previous(self, layer: Operation) -> list[Operation] | None:
        if not isinstance(layer, Contraction) or not _is_foldable(layer) or layer.w.data is None:
            return None
        if isinstance(layer, Convolution) and (any(map(any, layer.pads)) or layer.groups > 1):
            return None
        reshape = self._sole_producer(layer.x)
        op = self._sole_producer(reshape.x) if isinstance(reshape, Reshape) else reshape
        if (
            not isinstance(op, Elementwise)
            or not has_multiply(op.expression)
            or not (found := _as_affine(op))
        ):
            return None
        if self._is_kept(layer):
            return None
        x, affine = found
        axis = 1 if isinstance(layer, Convolution) else -1
        scale, shift = (
            _per_channel(np.broadcast_to(array, x.shape).reshape(layer.x.shape), layer.x.shape, axis)
            for array in affine
        )
        if scale is None or shift is None or np.abs(shift).max() > _MAX_SHIFT:
            return None
        weights = layer.w.data.astype(float)
        if isinstance(layer, Convolution):
            spatial = (1,) * len(layer.strides)
            bias = (
                (weights * shift.reshape(-1, *spatial)).reshape(len(weights), -1).sum(1).reshape(-1, *spatial)
            )
            weights *= scale.reshape(-1, *spatial)
        else:
            weights, bias = weights * scale[:, None], shift[None] @ weights
        moves = [replace(reshape, x=x, output=replace(layer.x))] if isinstance(reshape, Reshape) else []
        rebuilt = _rebuilt(layer, moves[0].output if moves else x, weights, bias, layer.output, op)
        return rebuilt and [*moves, *rebuilt]


@np.errstate(all="ignore")
def fold_affine(graph: Graph, *, keep_powers: bool = False) -> Graph:
    """With `keep_powers`, nothing is folded into weights that are sums of a few powers of two."""
    folder = _Folder(graph, keep_powers)
    for operation in graph.operations:
        for each in folder.into_previous(operation) or folder.from_previous(operation) or [operation]:
            folder.producers[each.output] = each
    return replace(graph, operations=tuple(folder.producers.values())).pruned()
