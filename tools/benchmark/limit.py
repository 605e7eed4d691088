"""The most add+max pairs that one core can do: a loop that touches nothing but registers."""

import ctypes
import platform
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from tropc.backends.link import zig

SOURCE = Path(__file__).with_suffix(".c")
# Covers a latency of four cycles on three pipes, and still fits the 16 registers of SSE2 and AVX2.
CHAINS = 12
PROBE_SECONDS = 0.2e-3
CALIBRATION_ROUNDS = 20_000


@dataclass(frozen=True)
class InstructionSet:
    architecture: str
    lanes: int
    zig_cpu: str


INSTRUCTION_SETS = {
    "avx512": InstructionSet("x86_64", 16, "x86_64_v4"),
    "avx2": InstructionSet("x86_64", 8, "x86_64_v3"),
    "sse2": InstructionSet("x86_64", 4, "x86_64"),
    "neon": InstructionSet("aarch64", 4, "generic"),
}


@cache
def add_max_probe(isa: str, bits: int = 32) -> tuple[Callable[[], None], int]:
    """A call of about 0.2 ms, and the pairs that it does. This processor must support `isa`.

    The numbers are floats at 32 `bits`, and integers at 16 and 8.
    """
    if isa not in INSTRUCTION_SETS:
        raise ValueError(f"unknown instruction set {isa!r}; choose from {', '.join(INSTRUCTION_SETS)}")
    if INSTRUCTION_SETS[isa].architecture != platform.machine():
        raise ValueError(f"{isa} does not run on {platform.machine()}")
    with tempfile.TemporaryDirectory() as directory:
        add_max = ctypes.CDLL(str(build_library(isa, Path(directory), bits))).add_max
    add_max.argtypes = [ctypes.c_uint64]
    add_max.restype = None

    seconds = min(timeit.repeat(partial(add_max, CALIBRATION_ROUNDS), number=1, repeat=50))
    rounds = max(1, round(CALIBRATION_ROUNDS * PROBE_SECONDS / seconds))
    return partial(add_max, rounds), rounds * CHAINS * INSTRUCTION_SETS[isa].lanes * 32 // bits


def build_library(isa: str, directory: Path, bits: int = 32) -> Path:
    """Compiles the loop into a freestanding Linux library in `directory`, on any host."""
    options = [f"-DISA_{isa}", f"-DCHAINS={CHAINS}", *[f"-DBITS={bits}"] * (bits < 32)]
    return build_freestanding(SOURCE, INSTRUCTION_SETS[isa], options, directory)


def build_freestanding(
    source: Path, instruction_set: InstructionSet, options: list[str], directory: Path
) -> Path:
    library = directory / f"{source.stem}_{instruction_set.zig_cpu}.so"
    target = ["-target", f"{instruction_set.architecture}-linux-none", f"-mcpu={instruction_set.zig_cpu}"]
    flags = ["-O2", "-shared", "-fPIC", "-ffreestanding", "-nostdlib", *options]
    zig("cc", *target, *flags, str(source), "-o", library.name, folder=directory)
    return library
