import numpy as np
import pytest

from tests.models import normal, parse
from tests.spellings import assert_same_results, imported
from tropc.ir.operations import Restride
from tropc.passes.fuse import fuse
from tropc.passes.sink_broadcasts import sink_broadcasts

SIZE = 6 * 4 * 10 * 8
CONSTANTS = {
    "w": normal(4, 10, 1),
    "factors": normal(10, 8),
    "split": [6, 4, 2, 5, 8],
    "merged": [24, 10, 8],
    "flat": [24, 80],
    "skewed": [4, 6, 80],
    "first": [0],
    "second": [1],
    "last": [-1],
    "far": [-99],
    "third": [2],
    "back": [-2],
    "windows": np.arange(8)[:, None] + np.arange(3),
}


def graph_of(body, outputs="float y"):
    return imported(parse(f"m (float[6,1,10,8] x) => ({outputs}) {{ s = Sub (x, w)  {body} }}", **CONSTANTS))


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose <perm=[3,1,0,2]> (s)  y = ReduceMax (t, last)",
        "t = Reshape (s, split)  y = ReduceSum (t, third)",
        "t = Reshape (s, merged)  y = ReduceMin (t, second)",
        "t = Reshape (s, flat)  y = ReduceMin (t, first)",
        "t = Reshape (s, flat)  u = Unsqueeze (t, first)  y = ReduceMax <keepdims=0> (u, last)",
        "t = Slice (s, last, far, third, back)  y = ReduceMax (t, third)",
        "a = Abs (s)  b = Mul (a, factors)  t = Transpose (b)  c = Neg (t)  u = Unsqueeze (c, first)"
        "  y = ReduceSum (u, third)",
        "q = Mul (s, s)  t = Transpose (q)  h = ReduceMax (t, second)  l = ReduceMin (t, second)"
        "  y = Sub (h, l)",
    ],
)
def test_the_broadcast_is_never_stored(body):
    graph = graph_of(body)
    sunk = sink_broadcasts(graph)
    assert_same_results(graph, sunk, sums="Sum" in body)

    def largest_stored(graph):
        return max(op.output.size for op in fuse(graph).operations if not isinstance(op, Restride))

    assert largest_stored(graph) == SIZE
    assert largest_stored(sunk) <= SIZE // 2


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("t = Transpose (s)  y = ReduceMax (t, last)", "float y, float s"),
        ("t = Transpose (s)  y = Relu (t)", "float y"),
        ("t = Gather <axis=2> (s, windows)  y = ReduceMax (t, last)", "float y"),
        ("a = Abs (x)  t = Transpose (a)  y = ReduceMax (t, last)", "float y"),
        ("t = Reshape (s, skewed)  y = ReduceMax (t, first)", "float y"),
    ],
    ids=["is an output", "is not reduced", "would be repeated", "is not broadcast", "axes do not nest"],
)
def test_when_nothing_moves(body, outputs):
    graph = graph_of(body, outputs).pruned()
    assert sink_broadcasts(graph).operations == graph.operations
