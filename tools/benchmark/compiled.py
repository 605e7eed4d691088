"""The tropc side of the benchmark: a workload's bundle, called from Python and from C."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tropc
from tools.benchmark.workloads import Workload
from tropc.runtime import load
from tropc.runtime.toolchain import zig

_C_LOOP = """
#include "net.h"
static unsigned char arena[NET_ARENA_BYTES];
int repeat(long count, size_t batch, float **tensors) {{
  int status = TROPC_OK;
  while (count--) status |= net_run_batch(arena, batch, {arguments});
  return status;
}}
"""


def compile_workload(
    workload: Workload, folder: Path, target: str = "native", cpu: str | None = None, **options: Any
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(workload.onnx(), folder / "net.onnx")
    tropc.compile(folder / "net.onnx", target, cpu=cpu, output=folder / "net", **options)
    return folder / "net"


def python_call(workload: Workload, bundle: Path) -> Callable[[], np.ndarray]:
    return partial(load(bundle, device="local"), *workload.inputs())


@dataclass
class CLoop:
    """Calls `net_run_batch` `count` times from C, on the same NumPy arrays."""

    inputs: Sequence[np.ndarray]
    result_shape: Sequence[int]
    bundle: Path
    batch: int = 1

    def __post_init__(self) -> None:
        self.result = np.zeros(self.result_shape, np.float32)
        self._tensors = [*self.inputs, self.result]
        self._pointers = (ctypes.c_void_p * len(self._tensors))(
            *(array.ctypes.data for array in self._tensors)
        )
        folder = self.bundle.parent
        arguments = ", ".join(f"tensors[{index}]" for index in range(len(self._tensors)))
        (folder / "loop.c").write_text(_C_LOOP.format(arguments=arguments))
        sources = ["loop.c", "-I", self.bundle.name, f"{self.bundle.name}/libnet.a"]
        zig(
            "cc",
            "-O2",
            "-shared",
            "-fPIC",
            "-nostdlib",
            "-ffreestanding",
            *sources,
            "-o",
            "loop.so",
            folder=folder,
        )
        self._repeat = ctypes.CDLL(str(folder / "loop.so")).repeat

    def __call__(self, count: int) -> None:
        if status := self._repeat(ctypes.c_long(count), ctypes.c_size_t(self.batch), self._pointers):
            raise RuntimeError(f"net_run_batch returned status {status}")
