"""The memory limit: how soon one core can read a layer's operands and write its result, and do no more."""

import ctypes
import platform
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from tools.benchmark.timing import Loop
from tropc.runtime.toolchain import zig

VARIANTS = ("one_stream", "one_stream_prefetched", "four_streams")
_LINE = 64
_ZIG_CPUS = {"avx512": "x86_64_v4", "avx2": "x86_64_v3", "sse2": "x86_64", "neon": "generic"}


@cache
def _library(isa: str) -> ctypes.CDLL:
    options = ["-target", f"{platform.machine()}-linux-none", f"-mcpu={_ZIG_CPUS[isa]}"]
    options += ["-O2", "-shared", "-fPIC", "-ffreestanding", "-nostdlib"]
    options += ["-mprefer-vector-width=512"] * (isa == "avx512")
    with tempfile.TemporaryDirectory() as folder:
        zig("cc", *options, str(Path(__file__).with_suffix(".c")), "-o", "bandwidth.so", folder=Path(folder))
        return ctypes.CDLL(f"{folder}/bandwidth.so")


def memory_probes(isa: str, read: Sequence[np.ndarray], written: np.ndarray) -> dict[str, Loop]:
    """Several ways to pass over these very arrays, in aligned vectors. The quickest is the limit."""
    # A result of less than a line still needs one to be written to.
    arrays = [*read, written if written.nbytes >= 2 * _LINE else np.zeros(2 * _LINE, np.uint8)]
    skipped = [-array.ctypes.data % _LINE for array in arrays]
    starts = [array.ctypes.data + skip for array, skip in zip(arrays, skipped, strict=True)]
    lines = [max(0, array.nbytes - skip) // _LINE for array, skip in zip(arrays, skipped, strict=True)]
    table = ctypes.c_size_t * len(arrays)

    def loop(variant: str) -> Loop:
        function, arguments = _library(isa)[variant], (table(*starts), table(*lines))
        return lambda count: function(ctypes.c_size_t(count), *arguments, ctypes.c_size_t(len(arrays)))

    return {variant: loop(variant) for variant in VARIANTS}
