"""Get past the add+max limit on cores whose integer min and max have pipes of their own.

Before:  for each tap: best = max(best, x + w)
After:   for each bunch of taps: best = max(best, largest of the bunch's sums), in one expression

Within that expression the back end does most comparisons on the sums' bits, with integer instructions, and
leaves the float pipes to the adds. The result is the same to the bit. Only for fast kernels, where no sum
is NaN; a reduction without taps has its channels bunched.
"""

import math
from dataclasses import replace

import numpy as np

from tropc.ir.machine import VectorUnit
from tropc.ir.program import Nest

# Fewer terms gain nothing. More do not leave their operands room in the registers.
SIZES = range(3, 10)
# The share of a bunch's comparisons that best balances the pipes, measured on Zen 5.
_INTEGER_SHARE = 0.6
_FEWEST_AS_INTEGERS = 4  # below this, the two candidates save no float comparison worth their cost


def terms_as_integers(terms: int) -> int:
    """How many of a bunch's sums are compared by their bits."""
    return int(terms * _INTEGER_SHARE) + 1 if terms >= _FEWEST_AS_INTEGERS else 0


def _divisor(extent: int) -> int | None:
    return next((size for size in reversed(SIZES) if extent % size == 0), None)


def bunch_taps(nest: Nest, unit: VectorUnit) -> Nest:
    if (
        not unit.spare_integer_pipes
        or unit.hoists_loads  # a bunch's operands would spill, so there whole cells compare bits
        or nest.careful
        or nest.arithmetic.orders_as_integers
        or nest.is_on_words
        or len(nest.bunch) > 1
        or nest.arithmetic.combine != "add"
    ):
        return nest
    if not nest.taps and (not nest.channels or nest.arithmetic.channel == "sum" or nest.scale):
        return nest
    axes = next((n for n in range(len(nest.taps), 0, -1) if math.prod(nest.taps[-n:]) in SIZES), None)
    if axes is None:
        size = _divisor(nest.shape[-1])
        if size is None:
            return nest
        if not nest.taps:
            nest = replace(nest, arithmetic=replace(nest.arithmetic, window=nest.arithmetic.channel))
        nest, axes = nest.with_views([view.split(view.rank - 1, size) for view in nest.views]), 1

    def offsets(strides: tuple[int, ...]) -> list[int]:
        return [int(np.dot(tap, strides[-axes:])) for tap in np.ndindex(nest.shape[-axes:])]

    bunch = tuple(zip(offsets(nest.x.strides), offsets(nest.w.strides), strict=True))
    return replace(
        nest.with_views([view.permute(range(view.rank - axes)) for view in nest.views]), bunch=bunch
    )
