"""What `--precision fp16` refuses, reports and verifies."""

import json

import numpy as np
import pytest
from onnx import helper

import tropc
from tests import model_set
from tests.models import normal, parse
from tests.precision.test_accuracy import approximated, conv, one_node, worst_error
from tropc.backends.half_targets import cpus_with_halves
from tropc.cli import output
from tropc.ir.operations import FLOAT16, Contraction, Elementwise
from tropc.ir.reference import run_graph
from tropc.pipeline import load_graph
from tropc.verification import verify

ARM = {"target": "arm", "cpu": "cortex-a76", "precision": "fp16"}


def summary(bundle):
    report = json.loads((bundle / "manifest.json").read_text()) | {"bundle": str(bundle)}
    return " ".join(str(line) for line in output.compiled(report))


@pytest.mark.parametrize(
    ("target", "cpu"),
    [("arm", "cortex-a53"), ("arm", None), ("ios", "apple-a10"), ("x86", None), ("wasm", None)],
)
def test_a_cpu_without_halves_is_told_which_have_them(tmp_path, target, cpu):
    with pytest.raises(tropc.TropcError, match=r"(?s)no half arithmetic.*--cpu.*cortex-a55.*neoverse-n1"):
        tropc.compile(model_set.TROPICAL.file, target, cpu=cpu, output=tmp_path / "net", precision="fp16")
    assert not (tmp_path / "net").exists()


@pytest.mark.parametrize(("target", "cpu"), [("android", "cortex-a15"), ("macos", "skylake")])
def test_the_cpu_is_blamed_where_the_target_has_others_with_halves(tmp_path, target, cpu):
    with pytest.raises(tropc.TropcError, match=f"{cpu} has no half arithmetic. These have it"):
        tropc.compile(model_set.TROPICAL.file, target, cpu=cpu, output=tmp_path, precision="fp16")


def test_the_named_cpus_are_those_with_halves():
    assert {"cortex-a55", "cortex-a76", "apple-a11"} <= (named := set(cpus_with_halves()))
    assert not {"generic", "cortex-a53", "cortex-a72", "apple-a10"} & named


@pytest.mark.parametrize("weight", [65520, -1e9])
def test_a_weight_that_would_overflow_is_refused_by_name(save, weight):
    w = normal(4, 8, 3, 3)
    w[1, 2, 0, 0] = weight
    path = save(one_node(f"[dilate] {conv('max', 'max')}".replace("w)", "element)"), element=w))
    with pytest.raises(
        tropc.TropcError, match=rf"weight 'element' of node 'dilate'.* {weight:g}".replace("+", r"\+")
    ):
        approximated(path, "fp16")


def test_padding_that_would_overflow_is_refused(save):
    model = one_node(conv("max", "max"), w=normal(4, 8, 3, 3))
    model.graph.node[0].attribute.append(helper.make_attribute("pad_value", 1e6))
    with pytest.raises(tropc.TropcError, match="the padding of node"):
        approximated(save(model), "fp16")


def test_a_layer_whose_padding_plus_weight_overflows_stays_in_fp32(save):
    text = (
        'y = ai.tropc.TropicalConv <window="min", channel="min", pads=[1,1,1,1], pad_value=-65504.0> (x, w)'
    )
    graph, accuracy = approximated(save(one_node(text, w=np.full((4, 8, 3, 3), -100, "f"))), "fp16")
    assert accuracy["overflowing_layers"]
    assert run_graph(graph, [normal(1, 8, 12, 12)])[0][0, 0, 0, 0] == -65604


def test_infinite_weights_and_the_largest_half_are_kept(save):
    w = normal(4, 8, 3, 3)
    w[0], w[1], w[2, 0, 0, 0] = -np.inf, -65504, np.inf
    graph, accuracy = approximated(save(one_node(conv("max", "max"), w=w)), "fp16")
    (y,) = run_graph(graph, [normal(1, 8, 12, 12)])
    assert not accuracy["overflowing_layers"]
    assert y[0, :3, 5, 5].tolist() == [-np.inf, -65504, np.inf]


