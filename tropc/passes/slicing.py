"""Compute a large contraction slice by slice.

Before:  copy all of x into a staging buffer;  compute all of y
After:   for each slice: copy what it reads into the same small buffer;  compute that slice of y

The copies then stay in cache, and the arena shrinks. Slices are cut along the batch, the groups and the
first spatial axis, or along a product's rows. Equal slices share their kernels.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tropc.ir.choice import Choice
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import Contraction, Convolution, InnerProduct, Value
from tropc.ir.view import View
from tropc.passes.layouts.attempt import Layout
from tropc.passes.layouts.choice import best_layout, chosen_layout, output_orders
from tropc.passes.placement import Placement

# Input and output bytes per slice: with its copies, a slice should fit a second-level cache.
SLICE_BYTES = 192 << 10
# Each slice adds a few calls to the entry point.
MAX_SLICES = 128
# Along a possible vector axis, slices are a multiple of this long.
_VECTOR_GRAIN = 32
# Slices may take this much longer than the whole, if they spare the arena its copies.
_WORTH_FOR_MEMORY = 1.08

Box = dict[int, range]  # the part of each sliced axis; the others are whole
Sliced = tuple[Sequence[Layout], View]


def _sliceable_axes(op: Contraction, x: View) -> Iterator[tuple[int, int]]:
    """Output axes, slowest first, each with the multiple that its slices must be."""
    if not isinstance(op, Convolution):
        *leading, rows, _ = range(len(op.output.shape))
        yield from ((axis, 1) for axis in leading)
        yield rows, _VECTOR_GRAIN
        return
    yield 0, 1
    if x.order[-1] != 1:
        yield 1, op.output.shape[1] // op.groups
    # A window that lies wholly in the padding could leave a slice with no input.
    if max(op.pads[0]) <= (op.w.shape[2] - 1) * op.dilations[0]:
        yield 2, _VECTOR_GRAIN if len(op.strides) == 1 else 1


def _slice_bytes(op: Contraction) -> int:
    """Every slice reads all the weights that it shares with others, which must not come to dominate."""
    return max(SLICE_BYTES, 2 * op.w.nbytes // (op.groups if isinstance(op, Convolution) else 1))


def _boxes(op: Contraction, x: View) -> list[Box]:
    wanted = min(MAX_SLICES, (op.x.nbytes + op.output.nbytes) // _slice_bytes(op))
    cuts = {}
    for axis, grain in _sliceable_axes(op, x):
        extent = op.output.shape[axis]
        size = math.ceil(extent / max(1, wanted) / grain) * grain
        if size < extent:
            cuts[axis] = [range(start, min(start + size, extent)) for start in range(0, extent, size)]
            wanted //= len(cuts[axis])
    return [dict(zip(cuts, parts, strict=True)) for parts in itertools.product(*cuts.values())]


def _broadcast_box(box: Box, value: Value, rank: int) -> Box:
    """The box for an operand that broadcasts against the output."""
    shifted = {axis - rank + len(value.shape): part for axis, part in box.items()}
    return {axis: part for axis, part in shifted.items() if axis >= 0 and value.shape[axis] > 1}


def _slice_convolution(op: Convolution, box: Box, cut: Callable[[Value, Box], Value]) -> Convolution:
    outputs = box.get(1, range(op.output.shape[1]))
    per_group = op.output.shape[1] // op.groups
    groups = range(outputs.start // per_group, outputs.stop // per_group)
    x_box = box | {1: range(groups.start * op.channels, groups.stop * op.channels)}
    pads = op.pads
    if rows := box.get(2):
        start = rows.start * op.strides[0] - pads[0][0]
        stop = rows[-1] * op.strides[0] - pads[0][0] + (op.w.shape[2] - 1) * op.dilations[0] + 1
        x_box[2] = range(max(0, start), min(stop, op.x.shape[2]))
        pads = ((x_box[2].start - start, stop - x_box[2].stop), *pads[1:])
    scale = cut(op.scale, {0: outputs}) if op.scale else None
    return replace(
        op, x=cut(op.x, x_box), w=cut(op.w, {0: outputs}), scale=scale, groups=len(groups), pads=pads
    )


def _narrow(view: View, box: Box) -> View:
    for axis, part in box.items():
        view = view.narrow(axis, part.start, len(part))
    return view


def _slice(op: Contraction, box: Box, placement: Placement, result: View) -> tuple[Contraction, Placement]:
    views: dict[Value, View] = {}

    def cut(value: Value, box: Box) -> Value:
        view = _narrow(placement[value], box)
        where = tuple(slice(box[a].start, box[a].stop) if a in box else slice(None) for a in range(view.rank))
        part = replace(value, shape=view.shape, data=None if value.data is None else value.data[where])
        views[part] = view
        return part

    rank, target = len(op.output.shape), _narrow(result, box)
    if isinstance(op, Convolution):
        op = _slice_convolution(op, box, cut)
    else:
        leading = {axis: part for axis, part in box.items() if axis < rank - 2}
        op = replace(
            op, x=cut(op.x, _broadcast_box(box, op.x, rank)), w=cut(op.w, _broadcast_box(leading, op.w, rank))
        )
    extras = tuple(cut(value, _broadcast_box(box, value, rank)) for value in op.extras)
    op = replace(op, extras=extras, output=replace(op.output, shape=target.shape))
    return op, Placement(views, homes={op.output: target})


def typical_slices(op: Contraction, placement: Placement) -> Iterator[tuple[Contraction, Placement, View]]:
    """The middle slice, for each place that the whole result could have. Nothing if `op` is not cut."""
    if isinstance(op, InnerProduct) or len(boxes := _boxes(op, placement[op.x])) == 1:
        return
    for order in output_orders(op):
        result = placement.destination(op.output, order)
        yield *_slice(op, boxes[(len(boxes) - 1) // 2], placement, result), result


def chosen_layouts(op: Contraction, placement: Placement, unit: VectorUnit, choice: Choice) -> Sliced | None:
    """None if the choice's layout does not apply. A slice that it does not suit gets the best that does."""
    if not choice.plan.sliced:
        whole = chosen_layout(op, placement, unit, choice)
        return ([whole], whole.result) if whole else None
    options = [
        (layout, result)
        for part, places, result in typical_slices(op, placement)
        if (layout := chosen_layout(part, places, unit, choice))
    ]
    if not options:
        return None
    typical, result = min(options, key=lambda option: option[0].cycles)
    slices = (_slice(op, box, placement, result) for box in _boxes(op, placement[op.x]))
    return [
        chosen_layout(*each, unit, choice, typical) or best_layout(*each, unit, like=typical)
        for each in slices
    ], result


def sliced_layouts(op: Contraction, placement: Placement, unit: VectorUnit) -> Sliced:
    """The layouts to run in turn, one if slicing gains nothing, and where they leave the result."""
    if op.choice and op.choice.suits(unit) and (chosen := chosen_layouts(op, placement, unit, op.choice)):
        return chosen
    whole = best_layout(op, placement, unit)
    is_in_place = whole.streams or (len(whole.stencils) == 1 and not whole.before and not whole.after)
    if is_in_place or len(boxes := _boxes(op, placement[op.x])) == 1:
        return [whole], whole.result

    slices = typical_slices(op, placement)
    options = [(best_layout(part, places, unit), result) for part, places, result in slices]
    typical, result = min(options, key=lambda option: option[0].cycles)
    allowance = _WORTH_FOR_MEMORY if whole.before or whole.after or whole.stencils else 1
    if whole.cycles * allowance <= typical.cycles * result.size / typical.result.size:
        return [whole], whole.result
    return [best_layout(*_slice(op, box, placement, result), unit, like=typical) for box in boxes], result
