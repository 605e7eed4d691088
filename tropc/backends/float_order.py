"""The maximum and minimum of floats, in the fewest instructions that a processor allows."""

import math

from tvm import tirx

from tropc.backends import tir
from tropc.backends.tir import Expr
from tropc.backends.vectors import Vector
from tropc.ir.floats import MAGNITUDE, exponent_field
from tropc.ir.machine import VectorUnit


def _bits(a: Expr) -> Expr:
    return tirx.reinterpret(tir.vector_type("int32", tir.lanes_of(a)), a)


def _by_bits(name: str, a: Expr, b: Expr) -> Expr:
    """As integers, floats keep their order, unless both are negative: then it is reversed."""
    x, y = _bits(a), _bits(b)
    signs = tirx.bitwise_and(x, y) >> tir.splat(tirx.const(31, "int32"), tir.lanes_of(a))
    x, y = (tirx.bitwise_xor(each, signs) for each in (x, y))
    return tirx.Select(tirx.GT(x, y) if name == "maximum" else tirx.LT(x, y), a, b)


def of_numbers(name: str, unit: VectorUnit, a: Expr, b: Expr) -> Expr:
    """If neither is NaN."""
    if unit.core and unit.core.has_maxnum:
        return tir.intrinsic(f"llvm.{name[:3]}num")(a, b)
    if unit.core:  # in this order, a running total stays in its register
        return tir.SECOND_ON_NAN[name](b, a) if unit.core.fpu else _by_bits(name, a, b)
    return tir.SECOND_ON_NAN[name](a, b)


def _is_nan(a: Expr, unit: VectorUnit) -> Expr:
    if unit.core and unit.core.fpu:
        return tirx.Not(tirx.EQ(a, a))
    magnitude, infinity = (
        tir.splat(tirx.const(n, "int32"), tir.lanes_of(a)) for n in (MAGNITUDE, exponent_field(255))
    )
    return tirx.GT(tirx.bitwise_and(_bits(a), magnitude), infinity)


def keeping_nan(name: str, unit: VectorUnit, a: Expr, b: Expr) -> Expr:
    """For a step of a reduction, where nothing can be bound to a name."""
    if not unit.core:
        return tir.intrinsic(f"llvm.{name}")(a, b)
    return tirx.Select(_is_nan(a, unit), a, tirx.Select(_is_nan(b, unit), b, of_numbers(name, unit, a, b)))


def _is_number(vector: Vector) -> bool:
    scalar = vector.expr.value if isinstance(vector.expr, tirx.Broadcast) else vector.expr
    return isinstance(scalar, tirx.FloatImm) and not math.isnan(scalar.value)


def extremum(name: str, unit: VectorUnit, a: Vector, b: Vector) -> Vector:
    """NaN if either is."""
    if unit.propagates_nan:
        return a.intrinsic(f"llvm.{name}", b)
    a, b = (b, a) if _is_number(b) else (a, b)
    if unit.core and not unit.core.fpu:
        a, b = (each.apply(lambda expr: expr) for each in (a, b))  # TVM cannot reinterpret every literal
        return a.apply(lambda *operands: keeping_nan(name, unit, *operands), b)
    result = a.apply(tir.SECOND_ON_NAN[name], b)
    return result if _is_number(a) else a.equals(a).select(result, a)