GROWING = """g (float[1,64,6] x) => (float[1,3,2] y) {
    [first] a = ai.tropc.TropicalConv <window="max", channel="sum"> (x, w1)
    [second] y = ai.tropc.TropicalConv <window="min", channel="max"> (a, w2) }"""


@pytest.mark.parametrize("hint", [{"input_range": (0, 4000)}, {"calibrate": np.full((1, 64, 6), 4000, "f")}])
def test_a_layer_whose_activations_overflow_stays_in_fp32(build, hint):
    bundle = build(parse(GROWING, w1=normal(4, 64, 3), w2=normal(3, 4, 3)), **ARM, **hint)
    network = tropc.runtime.load(bundle)
    assert [layer.get("precision") for layer in network.manifest.layers] == ["fp16", None]
    samples = "1 calibration samples" if "calibrate" in hint else "32 random inputs"
    assert f"Kept at fp32, since fp16 could overflow on {samples}: second." in summary(bundle)
    np.testing.assert_allclose(network(np.full((1, 64, 6), 4000, "f")), 64 * 4000, 1e-3)


def test_the_reported_error_is_that_of_the_samples_which_may_be_infinite(save):
    path, samples = save(one_node(conv("max", "sum"), w=normal(4, 8, 3, 3))), normal(3, 1, 8, 12, 12) * 50
    samples[0, 0, 0, 3, 3] = -np.inf
    graph, accuracy = approximated(path, "fp16", calibrate=samples)
    assert accuracy["calibrated"]
    assert 0 < accuracy["outputs"][0]["error"] == pytest.approx(worst_error(path, graph, samples), 1e-3)


def test_rounding_fuses_into_the_layer_before_a_pooling(save):
    text = """a = ai.tropc.TropicalConv <window="max", channel="sum"> (x, w)
        b = Relu (a)
        c = MaxPool <kernel_shape=[2,2], strides=[2,2], pads=[1,1,0,0]> (b)
        y = ai.tropc.TropicalConv <window="min", channel="min"> (c, w)"""
    path, x = save(one_node(text, w=normal(8, 8, 3, 3))), normal(1, 8, 12, 12)
    graph, _ = approximated(path, "fp16")
    assert [op.output.dtype for op in graph.operations[:-1]] == [FLOAT16] * (len(graph.operations) - 1)
    assert sum(isinstance(op, Elementwise) for op in graph.operations) == 1
    np.testing.assert_allclose(*run_graph(graph, [x]), *run_graph(load_graph(path), [x]), atol=0.03)


def test_ordinary_layers_stay_in_fp32_and_the_summary_says_so(save, build):
    model = one_node("y = Conv (x, w)", w=normal(4, 8, 3, 3) * 1e6)
    graph, accuracy = approximated(save(model), "fp16")
    assert all(op.w.dtype != FLOAT16 for op in graph.operations if isinstance(op, Contraction))
    assert accuracy["outputs"][0]["error"] == 0
    assert "fp16 changes nothing here" in summary(build(model, **ARM))


def test_verify_passes_with_infinities_and_fails_beyond_its_tolerance(build, save, tmp_path):
    w = normal(4, 8, 3, 3)
    bundle = build(model := one_node(conv("max", "max"), w=w), **ARM)
    result = verify(bundle, save(model))
    assert result.passed
    assert result.samples == 7
    # Under another name, the weights are not compared as files.
    other = one_node(conv("max", "max").replace("w)", "v)"), v=w + 0.03)
    result = verify(bundle, save(other))
    assert result.outputs[0].wrong
    assert not result.problems
    np.save(tmp_path / "large.npy", np.full((1, 8, 12, 12), 70000, "f"))
    assert "NaN or infinite" in verify(bundle, save(model), inputs=tmp_path / "large.npy").problems[0]
