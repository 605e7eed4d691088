"""Small files that ask for too much are refused before anything large is made."""

import subprocess
import tracemalloc

import numpy as np
import onnx
import pytest

from tests.models import normal, parse
from tropc import TropcError
from tropc.frontend import limits
from tropc.pipeline import load_graph

CONSTANTS = "takes the constants computed at compile time past the limit"
ARITHMETIC = "takes the arithmetic on constants past the limit"


def sizes(*numbers):
    return np.array(numbers, np.int64)


def on(shape, body, **weights):
    return parse(f"m (float[{shape}] x) => (float y) {{ {body} }}", k=normal(1), **weights)


def doubling_functions(depth, leaf="c = Relu (a)", x="x", argument=""):
    """`argument` is the value of an attribute `v`, which each passes on."""
    given, declared, passed = (f"<v{each}>" * bool(argument) for each in (f"={argument}", "", ":ints=@v"))
    text = f"m (float[4] {x}) => (float[4] y) {{ y = local.f0 {given} ({x}) }}"
    for level in range(depth + 1):
        call = f"local.f{level + 1} {passed}"
        body = f"b = {call} (a)  c = {call} (a)" if level < depth else leaf
        text += f"""<domain: "local", opset_import: ["": 20, "local": 1]>
                    f{level} {declared} (a) => (c) {{ {body} }}"""
    model = parse(text)
    model.opset_import.add(domain="local", version=1)
    return model


def many_inputs(count):
    names = [f"x{number}" for number in range(count)]
    return parse(
        f"m ({', '.join(f'float[1] {n}' for n in names)}) => (float y) {{ y = Max ({', '.join(names)}) }}"
    )


