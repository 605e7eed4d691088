"""Measure tropc beside its peers and the add+max limit, and print the tables of docs/benchmarks.md."""

import argparse
import operator
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from tools.benchmark import arm_model, depth, integers, threads, training, whole_models
from tools.benchmark.commands import commands_section
from tools.benchmark.compiled import CLoop, compile_workload, python_call
from tools.benchmark.cspnn import cspnn_section
from tools.benchmark.halves import halves_section
from tools.benchmark.layer_times import layer_times_section
from tools.benchmark.limit import add_max_probe
from tools.benchmark.microcontrollers import microcontrollers_section
from tools.benchmark.peers import PEERS, Peer, ordinary
from tools.benchmark.sweep.tables import morphology_section, print_shares, relu_section, sweep_section
from tools.benchmark.sweep.tiles import tiles_section
from tools.benchmark.timing import Loop, median_seconds, microseconds, python_loop
from tools.benchmark.web import web_section
from tools.benchmark.workloads import MEMORY_BOUND, MM_VARIANTS, STANDARD, Workload, irregular
from tools.markdown import print_table
from tropc.runtime import host
from tropc.runtime.manifest import read_manifest

ROUNDS, TRAINING_ROUNDS = 41, 15
CORES = os.sched_getaffinity(0)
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


def arm_section(_: argparse.Namespace) -> None:
    def span(shares: list[float]) -> str:
        return "-".join(dict.fromkeys(f"{share * 100:.0f}" for share in (min(shares), max(shares)))) + "%"

    rows = []
    for (target, cpu), cores in arm_model.MODELLED.items():
        with tempfile.TemporaryDirectory() as folder:
            libraries = [
                compile_workload(w, Path(folder, w.name), target, cpu) / "libnet.so" for w in STANDARD
            ]
            bundle = f"`{target} --cpu {cpu}`" if cpu else f"`{target}`"
            rows += [
                [core.name, bundle, *(span(arm_model.modelled_shares(each, core)) for each in libraries)]
                for core in cores
            ]
    header = ["Core", "Bundle", *(workload.name for workload in STANDARD)]
    print_table("ARM inner loops, modelled", header, sorted(rows, key=lambda row: row[0]))


def compile_section(_: argparse.Namespace) -> None:
    def row(target: str) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(STANDARD[-1].onnx(), Path(folder, "net.onnx"))
            command = [sys.executable, "-m", "tropc", "compile", "net.onnx", "--target", target]
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            seconds, size = time.perf_counter() - start, Path(folder, "net/libnet.so").stat().st_size
            return [
                target,
                f"{seconds:.1f}",
                f"{size:,}",
                f"{read_manifest(Path(folder, 'net')).arena_bytes:,}",
            ]

    header = ["Target", "Seconds", "Library bytes", "Arena bytes"]
    print_table("Compiling Net", header, map(row, ("native", "x86", "arm")))


def models_section(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def row(path: Path) -> list[str]:
            ours, theirs = whole_models.seconds_beside_onnxruntime(path, folder, ROUNDS)
            return [path.stem, microseconds(ours), microseconds(theirs), f"{ours / theirs:.2f}"]

        paths = [*whole_models.ordinary_files(folder), *options.models]
        print_table(
            "Ordinary models, in microseconds", ["", "tropc", "onnxruntime", "Ratio"], map(row, paths)
        )
        rows = (
            [how, microseconds(seconds)] for how, seconds in whole_models.l2_seconds(folder, ROUNDS).items()
        )
        print_table("L2, lifted or not", ["Written with", "Microseconds"], rows)
        seconds, peak = whole_models.tropical_resnet_compile(folder)
        print(f"\nResNet-18 with F.unfold layers compiles in {seconds:.0f} s and {peak / 1e9:.1f} GB")


def training_section(options: argparse.Namespace) -> None:
    def row(name: str) -> list[str]:
        (ours, theirs), (ours_2, theirs_2) = (
            training.step_seconds(training.CASES[name], threads, TRAINING_ROUNDS) for threads in (1, 2)
        )
        times = [
            f"{ours * 1e3:.2f}",
            f"{theirs * 1e3:.2f}",
            f"{ours / theirs:.2f}",
            f"{ours_2 / theirs_2:.2f}",
        ]
        return [name, *times, *(f"{extra / 1e6:.1f}" for extra in training.step_bytes(name))]

    os.sched_setaffinity(0, CORES)
    header = ["", "ms", "Ordinary ms", "Ratio", "Ratio, 2 threads", "MB", "Ordinary MB"]
    print_table("One training step", header, map(row, training.CASES))
    ratios = {
        name: operator.truediv(*training.step_seconds(case, 1, TRAINING_ROUNDS // 3))
        for name, case in training.irregular_cases(options.seed, 40).items()
    }
    slowest = sorted(ratios, key=ratios.__getitem__, reverse=True)[:3]
    title = f"40 irregular layers, seed {options.seed}: median ratio {statistics.median(ratios.values()):.2f}"
    print_table(title, ["Slowest", "Ratio"], ([name, f"{ratios[name]:.2f}"] for name in slowest))


SECTIONS = {
    "peers": peers_section,
    "builds": builds_section,
    "irregular": irregular_section,
    "sweep": sweep_section,
    "tiles": tiles_section,
    "morphology": morphology_section,
    "relu": relu_section,
    "cspnn": cspnn_section,
    "halves": halves_section,
    "integers": lambda options: integers.print_tables(options.seed, ROUNDS),
    "arm": arm_section,
    "web": web_section,
    "cortex-m": microcontrollers_section,
    "compile": compile_section,
    "commands": commands_section,
    "depth": lambda _: depth.print_growth(),
    "models": models_section,
    "threads": lambda _: threads.print_tables(CORES, ROUNDS),
    "training": training_section,
    "layer-times": layer_times_section,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--seed", type=int, default=2027, help="draws the irregular layers")
    parser.add_argument("--mnist", type=Path, help="MNIST as an .npz file, for the classifiers")
    parser.add_argument("--models", nargs="+", type=Path, default=[], help="more ONNX files to time")
    options = parser.parse_args()
    for name in options.only:
        os.sched_setaffinity(0, {max(CORES)})
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
