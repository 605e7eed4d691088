import math

import numpy as np
import pytest
import torch

from tests import formulas
from tests.nn.reference import LAYERS, NUMPY_MODES, assert_same_gradients, autograd_conv, numpy_conv, sample
from tropc import TropcError
from tropc.nn import compiled, contraction, conv_op, matmul_op
from tropc.nn.functional import tropical_conv, tropical_matmul

MODES = ["ignore", "zeros", *NUMPY_MODES]
PRODUCTS = [
    ((3, 4), (4, 5)),
    ((9, 4), (4, 2)),
    ((4,), (4,)),
    ((4,), (2, 4, 5)),
    ((2, 3, 4), (4,)),
    ((2, 1, 3, 4), (5, 4, 2)),
    ((2, 3, 1, 2, 4), (3, 2, 4, 5)),
    ((3, 1), (1, 2)),
    ((0, 4), (4, 2)),
    ((3, 4), (0, 4, 2)),
]


@pytest.fixture(params=["kernels", "one tile", "many tiles"])
def path(request, monkeypatch):
    if request.param != "kernels":
        monkeypatch.setattr(compiled, "target", lambda: None)
        monkeypatch.setattr(contraction, "_CPU_TILE", 1 << 19 if request.param == "one tile" else 300)
        monkeypatch.setattr(contraction, "_SHORTEST_RUN", 7)


def random_conv(seed, special_inputs, special_weights):
    rng = np.random.default_rng(seed)
    window, channel = LAYERS[seed % 6]
    rank, groups, channels, filters = rng.integers(1, 4, 4).tolist()
    identity = formulas.IDENTITIES[window]
    x = sample(rng, (2, groups * channels, *rng.integers(5, 7, rank)), special_inputs * (seed % 4 > 0))
    kernel = rng.integers(1, 4 if rank < 3 else 3, rank)
    w = sample(rng, (groups * filters, channels, *kernel), (identity, *special_weights) * (seed % 7 > 2), 0.2)
    settings = {
        "stride": rng.integers(1, 4, rank).tolist(),
        "padding": rng.integers(0, 4 if rank < 3 else 2, rank).tolist(),
        "dilation": rng.integers(1, 3, rank).tolist(),
        "groups": groups,
        "window": window,
        "channel": channel,
        "padding_mode": MODES[seed % 5] if seed < 30 else "ignore",
    }
    if seed >= 48:
        settings["scale"] = sample(rng, w.shape[:2])
    return (x, w, sample(rng, len(w))), settings


@pytest.mark.parametrize("seed", range(66))
def test_conv_matches_the_formula(seed, path):
    special = (np.inf, -np.inf) * 3 + (np.nan,)
    operands, settings = random_conv(seed, special, special)
    y = tropical_conv(*operands, **settings)
    np.testing.assert_array_equal(y.detach().numpy(), numpy_conv(*operands, **settings), strict=True)


@pytest.mark.parametrize("seed", range(66))
def test_conv_gradient_goes_to_the_first_winner(seed, path):
    operands, settings = random_conv(seed, (), ())
    leaves = [*operands, settings["scale"]] if "scale" in settings else operands
    assert_same_gradients(tropical_conv(*operands, **settings), autograd_conv(*operands, **settings), leaves)


@pytest.mark.parametrize(("window", "channel"), LAYERS)
def test_the_first_nan_takes_the_gradient(window, channel):
    rng = np.random.default_rng(1)
    operands = sample(rng, (2, 3, 9), (np.nan,), 0.3), sample(rng, (2, 3, 3)), sample(rng, 2)
    settings = {"stride": [1], "padding": [1], "dilation": [1], "groups": 1, "padding_mode": "ignore"}
    settings |= {"window": window, "channel": channel}
    assert_same_gradients(
        tropical_conv(*operands, **settings), autograd_conv(*operands, **settings), operands
    )


def test_a_skipped_tap_does_not_win_a_tie_at_infinity():
    x = torch.full((1, 1, 2), -math.inf, requires_grad=True)
    w = torch.tensor([[[0, -math.inf, 0]]], requires_grad=True)
    tropical_conv(x, w, padding=1, window="max").backward(torch.tensor([[[1.0, 10.0]]]))
    assert x.grad.tolist() == [[[10, 1]]]
    assert w.grad.tolist() == [[[10, 0, 1]]]


