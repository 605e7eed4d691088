"""Both ARM targets under QEMU, on the oldest CPUs of their families."""

import subprocess

import numpy as np
import pytest

import tropc
from tests import model_set
from tests.backends.test_c_api import COMPILERS
from tests.conftest import require
from tests.embedding.programs import compile_program, fine_grained, run_contracts
from tests.models import normal, parse
from tropc.backends.audit import audit_library
from tropc.backends.link import shared_options
from tropc.backends.targets import TARGETS
from tropc.runtime.status import Status
from tropc.runtime.toolchain import zig

OLDEST = {"arm": ("qemu-aarch64", "cortex-a53"), "armv7": ("qemu-arm", "cortex-a8")}


def on_oldest_cpu(bundle, target, folder, options=""):
    qemu, cpu = OLDEST[target]
    return [require(qemu), "-cpu", cpu + options, compile_program(bundle, target, folder / "contracts")]


@pytest.mark.parametrize("case", model_set.CASES, ids=str)
@pytest.mark.parametrize("target", OLDEST)
def test_the_model_set_gives_the_reference_results(case, target, tmp_path):
    case.check(run_contracts(on_oldest_cpu(case.bundle(target), target, tmp_path), [case.input])[0])


@pytest.mark.parametrize(
    ("target", "cpu", "case"),
    [
        ("arm", "cortex-a53", model_set.TROPICAL),
        ("arm", "cortex-a55", model_set.TROPICAL_INT8),
        ("arm", "cortex-a520", model_set.MIXED_MUL_FREE),
        ("arm", "neoverse-v2", model_set.MIXED_INT8),
        ("armv7", "cortex-a76", model_set.MIXED),
    ],
    ids=str,
)
def test_a_bundle_for_a_newer_core_runs_on_the_oldest(target, cpu, case, tmp_path):
    command = on_oldest_cpu(case.bundle(target, cpu=cpu), target, tmp_path)
    case.check(run_contracts(command, [case.input])[0])


def test_no_pattern_lets_in_an_instruction_of_a_newer_core(build, tmp_path):
    """LLVM knows one instruction for each of these, on the newest cores."""
    text = """m (float[1,16] x) => (float[1,16] whole, float[1,16] larger) {
        integers = Cast <to=6> (x)  whole = Cast <to=1> (integers)
        raised = Add (x, one)  a = Abs (x)  b = Abs (raised)  larger = Max (a, b)
    }"""
    bundle, x = (
        build(parse(text, one=np.float32(1)), "arm", cpu="olympus"),
        np.arange(-8, 8, dtype=np.float32) * 0.75,
    )
    outputs, _ = run_contracts(on_oldest_cpu(bundle, "arm", tmp_path), [x[None]])
    np.testing.assert_array_equal(
        np.frombuffer(outputs, np.float32), np.r_[np.trunc(x), np.maximum(abs(x), abs(x + 1))]
    )


def test_threads_change_no_bit_on_armv7_where_some_meet_denormals(build, tmp_path):
    """Each thread repeats its own share on the scalar unit, or does not."""
    text = """m (float[N,2,12,9] x) => (y) {
        a = ai.tropc.TropicalConv <window="max", channel="min"> (x, w)  y = Neg (a)
    }"""
    w, x = normal(5, 2, 3, 3).round(), normal(2, 2, 12, 9)
    x[:, :, :5] *= np.float32(1e-40)
    with fine_grained():
        bundle = build(parse(text, w=w), "armv7")
    outputs, shared = run_contracts(on_oldest_cpu(bundle, "armv7", tmp_path), [x])
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    want = -(windows[:, None] + w[:, :, None, None]).max((-2, -1)).min(2)
    assert ((want != 0) & (abs(want) < 1e-38)).any()
    np.testing.assert_array_equal(np.frombuffer(outputs, np.float32), want.ravel())
    assert shared > 0


def test_a_nan_has_the_same_bits_on_armv7_whether_or_not_its_thread_meets_a_denormal(build, tmp_path):
    with fine_grained():
        bundle = build(parse("m (float[N,1024] x) => (y) { y = Add (x, x) }"), "armv7")
    x = np.full((1, 1024), 0xFFC01234, np.uint32).view(np.float32)
    x[0, 0] = 1e-40
    outputs, shared = run_contracts(on_oldest_cpu(bundle, "armv7", tmp_path), [x])
    np.testing.assert_array_equal(np.frombuffer(outputs, np.float32), (x + x).ravel())
    assert shared > 0


@pytest.mark.parametrize(
    "options", [shared_options("f.so", TARGETS["arm"]), ["-o", "f.so", "-static", "-ef"]]
)
def test_every_link_avoids_the_address_erratum_of_the_cortex_a53(tmp_path, options):
    code = ".balign 4096; .rept 1022; nop; .endr; adrp x0, word; ldr x1, [x1]; ldr x0, [x0, :lo12:word]; ret"
    (tmp_path / "f.s").write_text(f".type f, %function; f: {code}; .size f, . - f; .data; word: .quad 0\n")
    subprocess.run([require(COMPILERS["arm"]), "-c", "f.s"], cwd=tmp_path, check=True)
    zig("ld.lld", *options, "f.o", folder=tmp_path)
    audit = audit_library((tmp_path / "f.so").read_bytes())
    assert len(audit.functions["f"].callees) == 1
    assert audit.is_multiplication_free("f")


def test_a_32_bit_cpu_without_neon_gets_a_status(tmp_path):
    bundle, program = model_set.TROPICAL.bundle("armv7"), tmp_path / "example"
    compiler = [require(COMPILERS["armv7"]), "-static", "-o", program]
    subprocess.run([*compiler, bundle / "example.c", bundle / "libnet.a"], check=True)
    result = subprocess.run(
        [require("qemu-arm"), "-cpu", "cortex-a9,neon=off", program], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert f"status {Status.UNSUPPORTED_CPU.value}" in result.stderr


def test_a_core_without_neon_is_refused(tmp_path):
    with pytest.raises(tropc.TropcError, match="arm1176jzf-s has no NEON"):
        tropc.compile(model_set.TROPICAL.file, "armv7", cpu="arm1176jzf-s", output=tmp_path)
