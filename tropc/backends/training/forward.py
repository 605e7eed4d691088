"""The packed output of one group, from its packed input."""

from tropc.backends import tir
from tropc.backends.tir import Expr
from tropc.backends.training.code import Register
from tropc.backends.training.tile import EXTREME, Frame, every_tile
from tropc.ir.operations import REDUCER_IDENTITY


def evaluate(frame: Frame, group: Expr) -> None:
    code, variant, sizes = frame.code, frame.variant, frame.sizes
    with every_tile(frame, group) as tile:
        totals = {
            cell: Register(code, code.constant(REDUCER_IDENTITY[variant.channel])) for cell in tile.cells
        }
        with code.loop(0, sizes.channels) as channel:
            windows, _ = tile.windows(channel)
            for cell, total in totals.items():
                value = tile.scaled(windows[cell], cell, channel)
                if variant.channel == "sum":
                    total.set(total.get() + value)
                else:
                    total.set(total.get().apply(EXTREME[variant.channel], value))
        for cell, total in totals.items():
            bias = code.splat(tir.load(frame.memory.bias, tile.filters[cell[1]]))
            code.write(frame.y, tile.slot(cell), total.get() + bias)
