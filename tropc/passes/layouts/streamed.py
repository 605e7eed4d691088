"""Layouts for products that use each element of their larger operand once, or a few times.

Those are bound by memory, so nothing large is read twice. The product becomes a `Reduction`, which
reads short strides in place, and can run its vectors along the reduced axis. It keeps NaN without a guard,
unless a guard is cheaper. A constant is packed in the order in which it is read.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tropc.ir.expression import calls
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import FLOAT32, Contraction, InnerProduct, MatMul
from tropc.ir.program import Nest, Reduction
from tropc.ir.view import Storage, View
from tropc.passes.guard import exact_term
from tropc.passes.layouts.attempt import Attempt, Layout
from tropc.passes.placement import Placement
from tropc.passes.staging import SHORT_STRIDE, copy
from tropc.passes.tiling import CHAINS, IN_ORDER_LOAD, LATENCY, cut_columns, cut_into

SCHEDULE = "streamed"
_MOST_TILE_AXES = 3
_MOST_STREAMS = 4  # rows that are read side by side; measured, more are slower from memory
_HOISTED_CELLS = 12  # each needs a second register where LLVM starts all the adds first
_LONG_ROW = 8  # in vectors
_CACHED_ELEMENTS = 1 << 18
_ROWS_FROM_MEMORY = 1.25  # measured, against one prefetched stream of panels
_AHEAD, _MOST_AHEAD = 2048, 6144  # in elements
FEW_ROWS = 12
_WORTH_A_GUARD = 1 << 16  # pairs
_MOST_VECTORS, _VECTORS_AHEAD = 16, 256  # of a tile that walks down the columns of a matrix


def inner_product_nest(op: InnerProduct, placement: Placement, target: View) -> Nest:
    rank, reduced = len(op.output.shape), op.reduced_shape
    x, w = (placement[value].broadcast((*op.output.shape, *reduced)) for value in (op.x, op.w))
    target, *extras = (view.repeat(rank, *reduced) for view in (target, *placement.extras(op)))
    return Nest(op.arithmetic, rank, len(reduced), target, x, w, epilogue=op.epilogue, extras=tuple(extras))


def _is_constant(view: View) -> bool:
    return view.buffer.storage is Storage.CONSTANT


def _by_size(nest: Nest) -> list[View]:
    return sorted((nest.x, nest.w), key=lambda view: view.distinct().size)


def _moved(nest: Nest, axis: int, place: int) -> Nest:
    order = [other for other in range(nest.x.rank) if other != axis]
    order.insert(place, axis)
    return nest.rewrite(lambda view: view.permute(order))


class _Stream:
    """A nest whose vector axis is the last parallel one, or the last of all."""

    def __init__(self, nest: Nest, unit: VectorUnit, along_reduced: bool, is_matmul: bool) -> None:
        self.nest, self.unit, self.along_reduced = nest, unit, along_reduced
        larger = _by_size(nest)[1]
        is_large = is_matmul and larger.size >= _WORTH_A_GUARD and not unit.core and not unit.hoists_loads
        # Scanning an operand costs as much as keeping NaN in one use of it.
        saves = _is_constant(larger) or larger.size > larger.distinct().size
        is_tropical = nest.arithmetic.combine == "add" and nest.x.buffer.dtype == FLOAT32
        self.drops_nan = is_large and saves and is_tropical and not unit.propagates_nan
        self.scanned = (nest.x, nest.w).index(larger) if self.drops_nan and not _is_constant(larger) else None
        is_row_major = larger.strides[nest.vector_axis] == 1 and not _is_constant(larger)
        self.walks_columns = is_large and not along_reduced and is_row_major
        self.axis = nest.x.rank - 1 if along_reduced else nest.vector_axis
        self.loops = range(nest.parallel_axes - (not along_reduced))

    def _access_cycles(self, view: View, width: int) -> float:
        stride = 1 if _is_constant(view) else abs(view.strides[self.axis])
        return max(1, stride) / 2 if stride <= SHORT_STRIDE else width

    def vectors(self, tile: dict[int, int]) -> int:
        """That are computed together. Down the columns of a matrix, the more of each row the better."""
        cells = math.prod(tile.values())
        if not self.walks_columns:
            return math.ceil(CHAINS / cells)
        return max(1, min(_MOST_VECTORS, (self.unit.registers - 4) // (cells + (cells > 1))))

    def prefetch_distance(self, tile: dict[int, int]) -> int:
        """Past the rows that are being read side by side, if they are short."""
        larger = _by_size(self.nest)[1]
        if self.walks_columns:
            return math.ceil(_VECTORS_AHEAD / self.vectors(tile)) * larger.strides[-1]
        rows = math.prod(n for axis, n in tile.items() if larger.varies(axis))
        abreast = rows * larger.shape[-1] if self.along_reduced else 0
        return max(_AHEAD, abreast) if abreast <= _MOST_AHEAD else _AHEAD // rows

    def cycles(self, tile: dict[int, int]) -> float:
        """`tile` has the results that are computed abreast along each axis."""
        nest, unit, cells = self.nest, self.unit, math.prod(tile.values())
        extent = nest.shape[self.axis]
        width = unit.width_within(extent)
        # A reduced axis ends in ever narrower vectors, and a parallel one in two that overlap.
        tail = (extent % width).bit_count()
        vectors = extent // width + (tail if self.along_reduced else min(2, tail))
        loads = sum(
            self._access_cycles(view, width) * math.prod(n for axis, n in tile.items() if view.varies(axis))
            for view in (nest.x, nest.w)
        )
        slots = (
            1 if nest.arithmetic.combine == "multiply" else 2 if unit.propagates_nan or self.drops_nan else 3
        )
        chains = min(vectors, self.vectors(tile))
        if self.walks_columns:  # its vectors share their broadcasts
            loads = 1 + cells / chains / 2
        held_up = IN_ORDER_LOAD * loads * unit.loads_take_slots
        step = max(cells * slots / 2 + held_up, loads, LATENCY / chains) + loads / 4
        finish = 2 + len(calls(nest.epilogue)) / 2
        results, depth = math.prod(nest.shape[axis] for axis in self.loops), math.prod(nest.channels)
        if self.along_reduced:
            across_lanes = (1 if self.drops_nan else 1 + slots) * math.log2(width)
            return results * (step / cells * depth / extent * vectors + across_lanes + finish)
        store = 0 if nest.target.is_contiguous_along(self.axis) else width
        return results * vectors * (step / cells * depth + finish + store)

    def _sizes(self, axis: int) -> list[int]:
        """Those that leave no tail, if they are any good."""
        extent, larger = self.nest.shape[axis], _by_size(self.nest)[1]
        most = _MOST_STREAMS if self.along_reduced and larger.varies(axis) else self.unit.registers // 2
        divisors = [n for n in range(1, most + 1) if extent % n == 0]
        if self.drops_nan and larger.varies(axis):  # two rows leave room for more columns
            divisors = sorted({*divisors, min(extent, 2)})
        return divisors if divisors[-1] >= min(extent, CHAINS) else [*divisors, CHAINS]

    def tiles(self) -> Iterator[dict[int, int]]:
        """Along the axes where an operand is shared."""
        nest = self.nest
        shared = [axis for axis in self.loops if not (nest.x.varies(axis) and nest.w.varies(axis))]
        axes = sorted(shared, key=lambda axis: nest.shape[axis])[-_MOST_TILE_AXES:]
        hoists = self.unit.hoists_sums and nest.arithmetic.combine == "add"
        most = _HOISTED_CELLS if hoists else self.unit.registers // 2
        for sizes in itertools.product(*map(self._sizes, axes)):
            if math.prod(sizes) <= most:
                yield {axis: n for axis, n in zip(axes, sizes, strict=True) if n > 1}

    def regions(self, tile: dict[int, int]) -> Iterator[Nest]:
        """Axes: loops, the tile's, the vector axis if it is a parallel one, and the reduced ones."""
        width = self.vectors(tile) * self.unit.lanes
        nests = (
            [self.nest] if self.along_reduced or self.walks_columns else list(cut_columns(self.nest, width))
        )
        for axis in sorted(tile, reverse=True):
            nests = [part for nest in nests for part in cut_into(nest, axis, tile[axis])]
        abreast = [axis + splits for splits, axis in enumerate(sorted(tile), 1)]
        return (self._in_loop_order(nest, abreast) for nest in nests)

    def _in_loop_order(self, nest: Nest, abreast: Sequence[int]) -> Nest:
        stop, (smaller, larger) = nest.parallel_axes - (not self.along_reduced), _by_size(nest)
        loops = [axis for axis in range(stop) if axis not in abreast]
        # Loops that pass over the same part of an operand go innermost, and find it in the cache.
        loops.sort(key=lambda axis: (not larger.varies(axis), not smaller.varies(axis)))
        return nest.rewrite(lambda view: view.permute([*loops, *abreast, *range(stop, view.rank)]))


