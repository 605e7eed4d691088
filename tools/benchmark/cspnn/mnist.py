"""The compiled classifier on MNIST (LeCun, Cortes and Burges)."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import tropc
from tools.benchmark.cspnn.speed import processor_seconds
from tools.benchmark.timing import microseconds, python_loop
from tools.markdown import print_table
from tropc.nn import CSPNN, CSPNNClassifier
from tropc.runtime import load

_SIZE, _CLASSES = 28, 10


def accuracy(path: Path) -> None:
    """`path` is an .npz file of `x_train`, `y_train`, `x_test` and `y_test`."""
    data = dict(np.load(path))
    images = data["x_test"].astype(np.float32)

    def row(semiring: str, subclasses: int) -> list[str]:
        model, start = CSPNNClassifier(_SIZE, _CLASSES, subclasses, semiring=semiring), time.process_time()
        model.fit(data["x_train"], data["y_train"])
        fitting = time.process_time() - start
        with tempfile.TemporaryDirectory() as folder:
            tropc.export(model, torch.from_numpy(images[:1]), f"{folder}/net.onnx", dynamic_batch=True)
            multiplies = tropc.compile(f"{folder}/net.onnx", output=f"{folder}/net").totals["multiply"]
            network = load(f"{folder}/net")
        right = np.mean(network(images).argmax(1) == data["y_test"])
        (seconds,) = processor_seconds({"": python_loop(partial(network, images[:1]))}).values()
        name = f"{semiring}, {_CLASSES * subclasses:,} points"
        return [name, f"{right:.2%}", f"{fitting:.0f}", microseconds(seconds), f"{multiplies:,}"]

    header = ["", "Accuracy", "Seconds to fit", "Microseconds per image", "Multiplies"]
    print_table("MNIST", header, (row(s, n) for s in ("linear", "max") for n in (10, 100)))
    attuning = python_loop(lambda: CSPNN(_SIZE, (100, 10), planes=True).attune(data["x_train"][:1000]))
    (seconds,) = processor_seconds({"": attuning}).values()
    print(f"\nBuilding a layer and attuning it to 1,000 images takes {seconds:.3f} s")
