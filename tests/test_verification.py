import numpy as np
import pytest
from onnx import helper, numpy_helper

import tropc
from tests import models
from tropc import TropcError, verification
from tropc.frontend.oracle import Oracle
from tropc.runtime.network import Network


def with_changed_weight(model, name, index, change):
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    array = numpy_helper.to_array(tensor).copy()
    array.flat[index] += change
    tensor.CopyFrom(numpy_helper.from_array(array, name))
    return model


@pytest.mark.parametrize("target", ["native", "arm"])
def test_a_right_bundle_passes_on_finite_and_non_finite_samples(bundles, tropical_file, target):
    result = tropc.verify(bundles[target], tropical_file)
    assert result.passed
    assert result.samples > 5


@pytest.mark.parametrize("name", ["w1", "b1", "w2", "b2", "w3", "b3"])
def test_one_changed_weight_anywhere_is_found(build, save, name):
    bundle = build(models.paper_network())
    assert tropc.verify(bundle, save(models.paper_network())).passed
    for index, change in ((0, 0.1), (-1, -0.1)):
        result = tropc.verify(bundle, save(with_changed_weight(models.paper_network(), name, index, change)))
        assert not result.passed
        assert result.outputs[0].error > result.outputs[0].tolerance


def test_a_difference_in_nan_alone_is_found(build, save):
    """Masking a tap that never wins changes nothing on finite input."""
    text = """m (float[1,1,9] x) => (float y) {
        y = ai.tropc.TropicalConv <window="max", channel="sum"> (x, w)
    }"""
    masked, losing = (models.parse(text, w=np.float32([[[0] + [tap] * 8]])) for tap in (-np.inf, -1e30))
    for model in (masked, losing):
        model.graph.output[0].type.tensor_type.ClearField("shape")
    assert tropc.verify(build(masked), save(masked)).passed
    assert tropc.verify(build(masked), save(losing)).outputs[0].wrong


def test_a_huge_output_does_not_hide_errors_in_the_others(build, save):
    text = 'm (float[1,8] x) => (float[1,8] y) { y = ai.tropc.TropicalMatMul <reduce="min"> (x, w) }'
    w = models.normal(8, 8)
    w[:, 0] = 1e9
    result = tropc.verify(build(models.parse(text, w=w)), save(models.parse(text, w=w + np.float32(1e-3))))
    assert result.outputs[0].wrong


def test_a_changed_weight_that_never_wins_is_found(build, save):
    text = 'm (float[1,2] x) => (float[1,1] y) { y = ai.tropc.TropicalMatMul <reduce="max"> (x, w) }'
    first, second = (models.parse(text, opset=9, w=np.float32([[0], [loser]])) for loser in (-1e6, -2e6))
    assert tropc.verify(build(first), save(first)).passed
    result = tropc.verify(build(first), save(second))
    assert not result.outputs[0].wrong
    assert not result.passed


@pytest.mark.parametrize(
    ("shape", "samples"), [((1, 3, 13, 11), 1), ((4, 3, 13, 11), 4), ((2, 1, 3, 13, 11), 2)]
)
def test_samples_may_be_stacked_or_joined(bundles, tropical_file, tmp_path, shape, samples):
    np.save(tmp_path / "samples.npy", models.normal(*shape))
    result = tropc.verify(bundles["native"], tropical_file, inputs=tmp_path / "samples.npy")
    assert (result.passed, result.samples) == (True, samples)


@pytest.mark.parametrize("shape", [(0, 3, 13, 11), (1, 3, 11, 13), (3, 13, 11, 1)])
def test_samples_of_another_shape_are_refused(bundles, tropical_file, tmp_path, shape):
    np.save(tmp_path / "samples.npy", np.zeros(shape))
    with pytest.raises(TropcError, match="has shape"):
        tropc.verify(bundles["native"], tropical_file, inputs=tmp_path / "samples.npy")


def test_another_model_is_refused(bundles, save):
    with pytest.raises(TropcError, match="cannot be run on the bundle's inputs"):
        tropc.verify(bundles["native"], save(models.paper_network()))


