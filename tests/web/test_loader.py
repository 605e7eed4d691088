"""The JavaScript loader of a wasm bundle, under node."""

import shutil

import numpy as np
import onnx
import pytest

import tropc
from tests import model_set, models
from tests.web.node import in_node
from tropc.runtime.status import Status

TYPES = {
    "float": "Float32Array",
    "bool": "Uint8Array",
    "int8": "Int8Array",
    "uint8": "Uint8Array",
    "int16": "Int16Array",
    "uint16": "Uint16Array",
    "int32": "Int32Array",
    "uint32": "Uint32Array",
    "int64": "BigInt64Array",
    "uint64": "BigUint64Array",
}
NAMES = ["__proto__", "*/ `${x}` \"'\\\n\u2028 </script> é", "constructor"]


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    """Two batched inputs and a shared one, with awkward names, and three outputs of which one is shared."""
    model = models.parse("""
    m (float[N,3] a, int64[N,1] b, float[3] c) => (float[N,3] s, float[N,1] g, float[3] n) {
        s = Add (a, c)
        g = Gather (c, b)
        n = Neg (c)
    }""")
    renamed = dict(zip("abc", NAMES, strict=True))
    for port in model.graph.input:
        port.name = renamed[port.name]
    for node in model.graph.node:
        node.input[:] = [renamed[name] for name in node.input]
    folder = tmp_path_factory.mktemp("lookup")
    onnx.save(model, folder / "net.onnx")
    tropc.compile(folder / "net.onnx", "wasm", output=folder / "a #folder%20")
    return folder / "a #folder%20"


@pytest.mark.parametrize("case", model_set.CASES, ids=str)
def test_the_model_set_gives_the_reference_results(case):
    script = "return [...(await load()).run(Float32Array.from(given.x))];"
    got = in_node(case.bundle("wasm"), script, x=case.input.ravel().tolist())
    case.check(np.float32(got).tobytes())


def test_a_batch_reaches_the_kernels_for_blocks_of_samples(build):
    w, x = models.normal(100, 90), models.normal(19, 100)
    model = models.parse(
        'm (float[N,100] x) => (y) { y = ai.tropc.TropicalMatMul <reduce="max"> (x, w) }', w=w
    )
    script = """
        const [{ instantiate }, counts] = [WebAssembly, []];
        WebAssembly.instantiate = async (module) => {
          const { exports } = await instantiate(module);
          const net_run_batch = (...words) => (counts.push(words[1]), exports.net_run_batch(...words));
          return { exports: { ...exports, net_run_batch } };
        };
        const [net, x] = [await load(), Float32Array.from(given.x)];
        return [[...net.run(x), ...net.run(x.subarray(0, 100))], counts];
    """
    got, counts = in_node(build(model, "wasm"), script, x=x.ravel().tolist())
    assert counts == [8, 8, 3, 1]
    np.testing.assert_array_equal(np.float32(got).reshape(20, 90), (x[[*range(19), 0], :, None] + w).max(1))


def test_inputs_go_in_order_or_by_name_and_results_stay(lookup):
    got = in_node(
        lookup,
        """
        const net = await load();
        const arrays = [Float32Array.of(9, 1, 2, 3, 4, 5, 6).subarray(1), BigInt64Array.of(2n, -3n),
                        Float32Array.of(10, 20, 30)];
        const inOrder = net.run(...arrays);
        const byName = net.run(Object.fromEntries(given.names.map((name, i) => [name, arrays[i]]).reverse()));
        const single = net.run(new Float32Array(3), BigInt64Array.of(1n), Float32Array.of(7, 8, 9));
        return [net.inputs, ...[inOrder, byName, single].map((results) => results.map((y) => [...y]))];
        """,
        names=NAMES,
    )
    inputs, in_order, by_name, single = got
    assert [tensor["name"] for tensor in inputs] == NAMES
    assert inputs[1] == {"name": NAMES[1], "shape": [1, 1], "dtype": "int64", "batched": True}
    assert in_order == by_name == [[11, 22, 33, 14, 25, 36], [30, 10], [-10, -20, -30]]
    assert single == [[7, 8, 9], [8], [-7, -8, -9]]


def test_results_can_fill_the_callers_arrays(lookup):
    script = """
        const net = await load();
        const arrays = [Float32Array.of(1, 2, 3), BigInt64Array.of(1n), Float32Array.of(10, 20, 30)];
        const kept = [3, 1, 3].map((length) => new Float32Array(length));
        const wrong = [kept.slice(0, 2), [kept[0], kept[0], kept[2]]];
        const messages = await Promise.all(wrong.map((each) => refusal(() => net.runInto(each, ...arrays))));
        return [net.runInto(kept, ...arrays)[0] === kept[0], kept.map((y) => [...y]), ...messages];
    """
    assert in_node(lookup, script) == [
        True,
        [[11, 22, 33], [20], [-10, -20, -30]],
        'output "n" is Undefined, but the model takes Float32Array.',
        'output "g" needs room for 1 values, not 3',
    ]


