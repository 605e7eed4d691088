"""What is particular to GPU kernels: batches, pairs of int16, barriers, and the machine code."""

import re

import numpy as np
import pytest

import tropc
from tests.formulas import tropical_conv
from tests.models import normal, parse
from tests.random_layers import pick, random_conv, side_by_side, sprinkle
from tools.benchmark.workloads import STANDARD
from tropc.backends.cuda import codegen, sass
from tropc.backends.cuda.audit import images_in
from tropc.backends.cuda.kernel_statistics import kernel_statistics
from tropc.backends.selection import cuda_target
from tropc.compiler import write_bundle
from tropc.ir.builder import Builder
from tropc.ir.expression import Operand, call
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import Arithmetic, Convolution, Value
from tropc.passes.fuse import fuse
from tropc.passes.gpu import planning
from tropc.passes.gpu.plans import Staged, Streamed
from tropc.runtime import load

CUDA = {"target": "cuda", "cpu": "sm_90"}


def with_batch(model, names):
    for port in model.graph.input:
        if port.name in names:
            port.type.tensor_type.shape.dim[0].dim_param = "N"
    return model


def small_conv(random):
    cases = (random_conv(random) for _ in range(100))
    return next(case for case in cases if case.operands["x"][0].size * len(case.operands["w"]) < 20_000)


def test_every_range_of_batches_matches_the_formula(build, random, arbitrary_gpu_plans):
    arbitrary_gpu_plans()
    cases = [small_conv(random) for _ in range(3)]
    network = load(build(with_batch(side_by_side(cases), ["x0", "x1", "x2"]), **CUDA))
    for batch in (1, 3, 5, 26):
        feeds = [{name: case.operands[name] for name in case.operands if name in case.fed} for case in cases]
        for feed in feeds:
            samples = random.standard_normal((batch, *feed["x"].shape[1:]), np.float32)
            feed["x"] = sprinkle(random, samples, [np.inf, -np.inf, np.nan], 0)
        results = network.run([array for feed in feeds for array in feed.values()])
        for case, feed, got in zip(cases, feeds, results, strict=True):
            np.testing.assert_allclose(got, case.expected(feed), 1e-5, 2e-5, err_msg=f"{case} at {batch}")


def test_tiles_along_the_batch_and_tensors_without_one(build, random, arbitrary_gpu_plans, monkeypatch):
    arbitrary_gpu_plans()
    monkeypatch.setattr(planning, "MAX_BUFFER_ELEMENTS", 30 * 37)  # so 61 samples take three passes
    model = parse(
        """m (float[N,37] x, float[37,22] v) => (float[N,9] y, float[37,22] doubled) {
            doubled = Add (v, v)
            a = ai.tropc.TropicalMatMul <reduce="min"> (x, doubled)
            y = MatMul (a, w)
        }""",
        w=normal(22, 9),
    )
    network, v = load(build(model, **CUDA)), normal(37, 22)
    for batch in (1, 4, 7, 27, 61):
        x = normal(batch, 37)
        y, doubled = network(x, v)
        np.testing.assert_array_equal(doubled, v + v)
        np.testing.assert_allclose(y, (x[:, :, None] + doubled).min(1) @ normal(22, 9), atol=1e-4)


def test_a_model_with_nothing_to_compute(build):
    bundle = build(parse("m (float[0,3] x) => (float y) { y = Relu (x) }"), "cuda")
    assert load(bundle)(np.zeros((0, 3), np.float32)).shape == (0, 3)


def test_wide_padding_around_a_narrow_slice_overflows_no_index(build):
    settings = {"window": "max", "channel": "max", "pads": [300_000, 0, 300_000, 0], "strides": [100_000, 1]}
    model = parse(
        """m (float[1,1,10,10000] x) => (float y) {
            narrow = Slice (x, start, stop, axis)
            y = ai.tropc.TropicalConv <window="max", channel="max", pads=[300000,0,300000,0],
                                       strides=[100000,1]> (narrow, w)
        }""",
        start=np.int64([0]),
        stop=np.int64([2]),
        axis=np.int64([3]),
        w=(w := normal(2, 1, 2, 2)),
    )
    x = normal(1, 1, 10, 10000)
    np.testing.assert_array_equal(load(build(model, **CUDA))(x), tropical_conv(x[..., :2], w, **settings))


