"""Ways to write a tropical layer for torch.compile. Weights are arranged beforehand, outside the timing."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from tools.benchmark.workloads import Layer, TropicalConv
from tools.gpu_check.reference import COMBINE, IDENTITIES, padded

Compute = Callable[[], Tensor]
Function = Callable[..., Tensor]
# Takes a function and examples of its arguments.
Compiler = Callable[..., Function]

_REDUCE: dict[str, Function] = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}
_PRODUCT_SLICES, _ACCUMULATED_CHANNELS, _ACCUMULATED_DEPTH = 8, 4, 32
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
    # Lets a block share its loads along both axes of the output, and keeps each reduction in a loop.
    "tiled": {
        "triton.prefer_nd_tiling": True,
        "triton.tile_reductions": True,
        "triton.persistent_reductions": False,
    },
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


def _accumulated_convolution(layer: TropicalConv, x: Tensor, w: Tensor, compile_: Compiler) -> Compute:
    """No reduction at all: one pointwise kernel takes a few channels at a time into a channels-last total."""
    taps, (batch, outputs, *sizes) = layer.tap_slices(tuple(x.shape)), layer.output_shape(tuple(x.shape))
    count = math.gcd(x.shape[1], _ACCUMULATED_CHANNELS)
    weights = w.flatten(2).permute(1, 2, 0).contiguous().split(count)
    start = x.new_full((batch, *sizes, outputs), IDENTITIES[layer.channel])

    def accumulate(total: Tensor, x: Tensor, w: Tensor) -> Tensor:
        for c in range(count):
            sums = (x[:, c][:, *where, None] + w[c, tap] for tap, where in enumerate(taps))
            total = COMBINE[layer.channel](total, reduce(COMBINE[layer.window], sums))
        return total

    pad = compile_(partial(padded, layer), x)
    step = compile_(accumulate, start, padded(layer, x)[:, :count], weights[0])
    finish = compile_(lambda total: total.movedim(-1, 1).contiguous(), start)
    return lambda: finish(_fold(step, start, pad(x).split(count, 1), weights))


def _accumulated_product(a: Tensor, b: Tensor, compile_: Compiler) -> Compute:
    count, start = math.gcd(len(b), _ACCUMULATED_DEPTH), a.new_full((len(a), b.shape[1]), -math.inf)

    def accumulate(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return reduce(torch.maximum, (a[:, k, None] + b[k] for k in range(count)), total)

    step = compile_(accumulate, start, a[:, :count], b[:count])
    return partial(_fold, step, start, a.split(count, 1), b.split(count))


def _fold(step: Function, total: Tensor, xs: Sequence[Tensor], ws: Sequence[Tensor]) -> Tensor:
    for x, w in zip(xs, ws, strict=True):
        total = step(total, x, w)
    return total


def form_names(layer: Layer) -> tuple[str, ...]:
    """For a plain 2D convolution, or a product."""
    common = ("broadcast", "slices", "accumulated")
    return (*common, "channels-last slices") if isinstance(layer, TropicalConv) else common


def written_as(form: str, layer: Layer, x: Tensor, w: Tensor, compile_: Compiler) -> Compute:
    function: Function
    match layer, form:
        case TropicalConv(), "accumulated":
            return _accumulated_convolution(layer, x, w, compile_)
        case TropicalConv(), "broadcast":
            function = partial(_broadcast, layer)
        case TropicalConv(), "slices":
            function, w = partial(_slices, layer), w.flatten(2).permute(2, 0, 1).contiguous()
        case TropicalConv(), _:
            function, w = partial(_channels_last_slices, layer), w.flatten(2).permute(2, 1, 0).contiguous()
        case _, "accumulated":
            return _accumulated_product(x, w, compile_)
        case _:
            function = partial(_product, _PRODUCT_SLICES if form == "slices" else 1)
    return partial(compile_(function, x, w), x, w)


def inductor(tiling: str, *, thorough: bool) -> Compiler:
    """torch.compile's backend itself, which runs and tunes nothing until its result is called."""
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    def compile_(function: Function, *examples: Tensor) -> Function:
        graph = make_fx(lambda *given: (function(*given),), tracing_mode="fake")(*examples)
        options = _OPTIONS | TILINGS[tiling] | {"coordinate_descent_tuning": thorough}
        run: Any = torch._inductor.compile(graph, list(examples), options)
        return lambda *given: run(*given)[0]

    return compile_
