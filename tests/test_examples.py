"""The main job from end to end, and the model that the README uses."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np

import tropc
from examples.digits import split_digits
from tests.conftest import reference_file
from tropc.runtime import load

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_demo_trains_compiles_and_agrees_everywhere(tmp_path):
    printed = subprocess.check_output([sys.executable, EXAMPLES / "digits.py", tmp_path], text=True)
    accuracies = [float(percent) for percent in re.findall(r" (\d+\.\d)% ", printed)]
    assert len(accuracies) == 4
    assert max(accuracies) - min(accuracies) < 0.3
    assert min(accuracies) > 93
    assert printed.count(": 0 multiplies") == 2
    in_pytorch, compiled = map(int, re.findall(r"reads (\d+) of 450", printed))
    assert compiled >= max(420, in_pytorch - 4)
    assert printed.endswith("The whole model has 0 multiply instructions\n")


def test_the_committed_model_reads_digits(tmp_path):
    """The file also stands for everything exported in version 1 of `ai.tropc`: do not regenerate it."""
    _, images, _, labels = split_digits()
    assert tropc.compile(EXAMPLES / "digits.onnx", output=tmp_path).multiplication_free
    assert np.mean(load(tmp_path)(images).argmax(1) == labels) > 0.95
    assert tropc.verify(tmp_path, EXAMPLES / "digits.onnx").passed


def test_the_readmes_model_reads_mnist(tmp_path):
    with np.load(reference_file("data/mnist.npz")) as mnist:
        images, labels = mnist["x_test"][:, None].astype(np.float32) / 255, mnist["y_test"]
    tropc.compile(EXAMPLES / "mnist.onnx", output=tmp_path)
    assert np.mean(load(tmp_path)(images).argmax(1) == labels) > 0.965
    assert tropc.verify(tmp_path, EXAMPLES / "mnist.onnx").passed


def test_the_cspnn_example_fits_draws_and_compiles(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cspnn.py", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "cspnn.py"), run_name="__main__")
    printed = capsys.readouterr().out
    linear, tropical = re.findall(r"(\d+\.\d)% right, with ([\d,]+) multiplies", printed)
    assert float(linear[0]) > 96 and float(tropical[0]) > 85
    assert (linear[1], tropical[1]) == ("6,400", "0")
    assert (tmp_path / "linear.png").exists()
