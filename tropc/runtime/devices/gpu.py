"""NVIDIA's driver and NVML, called in a hosted runner. Bundles run on GPU 0 there."""

import struct

from tropc.runtime.devices.runner import Runner
from tropc.runtime.energy import Counter, NoMeterError

_RTLD_NOW, _TEXT_BYTES = 2, 256
_WORD = struct.Struct("<Q")


def _open(runner: Runner, name: str) -> int:
    text = runner.text(name)
    return runner.call(runner.symbol("dlopen"), text.address, _RTLD_NOW)


def gpu_text(runner: Runner, function: str) -> str:
    """From `cuDeviceGetName` or `cuDeviceGetPCIBusId`, once a bundle has started the driver."""
    driver, answer = _open(runner, "libcuda.so.1"), runner.allocate(_TEXT_BYTES)
    runner.call(runner.symbol("cuDeviceGet", driver), answer.address, 0)
    (gpu,) = _WORD.unpack(runner.read(answer.address, _WORD.size))
    runner.call(runner.symbol(function, driver), answer.address, _TEXT_BYTES - 1, gpu)
    return runner.text_at(answer.address)


def remote_nvml_counter(runner: Runner) -> Counter:
    """pynvml would need Python on the device."""
    nvml = _open(runner, "libnvidia-ml.so.1")
    if not nvml:
        raise NoMeterError(f"{runner.name} has no NVML, which comes with the driver's nvidia-smi")
    answer, bus_id = runner.allocate(_WORD.size), runner.text(gpu_text(runner, "cuDeviceGetPCIBusId"))
    names = "nvmlInit_v2", "nvmlDeviceGetHandleByPciBusId_v2", "nvmlDeviceGetTotalEnergyConsumption"
    start, find, read = (runner.symbol(name, nvml) for name in names)

    def ask(function: int, *arguments: int) -> int:
        if not function or runner.status_of(function, *arguments, answer.address):
            raise NoMeterError(
                "NVML gives no energy for this GPU. It does for whole discrete GPUs from Volta on"
            )
        return _WORD.unpack(runner.read(answer.address, _WORD.size))[0]

    ask(start)
    gpu = ask(find, bus_id.address)
    return lambda: ask(read, gpu) / 1e3
