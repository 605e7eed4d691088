"""Integer and shift-add layers, beside ordinary fp32 layers of the same shape in onnxruntime."""

import platform
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
from onnx import numpy_helper

import tropc
from tools.benchmark.compiled import CLoop, compile_workload, python_call
from tools.benchmark.limit import add_max_probe
from tools.benchmark.peers import ordinary
from tools.benchmark.timing import Loop, median_seconds, microseconds, python_loop
from tools.benchmark.workloads import MM, STANDARD, Dense, TropicalConv, Workload, irregular
from tools.markdown import print_table
from tropc.backends import build
from tropc.ir.powers import COARSE, FINE, Powers
from tropc.ir.program import Kernel, Nest, Program
from tropc.passes.pack_constants import Constants, pack_constants
from tropc.runtime import host
from tropc.runtime.manifest import Manifest, read_manifest

_FORMS, _REACH = (Powers(2), COARSE, FINE), 10
_IRREGULAR_LAYERS = 12
PRECISIONS = {"int16": 16, "int8": 8}
# Only the shapes count: these run as Conv, MatMul and Gemm.
ORDINARY_LAYERS = (
    *STANDARD[:5],
    Workload("1x1 256>256 14x14", (1, 256, 14, 14), (TropicalConv("max", "sum", 256, (1, 1)),)),
    MM,
    Workload("Dense 784>256", (1, 784), (Dense(256),)),
    Workload("Dense 1024>1024", (1, 1024), (Dense(1024),)),
    Workload("Dense 64x1024>256", (64, 1024), (Dense(256),)),
)


@dataclass(frozen=True)
class Timing:
    """`share` is of the integer add+max limit, and `kernel_share` leaves out conversions and copies."""

    seconds: float
    ordinary_seconds: float
    manifest: Manifest
    share: float
    kernel_share: float

    @property
    def speedup(self) -> float:
        return self.ordinary_seconds / self.seconds

    @property
    def setting(self) -> str:
        """What the compiler chose."""
        return "/".join(
            dict.fromkeys(layer["precision"] for layer in self.manifest.layers if "precision" in layer)
        )


def _calibration(workload: Workload, precision: str) -> dict[str, Any]:
    return {"precision": precision, "calibrate": np.stack(workload.inputs())}


def _tiles_alone(program: Program) -> tuple[Program, Constants]:
    program, constants = pack_constants(program)
    layers = (
        replace(
            layer,
            steps=tuple(s for s in layer.steps if isinstance(s, Kernel) and isinstance(s.parts[0], Nest)),
        )
        for layer in program.layers
    )
    return replace(program, layers=tuple(layers)), constants


def tropical_timings(workload: Workload, rounds: int) -> Iterator[Timing]:
    """One for each precision, all measured together."""
    loops: dict[str, Loop] = {"ordinary": python_loop(ordinary(workload))}
    manifests, probe_pairs = {}, {}
    for precision, bits in PRECISIONS.items():
        with tempfile.TemporaryDirectory() as folder:
            options = _calibration(workload, precision)
            bundle = compile_workload(workload, Path(folder, "whole"), **options)
            with mock.patch.object(build, "pack_constants", _tiles_alone):
                tiles = compile_workload(workload, Path(folder, "tiles"), **options)
            loops[f"{precision} kernel"] = CLoop(workload.inputs(), workload.shapes[-1], tiles)
            loops[precision], manifests[precision] = (
                python_loop(python_call(workload, bundle)),
                read_manifest(bundle),
            )
        isa = next(
            each for each in manifests[precision].instruction_sets if host.runs(platform.machine(), each)
        )
        probe, probe_pairs[precision] = add_max_probe(isa, bits)
        loops[f"{precision} limit"] = python_loop(probe)
    seconds = median_seconds(loops, rounds, time.process_time)
    for precision, manifest in manifests.items():
        least = workload.pairs * seconds[f"{precision} limit"] / probe_pairs[precision]
        shares = (least / seconds[name] for name in (precision, f"{precision} kernel"))
        yield Timing(seconds[precision], seconds["ordinary"], manifest, *shares)


def _with_weights_in(form: Powers, model: onnx.ModelProto) -> onnx.ModelProto:
    """The compiler keeps the form that weights have, whatever it would have chosen."""
    for tensor in model.graph.initializer:
        weights = numpy_helper.to_array(tensor)
        rounded = replace(form, reach=_REACH).nearest(weights / np.abs(weights).max() * 2**_REACH)
        tensor.CopyFrom(numpy_helper.from_array(rounded.astype(np.float32), tensor.name))
    return model


def ordinary_ratios(workload: Workload, rounds: int) -> list[float]:
    """Its time at int16 over onnxruntime's: with multiplies, and then with each of `_FORMS`."""
    loops: dict[str, Loop] = {"ordinary": python_loop(ordinary(workload))}
    with tempfile.TemporaryDirectory() as folder:
        for form in (None, *_FORMS):
            model, path, bundle = workload.ordinary_onnx(), Path(folder, "net.onnx"), Path(folder, "net")
            onnx.save(_with_weights_in(form, model) if form else model, path)
            tropc.compile(path, output=bundle, mul_free=bool(form), **_calibration(workload, "int16"))
            loops[str(form)] = python_loop(python_call(workload, bundle))
    theirs, *ours = median_seconds(loops, rounds, time.process_time).values()
    return [seconds / theirs for seconds in ours]


def print_tables(seed: int, rounds: int) -> None:
    def tropical_cells(timing: Timing) -> list[str]:
        shares = (f"{share:.0%}" for share in (timing.share, timing.kernel_share))
        return [timing.setting, microseconds(timing.seconds), f"{timing.speedup:.2f}", *shares]

    header = ["", "Computed in", "Microseconds", "Times ordinary", "Share of the limit", "Kernel's share"]
    rows = ([w.name, *tropical_cells(timing)] for w in STANDARD for timing in tropical_timings(w, rounds))
    print_table("Tropical layers at int16 and int8", header, rows)

    def summary(precision: str, timings: Sequence[Timing]) -> list[str]:
        speedups, shares = [timing.speedup for timing in timings], [timing.share for timing in timings]
        kept = sum(timing.setting == precision for timing in timings)
        return [
            precision,
            str(kept),
            f"{statistics.median(speedups):.2f}",
            f"{min(speedups):.2f}",
            f"{statistics.median(shares):.0%}",
        ]

    measured = zip(
        *(tropical_timings(w, rounds // 3) for w in irregular(seed, _IRREGULAR_LAYERS)), strict=True
    )
    header = ["", "Layers in it", "Median times ordinary", "Least", "Median share of the limit"]
    print_table(
        f"{_IRREGULAR_LAYERS} irregular layers, seed {seed}", header, map(summary, PRECISIONS, measured)
    )

    rows = ([w.name, *(f"{ratio:.2f}" for ratio in ordinary_ratios(w, rounds))] for w in ORDINARY_LAYERS)
    header = ["", "With multiplies", *(f"{form.terms} terms" for form in _FORMS)]
    print_table("Ordinary layers at int16, as a multiple of onnxruntime's fp32 time", header, rows)
