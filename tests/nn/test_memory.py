"""A training step never holds the tensor of all sums, whichever axis makes it large."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tropc.nn.functional import tropical_conv, tropical_matmul

SUMS = 1 << 26  # In every case below.


def peak_bytes(work):
    """The most that PyTorch's allocator held during `work`, inside custom operators too."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def test_the_meter_sees_a_temporary():
    assert peak_bytes(lambda: torch.empty(SUMS).shape) >= 4 * SUMS


@pytest.mark.parametrize(
    ("operation", "left", "right", "settings"),
    [
        (tropical_conv, (4, 32, 35, 35), (32, 32, 4, 4), {"channel": "sum"}),
        (tropical_conv, (1, 32, 67, 67), (32, 32, 4, 4), {"channel": "max"}),
        (tropical_conv, (1, 256, 32, 32), (256, 256, 1, 1), {"channel": "sum"}),
        (tropical_conv, (1, 256, 32, 32), (256, 256, 1, 1), {"channel": "min"}),
        (tropical_conv, (1, 1, 287, 287), (1, 1, 32, 32), {}),
        (tropical_conv, (1, 64, 63, 63), (64, 1, 32, 32), {"groups": 64}),
        (tropical_matmul, (256, 512), (512, 512), {}),
        (tropical_matmul, (512, 256), (512, 256, 1), {}),
    ],
)
def test_a_step_holds_less_than_a_byte_for_every_two_sums(operation, left, right, settings):
    operands = [torch.rand(shape, requires_grad=True) for shape in (left, right)]
    assert peak_bytes(lambda: operation(*operands, **settings).sum().backward()) < SUMS // 2


def test_one_long_dot_product_is_not_repeated_in_every_lane():
    a = torch.rand(1 << 22)
    assert peak_bytes(lambda: tropical_matmul(a, a)) < 16 * a.nbytes
