"""Passes that walk along a graph, on chains longer than Python's stack allows, and on many diamonds."""

import inspect
import sys

import numpy as np
import pytest

from tests.frontend.comparison import model_for
from tests.models import normal
from tests.random_transforms import random_weights, transform_model
from tropc.frontend.importer import import_graph
from tropc.ir.builder import Builder
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import InnerProduct, MatMul
from tropc.ir.reference import run_graph
from tropc.passes.cspnn import choose_cspnn_forms
from tropc.pipeline import load_approximated, load_graph
from tropc.precision.options import Numerics

LINKS = 100
X = normal(1, 2, 3, 3).clip(-2, 2)
TURN = "v{1} = Transpose <perm=[0,1,3,2]> (v{0})"
LAYER = 'y = ai.tropc.TropicalConv <window="max", channel="max"> (v{}, w)'


@pytest.fixture(autouse=True)
def small_stack():
    """So that short chains will do."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + LINKS)
    yield
    sys.setrecursionlimit(limit)


def chain(link):
    return "  ".join(link.format(n, n + 1) for n in range(LINKS))


@pytest.mark.parametrize(
    ("precision", "link", "end"),
    [
        ("fp16", TURN, LAYER),
        ("int16", TURN, "y = Identity (v{})"),
        ("int16", "v{1} = Neg (v{0})", "y = ReduceSumSquare (v{})"),
        ("int16", "t{0} = Transpose <perm=[0,1,3,2]> (v{0})  v{1} = Where (mask, v{0}, t{0})", LAYER),
    ],
)
def test_rounding_passes_any_number_of_moves(save, precision, link, end):
    body = f"v0 = Abs (x)  {chain(link)}  {end.format(LINKS)}"
    path = save(model_for(body, {"x": X}, w=normal(2, 2, 1, 1), mask=np.eye(3, k=1, dtype=bool)))
    graph, _ = load_approximated(path, None, Numerics.of(precision, X[None], None, False))
    np.testing.assert_allclose(*run_graph(graph, [X]), *run_graph(load_graph(path), [X]), 1e-3, 5e-3)


def test_a_reduction_rises_through_any_number_of_operations(save):
    x, w = normal(3, 1, 5), normal(4, 5)
    body = f"v0 = Add (x, w)  {chain('v{1} = Add (v{0}, one)')}  y = ReduceMax (v{LINKS}, k)"
    graph = load_graph(save(model_for(body, {"x": x}, w=w, one=np.float32(1), k=np.int64([2]))))
    assert any(isinstance(op, MatMul) for op in graph.operations)
    np.testing.assert_allclose(*run_graph(graph, [x]), (x + w).max(2, keepdims=True) + LINKS, 1e-5)


def test_a_transform_sees_its_points_through_any_number_of_operations():
    radices, x = [(2, 2), (2, 2)], normal(1, 4, 4)
    weights = random_weights(np.random.default_rng(0), radices, radices, planes=False)
    stages = import_graph(transform_model(weights), {"x": x.shape})
    builder, y = Builder("tail", "Tail", "y"), stages.outputs[0].value
    for _ in range(LINKS):
        y = builder.transpose(y, [0, 2, 1])
    for _ in range(LINKS):
        y = builder.apply("negative", y)
    y = builder.slice(y, {1: range(1), 2: range(1, 2)})
    graph = Graph(stages.inputs, (*stages.operations, *builder.emitted), (Port("y", y),))
    collapsed = choose_cspnn_forms(graph)
    assert not any(isinstance(op, InnerProduct) for op in collapsed.operations)
    np.testing.assert_allclose(*run_graph(collapsed, [x]), *run_graph(graph, [x]), 1e-4)