def test_wrong_inputs_are_refused_and_the_network_lives_on(lookup):
    *messages, status, afterwards = in_node(
        lookup,
        """
        const net = await load();
        const [a, b, c] = [new Float32Array(3), BigInt64Array.of(0n), Float32Array.of(1, 2, 3)];
        const calls = [[a, b], [{ a, b, c }], [new Float64Array(3), b, c], [a, [0], c], [a, b, null],
                       [new Float32Array(4), b, c], [new Float32Array(0), b, c], [new Float32Array(6), b, c],
                       [a, b, new Float32Array(6)]];
        const messages = await Promise.all(calls.map((arrays) => refusal(() => net.run(...arrays))));
        try { net.run(a, BigInt64Array.of(3n), c); } catch (e) { messages.push(e.message, e.status); }
        return [...messages, [...net.run(a, b, c)[1]]];
        """,
    )
    endings = [
        '"constructor"], but it was given 2',
        'but it was given ["a","b","c"]',
        "is Float64Array, but the model takes Float32Array. Convert it with Float32Array.from(values).",
        "Convert it with BigInt64Array.from(values, BigInt).",
        'input "constructor" is Null, but the model takes Float32Array.',
        'input "__proto__" has 4 values, but the model takes 3, of shape [1,3], for each sample',
        'input "__proto__" has 0 values, but the model takes 3, of shape [1,3], for each sample',
        "has 1 values, but the model takes 1, of shape [1,1], for each of 2 samples",
        'input "constructor" has 6 values, but the model takes 3, of shape [3]',
    ]
    *refused, out_of_range = messages
    assert [message[-len(end) :] for message, end in zip(refused, endings, strict=True)] == endings
    assert "index" in out_of_range
    assert (status, afterwards) == (Status.INDEX_OUT_OF_RANGE, [1])


def test_every_type_passes_through(build):
    inputs, outputs = (", ".join(f"{dtype}[N,3] {side}_{dtype}" for dtype in TYPES) for side in "xy")
    nodes = "\n".join(f"y_{dtype} = Identity (x_{dtype})" for dtype in TYPES)
    script = """
        const ofType = (type) => globalThis[type].from("101001", type.startsWith("Big") ? BigInt : Number);
        const arrays = given.types.map((type) => ofType(type === "Uint8Array" ? "Uint8ClampedArray" : type));
        return (await load()).run(...arrays).map((y) => [y.constructor.name, y.join("")]);
    """
    bundle = build(models.parse(f"m ({inputs}) => ({outputs}) {{ {nodes} }}"), "wasm")
    assert in_node(bundle, script, types=list(TYPES.values())) == [
        [each, "101001"] for each in TYPES.values()
    ]


def test_the_module_loads_from_any_source():
    script = """
        const { readFile } = await import("node:fs/promises");
        const url = (await import("node:url")).pathToFileURL("net.wasm");
        const bytes = await readFile(url);
        const sources = ["net.wasm", url, url.href, bytes, Uint8Array.from(bytes).buffer, new Response(bytes),
                         readFile(url), `data:;base64,${bytes.toString("base64")}`,
                         new WebAssembly.Module(bytes)];
        const networks = await Promise.all(sources.map((source) => load(source)));
        return networks.map((net) => [...net.run(Float32Array.from(given.x))]);
    """
    case = model_set.TROPICAL
    for got in in_node(case.bundle("wasm"), script, x=case.input.ravel().tolist()):
        case.check(np.float32(got).tobytes())


def test_a_module_that_cannot_be_loaded_is_refused(lookup):
    script = """
        const bytes = await (await import("node:fs/promises")).readFile("net.wasm");
        const newer = Buffer.from(bytes.toString("latin1").replace('_version": 1', '_version": 9'), "latin1");
        const sources = ["absent.wasm", new Response("", { status: 404 }), bytes.subarray(0, 99), 7,
                         bytes.subarray(0, 8), newer];
        return Promise.all(sources.map((source) => refusal(() => load(source))));
    """
    beginnings = [
        "cannot read absent.wasm (ENOENT",
        "cannot read the model (the server answered 404)",
        "cannot compile the model",
        "cannot compile the model",
        "this module was not written by tropc",
        "another version of tropc wrote this module",
    ]
    messages = in_node(lookup, script)
    assert [message[: len(start)] for message, start in zip(messages, beginnings, strict=True)] == beginnings


def test_a_cached_loader_runs_a_newer_module_rightly(lookup, tmp_path):
    case = model_set.MIXED
    shutil.copy(lookup / "net.mjs", tmp_path)
    shutil.copy(case.bundle("wasm") / "net.wasm", tmp_path)
    script = "return [...(await load()).run(Float32Array.from(given.x))];"
    case.check(np.float32(in_node(tmp_path, script, x=case.input.ravel().tolist())).tobytes())


def test_an_integer_bundle_refuses_nan():
    script = """
        const net = await load();
        return refusal(() => net.run(new Float32Array(given.size).fill(NaN, 5, 6)));
    """
    case = model_set.TROPICAL_INT8
    assert "NaN" in in_node(case.bundle("wasm"), script, size=case.input.size)
