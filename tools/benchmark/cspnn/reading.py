"""The least time in which one core can read some bytes: a C loop that does nothing else with them."""

import ctypes
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmark.timing import Loop
from tropc.runtime.toolchain import zig

_ROUND_BYTES = 256
_SOURCE = """
typedef unsigned line __attribute__((vector_size(64)));
unsigned read_all(const line *start, const line *end, long count) {
  line a = {0}, b = {0}, c = {0}, d = {0};
  while (count--) {
    __asm__ volatile("" ::: "memory");
    for (const line *p = start; p < end; p += 4) a ^= p[0], b ^= p[1], c ^= p[2], d ^= p[3];
  }
  return __builtin_reduce_xor(a ^ b ^ c ^ d);
}
"""


@cache
def _read_all() -> Callable[..., Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "read.c").write_text(_SOURCE)
        options = ["-O2", "-march=native", "-shared", "-fPIC", "-nostdlib", "-ffreestanding"]
        zig("cc", *options, "read.c", "-o", "read.so", folder=Path(folder))
        function = ctypes.CDLL(f"{folder}/read.so").read_all
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]
    return function


def reading_loop(size: int) -> Loop:
    """Reads `size` aligned bytes, `count` times over."""
    memory = np.ones(size + 2 * _ROUND_BYTES, np.uint8)
    aligned = memory[-memory.ctypes.data % _ROUND_BYTES :]
    # These pointers keep the memory alive.
    return partial(
        _read_all(), *(part.ctypes.data_as(ctypes.c_void_p) for part in (aligned[:size], aligned[size:]))
    )
