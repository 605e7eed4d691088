"""What 32-bit ARM does differently from the 64-bit targets."""

import platform
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tropc
from tests import model_set
from tests.backends.test_audit import MULTIPLIES, plant
from tests.backends.test_c_api import COMPILERS
from tests.conftest import require
from tests.models import parse
from tropc.backends.audit import audit_library
from tropc.inspection import audit_bundle
from tropc.ir.expression import FUNCTIONS
from tropc.runtime import host, load

COUNT = 200
# A32, as it lies in memory.
PLANTED = {
    "mul": "900100e0",
    "mlseq": "90216000",
    "smmul": "10f150e7",
    "vmla.f32": "540d02f2",
    "vmull.s16": "020c91f2",
    "vdiv.f32": "810a80ee",
    "sdiv": "10f110e7",
    "blx": "33ff2fe1",
    "bx to an unknown place": "13ff2fe1",
    "add to an unknown place": "00f18fe0",
    "ldm to an unknown place": "028090e8",
    "svc": "000000ef",
}


def integers(dtype, seed):
    """Of every length, with the ends of the type, and those that lie halfway between two floats."""
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = random.integers(limits.min, limits.max, COUNT, dtype, endpoint=True)
    values >>= random.integers(0, limits.bits, COUNT).astype(dtype)
    ties = [
        (2**24 + odd << limits.bits - 26) + nudge
        for odd in (1, 3)
        for nudge in (-1, 0, 1)
        if limits.bits > 26
    ]
    ends = [limits.min, limits.max, 0, 1, limits.max // 2 + 1, *ties]
    values[random.choice(COUNT, 8 * len(ends), replace=False)] = np.array(ends * 8, dtype)
    return values


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_integers_divide_without_a_divide_instruction(build, dtype):
    text = f"m ({dtype}[{COUNT}] a, {dtype}[{COUNT}] b) => (y, z) {{ y = Div (a, b)  z = Div (a, seven) }}"
    network = load(build(parse(text, seven=np.array(7, dtype)), "armv7"))
    a, b = integers(dtype, 0), integers(dtype, 1)
    with np.errstate(all="ignore"):
        for got, divisor in zip(network(a, b), (b, np.array(7, dtype)), strict=True):
            np.testing.assert_array_equal(got, FUNCTIONS["divide"].reference(a, divisor), strict=True)


@pytest.mark.parametrize(("dtype", "code"), [("int64", 7), ("uint64", 13)])
def test_long_integers_convert_to_and_from_floats(build, dtype, code):
    text = f"""m ({dtype}[{COUNT}] a, float[{COUNT}] b) => (y, z) {{
        y = Cast <to=1> (a)  z = Cast <to={code}> (b)
    }}"""
    network = load(build(parse(text), "armv7"))
    a, b = integers(dtype, 0), integers(dtype, 1).astype(np.float32) * np.float32(0.75)
    floats, longs = network(a, b)
    np.testing.assert_array_equal(floats, a.astype(np.float32), strict=True)
    np.testing.assert_array_equal(longs, b.astype(dtype), strict=True)
    assert network.manifest.multiplication_free


def test_denormals_keep_their_values(build):
    """NEON takes them for 0, as operands and as results."""
    text = """m (float[20,8] x) => (logarithm, positive, scaled, round_trip, largest, tropical, product) {
        logarithm = Log (x)  positive = Greater (x, zero)  scaled = Mul (x, huge)
        shifted = Sub (x, ninety)  small = Exp (shifted)  round_trip = Log (small)
        largest = ReduceMax <keepdims=0> (x, last)
        tropical = ai.tropc.TropicalMatMul <reduce="max"> (x, zeros)  product = MatMul (x, huges)
    }"""
    zero, huge, ninety = np.float32([0, 1e30, 90])
    weights = {"zeros": np.full((8, 8), zero), "huges": np.full((8, 8), huge), "last": np.int64([1])}
    network = load(build(parse(text, zero=zero, huge=huge, ninety=ninety, **weights), "armv7"))
    x = np.arange(1, 161, dtype=np.float32).reshape(20, 8) * np.float32(1e-42)
    largest = x.max(1, keepdims=True)
    wanted = np.log(x), x > 0, x * huge, x - ninety, largest[:, 0], largest.repeat(8, 1), x @ weights["huges"]
    for got, want in zip(network(x), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)


@pytest.mark.parametrize("case", model_set.CASES, ids=str)
def test_the_audit_counts_what_llvm_counts(case):
    """Every case has vector code. Constants among the code are not instructions."""
    bundle = case.bundle("armv7")
    command = [
        require("llvm-objdump-19"),
        "-d",
        "--no-show-raw-insn",
        "--mattr=+hwdiv-arm",
        bundle / "libnet.so",
    ]
    listing, report = subprocess.check_output(command, text=True), audit_bundle(bundle)
    found = re.findall(r"^\s*[0-9a-f]+:\s*\t(?!ldrble\s+sp)(\S+)", listing, re.MULTILINE)
    assert ".word" in listing
    assert re.search(r"vmax\.\w+\s+q", listing)
    assert sum(kernel["instructions"] for kernel in report["kernels"]) == len(found)
    assert report["multiplies"] == len(list(filter(MULTIPLIES.search, found)))
    assert report["multiplication_free"] == (case.model == "tropical" or case.mul_free)


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(model_set.TROPICAL.bundle("armv7"), tmp_path / "net")


@pytest.mark.parametrize("mnemonic", PLANTED)
def test_a_planted_instruction_fails_the_audit(copied, mnemonic):
    plant(copied, "net_kernel0_neon32", bytes.fromhex(PLANTED[mnemonic]))
    assert f"net_kernel0_neon32: 1 x {mnemonic}" in audit_bundle(copied)["failures"]


@pytest.mark.parametrize(
    ("encoding", "code", "problem"),
    [
        ("arm", "vldr s0, 1f; bx lr; nop; 1: .word 0xe0000190", None),
        ("arm", "bxeq lr; .word 0xe0000190", "constants that may be run"),
        ("arm", "beq 1f; bx lr; 1: .word 0xe0000190", "beq to an unknown place"),
        ("thumb", "it eq; addeq r0, r1; cbz r0, 2f; b 2f; .word 0xfb00f001; 2: pop {r4, pc}", None),
        ("thumb", "it ne; mulne r0, r1, r0; bx lr", "mulne"),
    ],
)
def test_constants_among_the_code_are_skipped_only_if_they_cannot_run(tmp_path, encoding, code, problem):
    source = f".syntax unified; .{encoding}; .type f, %function; f: {code}; .size f, . - f\n"
    compiler = [
        require(COMPILERS["armv7"]),
        "-shared",
        "-nostdlib",
        "-xassembler",
        "-",
        "-o",
        tmp_path / "f.so",
    ]
    subprocess.run(compiler, input=source, text=True, check=True)
    found = audit_library((tmp_path / "f.so").read_bytes()).functions["f"]
    assert list(found.unknown + found.multiplies) == [problem] * bool(problem)


@pytest.mark.parametrize("machine", ["armv7l", "armv8l", "aarch64"])
def test_a_32_bit_python_runs_armv7_bundles_whatever_the_kernel(monkeypatch, machine):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(sys, "maxsize", 2**31 - 1)
    assert host.runs("armv7", "neon32")
    assert not host.runs("aarch64", "neon")


def test_a_model_beyond_the_address_space_is_refused(build):
    with pytest.raises(tropc.TropcError, match="32-bit code has room for 2 GiB"):
        build(parse("m (float[268435456] x) => (y) { y = Relu (x) }"), "armv7")
