"""Scalar expressions: what an elementwise operation, or a contraction's epilogue, does to each element."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


@dataclass(frozen=True)
class Function:
    """A scalar function. NumPy defines its meaning, so `maximum` and `minimum` propagate NaN."""

    reference: Callable[..., Any]
    counted_as: str


FUNCTIONS = {
    "add": Function(np.add, "add"),
    "subtract": Function(np.subtract, "add"),
    "multiply": Function(np.multiply, "multiply"),
    "divide": Function(np.divide, "multiply"),
    "maximum": Function(np.maximum, "compare"),
    "minimum": Function(np.minimum, "compare"),
    "less": Function(np.less, "compare"),
    "where": Function(np.where, "other"),
    "negative": Function(np.negative, "other"),
    "absolute": Function(np.absolute, "other"),
}


@dataclass(frozen=True)
class Operand:
    index: int

    def __str__(self) -> str:
        return f"${self.index}"


@dataclass(frozen=True)
class Literal:
    value: float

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
    return Call(function, tuple(a if isinstance(a, Expression) else Literal(float(a)) for a in arguments))


def interpret(
    expression: Expression,
    operands: Sequence[T],
    literal: Callable[[float], T],
    functions: Mapping[str, Callable[..., T]],
) -> T:
    """Evaluate an expression in any domain: arrays, machine vectors, or other expressions."""
    match expression:
        case Operand(index):
            return operands[index]
        case Literal(value):
            return literal(value)
        case Call(function, arguments):
            return functions[function](*(interpret(a, operands, literal, functions) for a in arguments))


def evaluate(expression: Expression, operands: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        return interpret(expression, operands, np.float32, {n: f.reference for n, f in FUNCTIONS.items()})


def substitute(expression: Expression, operands: Sequence[Expression]) -> Expression:
    rebuild = {name: lambda *arguments, name=name: Call(name, arguments) for name in FUNCTIONS}
    return interpret(expression, operands, Literal, rebuild)


def calls(expression: Expression) -> list[Call]:
    """Every call, with a shared subexpression listed once per use."""
    if not isinstance(expression, Call):
        return []
    return [expression, *(inner for argument in expression.arguments for inner in calls(argument))]


def has_multiply(expression: Expression) -> bool:
    return any(FUNCTIONS[call.function].counted_as == "multiply" for call in calls(expression))
