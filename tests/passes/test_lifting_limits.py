"""What lifting must leave alone, lift only in part, or report."""

from math import inf

import numpy as np
import pytest

from tests.models import normal, parse
from tests.spellings import assert_same_results, imported, selections, tropical_layers
from tropc.ir.graph import NearMiss
from tropc.ir.operations import Convolution
from tropc.passes.lifting import lift, tables
from tropc.passes.lifting.misses import Miss


def reach(*taps, positions=6):
    return np.arange(positions)[:, None] + taps


CONSTANTS = {
    "even": reach(0, 1, 2),
    "w": normal(4, 1, 3, 1, 3),
    "bias": normal(3, 1),
    "kernel": normal(3, 3, 1),
    "ends": np.array([True, False, True]),
    "minus_inf": np.float32(-inf),
    **{f"axis{axis}": [axis] for axis in range(5)},
}
# Axes: output, batch, channel, position, tap.
SUM = "a = Gather <axis=2> (x, even)  s = Add (a, w)"


def graph_of(body, x="2,3,16", outputs="float y", **constants):
    return imported(parse(f"m (float[{x}] x) => ({outputs}) {{ {body} }}", **CONSTANTS | constants))


def lifted_exactly(graph, sums=False):
    lifted = lift(graph)
    assert_same_results(graph, lifted, sums)
    return lifted


