"""A bundle's contexts, and the pool of threads that they borrow, as Python objects."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p
from typing import Any

import numpy as np

from tropc.errors import TropcError
from tropc.runtime.library import Library, address_of
from tropc.runtime.manifest import Manifest
from tropc.runtime.status import MESSAGES, Status

POOL_LIBRARY = "libtropc_pool.so"
# Room for the structures in a bundle's header and in tropc_pool.h.
CONTEXT_BYTES = 64
_ContextMemory, _PoolMemory = ctypes.c_uint64 * (CONTEXT_BYTES // 8), ctypes.c_uint64 * 256
_ANY_BATCH = c_size_t(-1).value


def _end_pool(library: Library, memory: Any) -> None:
    library.function("tropc_pool_destroy", 1)(memory)


class Pool:
    """Its threads end with it. They belong to `process`: in the child of a fork, it is the caller alone."""

    def __init__(self, library: Library, threads: int) -> None:
        self.process, self.memory = os.getpid(), _PoolMemory()
        self.threads: int = library.function("tropc_pool_init", 2, c_size_t)(self.memory, threads)
        self.parallel_for = ctypes.cast(library.loaded.tropc_pool_run, c_void_p)
        weakref.finalize(self, _end_pool, library, self.memory).atexit = False


def arena_bytes(manifest: Manifest, library: Library, batch: int, threads: int) -> int:
    return library.function(f"{manifest.name}_arena_bytes", 2, c_size_t)(batch, threads)


class Context:
    """For one call at a time, of any batch. It takes the inputs and then the outputs, all contiguous."""

    def __init__(self, manifest: Manifest, library: Library, pool: Pool) -> None:
        name, threads = manifest.name, pool.threads
        batch = _ANY_BATCH if any(tensor.batched for tensor in manifest.inputs) else 1
        self._name, self._library, self.pool = name, library, pool
        self._arena = np.zeros(arena_bytes(manifest, library, batch, threads), np.uint8)
        self._memory = _ContextMemory()
        self._pointers = (c_void_p * (len(manifest.inputs) + len(manifest.outputs)))()
        self._context, self._inputs = ctypes.addressof(self._memory), ctypes.addressof(self._pointers)
        self._outputs = self._inputs + len(manifest.inputs) * ctypes.sizeof(c_void_p)
        self._invoke = library.function(f"{name}_invoke", 4)
        init = library.function(f"{name}_init", 5)
        if status := init(self._context, address_of(self._arena), self._arena.size, batch, threads):
            raise TropcError(f"bundle {name!r} cannot run: {MESSAGES[Status(status)]}")
        library.function(f"{name}_set_parallel_for", 3)(self._context, pool.parallel_for, pool.memory)

    def run_at(self, batch: int, addresses: Sequence[int]) -> int:
        self._pointers[:] = list(addresses)
        return self._invoke(self._context, batch, self._inputs, self._outputs)
