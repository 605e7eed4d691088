"""C programs built against a CUDA bundle, with the stand-in as their libcuda."""

import platform
import re
import subprocess
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from tests.backends.test_c_api import COMPILERS, STRICT
from tests.conftest import require
from tests.runtime import cuda_bundles
from tests.runtime.cuda_bundles import chain_result, samples, with_stand_in
from tropc.runtime import host
from tropc.runtime.cuda import emulator
from tropc.runtime.manifest import read_manifest
from tropc.runtime.status import Status

CALLER = Path(__file__).with_name("cuda_caller.c")
# As in the headers of bundles from before the CUDA target.
RELEASED_HEADER = """
#ifndef TROPC_STATUS_DEFINED
#define TROPC_STATUS_DEFINED
typedef enum tropc_status {
  TROPC_OK = 0, TROPC_INVALID_ARGUMENT = 1, TROPC_UNSUPPORTED_CPU = 2, TROPC_ARENA_TOO_SMALL = 3,
  TROPC_INDEX_OUT_OF_RANGE = 4
} tropc_status;
#endif
tropc_status old_run(void);
"""


def assert_caller_is_right(command, environment):
    x = samples(5)
    result = subprocess.run(command, input=x.tobytes(), capture_output=True, env=environment)
    assert result.returncode == 0, result.stderr
    np.testing.assert_array_equal(
        np.frombuffer(result.stdout, np.float32), np.tile(chain_result(x).ravel(), 3)
    )


@pytest.mark.parametrize("library", ["libnet.a", "libnet.so"])
def test_a_c_program_calls_either_library(chain, tmp_path, library):
    flags = ["-std=c99", *STRICT, "-I", chain, f"-Wl,-rpath,{chain}"]
    subprocess.run(
        [require("cc"), *flags, CALLER, chain / library, "-ldl", "-o", tmp_path / "caller"], check=True
    )
    assert_caller_is_right([tmp_path / "caller"], with_stand_in(chain, tmp_path))


def test_the_launcher_and_the_stand_in_run_on_the_other_cpu(tmp_path, monkeypatch):
    other, machine = ("x86", "x86_64") if platform.machine() == "aarch64" else ("arm", "aarch64")
    bundle, program = cuda_bundles.chain(tmp_path / "net", cpu="sm_87", host=other), tmp_path / "caller"
    flags = ["-I", bundle, f"-Wl,-rpath,{bundle}"]
    subprocess.run(
        [require(COMPILERS[other]), *flags, CALLER, bundle / "libnet.so", "-o", program], check=True
    )
    monkeypatch.setattr(emulator, "_MACHINE", machine)
    command = [require(f"qemu-{machine}"), "-L", f"/usr/{machine}-linux-gnu", program]
    assert_caller_is_right(command, with_stand_in(bundle, tmp_path))


def test_the_example_builds_with_cmake(chain, tmp_path):
    build = tmp_path / "build"
    subprocess.run(
        [require("cmake"), "-S", chain, "-B", build, f"-DCMAKE_C_FLAGS={' '.join(STRICT)}"], check=True
    )
    subprocess.run(["cmake", "--build", build], check=True)
    printed = subprocess.check_output([build / "example"], env=with_stand_in(chain, tmp_path))
    assert printed == b"y: -0 -20 -40 -60 -80 -100\n"
    if not host.has_gpu():
        result = subprocess.run([build / "example"], capture_output=True, text=True)
        assert result.returncode == 1
        assert re.match(f"net_run returned status [{Status.NO_DRIVER}{Status.NO_DEVICE}]: ", result.stderr)


@pytest.mark.parametrize(("compiler", "suffix"), [("cc", "c"), ("c++", "cpp")])
def test_headers_of_any_age_and_target_mix_in_any_order(chain, bundles, tmp_path, compiler, suffix):
    (tmp_path / "released.h").write_text(RELEASED_HEADER)
    (tmp_path / "cpu.h").write_text(re.sub("(?i)net(?=_)", "cpu", (bundles["native"] / "net.h").read_text()))
    checks = "".join(f"typedef char check{each}[TROPC_{each.name} == {each} ? 1 : -1];\n" for each in Status)
    use = """int f(void) {
        tropc_status status = old_run();
        if (status == TROPC_OK) status = cpu_run(0, 0, 0);
        if (status == TROPC_OK) status = net_run(0, 0, 0);
        switch (status) { case TROPC_DRIVER_ERROR: return 1; default: return 0; }
    }"""
    for number, headers in enumerate(permutations(["released.h", "cpu.h", "net.h"])):
        includes = "".join(f'#include "{header}"\n' for header in headers)
        (tmp_path / f"order{number}.{suffix}").write_text(f"{includes}{checks}{use}\n")
    sources = list(tmp_path.glob("order*"))
    subprocess.run([require(compiler), *STRICT, "-fsyntax-only", "-I", chain, *sources], check=True)


def test_the_library_needs_no_particular_glibc_and_shows_its_images(chain):
    with (chain / "libnet.so").open("rb") as file:
        elf = ELFFile(file)
        dynamic = list(elf.get_section_by_name(".dynsym").iter_symbols())[1:]
        tags = list(elf.get_section_by_name(".dynamic").iter_tags())
        objects = {
            symbol.name
            for symbol in elf.get_section_by_name(".symtab").iter_symbols()
            if symbol["st_info"]["type"] == "STT_OBJECT" and symbol["st_size"]
        }
    imported = {symbol.name for symbol in dynamic if symbol["st_shndx"] == "SHN_UNDEF"}
    assert imported <= {"dlopen", "dlsym", "memcpy", "memset"}
    declared = re.findall(r"^\S.*\b(net_\w+)\(.*;$", (chain / "net.h").read_text(), re.MULTILINE)
    assert {symbol.name for symbol in dynamic} - imported == set(declared)
    assert [tag.needed for tag in tags if tag.entry.d_tag == "DT_NEEDED"] == ["libdl.so.2"]
    assert "DT_VERNEED" not in {tag.entry.d_tag for tag in tags}
    assert {f"net_image_{image}" for image in read_manifest(chain).instruction_sets} <= objects


def test_writing_a_bundle_twice_gives_the_same_bytes(chain, tmp_path):
    assert read_manifest(cuda_bundles.chain(tmp_path, cpu="default")).files == read_manifest(chain).files
