"""The small cases: models with samples, whose results come from NumPy, onnxruntime or PyTorch."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tropc
from tools.gpu_check.cases import Expected, Trial, largest_finite
from tropc.backends.targets import CUDA
from tropc.frontend.oracle import Oracle
from tropc.ir.expression import Operand, call
from tropc.ir.graph import Graph
from tropc.ir.reference import run_graph
from tropc.passes.fuse import fuse
from tropc.pipeline import load_approximated
from tropc.precision.options import Numerics

_DEPLOYED = Path(__file__).parents[3] / "shared/models/deployed"
_LAYERS_PER_MODEL, _MOST_VALUES_PER_LAYER = 6, 12_000
_SPOILERS = (([np.inf], 0.3), ([-np.inf], 0.3), ([np.nan], 0), ([np.inf, -np.inf, np.nan], 0.01))
_IMAGE, _INPUT_RANGE = (3, 96, 96), (-4.0, 4.0)


@dataclass(frozen=True)
class Recipe:
    """With a symbolic batch, each trial holds one sample. `images` replace those of the build's `--cpu`."""

    model: onnx.ModelProto | Graph
    trials: Sequence[Trial]
    images: tuple[str, ...] = ()


def _tests(module: str) -> Any:
    """Imported by name, so that the type checker stays out of the tests."""
    return import_module(f"tests.{module}")


def with_symbolic_batch(model: onnx.ModelProto) -> onnx.ModelProto:
    for port in (*model.graph.input, *model.graph.output):
        for axis in port.type.tensor_type.shape.dim[:1]:
            axis.dim_param = "N"
    return model


def graph_of(model: onnx.ModelProto | Graph, precision: str = "fp32", *, mul_free: bool = False) -> Graph:
    if isinstance(model, Graph):
        return model
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "net.onnx"))
        return load_approximated(path, None, Numerics(precision, None, _INPUT_RANGE, mul_free))[0]


def _random_layers(draw: str, seed: int, *, batched: bool = False, source: str = "random_layers") -> Recipe:
    layers, random, cases = _tests("random_layers"), np.random.default_rng([seed, batched]), list[Any]()
    while len(cases) < _LAYERS_PER_MODEL:
        case = getattr(_tests(source), draw)(random)
        if batched:
            case = replace(case, operands=case.operands | {"x": case.operands["x"][:1]}, fed=["x"])
        if (
            sum(case.operands[name].size for name in case.fed) + case.expected({}).size
            < _MOST_VALUES_PER_LAYER
        ):
            cases.append(case)

    def trial(specials: list[float], share: float) -> Trial:
        feeds = [
            {
                name: layers.sprinkle(random, array, specials, share) if specials and name in "xab" else array
                for name, array in case.operands.items()
                if name in case.fed
            }
            for case in cases
        ]
        outputs = [
            Expected(np.asarray(case.expected(feed)), *(() if case.is_exact else (1e-5, 2e-5)))
            for case, feed in zip(cases, feeds, strict=True)
        ]
        return Trial([array for feed in feeds for array in feed.values()], outputs)

    model = layers.side_by_side(cases)
    trials = [trial(*spoiler) for spoiler in (([], 0), *_SPOILERS)]
    return Recipe(with_symbolic_batch(model) if batched else model, trials)


def _judged_by_onnxruntime(model: onnx.ModelProto, samples: Sequence[np.ndarray]) -> Recipe:
    oracle = Oracle(model)
    results = [oracle.run({oracle.input_names[0]: x}, non_finite=False) for x in samples]
    trials = [
        Trial([x], [Expected(y, 1e-5, 2e-5 * max(1, largest_finite(y))) for y in outputs])
        for x, outputs in zip(samples, results, strict=True)
    ]
    return Recipe(model, trials)


def _normal(*shape: int, count: int = 3) -> list[np.ndarray]:
    return list(np.random.default_rng(0).standard_normal((count, *shape), np.float32))


def _random_graph(seed: int) -> Recipe:
    model, x = _tests("random_graphs").random_graph(np.random.default_rng(seed))
    return _judged_by_onnxruntime(model, [x])


