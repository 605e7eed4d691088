"""Walk all the taps of a window in one loop, through a table of their offsets.

For code that a WebAssembly engine compiles again. Given a short counted loop, V8 unrolls it, starts all its
loads first, and spills them. This loop ends at a mark in the table, so no compiler knows its length.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tropc.backends import tir
from tropc.backends.tir import Block, Expr, Stmt, TirBuffer
from tropc.ir.machine import VectorUnit
from tropc.ir.program import Nest

# A larger window has loops that are too long to unroll, and its table would take long to fill.
_TAP_COUNTS = range(2, 65)
_END = 2**31 - 1


class TapTable:
    def __init__(self, block: Block, tile: Nest) -> None:
        """`block` fills the table, and so should lie outside the loops over tiles."""
        taps = list(np.ndindex(tile.taps))
        offsets = [tir.position(tap, view.strides[-len(tap) :]) for tap in taps for view in (tile.x, tile.w)]
        self._table = block.local(len(offsets) + 1, "int32")
        block.add(
            *(tir.store(self._table, n, tir.constant(at, "int32")) for n, at in enumerate([*offsets, _END]))
        )

    @classmethod
    def for_tile(cls, block: Block, tile: Nest, unit: VectorUnit) -> "TapTable | None":
        return cls(block, tile) if unit.hoists_loads and math.prod(tile.taps) in _TAP_COUNTS else None

    def walk(self, starts: Sequence[Expr], first: int, body: Callable[[list[TirBuffer]], Stmt]) -> Stmt:
        """From tap number `first` on. `starts` point to x and w at tap 0, and `body` gets each tap's."""
        block = Block()
        windows, cursor = list(map(block.memory_at, starts)), block.local(1, "int32")
        block.add(tir.store(cursor, 0, tir.constant(first * len(starts), "int32")))
        place = tir.load(cursor, 0)
        with block.nested(lambda step: tirx.While(tirx.NE(tir.load(self._table, place), _END), step)):
            offsets = [block.bind(tir.load(self._table, place + n)) for n in range(len(starts))]
            block.add(
                body([block.memory_at(tir.address(*pair)) for pair in zip(windows, offsets, strict=True)])
            )
            block.add(tir.store(cursor, 0, place + len(starts)))
        return block.finish()
