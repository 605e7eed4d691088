"""Seeded random workloads, in families. Sizes are spread evenly over their logarithms."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice

from tools.benchmark.workloads import (
    KINDS,
    Footprint,
    MaxPlusProduct,
    Shape,
    TropicalConv,
    Workload,
    single_layer,
)

# The most pairs are ten times those of L3.
PAIRS = range(20_000, 1_200_000_000)
MOST_BYTES = 100 << 20
IMAGE = (1, 1, 1080, 1920)
WINDOWS = (3, 5, 7, 9, 11, 15, 21, 31)
FOOTPRINTS: tuple[Footprint, ...] = ("box", "disk", "cross")


class _Draw(random.Random):
    def size(self, low: int, high: int) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def plane(self, low: int, high: int, rank: int = 2) -> Shape:
        side = self.size(low, high)
        return tuple(round(side * self.uniform(0.75, 1.35)) for _ in range(rank))

    def layer(
        self, channels: Shape, sizes: Shape, taps: int, stride: int = 1, dilation: int = 1, groups: int = 1
    ) -> Workload:
        """Two in three have "same" padding."""
        padding = self.choice((0, 1, 1)) * (dilation * (taps - 1) // 2)
        kernel = (taps,) * len(sizes)
        layer = TropicalConv(*self.choice(KINDS), channels[1], kernel, stride, padding, dilation, groups)
        return single_layer(layer, (1, channels[0], *sizes), self.getrandbits(32))

    def product(self, rows: int, depth: int, columns: int, *, constant: bool) -> Workload:
        name = f"product {rows}x{depth}x{columns}" + ("" if constant else " run-time")
        return Workload(name, (rows, depth), (MaxPlusProduct(columns, constant),), self.getrandbits(32))


def _images(draw: _Draw) -> Workload:
    stride, dilation = draw.choice(((1, 1), (1, 1), (1, 1), (2, 1), (2, 1), (1, 2)))
    channels = draw.size(8, 320), draw.size(8, 320)
    return draw.layer(channels, draw.plane(7, 160), draw.choice((1, 3, 3, 3, 5, 7)), stride, dilation)


def _few_channels(draw: _Draw) -> Workload:
    channels = draw.choice((1, 3, 3, 4)), draw.size(1, 32)
    return draw.layer(channels, draw.plane(28, 1000), draw.choice((3, 3, 4, 5, 7)), draw.choice((1, 1, 2)))


def _depthwise(draw: _Draw) -> Workload:
    groups, taps = draw.size(8, 512), draw.choice((3, 3, 3, 5, 7))
    return draw.layer((groups, groups), draw.plane(14, 256), taps, draw.choice((1, 1, 2)), groups=groups)


def _morphology(draw: _Draw) -> Workload:
    window, taps = draw.choice(KINDS)[0], draw.choice(WINDOWS)
    footprint = draw.choice(("box", *FOOTPRINTS))
    layer = TropicalConv(window, window, 1, (taps, taps), padding=taps // 2, footprint=footprint)
    return single_layer(layer, IMAGE, draw.getrandbits(32))


def _audio(draw: _Draw) -> Workload:
    if draw.random() < 0.5:  # on the waveform
        taps = draw.size(3, 400)
        channels, stride = (
            (draw.choice((1, 1, 2)), draw.size(1, 64)),
            min(taps, draw.choice((1, 1, 2, 4, 16))),
        )
        return draw.layer(channels, (draw.size(16_000, 480_000),), taps, stride)
    stride, dilation = draw.choice(((1, 1), (2, 1), (1, 4), (1, 32)))
    channels = draw.size(13, 256), draw.size(16, 256)
    return draw.layer(channels, (draw.size(100, 16_000),), draw.choice((2, 3, 5, 9)), stride, dilation)


def _volumes(draw: _Draw) -> Workload:
    channels, taps = (draw.size(1, 48), draw.size(1, 48)), draw.choice((2, 3, 3, 3, 5))
    return draw.layer(channels, draw.plane(10, 128, 3), taps, min(taps, draw.choice((1, 1, 1, 2, 3))))


def _products(draw: _Draw) -> Workload:
    rows, depth, columns = (draw.size(16, 2048) for _ in range(3))
    return draw.product(rows, depth, columns, constant=draw.random() < 0.4)


def _thin_products(draw: _Draw) -> Workload:
    thin, depth, wide = draw.choice((1, 1, draw.size(2, 8))), draw.size(128, 8192), draw.size(128, 8192)
    rows, columns = draw.choice(((thin, wide), (thin, wide), (wide, thin)))
    return draw.product(rows, depth, columns, constant=draw.random() < 0.5)


def _batches(draw: _Draw) -> Workload:
    batch = draw.size(16, 1024)
    if draw.random() < 0.5:
        one = draw.product(1, draw.size(64, 2048), draw.size(10, 2048), constant=True)
    else:
        one = draw.layer((draw.size(1, 64), draw.size(4, 64)), draw.plane(7, 32), 3, draw.choice((1, 1, 2)))
    shape = (batch, *one.input_shape[1:])
    return replace(one, name=f"{one.name}, batch {batch}", input_shape=shape, symbolic_batch=True)


FAMILIES: dict[str, Callable[[_Draw], Workload]] = {
    "images": _images,
    "few channels": _few_channels,
    "depthwise": _depthwise,
    "learned morphology": _morphology,
    "audio": _audio,
    "volumes": _volumes,
    "products": _products,
    "thin products": _thin_products,
    "batches": _batches,
}


def _is_in_range(workload: Workload) -> bool:
    shapes = [*workload.shapes, workload.layers[0].weight_shape(workload.input_shape)]
    fits = min(workload.shapes[-1]) > 0 and 4 * sum(map(math.prod, shapes)) <= MOST_BYTES
    return fits and (workload.pairs in PAIRS or workload.input_shape == IMAGE)


def draw_family(family: str, seed: int, size: int) -> Iterator[Workload]:
    draw = _Draw(f"{family} {seed}")
    return islice(filter(_is_in_range, (FAMILIES[family](draw) for _ in count())), size)


def dilation(taps: int, footprint: Footprint, *, flat: bool) -> Workload:
    layer = TropicalConv("max", "max", 1, (taps, taps), padding=taps // 2, footprint=footprint, flat=flat)
    return Workload(f"{taps}x{taps} {footprint}", IMAGE, (layer,))
