"""The add+max limit of `tropc profile`, as a call in this process that can take turns with others."""

import ctypes
import platform
import tempfile
import timeit
from collections.abc import Callable
from functools import cache, partial

from tropc.profiling import limit


@cache
def add_max_probe(isa: str, bits: int = 32) -> tuple[Callable[[], None], int]:
    """A call of about 0.2 ms, and the pairs that it does. This processor must support `isa`.

    The numbers are floats at 32 `bits`, and integers at 16 and 8.
    """
    probe = limit.probe_for(f"{platform.machine()}-linux-gnu", isa)
    dtype = "float32" if bits == 32 else f"int{bits}"
    if probe is None:
        raise ValueError(f"{isa} does not run on {platform.machine()}")
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(limit.library(probe))
        add_max = ctypes.CDLL(file.name)[limit.symbol(dtype)]
    add_max.argtypes, add_max.restype = [ctypes.c_size_t], None
    rounds = limit.rounds_per_call(
        lambda count: min(timeit.repeat(partial(add_max, count), number=1, repeat=50))
    )
    return partial(add_max, rounds), rounds * probe.pairs(dtype)
