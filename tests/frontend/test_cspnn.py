"""The CSPNN operator: its portable function, bare nodes, and export."""

import numpy as np
import onnx
import pytest
import torch

import tropc
from tests import formulas
from tests.frontend.comparison import imported, run_onnxruntime
from tests.models import normal
from tests.random_transforms import SEMIRINGS, input_size, random_radices, random_weights, transform_model
from tropc.frontend.importer import import_graph
from tropc.frontend.operators import attach_functions
from tropc.inspection import inspect_model
from tropc.ir.reference import run_graph
from tropc.nn import CSPNN, TropicalConv2d
from tropc.runtime import load


@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_the_import_and_the_portable_function_follow_the_formula(semiring, planes):
    random = np.random.default_rng(1)
    for _ in range(4):
        weights = random_weights(random, *random_radices(random), planes)
        x, model = normal(3, *input_size(weights)), transform_model(weights, semiring, batch=3)
        x[1].flat[-1] = np.nan
        want = formulas.cspnn(x, weights, semiring)
        assert np.isnan(want[1]).all()
        (staged,) = run_graph(import_graph(model, {"x": x.shape}), [x])
        (portable,) = run_onnxruntime(attach_functions(model), {"x": x})
        np.testing.assert_allclose(staged, want, atol=1e-5)
        np.testing.assert_allclose(portable, want, atol=1e-5)


def test_the_portable_function_takes_an_empty_batch():
    weights = random_weights(np.random.default_rng(0), [(2, 3), (3, 2)], [(2, 2), (2, 1)], planes=True)
    (y,) = run_onnxruntime(attach_functions(transform_model(weights, batch="N")), {"x": normal(0, 6, 6)})
    assert y.shape == (0, 4, 2)


def test_the_semiring_is_linear_by_default():
    x, w = normal(1, 2, 3), normal(1, 1, 1, 1, 1, 1, 2, 3, 4, 5)
    np.testing.assert_allclose(
        *imported("y = ai.tropc.CSPNN (x, w)", {"x": x}, w=w), formulas.cspnn(x, [w]), 1e-4
    )


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("(x)", r"inputs X, W0, W1, \.\.\."),
        ('(x, a, "", b)', r"inputs X, W0, W1, \.\.\."),
        ('<semiring="sum"> (x, a, b)', "semiring must be one of linear, max, min"),
        ("(x, x)", r"must be \[qy, qx"),
        ("(x, b, a)", r"without planes, .* must be \[1, 1, 2, 2, 1, 1, 2, 2, 2, 2\]"),
        ("(a, a, b)", r"the weights take \[N, 4, 4\]"),
    ],
)
def test_a_malformed_node_is_refused(node, message):
    a, b = random_weights(np.random.default_rng(0), [(2, 2)] * 2, [(2, 2)] * 2, planes=False)
    with pytest.raises(tropc.TropcError, match=message):
        imported(f"y = ai.tropc.CSPNN {node}", {"x": normal(1, 4, 4)}, a=a, b=b)


def test_an_exported_network_runs_in_onnxruntime_and_compiles(tmp_path):
    model = torch.nn.Sequential(TropicalConv2d(1, 3, 3), CSPNN((16, 24), (12, 16), semiring="min"))
    x, path = normal(2, 1, 18, 26), tmp_path / "net.onnx"
    want = model(torch.from_numpy(x)).detach().numpy()
    tropc.export(model, torch.from_numpy(x[:1]), path, dynamic_batch=True)
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_array_equal(*run_onnxruntime(onnx.load(path), {"input": x}), want)

    assert tropc.compile(path, output=tmp_path / "net").multiplication_free
    np.testing.assert_allclose(load(tmp_path / "net")(x), want, atol=1e-5)
    assert tropc.verify(tmp_path / "net", path).passed
    (layer,) = (layer for layer in inspect_model(path)["layers"] if layer["op"] == "CSPNN")
    assert (layer["name"], layer["reductions"], layer["shape"]) == ("1", "min", [3, 12, 16])


@pytest.mark.parametrize(
    ("semiring", "counts"), [("linear", (73_728, 0, 98_304)), ("max", (98_304, 73_728, 0))]
)
def test_inspect_counts_the_stages(save, semiring, counts):
    weights = random_weights(np.random.default_rng(0), [(2, 2)] * 6, [(2, 2)] * 6, planes=False)
    totals = inspect_model(save(transform_model(weights, semiring)))["totals"]
    assert (totals["add"], totals["compare"], totals["multiply"]) == counts
