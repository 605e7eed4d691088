"""Whole random models against the NumPy reference, across targets and precisions.

Each seed gives every target one precision, in turn. TROPC_TEST_SEEDS makes a longer campaign of it.
"""

import numpy as np
import pytest

import tropc
from tests.backends.conftest import SEEDS
from tests.random_graphs import EVERY_STEP, random_graph
from tropc.frontend.importer import import_graph
from tropc.ir.reference import every_value, run_graph
from tropc.pipeline import load_approximated
from tropc.precision.options import Numerics
from tropc.runtime import load

BUILDS = [
    *[(target, None) for target in ("native", "arm", "armv7", "wasm", "ios", "windows", "cortex-m")],
    ("cortex-m", "cortex-m4"),
    ("cuda", "sm_90"),
]
NUMERICS = [(precision, mul_free) for mul_free in (False, True) for precision in ("fp32", "int16", "int8")]
WITH_HALVES = {"arm": "cortex-a55", "ios": "apple-a13", "cuda": "sm_90"}
# As a share of the largest value in the graph. Sums in another order can round to a neighbouring half.
TOLERANCES = {"fp32": 1e-5, "fp16": 4e-3, "int16": 0, "int8": 0}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("target", "cpu"), BUILDS)
def test_a_random_graph_matches_the_reference(save, tmp_path, target, cpu, seed):
    number = BUILDS.index((target, cpu))
    choices = NUMERICS + [("fp16", False)] * (target in WITH_HALVES)
    precision, mul_free = choices[(number - seed - 1) % len(choices)]
    cpu = WITH_HALVES[target] if precision == "fp16" else cpu
    model, x = random_graph(np.random.default_rng([seed, number]), EVERY_STEP, length=7, longest_side=14)
    path, calibrate = save(model), x if precision.startswith("int") else None
    options = {"precision": precision, "mul_free": mul_free, "calibrate": calibrate}
    tropc.compile(path, target, cpu=cpu, output=tmp_path / "net", **options)

    # Exact models are judged as imported, so that the passes are judged too.
    as_written, numerics = (
        import_graph(model, {"x": x.shape}),
        Numerics.of(precision, calibrate, None, mul_free),
    )
    graph = as_written if numerics.is_exact else load_approximated(path, None, numerics)[0]
    largest = max(np.abs(v[np.isfinite(v)]).max(initial=0) for v in every_value(as_written, [x]).values())
    got = load(tmp_path / "net", threads=2).run([x])
    for output, want in zip(got, run_graph(graph, [x]), strict=True):
        slack = TOLERANCES[precision] * largest
        np.testing.assert_allclose(output, want, rtol=0, atol=slack, err_msg=str(options), strict=True)
