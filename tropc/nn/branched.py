"""Compound and parallel layers (arXiv 2504.06881): a max window and a min window, added with factors.

    y[o] = bias[o] + sum over c of (alpha[o,c] * max window[o,c] + beta[o,c] * min window[o,c])

The parameters have OpenTCNN's names, so that its state dicts load as they are.
"""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from tropc.errors import TropcError
from tropc.nn.arguments import Sizes
from tropc.nn.layers import Device, WindowedLayer

Factors = str | tuple[float, float]

_LEARNED = {"learned": ("alpha", "beta"), "tied": ("alpha",)}


def _checked(factors: Any) -> Factors:
    if isinstance(factors, str) and factors in _LEARNED:
        return factors
    is_pair = isinstance(factors, tuple | list) and len(factors) == 2
    if is_pair and all(isinstance(factor, Real) and math.isfinite(factor) for factor in factors):
        return float(factors[0]), float(factors[1])
    raise TropcError(f"factors must be 'learned', 'tied' or two finite numbers, not {factors!r}")


class BranchedConv(WindowedLayer):
    """`factors` is "learned", "tied" (beta is 1 - alpha), or constants; `(1, 1)` needs no multiplication."""

    alpha: nn.Parameter
    beta: nn.Parameter
    _keywords = ("factors",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "ignore",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        factors: Factors = "learned",
    ) -> None:
        geometry = (kernel_size, stride, padding, dilation, groups)
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        self.factors = _checked(factors)
        weight = self.weights[0]
        for name in _LEARNED[self.factors] if isinstance(self.factors, str) else ():
            self.register_parameter(name, nn.Parameter(weight.new_empty(weight.shape[:2])))
        self._reset_factors()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "factors"):  # the base class resets before they exist
            self._reset_factors()

    def _reset_factors(self) -> None:
        if self.factors == "tied":
            nn.init.uniform_(self.alpha, 0, 1)
        elif self.factors == "learned":
            # Of both signs, and with a variance that keeps the output as large as the input.
            for factor in (self.alpha, self.beta):
                nn.init.normal_(factor, std=(2 * factor.shape[1]) ** -0.5)

    def forward(self, input: Tensor) -> Tensor:
        weights = self.weights
        if isinstance(self.factors, str):
            beta = 1 - self.alpha if self.factors == "tied" else self.beta
            largest = self._convolve(input, weights[0], self.bias, window="max", scale=self.alpha)
            return largest + self._convolve(input, weights[-1], None, window="min", scale=beta)
        # A constant multiplies the sum over the channels, once.
        largest, smallest = (
            _times(factor, self._convolve(input, weight, None, window=window))
            for factor, weight, window in zip(
                self.factors, (weights[0], weights[-1]), ("max", "min"), strict=True
            )
        )
        y = largest + smallest
        return y if self.bias is None else y + self.bias.view(-1, *[1] * self._rank)


def _times(factor: float, values: Tensor) -> Tensor:
    return values if factor == 1 else -values if factor == -1 else factor * values


class CompoundConv1d(BranchedConv):
    """nn.Conv1d's arguments and `factors`. Both windows share `weight`."""

    _rank = 1


class CompoundConv2d(BranchedConv):
    """nn.Conv2d's arguments and `factors`. Both windows share `weight`."""

    _rank = 2


class CompoundConv3d(BranchedConv):
    """nn.Conv3d's arguments and `factors`. Both windows share `weight`."""

    _rank = 3


class ParallelConv(BranchedConv):
    _weight_names = ("weight1", "weight2")


class ParallelConv1d(ParallelConv):
    """nn.Conv1d's arguments and `factors`. The max window has `weight1`, and the min window `weight2`."""

    _rank = 1


class ParallelConv2d(ParallelConv):
    """nn.Conv2d's arguments and `factors`. The max window has `weight1`, and the min window `weight2`."""

    _rank = 2


class ParallelConv3d(ParallelConv):
    """nn.Conv3d's arguments and `factors`. The max window has `weight1`, and the min window `weight2`."""

    _rank = 3
