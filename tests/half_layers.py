"""Random tropical layers, with the results that they have at fp16."""

import numpy as np

from tests import random_layers
from tests.formulas import REDUCTIONS, tropical_conv, tropical_matmul


def _half_conv(x, w, b, s=None, *, channel, **attributes):
    """NumPy's own float16 arithmetic for each channel's windows, and float32 from there on."""
    x, w, count = x.astype(np.float16), w.astype(np.float16), w.shape[1]
    channels = (tropical_conv(x[:, c::count], w[:, [c]], channel="max", **attributes) for c in range(count))
    windows, spread = np.stack(list(channels), 2).astype(np.float32), (..., *[None] * (x.ndim - 2))
    y = REDUCTIONS[channel].reduce(windows if s is None else windows * s[spread], 2)
    return y if b is None else y + b[spread]


class HalfCase(random_layers.Case):
    @np.errstate(all="ignore")
    def expected(self, feeds):
        operands = (self.operands | feeds).values()
        if self.op == "TropicalConv":
            return _half_conv(*operands, **self.attributes)
        halves = (array.astype(np.float16) for array in operands)
        return tropical_matmul(*halves, **self.attributes).astype(np.float32)


def random_half_layer(random):
    """A GPU pairs up an even number of channels, so half of the convolutions get twice theirs."""
    case = random_layers.pick(random, *[random_layers.random_conv] * 3, random_layers.random_matmul)(random)
    if case.op == "TropicalConv" and random.random() < 0.5:
        for name in "xws":
            if (array := case.operands[name]) is not None:
                doubled = array.repeat(2, 1)
                case.operands[name] = doubled + random.standard_normal(doubled.shape, np.float32)
    return HalfCase(**vars(case))