def test_long_reductions_take_two_launches(build):
    model = parse(
        """m (float[N,96,32,33] x) => (float largest, float mean, float y) {
            largest = ReduceMax (x, axes)
            mean = ReduceMean (x, axes)
            y = ai.tropc.TropicalConv <window="max", channel="sum", pads=[1,0,0,0]> (x, w, b)
        }""",
        axes=np.int64([1, 2, 3]),
        w=(w := sprinkle(np.random.default_rng(0), normal(2, 96, 33, 33), [-np.inf], 0.1)),
        b=normal(2),
    )
    network, x = load(build(model, **CUDA)), normal(2, 96, 32, 33)
    x[1].flat[np.flatnonzero(np.isinf(w[0, :, 1:]))[0]] = np.nan  # under a masked tap of the first output
    largest, mean, y = network(x)
    np.testing.assert_array_equal(largest, x.max((1, 2, 3), keepdims=True))
    np.testing.assert_allclose(mean, x.mean((1, 2, 3), keepdims=True), atol=1e-7)
    np.testing.assert_allclose(
        y, tropical_conv(x, w, normal(2), window="max", channel="sum", pads=[1, 0, 0, 0]), 1e-5
    )
    assert np.isfinite(y[1, 0])
    assert all(len(layer["kernels"]) >= 2 for layer in network.manifest.layers)


def test_a_nan_leaves_the_rounding_of_its_neighbours_alone(build, monkeypatch):
    """Tiles overlap at the end of an axis, so otherwise two threads would race to store different sums."""

    def split_plan(fold, least_batch, gpu):
        plans = (plan for plan in planning.plans_for(fold, least_batch, gpu) if isinstance(plan, Streamed))
        return next(plan for plan in plans if plan.split == 4 and plan.tile.extents[fold.parallel[-1]] == 4)

    w = normal(3, 40, 2)
    w[0, 0, 0] = -np.inf
    model = parse(
        """m (float[1,40,12] x) => (float y) {
            y = ai.tropc.TropicalConv <window="max", channel="sum"> (x, w)
        }""",
        w=w,
    )
    monkeypatch.setattr(planning, "best_plan", split_plan)
    network, x = load(build(model, **CUDA)), normal(1, 40, 12)
    want = network(x)
    x[0, 1, [0, -1]] = want[..., [0, -1]] = np.nan
    np.testing.assert_array_equal(network(x), want)


def integer_products(folder, a, b, constant):
    """A bundle for the max-plus product of `a` and `b`, and the min-plus product of `a` and `constant`."""
    layer = Builder("layer", "Test", "value")
    inputs = [Port(name, Value(name, array.shape, array.dtype)) for name, array in (("a", a), ("b", b))]
    sums = [
        layer.elementwise(call("add", Operand(0), Operand(1)), inputs[0].value, right)
        for right in (inputs[1].value, layer.array(constant, constant.dtype))
    ]
    outputs = [Port(name, layer.reduce(x, name, [1])) for name, x in zip(("max", "min"), sums, strict=True)]
    graph = Graph(tuple(inputs), tuple(layer.emitted), tuple(outputs))
    write_bundle(fuse(graph), "net", cuda_target("sm_90"), folder)
    return folder


@pytest.mark.parametrize("dtype", ["int16", "int32"])
def test_integer_products_wrap(tmp_path, random, arbitrary_gpu_plans, dtype):
    arbitrary_gpu_plans()
    rows, depth, columns = pick(random, 9, 32), pick(random, 2, 38, 64, 7), pick(random, 5, 40)
    a, b, c = (
        random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
        for shape in ((rows, depth, 1), (depth, columns), (depth, columns))
    )
    y, z = load(integer_products(tmp_path, a, b, c))(a, b)
    np.testing.assert_array_equal(y, (a + b).max(1), strict=True)
    np.testing.assert_array_equal(z, (a + c).min(1), strict=True)


