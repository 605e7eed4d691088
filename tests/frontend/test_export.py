import logging
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import tropc
from tropc import TropcError
from tropc.ir.reference import run_graph
from tropc.nn import TropicalConv1d, TropicalConv2d, TropicalConv3d, TropicalLinear
from tropc.nn.functional import tropical_conv, tropical_matmul
from tropc.pipeline import load_graph


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "net.onnx"


def export(model, args, path, **options):
    tropc.export(model, args, path, **options)
    assert list(path.parent.iterdir()) == [path]
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path)


def assert_runs_alike(path, model, *args, tolerance=1e-5):
    session = onnxruntime.InferenceSession(path)
    feeds = {value.name: arg.numpy() for value, arg in zip(session.get_inputs(), args, strict=True)}
    expected = model.eval()(*args)
    expected = expected if isinstance(expected, tuple) else (expected,)
    for actual, wanted in zip(session.run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(actual, wanted.detach().numpy(), tolerance, tolerance, strict=True)


def shapes(values):
    return {v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}


def classifier():
    features = nn.Sequential(
        TropicalConv2d(1, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        TropicalConv2d(4, 6, 3, padding=1, padding_mode="reflect", window="max", channel="max"),
        nn.Conv2d(6, 6, 1, bias=False),
    )
    head = nn.Sequential(nn.Flatten(), nn.Dropout(), TropicalLinear(96, 100), nn.Linear(100, 10))
    return nn.Sequential(OrderedDict(features=features, head=head))


@pytest.mark.parametrize("dynamic_batch", [False, True])
def test_a_classifier_becomes_one_named_node_for_each_step(path, dynamic_batch):
    model = classifier()
    model(torch.randn(8, 1, 8, 8))  # Moves the batch norm's statistics.
    proto = export(model, (torch.randn(1, 1, 8, 8),), path, dynamic_batch=dynamic_batch)
    assert [(node.name, node.op_type) for node in proto.graph.node] == [
        ("features.0", "TropicalConv"),
        ("features.1", "BatchNormalization"),
        ("features.2", "Relu"),
        ("features.3", "MaxPool"),
        ("features.4/Pad", "Pad"),
        ("features.4", "TropicalConv"),
        ("features.5", "Conv"),
        ("head.0", "Reshape"),
        ("head.2", "TropicalMatMul"),
        ("head.2/Add", "Add"),
        ("head.3", "Gemm"),
    ]
    batch = "batch" if dynamic_batch else 1
    assert shapes(proto.graph.input) == {"input": [batch, 1, 8, 8]}
    assert shapes(proto.graph.output) == {"output": [batch, 10]}
    assert {entry.domain: entry.version for entry in proto.opset_import} == {"": 20, "ai.tropc": 1}
    for size in (1, 5) if dynamic_batch else (1,):
        assert_runs_alike(path, model, torch.randn(size, 1, 8, 8))
    for leak in (b".py", b"pkg.torch"):
        assert leak not in path.read_bytes()


@pytest.mark.parametrize(
    ("layer", "rank"), [(TropicalConv1d, 1), (TropicalConv2d, 2), (TropicalConv3d, 3)], ids=["1d", "2d", "3d"]
)
def test_every_padding_mode_and_reduction(path, layer, rank):
    model = nn.Sequential(
        layer(2, 4, 3, 2, 2, groups=2, window="min", channel="sum"),
        layer(4, 2, 2, padding="same", padding_mode="zeros", window="min", channel="min"),
        layer(2, 2, 2, padding=1, dilation=2, padding_mode="reflect", window="min", channel="max"),
        layer(2, 2, 3, padding=1, padding_mode="replicate", bias=False, window="max", channel="sum"),
        layer(2, 2, 4, padding="same", padding_mode="circular", window="max", channel="min"),
        layer(2, 2, 1, padding_mode="circular", window="max", channel="max"),
    )
    x = torch.randn(2, 2, *(7, 6, 5)[:rank])
    proto = export(model, x, path, dynamic_batch=True)
    nodes = [
        (n.op_type, {a.name: onnx.helper.get_attribute_value(a) for a in n.attribute})
        for n in proto.graph.node
    ]
    assert [values["mode"] for kind, values in nodes if kind != "TropicalConv"] == [
        b"reflect",
        b"edge",
        b"wrap",
    ]
    convs = [values for kind, values in nodes if kind == "TropicalConv"]
    assert [values.get("pad_value") for values in convs] == [None, 0, None, None, None, None]
    assert [any(values["pads"]) for values in convs] == [True, True, False, False, False, False]
    assert_runs_alike(path, model, x)


class Operands(nn.Module):
    def forward(self, X, weight):
        return tropical_matmul(X, weight.mT, "min"), tropical_conv(X[0], weight, window="max"), X


def test_run_time_operands_and_several_outputs(path):
    x = torch.randn(2, 3, 4)
    proto = export(Operands(), (x, x), path)
    assert list(shapes(proto.graph.input)) == ["X", "weight"]
    assert shapes(proto.graph.output) == {"output_0": [2, 3, 3], "output_1": [2, 1], "output_2": [2, 3, 4]}
    assert_runs_alike(path, Operands(), x, torch.randn(2, 3, 4))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = TropicalLinear(3, 3)

    def forward(self, *parts):
        return self.shared(parts[0]).relu(), self.shared(parts[1])


def test_chosen_names_and_a_batch_shared_by_inputs(path):
    model, x = Pair(), torch.randn(1, 3)
    names = {"input_names": ["relu", "shared.bias"], "output_names": ["a", "b"]}
    proto = export(model, (x, x), path, dynamic_batch=True, **names)
    assert shapes(proto.graph.input) == {"relu": ["batch", 3], "shared.bias": ["batch", 3]}
    assert shapes(proto.graph.output) == {"a": ["batch", 3], "b": ["batch", 3]}
    assert [node.name for node in proto.graph.node if node.domain] == ["shared", "shared_1"]
    assert_runs_alike(path, model, torch.randn(4, 3), torch.randn(4, 3))


class Delicate(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(3, 3))

    def forward(self, x):
        return x + 1e-9, x * 1.000001, tropical_matmul(x, tropical_matmul(self.table, self.table))


def test_values_are_not_optimised_away(path):
    model, x = Delicate(), torch.tensor([0.0, 1.0, 2.0])
    proto = export(model, x, path)
    assert [node.op_type for node in proto.graph.node] == ["Add", "Mul", "TropicalMatMul", "TropicalMatMul"]
    assert_runs_alike(path, model, x, tolerance=0)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class FixedBatch(nn.Module):
    def forward(self, x):
        return x.view(6)


def test_modes_are_restored_after_success_and_failure(path):
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(3).eval())
    tropc.export(model, torch.randn(2, 3), path)
    with pytest.raises(TropcError):
        tropc.export(model, torch.randn(2, 4), path)
    assert [module.training for module in model.modules()] == [True, True, False]
    assert logging.getLogger().isEnabledFor(logging.ERROR)


X = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("model", "args", "options", "message"),
    [
        (Branching(), X, {}, "cannot export Branching: .*data-dependent"),
        (FixedBatch(), X, {"dynamic_batch": True}, "cannot export FixedBatch"),
        (TropicalLinear(4, 2), X, {}, "expected 4 input features"),
        (torch.relu, X, {}, "must be a torch.nn.Module"),
        (nn.ReLU(), X.numpy(), {}, "one or more tensors"),
        (nn.ReLU(), (X, X), {}, "does not fit ReLU.forward"),
        (Pair(), (X, X[:1]), {"dynamic_batch": True}, "one batch size"),
        (nn.ReLU(), X, {"input_names": "x"}, "list of names"),
        (nn.ReLU(), X, {"input_names": ["a", "b"]}, "input_names has 2"),
        (nn.ReLU(), X, {"output_names": ["a", "b"]}, "output_names has 2"),
        (nn.ReLU(), X, {"output_names": ["input"]}, "distinct"),
    ],
)
def test_a_refusal_leaves_the_previous_file(path, model, args, options, message):
    path.write_bytes(b"previous")
    with pytest.raises(TropcError, match=message):
        tropc.export(model, args, path, **options)
    assert path.read_bytes() == b"previous"


