"""Compile CUDA source with the NVRTC of the `cuda` extra. No GPU, driver or toolkit is needed.

NVIDIA's Python bindings are not used: PyTorch pins them to its own CUDA release, and they load only that
release's NVRTC.
"""

import ctypes
from functools import cache
from importlib import metadata, resources
from pathlib import Path

from tropc.errors import TropcError


def packaged_file(package: str, pattern: str) -> Path:
    """A program or library that one of NVIDIA's wheels installed."""
    try:
        return next(Path(file.locate()) for file in metadata.files(package) or () if file.match(pattern))
    except (metadata.PackageNotFoundError, StopIteration):
        raise TropcError(
            f"target cuda needs the package {package}. Install tropc with its extra: pip install '.[cuda]'"
        ) from None


@cache
def _library() -> ctypes.CDLL:
    # NVRTC opens its built-ins by bare name, which finds a library that is already loaded.
    ctypes.CDLL(str(packaged_file("nvidia-cuda-nvrtc-cu12", "libnvrtc-builtins.so.*")))
    library = ctypes.CDLL(str(packaged_file("nvidia-cuda-nvrtc-cu12", "libnvrtc.so.*")))
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: object) -> None:
    if code := _library()[f"nvrtc{function}"](*arguments):
        raise TropcError(f"nvrtc{function} failed with {_library().nvrtcGetErrorString(code).decode()}")


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"Get{what}Size", program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    _call(f"Get{what}", program, content)
    return content.raw


def supported_architectures() -> list[str]:
    count = ctypes.c_int()
    _call("GetNumSupportedArchs", ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    _call("GetSupportedArchs", numbers)
    return [f"sm_{number}" for number in numbers]


def compile_image(source: str, architecture: str) -> bytes:
    """A cubin for an architecture such as `sm_90`, or PTX that ends in NUL for one such as `compute_90`."""
    text = (resources.files(__package__) / "prelude.cuh").read_text() + source
    options = [f"--gpu-architecture={architecture}".encode(), b"--disable-warnings"]
    program = ctypes.c_void_p()
    _call("CreateProgram", ctypes.byref(program), text.encode(), b"kernels.cu", 0, None, None)
    try:
        try:
            _call("CompileProgram", program, len(options), (ctypes.c_char_p * len(options))(*options))
        except TropcError as error:
            log = _fetch(program, "ProgramLog").decode(errors="replace").strip("\0\n")
            raise TropcError(f"{error}:\n{log}") from None
        return _fetch(program, "CUBIN" if architecture.startswith("sm_") else "PTX")
    finally:
        _call("DestroyProgram", ctypes.byref(program))
