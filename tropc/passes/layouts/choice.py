"""Try every layout that applies, and keep the cheapest."""

from collections.abc import Iterator, Sequence
from functools import partial

from tropc.ir.choice import Choice
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import Contraction, Convolution, InnerProduct, MatMul
from tropc.ir.program import Layer
from tropc.passes.layouts.attempt import Attempt, Layout
from tropc.passes.layouts.channels import (
    channel_tiled_layout,
    channels_last,
    depthwise_layout,
    product_layout,
    product_nest,
)
from tropc.passes.layouts.direct import direct_layouts
from tropc.passes.layouts.spatial import spatial_choices, spatial_layout, with_whole_phases
from tropc.passes.layouts.streamed import inner_product_nest, streamed_layouts
from tropc.passes.layouts.windows import skipped_padding_matters
from tropc.passes.placement import Placement


def output_orders(op: Contraction) -> list[Sequence[int]]:
    """The axis orders in which the layouts write their result."""
    planar = range(len(op.output.shape))
    return [planar, channels_last(op)] if isinstance(op, Convolution) else [planar]


def layouts(
    op: Contraction,
    placement: Placement,
    unit: VectorUnit,
    panel_width: int | None = None,
    choice: Choice | None = None,
) -> Iterator[Layout]:
    """With `choice`, they take its tile if they can."""
    attempt = partial(Attempt, placement=placement, unit=unit, panel_width=panel_width, choice=choice)
    if isinstance(op, InnerProduct):
        yield from streamed_layouts(op, partial(attempt, op), partial(inner_product_nest, op, placement))
        return
    if isinstance(op, MatMul):
        rank = len(op.output.shape)
        yield from (product_layout(op, attempt(op), axis) for axis in (rank - 1, rank - 2))
        if op.w.dtype.kind == "f" and unit.lanes > 1:
            yield from streamed_layouts(op, partial(attempt, op), partial(product_nest, op, placement))
        return
    assert isinstance(op, Convolution)
    yield channel_tiled_layout(op, attempt(op))
    if unit.lanes == 1:  # that tile reads and writes in place, whatever the strides
        return
    if op.channels == 1 and op.groups == op.output.shape[1] > 1:
        yield depthwise_layout(op, attempt(op))
    if not unit.core:  # whose flash has no room for unrolled windows
        yield from direct_layouts(op, partial(attempt, op), unit)
    for form in (op, with_whole_phases(op)):
        if form and not skipped_padding_matters(form):
            yield from filter(None, (spatial_layout(form, attempt(form), *c) for c in spatial_choices(form)))


def best_layout(
    op: Contraction, placement: Placement, unit: VectorUnit, like: Layout | None = None
) -> Layout:
    """The fewest estimated cycles, if possible among the layouts that pack weights as `like` does."""
    return min(
        layouts(op, placement, unit, like.panel_width if like else None),
        key=lambda layout: (like is not None and layout.weight_format != like.weight_format, layout.cycles),
    )


def chosen_layout(
    op: Contraction, placement: Placement, unit: VectorUnit, choice: Choice, like: Layout | None = None
) -> Layout | None:
    """The one that `choice` names, if there is such a one."""
    found = layouts(op, placement, unit, like.panel_width if like else None, choice)
    name = choice.plan.layout, choice.plan.variant
    named = (layout for layout in found if (layout.schedule, layout.variant) == name)
    return min(named, key=lambda layout: layout.cycles, default=None)


def layout_on_same_weights(op: MatMul, placement: Placement, unit: VectorUnit, like: Layer) -> Layout:
    """One that packs the weights as `like` did for fewer rows: in panels of that width, or in rows."""
    wanted = "channel-tiled" if like.panel_width and like.schedule != "row-tiled" else like.schedule
    return min(
        layouts(op, placement, unit, like.panel_width if wanted == "channel-tiled" else None),
        key=lambda layout: (layout.schedule != wanted, layout.cycles),
    )
