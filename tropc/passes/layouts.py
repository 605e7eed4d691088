"""The ways to lay a contraction out for vector registers.

Each one is a `Nest` with a different vector axis, and the copies that make that axis contiguous:

- channel-tiled: output channels. The input may have any layout, weights are packed in panels one tile wide,
  and the output is channels-last. With one row, this streams the weights.
- spatial: positions, for few or grouped channels. The input is planar, strides are split into phases, and
  trailing axes may be flattened into one long run. The output is planar.
- depthwise: groups, with input and output channels-last.

A matrix product is the channel-tiled case along its columns or along its rows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tropc.ir.machine import VectorUnit
from tropc.ir.operations import REDUCER_IDENTITY, Contraction, Convolution, MatMul, Value
from tropc.ir.program import Kernel, Nest, Special
from tropc.ir.view import Storage, View
from tropc.passes.placement import Placement, allocate_activation, border_of
from tropc.passes.staging import Stager, copy, padded_shape
from tropc.passes.tiling import cut_columns, nest_cycles

# Up to this many passes over a run-time operand, packing it costs more than it saves.
_FEW_PASSES = 32
_MAX_PHASES = 16
_BATCH, _GROUP, _OUTPUT, _POSITIONS = range(4)


@dataclass(frozen=True)
class Layout:
    op: Contraction
    placement: Placement
    schedule: str
    before: list[Kernel]
    nests: list[Nest]
    after: list[Kernel]
    result: View
    cycles: float


def skipped_padding_matters(op: Contraction) -> bool:
    """Whether the window's identity cannot stand in for padding, because a weight could turn it to NaN."""
    if not isinstance(op, Convolution) or op.pad_value is not None or not border_of(op):
        return False
    weights = Special.ANY if op.w.data is None else Special.found_in(op.w.data)
    return Special.found_in(REDUCER_IDENTITY[op.arithmetic.window]).sum_may_be_nan(weights)


def border_value(op: Convolution) -> float:
    return REDUCER_IDENTITY[op.arithmetic.window] if op.pad_value is None else op.pad_value


class _Attempt:
    """One layout under construction."""

    def __init__(self, op: Contraction, placement: Placement, unit: VectorUnit) -> None:
        self.op, self.placement, self.unit = op, placement, unit
        self.before, self.after = Stager(unit), Stager(unit)

    def target(self, order: Sequence[int]) -> View:
        """Where the kernel writes: the wished place, if the fastest axis of `order` is contiguous there."""
        self.result = self.placement.destination(self.op.output, order)
        if self.result.is_contiguous_along(order[-1]):
            return self.result
        return self.divert(allocate_activation(self.op.output.shape, order))

    def divert(self, target: View) -> View:
        """Write to `target`, and copy from there if the value is wished elsewhere."""
        if self.placement.has_wish(self.op.output):
            self.after.emit(copy(self.result, target))
        else:
            self.result = target
        return target

    def extras(self) -> list[View]:
        return [self.placement[value].broadcast(self.op.output.shape) for value in self.op.extras]

    def _vector_ready(self, nest: Nest, repack: Sequence[View]) -> Nest:
        axis = nest.vector_axis
        operands = [
            view
            if view not in repack and self.before.is_vector_ready(view, axis)
            else self.before.pack(view, axis)
            for view in nest.views[1:]
        ]
        return nest.with_views([nest.target, *operands])

    def finish(self, schedule: str, nest: Nest, axis: int, *, panels: bool = False) -> Layout:
        """Vectorise `nest` along one of its parallel axes."""
        order = [
            *(a for a in range(nest.parallel_axes) if a != axis),
            axis,
            *range(nest.parallel_axes, nest.x.rank),
        ]
        nest = nest.rewrite(lambda view: view.permute(order)).simplified()
        if panels:
            nests = [self._panelled(column) for column in cut_columns(nest, self.unit)]
        else:
            nests = [self._vector_ready(nest, ())]
        cycles = self.before.cycles() + self.after.cycles() + sum(nest_cycles(n, self.unit) for n in nests)
        return Layout(
            self.op,
            self.placement,
            schedule,
            self.before.kernels,
            nests,
            self.after.kernels,
            self.result,
            cycles,
        )

    def _panelled(self, column: Nest) -> Nest:
        """Pack the operand that is loaded as vectors, so that each tile reads it in sequence."""

        def worth_packing(view: View) -> bool:
            passes = view.size // view.distinct().size
            free = view.buffer.storage is Storage.CONSTANT
            return view.varies(column.vector_axis) and (free or passes > _FEW_PASSES)

        return self._vector_ready(column, list(filter(worth_packing, (column.x, column.w)))).simplified()