def _packed(view: View, nest: Nest, abreast: int, along_reduced: bool, attempt: Attempt) -> View:
    if not _is_constant(view):
        return view
    source, axes = view.distinct(), range(view.rank)
    if not along_reduced:
        first, stop = nest.vector_axis - abreast, nest.parallel_axes
        order = [*axes[:first], *axes[stop:], *axes[first:stop]]
        return attempt.before.dense(source, order).broadcast(view.shape)
    # Long rows start on a vector's boundary.
    length, lanes = source.shape[-1], attempt.unit.lanes
    pitch = length + (-length % lanes if length > _LONG_ROW * lanes else 0)
    rows = View.allocate([*source.shape[:-1], pitch], Storage.CONSTANT, dtype=view.buffer.dtype)
    rows = rows.narrow(axes[-1], 0, length)
    attempt.before.emit(copy(rows, source))
    return rows.broadcast(view.shape)


def _prefetched(stream: _Stream) -> int | None:
    """Measured to pay for a stage's weights, which compete with its activations, and for a large input."""
    nest, larger = stream.nest, _by_size(stream.nest)[1]
    if stream.walks_columns:
        return (nest.x, nest.w).index(larger)
    if not stream.along_reduced:
        return 1 if _is_constant(nest.w) and nest.w.size == nest.w.distinct().size else None
    is_uncached = not _is_constant(larger) and larger.distinct().size > _CACHED_ELEMENTS
    return (nest.x, nest.w).index(larger) if is_uncached and larger.strides[-1] == 1 else None


