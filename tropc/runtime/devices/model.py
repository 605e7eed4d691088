"""A bundle's library in a runner, with its threads, arena and tensors."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tropc.errors import TropcError
from tropc.runtime import host
from tropc.runtime.devices.library import RemoteLibrary
from tropc.runtime.devices.program import ARCHITECTURES
from tropc.runtime.devices.runner import Call, Memory, Runner
from tropc.runtime.manifest import Manifest
from tropc.runtime.status import GPU_STATUSES, Status
from tropc.runtime.threads import CONTEXT_BYTES

_CACHE_LINE = 64


class RemoteModel:
    """A `Device`. The library travels once, and calls take turns. `threads` is how many it really has."""

    def __init__(self, runner: Runner, manifest: Manifest, library: bytes, threads: int) -> None:
        self.runner, self._manifest = runner, manifest
        self._library = RemoteLibrary(runner, library)
        self._context = runner.allocate(CONTEXT_BYTES)
        self._arenas: list[Memory] = []  # the context's, which must outlast it
        destruction = self._function("destroy"), self._context.address
        runner.call_after(self, destruction, self._library, self._context, self._arenas)
        self.threads, self._most_samples, self._batch = 1, 0, 0
        if threads > 1 and self._function("set_parallel_for"):
            self._pool = runner.allocate(runner.pool.size)
            self.threads = runner.call(runner.pool.init, self._pool.address, min(threads, 2**31))
            runner.call_after(self, (runner.pool.destroy, self._pool.address), self._pool)
        self._open(1)

    def _function(self, name: str) -> int:
        """0 for one that an older bundle lacks."""
        return self._library.functions.get(f"{self._manifest.name}_{name}", 0)

    def _checked(self, *call: int) -> int:
        """Raises for a GPU's statuses, and returns the others."""
        status = self.runner.status_of(*call)
        if status in GPU_STATUSES:
            raise TropcError(
                f"cannot run bundle {self._manifest.name!r} on {self.runner.name}: "
                f"{GPU_STATUSES[Status(status)]}. It holds {', '.join(self._manifest.instruction_sets)}."
            )
        return status

    def _open(self, batch: int) -> int:
        runner, context, self._most_samples = self.runner, self._context.address, 0
        runner.call(self._function("destroy"), context)
        arena = runner.allocate(runner.call(self._function("arena_bytes"), batch, self.threads))
        self._arenas[:] = [arena]
        status = self._checked(
            self._function("init"), context, arena.address, arena.size, batch, self.threads
        )
        if not status:
            self._most_samples = batch
            if self.threads > 1:
                runner.call(self._function("set_parallel_for"), context, runner.pool.run, self._pool.address)
        return status

    def _place_tensors(self, batch: int) -> None:
        sizes = [tensor.bytes_at(batch) for tensor in self._manifest.inputs + self._manifest.outputs]
        *offsets, end = accumulate((size + -size % _CACHE_LINE for size in sizes), initial=0)
        self._batch, self._tensors = 0, self.runner.allocate(end)
        self._addresses = [self._tensors.address + offset for offset in offsets]
        self._table = self.runner.store(b"".join(map(self.runner.word.pack, self._addresses)))
        self._batch = batch

    def _tables(self) -> tuple[int, int]:
        return self._table.address, self._table.address + len(self._manifest.inputs) * self.runner.word.size

    def instruction_set(self, features: Sequence[str]) -> str:
        """The one that runs on a CPU with these features, or the image that a GPU's driver took."""
        if image := self._function("image"):
            return self.runner.text_at(self.runner.call(image, self._context.address))
        sets: Sequence[str] = self._manifest.instruction_sets
        architecture = ARCHITECTURES[self.runner.machine]
        if not architecture.kernels[0].startswith(self._manifest.architecture):
            sets = architecture.companion_sets
        return next((each for each in sets if host.suffice(features, each)), sets[-1])

    def whole_call(self) -> Call:
        """What the last `run` called."""
        return self._function("invoke"), self._context.address, self._batch, *self._tables()

    def layer_calls(self) -> list[Call] | None:
        """The same for its first sample: each layer, then the copies to outputs. Old bundles have none."""
        function, numbers = self._function("invoke_layers"), range(len(self._manifest.layers) + 1)
        return (
            [(function, self._context.address, n, 1, *self._tables()) for n in numbers] if function else None
        )

    def run(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        runner, inputs = self.runner, len(self._manifest.inputs)
        with runner.lock:
            if batch > self._most_samples and (status := self._open(batch)):
                return status
            if batch != self._batch:
                self._place_tensors(batch)
            for address, array in zip(self._addresses, arrays[:inputs], strict=False):
                runner.write(address, array.tobytes())
            if status := self._checked(*self.whole_call()):
                return status
            first = self._addresses[inputs]
            results = runner.read(first, self._addresses[-1] + arrays[-1].nbytes - first)
            for address, array in zip(self._addresses[inputs:], arrays[inputs:], strict=True):
                array.reshape(-1)[:] = np.frombuffer(results, array.dtype, array.size, address - first)
        return Status.OK
