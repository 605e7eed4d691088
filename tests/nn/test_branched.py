import numpy as np
import onnx
import pytest
import torch
from torch import nn

import tropc
from tests.nn.reference import assert_same_gradients, autograd_conv, sample
from tropc.nn import (
    CompoundConv1d,
    CompoundConv2d,
    CompoundConv3d,
    ParallelConv1d,
    ParallelConv2d,
    ParallelConv3d,
)
from tropc.runtime import load

FACTORS = ["learned", "tied", (1, 1), (0.5, -1)]


@pytest.mark.parametrize("factors", FACTORS)
@pytest.mark.parametrize(
    ("kind", "rank"),
    [
        (CompoundConv1d, 1),
        (CompoundConv2d, 2),
        (CompoundConv3d, 3),
        (ParallelConv1d, 1),
        (ParallelConv2d, 2),
        (ParallelConv3d, 3),
    ],
)
def test_values_and_gradients_are_those_of_the_two_branches(kind, rank, factors):
    rng = np.random.default_rng(rank)
    layer = kind(4, 6, 3, stride=2, padding=1, groups=2, factors=factors)
    layer.load_state_dict({name: sample(rng, value.shape) for name, value in layer.state_dict().items()})
    x, named = sample(rng, (2, 4, *[5] * rank)), dict(layer.named_parameters())
    if isinstance(factors, str):
        alpha, beta = named["alpha"], named["beta"] if factors == "learned" else 1 - named["alpha"]
    else:
        alpha, beta = (torch.full((6, 2), float(factor)) for factor in factors)
    weights = [named["weight"]] * 2 if "Compound" in kind.__name__ else [named["weight1"], named["weight2"]]
    settings = {"stride": [2] * rank, "padding": [1] * rank, "dilation": [1] * rank, "groups": 2}
    expected = sum(
        autograd_conv(
            x, w, layer.bias / 2, window=window, channel="sum", scale=s, padding_mode="ignore", **settings
        )
        for w, window, s in zip(weights, ("max", "min"), (alpha, beta), strict=True)
    )
    assert torch.equal(layer(x[1]), expected[1])
    assert_same_gradients(layer(x), expected, (x, *named.values()))


@pytest.mark.parametrize(("first", "second", "free"), [("learned", "tied", False), ((1, 1), (1, -1), True)])
def test_export_and_compile(first, second, free, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(
        CompoundConv2d(2, 3, 3, padding=1, factors=first), ParallelConv2d(3, 2, 2, factors=second)
    )
    for layer in model:
        nn.init.normal_(layer.bias)
    x, path = torch.randn(1, 2, 6, 6), tmp_path / "net.onnx"
    tropc.export(model, (x,), path)
    onnx.checker.check_model(path, full_check=True)
    assert tropc.compile(path, output=tmp_path / "net").multiplication_free == free
    assert tropc.verify(tmp_path / "net", path).passed
    np.testing.assert_allclose(load(tmp_path / "net")(x.numpy()), model(x).detach(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("factors", ["constant", 1, (1,), (1, "2"), (1, float("nan"))])
def test_bad_factors_are_refused(factors):
    with pytest.raises(tropc.TropcError, match="factors must be"):
        CompoundConv2d(1, 1, 3, factors=factors)
