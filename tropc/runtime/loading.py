"""Choose the device for a bundle, and load it there."""

from os import PathLike
from typing import TypeGuard

from tropc.errors import TropcError
from tropc.runtime import host
from tropc.runtime.cuda import images
from tropc.runtime.cuda.device import CudaDevice, GpuError
from tropc.runtime.cuda.network import CudaNetwork
from tropc.runtime.library import Library
from tropc.runtime.local import LocalNetwork, local_device
from tropc.runtime.manifest import Manifest, read_intact_file, read_manifest
from tropc.runtime.network import Network
from tropc.runtime.status import Status

DEVICES = ("local", "emulator", "ssh://[user@]host[:port]", "adb://[serial]")
_NO_USABLE_GPU = {Status.NO_DRIVER, Status.NO_DEVICE, Status.UNSUPPORTED_GPU}


def _needs(bundle: str | PathLike[str], manifest: Manifest) -> str:
    needed = "a GPU" if manifest.target == images.TARGET else manifest.instruction_sets[-1]
    return f"{bundle} needs {manifest.architecture} {manifest.system} with {needed}"


def _emulated(bundle: str | PathLike[str], manifest: Manifest, library: bytes, threads: int) -> Network:
    try:
        if manifest.target == images.TARGET:
            from tropc.runtime.cuda.emulator import EmulatedCudaDevice, emulated_library

            device = EmulatedCudaDevice(manifest, emulated_library(bundle, manifest))
            return CudaNetwork(manifest, device, "emulator")

        from tropc.runtime.emulator import EmulatorDevice

        return Network(manifest, EmulatorDevice(manifest, library), "emulator", threads)
    except ModuleNotFoundError as error:  # on a board, with the loader from a bundle
        raise TropcError(
            f"{_needs(bundle, manifest)}, and emulating that takes the package {error.name}. "
            "Compile the model for this machine, or install tropc."
        ) from error


def _remote(bundle: str | PathLike[str], manifest: Manifest, device: str, threads: int) -> Network:
    from tropc.runtime.devices.model import RemoteModel
    from tropc.runtime.devices.opening import open_runner

    runner, library = open_runner(device, bundle, manifest)
    return Network(manifest, RemoteModel(runner, manifest, library, threads), device, threads)


def is_remote(device: str | None) -> TypeGuard[str]:
    return isinstance(device, str) and device.startswith(("ssh://", "adb://"))


def check_device(device: str | None, threads: int) -> None:
    if not isinstance(threads, int) or threads < 1:
        raise TropcError(f"--threads must be 1 or more, not {threads!r}")
    if not is_remote(device) and device not in (None, *DEVICES):
        raise TropcError(f"--device: unknown device {device!r}. The devices are {', '.join(DEVICES)}.")


def load(
    bundle: str | PathLike[str], threads: int = 1, device: str | None = None, gpu: int | None = None
) -> Network:
    """Load the folder that `tropc compile` wrote.

    `threads` share the work of each call on a CPU. `device` is one of `DEVICES`; by default, "local"
    if this machine can run the bundle, else "emulator". In those two, a CUDA bundle gives a `CudaNetwork`, on
    GPU number `gpu` or 0.
    """
    check_device(device, threads)
    manifest = read_manifest(bundle)
    is_cuda = manifest.target == images.TARGET
    if gpu is not None:
        if not is_cuda or device not in (None, "local"):
            raise TropcError("gpu= chooses a real GPU of this machine for a CUDA bundle. Leave it out.")
        if not isinstance(gpu, int) or not 0 <= gpu < 2**31:
            raise TropcError(f"gpu= takes a GPU's number, from 0, not {gpu!r}")
        device = "local"
    if is_remote(device):
        return _remote(bundle, manifest, device, threads)
    library = read_intact_file(bundle, manifest, manifest.library)
    if manifest.system == "web":
        from tropc.runtime.wasm import WasmDevice

        return Network(manifest, WasmDevice(manifest, library), device or "local", threads)
    runs_here = host.runs_bundle(manifest.system, manifest.architecture, manifest.instruction_sets[-1])
    if device == "local" and not runs_here:
        raise TropcError(
            f"{_needs(bundle, manifest)}, which this machine is not. "
            f"Use --device emulator, or compile {'with another --host' if is_cuda else 'for native'}."
        )
    if not runs_here or device == "emulator":
        return _emulated(bundle, manifest, library, threads)
    if not is_cuda:
        return LocalNetwork(manifest, local_device(bundle, manifest, library, threads), threads)
    try:
        return CudaNetwork(
            manifest, CudaDevice(manifest, Library(manifest.library, library), gpu or 0), "local"
        )
    except GpuError as error:
        if device == "local" or error.status not in _NO_USABLE_GPU:
            raise
    return _emulated(bundle, manifest, library, threads)