@pytest.mark.parametrize(("dtype", "instruction"), [("int16", "VIADDMNMX.S16x2 "), ("int32", "VIADDMNMX ")])
def test_integers_use_the_fused_instruction(tmp_path, dtype, instruction):
    b = np.zeros((512, 512), dtype)
    library = (integer_products(tmp_path, b[..., None], b, b) / "libnet.so").read_bytes()
    image = images_in(library)["sm_90"]
    assert instruction in sass.disassemble(image)
    for kernel in kernel_statistics(image).values():
        assert kernel.hot_loop.most_common(1)[0][0] == "VIADDMNMX"


@pytest.mark.parametrize(
    ("channel", "channels"), [("sum", 1), ("sum", 2), ("sum", 18), ("min", 2), ("max", 6)]
)
def test_int16_convolutions_widen_their_sums(tmp_path, random, arbitrary_gpu_plans, channel, channels):
    arbitrary_gpu_plans()
    window, size = pick(random, "min", "max"), pick(random, 1, 3, 3, 8)
    x, w = (
        random.integers(-16000, 16000, shape, np.int16)
        for shape in ((1, channels, 9, 12), (10, channels, size, size))
    )
    want = tropical_conv(
        np.float32(x), np.float32(w), window=window, channel=channel, pads=[1] * 4, pad_value=-7
    )
    op = Convolution(
        name="layer",
        kind="TropicalConv",
        output=Value("y", want.shape, np.dtype(np.int32 if channel == "sum" else np.int16)),
        arithmetic=Arithmetic("add", window, channel),
        x=Value("x", x.shape, x.dtype),
        w=Value.constant("w", w),
        strides=(1, 1),
        dilations=(1, 1),
        pads=((1, 1), (1, 1)),
        pad_value=-7,
    )
    write_bundle(
        Graph((Port("x", op.x),), (op,), (Port("y", op.output),)), "net", cuda_target("sm_87"), tmp_path
    )
    np.testing.assert_array_equal(load(tmp_path)(x), want)


@pytest.mark.parametrize(
    ("statement", "number"), [("__syncthreads", 0), ("__syncthreads", 1), ("tropc_wait_for_fetches", 0)]
)
def test_the_emulator_misses_no_barrier_of_a_staged_kernel(build, monkeypatch, statement, number):
    def staged_plan(fold, least_batch, gpu):
        plans = planning.plans_for(fold, least_batch, gpu)
        return next(plan for plan in plans if isinstance(plan, Staged) and plan.chunks > 2)

    def without_it(function, source_of=codegen.source_of):
        found = list(re.finditer(rf"{statement}\(\);", source := source_of(function)))[number]
        return source[: found.start()] + source[found.end() :]

    model = parse(
        'm (float[40,900] x) => (float y) { y = ai.tropc.TropicalMatMul <reduce="max"> (x, w) }',
        w=normal(900, 40),
    )
    monkeypatch.setattr(planning, "best_plan", staged_plan)
    load(build(model, **CUDA), device="emulator")(normal(40, 900))
    monkeypatch.setattr(codegen, "source_of", without_it)
    with pytest.raises(tropc.TropcError, match=r"barrier|wait"):
        load(build(model, **CUDA), device="emulator")(normal(40, 900))


@pytest.mark.parametrize("name", ["L2", "L3", "L4", "MM"])
def test_inner_loops_are_adds_and_comparisons_and_nothing_spills(build, name):
    model = next(workload for workload in STANDARD if workload.name == name).onnx()
    bundle = build(
        model if name == "MM" else with_batch(model, [model.graph.input[0].name]), "cuda", cpu="sm_87,sm_90"
    )
    for image in images_in((bundle / "libnet.so").read_bytes()).values():
        kernels = kernel_statistics(image)
        assert not any(kernel.spills for kernel in kernels.values())
        assert kernels[max(kernels)].tropical_share >= 0.8  # the one for the largest batches
