"""The IR's scalar functions on machine vectors."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from tvm import tirx

from tropc.backends import elementary, float_order, narrow_words, tir
from tropc.backends.tir import Block, Expr
from tropc.backends.vectors import Vector
from tropc.ir.expression import CONVERSIONS, Expression, Literal, interpret
from tropc.ir.machine import VectorUnit


def _through_pointer(word: Expr) -> Expr:
    pointer = tirx.reinterpret(tir.pointer_type("int8"), tirx.Cast("uint64", tirx.Cast("uint32", word)))
    hidden = tirx.call_llvm_pure_intrin(pointer.ty, "llvm.strip.invariant.group", pointer)
    return tirx.Cast(word.ty, tirx.reinterpret("uint64", hidden))


def _fenced(a: Vector, unit: VectorUnit) -> Vector:
    """Hides a value from LLVM's rewrites, at no cost. The fence itself takes only floats."""
    floats = a.lanes * np.dtype(a.dtype).itemsize // 4
    if a.dtype == "float16":
        return a.intrinsic("llvm.arithmetic.fence")
    if unit.core and a.lanes == 1 and floats <= 1 and not a.is_float:  # which spares a trip to the FPU
        return a.apply(_through_pointer)
    if not floats:
        return _fenced(a.cast("int32"), unit).cast(a.dtype)
    as_floats = tirx.reinterpret(tir.vector_type("float32", floats), a.block.bind(a.expr))
    return a.apply(lambda _: tirx.reinterpret(a.expr.ty, tir.intrinsic("llvm.arithmetic.fence")(as_floats)))


def _wrapping(unit: VectorUnit, operation: Callable[[Expr, Expr], Expr], a: Vector, b: Vector) -> Vector:
    """TVM tells LLVM that integers do not overflow. At twice the width they cannot; LLVM narrows again."""
    if a.is_float:
        return a.apply(operation, b)
    bits = np.iinfo(a.dtype).bits
    signed, wide = (tir.vector_type(f"int{width}", a.lanes) for width in (bits, 2 * bits))

    def widened(*operands: Expr) -> Expr:
        return tirx.Cast(
            a.expr.ty, operation(*(tirx.Cast(wide, tirx.Cast(signed, each)) for each in operands))
        )

    return _fenced(a.apply(widened, b), unit)  # or a + a + a would become a multiply


@dataclass(frozen=True, eq=False)
class Dialect:
    """What differs between code generators."""

    # Add, subtract, multiply or shift left, given as a TIR node.
    wrapping: Callable[[Callable[[Expr, Expr], Expr], Vector, Vector], Vector]
    # The functions that are called by name, on floats alone. Only the extrema take float16.
    on_floats: Mapping[str, Callable[..., Vector]]
    # The same bits, between int32 and float32.
    reinterpret: Callable[[Vector, str], Vector] = Vector.reinterpret
    # Of integers, by a divisor that is neither 0 nor -1.
    quotient: Callable[[Vector, Vector], Vector] = operator.truediv
    # Between floats and integers that are in range.
    cast: Callable[[Vector, str], Vector] = Vector.cast


def _negative(dialect: Dialect, a: Vector) -> Vector:
    return dialect.wrapping(tirx.Sub, a.like(-0.0), a)


def _divide(dialect: Dialect, a: Vector, b: Vector) -> Vector:
    if a.dtype == "float32":
        return a / b
    # x86 traps on a division by 0, and on the least integer divided by -1.
    by_zero = b.equals(0)
    if a.dtype.startswith("uint"):
        return by_zero.select(0, dialect.quotient(a, by_zero.select(1, b)))
    negates = b.equals(-1)
    quotient = dialect.quotient(a, (by_zero | negates).select(1, b))
    return by_zero.select(0, negates.select(_negative(dialect, a), quotient))


def _absolute(dialect: Dialect, a: Vector) -> Vector:
    if a.dtype == "float32":
        return dialect.on_floats["absolute"](a)
    return (a < 0).select(_negative(dialect, a), a)


def _extremum(dialect: Dialect, name: str, a: Vector, b: Vector) -> Vector:
    return dialect.on_floats[name](a, b) if a.is_float else a.apply(tir.SECOND_ON_NAN[name], b)


def _convert(dialect: Dialect, a: Vector, dtype: str) -> Vector:
    if a.dtype == dtype:
        return a
    if dtype == "bool":
        return ~a.equals(0)
    if a.dtype == "bool":
        return a.select(a.like(1, dtype), 0)
    if a.dtype == "float32" and dtype != "float16":
        # Out of range, LLVM's conversion is undefined. Narrow types go through int32, and wrap.
        limits = np.iinfo(dtype if np.dtype(dtype).itemsize >= 4 else "int32")
        highest = float(np.nextafter(np.float32(limits.max), np.float32(0)))
        a = dialect.cast(a.equals(a).select(a.clamp(limits.min, highest), 0), limits.dtype.name)
    return dialect.cast(a, dtype)