def _product(op: MatMul, attempt: _Attempt, axis: int) -> Layout:
    shape, rank, depth = op.output.shape, len(op.output.shape), op.channels
    x, w = attempt.placement[op.x], attempt.placement[op.w]
    x = x.repeat(x.rank - 1, 1).broadcast((*shape, depth))
    w = (
        w.permute([*range(w.rank - 2), w.rank - 1, w.rank - 2])
        .repeat(w.rank - 2, 1)
        .broadcast((*shape, depth))
    )
    target = attempt.target([*(a for a in range(rank) if a != axis), axis])
    target, *extras = (view.repeat(rank, depth) for view in (target, *attempt.extras()))
    nest = Nest(op.arithmetic, rank, 1, target, x, w, epilogue=op.epilogue, extras=tuple(extras))
    return attempt.finish("channel-tiled" if axis == rank - 1 else "row-tiled", nest, axis, panels=True)


def _padded_input(op: Convolution, attempt: _Attempt, order: Sequence[int] | None = None) -> View:
    """The input inside its border. If `order` is given, the fastest axis of that order is contiguous."""
    source, border = attempt.placement[op.x], border_of(op)
    suits = order is None or source.is_contiguous_along(order[-1])
    if not border:
        return source if suits else attempt.before.dense(source, order)
    frame = attempt.placement.frame(op) if suits else None
    frame = frame or allocate_activation(
        padded_shape(source.shape, border), order or source.order, attempt.before.storage_for(source)
    )
    return attempt.before.pad(source, frame, border, "constant", border_value(op))


def _windows(op: Convolution, padded: View) -> View:
    """[N, channels, *spatial] as [N, channels, *positions, *taps]."""
    steps = padded.strides[2:]
    position_strides = [step * stride for step, stride in zip(steps, op.strides, strict=True)]
    tap_strides = [step * dilation for step, dilation in zip(steps, op.dilations, strict=True)]
    return padded.with_axes(
        2, padded.rank, op.output.shape[2:] + op.w.shape[2:], position_strides + tap_strides
    )


def _convolution_nest(op: Convolution, attempt: _Attempt, windows: View, target: View) -> Nest:
    """Axes: batch, group, output channel, *positions, input channel, *taps. Windows may have split taps."""
    positions = op.output.shape[2:]
    parallel, outputs = _POSITIONS + len(positions), op.output.shape[1] // op.groups
    taps = windows.shape[2 + len(positions) :]
    shape = (op.output.shape[0], op.groups, outputs, *positions, op.channels, *taps)

    def like_input(view: View) -> View:
        grouped = view.broadcast(windows.shape).split(1, op.channels)
        return grouped.permute([0, 1, *range(3, parallel), 2, *range(parallel, grouped.rank)]).repeat(
            2, outputs
        )

    def like_weight(view: View, trailing: Sequence[int]) -> View:
        split = view.reshape((op.groups, outputs, op.channels, *trailing))
        assert split, "splitting axes never needs a copy"
        return split.repeat(2, *positions).broadcast(shape)

    def like_output(view: View) -> View:
        return view.split(1, outputs).repeat(parallel, *shape[parallel:])

    inside = None
    if skipped_padding_matters(op):
        plane = np.pad(np.ones(op.x.shape[2:], np.float32), op.pads)
        inside = like_input(_windows(op, View.of(plane[None, None])))
    return Nest(
        op.arithmetic,
        parallel_axes=parallel,
        channel_axes=1,
        target=like_output(target),
        x=like_input(windows),
        w=like_weight(attempt.placement[op.w], taps),
        scale=like_weight(attempt.placement[op.scale], [1] * len(taps)) if op.scale else None,
        inside=inside,
        epilogue=op.epilogue,
        extras=tuple(map(like_output, attempt.extras())),
    )


def _channels_last(op: Convolution) -> list[int]:
    return [0, *range(2, len(op.x.shape)), 1]


def _channel_tiled(op: Convolution, attempt: _Attempt) -> Layout:
    windows = _windows(op, _padded_input(op, attempt))
    nest = _convolution_nest(op, attempt, windows, attempt.target(_channels_last(op)))
    return attempt.finish("channel-tiled", nest, _OUTPUT, panels=True)


def _depthwise(op: Convolution, attempt: _Attempt) -> Layout:
    padded = _padded_input(op, attempt, _channels_last(op))
    if not attempt.before.is_vector_ready(padded, 1):
        padded = attempt.before.dense(padded, _channels_last(op))
    nest = _convolution_nest(op, attempt, _windows(op, padded), attempt.target(_channels_last(op)))
    return attempt.finish("depthwise", nest, _GROUP)


