"""Train a mostly tropical network, compile it with no multiply instruction, and test the libraries."""

import argparse
import math
from pathlib import Path

import torch
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import tropc
from tools.accuracy import print_accuracies
from tools.paper.data import CIFAR, MNIST, Split, load
from tropc.nn import TropicalConv2d, power_of_two_weights

BATCH = 64
# Channels of the first layer and of each block, and epochs.
RECIPES = {MNIST: ((16, 32, 64), 12), CIFAR: ((32, 64, 96), 10)}


def network(image: tuple[int, ...], widths: tuple[int, ...]) -> nn.Sequential:
    """Tropical layers do all the work across space after the first. 1x1 layers mix their channels."""

    def ordinary(inputs: int, outputs: int, size: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, size, padding=size // 2), nn.BatchNorm2d(outputs), nn.ReLU()]

    def tropical(inputs: int, outputs: int, channel: str) -> list[nn.Module]:
        layer = TropicalConv2d(inputs, outputs, 3, padding=1, bias=False, window="max", channel=channel)
        return [layer, nn.BatchNorm2d(outputs)]

    (channels, height, width), (first, second, third) = image, widths
    return nn.Sequential(
        *ordinary(channels, first, 3),
        nn.MaxPool2d(2),
        *tropical(first, second, "sum"),
        *ordinary(second, second, 1),
        nn.MaxPool2d(2),
        *tropical(second, third, "sum"),
        *ordinary(third, third, 1),
        *tropical(third, third, "sum"),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(third * (height // 4) * (width // 4), 10),
    )


def _shifted(images: Tensor, flips: bool) -> Tensor:
    height, width = images.shape[2:]
    top, left = torch.randint(5, (2,)).tolist()
    moved = nn.functional.pad(images, (2, 2, 2, 2), "replicate")[..., top : top + height, left : left + width]
    return moved.where(torch.rand(len(images), 1, 1, 1) < 0.5, moved.flip(3)) if flips else moved.contiguous()


def train(model: nn.Module, data: Split, epochs: int, rate: float, flips: bool, progress: Progress) -> None:
    images, labels = torch.from_numpy(data.images), torch.from_numpy(data.labels)
    added = {layer.weight for layer in model.modules() if isinstance(layer, TropicalConv2d)}
    # An added weight must move by a share of the activations, which are near 1, to change a winner.
    groups = [[p for p in model.parameters() if (p in added) == wanted] for wanted in (False, True)]
    optimizer = torch.optim.Adam([{"params": group} for group in groups])
    steps = epochs * math.ceil(len(labels) / BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [rate, 10 * rate], steps, pct_start=0.15)
    task = progress.add_task("Training", total=steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            logits = model(_shifted(images[batch], flips))
            nn.functional.cross_entropy(logits, labels[batch], label_smoothing=0.05).backward()
            optimizer.step()
            schedule.step()
            progress.advance(task)


def with_norms_folded(model: nn.Sequential) -> nn.Sequential:
    """Folding a batch norm into weights that are already powers of two would spoil them."""
    layers: list[nn.Module] = []
    for layer in model.eval():
        if isinstance(layer, nn.BatchNorm2d) and isinstance(layers[-1], nn.Conv2d):
            layers[-1] = fuse_conv_bn_eval(layers[-1], layer)
        else:
            layers.append(layer)
    return nn.Sequential(*layers).eval()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.showcase", description=__doc__)
    parser.add_argument("dataset", choices=RECIPES)
    parser.add_argument("data", type=Path, help="holds the data set, or receives it")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/showcase"))
    parser.add_argument("--epochs", type=int)
    options = parser.parse_args()
    (widths, epochs), flips = RECIPES[options.dataset], options.dataset == CIFAR
    torch.manual_seed(0)
    torch.set_num_threads(1)

    with Progress(transient=True) as progress:
        training, test = load(options.dataset, options.data, progress)
        model = network(training.images.shape[1:], widths)
        train(model, training, options.epochs or epochs, 3e-3, flips, progress)
        model = with_norms_folded(model)
        with power_of_two_weights(model, terms=2):
            train(model, training, 1, 5e-5, flips, progress)

    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / f"{options.dataset.lower()}.onnx"
    tropc.export(model, (torch.from_numpy(test.images[:1]),), path, dynamic_batch=True)
    print_accuracies([path], training, test, options.output)


if __name__ == "__main__":
    main()
