"""The operations of the graph. Each has one output, and all shapes are static."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tropc.ir.choice import Choice
from tropc.ir.expression import IDENTITY, Call, Expression, Operand, call, has_multiply, substitute
from tropc.ir.powers import Powers

Shape = tuple[int, ...]
Reducer = Literal["sum", "min", "max", "product"]
PadMode = Literal["constant", "reflect", "edge", "wrap"]
Pads = tuple[tuple[int, int], ...]

FLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)
INT8, INT16, INT32 = map(np.dtype, (np.int8, np.int16, np.int32))
REDUCER_IDENTITY: dict[Reducer, float] = {"sum": 0.0, "min": math.inf, "max": -math.inf, "product": 1.0}
REDUCER_FUNCTION: dict[Reducer, str] = {
    "sum": "add",
    "min": "minimum",
    "max": "maximum",
    "product": "multiply",
}


def identity_of(reducer: Reducer, dtype: np.dtype) -> float:
    """An integer type has its limits in place of the infinities."""
    identity = REDUCER_IDENTITY[reducer]
    if dtype.kind == "f":
        return identity
    return int(min(max(identity, np.iinfo(dtype).min), np.iinfo(dtype).max))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, compared by identity. It is a constant if it has `data`."""

    name: str
    shape: Shape
    dtype: np.dtype = FLOAT32
    data: np.ndarray | None = field(default=None, repr=False)

    @classmethod
    def constant(cls, name: str, data: np.ndarray) -> "Value":
        return cls(name, data.shape, data.dtype, data)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Arithmetic:
    """How a contraction combines input and weight, and then reduces the window and the channels.

    Everything follows IEEE arithmetic, and NaN propagates through min and max. With `masks`, a weight
    equal to the window's identity removes its tap, whatever the input holds.

    Integers have no masks, and whoever chose them has made sure that nothing overflows. Their products and
    sums are int32. Halves are only added to their weights and compared: factors and sums are float32.
    """

    combine: Literal["add", "multiply"]
    window: Reducer
    channel: Reducer
    masks: bool = False
    # The form of every weight, if a product is to be shifts and adds. Float weights are over 2^reach.
    powers: Powers | None = None
    # Whether floats may be compared as integers, if no sum is NaN; see `passes/integer_order.py`.
    orders_as_integers: bool = False
    winners_are_negative: bool = False  # if so, as unsigned ones, in reverse
    # The last two describe operands that are encoded for a kernel; see `passes/words.py`.
    product: Expression | None = None
    packed: np.dtype | None = None

    @property
    def term(self) -> Expression:
        """What is reduced, with $0 from x and $1 from w."""
        return self.product or call(self.combine, Operand(0), Operand(1))

    @property
    def multiplies(self) -> bool:
        return not self.powers and has_multiply(self.term)

    def total_type(self, operands: np.dtype) -> np.dtype:
        operands = self.packed or operands
        if operands == FLOAT16 and self.channel == "sum":
            return FLOAT32
        return INT32 if operands.kind == "i" and self.channel == "sum" else operands

    def __str__(self) -> str:
        return f"{self.combine}/{self.window}/{self.channel}"


LINEAR = Arithmetic("multiply", "sum", "sum")


@dataclass(frozen=True, kw_only=True, eq=False)
class Operation:
    """Operations with the same `name` and `kind` make up one layer, as users see it."""

    name: str
    kind: str  # the operator that users know it by, such as "TropicalConv"
    output: Value
    fused: tuple[str, ...] = ()  # the kinds of the operations merged into this one

    @property
    def inputs(self) -> tuple[Value, ...]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, eq=False)
class Contraction(Operation):
    """A reduction of `x` against `w`, which are floats or integers, of one type.

    In the epilogue, $0 is the reduced value, which is float32 for any floats, and $1... are `extras`, which
    broadcast to the output.
    """

    arithmetic: Arithmetic
    x: Value
    w: Value
    epilogue: Expression = IDENTITY
    extras: tuple[Value, ...] = ()
    choice: Choice | None = None  # from a tuning file

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x, self.w, *self.extras)

    @property
    def channels(self) -> int:
        """Channels reduced into each output element."""
        raise NotImplementedError

    @property
    def taps(self) -> int:
        return 1

    @property
    def reduced_axes(self) -> Shape:
        """Those of `w`."""
        raise NotImplementedError

    def per_output(self, array: np.ndarray) -> np.ndarray:
        """An array shaped like `w` but for reduced axes of length one, made to broadcast to the output."""
        return array

    def epilogue_after(self, total: Expression) -> Expression:
        """The epilogue, with `total` in place of the reduced value."""
        return substitute(self.epilogue, [total, *map(Operand, range(1, len(self.extras) + 1))])


