"""The compiled kernels, on every instruction set that runs here, however the work is cut up."""

import math
import os
import platform
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.nn.reference import LAYERS, assert_same_gradients, autograd_conv, numpy_conv, sample
from tropc import TropcError
from tropc.backends.targets import HOSTS
from tropc.backends.training.kernel import build
from tropc.ir.training import Convolution, Variant
from tropc.nn import compiled, dispatch, kernel_cache
from tropc.nn.functional import tropical_conv, tropical_matmul
from tropc.passes import strips
from tropc.runtime import host

SEEDS = int(os.environ.get("TROPC_TEST_SEEDS", "1"))
RUNNABLE = {
    each.name: replace(target, instruction_sets=(each,))
    for target in HOSTS.values()
    for each in target.instruction_sets
    if host.runs(target.architecture, each.name)
}


@pytest.fixture(autouse=True)
def only_kernels(monkeypatch):
    monkeypatch.setattr(dispatch, "Plain", lambda *_: pytest.fail("the plain path ran"))


@pytest.fixture
def cut_by_chance(monkeypatch):
    """Any number of strips, and threads however little work there is."""
    rng = np.random.default_rng(0)

    def any_strips(layer, threads):
        height = layer.output_size[0]
        return math.ceil(height / rng.choice([height, rng.integers(1, height + 1)]))

    monkeypatch.setattr(strips._Layer, "best_strips", any_strips)
    monkeypatch.setattr(strips, "_SMALLEST_TASK", 1e-9)
    monkeypatch.setattr(compiled, "_plan", strips.plan_strips)


def check_random_layer(rng, window, channel, *, scaled, filters):
    torch.set_num_threads(int(rng.choice([1, 1, 2, 3])))
    rank, channels, groups = int(rng.integers(1, 4)), int(rng.integers(1, 5)), int(rng.choice([1, 1, 2, 5]))
    kernel, dilation, padding = rng.integers(1, 4, rank), rng.integers(1, 3, rank), rng.integers(0, 3, rank)
    kernel[-1] += 1
    size = np.maximum((kernel - 1) * dilation + 1 - 2 * padding, 1) + rng.integers(
        0, (60, 12, 4)[rank - 1], rank
    )
    size[-1] += 8
    x = sample(rng, (int(rng.choice([1, 2, 3, 17, 35][: 6 - rank])), groups * channels, *size))
    masks = (math.inf if window == "min" else -math.inf,) * int(rng.integers(2))
    w = sample(rng, (groups * int(rng.choice(filters)), channels, *kernel), masks, 0.4)
    settings = {
        "stride": rng.integers(1, 4, rank).tolist(),
        "padding": padding.tolist(),
        "dilation": dilation.tolist(),
        "groups": groups,
        "window": window,
        "channel": channel,
        "padding_mode": str(rng.choice(["ignore", "zeros"])),
    }
    operands = leaves = x, w, sample(rng, len(w))
    if scaled:
        settings["scale"] = (sample(rng, w.shape[:2]).detach() + 0.5).requires_grad_()
        leaves += (settings["scale"],)
    y = tropical_conv(*operands, **settings)
    np.testing.assert_array_equal(y.detach().numpy(), numpy_conv(*operands, **settings), strict=True)
    assert_same_gradients(y, autograd_conv(*operands, **settings), leaves)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("window", "channel"), LAYERS)
def test_any_cut_gives_the_formula_and_its_gradient(window, channel, scaled, cut_by_chance):
    rng = np.random.default_rng([LAYERS.index((window, channel)), scaled])
    for _ in range(8 * SEEDS):
        check_random_layer(rng, window, channel, scaled=scaled, filters=[1, 2, 3, 4, 9])


@pytest.mark.parametrize("name", RUNNABLE)
@pytest.mark.parametrize(("window", "channel", "scaled"), [("max", "sum", True), ("min", "max", False)])
def test_every_instruction_set(name, window, channel, scaled, cut_by_chance, monkeypatch):
    monkeypatch.setattr(compiled, "target", lambda: RUNNABLE[name])
    rng = np.random.default_rng(1)
    for _ in range(4 * SEEDS):
        check_random_layer(rng, window, channel, scaled=scaled, filters=[3, 5])


