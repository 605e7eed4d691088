"""Broadcasting arithmetic and the functions of one number."""

from functools import reduce

from tropc.frontend.node import FLOATS, INTEGERS, Attribute, Node, operator
from tropc.frontend.translate.formulas import (
    X,
    Y,
    add,
    both,
    convert,
    divide,
    equal,
    less,
    minimum,
    multiply,
    not_,
    power,
    subtract,
    where,
)
from tropc.ir.expression import Literal, call
from tropc.ir.operations import FLOAT32, Value

_UNARY = {"Abs": "absolute", "Neg": "negative"}
_FLOAT_UNARY = ("Ceil", "Erf", "Exp", "Floor", "Log", "Round", "Sqrt", "Tanh")
_CHAINED = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Sum": "add",
    "Max": "maximum",
    "Min": "minimum",
}


def _chain(node: Node, function: str) -> Value:
    return reduce(lambda a, b: node.elementwise(call(function, X, Y), a, b), node.tensors())


@operator(*_CHAINED)
def chained(node: Node) -> Value:
    return _chain(node, _CHAINED[node.kind])


@operator("Mean", types=FLOATS)
def mean(node: Node) -> Value:
    return node.elementwise(divide(X, len(node.inputs)), _chain(node, "add"))


@operator(*_UNARY)
@operator(*_FLOAT_UNARY, types=FLOATS)
def unary(node: Node) -> Value:
    return node.elementwise(call(_UNARY.get(node.kind, node.kind.lower()), X), node.tensor(0))


@operator("Reciprocal", types=FLOATS)
def reciprocal(node: Node) -> Value:
    return node.elementwise(divide(1.0, X), node.tensor(0))


@operator("Sign")
def sign(node: Node) -> Value:
    x = node.tensor(0)
    if x.dtype.kind == "u":
        return node.elementwise(minimum(X, 1), x)
    # Zero and NaN are their own signs.
    return node.elementwise(where(less(X, 0), Literal(-1, x.dtype.name), where(less(0, X), 1, X)), x)


@operator("Pow", types=FLOATS)
def raised(node: Node) -> Value:
    x, exponent = node.tensors()
    if exponent.data is not None and exponent.size == 1:
        # The exponent stays an operand, since it may add axes.
        return node.elementwise(power(X, float(exponent.data.item())), x, exponent)
    return node.elementwise(
        call("power", X, Y if exponent.dtype == FLOAT32 else convert(Y, FLOAT32)), x, exponent
    )


@operator("Mod", types=INTEGERS, fmod=Attribute.INT)
def modulo(node: Node) -> Value:
    x, y = node.tensors()
    remainder = subtract(X, multiply(divide(X, Y), Y))  # it has the sign of x
    if x.dtype.kind == "i" and not node.attribute("fmod"):
        signs_differ = not_(equal(less(remainder, 0), less(Y, 0)))
        remainder = where(both(signs_differ, not_(equal(remainder, 0))), add(remainder, Y), remainder)
    return node.elementwise(remainder, x, y)
