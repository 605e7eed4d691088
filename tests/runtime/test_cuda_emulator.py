"""The emulator runs a sound kernel, and stops each mutation of it that a GPU would run wrongly or refuse."""

import re
from pathlib import Path

import numpy as np
import pytest

import tropc
from tests.runtime import cuda_bundles
from tests.runtime.cuda_bundles import chain_result, one_kernel, samples
from tropc import TropcError
from tropc.runtime import load

X = np.arange(64, dtype=np.float32)[None]
# Reverses x: fetched into shared memory, flipped there in place, and stored four at a time.
SOUND = """
  __shared__ alignas(16) float s[64];
  if (t < 16) tropc_fetch16(s + 4 * t, x + 4 * t);
  tropc_wait_for_fetches();
  __syncthreads(); // fetched
  float2 mine = *(float2*)(s + 2 * t);
  __syncthreads(); // read
  *(float2*)(s + 62 - 2 * t) = make_float2(mine.y, mine.x);
  __syncthreads(); // flipped
  if (t < 16) *(float4*)(y + 4 * t) = *(float4*)(s + 4 * t);
"""
FETCH_AND_WAIT = "tropc_wait_for_fetches();\n  __syncthreads(); // fetched"
MUTATIONS = {
    "barrier after fetching": ("__syncthreads(); // fetched", "", "missing barrier"),
    "barrier before overwriting": ("__syncthreads(); // read", "", "missing barrier"),
    "barrier before reading": ("__syncthreads(); // flipped", "", "missing barrier"),
    "two writers": ("// fetched", "\n s[0] = t; __syncthreads();", "missing barrier.*thread 0 wrote"),
    "skipped barrier": ("__syncthreads(); // read", "if (t != 5) __syncthreads();", "thread 5: divergent"),
    "early exit": ("// read", "\n if (t == 7) return;", "thread 7: divergent barrier: it reached the end"),
    "no wait": ("tropc_wait_for_fetches();", "", "missing tropc_wait_for_fetches"),
    "another thread waits": ("tropc_wait", "if (t > 0) tropc_wait", "missing tropc_wait_for_fetches"),
    "late wait": (FETCH_AND_WAIT, "__syncthreads(); tropc_wait_for_fetches();", "missing barrier"),
    "misaligned store": ("(y + 4 * t)", "(y + 3 * t)", "writes 16 bytes at a misaligned"),
    "misaligned load": (
        "mine = *(float2*)(s + 2 * t)",
        "mine = *(float2*)(s + t)",
        "reads 8 bytes at a misal",
    ),
    "misaligned fetch": ("x + 4 * t", "x + 2 * t", "fetches 16 bytes at a misaligned"),
    "undeclared alignment": ("alignas(16)", "", "misaligned"),
    "store past the end": (
        "// flipped",
        "\n y[33 + t] = 0;",
        "thread 31: it writes out of bounds.*offset 256",
    ),
    "load before the start": ("// flipped", "\n y[t] = x[t - 1];", "reads out of bounds.*offset -4 "),
    "fetch past the end": ("x + 4 * t", "x + 4 * t + 4", "fetches out of bounds"),
    "past a shared array": ("s[64]", "s[60]", "out of bounds in shared memory"),
    "before a shared array": ("(s + 2 * t)", "(s + 2 * t - 2)", "reads out of bounds in shared memory"),
    "too much shared memory": ("s[64];", "s[64]; __shared__ int big[12225];", "49156 bytes of static shared"),
}


def run(folder, body, **options):
    """NVRTC gets the sound kernel, because it would refuse some of the others itself."""
    return load(one_kernel(folder, body, compiled=SOUND, **options), device="emulator")(X)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return one_kernel(tmp_path_factory.mktemp("sound"), SOUND)


@pytest.fixture
def mutated(sound, tmp_path):
    return lambda old, new: load(
        cuda_bundles.with_source(sound, tmp_path / "copy", old, new), device="emulator"
    )


def test_the_sound_kernel_runs(sound):
    np.testing.assert_array_equal(load(sound, device="emulator")(X), X[:, ::-1])


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_fault_is_caught(mutated, mutation):
    old, new, message = MUTATIONS[mutation]
    with pytest.raises(TropcError, match=f"stopped in the emulator: kernel only, block 0, .*{message}"):
        mutated(old, new)(X)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("s[64];", "s[64]; __shared__ int big[12224];"),
        ("if (t < 16) tropc_fetch16(s + 4 * t, x + 4 * t)", "tropc_fetch16(s + t % 16 * 4, x + t % 16 * 4)"),
        ("// fetched", "\n s[0] = x[0]; __syncthreads();"),
    ],
    ids=["exactly 48 KB", "two threads fetch the same", "all threads store the same"],
)
def test_what_is_harmless_passes(mutated, old, new):
    np.testing.assert_array_equal(mutated(old, new)(X), X[:, ::-1])


