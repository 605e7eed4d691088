"""What `tropc profile` reports: a bundle's time and energy on this machine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tropc.errors import TropcError
from tropc.runtime.cuda.dlpack import GpuArray
from tropc.runtime.cuda.driver import Gpu
from tropc.runtime.cuda.network import CudaNetwork
from tropc.runtime.cuda.timing import time_kernels, time_on_gpu
from tropc.runtime.energy import Energy, NoMeterError, measure_energy, nvml_counter
from tropc.runtime.network import Network
from tropc.runtime.timing import Timing, time_calls
from tropc.samples import random_samples

# Launches are queued this far ahead, so that the GPU does not wait for Python.
_BURST_SECONDS = 0.02
_CLOSING_LAYER = {"name": "(outputs)", "op": "copy"}


@dataclass
class Profile:
    """Times are for the whole batch, and energy for one sample. `notes` say why a figure is missing.

    On a GPU, `time` is for tensors that are there already, and `time_from_host` adds the copies.
    """

    name: str
    target: str
    device: str
    batch: int
    gpu: str | None = None
    image: str | None = None
    time: Timing | None = None
    time_from_host: Timing | None = None
    kernels: list[dict[str, Any]] = field(default_factory=list)
    layers: list[dict[str, Any]] = field(default_factory=list)
    energy: Energy | None = None
    notes: list[str] = field(default_factory=list)


def _inputs(network: Network, batch: int) -> list[np.ndarray]:
    sample = next(random_samples(network.inputs, non_finite=False))
    try:
        return [
            np.tile(array, (batch,) + (1,) * (array.ndim - 1)) if tensor.batched else array
            for array, tensor in zip(sample, network.inputs, strict=True)
        ]
    except (MemoryError, OverflowError, ValueError):
        raise TropcError(f"--batch: the inputs for {batch} samples do not fit in memory") from None


def _add_layers(result: Profile, network: CudaNetwork, inputs: list[np.ndarray]) -> None:
    rows: dict[int | None, dict[str, Any]] = {}
    for kernel in time_kernels(network, result.batch, inputs):
        layer = _CLOSING_LAYER if kernel.layer is None else network.manifest.layers[kernel.layer]
        row = rows.setdefault(kernel.layer, {"name": layer["name"], "op": layer["op"], "seconds": 0.0})
        row["seconds"] += kernel.seconds
        result.kernels.append({"name": kernel.name, "layer": layer["name"], "seconds": kernel.seconds})
    result.layers = list(rows.values())


def _gpu_energy(gpu: Gpu, launch: Callable[[], None], batch: int, timing: Timing) -> Energy:
    launches = 1 + int(_BURST_SECONDS / max(timing.median_seconds, 1e-6))

    def burst() -> int:
        for _ in range(launches):
            launch()
        gpu.synchronize(0)
        return launches * batch

    with nvml_counter(gpu.driver.bus_id(gpu.number)) as counter, gpu.current():
        return measure_energy(counter, burst)


def _profile_on_gpu(result: Profile, network: CudaNetwork, inputs: list[np.ndarray]) -> None:
    gpu = network.launcher.gpu
    result.gpu, result.image = gpu.driver.name(gpu.number), network.launcher.image
    outputs = [GpuArray(gpu, tensor.shape_at(result.batch), tensor.dtype) for tensor in network.outputs]
    launch = network.bind(list(map(network.to_gpu, inputs)), outputs)
    result.time = time_on_gpu(gpu, launch)
    result.time_from_host = time_calls(lambda: network.run(inputs))
    _add_layers(result, network, inputs)
    try:
        result.energy = _gpu_energy(gpu, launch, result.batch, result.time)
    except NoMeterError as error:
        result.notes.append(f"No energy: {error}.")


def profile(network: Network, batch: int = 1) -> Profile:
    """Measure a loaded bundle on seeded random inputs."""
    if not isinstance(batch, int) or batch < 1:
        raise TropcError(f"--batch must be 1 or more, not {batch!r}")
    if batch > 1 and not any(tensor.batched for tensor in network.inputs):
        raise TropcError(
            f"--batch: bundle {network.manifest.name!r} has a fixed batch. Leave the option out."
        )
    result = Profile(network.manifest.name, network.manifest.target, network.device, batch)
    if network.device == "emulator":
        result.notes.append(
            "No time or energy: an emulator's say nothing of a device's. Profile it on the device."
        )
    elif isinstance(network, CudaNetwork):
        _profile_on_gpu(result, network, _inputs(network, batch))
    else:
        inputs = _inputs(network, batch)
        result.time = time_calls(lambda: network.run(inputs))
        result.notes.append("No time per layer and no energy: those are measured for CUDA bundles only.")
    return result
