"""Damaged files give a right result or a refusal. TROPC_TEST_SEEDS makes a longer campaign of it."""

import io
import json
import shutil
from collections import Counter

import numpy as np
import onnx
import pytest

from tests import model_set, models
from tests.backends.conftest import SEEDS
from tests.mutations import mutated_bytes, mutated_model
from tropc import TropcError
from tropc.backends.targets import AVX2
from tropc.description import describe_port
from tropc.frontend.oracle import Oracle
from tropc.ir.reference import run_graph
from tropc.passes.lower import lower
from tropc.pipeline import load_graph
from tropc.profiling.prices import BUILT_IN, read_prices
from tropc.runtime import load
from tropc.runtime.arrays import read_inputs
from tropc.runtime.manifest import read_manifest
from tropc.samples import random_samples

ORDINARY = """m (float[1,4,6,6] x) => (float[1,3] y) {
    a = Pad <mode="reflect"> (x, pads)
    b = Conv <strides=[1,2], group=2> (a, w)
    c = MaxPool <kernel_shape=[2,2]> (b)
    d = Transpose <perm=[0,2,3,1]> (c)
    e = Slice (d, starts, ends, axes)
    f = ReduceMean <keepdims=0> (e, axes)
    y = Softmax <axis=-1> (f)
}"""
MODELS = [
    *(make() for make in model_set.MODELS.values()),
    models.parse(
        ORDINARY, pads=[0, 0, 1, 1] * 2, w=models.normal(4, 2, 3, 3), starts=[0, 1], ends=[4, 9], axes=[1, 2]
    ),
]


def outcomes(seed, count, attempt):
    """`attempt` takes a generator, and returns a word for how it went. Both ends must be reached."""
    found = Counter()
    for number in range(count):
        try:
            found[attempt(np.random.default_rng([seed, number]))] += 1
        except TropcError as refusal:
            assert 20 < len(str(refusal)) < 2000
            found["refused"] += 1
    assert found["refused"]
    return found


@pytest.mark.parametrize("seed", SEEDS)
def test_onnx_files(tmp_path, seed):
    def attempt(random):
        path = tmp_path / "net.onnx"
        path.write_bytes(mutated_model(random, MODELS[random.integers(len(MODELS))]))
        graph = load_graph(path)
        lower(graph, AVX2.unit)
        ports = [describe_port(port) for port in graph.inputs]
        sample = next(random_samples(ports, non_finite=False))
        try:
            oracle = Oracle(onnx.load(path))
            wanted = oracle.run({p.name: a for p, a in zip(ports, sample, strict=True)}, non_finite=False)
        except TropcError:
            return "onnxruntime refuses it"
        for got, want in zip(run_graph(graph, sample), wanted, strict=True):
            assert got.shape == want.shape
            judged = np.isfinite(want) & np.isfinite(got)  # onnxruntime is no judge of the others
            slack = 1e-4 * np.abs(want[judged]).max(initial=1)
            np.testing.assert_allclose(got[judged], want[judged], atol=slack, err_msg=str(random))
        return "right"

    assert outcomes(seed, 100, attempt)["right"]


@pytest.mark.parametrize("seed", SEEDS)
def test_manifests(tmp_path, seed):
    case = model_set.TROPICAL
    bundle = shutil.copytree(case.bundle("native"), tmp_path / "net")
    original, manifest = (bundle / "manifest.json").read_bytes(), read_manifest(bundle)

    def attempt(random):
        (bundle / "manifest.json").write_bytes(mutated_bytes(random, original))
        net = load(bundle)
        assert net.manifest == manifest
        case.check(net(case.input))

    outcomes(seed, 200, attempt)


def test_a_deeply_nested_manifest_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text("[" * 100_000)
    with pytest.raises(TropcError, match="not valid JSON"):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("write", [np.save, np.savez, np.savez_compressed])
def test_input_files(tmp_path, seed, write):
    case, content = model_set.TROPICAL, io.BytesIO()
    net = load(case.bundle("native"))
    write(content, case.input) if write is np.save else write(content, x=case.input)

    def attempt(random):
        (tmp_path / "input").write_bytes(mutated_bytes(random, content.getvalue()))
        (x,) = read_inputs(tmp_path / "input", net.inputs)
        y = net(x)
        if write is not np.save:  # only these carry a checksum
            case.check(y, samples=len(y))
        return "read"

    assert outcomes(seed, 150, attempt)["read"]


def test_other_arrays_in_an_input_file_are_left_unread(tmp_path):
    case = model_set.TROPICAL
    np.savez(tmp_path / "input.npz", x=case.input, labels=np.array([{"pickled": True}]))
    (x,) = read_inputs(tmp_path / "input.npz", read_manifest(case.bundle("native")).inputs)
    np.testing.assert_array_equal(x, case.input)


@pytest.mark.parametrize("seed", SEEDS)
def test_energy_tables(tmp_path, seed):
    def attempt(random):
        (tmp_path / "prices.toml").write_bytes(mutated_bytes(random, BUILT_IN.read_bytes()))
        prices = read_prices(tmp_path / "prices.toml")
        json.dumps(prices, default=vars, allow_nan=False)
        return "read"

    assert outcomes(seed, 200, attempt)["read"]
