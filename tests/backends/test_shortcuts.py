"""Stencils, comparisons on bits and thin products, against the formulas. Which layers get them is tested in
tests/passes/test_shortcuts.py."""

from itertools import product

import numpy as np
import pytest

from tests.backends.test_properties import check_cases
from tests.formulas import tropical_conv, tropical_matmul
from tests.models import normal, parse
from tests.random_layers import Case, random_stencil, side_by_side
from tropc.ir.reference import run_graph
from tropc.pipeline import load_graph

INF, NAN = np.inf, np.nan
CONV = "ai.tropc.TropicalConv"


def on(*builds):
    return pytest.mark.parametrize("options", builds, indirect=True)


@on("native", "avx2", "arm")
def test_random_stencils_match_the_formula(build, load, options, force, random):
    force(lambda layout: layout.stencils, random)
    cases = [random_stencil(random) for _ in range(5)]
    check_cases(load(build(side_by_side(cases), **options)), cases, random)


def dilation(w, shape, **attributes):
    attributes = {"window": "max", "channel": "max", "group": len(w)} | attributes
    return Case("TropicalConv", {"x": normal(1, len(w), *shape), "w": np.float32(w)}, ["x"], attributes)


@on("native", "sse2")
def test_flat_boxes_in_several_passes_match_the_formula(build, load, options, force):
    random = np.random.default_rng(0)
    force(lambda layout: len(layout.stencils) > 1, random)
    cases = [
        dilation(np.zeros((1, 1, 11, 23)), (19, 70), pads=[5, 11, 5, 11]),
        dilation(np.full((2, 1, 3, 10), 0.1), (9, 50), pads=[2, 0, 0, 7], strides=[2, 3], pad_value=0.5),
        dilation(np.zeros((1, 1, 67)), (300,), pads=[9, 30], dilations=[2], window="min"),
    ]
    check_cases(load(build(side_by_side(cases), **options)), cases, random)


def is_interleaved(layout):
    return any(stencil.interleaved for stencil in layout.stencils)


@on("native", "sse2 on wide layouts", "arm")
def test_interleaved_stencils_match_the_formula(build, load, options, force):
    random = np.random.default_rng(0)
    force(is_interleaved, random)
    gapped = np.where([[1, 1, 1, 0, 1, 1], [0, 0, 1, 1, 0, 0]], normal(1, 1, 2, 6), -INF)
    summed = {"window": "min", "channel": "sum", "strides": [2, 2], "pads": [1, 2, 0, 2]}
    cases = [
        dilation(normal(2, 1, 3, 3), (9, 37), pads=[1, 1, 1, 1], strides=[2, 2]),
        dilation(gapped, (4, 11), pads=[0, 3, 1, 4], strides=[1, 2], pad_value=0.5),
        dilation(np.ones((1, 1, 2, 5)), (5, 3), pads=[0, 2, 0, 2], strides=[2, 2]),
        dilation(normal(1, 1, 23), (101,), strides=[4], window="min"),
        dilation(normal(1, 1, 5), (50,), strides=[3], pads=[2, 2]),
        Case("TropicalConv", {"x": normal(1, 3, 6, 20), "w": normal(2, 3, 2, 3)}, ["x"], summed),
    ]
    check_cases(load(build(side_by_side(cases), **options)), cases, random)


@on("native", "avx2")
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_stencil_finds_nan_wherever_it_lies(build, load, options, force, interleaved):
    force(
        lambda each: len(each.stencils) == 1 and is_interleaved(each) == interleaved, np.random.default_rng(0)
    )
    corners = np.where(np.eye(3)[::-1], normal(1, 1, 3, 3), -INF)
    cases = [
        dilation(normal(1, 1, 3, 3), (7, 53), pads=[1, 1, 1, 1]),
        dilation(normal(1, 1, 2, 5), (7, 53), strides=[2, 2], dilations=[1, 3]),
        dilation(corners, (7, 53), pads=[0, 2, 1, 0], strides=[1, 3]),
    ]
    if interleaved:
        cases = [dilation(normal(1, 1, 2, 5), (7, 53), pads=[0, pad] * 2, strides=[2, 2]) for pad in (0, 3)]
    network = load(build(side_by_side(cases), **options))
    for place in range(7 * 53):
        x = normal(1, 1, 7, 53)
        x.flat[place] = NAN
        for case, got in zip(cases, network.run([x] * len(cases)), strict=True):
            np.testing.assert_array_equal(got, case.expected({"x": x}), f"{case} with NaN at {place}")


@on("native", "avx2")
def test_thin_products_match_the_formula(build, load, options, force):
    random = np.random.default_rng(0)
    force(lambda layout: layout.streams and layout.streams[0].drops_nan, random)
    cases = [
        Case("TropicalMatMul", {"a": normal(m, k), "b": normal(k, n)}, list(fed), {"reduce": reduce})
        for m, k, n, fed, reduce in [
            (3, 130, 531, "ab", "max"),
            (209, 117, 3, "ab", "min"),
            (209, 117, 3, "a", "max"),
            (1, 250, 300, "a", "min"),
        ]
    ]
    check_cases(load(build(side_by_side(cases), **options)), cases, random)


def awkward(*shape):
    """Mostly negative, so that many totals are too, with both zeros and the least floats."""
    values = np.float32([-1, -2, -3, -4, -3e38, -1e-45, -0.0, 0.0, 1e-45, 0.5])
    odds = np.array([30, 30, 30, 30, 30, 1, 1, 1, 1, 1])
    return np.random.default_rng(shape).choice(values, shape, p=odds / odds.sum())


