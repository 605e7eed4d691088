"""Write the bundles, inputs and expected results of the GPU check. No GPU is needed."""

import argparse
import multiprocessing
import os
import shutil
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from tools.gpu_check.benchmarks import BENCHMARKS, Benchmark
from tools.gpu_check.cases import BUNDLE, is_selected, write_arrays
from tools.gpu_check.limit_kernels import write_limit_kernels
from tools.gpu_check.recipes import RECIPES, graph_of, with_symbolic_batch
from tropc.backends.selection import cuda_target
from tropc.backends.targets import GpuTarget
from tropc.compiler import write_bundle
from tropc.ir.graph import Graph
from tropc.ir.operations import Contraction, Convolution, Value, identity_of

_MOST_BYTES = 50_000_000


def _benchmark_model(benchmark: Benchmark) -> onnx.ModelProto:
    model = benchmark.workload.onnx()
    return with_symbolic_batch(model) if benchmark.is_batched else model


def _in_integers(graph: Graph, benchmark: Benchmark) -> Graph:
    """ONNX has no tropical layer in integers, so the graph's one contraction is retyped."""
    (op,), dtype = graph.operations, np.dtype(benchmark.dtype)
    assert isinstance(op, Contraction)
    inputs = [replace(port, value=replace(port.value, dtype=dtype)) for port in graph.inputs]
    x, w = *(port.value for port in inputs), *(Value.constant("w", each) for each in benchmark.constants())
    output = replace(op.output, dtype=np.dtype(benchmark.result_type))
    op = replace(op, x=x, w=w, output=output, arithmetic=replace(op.arithmetic, masks=False))
    if isinstance(op, Convolution):
        # Far beyond the data, with room to add a weight.
        op = replace(op, pad_value=identity_of(op.arithmetic.window, dtype) // 2)
    return Graph(tuple(inputs), (op,), (replace(graph.outputs[0], value=output),))


def _build_case(case: Path, target: GpuTarget) -> float:
    """Returns the seconds that it took. The arrays come last, and mark the case as complete."""
    start = time.perf_counter()
    shutil.rmtree(case, ignore_errors=True)
    case.mkdir()
    if benchmark := BENCHMARKS.get(case.name):
        graph = graph_of(_benchmark_model(benchmark))
        graph = graph if benchmark.dtype == "float32" else _in_integers(graph, benchmark)
        write_bundle(graph, "net", target, case / BUNDLE)
        write_arrays(case, constants=benchmark.constants())
    else:
        recipe = RECIPES[case.name]()
        target = replace(target, images=recipe.images or target.images)
        write_bundle(graph_of(recipe.model), "net", target, case / BUNDLE)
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
