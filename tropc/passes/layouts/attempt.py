"""A candidate layout: its nests, the copies around them, and its estimated cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tropc.ir.choice import Choice
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import Contraction
from tropc.ir.program import Kernel, Nest, Reduction
from tropc.ir.stencil import Stencil
from tropc.ir.view import Storage, View
from tropc.passes.placement import Placement, allocate_activation
from tropc.passes.staging import Stager, copy
from tropc.passes.tiling import cut_columns, nest_cycles, tile_width

# Up to this many passes over a run-time operand, packing it costs more than it saves.
_FEW_PASSES = 32
_MAX_SPLAT_WEIGHTS = 1024
# A microcontroller has no quick shuffles, and a copy takes RAM of which it has little.
_CORE_COPY_WEIGHT = 6


@dataclass(frozen=True)
class Layout:
    op: Contraction
    placement: Placement
    schedule: str
    before: list[Kernel]
    nests: Sequence[Nest]
    after: list[Kernel]
    result: View
    cycles: float
    panel_width: int | None
    streams: Sequence[Reduction] = ()  # in place of the nests
    stencils: Sequence[Stencil] = ()  # likewise, to be run one after another
    # Tells the layouts of one schedule apart. Tuning files store it, so it must keep its meaning.
    variant: str = ""
    tiled: Nest | None = None  # what `nests` were cut from

    @property
    def weight_format(self) -> object:
        """Slices of one layer that agree on this share their packed weights."""
        return self.schedule, self.panel_width, self.op.taps


class Attempt:
    """One layout under construction."""

    def __init__(
        self,
        op: Contraction,
        placement: Placement,
        unit: VectorUnit,
        panel_width: int | None,
        choice: Choice | None = None,
    ) -> None:
        self.choice = choice
        self.op, self.placement, self.unit, self.panel_width = op, placement, unit, panel_width
        self.before, self.after = Stager(unit), Stager(unit)

    def anywhere(self, order: Sequence[int]) -> View:
        """Where a kernel writes that can take any strides."""
        self.result = self.placement.destination(self.op.output, order)
        return self.result

    def target(self, order: Sequence[int]) -> View:
        """Where the kernel writes: the wished place, if the fastest axis of `order` is contiguous there."""
        # A microcontroller scatters its lanes, since a copy would cost as much, and memory besides.
        if self.anywhere(order).is_contiguous_along(order[-1]) or self.unit.core:
            return self.result
        return self.divert(allocate_activation(self.op.output.shape, order, dtype=self.op.output.dtype))

    def divert(self, target: View) -> View:
        """Write to `target`, and copy from there if the value is wished elsewhere."""
        if self.placement.has_wish(self.op.output):
            self.after.emit(copy(self.result, target))
        else:
            self.result = target
        return target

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
        nest = replace(nest.rewrite(lambda view: view.permute(order)).simplified(), choice=self.choice)
        width = self.panel_width or tile_width(nest, self.unit) if panels else None
        if width:
            nests = [self._panelled(column, nest) for column in cut_columns(nest, width)]
        else:
            nests = [self._with_splat_weights(self._vector_ready(nest, ()))]
        cycles = sum(nest_cycles(each, self.unit) for each in nests)
        return replace(self.layout(schedule, cycles, nests, width), tiled=nest if width else nests[0])

    def layout(
        self,
        schedule: str,
        cycles: float,
        nests: Sequence[Nest] = (),
        panel_width: int | None = None,
        streams: Sequence[Reduction] = (),
    ) -> Layout:
        """`cycles` is without the copies."""
        copies = self.before.cycles() + self.after.cycles()
        return Layout(
            self.op,
            self.placement,
            schedule,
            self.before.kernels,
            nests,
            self.after.kernels,
            self.result,
            copies * (_CORE_COPY_WEIGHT if self.unit.core else 1) + cycles,
            panel_width,
            streams,
        )

    def _with_splat_weights(self, nest: Nest) -> Nest:
        """Where a broadcast costs as much as an add, store a small layer's weights already broadcast."""
        weights = nest.w.distinct()
        is_small_constant = weights.buffer.storage is Storage.CONSTANT and weights.size <= _MAX_SPLAT_WEIGHTS
        if not self.unit.broadcast_takes_slot or not is_small_constant or weights.varies(nest.vector_axis):
            return nest
        splat = self.before.dense(weights.repeat(weights.rank, self.unit.lanes))
        return replace(nest, w=splat.permute(range(weights.rank)).broadcast(nest.shape), w_is_splat=True)

    def _panelled(self, column: Nest, whole: Nest) -> Nest:
        """Pack the operand that is loaded as vectors, so that each tile reads it in sequence."""

        def worth_packing(view: View) -> bool:
            if view.buffer.storage is Storage.CONSTANT:
                # Even for a last column of one, which read in place would keep all the weights a second time.
                return (whole.x if view is column.x else whole.w).varies(whole.vector_axis)
            return view.varies(column.vector_axis) and view.size // view.distinct().size > _FEW_PASSES

        return self._vector_ready(column, list(filter(worth_packing, (column.x, column.w)))).simplified()
