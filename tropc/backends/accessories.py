"""What a bundle holds that is the same for every model: the thread pool, and the loader for Python."""

import io
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import tropc
from tropc.backends.targets import GpuTarget, Target
from tropc.runtime.threads import POOL_LIBRARY
from tropc.runtime.toolchain import C_SOURCES, compile_c, zig

POOL_SOURCES = ("tropc_pool.c", "tropc_pool.h")
LOADER = "tropc-runtime.zip"
# tropc.runtime, and all that it imports of the rest.
_LOADER_MODULES = ("__init__.py", "errors.py", "files.py", "version.py", "runtime/**/*.py")


def accessory_files(target: Target | GpuTarget) -> list[str]:
    if isinstance(target, GpuTarget):
        return [LOADER]
    loads_in_python = target.system == "linux"
    return [*POOL_SOURCES * target.threads, *(POOL_LIBRARY, LOADER) * loads_in_python]


@cache
def _loader() -> bytes:
    package, content = Path(tropc.__file__).parent, io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in sorted(path for pattern in _LOADER_MODULES for path in package.glob(pattern)):
            undated = zipfile.ZipInfo(path.relative_to(package.parent).as_posix())
            archive.writestr(undated, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return content.getvalue()


@cache
def _pool_library(triple: str, page_size: int) -> bytes:
    """It names no C library, and so takes its threads from whichever the program has."""
    with tempfile.TemporaryDirectory(prefix="tropc-") as name:
        folder = Path(name)
        compile_c(folder, str(C_SOURCES / POOL_SOURCES[0]), "pool.o", triple, freestanding=False)
        zig(
            *("ld.lld", "-shared", "-soname", POOL_LIBRARY, "--strip-all", "-z", "noexecstack"),
            *("-z", f"max-page-size={page_size}", "pool.o", "-o", POOL_LIBRARY),
            folder=folder,
        )
        return (folder / POOL_LIBRARY).read_bytes()


def write_accessories(target: Target | GpuTarget, folder: Path) -> None:
    for file in accessory_files(target):
        if file == LOADER:
            content = _loader()
        elif file == POOL_LIBRARY:
            assert isinstance(target, Target)
            content = _pool_library(target.triple, target.page_size)
        else:
            content = (C_SOURCES / file).read_bytes()
        (folder / file).write_bytes(content)
