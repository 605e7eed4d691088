"""The `emulator` device for CUDA bundles: their kernels and launcher, behind a stand-in for the driver."""

import ctypes
import io
import platform
import re
import tempfile
from collections.abc import Sequence
from functools import cache
from itertools import count
from os import PathLike
from pathlib import Path

import numpy as np
from elftools.elf.elffile import ELFFile

from tropc.errors import TropcError
from tropc.runtime.cuda.device import CudaDevice
from tropc.runtime.cuda.driver import LIBRARY, Driver
from tropc.runtime.cuda.images import KERNELS_FILE, LAUNCHER_FILE, capability, image_symbol, weights_symbol
from tropc.runtime.library import Library
from tropc.runtime.manifest import Manifest, read_intact_file, read_manifest
from tropc.runtime.status import Status
from tropc.runtime.toolchain import C_SOURCES, compile_c, stub_library, write_blob, zig

_SOURCES = C_SOURCES / "cuda/emulator"
_MACHINE = platform.machine()
_KERNEL_FLAGS = [
    *("-x", "c++", "-std=c++17", "-nostdinc", "-fno-exceptions", "-fPIC", "-fvisibility=hidden", "-w"),
    # Accesses must keep the sizes that they have in the source.
    *("-O1", "-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops", "-fno-builtin-memset"),
    *("-fno-builtin-memcpy", "-fno-builtin-memmove", "-fno-math-errno"),
    # As on a GPU, floats saturate when they become integers.
    *(
        "-fno-strict-aliasing",
        "-fwrapv",
        "-fsigned-char",
        "-ffp-contract=off",
        "-fno-strict-float-cast-overflow",
    ),
    *("-fsanitize=thread", "-mllvm", "-tsan-instrument-func-entry-exit=0"),
    *("-mllvm", "-tsan-instrument-memintrinsics=0"),
]
_KERNEL = re.compile(
    r"__global__\s+void\s+(?:__launch_bounds__\(\s*(?P<threads>\d+)[^)]*\)\s*)?"
    r"(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)\s*\{"
)
_SHARED_ARRAY = re.compile(
    r"__shared__\s+(?:(?:alignas|__align__)\((?P<alignment>\d+)\)\s+)?(?P<type>[\w ]+?)\s+"
    r"(?P<name>\w+)(?P<sizes>(?:\[[^]]+\])*);"
)
_TABLE = """
struct Parameter {{
  uint64_t bits;
  template <class T> __forceinline__ operator T *() {{ return (T *)bits; }}
  __forceinline__ operator int() {{ return bits; }}
}};
struct Kernel {{ const char *name; uint most_threads, parameters; void (*run)(const uint64_t *); }};
{callers}
extern "C" const Kernel tropc_kernels[] = {{{rows}{{}}}};
"""


