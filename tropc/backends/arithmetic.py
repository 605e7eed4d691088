"""The IR's scalar functions on machine vectors.

Nodes are constructed directly, because TVM's operators fold `x * 0` to 0, which is wrong for infinities.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from tvm import tirx

from tropc.backends.tir import Expr, lanes_of, splat
from tropc.ir.expression import Expression, interpret
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import REDUCER_FUNCTION, Reducer

Binary = Callable[[Expr, Expr], Expr]

# The share of comparisons that best balances the pipes, measured on Zen 5.
_INTEGER_SHARE = 0.6


def _intrinsic(name: str) -> Callable[..., Expr]:
    return lambda *operands: tirx.call_llvm_pure_intrin(operands[0].ty.dtype, name, *operands)


def _is_number(operand: Expr) -> bool:
    scalar = operand.value if isinstance(operand, tirx.Broadcast) else operand
    return isinstance(scalar, tirx.FloatImm) and not math.isnan(scalar.value)


# TVM lowers these to `a > b ? a : b`, which is x86's instruction: the second operand wins if either is NaN.
_SECOND_ON_NAN: dict[str, Binary] = {"maximum": tirx.Max, "minimum": tirx.Min}


def _extremum(name: str, unit: VectorUnit) -> Binary:
    def propagating_nan(a: Expr, b: Expr) -> Expr:
        a, b = (b, a) if _is_number(b) else (a, b)
        if _is_number(a) and not unit.propagates_nan:
            return _SECOND_ON_NAN[name](a, b)
        return _intrinsic(f"llvm.{name}")(a, b)

    return propagating_nan


def exact_functions(unit: VectorUnit) -> dict[str, Callable[..., Expr]]:
    return {
        "add": tirx.Add,
        "subtract": tirx.Sub,
        "multiply": tirx.Mul,
        "divide": tirx.Div,
        "maximum": _extremum("maximum", unit),
        "minimum": _extremum("minimum", unit),
        "less": tirx.LT,
        "where": tirx.Select,
        "negative": lambda a: tirx.Sub(splat(tirx.const(-0.0, "float32"), lanes_of(a)), a),
        "absolute": _intrinsic("llvm.fabs"),
    }


def reduction(reducer: Reducer, unit: VectorUnit, *, may_meet_nan: bool) -> Binary:
    """One step of a reduction. Where no NaN can appear, it is one instruction on every processor."""
    name = REDUCER_FUNCTION[reducer]
    if reducer == "sum" or may_meet_nan or unit.propagates_nan:
        return exact_functions(unit)[name]
    return _SECOND_ON_NAN[name]


def extreme_of(values: Sequence[Expr], reducer: Reducer, unit: VectorUnit) -> Expr:
    """The min or max of floats that are not NaN, sharing the work between float and integer pipes.

    Among the bit patterns, the signed maximum is the largest float if any is positive, and the unsigned
    minimum is if none is. So it is the larger of those two. For the smallest float, all of that is mirrored.
    """
    step = reduction(reducer, unit, may_meet_nan=False)
    as_integers = int(len(values) * _INTEGER_SHARE) + 1
    signed, unsigned = (tirx.Max, tirx.Min) if reducer == "max" else (tirx.Min, tirx.Max)
    candidates = [
        tirx.reinterpret("float32", reduce(pick, [tirx.reinterpret(dtype, v) for v in values[:as_integers]]))
        for pick, dtype in ((signed, "int32"), (unsigned, "uint32"))
    ]
    return reduce(step, [*candidates, *values[as_integers:]])


def compute(expression: Expression, operands: Sequence[Expr], lanes: int, unit: VectorUnit) -> Expr:
    return interpret(
        expression,
        operands,
        lambda literal: splat(tirx.const(float(literal.value), "float32"), lanes),
        exact_functions(unit),
    )
