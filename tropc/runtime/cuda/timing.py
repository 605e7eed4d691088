"""Time a CUDA bundle by the GPU's own clock: as a whole, by kernel, and by layer."""

import ctypes
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from tropc.runtime.cuda.driver import Gpu
from tropc.runtime.cuda.network import CudaNetwork
from tropc.runtime.timing import Timing, repeated, summary


@dataclass(frozen=True)
class KernelTime:
    """One launch. `layer` is its place in the manifest's layers, or None for a copy to an output."""

    name: str
    layer: int | None
    seconds: float


def time_on_gpu(gpu: Gpu, launch: Callable[[], None], seconds: float = 0.5) -> Timing:
    """`launch` queues work on the default stream."""
    with gpu.current() as driver, ExitStack() as cleanup:

        def new_event() -> ctypes.c_void_p:
            event = driver.new_handle("cuEventCreate", 0)
            cleanup.callback(driver.call, "cuEventDestroy_v2", event)
            return event

        start, end, milliseconds = new_event(), new_event(), ctypes.c_float()

        def measure() -> float:
            driver.call("cuEventRecord", start, None)
            launch()
            driver.call("cuEventRecord", end, None)
            driver.call("cuStreamSynchronize", None)
            driver.call("cuEventElapsedTime", ctypes.byref(milliseconds), start, end)
            return milliseconds.value / 1e3

        return summary(repeated(measure, seconds))


def time_kernels(
    network: CudaNetwork, batch: int, inputs: Sequence[np.ndarray], seconds: float = 0.5
) -> list[KernelTime]:
    """The median of each launch, in order."""
    arrays = [*inputs, *(np.empty(tensor.shape_at(batch), tensor.dtype) for tensor in network.outputs)]
    runs = repeated(lambda: network.launcher.time_launches(batch, arrays), seconds)
    return [
        KernelTime(
            f"{times[0].kernel}_{network.launcher.image}",
            None if times[0].layer < 0 else times[0].layer,
            statistics.median(each.seconds for each in times),
        )
        for times in zip(*runs, strict=True)
    ]
