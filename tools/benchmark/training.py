"""One training step of a tropical layer beside the ordinary layer of the same shape.

Run as a module, it prints the extra memory of one step: peaks mean nothing in a process with a past.
"""

import argparse
import ctypes
import operator
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

import tropc.nn
from tools.benchmark import workloads
from tools.benchmark.timing import CORES, median_seconds, python_loop
from tools.benchmark.workloads import KINDS, MaxPlusProduct, TropicalConv
from tools.markdown import print_table

BATCH, _ROUNDS = 32, 15
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Case:
    input_shape: tuple[int, ...]
    layer: TropicalConv | MaxPlusProduct

    def module(self, *, tropical: bool) -> nn.Module:
        layer, channels = self.layer, self.input_shape[1]
        if isinstance(layer, MaxPlusProduct):
            return (tropc.nn.TropicalLinear if tropical else nn.Linear)(channels, layer.columns)
        name = f"Conv{len(layer.kernel)}d"
        arguments = (
            channels,
            layer.out_channels,
            layer.kernel,
            layer.stride,
            layer.padding,
            layer.dilation,
            layer.groups,
        )
        if tropical:
            return getattr(tropc.nn, f"Tropical{name}")(
                *arguments, window=layer.window, channel=layer.channel
            )
        return getattr(nn, name)(*arguments)

    def step(self, *, tropical: bool) -> Callable[[], object]:
        """Forward, then the gradients of the input, the weight and the bias."""
        module, x = self.module(tropical=tropical), torch.randn(self.input_shape, requires_grad=True)
        upstream = torch.randn(self.layer.output_shape(self.input_shape))
        return lambda: torch.autograd.grad(module(x), (x, *module.parameters()), upstream)


def _first_layer(workload: workloads.Workload, batch: int = BATCH) -> Case:
    layer = workload.layers[0]
    assert isinstance(layer, TropicalConv)
    return Case((batch, *workload.input_shape[1:]), layer)


def _standard_cases() -> dict[str, Case]:
    named = {workload.name: workload for workload in workloads.STANDARD}
    l2 = _first_layer(named["L2"])
    layer = l2.layer
    assert isinstance(layer, TropicalConv)
    return {
        **{f"L2 {w}/{c}": replace(l2, layer=replace(layer, window=w, channel=c)) for w, c in KINDS},
        "L2 in 1D: 1024, k9": Case((BATCH, 32, 1024), replace(layer, kernel=(9,), padding=4)),
        "L2 in 3D: 8x8x8, k3": Case((BATCH, 32, 8, 8, 8), replace(layer, kernel=(3, 3, 3))),
        "L2 with a 1x1 kernel": replace(l2, layer=replace(layer, kernel=(1, 1), padding=0)),
        "L2 depthwise": replace(l2, layer=replace(layer, groups=32)),
        "L2 at batch 1": _first_layer(named["L2"], 1),
        **{name: _first_layer(named[name]) for name in ("L1", "L3", "L4", "L5")},
        "Net's first layer": _first_layer(named["Net"]),
        "Linear 512 to 512, batch 512": Case((512, 512), MaxPlusProduct(512)),
    }


CASES = _standard_cases()


def irregular_cases(seed: int, count: int) -> dict[str, Case]:
    batches = (1, 3, 8, 20)
    return {
        f"{workload.name}, batch {(batch := batches[i % len(batches)])}": _first_layer(workload, batch)
        for i, workload in enumerate(workloads.irregular(seed, count))
    }


def step_seconds(case: Case, threads: int, rounds: int) -> tuple[float, float]:
    """Of the tropical layer, and of the ordinary one."""
    torch.set_num_threads(threads)
    loops = {str(tropical): python_loop(case.step(tropical=tropical)) for tropical in (True, False)}
    # One thread can be timed by its own clock, which stops while other programs run.
    clock = time.thread_time if threads == 1 else time.perf_counter
    tropical, ordinary = median_seconds(loops, rounds, clock).values()
    return tropical, ordinary


def step_bytes(name: str) -> list[int]:
    """Of the tropical layer, and of the ordinary one."""
    return list(map(int, subprocess.check_output([sys.executable, "-m", __name__, name]).split()))


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _print_extra_bytes(name: str) -> None:
    # Large blocks then return to the system when freed, so the first step leaves nothing for the second.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 14)
    torch.set_num_threads(1)
    for tropical in (True, False):
        step = CASES[name].step(tropical=tropical)
        step()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _resident("VmRSS")
        step()
        print(_resident("VmHWM") - before)


def training_section(options: argparse.Namespace) -> None:
    def row(name: str) -> list[str]:
        (ours, theirs), (ours_2, theirs_2) = (
            step_seconds(CASES[name], threads, _ROUNDS) for threads in (1, 2)
        )
        times = [
            f"{ours * 1e3:.2f}",
            f"{theirs * 1e3:.2f}",
            f"{ours / theirs:.2f}",
            f"{ours_2 / theirs_2:.2f}",
        ]
        return [name, *times, *(f"{extra / 1e6:.1f}" for extra in step_bytes(name))]

    os.sched_setaffinity(0, CORES)
    header = ["", "ms", "Ordinary ms", "Ratio", "Ratio, 2 threads", "MB", "Ordinary MB"]
    print_table("One training step", header, map(row, CASES))
    ratios = {
        name: operator.truediv(*step_seconds(case, 1, _ROUNDS // 3))
        for name, case in irregular_cases(options.seed, 40).items()
    }
    slowest = sorted(ratios, key=ratios.__getitem__, reverse=True)[:3]
    title = f"40 irregular layers, seed {options.seed}: median ratio {statistics.median(ratios.values()):.2f}"
    print_table(title, ["Slowest", "Ratio"], ([name, f"{ratios[name]:.2f}"] for name in slowest))


if __name__ == "__main__":
    _print_extra_bytes(sys.argv[1])
