"""iOS and macOS bundles, as far as Linux can take them: emulated, read by LLVM, and linked by zig."""

import plistlib
import re
import shutil
import subprocess

import pytest

import tropc
from tests import model_set
from tests.conftest import require
from tropc.runtime import load
from tropc.runtime.toolchain import zig

VARIANTS = {
    "ios": {"ios-arm64": ["arm64"], "ios-arm64-simulator": ["arm64"]},
    "macos": {"macos-arm64_x86_64": ["arm64", "x86_64"]},
}


@pytest.mark.parametrize("case", model_set.CASES, ids=str)
def test_the_model_set_gives_the_reference_results_in_the_emulator(case):
    net = load(case.bundle("ios"))
    assert net.device == "emulator"
    case.check(net(case.input))


@pytest.mark.parametrize("cpu", [None, "apple-m4", "core2"])
def test_both_kinds_of_mac_give_the_reference_results(cpu):
    case = model_set.MIXED
    net = load(case.bundle("macos", **{"cpu": cpu} if cpu else {}))
    assert net.manifest.architecture == ("x86_64" if cpu == "core2" else "aarch64")
    case.check(net(case.input))


@pytest.mark.parametrize("target", VARIANTS)
def test_the_xcframework_describes_what_it_holds(target):
    framework = model_set.MIXED.bundle(target) / "net.xcframework"
    entries = plistlib.loads((framework / "Info.plist").read_bytes())["AvailableLibraries"]
    assert {e["LibraryIdentifier"]: e["SupportedArchitectures"] for e in entries} == VARIANTS[target]
    for entry in entries:
        archive = framework / entry["LibraryIdentifier"] / entry["LibraryPath"]
        commands = [require("llvm-objdump-19"), "--macho", "--private-headers", "--arch=all", archive]
        headers = subprocess.check_output(commands, text=True)
        architectures = set(re.findall(r"^MH_MAGIC_64 +(\w+)", headers, re.MULTILINE))
        assert {each.lower() for each in architectures} == set(entry["SupportedArchitectures"])
        platforms = set(re.findall(r"^ +platform (\w+)", headers, re.MULTILINE))
        assert platforms == {entry["SupportedPlatform"] + entry.get("SupportedPlatformVariant", "")}


@pytest.mark.parametrize("triple", ["aarch64-macos.11.0", "x86_64-macos.11.0"])
def test_two_models_import_as_modules_and_link_into_one_program(build, tmp_path, triple):
    """Swift reads a module through clang, from the one folder into which Xcode copies all headers."""
    other = tmp_path / "other"
    tropc.compile(model_set.TROPICAL.file, "macos", output=other, name="header")
    variants = [next(each.glob("*.xcframework/macos-*")) for each in (model_set.MIXED.bundle("macos"), other)]
    for variant in variants:
        shutil.copytree(variant / "Headers", tmp_path / "include", dirs_exist_ok=True)
    (tmp_path / "main.m").write_text(
        "@import net;\n@import header;\n"
        "int main(void) { return net_run(0, 0, 0) == TROPC_OK || header_run(0, 0, 0) == TROPC_OK; }\n"
    )
    zig(
        *("cc", "-target", triple, "-fmodules", "-fmodules-cache-path=modules", "-Iinclude", "-Werror"),
        *("-ffreestanding", "-fno-sanitize=all", "-c", "main.m", "-o", "main.o"),
        folder=tmp_path,
    )
    zig(
        "cc", "-target", triple, "-O2", "-Wall", "-Werror", "-c", str(other / "tropc_pool.c"), folder=tmp_path
    )
    archives = [str(next(variant.glob("*.a"))) for variant in variants]
    zig(
        *("build-exe", "-target", triple, "-fno-compiler-rt", "-fno-ubsan-rt", "main.o", "tropc_pool.o"),
        *archives,
        folder=tmp_path,
    )
    symbols = subprocess.check_output([require("llvm-nm-19"), "--defined-only", tmp_path / "main"], text=True)
    assert {"_net_run", "_header_run"} <= set(symbols.split())


def test_compiling_for_another_target_removes_the_subfolders_but_not_a_users_file(tmp_path):
    folder = shutil.copytree(model_set.MIXED.bundle("ios"), tmp_path / "net")
    notes = folder / "net.xcframework/ios-arm64/notes.txt"
    notes.write_text("mine")
    tropc.compile(model_set.MIXED.file, "arm", output=folder, name="net")
    assert list((folder / "net.xcframework").rglob("*")) == [notes.parent, notes]


def test_a_subfolder_that_links_elsewhere_is_refused(tmp_path):
    (tmp_path / "net").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "net/net.xcframework").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(tropc.TropcError, match=r"holds net\.xcframework, which tropc did not write"):
        tropc.compile(model_set.MIXED.file, "ios", output=tmp_path / "net", name="net")
    assert not list((tmp_path / "elsewhere").iterdir())
