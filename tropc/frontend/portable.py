"""The `ai.tropc` operators spelt in standard ONNX operators.

The bodies read every shape, and even the rank, at run time, so one function serves any operands.
They accumulate in loops, which keeps the file small and the memory near the size of the result.
They use Max and Min, never ReduceMax and ReduceMin, through which onnxruntime loses NaN.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tropc.ir.stages import SEMIRINGS, STAGE_ORDER

OLDEST_OPSET = 13  # Unsqueeze has taken its axes as an input since this one.
_CAST_LIKE_OPSET = 15

_COMBINERS = {"min": "Min", "max": "Max", "sum": "Add"}
_IDENTITIES = {"min": math.inf, "max": -math.inf, "sum": 0.0}
_END = np.iinfo(np.int64).max

# A matrix product takes up to this many terms a step, while they fit in this many elements.
_MOST_LANES = 64
_LANE_ELEMENTS = 1 << 16

# The name of a value, or an int64 constant.
Operand = str | int | Sequence[int]


class Body:
    """The nodes of a function under construction. `body.Add(a, b)` appends one and names its result."""

    def __init__(self, opset: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._opset = opset
        self._names = (f"v{number}" for number in itertools.count())

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        return partial(self.apply, op_type)

    def apply(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        inputs = [o if isinstance(o, str) else self._constant(np.array(o, np.int64)) for o in operands]
        result = next(self._names)
        self.nodes.append(helper.make_node(op_type, inputs, [result], **attributes))
        return result

    def scalar(self, value: float, like: str) -> str:
        """A constant of the type of `like`, or float32 in the opsets that cannot say so."""
        constant = self._constant(np.array(value, np.float32))
        return self.CastLike(constant, like) if self._opset >= _CAST_LIKE_OPSET else constant

    def join(self, *vectors: Operand) -> str:
        return self.Concat(*vectors, axis=0)

    def fold(self, reduction: str, count: str, initial: str, term: Callable[[str], str]) -> str:
        """Reduce `initial` with `term(i)` for every i below `count`."""
        index, running, total = itertools.islice(self._names, 3)

        def step() -> list[str]:
            return [self.Identity(running), self.apply(_COMBINERS[reduction], total, term(index))]

        inputs = [
            helper.make_tensor_value_info(index, TensorProto.INT64, []),
            helper.make_tensor_value_info(running, TensorProto.BOOL, []),
            helper.make_empty_tensor_value_info(total),
        ]
        always = self._constant(np.array(True))
        return self.Loop(self.Squeeze(count), always, initial, body=self._subgraph(inputs, step))

    def choose(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        return self.If(
            condition,
            then_branch=self._subgraph([], lambda: [then()]),
            else_branch=self._subgraph([], lambda: [otherwise()]),
        )

    def _constant(self, value: np.ndarray) -> str:
        return self.Constant(value=numpy_helper.from_array(value))

    def _subgraph(self, inputs: list[onnx.ValueInfoProto], build: Callable[[], list[str]]) -> onnx.GraphProto:
        outer, self.nodes = self.nodes, []
        outputs = [helper.make_empty_tensor_value_info(name) for name in build()]
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, next(self._names), inputs, outputs)


@dataclass(frozen=True)
class PortableConv:
    """One configuration of TropicalConv. The fields are the node's attributes."""

    window: str
    channel: str
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    group: int = 1
    pad_value: float | None = None

    def emit(self, op: Body, x: str, w: str, b: str = "", s: str = "") -> str:
        """Loop over a group's channels and, inside, over taps, on arrays of [N, group, O/group, points]."""
        x_shape, w_shape = op.Shape(x), op.Shape(w)
        batch = op.Gather(x_shape, [0])
        outputs, channels = op.Gather(w_shape, [0]), op.Gather(w_shape, [1])
        kernel = op.Slice(w_shape, [2], [_END])
        groups = op.join([self.group], op.Div(outputs, self.group))

        identity = op.scalar(_IDENTITIES[self.window], like=x)
        padded = self._pad(op, x, identity if self.pad_value is None else op.scalar(self.pad_value, like=x))
        extent = op.Slice(op.Shape(padded), [2], [_END])
        images = op.Reshape(padded, op.join(batch, [self.group], channels, extent))

        # Tap t reads the slice from starts[t] to ends[t]. NonZero lists the taps' coordinates in order.
        dilations = self.dilations or 1
        strides = op.Expand(self.strides or 1, op.Shape(kernel))
        axes = op.Slice([2, 3, 4], [0], op.Shape(kernel))
        span = op.Sub(extent, op.Mul(op.Sub(kernel, 1), dilations))
        size = op.Add(op.Div(op.Sub(span, 1), strides), 1)
        starts = op.Mul(op.Transpose(op.NonZero(op.Expand(1, kernel)), perm=[1, 0]), dilations)
        ends = op.Add(starts, span)

        def under(tap: str, image: str) -> str:
            patch = op.Slice(image, op.Gather(starts, tap), op.Gather(ends, tap), axes, strides)
            return op.Reshape(patch, patch_shape)

        taps, points = op.ReduceProd(kernel), op.ReduceProd(size)
        patch_shape = op.join([0, 0, 1], points)
        total_shape = op.join(batch, groups, points)
        weights = op.Transpose(op.Reshape(w, op.join(groups, channels, taps, [1])), perm=[2, 3, 0, 1, 4])
        factors = s and op.Reshape(s, op.join(groups, channels, [1]))
        empty_window = op.Expand(identity, total_shape)
        empty_total = op.Expand(op.scalar(_IDENTITIES[self.channel], like=x), total_shape)

        def contract(skip: bool) -> str:
            outside = self._padding_marks(op, x_shape) if skip else None

            def window(channel: str) -> str:
                image, filters = op.Gather(images, channel, axis=2), op.Gather(weights, channel)

                def term(tap: str) -> str:
                    weight = op.Gather(filters, tap)
                    value = op.Add(under(tap, image), weight)
                    if skip:
                        value = op.Where(op.Equal(weight, identity), identity, value)
                    if outside:
                        value = op.Where(under(tap, outside), identity, value)
                    return value

                best = op.fold(self.window, taps, empty_window, term)
                return op.Mul(op.Gather(factors, channel, axis=2), best) if factors else best

            return op.fold(self.channel, channels, empty_total, window)

        # Skipping is slow, and finite weights need none: they mask nothing, and leave padding infinite.
        has_infinite_weight = op.IsNaN(op.ReduceSum(op.Sub(w, w), keepdims=0))
        y = op.choose(has_infinite_weight, partial(contract, skip=True), partial(contract, skip=False))
        if b:
            y = op.Add(y, op.Reshape(b, op.join(groups, [1])))
        return op.Reshape(y, op.join(batch, outputs, size))

    def _pad(self, op: Body, image: str, value: Operand) -> str:
        if not any(self.pads):
            return image
        rank = len(self.pads) // 2
        return op.Pad(image, [0, 0, *self.pads[:rank], 0, 0, *self.pads[rank:]], value)

    def _padding_marks(self, op: Body, x_shape: str) -> str | None:
        """A one-channel image that is true on the padding to skip, if there is any."""
        if self.pad_value is not None or not any(self.pads):
            return None
        blank = op.Expand(0, op.join([1, 1], op.Slice(x_shape, [2], [_END])))
        return op.Equal(self._pad(op, blank, 1), 1)


