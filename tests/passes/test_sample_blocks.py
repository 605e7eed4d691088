import numpy as np
import pytest

from tests.models import normal, parse
from tropc.ir.reference import run_graph
from tropc.passes.sample_blocks import BLOCK, in_blocks
from tropc.pipeline import load_graph
from tropc.runtime import load
from tropc.runtime.manifest import read_manifest

PRODUCT = 'ai.tropc.TropicalMatMul <reduce="max">'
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
