"""Pooling, transposed convolution and resizing, over their whole ranges of settings."""

from itertools import product

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.frontend.comparison import assert_matches_onnxruntime, attributes, graph_for, imported, model_for
from tests.models import normal
from tropc import TropcError
from tropc.ir.counts import count
from tropc.ir.operations import Convolution, Gather, Pad

POOLS = [
    ("MaxPool", {}),
    ("AveragePool", {}),
    ("AveragePool", {"count_include_pad": 1}),
    ("LpPool", {"p": 3}),
]


@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(("pool", "extra"), POOLS)
def test_every_small_pooling_window(pool, extra, ceil_mode):
    for length, size, stride, before, after in product((2, 5, 6), (1, 2, 3), (1, 2, 3), (0, 1), (0, 2)):
        if max(before, after) < size <= length:
            window = {"kernel_shape": [size], "strides": [stride], "pads": [before, after]}
            body = f"y = {pool} {attributes(ceil_mode=ceil_mode, **window, **extra)} (x)"
            assert_matches_onnxruntime(body, {"x": normal(1, 2, length)}, 22)


@pytest.mark.parametrize(("pool", "extra"), POOLS)
def test_dilated_pooling(pool, extra):
    window = attributes(kernel_shape=[2, 3], dilations=[3, 2], strides=[1, 2], pads=[1, 2, 0, 1], **extra)
    assert_matches_onnxruntime(f"y = {pool} {window} (x)", {"x": normal(2, 2, 7, 8)})


@pytest.mark.parametrize("mode", ["SAME_LOWER", "SAME_UPPER", "VALID"])
@pytest.mark.parametrize("call", ["MaxPool {} (x)", "AveragePool {} (x)", "Conv {} (x, w)"])
def test_automatic_padding(call, mode):
    for length, size, stride in product((4, 5), (2, 3, 4), (1, 2)):
        body = "y = " + call.format(attributes(auto_pad=mode, kernel_shape=[size], strides=[stride]))
        assert_matches_onnxruntime(body, {"x": normal(1, 2, length)}, w=normal(3, 2, size))


@pytest.mark.parametrize("mode", ["SAME_LOWER", "SAME_UPPER"])
@pytest.mark.parametrize(("length", "skipped"), [(6, 0), (7, 0), (8, 1), (9, 1), (10, 2)])
def test_same_padding_with_a_stride_beyond_the_kernel(mode, length, skipped):
    inputs = {"x": np.arange(length, dtype=np.float32).reshape(1, 1, 1, -1)}
    window = attributes(auto_pad=mode, kernel_shape=[1, 1], strides=[1, 5])
    pools = [f"y = {pool} {window} (x)" for pool in ("MaxPool", "AveragePool", "LpPool")]
    conv, w = f"y = Conv {window} (x, w)", np.ones((1, 1, 1, 1), np.float32)
    for body in pools:
        assert imported(body, inputs)[0].ravel().tolist() == [skipped, skipped + 5]
    _, places = imported(f"y, i = MaxPool {window} (x)", inputs, outputs="y, i")
    assert places.ravel().tolist() == [skipped, skipped + 5]
    assert imported(conv, inputs, w=w)[0].ravel().tolist() == [0, 5]

    # The two judges disagree with each other, and each agrees where it follows ONNX's formulas.
    is_even, is_upper = length % 2 == 0, mode == "SAME_UPPER"
    if is_upper or not is_even:
        assert_matches_onnxruntime(pools[1], inputs)
    for body in [conv, *pools[: is_even and is_upper]]:
        (want,) = ReferenceEvaluator(model_for(body, inputs, w=w)).run(None, inputs)
        np.testing.assert_array_equal(imported(body, inputs, w=w)[0], want)


def test_dilation_counts_in_same_padding():
    body = 'y = MaxPool <auto_pad="SAME_UPPER", kernel_shape=[2], dilations=[2]> (x)'
    assert imported(body, {"x": np.float32([[[1, 2, 3, 4]]])})[0].ravel().tolist() == [2, 3, 4, 3]


def test_ceil_mode_adds_no_window_outside_the_input():
    x = np.float32([[[1, 2]]])
    (y,) = imported("y = MaxPool <kernel_shape=[1], strides=[2], ceil_mode=1> (x)", {"x": x}, 10)
    assert y.tolist() == [[[1]]]


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_zero_padding_is_not_max_pool_padding(dtype):
    inputs, window = {"x": np.full((1, 1, 2, 2), -1, dtype)}, "kernel_shape=[2,2], strides=[2,2]"
    pads = np.int64([0, 0, 1, 1] * 2)
    (zeros,) = imported(f"p = Pad (x, pads)  y = MaxPool <{window}> (p)", inputs, pads=pads)
    (skipped,) = imported(f"y = MaxPool <{window}, pads=[1,1,1,1]> (x)", inputs)
    assert (zeros.ravel().tolist(), skipped.ravel().tolist()) == ([0] * 4, [-1] * 4)


