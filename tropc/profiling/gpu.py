"""Time and energy of a CUDA bundle on this machine's GPU."""

from collections.abc import Callable
from dataclasses import asdict

import numpy as np

from tropc.errors import TropcError
from tropc.profiling.draft import Draft
from tropc.runtime.cuda.dlpack import GpuArray
from tropc.runtime.cuda.driver import Gpu
from tropc.runtime.cuda.network import CudaNetwork
from tropc.runtime.cuda.timing import time_kernels, time_on_gpu
from tropc.runtime.energy import Energy, NoMeterError, measure_energy, nvml_counter
from tropc.runtime.timing import Timing

# Launches are queued this far ahead, so that the GPU does not wait for Python.
_BURST_SECONDS = 0.02


def _add_kernels(draft: Draft, network: CudaNetwork, inputs: list[np.ndarray], seconds: float) -> None:
    for kernel in time_kernels(network, draft.profile["batch"], inputs, seconds):
        layer = draft.layers[-1 if kernel.layer is None else kernel.layer]
        layer["seconds"] = (layer["seconds"] or 0.0) + kernel.seconds
        draft.profile["kernels"].append(
            {"name": kernel.name, "layer": layer["name"], "seconds": kernel.seconds}
        )


def _energy(gpu: Gpu, launch: Callable[[], None], batch: int, timing: Timing) -> Energy:
    launches = 1 + int(_BURST_SECONDS / max(timing.median_seconds, 1e-6))

    def burst() -> int:
        for _ in range(launches):
            launch()
        gpu.synchronize(0)
        return launches * batch

    with gpu.current():
        try:
            with nvml_counter(gpu.driver.bus_id(gpu.number)) as counter:
                return measure_energy(counter, burst)
        except NoMeterError as error:
            try:
                from tropc.runtime.bench import board_energy

                return board_energy(burst, error)
            except (ModuleNotFoundError, TropcError) as obstacle:  # the times need no runner
                raise NoMeterError(f"{error}. A board's meter cannot be read either: {obstacle}") from None


def measure_on_gpu(draft: Draft, network: CudaNetwork, inputs: list[np.ndarray], seconds: float) -> None:
    gpu, batch = network.launcher.gpu, draft.profile["batch"]
    outputs = [GpuArray(gpu, tensor.shape_at(batch), tensor.dtype) for tensor in network.outputs]
    launch = network.bind(list(map(network.to_gpu, inputs)), outputs)
    timing = time_on_gpu(gpu, launch, seconds)
    draft.profile.update(gpu=gpu.driver.name(gpu.number), image=network.launcher.image, time=asdict(timing))
    _add_kernels(draft, network, inputs, seconds)
    draft.add_energy(lambda: _energy(gpu, launch, batch, timing))
