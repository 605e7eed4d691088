"""Compiled transforms beside their peers, and beside the time that it takes to read their weights."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch

import tropc
from tools.benchmark.compiled import CLoop
from tools.benchmark.cspnn import staged_peers
from tools.benchmark.cspnn.reading import reading_loop
from tools.benchmark.peers.calls import Call
from tools.benchmark.peers.onnx_runtime import session_call
from tools.benchmark.timing import ROUNDS, Loop, median_seconds, microseconds, python_loop
from tools.markdown import print_table
from tropc.nn import CSPNN
from tropc.runtime import load

PYTHON, C, READ, READ_C = "tropc", "tropc from C", "reading", "reading from C"
DENSE, STAGED, INDUCTOR = "onnxruntime, dense", "onnxruntime, staged", "torch.compile, staged"
_IRREGULAR_COUNT = 24

Peer = Callable[[CSPNN, np.ndarray, Path], Call]


def processor_seconds(loops: Mapping[str, Loop]) -> dict[str, float]:
    """Everything here runs on one thread, so this is the elapsed time less that of other programs."""
    return median_seconds(loops, ROUNDS, time.process_time)


@dataclass(frozen=True)
class Result:
    weight_bytes: int
    seconds: dict[str, float]

    def ratio(self, name: str, other: str) -> float:
        return self.seconds[name] / self.seconds[other]


def _dense_call(layer: CSPNN, x: np.ndarray, _: Path) -> Call:
    matrix = layer.basis().detach().flatten(2).flatten(0, 1).T.numpy()
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> dense (float[{len(x)},{len(matrix)}] x) => (y) '
        "{ y = MatMul (x, w) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(matrix, "w"))
    return session_call(model, (x.reshape(len(x), -1),))


PEERS: dict[str, Peer] = {
    DENSE: _dense_call,
    STAGED: staged_peers.onnxruntime_call,
    INDUCTOR: lambda layer, x, _: staged_peers.torch_compile_call(layer, x),
}


def measure(layer: CSPNN, peers: Mapping[str, Peer] = {}, batch: int = 1) -> Result:
    print(f"measuring CSPNN({layer.extra_repr()})", file=sys.stderr)
    x = np.random.default_rng(0).standard_normal((batch, *layer.in_size), np.float32)
    want = layer(torch.from_numpy(x)).detach().numpy()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tropc.export(layer, torch.from_numpy(x), folder / "net.onnx")
        size = tropc.compile(folder / "net.onnx", output=folder / "net").weight_bytes
        calls = {PYTHON: partial(load(folder / "net"), x)} | {
            n: p(layer, x, folder) for n, p in peers.items()
        }
        from_c, read = CLoop([x], want.shape, folder / "net"), reading_loop(size)
    for name, call in calls.items():
        np.testing.assert_allclose(call().reshape(want.shape), want, rtol=1e-4, atol=1e-4, err_msg=name)
    loops = {name: python_loop(call) for name, call in calls.items()}
    loops |= {C: from_c, READ: python_loop(partial(read, 1)), READ_C: read}
    return Result(size, processor_seconds(loops))


def without_planes() -> None:
    result = measure(CSPNN(64, 64), PEERS)
    rows = (
        [name, microseconds(result.seconds[name]), f"{result.ratio(name, PYTHON):,.1f}"]
        for name in (PYTHON, *PEERS)
    )
    print_table("64x64 to 64x64, without planes", ["", "Microseconds", "Times tropc"], rows)


class _Picking(torch.nn.Module):
    def __init__(self, layer: CSPNN) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, images: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
        return self.layer(images, points)


def _picking_call(layer: CSPNN, x: np.ndarray, count: int) -> Call:
    points = np.random.default_rng(0).choice(layer.capacity, count, replace=False)
    arguments = torch.from_numpy(x), torch.from_numpy(points)
    with tempfile.TemporaryDirectory() as folder:
        tropc.export(_Picking(layer), arguments, f"{folder}/net.onnx")
        tropc.compile(f"{folder}/net.onnx", output=f"{folder}/net")
        call = partial(load(f"{folder}/net"), x, points)
    np.testing.assert_allclose(call(), layer(*arguments).detach(), rtol=1e-4, atol=1e-4)
    return call


def with_planes() -> None:
    def row(in_size: int, out_size: int, batch: int) -> list[str]:
        layer = CSPNN(in_size, out_size, planes=True)
        result = measure(layer, {DENSE: _dense_call}, batch)
        picking = _picking_call(layer, np.ones((batch, in_size, in_size), np.float32), 10)
        picked = processor_seconds({PYTHON: python_loop(picking)})[PYTHON]
        name = f"{in_size}x{in_size} to {out_size}x{out_size}" + f", batch {batch}" * (batch > 1)
        times = (microseconds(result.seconds[each]) for each in (PYTHON, DENSE))
        return [name, *times, f"{result.ratio(PYTHON, DENSE):.2f}", microseconds(picked)]

    cases = [(28, 10, 1), (28, 32, 1), (28, 32, 32), (31, 31, 1), (64, 64, 1)]
    header = ["", PYTHON, DENSE, "Ratio", "10 points, given at run time"]
    print_table("With full planes, in microseconds", header, (row(*case) for case in cases))


def _name(layer: CSPNN) -> str:
    return " to ".join(dict.fromkeys("{}x{}".format(*size) for size in (layer.in_size, layer.out_size)))


def _irregular_layers(seed: int) -> Iterator[CSPNN]:
    random = np.random.default_rng(seed)
    for _ in range(_IRREGULAR_COUNT):
        in_size, out_size = random.integers(24, 257, (2, 2)).tolist()
        semiring = random.choice(["linear", "max", "min"]).item()
        yield CSPNN(in_size, in_size if random.random() < 0.5 else out_size, semiring=semiring)


def sizes(seed: int) -> None:
    def row(name: str, result: Result) -> list[str]:
        times = (microseconds(result.seconds[each]) for each in (PYTHON, READ))
        ratios = (f"{result.ratio(*pair):.2f}" for pair in ((PYTHON, READ), (C, READ_C)))
        return [name, f"{result.weight_bytes / 1e6:.2f}", *times, *ratios]

    def named_row(size: int | tuple[int, int], semiring: str = "linear", batch: int = 1) -> list[str]:
        layer = CSPNN(size, size, semiring=semiring)
        name = _name(layer) + f", {semiring}" * (semiring != "linear") + f", batch {batch}" * (batch > 1)
        return row(name, measure(layer, batch=batch))

    header = ["", "MB of weights", "Microseconds", "Reading them", "Ratio", "Ratio, from C"]
    cases: list[tuple] = [(n,) for n in (16, 28, 32, 61, 64, 100, 128, (120, 160), 256, 512)]
    cases += [(64, "max"), (512, "max"), (128, "linear", 8)]
    print_table("Without planes, beside reading the weights", header, (named_row(*case) for case in cases))

    results = [(f"{_name(layer)}, {layer.semiring}", measure(layer)) for layer in _irregular_layers(seed)]
    results.sort(key=lambda pair: -pair[1].ratio(PYTHON, READ))
    median = statistics.median(result.ratio(PYTHON, READ) for _, result in results)
    title = f"The slowest of {len(results)} random sizes, seed {seed}: median ratio {median:.2f}"
    print_table(title, header, (row(*pair) for pair in results[:3]))
