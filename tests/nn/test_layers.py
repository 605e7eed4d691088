import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from tests import formulas
from tropc import TropcError
from tropc.nn import TropicalConv1d, TropicalConv2d, TropicalConv3d, TropicalLinear


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("tropical", "ordinary", "size"),
    [
        (TropicalConv1d, nn.Conv1d, (9,)),
        (TropicalConv2d, nn.Conv2d, (9, 8)),
        (TropicalConv3d, nn.Conv3d, (9, 8, 7)),
    ],
)
@pytest.mark.parametrize(
    "arguments", [(4, 6, 3, 2, 1, 2, 2, False), (4, 2, 3, 1, "same", 2), (4, 2, 2, 3, "valid")]
)
def test_conv_has_the_shapes_of_its_ordinary_counterpart(tropical, ordinary, size, arguments):
    layer, counterpart = tropical(*arguments), ordinary(*arguments)
    layer.load_state_dict(counterpart.state_dict())
    x = torch.randn(2, 4, *size)
    assert layer(x).shape == counterpart(x).shape
    assert layer(x[:0]).shape == counterpart(x[:0]).shape
    torch.testing.assert_close(layer(x[1]), layer(x)[1])


def test_same_padding_puts_the_odd_element_last():
    layer = TropicalConv2d(2, 3, (2, 4), padding="same", padding_mode="zeros", window="max", channel="min")
    nn.init.normal_(layer.bias)
    x = torch.randn(1, 2, 5, 5)
    operands = [tensor.detach().numpy() for tensor in (x, layer.weight, layer.bias)]
    expected = formulas.tropical_conv(*operands, window="max", channel="min", pads=[0, 1, 1, 2], pad_value=0)
    np.testing.assert_array_equal(layer(x).detach().numpy(), expected)


@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
def test_linear_matches_the_formula(leading, reduce):
    layer = TropicalLinear(5, 4, reduce=reduce)
    layer.load_state_dict(nn.Linear(5, 4).state_dict())
    x = torch.randn(*leading, 5)
    weight, bias = (parameter.detach().numpy() for parameter in layer.parameters())
    expected = formulas.tropical_matmul(x.numpy(), weight.T, reduce) + bias
    np.testing.assert_array_equal(layer(x).detach().numpy(), expected, strict=True)


def test_device_and_dtype():
    layer = TropicalConv2d(2, 3, 3, device="meta", dtype=torch.float64)
    y = layer(torch.empty(1, 2, 5, 5, device="meta", dtype=torch.float64))
    assert (y.device.type, y.dtype, layer.bias.dtype) == ("meta", torch.float64, torch.float64)


def test_autocast_activations_are_accepted():
    model = nn.Sequential(nn.Linear(3, 4), TropicalLinear(4, 2))
    with torch.autocast("cpu"):
        assert model(torch.randn(5, 3)).dtype == torch.float32


def test_a_purely_tropical_network_learns():
    """Tell a horizontal bar from a vertical one."""
    labels = torch.arange(64) % 2
    images = torch.rand(64, 1, 6, 6) / 2
    for image, vertical in zip(images, labels, strict=True):
        (image.mT if vertical else image)[0, torch.randint(6, ())] += 1
    model = nn.Sequential(TropicalConv2d(1, 8, 3, padding=1), nn.Flatten(), TropicalLinear(8 * 36, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(4 * model(images), labels).backward()
        optimizer.step()
    assert (model(images).argmax(1) == labels).float().mean() > 0.9


def test_repr_shows_what_differs_from_the_defaults():
    assert repr(TropicalConv1d(2, 4, 3, padding="same", groups=2, bias=False, window="max")) == (
        "TropicalConv1d(2, 4, kernel_size=(3,), padding='same', groups=2, window='max', channel='sum', "
        "bias=False)"
    )


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: TropicalConv2d(2, 2, 3, window="sum"), "window must be one of 'min', 'max'"),
        (lambda: TropicalConv2d(2, 2, 3, channel="mean"), "channel must be"),
        (lambda: TropicalConv2d(2, 2, 3, padding_mode="edge"), "padding_mode must be"),
        (lambda: TropicalConv2d(2, 2, 3, padding="full"), "padding must be"),
        (lambda: TropicalConv2d(2, 2, 3, padding=-1), "padding must be"),
        (lambda: TropicalConv2d(2, 2, 3, padding="same", stride=2), "needs stride 1"),
        (lambda: TropicalConv2d(2, 2, (3, 3, 3)), "kernel_size must be"),
        (lambda: TropicalConv2d(2, 2, 3, stride=1.5), "stride must be"),
        (lambda: TropicalConv2d(3, 2, 3, groups=2), "must divide in_channels=3"),
        (lambda: TropicalConv2d(2, 2, 3, dtype=torch.int8), "floating-point"),
        (lambda: TropicalConv2d(4, 2, 3)(torch.zeros(1, 1, 5, 5)), "expected 4 input channels"),
        (lambda: TropicalLinear(0, 2), "in_features must be"),
        (lambda: TropicalLinear(2, 2, reduce="sum"), "reduce must be"),
        (lambda: TropicalLinear(4, 2)(torch.zeros(3, 1)), "expected 4 input features"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(TropcError, match=message):
        attempt()


@pytest.mark.parametrize("statement", ["import tropc.nn", "tropc.export(None, (), 'never.onnx')"])
def test_without_pytorch_the_error_names_the_extra(statement):
    script = f"""if True:
        import sys, tropc
        sys.modules["torch"] = None
        try:
            {statement}
        except tropc.TropcError as error:
            print(error)
    """
    assert ".[torch]" in subprocess.check_output([sys.executable, "-c", script], text=True)
