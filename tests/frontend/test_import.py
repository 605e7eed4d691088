"""ONNX in: what is accepted means what onnxruntime says, and the rest is refused by name."""

import itertools
import json

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.models import normal, paper_network, parse
from tools import operator_table
from tropc import TropcError
from tropc.frontend.node import OPERATORS
from tropc.inspection import inspect_model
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


def test_the_operator_table_is_current():
    page = operator_table.PAGE.read_text()
    assert page == operator_table.with_current_table(page), "run python -m tools.operator_table"
    assert all(f"{name}`" in page for _, name in OPERATORS)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "[odd] a = Acos (x)  c = Acos (a)  y = Tan (c)",
            r"(?s)Acos: node 'odd' \(Acos\) and 1 more.*operator Tan",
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
        (f'y = {CONV} <window="max", channel="sum", pads=[0,0,0,99999999]> (x, w)', "may hold at most"),
        ('y = ai.tropc.TropicalMatMul <reduce="max"> (x, m)', "no inner size in common"),
        ("y = ai.tropc.TropicalMatMul (x, v)", "reduce must be one of"),
        ("y = Conv <kernel_shape=[3,3]> (x, w)", "'kernel_shape' disagrees"),
        ("y = Conv <group=3> (x, w)", "'group' is 3"),
        ("y = Add (x, b)", "do not broadcast"),
        ("y = Add (x, last)", "'last' is int64"),
        ("y = Add (x)", "malformed"),
        ("y = Add (x, nowhere)", "reads 'nowhere'"),
        ("y = Reshape (x, ends)", "cannot reshape"),
        ("i = Cast <to=7> (x)  y = Reshape (x, i)", "must be a constant"),
        ('y = Pad <mode="mirror"> (x, pads)', "'mode' is 'mirror'"),
        ("y = Transpose <perm=[0,1]> (x)", "'perm'"),
        ("y = Squeeze (x, last)", "do not all have length 1"),
        ("y = Cast <to=10> (x)", "casts to float16"),
        ("y = Cast <to=11> (v)", "output 'y' is float64"),
        ("i = Cast <to=6> (x)  y = MatMul (i, i)", "'i' is int32; these types compile: float32"),
        ("y = Not (x)", "'x' is float32"),
        ("y = Gather (x, ends)", "index 2 is outside axis 0"),
        ("y = Concat <axis=0> (x, w)", "may differ only along axis 0"),
        ("y = Slice (x, first, last, first, first)", "do not make a slice"),
        ("y, z = Split <axis=2> (x, ends)", "cannot split 6 elements"),
        ("y = Tile (x, ends)", "need 4 values"),
        ("y = Expand (x, rows)", "do not broadcast"),
        ("y = Softmax <axis=4> (x)", "not distinct axes"),
        ("y = PRelu (v, x)", "exceeds"),
        ("y = DepthToSpace <blocksize=2> (x)", "does not divide into blocks"),
        ("y = MaxPool <kernel_shape=[2]> (x)", "'kernel_shape' is .2., but needs 2"),
        ("y = ConvTranspose (x, w)", "2 channels, but the weights take 4"),
        ("y = BatchNormalization (x, b, b, b, b)", r"the data needs \[2\]"),
        ("y = BatchNormalization <training_mode=1> (x, b, b, b, b)", "training mode"),
        ('y = Resize (x, "", v)', "needs 4 positive scales or sizes"),
        ("i = Cast <to=7> (x)  y = ConstantOfShape (i)", "'i' .input. must be a constant"),
    ],
)
def test_refusals_name_the_file_and_the_cause(save, body, message):
    with pytest.raises(TropcError, match=message) as refusal:
        load_graph(save(model_of(body), "bad.onnx"))
    assert "bad.onnx" in str(refusal.value)


def test_one_refusal_lists_operators_types_and_attribute_values(save):
    body = """[kind] a = Cast <to=10> (x)  [follows] c = Relu (a)  [missing] d = Acos (c)
              [value] e = Pad <mode="mirror"> (x, pads)  y = Sum (d, e, z)"""
    with pytest.raises(TropcError) as refusal:
        load_graph(save(model_of(body, inputs="float[1,2,6,5] x, double[5] z")))
    named = [
        name for name in ("z", "kind", "follows", "missing", "value") if f"'{name}'" in str(refusal.value)
    ]
    assert named == ["z", "kind", "missing", "value"]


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
        ("float[N,3,H] x", "x=1,3,0", "leave input 'x' empty"),
        ("double[3] x", None, "'x' is double"),
    ],
)
def test_unusable_inputs_are_refused(save, inputs, shape, message):
    with pytest.raises(TropcError, match=message):
        load_graph(save(model_of("y = Relu (x)", inputs=inputs)), shape)


def test_a_damaged_byte_gives_a_graph_or_a_refusal(tmp_path):
    body = f"""[conv] a = {CONV} <window="max", channel="sum", pads=[1,0,1,0]> (x, w)
               c = Relu (a)  y = Reshape (c, flat)"""
    model = parse(f"m (float[N,2,6,5] x) => (float y) {{ {body} }}", w=WEIGHTS["w"][:1], flat=WEIGHTS["flat"])
    content, refused = model.SerializeToString(), 0
    for position, flip in itertools.product(range(len(content)), (0x01, 0x08, 0x80, 0xFF)):
        damaged = content[:position] + bytes([content[position] ^ flip]) + content[position + 1 :]
        (tmp_path / "bad.onnx").write_bytes(damaged)
        try:
            json.dumps(inspect_model(tmp_path / "bad.onnx"))
        except TropcError:
            refused += 1
    assert refused > len(content)


def test_an_old_clip_has_finite_default_bounds(save):
    graph = load_graph(save(model_of("y = Clip <min=0.0> (x)", 9, "float[1] x")))
    assert run_graph(graph, [np.float32([np.inf])])[0] == np.finfo(np.float32).max


@pytest.mark.parametrize("shape", [(1, 5), {"x": 5}, 7])
def test_a_shape_of_the_wrong_form_is_refused(save, shape):
    with pytest.raises(TropcError, match="--shape"):
        load_graph(save(model_of("y = Relu (x)", inputs="float[N,W] x")), shape)