@pytest.mark.parametrize(
    ("old", "new"),
    [("if (t < 16) tropc_fetch16", "if (t < 15) tropc_fetch16"), ("if (t < 16) *", "if (t < 16 && t) *")],
    ids=["shared", "global"],
)
def test_memory_that_nothing_wrote_is_poisoned(mutated, old, new):
    np.testing.assert_array_equal(np.isnan(mutated(old, new)(X)[0]), np.arange(64) < 4)


def test_a_block_does_not_inherit_shared_memory(tmp_path):
    body = "__shared__ float s[32]; if (!blockIdx.x) s[t] = 1; y[blockIdx.x * 32 + t] = s[t];"
    np.testing.assert_array_equal(run(tmp_path, body, blocks=2)[0], [1] * 32 + [np.nan] * 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 33}, "a block of 33 threads, outside its limits of 1 to 32"),
        ({"threads": 1025, "bounds": 2048}, "a block of 1025 threads, outside its limits of 1 to 1024"),
        ({"blocks": 2**31}, "a grid of 2147483648 blocks"),
        ({"blocks": 2**32 + 1}, "a grid of 4294967295 blocks"),
    ],
)
def test_launches_keep_to_the_real_limits(tmp_path, options, message):
    with pytest.raises(TropcError, match=message):
        run(tmp_path, "", **options)


def test_the_largest_block_runs(tmp_path):
    body = "__shared__ float s[1024]; s[t] = t; __syncthreads(); if (t < 64) y[t] = s[1023 - t];"
    np.testing.assert_array_equal(run(tmp_path, body, threads=1024, bounds=1024), 1023 - X)


def test_a_host_pointer_is_no_gpu_pointer(sound):
    network, y = load(sound, device="emulator"), np.empty_like(X)
    network.launcher.bind(1, [X.ctypes.data, y.ctypes.data], 0, pytest.fail, None)()
    with pytest.raises(TropcError, match="through a host pointer"):
        network(X)


def test_arithmetic_is_a_gpus(mutated):
    body = """if (t == 0) {
        float nan = x[0] / x[0], huge = x[1] * 0x1p40f;
        y[0] = max(nan, 2.0f), y[1] = min(2.0f, nan), y[2] = tropc_maximum(2.0f, nan);
        y[3] = tropc_minimum(nan, 2.0f), y[4] = (int)huge, y[5] = (int)nan, y[6] = rintf(x[5] / 2);
        int pair = tropc_pair_add_max(tropc_pair(32767, -5), tropc_pair(1, -1), tropc_pair(-9, -7));
        y[7] = (short)pair, y[8] = pair >> 16, y[9] = tropc_pair_sum(pair, 100);
    }"""
    want = [2, 2, np.nan, np.nan, 2**31, 0, 2, -9, -6, 85]
    np.testing.assert_array_equal(mutated(SOUND, body)(X)[0, :10], want)


def test_the_two_preludes_define_the_same_intrinsics():
    root = Path(tropc.__file__).parent
    real, emulated = (
        set(re.findall(r"(tropc_\w+)\(", (root / file).read_text()))
        for file in ("backends/cuda/prelude.cuh", "runtime/c/cuda/emulator/prelude.h")
    )
    assert "tropc_maximum" in real
    assert real <= emulated


@pytest.mark.parametrize("host", ["x86", "arm"])
def test_a_bundle_for_either_host_runs(tmp_path, host):
    network = load(cuda_bundles.chain(tmp_path, cpu="sm_87", host=host), device="emulator")
    np.testing.assert_array_equal(network(samples(5)), chain_result(samples(5)))


@pytest.mark.parametrize("file", ["kernels.cu", "libnet.a"])
def test_what_the_emulator_builds_on_must_be_intact(sound, tmp_path, file):
    bundle = cuda_bundles.with_source(sound, tmp_path / "copy", "// read", "")
    (bundle / file).write_bytes((bundle / file).read_bytes() + b"\n")
    with pytest.raises(TropcError, match=f"{file} has changed"):
        load(bundle, device="emulator")
