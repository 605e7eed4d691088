"""The standard workloads beside their peers and the add+max limit, and dense layers of awkward shapes."""

import argparse
import platform
import statistics
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tools.benchmark.compiled import CLoop, compile_workload, python_call
from tools.benchmark.limit import add_max_probe
from tools.benchmark.peers import PEERS, Peer, ordinary
from tools.benchmark.sweep.tables import print_shares
from tools.benchmark.timing import ROUNDS, Loop, median_seconds, microseconds, python_loop
from tools.benchmark.workloads import MEMORY_BOUND, MM_VARIANTS, STANDARD, Workload, irregular
from tools.markdown import print_table
from tropc.runtime import host
from tropc.runtime.manifest import read_manifest

PYTHON, C, ORDINARY, NO_NAN = "tropc", "tropc from C", "ordinary", "IREE no-NaN"
# The default x86 bundle, and each of its builds alone.
X86_CPUS = {"x86": None, "AVX2": "haswell", "SSE2": "core2"}


@dataclass(frozen=True)
class Result:
    workload: Workload
    seconds: dict[str, float]
    limit: float  # pairs per second

    def share(self, name: str = PYTHON) -> float:
        return self.workload.pairs / self.seconds[name] / self.limit

    def speedup(self, name: str, peers: Iterable[str]) -> str:
        return f"{min(self.seconds[peer] for peer in peers if peer in self.seconds) / self.seconds[name]:.2f}"


def measure(
    workload: Workload, peers: Mapping[str, Peer], target: str = "native", cpu: str | None = None
) -> Result:
    print(f"measuring {workload.name}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        bundle = compile_workload(workload, Path(folder), target, cpu)
        call, from_c = python_call(workload, bundle), CLoop(workload.inputs(), workload.shapes[-1], bundle)
        built = read_manifest(bundle).instruction_sets
        probe, probe_pairs = add_max_probe(
            next(each for each in built if host.runs(platform.machine(), each))
        )
    loops: dict[str, Loop] = {"limit": python_loop(probe), PYTHON: python_loop(call), C: from_c}
    for name, prepare in peers.items():
        if peer := prepare(workload):
            if name != ORDINARY:
                np.testing.assert_allclose(call(), peer(), rtol=1e-4, atol=1e-3, err_msg=name)
            loops[name] = python_loop(peer)
    seconds = median_seconds(loops, ROUNDS)
    np.testing.assert_array_equal(from_c.result, call())
    return Result(workload, seconds, probe_pairs / seconds["limit"])


def peers_section(_: argparse.Namespace) -> None:
    results = [measure(workload, {**PEERS, ORDINARY: ordinary}) for workload in STANDARD + MM_VARIANTS]
    header, exact = ["", *(result.workload.name for result in results)], set(PEERS) - {NO_NAN}
    times = (
        [name, *(microseconds(r.seconds.get(name)) for r in results)]
        for name in (PYTHON, C, *PEERS, ORDINARY)
    )
    print_table("Microseconds per call", header, times)
    rows = {
        "Share of the limit": lambda r: f"{r.share():.0%}",
        "Share of the limit, from C": lambda r: f"{r.share(C):.0%}",
        "Times the fastest peer": lambda r: r.speedup(PYTHON, exact),
        "Times the fastest peer, from C": lambda r: r.speedup(C, exact),
        f"Times {NO_NAN}": lambda r: r.speedup(PYTHON, [NO_NAN]),
    }
    limit = statistics.median(result.limit for result in results)
    print_table(
        f"The limit: {limit / 1e9:.0f} G pairs/s", header, ([n, *map(f, results)] for n, f in rows.items())
    )


def builds_section(_: argparse.Namespace) -> None:
    if not host.runs("x86_64", "avx2"):
        return
    rows = (
        [name, *(f"{measure(workload, {}, 'x86', cpu).share():.0%}" for workload in STANDARD)]
        for name, cpu in X86_CPUS.items()
    )
    print_table("Share of each build's own limit", ["", *(workload.name for workload in STANDARD)], rows)


def irregular_section(options: argparse.Namespace) -> None:
    seed = options.seed
    results = sorted((measure(workload, {}) for workload in irregular(seed, 60)), key=Result.share)
    title = f"60 irregular layers, seed {seed}: median {statistics.median(map(Result.share, results)):.0%}"
    print_table(title, ["Slowest", "Share"], ([r.workload.name, f"{r.share():.0%}"] for r in results[:5]))
    print_shares("Layers with few pairs per byte", MEMORY_BOUND)
