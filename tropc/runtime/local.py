"""The `local` device: the library, loaded into this process. Its calls release the GIL."""

import os
import sys
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from os import PathLike
from typing import Any

import numpy as np

from tropc.runtime.library import Library, address_of
from tropc.runtime.manifest import Manifest, read_intact_file
from tropc.runtime.network import Network
from tropc.runtime.threads import POOL_LIBRARY, Context, Pool, arena_bytes


class LocalDevice:
    """Computes on the calling thread. Concurrent calls each take an arena of their own."""

    def __init__(self, manifest: Manifest, library: bytes) -> None:
        self._manifest, self._library = manifest, Library(manifest.library, library)
        tensors = len(manifest.inputs) + len(manifest.outputs)
        self._run = self._library.function(f"{manifest.name}_run_batch", 2 + tensors)
        self._idle_arenas: list[tuple[np.ndarray, int]] = []
        self._least_shared_batch = sys.maxsize

    def run(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        return self.run_at(batch, list(map(address_of, arrays)))

    def run_at(self, batch: int, addresses: list[int], alone: bool = False) -> int:
        if batch >= self._least_shared_batch and not alone:
            return self._run_shared(batch, addresses)
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            memory = np.zeros(self._manifest.arena_bytes, np.uint8)
            arena = memory, address_of(memory)
        status = self._run(arena[1], batch, *addresses)
        self._idle_arenas.append(arena)
        return status

    def _run_shared(self, batch: int, addresses: list[int]) -> int:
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

    def _run_shared(self, batch: int, addresses: list[int]) -> int:
        team = self._team
        if team is None or team[0].process != os.getpid():
            self._team = team = Pool(self._pool_library, self._threads), []
        pool, idle = team
        try:
            context = idle.pop()
        except IndexError:
            context = Context(self._manifest, self._library, pool)
        status = context.run_at(batch, addresses)
        idle.append(context)
        return status


class SplittingDevice(LocalDevice):
    """Shares out a batch from Python, for a bundle from before the pool."""

    def __init__(self, manifest: Manifest, library: bytes, threads: int) -> None:
        super().__init__(manifest, library)
        self._threads = threads
        if all(tensor.batched for tensor in manifest.outputs):
            self._least_shared_batch = 2

    def _run_shared(self, batch: int, addresses: list[int]) -> int:
        def run_samples(bounds: tuple[int, int]) -> int:
            start, stop = bounds
            parts = [
                address + tensor.bytes_at(start) * tensor.batched
                for address, tensor in zip(addresses, tensors, strict=True)
            ]
            return self.run_at(stop - start, parts, alone=True)

        tensors, shares = self._manifest.inputs + self._manifest.outputs, min(self._threads, batch)
        with ThreadPoolExecutor(shares) as pool:
            return max(
                pool.map(run_samples, pairwise(batch * share // shares for share in range(shares + 1)))
            )


@cache
def _numpy_type(torch_type: object) -> np.dtype:
    return np.dtype(str(torch_type).removeprefix("torch."))


def _address_in_torch(x: Any, shape: tuple[int, ...], dtype: np.dtype) -> int:
    """0 unless it is a plain tensor that can be read in place. Its `numpy()` takes twice as long as this."""
    try:
        is_plain = type(x) is sys.modules["torch"].Tensor and x.is_cpu and not x.is_neg()
        fits = is_plain and x.shape == shape and _numpy_type(x.dtype) is dtype and x.is_contiguous()
        address = x.data_ptr() if fits else 0
    except (KeyError, AttributeError, TypeError, RuntimeError):  # no PyTorch, or a tensor of a strange kind
        return 0
    return 0 if address % dtype.itemsize else address


class LocalNetwork(Network):
    """The usual call, on dense inputs shaped as the last call's were, takes a few comparisons."""

    def __init__(self, manifest: Manifest, device: LocalDevice, threads: int) -> None:
        super().__init__(manifest, device, "local", threads)
        self._run_at = device.run_at

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        shapes, batch, forms = self._last
        if named or not batch or len(arrays) != len(shapes):
            return super().__call__(*arrays, **named)
        addresses = []
        for place, x in enumerate(arrays):
            shape, dtype = shapes[place], self._input_types[place]
            if type(x) is np.ndarray:
                address = address_of(x) if x.shape == shape and x.dtype is dtype and x.flags.carray else 0
            else:
                address = _address_in_torch(x, shape, dtype)
            if not address:
                return super().__call__(*arrays)
            addresses.append(address)
        outputs = []
        for shape, dtype in forms:
            outputs.append(y := np.empty(shape, dtype))
            addresses.append(address_of(y))
        if status := self._run_at(batch, addresses):
            self._refuse(status)
        return y if len(outputs) == 1 else tuple(outputs)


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
