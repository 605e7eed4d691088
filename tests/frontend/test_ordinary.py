"""What ONNX's conformance cases leave out: old opsets, special values, types, and needless operations."""

from itertools import product

import numpy as np
import pytest

from tests.frontend.comparison import assert_matches_onnxruntime, graph_for, imported
from tests.models import normal
from tropc import TropcError
from tropc.ir.counts import count
from tropc.ir.expression import DTYPES

X = {"x": normal(2, 4, 3, 5)}
CONSTANTS = {
    "c": normal(4),
    "positive": abs(normal(4, seed=1)),
    "each": abs(normal(4, 3, 5)),
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "far": np.int64([2**63 - 1]),
    "no_pads": np.zeros(8, np.int64),
    "ones": np.ones(4, np.float32),
    "table": np.int64([[2, -1], [0, 0]]),
}
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_axes_are_an_attribute_or_an_input_by_opset(name, keepdims):
    inputs = {"x": abs(X["x"])}
    assert_matches_onnxruntime(f"y = Reduce{name} <keepdims={keepdims}, axes=[-1,1]> (x)", inputs, 11)
    assert_matches_onnxruntime(
        f"y = Reduce{name} <keepdims={keepdims}> (x, a)", inputs, 18, a=np.int64([-1, 1])
    )
    assert_matches_onnxruntime(f'y = Reduce{name} <keepdims={keepdims}> (x, "")', inputs, 18)
    with pytest.raises(TropcError, match="axes"):
        graph_for(f"y = Reduce{name} <axes=[1]> (x)", inputs, 18)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        *((f"y = {name} (x)", opset) for name in ("Softmax", "LogSoftmax", "Hardmax") for opset in (11, 13)),
        ("y = Softmax <axis=2> (x)", 9),
        ("y = Slice <starts=[1,-2], ends=[9,-1], axes=[1,3]> (x)", 9),
        ('y = Slice (x, one, far, "", one)', 13),
        ("a, y = Split <axis=1, split=[1,3]> (x)", 11),
        ("a, y = Split <axis=-3> (x)", 13),
        ("y = BatchNormalization <epsilon=0.5> (x, c, ones, c, positive)", 9),
        ("y = BatchNormalization <spatial=0> (x, each, each, each, each)", 7),
        ("y = InstanceNormalization (x, c, positive)", 7),
        ("y = GroupNormalization <num_groups=2> (x, c, positive)", 21),
        ('y, "", d = LayerNormalization <axis=1> (x, each, "")', 17),
        ("y = LRN <size=3, alpha=0.5, beta=0.5> (x)", 7),
        ("y = GlobalLpPool <p=3> (x)", 7),
        ("y = Gather <axis=2> (x, table)", 7),
        ("y = PRelu (x, each)", 7),
        ("y = Selu (x)", 7),
        ("y = Celu <alpha=2.0> (x)", 12),
        ("i = ArgMin <axis=-1, keepdims=0> (x)  y = Cast <to=2> (i)", 11),
    ],
)
def test_old_opsets_and_omitted_inputs(body, opset):
    assert_matches_onnxruntime(body, X, opset, **CONSTANTS)


def test_every_small_slice():
    x, bounds = {"x": np.arange(4, dtype=np.int32)}, (-9, -4, -1, 0, 2, 4, 9)
    for start, end, step in product(bounds, bounds, (-3, -1, 1, 2)):
        settings = {"s": np.int64([start]), "e": np.int64([end]), "k": np.int64([step])}
        assert_matches_onnxruntime('y = Slice (x, s, e, "", k)', x, **settings)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
@pytest.mark.parametrize("pads", [[0, -1, 0, 2], [-1, 1, 0, -2], [0, -1, -1, -1]])
def test_negative_pads_crop(pads, mode):
    inputs = {"x": np.arange(18, dtype=np.uint8).reshape(3, 6), "fill": np.array(7, np.uint8)}
    assert_matches_onnxruntime(f'y = Pad <mode="{mode}"> (x, pads, fill)', inputs, pads=np.int64(pads))