def _half_layers(seed: int) -> Recipe:
    recipe = _random_layers("random_half_layer", seed, source="half_layers")
    return replace(recipe, model=graph_of(recipe.model, "fp16"))


def _approximated(model: Callable[[], onnx.ModelProto], precision: str, *, mul_free: bool = False) -> Recipe:
    """Integers must match NumPy's to the bit. Float sums may be in another order."""
    graph = graph_of(with_symbolic_batch(model()), precision, mul_free=mul_free)
    tolerances = (1e-5, 1e-3) if precision == "fp32" else ()
    samples = _normal(*graph.inputs[0].value.shape)
    return Recipe(
        graph, [Trial([x], [Expected(y, *tolerances) for y in run_graph(graph, [x])]) for x in samples]
    )


def _tropical_network(images: tuple[str, ...]) -> Recipe:
    recipe = _judged_by_onnxruntime(_tests("models").tropical_network("N"), _normal(1, 3, 13, 11))
    return replace(recipe, images=images)


def _deployed(name: str, *shape: int) -> Recipe:
    return _judged_by_onnxruntime(onnx.load(_DEPLOYED / f"{name}.onnx"), _normal(*shape, count=1))


def _ordinary_layers() -> Recipe:
    models = _tests("models")
    model = models.parse(
        """m (float[N,6,13,11] x) => (float[N,?,?,?] resized, float[N,?,?,?] spread, float[N,?] shares,
                                      int64[N] label, uint8[N,?,?,?] bytes) {
            a = Conv <pads=[1,1,1,1], group=2> (x, w1, b1)
            b = InstanceNormalization (a, b1, b1)
            c = Gelu (b)
            d = MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]> (c)
            resized = Resize <mode="linear"> (d, "", scales)
            e = ConvTranspose <strides=[2,2]> (d, w2)
            spread = Sigmoid (e)
            f = AveragePool <kernel_shape=[2,3], pads=[0,1,1,1]> (d)
            g = Flatten (f)
            h = LayerNormalization (g, gain)
            i = Gemm <transB=1> (h, w3)
            shares = Softmax (i)
            label = ArgMax <axis=1, keepdims=0> (i)
            positive = Greater (x, zero)
            bytes = Cast <to=2> (positive)
        }""",
        w1=models.normal(10, 3, 3, 3),
        b1=models.normal(10),
        w2=models.normal(10, 3, 3, 3, seed=1),
        w3=models.normal(37, 420) / 20,
        gain=models.normal(420),
        scales=np.array([1, 1, 2, 1.5], np.float32),
        zero=np.float32(0),
    )
    return _judged_by_onnxruntime(model, _normal(1, 6, 13, 11))


def _gather() -> Recipe:
    table = _tests("models").normal(7, 5)
    model = _tests("models").parse(
        "m (int64[N,21] i) => (float[N,21,5] y) { y = Gather (table, i) }", table=table
    )
    valid = np.random.default_rng(0).integers(-7, 7, (3, 1, 21))
    good = [Trial([indices], [Expected(table[indices])]) for indices in valid]
    bad = [Trial([np.array([[0] * 20 + [index]])], []) for index in (7, -8, 2**32)]
    # An error must not outlast its call.
    return Recipe(model, [trial for pair in zip(bad, good, strict=True) for trial in pair])


def _judged_by_numpy(model: Any, rtol: float = 0.0, atol: float = 0.0) -> Recipe:
    inputs = list(model.feeds.values())
    outputs = [Expected(np.asarray(y), rtol, atol) for y in run_graph(model.graph(), inputs)]
    return Recipe(fuse(model.graph()), [Trial(inputs, outputs)])


def _operations(test: str, *arguments: object) -> Recipe:
    """The graph that one of the tests builds, with that test's tolerances."""
    recipes: list[Recipe] = []
    getattr(_tests("backends.test_operations"), test)(
        lambda *given, **named: recipes.append(_judged_by_numpy(*given, **named)), *arguments
    )
    return recipes[0]


