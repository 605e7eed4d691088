"""Compile the entry points and link the libraries."""

from collections.abc import Sequence
from pathlib import Path

from tropc.backends.targets import Target
from tropc.runtime.toolchain import compile_c, zig

# TVM puts two weak half-float helpers in every object. In an app they would displace the system's own.
_MERGE_SCRIPT = "SECTIONS { /DISCARD/ : { *(.text.tvm.fp16.conv) } }"


def shared_options(library: str, target: Target) -> list[str]:
    """For `ld.lld`. Android also wants what becomes read-only after loading to end with a page."""
    kinds = ("max", "common") if target.system == "android" else ("max",)
    pages = (f"-z{kind}-page-size={target.page_size}" for kind in kinds)
    return [
        "-shared",
        "-Bsymbolic",
        "--no-undefined",
        "-znoexecstack",
        *pages,
        "-soname",
        library,
        "-o",
        library,
    ]


def link(
    folder: Path,
    source: str,
    objects: Sequence[str],
    target: Target,
    library: str,
    archive: str,
    needed: Sequence[str] = (),
) -> None:
    """Build `library` and `archive` from the files in `folder`. `needed` are shared libraries."""
    compile_c(folder, source, "entry.o", target.triple)
    (folder / "merge.ld").write_text(_MERGE_SCRIPT)
    # On 32-bit ARM the first object's attributes stand for all, and tell a disassembler to expect NEON.
    zig(
        "ld.lld", "-r", "--strip-debug", "-T", "merge.ld", *objects, "entry.o", "-o", "model.o", folder=folder
    )
    zig("ar", "rcsD", archive, "model.o", folder=folder)
    zig("ld.lld", *shared_options(library, target), "model.o", *needed, folder=folder)
