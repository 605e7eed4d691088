"""How much the default layout and tile lose to the best that `--tune`'s search finds, on random layers."""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import onnx
from onnx import compose, helper

from tools.benchmark.sweep.cases import draw_family
from tools.benchmark.workloads import Workload
from tools.markdown import print_table
from tropc.backends.selection import select_target
from tropc.compiler import trial_builder
from tropc.ir.choice import Plan
from tropc.pipeline import load_graph
from tropc.runtime import host
from tropc.tuning.device import OnDevice, require_timeable
from tropc.tuning.search import Search, layer_turns
from tropc.tuning.subject import Subject

FAMILIES = ("images", "few channels", "depthwise", "audio", "volumes", "products", "thin products")
PAIRS = range(1_000_000, 40_000_000)
PER_FAMILY, SECONDS = 3, 120  # the latter for each build's search


@dataclass(frozen=True)
class Loss:
    workload: Workload
    default: Plan
    best: Plan
    ratio: float  # of their times
    measured: dict[Plan, float]


def draw_layers(seed: int) -> Iterator[Workload]:
    for family in FAMILIES:
        yield from islice(
            (each for each in draw_family(family, seed, 1000) if each.pairs in PAIRS), PER_FAMILY
        )


def side_by_side(workloads: Sequence[Workload]) -> onnx.ModelProto:
    """One model, so that each build tries a candidate for every layer."""
    models = [compose.add_prefix(each.onnx(), f"n{number}_") for number, each in enumerate(workloads)]
    merged = helper.make_model(
        helper.make_graph([], "layers", [], []), opset_imports=models[0].opset_import, ir_version=10
    )
    for model in models:
        merged.graph.MergeFrom(model.graph)
    return merged


def losses(workloads: Sequence[Workload], cpu: str | None, seconds: float) -> list[Loss]:
    """The best are timed afresh, since the least of many noisy times flatters."""
    target = require_timeable(select_target("x86" if cpu else "native", cpu), "local")
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(side_by_side(workloads), Path(folder, "layers.onnx"))
        subject = Subject(load_graph(Path(folder, "layers.onnx")), target.unit)
    load = partial(OnDevice, target=target, build=trial_builder("layers"), device="local")
    search = Search(subject, load, load(subject.graph))
    search.fill_queues(math.inf, least_share=0)
    search.explore(time.monotonic() + seconds)
    measured = {key: search.queues[key].measured for key in subject.operations}
    best = {key: min(times, key=times.__getitem__) for key, times in measured.items() if times}
    best = {key: plan for key, plan in best.items() if measured[key][plan] < 1}
    before, after = layer_turns(search.default, load(subject.with_plans(best))).min(1)
    sites, found = subject.sites({}), []
    for workload, key in zip(workloads, subject.operations, strict=True):
        (layer,), default = subject.layers(key), sites[key][0].plan
        ratio = max(1, before[layer] / after[layer]) if key in best else 1
        found.append(Loss(workload, default, best.get(key, default), ratio, measured[key]))
    return found


def _described(plan: Plan) -> str:
    sizes = (plan.tile.rows, plan.tile.vectors, plan.tile.outputs) if plan.tile else ()
    tile = "x".join(str(size) for size in sizes if size)
    return " ".join(filter(None, ("sliced" * plan.sliced, plan.layout, tile)))


def tiles_section(options: argparse.Namespace) -> None:
    cpus = {"native": None} | ({"AVX2": "haswell"} if host.runs("x86_64", "avx512") else {})
    results = {
        build: losses(list(draw_layers(seed)), cpu, SECONDS)
        for seed, (build, cpu) in enumerate(cpus.items(), options.seed)
    }
    print_table(
        f"What the default loses to the best candidate, seed {options.seed}",
        ["Build", "Layers", "Candidates", "Median", "Worst", "Over 10%"],
        (
            [
                build,
                str(len(found)),
                str(sum(len(each.measured) for each in found)),
                *(f"{pick([each.ratio for each in found]) - 1:.0%}" for pick in (statistics.median, max)),
                str(sum(each.ratio > 1.1 for each in found)),
            ]
            for build, found in results.items()
        ),
    )
    rows = (
        [each.workload.name, build, _described(each.default), _described(each.best), f"{each.ratio - 1:.0%}"]
        for build, found in results.items()
        for each in found
        if each.ratio > 1.1
    )
    print_table("Over 10%, with tiles as rows by vectors", ["", "Build", "Default", "Best", "Loss"], rows)