@on("native", "avx2", "sse2 on wide layouts")
def test_max_max_under_a_relu_has_the_reference_s_bits(build, load, options):
    w, v, b = awkward(20, 2, 3, 3) * 0, awkward(30, 20) * 0, -np.abs(normal(20))
    w[:, :, 0, 0] = -INF
    body = f"""a = {CONV} <window="max", channel="max", pads=[1,1,1,1]> (x, w)  y = Relu (a)
               c = ai.tropc.TropicalMatMul <reduce="max"> (x, v)  d = Add (c, b)  z = Relu (d)"""
    model = parse(f"m (float[1,2,9,30] x) => (float y, float z) {{ {body} }}", w=w, v=v, b=b)
    network = load(build(model, **options))
    for special in (-1, INF, -INF, NAN, -NAN):
        x = awkward(1, 2, 9, 30)
        x.flat[::101] = special
        totals = (
            tropical_conv(x, w, window="max", channel="max", pads=[1] * 4),
            tropical_matmul(x, v, "max") + b,
        )
        for got, total in zip(network(x), totals, strict=True):
            np.testing.assert_array_equal(got, np.maximum(total, 0))
            if "cpu" in options and np.isfinite(special):
                assert not np.signbit(got).any()


@on("native", "avx2")
def test_long_reductions_keep_their_bits_wherever_their_totals_pass_zero(build, load, options, force):
    """All terms are on the near side of zero up to some step, or in one column up to the last."""
    force(lambda layout: layout.schedule == "channel-tiled", np.random.default_rng(0))
    body = """y = ai.tropc.TropicalMatMul <reduce="max"> (a, b)
              z = ai.tropc.TropicalMatMul <reduce="min"> (c, d)"""
    inputs = "float[5,131] a, float[131,32] b, float[5,131] c, float[131,32] d"
    network = load(build(parse(f"m ({inputs}) => (float y, float z) {{ {body} }}"), **options))
    for step, columns in product((0, 31, 32, 70, 130, 131), (32, 31)):
        a, b = awkward(5, 131) * np.float32(1e-38), -5 - np.abs(normal(131, 32))
        b[step:, :columns] = 3 * normal(131 - step, columns) + 3
        b[:, 3], b[step:, 3], b[1::7, 5] = -1, -INF if columns < 32 else 9, -INF
        y, z = network(a, b, -a, -b)
        np.testing.assert_array_equal(y, tropical_matmul(a, b, "max"))
        np.testing.assert_array_equal(z, -y)


@on("native")
def test_layers_behind_a_relu_match_the_formula(build, load, options):
    """Their totals are not negative, or for the last, not known to be so."""
    x, w = normal(1, 5, 9, 20), normal(17, 5, 3, 3)
    layers = [("max", "max", w), ("min", "sum", np.abs(w)), ("min", "max", np.abs(w)), ("max", "max", w - 5)]
    body = " ".join(
        f'y{n} = {CONV} <window="{window}", channel="{channel}", pads=[1,1,1,1]> (r, w{n})'
        for n, (window, channel, _) in enumerate(layers)
    )
    model = parse(
        f"m (float[1,5,9,20] x) => (float y0, float y1, float y2, float y3) {{ r = Relu (x) {body} }}",
        **{f"w{n}": weights for n, (*_, weights) in enumerate(layers)},
    )
    for got, (window, channel, weights) in zip(load(build(model, **options))(x), layers, strict=True):
        want = tropical_conv(np.maximum(x, 0), weights, window=window, channel=channel, pads=[1] * 4)
        np.testing.assert_allclose(got, want, rtol=1e-6 if channel == "sum" else 0)


@on("native")
def test_a_flat_window_beside_a_relu_is_not_compared_as_integers(build, load, options, force):
    """Its winner is found before the weight lifts it above zero."""
    force(lambda layout: layout.stencils, np.random.default_rng(0))
    layer = f'{CONV} <window="max", channel="max", pads=[1,1,1,1]>'
    body = f"a = {layer} (x, w)  y = Relu (a)  r = Relu (x)  z = {layer} (r, w)"
    x, w = -np.abs(normal(1, 1, 9, 40)), np.full((1, 1, 3, 3), 5, np.float32)
    x[..., :3, :] = -0.0
    y, z = load(build(parse(f"m (float[1,1,9,40] x) => (float y, float z) {{ {body} }}", w=w), **options))(x)
    np.testing.assert_array_equal(y, tropical_conv(x, w, window="max", channel="max", pads=[1] * 4))
    assert (z == 5).all()


@on("native", "arm")
def test_pooling_as_a_flat_layer_keeps_every_value(build, load, options, save):
    body = """y = MaxPool <kernel_shape=[9,13], pads=[4,6,4,6]> (x)
              p = MaxPool <kernel_shape=[7,6], strides=[2,2], dilations=[1,2], ceil_mode=1> (x)
              z = Neg (p)"""
    model = parse(f"m (float[1,2,20,45] x) => (float y, float z) {{ {body} }}")
    network, graph = load(build(model, **options)), load_graph(save(model))
    for special in (-0.0, 1e-45, INF, -INF, NAN):
        x = -np.abs(normal(1, 2, 20, 45))
        x.flat[::211] = special
        for got, want in zip(network(x), run_graph(graph, [x]), strict=True):
            np.testing.assert_array_equal(got, want)
            np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))
