import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from tests.models import normal, parse
from tropc.ir.reference import run_graph
from tropc.passes import partition
from tropc.passes.sample_blocks import BLOCK, in_blocks
from tropc.pipeline import load_graph
from tropc.runtime import load
from tropc.runtime.library import Library
from tropc.runtime.manifest import read_file, read_manifest
from tropc.runtime.threads import Context

PRODUCT = 'ai.tropc.TropicalMatMul <reduce="max">'
TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
PARALLEL_FOR = ctypes.CFUNCTYPE(None, ctypes.c_void_p, TASK, ctypes.c_void_p, ctypes.c_size_t)
WEIGHTS = {"w": normal(300, 200), "v": normal(200, 7), "b": normal(200)}


def dense(batch="N", rest=f"y = {PRODUCT} (r, v)", **weights):
    body = f"a = {PRODUCT} (x, w)  c = Add (a, b)  r = Relu (c)  {rest}"
    return parse(f"m (float[{batch},300] x) => (float y) {{ {body} }}", **WEIGHTS | weights)


@pytest.mark.parametrize(
    ("rest", "weights"),
    [
        ("y = Softmax (r)", {}),
        ("s = Slice (r, one, nine, one)  y = Concat <axis=1> (s, r)", {"one": [1], "nine": [9]}),
        ("y = Gather <axis=1> (r, picks)", {"picks": [5, 0, 7, 6]}),
        (
            "s = Reshape (r, shape)  t = Transpose <perm=[0,2,1]> (s)  y = Conv <pads=[1,1]> (t, k)",
            {"shape": [-1, 50, 4], "k": normal(2, 4, 3)},
        ),
    ],
)
def test_a_block_gives_each_sample_s_result(save, rest, weights):
    graph, x = load_graph(save(dense(rest=rest, **weights))), normal(BLOCK, 300)
    alone = np.concatenate([run_graph(graph, [sample[None]])[0] for sample in x])
    np.testing.assert_allclose(run_graph(in_blocks(graph), [x])[0], alone, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        dense(batch=1),
        dense(w=normal(300, 8), b=normal(8), v=normal(8, 7)),
        dense(rest="t = Transpose (r)  u = MatMul (k, t)  y = Transpose (u)", k=normal(3, 200)),
    ],
    ids=["fixed batch", "small weights", "batch on another axis"],
)
def test_other_models_get_no_blocks(save, model):
    assert in_blocks(load_graph(save(model))) is None


def test_every_batch_size_matches_the_reference_with_one_copy_of_the_weights(build, save):
    bundle, graph = build(dense()), load_graph(save(dense()))
    manifest, fixed = read_manifest(bundle), read_manifest(build(dense(batch=1)))
    assert manifest.weight_bytes <= 1.05 * fixed.weight_bytes
    assert set(manifest.layers[0]["kernels"]) > set(fixed.layers[0]["kernels"])
    x = normal(133, 300)
    x[9, 4], x[20, 0] = np.nan, -np.inf
    want = np.concatenate([run_graph(graph, [sample[None]])[0] for sample in x])
    for threads in (1, 3):
        network = load(bundle, threads=threads)
        for batch in (*range(1, 3 * BLOCK), 128, 129, 133):
            np.testing.assert_array_equal(network(x[:batch]), want[:batch], f"{batch} on {threads} threads")


@pytest.mark.parametrize(("waking_cycles", "surely_shared"), [(1, 2 * BLOCK), (300_000, 270)])
def test_threads_share_all_of_a_batch_and_change_no_sum(build, monkeypatch, waking_cycles, surely_shared):
    """A task is one block, or several."""
    monkeypatch.setattr(partition, "WAKING_CYCLES", waking_cycles)
    monkeypatch.setattr(partition, "TASK_CYCLES", np.inf)
    bundle, x = build(dense(rest="y = MatMul (r, v)")), normal(300, 300)
    manifest, alone, samples_done = read_manifest(bundle), load(bundle), []

    @PARALLEL_FOR
    def backwards(_, task, data, count):
        for index in reversed(range(count)):
            task(data, index)
        samples_done.append(np.isfinite(y).all(1).sum())

    pool = SimpleNamespace(threads=3, parallel_for=backwards, memory=None)
    context = Context(manifest, Library("net", read_file(bundle, manifest.library)), pool)
    for batch in (*range(BLOCK, 4 * BLOCK), *range(270, 300)):
        y = np.full((batch + 1, 7), np.nan, np.float32)
        samples_done.clear()
        assert context.run_at(batch, [x.ctypes.data, y.ctypes.data]) == 0
        np.testing.assert_array_equal(y, [*alone(x[:batch]), [np.nan] * 7])
        if samples_done or batch >= surely_shared:
            assert samples_done == [batch] and batch >= 2 * BLOCK
