"""Time one workload, turn by turn with its two limits."""

import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tools.benchmark.compiled import CLoop, compile_workload, python_call
from tools.benchmark.limit import add_max_probe
from tools.benchmark.sweep.bandwidth import VARIANTS, memory_probes
from tools.benchmark.timing import python_loop, sampled_seconds
from tools.benchmark.workloads import TropicalConv, Workload
from tropc.runtime.manifest import read_manifest

PYTHON, C = "Python", "C"
_ROUNDS, _TURN_SECONDS = 7, 1e-3
_SLOW_PEER_SECONDS = 0.03  # a peer that takes longer is timed once


@dataclass(frozen=True)
class Rating:
    """Each time is the thread's CPU time, and the least of its rounds."""

    workload: Workload
    build: str
    schedule: str
    seconds: dict[str, float]
    compute_seconds: float
    memory_seconds: float

    @property
    def bound(self) -> str:
        return "compute" if self.compute_seconds >= self.memory_seconds else "memory"

    def share(self, caller: str = PYTHON) -> float:
        return max(self.compute_seconds, self.memory_seconds) / self.seconds[caller]


def _compulsory_input(workload: Workload, x: np.ndarray) -> np.ndarray:
    """As much of it as there are rows that some window reaches."""
    layer = workload.layers[0]
    if not isinstance(layer, TropicalConv):
        return x
    reached = np.pad(np.zeros(x.shape[2:], bool), layer.padding)
    for tap in layer.tap_slices(x.shape):
        reached[tap] = True
    rows = reached[tuple(slice(layer.padding, layer.padding + size) for size in x.shape[2:])].any(-1)
    return x.ravel()[: round(x.size * rows.mean())]


def rate(
    workload: Workload, cpu: str | None = None, peers: Mapping[str, Callable[[], np.ndarray]] | None = None
) -> Rating:
    """With the `native` target, or else for that x86 `cpu`. The peers must give the same result."""
    print(f"measuring {workload.name}", file=sys.stderr)
    inputs, batch = workload.inputs(), workload.input_shape[0] if workload.symbolic_batch else 1
    with tempfile.TemporaryDirectory() as folder:
        bundle = compile_workload(workload, Path(folder), "x86" if cpu else "native", cpu)
        call, from_c = python_call(workload, bundle), CLoop(inputs, workload.shapes[-1], bundle, batch)
        manifest = read_manifest(bundle)
    (isa,) = manifest.instruction_sets
    probe, probe_pairs = add_max_probe(isa)
    constants = [step.weight for step in workload.steps() if not step.weight_is_input]
    read = [_compulsory_input(workload, inputs[0]), *inputs[1:], *constants]
    loops = {"limit": python_loop(probe), **memory_probes(isa, read, from_c.result)}
    once = {}
    for name, peer in (peers or {}).items():
        start, result = time.thread_time(), peer()
        once[name] = time.thread_time() - start
        np.testing.assert_array_equal(call(), result.reshape(from_c.result.shape), name)
        if once[name] < _SLOW_PEER_SECONDS:
            loops[name] = python_loop(peer)
    loops |= {PYTHON: python_loop(call), C: from_c}
    samples = sampled_seconds(loops, _ROUNDS, time.thread_time, _TURN_SECONDS)
    seconds = once | {name: min(each) for name, each in samples.items()}
    np.testing.assert_array_equal(from_c.result, call())
    return Rating(
        workload,
        isa,
        manifest.layers[0]["schedule"],
        seconds,
        workload.pairs / probe_pairs * seconds["limit"],
        min(seconds[variant] for variant in VARIANTS),
    )
