"""Whatever plan a file names is followed, passes the audit, and computes the same."""

import os

import numpy as np
import pytest

from tests import model_set
from tests.backends.test_properties import check_cases
from tests.random_layers import random_conv, random_matmul, random_stencil, side_by_side
from tropc.backends.selection import select_target
from tropc.compiler import write_bundle
from tropc.passes import slicing
from tropc.pipeline import load_approximated, load_graph
from tropc.precision.options import Numerics
from tropc.runtime import load
from tropc.tuning.subject import Subject

SEEDS = range(int(os.environ.get("TROPC_TEST_SEEDS", "1")))


def with_arbitrary_plans(graph, target, random):
    subject, plans = Subject(graph, target.unit), {}
    for key in subject.operations:
        candidates = subject.sites(plans)[key][0].candidates()
        plans[key] = candidates[random.integers(len(candidates))].plan
    assert subject.applicable(plans) == plans
    return subject.with_plans(plans)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("target", ["native", "arm"])
def test_random_layers_match_the_formula(save, tmp_path, monkeypatch, target, seed):
    monkeypatch.setattr(slicing, "_slice_bytes", lambda op: max(1, op.output.nbytes // 2))
    random, target = np.random.default_rng([seed, len(target)]), select_target(target)
    cases = [draw(random) for draw in (random_conv, random_stencil, random_matmul)]
    graph = with_arbitrary_plans(load_graph(save(side_by_side(cases))), target, random)
    write_bundle(graph, "net", target, tmp_path / "net")
    check_cases(load(tmp_path / "net"), cases, random)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", [model_set.MIXED_INT8, model_set.CSPNN], ids=str)
def test_whole_models_match_the_reference(tmp_path, case, seed):
    numerics, target = (
        Numerics.of(case.precision, None, case.options["input_range"], False),
        select_target("native"),
    )
    graph = load_approximated(case.file, None, numerics)[0]
    write_bundle(with_arbitrary_plans(graph, target, np.random.default_rng(seed)), "net", target, tmp_path)
    case.check(load(tmp_path)(case.input))


def test_a_tile_reaches_the_machine_code_of_its_own_build_alone(subject, tmp_path):
    def library(graph, target):
        return write_bundle(graph, "net", select_target(*target), tmp_path).files["libnet.so"]

    key, (site,) = next(iter(subject.sites({}).items()))
    name = site.plan.layout, site.plan.variant
    tiles = (each.plan for each in site.candidates() if (each.plan.layout, each.plan.variant) == name)
    planned = subject.with_plans({key: next(plan for plan in tiles if plan.tile.rows != site.plan.tile.rows)})
    assert library(planned, ["arm"]) != library(subject.graph, ["arm"])
    other = Subject(planned, select_target("armv7").unit)
    assert other.sites({})[key][0].plan == Subject(subject.graph, other.unit).sites({})[key][0].plan
