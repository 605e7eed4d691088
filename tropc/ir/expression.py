"""Scalar expressions: what an elementwise operation, or a reduction's epilogue, does to each element."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

DTYPES = ("float32", "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
# No model holds float16. It converts to and from float32, and is added and compared.
CONVERSIONS = (*DTYPES, "float16")


@dataclass(frozen=True)
class Function:
    """A scalar function, whose meaning NumPy defines: so `maximum` and `minimum` propagate NaN.

    Its operands have one type, apart from the condition of `where`. Integers wrap.
    """

    reference: Callable[..., Any]
    counted_as: str
    multiplies: bool = False


def _divide(a: Any, b: Any) -> Any:
    """Integers round towards zero, and give 0 when divided by 0."""
    return np.divide(a, b) if np.result_type(a, b).kind == "f" else (a - np.fmod(a, b)) // b


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, [np.float32])(x)


def _convert(x: Any, dtype: str) -> Any:
    """Floats round towards zero. One that the integer type cannot hold gives an unspecified value."""
    return np.asarray(x).astype(dtype)


def _reinterpret(x: Any, dtype: str) -> Any:
    return np.asarray(x).view(dtype)


FUNCTIONS = {
    "add": Function(np.add, "add"),
    "subtract": Function(np.subtract, "add"),
    "multiply": Function(np.multiply, "multiply", multiplies=True),
    "divide": Function(_divide, "multiply", multiplies=True),
    "maximum": Function(np.maximum, "compare"),
    "minimum": Function(np.minimum, "compare"),
    "less": Function(np.less, "compare"),
    "less_equal": Function(np.less_equal, "compare"),
    "equal": Function(np.equal, "compare"),
    "where": Function(np.where, "other"),
    "negative": Function(np.negative, "other"),
    "absolute": Function(np.absolute, "other"),
    # On integers only. Shifts are by less than the width; to the left, by a literal.
    "shift_left": Function(np.left_shift, "shift"),
    "shift_right": Function(np.right_shift, "shift"),
    "bitwise_and": Function(np.bitwise_and, "other"),
    "bitwise_or": Function(np.bitwise_or, "other"),
    "bitwise_xor": Function(np.bitwise_xor, "other"),
    # The same bits, between int32 and float32.
    "as_int32": Function(partial(_reinterpret, dtype="int32"), "other"),
    "as_float32": Function(partial(_reinterpret, dtype="float32"), "other"),
    # The bits of a float16 constant.
    "as_int16": Function(partial(_reinterpret, dtype="int16"), "other"),
    # On bool only.
    "and": Function(np.logical_and, "other"),
    "or": Function(np.logical_or, "other"),
    "not": Function(np.logical_not, "other"),
    # On float32 only. `round` goes to the even neighbour on a tie.
    "floor": Function(np.floor, "other"),
    "ceil": Function(np.ceil, "other"),
    "round": Function(np.rint, "other"),
    "sqrt": Function(np.sqrt, "other", multiplies=True),
    "exp": Function(np.exp, "other", multiplies=True),
    "log": Function(np.log, "other", multiplies=True),
    "tanh": Function(np.tanh, "other", multiplies=True),
    "erf": Function(_erf, "other", multiplies=True),
    "power": Function(np.power, "other", multiplies=True),
    **{f"to_{dtype}": Function(partial(_convert, dtype=dtype), "other") for dtype in CONVERSIONS},
}


@dataclass(frozen=True)
class Operand:
    index: int

    def __str__(self) -> str:
        return f"${self.index}"


@dataclass(frozen=True)
class Literal:
    """Without a `dtype`, it takes that of the operand beside it, as a Python number does in NumPy."""

    value: float
    dtype: str | None = None

    def __str__(self) -> str:
        return f"{self.value:g}"


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Expression", ...]

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"


Expression = Operand | Literal | Call
IDENTITY = Operand(0)


def call(function: str, *arguments: Expression | float) -> Call:
    return Call(function, tuple(a if isinstance(a, Expression) else Literal(a) for a in arguments))


def interpret(
    expression: Expression,
    operands: Sequence[T],
    literal: Callable[[Literal], T],
    functions: Mapping[str, Callable[..., T]],
) -> T:
    """Evaluate an expression in any domain: arrays, machine vectors, or other expressions."""
    done: dict[int, T] = {}

    def visit(node: Expression) -> T:
        if isinstance(node, Operand):
            return operands[node.index]
        if isinstance(node, Literal):
            return literal(node)
        if id(node) not in done:
            done[id(node)] = functions[node.function](*map(visit, node.arguments))
        return done[id(node)]

    return visit(expression)


_REFERENCES = {name: function.reference for name, function in FUNCTIONS.items()}
_CONSTRUCTORS = {name: partial(call, name) for name in FUNCTIONS}


def _number(literal: Literal) -> Any:
    return literal.value if literal.dtype is None else np.dtype(literal.dtype).type(literal.value)


def evaluate(expression: Expression, operands: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        return interpret(expression, operands, _number, _REFERENCES)


def result_type(expression: Expression, operand_types: Sequence[np.dtype]) -> np.dtype:
    return np.asarray(evaluate(expression, [np.ones(1, dtype) for dtype in operand_types])).dtype


def substitute(expression: Expression, operands: Sequence[Expression]) -> Expression:
    return interpret(expression, operands, lambda literal: literal, _CONSTRUCTORS)


def calls(expression: Expression) -> list[Call]:
    """Every call, with a shared subexpression listed once per use."""
    if not isinstance(expression, Call):
        return []
    return [expression, *(inner for argument in expression.arguments for inner in calls(argument))]


def has_multiply(expression: Expression) -> bool:
    return any(FUNCTIONS[call.function].multiplies for call in calls(expression))
