"""A WebAssembly bundle on this machine: wasmtime compiles the module to machine code, and runs it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import wasmtime

from tropc.errors import TropcError
from tropc.runtime.manifest import Manifest

_ALIGNMENT = 64
_PAGE_BYTES = 1 << 16


class Region(NamedTuple):
    address: int
    content: np.ndarray  # of bytes


class Instance:
    """The module with a memory of its own, which holds an arena and one sample. For one thread at a time."""

    def __init__(
        self, manifest: Manifest, store: wasmtime.Store, module: wasmtime.Module, spare: Sequence[int]
    ) -> None:
        self._manifest, self.store = manifest, store
        self.exports = wasmtime.Instance(store, module, []).exports(store)
        memory, heap = self.exports["memory"], self.exports["__heap_base"]
        assert isinstance(memory, wasmtime.Memory) and isinstance(heap, wasmtime.Global)
        tensors = [tensor.bytes_at(1) for tensor in manifest.inputs + manifest.outputs]
        end, spans = heap.value(store), []
        for size in (manifest.arena_bytes, *tensors, *spare):
            start = end + -end % _ALIGNMENT
            spans.append((start, end := start + size))
        memory.grow(store, -(-end // _PAGE_BYTES) - memory.size(store))
        content = np.ctypeslib.as_array(memory.get_buffer_ptr(store))
        self.arena, *regions = (Region(start, content[start:stop]) for start, stop in spans)
        self.tensors, self.spare = regions[: len(tensors)], regions[len(tensors) :]

    def call(self, function: str, *arguments: int) -> int:
        """`function` is a name from the bundle's header, without its prefix."""
        export = self.exports[f"{self._manifest.name}_{function}"]
        assert isinstance(export, wasmtime.Func)
        try:
            return export(self.store, *arguments)
        except wasmtime.Trap as error:
            raise TropcError(f"{self._manifest.library} stopped in wasmtime: {error}") from error

    def run(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        """Samples pass through the memory in turn, so any batch fits."""
        ports, count = self._manifest.inputs + self._manifest.outputs, len(self._manifest.inputs)
        pairs = [
            (slot, array.reshape(-1).view(np.uint8).reshape(batch if port.batched else 1, slot.size))
            for (_, slot), array, port in zip(self.tensors, arrays, ports, strict=True)
        ]
        for sample in range(batch):
            for slot, samples in pairs[:count]:
                if sample < len(samples):
                    slot[:] = samples[sample]
            if status := self.call("run", self.arena.address, *(each.address for each in self.tensors)):
                return status
            for slot, samples in pairs[count:]:
                samples[sample % len(samples)] = slot
        return 0


class WasmDevice:
    def __init__(self, manifest: Manifest, library: bytes) -> None:
        self._manifest, self._engine = manifest, wasmtime.Engine()
        with self._refusing():
            self._module = wasmtime.Module(self._engine, library)
        self._idle = [self.new_instance()]

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except wasmtime.WasmtimeError as error:
            raise TropcError(f"cannot load {self._manifest.library}: {error}") from error

    def new_instance(self, spare: Sequence[int] = ()) -> Instance:
        """`spare` are the sizes of further regions, for the caller's own use."""
        with self._refusing():
            return Instance(self._manifest, wasmtime.Store(self._engine), self._module, spare)

    def run(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        """Releases the GIL. Concurrent calls each take an instance of their own."""
        try:
            instance = self._idle.pop()
        except IndexError:
            instance = self.new_instance()
        status = instance.run(batch, arrays)
        self._idle.append(instance)
        return status
