"""Run the onnx package's node conformance cases through tropc.

    python -m tools.conformance [--reference] [--target T] [--sample N] [PATTERN]

Each case must pass or be refused. The exit status is 1 if one is wrong or crashes, or if too few pass.
"""

import argparse
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import tropc
from tropc.errors import CheckFailedError
from tropc.frontend.node import OPERATORS
from tropc.frontend.operators import domain_of, opset_versions
from tropc.frontend.translate.constants import SHAPE_READERS
from tropc.ir.reference import run_graph
from tropc.pipeline import load_graph
from tropc.runtime import load

REQUIRED_PASS_RATE = 0.95
# These graphs spell out log(1 + 3e-8) in float32, yet store the result of the more careful operator that they
# were expanded from. ONNX's own evaluator misses that result too, so they are compared with what it computes.
JUDGED_BY_EVALUATOR = re.compile(r"test_logsoftmax_small_log_probability_float32_.*_expanded")

Runner = Callable[[Path, Sequence[np.ndarray]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: Literal["passed", "refused", "wrong"]
    in_scope: bool
    detail: str = ""


def run_reference(path: Path, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    return run_graph(load_graph(path), inputs)


def run_compiled(path: Path, inputs: Sequence[np.ndarray], target: str = "native") -> Sequence[np.ndarray]:
    tropc.compile(path, target, output=path.with_suffix(""))
    return load(path.with_suffix("")).run(inputs)


@cache
def all_cases() -> list[TestCase]:
    """Generating them overflows and divides by zero on purpose."""
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def _model(case: TestCase) -> onnx.ModelProto:
    assert case.model is not None
    return case.model


def has_supported_operators(case: TestCase) -> bool:
    nodes = _model(case).graph.node
    return all(node.op_type == "Constant" or (domain_of(node), node.op_type) in OPERATORS for node in nodes)


def is_in_scope(case: TestCase) -> bool:
    """Its operators are supported, and its data is float32, with integers or bools beside it at most."""
    graph, types = _model(case).graph, onnx.TensorProto
    used = {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
    return has_supported_operators(case) and used - {types.INT32, types.INT64, types.BOOL} == {types.FLOAT}


def sample(cases: Sequence[TestCase], count: int, seed: int = 0) -> list[TestCase]:
    """Single supported nodes, spread evenly over the operators."""
    singles = [case for case in cases if len(_model(case).graph.node) == 1 and has_supported_operators(case)]
    random.Random(seed).shuffle(singles)
    seen, turns = Counter[str](), {}
    for case in singles:
        seen[kind := _model(case).graph.node[0].op_type] += 1
        turns[case.name] = seen[kind]
    return sorted(singles, key=lambda case: turns[case.name])[:count]


def _must_be_constant(model: onnx.ModelProto) -> set[str]:
    """The settings that the declarations require at compile time, and whatever those are computed from."""
    opsets = opset_versions(model)
    names: set[str] = set()
    for node in reversed(model.graph.node):
        declared = OPERATORS.get((domain_of(node), node.op_type))
        if node.op_type not in SHAPE_READERS and names.intersection(filter(None, node.output)):
            names.update(node.input)
        elif declared and declared.constants:
            formals = onnx.defs.get_schema(node.op_type, opsets[""]).inputs
            names.update(
                n for n, formal in zip(node.input, formals, strict=False) if formal.name in declared.constants
            )
    return names


def _as_array(data: Any) -> Any:
    if isinstance(data, onnx.TensorProto):
        return numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


def _check(case: TestCase, run: Runner, path: Path) -> None:
    for inputs, expected in case.data_sets or ():
        model = onnx.ModelProto()
        model.CopyFrom(_model(case))
        feeds = {port.name: _as_array(data) for port, data in zip(model.graph.input, inputs, strict=True)}
        for name in sorted(_must_be_constant(model) & feeds.keys()):
            if isinstance(feeds[name], np.ndarray):
                model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
        onnx.save(model, path)
        if JUDGED_BY_EVALUATOR.match(case.name):
            expected = cast(list[np.ndarray], ReferenceEvaluator(model).run(None, feeds))
        for got, want in zip(run(path, list(feeds.values())), map(_as_array, expected), strict=True):
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol, strict=True)
            else:
                np.testing.assert_array_equal(got, want, strict=True)


def judge(case: TestCase, run: Runner) -> Outcome:
    outcome = partial(Outcome, case.name, in_scope=is_in_scope(case))
    try:
        with tempfile.TemporaryDirectory(prefix="tropc-") as folder:
            _check(case, run, Path(folder, "model.onnx"))
    except Exception as error:
        # A failed audit is tropc's own fault, so it is no refusal.
        refused = isinstance(error, tropc.TropcError) and not isinstance(error, CheckFailedError)
        message = " ".join(str(error).replace(folder, "").split())
        return outcome("refused" if refused else "wrong", detail=f"{type(error).__name__}: {message[:300]}")
    return outcome("passed")


def pass_rate(outcomes: Sequence[Outcome]) -> float:
    verdicts = [outcome.verdict for outcome in outcomes if outcome.in_scope]
    return verdicts.count("passed") / len(verdicts) if verdicts else 1.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose names match it")
    parser.add_argument("--reference", action="store_true", help="run the IR in NumPy, without compiling")
    parser.add_argument("--target", default="native")
    parser.add_argument("--sample", type=int, metavar="N", help="only N cases, spread over the operators")
    options = parser.parse_args()
    run = run_reference if options.reference else partial(run_compiled, target=options.target)
    cases = [case for case in all_cases() if re.search(options.pattern, case.name)]

    outcomes = []
    for case in sample(cases, options.sample) if options.sample else cases:
        outcomes.append(outcome := judge(case, run))
        if outcome.verdict == "wrong" or (outcome.verdict == "refused" and outcome.in_scope):
            print(f"{outcome.verdict:8}{outcome.name}: {outcome.detail}", flush=True)
    counts, rate = Counter(outcome.verdict for outcome in outcomes), pass_rate(outcomes)
    print(f"{counts['passed']} passed, {counts['refused']} refused, {counts['wrong']} wrong")
    print(
        f"{rate:.1%} of the {sum(o.in_scope for o in outcomes)} float32 cases of supported operators passed"
    )
    return int(counts["wrong"] > 0 or rate < REQUIRED_PASS_RATE)


if __name__ == "__main__":
    sys.exit(main())
