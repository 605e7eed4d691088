"""Well-known image networks with seeded weights, for tests and benchmarks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

Conv = Callable[..., nn.Module]


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class UnfoldedConv(nn.Module):
    """A tropical layer as people write one without tropc: unfold, add, and reduce twice."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, padding: int, **_: object) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size * size, 1))
        self.size, self.stride, self.padding = size, stride, padding

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, _ = x.shape
        patches = nn.functional.unfold(x, self.size, padding=self.padding, stride=self.stride)
        sums = patches.view(batch, 1, channels, self.size**2, -1) + self.weight
        rows = (height + 2 * self.padding - self.size) // self.stride + 1
        return sums.amax(3).sum(2).view(batch, len(self.weight), rows, -1)


def _unit(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, conv: Conv = nn.Conv2d
) -> nn.Sequential:
    return nn.Sequential(
        conv(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)
    )


def _classifier(layers: list[nn.Module], features: int) -> nn.Module:
    """Batch norms get the statistics of random images, which keeps activations of order one."""
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(2, 3, 64, 64))
    return model.eval()


def resnet18(block_conv: Conv = nn.Conv2d) -> nn.Module:
    """He et al., 2016. `block_conv` makes the sixteen 3x3 layers."""
    torch.manual_seed(0)
    unit, width = partial(_unit, size=3, conv=block_conv), 64
    layers: list[nn.Module] = [_unit(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // width
        body = nn.Sequential(unit(width, outputs, stride=stride), nn.ReLU(), unit(outputs, outputs))
        layers += [
            Residual(body, _unit(width, outputs, 1, stride) if stride > 1 else nn.Identity()),
            nn.ReLU(),
        ]
        width = outputs
    return _classifier(layers, width)


def mobilenet_v2() -> nn.Module:
    """Sandler et al., 2018."""
    torch.manual_seed(0)
    width = 16
    layers: list[nn.Module] = [
        _unit(3, 32, 3, 2),
        nn.ReLU6(),
        _unit(32, 32, 3, groups=32),
        nn.ReLU6(),
        _unit(32, width, 1),
    ]
    for outputs, blocks, first_stride in (
        (24, 2, 2),
        (32, 3, 2),
        (64, 4, 2),
        (96, 3, 1),
        (160, 3, 2),
        (320, 1, 1),
    ):
        for stride in (first_stride, *[1] * (blocks - 1)):
            wide = 6 * width
            body = nn.Sequential(
                _unit(width, wide, 1),
                nn.ReLU6(),
                _unit(wide, wide, 3, stride, wide),
                nn.ReLU6(),
                _unit(wide, outputs, 1),
            )
            layers.append(Residual(body, nn.Identity()) if width == outputs else body)
            width = outputs
    return _classifier([*layers, _unit(width, 1280, 1), nn.ReLU6()], 1280)
