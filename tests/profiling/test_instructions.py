"""Executed instructions, against the counted operations and against a count of each instruction."""

from collections import Counter

import numpy as np
import onnx
import pytest
import unicorn

import tropc
from tests import model_set
from tests.models import normal, parse
from tropc.profiling.classes import CLASSIFIERS, class_of
from tropc.profiling.instructions import count_instructions
from tropc.profiling.tables import compiled_counts
from tropc.runtime import tracing
from tropc.runtime.manifest import read_file, read_manifest

C, K, POSITIONS = 8, 9, 8 * 8


@pytest.mark.parametrize(
    ("architecture", "instruction", "expected"),
    [
        ("aarch64", "fadd v0.4s, v1.4s, v2.4s", ("add", 4)),
        ("aarch64", "smax v0.16b, v1.16b, v2.16b", ("compare", 16)),
        ("aarch64", "fmax s0, s1, s2", ("compare", 1)),
        ("aarch64", "subs x8, x8, #1", ("add", 0)),
        ("aarch64", "fmla v0.4s, v1.4s, v2.s[0]", ("multiply", 4)),
        ("aarch64", "madd x0, x1, x2, x3", ("multiply", 0)),
        ("aarch64", "smlal2 v0.4s, v1.8h, v2.8h", ("multiply", 4)),
        ("aarch64", "unheard x0", ("multiply", 0)),
        ("aarch64", "sshr v0.8h, v0.8h, #8", ("shift", 8)),
        ("aarch64", "ld1r {v0.4s}, [x0]", ("load", 0)),
        ("aarch64", "stp x29, x30, [sp, #-16]!", ("store", 0)),
        ("aarch64", "b.ne #0x10", ("other", 0)),
        ("armv7", "vadd.f32 q0, q1, q2", ("add", 4)),
        ("armv7", "vmax.s8 d0, d1, d2", ("compare", 8)),
        ("armv7", "vmlal.s16 q0, d2, d3", ("multiply", 4)),
        ("armv7", "vaddw.s8 q0, q0, d2", ("add", 8)),
        ("armv7", "vshrn.i32 d0, q1, #16", ("shift", 4)),
        ("armv7", "popeq {r4, pc}", ("load", 0)),
        ("thumb", "vadd.f32 s0, s1, s2", ("add", 1)),
        ("thumb", "lsls r0, r0, #2", ("shift", 0)),
    ],
)
def test_instructions_have_their_class_and_lanes(architecture, instruction, expected):
    mnemonic, operands = instruction.split(" ", 1)
    assert (class_of(architecture, mnemonic), CLASSIFIERS[architecture].lanes(mnemonic, operands)) == expected


@pytest.fixture(scope="module")
def side_by_side(tmp_path_factory):
    """Layers on one input, each with an output of its own."""
    model = parse(
        """m (float[1,8,10,10] x) => (float a, float b, float c, float d, float e) {
            [max] a = ai.tropc.TropicalConv <window="max", channel="max"> (x, w)
            [sum] b = ai.tropc.TropicalConv <window="min", channel="sum"> (x, w)
            [ordinary] c = Conv (x, w)
            [tail] d = ai.tropc.TropicalMatMul <reduce="max"> (x, m)
            [pool] e = MaxPool <kernel_shape=[3,3], strides=[3,3]> (x)
        }""",
        w=normal(4, C, 3, 3) / 8,
        m=normal(10, 15),
    )
    onnx.save(model, path := tmp_path_factory.mktemp("layers") / "m.onnx")

    def layers(target, **options):
        tropc.compile(path, target, output=path.with_suffix(""), **options)
        (profile,) = tropc.profile(path.with_suffix(""), device="emulator")["bundles"]
        return {layer["name"]: layer for layer in profile["layers"]}

    return layers


