"""The IR's scalar functions on machine vectors.

Nodes are constructed directly, because TVM's operators fold `x * 0` to 0, which is wrong for infinities.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tropc.backends.tir import Expr, lanes_of, splat
from tropc.ir.expression import Expression, interpret
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import REDUCER_FUNCTION, Reducer

Binary = Callable[[Expr, Expr], Expr]


def _intrinsic(name: str) -> Callable[..., Expr]:
    return lambda *operands: tirx.call_llvm_pure_intrin(operands[0].ty.dtype, name, *operands)


def _is_number(operand: Expr) -> bool:
    scalar = operand.value if isinstance(operand, tirx.Broadcast) else operand
    return isinstance(scalar, tirx.FloatImm) and not math.isnan(scalar.value)


# x86's instructions: the second operand wins if either is NaN.
_SECOND_ON_NAN: dict[str, Binary] = {
    "maximum": lambda a, b: tirx.Select(tirx.GT(a, b), a, b),
    "minimum": lambda a, b: tirx.Select(tirx.LT(a, b), a, b),
}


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


def compute(expression: Expression, operands: Sequence[Expr], lanes: int, unit: VectorUnit) -> Expr:
    return interpret(
        expression, operands, lambda value: splat(tirx.const(value, "float32"), lanes), exact_functions(unit)
    )
