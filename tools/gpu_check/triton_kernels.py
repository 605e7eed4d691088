"""Tropical layers written by hand in Triton: a register tile of outer sums, as in a matrix product."""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tools.benchmark.workloads import Layer, TropicalConv
from tools.gpu_check.reference import IDENTITIES, padded


class Tile(NamedTuple):
    """Rows are a convolution's output channels, and columns its positions."""

    rows: int
    columns: int
    warps: int


CONVOLUTION_TILES = (
    Tile(16, 256, 4),
    Tile(32, 128, 4),
    Tile(16, 128, 2),
    Tile(16, 128, 4),
    Tile(32, 256, 4),
    Tile(32, 256, 8),
)
PRODUCT_TILES = (Tile(64, 128, 4), Tile(128, 128, 4), Tile(128, 64, 4), Tile(64, 64, 2))
_PRODUCT_UNROLL = 8


@triton.jit
def _combine(a: tl.tensor, b: tl.tensor, how: tl.constexpr) -> tl.tensor:
    if how == "sum":
        result = a + b
    elif how == "max":
        result = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    else:
        result = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    return result


@triton.jit
def product_kernel(
    transposed: tl.tensor,
    right: tl.tensor,
    result: tl.tensor,
    m: tl.constexpr,
    n: tl.constexpr,
    depth: tl.constexpr,
    unroll: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row = tl.program_id(1) * rows + tl.arange(0, rows)[:, None]
    column = tl.program_id(0) * columns + tl.arange(0, columns)[None, :]
    best = tl.full((rows, columns), float("-inf"), tl.float32)
    a, b = transposed + row, right + column
    for _ in range(depth // unroll):
        for k in tl.static_range(unroll):
            best = _combine(best, tl.load(a + k * m) + tl.load(b + k * n), "max")
        a += unroll * m
        b += unroll * n
    tl.store(result + row * n + column, best)


@triton.jit
def convolution_kernel(
    image: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    batch: tl.constexpr,
    channels: tl.constexpr,
    outputs: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    size: tl.constexpr,
    window: tl.constexpr,
    channel: tl.constexpr,
    start: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """`image` is padded, and `weights` are [input channel, tap, output channel]."""
    pitch: tl.constexpr = width + size - 1
    plane: tl.constexpr = (height + size - 1) * pitch
    output = tl.program_id(1) * rows + tl.arange(0, rows)[:, None]
    position = tl.program_id(0) * columns + tl.arange(0, columns)[None, :]
    inside = tl.minimum(position, batch * height * width - 1)
    sample, pixel = inside // (height * width), inside % (height * width)
    x = image + sample * (channels * plane) + pixel // width * pitch + pixel % width
    w = weights + output
    total = tl.full((rows, columns), start, tl.float32)
    for _ in range(channels):
        best = tl.load(x) + tl.load(w)
        for tap in tl.static_range(1, size * size):
            sums = tl.load(x + (tap // size * pitch + tap % size)) + tl.load(w + tap * outputs)
            best = _combine(best, sums, window)
        total = _combine(total, best, channel)
        x += plane
        w += size * size * outputs
    tl.store(result + (sample * outputs + output) * (height * width) + pixel, total, position == inside)


def _convolution(layer: TropicalConv, tile: Tile, x: Tensor, w: Tensor) -> Callable[[], Tensor]:
    batch, outputs, height, width = shape = layer.output_shape(tuple(x.shape))
    arranged = w.flatten(2).permute(1, 2, 0).contiguous()
    start = IDENTITIES[layer.channel]
    sizes = batch, x.shape[1], outputs, height, width, layer.kernel[0]
    launch = convolution_kernel[triton.cdiv(batch * height * width, tile.columns), outputs // tile.rows]

    def compute() -> Tensor:
        y = x.new_empty(shape)
        settings = layer.window, layer.channel, start, tile.rows, tile.columns
        launch(padded(layer, x), arranged, y, *sizes, *settings, num_warps=tile.warps)
        return y

    return compute


def _product(tile: Tile, a: Tensor, b: Tensor) -> Callable[[], Tensor]:
    (m, depth), n = a.shape, b.shape[1]
    launch = product_kernel[n // tile.columns, m // tile.rows]

    def compute() -> Tensor:
        y = a.new_empty(m, n)
        launch(
            a.T.contiguous(),
            b,
            y,
            m,
            n,
            depth,
            _PRODUCT_UNROLL,
            tile.rows,
            tile.columns,
            num_warps=tile.warps,
        )
        return y

    return compute


def candidates(layer: Layer, x: Tensor, w: Tensor) -> dict[Tile, Callable[[], Tensor]]:
    """For a 2D convolution with a square kernel and stride 1, or a product. Tiles must divide the rows, and a
    product's columns."""
    if isinstance(layer, TropicalConv):
        return {tile: _convolution(layer, tile, x, w) for tile in CONVOLUTION_TILES}
    return {tile: _product(tile, x, w) for tile in PRODUCT_TILES}
