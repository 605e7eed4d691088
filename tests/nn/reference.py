"""The convolution as NumPy and autograd evaluate its formula, for the layers to be compared with."""

import itertools

import numpy as np
import torch

from tests import formulas

LAYERS = list(itertools.product(("min", "max"), ("sum", "min", "max")))
NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def sample(rng, shape, special=(), share=0.1):
    """A few small integers, so that sums are exact and ties are everywhere."""
    values = rng.integers(-2, 3, shape).astype(np.float32)
    if special:
        values = np.where(rng.random(shape) < share, rng.choice(np.float32(special), shape), values)
    return torch.from_numpy(values).requires_grad_()


def numpy_conv(x, w, b, *, stride, padding, dilation, groups, padding_mode, scale=None, **reductions):
    x, w, b = (operand.detach().numpy() for operand in (x, w, b))
    if padding_mode in NUMPY_MODES:
        x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], NUMPY_MODES[padding_mode])
        padding = [0] * len(padding)
    geometry = {"strides": stride, "dilations": dilation, "pads": padding * 2, "group": groups}
    pad_value = 0 if padding_mode == "zeros" else None
    s = None if scale is None else scale.detach().numpy()
    return formulas.tropical_conv(x, w, b, s, pad_value=pad_value, **geometry, **reductions)


def autograd_conv(x, w, b, *, stride, padding, dilation, groups, window, channel, padding_mode, scale=None):
    """The whole tensor of sums. `Tensor.max(dim)` sends the gradient to the first winner."""
    sides = [side for amount in padding[::-1] for side in (amount, amount)]
    counted = torch.nn.functional.pad(torch.ones_like(x), sides, value=padding_mode != "ignore").bool()
    x = torch.nn.functional.pad(x, sides, padding_mode if padding_mode in NUMPY_MODES else "constant")

    def windows(image):
        for axis, (k, step, gap) in enumerate(zip(w.shape[2:], stride, dilation, strict=True)):
            image = image.unfold(2 + axis, (k - 1) * gap + 1, step)[..., ::gap]
        image = image.flatten(-len(stride)).unflatten(1, (groups, -1))
        return image.repeat_interleave(len(w) // groups, 1)

    identity = formulas.IDENTITIES[window]
    taps = w.view(*w.shape[:2], *[1] * len(stride), -1)
    sums = torch.where(windows(counted) & (taps != identity), windows(x) + taps, identity)
    best = getattr(sums, window)(-1).values
    if scale is not None:
        factors = scale.view(*scale.shape, *[1] * len(stride))
        # An empty window gives its factor no gradient.
        best = torch.where(best == identity, factors.detach() * identity, factors * best.nan_to_num(0, 0, 0))
    y = best.sum(2) if channel == "sum" else getattr(best, channel)(2).values
    return y + b.view(-1, *[1] * len(stride))


def assert_same_gradients(actual, expected, operands):
    upstream = sample(np.random.default_rng(0), expected.shape).detach()
    gradients = [torch.autograd.grad(y, operands, upstream) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
