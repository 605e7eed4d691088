"""iOS and macOS: static and dynamic libraries, and a Swift package around an XCFramework."""

import plistlib
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path

from tropc.backends import glue
from tropc.backends.platforms.linking import Linking, Slice
from tropc.backends.targets import Target
from tropc.runtime.toolchain import compile_c, zig

_MODULE_MAP = "module.modulemap"
_PACKAGE = "Package.swift"
_UNIVERSAL_MAGIC = 0xCAFEBABE
_CPU_TYPES = {"arm64": (0x0100000C, 0), "x86_64": (0x01000007, 3)}  # type and subtype, as in mach/machine.h
_SLICE_ALIGNMENT = 14  # as a power of two: ARM's 16 KB pages


def _architecture(target: Target) -> str:
    return target.triple.split("-")[0]


def _is_simulator(target: Target) -> bool:
    return target.triple.endswith("-simulator")


def _zig_triple(target: Target) -> str:
    """`aarch64-ios.15.0-simulator` for LLVM's `arm64-apple-ios15.0-simulator`."""
    version = target.triple.split("-", 2)[2].removeprefix(target.system)
    return f"{target.architecture}-{target.system}.{version}"


def _variants(target: Target) -> dict[str, list[Target]]:
    """The XCFramework's folders, each with the architectures of its library. The device's comes first."""
    variants = {}
    for simulator in (False, True):
        if members := [each for each in target.slices if _is_simulator(each) == simulator]:
            architectures = "_".join(map(_architecture, members))
            variants[f"{target.system}-{architectures}{'-simulator' * simulator}"] = members
    return variants


def _variant_files(name: str, variant: str) -> list[str]:
    # Xcode copies every XCFramework's headers into one folder, where two module maps would collide.
    inside = [f"lib{name}.a", f"Headers/{name}/{name}.h", f"Headers/{name}/{_MODULE_MAP}"]
    return [f"{name}.xcframework/{variant}/{file}" for file in inside]


def libraries(name: str, target: Target) -> list[str]:
    return [f"lib{name}.dylib", f"lib{name}-simulator.dylib"][: len(_variants(target))]


def files(name: str, target: Target) -> list[str]:
    return [
        *libraries(name, target),
        f"lib{name}.a",
        *glue.source_files(name),
        *(_MODULE_MAP, _PACKAGE, f"{name}.xcframework/Info.plist"),
        *(file for variant in _variants(target) for file in _variant_files(name, variant)),
    ]


def _link_slice(name: str, code: Slice, library: str) -> None:
    triple, objects = _zig_triple(code.target), [f"{name}-entry.o", *code.objects]
    compile_c(code.folder, code.source, objects[0], triple)
    zig("ar", "rcsD", "--format=darwin", "thin.a", *objects, folder=code.folder)
    zig(
        *("build-lib", "-dynamic", "-target", triple, "-fno-compiler-rt", "-fno-ubsan-rt"),
        *("-install_name", f"@rpath/{library}", "-femit-bin=thin.dylib", *objects),
        folder=code.folder,
    )


def _universal(slices: Sequence[Slice], file: str) -> bytes:
    """What `lipo -create` makes of each slice's `file`."""
    contents = [(code.folder / file).read_bytes() for code in slices]
    if len(contents) == 1:
        return contents[0]
    header, body, page = struct.pack(">2I", _UNIVERSAL_MAGIC, len(slices)), b"", 1 << _SLICE_ALIGNMENT
    for code, content in zip(slices, contents, strict=True):
        body += bytes(-len(body) % page)
        place = page + len(body), len(content), _SLICE_ALIGNMENT
        header += struct.pack(">5I", *_CPU_TYPES[_architecture(code.target)], *place)
        body += content
    return header.ljust(page, b"\0") + body


def _description(name: str, target: Target) -> bytes:
    entries = [
        {
            "LibraryIdentifier": variant,
            "LibraryPath": f"lib{name}.a",
            "HeadersPath": "Headers",
            "SupportedArchitectures": list(map(_architecture, members)),
            "SupportedPlatform": target.system,
        }
        | ({"SupportedPlatformVariant": "simulator"} if _is_simulator(members[0]) else {})
        for variant, members in _variants(target).items()
    ]
    return plistlib.dumps(
        {"AvailableLibraries": entries, "CFBundlePackageType": "XFWK", "XCFrameworkFormatVersion": "1.0"}
    )


def _write_swift_files(name: str, folder: Path) -> None:
    # In quotes, a module may be named like a keyword.
    (folder / _MODULE_MAP).write_text(f'module "{name}" {{\n  header "{name}.h"\n  export *\n}}\n')
    (folder / _PACKAGE).write_text(
        f"""\
// swift-tools-version:5.5
import PackageDescription

let package = Package(
    name: "{name}",
    products: [.library(name: "{name}", targets: ["{name}"])],
    targets: [.binaryTarget(name: "{name}", path: "{name}.xcframework")]
)
"""
    )


def link(job: Linking) -> None:
    name, folder, variants = job.name, job.folder, _variants(job.target)
    _write_swift_files(name, folder)
    for (variant, members), library in zip(variants.items(), libraries(name, job.target), strict=True):
        slices = [code for code in job.slices if code.target in members]
        for code in slices:
            _link_slice(name, code, library)
        (folder / library).write_bytes(_universal(slices, "thin.dylib"))
        archive, *headers = (folder / file for file in _variant_files(name, variant))
        headers[0].parent.mkdir(parents=True)
        archive.write_bytes(_universal(slices, "thin.a"))
        for header in headers:
            shutil.copy(folder / header.name, header)
    shutil.copy(folder / _variant_files(name, next(iter(variants)))[0], folder)
    (folder / f"{name}.xcframework/Info.plist").write_bytes(_description(name, job.target))
