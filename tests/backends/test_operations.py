"""Compiled reductions, moves and scalar functions against the IR's NumPy reference, in every type."""

import itertools
from functools import partial, reduce

import numpy as np
import pytest

import tropc
from tests.random_layers import pick, sprinkle
from tropc import pipeline
from tropc.ir.builder import Builder
from tropc.ir.expression import DTYPES, FUNCTIONS, Operand, call
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import Value
from tropc.ir.reference import run_graph
from tropc.passes.fuse import fuse

X, Y, Z = map(Operand, range(3))
NUMERIC = [dtype for dtype in DTYPES if dtype != "bool"]
SPECIALS = [
    np.nan,
    np.inf,
    -np.inf,
    0,
    1,
    -1,
    2,
    -2,
    3,
    -3,
    0.5,
    -0.5,
    2.5,
    1e-40,
    3e38,
    -3e38,
    2**23 + 1,
    88.7,
    -103,
]


class Model(Builder):
    """A graph whose inputs come with their data."""

    def __init__(self):
        super().__init__("layer", "Test", "value")
        self.feeds, self.results = {}, []

    def input(self, array):
        value = Value("input", array.shape, array.dtype)
        self.feeds[value] = array
        return value

    def output(self, value, label):
        self.results.append(Port(str(label), value))
        self.name = f"after {label}"

    def graph(self):
        inputs = tuple(Port(f"x{index}", value) for index, value in enumerate(self.feeds))
        return Graph(inputs, tuple(self.emitted), tuple(self.results))


@pytest.fixture
def compiled(tmp_path, monkeypatch, options, load):
    def compiled(model):
        monkeypatch.setattr(pipeline, "load_graph", lambda *_: fuse(model.graph()))
        tropc.compile("net.onnx", output=tmp_path, **options)
        return load(tmp_path)

    return compiled


@pytest.fixture
def check(compiled):
    def check(model, rtol=0.0, atol=0.0):
        inputs = list(model.feeds.values())
        results = zip(
            model.results, compiled(model).run(inputs), run_graph(model.graph(), inputs), strict=True
        )
        for port, got, want in results:
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol, atol, err_msg=port.name, strict=True)
            else:
                np.testing.assert_array_equal(got, want, port.name, strict=True)

    return check


def draw(random, shape, dtype):
    if dtype == "float32":
        return random.standard_normal(shape, np.float32)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return random.integers(low, high, shape, dtype, endpoint=True)


def scattered(model, random, dtype):
    """An input of a random shape, seen through a random slice and transpose."""
    shape = [pick(random, 1, 2, 3, 7, 16, 37, 83) for _ in range(pick(random, 1, 2, 3, 3))]
    array = draw(random, shape, dtype)
    x = model.input(
        sprinkle(random, array, [np.nan, np.inf], 0)
        if dtype == "float32" and random.random() < 0.3
        else array
    )
    x = model.slice(
        x, {axis: range(n)[:: pick(random, 1, 1, 1, 2, 5, -1, -3)] for axis, n in enumerate(shape)}
    )
    return model.transpose(x, random.permutation(len(shape)).tolist())


def test_reductions(check, random):
    model = Model()
    for case in range(30):
        dtype, reducer = (
            pick(random, "float32", pick(random, *NUMERIC)),
            pick(random, "sum", "min", "max", "max", "product"),
        )
        x = scattered(model, random, dtype)
        if reducer == "product" and dtype == "float32":
            x = model.elementwise(call("add", call("multiply", X, 0.01), 1), x)
        elif random.random() < 0.4:
            other = model.input(draw(random, [2, *(pick(random, 1, n) for n in x.shape)], dtype))
            x = model.elementwise(call("add", X, Y), x, other)
        axes = [axis for axis in range(len(x.shape)) if random.random() < 0.5]
        y = model.reduce(x, reducer, axes, keep_axes=pick(random, True, False))
        if random.random() < 0.4:
            y = model.elementwise(call("subtract", X, Y), y, model.input(draw(random, y.shape[-1:], dtype)))
        model.output(y, (case, dtype, reducer, x.shape, axes))
    check(model, rtol=1e-4, atol=1e-3)


