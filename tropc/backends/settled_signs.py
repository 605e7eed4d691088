"""Finish a long max with integer comparisons alone, once its totals have passed zero.

Before:  for each step: total = max(total, x + w)
After:   for each chunk of steps: the same, but on the bits as integers if all totals are above zero

A max only grows, and above zero floats keep their order as signed integers. Below zero a min only falls, and
the order is that of unsigned integers, reversed. So the result is the same to the bit whatever the data,
which only decide how soon the quicker loop takes over.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx

from tropc.backends import tir
from tropc.backends.tir import Block, Expr, Stmt
from tropc.ir.operations import Reducer
from tropc.ir.program import Nest

_CHUNK = 32  # terms of one total, between two looks at the signs


def _have_passed_zero(totals: Sequence[Expr], reducer: Reducer) -> Expr:
    dtype, zero, reduce = ("int32", 0.0, "smin") if reducer == "max" else ("uint32", -0.0, "umin")
    bits = [tirx.reinterpret(tir.vector_type(dtype, tir.lanes_of(total)), total) for total in totals]
    least = tirx.call_llvm_pure_intrin(
        dtype, f"llvm.vector.reduce.{reduce}", functools.reduce(tirx.Min, bits)
    )
    return tirx.GT(least, tirx.const(np.float32(zero).view(dtype).item(), dtype))


def switching(tile: Nest, usual: Stmt, settled: Stmt, totals: Sequence[Expr]) -> Stmt:
    """Both reduce `tile` into `totals`, and end with a loop over its first reduced axis."""
    (*start, loop), (*declarations, quick) = tirx.stmt_list(usual), tirx.stmt_list(settled)
    terms = math.prod(tile.channels + tile.taps) * len(tile.bunch) // int(loop.extent)
    if loop.kind != tirx.ForKind.SERIAL:
        return usual
    (count, usual_chunk), (_, quick_chunk) = (
        tir.in_chunks(each, math.ceil(_CHUNK / terms)) for each in (loop, quick)
    )
    block = Block()
    is_settled = block.local(1, "int32")
    check = tir.store(is_settled, 0, tirx.Cast("int32", _have_passed_zero(totals, tile.arithmetic.window)))

    def one_chunk(index: Expr) -> Stmt:
        return tirx.IfThenElse(
            tirx.NE(tir.load(is_settled, 0), 0), quick_chunk(index), tirx.stmt_seq(usual_chunk(index), check)
        )

    block.add(
        *declarations, *start, tir.store(is_settled, 0, tirx.const(0, "int32")), tir.loop(count, one_chunk)
    )
    return block.finish()
