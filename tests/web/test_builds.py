"""The three builds of a wasm bundle's tropical kernels, and the choice among them."""

import re

import numpy as np
import pytest

from tests import model_set
from tests.backends.test_properties import check_cases
from tests.random_layers import random_conv, random_matmul, side_by_side
from tests.web.node import in_node
from tropc.backends.instructions.wasm32 import WASM32
from tropc.backends.wasm_module import functions_of
from tropc.runtime.manifest import read_manifest
from tropc.runtime.network import Network
from tropc.runtime.wasm import WasmDevice


@pytest.mark.parametrize("draw", [random_conv, random_matmul])
def test_each_build_matches_the_formula(build, draw):
    random = np.random.default_rng(0)
    cases = [draw(random) for _ in range(8)]
    bundle = build(side_by_side(cases), "wasm")
    manifest = read_manifest(bundle)
    instance = WasmDevice(manifest, (bundle / "net.wasm").read_bytes()).new_instance()
    for number in range(len(manifest.instruction_sets)):
        instance.call("force_set", number)
        check_cases(Network(manifest, instance, "local", 1), cases, random)


def test_the_builds_compare_as_they_should_and_share_other_kernels():
    def comparisons(case):
        found = {}
        for name, code in functions_of((case.bundle("wasm") / "net.wasm").read_bytes()):
            if variant := re.search("_simd128_(.*)", name):
                mnemonics = {mnemonic for mnemonic, _ in WASM32.decode(code, 0) if "max" in mnemonic}
                found.setdefault(variant[1], set()).update(mnemonics)
        return found

    found = comparisons(model_set.TROPICAL)
    assert found["arm"] == {"f32x4.max"}
    assert found["split"] >= {"f32x4.pmax", "i32x4.max_s"}
    assert not comparisons(model_set.MIXED_INT8)


@pytest.mark.parametrize(
    ("milliseconds", "chosen", "timed"),
    [((5, 4), 2, 16), ((4, 5), -1, 16), ((5, 4.9), -1, 16), ((0.5, 0.25), 2, 80), ((0, 0), -1, 4000)],
)
def test_the_loader_keeps_the_quicker_build(milliseconds, chosen, timed):
    """The clock is one that only the usual build and the split one advance, each by its own time."""
    script = """
        let [build, clock, readings] = [-1, 0, 0];
        const { instantiate } = WebAssembly;
        WebAssembly.instantiate = async (module) => {
          const { exports } = await instantiate(module);
          const net_run_batch = (...pointers) => {
            clock += given.milliseconds[build < 0 ? 0 : 1];
            return exports.net_run_batch(...pointers);
          };
          const net_force_set = (set) => exports.net_force_set((build = set));
          return { exports: { ...exports, net_run_batch, net_force_set } };
        };
        const [net, x] = [await load(), Float32Array.from(given.x)];
        performance.now = () => (readings++, clock);
        const results = new Set(Array.from({ length: 1400 }, () => net.run(x).join()));
        return [build, readings / 2, results.size];
    """
    case = model_set.TROPICAL
    got = in_node(case.bundle("wasm"), script, milliseconds=milliseconds, x=case.input.ravel().tolist())
    assert got == [chosen, timed, 1]
