"""How close integer and shift-add models stay to the original, and whether tropc reports that truly.

Most run in the IR's reference, which `backends/test_integers.py` ties to every target bit for bit.
"""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from onnx import helper

import tropc
from tests import models
from tests.conftest import reference_file
from tests.models import normal, parse
from tropc.cli import output
from tropc.ir.builder import Builder
from tropc.ir.counts import multiplies
from tropc.ir.expression import Operand, evaluate
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import FLOAT32, INT32, Contraction, Value
from tropc.ir.powers import FORMS
from tropc.ir.reference import run_graph
from tropc.nn import CSPNN, CSPNNClassifier, power_of_two_weights
from tropc.passes.fixed_point.formats import WIDE_LIMIT, Format, rescaling
from tropc.passes.mul_free import floats
from tropc.pipeline import load_approximated, load_graph
from tropc.precision import choice
from tropc.precision.options import Numerics
from tropc.runtime import load
from tropc.runtime.manifest import read_manifest


def approximated(path, precision="fp32", calibrate=None, input_range=None, mul_free=False):
    return load_approximated(path, None, Numerics.of(precision, calibrate, input_range, mul_free))


def worst_error(path, graph, inputs):
    model = load_graph(path)
    return max(np.abs(run_graph(graph, [x])[0] - run_graph(model, [x])[0]).max() for x in inputs)


def one_node(node, **weights):
    return parse(f"g (float[1,8,12,12] x) => (float[?,?,?,?] y) {{ {node} }}", **weights)


def conv(window, channel):
    return f'y = ai.tropc.TropicalConv <window="{window}", channel="{channel}", pads=[1,1,1,1]> (x, w)'


@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize(
    "node", [conv("min", "sum"), conv("min", "max"), conv("max", "max"), "y = Conv (x, w)"]
)
def test_the_bound_holds_and_is_within_ten_times_the_worst_error(save, node, precision):
    path = save(one_node(node, w=normal(16, 8, 3, 3)))
    graph, accuracy = approximated(path, precision, input_range=(-2, 3))
    inputs = np.random.default_rng(1).uniform(-2, 3, (8, 1, 8, 12, 12)).astype(np.float32)
    worst = worst_error(path, graph, inputs)
    assert worst <= accuracy["outputs"][0]["error_bound"] <= 10 * worst


@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("window", ["min", "max"])
@pytest.mark.parametrize("channel", ["sum", "min", "max"])
def test_padding_and_masks_never_win_whatever_the_weights(save, window, channel, precision):
    """The best weights are on the rim, where padding falls; all are far from 0, and some are masks."""
    w = normal(4, 8, 3, 3) + 5
    w[..., 1, 1] -= 6
    w[::2, :, 0], w[1, :, :, 2] = -np.inf, -1e30
    path = save(one_node(conv(window, channel), w=w if window == "max" else -w))
    graph, accuracy = approximated(path, precision, input_range=(-1, 1))
    inputs = [np.full((1, 8, 12, 12), end, np.float32) for end in (-1, 1)] + [np.sign(normal(1, 8, 12, 12))]
    bound = accuracy["outputs"][0]["error_bound"]
    assert worst_error(path, graph, inputs) <= bound + 1e-5
    assert bound < (0.25 if precision == "int8" else 0.002) * (8 if channel == "sum" else 1)


@pytest.mark.parametrize("value", [-np.inf, -1e4, -1.5, 2.0])
def test_a_pad_value_costs_precision_only_if_it_can_win(save, value):
    model = one_node(conv("max", "sum"), w=normal(4, 8, 3, 3))
    model.graph.node[0].attribute.append(helper.make_attribute("pad_value", value))
    graph, accuracy = approximated(path := save(model), "int16", input_range=(-1, 1))
    inputs = [np.full((1, 8, 12, 12), end, np.float32) for end in (-1, 0.3)]
    assert worst_error(path, graph, inputs) <= accuracy["outputs"][0]["error_bound"] < 0.01


@pytest.mark.parametrize("mul_free", [False, True])
def test_the_longest_sums_do_not_wrap(build, mul_free):
    text = """g (float[1,5000] x) => (float[1,1] y, float[1,1,1] z) {
        y = MatMul (x, ones)
        column = Reshape (x, shape)
        z = ai.tropc.TropicalConv <window="max", channel="sum"> (column, w) }"""
    model = parse(text, ones=np.ones((5000, 1), "f"), shape=[1, 5000, 1], w=np.ones((1, 5000, 1), "f"))
    network = load(build(model, precision="int8", input_range="-7.9:7.9", mul_free=mul_free))
    for x in (-7.9, 7.9, np.inf):
        inside = min(x, 7.9)
        np.testing.assert_allclose(np.ravel(network(np.full((1, 5000), x, "f"))[0]), 5000 * inside, rtol=0.02)
        np.testing.assert_allclose(
            np.ravel(network(np.full((1, 5000), x, "f"))[1]), 5000 * (inside + 1), rtol=0.02
        )