@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize(("left", "right"), PRODUCTS)
def test_matmul_matches_the_formula(left, right, reduce, path):
    rng = np.random.default_rng(len(left))
    a, b = (sample(rng, shape, (np.inf, -np.inf, np.nan)).detach() for shape in (left, right))
    expected = formulas.tropical_matmul(a.numpy(), b.numpy(), reduce)
    np.testing.assert_array_equal(tropical_matmul(a, b, reduce).numpy(), expected, strict=True)


@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize(("left", "right"), PRODUCTS)
def test_matmul_gradient_goes_to_the_first_winner(left, right, reduce, path):
    rng = np.random.default_rng(len(right))
    a, b = (sample(rng, shape, (formulas.IDENTITIES[reduce],), 0.3) for shape in (left, right))
    sums = torch.atleast_2d(a)[..., None] + (b if b.ndim > 1 else b[:, None])[..., None, :, :]
    expected = getattr(sums, reduce)(-2).values.view((a @ b).shape)
    assert_same_gradients(tropical_matmul(a, b, reduce), expected, (a, b))


def test_strided_operands_equal_their_copies():
    rng = np.random.default_rng(0)
    x, w = sample(rng, (2, 9, 5, 3)), sample(rng, (3, 2, 3, 4))
    views = x.permute(0, 3, 1, 2)[:, :, ::2], w.permute(3, 2, 1, 0)
    actual = tropical_conv(*views, padding=1, window="max", channel="max")
    expected = tropical_conv(*(view.contiguous() for view in views), padding=1, window="max", channel="max")
    assert torch.equal(actual, expected)
    assert_same_gradients(actual, expected, (x, w))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_types_keep_long_gradient_sums(dtype):
    x = torch.ones(1, 1, 4097, dtype=dtype)
    w = torch.tensor([[[0, 1]]], dtype=dtype, requires_grad=True)
    y = tropical_conv(x, w, window="max")
    y.sum().backward()
    torch.testing.assert_close(y, torch.full((1, 1, 4096), 2, dtype=dtype))
    assert w.grad.tolist() == [[[0, 4096]]]


def test_operators_are_registered_for_tracing_and_compiling():
    rng = np.random.default_rng(0)
    x, w, b = sample(rng, (2, 4, 5)), sample(rng, (2, 2, 3)), sample(rng, 2)
    torch.library.opcheck(conv_op.conv, (x, w, b, "min", "sum", [2], [1], [1, 0], 2, None))
    scale = sample(rng, (2, 2))
    torch.library.opcheck(conv_op.conv, (x.detach(), w, None, "min", "sum", [1], [2], [0, 1], 2, 0.0, scale))
    torch.library.opcheck(matmul_op.matmul, (x, sample(rng, (5, 3)), "max"))
    torch.library.opcheck(matmul_op.matmul, (x, sample(rng, (30, 5)).detach().t().requires_grad_(), "max"))


@pytest.mark.parametrize(
    ("x", "w", "settings", "message"),
    [
        ((1, 1, 5), (2, 4, 3), {}, "expected 4 input channels"),
        ((1, 1, 4, 5), (2, 4, 3), {}, "must have 3 axes"),
        ((1, 4, 5), (2, 4), {}, "1 to 3 kernel axes"),
        ((1, 4, 5), (3, 2, 3), {"groups": 2}, "must divide the 3 output"),
        ((1, 4, 5), (2, 4, 3), {"bias": torch.zeros(1)}, r"bias must have shape \[2\]"),
        ((1, 4, 5), (2, 4, 3), {"bias": torch.zeros(2, dtype=torch.int32)}, "floating-point"),
        ((1, 4, 5), (2, 4, 3), {"bias": torch.zeros(2, device="meta")}, "one device"),
        ((1, 4, 5), (2, 4, 3), {"scale": torch.zeros(4, 2)}, r"scale must have shape \[2, 4\]"),
        ((1, 4, 5), (2, 4, 3), {"dilation": 3}, "kernel spans 7"),
        ((1, 4, 5), (2, 4, 3), {"padding": 5, "padding_mode": "reflect"}, "at most 4"),
    ],
)
def test_conv_refusals(x, w, settings, message):
    with pytest.raises(TropcError, match=message):
        tropical_conv(torch.zeros(x), torch.zeros(w), **settings)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((2, 1), (3, 2), "inner sizes 1 and 3"),
        ((), (3,), "at least one axis"),
        ((2, 0), (0, 2), "empty"),
        ((2, 1, 3), (4, 3, 1), "do not broadcast"),
    ],
)
def test_matmul_refusals(a, b, message):
    with pytest.raises(TropcError, match=message):
        tropical_matmul(torch.zeros(a), torch.zeros(b))