@dataclass(frozen=True)
class PortableMatMul:
    """One configuration of TropicalMatMul. The field is the node's attribute."""

    reduce: str

    def emit(self, op: Body, a: str, b: str) -> str:
        """Loop over the inner axis, several terms abreast so that a small result takes few steps."""
        a_shape, b_shape = op.Shape(a), op.Shape(b)
        depth = op.Gather(a_shape, [-1])
        matrix_rank = op.Max(op.Shape(b_shape), 2)  # A vector B becomes one column.
        matrix = op.Reshape(b, op.Slice(op.join(b_shape, [1]), [0], matrix_rank))
        left, right = op.Unsqueeze(a, [-1]), op.Unsqueeze(matrix, [-3])

        def terms(start: Operand, count: Operand) -> str:
            """[..., M, count, N]"""
            end = op.Add(start, count)
            return op.Add(op.Slice(left, start, end, [-2]), op.Slice(right, start, end, [-2]))

        first = terms([0], [1])
        affordable = op.Div(_LANE_ELEMENTS, op.Max(op.Size(first), 1))
        lanes = op.Max(op.Min(affordable, depth, _MOST_LANES), 1)
        steps = op.Div(op.Add(depth, op.Sub(lanes, 1)), lanes)
        # The last step overlaps the one before: min and max do not mind meeting a term twice.
        last = op.Sub(depth, lanes)
        abreast = op.fold(
            self.reduce, steps, terms([0], lanes), lambda i: terms(op.Min(op.Mul(i, lanes), last), lanes)
        )
        lane = partial(op.Gather, abreast, axis=-2)
        y = op.fold(self.reduce, lanes, lane(0), lane)

        # A vector operand contributes no axis: its slice here is empty.
        rows = op.Slice(a_shape, [-2], [-1])
        columns = op.Slice(b_shape, op.Sub(matrix_rank, 1), [_END])
        return op.Reshape(y, op.join(op.Slice(op.Shape(first), [0], [-3]), rows, columns))