CASES = {
    "one constant": (on("1", "c = ConstantOfShape (s)  y = Add (x, c)", s=sizes(2**28)), CONSTANTS),
    "symbolic batch": (on("N", "c = ConstantOfShape (s)  y = Add (x, c)", s=sizes(2**28, 1)), CONSTANTS),
    "tile": (on("1", "c = Tile (k, s)  y = Add (x, c)", s=sizes(2**28)), CONSTANTS),
    "broadcast weights": (
        on(
            "1,8192",
            "a = Expand (k, s)  b = Expand (k, s)  c = Expand (k, s)"
            "d = MatMul (x, a)  e = MatMul (d, b)  y = MatMul (e, c)",
            s=sizes(8192, 8192),
        ),
        CONSTANTS,
    ),
    "folded convolution": (
        on(
            "1",
            "a = Expand (k, s)  w = Expand (k, t)  c = Conv (a, w)  y = Add (x, c)",
            s=sizes(1, 64, 512, 512),
            t=sizes(1, 64, 16, 16),
        ),
        CONSTANTS,
    ),
    "folded product": (
        on("1", "a = Expand (k, s)  c = MatMul (a, a)  y = Add (x, c)", s=sizes(4096, 4096)),
        ARITHMETIC,
    ),
    "size from values": (
        on(
            "1", "a = Expand (k, s)  c = NonZero (a)  d = Cast <to=1> (c)  y = Add (x, d)", s=sizes(*[2] * 24)
        ),
        CONSTANTS,
    ),
    "table of counts": (
        on("1,1,16000,16000", "y = AveragePool <kernel_shape=[3,3], pads=[1,1,1,1]> (x)"),
        CONSTANTS,
    ),
    "table of positions": (on(2**28, "y = ArgMax (x)"), CONSTANTS),
    "table of indices": (on("1,1,16000,16000", "z, y = MaxPool <kernel_shape=[1,1]> (x)"), CONSTANTS),
    "table of weights": (on("3", 'y = Resize <mode="linear"> (x, , , s)', s=sizes(2**27)), CONSTANTS),
    "reflections": (on("2", 'y = Pad <mode="reflect"> (x, s)', s=sizes(10**7, 0)), "more than 1,000 times"),
    "input rank": (on(",".join("1" * 33), "y = Relu (x)"), "input 'x' has 33 axes"),
    "inner rank": (on("1", "a = Reshape (x, s)  y = Softmax (a)", s=sizes(*[1] * 40)), "'a' has 40 axes"),
    "functions": (doubling_functions(40), "1,099,511,627,776 nodes, with its functions expanded"),
    "empty functions": (doubling_functions(40, ""), "1,099,511,627,776 nodes"),
    "operands": (doubling_functions(15, f"c = Max ({','.join('a' * 99)})"), "inputs and outputs of nodes"),
    "copied name": (doubling_functions(16, x="x" * 10_000), "bytes of nodes"),
    "copied attribute": (
        doubling_functions(16, "c = Constant <value_ints:ints=@v> ()", argument=[1] * 10_000),
        "bytes of nodes",
    ),
    "copied graph": (doubling_functions(1, argument="g () => (float z) { z = Relu (x) }"), "passes a graph"),
    "taps": (on("1", "a = Expand (k, s)  c = Conv (a, a)  y = Add (x, c)", s=sizes(1, 1, 2**24)), ARITHMETIC),
    "tropical terms": (
        on(
            "1",
            "a = Expand (k, s)  w = Expand (k, t)"
            'c = ai.tropc.TropicalConv <window="min", channel="min"> (a, w)'
            "y = Add (x, c)",
            s=sizes(1, 1024, 1024),
            t=sizes(2000, 1024, 1),
        ),
        CONSTANTS,
    ),
    "long formula": (on("1", "a = Expand (k, s)  c = Mish (a)  y = Add (x, c)", s=sizes(10**8)), CONSTANTS),
    "phases": (on("1,1,2", "y = ConvTranspose <strides=[100000000]> (x, w)", w=normal(1, 1, 1)), ARITHMETIC),
    "blocks of phases": (
        on(
            "1,1,2,2,2",
            "w = Expand (k, s)  y = ConvTranspose <strides=[50,50,50], dilations=[51,51,51],"
            "output_shape=[50,50,50]> (x, w)",
            s=sizes(1, 1, 50, 50, 50),
        ),
        ARITHMETIC,
    ),
    "long setting": (
        on("4", "a = Expand (t, s)  y = Reshape (x, a)", s=sizes(2**25), t=sizes(1)),
        "too many",
    ),
    "table of offsets": (
        parse("m (float[268435456] x, int64[1] i) => (y) { y = GatherND (x, i) }"),
        CONSTANTS,
    ),
    "table of planes": (on("1,268435456,1", "z, y = MaxPool <kernel_shape=[1]> (x)"), CONSTANTS),
    "ports": (many_inputs(limits.MAX_PORTS), "1,001 inputs and outputs"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_without_the_memory(save, case):
    model, message = CASES[case]
    path = save(model)
    tracemalloc.start()
    try:
        with pytest.raises(TropcError, match=message):
            load_graph(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20e6


def test_constants_add_up_and_the_allowance_grows_with_the_file(save, monkeypatch):
    monkeypatch.setattr(limits, "_BASE_BYTES", 2**20)
    body = "a = ConstantOfShape (s)  b = ConstantOfShape (s)  c = Max (x, a)  y = Min (c, b)"
    with pytest.raises(TropcError, match=f"node 'b' .* {CONSTANTS}"):
        load_graph(save(on("1", body, s=sizes(200_000))))
    assert load_graph(save(on("1", body, s=sizes(200_000), stored=normal(10_000)))).operations


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ('Einsum <equation="ab,ac,ad,bc,bd,cd->"> (a, a, a, a, a, a)', "evaluator past the limit of 1 s"),
        ("Cast <to=8> (b)", "evaluator past the limit of memory"),
    ],
)
def test_onnxs_evaluator_is_stopped(save, monkeypatch, call, message):
    monkeypatch.setattr(limits, "_BASE_SECONDS", 0.6)
    monkeypatch.setattr(limits, "_BASE_BYTES", 2**26)
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    body = f"a = Expand (k, s)  b = Expand (k, t)  c = {call}  d = Cast <to=1> (c)  y = Add (x, d)"
    with pytest.raises(TropcError, match=f"node 'c' .*{message}"):
        load_graph(save(on("1", body, s=sizes(1000, 1000), t=sizes(4 * 10**6))))
    assert [process.returncode is not None for process in started] == [True]


def test_what_takes_no_memory_is_not_charged(save, monkeypatch):
    monkeypatch.setattr(limits, "_BASE_BYTES", 2**20)
    assert load_graph(save(on("1,1,2160,3840", "y = AveragePool <kernel_shape=[3,3]> (x)"))).operations
    slices = "".join(f"a{n} = Slice (w, s, t)" for n in range(100))
    body = f"w = Transpose (v) {slices} y = Max (x, {', '.join(f'a{n}' for n in range(100))})"
    assert load_graph(save(on("1", body, v=normal(200, 200), s=sizes(0), t=sizes(1)))).operations


def test_a_refusal_stays_short(save):
    names = [f"a{number}" for number in range(300)]
    body = "".join(f"[same] {name} = Softmax <axis=5> (x)" for name in names)
    with pytest.raises(TropcError, match="and 250 more"):
        load_graph(save(on("4", f"{body} y = Max ({', '.join(names)})")))


def test_the_highest_rank_compiles(save):
    graph = load_graph(save(on(",".join("1" * 20 + "2222"), "a = Transpose (x)  y = Softmax <axis=1> (a)")))
    assert len(graph.outputs[0].value.shape) == limits.MAX_RANK


def with_side_file(folder, location, count=1):
    model = on("4", "y = Add (x, w0)", **{f"w{number}": normal(4) for number in range(count)})
    for tensor in model.graph.initializer[1:]:
        onnx.external_data_helper.set_external_data(tensor, location)
        tensor.ClearField("raw_data")
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    return folder / "net.onnx"


@pytest.mark.parametrize("location", ["../outside", "{outside}", "inner/../../outside", "link", "up/outside"])
def test_weights_are_not_read_from_outside_the_models_folder(tmp_path, location):
    (folder := tmp_path / "model/inner").mkdir(parents=True)
    folder, outside = folder.parent, tmp_path / "outside"
    for file in (outside, folder / "inner/inside"):
        normal(4).tofile(file)
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    assert load_graph(with_side_file(folder, "inner/inside")).operations
    with pytest.raises(TropcError, match="cannot read its weights"):
        load_graph(with_side_file(folder, location.format(outside=outside)))


def test_one_side_file_named_many_times_counts_each_time(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(2**28)
    with pytest.raises(TropcError, match="holds 2,147,483,648 bytes"):
        load_graph(with_side_file(tmp_path, "weights", count=8))


def test_a_switch_is_0_or_1(save):
    with pytest.raises(TropcError, match="'keepdims' is 2"):
        load_graph(save(on("2,3", "y = ReduceMax <keepdims=2> (x)")))