def model_of(signature, body, **weights):
    model = models.parse(f"m {signature} {{ {body} }}", **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(
    "body",
    [
        "y = MaxPool <kernel_shape=[2,2], strides=[2,2]> (x)",
        "y = MaxPool <kernel_shape=[3,3], pads=[1,1,1,1]> (x)",
        'y = Resize (x, "", scales)',
    ],
)
def test_operators_that_the_evaluator_misjudges_do_not_fail_a_right_bundle(build, save, body):
    model = model_of("(float[1,2,6,6] x) => (float y)", body, scales=np.float32([1, 1, 2, 2]))
    assert tropc.verify(build(model), save(model)).passed


@pytest.mark.parametrize(
    ("dtype", "other"),
    [
        ("int64", "a = Add (x, big)  y = Add (a, one)"),
        ("int16", "a = Cast <to=2> (x)  b = Cast <to=5> (a)  y = Add (b, big)"),
    ],
)
def test_integers_are_compared_exactly(build, save, dtype, other):
    weights = {"big": np.array(np.iinfo(dtype).max // 2, dtype), "one": np.ones((), dtype)}
    right, wrong = (
        model_of(f"({dtype}[50] x) => ({dtype} y)", b, **weights) for b in ("y = Add (x, big)", other)
    )
    assert tropc.verify(build(right), save(right)).passed
    assert not tropc.verify(build(right), save(wrong)).passed


def test_a_pixel_that_rounds_by_a_hair_does_not_fail_a_right_bundle(build, save):
    body = """f = Cast <to=1> (x)  c = Conv (f, w)  d = Clip (c, low, high)
              r = Round (d)  y = Cast <to=2> (r)"""
    weights = {"w": np.abs(models.normal(3, 3, 5, 5)) / 60, "low": np.float32(0), "high": np.float32(255)}
    model = model_of("(uint8[1,3,200,200] x) => (uint8 y)", body, **weights)
    result = tropc.verify(build(model), save(model))
    assert result.passed
    assert result.outputs[0].error <= 1


@pytest.fixture
def spoil(monkeypatch):
    """Every bundle's first output passes through `change`, which works in place."""

    def spoil(change, run=Network.run):
        def spoilt(network, arrays):
            outputs = run(network, arrays)
            change(outputs[0])
            return outputs

        monkeypatch.setattr(Network, "run", spoilt)

    return spoil


def test_each_of_many_samples_keeps_its_own_tolerance(bundles, tropical_file, tmp_path, spoil):
    samples = models.normal(300, 3, 13, 11)
    samples[np.arange(300) != verification._LONE_SAMPLES] *= 1e6
    samples[27, 0, 0, 0] = np.nan
    np.save(path := tmp_path / "samples.npy", samples)
    result = tropc.verify(bundles["native"], tropical_file, inputs=path)
    assert (result.passed, result.samples, result.outputs[0].values) == (True, 300, 3000)

    spoil(lambda y: len(y) > 1 and np.add.at(y, (0, 3), 0.01))
    (output,) = tropc.verify(bundles["native"], tropical_file, inputs=path).outputs
    assert (output.wrong, output.error) == (1, pytest.approx(0.01, rel=0.01))


def test_given_samples_meet_the_kernels_for_one_sample(bundles, tropical_file, tmp_path, spoil):
    np.save(path := tmp_path / "samples.npy", models.normal(32, 3, 13, 11))
    spoil(lambda y: y[len(y) // 8 * 8 :].fill(0))
    assert not tropc.verify(bundles["native"], tropical_file, inputs=path).passed


@pytest.mark.parametrize("options", [{}, {"precision": "int16", "input_range": (0, 1)}])
def test_a_fault_that_only_a_large_batch_meets_is_found(build, save, spoil, options):
    text = 'm (float[N,200] x) => (float[N,50] y) { y = ai.tropc.TropicalMatMul <reduce="max"> (x, w) }'
    model = models.parse(text, w=models.normal(200, 50))
    bundle = build(model, **options)
    assert tropc.verify(bundle, save(model)).passed
    spoil(lambda y: y[7:8].fill(0))
    assert not tropc.verify(bundle, save(model)).passed


def test_a_result_that_agrees_at_once_costs_one_run_of_the_model(build, save, monkeypatch):
    model, runs, run = model_of("(float[40] x) => (float y)", "y = Neg (x)"), [], Oracle.run
    monkeypatch.setattr(Oracle, "run", lambda *given, **named: runs.append(1) or run(*given, **named))
    result = tropc.verify(build(model), save(model))
    assert (result.passed, len(runs)) == (True, result.samples)


def test_the_typical_magnitude_is_each_rows_median_above_zero():
    rows = np.float32([[0, 0, 0, 0], [0, 5, 0, 0], [4, 0, 1, 0], [9, 2, 0, 3], [8, 1, 2, 4]])
    assert verification._typical(rows).tolist() == [[0], [5], [2.5], [3], [3]]


def test_the_evaluator_keeps_layers_of_different_kinds_apart():
    body = """a = ai.tropc.TropicalConv <window="max", channel="sum"> (x, w, "", s)
              y = ai.tropc.TropicalConv <window="min", channel="sum"> (a, w)"""
    weights = {"w": np.float32([[[0, 1]]]), "s": np.float32([[2]])}
    oracle = Oracle(model_of("(float[1,1,4] x) => (float y)", body, **weights))
    (y,) = oracle.run({"x": np.float32([[[5, 1, 2, np.nan]]])}, non_finite=True)
    np.testing.assert_array_equal(y, np.float32([[[7, np.nan]]]), strict=True)


def test_an_operator_that_the_evaluator_misjudges_is_seen_inside_a_function():
    model = model_of("(float[1,2,6,6] x) => (float y)", 'y = Resize (x, "", s)', s=np.float32([1, 1, 2, 2]))
    model.functions.append(
        helper.make_function("own", "Grow", ["x", "s"], ["y"], model.graph.node, model.opset_import)
    )
    model.graph.node[0].CopyFrom(helper.make_node("Grow", ["x", "s"], ["y"], domain="own"))
    model.opset_import.append(helper.make_opsetid("own", 1))
    assert not Oracle(model).judges_infinities


def test_bool_scalar_and_empty_outputs_are_compared(build, save):
    text = """m (float[N,3] x, float s, float[0] e) => (bool[N,3] b, float t, float[0] f) {{
        b = {} (x, s)  t = Neg (s)  f = Neg (e)
    }}"""
    right, wrong = (models.parse(text.format(op)) for op in ("Less", "Greater"))
    bundle = build(right)
    assert tropc.verify(bundle, save(right)).passed
    assert [output.wrong for output in tropc.verify(bundle, save(wrong)).outputs] == [3, 0, 0]
