"""Compile time and memory against the number of layers."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tools.markdown import print_table

DEPTHS = (500, 2000)
_CHANNELS, _SIDE = 8, 8

Layer = Callable[[str, str, str], list[onnx.NodeProto]]


def _tropical(x: str, w: str, y: str) -> list[onnx.NodeProto]:
    settings = {"window": "max", "channel": "min", "pads": [1] * 4}
    return [helper.make_node("TropicalConv", [x, w], [y], domain="ai.tropc", **settings)]  # type: ignore[arg-type]


def _residual(x: str, w: str, y: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Conv", [x, w], [f"{y} conv"], pads=[1] * 4),
        helper.make_node("Add", [x, f"{y} conv"], [f"{y} sum"]),
        helper.make_node("Tanh", [f"{y} sum"], [y]),
    ]


def _elementwise(x: str, w: str, y: str) -> list[onnx.NodeProto]:
    return [helper.make_node("Neg", [x], [f"{y} minus"]), helper.make_node("Max", [x, f"{y} minus"], [y])]


STACKS: dict[str, tuple[Layer, dict[str, Any]]] = {
    "tropical": (_tropical, {}),
    "residual": (_residual, {}),
    "elementwise": (_elementwise, {}),
    "tropical, int16": (
        _tropical,
        {"precision": "int16", "calibrate": np.eye(_SIDE, dtype="f")[None, None].repeat(_CHANNELS, 1)},
    ),
}


def stack(layer: Layer, depth: int) -> onnx.ModelProto:
    random = np.random.default_rng(0)
    nodes = [node for n in range(depth) for node in layer(f"x{n}", f"w{n}", f"x{n + 1}")]
    weights = [
        numpy_helper.from_array(random.normal(0, 0.1, (_CHANNELS, _CHANNELS, 3, 3)).astype("f"), f"w{n}")
        for n in range(depth)
    ]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", _CHANNELS, _SIDE, _SIDE])
        for name in ("x0", f"x{depth}")
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.tropc", 1)]
    return helper.make_model(helper.make_graph(nodes, "stack", [x], [y], weights), opset_imports=opsets)


def _compile(name: str, depth: int) -> str:
    import tropc.backends.codegen  # TVM's loading is not part of the growth

    layer, options = STACKS[name]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(stack(layer, depth), path := Path(folder, "stack.onnx"))
        start = time.perf_counter()
        tropc.compile(path, output=Path(folder, "stack"), **options)
        seconds = time.perf_counter() - start
    kilobytes = max(
        resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    return f"{seconds:.1f} s, {kilobytes // 1024} MB"


def print_growth() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [[name, *(pool.apply(_compile, (name, depth)) for depth in DEPTHS)] for name in STACKS]
    print_table("Compile time and peak memory by depth", ["Layers", *map(str, DEPTHS)], rows)
