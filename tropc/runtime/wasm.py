"""A WebAssembly bundle on this machine: wasmtime compiles the module to machine code, and runs it."""

import ctypes
from collections.abc import Sequence

import numpy as np
import wasmtime

from tropc.errors import TropcError
from tropc.runtime.manifest import Manifest

_ALIGNMENT = 64
_PAGE_BYTES = 1 << 16


class Instance:
    """The module with a memory of its own, which holds an arena and one sample. For one thread at a time."""

    def __init__(self, manifest: Manifest, engine: wasmtime.Engine, module: wasmtime.Module) -> None:
        self._manifest, self.store = manifest, wasmtime.Store(engine)
        self._exports = wasmtime.Instance(self.store, module, []).exports(self.store)
        memory, heap = self._exports["memory"], self._exports["__heap_base"]
        assert isinstance(memory, wasmtime.Memory) and isinstance(heap, wasmtime.Global)
        sizes = [tensor.bytes_at(1) for tensor in manifest.inputs + manifest.outputs]
        end, starts = heap.value(self.store) % 2**32, []
        for size in (manifest.arena_bytes, *sizes):
            starts.append(end + -end % _ALIGNMENT)
            end = starts[-1] + size
        memory.grow(self.store, -(-end // _PAGE_BYTES) - memory.size(self.store))
        self.arena, *self.addresses = starts
        content = np.ctypeslib.as_array(memory.get_buffer_ptr(self.store))
        self.slots = [
            content[start : start + size] for start, size in zip(self.addresses, sizes, strict=True)
        ]

    def call(self, function: str, *arguments: int) -> int:
        """`function` is a name from the bundle's header, without its prefix."""
        export = self._exports[f"{self._manifest.name}_{function}"]
        assert isinstance(export, wasmtime.Func)
        try:
            return export(self.store, *(ctypes.c_int32(argument).value for argument in arguments))
        except wasmtime.Trap as error:
            raise TropcError(f"{self._manifest.library} stopped in wasmtime: {error}") from error

    def run(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        """Samples pass through the memory in turn, so any batch fits."""
        tensors, count = self._manifest.inputs + self._manifest.outputs, len(self._manifest.inputs)
        rows = [
            array.reshape(-1).view(np.uint8).reshape(batch if tensor.batched else 1, slot.size)
            for array, tensor, slot in zip(arrays, tensors, self.slots, strict=True)
        ]
        pairs = list(zip(self.slots, rows, strict=True))
        for sample in range(batch):
            for slot, samples in pairs[:count]:
                if sample < len(samples):
                    slot[:] = samples[sample]
            if status := self.call("run", self.arena, *self.addresses):
                return status
            for slot, samples in pairs[count:]:
                samples[sample % len(samples)] = slot
        return 0


class WasmDevice:
    def __init__(self, manifest: Manifest, library: bytes) -> None:
        self._manifest, self._engine = manifest, wasmtime.Engine()
        try:
            self._module = wasmtime.Module(self._engine, library)
            self._idle = [Instance(manifest, self._engine, self._module)]
        except wasmtime.WasmtimeError as error:
            raise TropcError(f"cannot load {manifest.library}: {error}") from error

    def run(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        """Releases the GIL. Concurrent calls each take an instance of their own."""
        try:
            instance = self._idle.pop()
        except IndexError:
            instance = Instance(self._manifest, self._engine, self._module)
        status = instance.run(batch, arrays)
        self._idle.append(instance)
        return status
