"""Train a network with no multiplication on handwritten digits, compile it, and run it here and on ARM.

Then do the same with a network that has ordinary layers too, whose multiplies the compiler takes out.

The images are scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

import argparse
import math
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import tropc
from tropc.cli import output
from tropc.inspection import audit_bundle
from tropc.nn import TropicalConv2d
from tropc.runtime import load

EPOCHS = 40
ROUND_SECONDS = 0.02
Classifier = Callable[[np.ndarray], np.ndarray]


def split_digits() -> list[np.ndarray]:
    """Training images, test images, training labels, test labels. Images are [N, 1, 8, 8], from 0 to 1."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    return train_test_split(images, digits.target, test_size=0.25, random_state=0, stratify=digits.target)


def tropical_network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        TropicalConv2d(1, 16, 3, padding=1, window="min", channel="sum"),
        TropicalConv2d(16, 32, 3, stride=2, padding=1, window="max", channel="sum"),
        TropicalConv2d(32, 10, 4, window="min", channel="sum"),
        nn.Flatten(),
    )


def mixed_network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        TropicalConv2d(1, 24, 3, padding=1, window="min", channel="sum"),
        nn.BatchNorm2d(24),
        nn.ReLU(),
        nn.AvgPool2d(3, stride=2, padding=1),
        nn.Flatten(),
        nn.Linear(24 * 4 * 4, 10),
    )


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.04)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in track(range(EPOCHS), "Training", transient=True):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return model.eval()


def onnxruntime_classifier(path: Path) -> Classifier:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda images: session.run(None, {"input": images})[0]


def microseconds(classify: Classifier, images: np.ndarray) -> str:
    timer = timeit.Timer(lambda: classify(images))
    calls = math.ceil(ROUND_SECONDS / min(timer.repeat(2, 1)))
    return f"{min(timer.repeat(5, calls)) / calls / len(images) * 1e6:,.1f} µs"


def compile_without_multiplies(
    model: nn.Module, digits: list[np.ndarray], folder: Path, console: Console
) -> None:
    samples, images, _, labels = digits
    path, bundle = folder / "mixed.onnx", folder / "mul-free"
    tropc.export(model, (torch.from_numpy(images[:1]),), path, dynamic_batch=True)
    manifest = tropc.compile(path, output=bundle, precision="int8", calibrate=samples[:256], mul_free=True)
    output.show(manifest.as_json() | {"bundle": bundle}, output.compiled, json=False)
    for name, scores in (
        ("PyTorch", model(torch.from_numpy(images)).detach().numpy()),
        ("tropc", load(bundle)(images)),
    ):
        console.print(f"{name} reads {np.sum(scores.argmax(1) == labels)} of {len(labels)} held-out digits")
    console.print(f"The whole model has {audit_bundle(bundle)['multiplies']} multiply instructions")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/demo"), help="for the results")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    console = Console(highlight=False)
    torch.set_num_threads(1)

    train_images, images, train_labels, labels = digits = split_digits()
    training = torch.from_numpy(train_images), torch.from_numpy(train_labels)
    console.rule(f"Train on {len(train_labels):,} digits, and export")
    model = train(tropical_network(), *training)
    path = folder / "digits.onnx"
    tropc.export(model, (torch.from_numpy(images[:1]),), path, dynamic_batch=True)
    console.print(f"Wrote {path}", markup=False)

    classifiers: dict[str, Classifier] = {
        "PyTorch": lambda batch: model(torch.from_numpy(batch)).detach().numpy(),
        "onnxruntime": onnxruntime_classifier(path),
    }
    timed = set(classifiers)
    for target in ("native", "arm"):
        console.rule(f"Compile for {target}")
        manifest = tropc.compile(path, target=target, output=folder / target)
        output.show(manifest.as_json() | {"bundle": folder / target}, output.compiled, json=False)
        network = load(folder / target)
        classifiers[name := f"tropc {target} ({network.device})"] = network
        if network.device == "local":
            timed.add(name)

    console.rule(f"Run {len(labels)} held-out digits, on one thread")
    table = Table("", "accuracy", "one image", "per image of a batch", box=None)
    for name, classify in classifiers.items():
        accuracy = np.mean(classify(images).argmax(1) == labels)
        times = [
            microseconds(classify, batch) if name in timed else "not timed" for batch in (images[:1], images)
        ]
        table.add_row(name, f"{accuracy:.1%}", *times)
    console.print(table)

    console.rule("Audit the machine code")
    for target in ("native", "arm"):
        report = audit_bundle(folder / target)
        read = sum(kernel["instructions"] for kernel in report["kernels"])
        console.print(f"{target}: {report['multiplies']} multiplies or divides in {read:,} instructions")

    console.rule("Add a batch norm, an average and a dense layer: --precision int8 --mul-free")
    compile_without_multiplies(train(mixed_network(), *training), digits, folder, console)


if __name__ == "__main__":
    main()
