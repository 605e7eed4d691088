"""Emit the operations of one layer, working out shapes and types, and folding what is constant."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tropc.ir.expression import IDENTITY, Expression, Literal, Operand, call, result_type, substitute
from tropc.ir.operations import (
    FLOAT32,
    Concat,
    Elementwise,
    Gather,
    Operation,
    Pad,
    PadMode,
    Pads,
    Reduce,
    Reducer,
    Reshape,
    Restride,
    Transpose,
    Value,
)
from tropc.ir.progressions import fit_progressions
from tropc.ir.reference import run_operation


class Builder:
    """Callers check their arguments: nothing here refuses. An empty result is always a constant."""

    def __init__(self, name: str, kind: str, value_name: str) -> None:
        self.name, self.kind, self.value_name = name, kind, value_name
        self.emitted: list[Operation] = []

    @classmethod
    def for_layer_of(cls, op: Operation, emitted: list[Operation]) -> "Builder":
        """One that adds to `emitted`, for a pass that rewrites `op`."""
        builder = cls(op.name, op.kind, op.output.name)
        builder.emitted = emitted
        return builder

    def define(self, output: Value, result: Value) -> None:
        """Make `result` known as `output`, which has its type and size."""
        if self.emitted and self.emitted[-1].output is result and result.shape == output.shape:
            self.emitted[-1] = replace(self.emitted[-1], output=output)
        else:
            self.emitted.append(Reshape(name=self.name, kind=self.kind, output=output, x=result))

    def broadcast(self, *shapes: Sequence[int]) -> tuple[int, ...]:
        return np.broadcast_shapes(*shapes)

    def emit(
        self, cls: type[Operation], shape: Sequence[int], dtype: np.dtype = FLOAT32, **fields: Any
    ) -> Value:
        """Add an operation, or evaluate it now if all of its inputs are constants."""
        output = Value(self.value_name, tuple(map(int, shape)), dtype)
        if not output.size:
            return replace(output, data=np.empty(output.shape, dtype))
        operation = cls(name=self.name, kind=self.kind, output=output, **fields)
        if all(value.data is not None for value in operation.inputs):
            return replace(output, data=np.asarray(run_operation(operation, {})))
        self.emitted.append(operation)
        return output

    def ending_in(self, output: Value) -> list[Operation]:
        """What was emitted, with the last operation giving `output`, so that it can replace another."""
        return [*self.emitted[:-1], replace(self.emitted[-1], output=output)]

    def array(self, data: Any, dtype: Any = FLOAT32) -> Value:
        return Value.constant(self.value_name, np.asarray(data, dtype))

    def elementwise(self, expression: Expression, *values: Value) -> Value:
        """Operand i of `expression` is `values[i]`. Constants of one element become literals."""
        shape = self.broadcast(*(value.shape for value in values))
        dtype = result_type(expression, [value.dtype for value in values])
        tensors = list(dict.fromkeys(value for value in values if value.data is None or value.size != 1))
        operands = [
            Literal(value.data.item(), value.dtype.name)
            if value.data is not None and value.size == 1
            else Operand(tensors.index(value))
            for value in values
        ]
        return self.emit(
            Elementwise, shape, dtype, expression=substitute(expression, operands), operands=tuple(tensors)
        )

    def apply(self, function: str, *arguments: Value | float) -> Value:
        """One function, of tensors and of numbers that take their type."""
        values = [argument for argument in arguments if isinstance(argument, Value)]
        operands = (Operand(values.index(each)) if isinstance(each, Value) else each for each in arguments)
        return self.elementwise(call(function, *operands), *values)

    def like(self, op: Operation, dtype: np.dtype, **fields: Any) -> Value:
        """`op` again, with a result of another type, and some fields changed."""
        output = Value(self.value_name, op.output.shape, dtype)
        self.emitted.append(replace(op, name=self.name, kind=self.kind, output=output, **fields))
        return output

    def select_from(self, op: Operation, values: Sequence[Value]) -> Value:
        """`op` again, which only moves or picks elements, on `values` of another type.

        They take the places of `selected_by(op)`.
        """
        fields: dict[str, object] = {"x": values[0]}
        if isinstance(op, Concat | Reduce):
            fields = {"parts" if isinstance(op, Concat) else "operands": tuple(values)}
        elif isinstance(op, Pad) and op.mode == "constant":
            assert values[1].data is not None
            fields["value"] = values[1].data.item()
        return self.like(op, values[0].dtype, **fields)

    def reduce(self, x: Value, reducer: Reducer, axes: Sequence[int], *, keep_axes: bool = False) -> Value:
        """`x` is not empty, and `axes` are not negative."""
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keep_axes or axis not in axes]
        return self.emit(
            Reduce,
            shape,
            x.dtype,
            reducer=reducer,
            axes=tuple(sorted(axes)),
            expression=IDENTITY,
            operands=(x,),
        )

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.emit(Reshape, shape, x.dtype, x=x)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return self.emit(Transpose, [x.shape[axis] for axis in order], x.dtype, x=x, order=tuple(order))

    def restride(
        self, x: Value, shape: Sequence[int], starts: Sequence[int], steps: Sequence[tuple[int, int]]
    ) -> Value:
        return self.emit(Restride, shape, x.dtype, x=x, starts=tuple(starts), steps=tuple(steps))

    def slice(self, x: Value, ranges: dict[int, range]) -> Value:
        """The positions in `ranges` along those axes, and all along the others."""
        parts = [ranges.get(axis, range(extent)) for axis, extent in enumerate(x.shape)]
        steps = [(axis, part.step) for axis, part in enumerate(parts)]
        return self.restride(x, list(map(len, parts)), [part.start for part in parts], steps)

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        """`x` broadcasts to `shape`."""
        steps = [(axis, int(extent == shape[axis - len(x.shape)])) for axis, extent in enumerate(x.shape)]
        return self.restride(x, shape, [0] * len(x.shape), [(0, 0)] * (len(shape) - len(x.shape)) + steps)

    def pad(self, x: Value, pads: Pads, mode: PadMode = "constant", value: float = 0) -> Value:
        shape = [extent + sum(pad) for extent, pad in zip(x.shape, pads, strict=True)]
        return self.emit(Pad, shape, x.dtype, x=x, pads=tuple(pads), mode=mode, value=value)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        shape = [*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :]]
        return self.emit(
            Concat, shape, parts[0].dtype, parts=tuple(part for part in parts if part.size), axis=axis
        )

    def gather(self, x: Value, indices: Value, axis: int) -> Value:
        """Evenly spaced constant indices, as in a sliding window or a repeat, become a view."""
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        shape = (*before, *indices.shape, *after)
        fitted = None if indices.data is None or not indices.size else fit_progressions(indices.data)
        if fitted is None:
            return self.emit(Gather, shape, x.dtype, x=x, indices=indices, axis=axis)
        start, runs = fitted
        steps = [(a, 1) for a in range(len(x.shape))]
        steps[axis : axis + 1] = [(axis, step) for _, step in runs]
        starts = [start if a == axis else 0 for a in range(len(x.shape))]
        view = self.restride(x, (*before, *(count for count, _ in runs), *after), starts, steps)
        return view if view.shape == shape else self.reshape(view, shape)
