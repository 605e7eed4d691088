"""Activations. Each is one expression, which keeps NaN and does not overflow on the way to its result."""

import math
from collections.abc import Callable

from tropc.frontend.node import FLOATS, Attribute, Node, operator
from tropc.frontend.translate.formulas import (
    X,
    Y,
    absolute,
    add,
    divide,
    exp,
    less,
    log_one_plus,
    maximum,
    minimum,
    multiply,
    negative,
    subtract,
    tanh,
    where,
)
from tropc.ir.expression import Expression, Operand, call
from tropc.ir.operations import Value

Formula = Callable[..., Expression]


def _activation(name: str, *parameters: str) -> Callable[[Formula], Formula]:
    """Declare a formula in X, which takes the node's float attributes named in `parameters`."""

    def declare(formula: Formula) -> Formula:
        @operator(name, types=FLOATS, attributes=dict.fromkeys(parameters, Attribute.FLOAT))
        def translate(node: Node) -> Value:
            return node.elementwise(formula(*map(node.attribute, parameters)), node.tensor(0))

        return formula

    return declare


@operator("Relu")
def relu(node: Node) -> Value:
    return node.elementwise(maximum(X, 0), node.tensor(0))


@operator("Clip", min=Attribute.FLOAT, max=Attribute.FLOAT)
def clip(node: Node) -> Value:
    expression: Expression = X
    operands = [node.tensor(0)]
    for name, limit in (("min", maximum), ("max", minimum)):
        # As attributes, before opset 11, the bounds default to the largest finite floats.
        if bound := node.array(node.attribute(name)) if node.opset < 11 else node.named(name):
            expression = limit(expression, Operand(len(operands)))
            operands.append(bound)
    return operands[0] if expression == X else node.elementwise(expression, *operands)


@_activation("LeakyRelu", "alpha")
def leaky_relu(slope: Expression | float) -> Expression:
    return where(less(X, 0), multiply(X, slope), X)


@operator("PRelu")
def parametric_relu(node: Node) -> Value:
    x, slope = node.tensors()
    node.check_broadcast(slope, x.shape)
    return node.elementwise(leaky_relu(Y), x, slope)


@_activation("ThresholdedRelu", "alpha")
def thresholded_relu(alpha: float) -> Expression:
    return where(less(alpha, X), X, 0.0)


@_activation("Shrink", "lambd", "bias")
def shrink(threshold: float, bias: float) -> Expression:
    return where(less(X, -threshold), add(X, bias), where(less(threshold, X), subtract(X, bias), 0.0))


@_activation("Sigmoid")
def sigmoid(x: Expression = X) -> Expression:
    return divide(1.0, add(exp(negative(x)), 1.0))


@_activation("Swish", "alpha")
def swish(alpha: float) -> Expression:
    return multiply(X, sigmoid(X if alpha == 1 else multiply(X, alpha)))


@_activation("HardSigmoid", "alpha", "beta")
def hard_sigmoid(alpha: float, beta: float) -> Expression:
    return minimum(maximum(add(multiply(X, alpha), beta), 0.0), 1.0)


@_activation("HardSwish")
def hard_swish() -> Expression:
    return multiply(X, hard_sigmoid(1 / 6, 0.5))


@_activation("Elu", "alpha")
def elu(alpha: float, exponent: Expression = X) -> Expression:
    return where(less(X, 0), multiply(subtract(exp(exponent), 1.0), alpha), X)


@_activation("Selu", "alpha", "gamma")
def selu(alpha: float, gamma: float) -> Expression:
    return multiply(elu(alpha), gamma)


@_activation("Celu", "alpha")
def celu(alpha: float) -> Expression:
    return elu(alpha, divide(X, alpha))


@_activation("Softplus")
def softplus() -> Expression:
    return add(maximum(X, 0.0), log_one_plus(exp(negative(absolute(X)))))


@_activation("Mish")
def mish() -> Expression:
    return multiply(X, tanh(softplus()))


@_activation("Softsign")
def softsign() -> Expression:
    return divide(X, add(absolute(X), 1.0))


@operator("Gelu", types=FLOATS, approximate=Attribute.STRING)
def gelu(node: Node) -> Value:
    if node.choice("approximate", ("none", "tanh")) == "tanh":
        cubic = multiply(X, add(multiply(multiply(X, X), 0.044715), 1.0))
        gate = sigmoid(multiply(cubic, math.sqrt(8 / math.pi)))  # (1 + tanh(z)) / 2 is sigmoid(2z)
    else:
        gate = add(multiply(call("erf", multiply(X, math.sqrt(0.5))), 0.5), 0.5)
    return node.elementwise(multiply(X, gate), node.tensor(0))
