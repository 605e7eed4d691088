"""Integer and shift-add code on every instruction set: the bits of the IR's reference, within the bound."""

import numpy as np
import pytest

import tropc
from tests import models
from tests.formulas import IDENTITIES
from tests.random_graphs import random_graph
from tests.random_layers import pick, random_conv, random_matmul, side_by_side
from tropc.ir.reference import run_graph
from tropc.passes import share_literals
from tropc.pipeline import load_approximated, load_graph
from tropc.precision import choice
from tropc.precision.options import Numerics

LIMIT = 3.0
ONCE = pytest.mark.parametrize("random", [0], indirect=True)


@pytest.fixture(autouse=True)
def cheapest_settings(monkeypatch):
    """However much they lose, so that int8 is what runs."""
    monkeypatch.setattr(choice._Search, "_loses_too_much", lambda self, cheap: False)
    monkeypatch.setattr(choice, "_USELESS", np.inf)
    monkeypatch.setattr(choice, "_RANDOM", (4, 0))


def finite_case(random):
    """Masks stay, as long as every result is finite."""
    while True:
        case = pick(random, random_conv, random_conv, random_conv, random_matmul)(random)
        mask = IDENTITIES[case.attributes.get("window") or case.attributes["reduce"]]
        for name, array in case.operands.items():
            if array is not None:
                keeps = np.isfinite(array) | ((array == mask) & (name not in case.fed))
                case.operands[name] = np.where(keeps, array, 0.5).astype(np.float32)
        pad_value = case.attributes.get("pad_value", 0)
        if (np.isfinite(pad_value) or pad_value == mask) and np.isfinite(case.expected({})).all():
            return case


def inputs_for(graph, random):
    """Anywhere in the range, at its ends, and beyond it."""
    shapes = [port.value.shape for port in graph.inputs]
    for values in (np.linspace(-LIMIT, LIMIT, 9973), [-LIMIT, LIMIT], [-LIMIT], [LIMIT], [-np.inf, 1e30, 1]):
        yield [np.asarray(random.choice(values, shape), np.float32) for shape in shapes]


def check(path, network, random, precision, mul_free):
    model = load_graph(path)
    integers, _ = load_approximated(path, None, Numerics.of(precision, None, (-LIMIT, LIMIT), mul_free))
    for inputs in inputs_for(model, random):
        real = run_graph(model, [array.clip(-LIMIT, LIMIT) for array in inputs])
        results = network.run(inputs), run_graph(integers, inputs), real, network.manifest.accuracy["outputs"]
        for got, exact, want, reported in zip(*results, strict=True):
            np.testing.assert_array_equal(got, exact, reported["name"])
            if not any(np.shares_memory(exact, array) for array in inputs):
                slack = 1e-5 * np.abs(want).max()
                assert np.abs(got - want).max() <= reported["error_bound"] + slack, reported["name"]


@ONCE
def test_random_tropical_layers(save, load, options, random, tmp_path, any_plan):
    precision = "int8" if any_plan == "arbitrary" else pick(random, "int16", "int8")
    path = save(side_by_side([finite_case(random) for _ in range(3)]))
    tropc.compile(path, output=tmp_path / "net", precision=precision, input_range=(-LIMIT, LIMIT), **options)
    check(path, load(tmp_path / "net"), random, precision, False)


@ONCE
def test_random_graphs(save, load, options, random, tmp_path):
    precision, mul_free = pick(random, "int16", "int8"), bool(pick(random, 0, 1, 1))
    path = save(random_graph(random)[0])
    settings = {"precision": precision, "input_range": (-LIMIT, LIMIT), "mul_free": mul_free}
    manifest = tropc.compile(path, output=tmp_path / "net", **settings, **options)
    assert manifest.multiplication_free or not mul_free
    check(path, load(tmp_path / "net"), random, precision, mul_free)


