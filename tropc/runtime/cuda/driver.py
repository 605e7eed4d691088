"""The few things that Python asks of NVIDIA's driver itself. Models run through their bundle's launcher."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import cache

from tropc.errors import TropcError

LIBRARY = "libcuda.so.1"
_OUT_OF_MEMORY = 2
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Driver:
    def __init__(self, library: ctypes.CDLL, owner: object = None) -> None:
        """`owner` is whatever keeps `library` loaded."""
        self._library, self._owner = library, owner

    def describe(self, function: str, result: int) -> str:
        name = ctypes.c_char_p()
        if lookup := getattr(self._library, "cuGetErrorName", None):
            lookup(result, byref(name))
        return f"{function} returned {result}" + (f" ({name.value.decode()})" if name.value else "")

    def call(self, function: str, *arguments: object) -> None:
        if result := getattr(self._library, function)(*arguments):
            problem = "the GPU is out of memory" if result == _OUT_OF_MEMORY else "the GPU's driver failed"
            raise TropcError(f"{problem}: {self.describe(function, result)}")

    def new_handle(self, function: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self.call(function, byref(handle), *arguments)
        return handle

    def _integer(self, function: str, *arguments: object) -> int:
        value = c_int()
        self.call(function, byref(value), *arguments)
        return value.value

    def _text(self, function: str, number: int) -> str:
        text = ctypes.create_string_buffer(256)
        self.call(function, text, len(text), self.device(number))
        return text.value.decode(errors="replace")

    def device(self, number: int) -> int:
        self.call("cuInit", 0)
        return self._integer("cuDeviceGet", number)

    def name(self, number: int) -> str:
        return self._text("cuDeviceGetName", number)

    def bus_id(self, number: int) -> str:
        return self._text("cuDeviceGetPCIBusId", number)

    def architecture(self, number: int) -> str:
        major, minor = (
            self._integer("cuDeviceGetAttribute", attribute, self.device(number))
            for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        return f"sm_{major}{minor}"


@cache
def system_driver() -> Driver:
    try:
        return Driver(ctypes.CDLL(LIBRARY))
    except OSError as error:
        raise TropcError(f"cannot load NVIDIA's driver: {error}") from None


class Gpu:
    """One GPU's primary context, which lives at least as long as this object."""

    def __init__(self, driver: Driver, number: int) -> None:
        self.driver, self.number = driver, number
        device = driver.device(number)
        self._context = driver.new_handle("cuDevicePrimaryCtxRetain", device)
        weakref.finalize(self, driver.call, "cuDevicePrimaryCtxRelease_v2", device).atexit = False

    @contextmanager
    def current(self) -> Iterator[Driver]:
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield self.driver
        finally:
            self.driver.new_handle("cuCtxPopCurrent_v2")

    def call(self, function: str, *arguments: object) -> None:
        with self.current() as driver:
            driver.call(function, *arguments)

    def allocate(self, size: int) -> int:
        with self.current() as driver:
            return driver.new_handle("cuMemAlloc_v2", c_size_t(max(size, 1))).value or 0

    def synchronize(self, stream: int) -> None:
        self.call("cuStreamSynchronize", c_void_p(stream))

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        self.call("cuStreamIsCapturing", c_void_p(stream), byref(status))
        return bool(status.value)
