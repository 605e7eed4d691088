"""The audit of Thumb code, against llvm-objdump and against planted multiplies."""

import io
import re
import shutil
import subprocess
from collections import Counter

import pytest
from elftools.elf.elffile import ELFFile

from tests.backends.cortex_m.test_firmware import bundle_for
from tests.conftest import require
from tests.model_set import MIXED, MIXED_INT8, MIXED_INT8_MUL_FREE, MIXED_MUL_FREE
from tests.models import normal, parse
from tropc.backends.cortex_m import tile
from tropc.backends.instructions.cortex_m import with_helium
from tropc.errors import CheckFailedError, TropcError
from tropc.inspection import audit_bundle
from tropc.runtime.manifest import read_manifest

CORES = ["cortex-m0", "cortex-m4", "cortex-m55"]
MULTIPLIES = re.compile(r"mul|ml[as]|div|fn?m[as]|smu[as]d|sqrt|umaal")


def disassembled(bundle):
    """The mnemonics of each function, without its constants."""
    command = [
        require("llvm-objdump-19"),
        "-d",
        "--no-show-raw-insn",
        "--mcpu=cortex-m55",
        bundle / "net.elf",
    ]
    text = subprocess.check_output([*command, "--triple=thumbv8.1m.main"], text=True)
    assert "<unknown>" not in text
    parts = re.split(r"^\w+ <(\w+)>:$", text, flags=re.MULTILINE)[1:]
    instruction = re.compile(r"^ *\w+: +\t([a-z]\S*)", re.MULTILINE)
    return {name: instruction.findall(code) for name, code in zip(parts[::2], parts[1::2], strict=True)}


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("case", [MIXED, MIXED_INT8, MIXED_MUL_FREE, MIXED_INT8_MUL_FREE], ids=str)
def test_llvm_finds_the_same_multiplies(case, core):
    bundle = bundle_for(case, core)
    report, functions = audit_bundle(bundle), disassembled(bundle)
    assert report["passed"]
    assert report["multiplication_free"] == case.mul_free
    audited = {each["name"]: each for each in report["kernels"]}
    assert sum(map(len, functions.values())) > 500
    for name, mnemonics in functions.items():
        # LLVM also lists the padding after a function.
        assert 0 <= len(mnemonics) - audited[name]["instructions"] <= 1, name
        found = Counter(audited[name]["mnemonics"])
        assert sum(map(bool, map(MULTIPLIES.search, mnemonics))) == found.total() - found["routine"], name
    assert any(name.endswith("_soft_fmul") for name in functions) == (case == MIXED and core == "cortex-m0")


def planted(bundle, folder, function, code):
    """A copy of the bundle, with `code` over the start of a function."""
    shutil.copytree(bundle, folder, dirs_exist_ok=True)
    image = bytearray((bundle / "net.elf").read_bytes())
    elf = ELFFile(io.BytesIO(image))
    (symbol,) = elf.get_section_by_name(".symtab").get_symbol_by_name(function)
    (offset,) = elf.address_offsets(symbol["st_value"] - 1)
    image[offset : offset + len(code)] = code
    (folder / "net.elf").write_bytes(image)
    return folder


@pytest.mark.parametrize(
    ("core", "function", "instructions"),
    [
        ("cortex-m0", "net_kernel0_armv6m", ["muls r0, r1"]),
        ("cortex-m0", "net_soft_fadd", ["muls r0, r1"]),
        ("cortex-m4", "net_run", ["umull r0, r1, r2, r3"]),
        (
            "cortex-m4",
            "net_kernel0_armv7em_fpv4",
            ["smlad r0, r1, r2, r3", "udiv r0, r1, r2", "vfma.f32 s0, s1, s2"],
        ),
        (
            "cortex-m55",
            "net_kernel0_helium",
            ["vmul.i32 q0, q1, q2", "vfma.f32 q0, q1, r2", "vmlava.s8 r0, q1, q2", "vqdmulh.s16 q0, q1, q2"],
        ),
    ],
)
def test_a_planted_multiply_is_caught(tmp_path, core, function, instructions):
    command = [require("llvm-mc-19"), "--triple=thumbv8.1m.main", "--mcpu=cortex-m55", "--show-encoding"]
    encodings = re.findall(
        r"encoding: \[(.*)]", subprocess.check_output(command, input="\n".join(instructions), text=True)
    )
    for instruction, encoding in zip(instructions, encodings, strict=True):
        code = bytes(int(byte, 0) for byte in encoding.split(","))
        report = audit_bundle(planted(bundle_for(MIXED_INT8_MUL_FREE, core), tmp_path, function, code))
        assert not report["passed"], instruction
        assert any(failure.startswith(function) for failure in report["failures"])
        assert report["multiplies"] or "q1" in instruction


def test_a_helium_multiply_from_the_compiler_is_named(build, monkeypatch):
    monkeypatch.setattr(tile._Tile, "_term", lambda self, block, x, w: x * w)
    text = 'm (float[4,8] x) => (y) { y = ai.tropc.TropicalMatMul <reduce="max"> (x, w) }'
    with pytest.raises(CheckFailedError, match=r"x vmul\.i"):
        build(parse(text, w=normal(8, 8)), "cortex-m", cpu="cortex-m55", precision="int8", input_range=(0, 1))


def test_the_branches_of_helium_loops_are_followed():
    lines = [".syntax\tunified", ".cpu\tcortex-m55", "nop", "le\tlr, .Ltop", "le\t.Ltop"]
    architecture = with_helium(".Ltop:\n" + "".join(f"\t{line}\n" for line in lines))
    decoded = architecture.decode(bytes.fromhex("00bf 0ff003c8 2ff005c8"), 0x100)
    assert list(decoded) == [("nop", ""), ("le", "#0x100"), ("b", "#0x100")]


def test_a_division_in_software_counts(build):
    bundle = build(parse("m (float[4] a, float[4] b) => (y) { y = Div (a, b) }"), "cortex-m")
    assert "net_soft_fdiv" in read_manifest(bundle).multiplying_kernels
    assert not audit_bundle(bundle)["multiplication_free"]


def test_a_listing_cannot_rename_instructions(tmp_path):
    shutil.copytree(bundle_for(MIXED_INT8_MUL_FREE, "cortex-m55"), tmp_path, dirs_exist_ok=True)
    image = tmp_path / "net.elf"
    image.write_bytes(image.read_bytes().replace(b"\t.syntax\tunified", b"\t.macro\tvadd.i32"))
    with pytest.raises(TropcError, match="listing holds"):
        audit_bundle(tmp_path)
