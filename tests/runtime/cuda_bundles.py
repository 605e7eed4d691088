"""CUDA bundles made from kernels that are written out in the tests."""

import ctypes
import os
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tropc.backends.cuda import nvrtc
from tropc.backends.cuda.host import write_host
from tropc.backends.cuda.module import STATUS_WORD, Grid, Launch, Module
from tropc.backends.selection import cuda_target
from tropc.ir.program import Layer, Program
from tropc.ir.view import Buffer, Storage
from tropc.passes.pack_constants import Constants
from tropc.passes.plan_memory import Arena
from tropc.runtime.cuda.emulator import write_stand_in
from tropc.runtime.manifest import Manifest, Tensor, digest, read_manifest, write_manifest
from tropc.runtime.toolchain import C_SOURCES

ANY_BATCH = range(1, 2**31)
WIDTH = 6  # a sample of 24 bytes, so that every other one is misaligned
WEIGHTS = np.arange(WIDTH, dtype=np.float32) * 10


def kernel(name, parameters, body, threads=32):
    signature = f"__launch_bounds__({threads}) {name}({parameters}, int batch)"
    return f'extern "C" __global__ void {signature} {{\n{body}\n}}\n'


def write_bundle(
    folder, module, ports, *, weights=None, temporaries=(), cpu="sm_90", host=None, compiled=None
):
    """`ports` pairs each buffer with its tensor, inputs first and the one output last."""
    folder.mkdir(parents=True, exist_ok=True)
    target = cuda_target(None if cpu == "default" else cpu, host)
    (*inputs, output), (*input_tensors, output_tensor) = zip(*ports, strict=True)
    operations = 1 + max((launch.layer for launch in module.launches), default=0)
    program = Program(tuple(inputs), (output,), (Layer(()),) * operations, Layer(()))
    constants = (
        Constants(b"", {})
        if weights is None
        else Constants(bytes(64) + weights.data.tobytes(), {weights: 64})
    )
    arena = Arena(64 * len(temporaries), {buffer: 64 * index for index, buffer in enumerate(temporaries)})
    images = {image: nvrtc.compile_image(compiled or module.source, image) for image in target.images}
    files = write_host(
        folder, "net", target, input_tensors, [output_tensor], program, module, images, constants, arena
    )
    symbols = [
        dict.fromkeys(each.symbol for each in module.launches if each.layer == n) for n in range(operations)
    ]
    layers = [
        {
            "name": f"layer{n}",
            "op": "Op",
            "kernels": [f"{symbol}_{image}" for image in images for symbol in own],
        }
        for n, own in enumerate(symbols)
    ]
    manifest = Manifest(
        *("net", "tropc", "cuda", None, target.host.architecture, list(images), "fp32"),
        *(input_tensors, [output_tensor], arena.size, len(constants.block), layers, [], {}, True, [], {}),
        {file: digest((folder / file).read_bytes()) for file in files},
        libraries=["libnet.so"],
    )
    write_manifest(manifest, folder)
    return folder


def with_source(bundle, folder, old, new):
    """A copy whose kernels, as the emulator sees them, are edited."""
    source, manifest = (bundle / "kernels.cu").read_text(), read_manifest(bundle)
    assert source.count(old) == 1
    edited = source.replace(old, new).encode()
    (shutil.copytree(bundle, folder) / "kernels.cu").write_bytes(edited)
    write_manifest(replace(manifest, files=manifest.files | {"kernels.cu": digest(edited)}), folder)
    return folder


def with_stand_in(bundle, folder):
    """An environment in which a program finds a driver that runs this bundle."""
    write_stand_in(bundle, folder)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


def port(name, width, dtype="float32", batched=True):
    return Buffer(width, Storage.CALLER, np.dtype(dtype)), Tensor(name, [1, width], dtype, batched)


def one_kernel(folder, body, *, threads=32, bounds=32, blocks=1, compiled=None):
    """A model from 64 floats `x` to 64 floats `y`, with `t` for the thread."""
    x, y = port("x", 64), port("y", 64)

    def source(body):
        return kernel(
            "only", "float* __restrict__ x, float* __restrict__ y", f"int t = threadIdx.x;\n{body}", bounds
        )

    launch = Launch("only", 0, Grid(1, 1, 1, blocks), threads, (x[0], y[0]), ANY_BATCH)
    return write_bundle(
        folder, Module(source(body), (launch,), 64), [x, y], compiled=compiled and source(compiled)
    )


