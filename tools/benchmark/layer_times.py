"""Whether the times that `tropc profile` gives a network's layers add up to the whole model's."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import tropc
from tools.benchmark.timing import microseconds
from tools.markdown import print_table

# Layers of L2's size: 32 to 32 channels of 32x32, through 3x3 windows.
_NETWORK = """<ir_version: 10, opset_import: ["": 20, "ai.tropc": 1]>
net (float[1,32,32,32] x) => (float y) {
    a = ai.tropc.TropicalConv <window="max", channel="sum", pads=[1,1,1,1]> (x, w)
    b = ai.tropc.TropicalConv <window="min", channel="max", pads=[1,1,1,1]> (a, w)
    c = Conv <pads=[1,1,1,1]> (b, w)
    d = Relu (c)
    e = ai.tropc.TropicalConv <window="max", channel="max", pads=[1,1,1,1]> (d, w)
    y = MaxPool <kernel_shape=[2,2], strides=[2,2]> (e)
}"""


def _row(model: Path, precision: str) -> list[str]:
    bundle, samples = model.with_name(precision), np.random.default_rng(0).random((4, 32, 32, 32), np.float32)
    tropc.compile(
        model, output=bundle, precision=precision, calibrate=None if precision == "fp32" else samples
    )
    (profile,) = tropc.profile(bundle, instructions=False)["bundles"]
    whole, parts = profile["time"]["median_seconds"], sum(layer["seconds"] for layer in profile["layers"])
    return [precision, microseconds(whole), microseconds(parts), f"{parts / whole:.1%}"]


def layer_times_section(_: argparse.Namespace) -> None:
    model = onnx.parser.parse_model(_NETWORK)
    weights = np.random.default_rng(0).standard_normal((32, 32, 3, 3), np.float32) / 8
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "net.onnx"))
        rows = [_row(path, precision) for precision in ("fp32", "int16", "int8")]
    print_table("Times of a five-layer network", ["", "Whole, µs", "Sum of layers, µs", "Ratio"], rows)
