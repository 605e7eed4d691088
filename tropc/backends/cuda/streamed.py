"""The streamed schedule: each thread loads what its own tile needs, straight from global memory.

It serves assignments, reductions, and contractions that use each value too seldom for staging to pay.
Tail policy: the last tile of an axis moves back, and threads beyond the last item repeat it or sit idle.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

from tvm import tirx

from tropc.backends import tir
from tropc.backends.cuda.scalars import digits, least, quotient
from tropc.backends.cuda.thread import Index, Thread, moved, offset_of, read_footprints
from tropc.backends.cuda.totals import Totals, exact_total, is_nan
from tropc.backends.tir import Expr, TirBuffer
from tropc.passes.gpu.plans import Streamed

# A step with more terms than this hides the latency of its own loads.
_FEW_TERMS = 64
_FAN_IN = 8


def _store_tile(thread: Thread, start: Index, value_at: Callable[[Index], Expr]) -> None:
    code, tile, fold = thread.code, thread.tile, thread.fold
    extras = [tile.footprint(view) for view in fold.extras]
    loaded = [thread.load(footprint, start) for footprint in extras]
    results = code.array(tile.target.size, fold.target.buffer.dtype, "result")
    with code.loops(tile.extents[: fold.parallel_axes], unrolled=True) as indices:
        index = dict(enumerate(indices))
        value = thread.finished(value_at(index), read_footprints(extras, loaded, index))
        code.add(tir.store(results, offset_of(index, tile.target.slots), value))
    with thread.accesses(tile.target, start) as access:
        code.add(tir.store(access.memory, access.at, tir.load(results, access.slot, tile.target.width)))


def _looked_up(thread: Thread, start: Index, index: Index) -> Expr:
    (table,), offsets = thread.fold.sources, thread.fold.offsets
    assert offsets
    index = moved(start, index)
    return tir.load(
        thread.memory[table.buffer], thread.position(table, index) + thread.element(offsets, index)[0]
    )


def _assign(thread: Thread, start: Index) -> None:
    if thread.fold.offsets:
        _store_tile(thread, start, partial(_looked_up, thread, start))
        return
    sources = thread.tile.operands
    loaded = [thread.load(footprint, start) for footprint in sources]
    _store_tile(
        thread,
        start,
        lambda index: thread.code.compute(thread.fold.term, *read_footprints(sources, loaded, index)),
    )


def _reduce(thread: Thread, plan: Streamed, start: Index, share: Expr) -> Totals:
    code, tile, fold = thread.code, thread.tile, thread.fold
    totals = Totals(thread, fold.parallel)
    shared_axes, own_axes = (fold.channels, fold.taps) if fold.has_two_stages else (fold.taps, range(0))
    steps, unrolled = tile.count(shared_axes), None if tile.terms <= _FEW_TERMS else False
    turns = (
        steps // plan.split
        if steps % plan.split == 0
        else quotient(steps + plan.split - 1 - share, plan.split)
    )
    with code.loop(turns, unrolled=unrolled, name="turn") as turn:
        outer = start | thread.start_of(turn * plan.split + share, shared_axes)
        with code.loop(tile.steps_per_window, unrolled=unrolled, name="part") as part:
            inner = outer | thread.start_of(part, own_axes)
            operands = [thread.load(footprint, inner) for footprint in tile.operands]
            totals.take_step(operands, tirx.EQ(part, tile.steps_per_window - 1))
    totals.settle()
    return totals


def _add_up_shares(thread: Thread, plan: Streamed, totals: Totals, number: Expr, share: Expr) -> None:
    """Leaves the whole totals with the first thread of each item."""
    code, dtype, results = thread.code, thread.fold.register_type, thread.tile.results
    mine = code.shifted(code.array(plan.threads * results, dtype, "shares", "shared"), number)
    neighbour, remaining = 1 if plan.split_is_fastest else plan.items, plan.split
    while remaining > 1:
        fan_in = math.gcd(remaining, _FAN_IN)
        keepers = remaining // fan_in
        with code.when(share >= keepers, share < remaining), code.loop(results, unrolled=True) as slot:
            code.add(tir.store(mine, slot * plan.threads, tir.load(totals.registers, slot)))
        code.barrier()
        with code.when(share < keepers), code.loops([fan_in - 1, results], unrolled=True) as (other, slot):
            theirs = tir.load(mine, slot * plan.threads + (other + 1) * keepers * neighbour)
            total = totals.algebra.merged(tir.load(totals.registers, slot), theirs)
            code.add(tir.store(totals.registers, slot, total))
        remaining = keepers


def _write_totals(thread: Thread, totals: Totals, start: Index, status: TirBuffer | None) -> None:
    code = thread.code
    if status is not None:
        for found in (tir.load(totals.registers, slot) for slot in range(thread.tile.results)):
            with code.when(found > 0):
                code.add(tir.store(status, 0, found))
        return
    _store_tile(thread, start, lambda index: totals.value(offset_of(index, totals.slots)))
    if thread.fold.exact_term:
        nans = [is_nan(totals.value(slot)) for slot in range(thread.tile.results)]
        with code.when(reduce(tirx.Or, nans)), totals.each(unrolled=False) as index:
            # The others must keep their rounding, because an overlapping tile may store them too.
            slot = code.bind(offset_of(index, totals.slots), "slot")
            with code.when(reduce(tirx.Or, (tirx.And(tirx.EQ(slot, n), nan) for n, nan in enumerate(nans)))):
                index = moved(start, index)
                thread.write(exact_total(thread, index), index)


def streamed(
    thread: Thread, plan: Streamed, block: Expr, number: Expr, status: TirBuffer | None = None
) -> None:
    """The code of thread `number` of a block. With `status`, a positive result is reported there."""
    code, parallel = thread.code, thread.fold.parallel
    if plan.split_is_fastest:
        item, share = digits(code, number, [plan.items, plan.split])
    else:
        share, item = digits(code, number, [plan.split, plan.items])
    item, items = code.bind(block * plan.items + item, "item"), thread.count(parallel)
    exists = tirx.LT(item, items)
    with code.when(exists if plan.split == 1 else True):
        start = thread.start_of(item if plan.split == 1 else least(item, items - 1), parallel)
        if thread.fold.is_assignment and status is None:
            _assign(thread, start)
            return
        totals = _reduce(thread, plan, start, share)
        if plan.split > 1:
            _add_up_shares(thread, plan, totals, number, share)
        with code.when(*([tirx.EQ(share, 0), exists] if plan.split > 1 else [])):
            _write_totals(thread, totals, start, status)
