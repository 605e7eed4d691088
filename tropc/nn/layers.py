"""Tropical counterparts of nn.Conv and nn.Linear."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tropc.errors import TropcError
from tropc.nn import arguments
from tropc.nn.arguments import Sizes
from tropc.nn.functional import tropical_conv, tropical_matmul

Device = torch.device | str | int | None

# Weights are added to activations, so their scale follows the activations', near 1, and not the fan-in.
INITIAL_SPREAD = 0.5
# The counterparts that multiply.
ORDINARY_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class TropicalLayer(nn.Module):
    """What all the layers share: weights that are added to the input, and a bias."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    _weight_names: ClassVar[tuple[str, ...]] = ("weight",)

    def __init__(self, shape: tuple[int, ...], bias: bool, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        dtype = arguments.dtype(dtype)
        for name in self._weight_names:
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.register_parameter("bias", nn.Parameter(self.weights[0].new_empty(shape[0])) if bias else None)
        self.reset_parameters()

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._weight_names]

    def reset_parameters(self) -> None:
        for weight in self.weights:
            nn.init.uniform_(weight, -INITIAL_SPREAD, INITIAL_SPREAD)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class WindowedLayer(TropicalLayer):
    """The arguments of nn.Conv, checked. Subclasses spell them out, since `skip_init` reads signatures."""

    _keywords: ClassVar[tuple[str, ...]]
    _rank: ClassVar[int]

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
    ) -> None:
        groups = arguments.count("groups", groups)
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            if arguments.count(name, channels) % groups:
                raise TropcError(f"groups={groups} must divide {name}={channels}")
        kernel_size = arguments.per_axis("kernel_size", kernel_size, self._rank)
        super().__init__((out_channels, in_channels // groups, *kernel_size), bias, device, dtype)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = kernel_size
        self.stride = arguments.per_axis("stride", stride, self._rank)
        self.padding = arguments.padding(padding, self.stride)
        self.dilation = arguments.per_axis("dilation", dilation, self._rank)
        self.groups = groups
        self.padding_mode = arguments.choice("padding_mode", padding_mode, arguments.PADDING_MODES)

    def _convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        geometry = (self.stride, self.padding, self.dilation, self.groups)
        return tropical_conv(input, weight, bias, *geometry, padding_mode=self.padding_mode, **options)

    def extra_repr(self) -> str:
        ones, zeros = (1,) * self._rank, (0,) * self._rank
        defaults = {"stride": ones, "padding": zeros, "dilation": ones, "groups": 1, "padding_mode": "ignore"}
        changed = [name for name, default in defaults.items() if getattr(self, name) != default]
        settings = [f"{name}={getattr(self, name)!r}" for name in ("kernel_size", *changed, *self._keywords)]
        if self.bias is None:
            settings.append("bias=False")
        return f"{self.in_channels}, {self.out_channels}, {', '.join(settings)}"


class TropicalConv(WindowedLayer):
    _keywords = ("window", "channel")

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
        window: str = "min",
        channel: str = "sum",
    ) -> None:
        geometry = (kernel_size, stride, padding, dilation, groups)
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        self.window = arguments.choice("window", window, arguments.EXTREMES)
        self.channel = arguments.choice("channel", channel, arguments.CHANNEL_REDUCTIONS)

    def forward(self, input: Tensor) -> Tensor:
        return self._convolve(input, self.weight, self.bias, window=self.window, channel=self.channel)


class TropicalConv1d(TropicalConv):
    """nn.Conv1d with sums for products, `window` ("min", "max") over taps and `channel` (also "sum")."""

    _rank = 1


class TropicalConv2d(TropicalConv):
    """nn.Conv2d with sums for products, `window` ("min", "max") over taps and `channel` (also "sum")."""

    _rank = 2


class TropicalConv3d(TropicalConv):
    """nn.Conv3d with sums for products, `window` ("min", "max") over taps and `channel` (also "sum")."""

    _rank = 3


class TropicalLinear(TropicalLayer):
    """`y[..., o] = bias[o] + max over i of (x[..., i] + weight[o, i])`, or the min with `reduce="min"`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        reduce: str = "max",
    ) -> None:
        shape = (arguments.count("out_features", out_features), arguments.count("in_features", in_features))
        super().__init__(shape, bias, device, dtype)
        self.out_features, self.in_features = shape
        self.reduce = arguments.choice("reduce", reduce, arguments.EXTREMES)

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[-1:] != (self.in_features,):
            raise TropcError(
                f"expected {self.in_features} input features, but the input is {list(input.shape)}"
            )
        y = tropical_matmul(input, self.weight.t(), self.reduce)
        return y if self.bias is None else y + self.bias

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, reduce={self.reduce!r}"
