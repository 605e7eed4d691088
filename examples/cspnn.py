"""Attune a CSPNN to handwritten digits in one pass, draw its output plane, and compile it.

The images are scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak), or MNIST.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tropc
from tropc.nn import CSPNNClassifier
from tropc.nn.cspnn import draw
from tropc.runtime import load

CLASSES, SUBCLASSES = 10, 10


def read_digits(mnist: Path | None) -> list[np.ndarray]:
    """Training images, test images, training labels, test labels."""
    if mnist:
        arrays = np.load(mnist)
        return [arrays[name] for name in ("x_train", "x_test", "y_train", "y_test")]
    digits = load_digits()
    return train_test_split(digits.images, digits.target, random_state=0, stratify=digits.target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/cspnn"), help="for the results")
    parser.add_argument("--mnist", type=Path, help="an .npz file of x_train, y_train, x_test and y_test")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    train_images, images, train_labels, labels = read_digits(options.mnist)
    images = images.astype(np.float32)

    for semiring in ("linear", "max"):
        model = CSPNNClassifier(images.shape[1:], CLASSES, SUBCLASSES, semiring=semiring)
        model.fit(train_images, train_labels)
        picture, path, bundle = (options.folder / f"{semiring}{end}" for end in (".png", ".onnx", ""))
        draw(model, images[labels == 0][0], picture)

        tropc.export(model, torch.from_numpy(images[:1]), path, dynamic_batch=True)
        multiplies = tropc.compile(path, output=bundle).totals["multiply"]
        accuracy = np.mean(load(bundle)(images).argmax(1) == labels)
        print(f"{semiring}: {accuracy:.1%} right, with {multiplies:,} multiplies an image; see {picture}")


if __name__ == "__main__":
    main()
