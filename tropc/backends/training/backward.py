"""The gradients of one group, from its packed input and the packed gradient of its output.

Winners are found again, so the forward pass saves nothing. Where channels are summed, every window has a
winner, and whole vectors are routed under masks. Otherwise an output element has one, routed alone.
"""

import math

from tvm import tirx

from tropc.backends import tir
from tropc.backends.tir import Expr
from tropc.backends.training.code import Register
from tropc.backends.training.tile import NO_WINNER, Cell, Frame, Tile, every_tile
from tropc.backends.vectors import Vector

_NO_BETTER = {"max": tirx.LE, "min": tirx.GE}


def _lane_sum(vector: Vector) -> Expr:
    while (half := vector.lanes // 2) > 0:
        low, high = (tir.shuffle([vector.expr], range(start, start + half)) for start in (0, half))
        vector = Vector(vector.block, vector.block.bind(tirx.Add(low, high)))
    return vector.expr


def _route_windows(frame: Frame, tile: Tile, channel: Expr) -> None:
    """Add to `to_x`, and to `lane_sums`, which is [taps + 1, outputs]: the weights', then the factors'."""
    code, variant = frame.code, frame.variant
    windows, winners = tile.windows(channel, winners=True)
    shares = {cell: code.read(frame.y, tile.slot(cell)) for cell in tile.cells}

    def lane_sum(row: Expr, output: int) -> Expr:
        return (row * variant.outputs + output) * code.lanes

    if variant.scaled:
        for cell, share in shares.items():
            total = code.read(frame.lane_sums, at := lane_sum(frame.taps, cell[1]))
            counted = winners[cell] > NO_WINNER
            code.write(frame.lane_sums, at, counted.select(total + share * windows[cell], total))
        shares = {cell: tile.scaled(share, cell, channel) for cell, share in shares.items()}

    with tile.taps(channel, 0) as (tap, number):
        offset = frame.offset(tap)
        to_x = [code.read(frame.to_x, origin + offset) for origin in tile.origins]
        for output in range(variant.outputs):
            total = code.read(frame.lane_sums, at := lane_sum(tap - channel * frame.taps, output))
            for point, so_far in enumerate(to_x):
                wins, share = winners[point, output].equals(number), shares[point, output]
                total = wins.select(total + share, total)
                to_x[point] = wins.select(so_far + share, so_far)
            code.write(frame.lane_sums, at, total)
        if variant.to_input:
            # Last first, so that a point's repeat in the tail cannot undo it.
            for origin, total in reversed(list(zip(tile.origins, to_x, strict=True))):
                code.write(frame.to_x, origin + offset, total)


def _summed_channels(frame: Frame, group: Expr) -> None:
    code, variant, sizes, memory = frame.code, frame.variant, frame.sizes, frame.memory
    row = variant.outputs * code.lanes
    with code.loop(0, sizes.channels) as channel, code.loop(0, sizes.outputs, variant.outputs) as output:
        filters = frame.filters(group, output)
        code.fill(frame.lane_sums, (frame.taps + 1) * row, code.constant(0))
        with code.loop(0, sizes.points) as point:
            _route_windows(frame, Tile(frame, filters, output, point), channel)

        for i, each in enumerate(filters):
            window = code.bind(each * sizes.channels + channel)
            with code.loop(0, frame.taps) as tap:
                total = _lane_sum(code.read(frame.lane_sums, tap * row + i * code.lanes))
                code.increase(memory.to_weight, window * frame.taps + tap, total)
            if variant.scaled:
                total = _lane_sum(code.read(frame.lane_sums, frame.taps * row + i * code.lanes))
                code.increase(memory.to_scale, window, total)


def _winning_taps(frame: Frame, tile: Tile) -> dict[Cell, Vector]:
    code = frame.code
    # Every comparison with NaN is false, so the first channel takes the lead whatever its value.
    best = {cell: Register(code, code.constant(math.nan)) for cell in tile.cells}
    winning = {cell: Register(code, code.constant(NO_WINNER, "int32")) for cell in tile.cells}
    with code.loop(0, frame.sizes.channels) as channel:
        windows, winners = tile.windows(channel, winners=True)
        for cell in tile.cells:
            value, so_far = tile.scaled(windows[cell], cell, channel), best[cell].get()
            stays = value.apply(_NO_BETTER[frame.variant.channel], so_far)
            winning[cell].set(stays.select(winning[cell].get(), winners[cell]))
            best[cell].set(stays.select(so_far, value))
    return {cell: register.get() for cell, register in winning.items()}


def _route_element(frame: Frame, filter_number: Expr, origin: Expr, tap: Expr, share: Expr) -> None:
    code, sizes, memory = frame.code, frame.sizes, frame.memory
    at_weight = code.bind(filter_number * sizes.channels * frame.taps + tap)
    at_x = code.bind(origin + frame.offset(tap))
    if frame.variant.scaled:
        window = code.bind(tirx.truncdiv(at_weight, frame.taps))
        value = tirx.Add(tir.load(frame.x, at_x), tir.load(memory.weight, at_weight))
        code.increase(memory.to_scale, window, tirx.Mul(share, value))
        share = code.bind(tirx.Mul(share, tir.load(memory.scale, window)))
    code.increase(memory.to_weight, at_weight, share)
    if frame.variant.to_input:
        code.increase(frame.to_x, at_x, share)


def _competing_channels(frame: Frame, group: Expr) -> None:
    code = frame.code
    with every_tile(frame, group) as tile:
        winners = code.local(len(tile.cells) * code.lanes, "int32")
        for i, vector in enumerate(_winning_taps(frame, tile).values()):
            code.write(winners, i * code.lanes, vector)
        with code.loop(0, code.lanes) as lane:
            for i, cell in enumerate(tile.cells):
                tap = code.bind(tirx.Cast("int64", tir.load(winners, i * code.lanes + lane)))
                with code.only_if(tap > NO_WINNER):
                    share = code.bind(tir.load(frame.y, tile.slot(cell) + lane))
                    _route_element(frame, tile.filters[cell[1]], tile.origins[cell[0]] + lane, tap, share)


def differentiate(frame: Frame, group: Expr) -> None:
    (_summed_channels if frame.variant.channel == "sum" else _competing_channels)(frame, group)
