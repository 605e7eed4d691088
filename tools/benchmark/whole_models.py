"""Whole ONNX files: ordinary ones beside onnxruntime, and tropical ones written without tropc's layers."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import tropc
from tools import networks
from tools.benchmark.timing import ROUNDS, median_seconds, microseconds, python_loop
from tools.markdown import print_table
from tropc.nn import TropicalConv2d
from tropc.runtime import load

_IMAGE = (1, 3, 224, 224)
_L2_INPUT = (1, 32, 32, 32)
_COMPILE_AND_REPORT = """
import sys, tropc
tropc.compile(sys.argv[1], output=sys.argv[2])
print(open("/proc/self/status").read())
"""


def _exported(model: torch.nn.Module, shape: tuple[int, ...], path: Path) -> Path:
    tropc.export(model, (torch.zeros(shape),), path)
    return path


def _compiled_call(path: Path, folder: Path) -> tuple[Callable[[], object], dict[str, np.ndarray]]:
    manifest, random = tropc.compile(path, output=folder / path.stem), np.random.default_rng(0)
    feeds = {port.name: random.random(port.shape).astype(port.dtype) for port in manifest.inputs}
    return partial(load(folder / path.stem), *feeds.values()), feeds


def ordinary_files(folder: Path) -> list[Path]:
    models = {"ResNet-18": networks.resnet18, "MobileNetV2": networks.mobilenet_v2}
    return [_exported(make(), _IMAGE, folder / f"{name}.onnx") for name, make in models.items()]


def seconds_beside_onnxruntime(path: Path, folder: Path, rounds: int) -> tuple[float, float]:
    call, feeds = _compiled_call(path, folder)
    if not tropc.verify(folder / path.stem, path).passed:
        raise AssertionError(f"the bundle of {path} is wrong")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    peer = partial(onnxruntime.InferenceSession(path, options).run, None, feeds)
    seconds = median_seconds({"tropc": python_loop(call), "peer": python_loop(peer)}, rounds)
    return seconds["tropc"], seconds["peer"]


def l2_seconds(folder: Path, rounds: int) -> dict[str, float]:
    layers = {
        "tropc.nn": TropicalConv2d(32, 32, 3, padding=1, bias=False, window="max", padding_mode="zeros"),
        "F.unfold": networks.UnfoldedConv(32, 32, 3, 1, 1),
    }
    paths = {name: _exported(layer, _L2_INPUT, folder / f"{name}.onnx") for name, layer in layers.items()}
    return median_seconds(
        {name: python_loop(_compiled_call(path, folder)[0]) for name, path in paths.items()}, rounds
    )


def tropical_resnet_compile(folder: Path) -> tuple[float, int]:
    """Seconds and peak bytes, in a process of its own."""
    path = _exported(networks.resnet18(networks.UnfoldedConv), _IMAGE, folder / "tropical.onnx")
    start = time.perf_counter()
    status = subprocess.check_output(
        [sys.executable, "-c", _COMPILE_AND_REPORT, path, folder / "tropical"], text=True
    )
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", status)
    return time.perf_counter() - start, int(kibibytes) * 1024


def models_section(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def row(path: Path) -> list[str]:
            ours, theirs = seconds_beside_onnxruntime(path, folder, ROUNDS)
            return [path.stem, microseconds(ours), microseconds(theirs), f"{ours / theirs:.2f}"]

        paths = [*ordinary_files(folder), *options.models]
        print_table(
            "Ordinary models, in microseconds", ["", "tropc", "onnxruntime", "Ratio"], map(row, paths)
        )
        rows = ([how, microseconds(seconds)] for how, seconds in l2_seconds(folder, ROUNDS).items())
        print_table("L2, lifted or not", ["Written with", "Microseconds"], rows)
        seconds, peak = tropical_resnet_compile(folder)
        print(f"\nResNet-18 with F.unfold layers compiles in {seconds:.0f} s and {peak / 1e9:.1f} GB")
