"""Compiled code against the NumPy formulas, on random layers and on non-finite values."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.inliner import inline_local_functions
from onnx.reference import ReferenceEvaluator

from tests.random_graphs import random_graph
from tests.random_layers import random_conv, random_matmul, side_by_side, sprinkle
from tropc.frontend.operators import attach_functions
from tropc.passes import slicing
from tropc.passes.layouts.choice import layouts

CASES_PER_MODEL = 8
# What to put into the run-time operands, and into what share of their elements.
SPOILERS = [
    (None, 0),
    ([np.inf], 0.3),
    ([-np.inf], 0.3),
    ([np.nan], 0),
    ([-np.nan], 0),
    ([np.inf, -np.inf], 0.02),
    ([np.inf, -np.inf, np.nan, 3e38, -3e38], 0),
]


def check_cases(network, cases, random):
    for specials, share in SPOILERS:
        feeds = [
            {
                name: sprinkle(random, array, specials, share) if specials and name in "xab" else array
                for name, array in case.operands.items()
                if name in case.fed
            }
            for case in cases
        ]
        results = network.run([array for feed in feeds for array in feed.values()])
        for case, feed, got in zip(cases, feeds, results, strict=True):
            want, message = case.expected(feed), f"{case} with {specials}"
            assert got.shape == want.shape, message
            if case.is_exact:
                np.testing.assert_array_equal(got, want, message)
            else:
                np.testing.assert_allclose(got, want, rtol=1e-5, atol=2e-5, err_msg=message)


@pytest.fixture(params=["cheapest", "arbitrary"])
def any_plan(request, random, monkeypatch, arbitrary_gpu_plans):
    """Small layers are never sliced and favour few layouts, so half the runs choose both by chance."""

    def arbitrary_layout(op, placement, unit, like=None):
        candidates = list(layouts(op, placement, unit, like and like.panel_width))
        return replace(candidates[random.integers(len(candidates))], cycles=random.lognormal(0, 3))

    if request.param == "arbitrary":
        arbitrary_gpu_plans()
        monkeypatch.setattr(slicing, "best_layout", arbitrary_layout)
        monkeypatch.setattr(slicing, "_slice_bytes", lambda op: max(1, op.output.nbytes // 3))


@pytest.mark.parametrize("draw", [random_conv, random_matmul])
def test_random_layers_match_the_formula(build, load, options, any_plan, draw, random):
    cases = [draw(random) for _ in range(CASES_PER_MODEL)]
    check_cases(load(build(side_by_side(cases), **options)), cases, random)


def test_random_graphs_match_onnx(build, load, options, any_plan, random):
    model, x = random_graph(random)
    network = load(build(model, **options))
    reference = ReferenceEvaluator(inline_local_functions(attach_functions(model)))
    # The second call finds the arena as the first left it, here full of NaN.
    network(np.full_like(x, np.nan))
    values = reference.run(None, {"x": x}, intermediate=True)
    largest = max(np.abs(values[node.output[0]]).max() for node in model.graph.node)
    for got, output in zip(network.run([x]), model.graph.output, strict=True):
        np.testing.assert_allclose(got, values[output.name], atol=5e-6 * largest, rtol=0, strict=True)
