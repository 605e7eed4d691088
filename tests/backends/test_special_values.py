"""Small cases with known answers, for the kinds of fault that compilers have shipped."""

import numpy as np
import pytest

from tests.models import parse
from tropc.runtime import load

INF, NAN = np.inf, np.nan
CONV = "ai.tropc.TropicalConv"


@pytest.fixture(params=["native", "x86", "arm", "cuda"])
def run(request, build):
    """The `x86` bundle runs in the emulator, and so on its SSE2 path."""

    def run(body, x, **weights):
        x = np.float32(x)
        arrays = {name: np.float32(values) for name, values in weights.items()}
        model = parse(f"m (float{list(x.shape)} x) => (float y) {{ {body} }}", **arrays)
        bundle = build(model, request.param, cpu="sm_87" if request.param == "cuda" else None)
        return load(bundle, device=None if request.param == "native" else "emulator")(x)

    return run


@pytest.mark.parametrize(("pad_value", "expected"), [("", -1), (", pad_value=0.0", 0)])
def test_zero_padding_is_not_ignored_padding(run, pad_value, expected):
    body = f'y = {CONV} <window="max", channel="sum", pads=[1,1,1,1], strides=[2,2]{pad_value}> (x, w)'
    assert (run(body, -np.ones((1, 1, 2, 2)), w=np.zeros((1, 1, 2, 2))) == expected).all()


@pytest.mark.parametrize("middle", [5e4, 3e38, INF, NAN])
def test_a_masked_tap_is_skipped_whatever_the_input_holds(run, middle):
    body = f'y = {CONV} <window="max", channel="sum"> (x, w)'
    assert run(body, [[[0, middle, 0]]], w=[[[0, -INF, 0]]]).item() == 0


@pytest.mark.parametrize("weight", [INF, NAN])
def test_ignored_padding_is_skipped_whatever_the_weight_holds(run, weight):
    body = f'y = {CONV} <window="max", channel="sum", pads=[1,0]> (x, w)'
    np.testing.assert_array_equal(run(body, [[[1, 2]]], w=[[[weight, 10]]]), [[[11, weight]]])


def test_an_even_kernel_is_not_flipped(run):
    body = f'y = {CONV} <window="max", channel="sum"> (x, w)'
    hot = np.full((1, 1, 3, 3), -INF)
    hot[0, 0, 1, 1] = 0
    assert run(body, hot, w=[[[[1, 2], [3, 4]]]]).tolist() == [[[[4, 3], [2, 1]]]]


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_nan_does_not_depend_on_position(run, reduce):
    x = np.ones((40, 40))
    np.fill_diagonal(x, NAN)
    assert np.isnan(
        run(f'y = ai.tropc.TropicalMatMul <reduce="{reduce}"> (x, w)', x, w=np.zeros((40, 1)))
    ).all()


def test_opposite_infinities_meet_as_nan_in_a_product(run):
    y = run('y = ai.tropc.TropicalMatMul <reduce="max"> (x, w)', [[INF, 1], [-INF, 1]], w=[[-INF], [2]])
    np.testing.assert_array_equal(y, [[NAN], [3]])


def test_nan_from_a_channel_sum_survives_the_fused_activation_and_the_next_layer(run):
    body = f"""a = {CONV} <window="max", channel="sum"> (x, w)  b = Relu (a)
               y = {CONV} <window="min", channel="min"> (b, v)"""
    y = run(body, [[[INF, 1, 2], [-INF, 1, 2]]], w=np.zeros((1, 2, 1)), v=np.zeros((1, 1, 2)))
    np.testing.assert_array_equal(y, [[[NAN, 2]]])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Relu (x)", [NAN, INF, 0, 0, 7]),
        ("y = Clip (x, zero, six)", [NAN, 6, 0, 0, 6]),
        ("y = Max (zero, x)", [NAN, INF, 0, 0, 7]),
        ("y = Min (x, nan)", [NAN] * 5),
        ("n = Neg (x)  y = Max (x, n)", [NAN, INF, INF, 2, 7]),
        ("y = Mul (x, zero)", [NAN, NAN, NAN, 0, 0]),
        ("y = Sub (x, x)", [NAN, NAN, NAN, 0, 0]),
        ("y = Div (x, x)", [NAN, NAN, NAN, 1, 1]),
        ("y = LeakyRelu <alpha=0.5> (x)", [NAN, INF, -INF, -1, 7]),
    ],
)
def test_elementwise_operators_follow_ieee(run, body, expected):
    y = run(body, [NAN, INF, -INF, -2, 7] * 7, zero=0, six=6, nan=NAN)
    np.testing.assert_array_equal(y, expected * 7)


@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize("sign", [1, -1])
def test_comparisons_are_exact_for_either_sign_and_for_neighbouring_floats(run, reduce, sign):
    """Some CPUs get integer comparisons of the floats' bits."""
    steps = np.random.default_rng(0).integers(0, 4, (20, 72)).astype(np.int32)
    x = sign * (steps + np.float32([1, 0, 3e38, 1e-40]).repeat(5).view(np.int32)[:, None]).view(np.float32)
    y = run(f'y = ai.tropc.TropicalMatMul <reduce="{reduce}"> (x, w)', x, w=np.zeros((72, 16)))
    np.testing.assert_array_equal(y, getattr(x, reduce)(1, keepdims=True).repeat(16, 1))