@pytest.mark.parametrize("shift", [1, 30, 31, 40])
def test_rounding_the_widest_integers_does_not_wrap(shift):
    source, x = Format(INT32, 0, -WIDE_LIMIT, WIDE_LIMIT), np.int32([-WIDE_LIMIT, -1, 0, WIDE_LIMIT])
    rounded = evaluate(rescaling(source, Format(INT32, -shift, -WIDE_LIMIT, WIDE_LIMIT)), [x])
    assert np.abs(rounded - x / 2**shift).max() <= 0.5


OPERATORS = [
    *(f"y = {name} (x)" for name in ("Sigmoid", "Tanh", "Softmax", "LogSoftmax", "Gelu", "HardSwish", "Elu")),
    *(f"y = {name} (x)" for name in ("LeakyRelu", "Softplus", "Abs", "GlobalAveragePool", "ReduceL2")),
    "y = AveragePool <kernel_shape=[3,3], pads=[1,1,1,1]> (x)",
    "y = MaxPool <kernel_shape=[3,3], pads=[1,1,1,1]> (x)",
    "y = BatchNormalization (x, w, w, w, positive)",
    "y = InstanceNormalization (x, w, w)",
    "y = LayerNormalization (x, row)",
    "y = Clip (x, low, huge)",
    "s = Sigmoid (x) y = Concat <axis=1> (x, s)",
    "y = ConvTranspose <strides=[2,2]> (x, filters)",
    'y = Resize <mode="linear"> (x, "", scales)',
]


@pytest.mark.parametrize("node", OPERATORS)
def test_ordinary_operators_lose_little_without_multiplies(save, node):
    weights = {
        "w": normal(8),
        "positive": normal(8) ** 2 + 0.1,
        "row": normal(12),
        "filters": normal(8, 2, 3, 3),
    }
    numbers = {"low": np.float32(-1), "huge": np.float32(3e38), "scales": np.float32([1, 1, 1.5, 3])}
    path, samples = save(one_node(node, **weights, **numbers)), normal(4, 1, 8, 12, 12) * 2
    limit = float(np.abs(samples).max())
    for options in (
        {},
        {"precision": "int16", "calibrate": samples},
        {"precision": "int16", "input_range": (-limit, limit)},
    ):
        if "input_range" in options and "Norm" in node and "Batch" not in node:
            continue  # without samples, a variance may be as small as epsilon
        graph, accuracy = approximated(path, mul_free=True, **options)
        (reported,), worst = accuracy["outputs"], worst_error(path, graph, samples)
        assert not any(map(multiplies, graph.operations))
        assert worst <= 0.02 * np.abs(run_graph(load_graph(path), [samples[0]])[0]).max()
        assert worst <= (reported["error_bound"] or np.inf) + 1e-5


@pytest.mark.parametrize(("node", "base"), [("Exp (x)", np.e), ("Pow (b, x)", 2), ("Pow (b, x)", 0.375)])
def test_exponentials_are_accurate_over_their_whole_range(build, node, base):
    x = np.float32(
        [*np.linspace(-87, 88.7, 4093) / np.log(base), 0, 1e-40, 1e3, -1e3, 3e38, np.inf, -np.inf, np.nan]
    )
    model = parse(f"g (float[{x.size}] x) => (float[{x.size}] y) {{ y = {node} }}", b=np.float32(base))
    with np.errstate(over="ignore"):
        want = (base ** x.astype(float)).astype("f")
    got = load(build(model, mul_free=True))(x)
    np.testing.assert_allclose(got, want, rtol=3e-5)
    assert got[x == 0] == 1


def test_a_softmax_keeps_its_small_probabilities(save):
    path, x = save(one_node("y = Softmax (x)")), normal(1, 8, 12, 12) * 10
    graph, _ = approximated(path, mul_free=True)
    np.testing.assert_allclose(*run_graph(graph, [x]), *run_graph(load_graph(path), [x]), 5e-4, 1e-37)


