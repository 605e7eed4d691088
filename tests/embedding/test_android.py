"""What Android asks of a bundle's files, its code in the emulator, and its Java class on this JVM."""

import io
import json
import os
import platform
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from elftools.elf.elffile import ELFFile

import tropc
from tests import model_set
from tests.backends.test_audit import plant
from tests.backends.test_c_api import STRICT
from tests.conftest import require
from tests.embedding.test_examples import EXAMPLES
from tests.models import parse
from tropc.backends.platforms.android import ABIS
from tropc.inspection import audit_bundle
from tropc.runtime import load
from tropc.runtime.emulator import EmulatorDevice
from tropc.runtime.manifest import read_manifest

CASES = (model_set.MIXED, model_set.MIXED_INT8_MUL_FREE)
AWKWARD_NAME = 'x"); */ \\u000a\n\\ é😀'


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    bundle = tmp_path_factory.mktemp("android") / "a folder" / "digits"
    tropc.compile(EXAMPLES / "digits.onnx", "android", output=bundle)
    return bundle


def elf_at(path):
    return ELFFile(io.BytesIO(path.read_bytes()))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_library_of_each_abi_gives_the_reference_results(case):
    bundle = case.bundle("android")
    network = load(bundle)
    assert network.device == "emulator"
    case.check(network(case.input))
    for architecture, abi in ABIS.items():
        manifest = replace(read_manifest(bundle), architecture=architecture)
        device = EmulatorDevice(manifest, (bundle / "jniLibs" / abi / "libnet.so").read_bytes())
        output = np.empty_like(case.expected)
        assert device.run(model_set.BATCH, [case.input, output]) == 0
        case.check(output)


@pytest.mark.parametrize("abi", ABIS.values())
def test_libraries_suit_16_kb_pages_and_name_what_they_need(digits, abi):
    for file, needed in (("libdigits.so", []), ("libdigits_jni.so", ["libdigits.so", "libc.so"])):
        elf = elf_at(digits / "jniLibs" / abi / file)
        assert {segment["p_align"] for segment in elf.iter_segments("PT_LOAD")} == {16384}
        assert [(s["p_vaddr"] + s["p_memsz"]) % 16384 for s in elf.iter_segments("PT_GNU_RELRO")] == [0]
        dynamic = elf.get_section_by_name(".dynamic")
        assert [tag.needed for tag in dynamic.iter_tags("DT_NEEDED")] == needed
        assert [tag.soname for tag in dynamic.iter_tags("DT_SONAME")] == [file]
        assert not list(dynamic.iter_tags("DT_TEXTREL"))
        assert not elf.get_section_by_name(".gnu.version_r")


def test_64_bit_code_leaves_x18_to_the_system(digits):
    libraries = list((digits / "jniLibs/arm64-v8a").iterdir())
    listing = subprocess.check_output([require("llvm-objdump-19"), "-d", *libraries], text=True)
    registers = set(re.findall(r"\b[xw](\d+)\b", listing))
    assert {"17", "19"} <= registers
    assert "18" not in registers


def test_the_32_bit_archive_links_with_code_that_passes_floats_in_integer_registers(digits, tmp_path):
    """The NDK's does, and a linker refuses to mix the two conventions."""
    (tmp_path / "app.c").write_text("int digits_run(); float app(float x) { return x + digits_run(); }")
    compiler = [require("arm-linux-gnueabihf-gcc"), "-mfloat-abi=softfp", "-fPIC", "-shared", "-nostdlib"]
    subprocess.run(
        [*compiler, "app.c", digits / "armeabi-v7a/libdigits.a", "-Wl,-z,defs"], cwd=tmp_path, check=True
    )


@pytest.mark.parametrize(("abi", "multiply"), [("arm64-v8a", "007c019b"), ("armeabi-v7a", "900100e0")])
def test_the_audit_reads_the_libraries_that_ship(tmp_path, abi, multiply):
    bundle = shutil.copytree(model_set.MIXED_INT8_MUL_FREE.bundle("android"), tmp_path / "net")
    assert audit_bundle(bundle)["multiplication_free"]
    plant(bundle / "jniLibs" / abi, "net_run", bytes.fromhex(multiply))
    assert audit_bundle(bundle)["failures"] == ["net_run: 1 x mul"]


def test_cmake_takes_the_archive_of_the_abi_and_names_those_that_it_has(digits, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        f'cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_subdirectory("{digits}" digits)\n'
        'get_target_property(found tropc::digits IMPORTED_LOCATION)\nmessage("${found}")\n'
    )

    def configured(abi):
        command = [require("cmake"), "-S", tmp_path, "-B", tmp_path / "build", f"-DANDROID_ABI={abi}"]
        return subprocess.run(command, capture_output=True, text=True).stderr

    for abi, archive in (("arm64-v8a", "libdigits.a"), ("armeabi-v7a", "armeabi-v7a/libdigits.a")):
        assert configured(abi).strip() == str(digits / archive)
    assert "abiFilters" in configured("x86")


def test_the_java_example_builds_with_cmake_and_reads_its_digits(digits, tmp_path):
    home = Path(require("javac")).resolve().parents[1]
    options = [f"-DBUNDLE={digits}", f"-DJAVA_HOME={home}", f"-DCMAKE_C_FLAGS={' '.join(STRICT)}"]
    subprocess.run([require("cmake"), "-S", EXAMPLES / "java", "-B", tmp_path, *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    command = [home / "bin/java", f"-Djava.library.path={tmp_path}", "-jar", tmp_path / "classify.jar"]
    assert subprocess.check_output(command, text=True).splitlines() == [
        "input: float32[1, 1, 8, 8]",
        "drawing 0 is a 1",
        "drawing 1 is a 7",
    ]


def test_the_java_class_keeps_its_promises_on_the_libraries_that_ship(tmp_path):
    """Those for this processor. An empty libc.so stands for Bionic, and glibc supplies its functions."""
    model = parse(
        """m (float[N,3] x, int64[2] picks) => (float[N,3] sums, bool[N,2] signs) {
            sums = Add (x, one)  picked = Gather <axis=1> (x, picks)  signs = Greater (picked, zero)
        }""",
        one=np.float32(1),
        zero=np.float32(0),
    )
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[1].input[0] = AWKWARD_NAME
    onnx.save(model, tmp_path / "two_way.onnx")
    tropc.compile(tmp_path / "two_way.onnx", "android", output=tmp_path)
    libraries = tmp_path / "jniLibs" / ABIS[platform.machine()]
    subprocess.run([require("cc"), "-shared", "-xc", os.devnull, "-o", libraries / "libc.so"], check=True)
    sources = Path(__file__).with_name("JavaContracts.java"), tmp_path / "java/ai/tropc/TwoWayModel.java"
    options = ["--release", "8", "-Xlint:all,-options", "-Werror", "-d", tmp_path]
    subprocess.run([require("javac"), *options, *sources], check=True)
    printed = subprocess.check_output(
        [require("java"), "-Xcheck:jni", "-cp", tmp_path, "JavaContracts"],
        env=os.environ | {"LD_LIBRARY_PATH": str(libraries)},
    )
    assert "".join(map(chr, json.loads(printed))) == AWKWARD_NAME