BIASED = "c = Conv (x, kernel)  b = Add (c, bias)"
ORDINARY = {
    "max pool": f"{BIASED}  y = MaxPool <kernel_shape=[3], pads=[1,1]> (b)",
    "windows of a biased tensor": f"{BIASED}  a = Gather <axis=2> (b, even)  y = ReduceMax (a, axis3)",
    "slices of a biased tensor": f"{BIASED}  l, r = Split <axis=2, num_outputs=2> (b)  y = Max (l, r)",
    "max over biased channels": f"{BIASED}  y = ReduceMax (b, axis1)",
    "global max": f"{BIASED}  y = ReduceMax (b, axis2)",
    "softmax": f"{BIASED}  y = Softmax <axis=1> (b)",
    "masked softmax": "m = Where (ends, minus_inf, t)  y = Softmax (m)",
    "arg max": f"{BIASED}  i = ArgMax <axis=1> (b)  y = Cast <to=1> (i)",
    "relu and residual": f"{BIASED}  r = Relu (b)  s = Add (r, x)  y = Max (s, x)",
    "windows without weights": "a = Gather <axis=2> (x, even)  y = ReduceMax (a, axis3)",
    "sum of a broadcast sum": f"{SUM}  y = ReduceSum (s, axis4)",
    "centred": "m = ReduceMean (x, axis2)  d = Sub (x, m)  y = ReduceMax (d, axis2)",
    "run-time bias": "u = Unsqueeze (x, axis0)  m = ReduceMean (u, axis3)  s = Add (u, m)"
    "  y = ReduceMax (s, axis2)",
    "copying convolution": "y = Conv (x, copy)",
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_operations_stay_as_they_are(name):
    body = f"t = Transpose <perm=[0,2,1]> (x)  {ORDINARY[name]}"
    graph = graph_of(body, copy=np.eye(3, dtype=np.float32)[..., None])
    lifted = lift(graph)
    assert lifted.operations == graph.pruned().operations
    assert not lifted.near_misses


MAXIMUM = f"{SUM}  [layer] y = ReduceMax (s, axis4)"
FOUR_AXES = "f = Reshape (x, flat)  a = Gather (f, cells)  s = Add (a, w)  [layer] y = ReduceMax (s, taps)"
CELLS = np.lib.stride_tricks.sliding_window_view(np.arange(256).reshape(4, 4, 4, 4), (2, 2, 2, 2))
TWO_FILLS = """
    l = Pad (x, left, one)  a = Add (l, bias)
    r = Pad (x, right)  b = Sub (r, bias)
    [layer] y = Max (a, b)"""
NEAR_MISSES = {
    "uneven taps": (Miss.UNEVEN, MAXIMUM, {"even": reach(0, 1, 9)}),
    "uneven positions": (Miss.UNEVEN, MAXIMUM, {"even": reach(0, 1, 2)[[0, 1, 2, 3, 5]]}),
    "repeated tap": (Miss.REPEATED_TAPS, MAXIMUM, {"even": reach(0, 1, 1)}),
    "locally connected": (Miss.POSITIONAL_WEIGHTS, MAXIMUM, {"w": normal(4, 1, 3, 6, 3)}),
    "sum is an output": (Miss.SUM_IS_READ, MAXIMUM, {"outputs": "float y, float s"}),
    "two fills": (Miss.TWO_FILLS, TWO_FILLS, {"left": [0, 0, 1, 0, 0, 0], "right": [0, 0, 0, 0, 0, 1]}),
    "four axes": (
        Miss.TOO_MANY_AXES,
        FOUR_AXES,
        {"x": "4,4,4,4", "flat": [-1], "cells": CELLS, "w": normal(2, 2, 2, 2), "taps": [4, 5, 6, 7]},
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_and_explained(name):
    miss, body, settings = NEAR_MISSES[name]
    graph = graph_of(body, one=np.float32(1), **settings)
    lifted = lift(graph)
    assert lifted.operations == graph.operations
    assert lifted.near_misses == (NearMiss("layer", miss.value),)


def test_a_layer_beyond_the_size_limit_is_a_near_miss(monkeypatch):
    monkeypatch.setattr(tables, "MAX_ELEMENTS", 100)
    assert lift(graph_of(MAXIMUM)).near_misses == (NearMiss("layer", Miss.TOO_LARGE.value),)


def test_a_layer_is_named_after_its_last_reduction_and_keeps_its_bias_apart():
    graph = graph_of(
        f"{SUM}  m = ReduceMin (s, axis4)  [last] r = ReduceMax (m, axis2)  y = Add (r, bias0)",
        bias0=normal(4, 1, 1, 1, 1),
    )
    *layer, bias = lifted_exactly(graph).operations
    assert {(op.name, op.kind) for op in layer} == {("last", "TropicalConv")}
    assert bias is graph.operations[-1]


@pytest.mark.parametrize("mask", [-1e4, -1e9, 0.5, inf])
@pytest.mark.parametrize("reduction", ["ReduceMax", "ReduceSum"])
def test_a_mask_that_is_not_the_identity_stays_a_floor(mask, reduction):
    body = f"{SUM}  k = Where (ends, mask, s)  m = ReduceMax (k, axis4)  y = {reduction} (m, axis2)"
    graph = graph_of(body, mask=np.float32(mask))
    assert len(tropical_layers(lifted_exactly(graph, sums=reduction == "ReduceSum"))) == 1


def test_a_large_negative_weight_is_only_a_weight():
    (layer,) = tropical_layers(lifted_exactly(graph_of(MAXIMUM, w=np.float32([[[[[-1e4, 0, -1e9]]]]]))))
    assert np.isfinite(layer.w.data).all()


def test_equal_weights_are_still_weights():
    assert not selections(lifted_exactly(graph_of(MAXIMUM, w=np.zeros((4, 1, 3, 1, 3), np.float32))))


def test_a_product_masks_only_if_the_model_did():
    weights = {"x": "2,1,3", "w": np.float32([[0, -inf, 1], [2, 3, 4]])}
    (adds,) = tropical_layers(lifted_exactly(graph_of("s = Add (x, w)  y = ReduceMax (s, axis2)", **weights)))
    body = "s = Add (x, w)  k = Where (ends, s, minus_inf)  y = ReduceMax (k, axis2)"
    (masks,) = tropical_layers(lifted_exactly(graph_of(body, **weights)))
    assert (adds.arithmetic.masks, masks.arithmetic.masks) == (False, True)


WINDOWS = f"{SUM}  m = ReduceMax (s, axis4)"
PARTIAL = {
    "windows are an output too": (f"{WINDOWS}  y = ReduceSum (m, axis2)", {"outputs": "float y, float m"}),
    "activation between the stages": (f"{WINDOWS}  t = Abs (m)  y = ReduceSum (t, axis2)", {}),
    "outputs share their windows": (
        f"{WINDOWS}  t = Mul (m, factors)  y = ReduceSum (t, axis2)",
        {"w": normal(1, 1, 3, 1, 3), "factors": normal(4, 1, 3, 1, 1)},
    ),
    "pooled over positions": (f"{WINDOWS}  y = ReduceMax (m, axis3)", {}),
    "reduced over outputs": (f"{WINDOWS}  y = ReduceMin (m, axis0)", {}),
}


@pytest.mark.parametrize("name", PARTIAL)
def test_only_the_windows_are_lifted(name):
    body, settings = PARTIAL[name]
    lifted = lifted_exactly(graph_of(body, **settings))
    (layer,) = tropical_layers(lifted)
    assert isinstance(layer, Convolution)
    assert (layer.groups, layer.channels, layer.taps) == (3, 1, 3)
    assert not lifted.near_misses


def test_pooling_stays_apart_from_the_layer_before_it():
    body = """
        s = Add (x, w)  m = ReduceMax <keepdims=0> (s, axis2)
        y = MaxPool <kernel_shape=[2], strides=[2]> (m)"""
    lifted = lifted_exactly(graph_of(body, "2,1,3,16", w=normal(4, 3, 1)))
    assert [op.kind for op in selections(lifted)] == ["MaxPool"]
    assert len(tropical_layers(lifted)) == 1


GUARDED = """
    high = Equal (x, plus_inf)  low = Equal (x, minus_inf)  lost = IsNaN (x)
    c1 = Where (high, one, zero)  c2 = Where (low, two, c1)  code = Where (lost, three, c2)
    special = Greater (code, zero)  cleared = Where (special, zero, x)
    codes = Conv (code, copy)  s = Conv (cleared, copy, b)
    t1 = Equal (codes, one)  r1 = Where (t1, plus_inf, s)
    t2 = Equal (codes, two)  r2 = Where (t2, minus_inf, r1)
    t3 = Equal (codes, three)  r3 = Where (t3, not_a_number, r2)
    y = ReduceMax (r3, axis1)"""


@pytest.mark.parametrize(
    ("old", "new", "layers"),
    [
        ("", "", 1),
        ("Where (t1, plus_inf", "Where (t1, minus_inf", 0),
        ("Equal (codes, three)", "Equal (codes, two)", 0),
        ("Equal (x, plus_inf)", "Greater (x, one)", 0),
        ("Conv (code, copy)", "Conv (code, flipped)", 0),
    ],
    ids=["exact", "wrong sign", "loses NaN", "catches finite values", "other taps"],
)
def test_a_guard_around_a_copying_convolution_is_dropped_only_if_it_is_exact(old, new, layers):
    numbers = {"zero": 0, "one": 1, "two": 2, "three": 3, "plus_inf": inf, "not_a_number": np.nan}
    copy = np.eye(3, dtype=np.float32)[:, None]
    constants = {name: np.float32(number) for name, number in numbers.items()}
    graph = graph_of(
        GUARDED.replace(old, new), "2,1,9", copy=copy, flipped=copy[::-1], b=normal(3), **constants
    )
    assert len(tropical_layers(lifted_exactly(graph))) == layers
