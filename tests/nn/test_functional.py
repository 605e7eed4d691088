import itertools
import math

import numpy as np
import pytest
import torch

from tests import formulas
from tropc import TropcError
from tropc.nn import contraction, conv_op, matmul_op
from tropc.nn.functional import tropical_conv, tropical_matmul

LAYERS = list(itertools.product(("min", "max"), ("sum", "min", "max")))
NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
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


@pytest.fixture(params=[1 << 19, 300], ids=["one tile", "many tiles"])
def tiles(request, monkeypatch):
    monkeypatch.setattr(contraction, "_CPU_TILE", request.param)
    monkeypatch.setattr(contraction, "_SHORTEST_RUN", 7)


def sample(rng, shape, special=(), share=0.1):
    """A few small integers, so that sums are exact and ties are everywhere."""
    values = rng.integers(-2, 3, shape).astype(np.float32)
    if special:
        values = np.where(rng.random(shape) < share, rng.choice(np.float32(special), shape), values)
    return torch.from_numpy(values).requires_grad_()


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
    return (x, w, sample(rng, len(w))), settings


def numpy_conv(x, w, b, *, stride, padding, dilation, groups, padding_mode, **reductions):
    x, w, b = (operand.detach().numpy() for operand in (x, w, b))
    if padding_mode in NUMPY_MODES:
        x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], NUMPY_MODES[padding_mode])
        padding = [0] * len(padding)
    geometry = {"strides": stride, "dilations": dilation, "pads": padding * 2, "group": groups}
    pad_value = 0 if padding_mode == "zeros" else None
    return formulas.tropical_conv(x, w, b, pad_value=pad_value, **geometry, **reductions)


def autograd_conv(x, w, b, *, stride, padding, dilation, groups, window, channel, padding_mode):
    """The whole tensor of sums. `Tensor.max(dim)` sends the gradient to the first winner."""
    sides = [side for amount in padding[::-1] for side in (amount, amount)]
    counted = torch.nn.functional.pad(torch.ones_like(x), sides, value=padding_mode != "ignore").bool()
    x = torch.nn.functional.pad(x, sides, padding_mode if padding_mode in NUMPY_MODES else "constant")

    def windows(image):
        for axis, (k, step, gap) in enumerate(zip(w.shape[2:], stride, dilation, strict=True)):
            image = image.unfold(2 + axis, (k - 1) * gap + 1, step)[..., ::gap]
        image = image.flatten(-len(stride)).unflatten(1, (groups, -1))
        return image.repeat_interleave(len(w) // groups, 1)

    identity = formulas.IDENTITIES[window]
    taps = w.view(*w.shape[:2], *[1] * len(stride), -1)
    sums = torch.where(windows(counted) & (taps != identity), windows(x) + taps, identity)
    best = getattr(sums, window)(-1).values
    y = best.sum(2) if channel == "sum" else getattr(best, channel)(2).values
    return y + b.view(-1, *[1] * len(stride))


def assert_same_gradients(actual, expected, operands):
    upstream = sample(np.random.default_rng(0), expected.shape).detach()
    gradients = [torch.autograd.grad(y, operands, upstream) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(48))
def test_conv_matches_the_formula(seed, tiles):
    special = (np.inf, -np.inf) * 3 + (np.nan,)
    operands, settings = random_conv(seed, special, special)
    y = tropical_conv(*operands, **settings)
    np.testing.assert_array_equal(y.detach().numpy(), numpy_conv(*operands, **settings), strict=True)


@pytest.mark.parametrize("seed", range(48))
def test_conv_gradient_goes_to_the_first_winner(seed, tiles):
    operands, settings = random_conv(seed, (), ())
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
def test_matmul_matches_the_formula(left, right, reduce, tiles):
    rng = np.random.default_rng(len(left))
    a, b = (sample(rng, shape, (np.inf, -np.inf, np.nan)).detach() for shape in (left, right))
    expected = formulas.tropical_matmul(a.numpy(), b.numpy(), reduce)
    np.testing.assert_array_equal(tropical_matmul(a, b, reduce).numpy(), expected, strict=True)


@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize(("left", "right"), PRODUCTS)
def test_matmul_gradient_goes_to_the_first_winner(left, right, reduce, tiles):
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
    torch.library.opcheck(matmul_op.matmul, (x, sample(rng, (5, 3)), "max"))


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
