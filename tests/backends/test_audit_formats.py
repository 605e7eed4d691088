"""The audit of Mach-O and PE libraries, checked by llvm-objdump and by planted multiplies."""

import re
import shutil
import subprocess

import pytest

from tests import model_set
from tests.backends.test_audit import MULTIPLIES, PLANTED
from tests.conftest import require
from tropc.backends.binaries import read_code
from tropc.inspection import audit_bundle
from tropc.runtime.manifest import read_manifest

MULTIPLY = {"aarch64": ("fmul", PLANTED["arm"]["fmul"]), "x86_64": ("mulps", PLANTED["x86"]["mulps"])}


def disassembly(library):
    every_architecture = ["--macho", "--arch=all"] * (library.suffix == ".dylib")
    command = [require("llvm-objdump-19"), "-d", "--no-show-raw-insn", *every_architecture, library]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("case", [model_set.MIXED, model_set.MIXED_MUL_FREE], ids=str)
@pytest.mark.parametrize("target", ["ios", "macos", "windows"])
def test_the_audit_counts_the_multiplies_that_llvm_counts(target, case):
    bundle = case.bundle(target)
    listing = "".join(disassembly(bundle / file) for file in read_manifest(bundle).libraries)
    found, report = re.findall(r"^\s*[0-9a-f]+:\s+(\S+)", listing, re.MULTILINE), audit_bundle(bundle)
    assert len(found) > 100
    assert report["passed"]
    assert report["multiplies"] == len(list(filter(MULTIPLIES.search, found)))
    assert report["multiplication_free"] == (not report["multiplies"]) == case.mul_free
    assert not re.search(r"\b[wx]18\b", listing), "Apple reserves this register"


@pytest.mark.parametrize(
    ("target", "library", "architecture"),
    [
        ("ios", "libnet.dylib", "aarch64"),
        ("ios", "libnet-simulator.dylib", "aarch64"),
        ("macos", "libnet.dylib", "aarch64"),
        ("macos", "libnet.dylib", "x86_64"),
        ("windows", "net.dll", "x86_64"),
    ],
)
def test_a_multiply_planted_in_any_slice_fails_the_audit(tmp_path, target, library, architecture):
    bundle = shutil.copytree(model_set.MIXED_MUL_FREE.bundle(target), tmp_path / "net")
    content = (bundle / library).read_bytes()
    (code,) = (each for each in read_code(content) if each.architecture == architecture)
    victim = max((s for s in code.stretches if "kernel" in s.function), key=lambda s: len(s.code))
    mnemonic, planted = MULTIPLY[architecture]
    planted = bytes.fromhex(planted)
    (bundle / library).write_bytes(content.replace(victim.code, planted + victim.code[len(planted) :]))
    (failed,) = (kernel for kernel in audit_bundle(bundle)["kernels"] if not kernel["passed"])
    assert (failed["name"], failed["mnemonics"][mnemonic]) == (victim.function, 1)