class Machine(ctypes.Structure):
    """What the stand-in simulates, and what it has seen: `tropc_machine` in machine.h."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("has_driver", "gpus", "capability")),
        *((name, ctypes.c_int) for name in ("failing_call", "failing_result", "calls", "held")),
        ("free_bytes", ctypes.c_size_t),
        ("fault", ctypes.c_char * 512),
        ("log", ctypes.c_char * 8192),
    )


def _for_this_cpu(source: str) -> str:
    """CUDA source as C++, line for line, with a table of its kernels at the end."""
    declarations = count()

    def shared_array(match: re.Match[str]) -> str:
        array = f"__typeof__({match['type']}{match['sizes']})"
        alignment = match["alignment"] or f"sizeof({match['type']})"
        memory = f"tropc_shared_array({next(declarations)}, sizeof({array}), {alignment})"
        return f"auto &{match['name']} = *({array} *){memory};"

    callers, rows = [], []
    for number, kernel in enumerate(_KERNEL.finditer(source)):
        parameters = kernel["parameters"].count(",") + 1
        arguments = ", ".join(f"Parameter{{p[{index}]}}" for index in range(parameters))
        callers.append(
            f'__attribute__((no_sanitize("thread"))) static void tropc_call{number}(const uint64_t *p) '
            f"{{ {kernel['name']}({arguments}); }}\n"
        )
        rows.append(
            f'{{"{kernel["name"]}", {kernel["threads"] or "~0u"}, {parameters}, tropc_call{number}}}, '
        )
    # Unrolling would take longer to compile than it saves.
    rolled = re.sub(r"#pragma unroll.*", "", _SHARED_ARRAY.sub(shared_array, source))
    return f'#line 1 "{KERNELS_FILE}"\n{rolled}' + _TABLE.format(callers="".join(callers), rows="".join(rows))


@cache
def _common_files(machine: str) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="tropc-") as work:
        folder = Path(work)
        compile_c(folder, str(_SOURCES / "driver.c"), "driver.o", f"{machine}-linux-gnu", freestanding=False)
        libm = stub_library(folder, machine, "libm.so.6", ["expf"])
        return {name: (folder / name).read_bytes() for name in ("driver.o", libm)}


def _link_with_driver(
    folder: Path, bundle: str | PathLike[str], manifest: Manifest, inputs: Sequence[str]
) -> bytes:
    emulated = capability(manifest.instruction_sets[0])
    source = _for_this_cpu(read_intact_file(bundle, manifest, KERNELS_FILE).decode())
    (folder / "kernels.cc").write_text(f'{source}extern "C" const int tropc_capability = {emulated};\n')
    zig(
        *("clang", "-target", f"{_MACHINE}-linux-gnu", *_KERNEL_FLAGS, f"-D__CUDA_ARCH__={emulated}0"),
        *("-include", str(_SOURCES / "prelude.h"), "-c", "kernels.cc", "-o", "kernels.o"),
        folder=folder,
    )
    for name, content in _common_files(_MACHINE).items():
        (folder / name).write_bytes(content)
    zig(
        *("ld.lld", "-shared", "-Bsymbolic", "-z", "noexecstack", "--wrap=dlopen", "--wrap=dlsym"),
        *("kernels.o", *_common_files(_MACHINE), "--whole-archive", *inputs, "-o", "emulated.so"),
        folder=folder,
    )
    return (folder / "emulated.so").read_bytes()


def _launcher(folder: Path, bundle: str | PathLike[str], manifest: Manifest) -> str:
    """The bundle's own host code. If that is for another CPU, its source is built around the same data."""

    def copy(name: str) -> str:
        (folder / name).write_bytes(read_intact_file(bundle, manifest, name))
        return f"./{name}"

    if manifest.architecture == _MACHINE:
        return copy(f"lib{manifest.name}.a")
    library = read_intact_file(bundle, manifest, manifest.library)
    elf = ELFFile(io.BytesIO(library))
    blobs = {
        weights_symbol(manifest.name),
        *(image_symbol(manifest.name, i) for i in manifest.instruction_sets),
    }
    launcher = copy(LAUNCHER_FILE)
    for symbol in elf.get_section_by_name(".symtab").iter_symbols():
        if symbol.name in blobs:
            start = next(elf.address_offsets(symbol["st_value"]))
            write_blob(folder, symbol.name, library[start : start + symbol["st_size"]])
    copy(f"{manifest.name}.h")
    compile_c(folder, launcher, "launcher.o", f"{_MACHINE}-linux-gnu")
    return "launcher.o"


def write_stand_in(bundle: str | PathLike[str], folder: str | PathLike[str]) -> None:
    """Put a libcuda.so.1 in `folder` that runs this bundle's kernels, for a program's LD_LIBRARY_PATH."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tropc-") as work:
        Path(folder, LIBRARY).write_bytes(_link_with_driver(Path(work), bundle, read_manifest(bundle), []))


def emulated_library(bundle: str | PathLike[str], manifest: Manifest) -> Library:
    """The bundle's functions and the driver's, on a machine of their own."""
    if platform.system() != "Linux" or _MACHINE not in ("x86_64", "aarch64"):
        raise TropcError("the emulator for CUDA bundles needs x86-64 or ARM64 Linux")
    with tempfile.TemporaryDirectory(prefix="tropc-") as work:
        launcher = _launcher(Path(work), bundle, manifest)
        return Library(manifest.library, _link_with_driver(Path(work), bundle, manifest, [launcher]))


def machine_of(library: Library) -> Machine:
    return Machine.in_dll(library.loaded, "tropc_machine")


class EmulatedCudaDevice(CudaDevice):
    def __init__(self, manifest: Manifest, library: Library, gpu: int = 0) -> None:
        self._library, self.machine = library, machine_of(library)
        super().__init__(manifest, library, gpu)

    def _driver(self) -> Driver:
        return Driver(self._library.loaded, self._library)

    def _explain(self, status: Status, function: str | None, result: int) -> str:
        fault, self.machine.fault = self.machine.fault.decode(), b""
        if fault:
            return f"{self._manifest.library} stopped in the emulator: {fault}"
        return super()._explain(status, function, result)

    def run(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        """On a context of its own, whose memory is poisoned afresh and has no room beyond this batch."""
        return CudaDevice.run(
            EmulatedCudaDevice(self._manifest, self._library, self._gpu_number), batch, arrays
        )
