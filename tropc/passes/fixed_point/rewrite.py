"""Before:  a split graph on floats
After:   the same ports, with integers from the first operation to the last
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.graph import Graph
from tropc.ir.operations import (
    FLOAT32,
    Contraction,
    Elementwise,
    Operation,
    Reduce,
    Reshape,
    Transpose,
    Value,
)
from tropc.ir.powers import Powers
from tropc.ir.recursion import Deep, unwound
from tropc.passes.fixed_point import elementwise
from tropc.passes.fixed_point.formats import FINEST, Format, to_float
from tropc.passes.fixed_point.linear import linear
from tropc.passes.fixed_point.numbers import Fixed, Numbers, selects
from tropc.passes.fixed_point.ranges import Ranges
from tropc.passes.fixed_point.tables import tabulated
from tropc.passes.fixed_point.tropical import tropical
from tropc.passes.split import arguments_of, is_curve

_FLOAT_ROUNDING = 2.0**-24


@dataclass(frozen=True)
class Setting:
    """For one contraction: its input's type, and the form for ordinary weights if it must not multiply."""

    dtype: np.dtype
    form: Powers | None = None


def _contraction(op: Contraction, numbers: Numbers, builder: Builder, setting: Setting) -> Fixed:
    if op.arithmetic.combine == "multiply":
        return linear(op, numbers, builder, setting.dtype, setting.form)
    return tropical(op, numbers, builder, setting.dtype)


def _float_result(op: Operation, numbers: Numbers, settings: Mapping[Operation, Setting]) -> Fixed:
    builder = Builder.for_layer_of(op, numbers.emitted)
    if isinstance(op, Contraction):
        return _contraction(op, numbers, builder, settings[op])
    if isinstance(op, Reduce):
        return elementwise.total(op, numbers, builder)
    assert isinstance(op, Elementwise)
    return tabulated(op, numbers, builder) if is_curve(op) else elementwise.float_call(op, numbers, builder)


def _other_result(op: Operation, numbers: Numbers) -> None:
    if isinstance(op, Elementwise) and any(value.dtype == FLOAT32 for value in arguments_of(op)):
        builder = Builder.for_layer_of(op, numbers.emitted)
        builder.define(op.output, elementwise.comparison(op, numbers, builder))
        return
    numbers.emitted.append(op)
    if numbers.uncertain.intersection(op.inputs):
        numbers.uncertain.add(op.output)


def _as_float(value: Value, numbers: Numbers, done: dict[Value, float]) -> Deep[float]:
    """Compute `value` itself, and return the bound on its error. The conversion goes where it can fuse."""
    if value in done:
        return done[value]
    op = numbers.producers[value]
    if isinstance(op, Reshape | Transpose) and op.x in numbers.producers:
        error = yield _as_float(op.x, numbers, done)
        numbers.emitted.append(op)
    else:
        builder = Builder.for_layer_of(op, numbers.emitted)
        own = numbers.own_format(value)
        x = numbers.read(
            value, builder, Format.covering(*own.range, int(np.clip(own.exponent, -FINEST, FINEST)))
        )
        builder.define(value, builder.elementwise(to_float(x.format), x.value))
        (low, high), (least, most) = numbers.range(value, builder), x.format.range
        error = min(x.error, max(most - low, high - least))
        error += (max(-low, high) + error) * _FLOAT_ROUNDING
    done[value] = error
    return error


def fixed_point(
    graph: Graph, ranges: Ranges, settings: Mapping[Operation, Setting]
) -> tuple[Graph, list[float]]:
    """Also returns a bound on each output's error, which holds while every value keeps to its range."""
    numbers, done = Numbers(graph, ranges), dict[Value, float]()
    for op in graph.operations:
        if op.output.dtype != FLOAT32:
            _other_result(op, numbers)
        elif not selects(op):
            numbers.results[op.output] = _float_result(op, numbers, settings)

    def bound(value: Value) -> float:
        if value.dtype != FLOAT32 or value not in numbers.producers:
            return numbers.span(value) if value in numbers.uncertain else 0.0
        return unwound(_as_float(value, numbers, done))

    bounds = [bound(port.value) for port in graph.outputs]
    return replace(graph, operations=tuple(numbers.emitted), refuses_nan=True).pruned(), bounds