@pytest.mark.parametrize("channel", ["sum", "min"])
def test_the_other_architecture_builds(channel):
    (other,) = (t for t in HOSTS.values() if t.architecture != platform.machine())
    variant = Variant("max", channel, True, True, False, 2, 4, backward=True, to_input=True)
    assert build(variant, replace(other, instruction_sets=other.instruction_sets[:1])).startswith(b"\x7fELF")


@pytest.mark.parametrize("channel", ["sum", "max"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "padding"),
    [
        pytest.param((3, 5, 4, 6), (7, 5, 1, 1), 1, id="one tap"),
        pytest.param((19, 2, 3, 3), (11, 2, 3, 3), 0, id="one point"),
        pytest.param((1, 2, 1, 1, 300), (3, 2, 1, 1, 5), 0, id="leading axes of length 1"),
        pytest.param((1, 1, 40, 40), (3, 1, 17, 17), 2, id="many taps"),
    ],
)
def test_special_shapes(x_shape, w_shape, padding, channel):
    rng, ones = np.random.default_rng(2), [1] * (len(x_shape) - 2)
    operands = sample(rng, x_shape), sample(rng, w_shape, (-np.inf,)), sample(rng, w_shape[0])
    settings = {"stride": ones, "dilation": ones, "padding": [padding] * len(ones), "groups": 1}
    settings |= {"window": "max", "channel": channel, "padding_mode": "ignore"}
    y, expected = tropical_conv(*operands, **settings), autograd_conv(*operands, **settings)
    assert torch.equal(y, expected)
    assert_same_gradients(y, expected, operands)


def test_an_infinite_upstream_gradient_reaches_only_the_winner():
    x, w = torch.tensor([[[0.0, 5.0, 1.0]]], requires_grad=True), torch.zeros(1, 1, 2, requires_grad=True)
    tropical_conv(x, w, window="max").backward(torch.tensor([[[math.inf, 1.0]]]))
    assert x.grad.tolist() == [[[0, math.inf, 0]]]
    assert w.grad.tolist() == [[[1, math.inf]]]


def test_shortest_paths_stay_on_the_kernels(cut_by_chance):
    torch.set_num_threads(2)
    rng = np.random.default_rng(3)
    a, b = (sample(rng, shape, (np.inf,), 0.7) for shape in ((3, 37, 9), (3, 9, 21)))
    y, expected = tropical_matmul(a, b, "min"), (a[..., None] + b[:, None]).min(2).values
    assert torch.equal(y, expected)
    assert_same_gradients(y, expected, (a, b))


def test_new_sizes_and_thread_counts_need_no_new_kernel():
    w = torch.rand(8, 3, 3, 3, requires_grad=True)
    tropical_conv(torch.rand(4, 3, 9, 9), w).sum().backward()
    loaded = kernel_cache.load.cache_info().currsize
    for batch, size, threads in ((1, 9, 1), (33, 9, 2), (2, 50, 2)):
        torch.set_num_threads(threads)
        tropical_conv(torch.rand(batch, 3, size, size), w).sum().backward()
    assert kernel_cache.load.cache_info().currsize == loaded


def test_a_linear_layer_needs_no_new_kernel_for_a_new_batch_size(monkeypatch):
    used, load = set(), kernel_cache.load
    monkeypatch.setattr(kernel_cache, "load", lambda *key: used.add(key) or load(*key))
    for batch in (32, 1, 2, 10, 500):
        tropical_matmul(torch.rand(batch, 20), torch.rand(20, 10, requires_grad=True)).sum().backward()
    assert len(used) == 2


@pytest.mark.parametrize("batch", [1, 3, 64])
@pytest.mark.parametrize("threads", [1, 2, 8])
def test_a_large_layer_has_a_task_for_each_of_pytorchs_threads(batch, threads):
    torch.set_num_threads(threads)
    conv = Convolution("max", "sum", (1, 1), (1, 1), (1,) * 4, 1, None)
    x, w = torch.zeros(batch, 32, 128, 32), torch.zeros(32, 32, 3, 3)
    assert compiled.Compiled.suiting(conv, x, w, None, backward=False).plan.tasks == threads


def test_a_traced_layer_refuses_what_would_overrun_its_kernel():
    x, w = torch.zeros(1, 2, 5), torch.zeros(3, 2, 3)
    for operands in ((x[:, :1], w), (x[..., :2], w), (x, w.half())):
        with pytest.raises(TropcError, match="do not fit"):
            torch.ops.tropc.conv(*operands, None, "max", "sum", [1], [1], [0, 0], 1, None)