def _finish(attempt: Attempt, nest: Nest, axis: int) -> Layout:
    along_reduced = axis >= nest.parallel_axes
    nest = _moved(nest, axis, nest.x.rank - 1 if along_reduced else nest.vector_axis)
    axis = nest.x.rank - 1 if along_reduced else nest.vector_axis

    def readable(view: View) -> View:
        is_reused = view.size > view.distinct().size
        scattered = abs(view.strides[axis]) > SHORT_STRIDE and view.varies(axis) and not _is_constant(view)
        return attempt.before.pack(view, axis) if scattered and is_reused else view

    is_matmul = isinstance(attempt.op, MatMul)
    # Such rows are packed before the tiles cut them up, so that any batch size can share them.
    in_rows, operands = is_matmul and along_reduced, map(readable, (nest.x, nest.w))
    x, w = (_packed(view, nest, 0, along_reduced, attempt) if in_rows else view for view in operands)
    stream = _Stream(replace(nest, x=x, w=w), attempt.unit, along_reduced, is_matmul)
    tile = min(stream.tiles(), key=stream.cycles)
    streams = [
        Reduction(
            nest.arithmetic.channel,
            region.parallel_axes,
            region.target,
            exact_term(attempt.op),
            tuple(
                view if in_rows else _packed(view, region, len(tile), along_reduced, attempt)
                for view in (region.x, region.w)
            ),
            region.epilogue,
            region.extras,
            vector_axis=region.x.rank - 1 if along_reduced else region.vector_axis,
            abreast=len(tile),
            prefetched=None if attempt.unit.core else _prefetched(stream),
            prefetch_distance=stream.prefetch_distance(tile),
            vectors=stream.vectors(tile) if stream.walks_columns else None,
            drops_nan=stream.drops_nan,
            scanned=stream.scanned,
        )
        for region in stream.regions(tile)
    ]
    panel_width = stream.vectors(tile) * attempt.unit.lanes if is_matmul and not along_reduced else None
    larger = _by_size(nest)[1]
    waits = in_rows and _is_constant(larger) and larger.size == larger.distinct().size > _CACHED_ELEMENTS
    cycles = stream.cycles(tile) * (_ROWS_FROM_MEMORY if waits else 1)
    layout = attempt.layout(SCHEDULE, cycles, panel_width=panel_width, streams=streams)
    variant = f"along a {'reduced' if along_reduced else 'kept'} axis of {nest.shape[axis]}"
    return replace(layout, variant=variant + ", regrouped" * bool(attempt.after.kernels))


