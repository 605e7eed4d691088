"""Take operations apart, so that the passes that change arithmetic have few cases. `fuse` joins them again.

Afterwards nothing has an epilogue, and a reduction has no expression. An elementwise operation is one call,
or a *curve*: a function of one float that needs a table. Only curves divide floats. A convolution
has no factors and pads with 0 or not at all, and a matrix product has its constant on the right.
"""

from dataclasses import replace

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.expression import (
    FUNCTIONS,
    IDENTITY,
    Call,
    Expression,
    Literal,
    Operand,
    call,
    calls,
    result_type,
)
from tropc.ir.graph import Graph
from tropc.ir.operations import (
    FLOAT32,
    LINEAR,
    Contraction,
    Convolution,
    Elementwise,
    MatMul,
    Operation,
    Reduce,
    Value,
    single_call,
)


def _bends(node: Call) -> bool:
    if node.function == "divide":
        return not isinstance(node.arguments[1], Literal)
    return node.function != "multiply" and FUNCTIONS[node.function].multiplies


def is_curve(op: Elementwise) -> bool:
    return len(op.operands) == 1 and op.output.dtype == FLOAT32 and any(map(_bends, calls(op.expression)))


def arguments_of(op: Elementwise) -> list[Value]:
    """Of one that is split, and no curve."""
    called = single_call(op)
    assert called
    return called[1]


def _without_leaky_choice(node: Expression) -> Expression:
    """A choice looks like a jump to the error analysis, and this one has none."""
    match node:
        case Call("where", (Call("less", (x, Literal(0))), Call("multiply", (left, slope)), right)):
            if x == left == right:
                return call("add", call("maximum", x, 0), call("multiply", call("minimum", x, 0), slope))
    return node


class _Expressions:
    def __init__(self, builder: Builder, operands: tuple[Value, ...]) -> None:
        self._builder, self._operands = builder, operands
        self._values: dict[Expression, Value] = {Operand(i): value for i, value in enumerate(operands)}

    def _is_float(self, node: Expression) -> bool:
        return result_type(node, [value.dtype for value in self._operands]) == FLOAT32

    def _variable(self, node: Expression) -> Expression:
        """The innermost float through which alone `node` depends on its operands; else `node` itself."""
        arguments = node.arguments if isinstance(node, Call) else ()
        variables = {self._variable(each) for each in arguments if not isinstance(each, Literal)}
        return next(iter(variables)) if len(variables) == 1 and self._is_float(*variables) else node

    def _in_terms_of(self, node: Expression, variable: Expression) -> Expression:
        if node == variable or not isinstance(node, Call):
            return IDENTITY if node == variable else node
        return call(node.function, *(self._in_terms_of(each, variable) for each in node.arguments))

    def _emit(self, node: Call) -> Value:
        builder, variable = self._builder, self._variable(node)
        curve = self._in_terms_of(node, variable)
        # A table has no entry for one point alone.
        singles_out = any(each.function == "equal" for each in calls(curve))
        if self._is_float(node) and any(map(_bends, calls(curve))) and not singles_out:
            return builder.elementwise(curve, self.value(variable))
        arguments = [
            each.value if isinstance(each, Literal) and not each.dtype else self.value(each)
            for each in node.arguments
        ]
        if node.function == "divide" and self._is_float(node):
            dividend, divisor = (
                each if isinstance(each, Value) else builder.array(each) for each in arguments
            )
            return builder.apply("multiply", dividend, builder.apply("divide", 1.0, divisor))
        return builder.apply(node.function, *arguments)

    def value(self, node: Expression) -> Value:
        if isinstance(node, Literal):
            return self._builder.array(node.value, node.dtype or FLOAT32)
        if node not in self._values:
            smooth = _without_leaky_choice(node)
            assert isinstance(smooth, Call)
            self._values[node] = self._emit(smooth)
        return self._values[node]


def _evaluated(builder: Builder, expression: Expression, operands: tuple[Value, ...]) -> Value:
    result = _Expressions(builder, operands).value(expression)
    shape = builder.broadcast(*(value.shape for value in operands))
    return result if result.shape == shape else builder.expand(result, shape)


def _with_factors_apart(builder: Builder, op: Convolution, scale: Value) -> Value:
    """Each channel's windows on their own, and then their sum as an ordinary product."""
    (batch, outputs, *positions), groups, channels = op.output.shape, op.groups, op.channels
    split = (groups, outputs // groups, channels)
    w = builder.transpose(builder.reshape(op.w, [*split, op.taps]), [0, 2, 1, 3])
    each = Value(op.output.name, (batch, outputs * channels, *positions))
    apart = replace(op, output=each, w=builder.reshape(w, [outputs * channels, 1, *op.w.shape[2:]]))
    windows = _contraction(builder, replace(apart, groups=groups * channels, scale=None))
    count = int(np.prod(positions))
    x = builder.transpose(
        builder.reshape(windows, [batch, groups, channels, split[1], count]), [0, 1, 3, 4, 2]
    )
    if op.arithmetic.channel == "sum":
        factors = builder.reshape(scale, [*split, 1])
        y = builder.emit(MatMul, [*x.shape[:-1], 1], arithmetic=LINEAR, x=x, w=factors)
    else:
        scaled = builder.apply("multiply", x, builder.reshape(scale, [*split[:2], 1, channels]))
        y = builder.reduce(scaled, op.arithmetic.channel, [4])
    return builder.reshape(y, op.output.shape)


def _contraction(builder: Builder, op: Contraction) -> Value:
    def swapped(value: Value) -> Value:
        rank = len(value.shape)
        return builder.transpose(value, [*range(rank - 2), rank - 1, rank - 2])

    if isinstance(op, Convolution) and op.scale:
        return _with_factors_apart(builder, op, op.scale)
    if isinstance(op, Convolution) and op.pad_value:
        x = builder.pad(op.x, ((0, 0), (0, 0), *op.pads), value=op.pad_value)
        return builder.like(op, FLOAT32, x=x, pads=((0, 0),) * len(op.pads), pad_value=0.0)
    if isinstance(op, MatMul) and op.x.data is not None and not op.arithmetic.masks:
        *leading, rows, columns = op.output.shape
        operands = {"arithmetic": op.arithmetic, "x": swapped(op.w), "w": swapped(op.x)}
        return swapped(builder.emit(MatMul, [*leading, columns, rows], FLOAT32, **operands))
    return builder.like(op, FLOAT32)


def _split(builder: Builder, op: Elementwise | Reduce | Contraction) -> Value:
    if isinstance(op, Elementwise):
        return _evaluated(builder, op.expression, op.operands)
    if isinstance(op, Reduce):
        terms = _evaluated(builder, op.expression, op.operands)
        bare = replace(op, expression=IDENTITY, operands=(terms,), epilogue=IDENTITY, extras=())
        total = builder.like(bare, terms.dtype)
    else:
        total = _contraction(builder, replace(op, epilogue=IDENTITY, extras=()))
    return _evaluated(builder, op.epilogue, (total, *op.extras))


def split_operations(graph: Graph) -> Graph:
    operations: list[Operation] = []
    for op in graph.operations:
        if isinstance(op, Elementwise | Reduce | Contraction):
            builder = Builder(op.name, op.kind, op.output.name)
            builder.define(op.output, _split(builder, op))
            operations += builder.emitted
        else:
            operations.append(op)
    return replace(graph, operations=tuple(operations))
