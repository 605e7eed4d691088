"""The CPU schedule for reductions: pooling, statistics, unlifted idioms, and streamed contractions.

Vectors run along whichever axis is cheapest to load. Along a kept axis, each lane is a result of its own,
and the last vector overlaps its neighbour. Along a reduced axis, the tail overlaps too for a min or max, and
is otherwise taken in ever narrower vectors; the lanes are combined at the end.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tropc.backends import tir
from tropc.backends.arithmetic import compute
from tropc.backends.float_order import of_numbers
from tropc.backends.loads import cover, load_phase, load_row
from tropc.backends.map_schedule import Scan
from tropc.backends.shared_loops import unit_of_work
from tropc.backends.tir import Block, Expr, Stmt
from tropc.ir.expression import Operand, call, result_type
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import REDUCER_FUNCTION, identity_of
from tropc.ir.program import Reduction
from tropc.ir.view import Buffer, View
from tropc.passes.staging import SHORT_STRIDE
from tropc.passes.tiling import CHAINS

_UNROLLED_TERMS = 9


def _vector_axis(reduction: Reduction, unit: VectorUnit) -> int:
    if reduction.vector_axis is not None:
        return reduction.vector_axis
    shape = reduction.target.shape
    results = math.prod(shape[: reduction.kept_axes])

    def cycles(axis: int) -> float:
        width = unit.width_within(shape[axis])
        strides = [abs(view.strides[axis]) for view in reduction.sources]
        per_vector = 1 + sum(max(1, stride) if stride <= SHORT_STRIDE else width for stride in strides)
        total = math.prod(shape) / shape[axis] * math.ceil(shape[axis] / width) * per_vector
        if axis >= reduction.kept_axes:
            return total + results * 2 * (1 + math.log2(width))
        return total + results * (not reduction.target.is_contiguous_along(axis))

    return min(range(len(shape)), key=cycles)


class _Emitter:
    def __init__(
        self, reduction: Reduction, pointers: dict[Buffer, Expr], unit: VectorUnit, axis: int
    ) -> None:
        self.reduction, self.unit, self.axis = reduction, unit, axis
        self.dtype = result_type(reduction.expression, [view.buffer.dtype for view in reduction.sources])
        self.outside = Block()
        self.memory = {view: self.outside.declare(view, pointers) for view in reduction.views}
        self.scan = None if reduction.scanned is None else Scan(self.outside, unit.lanes, self.dtype)

    def identity(self, width: int) -> Expr:
        value = identity_of(self.reduction.reducer, self.dtype)
        return tir.splat(tir.constant(value, self.dtype.name), width)

    def _loads(self, views: Sequence[View], indices: list[Expr], width: int) -> list[tuple[Expr, np.dtype]]:
        return [(self._load(view, indices, width), view.buffer.dtype) for view in views]

    def _load(self, view: View, indices: list[Expr], width: int) -> Expr:
        memory, stride = self.memory[view], view.strides[self.axis]
        interleaves = view.strides[-1] == 1 < view.shape[-1] == stride <= SHORT_STRIDE
        if interleaves and width > 1 and isinstance(indices[-1], int):
            return load_phase(memory, tir.position(indices[:-1], view.strides), stride, indices[-1], width)
        return load_row(memory, tir.position(indices, view.strides), stride, width)

    def _reads_first(self, source: int | None, indices: list[Expr]) -> bool:
        """Whether this is the first of the results abreast that share a vector of that source."""
        if source is None:
            return False
        stop = min(self.axis, self.reduction.kept_axes)
        abreast = range(stop - self.reduction.abreast, stop)
        return not any(indices[axis] for axis in abreast if not self.reduction.sources[source].varies(axis))

    def term(self, block: Block, indices: list[Expr], width: int) -> Expr:
        if self._reads_first(self.reduction.prefetched, indices) and width * 2 >= self.unit.lanes:
            view = self.reduction.sources[self.reduction.prefetched or 0]
            ahead = tir.position(indices, view.strides) + self.reduction.prefetch_distance
            block.add(tir.prefetch(self.memory[view], ahead, cache_level=1))
        loaded = [
            (block.bind(vector), dtype)
            for vector, dtype in self._loads(self.reduction.sources, indices, width)
        ]
        if self.scan and self._reads_first(self.reduction.scanned, indices):
            vector, lanes = loaded[self.reduction.scanned or 0][0], self.unit.lanes
            filled = tir.shuffle([vector], [lane % width for lane in range(lanes)]) if width > 1 else None
            self.scan.include(block, tir.splat(vector, lanes) if filled is None else filled)
        return compute(block, self.reduction.expression, loaded, width, self.unit)

    def combine(self, block: Block, a: Expr, b: Expr) -> Expr:
        if self.reduction.drops_nan:
            return block.bind(of_numbers(REDUCER_FUNCTION[self.reduction.reducer], self.unit, a, b))
        step = call(REDUCER_FUNCTION[self.reduction.reducer], Operand(0), Operand(1))
        operands = [(block.bind(operand), self.dtype) for operand in (a, b)]
        return compute(block, step, operands, tir.lanes_of(a), self.unit)

    def accumulate(
        self,
        block: Block,
        extents: Sequence[int],
        terms: Callable[[Block, list[Expr]], list[Expr]],
        count: int,
        width: int,
    ) -> list[Expr]:
        """Reduce `count` independent chains over a loop nest."""
        if math.prod(extents) <= _UNROLLED_TERMS:
            first, *others = (terms(block, list(indices)) for indices in np.ndindex(*extents))
            for vectors in others:
                first = [self.combine(block, a, b) for a, b in zip(first, vectors, strict=True)]
            return first
        totals = [block.local(width, self.dtype.name) for _ in range(count)]
        block.add(*(tir.store(total, 0, self.identity(width)) for total in totals))

        def one_step(indices: list[Expr]) -> Stmt:
            inner = Block()
            for total, vector in zip(totals, terms(inner, indices), strict=True):
                inner.add(tir.store(total, 0, self.combine(inner, vector, tir.load(total, 0, width))))
            return inner.finish()

        block.add(tir.loops(extents, one_step))
        return [block.bind(tir.load(total, 0, width)) for total in totals]

    def finish(self, block: Block, indices: list[Expr], total: Expr) -> None:
        reduction, width = self.reduction, tir.lanes_of(total)
        operands = [(total, self.dtype), *self._loads(reduction.extras, indices, width)]
        value = compute(block, reduction.epilogue, operands, width, self.unit)
        strides = reduction.target.strides
        block.add(
            tir.store(
                self.memory[reduction.target], tir.position(indices, strides), value, strides[self.axis]
            )
        )


def _results(emitter: _Emitter, kept: Sequence[int], body: Callable[[list[list[Expr]]], Stmt]) -> Stmt:
    """Loop over `kept`, handing `body` the indices of the results that are computed abreast."""
    looped = len(kept) - emitter.reduction.abreast
    return tir.loops(kept[:looped], lambda outer: body([[*outer, *at] for at in np.ndindex(*kept[looped:])]))


def _along_kept_axis(emitter: _Emitter, kept: Sequence[int], reduced: Sequence[int], width: int) -> Stmt:
    def some_vectors(results: list[list[Expr]], starts: list[Expr]) -> Stmt:
        places = [[*result, start] for result in results for start in starts]

        def terms(block: Block, indices: list[Expr]) -> list[Expr]:
            return [emitter.term(block, [*place, *indices], width) for place in places]

        block = Block()
        for place, total in zip(
            places, emitter.accumulate(block, reduced, terms, len(places), width), strict=True
        ):
            emitter.finish(block, place, total)
        return unit_of_work(block.finish(), len(places))

    def some_rows(results: list[list[Expr]]) -> Stmt:
        together = 1 if math.prod(reduced) <= _UNROLLED_TERMS else math.ceil(CHAINS / len(results))
        return cover(
            kept[-1],
            width,
            emitter.reduction.vectors or together,
            lambda starts: some_vectors(results, starts),
        )

    return _results(emitter, kept[:-1], some_rows)


def _along_reduced_axis(emitter: _Emitter, kept: Sequence[int], reduced: Sequence[int], width: int) -> Stmt:
    *outer, extent = reduced
    overlaps = emitter.reduction.reducer in ("min", "max")

    def some_results(results: list[list[Expr]]) -> Stmt:
        block, done, count = Block(), 0, len(results)
        most_chains = math.ceil(CHAINS / count)
        pending: list[Expr] = []  # partial results, all `size` lanes wide, for each result in turn

        def stretch(start: int, rounds: int, chains: int, size: int) -> list[Expr]:
            def terms(inner: Block, indices: list[Expr]) -> list[Expr]:
                *rest, i = indices
                starts = (start + i * (chains * size) + chain * size for chain in range(chains))
                return [
                    emitter.term(inner, [*result, *rest, at], size) for at in starts for result in results
                ]

            return emitter.accumulate(block, [*outer, rounds], terms, chains * count, size)

        for size, narrower in itertools.pairwise(
            [*(each for each in emitter.unit.widths if each <= width), 0]
        ):
            for most in (most_chains, most_chains - 1):
                if chains := min(most, (extent - done) // size):
                    rounds = (extent - done) // (chains * size)
                    pending += stretch(done, rounds, chains, size)
                    done += rounds * chains * size
            # A min or max does not mind meeting a term twice.
            if overlaps and 0 < done < extent:
                pending += stretch(extent - size, 1, 1, size)
                done = extent
            combine = functools.partial(emitter.combine, block)
            totals = [functools.reduce(combine, pending[first::count]) for first in range(count)]
            starts = range(0, size, narrower) if narrower else ()
            pending = [tir.shuffle([total], range(at, at + narrower)) for at in starts for total in totals]
        for result, total in zip(results, totals, strict=True):
            emitter.finish(block, result, total)
        return unit_of_work(block.finish(), count)

    return _results(emitter, kept, some_results)


def reduction_loops(
    reduction: Reduction, pointers: dict[Buffer, Expr], unit: VectorUnit, report: Expr | None
) -> Stmt:
    """If `report` is a pointer, the `Special` values of the scanned source are added to those there."""
    unit = unit.on(*(view.buffer.dtype for view in reduction.sources))
    axis, kept_axes, rank = _vector_axis(reduction, unit), reduction.kept_axes, reduction.target.rank
    place = kept_axes - 1 if axis < kept_axes else rank - 1
    order = [other for other in range(rank) if other != axis]
    order.insert(place, axis)
    reduction = reduction.with_views([view.permute(order) for view in reduction.views])

    shape, emitter = reduction.target.shape, _Emitter(reduction, pointers, unit, place)
    schedule = _along_kept_axis if axis < kept_axes else _along_reduced_axis
    width = unit.width_within(shape[place])
    emitter.outside.add(schedule(emitter, shape[:kept_axes], shape[kept_axes:], width))
    if emitter.scan:
        found = emitter.outside.memory_at(report)
        emitter.outside.add(tir.store(found, 0, tir.load(found, 0) | emitter.scan.result()))
    return emitter.outside.finish()
