"""Load machine code into this process, and find the addresses to call it with."""

import ctypes
import os
import weakref
from collections.abc import Callable

import numpy as np

from tropc.errors import TropcError

_CLOSE_ON_EXEC = 1

_pointer_at = ctypes.c_size_t.from_address
_OBJECT_HEADER = object.__basicsize__


def address_of(array: np.ndarray) -> int:
    """As NumPy's C macro PyArray_DATA finds it. `array.ctypes` would take longer than a small model."""
    return _pointer_at(id(array) + _OBJECT_HEADER).value


def _unload(handle: int, descriptor: int) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))
    os.close(descriptor)


def memory_file(name: str) -> int:
    """Some builds of Python, conda-forge's among them, have no os.memfd_create."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise TropcError(f"cannot hold {name} in memory: {os.strerror(ctypes.get_errno())}")
    return descriptor


class Library:
    """A shared library's bytes, loaded for as long as this object lives."""

    def __init__(self, name: str, content: bytes) -> None:
        # The loader caches by path, and would return the old model after a compile into the same folder.
        descriptor = memory_file(name)
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(content)
        try:
            self.loaded = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        except OSError as error:
            os.close(descriptor)
            raise TropcError(f"cannot load {name}: {error}") from error
        weakref.finalize(self, _unload, self.loaded._handle, descriptor).atexit = False

    def function(self, name: str, arguments: int, result: type = ctypes.c_int) -> Callable[..., int]:
        """One whose arguments are all pointers or sizes. It must not outlive this object."""
        function = self.loaded[name]
        function.argtypes, function.restype = [ctypes.c_void_p] * arguments, result
        return function
