import subprocess
import sys

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.formulas import tropical_conv, tropical_matmul
from tropc import TropcError
from tropc.frontend.operators import DOMAIN, VERSION, attach_functions

LAYERS = [(window, channel) for window in ("min", "max") for channel in ("sum", "min", "max")]
OPSETS = [13, 14, 15, 17, 18, 19, 20, 21, 23, 25]


def sample(rng, shape, special=0.0):
    """Small integers, whose sums are exact in any order, with a share of infinities and NaN."""
    values = rng.integers(-9, 10, shape).astype(np.float32)
    odd = rng.choice(np.float32([np.inf, -np.inf, np.nan]), shape, p=[0.45, 0.45, 0.1])
    return np.where(rng.random(shape) < special, odd, values)


def bare_model(op_type, operands, result, *, opset=20, constants=(), batched=(), **attributes):
    """One node. The values named in `batched` get a symbolic batch; operands that are None are omitted."""
    present = {name: value for name, value in operands.items() if value is not None}

    def declare(name, value):
        shape = ["batch", *value.shape[1:]] if name in batched else value.shape
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)

    names = [name if name in present else "" for name in operands]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, ["y"], "layer", domain=DOMAIN, **attributes)],
        "bare",
        [declare(name, value) for name, value in present.items() if name not in constants],
        [declare("y", result)],
        [numpy_helper.from_array(value, name) for name, value in present.items() if name in constants],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, VERSION)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=7)


def in_onnxruntime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


@np.errstate(invalid="ignore")
def in_reference(model, feeds):
    return ReferenceEvaluator(onnx.inliner.inline_local_functions(model)).run(None, feeds)[0]


def check(bare, operands, expected, runners=(in_onnxruntime, in_reference)):
    model = attach_functions(bare)
    onnx.checker.check_model(model, full_check=True)
    feeds = {value.name: operands[value.name] for value in model.graph.input}
    for run in runners:
        np.testing.assert_array_equal(run(model, feeds), expected, strict=True, err_msg=run.__name__)
    return model


@pytest.mark.parametrize("seed", range(90))
def test_conv_matches_the_formula(seed):
    rng = np.random.default_rng(seed)
    window, channel = LAYERS[seed % 6]
    rank, group, channels, filters = rng.integers(1, 4, 4).tolist()
    kernel = rng.integers(1, 4 if rank < 3 else 3, rank)
    optional = {
        "strides": rng.integers(1, 4, rank).tolist(),
        "dilations": rng.integers(1, 3, rank).tolist(),
        "pads": rng.integers(0, 4, 2 * rank).tolist(),
        "pad_value": float(rng.choice([0, 2.5, np.inf, -np.inf])),
    }
    attributes = {name: value for name, value in optional.items() if rng.random() < 0.6}
    attributes |= {"window": window, "channel": channel, "group": group}
    operands = {
        "x": sample(rng, (2, group * channels, *rng.integers(5, 8, rank)), rng.choice([0, 0.1])),
        "w": sample(rng, (group * filters, channels, *kernel), rng.choice([0, 0.2])),
        "b": sample(rng, group * filters) if rng.random() < 0.5 else None,
        "s": sample(rng, (group * filters, channels)) if rng.random() < 0.4 else None,
    }
    expected = tropical_conv(**operands, **attributes)
    form = {
        "opset": int(rng.choice(OPSETS)),
        "constants": ("w", "b", "s") if rng.random() < 0.5 else (),
        "batched": ("x", "y") if rng.random() < 0.5 else (),
    }
    check(bare_model("TropicalConv", operands, expected, **form, **attributes), operands, expected)


@pytest.mark.parametrize(
    ("x", "w", "pad_value", "expected"),
    [
        ([1, np.nan, 2], [0, -np.inf, 0], None, [np.nan, 2, np.nan]),
        ([1, np.inf, 2], [0, -np.inf, 0], None, [np.inf, 2, np.inf]),
        ([1, 2, 3], [np.nan, 0, 0], None, [2, np.nan, np.nan]),
        ([1, -np.inf, 3], [np.inf, 0, 0], None, [1, np.inf, np.nan]),
        ([1, 2, 3], [np.inf, 0, 0], -np.inf, [np.nan, np.inf, np.inf]),
    ],
)
def test_masks_and_ignored_padding_are_skipped_whatever_they_meet(x, w, pad_value, expected):
    operands = {"x": np.float32([[x]]), "w": np.float32([[w]])}
    attributes = {"window": "max", "channel": "sum", "pads": [1, 1], "pad_value": pad_value}
    expected = np.float32([[expected]])
    np.testing.assert_array_equal(tropical_conv(**operands, **attributes), expected)
    check(bare_model("TropicalConv", operands, expected, **attributes), operands, expected)


@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize(
    ("left", "right", "opset"),
    [
        ((3, 4), (4, 5), 13),
        ((4,), (4,), 14),
        ((4,), (2, 4, 5), 15),
        ((2, 3, 4), (4,), 18),
        ((2, 1, 3, 4), (5, 4, 1), 20),
        ((3, 1), (1, 2), 21),
        ((2, 150), (150, 3), 23),
        ((300, 3), (3, 300), 25),
    ],
)
def test_matmul_matches_the_formula(left, right, opset, reduce):
    rng = np.random.default_rng(opset)
    special = 0.3 / left[-1]
    operands = {
        "a": sample(rng, left, special) + rng.random(left, np.float32),
        "b": sample(rng, right, special),
    }
    expected = np.asarray(tropical_matmul(**operands, reduce=reduce))
    check(bare_model("TropicalMatMul", operands, expected, opset=opset, reduce=reduce), operands, expected)


