"""Compile the entry points and link the libraries."""

from collections.abc import Sequence
from pathlib import Path

from tropc.backends.targets import Target
from tropc.runtime.toolchain import compile_c, zig

# TVM puts two weak half-float helpers in every object. In an app they would displace the system's own.
_MERGE_SCRIPT = "SECTIONS { /DISCARD/ : { *(.text.tvm.fp16.conv) } }"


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
    zig(
        "ld.lld", "-r", "--strip-debug", "-T", "merge.ld", "entry.o", *objects, "-o", "model.o", folder=folder
    )
    zig("ar", "rcsD", archive, "model.o", folder=folder)
    zig(
        *("ld.lld", "-shared", "-Bsymbolic", "--no-undefined", "-soname", library),
        *("-z", "noexecstack", "-z", f"max-page-size={target.page_size}", "model.o", *needed),
        *("-o", library),
        folder=folder,
    )