def _elementary_functions() -> Recipe:
    operations = _tests("backends.test_operations")
    model = operations.Model()
    x = model.input(np.concatenate([operations.SPECIALS, np.linspace(-110, 110, 3001)], dtype=np.float32))
    for name in ("floor", "ceil", "round", "sqrt", "exp", "log", "tanh", "erf"):
        model.output(model.elementwise(call(name, Operand(0)), x), name)
    return _judged_by_numpy(model, rtol=1e-6, atol=1e-44)


def _narrowed(model: Any, narrowing: int) -> Any:
    """The same layers with fewer channels. At full width, ResNet-18's weights alone are 47 MB."""
    import torch

    def keep(channels: int) -> int:
        return channels if channels <= _IMAGE[0] else channels // narrowing

    for module in model.modules():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.data = tensor.data[tuple(slice(keep(size)) for size in tensor.shape[:2])].clone()
        for size in ("groups", "in_channels", "out_channels"):
            if hasattr(module, size):
                setattr(module, size, keep(getattr(module, size)))
    with torch.no_grad():
        model.train()(torch.randn(4, *_IMAGE))  # renews the batch norms' statistics
    return model.eval()


def _image_network(name: str, narrowing: int, *, tropical: bool = False) -> Recipe:
    import torch

    from tools import networks
    from tropc.nn import TropicalConv2d

    block = [partial(TropicalConv2d, window="max", channel="sum")] if tropical else []
    model, samples = _narrowed(getattr(networks, name)(*block), narrowing), np.stack(_normal(*_IMAGE))
    with tempfile.TemporaryDirectory() as folder:
        tropc.export(model, torch.from_numpy(samples), Path(folder, "net.onnx"), dynamic_batch=True)
        exported = onnx.load(Path(folder, "net.onnx"))
    with torch.no_grad():
        single = model(torch.from_numpy(samples)).numpy()
        double = copy.deepcopy(model).double()(torch.from_numpy(samples).double()).numpy()
    # A deep network magnifies rounding, so PyTorch's own in float32 sets the scale.
    atol = 10 * largest_finite(single - double) + 1e-5 * largest_finite(double)
    trials = [
        Trial([x[None]], [Expected(y[None].astype(np.float32), atol=atol)])
        for x, y in zip(samples, double, strict=True)
    ]
    return Recipe(exported, trials)


# The slowest to build come first.
RECIPES: dict[str, Callable[[], Recipe]] = {
    "mobilenet": partial(_image_network, "mobilenet_v2", 4),
    "resnet": partial(_image_network, "resnet18", 8),
    "resnet-tropical": partial(_image_network, "resnet18", 8, tropical=True),
    "default-images": partial(_tropical_network, CUDA.images),
    "ptx-only": partial(_tropical_network, CUDA.images[-1:]),
    **{f"convs{seed}": partial(_random_layers, "random_conv", seed) for seed in range(3)},
    **{
        f"batched-convs{seed}": partial(_random_layers, "random_conv", seed, batched=True)
        for seed in range(3)
    },
    **{f"products{seed}": partial(_random_layers, "random_matmul", seed) for seed in range(3)},
    **{f"graph{seed}": partial(_random_graph, seed) for seed in range(4)},
    "ordinary-layers": _ordinary_layers,
    "reductions": partial(_operations, "test_reductions", np.random.default_rng(0)),
    "moves": partial(_operations, "test_moves", np.random.default_rng(0)),
    "types": partial(_operations, "test_arithmetic_and_casts_in_every_type", 77),
    "repeated-adds": partial(_operations, "test_repeated_integer_adds_do_not_become_multiplies"),
    "power": partial(_operations, "test_power"),
    "elementary": _elementary_functions,
    "gather": _gather,
    **{f"fp16-layers{seed}": partial(_half_layers, seed) for seed in range(3)},
    "int16": partial(_approximated, lambda: _tests("models").paper_network(), "int16"),
    "int8": partial(_approximated, lambda: _tests("models").tropical_network(), "int8"),
    **{
        f"mul-free-{precision}": partial(
            _approximated, lambda: _tests("models").paper_network(), precision, mul_free=True
        )
        for precision in ("fp32", "int16")
    },
}
if _DEPLOYED.exists():
    RECIPES["mnist"] = partial(_deployed, "mnist-8", 1, 1, 28, 28)
