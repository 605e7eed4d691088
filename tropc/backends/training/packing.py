"""Transpose a block of strips between a tensor and scratch memory, one strip to a lane.

Tail policy: loads and stores are masked, so nothing outside a strip's own part of the tensor is touched.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tropc.backends import tir
from tropc.backends.loads import transpose
from tropc.backends.tir import Expr, TirBuffer
from tropc.backends.training.code import Code, index
from tropc.backends.vectors import Vector
from tropc.ir.training import Packing, Sizes


class Strips:
    """The strips from `first` on, as many as there are lanes. Lanes from `end` on hold only padding."""

    def __init__(
        self, code: Code, plan: TirBuffer, sizes: Sizes, packing: Packing, first: Expr, end: Expr
    ) -> None:
        self._code, self._plan, self._packing = code, plan, packing
        self._starts = code.local(code.lanes, "int64")
        # In each lane's run: how many elements of padding come first, and how many real ones follow.
        self._skipped, self._counts = (code.local(code.lanes, "uint32") for _ in range(2))
        with code.loop(0, code.lanes) as lane:
            strip = code.bind(tirx.Min(first + lane, end - 1))
            start = code.bind(packing.first + tirx.truncmod(strip, sizes.strips) * packing.step)
            skipped = code.bind(tirx.Max(-start, index(0)))
            count = tirx.Max(tirx.Min(packing.length, packing.extent - start) - skipped, index(0))
            sample = tirx.truncdiv(strip, sizes.strips) * sizes.groups * packing.runs * packing.extent
            code.add(
                tir.store(self._starts, lane, sample + start),
                tir.store(self._skipped, lane, tirx.Cast("uint32", skipped)),
                tir.store(
                    self._counts, lane, tirx.Cast("uint32", tirx.Select(first + lane < end, count, index(0)))
                ),
            )

    @contextmanager
    def _squares(
        self, tensor: TirBuffer, group: Expr
    ) -> Iterator[tuple[list[tuple[Expr, Expr]], list[Expr]]]:
        """For each square of lanes by lanes: its rows' addresses and masks, and its columns' slots."""
        code, packing, lanes = self._code, self._packing, self._code.lanes
        with code.loop(0, packing.runs) as run, code.loop(0, packing.length, lanes) as along:
            at = code.bind((group * packing.runs + run) * packing.extent + along)
            elements = code.bind(tirx.Ramp(tirx.Cast("int32", along), 1, lanes))
            elements = tirx.reinterpret(tir.vector_type("uint32", lanes), elements)

            def row(lane: int) -> tuple[Expr, Expr]:
                # Unsigned, so that one comparison tests both ends.
                skipped, count = (tir.load(table, lane, lanes, 0) for table in (self._skipped, self._counts))
                address = tir.address(tensor, tir.load(self._starts, lane) + at)
                return address, tirx.LT(tirx.Sub(elements, skipped), count)

            slots = [tir.load(self._plan, packing.slot_table + along + i) for i in range(lanes)]
            yield [row(lane) for lane in range(lanes)], [run * packing.plane + slot for slot in slots]

    def _masked_load(self, address: Expr, mask: Expr, otherwise: Vector) -> Expr:
        dtype = otherwise.expr.ty.dtype
        return self._code.bind(
            tirx.call_llvm_intrin(dtype, "llvm.masked.load", address, mask, otherwise.expr)
        )

    def pack(self, tensor: TirBuffer, group: Expr, packed: TirBuffer, fill: Vector) -> None:
        code = self._code
        with self._squares(tensor, group) as (rows, slots):
            columns = transpose(code, [self._masked_load(*row, fill) for row in rows])
            code.add(*(tir.store(packed, slot, column) for slot, column in zip(slots, columns, strict=True)))

    def unpack(self, packed: TirBuffer, tensor: TirBuffer, group: Expr, *, adding: bool = False) -> None:
        code = self._code
        with self._squares(tensor, group) as (rows, slots):
            values = transpose(code, [code.read(packed, slot).expr for slot in slots])
            for (address, mask), value in zip(rows, values, strict=True):
                if adding:
                    value = tirx.Add(value, self._masked_load(address, mask, code.constant(0)))
                code.add(
                    tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.masked.store", value, address, mask))
                )
