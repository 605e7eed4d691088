"""Arithmetic that a microcontroller does in its own way, against NumPy."""

import numpy as np
import pytest

from tests.models import normal, parse
from tests.random_layers import sprinkle
from tropc.ir.reference import run_graph
from tropc.pipeline import load_approximated
from tropc.precision.options import Numerics

COUNT = 20_000
SPECIAL = np.float32([0, 1, 2.5, 2**-149, 2**-126, 2**24, 2**31, 3.4028235e38, np.inf, np.nan])
SPECIAL = np.r_[SPECIAL, -SPECIAL]


def float_pairs():
    """Every pair of special values, any bits at all, and neighbours, whose difference cancels or ties."""
    random = np.random.default_rng(0)
    a, b = random.integers(0, 2**32, (2, COUNT), np.uint32)
    a[::7] &= 0x81FFFFFF
    b[::2] = a[::2] ^ b[::2] >> random.integers(4, 32, COUNT // 2, np.uint32) ^ b[::2] << 31
    b[::3] &= 0xFFFFF000
    a, b = a.view(np.float32), b.view(np.float32)
    a[: SPECIAL.size**2], b[: SPECIAL.size**2] = (each.ravel() for each in np.meshgrid(SPECIAL, SPECIAL))
    return a, b


def assert_same_bits(got, want, message):
    np.testing.assert_array_equal(got, want, message, strict=True)
    numbers = ~np.isnan(want)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(want[numbers]), message)


@np.errstate(all="ignore")
@pytest.mark.parametrize("cpu", ["cortex-m0", "cortex-m3", "cortex-m55+nomve.fp"])
def test_scalar_floats_are_exact(build, on_board, cpu):
    a, b = float_pairs()
    signed, unsigned = a.view(np.int32) >> b.view(np.int32) % 32, b.view(np.uint32)
    small = np.where(abs(a) < 2**31, a, 0)
    expected = {
        "Add (a, b)": a + b,
        "Sub (a, b)": a - b,
        "Mul (a, b)": a * b,
        "Div (a, b)": a / b,
        "Sqrt (a)": np.sqrt(a),
        "Less (a, b)": a < b,
        "LessOrEqual (a, b)": a <= b,
        "Equal (a, b)": a == b,
        "Cast <to=1> (signed)": signed.astype(np.float32),
        "Cast <to=1> (unsigned)": unsigned.astype(np.float32),
        "Cast <to=6> (small)": small.astype(np.int32),
        "Cast <to=7> (small)": small.astype(np.int64),
        "Mul (long, long)": np.square(signed.astype(np.int64) << 20 | 5),
        "Cast <to=1> (long)": (signed.astype(np.int64) << 20 | 5).astype(np.float32),
    }
    inputs = {
        "float a": a,
        "float b": b,
        "int32 signed": signed,
        "uint32 unsigned": unsigned,
        "float small": small,
    }
    inputs["int64 long"] = signed.astype(np.int64) << 20 | 5
    bundle, core = build(model_of(inputs, expected), "cortex-m", cpu=cpu), cpu.partition("+")[0]
    for (node, want), got in zip(
        expected.items(), on_board(bundle, core, *inputs.values()).outputs, strict=True
    ):
        assert_same_bits(got, want, node)


def model_of(inputs, nodes, **weights):
    """`inputs` are keyed by type and name. Each node gives one output."""
    declared = ", ".join(key.replace(" ", f"{list(array.shape)} ") for key, array in inputs.items())
    outputs = [f"y{number}" for number in range(len(nodes))]
    body = "\n".join(f"{output} = {node}" for output, node in zip(outputs, nodes, strict=True))
    return parse(f"m ({declared}) => ({', '.join(outputs)}) {{ {body} }}", **weights)


@np.errstate(all="ignore")
@pytest.mark.parametrize("core", ["cortex-m0", "cortex-m4", "cortex-m55"])
def test_comparisons_treat_nan_as_numpy_does(build, on_board, core):
    values = SPECIAL[abs(SPECIAL) != 2**-149]  # Helium takes denormals for 0
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    x = sprinkle(np.random.default_rng(0), normal(9, 6), [np.nan, np.inf, -np.inf], 0.1)
    w = normal(6, 8)
    expected = {
        "Less (a, one)": a < 1,
        "Less (one, a)": a > 1,
        "LessOrEqual (a, zero)": a <= 0,
        "LessOrEqual (zero, a)": a >= 0,
        "Less (a, b)": a < b,
        "IsNaN (a)": np.isnan(a),
        "Max (a, b)": np.maximum(a, b),
        "Min (a, b)": np.minimum(a, b),
        "Clip (a, zero, one)": np.clip(a, 0, 1),
        'ai.tropc.TropicalMatMul <reduce="max"> (x, w)': (x[..., None] + w).max(1),
        'ai.tropc.TropicalMatMul <reduce="min"> (finite, w)': (normal(9, 6)[..., None] + w).min(1),
    }
    inputs = {"float a": a, "float b": b, "float x": x, "float finite": normal(9, 6)}
    bundle = build(
        model_of(inputs, expected, w=w, zero=np.float32(0), one=np.float32(1)), "cortex-m", cpu=core
    )
    for (node, want), got in zip(
        expected.items(), on_board(bundle, core, *inputs.values()).outputs, strict=True
    ):
        np.testing.assert_array_equal(got, want, node, strict=True)


@pytest.mark.parametrize(
    ("core", "precision"),
    [("cortex-m0", "int16"), ("cortex-m4", "int8"), ("cortex-m4", "int16"), ("cortex-m55", "int8")],
)
def test_first_layers_and_depthwise_ones_give_every_bit(build, save, on_board, core, precision):
    """One channel has its taps packed in place of channels, and a depthwise layer has nothing to pack."""
    inputs = {"float x": normal(1, 1, 5, 13).clip(-2, 2), "float planes": normal(1, 3, 4, 6).clip(-2, 2)}
    nodes = [
        'ai.tropc.TropicalConv <window="min", channel="sum", pads=[1,2,0,1], strides=[1,2]> (x, w)',
        "Conv <pads=[0,1,0,1], dilations=[1,2]> (x, w)",
        'ai.tropc.TropicalConv <window="max", channel="max", group=3, pads=[1,1,1,1]> (planes, each)',
    ]
    model = model_of(inputs, nodes, w=normal(6, 1, 2, 5), each=normal(3, 1, 3, 3))
    bundle = build(model, "cortex-m", cpu=core, precision=precision, input_range=(-2, 2))
    graph, _ = load_approximated(save(model), None, Numerics.of(precision, None, (-2, 2), False))
    results = zip(
        on_board(bundle, core, *inputs.values()).outputs, run_graph(graph, list(inputs.values())), strict=True
    )
    for got, want in results:
        np.testing.assert_array_equal(got, want, strict=True)
