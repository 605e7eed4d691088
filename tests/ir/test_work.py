"""Each layer's work, against formulas that are worked out here from the shapes alone."""

import numpy as np
import pytest

from tests import model_set
from tests.models import normal, parse
from tests.random_transforms import random_weights
from tropc.backends.targets import NEON
from tropc.description import describe_layers
from tropc.ir.counts import over_types
from tropc.passes.words import in_words
from tropc.pipeline import load_approximated
from tropc.precision.options import Numerics

# 8 channels of 6x6 in, 5 of 4x4 out, through 3x3 windows.
X, E, C, K, W = 8 * 6 * 6, 5 * 4 * 4, 8, 9, 5 * 8 * 9


def layers_of(path, precision="fp32", mul_free=False):
    numerics = Numerics.of(precision, None, (-1, 1) if precision.startswith("int") else None, mul_free)
    graph, _ = load_approximated(path, None, numerics)
    return {layer["name"]: layer for layer in describe_layers(graph, in_words(graph, NEON.unit))}


@pytest.fixture
def work(save):
    def work(body, precision="fp32", mul_free=False, x="1,8,6,6", y="float", **weights):
        weights = {"w": normal(5, 8, 3, 3) / 8, "b": normal(5), "s": normal(5, 1, 1)} | weights
        path = save(parse(f"m (float[{x}] x) => ({y} y) {{ {body} }}", **weights))
        return {name: layer["work"] for name, layer in layers_of(path, precision, mul_free).items()}

    return work


def counted(view):
    pairs = ((dtype, kind, n) for dtype, kinds in view["operations"].items() for kind, n in kinds.items())
    return {f"{dtype} {kind}": n for dtype, kind, n in pairs if n}


def tropical(channel="sum", inputs="x, w"):
    return f'[layer] y = ai.tropc.TropicalConv <window="max", channel="{channel}"> ({inputs})'


def test_a_tropical_layer_stands_beside_the_ordinary_one_of_its_shape(work):
    layer = work(tropical(inputs="x, w, b, factors"), factors=normal(5, 8))["layer"]
    assert layer["compiled"] == layer["written"]
    assert counted(layer["written"]) == {
        "float32 add": E * C * K + E * (C - 1) + E,
        "float32 compare": E * C * (K - 1),
        "float32 multiply": E * C,
    }
    assert (layer["written"]["weight_bytes"], layer["written"]["moved_bytes"]) == (
        4 * (W + 5 + 40),
        4 * (X + W + 5 + 40 + E),
    )
    assert layer["ordinary"] == work("[layer] y = Conv (x, w, b)")["layer"]["written"]
    assert counted(layer["ordinary"]) == {"float32 add": E * C * K, "float32 multiply": E * C * K}
    assert "ordinary_narrow" not in layer


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_integer_layers_are_counted_in_the_types_that_their_kernels_use(work, precision):
    layer, size = work(tropical(), precision)["layer"], np.dtype(precision).itemsize
    assert layer["written"] == work(tropical())["layer"]["written"]
    compiled, narrow = counted(layer["compiled"]), counted(layer["ordinary_narrow"])
    assert (compiled[f"{precision} add"], compiled[f"{precision} compare"]) == (E * C * K, E * C * (K - 1))
    assert narrow[f"{precision} multiply"] == E * C * K
    # Both scale their inputs and outputs alike, which takes some more adds.
    assert narrow["int32 add"] - compiled["int32 add"] == E * (C * K - 1) - E * (C - 1)
    assert layer["compiled"]["weight_bytes"] == size * W + 4 * 5  # and one offset for each output channel


def test_one_channel_has_nothing_to_pack_and_is_counted_in_int32(work):
    layer = work(tropical("max"), "int8", x="1,1,6,6", w=normal(5, 1, 3, 3) / 8)["layer"]
    assert "int8 compare" not in counted(layer["compiled"])
    assert counted(layer["compiled"])["int32 add"] >= E * K


