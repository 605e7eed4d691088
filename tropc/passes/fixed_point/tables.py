"""Curves as tables, indexed by their argument's leading bits."""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.expression import IDENTITY, Expression, call, evaluate
from tropc.ir.operations import INT16, INT32, Elementwise, Lookup
from tropc.passes.fixed_point.formats import INPUT_LIMIT, WIDE_LIMIT, Format, finest_exponent
from tropc.passes.fixed_point.intervals import curve_points
from tropc.passes.fixed_point.numbers import Fixed, Numbers

_ENTRIES, _OCTAVE_BITS = 8192, 9
_POINTS_PER_ENTRY = 9
# A table with steps that grow takes longer to index, so it must be this many times as accurate.
_WORTH_OCTAVES = 4
# A root is so steep at 0 that it may need all the bits of its argument, or be off by more than this share.
_COARSE = 2**-8


@dataclass(frozen=True)
class _Table:
    """Entry i serves the arguments from `firsts[i]` up to the next one's."""

    argument: Format
    firsts: np.ndarray
    index: Expression

    def cells(self, error: float, low: float, high: float) -> np.ndarray:
        """Points across the reals that lead to each entry. The first and the last take what is clamped."""
        lasts = np.append(self.firsts[1:] - 1, self.argument.high)
        starts, stops = self.firsts * self.argument.step - error, lasts * self.argument.step + error
        starts[0], stops[-1] = low, high
        return np.clip(np.linspace(starts, stops, _POINTS_PER_ENTRY), low, high)


def _even_table(low: float, high: float, finest: int) -> _Table:
    argument = Format.covering(low, high, min(finest, finest_exponent(max(high, 0) - min(low, 0), _ENTRIES)))
    return _Table(
        argument, np.arange(argument.low, argument.high + 1), call("subtract", IDENTITY, argument.low)
    )


def _octave_table(high: float, finest: int, limit: int) -> _Table:
    """For arguments from 0 up, with as many entries in every octave."""
    argument = Format.covering(0, high, min(finest, finest_exponent(high, limit)))
    octaves = [2**bit for bit in range(_OCTAVE_BITS + 1, max(argument.high.bit_length(), _OCTAVE_BITS + 2))]
    passed = (call("to_int32", call("less_equal", start, IDENTITY)) for start in octaves)
    shift = reduce(partial(call, "add"), passed)
    index = call("add", call("shift_left", shift, _OCTAVE_BITS), call("shift_right", IDENTITY, shift))
    firsts = np.concatenate(
        [np.arange(octaves[0]), *(np.arange(n, 2 * n, n >> _OCTAVE_BITS) for n in octaves)]
    )
    return _Table(argument, firsts[firsts <= argument.high], index)


def tabulated(op: Elementwise, numbers: Numbers, builder: Builder) -> Fixed:
    (operand,), ends = op.operands, numbers.range(op.output, builder, INT16)
    result = Format.covering(*ends, finest_exponent(max(map(abs, ends)), np.iinfo(np.int16).max), INT16)
    (low, high), finest = numbers.range(operand, builder), numbers.own_format(operand).exponent

    def curve(points: np.ndarray) -> np.ndarray:
        return np.clip(np.nan_to_num(evaluate(op.expression, [points]).astype(float)), *ends)

    def entries(table: _Table) -> np.ndarray:
        middles = (table.firsts + np.append(table.firsts[1:] - 1, table.argument.high)) / 2
        return result.rounded(curve(np.clip(middles * table.argument.step, low, high)))[0]

    def error(table: _Table, inherited: float) -> float:
        return float(np.abs(curve(table.cells(inherited, low, high)) - entries(table) * result.step).max())

    def own_error(table: _Table) -> float:
        return error(table, table.argument.step / 2)

    # Where a curve has levelled off, its argument can be clamped.
    points = curve_points(low, high)
    changes = np.flatnonzero(np.diff(result.rounded(curve(points))[0]))
    start, stop = (points[changes[0]], points[changes[-1] + 1]) if changes.size else (low, high)
    table = _even_table(start, stop, finest)
    if low >= 0:
        octaves, longest = (_octave_table(stop, finest, limit) for limit in (INPUT_LIMIT, WIDE_LIMIT))
        if _WORTH_OCTAVES * own_error(octaves) < own_error(table):
            table = octaves
        if own_error(table) > max(_COARSE * (ends[1] - ends[0]), 1.5 * own_error(longest)):
            table = longest
    x = numbers.read(operand, builder, table.argument)
    indices, stored = builder.elementwise(table.index, x.value), builder.array(entries(table), INT16)
    found = builder.emit(Lookup, op.output.shape, INT16, x=stored, indices=indices, axis=0)
    widened = Format(INT32, result.exponent, result.low, result.high)
    return Fixed(builder.apply("to_int32", found), widened, error(table, x.error))
