"""Interval analysis of a split graph: bounds on every element of every value, in real arithmetic."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tropc.ir.expression import FUNCTIONS, Call, Expression, evaluate
from tropc.ir.graph import Graph
from tropc.ir.operations import Contraction, Elementwise, Gather, Operation, Reduce, Shape, Value
from tropc.ir.recursion import Deep, unwound
from tropc.ir.reference import run_operation
from tropc.passes.split import arguments_of, is_curve

Interval = tuple[np.ndarray, np.ndarray]

_CURVE_POINTS = 1 << 14


def limits_of(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)


def curve_points(low: float, high: float) -> np.ndarray:
    """In order: evenly spaced, and ever closer around 0, which is where curves bend."""
    near = np.exp2(np.linspace(-40, 40, _CURVE_POINTS))
    low, high = np.nan_to_num([low, high], posinf=1e38, neginf=-1e38)
    return np.unique(np.clip(np.r_[np.linspace(low, high, _CURVE_POINTS), near, -near, 0], low, high))


def _curve(expression: Expression, x: Interval) -> Interval:
    values = evaluate(expression, [curve_points(x[0].min(), x[1].max())])
    return values.min(), values.max()


def _hull(*candidates: np.ndarray) -> Interval:
    stacked = np.stack(np.broadcast_arrays(*candidates))
    return stacked.min(0), stacked.max(0)


def _absolute(x: Interval) -> Interval:
    return np.abs(np.clip(0, *x)), np.maximum(-x[0], x[1])


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    return _hull(*(np.where(chosen, a[end], b[end]) for chosen in condition for end in (0, 1)))


def _increasing(name: str) -> Callable[..., Interval]:
    return lambda a, b: (FUNCTIONS[name].reference(a[0], b[0]), FUNCTIONS[name].reference(a[1], b[1]))


_RULES: dict[str, Callable[..., Interval]] = {
    **{name: _increasing(name) for name in ("add", "maximum", "minimum")},
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "multiply": lambda a, b: _hull(*(x * y for x in a for y in b)),
    "negative": lambda x: (-x[1], -x[0]),
    "absolute": _absolute,
    "where": _where,
    **{f"to_{dtype}": lambda x: x for dtype in ("float32", "int16", "int32", "int64")},
}


class _Analysis:
    def __init__(self, graph: Graph, inputs: Mapping[Value, tuple[float, float]]) -> None:
        self.known = {
            value: (np.full(value.shape, low), np.full(value.shape, high))
            for value, (low, high) in inputs.items()
        }
        self._producers = graph.producers()

    def __getitem__(self, value: Value) -> Interval:
        return self.known[value] if value.data is None else (value.data.astype(float),) * 2

    def _maximum_taken_off(self, value: Value) -> Reduce | None:
        """If the value is x - max(x), as in a softmax, that reduction."""
        op = self._producers.get(value)
        if not isinstance(op, Elementwise) or str(op.expression) != "subtract($0, $1)":
            return None
        x, largest = op.operands[0], self._producers.get(op.operands[1])
        if isinstance(largest, Reduce) and largest.reducer == "max" and largest.operands == (x,):
            return largest if len(largest.output.shape) == len(x.shape) else None
        return None

    def _elementwise(self, op: Elementwise) -> Interval:
        if is_curve(op):
            return _curve(op.expression, self[op.operands[0]])
        assert isinstance(op.expression, Call)
        function, arguments = op.expression.function, arguments_of(op)
        if function == "multiply" and arguments[0] is arguments[1]:
            least, most = _absolute(self[arguments[0]])
            return least**2, most**2
        if function not in _RULES:
            return np.array(np.nan), np.array(np.nan)
        low, high = _RULES[function](*map(self.__getitem__, arguments))
        return low, np.minimum(high, 0) if self._maximum_taken_off(op.output) else high

    def _monotone(self, op: Operation) -> Interval:
        floats = [value for value in op.inputs if value.data is None]
        low, high = (run_operation(op, {value: self[value][end] for value in floats}) for end in (0, 1))
        return low, high

    def _reduce(self, op: Reduce) -> Interval:
        if op.reducer == "product":
            return np.array(np.nan), np.array(np.nan)
        (low, high), (terms,) = self._monotone(op), op.operands
        if op.reducer == "sum" and self[terms][0].min() >= 0:
            low = np.maximum(low, unwound(self._at_maximum(terms, op.axes)) or 0)
        return low, high

    def _at_maximum(self, value: Value, axes: Shape) -> Deep[Any]:
        """If the value is f(x - max(x)) along those axes, f(0), which is then among its elements."""
        if largest := self._maximum_taken_off(value):
            return np.float32(0) if largest.axes == axes else None
        op = self._producers.get(value)
        if not isinstance(op, Elementwise) or len(op.operands) > 1:
            return None
        inner = yield self._at_maximum(op.operands[0], axes)
        return None if inner is None else evaluate(op.expression, [inner])

    def _product(self, op: Contraction) -> Interval:
        def product(x: np.ndarray, w: np.ndarray) -> np.ndarray:
            return run_operation(replace(op, x=Value.constant("x", x), w=Value.constant("w", w)), {})

        (x, x_radius), (w, w_radius) = (((a + b) / 2, (b - a) / 2) for a, b in (self[op.x], self[op.w]))
        centre, radius = product(x, w), product(x_radius, np.abs(w) + w_radius)
        radius += product(np.abs(x), w_radius) if w_radius.any() else 0
        return centre - radius, centre + radius

    def _bounds(self, op: Operation) -> Interval:
        match op:
            case Elementwise():
                return self._elementwise(op)
            case Reduce():
                return self._reduce(op)
            case Contraction() if op.arithmetic.combine == "multiply":
                return self._product(op)
            case Gather() if op.indices.data is None:
                return self[op.x][0].min(), self[op.x][1].max()
        return self._monotone(op)

    def add(self, op: Operation) -> None:
        """NaN stands for a bound that is unknown. An integer that may wrap may be anything."""
        (low, high), (least, most) = self._bounds(op), limits_of(op.output.dtype)
        wraps = op.output.dtype.kind != "f" and not (np.all(low >= least) and np.all(high <= most))
        low, high = (
            np.broadcast_to(np.where(np.isnan(bound) | wraps, float(limit), bound), op.output.shape).astype(
                float
            )
            for bound, limit in ((low, least), (high, most))
        )
        self.known[op.output] = low, high


@np.errstate(all="ignore")
def intervals(graph: Graph, inputs: Mapping[Value, tuple[float, float]]) -> dict[Value, tuple[float, float]]:
    """The least and the greatest that each value can hold, if the inputs stay within theirs."""
    analysis = _Analysis(graph, {value: (float(low), float(high)) for value, (low, high) in inputs.items()})
    for op in graph.operations:
        analysis.add(op)
    return {value: (float(low.min()), float(high.max())) for value, (low, high) in analysis.known.items()}
