"""What the C around the kernels says, and what it costs."""

import ctypes
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from tests import models
from tests.backends.test_audit import PLANTED, plant
from tests.conftest import require
from tests.embedding.programs import compile_program, run_contracts
from tropc.backends import targets
from tropc.backends.audit import CALLS_PARALLEL_FOR
from tropc.inspection import audit_bundle
from tropc.runtime.library import Library
from tropc.runtime.status import MESSAGES, Status

INDIRECT_CALLS = {"x86": "ffd0", "arm": "00003fd6"}
MIXED_TYPES = """m (float[N,2,3] x, bool flag, int64[0] none) => (int16[N,3,2] y, bool other) {
    a = Transpose <perm=[0,2,1]> (x)
    y = Cast <to=5> (a)
    other = Not (flag)
}"""


class TensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("shape", ctypes.POINTER(ctypes.c_size_t)),
        *((field, ctypes.c_size_t) for field in ("rank", "elements", "bytes")),
        *((field, ctypes.c_int32) for field in ("dtype", "batched")),
    )


def function_sizes(file):
    listing = subprocess.check_output([require("llvm-nm-19"), "-S", "-t", "d", file], text=True)
    rows = (line.split() for line in listing.splitlines())
    return {row[3]: int(row[1]) for row in rows if len(row) == 4 and row[2] in "tT"}


def test_a_bundle_describes_its_tensors_and_statuses(build):
    library = Library("net", (build(models.parse(MIXED_TYPES)) / "libnet.so").read_bytes())

    def described(side):
        info, index = TensorInfo(), 0
        while library.function(f"net_describe_{side}", 2)(index, ctypes.byref(info)) == Status.OK:
            yield info.name, info.shape[: info.rank], info.elements, info.bytes, info.dtype, info.batched
            index += 1

    assert [*described("input"), *described("output")] == [
        (b"x", [1, 2, 3], 6, 24, 1, 1),
        (b"flag", [], 1, 1, 9, 0),
        (b"none", [0], 0, 0, 7, 0),
        (b"y", [1, 3, 2], 6, 12, 5, 1),
        (b"other", [], 1, 1, 9, 0),
    ]
    message = library.function("net_status_message", 1, ctypes.c_char_p)
    assert {status: message(int(status)).decode() for status in Status} == MESSAGES
    assert message(1000) == b"unknown status"


@pytest.mark.parametrize("target", ["x86", "arm"])
def test_the_runtime_adds_under_8_kb_of_code(varied, target):
    """With the pool and every way of sharing work, but without the model's own task tables."""
    sizes = function_sizes(varied[target] / "libnet.so")
    glue = sum(size for name, size in sizes.items() if not re.search("kernel|run_loops|run_slice", name))
    pool = subprocess.check_output(
        [require("llvm-size-19"), "-A", varied[target] / "libtropc_pool.so"], text=True
    )
    (pool_code,) = (int(line.split()[1]) for line in pool.splitlines() if line.startswith(".text"))
    assert 2000 < glue + pool_code < 8000


def test_a_linker_drops_the_entry_points_that_go_unused(bundles, tmp_path):
    bundle, program = bundles["native"], tmp_path / "example"
    sources = bundle / "example.c", bundle / "libnet.a"
    subprocess.run([require("cc"), *sources, "-Wl,--gc-sections", "-o", program], check=True)
    kept = function_sizes(program)
    assert "net_run" in kept
    assert not {"net_invoke", "net_invoke_layers", CALLS_PARALLEL_FOR} & set(kept)


def test_misaligned_tensors_are_copied_on_a_target_that_needs_it(build, monkeypatch, tmp_path):
    strict = replace(targets.TARGETS["x86"], misaligned_tensors="copied", threads=False)
    monkeypatch.setitem(targets.TARGETS, "x86", strict)
    bundle, x = build(models.parse(MIXED_TYPES), "x86"), 10 * models.normal(3, 2, 3)
    assert not [name for name in function_sizes(bundle / "libnet.so") if "share" in name or "work" in name]
    program = compile_program(bundle, "x86", tmp_path / "contracts")
    outputs, _ = run_contracts([require("qemu-x86_64"), program], [x, np.array([False])])
    assert outputs == x.transpose(0, 2, 1).astype(np.int16).tobytes() + b"\1"


@pytest.mark.parametrize("target", ["x86", "arm"])
def test_the_audit_allows_one_call_into_the_parallel_for_and_nothing_else(bundle_copy, target):
    bundle = bundle_copy(target)
    original, multiply = (bundle / "libnet.so").read_bytes(), next(iter(PLANTED[target].values()))
    assert CALLS_PARALLEL_FOR in function_sizes(bundle / "libnet.so")
    assert audit_bundle(bundle)["passed"]
    indirect = INDIRECT_CALLS[target]
    for function, code in (
        (CALLS_PARALLEL_FOR, indirect),
        (CALLS_PARALLEL_FOR, multiply),
        ("net_invoke", indirect),
    ):
        (bundle / "libnet.so").write_bytes(original)
        plant(bundle, function, bytes.fromhex(code))
        assert [failure.split(":")[0] for failure in audit_bundle(bundle)["failures"]][:1] == [function]
