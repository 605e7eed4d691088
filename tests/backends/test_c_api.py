"""C programs built against a bundle's header and static library."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from tests import models
from tests.conftest import require
from tropc.runtime import load

CALLER = Path(__file__).with_name("caller.c")
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
COMPILERS = {
    "x86": "x86_64-linux-gnu-gcc",
    "arm": "aarch64-linux-gnu-gcc",
    "armv7": "arm-linux-gnueabihf-gcc",
    "native": "cc",
}
UNSUPPORTED_CPU = 2


def link_caller(bundle, target, folder):
    program = folder / "caller"
    flags = ["-std=c99", *STRICT, "-static", "-I", bundle]
    subprocess.run(
        [require(COMPILERS[target]), *flags, CALLER, bundle / "libnet.a", "-o", program], check=True
    )
    return program


@pytest.mark.parametrize(
    ("target", "emulator"),
    [
        ("native", []),
        ("arm", ["qemu-aarch64", "-cpu", "cortex-a53"]),
        ("x86", ["qemu-x86_64", "-cpu", "qemu64"]),
        ("x86", ["qemu-x86_64", "-cpu", "SandyBridge"]),
        ("x86", ["qemu-x86_64", "-cpu", "Haswell"]),
    ],
)
def test_c_gives_the_results_of_python(bundles, tmp_path, target, emulator):
    x = models.normal(3, 3, 13, 11)
    x[2, 1, 5, 5] = np.nan
    command = [*map(require, emulator[:1]), *emulator[1:], link_caller(bundles[target], target, tmp_path)]
    result = subprocess.run(command, input=x.tobytes(), capture_output=True, check=True)
    # One sample at a time with net_run, then the batch through a context.
    singly, together = np.frombuffer(result.stdout, np.float32).reshape(2, 3, 10)
    want = load(bundles["native"])(x)
    assert np.isfinite(want[:2]).all()
    assert np.isnan(want[2]).all()
    np.testing.assert_array_equal(singly, want)
    np.testing.assert_array_equal(together, want)


@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a76", "neoverse-v2", "apple-m1", "apple-m4"])
def test_code_tuned_for_any_arm_core_runs_on_the_oldest(build, bundles, cpu):
    x = models.normal(1, 3, 13, 11)
    tuned = load(build(models.tropical_network(), "arm", cpu=cpu), device="emulator")
    np.testing.assert_array_equal(tuned(x), load(bundles["native"])(x))


@pytest.mark.parametrize(
    ("built_for", "runs_on"), [("skylake-avx512", "Haswell"), ("haswell", "SandyBridge")]
)
def test_a_cpu_bundle_returns_a_status_on_an_older_cpu(build, tmp_path, built_for, runs_on):
    program = link_caller(build(models.tropical_network("N"), "x86", cpu=built_for), "x86", tmp_path)
    command = [require("qemu-x86_64"), "-cpu", runs_on, program]
    result = subprocess.run(command, input=models.normal(3, 3, 13, 11).tobytes(), capture_output=True)
    assert result.returncode == UNSUPPORTED_CPU


@pytest.mark.parametrize("target", ["x86", "arm"])
def test_the_library_stands_alone_and_exports_only_its_interface(bundles, target):
    with (bundles[target] / "libnet.so").open("rb") as file:
        elf = ELFFile(file)
        exported = {symbol.name for symbol in elf.get_section_by_name(".dynsym").iter_symbols()} - {""}
        tags = {tag.entry.d_tag for tag in elf.get_section_by_name(".dynamic").iter_tags()}
    declared = re.findall(r"^\S.*\b(net_\w+)\(.*;$", (bundles[target] / "net.h").read_text(), re.MULTILINE)
    assert exported == set(declared)
    assert not tags & {"DT_NEEDED", "DT_RELA", "DT_JMPREL"}
    symbols = subprocess.check_output(
        [require("llvm-nm-19"), "-g", "-j", bundles[target] / "libnet.a"], text=True
    )
    assert all(name.startswith("net_") for name in symbols.split() if name != "model.o:")


def test_the_example_builds_with_cmake_and_keeps_names_as_text(build, tmp_path):
    name = 'out */ "%s\\n" ??/ é\nint'
    model = models.parse("m (float[3] x) => (float[3] y) { y = Relu (x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "1234 /*"
    model.graph.output[0].name = model.graph.node[0].output[0] = name
    bundle = build(model)
    flags = f"-DCMAKE_C_FLAGS={' '.join(STRICT)}"
    subprocess.run([require("cmake"), "-S", bundle, "-B", tmp_path / "build", flags], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build"], check=True)
    np.float32([-1, 0.5, 2]).tofile(tmp_path / "x.bin")
    assert (
        subprocess.check_output([tmp_path / "build/example", tmp_path / "x.bin"]).decode()
        == f"{name}: 0 0.5 2\n"
    )


def test_two_models_link_into_one_cpp_program(build, tmp_path):
    folders = [
        build(models.parse(f"m (float[1] x) => (float[1] y) {{ y = {op} (x) }}"), name=name)
        for name, op in (("first", "Neg"), ("second", "Abs"))
    ]
    (tmp_path / "main.cpp").write_text("""
        #include "first.h"
        #include "second.h"
        static unsigned char arena[FIRST_ARENA_BYTES + SECOND_ARENA_BYTES];
        int main() {
          float x = 7, y, z;
          return first_run(arena, &x, &y) || second_run(arena, &y, &z) || y != -7 || z != 7;
        }""")
    includes, archives = [f"-I{folder}" for folder in folders], [next(f.glob("*.a")) for f in folders]
    subprocess.run([require("c++"), *STRICT, *includes, "main.cpp", *archives], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 0


def test_the_papers_network_is_small_on_arm(build):
    bundle = build(models.paper_network(), "arm")
    assert max((bundle / name).stat().st_size for name in ("libnet.so", "libnet.a")) < 40_000


def test_compiling_twice_gives_the_same_bytes(build):
    first, second = (build(models.paper_network(), "arm") for _ in range(2))
    assert (first / "manifest.json").read_text() == (second / "manifest.json").read_text()
