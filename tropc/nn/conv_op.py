"""`tropc::conv`: the ONNX TropicalConv node as a PyTorch operator. Callers check its arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tropc.ir.training import Convolution
from tropc.nn import dispatch

_SETTINGS = "str window, str channel, int[] strides, int[] dilations, int[] pads, int group, float? pad_value"
_SETTING_COUNT = 7


def _convolution(settings: Sequence[Any]) -> Convolution:
    window, channel, strides, dilations, pads, group, pad_value = settings[:_SETTING_COUNT]
    return Convolution(window, channel, tuple(strides), tuple(dilations), tuple(pads), group, pad_value)


@torch.library.custom_op(
    "tropc::conv",
    mutates_args=(),
    schema=f"(Tensor x, Tensor weight, Tensor? bias, {_SETTINGS}, Tensor? scale=None) -> Tensor",
)
def conv(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    scale = settings[_SETTING_COUNT] if len(settings) > _SETTING_COUNT else None
    return dispatch.evaluate(_convolution(settings), x, weight, bias, scale)


@torch.library.custom_op(
    "tropc::conv_backward",
    mutates_args=(),
    schema=f"(Tensor upstream, Tensor x, Tensor weight, Tensor? scale, bool to_input, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor)",
)
def conv_backward(
    upstream: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None, to_input: bool, *settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return dispatch.gradients(_convolution(settings), upstream, x, weight, scale, to_input)


@conv.register_fake
def _conv_shape(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return x.new_empty(_convolution(settings).output_shape(x.shape, weight.shape))


@conv_backward.register_fake
def _gradient_shapes(
    upstream: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None, to_input: bool, *settings: Any
) -> tuple[Tensor, ...]:
    shapes = (x.shape if to_input else (0,), weight.shape, (0,) if scale is None else scale.shape)
    return tuple(x.new_empty(shape) for shape in shapes)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, *ctx.settings, scale = inputs
    ctx.save_for_backward(x, weight, scale)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    to_x, to_weight, to_scale = conv_backward(upstream, *ctx.saved_tensors, needed[0], *ctx.settings)
    to_bias = upstream.sum((0, *range(2, upstream.ndim))) if needed[2] else None
    gradients = (to_x, to_weight, to_bias, *[None] * _SETTING_COUNT, to_scale)
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=False))


conv.register_autograd(_differentiate, setup_context=_remember)
