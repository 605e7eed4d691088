"""The `local` device: the library, loaded into this process."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from tropc.errors import TropcError
from tropc.runtime.manifest import Manifest

_CLOSE_ON_EXEC = 1

_borrow: Callable[..., ctypes.c_char] = ctypes.c_char.from_buffer
_addressof = ctypes.addressof


def address_of(array: np.ndarray) -> int:
    try:
        return _addressof(_borrow(array))  # several times quicker than array.ctypes, but needs writable bytes
    except (TypeError, ValueError):
        return array.ctypes.data


def _unload(handle: int, descriptor: int) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))
    os.close(descriptor)


class Library:
    """A shared library's bytes, loaded for as long as this object lives."""

    def __init__(self, name: str, content: bytes) -> None:
        # The loader caches by path, and would return the old model after a compile into the same folder.
        # Some builds of Python, conda-forge's among them, have no os.memfd_create.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
        if descriptor < 0:
            raise TropcError(f"cannot load {name}: {os.strerror(ctypes.get_errno())}")
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(content)
        try:
            self.loaded = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        except OSError as error:
            os.close(descriptor)
            raise TropcError(f"cannot load {name}: {error}") from error
        weakref.finalize(self, _unload, self.loaded._handle, descriptor).atexit = False


class LocalDevice:
    def __init__(self, manifest: Manifest, library: bytes) -> None:
        self._library = Library(manifest.library, library)
        self._run = self._library.loaded[f"{manifest.name}_run_batch"]
        self._run.argtypes = [ctypes.c_void_p] * (2 + len(manifest.inputs) + len(manifest.outputs))
        self._arena_bytes = manifest.arena_bytes
        self._idle_arenas: list[tuple[np.ndarray, int]] = []

    def run(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        """Releases the GIL. Concurrent calls each take an arena of their own."""
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            memory = np.zeros(self._arena_bytes, np.uint8)
            arena = memory, address_of(memory)
        status = self._run(arena[1], batch, *map(address_of, arrays))
        self._idle_arenas.append(arena)
        return status
