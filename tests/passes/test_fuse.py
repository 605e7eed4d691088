import pytest

from tests.models import normal, parse
from tropc.ir.printer import format_graph
from tropc.pipeline import load_graph

PRODUCT = 'a = ai.tropc.TropicalMatMul <reduce="max"> (x, w)'


@pytest.fixture
def graph_of(save):
    def graph_of(body, outputs="float y"):
        text = f"m (float[1,4] x) => ({outputs}) {{ {body} }}"
        return load_graph(save(parse(text, w=normal(4, 4), b=normal(4))))

    return graph_of


def test_bias_activation_and_residual_become_one_epilogue(graph_of):
    assert format_graph(
        graph_of(f"{PRODUCT}  c = Add (b, a)  d = Relu (c)  y = Sub (x, d)")
    ).splitlines() == [
        "input %x: float32[1, 4]",
        "%y: float32[1, 4] = MatMul(arithmetic=add/max/max, x=%x, w=const[4, 4], "
        "epilogue=subtract($2, maximum(add($1, $0), 0)), extras=(const[4], %x))",
        "output %y",
    ]


@pytest.mark.parametrize(
    ("body", "outputs", "kinds"),
    [
        (f"{PRODUCT}  y = Mul (a, b)", "float y", ["TropicalMatMul", "Mul"]),
        (f"{PRODUCT}  y = Relu (a)", "float y, float a", ["TropicalMatMul", "Relu"]),
        (f"{PRODUCT}  c = Relu (a)  y = Add (c, a)", "float y", ["TropicalMatMul", "Relu"]),
        (f"{PRODUCT}  y = Add (a, w)", "float y", ["TropicalMatMul", "Add"]),
        ("a = MatMul (x, w)  y = Mul (a, b)", "float y", ["MatMul"]),
    ],
    ids=["would multiply", "is an output", "has two readers", "is broadcast", "multiplies anyway"],
)
def test_when_a_contraction_keeps_to_itself(graph_of, body, outputs, kinds):
    assert [op.kind for op in graph_of(body, outputs).operations] == kinds


def test_repeated_doubling_does_not_blow_up(graph_of):
    body = " ".join(f"v{i + 1} = Add (v{i}, v{i})" for i in range(60))
    assert len(format_graph(graph_of(f"v0 = Relu (x)  {body}  y = Relu (v60)"))) < 10_000
