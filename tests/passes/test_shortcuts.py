"""Which layers get stencils, comparisons on bits and guarded streams, and which must not."""

import numpy as np
import pytest

from tests.models import normal, parse
from tropc.backends.targets import AVX512, NEON
from tropc.ir.operations import Contraction
from tropc.ir.program import Guard, usual_kernel
from tropc.ir.stencil import Stencil
from tropc.passes.integer_order import mark_integer_order
from tropc.passes.lower import lower
from tropc.pipeline import load_graph

INF = np.inf
W = normal(4, 4, 3, 3)
CROSS = np.add.outer(np.arange(9) == 4, np.arange(9) == 4)


def conv(kind, operands, attributes=""):
    window, channel = kind.split("/")
    return f'ai.tropc.TropicalConv <window="{window}", channel="{channel}"{attributes}> ({operands})'


@pytest.fixture
def graph(save):
    def graph(inputs, body, **weights):
        arrays = {name: np.float32(values) for name, values in weights.items()}
        return load_graph(save(parse(f"m ({inputs}) => (float y) {{ {body} }}", **arrays)))

    return graph


@pytest.fixture
def image_steps(graph):
    def image_steps(w, unit=AVX512.unit):
        pads = f", pads={[len(w) // 2] * 4}"
        model = graph("float[1,1,60,200] x", f"y = {conv('max/max', 'x, w', pads)}", w=w[None, None])
        return lower(model, unit).steps

    return image_steps


def stencils(steps):
    return [part for step in steps for part in usual_kernel(step).parts if isinstance(part, Stencil)]


def test_a_small_window_takes_one_kernel_that_scans_as_it_goes(image_steps):
    (step,) = image_steps(normal(3, 3))
    assert isinstance(step, Guard) and step.fast.reports_to == "x" and stencils([step])


def test_masked_taps_are_left_out_so_arm_needs_no_guard(image_steps):
    steps = image_steps(np.where(CROSS, normal(9, 9), -INF), NEON.unit)
    assert [len(stencil.taps) for stencil in stencils(steps)] == [17]
    assert not any(isinstance(step, Guard) for step in steps)


def test_a_flat_box_is_separated(image_steps):
    assert sum(len(stencil.taps) for stencil in stencils(image_steps(np.full((31, 31), 0.5)))) < 2 * 31


@pytest.mark.parametrize(
    ("pooling", "is_flat_layer"),
    [
        ("MaxPool <kernel_shape=[15,15], pads=[7,7,7,7]>", True),
        ("MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>", False),
        ("AveragePool <kernel_shape=[15,15]>", False),
    ],
)
def test_max_pooling_with_much_overlap_is_a_flat_layer(graph, pooling, is_flat_layer):
    steps = lower(graph("float[1,1,60,200] x", f"y = {pooling} (x)"), AVX512.unit).steps
    assert len(stencils(steps)) == (len(steps) if is_flat_layer else 0)


@pytest.mark.parametrize("odd_one", [1e-30, -0.0, -INF])
def test_a_box_with_one_other_weight_is_not_separated(image_steps, odd_one):
    w = np.zeros((9, 9))
    w[2, 3] = odd_one
    found = stencils(image_steps(w))
    assert len(found) <= 1 and all(stencil.flat == (odd_one == -INF) for stencil in found)


@pytest.mark.parametrize("weight", [INF, np.nan])
def test_a_weight_that_would_make_nan_of_the_padding_rules_stencils_out(image_steps, weight):
    assert not stencils(image_steps(np.where(np.eye(3), weight, 0)))


@pytest.mark.parametrize(
    ("body", "weights", "marked"),
    [
        (f"a = {conv('max/max', 'x, w')}  y = Relu (a)", {}, True),
        (f"a = {conv('max/max', 'x, w, b')}  y = Relu (a)", {"b": [0, -1, -2, 0]}, True),
        (f"a = {conv('max/max', 'x, w')}  y = Clip (a, low, high)", {"low": 0.5, "high": 6}, True),
        (f"r = Relu (x)  y = {conv('max/max', 'r, w')}", {}, True),
        (f"r = Abs (x)  y = {conv('min/sum', 'r, w')}", {"w": np.abs(W)}, True),
        (f"y = {conv('max/max', 'x, w')}", {}, False),
        (f"a = {conv('max/sum', 'x, w')}  y = Relu (a)", {}, False),
        (f"a = {conv('min/max', 'x, w')}  y = Relu (a)", {}, False),
        (f"a = {conv('max/max', 'x, w, b')}  y = Relu (a)", {"b": [0, -1, 1e-9, 0]}, False),
        (f"a = {conv('max/max', 'x, w, b')}  y = Relu (a)", {"b": [0, -INF, 0, 0]}, False),
        (f"a = {conv('max/max', 'x, w')}  y = Clip (a, low, high)", {"low": -0.5, "high": 6}, False),
        (f"a = {conv('max/max', 'x, w')}  n = Neg (a)  y = Relu (n)", {}, False),
        (f"r = Relu (x)  y = {conv('min/max', 'r, w')}", {}, False),
        (f"r = Relu (x)  y = {conv('max/max', 'r, w')}", {"w": -np.abs(W)}, False),
        (f"r = Relu (x)  s = Sub (r, one)  y = {conv('max/max', 's, w')}", {"one": 1}, False),
        (
            f"r = Relu (x)  y = {conv('min/min', 'r, w', ', pads=[1,1,1,1], pad_value=-1.0')}",
            {"w": W * W},
            False,
        ),
        # The one weight that is not negative falls on the padding in the first row.
        (
            f"r = Relu (x)  y = {conv('max/max', 'r, w', ', pads=[1,1,1,1]')}",
            {"w": W * 0 - [[0], [1], [1]]},
            False,
        ),
    ],
)
def test_floats_are_compared_as_integers_only_if_no_negative_total_matters(graph, body, weights, marked):
    model = mark_integer_order(graph("float[1,4,8,8] x", body, **{"w": W} | weights))
    (layer,) = (op for op in model.operations if isinstance(op, Contraction))
    assert layer.arithmetic.orders_as_integers == marked


@pytest.mark.parametrize(("rows", "columns", "reports_to"), [(3, 900, "w"), (900, 3, "x")])
def test_a_thin_product_reads_its_large_operand_once(graph, rows, columns, reports_to):
    inputs = f"float[{rows},600] a, float[600,{columns}] b"
    *before, guard = lower(
        graph(inputs, 'y = ai.tropc.TropicalMatMul <reduce="max"> (a, b)'), AVX512.unit
    ).steps
    assert guard.fast.reports_to == reports_to
    assert all(view.distinct().size <= 3 * 600 for step in before for view in step.parts[0].views)