def test_shifts_take_the_place_of_multiplies(work):
    two_terms = np.sign(normal(5, 8, 3, 3)) * np.float32(0.625)
    layer = work("[layer] y = Conv (x, w)", mul_free=True, w=two_terms)["layer"]
    assert counted(layer["written"]) == {"float32 add": E * (C * K - 1), "float32 multiply": E * C * K}
    compiled = counted(layer["compiled"])
    assert not any("multiply" in key for key in compiled)
    assert compiled["float32 add"] == E * (2 * C * K - 1)
    assert compiled["int32 shift"] == 2 * E * C * K + 2 * E  # the last two scale each result


def test_what_is_folded_away_counts_as_written_with_the_layer_that_took_it_in(work):
    layers = work(
        """[first] a = ai.tropc.TropicalConv <window="max", channel="max"> (x, one)
           [before] c = Mul (a, t)  [second] d = Conv (c, w)  [after] e = Mul (d, s)  [relu] y = Relu (e)""",
        one=normal(8, 8, 1, 1),
        t=normal(8, 1, 1),
    )
    assert list(layers) == ["first", "second"]
    assert layers["first"]["written"] == layers["first"]["compiled"]
    written, compiled = (counted(layers["second"][view]) for view in ("written", "compiled"))
    assert (written["float32 multiply"], compiled["float32 multiply"]) == (X + E * C * K + E, E * C * K)
    assert written["float32 compare"] == compiled["float32 compare"] == E
    assert layers["second"]["written"]["moved_bytes"] == 4 * (X + 8 + W + 5 + E)


def test_a_collapsed_transform_counts_its_stages_as_written(work):
    radices = [(2, 2)] * 3
    weights = random_weights(np.random.default_rng(0), radices, radices, planes=False)
    layers = work(
        """[layer] a = ai.tropc.CSPNN <semiring="linear"> (x, w0, w1, w2)
           c = Flatten (a)  y = Gather <axis=1> (c, points)""",
        x="1,8,8",
        points=np.array([3, 40]),
        **{f"w{number}": w for number, w in enumerate(weights)},
    )
    written, compiled = (
        sum(over_types(layer[view]["operations"])["multiply"] for layer in layers.values())
        for view in ("written", "compiled")
    )
    assert (written, compiled) == (3 * 64 * 4, 2 * 64)


@pytest.mark.parametrize(
    ("body", "y", "expected", "moved"),
    [
        ("MaxPool <kernel_shape=[3,3]> (x)", "float", {"float32 compare": 128 * 8}, 4 * (X + 128)),
        ("GlobalAveragePool (x)", "float", {"float32 add": 8 * 35, "float32 multiply": 8}, 4 * (X + 8)),
        ("ReduceProd (x)", "float", {"float32 multiply": X - 1}, 4 * (X + 1)),
        ("Exp (x)", "float", {"float32 other": X}, 8 * X),
        ("Less (x, x)", "bool", {"float32 compare": X}, 5 * X),
        ("Cast <to=3> (x)", "int8", {"int8 other": X}, 5 * X),
        ("Concat <axis=1> (x, x)", "float", {}, 12 * X),
        ("Transpose (x)", "float", {}, 0),
    ],
)
def test_other_operations(work, body, y, expected, moved):
    layer = work(f"[layer] y = {body}", y=y)["layer"]
    assert (counted(layer["compiled"]), layer["compiled"]["moved_bytes"]) == (expected, moved)
    assert layer["ordinary"] == layer["written"] == layer["compiled"]


def test_a_gather_moves_only_the_rows_that_it_picks(save):
    model = parse("m (int64[3] x) => (float y) { [layer] y = Gather (table, x) }", table=normal(100, 4))
    work = layers_of(save(model))["layer"]["work"]["compiled"]
    assert (work["weight_bytes"], work["moved_bytes"]) == (1600, 3 * 8 + 2 * 3 * 16)


@pytest.mark.parametrize("case", model_set.CASES, ids=str)
def test_no_option_changes_the_model_as_written(case):
    plain, layers = layers_of(case.file), layers_of(case.file, case.precision, case.mul_free)
    for view in ("written", "ordinary"):
        assert [each["work"][view] for each in layers.values() if each["work"][view]["operations"]] == [
            each["work"][view] for each in plain.values() if each["work"][view]["operations"]
        ]
    assert all(
        over_types(each["work"]["compiled"]["operations"]) == each["counts"] for each in layers.values()
    )