@dataclass(frozen=True)
class PortableCSPNN:
    """One configuration of CSPNN. The field is the node's attribute."""

    semiring: str

    def emit(self, op: Body, x: str, *weights: str) -> str:
        for w in weights:
            x = self._stage(op, x, w)
        return x

    def _stage(self, op: Body, x: str, w: str) -> str:
        """Loop over a block's positions, on arrays of [N, ay, ry, ax, rx], as `ir/stages.py` names them."""
        x_shape, w_shape, reduction = op.Shape(x), op.Shape(w), SEMIRINGS[self.semiring].channel
        batch, height, width = (op.Gather(x_shape, [axis]) for axis in range(3))
        qy, qx, jy, jx, ly, lx, uy, ux, vy, vx = (op.Gather(w_shape, [axis]) for axis in range(10))
        ay, ry, ax, rx, count = (op.Mul(*pair) for pair in ((qy, vy), (ly, jy), (qx, vx), (lx, jx), (uy, ux)))

        by, bx = op.Div(height, op.Mul(ry, uy)), op.Div(width, op.Mul(rx, ux))  # 1, unless planes switch
        digits = op.Transpose(
            op.Reshape(x, op.join(batch, by, ry, uy, bx, rx, ux)), perm=[0, 3, 6, 1, 2, 4, 5]
        )
        # The batch stays first, where Reshape's copying of a size of 0 is right for an empty one.
        blocks = op.Reshape(digits, op.join(batch, count, by, ry, bx, rx))
        positions_first = op.Transpose(w, perm=[*STAGE_ORDER[-2:], *STAGE_ORDER[:-2]])
        kernels = op.Reshape(positions_first, op.join(count, ay, ry, ax, rx))

        def term(position: str) -> str:
            combine = "Mul" if reduction == "sum" else "Add"
            return op.apply(combine, op.Gather(blocks, position, axis=1), op.Gather(kernels, position))

        empty = op.Expand(op.scalar(_IDENTITIES[reduction], like=x), op.join(batch, ay, ry, ax, rx))
        y = op.fold(reduction, count, empty, term)
        return op.Reshape(y, op.join(batch, op.Mul(ay, ry), op.Mul(ax, rx)))
