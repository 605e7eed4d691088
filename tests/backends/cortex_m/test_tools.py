"""What the commands do with a microcontroller's bundle."""

import numpy as np
import pytest
import unicorn

import tropc
from tests.backends.cortex_m.test_firmware import bundle_for
from tests.model_set import MIXED, MIXED_INT8_MUL_FREE, TROPICAL, TROPICAL_INT8
from tests.models import normal, parse
from tropc.cli import output
from tropc.runtime import load
from tropc.runtime.emulator import EmulatorDevice
from tropc.runtime.manifest import read_manifest


def stack_used(bundle, arrays):
    """By `net_run` in the emulator, with the arguments that it is given there."""
    manifest, written = read_manifest(bundle), set()
    device = EmulatorDevice(manifest, (bundle / manifest.library).read_bytes())
    top = device._stack_top
    with device._mapped(manifest.arena_bytes, *(array.nbytes for array in arrays)) as addresses:
        for address, array in zip(addresses[1:], arrays, strict=True):
            device._cpu.mem_write(address, array.tobytes())
        device._cpu.hook_add(
            unicorn.UC_HOOK_MEM_WRITE, lambda *write: written.add(write[2]), begin=top - 65536, end=top
        )
        assert device._call("run", addresses) == 0
    return max(written) + 4 - min(written)


@pytest.mark.parametrize("core", ["cortex-m0", "cortex-m4"])
@pytest.mark.parametrize("case", [TROPICAL, TROPICAL_INT8, MIXED_INT8_MUL_FREE], ids=str)
def test_the_emulator_runs_within_the_stated_stack(case, core):
    bundle = bundle_for(case, core)
    case.check(load(bundle)(case.input))
    assert stack_used(bundle, [case.input, case.expected]) <= read_manifest(bundle).footprint["stack_bytes"]


def test_the_stack_has_room_for_very_many_arguments(build):
    inputs = ", ".join(f"float[1] x{number}" for number in range(130))
    bundle = build(parse(f"m ({inputs}) => (y) {{ y = Max (x0, x129) }}"), "cortex-m")
    assert stack_used(bundle, [normal(1)] * 131) <= read_manifest(bundle).footprint["stack_bytes"]


def test_profile_counts_what_qemu_executes(on_board):
    case = MIXED_INT8_MUL_FREE
    bundle = bundle_for(case, "cortex-m4")
    (profile,) = tropc.profile(bundle)["bundles"]
    assert profile["instructions"]["multiply"] == 0
    executed = on_board(bundle, "cortex-m4", case.input[:1]).instructions
    assert sum(profile["instructions"].values()) == pytest.approx(executed, rel=0.03)


def test_verify_and_the_summary():
    bundle = bundle_for(MIXED, "cortex-m0")
    assert tropc.verify(bundle, MIXED.file).passed
    summary = " ".join(map(str, output.compiled(read_manifest(bundle).as_json() | {"bundle": "net"})))
    for line in ("Flash {flash_bytes:,} bytes", "RAM {ram_bytes:,} bytes", "stack at most {stack_bytes:,}"):
        assert line.format(**read_manifest(bundle).footprint) in summary


@pytest.mark.parametrize(("core", "mul_free", "size"), [("cortex-m0", False, 1), ("cortex-m4", True, 2)])
def test_int8_weights_are_stored_once_and_narrow(build, core, mul_free, size):
    w = np.sign(normal(256, 13)) * np.float32(0.75)  # two terms; tiles leave a last column of one
    model = parse("m (float[1,256] x) => (y) { y = MatMul (x, w) }", w=w)
    bundle = build(model, "cortex-m", cpu=core, precision="int8", mul_free=mul_free, input_range=(0, 1))
    assert size * w.size <= read_manifest(bundle).weight_bytes < 1.1 * size * w.size


def test_a_model_beyond_the_address_space_is_refused(build):
    with pytest.raises(tropc.TropcError, match="room for 2 GiB"):
        build(parse("m (int64[268435456] x) => (y) { y = Neg (x) }"), "cortex-m")


def test_helium_is_refused_by_the_emulator():
    with pytest.raises(tropc.TropcError, match=r"no Helium.*qemu-system-arm.*cortex-m33"):
        load(bundle_for(MIXED, "cortex-m55"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": "esp32"}, "Known CPUs: cortex-m0, "),
        ({"cpu": "Cortex-M4"}, "Did you mean cortex-m4"),
        ({"cpu": "cortex-a53"}, "belongs to --target arm or armv7"),
        ({"cpu": "cortex-m3+nofp"}, "takes no suffix"),
        ({"cpu": "cortex-m4+nodsp"}, r"no option '\+nodsp'. It takes \+nofp\."),
        ({"precision": "fp16"}, "fp16"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(tropc.TropcError, match=message):
        tropc.compile(TROPICAL.file, "cortex-m", output=tmp_path, **options)
