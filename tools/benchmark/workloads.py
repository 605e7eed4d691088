"""What the benchmark runs: sequences of layers with seeded weights and inputs.

ONNX is imported only where a model is made, because the GPU check runs these workloads without it.
"""

import math
import random
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

Shape = tuple[int, ...]
Window = Literal["min", "max"]
Channel = Literal["sum", "min", "max"]
Footprint = Literal["box", "cross", "disk"]

KINDS: tuple[tuple[Window, Channel], ...] = (
    ("min", "sum"),
    ("max", "sum"),
    ("min", "max"),
    ("max", "max"),
    ("min", "min"),
    ("max", "min"),
)
IRREGULAR_PAIRS = range(10_000_000, 300_000_001)


def _node(op: str, inputs: list[str], result: str, **attributes: Any) -> "NodeProto":
    from onnx import helper

    from tropc.frontend.operators import DOMAIN

    return helper.make_node(op, inputs, [result], domain=DOMAIN if "Tropical" in op else None, **attributes)


@dataclass(frozen=True)
class TropicalConv:
    """A tropical convolution. Stride, padding and dilation are the same along every spatial axis.

    The taps outside `footprint` are masked, and if the layer is `flat`, the other weights are 0.
    """

    window: Window
    channel: Channel
    out_channels: int
    kernel: Shape
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    footprint: Footprint = "box"
    flat: bool = False

    @property
    def live_taps(self) -> np.ndarray:
        places = np.stack(np.meshgrid(*(np.linspace(-1, 1, taps) for taps in self.kernel), indexing="ij"))
        if self.footprint == "box":
            return np.ones(self.kernel, bool)
        if self.footprint == "cross":
            return np.isclose(places, 0).sum(0) >= len(self.kernel) - 1
        return np.square(places).sum(0) <= 1.01

    @property
    def pad_value(self) -> float:
        """The window's identity, with which padding never wins."""
        return math.inf if self.window == "min" else -math.inf

    def weight_shape(self, input_shape: Shape) -> Shape:
        return (self.out_channels, input_shape[1] // self.groups, *self.kernel)

    def output_shape(self, input_shape: Shape) -> Shape:
        sizes = (
            (size + 2 * self.padding - self.dilation * (taps - 1) - 1) // self.stride + 1
            for size, taps in zip(input_shape[2:], self.kernel, strict=True)
        )
        return (input_shape[0], self.out_channels, *sizes)

    def pairs_per_output(self, input_shape: Shape) -> int:
        return self.weight_shape(input_shape)[1] * int(self.live_taps.sum())

    def tap_slices(self, input_shape: Shape) -> list[tuple[slice, ...]]:
        """For each tap, in the weights' order, the part of the padded input's spatial axes that it reads."""
        sizes = self.output_shape(input_shape)[2:]
        return [
            tuple(
                slice(at * self.dilation, at * self.dilation + (size - 1) * self.stride + 1, self.stride)
                for at, size in zip(tap, sizes, strict=True)
            )
            for tap in np.ndindex(self.kernel)
        ]

    def nodes(self, source: str, weight: str, result: str, *, tropical: bool) -> "list[NodeProto]":
        rank = len(self.kernel)
        node = _node(
            "TropicalConv" if tropical else "Conv",
            [source, weight],
            result,
            window=self.window if tropical else None,
            channel=self.channel if tropical else None,
            strides=[self.stride] * rank,
            pads=[self.padding] * 2 * rank,
            dilations=[self.dilation] * rank,
            group=self.groups,
        )
        return [node]


@dataclass(frozen=True)
class MaxPlusProduct:
    """The max-plus product of a matrix with a right operand that is a constant or a further input."""

    columns: int
    constant: bool = True

    def weight_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[1], self.columns)

    def output_shape(self, input_shape: Shape) -> Shape:
        rows, _ = input_shape
        return (rows, self.columns)

    def pairs_per_output(self, input_shape: Shape) -> int:
        return input_shape[1]

    def nodes(self, source: str, weight: str, result: str, *, tropical: bool) -> "list[NodeProto]":
        if not tropical:
            return [_node("MatMul", [source, weight], result)]
        return [_node("TropicalMatMul", [source, weight], result, reduce="max")]


@dataclass(frozen=True)
class Dense:
    """Flattens each sample, then applies an ordinary dense layer without bias."""

    features: int

    def weight_shape(self, input_shape: Shape) -> Shape:
        return (self.features, math.prod(input_shape[1:]))

    def output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.features)

    def pairs_per_output(self, input_shape: Shape) -> int:
        return math.prod(input_shape[1:])

    def nodes(self, source: str, weight: str, result: str, *, tropical: bool) -> "list[NodeProto]":
        flat = f"{source}_flat"
        return [_node("Flatten", [source], flat), _node("Gemm", [flat, weight], result, transB=1)]


