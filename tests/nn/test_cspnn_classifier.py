import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import tropc
from tests.conftest import reference_file
from tropc import TropcError
from tropc.nn import CSPNNClassifier
from tropc.nn.cspnn import draw
from tropc.runtime import load

DIGITS = load_digits()


def compiled(model, images, folder):
    tropc.export(model, torch.from_numpy(images[:1]), folder / "net.onnx", dynamic_batch=True)
    tropc.compile(folder / "net.onnx", output=folder / "net")
    return load(folder / "net")


@pytest.mark.parametrize(("subclasses", "least"), [(10, 0.925), (100, 0.96)])
def test_compiled_classifiers_read_mnist(tmp_path, subclasses, least):
    data = np.load(reference_file("data/mnist.npz"))
    model = CSPNNClassifier(28, 10, subclasses).fit(data["x_train"], data["y_train"])
    images = data["x_test"].astype(np.float32)
    assert np.mean(compiled(model, images, tmp_path)(images).argmax(1) == data["y_test"]) >= least


@pytest.mark.parametrize(("semiring", "ordering"), [("linear", "rows"), ("min", "circular")])
def test_given_images_leave_points_empty_that_never_win(tmp_path, semiring, ordering):
    images, labels = DIGITS.images[:25].astype(np.float32), DIGITS.target[:25]
    model = CSPNNClassifier(8, 11, 4, semiring=semiring, ordering=ordering)
    model.fit(images, labels, templates="given")
    assert model.transform.occupied.sum() == 25
    assert model.predict(images).tolist() == labels.tolist()

    network, others = compiled(model, images, tmp_path), np.concatenate([images, -images, 0 * images])
    np.testing.assert_allclose(network(others), model(torch.from_numpy(others)).detach(), atol=1e-4)
    assert np.isneginf(network(others)[:, 10]).all()
    assert network.manifest.multiplication_free == (semiring != "linear")
    assert network.manifest.weight_bytes < 30 * 64 * 4 + 1024
    assert tropc.verify(tmp_path / "net", tmp_path / "net.onnx").passed


@pytest.mark.parametrize(("ordering", "axis"), [("columns", 1), ("rows", 0)])
def test_a_class_fills_a_column_or_a_row_of_the_picture(tmp_path, ordering, axis):
    model = CSPNNClassifier(8, 10, 3, ordering=ordering).fit(DIGITS.images, DIGITS.target)
    image = DIGITS.images[DIGITS.target == 6][0]
    scores = draw(model, image, tmp_path / "plane.png").axes[2].images[0].get_array()
    assert np.unravel_index(scores.argmax(), scores.shape)[axis] == 6
    assert (tmp_path / "plane.png").read_bytes().startswith(b"\x89PNG")


def test_fitting_again_starts_afresh_unless_it_is_refused():
    images = DIGITS.images[:3]
    model = CSPNNClassifier(8, 3, 2).fit(images, [0, 1, 2])
    with pytest.raises(TropcError, match="all zeros"):
        model.fit(images * 0, [2, 1, 0])
    with pytest.raises(TropcError, match="would lose them"):
        model.fit(images, [2, 1, 0], filter=lambda blocks: blocks.mean((-2, -1)) * 0)
    assert model.predict(images).tolist() == [0, 1, 2]
    assert model.fit(images, [1, 1, 0]).predict(images).tolist() == [1, 1, 0]
    assert model.transform.occupied.sum() == 3


@pytest.mark.parametrize("subclasses", [2, 3, 4])
def test_blank_images_and_scale_change_no_template(subclasses):
    images, labels = DIGITS.images[:9], [0, 1, 2] * 3
    want = CSPNNClassifier(8, 3, subclasses).fit(images, labels)
    spoiled = np.concatenate([0 * images[:2], images * 1e-200])
    got = CSPNNClassifier(8, 3, subclasses).fit(spoiled, [1, 1, *labels])
    torch.testing.assert_close(got.transform.basis(), want.transform.basis())


def test_a_loaded_layout_is_the_one_that_is_fitted():
    images, labels = DIGITS.images[:4], [0, 0, 1, 1]
    model = CSPNNClassifier(8, 2, 2, ordering="columns")
    model.load_state_dict(CSPNNClassifier(8, 2, 2, ordering="rows").state_dict())
    assert model.fit(images, labels).predict(images).tolist() == labels


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model, x: model.predict(x), "call fit first"),
        (lambda model, x: draw(model, x[0]), "attuned or fitted"),
        (lambda model, x: model.fit(x, [0, 1, 2]), "from 0 to 1"),
        (lambda model, x: model.fit(x, [0, 1]), "labels must be"),
        (lambda model, x: model.fit(x, ["a", "b", "a"]), "labels must be"),
        (lambda model, x: model.fit(x, [0, 0, 0], templates="given"), "raise subclasses"),
        (lambda model, x: model.fit(x, [0, 0, 0], seed=-1), "seed must be"),
        (lambda model, x: model.fit(x[:0], np.zeros(0, int)), "at least one image"),
    ],
)
def test_bad_arguments_are_refused(action, message):
    with pytest.raises(TropcError, match=message):
        action(CSPNNClassifier(8, 2, 2), DIGITS.images[:3])


@pytest.mark.parametrize("scale", [1e60, 1e-60])
def test_images_that_float32_cannot_hold_are_not_given_a_class(scale):
    model = CSPNNClassifier(8, 10).fit(DIGITS.images, DIGITS.target)
    with pytest.raises(TropcError, match="too large or too small"):
        model.predict(DIGITS.images[:3] * scale)
    with pytest.raises(TropcError, match="must be a tensor"):
        model(DIGITS.images[:3])