def _on_vectors(function: Callable[..., Vector]) -> Callable[..., Vector]:
    """Gives an untyped literal the type of the operand beside it."""

    def typed(*operands: Any) -> Vector:
        sibling = next(operand for operand in reversed(operands) if isinstance(operand, Vector))
        return function(*map(sibling.like, operands))

    return typed


@cache
def _functions(dialect: Dialect) -> dict[str, Callable[..., Vector]]:
    table: dict[str, Callable[..., Vector]] = {
        **dialect.on_floats,
        "add": partial(dialect.wrapping, tirx.Add),
        "subtract": partial(dialect.wrapping, tirx.Sub),
        "multiply": partial(dialect.wrapping, tirx.Mul),
        "divide": partial(_divide, dialect),
        "maximum": partial(_extremum, dialect, "maximum"),
        "minimum": partial(_extremum, dialect, "minimum"),
        "less": operator.lt,
        "less_equal": operator.le,
        "equal": lambda a, b: a.select(b, ~b) if a.dtype == "bool" else a.equals(b),
        "where": Vector.select,
        "negative": partial(_negative, dialect),
        "absolute": partial(_absolute, dialect),
        "shift_left": partial(dialect.wrapping, tirx.LShift),
        "shift_right": operator.rshift,
        "bitwise_and": lambda a, b: a.apply(tirx.bitwise_and, b),
        "bitwise_or": lambda a, b: a.apply(tirx.bitwise_or, b),
        "bitwise_xor": lambda a, b: a.apply(tirx.bitwise_xor, b),
        "as_int32": lambda a: dialect.reinterpret(a, "int32"),
        "as_float32": lambda a: dialect.reinterpret(a, "float32"),
        "and": operator.and_,
        "or": operator.or_,
        "not": operator.invert,
        **{f"to_{dtype}": partial(_convert, dialect, dtype=dtype) for dtype in CONVERSIONS},
    }
    return {name: _on_vectors(function) for name, function in table.items()}


def compute_in(
    dialect: Dialect,
    block: Block,
    expression: Expression,
    operands: Sequence[tuple[Expr, np.dtype]],
    lanes: int = 1,
) -> Vector:
    """Operands, each with its type in the IR, and the result are as memory holds them: a bool is a byte."""

    def literal(literal: Literal) -> Any:
        if literal.dtype is None:
            return literal.value
        return Vector(block, tir.splat(tir.constant(literal.value, literal.dtype), lanes))

    vectors = [_convert(dialect, Vector(block, expr), dtype.name) for expr, dtype in operands]
    result = interpret(expression, vectors, literal, _functions(dialect))
    return _convert(dialect, result, tir.stored_type(np.dtype(result.dtype)))


def _quotient(unit: VectorUnit, a: Vector, b: Vector) -> Vector:
    return a / b if np.iinfo(a.dtype).bits <= unit.divides_bits else narrow_words.quotient(a, b)


def _cast(unit: VectorUnit, a: Vector, dtype: str) -> Vector:
    types = a.dtype, dtype
    if "float32" not in types or all(8 * np.dtype(each).itemsize <= unit.converts_bits for each in types):
        return a.cast(dtype)
    return narrow_words.long_to_float(a) if dtype == "float32" else narrow_words.float_to_long(a, dtype)


@cache
def _llvm_dialect(unit: VectorUnit) -> Dialect:
    on_floats: dict[str, Callable[..., Vector]] = {
        "maximum": partial(float_order.extremum, "maximum", unit),
        "minimum": partial(float_order.extremum, "minimum", unit),
        "absolute": abs,
        "floor": elementary.floor,
        "ceil": elementary.ceil,
        "round": elementary.round_to_even,
        "sqrt": lambda a: a.intrinsic("llvm.sqrt"),
        "exp": elementary.exp,
        "log": elementary.log,
        "tanh": elementary.tanh,
        "erf": elementary.erf,
        "power": elementary.power,
    }
    return Dialect(
        partial(_wrapping, unit), on_floats, quotient=partial(_quotient, unit), cast=partial(_cast, unit)
    )


def compute(
    block: Block,
    expression: Expression,
    operands: Sequence[tuple[Expr, np.dtype]],
    lanes: int,
    unit: VectorUnit,
) -> Expr:
    """`compute_in` for a CPU."""
    result = compute_in(_llvm_dialect(unit), block, expression, operands, lanes)
    return (result if operands else _fenced(result, unit)).expr  # or a fill could become a call to memset