def _simplified(nest: Nest) -> Nest:
    """With at least one reduced axis."""
    nest = nest.simplified()
    if nest.channels:
        return nest
    return replace(nest.with_views([view.repeat(view.rank, 1) for view in nest.views]), channel_axes=1)


def _regrouped(attempt: Attempt, nest: Nest) -> Nest:
    """Copy the input, and then the result, so that the parallel axes along which the input changes merge."""
    parallel = sorted(range(nest.parallel_axes), key=nest.x.varies)
    reduced = range(nest.parallel_axes, nest.x.rank)
    nest = nest.rewrite(lambda view: view.permute([*parallel, *reduced]))
    order = [*reduced, *range(nest.parallel_axes)]
    x, w = (attempt.before.dense(view.distinct(), order).broadcast(view.shape) for view in (nest.x, nest.w))
    result = nest.target.permute(range(nest.parallel_axes))
    target = View.allocate(result.shape, Storage.ARENA, dtype=result.buffer.dtype)
    attempt.after.emit(copy(result, target))
    return replace(nest, x=x, w=w, target=target.repeat(target.rank, *nest.channels))


def streamed_layouts(
    op: Contraction, new_attempt: Callable[[], Attempt], build_nest: Callable[[View], Nest]
) -> Iterator[Layout]:
    """One for each axis that the vectors could follow. `build_nest` takes the view to write to."""

    def start() -> tuple[Attempt, Nest]:
        attempt = new_attempt()
        return attempt, build_nest(attempt.anywhere(range(len(op.output.shape))))

    nest = _simplified(start()[1])
    axes = [axis for axis, extent in enumerate(nest.shape) if extent > 1] or [nest.vector_axis]
    # Where both operands of a matrix product are reused, the register tile serves its parallel axes better.
    streams = isinstance(op, InnerProduct) or 1 in op.output.shape[-2:]
    streams = streams or (
        op.w.data is None and op.output.shape[-2] <= FEW_ROWS and op.w.size >= _WORTH_A_GUARD
    )
    for axis in axes:
        if streams or axis >= nest.parallel_axes:
            attempt, fresh = start()
            yield _finish(attempt, _simplified(fresh), axis)
    if isinstance(op, InnerProduct):
        attempt, fresh = start()
        regrouped = _simplified(_regrouped(attempt, fresh))
        yield _finish(attempt, regrouped, regrouped.vector_axis)
