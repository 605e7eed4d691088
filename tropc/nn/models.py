"""The four networks of the tropical convolution paper: two layers of 4x15x15 and 4x7x7, then a dense one."""

from collections import OrderedDict

import torch
from torch import nn

from tropc.nn import arguments
from tropc.nn.layers import TropicalConv2d

# A layer is ordinary, or has these window and channel reductions.
_LAYERS = {
    "Conv": None,
    "MinP-S": ("min", "sum"),
    "MaxP-S": ("max", "sum"),
    "MinP-Max": ("min", "max"),
    "MaxP-Min": ("max", "min"),
}
# The paper gives no kernel sizes. These were chosen on a validation split.
_CIFAR_KERNELS = {
    "Conv+Conv": (6, 7),
    "MinP-S+MaxP-S": (4, 3),
    "MinP-Max+MaxP-Min": (8, 3),
    "MinP-S+Conv": (6, 7),
}
_MNIST_KERNELS = (4, 5)

NETWORKS = tuple(_CIFAR_KERNELS)
IMAGES = {"MNIST": (1, 28, 28), "CIFAR-10": (3, 32, 32)}

_FEATURES, _CLASSES = 4, 10
_SIDES = (32, 15, 7)
# For pixels from 0 to 1. The tapers and leads are those of the first layer and the second.
_SUM_SPREAD, _CONTEST_SPREAD = 0.2, 0.03
_TAPERS, _LEADS = (0.02, 0.05), (0.2, 0.3)


@torch.no_grad()
def _initialise(layer: TropicalConv2d, depth: int) -> None:
    """Where channels compete, each filter starts on one of its own, and all but the last on its centre."""
    spread = _SUM_SPREAD if layer.channel == "sum" else _CONTEST_SPREAD
    layer.weight.uniform_(-spread, spread)
    if layer.channel != "sum":
        losing = 1 if layer.window == "min" else -1
        squares = (torch.arange(layer.kernel_size[0]) - (layer.kernel_size[0] - 1) / 2).square()
        layer.weight[:-1] += losing * _TAPERS[depth] * (squares[:, None] + squares)
        # A channel wins by the opposite of what a tap wins by.
        layer.weight.diagonal().add_(losing * _LEADS[depth])


def paper_network(name: str, data: str = "CIFAR-10") -> nn.Sequential:
    """One of `NETWORKS`, untrained, for the images of "MNIST" or "CIFAR-10" with pixels from 0 to 1."""
    arguments.choice("name", name, NETWORKS)
    channels, side, _ = IMAGES[arguments.choice("data", data, tuple(IMAGES))]
    kernels = _MNIST_KERNELS if data == "MNIST" else _CIFAR_KERNELS[name]
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for depth, (kind, kernel) in enumerate(zip(name.split("+"), kernels, strict=True)):
        shape = (channels, _FEATURES, kernel, 2, (2 * (_SIDES[depth + 1] - 1) + kernel - side) // 2)
        if reductions := _LAYERS[kind]:
            # Digits are padded with their own background.
            mode = "zeros" if side < _SIDES[depth] else "ignore"
            layer = TropicalConv2d(*shape, padding_mode=mode, window=reductions[0], channel=reductions[1])
            _initialise(layer, depth)
        layers[f"conv{depth + 1}"] = layer if reductions else nn.Conv2d(*shape)
        channels, side = _FEATURES, _SIDES[depth + 1]
    layers.update(flatten=nn.Flatten(), dense=nn.Linear(channels * side * side, _CLASSES))
    return nn.Sequential(layers)
