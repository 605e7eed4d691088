import numpy as np
import pytest

from tests.frontend.comparison import graph_for, model_for
from tests.models import normal
from tests.random_layers import sprinkle
from tropc.ir.operations import MatMul
from tropc.ir.reference import run_graph
from tropc.passes.distribute_reductions import distribute_reductions
from tropc.pipeline import load_graph

X = normal(6, 1, 20)
WEIGHTS = {
    "w": normal(7, 20),
    "v": normal(7, 20, seed=1),
    "b": normal(7, 1),
    "bias": normal(6, 7, 1),
    "two": np.float32(2),
    "minus": np.float32(-2),
    "along": normal(20) ** 2,
    "k": np.int64([2]),
}
SUMS = "s = Add (x, w)  t = Sub (v, x)  "


@pytest.mark.parametrize("keep", [0, 1])
@pytest.mark.parametrize(
    ("body", "products"),
    [
        ("u = Concat <axis=2> (s, bias)", 1),
        ("u = Concat <axis=2> (s, t)", 2),
        ("r = Relu (t)  u = Concat <axis=1> (s, r)", 2),
        ("u = Max (s, t)", 2),
        ("u = Add (b, s)", 1),
        ("d = Div (s, two)  e = Sub (d, b)  u = Min (e, two)", 1),
    ],
)
def test_the_products_inside_are_lifted_and_exact(save, body, products, keep):
    body = f"{SUMS} {body}  y = ReduceMax <keepdims={keep}> (u, k)"
    graph = load_graph(save(model_for(body, {"x": X}, **WEIGHTS)))
    assert sum(isinstance(op, MatMul) for op in graph.operations) == products
    assert max(op.output.size for op in graph.operations) < 6 * 7 * 20
    assert not graph.near_misses
    x = sprinkle(np.random.default_rng(0), X, [np.nan, np.inf, -np.inf], 0.03)
    np.testing.assert_array_equal(run_graph(graph, [x]), run_graph(graph_for(body, {"x": x}, **WEIGHTS), [x]))


def test_a_constant_passes_a_sum_once_per_term():
    graph = graph_for(f"{SUMS} u = Sub (s, b)  y = ReduceSum (u, k)", {"x": X}, **WEIGHTS)
    distributed = distribute_reductions(graph)
    assert distributed is not graph
    np.testing.assert_allclose(run_graph(distributed, [X]), run_graph(graph, [X]), atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "u = Mul (s, minus)  y = ReduceMax (u, k)",
        "u = Sub (b, s)  y = ReduceMax (u, k)",
        "u = Mul (s, along)  y = ReduceMax (u, k)",
        "u = Min (s, t)  y = ReduceMax (u, k)",
        "u = Relu (s)  y = ReduceSum (u, k)",
        "u = Relu (s)  m = ReduceMax (u, k)  y = Sub (u, m)",
        "u = Relu (x)  y = ReduceMax (u, k)",
    ],
)
def test_what_does_not_commute_or_gains_nothing_stays(body):
    graph = graph_for(SUMS + body, {"x": X}, **WEIGHTS)
    assert distribute_reductions(graph) is graph
