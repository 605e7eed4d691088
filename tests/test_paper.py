"""The paper's networks, and the commands that use its data. Nothing here leaves the machine."""

import hashlib
import io
import json
import sys
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from rich.progress import Progress

import tropc
from tests.conftest import require
from tests.models import parse
from tools import accuracy, showcase
from tools.paper import __main__ as command
from tools.paper import data, figure
from tools.paper.data import CIFAR, MNIST, Source
from tools.paper.noise import NOISES
from tropc import TropcError
from tropc.nn.models import IMAGES, NETWORKS, paper_network

PIXELS = np.random.default_rng(0).integers(256, size=(10, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(10, dtype=np.uint8)


def cifar_archive():
    records, packed = np.column_stack([LABELS, PIXELS.reshape(10, -1)]).tobytes(), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name in (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = len(records)
            archive.addfile(member, io.BytesIO(records))
    return packed.getvalue()


@pytest.fixture(autouse=True)
def published(tmp_path, monkeypatch):
    """Small files stand in for the public ones."""
    folder = tmp_path / "published"
    folder.mkdir()
    digits = PIXELS[:, 0, :28, :28]
    np.savez(folder / "mnist.npz", x_train=digits, y_train=LABELS, x_test=digits[:4], y_test=LABELS[:4])
    (folder / "cifar-10-binary.tar.gz").write_bytes(cifar_archive())
    for name, path in zip((CIFAR, MNIST), sorted(folder.iterdir()), strict=True):
        monkeypatch.setitem(
            data.SOURCES, name, Source(path.as_uri(), hashlib.sha256(path.read_bytes()).hexdigest())
        )
    return folder


@pytest.mark.parametrize("images", IMAGES)
@pytest.mark.parametrize("name", NETWORKS)
def test_the_networks_have_the_papers_feature_maps(name, images):
    model, x = paper_network(name, images), torch.rand(2, *IMAGES[images])
    assert [model[:depth](x).shape[1:] for depth in (1, 2, 4)] == [(4, 15, 15), (4, 7, 7), (10,)]


def test_an_unknown_network_is_refused():
    with pytest.raises(TropcError, match="MinP-S\\+Conv"):
        paper_network("LeNet")


def test_an_empty_folder_is_filled_once(published, tmp_path):
    for _ in range(2):
        training, test = data.load(MNIST, tmp_path / "data", Progress())
        assert (training.images.shape, test.labels.tolist()) == ((10, 1, 28, 28), [0, 1, 2, 3])
        (published / "mnist.npz").unlink(missing_ok=True)


@pytest.mark.parametrize(("content", "message"), [(b"other", "wrong checksum"), (None, "cannot download")])
def test_a_failed_download_leaves_nothing(content, message, published, tmp_path):
    (published / "mnist.npz").write_bytes(content) if content else (published / "mnist.npz").unlink()
    with pytest.raises(TropcError, match=message):
        data.load(MNIST, tmp_path / "data", Progress())
    assert not list((tmp_path / "data").iterdir())


def test_a_damaged_file_is_named(published):
    (published / "cifar-10-binary.tar.gz").write_bytes(cifar_archive()[:999])
    with pytest.raises(TropcError, match="does not hold CIFAR-10"):
        data.load(CIFAR, published, Progress())


def test_pictures_and_the_archive_give_the_same_data(published, tmp_path):
    for part in ("train", "test"):
        for name, image in zip(["airplane", *"bcdefghij"], PIXELS, strict=True):
            (folder := tmp_path / "data/cifar" / part / name).mkdir(parents=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(folder / "0.png")
    for folder in (tmp_path / "data", published):
        _, test = data.load(CIFAR, folder, Progress())
        np.testing.assert_allclose(test.images, PIXELS / 255, rtol=1e-6)
        np.testing.assert_array_equal(test.labels, LABELS)


def test_the_noises_have_the_papers_strengths():
    images = np.zeros((200, 3, 32, 32), np.float32)
    faint, strong, block, pixels = (add(images, np.random.default_rng(0)) for add in NOISES.values())
    assert (faint.std(), strong.std()) == pytest.approx((0.01, 0.1), rel=0.01)
    assert set(np.count_nonzero(pixels.any(1), (1, 2))) == {51}
    assert set(np.count_nonzero(block.any(1), (1, 2))) == {49}
    assert set(np.count_nonzero(block.any((1, 2)), 1)) == {7}


def test_min_windows_darken_the_photograph_and_max_windows_lighten_it():
    photograph = PIXELS[0].transpose(1, 2, 0)
    darker, lighter = (figure.feature_maps(photograph, window) / 3 for window in ("min", "max"))
    assert darker.max() < photograph.mean() / 255 < lighter.min()


def test_the_command_prints_both_tables(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "NETWORKS", NETWORKS[3:])
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    options = ["-o", str(tmp_path), "--only", CIFAR, "--seeds", "1", "--epochs", "60"]
    monkeypatch.setattr(sys, "argv", ["paper", str(tmp_path / "data"), *options])
    command.main()
    # The stand-in's test images are its training images.
    assert json.loads((tmp_path / "results.json").read_text())[CIFAR] == {"MinP-S+Conv": [100]}
    assert capsys.readouterr().out.count("| MinP-S+Conv |") == 2
    assert Image.open(tmp_path / "figure-3.jpg").width > 1000


def test_the_accuracy_command_tries_each_precision_and_finds_no_multiply(save, tmp_path, monkeypatch, capsys):
    require(accuracy.DISASSEMBLER)
    centred = (PIXELS[:, 0, :28, :28].reshape(10, -1).T / np.float32(255) - 0.5) / 64
    text = "m (float[1,784] x) => (float[1,10] y) { y = MatMul (x, w) }"
    model = save(parse(text, w=centred), "templates.onnx")
    monkeypatch.setattr(sys, "argv", ["accuracy", MNIST, "data", str(model)])
    monkeypatch.chdir(tmp_path)
    accuracy.main()
    assert "| templates | 100.00 | +0.00 | +0.00 | +0.00 | 1 of 1 | 0 |" in capsys.readouterr().out
    assert accuracy.llvm_multiplies(tmp_path / "build/accuracy/templates/libtemplates.so")


def test_the_showcase_exports_ordinary_weights_of_two_terms(tmp_path, monkeypatch):
    tested = []
    monkeypatch.setitem(showcase.RECIPES, MNIST, ((2, 2, 2), 1))
    monkeypatch.setattr(showcase, "BATCH", 1)
    monkeypatch.setattr(showcase, "print_accuracies", lambda paths, *_: tested.extend(paths))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(sys, "argv", ["showcase", MNIST, "data"])
    monkeypatch.chdir(tmp_path)
    showcase.main()
    layers = tropc.compile(*tested, mul_free=True).layers
    assert [layer["terms"] for layer in layers if layer["op"] in ("Conv", "Gemm")] == [2] * 4