def test_moves(check, random):
    model = Model()
    for case in range(30):
        dtype = pick(random, "float32", pick(random, *DTYPES))
        x = scattered(model, random, dtype)
        axis, move = (
            random.integers(len(x.shape)),
            pick(random, "gather", "look up", "concat", "pad", "expand"),
        )
        extent, index_shape = x.shape[axis], pick(random, (), (5,), (19,), (3, 4))
        if move == "gather":
            y = model.gather(x, model.array(random.integers(0, extent, index_shape), np.int64), axis)
        elif move == "look up":
            indices = np.asarray(
                random.integers(-extent, extent, index_shape), pick(random, np.int32, np.int64)
            )
            y = model.gather(x, model.input(indices), axis)
        elif move == "concat":
            y = model.concat([x, model.array(draw(random, x.shape, dtype), dtype), x], axis)
        elif move == "pad":
            pads = [tuple(random.integers(0, 3, 2).tolist()) for _ in x.shape]
            y = model.pad(x, pads, pick(random, "constant", "edge", "wrap"), 1)
        else:
            y = model.expand(x, [3, *(5 if n == 1 else n for n in x.shape)])
        model.output(pick(random, y, model.reshape(y, [y.size])), (case, dtype, move, x.shape, axis))
    check(model)


def test_a_fill_needs_no_c_library(check):
    model = Model()
    for dtype, width in itertools.product(("uint8", "float32", "int64"), (70, 80, 125)):
        model.output(model.pad(model.input(np.ones((5, width), dtype)), [(1, 1), (1, 1)]), (dtype, width))
    check(model)


def test_repeated_integer_adds_do_not_become_multiplies(check):
    """The compile's audit fails if they do."""
    model, random = Model(), np.random.default_rng(0)
    for dtype, length in itertools.product(NUMERIC, (1, 2, 40)):
        x = model.input(draw(random, length, dtype))
        model.output(model.elementwise(reduce(partial(call, "add"), [X] * 11), x), (dtype, length, "chain"))
        model.output(model.reduce(model.expand(x, [23, length]), "sum", [0]), (dtype, length, "loop"))
    check(model, rtol=1e-5)


@pytest.mark.parametrize("index", [3, -4, 2**32, -(2**63)])
def test_an_index_out_of_range_is_an_error(compiled, index):
    model = Model()
    model.output(model.gather(model.array([5, 6, 7]), model.input(np.zeros(21, np.int64)), 0), "y")
    network = compiled(model)
    assert network(np.full(21, -3)).tolist() == [5] * 21
    with pytest.raises(tropc.TropcError, match="out of range"):
        network(np.int64([0] * 20 + [index]))


@pytest.mark.parametrize("length", [3, 77])
def test_arithmetic_and_casts_in_every_type(check, length):
    model, random = Model(), np.random.default_rng(0)
    condition = model.input(draw(random, length, "bool"))
    for dtype in DTYPES:
        a, b = draw(random, length, dtype), draw(random, length, dtype)
        names = ["and", "or", "equal"]
        if dtype != "bool":
            names = [
                "add",
                "subtract",
                "multiply",
                "divide",
                "maximum",
                "minimum",
                "less",
                "less_equal",
                "equal",
            ]
            b[:3] = np.array([0, -1, 3]).astype(dtype)
        x, y = model.input(a), model.input(b)
        expressions = [*(call(name, X, Y) for name in names), call("where", Z, X, Y)]
        expressions += [call("not", X)] if dtype == "bool" else [call("negative", X), call("absolute", X)]
        for expression in expressions:
            model.output(model.elementwise(expression, x, y, condition), f"{expression} in {dtype}")
        source = model.input(np.abs(a) * 20) if dtype == "float32" else x
        for target in DTYPES:
            model.output(model.elementwise(call(f"to_{target}", X), source), f"{dtype} to {target}")
    check(model)


@pytest.mark.parametrize(
    ("name", "rtol"),
    [
        ("floor", 0),
        ("ceil", 0),
        ("round", 0),
        ("sqrt", 0),
        ("exp", 4e-7),
        ("log", 4e-7),
        ("tanh", 1e-6),
        ("erf", 1e-6),
    ],
)
def test_elementary_functions_across_all_floats(compiled, name, rtol):
    random = np.random.default_rng(0)
    everywhere = random.integers(2**32, size=3000, dtype=np.uint32).view(np.float32)
    x = np.concatenate(
        [SPECIALS, everywhere, np.linspace(-110, 110, 1500), np.linspace(-3, 3, 1500)], dtype=np.float32
    )
    model = Model()
    model.output(model.elementwise(call(name, X), model.input(x)), name)
    with np.errstate(all="ignore"):
        want = FUNCTIONS[name].reference(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(compiled(model)(x), want, rtol, atol=3e-45 if rtol else 0)


def test_power(check):
    values = np.float32([value for value in SPECIALS if abs(value) != 2**23 + 1] + [0.9, 7.3, -4])
    model = Model()
    model.output(
        model.elementwise(call("power", X, Y), model.input(values[:, None].copy()), model.input(values)), "y"
    )
    check(model, rtol=2e-5, atol=1e-44)
