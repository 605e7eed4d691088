"""Small files that ask for too much are refused before anything large is made."""

import tracemalloc

import numpy as np
import onnx
import pytest

from tests.models import normal, parse
from tropc import TropcError
from tropc.frontend import limits
from tropc.pipeline import load_graph

CONSTANTS = "takes the constants computed at compile time past the limit"


def sizes(*numbers):
    return np.array(numbers, np.int64)


def on(shape, body, **weights):
    return parse(f"m (float[{shape}] x) => (float y) {{ {body} }}", k=normal(1), **weights)


def doubling_functions(depth):
    text = "m (float[4] x) => (float[4] y) { y = local.f0 (x) }"
    for level in range(depth):
        call = f"local.f{level + 1}" if level + 1 < depth else "Relu"
        text += f"""<domain: "local", opset_import: ["": 20, "local": 1]>
                    f{level} (a) => (c) {{ b = {call} (a)  c = {call} (b) }}"""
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
        "takes the arithmetic on constants past the limit",
    ),
    "size from values": (
        on(
            "1", "a = Expand (k, s)  c = NonZero (a)  d = Cast <to=1> (c)  y = Add (x, d)", s=sizes(*[2] * 24)
        ),
        CONSTANTS,
    ),
    "table of counts": (on("1,1,16000,16000", "y = AveragePool <kernel_shape=[3,3]> (x)"), CONSTANTS),
    "table of positions": (on(2**28, "y = ArgMax (x)"), CONSTANTS),
    "table of indices": (on("1,1,16000,16000", "z, y = MaxPool <kernel_shape=[1,1]> (x)"), CONSTANTS),
    "table of weights": (on("3", 'y = Resize <mode="linear"> (x, , , s)', s=sizes(2**27)), CONSTANTS),
    "reflections": (on("2", 'y = Pad <mode="reflect"> (x, s)', s=sizes(10**7, 0)), "more than 1,000 times"),
    "input rank": (on(",".join("1" * 33), "y = Relu (x)"), "input 'x' has 33 axes"),
    "inner rank": (on("1", "a = Reshape (x, s)  y = Softmax (a)", s=sizes(*[1] * 40)), "'a' has 40 axes"),
    "functions": (doubling_functions(40), "1,099,511,627,776 nodes, with its functions expanded"),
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
