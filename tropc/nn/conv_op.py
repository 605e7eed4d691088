"""`tropc::conv`: the ONNX TropicalConv node as a PyTorch operator. Callers check its arguments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tropc.nn.contraction import Contraction

_MIRRORED = {"sum": "sum", "min": "max", "max": "min"}


@dataclass(frozen=True)
class _Conv:
    """A convolution, laid out as a contraction. A min window is the max window of the negated operands."""

    x: Tensor
    weight: Tensor
    window: str
    channel: str
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]
    group: int
    pad_value: float | None

    @property
    def padded_size(self) -> list[int]:
        rank = len(self.strides)
        return [n + self.pads[axis] + self.pads[rank + axis] for axis, n in enumerate(self.x.shape[2:])]

    @property
    def output_shape(self) -> list[int]:
        axes = zip(self.padded_size, self.weight.shape[2:], self.strides, self.dilations, strict=True)
        size = [(n - (k - 1) * dilation - 1) // stride + 1 for n, k, stride, dilation in axes]
        return [self.x.shape[0], self.weight.shape[0], *size]

    def evaluate(self) -> Tensor:
        batch, outputs, *size = self.output_shape
        y = self._signed(self._contraction().evaluate())
        return y.view(outputs, batch, *size).transpose(0, 1).contiguous()

    def gradients(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        contraction = self._contraction()
        by_group = upstream.transpose(0, 1).reshape(*contraction.weight.shape[:2], len(contraction.origins))
        # No sign appears here: negating the operands and negating the result cancel.
        to_source, to_weight = contraction.gradients(by_group)
        to_padded = to_source.view(self.x.shape[1], self.x.shape[0], *self.padded_size)
        return self._interior(to_padded).transpose(0, 1).contiguous(), to_weight.view(self.weight.shape)

    def _signed(self, values: Tensor) -> Tensor:
        return values if self.window == "max" else -values

    def _interior(self, padded: Tensor) -> Tensor:
        """The part that is not padding, as a view."""
        for axis, length in enumerate(self.x.shape[2:]):
            padded = padded.narrow(axis - len(self.strides), self.pads[axis], length)
        return padded

    def _contraction(self) -> Contraction:
        batch, outputs, *size = self.output_shape
        _, channels, *kernel = self.weight.shape
        images = (batch, *self.padded_size)

        sign = 1 if self.window == "max" else -1
        fill = -math.inf if self.pad_value is None else sign * self.pad_value
        padded = self.x.new_full((self.x.shape[1], *images), fill)
        self._interior(padded).copy_(self._signed(self.x).transpose(0, 1))
        ignored = None
        if self.pad_value is None and any(self.pads):
            ignored = self.x.new_ones(images, dtype=torch.bool)
            self._interior(ignored).fill_(False)

        def positions(counts: Sequence[int], steps: Sequence[int]) -> Tensor:
            """A regular grid in the padded batch of images, as flat indices."""
            flat = self.x.new_zeros(1, dtype=torch.int64)
            for length, count, step in zip(images, counts, steps, strict=True):
                flat = flat[..., None] * length + torch.arange(0, count * step, step, device=flat.device)
            return flat.flatten()

        return Contraction(
            source=padded.view(self.group, channels, math.prod(images)),
            weight=self._signed(self.weight).reshape(self.group, outputs // self.group, channels, -1),
            origins=positions((batch, *size), (1, *self.strides)),
            offsets=positions((1, *kernel), (1, *self.dilations)),
            channel=self.channel if self.window == "max" else _MIRRORED[self.channel],
            masks=True,
            ignored=None if ignored is None else ignored.flatten(),
        )


_SETTINGS = "str window, str channel, int[] strides, int[] dilations, int[] pads, int group, float? pad_value"


@torch.library.custom_op(
    "tropc::conv", mutates_args=(), schema=f"(Tensor x, Tensor weight, Tensor? bias, {_SETTINGS}) -> Tensor"
)
def conv(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    y = _Conv(x, weight, *settings).evaluate()
    return y if bias is None else y.add_(bias.view(-1, *[1] * (y.ndim - 2)))


@torch.library.custom_op(
    "tropc::conv_backward",
    mutates_args=(),
    schema=f"(Tensor upstream, Tensor x, Tensor weight, {_SETTINGS}) -> (Tensor, Tensor)",
)
def conv_backward(upstream: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return _Conv(x, weight, *settings).gradients(upstream)


@conv.register_fake
def _conv_shape(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return x.new_empty(_Conv(x, weight, *settings).output_shape)


@conv_backward.register_fake
def _gradient_shapes(upstream: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, *ctx.settings = inputs
    ctx.save_for_backward(x, weight)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    to_x, to_weight = conv_backward(upstream, *ctx.saved_tensors, *ctx.settings)
    to_bias = upstream.sum((0, *range(2, upstream.ndim))) if ctx.needs_input_grad[2] else None
    return to_x, to_weight, to_bias, *[None] * len(ctx.settings)


conv.register_autograd(_differentiate, setup_context=_remember)
