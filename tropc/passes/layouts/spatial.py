"""Layouts whose vectors run across positions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tropc.ir.operations import FLOAT32, REDUCER_IDENTITY, Convolution, Value
from tropc.ir.program import Nest
from tropc.ir.view import Storage, View
from tropc.passes.layouts.attempt import Attempt, Layout
from tropc.passes.layouts.windows import (
    convolution_nest,
    has_few_terms,
    padded_input,
    window_view,
)

_MAX_PHASES = 16
_WAYS, _CACHE_WAY, _CACHED = 8, 1024, 1 << 18  # the last two in elements
_ALIASED_STORE = 0.75  # cycles for each element


def _fewest_phases(op: Convolution, axis: int) -> int:
    """The least divisor m of the kernel's size such that taps m apart fall in the same phase."""
    size, stride, dilation = op.w.shape[2 + axis], op.strides[axis], op.dilations[axis]
    return next(m for m in range(1, size + 1) if m == size or (size % m == 0 and m * dilation % stride == 0))


def _phased_windows(op: Convolution, attempt: Attempt, padded: View, phases: Sequence[int]) -> View:
    """Windows over a copy in which consecutive positions along each trailing axis are neighbours.

    With m phases, tap a*m + b of position p reads element p + a*shift of phase b.
    """
    rank = len(op.strides)
    first = rank - len(phases)
    shifts, lengths, phase_strides, position_strides = [], [], [], []
    for axis, m in enumerate(phases, first):
        step, stride, dilation = padded.strides[2 + axis], op.strides[axis], op.dilations[axis]
        shifts.append(m * dilation // stride)
        lengths.append(op.output.shape[2 + axis] + (op.w.shape[2 + axis] // m - 1) * shifts[-1])
        phase_strides.append(step * dilation)
        position_strides.append(step * stride)
    staged = attempt.before.dense(
        padded.with_axes(2 + first, padded.rank, [*phases, *lengths], phase_strides + position_strides)
    )
    plain = window_view(op, staged.with_axes(2 + first, 2 + rank, [], []))
    phase_steps, steps = staged.strides[2 + first : 2 + rank], staged.strides[2 + rank :]
    windows = plain.with_axes(2 + first, 2 + rank, op.output.shape[2 + first :], steps)
    windows = windows.with_axes(2 + rank + first, windows.rank, [], [])
    for size, m, shift, step, phase_step in zip(
        op.w.shape[2 + first :], phases, shifts, steps, phase_steps, strict=True
    ):
        windows = windows.with_axes(windows.rank, windows.rank, [size // m, m], [shift * step, phase_step])
    return windows


def _flatten_positions(nest: Nest, count: int) -> Nest | None:
    """Make the last `count` position axes one run, the gaps between rows included."""
    axes = slice(nest.parallel_axes - count, nest.parallel_axes)
    pitches = nest.target.strides[axes]
    if any(any(view.strides[axes]) and view.strides[axes] != pitches for view in nest.views):
        return None
    run = 1 + sum((extent - 1) * pitch for extent, pitch in zip(nest.shape[axes], pitches, strict=True))
    return nest.rewrite(
        lambda view: view.with_axes(axes.start, axes.stop, [run], [view.strides[axes.stop - 1]])
    )


def _pitched_like(windows: View, result: Value, count: int) -> View:
    """A planar buffer whose last `count` axes have the strides of the windows' positions."""
    shape = result.shape
    pitches = windows.strides[len(shape) - count : len(shape)]
    plane = shape[-count] * pitches[0]
    planes = View.allocate([*shape[:-count], plane], Storage.ARENA, dtype=result.dtype)
    return planes.with_axes(planes.rank - 1, planes.rank, shape[-count:], pitches)


def _aliasing_cycles(op: Convolution, target: View) -> float:
    """A tile stores to many planes. If those share their cache sets, a stencil's prefetches do better."""
    collide = target.strides[1] % _CACHE_WAY == 0 and op.output.shape[1] > _WAYS * op.groups
    has_rival = op.arithmetic.combine == "add" and op.x.dtype == FLOAT32 and has_few_terms(op)
    return target.size * _ALIASED_STORE if has_rival and collide and target.buffer.size > _CACHED else 0


def spatial_layout(
    op: Convolution, attempt: Attempt, phases: Sequence[int] | None, flattened: int
) -> Layout | None:
    """`flattened` trailing axes form the run. Without `phases`, the padded input is read in place."""
    shape, planar = op.output.shape, range(len(op.output.shape))
    padded = padded_input(op, attempt, planar)
    windows = window_view(op, padded) if phases is None else _phased_windows(op, attempt, padded, phases)
    positions = slice(len(shape) - flattened, len(shape))
    pitches = windows.strides[positions]
    nested = all(a >= b * n for a, b, n in zip(pitches, pitches[1:], shape[positions][1:], strict=False))
    if pitches[-1] != 1 or not nested:
        return None
    target = attempt.target(planar)
    # The gaps between rows are written too, so they must belong to nobody.
    has_gaps = pitches[0] != math.prod(shape[positions][1:])
    if flattened > 1 and (
        target.strides[positions] != pitches or (has_gaps and attempt.placement.home(op.output))
    ):
        attempt.after.kernels.clear()
        target = attempt.divert(_pitched_like(windows, op.output, flattened))
    nest: Nest | None = convolution_nest(op, attempt.placement, windows, target)
    nest = _flatten_positions(nest, flattened) if nest and flattened > 1 else nest
    if nest is None or not attempt.before.is_vector_ready(nest.x, nest.vector_axis):
        return None
    source = "in place" if phases is None else f"phases {'x'.join(map(str, phases))}"
    layout = attempt.finish("spatial", nest, nest.vector_axis)
    variant = f"{flattened}D run, {source}, rows of {op.w.shape[-1]} taps"
    return replace(layout, variant=variant, cycles=layout.cycles + _aliasing_cycles(op, target))


def spatial_choices(op: Convolution) -> Iterator[tuple[Sequence[int] | None, int]]:
    rank, last_size = len(op.strides), op.w.shape[-1]
    for flattened in range(1, rank + 1):
        if set(op.strides[-flattened:]) == {1}:
            yield None, flattened
        fewest = [_fewest_phases(op, axis) for axis in range(rank - flattened, rank)]
        yield fewest, flattened
        # One phase per tap leaves no gaps between the rows.
        if flattened > 1 and fewest[-1] < last_size <= _MAX_PHASES:
            yield [*fewest[:-1], last_size], flattened


def with_whole_phases(op: Convolution) -> Convolution | None:
    """The same layer, with masked taps added so that the stride divides the last axis of the kernel."""
    extra = -op.w.shape[-1] % op.strides[-1]
    if not 0 < extra <= op.w.shape[-1] or not op.arithmetic.masks or op.w.data is None:
        return None
    mask = REDUCER_IDENTITY[op.arithmetic.window]
    weights = np.pad(op.w.data, [*[(0, 0)] * (op.w.data.ndim - 1), (0, extra)], constant_values=mask)
    (before, after), span = op.pads[-1], (weights.shape[-1] - 1) * op.dilations[-1] + 1
    needed = (op.output.shape[-1] - 1) * op.strides[-1] + span - before - op.x.shape[-1]
    return replace(
        op, w=Value.constant(op.w.name, weights), pads=(*op.pads[:-1], (before, max(after, needed)))
    )
