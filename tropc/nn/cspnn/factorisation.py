"""Choose the radices with the fewest operations.

Between layers, an axis has `a` input positions left to merge and `b` output positions made. A layer raises
`b` to a multiple, does a * b terms, and lowers `a` to a divisor; with two axes, the two counts multiply. So
the cheapest factorisation is a shortest path through the divisors of the four sizes.
"""

import math
from collections.abc import Sequence

import numpy as np

from tropc.errors import TropcError
from tropc.ir.stages import Radices
from tropc.nn import arguments
from tropc.nn.arguments import Sizes


def _divisors(size: int) -> np.ndarray:
    return np.flatnonzero(size % np.arange(1, size + 1) == 0) + 1


def _least_over(costs: np.ndarray, axis: int, reaches: np.ndarray) -> np.ndarray:
    """For each position along `axis`, the least cost among the positions that it `reaches`."""
    return np.stack([costs.compress(row, axis).min(axis) for row in reaches], axis)


class _Search:
    """Arrays are indexed by the divisors [ay, ax, by, bx]."""

    def __init__(self, in_size: Sequence[int], out_size: Sequence[int], capacity: int) -> None:
        self.divisors = [_divisors(size) for size in (*in_size, *out_size)]
        self.divides = [each[:, None] % each == 0 for each in self.divisors]
        ay, ax, by, bx = np.ix_(*self.divisors)
        self.terms = ay * ax * by * bx
        # A plane with fewer points than both ends would be cheap, and would lose rank for good.
        self.allowed = (self.terms >= min(math.prod(in_size), math.prod(out_size))) & (by * bx >= capacity)

        # remaining[n] is the cost of finishing in n layers. No cheapest path has an idle layer.
        self.remaining = [np.full(self.terms.shape, np.inf)]
        self.remaining[0][0, 0, -1, -1] = 0
        self.totals: list[float] = []
        while len(self.totals) < 2 or not np.array_equal(self.remaining[-2], self.remaining[-1]):
            costs = self._after_growing(self.remaining[-1])
            for axis in (2, 3):
                costs = _least_over(costs, axis, self.divides[axis].T)
            self.totals.append(costs[-1, -1, 0, 0])
            self.remaining.append(np.minimum(self.remaining[-1], np.where(self.allowed, costs, np.inf)))

    def _after_growing(self, remaining: np.ndarray) -> np.ndarray:
        for axis in (0, 1):
            remaining = _least_over(remaining, axis, self.divides[axis])
        return self.terms + remaining

    def path(self) -> list[list[int]]:
        """(py, px, gy, gx) of each layer. Ties go to fewer layers, and then to small, square kernels."""
        here: tuple[int, ...] = (-1, -1, 0, 0)
        layers = []
        for remaining in self.remaining[int(np.argmin(self.totals)) :: -1]:
            ay, ax, by, bx = np.ix_(*self.divisors)
            at = [each[index] for each, index in zip(self.divisors, here, strict=True)]
            radices = np.array(np.broadcast_arrays(at[0] / ay, at[1] / ax, by / at[2], bx / at[3]))
            costs = np.where((radices % 1 == 0).all(0), at[0] * at[1] * by * bx + remaining, np.inf)
            spread = np.where(
                costs == costs.min(),
                np.square(radices).sum(0) + np.abs(radices[:2] - radices[2:]).sum(0),
                np.inf,
            )
            here = tuple(map(int, np.unravel_index(spread.argmin(), spread.shape)))
            layers.append([int(radix[here]) for radix in radices])
        return layers


def factorise(in_size: Sizes, out_size: Sizes, capacity: int = 1) -> tuple[Radices, Radices]:
    """The input's and the output's (y, x) radices, layer by layer.

    Without planes, the transform can then be attuned to at least `capacity` images.
    """
    sizes = arguments.per_axis("in_size", in_size, 2), arguments.per_axis("out_size", out_size, 2)
    if arguments.count("capacity", capacity) > math.prod(sizes[1]):
        raise TropcError(
            f"capacity={capacity} is more than the {math.prod(sizes[1])} output points; raise out_size"
        )
    layers = _Search(*sizes, capacity).path()
    return tuple((py, px) for py, px, _, _ in layers), tuple((gy, gx) for _, _, gy, gx in layers)
