"""Training kernels, compiled on first use and kept on disk.

An entry is a checksum and then a library. It appears by an atomic rename, so processes need no lock: at
worst, two compile the same kernel. An entry whose checksum is wrong, or that another user wrote,
is compiled again.
"""

import functools
import hashlib
import os
import sys
import threading
import warnings
from importlib import metadata
from pathlib import Path

from tropc.backends.exception_hook import keeping_exception_hook
from tropc.backends.targets import Target
from tropc.errors import TropcError
from tropc.files import replacing
from tropc.ir.training import ENTRY_POINT, Variant
from tropc.runtime.library import Library

FOLDER_VARIABLE = "TROPC_CACHE_DIR"

_expanded = os.path.expanduser  # unlike Path.expanduser, it never raises
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The first import of TVM, and its passes, are not safe from two threads at once.
_COMPILING = threading.RLock()
if sys.platform == "linux":
    # A child forked in the middle of a compile would wait for ever for a thread that it does not have.
    os.register_at_fork(
        before=_COMPILING.acquire, after_in_parent=_COMPILING.release, after_in_child=_COMPILING.release
    )


def folder() -> Path | None:
    """None without a home. No default is relative, or code would be loaded from the working directory."""
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(_expanded(chosen))
    defaults = (Path(_expanded(base)) for base in (os.environ.get("XDG_CACHE_HOME", ""), "~/.cache"))
    return next((base / "tropc" for base in defaults if base.is_absolute()), None)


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
        with path.open("rb") as file:
            # Whoever can write to the folder can also compute a checksum.
            if os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
                return None
            entry = file.read()
    except OSError:
        return None
    checksum, library = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return library if checksum == _checksum(path, library) else None


def _warn_not_kept(reason: str) -> None:
    warnings.warn(
        f"cannot keep compiled kernels ({reason}), so every run compiles them again; "
        f"set {FOLDER_VARIABLE} to a folder that you can write",
        stacklevel=1,
    )


def _write(path: Path, library: bytes) -> None:
    """A read-only home folder must not stop training."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path, inherit=False) as staged:  # what is there may be another user's
            staged.write_bytes(_checksum(path, library) + library)
            staged.chmod(staged.stat().st_mode & 0o644)
    except OSError as error:
        _warn_not_kept(f"{path.parent}: {error.strerror}")


def _build(variant: Variant, target: Target) -> bytes:
    with keeping_exception_hook():
        from tropc.backends.training.kernel import build

    return build(variant, target)


def _library(variant: Variant, target: Target) -> bytes:
    key = hashlib.sha256(f"{_generator()} {variant} {target}".encode()).hexdigest()
    with _COMPILING:
        if (kept_in := folder()) is None:
            _warn_not_kept("there is no home folder")
            return _build(variant, target)
        path = kept_in / f"{key[:32]}.kernel"
        if (library := _read(path)) is None:
            _write(path, library := _build(variant, target))
    return library


@functools.cache
def load(variant: Variant, target: Target) -> Library | None:
    """Loaded from memory, so that what runs is what was checked. None if this system cannot do that."""
    try:
        return Library(ENTRY_POINT, _library(variant, target))
    except (TropcError, OSError, ImportError) as error:
        warnings.warn(f"no training kernel, so a much slower path runs instead: {error}", stacklevel=1)
        return None
