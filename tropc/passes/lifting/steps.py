"""The operations that a tropical layer can be spelled with, in one uniform description."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from tropc.ir.expression import IDENTITY
from tropc.ir.operations import (
    FLOAT32,
    Concat,
    Elementwise,
    Move,
    Operation,
    Reduce,
    Reducer,
    Value,
    single_call,
)


class Action(Enum):
    MOVE = auto()
    CONCAT = auto()
    NEGATE = auto()
    MASK = auto()  # `where`, with a constant condition and one constant branch
    SCALE = auto()  # by a constant
    ADD = auto()
    SUBTRACT = auto()
    COMPARE = auto()  # elementwise minimum or maximum
    REDUCE = auto()


@dataclass(frozen=True, eq=False)
class Step:
    """`arguments` are in the operation's own order, with literals turned back into constants."""

    operation: Operation
    action: Action
    arguments: tuple[Value, ...]
    reducer: Reducer | None = None

    @property
    def output(self) -> Value:
        return self.operation.output

    @property
    def variables(self) -> list[Value]:
        return [value for value in self.arguments if value.data is None]

    @property
    def constants(self) -> list[np.ndarray]:
        return [value.data for value in self.arguments if value.data is not None]

    @property
    def rearranges(self) -> bool:
        """Whether each element of the output is a constant, or an element of an input up to its sign."""
        return self.action in (Action.MOVE, Action.CONCAT, Action.NEGATE, Action.MASK)

    @property
    def reduces(self) -> bool:
        """Whether it combines run-time elements by its reducer. A bias or a Relu does not."""
        return self.action is Action.REDUCE or (self.reducer is not None and len(self.variables) == 2)

    @property
    def selects(self) -> bool:
        return self.reduces and self.reducer != "sum"


_BINARY: dict[str, tuple[Action, Reducer]] = {
    "add": (Action.ADD, "sum"),
    "subtract": (Action.SUBTRACT, "sum"),
    "minimum": (Action.COMPARE, "min"),
    "maximum": (Action.COMPARE, "max"),
}


def _elementwise_step(operation: Operation, function: str, arguments: tuple[Value, ...]) -> Step | None:
    constants = [value.data for value in arguments if value.data is not None]
    if function in _BINARY:
        action, reducer = _BINARY[function]
        return Step(operation, action, arguments, reducer)
    if function == "negative":
        return Step(operation, Action.NEGATE, arguments)
    if function == "multiply" and constants:
        negates = not constants[0].ndim and constants[0] == -1
        return Step(operation, Action.NEGATE if negates else Action.SCALE, arguments)
    if function == "where" and arguments[0].data is not None and len(constants) == 2:
        return Step(operation, Action.MASK, arguments)
    return None


def step_of(operation: Operation) -> Step | None:
    if operation.output.dtype != FLOAT32:
        return None
    match operation:
        case Move() if all(indices.data is not None for indices in operation.inputs[1:]):
            return Step(operation, Action.MOVE, (operation.x,))
        case Concat():
            return Step(operation, Action.CONCAT, operation.parts)
        case Reduce(reducer="sum" | "min" | "max") if operation.expression == operation.epilogue == IDENTITY:
            return Step(operation, Action.REDUCE, operation.operands, operation.reducer)
        case Elementwise() if called := single_call(operation):
            return _elementwise_step(operation, called[0], tuple(called[1]))
    return None
