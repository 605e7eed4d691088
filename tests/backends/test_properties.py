"""Compiled code against the NumPy formulas, on random layers and on non-finite values."""

import os

import numpy as np
import pytest

from tests.models import random_conv, random_matmul, side_by_side, sprinkle
from tropc.runtime import host, load

SEEDS = range(int(os.environ.get("TROPC_TEST_SEEDS", "4")))
CASES_PER_MODEL = 8
BUILDS = {
    "native": {},
    "arm": {"target": "arm"},
    "avx2": {"target": "x86", "cpu": "haswell"},
    "sse2": {"target": "x86", "cpu": "core2"},
}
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


def check_cases(bundle, cases, random):
    network = load(bundle)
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


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("draw", [random_conv, random_matmul])
@pytest.mark.parametrize("variant", BUILDS)
def test_random_layers_match_the_formula(build, variant, draw, seed):
    if variant == "avx2" and not host.runs("x86_64", "avx2"):
        pytest.skip("neither this machine nor the emulator runs AVX2")
    random = np.random.default_rng([seed, list(BUILDS).index(variant)])
    cases = [draw(random) for _ in range(CASES_PER_MODEL)]
    check_cases(build(side_by_side(cases), **BUILDS[variant]), cases, random)
