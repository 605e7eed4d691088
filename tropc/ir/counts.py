"""Arithmetic operations per inference, by kind and by type. Padded and masked taps count."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tropc.ir.expression import FUNCTIONS, Expression, Operand, evaluate, interpret, result_type
from tropc.ir.operations import (
    INT32,
    REDUCER_FUNCTION,
    Contraction,
    Convolution,
    Elementwise,
    Operation,
    Reduce,
    Value,
)

KINDS = ("add", "compare", "multiply", "shift", "other")

# How often each function is applied to numbers of each type.
_Functions = Counter[tuple[str, np.dtype]]
# What tells a subexpression from every other, and a value of its type.
_Sample = tuple[Hashable, Any]


def _types(values: Iterable[Value]) -> list[np.dtype]:
    return [value.dtype for value in values]


def _functions_in(expression: Expression, operands: Sequence[np.dtype], times: int = 1) -> _Functions:
    """Equal subexpressions count once. A comparison has its operands' type, any other call its result's."""
    functions, seen = _Functions(), dict[Hashable, _Sample]()

    def apply(name: str, *arguments: _Sample) -> _Sample:
        key, values = (name, *(key for key, _ in arguments)), [value for _, value in arguments]
        if key not in seen:
            result = FUNCTIONS[name].reference(*values)
            seen[key] = len(seen), result
            is_comparison = FUNCTIONS[name].counted_as == "compare"
            functions[name, np.result_type(*values if is_comparison else [result])] += times
        return seen[key]

    samples: list[_Sample] = [(Operand(index), np.ones(1, dtype)) for index, dtype in enumerate(operands)]
    with np.errstate(all="ignore"):
        interpret(
            expression,
            samples,
            lambda each: (each, evaluate(each, [])),
            {n: partial(apply, n) for n in FUNCTIONS},
        )
    return functions


def _of_reduction(op: Reduce) -> _Functions:
    terms = math.prod(op.domain[axis] for axis in op.axes)
    dtype = result_type(op.expression, _types(op.operands))
    functions = _functions_in(op.expression, _types(op.operands), terms)
    functions[REDUCER_FUNCTION[op.reducer], dtype] += terms - 1
    return functions + _functions_in(op.epilogue, [dtype, *_types(op.extras)])


def _of_contraction(op: Contraction, dtype: np.dtype) -> _Functions:
    arithmetic, pairs, total = op.arithmetic, op.channels * op.taps, op.arithmetic.total_type(dtype)
    functions = _functions_in(op.epilogue, [arithmetic.total_type(op.x.dtype), *_types(op.extras)])
    if powers := arithmetic.powers:
        functions["shift_right", INT32] += pairs * powers.terms  # a float's is an add to its exponent
        functions["add", total] += pairs * (powers.terms - 1)
    else:
        functions[arithmetic.combine, dtype] += pairs
    window = total if arithmetic.window == "sum" else dtype
    functions[REDUCER_FUNCTION[arithmetic.window], window] += pairs - op.channels
    functions[REDUCER_FUNCTION[arithmetic.channel], total] += op.channels - 1
    if isinstance(op, Convolution) and op.scale is not None:
        functions["multiply", op.scale.dtype] += op.channels
    return functions


def _functions_per_element(op: Operation, operand_type: np.dtype | None = None) -> _Functions:
    match op:
        case Elementwise():
            return _functions_in(op.expression, _types(op.operands))
        case Reduce():
            return _of_reduction(op)
        case Contraction():
            return _of_contraction(op, operand_type or op.x.dtype)
    return Counter()


def count_by_type(
    operations: Iterable[Operation], operand_types: Mapping[Operation, np.dtype] | None = None
) -> dict[str, dict[str, int]]:
    """Only the types that occur. `operand_types` are for contractions whose kernels widen their operands."""
    counts: dict[str, dict[str, int]] = {}
    for op in operations:
        for (function, dtype), times in _functions_per_element(op, (operand_types or {}).get(op)).items():
            if times:
                kinds = counts.setdefault(dtype.name, dict.fromkeys(KINDS, 0))
                kinds[FUNCTIONS[function].counted_as] += times * op.output.size
    return dict(sorted(counts.items()))


def over_types(counts: Mapping[str, Mapping[str, int]]) -> dict[str, int]:
    return {kind: sum(kinds[kind] for kinds in counts.values()) for kind in KINDS}


def count(operations: Iterable[Operation]) -> dict[str, int]:
    return over_types(count_by_type(operations))


def multiplies(op: Operation) -> bool:
    return any(
        FUNCTIONS[function].multiplies and times
        for (function, _), times in _functions_per_element(op).items()
    )
