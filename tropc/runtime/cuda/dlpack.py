"""GPU tensors of other libraries, and tropc's own, through DLPack."""

import ctypes
import weakref
from contextlib import suppress
from ctypes import c_int32, c_size_t, c_uint8, c_void_p
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from tropc.errors import TropcError
from tropc.runtime.cuda.driver import Gpu

_CUDA, _CUDA_MANAGED = 2, 13
# DLPack's names for streams that have no handle.
NO_SYNCHRONIZATION, DEFAULT_STREAM = -1, 1
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def is_on_gpu(array: object) -> bool:
    try:
        return array.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)  # type: ignore[attr-defined]
    except (AttributeError, BufferError, ValueError, RuntimeError):
        return False


@dataclass(frozen=True)
class Borrowed:
    """The capsule is left unconsumed, so it holds the memory for as long as it lives."""

    capsule: object
    address: int
    gpu: int
    shape: tuple[int, ...]
    dtype: str
    is_contiguous: bool


def _is_contiguous(shape: tuple[int, ...], strides: list[int]) -> bool:
    step = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != step:
            return 0 in shape
        step *= size
    return True


def borrow(array: Any, stream: int, label: str) -> Borrowed:
    """The array's library orders its pending work before whatever is queued on `stream` next."""
    if not is_on_gpu(array):
        raise TropcError(f"{label} is not in GPU memory. Move it there, or pass only host arrays to a call.")
    try:
        capsule = array.__dlpack__(stream=stream)
        tensor = _tensor_in(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TropcError(f"{label} cannot be shared through DLPack: {error}") from error
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    dtype = "bool" if tensor.code == _BOOL else f"{_TYPE_NAMES.get(tensor.code, 'unknown')}{tensor.bits}"
    return Borrowed(
        capsule,
        (tensor.data or 0) + tensor.byte_offset,
        tensor.device_id,
        shape,
        dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}",
        not tensor.strides or _is_contiguous(shape, tensor.strides[: tensor.ndim]),
    )


def _free(gpu: Gpu, address: int) -> None:
    """Work on the memory may still be queued. An error here is one that a call has reported, or will."""
    with suppress(TropcError):
        gpu.call("cuCtxSynchronize")
    with suppress(TropcError):
        gpu.call("cuMemFree_v2", c_void_p(address))


class GpuArray:
    """A dense array in GPU memory, which any library's `from_dlpack` takes without a copy.

    It follows no stream: whoever queues work on it waits for that work before reading it.
    """

    def __init__(self, gpu: Gpu, shape: tuple[int, ...], dtype: Any) -> None:
        self._gpu, self.shape, self.dtype = gpu, shape, np.dtype(dtype)
        self.nbytes = int(np.prod(shape, dtype=np.int64)) * self.dtype.itemsize
        self.address = gpu.allocate(self.nbytes)
        weakref.finalize(self, _free, gpu, self.address).atexit = False

    @classmethod
    def from_numpy(cls, gpu: Gpu, array: np.ndarray) -> "GpuArray":
        dense = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        result = cls(gpu, dense.shape, dense.dtype)
        result._copy("cuMemcpyHtoDAsync_v2", result.address, dense.ctypes.data)
        return result

    def numpy(self) -> np.ndarray:
        """A copy in host memory, after the work on the default stream."""
        array = np.empty(self.shape, self.dtype)
        self._copy("cuMemcpyDtoHAsync_v2", array.ctypes.data, self.address)
        return array

    def _copy(self, function: str, to: int, source: int) -> None:
        if self.nbytes:
            self._gpu.call(function, c_void_p(to), c_void_p(source), c_size_t(self.nbytes), None)
        self._gpu.synchronize(0)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._gpu.number

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a GpuArray is shared only in place; use its numpy() for a copy")
        # NumPy makes the capsule, never touching the memory. Its deleter is safe on any thread and at exit,
        # which one written in Python would not be.
        layout = {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": (self.address, False)}
        capsule = np.asarray(SimpleNamespace(__array_interface__=layout, owner=self)).__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule
