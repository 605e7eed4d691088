"""CUDA bundles from Python: the choice of device, threads, and GPU tensors."""

import ctypes
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime.cuda_bundles import WIDTH, chain_result, driver_calls, new_stream, samples, with_stand_in
from tropc import TropcError
from tropc.runtime import host, load
from tropc.runtime.cuda import dlpack

X = samples(3)
CPU = 1


@pytest.fixture(scope="module")
def network(chain):
    return load(chain, device="emulator")


class Foreign:
    """Another library's tensor: a view of emulated GPU memory, exported by PyTorch."""

    def __init__(self, array, view=lambda tensor: tensor, gpu=0):
        capsule = array.__dlpack__()
        dlpack._tensor_in(capsule).device_type = CPU
        self.tensor, self.gpu, self.streams = view(pytest.importorskip("torch").from_dlpack(capsule)), gpu, []

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, *, stream):
        self.streams.append(stream)
        capsule = self.tensor.__dlpack__()
        tensor = dlpack._tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule


@pytest.mark.skipif(host.has_gpu(), reason="this machine has a GPU")
def test_without_a_gpu_the_default_is_the_emulator(chain):
    assert load(chain).device == "emulator"
    for options in ({"device": "local"}, {"gpu": 0}):
        with pytest.raises(TropcError, match="--device emulator"):
            load(chain, **options)


def test_with_a_driver_the_default_is_local_and_needs_only_numpy(chain, tmp_path):
    script = """if True:
        import sys, numpy, tropc.runtime, tropc.profiling.report
        net = tropc.runtime.load(sys.argv[1])
        print(net.device, tropc.runtime.host.has_gpu(), net(numpy.ones((5, 6), "float32"))[4, :2])
        print(set("tvm onnx torch unicorn elftools capstone ziglang jinja2".split()) & set(sys.modules))"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script, chain], env=with_stand_in(chain, tmp_path)
    )
    assert printed.decode() == "local True [ -1. -21.]\nset()\n"


@pytest.mark.parametrize(
    "options", [{"gpu": -1}, {"gpu": "0"}, {"gpu": 2**32}, {"gpu": 0, "device": "emulator"}]
)
def test_a_wrong_gpu_option_is_refused(chain, options):
    with pytest.raises(TropcError, match="gpu="):
        load(chain, **options)


def test_calls_from_several_threads_take_turns(network):
    def call(seed):
        x = samples(1 + seed % 9, seed)
        y = network(network.to_gpu(x)).numpy() if seed % 4 else network(x)
        return np.array_equal(y, chain_result(x))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(400)))


def test_a_foreign_tensor_gives_an_array_that_others_can_take(network):
    x = Foreign(network.to_gpu(samples(4)), lambda tensor: tensor[1:])
    y = network(x=x)
    assert (x.streams, y.__dlpack_device__()) == ([1], (2, 0))
    taken, alive = Foreign(y).tensor, weakref.ref(y)
    del y
    np.testing.assert_array_equal(taken.numpy(), chain_result(samples(4)[1:]))
    assert alive()
    del taken
    gc.collect()
    assert not alive()


def test_the_tensors_library_is_told_the_stream(network):
    x, y = (Foreign(network.to_gpu(X)) for _ in range(2))
    stream = new_stream(network.launcher.gpu)
    network.run_on_device([x], [y], stream=stream)
    launch = network.bind([x], [y])
    x.tensor += 1
    launch()
    assert x.streams == y.streams == [stream, 1]
    np.testing.assert_array_equal(y.tensor.numpy(), chain_result(X + 1))


def test_pytorch_tensors_run_on_its_stream_and_in_its_memory(network, monkeypatch):
    class Tensor(Foreign):
        is_cuda, device = True, "cuda:0"

        def contiguous(self):
            return self

        def new_empty(self, shape, dtype):
            return Tensor(dlpack.GpuArray(network.launcher.gpu, shape, dtype))

    gpu, x = network.launcher.gpu, Tensor(network.to_gpu(X))
    current = SimpleNamespace(cuda_stream=new_stream(gpu))
    cuda = SimpleNamespace(device=nullcontext, current_stream=lambda: current)
    monkeypatch.setattr(sys.modules["torch"], "cuda", cuda)
    monkeypatch.setattr(sys.modules["torch"], "Tensor", Tensor)
    monkeypatch.setattr(sys.modules["torch"], "float32", "float32")
    network(x)
    with driver_calls(network.launcher.machine) as calls:
        y = network(x)
    assert (type(y), x.streams) == (Tensor, [-1, -1])
    assert not any("Synchronize" in call for call in calls)
    np.testing.assert_array_equal(y.tensor.numpy(), chain_result(X))
    gpu.call("cuStreamDestroy_v2", ctypes.c_void_p(current.cuda_stream))
    with pytest.raises(TropcError, match="cuStreamIsCapturing returned 400"):
        network(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda gpu: ([gpu(X.astype(float))], [gpu(X)]), "input 'x' is float64, but the model's is float32"),
        (lambda gpu: ([gpu(X)], [gpu(X > 0)]), "output 'y' is bool"),
        (lambda gpu: ([gpu(X[0])], [gpu(X)]), r"has shape \[6\], but the model takes \[batch, 6\]"),
        (lambda gpu: ([gpu(X[0, 0])], [gpu(X)]), r"has shape \[\]"),
        (lambda gpu: ([gpu(X[:0])], [gpu(X[:0])]), "batch is empty"),
        (lambda gpu: ([gpu(X)], [gpu(X[:2])]), r"has shape \[2, 6\], but these inputs give \[3, 6\]"),
        (
            lambda gpu: ([Foreign(gpu(samples(WIDTH)), lambda t: t.T)], [gpu(samples(WIDTH))]),
            "not contiguous",
        ),
        (lambda gpu: ([Foreign(gpu(X), lambda t: t.requires_grad_())], [gpu(X)]), "through DLPack.*detach"),
        (lambda gpu: ([Foreign(gpu(X), gpu=1)], [gpu(X)]), "on GPU 1, and the network on GPU 0"),
        (lambda gpu: ([X], [gpu(X)]), "input 'x' is not in GPU memory"),
        (lambda gpu: ([x := gpu(X)], [x]), "output 'y' overlaps 'x'"),
        (lambda gpu: (gpu(X), [gpu(X)]), "pass a list"),
        (lambda gpu: ([gpu(X)], []), r"outputs are \['y'\]"),
        (lambda gpu: ([gpu(X)], [gpu(X)], "default"), "stream must be a handle"),
        (lambda gpu: ([gpu(X)], [gpu(X)], 2**64), "stream must be a handle"),
        (lambda gpu: gpu(gpu(X)), "numbers in host memory"),
        (lambda gpu: gpu([[1], [1, 2]]), "an array in host memory"),
    ],
)
def test_wrong_gpu_tensors_are_refused(network, make, message):
    with pytest.raises(TropcError, match=message):
        network.bind(*make(network.to_gpu))
