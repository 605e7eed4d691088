"""Models that people ship, compiled and compared with onnxruntime."""

import numpy as np
import pytest
import torch

import tropc
from tests.conftest import REFERENCE, reference_file
from tests.models import parse
from tools import networks
from tropc.runtime import load

TARGETS = ["native", "arm"]
EXPORTED = sorted(path.stem for path in REFERENCE.glob("models/exported/*.onnx")) or ["absent"]


def check(path, folder, target, inputs):
    """`verify` on one sample, as the emulator is slow."""
    manifest = tropc.compile(path, target, output=folder / "bundle")
    np.save(folder / "inputs.npy", inputs(manifest.inputs[0].shape))
    result = tropc.verify(folder / "bundle", path, inputs=folder / "inputs.npy")
    assert result.passed, result
    return manifest


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["mnist-8", "micro_kws_m_fp32", "ultraface-rfb-320"])
def test_deployed_models(tmp_path, name, target):
    check(reference_file(f"models/deployed/{name}.onnx"), tmp_path, target, np.random.default_rng(0).random)


def test_a_model_with_foreign_operators_is_refused_with_all_of_them():
    with pytest.raises(tropc.TropcError, match=r"(?s)DecodeImage.*EncodeImage"):
        tropc.compile(reference_file("models/deployed/superres_prepost_op18.onnx"))


def test_mnist_8_keeps_its_accuracy(tmp_path):
    tropc.compile(reference_file("models/deployed/mnist-8.onnx"), output=tmp_path)
    network, data = load(tmp_path), np.load(reference_file("data/mnist.npz"))
    guesses = [
        network(image).argmax() for image in data["x_test"].reshape(-1, 1, 1, 28, 28) / np.float32(255)
    ]
    assert np.count_nonzero(guesses == data["y_test"]) == 9890


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", EXPORTED)
def test_exported_tropical_models_are_lifted_and_match_pytorch(tmp_path, name, target):
    stored = np.load(reference_file(f"models/exported/{name}.npz"))
    manifest = tropc.compile(reference_file(f"models/exported/{name}.onnx"), target, output=tmp_path)
    ops = {layer["op"] for layer in manifest.layers}
    assert ops & {"TropicalConv", "TropicalMatMul"}
    assert not ops & {"ReduceMax", "ReduceMin", "Max", "Min"}
    np.testing.assert_allclose(load(tmp_path)(stored["x"]), stored["y"], rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("network", [networks.resnet18, networks.mobilenet_v2])
def test_image_networks(tmp_path, network, target):
    size = 224 if target == "native" else 64
    tropc.export(network(), (torch.zeros(1, 3, size, size),), tmp_path / "net.onnx")
    manifest = check(tmp_path / "net.onnx", tmp_path, target, np.random.default_rng(0).standard_normal)
    assert "BatchNormalization" not in {layer["op"] for layer in manifest.layers}


@pytest.mark.parametrize("target", TARGETS)
def test_a_byte_image_in_and_a_class_out(build, save, target):
    model = parse(
        """m (uint8[N,5,7,3] image) => (int64[N] label, bool[N,3] bright) {
            f = Cast <to=1> (image)
            means = ReduceMean <keepdims=0> (f, axes)
            label = ArgMax <axis=1, keepdims=0> (means)
            bright = Greater (means, middle)
        }""",
        axes=np.int64([1, 2]),
        middle=np.float32(127.5),
    )
    bundle, image = build(model, target), np.random.default_rng(0).integers(0, 256, (9, 5, 7, 3), np.uint8)
    label, bright = load(bundle)(image)
    np.testing.assert_array_equal(label, image.mean((1, 2)).argmax(1), strict=True)
    np.testing.assert_array_equal(bright, image.mean((1, 2)) > 127.5, strict=True)
    assert tropc.verify(bundle, save(model)).passed
    with pytest.raises(tropc.TropcError, match="the model takes uint8"):
        load(bundle)(image.astype(np.float32))