def test_a_missing_folder_is_refused(path):
    with pytest.raises(TropcError, match=r"cannot write .*missing"):
        tropc.export(nn.ReLU(), X, path.parent / "missing" / "net.onnx")


def test_export_prints_nothing(path):
    """In a fresh process, because the exporter says some things only once."""
    script = """if True:
        import sys, torch, tropc, tropc.nn
        tropc.export(tropc.nn.TropicalConv1d(1, 1, 2), torch.zeros(1, 1, 4), sys.argv[1], dynamic_batch=True)
    """
    finished = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True)
    assert (finished.stdout, finished.stderr) == (b"", b"")


def test_global_pooling_of_a_channels_last_image_keeps_its_symbolic_batch(path):
    """The exporter restores the strides with a Gather over the whole flattened batch."""

    class Pooled(nn.Module):
        def forward(self, x):
            return nn.functional.adaptive_avg_pool2d(x.permute(0, 3, 1, 2).relu(), 1).flatten(1)

    x = torch.randn(2, 4, 5, 3)
    tropc.export(Pooled(), (x,), path, dynamic_batch=True)
    graph = load_graph(path)
    assert graph.inputs[0].batched
    np.testing.assert_allclose(run_graph(graph, [x[1:].numpy()])[0], Pooled()(x)[1:], rtol=1e-5)
