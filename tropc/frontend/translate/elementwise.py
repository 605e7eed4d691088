"""Arithmetic and activations."""

from functools import reduce

from tropc.frontend.node import Attribute, Node, operator
from tropc.ir.expression import Expression, Operand, call
from tropc.ir.operations import Value

X, Y = Operand(0), Operand(1)

_UNARY = {"Abs": call("absolute", X), "Neg": call("negative", X), "Relu": call("maximum", X, 0)}
_FOLDED = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Sum": "add",
    "Max": "maximum",
    "Min": "minimum",
}


@operator(*_UNARY)
def unary(node: Node) -> Value:
    return node.elementwise(_UNARY[node.proto.op_type], node.tensor(0))


@operator(*_FOLDED)
def folded(node: Node) -> Value:
    expression = call(_FOLDED[node.proto.op_type], X, Y)
    return reduce(lambda a, b: node.elementwise(expression, a, b), map(node.tensor, range(len(node.inputs))))


@operator("LeakyRelu", alpha=Attribute.FLOAT)
def leaky_relu(node: Node) -> Value:
    leaked = call("multiply", X, node.attribute("alpha", 0.01))
    return node.elementwise(call("where", call("less", X, 0), leaked, X), node.tensor(0))


@operator("Clip", min=Attribute.FLOAT, max=Attribute.FLOAT)
def clip(node: Node) -> Value:
    expression: Expression = X
    operands = [node.tensor(0)]
    for index, name, function in ((1, "min", "maximum"), (2, "max", "minimum")):
        if bound := node.optional(index):
            expression = call(function, expression, Operand(len(operands)))
            operands.append(bound)
        elif node.attribute(name) is not None:
            expression = call(function, expression, node.attribute(name))
    return node.elementwise(expression, *operands)
