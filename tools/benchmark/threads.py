"""What a second thread gains, and what a call from Python costs beyond the kernels."""

import os
import tempfile
from collections.abc import Iterator, Sequence, Set
from functools import partial
from pathlib import Path

import numpy as np
import torch

import tropc
from tools.benchmark import whole_models
from tools.benchmark.compiled import CLoop, compile_workload
from tools.benchmark.timing import Loop, median_seconds, microseconds, python_loop
from tools.benchmark.workloads import MEMORY_BOUND, STANDARD, MaxPlusProduct, Workload
from tools.markdown import print_table
from tropc.runtime import load

_DIGITS = Path(__file__).parents[2] / "examples/digits.onnx"
_TINY = (
    Workload("one input", (1, 2), (MaxPlusProduct(2),)),
    Workload("two inputs", (1, 2), (MaxPlusProduct(2, constant=False),)),
)

_Case = tuple[str, Path, Sequence[np.ndarray]]


def _cases(folder: Path) -> Iterator[_Case]:
    for number, workload in enumerate((*STANDARD, MEMORY_BOUND[0], MEMORY_BOUND[4])):
        yield workload.name, compile_workload(workload, folder / str(number)), workload.inputs()
    l3 = next(workload for workload in STANDARD if workload.name == "L3")
    yield (
        "L3, int8",
        compile_workload(l3, folder / "int8", precision="int8", input_range=(-4, 4)),
        l3.inputs(),
    )
    random = np.random.default_rng(0)
    for path in whole_models.ordinary_files(folder):
        (image,) = tropc.compile(path, output=folder / path.stem).inputs
        yield path.stem, folder / path.stem, [random.random(image.shape, np.float32)]
    (image,) = tropc.compile(_DIGITS, output=folder / "digits").inputs
    for batch in (1, 8, 256):
        yield f"digits, batch {batch}", folder / "digits", [random.random(image.shape_at(batch), np.float32)]


def _speedup(case: _Case, rounds: int) -> list[str]:
    name, bundle, inputs = case
    one, two = (partial(load(bundle, threads, "local"), *inputs) for threads in (1, 2))
    np.testing.assert_array_equal(one(), two(), name)
    seconds = median_seconds({"one": python_loop(one), "two": python_loop(two)}, rounds)
    return [name, *map(microseconds, seconds.values()), f"{seconds['one'] / seconds['two']:.2f}"]


def _overhead(workload: Workload, folder: Path, rounds: int) -> list[str]:
    bundle, inputs = compile_workload(workload, folder / workload.name), workload.inputs()
    loops: dict[str, Loop] = {
        "numpy": python_loop(partial(load(bundle), *inputs)),
        "torch": python_loop(partial(load(bundle), *map(torch.from_numpy, inputs))),
        "c": CLoop(inputs, workload.shapes[-1], bundle),
    }
    seconds = median_seconds(loops, rounds)
    return [workload.name, *(f"{(seconds[kind] - seconds['c']) * 1e6:.2f}" for kind in ("numpy", "torch"))]


def print_tables(cores: Set[int], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = (_overhead(workload, folder, rounds) for workload in _TINY)
        print_table(
            "Microseconds of a call from Python, less the same from C", ["", "NumPy", "PyTorch"], rows
        )
        os.sched_setaffinity(0, cores)
        header = ["", "One thread", "Two threads", "Speedup"]
        print_table("Microseconds per call", header, (_speedup(case, rounds) for case in _cases(folder)))