Layer = TropicalConv | MaxPlusProduct | Dense


@dataclass(frozen=True, eq=False)
class Step:
    """A layer in its place in a workload."""

    layer: Layer
    input_shape: Shape
    weight: np.ndarray

    @property
    def output_shape(self) -> Shape:
        return self.layer.output_shape(self.input_shape)

    @property
    def weight_is_input(self) -> bool:
        """Whether the weight arrives with each call, so that nobody may prepare it beforehand."""
        return isinstance(self.layer, MaxPlusProduct) and not self.layer.constant


@dataclass(frozen=True)
class Workload:
    """A chain of layers. `infinite_share` of the entries of every input and weight are -inf."""

    name: str
    input_shape: Shape
    layers: tuple[Layer, ...]
    seed: int = 0
    infinite_share: float = 0.0
    relu: bool = False  # after the last layer
    symbolic_batch: bool = False  # if so, the model leaves the size of its first axis to the call

    @property
    def shapes(self) -> list[Shape]:
        """The input's shape, then each layer's output shape."""
        shapes = [self.input_shape]
        for layer in self.layers:
            shapes.append(layer.output_shape(shapes[-1]))
        return shapes

    @property
    def pairs(self) -> int:
        """Adds with their min or max, padded taps included, plus the multiply-adds of dense layers."""
        return sum(
            math.prod(layer.output_shape(shape)) * layer.pairs_per_output(shape)
            for layer, shape in zip(self.layers, self.shapes[:-1], strict=True)
        )

    def steps(self) -> list[Step]:
        return [
            Step(layer, shape, self._weight(layer, shape, stream=index + 1))
            for index, (layer, shape) in enumerate(zip(self.layers, self.shapes[:-1], strict=True))
        ]

    def inputs(self) -> tuple[np.ndarray, ...]:
        """The data, then any run-time right operands: the order of the ONNX graph's inputs."""
        operands = (step.weight for step in self.steps() if step.weight_is_input)
        return (self._draw(self.input_shape, stream=0), *operands)

    def onnx(self) -> "ModelProto":
        """The network with bare `ai.tropc` nodes."""
        return self._model(tropical=True)

    def ordinary_onnx(self) -> "ModelProto":
        """The Conv and MatMul network of the same shape."""
        return self._model(tropical=False)

    def _draw(self, shape: Shape, stream: int) -> np.ndarray:
        generator = np.random.default_rng([self.seed, stream])
        values = generator.standard_normal(shape, dtype=np.float32)
        values[generator.random(shape) < self.infinite_share] = -np.inf
        return values

    def _weight(self, layer: Layer, input_shape: Shape, stream: int) -> np.ndarray:
        values = self._draw(layer.weight_shape(input_shape), stream)
        if not isinstance(layer, TropicalConv):
            return values
        return np.where(layer.live_taps, np.zeros_like(values) if layer.flat else values, layer.pad_value)

    def _declared(self, shape: Shape) -> list[int | str]:
        return ["N", *shape[1:]] if self.symbolic_batch else list(shape)

    def _model(self, *, tropical: bool) -> "ModelProto":
        from onnx import TensorProto, helper, numpy_helper

        from tropc.frontend.operators import DOMAIN

        value_info = partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT)
        inputs = [value_info("x", shape=self._declared(self.input_shape))]
        nodes, initializers = [], []
        source = "x"
        for number, step in enumerate(self.steps(), start=1):
            weight = f"w{number}"
            result = "y" if number == len(self.layers) and not self.relu else f"h{number}"
            if step.weight_is_input:
                inputs.append(value_info(weight, shape=step.weight.shape))
            else:
                initializers.append(numpy_helper.from_array(step.weight, weight))
            nodes += step.layer.nodes(source, weight, result, tropical=tropical)
            source = result
        if self.relu:
            nodes.append(_node("Relu", [source], "y"))
        outputs = [value_info("y", shape=self._declared(self.shapes[-1]))]
        graph = helper.make_graph(nodes, self.name, inputs, outputs, initializers)
        opsets = [helper.make_opsetid("", 20)]
        if tropical:
            opsets.append(helper.make_opsetid(DOMAIN, 1))
        # IR version 10 is the first with function overloads, which the portable file needs.
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


MM = Workload("MM", (512, 512), (MaxPlusProduct(512),))
MM_RUN_TIME = replace(MM, name="MM run-time", layers=(MaxPlusProduct(512, constant=False),))
MM_HALF_INFINITE = replace(MM, name="MM half -inf", infinite_share=0.5)
MM_VARIANTS = (MM_RUN_TIME, MM_HALF_INFINITE)

