"""Find the tropical layers whose floats can be compared as the integers that their bits spell.

Before:  y = epilogue(max of x + w), by float comparisons
After:   the same, by integer ones, for which many cores have more pipes

As signed integers, the floats from +0 up keep their order, and stay above all others. So an integer max is
right wherever the true one is not negative, and is negative otherwise. That is enough in three cases:

- a max/max layer whose epilogue gives every negative total the same result, as a ReLU does;
- a layer whose input is never negative, and each of whose max windows has a weight that is not;
- a layer whose input and weights are never negative, whatever its reductions.

It concerns fast kernels alone, where no sum is NaN.
"""

import math
from dataclasses import replace

import numpy as np

from tropc.ir.expression import Expression, Literal, Operand, evaluate
from tropc.ir.graph import Graph
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import (
    FLOAT32,
    Concat,
    Contraction,
    Convolution,
    Elementwise,
    Move,
    Operation,
    Pad,
    Reduce,
    Value,
)
from tropc.ir.program import Nest

Bound = np.ndarray | np.float32  # one for each element, or for all
_UNBOUNDED = np.float32(np.inf)
_SHORTEST_TO_SETTLE = 96  # terms of one total


def _bound(expression: Expression, operands: list[Bound], sign: int) -> Bound:
    """A value that the result cannot pass in that direction, given such values for the operands."""
    match expression:
        case Operand():
            return operands[expression.index]
        case Literal():
            return np.float32(expression.value)
    if expression.function == "absolute" and sign < 0:
        return np.float32(0)
    if expression.function not in ("add", "maximum", "minimum"):
        return sign * _UNBOUNDED
    bounds = [_bound(argument, operands, sign) for argument in expression.arguments]
    return evaluate(replace(expression, arguments=(Operand(0), Operand(1))), bounds)


def _ignores_negative_totals(expression: Expression, highest: list[Bound]) -> bool:
    """Whether every use of $0 lies under a max that it cannot win while it is negative."""
    if isinstance(expression, Operand | Literal):
        return expression != Operand(0)
    if expression.function == "maximum":
        for floor, other in (expression.arguments, expression.arguments[::-1]):
            if isinstance(floor, Literal) and _is_total_plus_constants(other, highest):
                return bool(np.all(_bound(other, highest, 1) <= np.float32(floor.value)))
    return all(_ignores_negative_totals(argument, highest) for argument in expression.arguments)


def _is_total_plus_constants(expression: Expression, highest: list[Bound]) -> bool:
    """Finite ones, which make NaN of no total."""
    if isinstance(expression, Operand | Literal):
        return bool(np.isfinite(_bound(expression, highest, 1)).all())
    return expression.function == "add" and all(
        _is_total_plus_constants(a, highest) for a in expression.arguments
    )


def _always_counted(op: Convolution) -> np.ndarray:
    """For each tap, whether no window has it on skipped padding."""
    inside = np.ones((), bool)
    for axis, (before, _) in enumerate(op.pads):
        first = np.arange(op.w.shape[2 + axis]) * op.dilations[axis] - before
        last = first + (op.output.shape[2 + axis] - 1) * op.strides[axis]
        inside = np.logical_and.outer(inside, (first >= 0) & (last < op.x.shape[2 + axis]))
    return inside | (op.pad_value is not None)


class _Signs:
    """Knows the values that are never below zero, though they may be -0 or NaN."""

    def __init__(self) -> None:
        self._non_negative: set[Value] = set()

    def lowest(self, value: Value) -> Bound:
        if value.data is not None:
            return value.data
        return np.float32(0) if value in self._non_negative else -_UNBOUNDED

    def has(self, value: Value) -> bool:
        return bool(np.all(self.lowest(value) >= 0))

    def note(self, op: Operation) -> None:
        if any(value.dtype != FLOAT32 for value in (op.output, *op.inputs)):
            return
        lowest: Bound = -_UNBOUNDED
        match op:
            case Elementwise():
                lowest = _bound(op.expression, list(map(self.lowest, op.operands)), -1)
            case Reduce():
                least = np.min(_bound(op.expression, list(map(self.lowest, op.operands)), -1))
                total = np.float32(0) if least >= 0 else -_UNBOUNDED
                lowest = _bound(op.epilogue, [total, *map(self.lowest, op.extras)], -1)
            case Contraction():
                lowest = _bound(op.epilogue, [-_UNBOUNDED, *map(self.lowest, op.extras)], -1)
            case Move() | Concat() if all(map(self.has, op.inputs)):
                lowest = np.float32(op.value if isinstance(op, Pad) else 0)
        if np.all(lowest >= 0):
            self._non_negative.add(op.output)


def _winners_are_not_negative(op: Contraction, signs: _Signs) -> bool:
    pad_value = op.pad_value if isinstance(op, Convolution) else None
    if op.w.data is None or not signs.has(op.x) or not (pad_value is None or pad_value >= 0):
        return False
    window, channel, positive = op.arithmetic.window, op.arithmetic.channel, ~np.signbit(op.w.data)
    if window == "min":
        return bool(positive.all())
    if not isinstance(op, Convolution):
        return bool(positive.any(op.reduced_axes).all())
    windows = (positive & _always_counted(op)).reshape(*op.w.shape[:2], -1).any(2)
    return bool((windows.any(1) if channel == "max" else windows).all())


def _orders_as_integers(op: Contraction, signs: _Signs) -> bool:
    arithmetic = op.arithmetic
    if arithmetic.combine != "add" or op.x.dtype != FLOAT32 or (isinstance(op, Convolution) and op.scale):
        return False
    if arithmetic.window == "max" and (arithmetic.channel == "max" or op.channels == 1):
        highest = [np.float32(0), *(_UNBOUNDED if extra.data is None else extra.data for extra in op.extras)]
        if _ignores_negative_totals(op.epilogue, highest):
            return True
    return _winners_are_not_negative(op, signs)


def mark_integer_order(graph: Graph) -> Graph:
    signs, operations = _Signs(), []
    for op in graph.operations:
        if isinstance(op, Contraction) and _orders_as_integers(op, signs):
            op = replace(op, arithmetic=replace(op.arithmetic, orders_as_integers=True))
        signs.note(op)
        operations.append(op)
    return replace(graph, operations=tuple(operations))


def settled_form(nest: Nest, unit: VectorUnit) -> Nest | None:
    """The nest once its signs are settled, if that repays a second loop: see `settled_signs.py`."""
    arithmetic, steps = nest.arithmetic, nest.channels + nest.taps
    if (
        not unit.compares_integers
        or unit.hoists_loads
        or arithmetic.combine != "add"
        or arithmetic.orders_as_integers
        or nest.x.buffer.dtype != FLOAT32
        or nest.careful
        or nest.scale
        or (nest.channels and arithmetic.channel != arithmetic.window)
        or math.prod(steps) * len(nest.bunch) < _SHORTEST_TO_SETTLE
    ):
        return None
    settled = replace(arithmetic, orders_as_integers=True, winners_are_negative=arithmetic.window == "min")
    return replace(nest, arithmetic=settled)
