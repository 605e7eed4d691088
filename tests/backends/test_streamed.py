"""Compiled CSPNNs and thin products against the NumPy formulas. Every compile here also passes the audit."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests import formulas
from tests.models import normal, parse
from tests.random_transforms import SEMIRINGS, input_size, random_radices, random_weights, transform_model
from tropc import TropcError, runtime
from tropc.passes.cspnn import rewrite


@pytest.fixture
def any_streamed_layout(random, monkeypatch, force):
    """Small transforms would be collapsed, and favour few layouts."""
    force(lambda layout: layout.streams, random, sliced=False)
    monkeypatch.setattr(rewrite, "staged_cost", lambda transform: 0)


def with_specials(x):
    for special in (0, np.inf, -np.inf, np.nan):
        spoiled = x.copy()
        spoiled.flat[x.size // 3] = special
        yield spoiled


def test_random_stages_match_the_formula(build, load, options, any_streamed_layout, random):
    semiring, batch = random.choice(SEMIRINGS), random.integers(1, 4)
    weights = random_weights(random, *random_radices(random, 1200), planes=random.random() < 0.3)
    model = transform_model(weights, semiring, batch)
    fed = []
    if random.random() < 0.3:
        tensor, fed = model.graph.initializer.pop(), weights[-1:]
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, TensorProto.FLOAT, tensor.dims))
    network = load(build(model, **options))
    assert network.manifest.multiplication_free == (semiring != "linear")
    for x in with_specials(normal(batch, *input_size(weights))):
        np.testing.assert_allclose(network(x, *fed), formulas.cspnn(x, weights, semiring), atol=2e-5)


@pytest.mark.parametrize("target", [{"target": "x86"}, {"target": "arm"}, {"target": "cuda", "cpu": "sm_90"}])
@pytest.mark.parametrize(("planes", "terms"), [(True, 90), (False, 90 + 15)])
def test_points_given_at_run_time_are_checked_and_need_no_multiply(build, target, planes, terms):
    radices = [(2, 3), (5, 3)]
    weights = random_weights(np.random.default_rng(0), radices, radices, planes)
    picking = "f = Flatten (t)  y = Gather <axis=1> (f, i)"
    network = runtime.load(build(transform_model(weights, "min", "N", picking, ", int64[3] i"), **target))
    assert network.manifest.multiplication_free
    assert network.manifest.totals["add"] == 3 * terms
    x, points = normal(2, 10, 9), np.array([89, -3, 4])
    want = formulas.cspnn(x, weights, "min").reshape(2, -1)[:, points]
    np.testing.assert_allclose(network(x, points), want, atol=1e-6)
    with pytest.raises(TropcError, match="out of range"):
        network(x, points + 1)


@pytest.mark.parametrize("target", ["x86", "arm"])
def test_thin_products_are_streamed(build, target):
    w = normal(301, 3)
    model = parse(
        """m (float[37,301] a, float[301] v) => (y, z) {
            y = MatMul (a, w)
            z = ai.tropc.TropicalMatMul <reduce="min"> (a, v)
        }""",
        w=w,
    )
    network, v = runtime.load(build(model, target)), normal(301)
    assert network.manifest.layers[1]["schedule"] == "streamed"
    for a in with_specials(normal(37, 301)):
        y, z = network(a, v)
        np.testing.assert_allclose(y, a @ w, atol=1e-4)
        np.testing.assert_array_equal(z, (a + v).min(1))
