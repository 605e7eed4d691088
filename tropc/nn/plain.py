"""A tropical convolution and its gradients in PyTorch's own operations, for any device, type and values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tropc.ir.training import Convolution
from tropc.nn.contraction import Contraction

_MIRRORED = {"sum": "sum", "min": "max", "max": "min"}


@dataclass(frozen=True)
class Plain:
    """A convolution, laid out as a contraction. A min window is the max window of the negated operands."""

    conv: Convolution
    x: Tensor
    weight: Tensor
    scale: Tensor | None

    def evaluate(self, bias: Tensor | None) -> Tensor:
        batch, outputs, *size = self.conv.output_shape(self.x.shape, self.weight.shape)
        y = self._signed(self._contraction().evaluate())
        # Always a copy: autograd forbids changing in place a view that an operator returns.
        y = y.view(outputs, batch, *size).transpose(0, 1).clone(memory_format=torch.contiguous_format)
        return y if bias is None else y.add_(bias.view(-1, *[1] * len(size)))

    def gradients(self, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        contraction = self._contraction()
        by_group = upstream.transpose(0, 1).reshape(*contraction.weight.shape[:2], len(contraction.origins))
        # Negating the operands and negating the result cancel, except for the scale, which is not negated.
        to_source, to_weight, to_scale = contraction.gradients(by_group)
        to_padded = to_source.view(self.x.shape[1], self.x.shape[0], *self.conv.padded_size(self.x.shape))
        to_x = self._interior(to_padded).transpose(0, 1).contiguous()
        return to_x, to_weight.view(self.weight.shape), self._signed(to_scale).flatten(0, 1)

    def _signed(self, values: Tensor) -> Tensor:
        return values if self.conv.window == "max" else -values

    def _interior(self, padded: Tensor) -> Tensor:
        """The part that is not padding, as a view."""
        for axis, length in enumerate(self.x.shape[2:]):
            padded = padded.narrow(axis - len(self.conv.strides), self.conv.pads[axis], length)
        return padded

    def _contraction(self) -> Contraction:
        conv = self.conv
        batch, outputs, *size = conv.output_shape(self.x.shape, self.weight.shape)
        _, channels, *kernel = self.weight.shape
        images, windows = (
            (batch, *conv.padded_size(self.x.shape)),
            (conv.group, outputs // conv.group, channels),
        )

        padded = self.x.new_full(
            (self.x.shape[1], *images), conv.fill if conv.window == "max" else -conv.fill
        )
        self._interior(padded).copy_(self._signed(self.x).transpose(0, 1))
        ignored = None
        if conv.ignores_padding:
            ignored = self.x.new_ones(images, dtype=torch.bool)
            self._interior(ignored).fill_(False)

        def positions(counts: Sequence[int], steps: Sequence[int]) -> Tensor:
            """A regular grid in the padded batch of images, as flat indices."""
            flat = self.x.new_zeros(1, dtype=torch.int64)
            for length, count, step in zip(images, counts, steps, strict=True):
                flat = flat[..., None] * length + torch.arange(0, count * step, step, device=flat.device)
            return flat.flatten()

        return Contraction(
            source=padded.view(conv.group, channels, math.prod(images)),
            weight=self._signed(self.weight).reshape(*windows, -1),
            origins=positions((batch, *size), (1, *conv.strides)),
            offsets=positions((1, *kernel), (1, *conv.dilations)),
            channel=conv.channel if conv.window == "max" else _MIRRORED[conv.channel],
            masks=conv.masks,
            ignored=None if ignored is None else ignored.flatten(),
            scale=None if self.scale is None else self.scale.reshape(windows),
        )
