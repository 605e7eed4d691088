"""A benchmark's result in plain eager PyTorch: slow, but simple enough to check by eye."""

from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tools.benchmark.workloads import Dense, MaxPlusProduct, TropicalConv
from tools.gpu_check.benchmarks import BENCHMARKS
from tools.gpu_check.cases import Expected, largest_finite, read_constants

COMBINE: dict[str, Callable[..., Tensor]] = {"min": torch.minimum, "max": torch.maximum, "sum": torch.add}
IDENTITIES = {"min": torch.inf, "max": -torch.inf, "sum": 0.0}
_MOST_SUMS_AT_ONCE = 2**24
# Of the largest result, where sums may be reordered.
_TOLERANCE = 5e-6


def padded(layer: TropicalConv, x: Tensor) -> Tensor:
    return functional.pad(x, [layer.padding] * 2 * len(layer.kernel), value=layer.pad_value)


def _convolution(layer: TropicalConv, x: Tensor, w: Tensor) -> Tensor:
    """The weights are finite, so padding never wins."""
    taps = layer.tap_slices(tuple(x.shape))
    x = padded(layer, x).unflatten(1, (layer.groups, 1, -1))
    w = w.reshape(layer.groups, -1, w.shape[1], len(taps), *[1] * len(layer.kernel))

    def window(channel: int) -> Tensor:
        sums = (
            x[:, :, :, channel][:, :, :, *where] + w[:, :, channel, tap] for tap, where in enumerate(taps)
        )
        return reduce(COMBINE[layer.window], sums).double()

    return reduce(COMBINE[layer.channel], map(window, range(w.shape[2]))).flatten(1, 2).float()


def _product(a: Tensor, b: Tensor) -> Tensor:
    depth = max(1, _MOST_SUMS_AT_ONCE // (a.shape[0] * b.shape[1]))
    pieces = zip(a.split(depth, 1), b.split(depth), strict=True)
    return reduce(torch.maximum, ((left[:, :, None] + right).amax(1) for left, right in pieces))


def operands(case: Path, inputs: Sequence[np.ndarray], device: str) -> list[Tensor]:
    """The data, then each layer's weight. float32 holds the benchmarks' integers exactly."""
    return [torch.from_numpy(array).to(device).float() for array in (*inputs, *read_constants(case))]


def expected(case: Path, inputs: Sequence[np.ndarray], device: str) -> Expected:
    benchmark, is_exact = BENCHMARKS[case.name], True
    value, *weights = operands(case, inputs, device)
    for layer, weight in zip(benchmark.workload.layers, weights, strict=True):
        match layer:
            case TropicalConv():
                value, is_exact = _convolution(layer, value, weight), is_exact and layer.channel != "sum"
            case MaxPlusProduct():
                value = _product(value, weight)
            case Dense():
                value, is_exact = (value.flatten(1).double() @ weight.double().T).float(), False
    result = value.cpu().numpy().astype(benchmark.result_type, copy=False)
    return Expected(result, atol=0 if is_exact else _TOLERANCE * largest_finite(result))
