"""What this machine can run."""

import platform
import re
import sys
from functools import cache
from pathlib import Path

# As Linux names them. runtime/c/cpu-x86.h makes the same test inside a bundle.
_AVX2 = {"avx2", "fma", "bmi1", "bmi2", "abm", "movbe", "f16c"}
_NEEDED_FLAGS = {"avx2": _AVX2, "avx512": _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}}


@cache
def _flags() -> set[str]:
    match = re.search(r"^flags\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return set(match[1].split()) if match else set()


def runs(architecture: str, instruction_set: str) -> bool:
    if sys.platform != "linux" or platform.machine() != architecture:
        return False
    return instruction_set not in _NEEDED_FLAGS or _NEEDED_FLAGS[instruction_set] <= _flags()
