"""The claim "multiplication-free", checked by llvm-objdump, and the audit's power to refute it."""

import io
import re
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

import tropc
from tests import models
from tests.conftest import require
from tropc.backends import extrema
from tropc.backends.audit import audit_library
from tropc.errors import CheckFailedError
from tropc.inspection import audit_bundle

MULTIPLIES = re.compile("mul|madd|msub|mneg|ml[as]|dot|dpp|vpdp|div|sqrt|rcp|recp")
PLANTED = {
    "x86": {
        "imul": "0fafc0 90",
        "mulps": "0f59c0 90",
        "vfmadd231ps": "c4e279b8c0 909090",
        "div": "f7f1 9090",
        "pmaddwd": "660ff5c0",
        "fyl2x": "d9f1 9090",
        "call to an unknown place": "ffd0 9090",
    },
    "arm": {
        "mul": "007c019b",
        "fmul": "00dc216e",
        "fmla": "00cc214e",
        "udiv": "0008c19a",
        "sdot": "0094814e",
        "blr": "00003fd6",
        ".byte": "ffffffff",
    },
}


def mnemonics(library):
    listing = subprocess.check_output(
        [require("llvm-objdump-19"), "-d", "--no-show-raw-insn", library], text=True
    )
    found = re.findall(r"^\s*[0-9a-f]+:\s+(\S+)", listing, re.MULTILINE)
    assert len(found) > 100
    assert "<unknown>" not in found
    return [mnemonic for mnemonic in found if mnemonic != "lock"]  # a prefix, which LLVM lists by itself


def plant(bundle, function, code):
    """Overwrite the start of a function in the bundle's shared library."""
    library = bytearray((bundle / "libnet.so").read_bytes())
    elf = ELFFile(io.BytesIO(library))
    (symbol,) = elf.get_section_by_name(".symtab").get_symbol_by_name(function)
    (offset,) = elf.address_offsets(symbol["st_value"])
    library[offset : offset + len(code)] = code
    (bundle / "libnet.so").write_bytes(library)


@pytest.mark.parametrize("file", ["libnet.so", "libnet.a"])
@pytest.mark.parametrize("target", ["native", "x86", "arm"])
def test_llvm_finds_no_multiply_in_a_tropical_model(bundles, target, file):
    found = mnemonics(bundles[target] / file)
    assert not list(filter(MULTIPLIES.search, found))
    assert {"vmaxps", "maxps", "fmax"} & set(found)


@pytest.mark.parametrize("target", ["x86", "arm"])
def test_the_audit_counts_what_llvm_counts(build, target):
    bundle = build(models.paper_network(), target)
    found, report = mnemonics(bundle / "libnet.so"), audit_bundle(bundle)
    assert report["passed"]
    assert not report["multiplication_free"]
    assert report["multiplies"] == len(list(filter(MULTIPLIES.search, found))) > 0
    assert sum(kernel["instructions"] for kernel in report["kernels"]) == len(found)
    assert {layer for k in report["kernels"] if k["multiplies"] for layer in k["layers"]} == {"dense"}


@pytest.mark.parametrize(("target", "mnemonic"), [(t, mnemonic) for t in PLANTED for mnemonic in PLANTED[t]])
def test_a_planted_instruction_fails_the_audit(bundle_copy, target, mnemonic):
    bundle = bundle_copy(target)
    clean = audit_bundle(bundle)
    assert clean["passed"]
    victim = next(kernel["name"] for kernel in clean["kernels"] if "wide" in kernel["layers"])
    plant(bundle, victim, bytes.fromhex(PLANTED[target][mnemonic]))
    report = audit_bundle(bundle)
    assert not report["passed"]
    (failed,) = (kernel for kernel in report["kernels"] if not kernel["passed"])
    assert failed["name"] == victim
    assert mnemonic in failed["mnemonics"]


def test_a_multiply_in_the_entry_point_fails_the_audit(bundle_copy):
    bundle = bundle_copy("arm")
    plant(bundle, "net_run", bytes.fromhex(PLANTED["arm"]["mul"]))
    assert audit_bundle(bundle)["failures"] == ["net_run: 1 x mul"]


def test_a_changed_static_library_fails_the_audit(bundle_copy):
    archive = bundle_copy("arm") / "libnet.a"
    archive.write_bytes(archive.read_bytes()[:-4] + bytes.fromhex(PLANTED["arm"]["fmul"]))
    assert not audit_bundle(archive.parent)["passed"]


def test_a_tropical_kernel_may_not_call_an_ordinary_one(build):
    bundle = build(models.paper_network(), "arm")
    kernels = {
        layer: kernel["name"] for kernel in audit_bundle(bundle)["kernels"] for layer in kernel["layers"]
    }
    table = ELFFile(io.BytesIO((bundle / "libnet.so").read_bytes())).get_section_by_name(".symtab")
    caller, callee = (table.get_symbol_by_name(kernels[layer])[0]["st_value"] for layer in ("first", "dense"))
    branch_and_link = 0x94000000 | (callee - caller) // 4 % 2**26
    plant(bundle, kernels["first"], branch_and_link.to_bytes(4, "little"))
    assert audit_bundle(bundle)["failures"] == [f"{kernels['first']}: calls {kernels['dense']}"]


def test_a_compile_that_emits_a_multiply_writes_no_bundle(tropical_file, tmp_path, monkeypatch):
    monkeypatch.setitem(extrema.COMBINE, "add", extrema.COMBINE["multiply"])
    with pytest.raises(CheckFailedError, match=r"net_kernel\d+_neon: \d+ x fm"):
        tropc.compile(tropical_file, "arm", output=tmp_path / "net")
    assert not (tmp_path / "net").exists()


def test_a_multiplying_activation_stays_out_of_a_tropical_kernel(build):
    text = """m (float[1,2,9] x) => (float[1,3,7] y) {
        [tropical] a = ai.tropc.TropicalConv <window="max", channel="sum"> (x, w)
        [leaky] y = LeakyRelu (a)
    }"""
    report = audit_bundle(build(models.parse(text, w=models.normal(3, 2, 3))))
    assert {layer for k in report["kernels"] if k["multiplies"] for layer in k["layers"]} == {"leaky"}


@pytest.mark.parametrize("content", [b"", b"not a library", b"\x7fELF" + bytes(200)])
def test_what_is_not_a_library_is_refused(content):
    with pytest.raises(tropc.TropcError):
        audit_library(content)