STANDARD = (
    Workload("L1", (1, 3, 32, 32), (TropicalConv("min", "sum", 16, (3, 3), padding=1),)),
    Workload("L2", (1, 32, 32, 32), (TropicalConv("max", "sum", 32, (3, 3), padding=1),)),
    Workload("L3", (1, 64, 56, 56), (TropicalConv("min", "max", 64, (3, 3), padding=1),)),
    Workload("L4", (1, 128, 14, 14), (TropicalConv("max", "max", 128, (3, 3), padding=1),)),
    Workload("L5", (1, 6, 14, 14), (TropicalConv("min", "sum", 16, (5, 5)),)),
    MM,
    Workload(
        "Net",
        (1, 3, 32, 32),
        (
            TropicalConv("min", "sum", 4, (4, 4), stride=2),
            TropicalConv("max", "sum", 4, (3, 3), stride=2),
            Dense(10),
        ),
    ),
)

MEMORY_BOUND = (
    Workload("3>4 480x640 k3", (1, 3, 480, 640), (TropicalConv("max", "sum", 4, (3, 3), padding=1),)),
    Workload("3>5 448x448 k3 s2", (1, 3, 448, 448), (TropicalConv("max", "sum", 5, (3, 3), 2, 1),)),
    Workload("17>17 41x39x37 k3 s3", (1, 17, 41, 39, 37), (TropicalConv("max", "sum", 17, (3, 3, 3), 3),)),
    Workload("1>1 1080x1920 k3", (1, 1, 1080, 1920), (TropicalConv("max", "max", 1, (3, 3), padding=1),)),
    Workload(
        "depthwise 96 112x112 k3", (1, 96, 112, 112), (TropicalConv("max", "max", 96, (3, 3), 1, 1, 1, 96),)
    ),
    Workload(
        "depthwise 97 225x223 k3 s2",
        (1, 97, 225, 223),
        (TropicalConv("max", "max", 97, (3, 3), 2, 1, 1, 97),),
    ),
    Workload("product 4096x1000x3", (4096, 1000), (MaxPlusProduct(3),)),
    Workload("product 4000x4000x1", (4000, 4000), (MaxPlusProduct(1),)),
)


def under_relu(workload: Workload) -> Workload:
    """The same shapes as a max/max layer, followed by a ReLU."""
    (layer,) = workload.layers
    layer = replace(layer, window="max", channel="max") if isinstance(layer, TropicalConv) else layer
    return replace(workload, layers=(layer,), relu=True)


def irregular(seed: int, count: int) -> tuple[Workload, ...]:
    """Random single layers of awkward shapes. Any six in a row cover every kind and every rank."""
    generator = random.Random(seed)
    kinds = generator.sample(KINDS, len(KINDS))
    workloads: list[Workload] = []
    while len(workloads) < count:
        index = len(workloads)
        # The extra shift per round keeps a kind from always meeting the same rank.
        rank = 1 + (index + index // len(kinds)) % 3
        workload = _random_layer(generator, *kinds[index % len(kinds)], rank)
        if workload.pairs in IRREGULAR_PAIRS:
            workloads.append(workload)
    return tuple(workloads)


def _random_layer(generator: random.Random, window: Window, channel: Channel, rank: int) -> Workload:
    def odd(low: int, high: int) -> int:
        return generator.randrange(low, high + 1, 2)

    size_range = {1: (301, 4001), 2: (13, 75), 3: (9, 25)}[rank]
    sizes = tuple(odd(*size_range) for _ in range(rank))
    taps = generator.choice({1: (3, 4, 5, 7, 9), 2: (2, 3, 3, 4, 5), 3: (2, 3, 3)}[rank])
    stride = generator.choice((1, 1, 2, 3) if rank == 1 else (1, 1, 2))
    dilation = generator.choice((1, 1, 2, 3))
    # At most "same" padding, so that every window holds a real tap and the output stays finite.
    padding = generator.choice((0, dilation * (taps - 1) // 2))
    in_channels, out_channels = odd(5, 99), odd(11, 99)
    layer = TropicalConv(window, channel, out_channels, (taps,) * rank, stride, padding, dilation)
    return single_layer(layer, (1, in_channels, *sizes), generator.getrandbits(32))


def single_layer(layer: TropicalConv, input_shape: Shape, seed: int) -> Workload:
    """Named by its kind, channels in and out, size, kernel, stride, dilation, padding and groups."""
    options = (
        ("s", layer.stride, 1),
        ("d", layer.dilation, 1),
        ("p", layer.padding, 0),
        ("g", layer.groups, 1),
    )
    words = [
        f"{layer.window}/{layer.channel}",
        f"{input_shape[1]}>{layer.out_channels}",
        "x".join(map(str, input_shape[2:])),
        f"k{layer.kernel[0]}",
        *(f"{letter}{value}" for letter, value, default in options if value != default),
        *[layer.footprint] * (layer.footprint != "box"),
    ]
    return Workload(" ".join(words), input_shape, (layer,), seed)
