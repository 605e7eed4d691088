"""A CUDA bundle's launcher, with one context of it."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from tropc.errors import TropcError
from tropc.runtime.cuda.driver import Driver, Gpu, system_driver
from tropc.runtime.library import Library, address_of
from tropc.runtime.manifest import Manifest
from tropc.runtime.status import GPU_STATUSES, Status

_CALL = (c_void_p, c_size_t, c_void_p, c_void_p)
_SIGNATURES: dict[str, tuple[Any, Sequence[Any]]] = {
    "arena_bytes": (c_size_t, (c_size_t, c_size_t)),
    "init_on": (c_int, (c_void_p, c_void_p, c_size_t, c_size_t, c_int)),
    "reserve": (c_int, (c_void_p, c_size_t)),
    "invoke": (c_int, _CALL),
    "enqueue": (c_int, (*_CALL, c_void_p)),
    "profile": (c_int, (*_CALL, c_void_p)),
    "launch_count": (c_size_t, ()),
    "image": (c_char_p, (c_void_p,)),
    "driver_error": (c_int, (c_void_p, c_void_p)),
    "destroy": (None, (c_void_p,)),
}
_REMEDIES = {
    Status.NO_DRIVER: "Install it, or use --device emulator.",
    Status.NO_DEVICE: "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device emulator.",
    Status.OUT_OF_MEMORY: "Use a smaller batch, or free some of its memory.",
}


class GpuError(TropcError):
    """`status` is the launcher's, and `driver_error` the CUresult behind it, or 0."""

    def __init__(self, message: str, status: Status = Status.DRIVER_ERROR, driver_error: int = 0) -> None:
        super().__init__(message)
        self.status, self.driver_error = status, driver_error


class _Context(ctypes.Structure):
    _fields_ = (("arena", c_void_p), ("batch", c_size_t))


class _LaunchTime(ctypes.Structure):
    _fields_ = (("kernel", c_char_p), ("layer", c_int), ("runs", c_int), ("milliseconds", ctypes.c_float))


@dataclass(frozen=True)
class LaunchTime:
    kernel: str
    layer: int
    seconds: float


def _destroy(destroy: Callable[[int], None], context: _Context, *_kept_until_then: object) -> None:
    destroy(ctypes.addressof(context))


class CudaDevice:
    """Calls take turns with the context, and release the GIL."""

    def __init__(self, manifest: Manifest, library: Library, gpu: int) -> None:
        self._manifest, self._gpu_number, self._lock = manifest, gpu, threading.Lock()
        self._functions = {}
        for name, (result, parameters) in _SIGNATURES.items():
            function = self._functions[name] = library.loaded[f"{manifest.name}_{name}"]
            function.restype, function.argtypes = result, parameters
        self._arena = ctypes.create_string_buffer(self._functions["arena_bytes"](1, 1))
        self._context = _Context()
        self._handle = ctypes.addressof(self._context)
        destruction = self._functions["destroy"], self._context, self._arena, library
        weakref.finalize(self, _destroy, *destruction).atexit = False
        self._open(1)
        self.image: str = self._functions["image"](self._handle).decode()
        self.gpu = Gpu(self._driver(), gpu)

    def _driver(self) -> Driver:
        return system_driver()

    def _open(self, batch: int) -> None:
        self._check(
            self._functions["init_on"](self._handle, self._arena, len(self._arena), batch, self._gpu_number)
        )

    def _explain(self, status: Status, function: str | None, result: int) -> str:
        cause = f" ({self._driver().describe(function, result)})" if function else ""
        remedy = _REMEDIES.get(status, "")
        if status is Status.UNSUPPORTED_GPU:
            architecture = self._driver().architecture(self._gpu_number)
            images = ", ".join(self._manifest.instruction_sets)
            remedy = f"It holds {images}. Compile it with --cpu {architecture}."
        return f"cannot run bundle {self._manifest.name!r}: {GPU_STATUSES[status]}{cause}. {remedy}".strip()

    def _check(self, status: int) -> int:
        """Raises for the GPU's statuses, and returns those that a CPU has too."""
        if status not in GPU_STATUSES:
            return status
        function = c_char_p()
        result = self._functions["driver_error"](self._arena, byref(function))
        message = self._explain(Status(status), function.value.decode() if function.value else None, result)
        raise GpuError(message, Status(status), result)

    def _reserve(self, batch: int) -> None:
        if batch > self._context.batch:
            self._check(self._functions["reserve"](self._handle, batch))

    def _tables(self, addresses: Sequence[int]) -> tuple[Any, Any]:
        table = (c_void_p * len(addresses))(*addresses)
        return table, byref(table, len(self._manifest.inputs) * ctypes.sizeof(c_void_p))

    def _on_host(self, function: str, batch: int, arrays: Sequence[np.ndarray], *more: object) -> int:
        tables = self._tables(list(map(address_of, arrays)))
        with self._lock:
            self._reserve(batch)
            return self._check(self._functions[function](self._handle, batch, *tables, *more))

    def run(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        return self._on_host("invoke", batch, arrays)

    def time_launches(self, batch: int, arrays: Sequence[np.ndarray]) -> list[LaunchTime]:
        """One run with an event between launches. `layer` is as in `tropc_launch_time`."""
        times = (_LaunchTime * self._functions["launch_count"]())()
        self._on_host("profile", batch, arrays, times)
        return [LaunchTime(t.kernel.decode(), t.layer, t.milliseconds / 1e3) for t in times if t.runs]

    def bind(
        self, batch: int, addresses: Sequence[int], stream: int, refuse: Callable[[int], None], owners: object
    ) -> Callable[[], None]:
        """A function that queues the model on GPU tensors, and keeps their `owners` alive."""
        with self._lock:
            if batch > self._context.batch and self.gpu.is_capturing(stream):
                raise TropcError(
                    f"a batch of {batch} needs more GPU memory, which cannot be allocated during a stream "
                    "capture. Run the network once at that batch before capturing."
                )
            self._reserve(batch)
        lock, enqueue = self._lock, self._functions["enqueue"]
        arguments = c_void_p(self._handle), c_size_t(batch), *self._tables(addresses), c_void_p(stream)

        def launch() -> None:
            with lock:
                if status := enqueue(*arguments):
                    refuse(self._check(status))

        launch.owners = owners  # type: ignore[attr-defined]
        return launch