def _pairwise(name, parameters, statements):
    start = f"int i = (blockIdx.x * 4 + threadIdx.x) * 2;\nif (i >= batch * {WIDTH}) return;\n"
    return kernel(name, parameters, start + statements, 4)


def chain(folder, most_samples=4, **options):
    """Computes `chain_result`: three layers, two of which share a kernel."""
    x, y, w = port("x", WIDTH), port("y", WIDTH), Buffer(WIDTH, Storage.CONSTANT, data=WEIGHTS)
    first, second = Buffer(WIDTH, Storage.ARENA), Buffer(WIDTH, Storage.ARENA)
    # As generated kernels may, these count on the alignment of every pointer.
    aligned = "if (((uint64_t)a | (uint64_t)b) % 16) return;\n"
    add = f"""float2 v = *(float2*)(a + i);
        *(float2*)(b + i) = make_float2(v.x + w[i % {WIDTH}], v.y + w[i % {WIDTH} + 1]);"""
    source = (
        _pairwise("add", "float* a, float* w, float* b", aligned + add)
        + _pairwise(
            "few", "float* a, float* b", aligned + "if (batch <= 2) b[i] = -a[i], b[i + 1] = -a[i + 1];"
        )
        + _pairwise(
            "many", "float* a, float* b", aligned + "b[i] = batch > 2 ? -a[i] : 0, b[i + 1] = -a[i + 1];"
        )
    )
    grid = Grid(1, WIDTH // 2, 4, 1)
    launches = (
        Launch("add", 0, grid, 4, (x[0], w, first), ANY_BATCH),
        Launch("add", 1, grid, 4, (first, w, second), ANY_BATCH),
        Launch("few", 2, grid, 4, (second, y[0]), range(1, 3)),
        Launch("many", 2, grid, 4, (second, y[0]), range(3, 2**63)),
    )
    return write_bundle(
        folder,
        Module(source, launches, most_samples),
        [x, y],
        weights=w,
        temporaries=(first, second),
        **options,
    )


def chain_result(x):
    return -(x + WEIGHTS + WEIGHTS)


def gather(folder):
    """y = table[index], with a table that all samples share, and 2 samples to a pass."""
    table, index, y = port("table", 5, batched=False), port("index", 1, "int64"), port("y", 1)
    body = """int64_t i = index[blockIdx.x];
        if (i < 0 || i >= 5) *status = 4; else y[blockIdx.x] = table[i];"""
    source = kernel("pick", "float* table, int64_t* index, float* y, int* status", body, 1)
    launch = Launch("pick", 0, Grid(1, 1, 1, 1), 1, (table[0], index[0], y[0], STATUS_WORD), ANY_BATCH)
    return write_bundle(folder, Module(source, (launch,), 2), [table, index, y])


def samples(batch, seed=0):
    return np.random.default_rng(seed).integers(-99, 99, (batch, WIDTH)).astype(np.float32)


@contextmanager
def driver_calls(machine):
    """Gives a list that, after the block, holds the names of the driver calls made in it."""
    machine.log, calls = b"", []
    yield calls
    calls += machine.log.decode().split()


@contextmanager
def uncounted(machine):
    calls, failing, machine.failing_call = machine.calls, machine.failing_call, 0
    yield
    machine.calls, machine.failing_call = calls, failing


def driver_functions():
    return set(re.findall(r"F\((cu\w+)", (C_SOURCES / "cuda/driver-api.h").read_text()))


def new_stream(gpu):
    with gpu.current() as driver:
        return driver.new_handle("cuStreamCreate", 1).value


@contextmanager
def captured(gpu, stream):
    """Gives a function that, after the block, replays what the block queued on `stream`."""
    handle, graph, executable = ctypes.c_void_p(stream), ctypes.c_void_p(), ctypes.c_void_p()
    gpu.call("cuStreamBeginCapture_v2", handle, 0)
    try:
        yield lambda: gpu.call("cuGraphLaunch", executable, handle)
    finally:
        gpu.call("cuStreamEndCapture", handle, ctypes.byref(graph))
    gpu.call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, ctypes.c_uint64())
