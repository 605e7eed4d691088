"""The layers inside the rest of PyTorch."""

import copy
import io
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tropc import TropcError
from tropc.nn import CompoundConv2d, TropicalConv2d, TropicalLinear

WORKER = """
import sys, torch
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
model, x = torch.load(f"{folder}/job.pt", weights_only=False)
parallel = torch.nn.parallel.DistributedDataParallel(model)
for _ in range(2):
    parallel.zero_grad()
    parallel(x.chunk(2)[rank]).square().mean().backward()
torch.save([parameter.grad for parameter in model.parameters()], f"{folder}/gradients{rank}.pt")
torch.distributed.destroy_process_group()
"""


def network():
    return nn.Sequential(
        TropicalConv2d(2, 4, 3, stride=2, padding=1, window="min", channel="max"),
        CompoundConv2d(4, 4, 2),
        nn.Flatten(),
        TropicalLinear(36, 5),
    )


@pytest.fixture
def model():
    torch.manual_seed(0)
    return network()


@pytest.fixture
def x(model):
    return torch.randn(6, 2, 8, 8)


def step(model, x):
    y = model(x)
    return y, torch.autograd.grad(y.square().mean(), list(model.parameters()))


def test_float64_has_the_values_and_gradients_of_the_kernels(model, x):
    torch.testing.assert_close(
        step(model, x),
        step(copy.deepcopy(model).double(), x.double()),
        check_dtype=False,
        rtol=1e-4,
        atol=1e-5,
    )


def test_torch_compile_takes_the_whole_graph_at_any_batch_size(model, x):
    fast = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (x, x[:3]):
        torch.testing.assert_close(step(fast, batch), step(model, batch))


def test_an_exported_program_survives_a_file(model, x):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}]), file)
    assert torch.equal(torch.export.load(file).module()(x[:3]), model(x[:3]))


def test_pickles_and_state_dicts(model, x):
    y, fresh = model(x), network()
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(x), y)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_can_be_changed_in_place(x, dtype):
    layers = (
        TropicalConv2d(2, 4, 3),
        nn.ReLU(inplace=True),
        TropicalLinear(6, 3, bias=False),
        nn.ReLU(inplace=True),
    )
    model, sample = nn.Sequential(*layers).to(dtype), x[:1].to(dtype)
    in_place = step(model, sample)
    model[1].inplace = model[3].inplace = False
    torch.testing.assert_close(in_place, step(model, sample))


@pytest.mark.parametrize("kind", [TropicalConv2d, CompoundConv2d])
def test_skip_init_finds_the_device_argument(kind):
    assert nn.utils.skip_init(kind, 2, 4, 3).weight.shape == (4, 2, 3, 3)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
def test_forward_mode_is_refused_instead_of_giving_zeros(model, x):
    for layer, sample in ((model[0], x), (model[3], torch.zeros(2, 36))):
        with pytest.raises(TropcError, match="forward-mode"):
            torch.func.jvp(layer, (sample,), (torch.ones_like(sample),))


def test_channels_last(model, x):
    other = copy.deepcopy(model).to(memory_format=torch.channels_last)
    torch.testing.assert_close(step(other, x.to(memory_format=torch.channels_last)), step(model, x))


def test_python_threads_share_a_model(model, x):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: step(model, x), range(12)))
    torch.testing.assert_close(results, [step(model, x)] * 12)


def test_distributed_data_parallel_averages_the_gradients(model, x, tmp_path):
    _, expected = step(model, x)
    torch.save((model, x), tmp_path / "job.pt")
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, rank, tmp_path], env=loopback) for rank in "01"
    ]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"gradients{rank}.pt"), expected)
