"""What a contraction computes, as TE tensors. How it is scheduled is a separate matter."""

from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from tropc.backends.extrema import COMBINE, extreme_of, reduction_step
from tropc.backends.tir import Expr, position
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import REDUCER_IDENTITY, Reducer
from tropc.ir.program import Nest
from tropc.ir.view import View

WINDOW_BLOCK = "window"
RESULT_BLOCK = "result"


def _identity(reducer: Reducer, dtype: str) -> Expr:
    return tirx.const(REDUCER_IDENTITY[reducer], dtype)


def define(nest: Nest, unit: VectorUnit) -> Any:
    """The reduction alone, without its epilogue: one block, or two if the nest has two stages.

    The function takes flat memory for each of the nest's reduced views, then the dense result.
    """
    arithmetic, operands = nest.arithmetic, nest.reduced_views
    memory = [te.placeholder((v.end,), v.buffer.dtype.name, f"operand{i}") for i, v in enumerate(operands)]
    shape = nest.shape[: nest.parallel_axes]

    def read(view: View, indices: Sequence[Expr], offset: int = 0) -> Expr:
        # By identity: x and w can be equal views of one buffer that start at different places.
        return next(m for m, v in zip(memory, operands, strict=True) if v is view)[
            position(indices, view.strides) + offset
        ]

    def term(indices: Sequence[Expr]) -> Expr:
        if len(nest.bunch) > 1:
            sums = [tirx.Add(read(nest.x, indices, x), read(nest.w, indices, w)) for x, w in nest.bunch]
            return extreme_of(sums, arithmetic, unit)
        weight, skipped = read(nest.w, indices), _identity(arithmetic.window, nest.w.buffer.dtype.name)
        value = COMBINE[arithmetic.combine](read(nest.x, indices), weight)
        if nest.careful and arithmetic.masks:
            value = tirx.Select(tirx.EQ(weight, skipped), skipped, value)
        if nest.inside:
            value = tirx.Select(tirx.EQ(read(nest.inside, indices), tirx.const(0, "float32")), skipped, value)
        return value

    def scaled(window: Expr, indices: Sequence[Expr]) -> Expr:
        if nest.result_type != nest.x.buffer.dtype:
            window = tirx.Cast(nest.result_type.name, window)
        return tirx.Mul(window, read(nest.scale, indices)) if nest.scale else window

    def reduce(reducer: Reducer, extents: Sequence[int], value: Any, *, may_meet_nan: bool) -> Expr:
        step = reduction_step(reducer, arithmetic, unit, may_meet_nan=may_meet_nan)
        axes = [te.reduce_axis((0, extent), "k") for extent in extents or (1,)]
        combiner = te.comm_reducer(lambda a, b: step(a, b), lambda dtype: _identity(reducer, str(dtype)))
        return combiner(value(axes if extents else []), axis=axes)

    # A factor can make NaN out of an infinite window, which no scan of the operands foresees.
    channels_meet_nan = nest.careful or nest.scale is not None
    if nest.has_two_stages:
        windows = te.compute(
            (*shape, *nest.channels),
            lambda *i: reduce(
                arithmetic.window, nest.taps, lambda t: term([*i, *t]), may_meet_nan=nest.careful
            ),
            WINDOW_BLOCK,
        )

        def reduced(*i: Expr) -> Expr:
            return reduce(
                arithmetic.channel,
                nest.channels,
                lambda c: scaled(windows[*i, *c], [*i, *c]),
                may_meet_nan=channels_meet_nan,
            )
    else:

        def reduced(*i: Expr) -> Expr:
            return reduce(
                arithmetic.window if nest.taps else arithmetic.channel,
                nest.channels + nest.taps,
                lambda k: scaled(term([*i, *k]), [*i, *k]),
                may_meet_nan=channels_meet_nan,
            )

    return te.create_prim_func([*memory, te.compute(shape, reduced, RESULT_BLOCK)])
