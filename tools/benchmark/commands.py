"""Time each command from process start, on layers of the sweep, beside the imports that it cannot avoid."""

import argparse
import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx

import tropc
from tools.benchmark.sweep.cases import FAMILIES, draw_family
from tools.benchmark.workloads import STANDARD, Workload
from tools.markdown import print_table
from tropc.runtime import load
from tropc.runtime.manifest import read_manifest

_DRAWN, _REPEATS = 10, 3
_EMULATED_FAMILIES = ("images", "audio", "products")
# A row's arguments, and the packages whose import is its floor.
_COMMANDS = {
    "`compile`": ("compile net.onnx", "onnx, tvm"),
    "`inspect` a model": ("inspect net.onnx", "onnx"),
    "`inspect` a bundle": ("inspect net", "numpy"),
    "`run`": ("run net in.npz -o out.npz", "numpy"),
    "`verify`": ("verify net net.onnx", "onnx, onnxruntime"),
    "`verify --inputs`": ("verify net net.onnx --inputs in.npz", "onnx, onnxruntime"),
    "`audit`": ("audit net", "numpy, capstone, elftools.elf.elffile"),
    "`profile`": ("profile net", "numpy"),
}
_EMULATED = {
    "`compile --target arm`": ("compile net.onnx --target arm", "onnx, tvm"),
    "`run`, emulated": ("run net in.npz -o out.npz --device emulator", "numpy, unicorn"),
    "`verify`, emulated": ("verify net net.onnx --device emulator", "onnx, onnxruntime, unicorn"),
    "`profile`, emulated": ("profile net --device emulator", "numpy, unicorn, capstone"),
}
_WITHOUT_MODEL = {"`targets`": ("targets", "numpy"), "`--help`": ("--help", "typer")}
_EMPTY_COMMAND = """
import sys
sys.modules["torch"] = None
import rich.table, typer, {}
def command(number: int = 0): pass
typer.run(command)
"""
# A child's peak memory starts at its parent's size, so a small process stands in between.
_METER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
wall, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
print(wall, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


@dataclass(frozen=True)
class Cost:
    """Of a process and those that it starts. `megabytes` is the peak of the largest."""

    wall: float
    cpu: float
    megabytes: float


def _cost(*arguments: str, folder: Path | None = None) -> Cost:
    command = [sys.executable, "-S", "-c", _METER, sys.executable, *arguments]
    printed = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    return Cost(*map(float, printed.split()))


@cache
def _floor(packages: str, *, asks_help: bool) -> Cost:
    """Of a command that only imports."""
    return _cost("-c", _EMPTY_COMMAND.format(packages), *["--help"] * asks_help)


def _by_size(family: str, seed: int) -> list[Workload]:
    return sorted(draw_family(family, seed, _DRAWN), key=lambda workload: workload.pairs)


def cases(seed: int) -> Iterator[tuple[Workload, bool]]:
    """Each family's largest, smallest or middle layer in turn, and whether it is for the emulator."""
    for family, place in zip(FAMILIES, cycle((-1, 0, -1, _DRAWN // 2)), strict=False):
        yield _by_size(family, seed)[place], False
    for family in _EMULATED_FAMILIES:
        yield _by_size(family, seed)[0], True


def _measure(workload: Workload, *, emulated: bool) -> tuple[dict[str, Cost], float]:
    """Each command's cost, and the seconds of one call to the model."""
    print(f"measuring {workload.name}", file=sys.stderr)
    model, inputs = workload.onnx(), workload.inputs()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model, folder / "net.onnx")
        arrays = {info.name: array for info, array in zip(model.graph.input, inputs, strict=True)}
        np.savez(folder / "in.npz", allow_pickle=False, **arrays)
        costs = {
            row: _cost("-m", "tropc", *arguments.split(), folder=folder)
            for row, (arguments, _) in (_EMULATED if emulated else _COMMANDS).items()
        }
        network = load(folder / "net", device="emulator" if emulated else "local")
    start = time.thread_time()
    network.run(inputs)
    return costs, time.thread_time() - start


def _row(name: str, floor: Cost, costs: list[Cost]) -> list[str]:
    def spread(field: str, digits: int) -> str:
        values = [getattr(cost, field) for cost in costs]
        return f"{statistics.median(values):,.{digits}f} / {max(values):,.{digits}f}"

    imports = f"{floor.cpu:.2f} s, {floor.megabytes:.0f} MB"
    return [name, spread("wall", 2), spread("cpu", 2), spread("megabytes", 0), imports]


def commands_section(options: argparse.Namespace) -> None:
    compileall.compile_dir(Path(tropc.__file__).parent, quiet=1)  # as installing does
    costs, calls = defaultdict[str, list[Cost]](list), defaultdict[bool, list[float]](list)
    for workload, emulated in cases(options.seed):
        measured, seconds = _measure(workload, emulated=emulated)
        calls[emulated].append(seconds)
        for row, cost in measured.items():
            costs[row].append(cost)
    for row, (arguments, _) in _WITHOUT_MODEL.items():
        costs[row] = [_cost("-m", "tropc", arguments) for _ in range(_REPEATS)]
    rows = _COMMANDS | _EMULATED | _WITHOUT_MODEL
    print_table(
        f"Commands from process start, median / worst, seed {options.seed}",
        ["", "Wall seconds", "CPU seconds", "Peak MB", "Imports alone"],
        (
            _row(row, _floor(packages, asks_help=arguments == "--help"), costs[row])
            for row, (arguments, packages) in rows.items()
        ),
    )
    local, emulated_calls = (f"{min(each) * 1e3:.2f} to {max(each) * 1e3:.1f} ms" for each in calls.values())
    print(f"\nA first call to the model takes {local}, and in the emulator {emulated_calls}.")


def compile_section(_: argparse.Namespace) -> None:
    def row(target: str) -> list[str]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            onnx.save(STANDARD[-1].onnx(), folder / "net.onnx")
            cost = _cost("-m", "tropc", "compile", "net.onnx", "--target", target, folder=folder)
            sizes = (folder / "net/libnet.so").stat().st_size, read_manifest(folder / "net").arena_bytes
        return [target, f"{cost.wall:.1f}", *(f"{size:,}" for size in sizes)]

    header = ["Target", "Seconds", "Library bytes", "Arena bytes"]
    print_table("Compiling Net", header, map(row, ("native", "x86", "arm")))