@pytest.mark.parametrize("exponent", [-3, -1, 0, 0.5, 1, 2, 5, 8, 9, 1.5])
def test_constant_exponents(exponent):
    assert_matches_onnxruntime("y = Pow (x, e)", X, e=np.full([1] * 5, exponent, np.float32))
    (op,) = graph_for("y = Pow (x, e)", X, e=np.float32(exponent)).operations
    assert ("power" in str(op.expression)) == (exponent in (0, 9, 1.5))


@pytest.mark.parametrize(
    ("body", "formula"),
    [
        ("y = ReduceMax <axes=[2]> (x)", lambda x: x.max(2, keepdims=True)),
        ("y = ReduceMin <axes=[2]> (x)", lambda x: x.min(2, keepdims=True)),
        ("y = GlobalMaxPool (x)", lambda x: x.max(2, keepdims=True)),
        ("y = MaxPool <kernel_shape=[3]> (x)", lambda x: x.max(2, keepdims=True)),
        ("y = ArgMax <axis=2, keepdims=0> (x)", lambda x: x.argmax(2)),
        ("y = ArgMin <axis=2, keepdims=0> (x)", lambda x: x.argmin(2)),
        ("y = ArgMax <axis=2, keepdims=0, select_last_index=1> (x)", lambda x: 2 - x[..., ::-1].argmax(2)),
        ("y = Relu (x)", lambda x: np.maximum(x, 0)),
        ("y = Sign (x)", np.sign),
    ],
)
def test_nan_counts_in_every_position_and_nothing_multiplies(body, formula):
    x = np.float32([list(product([np.nan, -np.inf, np.inf, 1], repeat=3))])
    np.testing.assert_array_equal(imported(body, {"x": x}, 13)[0], formula(x), strict=True)
    assert count(graph_for(body, {"x": x}, 13).operations)["multiply"] == 0


@pytest.mark.parametrize(
    ("body", "indices"),
    [
        ("y = GatherElements <axis=2> (x, i)", np.tile([3, -1, 0], (2, 3, 1))),
        ("y = GatherElements <axis=1> (x, i)", np.arange(16).reshape(2, 4, 2) % 5 - 2),
        ("y = GatherElements (x, i)", np.arange(3).reshape(3, 1, 1) % 2),
        ("y = GatherND (x, i)", [[[1, -1]], [[0, 1]]]),
        ("y = GatherND (x, i)", [1, 2, 3]),
        ("y = GatherND <batch_dims=1> (x, i)", [[[2], [0]], [[-1], [1]]]),
    ],
)
def test_constant_indexing(body, indices):
    assert_matches_onnxruntime(body, {"x": normal(2, 3, 4)}, i=np.int64(indices))
    if "GatherND" in body:  # which also takes them at run time
        assert_matches_onnxruntime(body, {"x": normal(2, 3, 4), "i": np.int64(indices)})


