"""A symbolic batch runs sample by sample only where that gives the model's own result."""

import numpy as np
import pytest

from tests.frontend.comparison import model_for, run_onnxruntime
from tests.models import normal
from tropc import TropcError
from tropc.ir.reference import run_graph
from tropc.pipeline import load_graph

NUMBERS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "four": 4,
    "eight": 8,
    "back": -1,
    "far": 2**63 - 1,
    "first": -(2**63),
}
CONSTANTS = {name: np.int64([number]) for name, number in NUMBERS.items()} | {
    "row": normal(1, 4),
    "rows": normal(3, 4),
    "square": normal(4, 4),
    "kernel": normal(1, 1, 3),
    "quarter": np.float32(0.25),
    "ends": np.int64([1, 0]),
    "shift": np.int64([1, -1]),
}
BATCH = "n = Shape <end=1> (x)  "
ALONG_BATCH = "a = Transpose (x)  u = Unsqueeze (a, one)  "


@pytest.fixture
def model(save):
    def model(body, inputs="float[N,4] x"):
        proto = model_for(BATCH + body, inputs, **CONSTANTS)
        return proto, save(proto)

    return model


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax (x)",
        "y = ArgMax <axis=1> (x)",
        "y = Slice (x, back, first, one, back)",
        "y = Slice (x, zero, far)",
        "y = Slice (x, zero, n)",
        "y = Gather <axis=1> (x, ends)",
        "i = ArgMax <axis=1> (x)  y = Gather (square, i)",
        'y = Pad (x, ends, "", one)',
        "a, b = Split <axis=1, num_outputs=2> (x)  y = Concat <axis=1> (b, a)",
        "s = Concat <axis=0> (n, two, back)  y = Reshape (x, s)",
        "m = Mul (n, two)  s = Concat <axis=0> (m, two)  r = Reshape (x, s)  y = ReduceMax (r, one)",
        "t = Size (x)  w = Div (t, n)  s = Concat <axis=0> (n, w)  y = Reshape (x, s)",
        "s = Shape (x)  f = Cast <to=1> (s)  i = Cast <to=7> (f)  y = Reshape (x, i)",
        "s = Concat <axis=0> (n, one)  e = Expand (row, s)  y = Concat <axis=1> (e, x)",
        "s = Concat <axis=0> (n, one)  e = Tile (row, s)  y = Add (e, x)",
        "s = Concat <axis=0> (n, one)  c = ConstantOfShape (s)  y = Max (x, c)",
        "s = Concat <axis=0> (n, back)  q = Equal (s, back)  t = Where (q, one, s)  y = Expand (x, t)",
        "s = Shape (x)  y = ConstantOfShape (s)",
        "t = Transpose (x)  p = MatMul (square, t)  y = Transpose (p)",
        "t = Transpose (x)  f = Reshape (t, back)  r = Relu (f)  s = Shape (t)  u = Reshape (r, s)  "
        "y = Transpose (u)",
        "u = Unsqueeze (x, one)  y = ConvTranspose <strides=[2]> (u, kernel)",
        "u = Unsqueeze (x, one)  y = MaxPool <kernel_shape=[3], pads=[1,1]> (u)",
        's = Concat <axis=0> (n, eight)  y = Resize <mode="linear"> (x, "", "", s)',
    ],
)
def test_independent_samples_run_one_by_one(model, body):
    (proto, path), x = model(body), normal(10, 4)
    graph = load_graph(path)
    assert [port.batched for port in (*graph.inputs, *graph.outputs)] == [True, True]
    got = np.concatenate([run_graph(graph, [sample[None]])[0] for sample in x])
    np.testing.assert_allclose(got, run_onnxruntime(proto, {"x": x})[0], atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose (x)  y = MatMul (t, x)",
        "t = Transpose (x)  y = MatMul (x, t)",
        "y = Transpose (x)",
        "y = Flatten <axis=0> (x)",
        "t = Transpose (x)  y = Reshape (t, back)",
        "t = Transpose (x)  s = Shape (x)  y = Reshape (t, s)",
        "t = Transpose (x)  f = Reshape (t, back)  g = Reshape (x, back)  y = Add (g, f)",
        "y = Add (x, rows)",
        "y = Softmax <axis=0> (x)",
        "m = ReduceMax (x, zero)  y = Sub (x, m)",
        "y = ArgMax (x)",
        'y = Pad (x, ends, "", zero)',
        'y = Pad (x, shift, "", zero)',
        "y = Concat <axis=0> (x, x)",
        "s = Concat <axis=0> (two, one)  y = Tile (x, s)",
        "y = Gather (x, zero)",
        "i = ArgMax <axis=1, keepdims=0> (x)  y = Gather (x, i)",
        "y = Slice (x, back, first, zero, back)",
        "y = Slice (x, zero, eight)",
        "m = Neg (eight)  y = Slice (x, m, far)",
        "m = Sub (eight, n)  y = Slice (x, zero, m, one)",
        "m = Min (n, eight)  y = Slice (x, zero, m)",
        ALONG_BATCH + "c = Conv <pads=[1,1]> (u, kernel)  y = Transpose (c)",
        ALONG_BATCH + "c = MaxPool <kernel_shape=[3], pads=[1,1]> (u)  y = Transpose (c)",
        "u = Unsqueeze (x, one)  m, y = MaxPool <kernel_shape=[2]> (u)",
        "y = Cast <to=1> (n)",
        "f = Cast <to=1> (n)  y = Div (x, f)",
        "q = Greater (n, eight)  y = Where (q, x, row)",
        "q = Equal (n, eight)  y = Where (q, x, row)",
        "q = Div (n, eight)  f = Cast <to=1> (q)  y = Add (x, f)",
        "f = Cast <to=1> (n)  p = Mul (f, quarter)  i = Cast <to=7> (p)  g = Cast <to=1> (i)  y = Add (x, g)",
    ],
)
def test_a_model_that_mixes_samples_needs_a_fixed_batch(model, body):
    _, path = model(body)
    with pytest.raises(TropcError, match="--shape x=1,4"):
        load_graph(path)
    assert load_graph(path, "x=3,4").inputs[0].value.shape == (3, 4)


def test_the_size_limit_is_for_one_sample(model):
    _, path = model("y = Relu (x)", f"int8[N,{2**28}] x")
    assert load_graph(path).outputs[0].batched
