"""Training kernels, compiled on first use and kept on disk.

An entry is a checksum and then a library. It appears by an atomic rename, so processes need no lock: at
worst, two compile the same kernel. An entry whose checksum is wrong is compiled again.
"""

import ctypes
import functools
import hashlib
import os
import threading
import warnings
from importlib import metadata
from pathlib import Path

from tropc.backends.targets import Target
from tropc.files import replacing
from tropc.ir.training import ENTRY_POINT, Variant

FOLDER_VARIABLE = "TROPC_CACHE_DIR"

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The first import of TVM, and its passes, are not safe from two threads at once.
_COMPILING = threading.Lock()


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tropc")
    return Path(os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or default))  # noqa: PTH111, it never raises


@functools.cache
def _generator() -> str:
    """Names the code that writes kernels, without importing it, since TVM takes seconds to import."""
    package = Path(__file__).parents[1]
    sources = sorted(path for stage in ("backends", "ir") for path in (package / stage).rglob("*.py"))
    return (
        metadata.version("apache-tvm") + hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    )


def _checksum(path: Path, library: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + library).digest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, library = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return library if checksum == _checksum(path, library) else None


def _write(path: Path, library: bytes) -> None:
    """A read-only home folder must not stop training."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as staged:
            staged.write_bytes(_checksum(path, library) + library)
    except OSError as error:
        warnings.warn(
            f"cannot keep compiled kernels in {path.parent} ({error.strerror}), so every run compiles them "
            f"again; set {FOLDER_VARIABLE} to a folder that you can write",
            stacklevel=1,
        )


def _library(variant: Variant, target: Target) -> bytes:
    key = hashlib.sha256(f"{_generator()} {variant} {target}".encode()).hexdigest()
    path = folder() / f"{key[:32]}.kernel"
    with _COMPILING:
        if (library := _read(path)) is None:
            from tropc.backends.training.kernel import build

            _write(path, library := build(variant, target))
    return library


@functools.cache
def load(variant: Variant, target: Target) -> int:
    """The kernel's address. It is loaded from memory, so that what runs is what was checked."""
    library = _library(variant, target)
    # The descriptor stays open: the loader knows libraries by path, so the number must not come round again.
    descriptor = os.memfd_create(ENTRY_POINT)
    path = Path(f"/proc/self/fd/{descriptor}")
    path.write_bytes(library)
    return ctypes.c_void_p.from_buffer(ctypes.CDLL(str(path))[ENTRY_POINT]).value or 0
