"""tropc's own commands on a wasm bundle, its static library, and what the target refuses."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import wasmtime

import tropc
from tests import model_set, models
from tropc.runtime import load
from tropc.runtime.network import IndexOutOfRangeError
from tropc.runtime.toolchain import zig

PROGRAM = """
#include "net.h"
#include "other.h"
static unsigned char arena[NET_ARENA_BYTES + OTHER_ARENA_BYTES + 1];
float x[NET_INPUT0_ELEMENTS], y[NET_OUTPUT0_ELEMENTS], negated[NET_OUTPUT0_ELEMENTS];
int run(void) { return net_run(arena + 1, x, y) | other_run(arena, y, negated); }
"""


@pytest.mark.parametrize("case", [model_set.MIXED, model_set.CSPNN_INT8], ids=str)
def test_python_runs_it_from_several_threads(case):
    network = load(case.bundle("wasm"))
    assert network.device == "local"
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(network, [case.input] * 40):
            case.check(got)


def test_verify_passes_on_non_finite_inputs_too():
    result = tropc.verify(model_set.TROPICAL.bundle("wasm"), model_set.TROPICAL.file)
    assert result.passed


def test_shared_and_empty_tensors_and_a_status_reach_python(build):
    text = """m (float[3] table, int64[N,2] i, float[N,0] none) => (float[N,2] y, float[3] n, float[N,0] e) {
        y = Gather (table, i)
        n = Neg (table)
        e = Identity (none)
    }"""
    network, table = load(build(models.parse(text), "wasm")), np.float32([1, 2, 3])
    got = network(table, np.int64([[0, 2], [1, -1]]), np.zeros((2, 0), np.float32))
    assert [each.tolist() for each in got] == [[[1, 3], [2, 3]], [-1, -2, -3], [[], []]]
    with pytest.raises(IndexOutOfRangeError):
        network(table, np.int64([[0, 2], [1, 3]]), np.zeros((2, 0), np.float32))


def test_profile_times_each_layer():
    (profile,) = tropc.profile(model_set.MIXED.bundle("wasm"), batch=2, seconds=0.02)["bundles"]
    assert profile["time"]["median_seconds"] > 0 < profile["time_from_host"]["median_seconds"]
    times = {layer["name"]: layer["seconds"] for layer in profile["layers"]}
    assert {"ordinary", "tropical", "dense"} <= times.keys()
    assert times["ordinary"] > 0


def test_profile_runs_the_whole_batch_and_says_what_it_could_not_do(monkeypatch):
    ticks = itertools.count()

    def one_sample_in_seven_stalls(self, runs, calls, layers):
        if (calls, layers) != (1, self.layers):
            return np.full((runs, calls), 1e-6 * layers)
        return np.array([[1.0 if next(ticks) % 7 == 6 else 1e-3] for _ in range(runs)])

    monkeypatch.setattr("tropc.profiling.web._Stopwatch._seconds", one_sample_in_seven_stalls)
    options = {"batch": 7, "threads": 2, "core": 0, "seconds": 0.001}
    (profile,) = tropc.profile(model_set.MIXED.bundle("wasm"), **options)["bundles"]
    assert profile["threads"] == 1
    assert all(words in " ".join(profile["notes"]) for words in ("1 of the 2 threads", "--core"))
    assert profile["time"]["median_seconds"] == pytest.approx(1.006)


def test_two_static_libraries_link_into_one_c_program(build, tmp_path):
    case = model_set.TROPICAL
    other = build(models.parse("m (float[5] x) => (float[5] y) { y = Neg (x) }"), "wasm", name="other")
    (tmp_path / "program.c").write_text(PROGRAM)
    headers = ("-I", str(case.bundle("wasm")), "-I", str(other))
    zig("cc", "-target", "wasm32-freestanding", "-O2", *headers, "-c", "program.c", folder=tmp_path)
    libraries = str(case.bundle("wasm") / "libnet.a"), str(other / "libother.a")
    zig("wasm-ld", "--no-entry", "--export-all", "program.o", *libraries, "-o", "a.wasm", folder=tmp_path)

    store = wasmtime.Store()
    exports = wasmtime.Instance(
        store, wasmtime.Module.from_file(store.engine, tmp_path / "a.wasm"), []
    ).exports(store)
    exports["memory"].write(store, case.input[0].tobytes(), exports["x"].value(store))
    assert exports["run"](store) == 0
    start = exports["negated"].value(store)
    case.check(-np.frombuffer(exports["memory"].read(store, start, start + 20), np.float32)[None], samples=1)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("m (float[5] x) => (float[5] y) { y = Neg (x) }", {"cpu": "generic"}, "Leave --cpu out"),
        ("m (int64[150000000] x) => (int64[150000000] y) { y = Neg (x) }", {}, "2 GiB"),
        (
            f"m ({', '.join(f'float[1] x{n}' for n in range(998))}) => (float[1] y) {{ y = Neg (x0) }}",
            {},
            "999 inputs and outputs",
        ),
    ],
    ids=["cpu", "memory", "tensors"],
)
def test_what_webassembly_cannot_do_is_refused(build, text, options, message):
    with pytest.raises(tropc.TropcError, match=message):
        build(models.parse(text), "wasm", **options)
