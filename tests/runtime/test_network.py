import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tropc
from tests.models import normal, parse
from tropc import TropcError
from tropc.runtime import host, load

X = normal(1, 3, 13, 11)
TWO_BY_TWO = """m (float[N,2] a, float[2] b) => (float[N,2] sum, float[2] negated) {
    sum = Add (a, b)
    negated = Neg (b)
}"""


@pytest.fixture(scope="module")
def network(bundles):
    return load(bundles["native"])


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def misaligned(array):
    return np.frombuffer(bytearray(1) + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2),
        lambda x: x.repeat(2, -1)[..., ::2],
        lambda x: x[..., ::-1].copy()[..., ::-1],
        lambda x: x.astype(">f4"),
        read_only,
        misaligned,
        lambda x: pytest.importorskip("torch").from_numpy(x),
        lambda x: pytest.importorskip("torch").tensor(x, requires_grad=True).mT.contiguous().mT,
        lambda x: pytest.importorskip("torch").tensor(x, requires_grad=True),
        lambda x: pytest.importorskip("torch").from_numpy(np.stack([-x, x]))[1],
        lambda x: pytest.importorskip("torch").from_numpy(misaligned(x)),
        lambda x: pytest.importorskip("torch").from_numpy(-x)._neg_view(),
        OnlyDLPack,
    ],
)
def test_any_memory_layout_gives_the_result_of_its_contiguous_copy(network, form):
    want = network(X)  # which also prepares the short way for the next call
    np.testing.assert_array_equal(network(form(X)), want, strict=True)


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        ([X[:, :1]], {}, r"'x' has shape \[1, 1, 13, 11\], but the model takes \[batch, 3, 13, 11\]"),
        ([X[0]], {}, "has shape"),
        ([np.float32(1)], {}, "has shape"),
        ([X[:0]], {}, "batch is empty"),
        ([X.astype(float)], {}, "'x' is float64"),
        (["x.npy"], {}, "the model takes float32"),
        ([], {"image": X}, r"inputs are \['x'\], but it was given \['image'\]"),
        ([X, X], {}, "2 by position"),
        ([X], {"x": X}, "inputs are"),
        ([], {}, "given none"),
    ],
)
def test_wrong_inputs_are_refused(network, arrays, named, message):
    with pytest.raises(TropcError, match=message):
        network(*arrays, **named)


def test_a_torch_tensor_is_refused_as_an_array_would_be(network):
    x = pytest.importorskip("torch").from_numpy(X)
    network(x)
    for wrong, message in (
        (x[0], "has shape"),
        (x.double(), "'x' is float64"),
        (x.bfloat16(), "'x' is not an array"),
        (x.to("meta"), "'x' is not an array"),
        (x.to_sparse(), "'x' is not an array"),
    ):
        with pytest.raises(TropcError, match=message):
            network(wrong)


@pytest.mark.parametrize("threads", [1, 2, 9])
@pytest.mark.parametrize("target", ["native", "arm"])
def test_a_batch_equals_its_samples(bundles, network, target, threads):
    batch = normal(5, 3, 13, 11)
    want = np.concatenate([network(sample[None]) for sample in batch])
    np.testing.assert_array_equal(load(bundles[target], threads=threads)(batch), want, strict=True)


@pytest.mark.parametrize("target", ["native", "arm"])
def test_several_inputs_and_outputs_keep_their_order(build, target):
    network = load(build(parse(TWO_BY_TWO), target), threads=2)
    a, b = np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([10, 20])
    for total, negated in (network(a, b), network(b=b, a=a), network(a, b=b)):
        assert (total.tolist(), negated.tolist()) == ((a + b).tolist(), [-10, -20])


def test_concurrent_calls_do_not_share_an_arena(network):
    batches = [normal(40, 3, 13, 11, seed=seed) for seed in range(8)] * 10
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(network, batches)), list(map(network, batches)))


def test_compiling_into_the_same_folder_loads_the_new_model(save, tmp_path):
    networks = []
    for op in ("Neg", "Abs", "Relu"):
        tropc.compile(
            save(parse(f"m (float[2] x) => (float[2] y) {{ y = {op} (x) }}"), "m.onnx"), output=tmp_path / "m"
        )
        networks.append(load(tmp_path / "m"))
    assert [network(np.float32([-1, 2])).tolist() for network in networks] == [[1, -2], [1, 2], [0, 2]]


def test_dropping_a_network_unloads_its_library(bundles):
    def loaded():
        return Path("/proc/self/maps").read_text().count("memfd:libnet.so")

    before = loaded()
    network = load(bundles["native"])
    assert loaded() > before
    del network
    assert loaded() <= before


def test_a_python_built_without_memfd_create_loads_bundles(bundles, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert np.isfinite(load(bundles["native"])(X)).all()


def test_a_foreign_bundle_runs_in_the_emulator_and_not_locally(bundles):
    foreign = bundles["x86" if host.runs("aarch64", "neon") else "arm"]
    assert (load(bundles["native"]).device, load(foreign).device) == ("local", "emulator")
    with pytest.raises(TropcError, match="--device emulator"):
        load(foreign, device="local")


def edit_manifest(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("libnet.so", lambda content: content[:-100], "libnet.so has changed"),
        ("manifest.json", lambda content: content[:-100], "not valid JSON"),
        ("manifest.json", lambda _: b"[]", "not written by tropc"),
        ("manifest.json", edit_manifest(arena_bytes=1), "edited or damaged"),
        ("manifest.json", edit_manifest(format_version=99), "format version 99"),
    ],
)
def test_a_damaged_bundle_is_refused(bundle_copy, file, edit, message):
    bundle = bundle_copy()
    (bundle / file).write_bytes(edit((bundle / file).read_bytes()))
    with pytest.raises(TropcError, match=message):
        load(bundle)


def test_a_manifest_that_was_only_reformatted_still_loads(bundle_copy, network):
    path = bundle_copy() / "manifest.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n"
    )
    np.testing.assert_array_equal(load(path.parent)(X), network(X))


def test_running_a_bundle_imports_no_compiler(bundles):
    script = """if True:
        import sys, numpy, tropc.runtime
        tropc.runtime.load(sys.argv[1])(numpy.zeros((1, 3, 13, 11), "float32"))
        print(sorted({"tvm", "onnx", "torch", "unicorn"} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", script, bundles["native"]], text=True) == "[]\n"
