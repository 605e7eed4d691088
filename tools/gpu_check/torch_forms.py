"""Ways to write a tropical layer for torch.compile. Weights are arranged beforehand, outside the timing."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from tools.benchmark.workloads import Layer, TropicalConv
from tools.gpu_check.reference import COMBINE, padded

Compute = Callable[[], Tensor]

_REDUCE: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}
_PRODUCT_SLICES = 8
_OPTIONS: dict[str, Any] = {
    # With the default thresholds, Inductor stores the partial maxima of a window to memory.
    "realize_reads_threshold": 10_000,
    "realize_acc_reads_threshold": 10_000,
    "realize_opcount_threshold": 10_000,
    "max_autotune_pointwise": True,
    "compile_threads": 1,
}
TILINGS: dict[str, dict[str, Any]] = {
    "flat": {},
    # Lets a block share its loads along both axes of the output.
    "tiled": {"triton.prefer_nd_tiling": True, "triton.tile_reductions": True},
}


def _stored(value: Tensor) -> Tensor:
    """Makes Inductor write `value` to memory, which keeps padding tests and transposes out of hot loops."""
    return value.as_strided(value.shape, value.stride())


def _slices(layer: TropicalConv, x: Tensor, w: Tensor) -> Tensor:
    """`w` is [tap, output channel, input channel]."""
    taps, x = layer.tap_slices(tuple(x.shape)), _stored(padded(layer, x))
    sums = (x[:, None, :, *where] + w[tap, :, :, None, None] for tap, where in enumerate(taps))
    return _REDUCE[layer.channel](reduce(COMBINE[layer.window], sums), 2)


def _channels_last_slices(layer: TropicalConv, x: Tensor, w: Tensor) -> Tensor:
    """`w` is [tap, input channel, output channel]."""
    taps, x = layer.tap_slices(tuple(x.shape)), _stored(padded(layer, x).movedim(1, -1).contiguous())
    sums = (x[:, *where, :, None] + w[tap] for tap, where in enumerate(taps))
    result = _REDUCE[layer.channel](reduce(COMBINE[layer.window], sums), -2)
    return _stored(result.contiguous()).movedim(-1, 1).contiguous()


def _broadcast(layer: TropicalConv, x: Tensor, w: Tensor) -> Tensor:
    """`w` is [output channel, input channel, *kernel]. The layer has no dilation."""
    rows, columns = layer.kernel
    windows = _stored(padded(layer, x)).unfold(2, rows, layer.stride).unfold(3, columns, layer.stride)
    sums = windows[:, None] + w[:, :, None, None]
    if layer.window == layer.channel:
        return _REDUCE[layer.window](sums, (2, 5, 6))
    return _REDUCE[layer.channel](_REDUCE[layer.window](sums, (5, 6)), 2)


def _product(slices: int, a: Tensor, b: Tensor) -> Tensor:
    return reduce(torch.maximum, (a[:, k::slices, None] + b[k::slices] for k in range(slices))).amax(1)


def form_names(layer: Layer) -> tuple[str, ...]:
    """For a plain 2D convolution, or a product."""
    return ("broadcast", "slices", "channels-last slices")[: 3 if isinstance(layer, TropicalConv) else 2]


def written_as(form: str, layer: Layer, w: Tensor) -> tuple[Callable[[Tensor, Tensor], Tensor], Tensor]:
    if not isinstance(layer, TropicalConv):
        return partial(_product, _PRODUCT_SLICES if form == "slices" else 1), w
    if form == "broadcast":
        return partial(_broadcast, layer), w
    if form == "slices":
        return partial(_slices, layer), w.flatten(2).permute(2, 0, 1).contiguous()
    return partial(_channels_last_slices, layer), w.flatten(2).permute(2, 1, 0).contiguous()


def compiled(form: str, tiling: str, layer: Layer, x: Tensor, w: Tensor, *, thorough: bool) -> Compute:
    """Through torch.compile's backend itself, which runs and tunes nothing until the result is called."""
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    function, w = written_as(form, layer, w)
    graph = make_fx(lambda x, w: (function(x, w),), tracing_mode="fake")(x, w)
    options = _OPTIONS | TILINGS[tiling] | {"coordinate_descent_tuning": thorough}
    run: Any = torch._inductor.compile(graph, [x, w], options)
    return lambda: run(x, w)[0]