def _fewest_phases(op: Convolution, axis: int) -> int:
    """The least divisor m of the kernel's size such that taps m apart fall in the same phase."""
    size, stride, dilation = op.w.shape[2 + axis], op.strides[axis], op.dilations[axis]
    return next(m for m in range(1, size + 1) if m == size or (size % m == 0 and m * dilation % stride == 0))


def _phased_windows(op: Convolution, attempt: _Attempt, padded: View, phases: Sequence[int]) -> View:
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
    plain = _windows(op, staged.with_axes(2 + first, 2 + rank, [], []))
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


def _pitched_like(windows: View, shape: Sequence[int], count: int) -> View:
    """A planar buffer whose last `count` axes have the strides of the windows' positions."""
    pitches = windows.strides[len(shape) - count : len(shape)]
    plane = shape[-count] * pitches[0]
    planes = View.allocate([*shape[:-count], plane], Storage.ARENA)
    return planes.with_axes(planes.rank - 1, planes.rank, shape[-count:], pitches)


def _spatial(
    op: Convolution, attempt: _Attempt, phases: Sequence[int] | None, flattened: int
) -> Layout | None:
    """`flattened` trailing axes form the run. Without `phases`, the padded input is read in place."""
    shape, planar = op.output.shape, range(len(op.output.shape))
    padded = _padded_input(op, attempt, planar)
    windows = _windows(op, padded) if phases is None else _phased_windows(op, attempt, padded, phases)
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
        target = attempt.divert(_pitched_like(windows, shape, flattened))
    nest: Nest | None = _convolution_nest(op, attempt, windows, target)
    nest = _flatten_positions(nest, flattened) if nest and flattened > 1 else nest
    if nest is None or not attempt.before.is_vector_ready(nest.x, nest.vector_axis):
        return None
    return attempt.finish("spatial", nest, nest.vector_axis)


def _spatial_choices(op: Convolution) -> Iterator[tuple[Sequence[int] | None, int]]:
    rank, last_size = len(op.strides), op.w.shape[-1]
    for flattened in range(1, rank + 1):
        if set(op.strides[-flattened:]) == {1}:
            yield None, flattened
        fewest = [_fewest_phases(op, axis) for axis in range(rank - flattened, rank)]
        yield fewest, flattened
        # One phase per tap leaves no gaps between the rows.
        if flattened > 1 and fewest[-1] < last_size <= _MAX_PHASES:
            yield [*fewest[:-1], last_size], flattened


def _with_whole_phases(op: Convolution) -> Convolution | None:
    """The same layer, with masked taps added so that the stride divides the last axis of the kernel."""
    extra = -op.w.shape[-1] % op.strides[-1]
    if not extra or not op.arithmetic.masks or op.w.data is None:
        return None
    mask = REDUCER_IDENTITY[op.arithmetic.window]
    weights = np.pad(op.w.data, [*[(0, 0)] * (op.w.data.ndim - 1), (0, extra)], constant_values=mask)
    (before, after), span = op.pads[-1], (weights.shape[-1] - 1) * op.dilations[-1] + 1
    needed = (op.output.shape[-1] - 1) * op.strides[-1] + span - before - op.x.shape[-1]
    return replace(
        op, w=Value.constant(op.w.name, weights), pads=(*op.pads[:-1], (before, max(after, needed)))
    )


def output_orders(op: Contraction) -> list[Sequence[int]]:
    """The axis orders in which the layouts write their result."""
    planar = range(len(op.output.shape))
    return [planar, _channels_last(op)] if isinstance(op, Convolution) else [planar]


def layouts(op: Contraction, placement: Placement, unit: VectorUnit) -> Iterator[Layout]:
    if isinstance(op, MatMul):
        rank = len(op.output.shape)
        yield from (_product(op, _Attempt(op, placement, unit), axis) for axis in (rank - 1, rank - 2))
        return
    assert isinstance(op, Convolution)
    yield _channel_tiled(op, _Attempt(op, placement, unit))
    if op.channels == 1 and op.groups == op.output.shape[1] > 1:
        yield _depthwise(op, _Attempt(op, placement, unit))
    for form in (op, _with_whole_phases(op)):
        if form and not skipped_padding_matters(form):
            attempts = (
                _spatial(form, _Attempt(form, placement, unit), *choice) for choice in _spatial_choices(form)
            )
            yield from filter(None, attempts)


def best_layout(op: Contraction, placement: Placement, unit: VectorUnit) -> Layout:
    return min(layouts(op, placement, unit), key=lambda layout: layout.cycles)