@pytest.mark.parametrize(
    ("body", "indices", "shape"),
    [
        ("y = ScatterND (x, i, u)", [[1, -1], [0, 1]], (2, 4)),
        ("y = ScatterND (x, i, u)", [[[1, 2, 3]]], (1, 1)),
        ("y = ScatterElements <axis=2> (x, i, u)", [[[3, 0], [-2, 1]]], (1, 2, 2)),
    ],
)
def test_assignment_by_constant_indices(body, indices, shape):
    assert_matches_onnxruntime(body, {"x": normal(2, 3, 4), "u": normal(*shape)}, i=np.int64(indices))


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("Sigmoid", lambda x: np.exp(-np.logaddexp(0, -x))),
        ("Softplus", lambda x: np.logaddexp(0, x)),
        ("Mish", lambda x: x * np.tanh(np.logaddexp(0, x))),
        ("LogSoftmax", lambda x: x - np.logaddexp.reduce(x)),
        ("ReduceLogSumExp", lambda x: np.logaddexp.reduce(x, keepdims=True)),
    ],
)
def test_large_inputs_neither_overflow_nor_vanish(name, formula):
    x = np.float64([-1e4, -60, -20, 0, 20, 100, 1e4])
    np.testing.assert_allclose(imported(f"y = {name} (x)", {"x": np.float32(x)})[0], formula(x), rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_moves_and_casts(dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    body = "t = Transpose (x)  p = Pad (t, pads)  c = Concat <axis=0> (p, p)  y = Cast <to=1> (c)"
    moved, y = imported(body, {"x": x}, outputs="c, y", pads=np.int64([0, 1, 0, 0]))
    want = np.tile(np.pad(x.T, ((0, 0), (1, 0))), (2, 1))
    np.testing.assert_array_equal(moved, want, strict=True)
    np.testing.assert_array_equal(y, np.float32(want), strict=True)


def test_constants_of_other_types_fold():
    body = "h = Cast <to=11> (one)  s = Sin (h)  t = Tanh (s)  c = Cast <to=1> (t)  y = Add (x, c)"
    assert_matches_onnxruntime(body, X, one=np.int64(1))


def test_an_empty_input_keeps_its_port():
    inputs = X | {"e": normal(2, 0, 3, 5)}
    body = "y = Concat <axis=1> (e, x)  z = Relu (e)  s = ReduceSum (e, one)"
    assert [port.name for port in graph_for(body, inputs, outputs="y, z", **CONSTANTS).inputs] == ["x", "e"]
    assert_matches_onnxruntime(body, inputs, outputs="y, z, s", **CONSTANTS)


@pytest.mark.parametrize(
    "body",
    [
        "y = Pad (x, no_pads)",
        "y = Cast <to=1> (x)",
        "y = Slice (x, zero, far)",
        "y = Concat <axis=1> (x)",
        'y = Resize <mode="linear"> (x, "", ones)',
        "y = Clip (x)",
        "y = ReduceSum <noop_with_empty_axes=1> (x)",
        "r = Relu (x)  s = Shape (r)  y = ConstantOfShape (s)",
    ],
)
def test_what_changes_nothing_costs_nothing(body):
    assert not graph_for(body, X, **CONSTANTS).operations
    assert_matches_onnxruntime(body, X, **CONSTANTS)


def test_batch_normalization_is_one_multiply_and_add():
    (op,) = graph_for("y = BatchNormalization (x, c, c, c, positive)", X, **CONSTANTS).operations
    assert str(op.expression) == "add(multiply($0, $1), $2)"


def test_layer_names_are_unique():
    body = "[n] a = Relu (x)  [n] b = Neg (a)  [n_2] n = Abs (b)  m = Exp (n)  [m] y = Log (m)"
    assert [op.name for op in graph_for(body, X).operations] == ["n", "n_3", "n_2", "m", "m_2"]


@pytest.mark.parametrize(
    "body",
    [
        "c = ConstantOfShape (huge)",
        "c = Expand (unit, huge)",
        "c = Tile (unit, huge)",
        "c = Range (start, stop, step)",
        "c = Add (row, column)",
        "c = Add (wide_row, wide_column)",
        'c = Resize (unit, "", "", huge)',
        "p = Concat <axis=0> (huge, huge)  c = Pad (unit, p)",
    ],
)
def test_a_small_file_cannot_fold_a_huge_constant(body):
    row = np.zeros((1, 2**17), np.float32)
    weights = {"huge": np.int64([2**20, 2**20]), "unit": normal(1, 1), "row": row, "column": row.T}
    weights |= {"wide_row": np.float64(row), "wide_column": np.float64(row.T)}
    weights |= {"start": np.int64(0), "stop": np.int64(2**40), "step": np.int64(1)}
    with pytest.raises(TropcError, match="may hold at most"):
        graph_for(f"{body}  y = Size (c)", X, **weights)


def test_a_broadcast_that_is_only_reduced_may_exceed_the_size_limit():
    row = np.zeros((1, 2**17), np.float32)
    graph = graph_for("s = Add (x, w)  y = ReduceMax <axes=[1]> (s)", {"x": row.T}, 13, w=row)
    assert graph.outputs[0].value.shape == (2**17, 1)
