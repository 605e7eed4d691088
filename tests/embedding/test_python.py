"""Threads from Python, and the loader that a bundle carries."""

import multiprocessing
import os
import platform
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.embedding.programs import varied_inputs
from tests.models import normal, parse
from tropc import TropcError
from tropc.runtime import host, load
from tropc.runtime.local import SplittingDevice
from tropc.runtime.manifest import read_file, read_manifest

X = normal(5, 3, 13, 11)


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})


def thread_ids():
    return {path.name for path in Path("/proc/self/task").iterdir()}


def assert_same(got, want):
    assert [each.tobytes() for each in got] == [each.tobytes() for each in want]


def test_a_large_layer_gives_the_same_bits_on_threads_that_end_with_their_network(build):
    text = "m (float[N,24,80,80] x) => (float[N,24,78,78] y) { y = Conv (x, w) }"
    bundle, x = build(parse(text, w=normal(24, 24, 3, 3))), normal(1, 24, 80, 80)
    want = load(bundle)(x)
    for asked, helpers in ((2, 1), (3, 2), (1000, 3)):
        before, network = thread_ids(), load(bundle, threads=asked)
        assert_same(network(x), want)
        started = thread_ids() - before
        assert len(started) == helpers
        del network
        deadline = time.monotonic() + 60
        while started & thread_ids():  # a joined thread stays listed for a moment
            assert time.monotonic() < deadline
            time.sleep(0.001)


def test_a_small_model_starts_threads_only_for_a_large_batch(bundles):
    before, network = thread_ids(), load(bundles["native"], threads=2)
    want = network(X[:2])
    assert not thread_ids() - before
    assert_same(network(np.tile(X[:2], (201, 1, 1, 1))), np.tile(want, (201, 1)))
    assert len(thread_ids() - before) == 1


def test_concurrent_calls_share_one_pool(varied):
    network, calls = load(varied["native"], threads=3), [varied_inputs(batch) for batch in range(1, 9)] * 8
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(network.run, calls))
    alone = load(varied["native"])
    for got, inputs in zip(results, calls, strict=True):
        assert_same(got, alone.run(inputs))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_the_child_of_a_fork_gets_threads_of_its_own(varied):
    network, inputs = load(varied["native"], threads=2), varied_inputs()
    want = network.run(inputs)

    def in_child():
        assert_same(network.run(inputs), want)
        assert len(thread_ids()) == 2

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert_same(network.run(inputs), want)


def test_a_call_lets_other_python_threads_run(bundles):
    """With so long a switch interval, the watcher can run only when this thread gives up the GIL."""
    network, batch, go, ran = load(bundles["native"]), np.tile(X, (200, 1, 1, 1)), threading.Event(), []
    watcher, interval = threading.Thread(target=lambda: ran.append(go.wait())), sys.getswitchinterval()
    watcher.start()
    sys.setswitchinterval(1000)
    try:
        go.set()
        during_a_call = any(network(batch) is not None and ran for _ in range(500))
    finally:
        sys.setswitchinterval(interval)
        watcher.join()
    assert during_a_call


def test_a_bundle_without_a_pool_still_shares_its_batch(bundles):
    manifest, got = read_manifest(bundles["native"]), np.empty((5, 10), np.float32)
    device = SplittingDevice(manifest, read_file(bundles["native"], manifest.library), 3)
    assert device.run(5, [X, got]) == 0
    assert_same(got, load(bundles["native"])(X))


def test_a_damaged_pool_is_refused(bundle_copy):
    bundle = bundle_copy()
    (bundle / "libtropc_pool.so").write_bytes(b"")
    with pytest.raises(TropcError, match=r"libtropc_pool\.so has changed"):
        load(bundle, threads=2)


def test_a_board_with_numpy_alone_runs_its_bundle_and_refuses_another(varied, bundles, tmp_path):
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / folder.name).symlink_to(folder)
    inputs, foreign = varied_inputs(), bundles["x86" if host.runs("aarch64", "neon") else "arm"]
    np.savez(tmp_path / "inputs.npz", *inputs)
    script = """if True:
        import sys
        sys.path[:0] = ".", sys.argv[1] + "/tropc-runtime.zip"
        import numpy, tropc.runtime
        net = tropc.runtime.load(sys.argv[1], threads=2)
        numpy.savez("outputs.npz", *net(*numpy.load("inputs.npz").values()))
        try:
            tropc.runtime.load(sys.argv[2])
        except tropc.TropcError as error:
            print(error)"""
    command = [sys.executable, "-I", "-S", "-c", script, varied["native"], foreign]
    refusal = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert refusal.startswith(f"{foreign} needs {read_manifest(foreign).architecture} linux")
    with np.load(tmp_path / "outputs.npz") as outputs:
        assert_same(outputs.values(), load(varied["native"]).run(inputs))


@pytest.mark.parametrize("machine", ["armv7l", "aarch64"])
def test_a_32_bit_python_on_arm_takes_armv7_bundles_whatever_its_kernel(monkeypatch, machine):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(sys, "maxsize", 2**31 - 1)
    assert host.runs("armv7", "neon")
    assert not host.runs("aarch64", "neon")
