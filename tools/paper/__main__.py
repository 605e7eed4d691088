"""Train the paper's four networks, compile them, print Tables 1 and 2 from the bundles, and draw Figure 3."""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

import tropc
from tools.markdown import print_table
from tools.paper import data, figure
from tools.paper.data import CIFAR, MNIST, Split
from tools.paper.noise import NOISES
from tools.paper.training import EPOCHS, train
from tropc.nn.models import NETWORKS, paper_network
from tropc.runtime import load

# In the order of NETWORKS: accuracy in percent, and then its change on CIFAR-10, in points.
PUBLISHED = {
    MNIST: (92.18, 96.38, 95.2, 95.85),
    CIFAR: (39.34, 46.53, 52.77, 55.73),
    "Noise 1": (-0.61, -0.21, -0.87, -0.50),
    "Noise 2": (-10.17, -27.79, -23.27, -28.17),
    "Noise 3": (-15.02, -8.30, -10.10, -9.74),
    "Noise 4": (-10.07, -10.23, -8.19, -6.80),
}

Results = dict[str, dict[str, list[float]]]  # by column, by network, for each seed


def measure(model: torch.nn.Module, name: str, test: Split, bundle: Path, seed: int) -> dict[str, float]:
    """The network's cells in both tables."""
    path = bundle.with_suffix(".onnx")
    tropc.export(model, (torch.from_numpy(test.images[:1]),), path, dynamic_batch=True)
    tropc.compile(path, output=bundle, name="net")
    network, rng = load(bundle), np.random.default_rng(seed)

    def accuracy(images: np.ndarray) -> float:
        return 100 * float(np.mean(network(images).argmax(1) == test.labels))

    clean, noises = accuracy(test.images), NOISES if name == CIFAR else {}
    return {name: clean} | {noise: accuracy(add(test.images, rng)) - clean for noise, add in noises.items()}


def run(options: argparse.Namespace, progress: Progress) -> Results:
    sets = {name: data.load(name, options.data, progress) for name in options.only}
    epochs = {name: options.epochs or EPOCHS[name] for name in sets}
    bar = progress.add_task("", total=sum(epochs.values()) * len(NETWORKS) * options.seeds)
    results: Results = defaultdict(lambda: defaultdict(list))
    for name, (training, test) in sets.items():
        if options.validate:
            training, test = training.hold_out()
        for network in NETWORKS:
            for seed in range(options.seeds):
                progress.update(bar, description=f"{name}, {network}, seed {seed}")
                torch.manual_seed(seed)
                model = paper_network(network, name)
                for _ in train(model, training, epochs[name], mirror=name == CIFAR):
                    progress.advance(bar)
                bundle = options.output / f"{name}_{network}_{seed}".lower()
                for column, value in measure(model, name, test, bundle, seed).items():
                    results[column][network].append(value)
    return results


def print_results(title: str, results: Results, columns: Sequence[str]) -> None:
    def cells(column: str, row: int) -> list[str]:
        values = results[column][NETWORKS[row]]
        spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
        return [f"{statistics.mean(values):.2f}{spread}", f"{PUBLISHED[column][row]:.2f}"]

    if columns := [column for column in columns if column in results]:
        header = ["", *(heading for column in columns for heading in (column, "Paper"))]
        rows = (
            [network, *(cell for column in columns for cell in cells(column, row))]
            for row, network in enumerate(NETWORKS)
        )
        print_table(title, header, rows)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.paper", description=__doc__)
    parser.add_argument("data", type=Path, help="holds the data sets; a missing one is downloaded into it")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/paper"), help="for all the results")
    parser.add_argument("--only", nargs="+", choices=EPOCHS, default=list(EPOCHS))
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--epochs", type=positive, help="in place of the chosen numbers, for a quick look")
    parser.add_argument("--validate", action="store_true", help="score a held-out tenth of the training set")
    options = parser.parse_args()
    # The layers are too small to gain from more, and results then do not depend on the number of cores.
    torch.set_num_threads(1)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        figure.draw(options.output / "figure-3.jpg")
        with Progress(
            *Progress.get_default_columns(), TimeElapsedColumn(), console=Console(stderr=True)
        ) as progress:
            results = run(options, progress)
        (options.output / "results.json").write_text(json.dumps(results, indent=2))
    except (tropc.TropcError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    split = "validation" if options.validate else "test"
    print_results(f"Table 1: {split} accuracy, in percent", results, list(EPOCHS))
    print_results(f"Table 2: change in {CIFAR} {split} accuracy, in points", results, list(NOISES))
    print(f"\nFigure 3, the models and their bundles are in {options.output}")


if __name__ == "__main__":
    main()
