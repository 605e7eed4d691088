import numpy as np
import onnxruntime
import pytest

from tests.models import normal, parse
from tropc.ir.counts import count
from tropc.ir.reference import run_graph
from tropc.pipeline import load_graph

NORM = "BatchNormalization ({}, scale, shift, mean, variance)"
TROPICAL = 'ai.tropc.TropicalConv <window="max", channel="sum">'
WEIGHTS = {
    **{name: normal(4, seed=seed) for seed, name in enumerate(["b", "scale", "shift", "mean"])},
    "variance": normal(4, seed=9) ** 2,
    "far": np.float32(1e3),
    "far_mean": np.full(4, 1e3, np.float32),
    "w": normal(4, 4, 3, 3),
    "depthwise": normal(4, 1, 3, 3),
    "dense": normal(4, 100),
    "per_channel": normal(4, 1, 1),
    "per_column": normal(3),
}


@pytest.fixture
def path_of(save):
    def path_of(body):
        model = parse(f"m (float[2,4,5,5] x) => (float y) {{ {body} }}", **WEIGHTS)
        model.graph.output[0].type.tensor_type.ClearField("shape")
        return save(model)

    return path_of


def multiplies_beside_the_contraction(graph):
    own = sum(op.output.size * op.channels * op.taps for op in graph.operations if hasattr(op, "arithmetic"))
    return count(graph.operations)["multiply"] - own


@pytest.mark.parametrize(
    ("body", "folds"),
    [
        (f"a = Conv (x, w)  y = {NORM.format('a')}", True),
        (f"a = Conv <pads=[1,1,1,1]> (x, w, b)  n = {NORM.format('a')}  y = Relu (n)", True),
        (f"a = Conv <group=4> (x, depthwise, b)  y = {NORM.format('a')}", True),
        (f"f = Flatten (x)  a = Gemm <transB=1> (f, dense, b)  y = {NORM.format('a')}", True),
        ("a = Conv (x, w, b)  s = Sub (per_channel, a)  y = Div (s, per_channel)", True),
        (f"n = {NORM.format('x')}  y = Conv (n, w, b)", True),
        (f"n = {NORM.format('x')}  f = Flatten (n)  y = Gemm <transB=1> (f, dense, b)", True),
        (f"n = {NORM.format('x')}  y = Conv <pads=[1,1,1,1]> (n, w)", False),
        (f"a = Conv (x, w)  n = {NORM.format('a')}  y = Add (n, a)", False),
        (f"a = Conv (x, w)  r = Relu (a)  y = {NORM.format('r')}", False),
        ("a = Conv (x, w)  y = Mul (a, per_column)", False),
        ("a = Conv (x, w)  y = Div (per_channel, a)", False),
        ("a = Conv (x, w)  y = Mul (a, a)", False),
        ("s = Sub (x, far)  d = Div (s, per_channel)  y = Conv (d, w)", True),
        ("n = BatchNormalization (x, scale, shift, far_mean, variance)  y = Conv (n, w)", False),
    ],
)
def test_folding_keeps_the_result(path_of, body, folds):
    path, x = path_of(body), normal(2, 4, 5, 5)
    graph = load_graph(path)
    assert (multiplies_beside_the_contraction(graph) == 0) == folds
    want = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(run_graph(graph, [x]), want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "body",
    [f"a = {TROPICAL} (x, w)  y = {NORM.format('a')}", f"n = {NORM.format('x')}  y = {TROPICAL} (n, w)"],
)
def test_a_tropical_layer_takes_no_factor(path_of, body):
    operations = load_graph(path_of(body)).operations
    assert sorted(op.kind for op in operations) == ["BatchNormalization", "TropicalConv"]


@pytest.mark.parametrize("body", ["a = Mul (x, s)  y = MatMul (a, w)", "a = MatMul (x, w)  y = Mul (a, s)"])
@pytest.mark.parametrize(
    ("x", "s", "w", "want"), [(1, 2, np.inf, np.inf), (1e-30, 1e20, 1e20, 2e10), (1e30, 1e-25, 1e-25, 2e-20)]
)
def test_nothing_is_folded_that_float32_cannot_hold(save, body, x, s, w, want):
    weights = {"s": np.float32(s), "w": np.full((2, 1), w, "f")}
    graph = load_graph(save(parse(f"m (float[1,2] x) => (float[1,1] y) {{ {body} }}", **weights)))
    np.testing.assert_allclose(*run_graph(graph, [np.full((1, 2), x, "f")]), want, 1e-6)
