"""Choose between the compiled kernels and plain PyTorch. Both give the same values and gradients."""

import torch
from torch import Tensor

from tropc.ir.training import Convolution
from tropc.nn import compiled
from tropc.nn.plain import Plain


def _kernels(
    conv: Convolution, x: Tensor, weight: Tensor, scale: Tensor | None, *, backward: bool
) -> compiled.Compiled | None:
    if not (x.is_cpu and x.dtype == torch.float32 and x.numel() and (target := compiled.target())):
        return None
    kernels = compiled.Compiled(conv, x, weight, scale, target)
    return kernels if kernels.is_exact(backward=backward) else None


def evaluate(
    conv: Convolution, x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None
) -> Tensor:
    if not weight.numel():
        return x.new_empty(conv.output_shape(x.shape, weight.shape))
    return (_kernels(conv, x, weight, scale, backward=False) or Plain(conv, x, weight, scale)).evaluate(bias)


def gradients(
    conv: Convolution, upstream: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None, to_input: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the input, the weight and the scale. One that is not wanted is empty."""
    if not weight.numel():
        return x.new_zeros(x.shape), weight.new_zeros(weight.shape), x.new_empty(0)
    if kernels := _kernels(conv, x, weight, scale, backward=True):
        return kernels.gradients(upstream, to_input)
    to_x, to_weight, to_scale = Plain(conv, x, weight, scale).gradients(upstream)
    return to_x if to_input else x.new_empty(0), to_weight, x.new_empty(0) if scale is None else to_scale
