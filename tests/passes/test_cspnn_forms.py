"""Which form a CSPNN gets, judged by its operation counts, and that every form gives the same values."""

import numpy as np
import pytest
import torch

import tropc
from tests import formulas
from tests.models import normal
from tests.random_transforms import SEMIRINGS, random_weights, transform_model
from tropc.frontend.importer import import_graph
from tropc.ir.operations import Contraction, InnerProduct
from tropc.ir.reference import run_graph
from tropc.nn import CSPNN
from tropc.pipeline import load_graph

RADICES = [(2, 3), (3, 2), (2, 2)]
PIXELS = POINTS = 144
STAGED_TERMS = 144 * (6 + 6 + 4)
INDICES = np.array([5, -1, 7])


def weights_of(planes):
    return random_weights(np.random.default_rng(0), RADICES, RADICES, planes)


def terms(graph):
    return sum(op.output.size * op.channels for op in graph.operations if isinstance(op, Contraction))


def is_staged(graph):
    return any(isinstance(op, InnerProduct) for op in graph.operations)


@pytest.fixture
def optimised(save):
    """The optimised graph, once it is seen to agree with the stages, also on non-finite input."""

    def optimised(model, *more_inputs):
        graph = load_graph(save(model))
        staged = import_graph(model, {port.name: port.value.shape for port in graph.inputs})
        for special in (1, np.inf, -np.inf, np.nan):
            x = normal(*graph.inputs[0].value.shape)
            x[0, 1, 2] = special
            got, want = (run_graph(each, [x, *more_inputs]) for each in (graph, staged))
            np.testing.assert_allclose(*got, *want, atol=1e-5, strict=True)
        return graph

    return optimised


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_planes_are_collapsed_and_a_fast_transform_is_not(optimised, semiring):
    assert terms(optimised(transform_model(weights_of(True), semiring))) == PIXELS * POINTS
    assert terms(optimised(transform_model(weights_of(False), semiring))) == STAGED_TERMS


def test_a_transform_with_few_outputs_is_collapsed_without_planes(optimised):
    weights = random_weights(np.random.default_rng(0), RADICES, [(2, 1), (1, 1), (1, 1)], planes=False)
    assert terms(optimised(transform_model(weights))) == 2 * PIXELS


@pytest.mark.parametrize(("semiring", "nothing"), [("linear", 0), ("max", 0), ("min", np.inf)])
def test_planes_that_hold_nothing_are_dropped(optimised, semiring, nothing):
    weights = weights_of(True)
    for w in weights:
        w[len(w) // 3 or 1 :] = nothing
    weights[-1][..., 1:, :] = weights[1][0, ..., 2:, :] = nothing
    held = np.any(formulas.cspnn_matrix(weights, semiring) != nothing, (0, 1)).sum()
    assert 0 < held <= POINTS / 2
    assert terms(optimised(transform_model(weights, semiring, batch=2))) == 2 * (held + 1) * PIXELS


@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize(
    ("then", "count"),
    [
        ("f = Flatten (t)  y = Gather <axis=1> (f, some)", 3),
        ("r = Gather <axis=1> (t, some)  y = Gather <axis=2> (r, one)", 3),
        ("s = Slice (t, starts, ends, axes)  y = Transpose (s)", 4),
        ("f = Flatten (t)  a = Gather <axis=1> (f, some)  b = Gather <axis=1> (f, one)  y = Sub (a, b)", 3),
        ("r = Relu (t)  s = Sub (r, t)  f = Flatten (s)  y = Gather <axis=1> (f, some)", 3),
    ],
)
def test_only_the_points_that_are_read_are_computed(optimised, planes, then, count):
    bounds = {"starts": [3, 8], "ends": [5, 10], "axes": [1, 2]}
    model = transform_model(weights_of(planes), "max", 2, then, some=INDICES, one=[7], **bounds)
    assert terms(optimised(model)) == 2 * count * PIXELS


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("then", "count"),
    [
        ("f = Flatten (t)  y = Gather <axis=1> (f, i)", 3),
        ("y = Gather <axis=2> (t, i)", 3 * 12),
        ("f = Flatten (t)  a = Gather <axis=1> (f, i)  b = Gather <axis=1> (f, one)  y = Sub (a, b)", 4),
        ("f = Flatten (t)  a = Gather <axis=1> (f, i)  b = ReduceMax (f)  y = Sub (a, b)", None),
    ],
)
def test_points_given_at_run_time_switch_in_their_planes(optimised, batch, then, count):
    model = transform_model(weights_of(True), "linear", batch, then, ", int64[3] i", one=[7])
    assert terms(optimised(model, INDICES)) == batch * (count or POINTS) * PIXELS


