"""Where on the output plane image number k goes."""

import torch
from torch import Tensor

from tropc.ir.stages import Radices, size_of

ORDERINGS = ("columns", "rows", "circular")


def ordered_points(radices: Radices, ordering: str) -> Tensor:
    """[count, 2]: the (y, x) of every point whose digits have these radices, in the given order."""
    layers = range(len(radices))
    ys, xs = ([(m, axis) for m in layers] for axis in (0, 1))
    # (layer, axis) of the digits of k, lowest first.
    digits = {"columns": ys + xs, "rows": xs + ys, "circular": sorted(ys + xs)}[ordering]
    height, width = size_of(radices)
    numbers, points = torch.arange(height * width), torch.zeros(height * width, 2, dtype=torch.int64)
    for m, axis in digits:
        points[:, axis] += numbers % radices[m][axis] * size_of(radices[:m])[axis]
        numbers = numbers // radices[m][axis]
    return points
