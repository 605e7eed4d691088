"""Measure the most that the card can do: add+max pairs in registers, and a plain copy."""

import ctypes
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tools.gpu_check import timing
from tools.gpu_check.limit_files import CUBIN, DESCRIPTIONS, THREADS, LimitKernel
from tropc.runtime.cuda.driver import system_driver

# Whole waves, whether a multiprocessor holds 8, 6, 4 or 3 blocks at once.
_BLOCKS_PER_MULTIPROCESSOR = 24
_PAIRS_PER_THREAD = 2**16
_COPIED_BYTES = 2**30


def _pairs_per_second(module: ctypes.c_void_p, kernel: LimitKernel, blocks: int) -> float:
    driver, stream = system_driver(), ctypes.c_void_p(timing.stream())
    function = driver.new_handle("cuModuleGetFunction", module, kernel.symbol.encode())
    values, rounds = (
        torch.randn(3 * THREADS, device=timing.DEVICE),
        _PAIRS_PER_THREAD // kernel.pairs_per_round,
    )
    arguments = ctypes.c_void_p(values.data_ptr()), ctypes.c_int(rounds)
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    launch = partial(
        driver.call, "cuLaunchKernel", function, blocks, 1, 1, THREADS, 1, 1, 0, stream, pointers, None
    )
    return blocks * THREADS * rounds * kernel.pairs_per_round / timing.median_seconds(launch)


def measure_card(folder: Path) -> dict[str, Any]:
    """Each limit is that of its fastest kernel."""
    timing.stream()
    source, destination = torch.rand(2, _COPIED_BYTES // 4, device=timing.DEVICE)
    copy_seconds = timing.median_seconds(partial(destination.copy_, source))

    card, cubin = torch.cuda.get_device_properties(0), (folder / CUBIN).read_bytes()
    module = system_driver().new_handle("cuModuleLoadData", cubin)
    kernels = [LimitKernel(**fields) for fields in json.loads((folder / DESCRIPTIONS).read_text())]
    blocks = card.multi_processor_count * _BLOCKS_PER_MULTIPROCESSOR
    rates = {kernel: _pairs_per_second(module, kernel, blocks) for kernel in kernels}
    return {
        "name": card.name,
        "multiprocessors": card.multi_processor_count,
        "torch": str(torch.__version__),
        "copy_bytes_per_second": 2 * _COPIED_BYTES / copy_seconds,
        "limits": {kernel.kind: rates[kernel] for kernel in sorted(rates, key=rates.__getitem__)},
        "limit_kernels": {kernel.symbol: rate for kernel, rate in rates.items()},
    }
