import copy
import math

import pytest
import torch

from tools.deep_stacks import STACKS, held_out_accuracy
from tropc import TropcError
from tropc.nn import CompoundConv1d, ParallelConv1d, TropicalConv1d, TropicalLinear
from tropc.nn.init import calibrate_


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", STACKS)
def test_twelve_layers_learn_digits(name):
    assert held_out_accuracy(STACKS[name], seed=0, calibrated=True) > 0.92


@pytest.mark.parametrize(
    ("make", "shape", "others"),
    [
        (lambda: TropicalConv1d(3, 4, 3), (50, 3, 9), (0, 2)),
        (lambda: TropicalConv1d(3, 4, 3), (3, 90), (1,)),
        (lambda: CompoundConv1d(3, 4, 3), (50, 3, 9), (0, 2)),
        (lambda: ParallelConv1d(3, 4, 3, factors=(1, 1)), (50, 3, 9), (0, 2)),
        (lambda: TropicalLinear(9, 4), (50, 3, 9), (0, 1)),
    ],
)
def test_outputs_are_centred_and_steps_follow_the_input(make, shape, others):
    layer, x = make(), 100 * torch.randn(shape) + 300
    groups = calibrate_(layer, x, lr=0.01)
    assert layer(x).mean(others).abs().max() < 0.01
    assert groups[0]["lr"] == pytest.approx(1, rel=0.2)
    assert sum(len(group["params"]) for group in groups) == len(list(layer.parameters()))


def test_frozen_layers_keep_their_values():
    frozen = torch.nn.Sequential(torch.nn.Conv1d(1, 2, 3), TropicalConv1d(2, 2, 3)).requires_grad_(False)
    model, before = torch.nn.Sequential(frozen, TropicalLinear(5, 2)), copy.deepcopy(frozen.state_dict())
    calibrate_(model, torch.randn(4, 1, 9), lr=0.01)
    torch.testing.assert_close(frozen.state_dict(), before, rtol=0, atol=0)
    assert model[1].bias.all()


def test_masks_stay():
    layer = TropicalConv1d(1, 2, 3)
    layer.weight.data[0, 0, 2] = math.inf
    calibrate_(layer, torch.randn(4, 1, 9), lr=0.01)
    assert layer.weight.isinf().nonzero().tolist() == [[0, 0, 2]]


@pytest.mark.parametrize(("scale", "message"), [(0, "does not vary"), (1e20, "too large to train")])
def test_refusals_leave_no_hook_behind(scale, message):
    layer = TropicalConv1d(1, 2, 3)
    with pytest.raises(TropcError, match=message):
        calibrate_(layer, scale * torch.randn(4, 1, 9), lr=0.01)
    assert layer(torch.zeros(1, 1, 3)).isfinite().all()