def test_indices_that_cross_samples_take_the_whole_transform(optimised):
    across = "f = Reshape (t, flat)  y = Gather (f, i)"
    model = transform_model(weights_of(True), "min", 2, across, ", int64[3] i", flat=[-1])
    assert terms(optimised(model, INDICES)) == 2 * POINTS * PIXELS


@pytest.mark.parametrize(("count", "want"), [(3, 3 * (144 + 24 + 4)), (30, STAGED_TERMS)])
def test_without_planes_a_few_points_follow_their_own_paths(optimised, count, want):
    picking = "f = Flatten (t)  y = Gather <axis=1> (f, i)"
    model = transform_model(weights_of(False), "min", 1, picking, f", int64[{count}] i")
    assert terms(optimised(model, np.arange(count) * 9 - 140)) == want


@pytest.mark.parametrize(("semiring", "extreme"), [("max", np.inf), ("linear", np.inf), ("min", np.nan)])
def test_weights_that_do_not_distribute_stay_staged(optimised, semiring, extreme):
    weights = weights_of(True)
    weights[1].flat[::7], weights[0].flat[::5] = extreme, -extreme
    assert is_staged(optimised(transform_model(weights, semiring)))
    picking = "f = Flatten (t)  y = Gather <axis=1> (f, i)"
    graph = optimised(transform_model(weights, semiring, 2, picking, ", int64[3] i"), INDICES)
    assert terms(graph) == 2 * 3 * (144 + 24 + 4)


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_paths_beyond_float32_stay_staged(save, scale):
    first, second, third = weights_of(True)
    weights, x = [first * np.float32(scale), second * np.float32(scale), third], normal(1, 12, 12) / scale
    (got,) = run_graph(load_graph(save(transform_model(weights))), [x])
    np.testing.assert_allclose(got / scale, formulas.cspnn(x, weights) / scale, atol=1e-5)


class Reader(torch.nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layer, self.read = CSPNN(12, 12, planes=True, semiring="max"), read
        self.layer.attune(torch.randn(POINTS, 12, 12))

    def forward(self, x, points):
        return self.read(self.layer, x, points)


@pytest.mark.parametrize(
    ("read", "count"),
    [
        (lambda layer, x, points: layer.scores(x, points), 6),
        (lambda layer, x, points: layer.scores(x).flatten(1)[:, points], 6),
        (lambda layer, x, points: layer(x)[:, points, points.flip(0)], 3),
        (lambda layer, x, points: layer(x)[:, [1, 4], [2, 2]], 2),
    ],
)
def test_pytorch_indexing_selects_planes(tmp_path, read, count):
    model, x, points = Reader(read), torch.randn(2, 12, 12), torch.tensor([3, 11, 0])
    tropc.export(model, (x, points), tmp_path / "net.onnx")
    graph = load_graph(tmp_path / "net.onnx")
    assert terms(graph) == 2 * count * PIXELS
    np.testing.assert_allclose(
        *run_graph(graph, [x.numpy(), points.numpy()]), model(x, points).detach(), atol=1e-5
    )