@dataclass(frozen=True, kw_only=True, eq=False)
class Convolution(Contraction):
    """`x` is [N, groups*C, *spatial], `w` is [groups*O, C, *kernel], and `scale` is [groups*O, C].

    `scale` multiplies each window's result. Padded taps hold `pad_value`, or are skipped if it is None.
    """

    strides: Shape
    dilations: Shape
    pads: Pads
    groups: int = 1
    pad_value: float | None = None
    scale: Value | None = None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return super().inputs if self.scale is None else (*super().inputs, self.scale)

    @property
    def channels(self) -> int:
        return self.w.shape[1]

    @property
    def taps(self) -> int:
        return math.prod(self.w.shape[2:])

    @property
    def reduced_axes(self) -> Shape:
        return tuple(range(1, len(self.w.shape)))

    def per_output(self, array: np.ndarray) -> np.ndarray:
        return array[:, 0]


@dataclass(frozen=True, kw_only=True, eq=False)
class MatMul(Contraction):
    """`x` is [..., M, K] and `w` is [..., K, N]; the leading axes broadcast."""

    @property
    def channels(self) -> int:
        return self.x.shape[-1]

    @property
    def reduced_axes(self) -> Shape:
        return (len(self.w.shape) - 2,)


@dataclass(frozen=True, kw_only=True, eq=False)
class InnerProduct(Contraction):
    """`x` and `w` broadcast to the output's shape, followed by the reduced axes. `x` has every axis.

    So every result may have weights of its own, as in a stage of a CSPNN.
    """

    @property
    def reduced_shape(self) -> Shape:
        return self.x.shape[len(self.output.shape) :]

    @property
    def channels(self) -> int:
        return math.prod(self.reduced_shape)

    @property
    def reduced_axes(self) -> Shape:
        return tuple(range(len(self.w.shape) - len(self.reduced_shape), len(self.w.shape)))

    def per_output(self, array: np.ndarray) -> np.ndarray:
        return array.squeeze(self.reduced_axes)


@dataclass(frozen=True, kw_only=True, eq=False)
class Elementwise(Operation):
    """An expression over operands that broadcast as in NumPy."""

    expression: Expression
    operands: tuple[Value, ...]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.operands

    @property
    def expands(self) -> bool:
        """Whether broadcasting makes the result larger than every operand."""
        return all(operand.size < self.output.size for operand in self.operands)


def single_call(op: Operation | None) -> tuple[str, list[Value]] | None:
    """The function and arguments of an elementwise operation that is one call. Literals become constants."""
    if not isinstance(op, Elementwise) or not isinstance(op.expression, Call):
        return None
    leaves = [
        op.operands[each.index] if isinstance(each, Operand) else each
        for each in op.expression.arguments
        if not isinstance(each, Call)
    ]
    if len(leaves) < len(op.expression.arguments):
        return None
    sibling = next(leaf.dtype for leaf in reversed(leaves) if leaf.dtype is not None)
    return op.expression.function, [
        leaf
        if isinstance(leaf, Value)
        else Value.constant(op.output.name, np.asarray(leaf.value, leaf.dtype or sibling))
        for leaf in leaves
    ]


@dataclass(frozen=True, kw_only=True, eq=False)
class Reduce(Operation):
    """Reduces some axes of an expression over broadcast operands, without storing the expression.

    The output has the other axes, and may keep the reduced ones with length one. The expression is not of
    type bool. The epilogue is as in a contraction.
    """

    reducer: Reducer
    axes: Shape
    expression: Expression
    operands: tuple[Value, ...]
    epilogue: Expression = IDENTITY
    extras: tuple[Value, ...] = ()

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (*self.operands, *self.extras)

    @property
    def domain(self) -> Shape:
        return np.broadcast_shapes(*(operand.shape for operand in self.operands))


@dataclass(frozen=True, kw_only=True, eq=False)
class Concat(Operation):
    parts: tuple[Value, ...]
    axis: int

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.parts


@dataclass(frozen=True, kw_only=True, eq=False)
class Move(Operation):
    """Rearranges the elements of `x`, with no arithmetic."""

    x: Value

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x,)


@dataclass(frozen=True, kw_only=True, eq=False)
class Reshape(Move):
    """The same elements in row-major order, under the output's shape."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Transpose(Move):
    order: Shape


@dataclass(frozen=True, kw_only=True, eq=False)
class Pad(Move):
    """`numpy.pad`, with no negative pads."""

    pads: Pads
    mode: PadMode = "constant"
    value: float = 0.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Restride(Move):
    """Slices, flips, broadcasts and sliding windows. It costs nothing, being another view of `x`.

    The first element is `x[starts]`. With `steps[i] = (axis, step)`, one step along the output's axis i is
    `step` along that axis of `x`. A step of 0 repeats, whatever its axis.
    """

    starts: Shape
    steps: tuple[tuple[int, int], ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class Gather(Move):
    """`numpy.take`. Constant indices are in range and not negative; others are checked at run time."""

    indices: Value
    axis: int

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.x, self.indices)


@dataclass(frozen=True, kw_only=True, eq=False)
class Lookup(Gather):
    """From a constant vector, with int32 indices that are known to be in range."""


def selected_by(op: Operation) -> list[Value]:
    """What a move, a concatenation, or a plain min or max takes its elements from. Padding is a constant."""
    if isinstance(op, Pad) and op.mode == "constant":
        return [op.x, Value.constant(op.output.name, np.array(op.value, op.x.dtype))]
    return [op.x] if isinstance(op, Move) else list(op.inputs)
