import pytest

from tests.models import normal, parse
from tropc.ir.counts import count
from tropc.pipeline import load_graph

E, C, K = 32 * 32 * 32, 32, 9


def counts(add=0, compare=0, multiply=0, other=0):
    return {"add": add, "compare": compare, "multiply": multiply, "shift": 0, "other": other}


def tropical(channel, inputs="x, w", more=""):
    return f'ai.tropc.TropicalConv <window="max", channel="{channel}", pads=[1,1,1,1]{more}> ({inputs})'


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"y = {tropical('sum')}", counts(add=E * C * K + E * (C - 1), compare=8_388_608)),
        (f"y = {tropical('min')}", counts(add=E * C * K, compare=E * (C * K - 1))),
        (f"y = {tropical('max', 'x, w, b, s')}", counts(E * C * K + E, E * (C * K - 1), multiply=E * C)),
        (f"y = {tropical('sum', 'x, single', ', group=32')}", counts(add=E * K, compare=E * (K - 1))),
        (f"a = {tropical('max')}  y = Relu (a)", counts(add=E * C * K, compare=E * C * K)),
        ("y = Conv <pads=[1,1,1,1]> (x, w, b)", counts(add=E * C * K, multiply=E * C * K)),
        ('y = ai.tropc.TropicalMatMul <reduce="min"> (x, s)', counts(add=E * 32, compare=E * 31)),
        ("y = MatMul (x, s)", counts(add=E * 31, multiply=E * 32)),
        ("y = LeakyRelu (x)", counts(compare=E, multiply=E, other=E)),
        ("y = Flatten (x)", counts()),
    ],
)
def test_counts_equal_the_formulas(save, body, expected):
    weights = {"w": normal(32, 32, 3, 3), "single": normal(32, 1, 3, 3), "b": normal(32), "s": normal(32, 32)}
    model = parse(f"m (float[1,32,32,32] x) => (float y) {{ {body} }}", **weights)
    assert count(load_graph(save(model)).operations) == expected
