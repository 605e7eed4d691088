"""Compile the entry points and link the libraries, with the C compiler and linker of the ziglang package."""

import os
import subprocess
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from tropc.backends.targets import Target
from tropc.errors import TropcError

_C_FLAGS = [
    *("-std=c23", "-O2", "-g0", "-fPIC", "-ffreestanding", "-fvisibility=hidden"),
    *("-fno-stack-protector", "-fno-sanitize=all", "-fno-asynchronous-unwind-tables", "-fno-jump-tables"),
    *("-fno-vectorize", "-fno-slp-vectorize"),
]
# TVM puts two weak half-float helpers in every object. In an app they would displace the system's own.
_MERGE_SCRIPT = "SECTIONS { /DISCARD/ : { *(.text.tvm.fp16.conv) } }"


def zig(*arguments: str, folder: Path) -> None:
    """Run in `folder`, with the cache there too, so that nothing is written to the home directory."""
    cache = str(folder.resolve() / "zig-cache")
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}
    command = [str(files("ziglang") / "zig"), *arguments]
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise TropcError(f"zig {arguments[0]} failed:\n{result.stderr.strip()}")


def link(
    folder: Path, source: str, objects: Sequence[str], target: Target, library: str, archive: str
) -> None:
    """Build `library` and `archive` in `folder`, from the files that it holds."""
    headers = str(files("tropc.runtime") / "c")
    zig(
        "cc", "-target", target.triple, *_C_FLAGS, "-I", headers, "-c", source, "-o", "entry.o", folder=folder
    )
    (folder / "merge.ld").write_text(_MERGE_SCRIPT)
    zig(
        "ld.lld", "-r", "--strip-debug", "-T", "merge.ld", "entry.o", *objects, "-o", "model.o", folder=folder
    )
    zig("ar", "rcsD", archive, "model.o", folder=folder)
    zig(
        *("ld.lld", "-shared", "-Bsymbolic", "--no-undefined", "-soname", library),
        *("-z", "noexecstack", "-z", f"max-page-size={target.page_size}", "model.o", "-o", library),
        folder=folder,
    )
