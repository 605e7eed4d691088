"""What each operation computes, in NumPy."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tropc.ir.expression import FUNCTIONS, evaluate
from tropc.ir.graph import Graph
from tropc.ir.operations import (
    REDUCER_FUNCTION,
    REDUCER_IDENTITY,
    Concat,
    Convolution,
    Elementwise,
    Gather,
    InnerProduct,
    MatMul,
    Operation,
    Pad,
    Reduce,
    Reshape,
    Restride,
    Transpose,
    Value,
)
from tropc.ir.view import View

_REDUCERS: dict[str, Any] = {reducer: FUNCTIONS[name].reference for reducer, name in REDUCER_FUNCTION.items()}


def _convolve(op: Convolution, x: np.ndarray, w: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    arithmetic, positions = op.arithmetic, op.output.shape[2:]
    identity = np.float32(REDUCER_IDENTITY[arithmetic.window])
    counted = np.pad(np.ones(x.shape[2:], bool), op.pads, constant_values=op.pad_value is not None)
    x = np.pad(x, ((0, 0), (0, 0), *op.pads), constant_values=op.pad_value or 0)
    x = x.reshape(len(x), op.groups, 1, op.channels, *x.shape[2:])
    per_channel = (op.groups, -1, op.channels, *(1 for _ in positions))

    def terms(tap: tuple[int, ...]) -> np.ndarray:
        reached: Any = tuple(
            slice(t * dilation, t * dilation + (count - 1) * stride + 1, stride)
            for t, dilation, count, stride in zip(tap, op.dilations, positions, op.strides, strict=True)
        )
        weight = w.T[tap[::-1]].T.reshape(per_channel)
        kept = counted[reached] & (weight != identity if arithmetic.masks else True)
        return np.where(kept, FUNCTIONS[arithmetic.combine].reference(x[(..., *reached)], weight), identity)

    windows = reduce(_REDUCERS[arithmetic.window], map(terms, np.ndindex(w.shape[2:])))
    if scale is not None:
        windows = windows * scale.reshape(per_channel)
    return reduce(_REDUCERS[arithmetic.channel], np.moveaxis(windows, 3, 0)).reshape(op.output.shape)


def _multiply(op: MatMul, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    combine = FUNCTIONS[op.arithmetic.combine].reference
    identity = np.float32(REDUCER_IDENTITY[op.arithmetic.window])

    def terms(k: int) -> np.ndarray:
        weight = w[..., None, k, :]
        return np.where(
            (weight == identity) & op.arithmetic.masks, identity, combine(x[..., :, k, None], weight)
        )

    return reduce(_REDUCERS[op.arithmetic.channel], map(terms, range(op.channels)))


def run_operation(op: Operation, known: Mapping[Value, np.ndarray]) -> np.ndarray:
    def array(value: Value) -> np.ndarray:
        return known[value] if value.data is None else value.data

    with np.errstate(all="ignore"):
        match op:
            case Convolution():
                reduced = _convolve(op, array(op.x), array(op.w), array(op.scale) if op.scale else None)
                return evaluate(op.epilogue, [reduced, *map(array, op.extras)])
            case MatMul():
                return evaluate(
                    op.epilogue, [_multiply(op, array(op.x), array(op.w)), *map(array, op.extras)]
                )
            case InnerProduct():
                terms = FUNCTIONS[op.arithmetic.combine].reference(array(op.x), array(op.w))
                reduced = _REDUCERS[op.arithmetic.channel].reduce(terms.reshape(*op.output.shape, -1), -1)
                return evaluate(op.epilogue, [reduced, *map(array, op.extras)])
            case Elementwise():
                return np.broadcast_to(
                    evaluate(op.expression, list(map(array, op.operands))), op.output.shape
                )
            case Reduce():
                terms = np.broadcast_to(evaluate(op.expression, list(map(array, op.operands))), op.domain)
                reduced = _REDUCERS[op.reducer].reduce(terms, op.axes, terms.dtype).reshape(op.output.shape)
                return evaluate(op.epilogue, [reduced, *map(array, op.extras)])
            case Concat():
                return np.concatenate(list(map(array, op.parts)), op.axis)
            case Restride():
                x = array(op.x)
                return View.of(x).restride(op.output.shape, op.starts, op.steps).select(x.ravel())
            case Gather():
                return np.take(array(op.x), array(op.indices), op.axis)
            case Reshape():
                return array(op.x).reshape(op.output.shape)
            case Transpose():
                return array(op.x).transpose(op.order)
            case Pad(mode="constant"):
                return np.pad(array(op.x), op.pads, constant_values=op.value)
            case Pad():
                return np.pad(array(op.x), op.pads, op.mode)
    raise TypeError(op)


def run_graph(graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    known = {port.value: array for port, array in zip(graph.inputs, inputs, strict=True)}
    for operation in graph.operations:
        known[operation.output] = run_operation(operation, known)
    return [known[port.value] if port.value.data is None else port.value.data for port in graph.outputs]
