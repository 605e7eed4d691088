"""The integers that stand for each float of the graph, in whatever format a reader asks for.

An operation leaves its result at full width. Rescaling is monotone, so it is done before any move, minimum or
maximum that lies between the operation and the reader. There it fuses into the operation.
"""

from dataclasses import dataclass

import numpy as np

from tropc.errors import TropcError
from tropc.ir.builder import Builder
from tropc.ir.expression import IDENTITY, Call
from tropc.ir.graph import Graph
from tropc.ir.operations import (
    INT32,
    Concat,
    Elementwise,
    Gather,
    Move,
    Operation,
    Reduce,
    Value,
    selected_by,
)
from tropc.ir.recursion import Deep, in_turn, unwound
from tropc.passes.fixed_point.formats import (
    FINEST,
    INPUT_LIMIT,
    WIDE_LIMIT,
    Format,
    finest_exponent,
    from_float,
    rescaling,
)
from tropc.passes.fixed_point.ranges import Range, Ranges
from tropc.passes.split import arguments_of, is_curve

_CONSTANT_LIMIT = 2**24
# Beyond this, the float that rounds an input would overflow.
_LARGEST = 2.0**FINEST


@dataclass(frozen=True)
class Fixed:
    """`error` bounds its distance from the model's real value, while every value keeps to its range."""

    value: Value
    format: Format
    error: float

    def error_times(self, other: "Fixed") -> float:
        """The bound for their product."""
        a, b = self.error, other.error
        return a * other.format.magnitude + b * self.format.magnitude + a * b


def rescaled(source: Fixed, target: Format, builder: Builder) -> Fixed:
    expression, rounds = rescaling(source.format, target), target.exponent < source.format.exponent
    value = source.value if expression == IDENTITY else builder.elementwise(expression, source.value)
    return Fixed(value, target, source.error + rounds * target.step / 2)


def refusal(op: Operation | Builder, reason: str) -> TropcError:
    return TropcError(f"node {op.name!r} ({op.kind}) cannot be computed in integers: {reason}")


def selects(op: Operation) -> bool:
    """Whether every element of its result is one of its operands'."""
    if isinstance(op, Elementwise):
        return isinstance(op.expression, Call) and op.expression.function == "where" and not is_curve(op)
    return isinstance(op, Move | Concat) or (isinstance(op, Reduce) and op.reducer in ("min", "max"))


def _selected(op: Operation) -> list[Value]:
    return arguments_of(op)[1:] if isinstance(op, Elementwise) else selected_by(op)


def constant_format(data: np.ndarray) -> Format:
    """The coarsest that is exact, or else as fine as a float."""
    finite = data[np.isfinite(data)].astype(float)
    low, high = finite.min(initial=0), finite.max(initial=0)
    exponent = finest_exponent(max(-low, high), _CONSTANT_LIMIT)
    used = int(np.bitwise_or.reduce(np.rint(np.ldexp(finite, exponent)).astype(np.int64), None))
    return Format.covering(low, high, exponent - (used & -used).bit_length() + 1 if used else -FINEST)


def common_format(formats: list[Format], room: int = 1) -> Format:
    """One that covers them all, as finely as any, unless `room` such integers could then overflow."""
    fitting = finest_exponent(max(each.magnitude for each in formats), WIDE_LIMIT // room)
    low, high = min(each.range[0] for each in formats), max(each.range[1] for each in formats)
    return Format.covering(low, high, min(fitting, max(each.exponent for each in formats)))


class Numbers:
    def __init__(self, graph: Graph, ranges: Ranges) -> None:
        self.emitted: list[Operation] = []
        self.producers = graph.producers()
        self.results: dict[Value, Fixed] = {}
        # Integers and bools that depend on a rounded float, and so may differ from the model's.
        self.uncertain: set[Value] = set()
        self.ranges = ranges
        self._common: dict[Value, Format] = {}
        self._converted: dict[tuple[Value, Format], Fixed] = {}

    def range(self, value: Value, reader: Builder, dtype: np.dtype = INT32) -> Range:
        low, high = self.ranges.of(value, dtype)
        if not -_LARGEST < low <= high < _LARGEST:
            remedy = (
                "Use" if self.ranges.seen or value.data is not None else "Give --calibrate samples, or use"
            )
            raise refusal(reader, f"{value.name!r} can be {low:g} to {high:g}. {remedy} --precision fp32.")
        return low, high

    def span(self, value: Value) -> float:
        low, high = self.ranges.of(value, INT32)
        return high - low

    def own_format(self, value: Value) -> Format:
        """The one in which it loses nothing."""
        return unwound(self._own_format(value))

    def _own_format(self, value: Value) -> Deep[Format]:
        if value.data is not None:
            return constant_format(value.data)
        if value in self.results:
            return self.results[value].format
        if value in self.producers:
            if value not in self._common:
                formats = yield in_turn(map(self._own_format, _selected(self.producers[value])))
                self._common[value] = common_format(formats)
            return self._common[value]
        low, high = self.ranges.of(value, INT32)
        return Format.covering(low, high, finest_exponent(max(-low, high), INPUT_LIMIT))

    def narrow_format(
        self, value: Value, reader: Builder, dtype: np.dtype, limit: int | None = None
    ) -> Format:
        """One for its range, with integers up to `limit`, or else the type's."""
        low, high = self.range(value, reader, dtype)
        fitting = finest_exponent(max(-low, high), limit or int(np.iinfo(dtype).max))
        return Format.covering(low, high, min(fitting, self.own_format(value).exponent), dtype)

    def read(self, value: Value, reader: Builder, target: Format | None = None) -> Fixed:
        self.range(value, reader)
        return unwound(self._in_format(value, target or self.own_format(value), reader))

    def _in_format(self, value: Value, target: Format, reader: Builder) -> Deep[Fixed]:
        if (value, target) not in self._converted:
            self._converted[value, target] = yield self._convert(value, target, reader)
        return self._converted[value, target]

    def _convert(self, value: Value, target: Format, reader: Builder) -> Deep[Fixed]:
        if value.data is not None:
            integers, error = target.rounded(value.data)
            return Fixed(Value.constant(value.name, integers), target, error)
        if value not in self.producers:
            own = self.own_format(value)
            if target.exponent > own.exponent:
                return rescaled((yield self._in_format(value, own, reader)), target, reader)
            low, high = np.clip(self.ranges.of(value, INT32), *target.range).tolist()
            return Fixed(reader.elementwise(from_float(low, high, target), value), target, target.step / 2)
        op = self.producers[value]
        builder = Builder.for_layer_of(op, self.emitted)
        if value in self.results:
            return rescaled(self.results[value], target, builder)
        operands = yield in_turn(self._in_format(each, target, builder) for each in _selected(op))
        return self._select(op, operands, builder)

    def _select(self, op: Operation, operands: list[Fixed], builder: Builder) -> Fixed:
        values, target = tuple(each.value for each in operands), operands[0].format
        error = max(each.error for each in operands)
        if isinstance(op, Elementwise):
            condition = arguments_of(op)[0]
            error += self.span(op.output) if condition in self.uncertain else 0
            return Fixed(builder.apply("where", condition, *values), target, error)
        if isinstance(op, Gather) and op.indices in self.uncertain:
            error += self.span(op.x)
        return Fixed(builder.select_from(op, values), target, error)