@pytest.mark.parametrize(("p", "share"), [(2, 0.002), (3, 0.01), (4, 0.02)])
def test_the_root_of_a_norm_keeps_small_windows_at_int16(save, p, share):
    path = save(one_node(f"y = LpPool <kernel_shape=[2,2], p={p}> (x)"))
    x = normal(1, 8, 12, 12) * np.geomspace(1, 0.01, 12, dtype="f")
    _, accuracy = approximated(path, "int16", calibrate=x)
    assert accuracy["outputs"][0]["error"] < share * accuracy["outputs"][0]["span"]


def test_a_norm_without_multiplies_is_not_upset_by_a_large_mean(build):
    model = parse(
        "g (float[64,20] x) => (float[64,20] y) { y = LayerNormalization (x, w) }", w=np.ones(20, "f")
    )
    x = normal(64, 1) * 1000 + normal(64, 20) * np.linspace(0, 0.02, 64, dtype="f")[:, None]
    centred = x - x.mean(1, keepdims=True, dtype=float)
    want = centred / np.sqrt(np.square(centred).mean(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(load(build(model, "arm", mul_free=True))(x), want, atol=1e-3)


def test_centring_without_multiplies_keeps_infinities(save):
    path = save(one_node("m = ReduceMean (x, axes) y = Sub (x, m)", axes=[3]))
    x = normal(1, 8, 12, 12)
    x[0, 0, 0, 0] = np.inf
    graph, _ = approximated(path, mul_free=True)
    np.testing.assert_allclose(*run_graph(graph, [x]), *run_graph(load_graph(path), [x]), atol=1e-6)


def test_float_products_keep_special_values():
    values = np.float32([0, -0.0, 1, -1.5, 3e38, -1e-30, 1 / 3, np.inf, -np.inf, np.nan, 123.456, 1e20])
    a, b, builder = Value("a", (len(values), 1)), Value("b", values.shape), Builder("", "", "")
    result = floats.product(builder, a, b)
    graph = Graph((Port("a", a), Port("b", b)), tuple(builder.emitted), (Port("y", result),))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            *run_graph(graph, [values[:, None], values]), np.outer(values, values), 3e-7
        )


@pytest.mark.parametrize("terms", [1, 2, 3, 4])
def test_weights_trained_as_powers_of_two_lose_nothing(tmp_path, terms):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(20, 5, bias=False), torch.randint(-8, 9, (64, 20)).float()
    target, optimizer = x[:, :5] * 0.3, torch.optim.SGD(model.parameters(), 0.02)
    with power_of_two_weights(model, terms):
        for _ in range(100):
            optimizer.zero_grad()
            (loss := (model(x) - target).square().mean()).backward()
            optimizer.step()
    assert loss < 0.2 * target.square().mean()
    tropc.export(model, x, path := tmp_path / "net.onnx")
    for options in ({}, {"precision": "int16", "input_range": "-8:8"}):
        manifest = tropc.compile(path, output=tmp_path / "net", mul_free=True, **options)
        assert manifest.layers[0]["terms"] <= max(2, terms)
        np.testing.assert_array_equal(load(tmp_path / "net")(x.numpy()), model(x).detach())


@pytest.mark.parametrize("semiring", ["linear", "max"])
@pytest.mark.parametrize("precision", ["fp32", "int16", "int8"])
def test_cspnn_stages_compile_without_multiplies(tmp_path, semiring, precision):
    torch.manual_seed(0)
    model, x = CSPNN(16, 16, semiring=semiring), torch.randn(8, 16, 16)
    tropc.export(model, x[:1], path := tmp_path / "net.onnx", dynamic_batch=True)
    manifest = tropc.compile(
        path, output=tmp_path / "net", precision=precision, calibrate=x.numpy(), mul_free=True
    )
    error = np.abs(load(tmp_path / "net")(x.numpy()) - model(x).detach().numpy()).max()
    assert manifest.multiplication_free
    assert error == pytest.approx(manifest.accuracy["outputs"][0]["error"], abs=1e-5)
    assert error < (0.1 if precision == "int8" else 0.02) * manifest.accuracy["outputs"][0]["span"]


def test_a_classifier_attuned_to_powers_of_two_loses_nothing_and_skips_empty_points(tmp_path):
    torch.manual_seed(0)
    images = torch.rand(5, 8, 8)
    model = CSPNNClassifier(8, 3, 2).fit(images, [0, 0, 1, 1, 2], templates="given", terms=2)
    tropc.export(model, images[:1], path := tmp_path / "net.onnx")
    graph, _ = approximated(path, mul_free=True)
    assert worst_error(path, graph, images[:, None].numpy()) < 1e-6
    assert {op.arithmetic.powers.terms for op in graph.operations if isinstance(op, Contraction)} == {2}
    graph, _ = approximated(path, "int16", input_range="0:1", mul_free=True)
    assert worst_error(path, graph, images[:, None].numpy()) < 1e-3


def test_a_uint8_image_needs_no_float_arithmetic(save):
    text = """g (uint8[1,3,9,9] x) => (int64[1,1] y) {
        a = Cast <to=1> (x)  b = Div (a, scale)  c = Sub (b, mean)
        d = ai.tropc.TropicalConv <window="max", channel="sum"> (c, w)
        e = Flatten (d)  f = MatMul (e, dense)  y = ArgMax <axis=1> (f) }"""
    numbers = {"scale": np.float32(255), "mean": np.float32(0.4)}
    path = save(parse(text, w=normal(4, 3, 3, 3), dense=normal(196, 9), **numbers))
    graph, _ = approximated(path, "int16", mul_free=True)
    assert FLOAT32 not in {value.dtype for op in graph.operations for value in (op.output, *op.inputs)}
    assert (
        worst_error(path, graph, np.random.default_rng(0).integers(256, size=(8, 1, 3, 9, 9), dtype="u1"))
        == 0
    )


def test_a_range_for_floats_leaves_masks_and_indices_alone(save):
    text = """g (float[2] x, bool[2] mask, int64[2] order) => (float[2] y) {
        a = Gather (x, order)  b = Where (mask, w, a)  y = Mul (b, b) }"""
    path = save(parse(text, w=np.float32([5, 7])))
    graph, accuracy = approximated(path, "int16", input_range="-0.5:0.5")
    (y,) = run_graph(graph, [np.float32([0.3, -0.4]), np.array([True, False]), np.int64([1, 0])])
    assert np.abs(y - [25, 0.09]).max() <= accuracy["outputs"][0]["error_bound"] < 0.01


def test_a_comparison_that_no_sample_met_does_not_wrap(save):
    text = """g (float[2] x, float[2] z) => (float[2] y) {
        a = Equal (x, z)  b = Cast <to=1> (a)  c = Mul (b, large)  y = Add (c, x) }"""
    samples = {"x": np.float32([0, 1]), "z": np.float32([1, 0])}
    graph, _ = approximated(save(parse(text, large=np.float32(2048))), "int16", samples)
    np.testing.assert_array_equal(run_graph(graph, [np.zeros(2, np.float32)] * 2)[0], 2048)


def test_an_image_may_be_centred_in_integers(save):
    text = "g (uint8[4] x) => (float[4] y) { a = Cast <to=6> (x)  b = Sub (a, half)  y = Cast <to=1> (b) }"
    graph, _ = approximated(path := save(parse(text, half=np.int32(128))), "int16")
    assert worst_error(path, graph, [np.uint8([0, 1, 128, 255])]) == 0


def test_the_summary_says_where_inputs_are_clamped(build, capsys):
    """A range that was meant for the normalised image is an easy mistake, and the error cannot show it."""
    model = parse("g (uint8[4] x) => (float[4] y) { y = Cast <to=1> (x) }")
    manifest = read_manifest(build(model, precision="int16", input_range="-1:1"))
    output.show(manifest.as_json() | {"bundle": "net"}, output.compiled, json=False)
    assert "Scaled for x from 0 to 1." in capsys.readouterr().out


@pytest.mark.parametrize("form", FORMS)
def test_shifts_and_adds_give_every_sum_of_powers_exactly(form):
    form, x = replace(form, reach=5), np.int32(-77)
    terms = np.array(list(product(np.outer([1, -1], 2 ** np.arange(6)).ravel(), repeat=form.terms)))
    if form.alternating:
        terms = terms[(terms[:, 1:] * terms[:, :-1] < 0).all(1)]
    weights = terms.sum(1)
    codes = form.codes(form.nearest(weights))
    for stored in (codes, form.narrowed(codes)):
        expression = form.integer_product(Operand(0), Operand(1), 8 * stored.itemsize)
        got = evaluate(expression, [x << form.reach, stored.astype(INT32)]) - form.excess(codes)
        np.testing.assert_array_equal(got, x * weights)


def test_a_deep_model_has_its_layers_tried_in_runs(save, monkeypatch):
    """Only the last layer needs the low bits of its input."""
    monkeypatch.setattr(choice, "_TRIED_LAYERS", 1)
    monkeypatch.setattr(choice, "_FEWEST_TRIALS", 2)
    layer = 'ai.tropc.TropicalConv <window="max", channel="max">'
    text = f"""g (float[1,2,4,4] x) => (float[1,2,4,4] y) {{
        a = {layer} (x, w)  b = {layer} (a, w)  c = {layer} (b, w, offset)  y = {layer} (c, w, back) }}"""
    path = save(parse(text, w=normal(2, 2, 1, 1), offset=np.full(2, 900, "f"), back=np.full(2, -900, "f")))
    graph, _ = approximated(path, "int8", normal(8, 2, 4, 4))
    types = [op.x.dtype.name for op in graph.operations if isinstance(op, Contraction)]
    assert types == ["int8", "int8", "int8", "int16"]


def test_a_layer_that_would_lose_too_much_stays_at_int16(build, capsys):
    """The second layer takes a large offset away again, so it needs the low bits of its input."""
    text = """g (float[1,4,10,10] x) => (float[1,4,6,6] y) {
        [easy] a = ai.tropc.TropicalConv <window="max", channel="sum"> (x, w, offset)
        [hard] y = ai.tropc.TropicalConv <window="max", channel="max"> (a, w, back) }"""
    model = parse(text, w=normal(4, 4, 3, 3), offset=np.full(4, 900, "f"), back=np.full(4, -900, "f"))
    manifest = read_manifest(build(model, precision="int8", calibrate=normal(8, 4, 10, 10)))
    assert [layer["precision"] for layer in manifest.layers] == ["int8", "int16"]
    output.show(manifest.as_json() | {"bundle": "net"}, output.compiled, json=False)
    assert "Kept at int16, since int8 would lose too much: hard." in capsys.readouterr().out


@pytest.mark.parametrize("options", [{"input_range": "-3:3"}, {"calibrate": normal(8, 3, 32, 32)}])
def test_verify_allows_the_rounding_and_no_more(save, tmp_path, options):
    path, bundle = save(models.paper_network()), tmp_path / "net"
    tropc.compile(path, output=bundle, precision="int16", **options)
    np.save(tmp_path / "beyond.npy", normal(2, 3, 32, 32, seed=1) * 1.2)
    assert tropc.verify(bundle, path).passed
    assert tropc.verify(bundle, path, inputs=tmp_path / "beyond.npy").passed
    other = models.paper_network()
    other.graph.node[1].attribute[0].s = b"min"
    assert tropc.verify(bundle, save(other)).outputs[0].wrong


def test_verify_takes_a_scalar_input(save, tmp_path):
    path = save(parse("g (float x) => (float y) { y = Sigmoid (x) }"))
    tropc.compile(path, output=tmp_path / "net", precision="int16", input_range="0:1")
    assert tropc.verify(tmp_path / "net", path).passed


def test_verify_fails_if_the_only_answer_is_wrong(save, tmp_path):
    text = "g (float[1,3] x) => (int64[1,1] y) {{ y = {} <axis=1> (x) }}"
    bundle, sample = tmp_path / "net", tmp_path / "one.npy"
    tropc.compile(save(parse(text.format("ArgMax"))), output=bundle, precision="int16", input_range="0:1")
    np.save(sample, [[0.1, 0.5, 0.9]])
    assert not tropc.verify(bundle, save(parse(text.format("ArgMin"))), inputs=sample).passed


def test_verify_allows_few_changed_rankings(save, tmp_path):
    def ranking(function):
        return save(parse(f"g (float[200,9] x) => (int64[200,1] y) {{ y = {function} <axis=1> (x) }}"))

    tropc.compile(ranking("ArgMax"), output=tmp_path / "net", precision="int16", input_range="0:1")
    close = np.random.default_rng(0).random((200, 9), np.float32)
    close[:3, :2] = 1 - 1e-7, 1
    np.save(tmp_path / "close.npy", close)
    result = tropc.verify(tmp_path / "net", ranking("ArgMax"), inputs=tmp_path / "close.npy")
    assert (result.passed, result.outputs[0].wrong) == (True, 3)
    assert not tropc.verify(tmp_path / "net", ranking("ArgMin")).passed


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", 0.001), ("int16", 0.001), ("int8", 0.01)])
def test_mnist_8_keeps_its_accuracy_without_multiplies(tmp_path, precision, allowed):
    data, path = np.load(reference_file("data/mnist.npz")), reference_file("models/deployed/mnist-8.onnx")
    samples, images = (
        data[part][:n, None, None].astype("f") / 255 for part, n in (("x_train", 100), ("x_test", 10_000))
    )
    manifest = tropc.compile(path, output=tmp_path, precision=precision, calibrate=samples, mul_free=True)
    network = load(tmp_path)
    assert manifest.multiplication_free
    assert manifest.accuracy["outputs"][0]["top1_agreement"] >= 0.99
    assert np.mean([network(image).argmax() for image in images] == data["y_test"]) >= 0.989 - allowed
