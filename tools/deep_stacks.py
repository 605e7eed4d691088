"""Train twelve tropical layers on small digits, from the default weights and from `calibrate_`."""

import statistics
from collections.abc import Sequence

import torch
from torch import nn

from examples.digits import split_digits
from tools.markdown import print_table
from tropc.nn import TropicalConv2d
from tropc.nn.init import calibrate_

DEPTH, WIDTH, STEPS, BATCH, RATE = 12, 8, 80, 64, 0.005
STACKS = {
    "max/max": [("max", "max")],
    "min/sum, max/sum": [("min", "sum"), ("max", "sum")],
    "min/max, max/min": [("min", "max"), ("max", "min")],
}


def held_out_accuracy(kinds: Sequence[tuple[str, str]], seed: int, *, calibrated: bool) -> float:
    torch.manual_seed(seed)
    images, held_images, labels, held_labels = map(torch.from_numpy, split_digits())
    model = nn.Sequential()
    for depth in range(DEPTH):
        window, channel = kinds[depth % len(kinds)]
        model.append(
            TropicalConv2d(WIDTH if depth else 1, WIDTH, 3, padding=1, window=window, channel=channel)
        )
    model.append(nn.Flatten()).append(nn.Linear(WIDTH * images[0].numel(), 10))
    parameters = calibrate_(model, images[: 4 * BATCH], lr=RATE) if calibrated else model.parameters()
    optimizer = torch.optim.Adam(parameters, RATE)
    for batch in torch.randint(len(images), (STEPS, BATCH)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return (model(held_images).argmax(1) == held_labels).float().mean().item()


def main() -> None:
    def cell(name: str, calibrated: bool) -> str:
        seeds = [held_out_accuracy(STACKS[name], seed, calibrated=calibrated) for seed in range(3)]
        return f"{statistics.mean(seeds):.1%}"

    torch.set_num_threads(1)
    rows = ([name, cell(name, False), cell(name, True)] for name in STACKS)
    print_table("Held-out accuracy, mean of three seeds", ["Layers", "Default", "`calibrate_`"], rows)


if __name__ == "__main__":
    main()
