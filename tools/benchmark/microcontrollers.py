"""Cortex-M bundles under qemu-system-arm: executed instructions, and the paper's network's footprint."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tropc
from tools import firmware
from tools.markdown import print_table
from tropc.frontend.operators import DOMAIN
from tropc.runtime import load
from tropc.runtime.manifest import Manifest

CORES = ("cortex-m0", "cortex-m3", "cortex-m4", "cortex-m7", "cortex-m55")
MNIST = Path(__file__).parents[2] / "examples" / "mnist.onnx"
_CHANNELS = 16
_SHAPE = (1, _CHANNELS, 12, 12)
_TROPICAL: dict[str, Any] = {"op_type": "TropicalConv", "domain": DOMAIN, "window": "max", "channel": "max"}
_ORDINARY: dict[str, Any] = {"op_type": "Conv"}
# The node, the precision, and whether it is free of multiplies.
_LAYERS = {
    "Tropical, int8": (_TROPICAL, "int8", False),
    "Tropical, int16": (_TROPICAL, "int16", False),
    "Tropical, fp32": (_TROPICAL, "fp32", False),
    "Tropical depthwise, int8": (_TROPICAL | {"group": _CHANNELS}, "int8", False),
    "Ordinary, int8": (_ORDINARY, "int8", False),
    "Ordinary, int8, two terms of `--mul-free`": (_ORDINARY, "int8", True),
    "Ordinary, fp32": (_ORDINARY, "fp32", False),
}
_CALIBRATION_IMAGES, _IMAGES_PER_RUN = 512, 1000


def _compile(model: Path, core: str, folder: Path, **options: Any) -> Manifest:
    return tropc.compile(model, "cortex-m", cpu=core, name="net", output=folder / "net", **options)


def _chain(node: dict[str, Any], weights: np.ndarray, length: int) -> onnx.ModelProto:
    nodes = [
        helper.make_node(inputs=[f"x{n}", "w"], outputs=[f"x{n + 1}"], pads=[1] * 4, **node)
        for n in range(length)
    ]
    first, last = (
        [helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, _SHAPE)] for n in (0, length)
    )
    graph = helper.make_graph(nodes, "chain", first, last, [numpy_helper.from_array(weights, "w")])
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid(DOMAIN, 1)]
    )


def _per_pair(core: str, node: dict[str, Any], precision: str, mul_free: bool, folder: Path) -> float:
    """What a second layer adds, which leaves out the conversions of the model's input and output."""
    random, executed = np.random.default_rng(0), []
    weights = random.standard_normal((_CHANNELS, _CHANNELS // node.get("group", 1), 3, 3), np.float32)
    x = random.standard_normal(_SHAPE, np.float32)
    for length in (1, 2):
        onnx.save(_chain(node, weights, length), folder / "chain.onnx")
        samples = None if precision == "fp32" else x
        manifest = _compile(
            folder / "chain.onnx", core, folder, precision=precision, mul_free=mul_free, calibrate=samples
        )
        assert all(layer.get("precision", "fp32") == precision for layer in manifest.layers)
        executed.append(firmware.run(folder / "net", core, [x]).instructions)
    return (executed[1] - executed[0]) / (x.size * weights[0].size)


def _print_mnist(data: Path, folder: Path) -> None:
    with np.load(data) as arrays:
        parts, labels = (arrays["x_train"][:_CALIBRATION_IMAGES], arrays["x_test"]), arrays["y_test"]
    samples, images = ((part[:, None] / 255).astype(np.float32) for part in parts)
    columns = []
    for core in CORES:
        manifest = _compile(MNIST, core, folder, precision="int8", mul_free=True, calibrate=samples)
        sizes, run = manifest.footprint or {}, firmware.run(folder / "net", core, [images[:1]])
        column = [*(sizes[f"{key}_bytes"] for key in ("flash", "code", "ram", "stack")), run.stack_bytes]
        columns.append([f"{figure:,}" for figure in (*column, round(run.instructions, -3))])
        if core == "cortex-m4":
            batches = np.split(images, len(images) // _IMAGES_PER_RUN)
            scores = np.concatenate(
                [firmware.run(folder / "net", core, [each]).outputs[0] for each in batches]
            )
    names = ("Flash", "Of which code", "RAM", "Of which stack, at most", "Stack used", "Instructions")
    print_table("MNIST, int8, --mul-free", ["", *CORES], zip(names, *columns, strict=True))
    tropc.compile(MNIST, output=folder / "fp32")
    for name, result in (("cortex-m4", scores), ("fp32 here", np.asarray(load(folder / "fp32")(images)))):
        print(f"Test accuracy, {name}: {np.mean(result.argmax(1) == labels):.2%}")


def microcontrollers_section(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = (
            [name, *(f"{_per_pair(core, *layer, Path(folder)):.3g}" for core in CORES)]
            for name, layer in _LAYERS.items()
        )
        print_table("Executed instructions per pair", ["", *CORES], rows)
        if options.mnist:
            _print_mnist(options.mnist, Path(folder))
