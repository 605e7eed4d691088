"""Arithmetic operations per inference, for the model as written: padded and masked taps count."""

import math
from collections import Counter
from collections.abc import Iterable

from tropc.ir.expression import FUNCTIONS, Expression, calls
from tropc.ir.operations import (
    REDUCER_FUNCTION,
    Contraction,
    Convolution,
    Elementwise,
    Operation,
    Reduce,
)

KINDS = ("add", "compare", "multiply", "shift", "other")


def _functions_in(expression: Expression) -> Counter[str]:
    return Counter(call.function for call in set(calls(expression)))


def _functions_per_element(op: Operation) -> Counter[str]:
    if isinstance(op, Elementwise):
        return _functions_in(op.expression)
    if isinstance(op, Reduce):
        terms = math.prod(op.domain[axis] for axis in op.axes)
        functions = Counter({name: times * terms for name, times in _functions_in(op.expression).items()})
        functions[REDUCER_FUNCTION[op.reducer]] += terms - 1
        return functions + _functions_in(op.epilogue)
    if not isinstance(op, Contraction):
        return Counter()
    functions = _functions_in(op.epilogue)
    functions[op.arithmetic.combine] += op.channels * op.taps
    functions[REDUCER_FUNCTION[op.arithmetic.window]] += op.channels * (op.taps - 1)
    functions[REDUCER_FUNCTION[op.arithmetic.channel]] += op.channels - 1
    if isinstance(op, Convolution) and op.scale is not None:
        functions["multiply"] += op.channels
    return functions


def count(operations: Iterable[Operation]) -> dict[str, int]:
    counts = dict.fromkeys(KINDS, 0)
    for op in operations:
        for function, times in _functions_per_element(op).items():
            counts[FUNCTIONS[function].counted_as] += times * op.output.size
    return counts


def multiplies(op: Operation) -> bool:
    return any(
        FUNCTIONS[function].multiplies and times for function, times in _functions_per_element(op).items()
    )
