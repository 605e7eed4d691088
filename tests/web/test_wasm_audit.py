"""The audit of a WebAssembly module, against llvm-objdump and an assembler, and with planted multiplies."""

import re

import pytest
import wasmtime

import tropc
from tests import model_set
from tests.backends.test_audit import mnemonics as listed_by_llvm
from tropc.backends import extrema
from tropc.backends.audit import audit_library
from tropc.backends.instructions.wasm32 import MNEMONICS, WASM32
from tropc.backends.wasm_module import functions_of
from tropc.errors import CheckFailedError
from tropc.inspection import audit_bundle

MULTIPLIES = re.compile("mul|div|rem_|dot|sqrt|madd")
# Each is as long as f32x4.add, whose place it takes.
PLANTED = {
    "f32x4.mul": "fde601",
    "i32x4.dot_i16x8_s": "fdba01",
    "i16x8.q15mulr_sat_s": "fd8201",
    "i32.mul": "6c 01 01",
    "i32.rem_u": "70 01 01",
    "call_indirect": "11 00 00",
    "call to an unknown place": "10 ff7f",
    ".byte": "fd8502",  # f32x4.relaxed_madd
}
# In the text format, by the form of a mnemonic. The values are the opcodes of multiplies.
OPERANDS = {
    r".*\.(load|store)\d+_lane": "offset=13932 108",
    r".*\.(load|store).*": "offset=13932",
    r"br_table": "108 126 148",
    r"call_indirect": "(type 108)",
    r"br|br_if|call|(local|global)\..*|.*_lane(_[su])?|[if](32|64)\.const": "108",
    r"v128\.const": "i8x16" + " 108" * 16,
    r"i8x16\.shuffle": " 108" * 16,
    r".*": "",
}


@pytest.mark.parametrize("file", ["net.wasm", "libnet.a"])
@pytest.mark.parametrize(
    ("case", "vector_code"),
    [
        (model_set.TROPICAL, "f32x4.pmax"),
        (model_set.TROPICAL_INT8, "i8x16.add"),
        (model_set.MIXED_MUL_FREE, "f32x4.add"),
        (model_set.MIXED_INT8_MUL_FREE, "i32x4.shr_s"),
    ],
    ids=str,
)
def test_llvm_finds_vector_code_and_no_multiply(case, vector_code, file):
    found = listed_by_llvm(case.bundle("wasm") / file)
    assert not list(filter(MULTIPLIES.search, found))
    assert vector_code in found


@pytest.mark.parametrize(
    ("case", "product"),
    [(model_set.MIXED, "f32x4.mul"), (model_set.MIXED_INT8, "i32x4.dot_i16x8_s")],
    ids=str,
)
def test_the_audit_counts_what_llvm_counts(case, product):
    found, report = listed_by_llvm(case.bundle("wasm") / "net.wasm"), audit_bundle(case.bundle("wasm"))
    assert report["passed"]
    assert product in found
    assert report["multiplies"] == len(list(filter(MULTIPLIES.search, found))) > 0
    assert sum(kernel["instructions"] for kernel in report["kernels"]) == len(found)
    multiplying = {layer for k in report["kernels"] if k["multiplies"] for layer in k["layers"]}
    assert multiplying == {"ordinary", "dense"}


def test_the_decoder_reads_back_every_instruction_that_it_knows():
    lines = [
        f"{mnemonic} {next(text for form, text in OPERANDS.items() if re.fullmatch(form, mnemonic))}"
        for mnemonic in MNEMONICS
    ]
    ((_, code),) = functions_of(bytes(wasmtime.wat2wasm(f"(module (func $all {' '.join(lines)} end end))")))
    assert [mnemonic for mnemonic, _ in WASM32.decode(code, 0)] == [*MNEMONICS, *["end"] * 3]
    suspect = {mnemonic for mnemonic in MNEMONICS if not WASM32.harmless.fullmatch(mnemonic)}
    assert suspect == {"call_indirect", *filter(MULTIPLIES.search, MNEMONICS)}


@pytest.mark.parametrize("mnemonic", PLANTED)
def test_a_planted_instruction_fails_the_audit(bundle_copy, mnemonic):
    bundle = bundle_copy("wasm")
    module, add = (bundle / "net.wasm").read_bytes(), bytes.fromhex("fde401")
    victim, code = next((name, code) for name, code in functions_of(module) if add in code)
    planted = code.replace(add, bytes.fromhex(PLANTED[mnemonic]), 1)
    (bundle / "net.wasm").write_bytes(module.replace(code, planted, 1))
    assert audit_bundle(bundle)["failures"] == [f"{victim}: 1 x {mnemonic}"]


def test_a_function_that_calls_a_multiplying_one_is_not_free():
    text = """(module (func $clean nop) (func $caller call $clean call $product) (func $user call $clean)
        (func $product i32.const 2 i32.const 3 i32.mul drop))"""
    audit = audit_library(bytes(wasmtime.wat2wasm(text)))
    assert list(filter(audit.is_multiplication_free, audit.functions)) == ["clean", "user"]


def test_a_compile_that_emits_a_multiply_writes_no_bundle(tropical_file, tmp_path, monkeypatch):
    monkeypatch.setitem(extrema.COMBINE, "add", extrema.COMBINE["multiply"])
    with pytest.raises(CheckFailedError, match=r"net_kernel\d+_simd128: \d+ x f32x4.mul"):
        tropc.compile(tropical_file, "wasm", output=tmp_path / "net")
    assert not (tmp_path / "net").exists()


@pytest.mark.parametrize(
    ("text", "cut", "reason"),
    [
        ("(module)", 0, "no machine code"),
        ("(module (func nop))", 0, "stripped"),
        ('(module (import "a" "b" (func)) (func $f call 0))', 0, "imports"),
        ("(module (func $f nop))", 3, "cut short"),
    ],
)
def test_a_module_that_tropc_did_not_write_is_refused(text, cut, reason):
    module = bytes(wasmtime.wat2wasm(text))
    with pytest.raises(tropc.TropcError, match=reason):
        audit_library(module[: len(module) - cut])
