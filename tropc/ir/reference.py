"""What each operation computes, in NumPy."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tropc.ir.expression import FUNCTIONS, evaluate
from tropc.ir.graph import Graph
from tropc.ir.operations import (
    FLOAT16,
    FLOAT32,
    INT32,
    REDUCER_FUNCTION,
    REDUCER_IDENTITY,
    Arithmetic,
    Concat,
    Contraction,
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


# A product's terms are made this many at a time.
_CHUNK_ELEMENTS = 1 << 18


def _terms(arithmetic: Arithmetic, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    terms = FUNCTIONS[arithmetic.combine].reference(x, w)
    masked = arithmetic.masks and w == REDUCER_IDENTITY[arithmetic.window]
    return np.where(masked, w, terms) if np.any(masked) else terms


def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NumPy is slow at integer products, and float64 holds every int32."""
    return a @ b if a.dtype.kind == "f" else (a.astype(float) @ b.astype(float)).astype(INT32)


def _reduce_channels(arithmetic: Arithmetic, terms: np.ndarray, axis: int) -> np.ndarray:
    return _REDUCERS[arithmetic.channel].reduce(terms, axis, arithmetic.total_type(terms.dtype))


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(FLOAT32) if array.dtype == FLOAT16 else array


def _rounded(op: Contraction, windows: np.ndarray) -> np.ndarray:
    """NumPy is slow at halves. Rounding keeps order, so it can wait until a window's winner is known."""
    return _widened(windows.astype(FLOAT16)) if op.x.dtype == FLOAT16 else windows


def tap_slices(op: Convolution) -> Iterator[Any]:
    """For each tap, the index of what it reads in the padded input."""
    for tap in np.ndindex(op.w.shape[2:]):
        axes = zip(tap, op.dilations, op.output.shape[2:], op.strides, strict=True)
        yield ..., *(slice(t * d, t * d + (count - 1) * stride + 1, stride) for t, d, count, stride in axes)


def counted_taps(op: Convolution) -> np.ndarray:
    """[taps, positions]: whether the tap counts there, or falls on padding that is skipped."""
    counted = np.pad(np.ones(op.x.shape[2:], bool), op.pads, constant_values=op.pad_value is not None)
    return np.stack([counted[reached].ravel() for reached in tap_slices(op)])


def _convolve(op: Convolution, x: np.ndarray, w: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    arithmetic, by_channel = op.arithmetic, (op.groups, -1, op.channels, 1)
    x = np.pad(x, ((0, 0), (0, 0), *op.pads), constant_values=op.pad_value or 0)
    taps = (x[reached].reshape(len(x), op.groups, 1, op.channels, -1) for reached in tap_slices(op))
    if arithmetic.combine == "multiply":
        columns = np.stack(list(taps), 4).reshape(len(x), op.groups, op.channels * op.taps, -1)
        return _matmul(w.reshape(op.groups, -1, op.channels * op.taps), columns).reshape(op.output.shape)

    def terms(tap: np.ndarray, weight: np.ndarray, counted: np.ndarray) -> np.ndarray:
        sums = _terms(arithmetic, tap, weight.reshape(by_channel))
        if not counted.all():
            sums[..., ~counted] = REDUCER_IDENTITY[arithmetic.window]
        return sums

    every_tap = map(terms, taps, w.reshape(-1, op.taps).T, counted_taps(op))
    windows = _rounded(op, reduce(lambda a, b: _REDUCERS[arithmetic.window](a, b, out=a), every_tap))
    if scale is not None:
        windows = windows * scale.reshape(by_channel)
    return _reduce_channels(arithmetic, windows, 3).reshape(op.output.shape)


def _multiply(op: MatMul, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    if op.arithmetic.combine == "multiply":
        return _matmul(x, w)
    step = max(1, _CHUNK_ELEMENTS // op.output.size)
    chunks = (
        _rounded(op, _terms(op.arithmetic, x[..., k : k + step, None], w[..., None, k : k + step, :]))
        for k in range(0, op.channels, step)
    )
    return reduce(_REDUCERS[op.arithmetic.channel], (_reduce_channels(op.arithmetic, c, -2) for c in chunks))


def run_operation(op: Operation, known: Mapping[Value, np.ndarray]) -> np.ndarray:
    def array(value: Value) -> np.ndarray:
        found = known[value] if value.data is None else value.data
        return _widened(found) if isinstance(op, Contraction) else found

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
                x = array(op.x)
                terms = _rounded(
                    op, _terms(op.arithmetic, x.astype(op.arithmetic.total_type(x.dtype)), array(op.w))
                )
                reduced = _reduce_channels(op.arithmetic, terms.reshape(*op.output.shape, -1), -1)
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


def every_value(graph: Graph, inputs: Sequence[np.ndarray]) -> dict[Value, np.ndarray]:
    known = {port.value: array for port, array in zip(graph.inputs, inputs, strict=True)}
    for operation in graph.operations:
        known[operation.output] = run_operation(operation, known)
    return known


def run_graph(graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    known = every_value(graph, inputs)
    return [known[port.value] if port.value.data is None else port.value.data for port in graph.outputs]