def test_max_pool_neither_multiplies_nor_pads_without_need():
    graph = graph_for("y = MaxPool <kernel_shape=[2], strides=[2], pads=[0,1]> (x)", {"x": normal(1, 2, 4)})
    assert count(graph.operations)["multiply"] == 0
    assert not any(isinstance(op, Pad) for op in graph.operations)


@pytest.mark.parametrize("storage_order", [0, 1])
def test_max_pool_indices_take_the_first_of_a_tie(storage_order):
    window = attributes(kernel_shape=[3, 2], strides=[2, 1], pads=[1, 1, 1, 0], storage_order=storage_order)
    assert_matches_onnxruntime(
        f"y, i = MaxPool {window} (x)", {"x": normal(2, 3, 5, 4).round()}, outputs="y, i"
    )


def test_an_average_that_runtimes_disagree_on_is_refused():
    window = attributes(kernel_shape=[2], strides=[2], dilations=[2], ceil_mode=1, count_include_pad=1)
    with pytest.raises(TropcError, match="'count_include_pad'"):
        graph_for(f"y = AveragePool {window} (x)", {"x": normal(1, 1, 6)})


@pytest.mark.parametrize("seed", range(60))
def test_transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 4, 2)
    kernel, strides, dilations, extents = rng.integers([[1], [1], [1], [3]], [[5], [4], [4], [6]], (4, rank))
    whole = (extents - 1) * strides + (kernel - 1) * dilations + 1
    padding = [
        {"pads": rng.integers(0, np.tile((whole + 1) // 2, 2)), "output_padding": rng.integers(0, strides)},
        {"output_shape": whole - rng.integers(0, whole - extents + 1)},
        {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER"]) if (kernel >= strides).all() else "VALID"},
    ][seed % 3]
    settings = attributes(group=groups, strides=strides, dilations=dilations, **padding)
    body = f"y = ConvTranspose {settings} (x, w, b)"
    inputs, weights = (
        {"x": normal(2, 2 * groups, *extents)},
        {"w": normal(2 * groups, 3, *kernel), "b": normal(3 * groups)},
    )
    if seed % 4 == 0:
        inputs["x"].flat[rng.integers(inputs["x"].size)] = np.inf
    if seed % 2:
        inputs, weights = inputs | weights, {}
    assert_matches_onnxruntime(body, inputs, **weights)


def test_transposed_convolution_multiplies_no_stuffed_zeros():
    x, w = normal(1, 3, 8, 8), normal(3, 5, 2, 2)
    graph = graph_for("y = ConvTranspose <strides=[2,2]> (x, w)", {"x": x}, w=w)
    assert sum(isinstance(op, Convolution) for op in graph.operations) == 1
    assert count(graph.operations)["multiply"] == 64 * w.size


TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
FILTERS = [
    *({"nearest_mode": mode} for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    {"mode": "linear", "antialias": 1, "exclude_outside": 1},
]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_resize(settings, transform):
    node, inputs = (
        f"y = Resize {attributes(coordinate_transformation_mode=transform, **settings)}",
        {"x": normal(1, 2, 6, 10)},
    )
    for scales in ([2, 3], [0.5, 0.7], [1.5, 0.6], [1, 1.25]):
        assert_matches_onnxruntime(f'{node} (x, "", s)', inputs, s=np.float32([1, 1, *scales]))
    for sizes in ([12, 5], [1, 13], [4, 15]):
        assert_matches_onnxruntime(f'{node} (x, "", "", s)', inputs, s=np.int64([1, 2, *sizes]))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("call", "opset", "scales"),
    [
        ('Upsample <mode="{}", scales=[1.0, 1.0, 2.0, 1.5]> (x)', 7, []),
        ('Upsample <mode="{}"> (x, s)', 9, [1, 1, 2.5, 3]),
        ('Resize <mode="{}"> (x, s)', 10, [1, 1, 0.6, 1.7]),
        ('Resize <mode="{}"> (x, none, s)', 11, [1, 1, 0.6, 1.7]),
    ],
)
def test_resizing_in_old_opsets(call, opset, scales, mode):
    weights = {"s": np.float32(scales), "none": np.float32([])}
    assert_matches_onnxruntime("y = " + call.format(mode), {"x": normal(1, 2, 7, 6)}, opset, **weights)


def test_whole_nearest_upscaling_is_a_view():
    graph = graph_for('y = Resize (x, "", s)', {"x": normal(1, 2, 7, 5)}, s=np.float32([1, 1, 2, 3]))
    assert not any(isinstance(op, Gather) for op in graph.operations)
    assert not any(count(graph.operations).values())
