"""The C compiler and linker of the ziglang package, which build bundles and the CUDA emulator."""

import errno
import os
import signal
import subprocess
from collections.abc import Sequence
from importlib.resources import files
from itertools import pairwise
from pathlib import Path

from tropc.errors import TropcError

C_SOURCES = Path(__file__).with_name("c")
_C_FLAGS = [
    *("-std=c23", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector"),
    *("-fno-sanitize=all", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables", "-fno-jump-tables"),
]
_FREESTANDING = ("-ffreestanding", "-fno-vectorize", "-fno-slp-vectorize")
# So that a linker can drop the entry points that go unused. LIEF cannot read such a COFF file's names.
_SECTIONS = ("-ffunction-sections", "-fdata-sections")
# The entry points of a 32-bit ARM bundle must run where NEON is absent, to say so.
_WITHOUT_NEON = ("-mcpu=generic+v7a+vfp3d16-neon-d32",)
# zig has no headers for Android's C library, and its atomics would call the NDK's helpers. These have the
# same calling conventions, and glibc declares what the pool calls alike, with opaque types at least as large.
_STAND_INS = {
    "aarch64-linux-android": ["aarch64-linux-gnu", "-mcpu=generic+reserve_x18"],
    "arm-linux-androideabi": ["arm-linux-gnueabi", "-D__ANDROID__"],
    "x86_64-linux-android": ["x86_64-linux-gnu"],
}
_LINKER_MACHINES = {"x86_64": "elf_x86_64", "aarch64": "aarch64linux", "armv7": "armelf_linux_eabi"}
_ELF_MACHINE_AARCH64 = b"\xb7\0"


def _erratum_options(arguments: Sequence[str], folder: Path) -> list[str]:
    """An ADRP at the end of a page can make a Cortex-A53 load from the wrong address. A final link mends it.

    The objects tell the architecture, so that no caller can forget this.
    """
    objects = (each for before, each in pairwise(arguments) if each.endswith(".o") and before != "-o")
    if arguments[0] != "ld.lld" or "-r" in arguments or not (first := next(objects, None)):
        return []
    with (folder / first).open("rb") as file:
        return ["--fix-cortex-a53-843419"] * (file.read(20)[18:] == _ELF_MACHINE_AARCH64)


def zig(*arguments: str, folder: Path) -> None:
    """Run in `folder`, with the cache there too, so that nothing is written to the home directory."""
    cache = str(folder.resolve() / "zig-cache")
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}
    try:
        command = [str(files("ziglang") / "zig"), *arguments, *_erratum_options(arguments, folder)]
    except ModuleNotFoundError:
        raise TropcError("this needs the package ziglang. Install tropc with its dependencies.") from None
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
    )
    if result.returncode == -signal.SIGBUS:  # how a full disk stops a linker, which maps its output
        raise TropcError(f"zig {arguments[0]} failed in {folder}: {os.strerror(errno.ENOSPC)}")
    if result.returncode:
        raise TropcError(f"zig {arguments[0]} failed:\n{result.stderr.strip()}")


def compile_c(
    folder: Path,
    source: str,
    output: str,
    triple: str,
    *,
    freestanding: bool = True,
    options: Sequence[str] = (),
) -> None:
    flags = [
        *_C_FLAGS,
        *_FREESTANDING * freestanding,
        *_SECTIONS * ("windows" not in triple),
        *options,
        *_WITHOUT_NEON * triple.startswith("arm-"),
        *("-I", str(C_SOURCES)),
        # Otherwise zig reads this list of included files itself, and fails on a path that holds a quote.
        *("-MD", "-MF", "included.d"),
    ]
    zig("cc", "-target", *_STAND_INS.get(triple, [triple]), *flags, "-c", source, "-o", output, folder=folder)


def stub_library(folder: Path, architecture: str, soname: str, functions: Sequence[str]) -> str:
    """Stands for a system library at link time, and returns its file's name.

    zig would take seconds to make its own. These functions also carry no version, so any glibc provides them.
    """
    (folder / "stub.ld").write_text("".join(f"{function} = 1;\n" for function in functions))
    machine, stub = _LINKER_MACHINES[architecture], f"stub-{soname}"
    zig("ld.lld", "-m", machine, "-shared", "-soname", soname, "stub.ld", "-o", stub, folder=folder)
    return stub


def write_blob(folder: Path, symbol: str, content: bytes) -> None:
    """For a C file to `#embed`. It skips a byte, since clang refuses what starts like a byte order mark."""
    (folder / f"{symbol}.bin").write_bytes(b"\0" + content)
