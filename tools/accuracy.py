"""The test accuracy of classifiers under --mul-free at each precision, with the libraries checked by LLVM."""

import argparse
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress

import tropc
from tools.markdown import print_table
from tools.paper import data
from tools.paper.data import Split
from tropc.runtime import load

PRECISIONS = ("fp32", "int16", "int8")  # x86 has no fp16
CALIBRATION_SAMPLES = 512
DISASSEMBLER = "llvm-objdump-19"
_MULTIPLY = re.compile(r"mul|div|madd|msub|mneg|ml[as]|dot|pdp|^v?dpp|sqrt")


def llvm_multiplies(library: Path) -> list[str]:
    """A second opinion beside tropc's audit."""
    listing = subprocess.check_output([DISASSEMBLER, "-d", "--no-show-raw-insn", library], text=True)
    mnemonics = re.findall(r"^ +[0-9a-f]+:\s+(\S+)", listing, re.MULTILINE)
    if not mnemonics:
        raise RuntimeError(f"llvm-objdump read no instructions in {library}")
    return list(filter(_MULTIPLY.search, mnemonics))


def _row(path: Path, training: Split, test: Split, folder: Path) -> list[str]:
    def accuracy(bundle: Path) -> float:
        network = load(bundle)
        images = test.images.reshape(-1, *network.inputs[0].shape)
        return 100 * float(np.mean([network(image).argmax() for image in images] == test.labels))

    plain = tropc.compile(path, output=folder / path.stem)
    samples = training.images[:CALIBRATION_SAMPLES].reshape(-1, *plain.inputs[0].shape)
    cells, multiplies = [f"{(baseline := accuracy(folder / path.stem)):.2f}"], 0
    for precision in PRECISIONS:
        options: dict[str, Any] = {"precision": precision, "mul_free": True}
        options |= {} if precision == "fp32" else {"calibrate": samples}
        bundles = {target: folder / f"{path.stem}-{precision}-{target}" for target in ("x86", "arm")}
        for target, bundle in bundles.items():
            manifest = tropc.compile(path, target, output=bundle, **options)
            multiplies += len(llvm_multiplies(bundle / manifest.library))
        chosen = [layer["precision"] for layer in manifest.layers if "precision" in layer]
        local = next(bundle for bundle in bundles.values() if load(bundle).device == "local")
        cells.append(f"{accuracy(local) - baseline:+.2f}")
    return [path.stem, *cells, f"{chosen.count('int8')} of {len(chosen)}", str(multiplies)]


def print_accuracies(paths: Sequence[Path], training: Split, test: Split, folder: Path) -> None:
    header = ["", "Accuracy", *PRECISIONS, "Layers in int8", "Multiplies"]
    title = "Test accuracy in percent, and its change under --mul-free"
    print_table(title, header, (_row(path, training, test, folder) for path in paths))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.accuracy", description=__doc__)
    parser.add_argument("dataset", choices=data.SOURCES)
    parser.add_argument("data", type=Path, help="holds the data set, or receives it")
    parser.add_argument("models", nargs="+", type=Path, help="ONNX files that take pixels from 0 to 1")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/accuracy"), help="for the bundles")
    options = parser.parse_args()
    with Progress(transient=True) as progress:
        training, test = data.load(options.dataset, options.data, progress)
    print_accuracies(options.models, training, test, options.output)


if __name__ == "__main__":
    main()
