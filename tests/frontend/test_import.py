"""ONNX in: what is accepted means what onnxruntime says, and the rest is refused by name."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.models import normal, paper_network, parse
from tropc import TropcError
from tropc.frontend.node import OPERATORS
from tropc.ir.reference import run_graph
from tropc.pipeline import load_graph

CONV = "ai.tropc.TropicalConv"
WEIGHTS = {
    "w": normal(4, 2, 3, 2),
    "b": normal(4),
    "m": normal(6, 5),
    "v": normal(5),
    "half": np.float32(0.5),
    "pads": np.int64([0, 0, 1, 2, 0, 1, 2, 0]),
    "ends": np.int64([2, 1]),
    "last": np.int64([-1]),
    "first": np.int64([0]),
    "flat": np.int64([0, -1]),
    "rows": np.int64([-1, 5]),
}


def model_of(body, opset=20, inputs="float[1,2,6,5] x"):
    model = parse(f"m ({inputs}) => (float y) {{ {body} }}", opset, **WEIGHTS)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


ACCEPTED = [
    ("y = Conv (x, w, b)", 20),
    ("y = Conv <strides=[2,1], dilations=[1,2], pads=[1,0,2,3], kernel_shape=[3,2]> (x, w)", 9),
    ('y = Conv <auto_pad="SAME_LOWER", strides=[2,2]> (x, w)', 20),
    ('y = Conv <auto_pad="SAME_UPPER", strides=[2,2]> (x, w)', 20),
    ('y = Conv <auto_pad="VALID"> (x, w, "")', 20),
    ("a = Reshape (x, rows)  y = Gemm <transB=1, alpha=2.0, beta=0.25> (a, m, half)", 20),
    ("a = Reshape (x, rows)  y = Gemm <transA=1> (a, a, v)", 9),
    ("y = MatMul (x, v)", 20),
    ("t = Transpose <perm=[0,1,3,2]> (x)  y = MatMul (v, t)", 20),
    ("t = Transpose (m)  y = MatMul (x, t)", 20),
    ("y = Reshape (x, flat)", 20),
    ("y = Flatten <axis=-1> (x)", 20),
    ("y = Flatten <axis=0> (x)", 20),
    ("s = Shape (x)  n = Gather (s, first)  t = Concat <axis=0> (n, last)  y = Reshape (x, t)", 20),
    ("y = Squeeze (x)", 20),
    ("y = Squeeze <axes=[0]> (x)", 11),
    ("y = Unsqueeze (x, ends)", 13),
    ("y = Unsqueeze <axes=[-1, 0]> (x)", 11),
    ('y = Pad (x, pads, "")', 20),
    ("y = Pad (x, pads, half)", 13),
    ('y = Pad <mode="reflect"> (x, ends, "", last)', 20),
    ('y = Pad <mode="wrap"> (x, pads)', 20),
    ('y = Pad <mode="edge", pads=[0,0,1,1,0,0,1,1]> (x)', 9),
    ("y = Pad <pads=[0,0,1,1,0,0,1,1], value=3.0> (x)", 9),
    ('y = Clip (x, "", half)', 20),
    ("y = Clip <min=-0.5, max=0.25> (x)", 9),
    ("a = Sum (x, m, v)  c = Max (a, v, half)  d = Min (c)  e = Mul (d, x)  y = Div (e, v)", 20),
    ("a = Sub (half, x)  c = Abs (a)  d = Neg (c)  e = Add (d, m)  f = LeakyRelu (e)  y = Relu (f)", 20),
    ("a = Identity (x)  y = Dropout (a)", 20),
    ("c = Constant <value_float=2.0> ()  e = Exp (c)  unused = Sigmoid (x)  y = Add (x, e)", 20),
]


@pytest.mark.parametrize(("body", "opset"), ACCEPTED)
def test_the_graph_computes_what_onnxruntime_does(save, body, opset):
    path, x = save(model_of(body, opset)), normal(1, 2, 6, 5)
    (want,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    (got,) = run_graph(load_graph(path), [x])
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)


def test_every_ordinary_operator_is_tested_above():
    tested = {node.op_type for body, opset in ACCEPTED for node in model_of(body, opset).graph.node}
    assert {name for domain, name in OPERATORS if not domain} <= tested


def test_the_docs_list_every_operator_with_its_limits():
    rows = Path(__file__).parents[2].joinpath("docs/onnx.md").read_text().splitlines()
    for (_, name), declared in OPERATORS.items():
        assert any(f"`{name}`" in row and declared.limits in row for row in rows if row.startswith("|")), name


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "[odd] a = Erf (x)  c = Erf (a)  y = Tan (c)",
            r"(?s)Erf: node 'odd' \(Erf\) and 1 more.*operator Tan",
        ),
        ("y = com.other.Thing (x)", "operator com.other.Thing"),
        ("y = RandomNormalLike (m)", "operator RandomNormalLike"),
        (f'y = {CONV} <window="max", channel="sum", ceil_mode=1> (x, w)', "int attribute 'ceil_mode'"),
        (f'y = {CONV} <window="max", channel="sum", group=1.0> (x, w)', "float attribute 'group'"),
        (f'y = {CONV} <window="sum", channel="sum"> (x, w)', "window must be one of min, max, not 'sum'"),
        (f'y = {CONV} <window="max"> (x, w)', "channel must be one of"),
        (f'y = {CONV} <window="max", channel="sum"> (x)', "must have the inputs X, W"),
        (f'y = {CONV} <window="max", channel="sum", group=2> (x, w)', "2 channels, but the weights take 4"),
        (f'y = {CONV} <window="max", channel="sum", strides=[1]> (x, w)', "'strides' is .1., but needs 2"),
        (f'y = {CONV} <window="max", channel="sum", dilations=[9,1]> (x, w)', "larger than the padded input"),
        (
            f'y = {CONV} <window="max", channel="sum"> (x, w, v)',
            r"'v' has shape \[5\], but the weights need \[4\]",
        ),
        (f'y = {CONV} <window="max", channel="sum"> (x, w, b, b)', r"the weights need \[4, 2\]"),
        (f'y = {CONV} <window="max", channel="sum", pads=[0,0,0,99999999]> (x, w)', "must hold 1 to"),
        ('y = ai.tropc.TropicalMatMul <reduce="max"> (x, m)', "no inner size in common"),
        ("y = ai.tropc.TropicalMatMul (x, v)", "reduce must be one of"),
        ("y = Conv <kernel_shape=[3,3]> (x, w)", "'kernel_shape' disagrees"),
        ("y = Conv <group=3> (x, w)", "'group' is 3"),
        ("y = Add (x, b)", "do not broadcast"),
        ("y = Add (x, last)", "'last' is int64"),
        ("y = Add (x)", "malformed"),
        ("y = Add (x, nowhere)", "reads 'nowhere'"),
        ("y = Reshape (x, ends)", "cannot reshape"),
        ("y = Reshape (x, x)", "must be a constant"),
        ('y = Pad <mode="mirror"> (x, pads)', "'mode' is 'mirror'"),
        ("y = Transpose <perm=[0,1]> (x)", "'perm'"),
        ("y = Squeeze (x, last)", "do not all have length 1"),
        ("y = Shape (x)", "'y' is int64"),
    ],
)
def test_refusals_name_the_file_and_the_cause(save, body, message):
    with pytest.raises(TropcError, match=message) as refusal:
        load_graph(save(model_of(body), "bad.onnx"))
    assert "bad.onnx" in str(refusal.value)


def test_every_truncation_is_refused(tmp_path):
    model = paper_network()
    model.opset_import.reverse()  # so that the file ends with something that it cannot do without
    content = model.SerializeToString()
    for length in [*range(0, len(content), 97), *range(len(content) - 30, len(content))]:
        (tmp_path / "cut.onnx").write_bytes(content[:length])
        with pytest.raises(TropcError, match=r"cut\.onnx"):
            load_graph(tmp_path / "cut.onnx")


def test_weights_in_a_side_file_load_and_are_missed_by_name(tmp_path):
    path, x = tmp_path / "net.onnx", normal(1, 3, 32, 32)
    onnx.save(paper_network(), path)
    want = run_graph(load_graph(path), [x])
    onnx.save(paper_network(), path, save_as_external_data=True, location="net.onnx.data", size_threshold=0)
    np.testing.assert_array_equal(run_graph(load_graph(path), [x]), want)
    (tmp_path / "net.onnx.data").unlink()
    with pytest.raises(TropcError, match=r"net\.onnx\.data"):
        load_graph(path)


def test_initializers_listed_as_inputs_are_weights(save):
    graph = load_graph(save(model_of("y = Add (x, v)", inputs="float[5] v, float[5] x")))
    assert [port.name for port in graph.inputs] == ["x"]


def test_local_functions_keep_their_default_attributes(save):
    model = parse("""m (float[2] x) => (float[2] y) { y = local.Leak (x) }
        <domain: "local", opset_import: ["": 20]>
        Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }""")
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    assert run_graph(load_graph(save(model)), [np.float32([-2, 2])])[0].tolist() == [-1, 2]


@pytest.mark.parametrize("shape", [{"x": (2, 7)}, "x=2,7", ["x=2x7"], "x= 2, 7"])
def test_shape_fixes_symbolic_sizes(save, shape):
    graph = load_graph(save(model_of("y = Add (x, z)", inputs="float[N,W] x, float[W] z")), shape)
    assert [(port.value.shape, port.batched) for port in graph.inputs] == [((2, 7), False), ((7,), False)]


@pytest.mark.parametrize(
    ("inputs", "shape", "message"),
    [
        ("float[N,3,H] x", None, "--shape x=N,3,H"),
        ("float[N,3,H] x", "x=1,4,5", r"declared as \['N', 3, 'H'\]"),
        ("float[N,3,H] x", "z=1,3,5", r"no input 'z'. The inputs are \['x'\]"),
        ("float[N,3,H] x", "1,3,5", "cannot read '1,3,5'"),
        ("float[N,3,H] x", "x=1,3,0", "must hold 1 to"),
        ("double[3] x", None, "'x' is double"),
    ],
)
def test_unusable_inputs_are_refused(save, inputs, shape, message):
    with pytest.raises(TropcError, match=message):
        load_graph(save(model_of("y = Relu (x)", inputs=inputs)), shape)


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose (x)  y = MatMul (t, x)",
        "t = Transpose (x)  y = MatMul (x, t)",
        "y = Flatten <axis=0> (x)",
        "y = Pad (x, ends, half, first)",
        "y = Add (x, m)",
        "s = Shape <end=1> (x)  n = Cast <to=1> (s)  y = Div (x, n)",
        "s = Shape <end=1> (x)  y = Cast <to=1> (s)",
    ],
)
def test_a_model_that_mixes_samples_is_never_run_sample_by_sample(save, body):
    with pytest.raises(TropcError, match="--shape x=1,5"):
        load_graph(save(model_of(body, inputs="float[N,5] x")))
