"""A bundle's library in a runner, with its arena and tensors."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tropc.runtime.devices.library import RemoteLibrary
from tropc.runtime.devices.runner import Call, Runner
from tropc.runtime.manifest import Manifest

_CONTEXT_BYTES, _CACHE_LINE = 64, 64
_STATUS_BITS = 0xFFFFFFFF


class RemoteModel:
    """A `Device`. Calls take turns, and the library travels once."""

    def __init__(self, runner: Runner, manifest: Manifest, library: bytes, threads: int) -> None:
        self._runner, self._manifest, self._threads = runner, manifest, threads
        self._library = RemoteLibrary(runner, library)
        self._context = runner.allocate(_CONTEXT_BYTES)
        self._batch = 0

    def _function(self, name: str) -> int:
        return self._library.functions[f"{self._manifest.name}_{name}"]

    def _reserve(self, batch: int) -> int:
        """Make the context and the tensors for a batch, and return the status."""
        runner, manifest, self._batch = self._runner, self._manifest, 0
        sizes = [tensor.bytes_at(batch) for tensor in manifest.inputs + manifest.outputs]
        *offsets, end = accumulate((size + -size % _CACHE_LINE for size in sizes), initial=0)
        self._tensors = runner.allocate(end)
        self._addresses = [self._tensors.address + offset for offset in offsets]
        self._table = runner.store(b"".join(map(runner.word.pack, self._addresses)))
        self._arena = arena = runner.allocate(
            runner.call(self._function("arena_bytes"), batch, self._threads)
        )
        arguments = self._context.address, arena.address, arena.size, batch, self._threads
        status = runner.call(self._function("init"), *arguments) & _STATUS_BITS
        self._batch = 0 if status else batch
        return status

    def _tables(self) -> tuple[int, int]:
        return self._table.address, self._table.address + len(self._manifest.inputs) * self._runner.word.size

    def whole_call(self) -> Call:
        """What the last `run` called."""
        return self._function("invoke"), self._context.address, self._batch, *self._tables()

    def layer_calls(self) -> list[Call] | None:
        """The same for its first sample: each layer, then the copies to outputs. Old bundles have none."""
        function = self._library.functions.get(f"{self._manifest.name}_invoke_layers")
        numbers = range(len(self._manifest.layers) + 1)
        return (
            [(function, self._context.address, n, 1, *self._tables()) for n in numbers] if function else None
        )

    def run(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        runner, inputs = self._runner, len(self._manifest.inputs)
        with runner.lock:
            if batch != self._batch and (status := self._reserve(batch)):
                return status
            for address, array in zip(self._addresses, arrays[:inputs], strict=False):
                runner.write(address, array.tobytes())
            if status := runner.call(*self.whole_call()) & _STATUS_BITS:
                return status
            first = self._addresses[inputs]
            results = runner.read(first, self._addresses[-1] + arrays[-1].nbytes - first)
            for address, array in zip(self._addresses[inputs:], arrays[inputs:], strict=True):
                array[...] = np.frombuffer(results, array.dtype, array.size, address - first).reshape(
                    array.shape
                )
        return 0