def test_float_lanes_equal_the_counts_but_for_tails_and_starting_values(side_by_side):
    layers, outputs = side_by_side("arm"), 4 * POSITIONS
    lanes = {name: {k: n for k, n in layer["lanes"].items() if n} for name, layer in layers.items()}
    assert lanes == {
        # A reduction starts from its identity, so it takes one more step than the formula has.
        "max": {"add": outputs * C * K, "compare": layers["max"]["counts"]["compare"] + outputs},
        "sum": {"add": layers["sum"]["counts"]["add"] + outputs, "compare": outputs * C * (K - 1)},
        "ordinary": {"multiply": layers["ordinary"]["counts"]["multiply"]},  # which do the adds too
        "tail": {"add": layers["tail"]["counts"]["add"] * 16 // 15, "compare": 80 * 16 * 10},
        "pool": {"compare": layers["pool"]["counts"]["compare"]},
    }
    assert [name for name, layer in layers.items() if layer["instructions"]["multiply"]] == ["ordinary"]


def test_each_integer_layer_is_charged_for_its_own_work(side_by_side):
    """Its conversion for an output comes last in the graph. Packing and widening add a few steps."""
    layers = side_by_side("arm", precision="int16", input_range=(0, 1))
    for name in ("max", "sum", "pool"):
        counted, executed = (layers[name][key]["compare"] for key in ("counts", "lanes"))
        assert counted <= executed <= 1.2 * counted
    assert layers["ordinary"]["lanes"]["multiply"] == layers["ordinary"]["counts"]["multiply"]
    assert [name for name, layer in layers.items() if layer["instructions"]["multiply"]] == ["ordinary"]


def test_work_that_a_stencil_leaves_out_is_not_counted_as_compiled(build):
    radius = np.hypot(*np.mgrid[-3:4, -3:4])
    windows = {
        "box": np.zeros((15, 15)),
        "disk": np.where(radius <= 3, 0, -np.inf),
        "ring": np.where(np.round(radius) == 3, normal(7, 7), -np.inf),
    }
    nodes = (f'[{n}] {n}_y = ai.tropc.TropicalConv <window="max", channel="max"> (x, {n})' for n in windows)
    model = parse(
        f"m (float[1,1,70,70] x) => (float box_y, float disk_y, float ring_y) {{ {' '.join(nodes)} }}",
        **{name: np.float32(window)[None, None] for name, window in windows.items()},
    )
    (profile,) = tropc.profile(build(model, "arm"), device="emulator")["bundles"]
    for layer in profile["layers"]:
        counts = compiled_counts(layer)
        for kind in ("add", "compare"):
            assert counts[kind] <= layer["lanes"][kind] <= 1.25 * counts[kind] < layer["counts"][kind]
        assert layer["pairs"]["float32"] <= max(counts.values())
    assert compiled_counts(profile["layers"][2])["add"] == 64 * 64 * np.isfinite(windows["ring"]).sum()


@pytest.mark.parametrize("target", ["arm", "armv7", "cortex-m"])
def test_counting_by_block_misses_no_instruction(target, monkeypatch):
    bundle, steps = model_set.MIXED_INT8_MUL_FREE.bundle(target), Counter()
    manifest = read_manifest(bundle)

    class Stepping(tracing.Tracer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._cpu.hook_add(unicorn.UC_HOOK_CODE, lambda *_: steps.update([self.call]))

        def _traced(self, function, *arguments):
            self.call = function, arguments[1]
            return super()._traced(function, *arguments)

    arguments = manifest, read_file(bundle, manifest.library), [model_set.MIXED.input[:1]]
    counted = count_instructions(*arguments)
    monkeypatch.setattr("tropc.profiling.instructions.Tracer", Stepping)
    count_instructions(*arguments)
    assert [sum(each["instructions"].values()) for each in counted] == [
        steps["invoke_layers", layer] for layer in range(len(manifest.layers) + 1)
    ]
    assert not any(each["instructions"]["multiply"] for each in counted)


def test_a_large_model_is_emulated_only_on_request(hostile, monkeypatch):
    def profiled(**options):
        return tropc.profile(hostile, device="emulator", **options)["bundles"][0]

    assert profiled(instructions=False)["instructions"] is None
    monkeypatch.setattr("tropc.profiling.report._MOST_EMULATED_OPERATIONS", 10)
    assert "--instructions" in profiled()["notes"][-1]
    assert profiled(instructions=True)["instructions"]["multiply"]


def test_code_that_the_emulator_cannot_run_keeps_its_other_figures():
    (profile,) = tropc.profile(model_set.TROPICAL.bundle("cortex-m", cpu="cortex-m55"))["bundles"]
    assert (profile["instructions"], profile["estimated_vector_bytes"]) == (None, 16)
    assert "has no Helium" in profile["notes"][-1]
