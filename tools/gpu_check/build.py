"""Write the bundles, inputs and expected results of the GPU check. No GPU is needed."""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tools.gpu_check.benchmarks import BENCHMARKS, Benchmark
from tools.gpu_check.cases import BUNDLE, is_selected, write_arrays
from tools.gpu_check.limit_kernels import write_limit_kernels
from tools.gpu_check.recipes import RECIPES, with_symbolic_batch
from tropc.backends.selection import cuda_target
from tropc.backends.targets import GpuTarget
from tropc.compiler import write_bundle
from tropc.ir.graph import Graph
from tropc.pipeline import load_graph

_MOST_BYTES = 50_000_000


def _benchmark_model(benchmark: Benchmark) -> onnx.ModelProto:
    model = benchmark.workload.onnx()
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(benchmark.dtype))
    for tensor, values in zip(model.graph.initializer, benchmark.constants(), strict=True):
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return with_symbolic_batch(model) if benchmark.is_batched else model


def _compile(model: onnx.ModelProto | Graph, target: GpuTarget, case: Path) -> None:
    if not isinstance(model, Graph):
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, Path(folder, "net.onnx"))
            model = load_graph(Path(folder, "net.onnx"))
    write_bundle(model, "net", target, case / BUNDLE)


def _build_case(case: Path, target: GpuTarget) -> float:
    """Returns the seconds that it took. The arrays come last, and mark the case as complete."""
    start = time.perf_counter()
    shutil.rmtree(case, ignore_errors=True)
    case.mkdir()
    if benchmark := BENCHMARKS.get(case.name):
        _compile(_benchmark_model(benchmark), target, case)
        write_arrays(case, constants=benchmark.constants())
    else:
        recipe = RECIPES[case.name]()
        _compile(recipe.model, replace(target, images=recipe.images or target.images), case)
        write_arrays(case, recipe.trials)
    return time.perf_counter() - start


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check.build", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cpu", default="sm_90", help="the GPU's architecture (default: %(default)s)")
    parser.add_argument("--host", help="the CPU beside that GPU, as for tropc compile")
    parser.add_argument("--only", nargs="+", default=[], metavar="REGEX", help="rebuild only these cases")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1))
    options = parser.parse_args(arguments)
    names = [name for name in (*RECIPES, *BENCHMARKS) if is_selected(name, options.only)]
    if not names:
        parser.error(f"--only matches none of {', '.join((*RECIPES, *BENCHMARKS))}")

    folder, target, failed = options.folder, cuda_target(options.cpu, options.host), []
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        builds = {pool.submit(_build_case, folder / name, target): name for name in names}
        kinds = write_limit_kernels(folder, target.images[0])
        print(f"Limits that can be measured on {target.images[0]}: {', '.join(kinds)}")
        for build in as_completed(builds):
            name = builds[build]
            try:
                print(f"{name:20}{build.result():6.1f} s{_size(folder / name) / 1e6:7.2f} MB", flush=True)
            except Exception:
                failed.append(name)
                print(f"{name} FAILED\n{traceback.format_exc()}", flush=True)
    size = _size(folder)
    print(f"{folder} holds {size / 1e6:.1f} MB, of at most {_MOST_BYTES / 1e6:.0f}.")
    if failed:
        print(f"Failed: {' '.join(failed)}")
    return int(bool(failed) or size > _MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
