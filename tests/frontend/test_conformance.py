"""The onnx package's node cases: all of them through the NumPy reference, and a sample compiled."""

import numpy as np
import pytest

from tools import conformance
from tropc import TropcError
from tropc.errors import CheckFailedError
from tropc.frontend.node import OPERATORS

SHARDS = 6


def problems(outcomes):
    return [f"{outcome.name}: {outcome.detail}" for outcome in outcomes if outcome.verdict == "wrong"]


def test_every_case_passes_or_is_refused():
    cases = conformance.all_cases()
    outcomes = [conformance.judge(case, conformance.run_reference) for case in cases]
    assert not problems(outcomes)
    assert conformance.pass_rate(outcomes) >= conformance.REQUIRED_PASS_RATE
    passed = [case for case, outcome in zip(cases, outcomes, strict=True) if outcome.verdict == "passed"]
    covered = {node.op_type for case in passed for node in case.model.graph.node}
    assert {name for domain, name in OPERATORS if not domain} - covered <= {"GlobalLpPool"}  # it has no case


@pytest.mark.parametrize("shard", range(SHARDS))
def test_compiled_cases_pass_wherever_the_reference_does(shard):
    for case in conformance.sample(conformance.all_cases(), 120)[shard::SHARDS]:
        compiled = conformance.judge(case, conformance.run_compiled)
        assert compiled.verdict == conformance.judge(case, conformance.run_reference).verdict, compiled


def raising(error):
    def run(path, inputs):
        raise error

    return run


@pytest.mark.parametrize(
    ("run", "verdict"),
    [
        (lambda path, inputs: [np.abs(inputs[0])], "passed"),
        (lambda path, inputs: inputs, "wrong"),
        (lambda path, inputs: [np.abs(inputs[0], dtype=np.float64)], "wrong"),
        (lambda path, inputs: [], "wrong"),
        (raising(KeyError()), "wrong"),
        (raising(CheckFailedError()), "wrong"),
        (raising(TropcError()), "refused"),
    ],
)
def test_the_verdicts(run, verdict):
    (case,) = (case for case in conformance.all_cases() if case.name == "test_abs")
    assert conformance.judge(case, run).verdict == verdict
