"""What this machine can run."""

import platform
import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from tropc.errors import TropcError
from tropc.runtime.cuda.driver import system_driver

HALF_SET = "neon_fp16"
# As Linux names them. runtime/c/cpu-*.h make the same test inside a bundle.
_AVX2 = {"avx2", "fma", "bmi1", "bmi2", "abm", "movbe", "f16c"}
_NEEDED_FLAGS = {
    "avx2": _AVX2,
    "avx512": _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    HALF_SET: {"fphp", "asimdhp"},
}
_CPU_NAMES = {("AuthenticAMD", "26"): "znver5"}


@cache
def _cpu_info(field: str) -> str:
    match = re.search(rf"^{field}\s*: *(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else ""


def cpu_name() -> str:
    """LLVM's name for this processor if tropc tunes for it, and otherwise "generic"."""
    return _CPU_NAMES.get((_cpu_info("vendor_id"), _cpu_info("cpu family")), "generic")


def has_gpu() -> bool:
    """Whether NVIDIA's driver is installed, and finds a GPU."""
    try:
        system_driver().device(0)
    except TropcError:
        return False
    return True


def suffice(features: Iterable[str], instruction_set: str) -> bool:
    """`features` are those that Linux lists for a CPU of the right architecture."""
    return _NEEDED_FLAGS.get(instruction_set, set()) <= set(features)


def _architecture() -> str:
    """That of this process: a Raspberry Pi often runs 32-bit programs on a 64-bit kernel."""
    machine = platform.machine()
    is_32_bit_arm = machine in ("armv7l", "armv8l", "aarch64") and sys.maxsize < 2**32
    return "armv7" if is_32_bit_arm else machine


def runs(architecture: str, instruction_set: str) -> bool:
    if sys.platform != "linux" or _architecture() != architecture:
        return False
    return suffice(_cpu_info("(?:flags|Features)").split(), instruction_set)


def runs_bundle(system: str, architecture: str, instruction_set: str) -> bool:
    """WebAssembly runs on any machine, in wasmtime."""
    return system == "web" or (system == "linux" and runs(architecture, instruction_set))
