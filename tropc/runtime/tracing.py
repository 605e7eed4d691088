"""The emulator, counting what it runs."""

import struct
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import unicorn

from tropc.errors import TropcError
from tropc.runtime.emulator import EmulatorDevice
from tropc.runtime.manifest import Manifest
from tropc.runtime.threads import CONTEXT_BYTES

# How often each stretch of code without a branch ran, by its address and size.
Blocks = dict[tuple[int, int], int]


class Tracer(EmulatorDevice):
    """It stops once for each block. A stop for each instruction would take many times as long."""

    def __init__(self, manifest: Manifest, library: bytes) -> None:
        super().__init__(manifest, library)
        blocks: Blocks = defaultdict(int)

        def entered(cpu: unicorn.Uc, address: int, size: int, _: None) -> None:
            blocks[address, size] += 1

        self._blocks = blocks
        self._cpu.hook_add(unicorn.UC_HOOK_BLOCK, entered)

    def code(self, address: int, size: int) -> bytes:
        return bytes(self._cpu.mem_read(address, size))

    def _traced(self, function: str, *arguments: int) -> Blocks:
        self._blocks.clear()
        if status := self._call(function, arguments):
            raise TropcError(f"bundle {self._manifest.name!r} returned status {status} in the emulator")
        return dict(self._blocks)

    def trace(self, inputs: Sequence[np.ndarray]) -> list[Blocks]:
        """For one sample: of each layer, and last of the copies to outputs.

        A bundle that cannot run a layer at a time gives one entry, for the whole model.
        """
        manifest, word = self._manifest, struct.Struct(f"<{self._machine.word}")
        sizes = [tensor.bytes_at(1) for tensor in manifest.inputs + manifest.outputs]
        with self._mapped(manifest.arena_bytes, CONTEXT_BYTES, word.size * len(sizes), *sizes) as addresses:
            arena, context, table, *tensors = addresses
            for address, array in zip(tensors, inputs, strict=False):
                self._cpu.mem_write(address, array.tobytes())
            if f"{manifest.name}_invoke_layers" not in self._functions:
                return [self._traced("run_batch", arena, 1, *tensors)]
            self._cpu.mem_write(table, b"".join(map(word.pack, tensors)))
            self._traced("init", context, arena, manifest.arena_bytes, 1, 1)
            return [
                self._traced("invoke_layers", context, layer, 1, table, table + word.size * len(inputs))
                for layer in range(len(manifest.layers) + 1)
            ]