def small_conv(dtype=np.float32, kernel=3, batch=1, opset=20, **changes):
    rng = np.random.default_rng(0)
    operands = {
        "x": sample(rng, (batch, 2, 6, 6)).astype(dtype),
        "w": sample(rng, (2, 2, kernel, kernel)).astype(dtype),
    }
    operands["w"][0, 0, 0, 0] = -np.inf
    attributes = {"window": "max", "channel": "sum", "pads": [kernel // 2] * 4}
    expected = tropical_conv(**operands, **attributes)
    model = bare_model("TropicalConv", operands, expected, opset=opset, **attributes | changes)
    return model, operands, expected


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_float_types(dtype):
    check(*small_conv(dtype))


def test_empty_batch():
    check(*small_conv(batch=0))


def test_newest_opset():
    check(*small_conv(opset=onnx.defs.onnx_opset_version()), runners=[in_reference])


def test_large_kernel_gives_a_small_file():
    assert check(*small_conv(kernel=31), runners=[in_onnxruntime]).ByteSize() < 10_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_stays_near_the_size_of_the_result(tmp_path):
    """Each node has about 2^28 sums, which would take 1 GB if they were all held."""
    model = parse(
        """g (float[1,64,128,128] x, float[64,64,2,2] w, float[640,640] a)
          => (float[1,64,127,127] y, float[640,640] z) {
            y = ai.tropc.TropicalConv <window="max", channel="sum"> (x, w)
            z = ai.tropc.TropicalMatMul <reduce="min"> (a, a)
        }"""
    )
    onnx.save(attach_functions(model), tmp_path / "large.onnx")
    script = """if True:
        import re, sys, numpy, onnxruntime
        session = onnxruntime.InferenceSession(sys.argv[1])
        session.run(None, {i.name: numpy.ones(i.shape, "f") for i in session.get_inputs()})
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    peak_kilobytes = int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "large.onnx"]))
    assert peak_kilobytes < 250_000


def parse(text, opsets='"": 18, "ai.tropc": 1'):
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> {text}")


SQUARE = sample(np.random.default_rng(1), (3, 3))


def test_nodes_share_a_function_only_when_configured_alike():
    bare = parse(
        """g (float[3,3] a) => (float[3,3] y) {
            p = ai.tropc.TropicalMatMul <reduce="max"> (a, a)
            q = ai.tropc.TropicalMatMul <reduce="min"> (p, a)
            y = ai.tropc.TropicalMatMul <reduce="max"> (q, a)
        }"""
    )
    expected = SQUARE
    for reduce in ("max", "min", "max"):
        expected = tropical_matmul(expected, SQUARE, reduce)
    model = check(bare, {"a": SQUARE}, expected)
    assert len(model.functions) == 2
    assert not bare.functions
    assert attach_functions(model) == model


def test_a_function_already_attached_is_kept():
    bare = parse(
        """g (float[3,3] a) => (float[3,3] y) { y = ai.tropc.TropicalMatMul <reduce="max"> (a, a) }
        <domain: "ai.tropc", opset_import: ["": 18]>
        TropicalMatMul <reduce> (a, b) => (y) { y = Add(a, b) }"""
    )
    assert attach_functions(bare) == bare


def test_nodes_inside_functions_take_the_attributes_of_each_call():
    bare = parse(
        """g (float[3,3] a) => (float[3,3] y) {
            p = local.Square <how="max"> (a)
            y = local.Square (p)
        }
        <domain: "local", opset_import: ["ai.tropc": 1]>
        Square <how: string = "min"> (m) => (r) { r = ai.tropc.TropicalMatMul <reduce: string = @how> (m, m) }
        """,
        opsets='"": 18, "local": 1',
    )
    squared = tropical_matmul(SQUARE, SQUARE, "max")
    check(bare, {"a": SQUARE}, tropical_matmul(squared, squared, "min"))


def test_nodes_inside_subgraphs():
    bare = parse(
        """g (float[3,3] a, bool c) => (float[3,3] y) {
            y = If (c) <
                then_branch = t () => (float[3,3] p) { p = ai.tropc.TropicalMatMul <reduce="max"> (a, a) },
                else_branch = e () => (float[3,3] q) { q = Identity(a) }
            >
        }"""
    )
    check(bare, {"a": SQUARE, "c": np.array(True)}, tropical_matmul(SQUARE, SQUARE, "max"))


@pytest.mark.parametrize("opsets", ['"": 18', '"ai.tropc": 1'])
def test_missing_imports_are_added(opsets):
    text = 'g (float[3,3] a) => (float[3,3] y) { y = ai.tropc.TropicalMatMul <reduce="max"> (a, a) }'
    check(parse(text, opsets), {"a": SQUARE}, tropical_matmul(SQUARE, SQUARE, "max"))


def test_an_old_model_without_tropical_nodes_is_unchanged():
    model = parse("g (float[3] a) => (float[3] y) { y = Relu(a) }", opsets='"": 8')
    assert attach_functions(model) == model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window": None}, "'layer': window must be one of min, max"),
        ({"channel": "mean"}, "channel must be one of"),
        ({"auto_pad": "VALID"}, "no attribute 'auto_pad'"),
        ({"strides": 2}, "strides must be of type INTS"),
        ({"strides": [0, 1]}, "strides must be at least 1"),
        ({"strides": [1]}, "one value for each"),
        ({"group": 0}, "group must be at least 1"),
        ({"opset": 12}, "opset 13 or later"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(TropcError, match=message):
        attach_functions(small_conv(**changes)[0])
