"""The `local` device: the library, loaded into this process. Its calls release the GIL."""

import os
import sys
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from os import PathLike

import numpy as np

from tropc.runtime.library import Library, address_of
from tropc.runtime.manifest import Manifest, read_intact_file
from tropc.runtime.threads import POOL_LIBRARY, Context, Pool, arena_bytes


class LocalDevice:
    """Computes on the calling thread. Concurrent calls each take an arena of their own."""

    def __init__(self, manifest: Manifest, library: bytes) -> None:
        self._manifest, self._library = manifest, Library(manifest.library, library)
        tensors = len(manifest.inputs) + len(manifest.outputs)
        self._run = self._library.function(f"{manifest.name}_run_batch", 2 + tensors)
        self._idle_arenas: list[tuple[np.ndarray, int]] = []
        self._least_shared_batch = sys.maxsize

    def run(self, batch: int, arrays: Sequence[np.ndarray], *, alone: bool = False) -> int:
        if batch >= self._least_shared_batch and not alone:
            return self._run_shared(batch, arrays)
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            memory = np.zeros(self._manifest.arena_bytes, np.uint8)
            arena = memory, address_of(memory)
        status = self._run(arena[1], batch, *map(address_of, arrays))
        self._idle_arenas.append(arena)
        return status

    def _run_shared(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        raise NotImplementedError


class PooledDevice(LocalDevice):
    """Lends the bundle's pool to each call that can use it. The threads start with the first such call."""

    def __init__(self, manifest: Manifest, library: bytes, pool_library: bytes, threads: int) -> None:
        super().__init__(manifest, library)
        self._pool_library, self._threads = Library(POOL_LIBRARY, pool_library), threads
        self._team: tuple[Pool, list[Context]] | None = None
        # The library asks for more memory exactly where it has work to share.
        self._least_shared_batch = bisect_right(
            range(sys.maxsize),
            manifest.arena_bytes,
            key=lambda batch: arena_bytes(manifest, self._library, batch, threads),
        )

    def _run_shared(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        team = self._team
        if team is None or team[0].process != os.getpid():
            self._team = team = Pool(self._pool_library, self._threads), []
        pool, idle = team
        try:
            context = idle.pop()
        except IndexError:
            context = Context(self._manifest, self._library, pool)
        status = context.run(batch, arrays)
        idle.append(context)
        return status


class SplittingDevice(LocalDevice):
    """Shares out a batch from Python, for a bundle from before the pool."""

    def __init__(self, manifest: Manifest, library: bytes, threads: int) -> None:
        super().__init__(manifest, library)
        self._threads = threads
        if all(tensor.batched for tensor in manifest.outputs):
            self._least_shared_batch = 2

    def _run_shared(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        def run_samples(bounds: tuple[int, int]) -> int:
            start, stop = bounds
            parts = [
                array[start * tensor.shape[0] : stop * tensor.shape[0]] if tensor.batched else array
                for array, tensor in zip(arrays, self._manifest.inputs + self._manifest.outputs, strict=True)
            ]
            return self.run(stop - start, parts, alone=True)

        shares = min(self._threads, batch)
        with ThreadPoolExecutor(shares) as pool:
            return max(
                pool.map(run_samples, pairwise(batch * share // shares for share in range(shares + 1)))
            )


def local_device(
    bundle: str | PathLike[str], manifest: Manifest, library: bytes, threads: int
) -> LocalDevice:
    # More threads than cores would only take turns.
    threads = min(threads, len(os.sched_getaffinity(0)))
    if threads == 1:
        return LocalDevice(manifest, library)
    if POOL_LIBRARY not in manifest.files:
        return SplittingDevice(manifest, library, threads)
    return PooledDevice(manifest, library, read_intact_file(bundle, manifest, POOL_LIBRARY), threads)
