"""Layouts for convolutions that do too little work per byte to repay a copy: stencils on a planar input.

A tap that is masked in every window is left out. A large flat box takes several short passes: down its
columns, and then along its rows, first over neighbours and then over taps that are that many apart.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from tropc.ir.choice import Choice
from tropc.ir.expression import IDENTITY, Literal
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import INT32, REDUCER_IDENTITY, Convolution, Value
from tropc.ir.program import Assignment, Special
from tropc.ir.stencil import Stencil, Sweep, Tap
from tropc.ir.view import Storage, View
from tropc.passes.layouts.attempt import Attempt, Layout
from tropc.passes.layouts.windows import border_value, has_few_terms, padded_input
from tropc.passes.placement import border_of
from tropc.passes.staging import SHORT_STRIDE, assignment_cycles, floor_power_of_two
from tropc.passes.stencils.geometry import Problem
from tropc.passes.stencils.tiling import MAX_TERMS, MAX_VECTORS, best_tile, stencil_cycles, written_terms

SCHEDULE = "stencil"
# Per group. With more, a copy costs next to nothing, and a stencil can gain only from masks, or where results
# of few terms wait for memory: it writes them in long runs, which it prefetches.
_MOST_OUTPUTS = 32
_FEWEST_REGISTERS = 16
_MOST_SPAN = 256  # columns under a window
_MOST_PITCH = 2048  # between the rows of a volume whose planes are padded
_LONG_WINDOW = 7
# Against a nest, whose code is smaller: where the costs were not fitted, and where an engine hoists loads.
_HANDICAP_IF_NARROW, _HANDICAP_IF_HOISTED = 1.06, 1.5


def _live_taps(op: Convolution, weights: np.ndarray) -> np.ndarray:
    """Of a plane of the kernel: whether any window has that tap."""
    masked = (weights == REDUCER_IDENTITY[op.arithmetic.window]) & op.arithmetic.masks
    return ~masked.reshape(-1, *_in_3d(weights.shape[2:], 1)[1:]).all(0)


def _taps(op: Convolution, together: int) -> tuple[Tap, ...] | None:
    """The first of each so many neighbours in a row. These cover the live taps, some twice, if any can."""
    assert op.w.data is not None
    taps: list[Tap] = []
    for row, is_live in enumerate(_live_taps(op, op.w.data)):
        edges = np.flatnonzero(np.diff(is_live, prepend=False, append=False)).tolist()
        for first, stop in zip(edges[::2], edges[1::2], strict=True):
            if stop - first < together:
                return None
            taps += [(row, min(column, stop - together)) for column in range(first, stop, together)]
    return tuple(taps)


def live_weights(op: Convolution, weights: np.ndarray) -> np.ndarray:
    """Those that a stencil reads, as [outputs, channels, planes, taps]."""
    live = _live_taps(op, weights)
    return weights.reshape(*weights.shape[:2], -1, *live.shape)[..., live]


def _is_flat(op: Convolution, weights: np.ndarray) -> bool:
    windows = live_weights(op, weights).view(f"i{weights.itemsize}")
    return op.arithmetic.combine == "add" and bool((windows == windows[..., :1, :1]).all())


def _in_3d(sizes: Sequence[int], missing: int) -> tuple[int, ...]:
    return (missing,) * (3 - len(sizes)) + tuple(sizes)


def _grouped(view: View, groups: int) -> View:
    return view.repeat(2, *[1] * (5 - view.rank)).split(1, view.shape[1] // groups)


def _with_rows(stencil: Stencil, rows: int) -> Stencil:
    height = stencil.target.shape[-2]
    starts = np.minimum(np.arange(0, height, rows), height - rows)
    first = starts * stencil.sweeps[1].stride - stencil.sweeps[1].before
    offsets = (starts * view.strides[-2] for view in (stencil.target, *stencil.extras))
    table = np.stack([first, first * stencil.x.strides[-2], *offsets], 1).astype(INT32)
    return replace(stencil, rows=rows, bands=View.of(table))


def careful_stencil(stencil: Stencil) -> Stencil:
    return replace(_with_rows(stencil, 1), careful=True)


def _stencil(
    op: Convolution,
    x: View,
    w: View,
    target: View,
    extras: Sequence[View],
    unit: VectorUnit,
    choice: Choice | None = None,
    *,
    interleaved: bool = False,
) -> Stencil:
    """`op` gives the geometry and the weights' values, and `x` has its size."""
    assert op.w.data is not None
    befores = [before for before, _ in op.pads]
    planes, down, across = map(Sweep, _in_3d(op.strides, 1), _in_3d(op.dilations, 1), _in_3d(befores, 0))
    x, target, *extras = (_grouped(view, op.groups) for view in (x, target, *extras))
    stencil = Stencil(
        op.arithmetic,
        (planes, down, across),
        _taps(op, across.stride if interleaved else 1) or (),
        rows=1,
        target=target,
        x=x,
        w=w.repeat(2, *[1] * (5 - w.rank)).split(0, w.shape[0] // op.groups),
        bands=x,
        padding=border_value(op) if border_of(op) else REDUCER_IDENTITY[op.arithmetic.window],
        epilogue=op.epilogue,
        extras=tuple(extras),
        flat=_is_flat(op, op.w.data),
        interleaved=interleaved,
        choice=choice,
    )
    stencil = _with_rows(stencil, best_tile(Problem.of(stencil, unit)).rows)
    if not any(map(any, op.pads[:-1])):
        return stencil
    reach = (MAX_VECTORS + 1) * unit.lanes * across.stride + w.shape[-1] * across.dilation
    if len(op.pads) == 3 and any(op.pads[0]):
        # The border then stands in for all the rows of a band.
        lines = down.reach(stencil.rows - 1, w.shape[-2] - 1) + down.before
        reach += lines * min(abs(x.strides[-2]), _MOST_PITCH)
        stencil = replace(stencil, real_planes=View.of(np.pad(np.ones(x.shape[-3], INT32), op.pads[0])))
    return replace(stencil, border=View.of(np.full(reach, stencil.padding, x.buffer.dtype)))


def _finish(attempt: Attempt, variant: str, stencils: Sequence[Stencil]) -> Layout | None:
    unit = attempt.unit
    for stencil in stencils:
        problem = Problem.of(stencil, unit)
        if stencil.real_planes and not 0 <= stencil.x.strides[-2] <= _MOST_PITCH:
            return None
        if written_terms(problem, best_tile(problem, stencil.rows)) > MAX_TERMS:
            return None
    stored = (Assignment(stencil.target, Literal(0), ()) for stencil in stencils[:-1])
    cycles = sum(stencil_cycles(each, unit) for each in stencils) + sum(
        assignment_cycles(a, unit) for a in stored
    )
    handicap = _HANDICAP_IF_HOISTED if unit.hoists_loads else _HANDICAP_IF_NARROW if unit.bytes < 32 else 1
    return replace(attempt.layout(SCHEDULE, cycles * handicap), stencils=stencils, variant=variant)


def _in_one_pass(op: Convolution, attempt: Attempt, *, copies: bool, interleaved: bool) -> Layout | None:
    """With `copies`, the input is padded first, so that the bunches of a large window can share a loop."""
    planar, placement = range(len(op.x.shape)), attempt.placement
    unpadded = replace(op, pads=((0, 0),) * len(op.pads))
    x = padded_input(op if copies else unpadded, attempt, planar)
    views = x, placement[op.w], attempt.target(planar), placement.extras(op)
    stencil = _stencil(
        unpadded if copies else op, *views, attempt.unit, attempt.choice, interleaved=interleaved
    )
    return _finish(
        attempt, ("padded first" if copies else "in place") + ", interleaved" * interleaved, [stencil]
    )


def _pass_over(
    op: Convolution, x: Value, axes: range, kernel: Sequence[int], **geometry: Sequence
) -> Convolution:
    """A flat box of zeros that covers `axes` alone, with `op`'s geometry there unless another is given."""
    idle = {"strides": 1, "dilations": 1, "pads": (0, 0)}
    fields: dict = {
        name: tuple(
            each if axis in axes else unchanged
            for axis, each in enumerate(geometry.get(name, getattr(op, name)))
        )
        for name, unchanged in idle.items()
    }
    sizes = [size if axis in axes else 1 for axis, size in enumerate(kernel)]
    extents = (
        (extent + sum(pads) - (size - 1) * dilation - 1) // stride + 1
        for extent, size, stride, dilation, pads in zip(x.shape[2:], sizes, *fields.values(), strict=True)
    )
    zeros = Value.constant(op.w.name, np.full((op.groups, 1, *sizes), -0.0, x.dtype))  # +0 would change -0
    output = Value(op.output.name, (*x.shape[:2], *extents), x.dtype)
    return replace(op, x=x, w=zeros, output=output, epilogue=IDENTITY, extras=(), **fields)


def _row_factors(taps: int) -> Iterator[tuple[int, int]]:
    """(count, spacing) for each pass. Their windows overlap where they must, which no min or max minds."""
    if taps <= _LONG_WINDOW:
        yield taps, 1
        return
    count = min(_LONG_WINDOW, math.isqrt(taps))
    spacing = taps // count
    yield from _row_factors(taps - (count - 1) * spacing)
    yield count, spacing


def _passes(op: Convolution) -> Iterator[Convolution]:
    *leading, taps = op.w.shape[2:]
    last, x = len(leading), op.x
    if leading:
        yield (done := _pass_over(op, x, range(last), op.w.shape[2:]))
        x = done.output
    factors = list(_row_factors(taps))
    for number, (count, spacing) in enumerate(factors):
        geometry: dict[str, Sequence] = {"dilations": [spacing * op.dilations[-1]] * (last + 1)}
        geometry |= {"pads": [(0, 0)] * (last + 1)} if number else {}
        geometry |= {"strides": [1] * (last + 1)} if number + 1 < len(factors) else {}
        yield (done := _pass_over(op, x, range(last, last + 1), [count] * (last + 1), **geometry))
        x = done.output


def _separated(op: Convolution, attempt: Attempt) -> Layout | None:
    """Rounding keeps the order of values, so the weight can wait for the last pass."""
    planar, placement, unit = range(len(op.x.shape)), attempt.placement, attempt.unit
    x = padded_input(replace(op, pads=((0, 0),) * len(op.pads)), attempt, planar)
    *earlier, last = _passes(op)
    stencils = []
    for each in earlier:
        target = View.allocate(each.output.shape, Storage.ARENA, dtype=op.x.dtype)
        stencils.append(_stencil(each, x, placement[each.w], target, (), unit))
        x = target
    w = placement[op.w]
    for axis, size in enumerate(last.w.shape):
        w = w.narrow(axis, 0, size)
    last = replace(last, epilogue=op.epilogue)
    return _finish(
        attempt,
        "separated",
        [*stencils, _stencil(last, x, w, attempt.target(planar), placement.extras(op), unit)],
    )


def _suits(op: Convolution, weights: np.ndarray, unit: VectorUnit) -> bool:
    # Such a weight makes NaN of skipped padding.
    unruly = Special.found_in(REDUCER_IDENTITY[op.arithmetic.window]).sum_may_be_nan(
        Special.found_in(weights)
    )
    is_light = op.w.shape[0] // op.groups <= _MOST_OUTPUTS or has_few_terms(op)
    return (
        op.arithmetic.combine == "add"
        and op.x.dtype.kind == op.output.dtype.kind == "f"
        and op.scale is None
        and not unruly
        and unit.registers >= _FEWEST_REGISTERS
        and unit.lanes > 1
        and op.strides[-1] <= SHORT_STRIDE
        and (is_light or not _live_taps(op, weights).all())
        and max(*op.pads[-1], (op.w.shape[-1] - 1) * op.dilations[-1]) <= _MOST_SPAN
        and bool(_live_taps(op, weights).any())
    )


def _may_interleave(op: Convolution) -> bool:
    stride = op.strides[-1]
    fills_a_vector = op.x.shape[-1] >= floor_power_of_two(2 * stride - 1)
    return stride > op.dilations[-1] == 1 and fills_a_vector and bool(_taps(op, stride))


def direct_layouts(op: Convolution, new_attempt: Callable[[], Attempt], unit: VectorUnit) -> Iterator[Layout]:
    if (weights := op.w.data) is None or not _suits(op, weights, unit):
        return
    may_copy = bool(border_of(op)) and op.w.shape[-1] >= _LONG_WINDOW
    found = [
        _in_one_pass(op, new_attempt(), copies=copies, interleaved=interleaved)
        for copies, interleaved in product({False, may_copy}, {False, _may_interleave(op)})
    ]
    is_box = op.w.shape[:2] == (op.groups, 1) and np.isfinite(weights).all() and _is_flat(op, weights)
    if is_box and op.taps > _LONG_WINDOW:
        found.append(_separated(op, new_attempt()))
    yield from filter(None, found)