@ONCE
@pytest.mark.parametrize("options", ["native", "arm"], indirect=True)
def test_the_layers_of_a_stack_share_kernels_whatever_their_ranges(
    save, load, options, random, tmp_path, monkeypatch
):
    monkeypatch.setattr(share_literals, "_LEAST_KERNELS", 2)
    depth, layer = 6, 'ai.tropc.TropicalConv <window="max", channel="min", pads=[1,1,1,1]>'
    body = "  ".join(f"x{n + 1} = {layer} (x{n}, w{n})" for n in range(depth))
    weights = {f"w{n}": models.normal(2, 2, 3, 3, seed=n) / 50 for n in range(depth)}
    path = save(models.parse(f"g (float[1,2,3,3] x0) => (float[1,2,3,3] x{depth}) {{ {body} }}", **weights))
    settings = {"precision": "int16", "input_range": (-LIMIT, LIMIT)}
    manifest = tropc.compile(path, output=tmp_path / "net", **settings, **options)
    assert len({tuple(layer["kernels"]) for layer in manifest.layers[1:-1]}) == 1
    check(path, load(tmp_path / "net"), random, "int16", False)


MIXED = """
mixed (float[1,5,9,8] x) => (float[1,7] y) {
    a = Conv <pads=[1,1,1,1]> (x, w1, b1)
    b = Tanh (a)
    c = ai.tropc.TropicalConv <window="min", channel="sum", pads=[1,1,1,1]> (b, w2, "", s)
    d = Sigmoid (c)
    e = Mul (d, b)
    f = AveragePool <kernel_shape=[3,3], strides=[3,3]> (e)
    g = Flatten (f)
    h = MatMul (g, w3)
    y = Softmax (h)
}"""


@ONCE
@pytest.mark.parametrize("precision", ["int16", "fp32"])
@pytest.mark.parametrize("options", ["sse2 on wide layouts", "arm", "cuda"], indirect=True)
def test_tables_and_products_need_no_multiply(save, load, options, random, tmp_path, precision):
    shapes = {"w1": (3, 5, 3, 3), "b1": (3,), "w2": (3, 3, 3, 3), "s": (3, 3), "w3": (18, 7)}
    path = save(models.parse(MIXED, **{name: models.normal(*shape) / 3 for name, shape in shapes.items()}))
    settings = {"precision": precision, "input_range": (-LIMIT, LIMIT), "mul_free": True}
    assert tropc.compile(path, output=tmp_path / "net", **settings, **options).multiplication_free
    network, x = load(tmp_path / "net"), models.normal(1, 5, 9, 8).clip(-LIMIT, LIMIT)
    np.testing.assert_allclose(
        network(x), *run_graph(load_graph(path), [x]), atol=5e-3 if precision == "int16" else 1e-3
    )
    if precision == "int16":
        check(path, network, random, precision, True)
        x.flat[-1] = np.nan
        with pytest.raises(tropc.TropcError, match="holds NaN"):
            network(x)


@pytest.mark.parametrize("options", ["native", "cuda"], indirect=True)
def test_a_float_times_a_literal_needs_no_multiply(build, load, options):
    model = models.parse("g (float[5] x) => (float[5] y) { y = HardSwish (x) }")
    network, x = load(build(model, mul_free=True, **options)), np.float32([-4, -1, 0, 0.3, 5])
    np.testing.assert_allclose(network(x), x * np.clip(x / 6 + 0.5, 0, 1), 1e-6)


@pytest.mark.parametrize("options", ["native", "cuda"], indirect=True)
def test_weights_may_start_like_a_byte_order_mark(build, load, options):
    """As an int16 of -2 does."""
    w = np.frombuffer(b"\xfe\xff\x80\x3f" * 5, np.float32)
    network = load(build(models.parse("g (float[5] x) => (float[5] y) { y = Add (x, w) }", w=w), **options))
    np.testing.assert_array_equal(network(np.zeros(5, np.float32)), w)
