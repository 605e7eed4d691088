"""The C API under guard pages, sanitizers and old CPUs. `contracts.c` says what each run checks."""

import platform
import subprocess
from importlib.resources import files

import numpy as np
import pytest
from onnx.inliner import inline_local_functions
from onnx.reference import ReferenceEvaluator

from tests import model_set
from tests.conftest import require
from tests.embedding.programs import compile_program, run_contracts, sanitized, varied_inputs, varied_model
from tropc.backends.glue import ENTRY_POINTS
from tropc.frontend.operators import attach_functions
from tropc.runtime import load
from tropc.runtime.manifest import read_manifest
from tropc.runtime.status import Status
from tropc.runtime.toolchain import C_SOURCES, zig

ZIG_HEADERS = files("ziglang") / "lib/include"
HOOKS = {
    "address,undefined": ["__asan_report", "__ubsan_handle"],
    "thread": ["__tsan_write", "__tsan_atomic"],
}


def as_bytes(arrays):
    return b"".join(array.tobytes() for array in arrays)


def test_a_finely_shared_model_matches_onnx(varied):
    x, picks = (array[:6] for array in varied_inputs())
    reference = ReferenceEvaluator(inline_local_functions(attach_functions(varied_model())))
    wanted = reference.run(None, {"x": x, "picks": picks})
    for got, want in zip(load(varied["native"], threads=2)(x, picks), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
    source = (varied["native"] / ENTRY_POINTS).read_text()
    assert all(call in source for call in ("share_slices(call", "share_loops(call"))


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_runtime_is_clean_under_sanitizers(varied, tmp_path, sanitizers):
    """The glue needs clang, and zig has no sanitizers' libraries, so the system's compiler links them."""
    bundle, flags = varied["native"], [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-O1", "-g"]
    zig(
        *(
            "clang",
            "-target",
            f"{platform.machine()}-linux-gnu",
            "-std=c23",
            "-fPIC",
            "-ffreestanding",
            *flags,
        ),
        *("-fno-sanitize=function", "-isystem", str(ZIG_HEADERS), "-I", str(C_SOURCES)),
        *("-c", str(bundle / ENTRY_POINTS), "-o", "glue.o"),
        folder=tmp_path,
    )
    hooks = subprocess.check_output([require("llvm-nm-19"), "-u", tmp_path / "glue.o"], text=True)
    assert all(hook in hooks for hook in HOOKS[sanitizers])
    kernels = bundle / f"{read_manifest(bundle).instruction_sets[0]}.o"
    sources = bundle / "tropc_pool.c", tmp_path / "glue.o", kernels
    program = compile_program(bundle, "native", tmp_path / "contracts", *sources, flags=flags)
    command = sanitized(program)
    for inputs in (varied_inputs(), varied_inputs(batch=1)):
        outputs, shared = run_contracts(command, inputs)
        assert outputs == as_bytes(load(bundle)(*inputs))
        assert shared > 0
    run_contracts(command, varied_inputs(picks=(0, 5)), Status.INDEX_OUT_OF_RANGE)


@pytest.mark.parametrize(
    ("target", "emulator", "cpu"),
    [
        ("arm", "qemu-aarch64", "cortex-a53"),
        ("x86", "qemu-x86_64", "qemu64"),
    ],
)
def test_threads_change_no_bit_on_the_oldest_cpus(varied, tmp_path, target, emulator, cpu):
    program, inputs = compile_program(varied[target], target, tmp_path / "contracts"), varied_inputs(batch=3)
    outputs, shared = run_contracts([require(emulator), "-cpu", cpu, program], inputs)
    want = np.frombuffer(as_bytes(load(varied["native"])(*inputs)), np.float32)
    np.testing.assert_allclose(np.frombuffer(outputs, np.float32), want, atol=1e-5)
    assert shared > 0


@pytest.mark.parametrize("case", model_set.CASES, ids=str)
def test_the_model_set_runs_on_x86_with_and_without_avx2(case, tmp_path):
    program, qemu = compile_program(case.bundle("x86"), "x86", tmp_path / "contracts"), require("qemu-x86_64")
    here = [[]] if platform.machine() == "x86_64" else []
    for emulator in ([qemu, "-cpu", "qemu64"], [qemu, "-cpu", "Haswell"], *here):
        outputs, shared = run_contracts([*emulator, program], [case.input])
        case.check(outputs)
        assert shared == 0, "a small model stays on the calling thread"


def test_a_cpu_bundle_gives_a_status_if_any_one_of_its_extensions_is_missing(tmp_path):
    case, qemu = model_set.MIXED, require("qemu-x86_64")
    program = compile_program(case.bundle("x86", cpu="haswell"), "x86", tmp_path / "contracts")
    case.check(run_contracts([qemu, "-cpu", "Haswell", program], [case.input])[0])
    for missing in ("avx2", "fma", "bmi2", "movbe", "popcnt", "xsave"):
        run_contracts([qemu, "-cpu", f"Haswell,-{missing}", program], [case.input], Status.UNSUPPORTED_CPU)
