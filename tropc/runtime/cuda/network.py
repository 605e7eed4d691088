"""A loaded CUDA bundle, which also takes tensors that are on the GPU already."""

import sys
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tropc.errors import TropcError
from tropc.runtime.cuda.device import CudaDevice
from tropc.runtime.cuda.dlpack import (
    DEFAULT_STREAM,
    NO_SYNCHRONIZATION,
    Borrowed,
    GpuArray,
    borrow,
    is_on_gpu,
)
from tropc.runtime.manifest import Manifest, Tensor
from tropc.runtime.network import Network


class CudaNetwork(Network):
    """GPU tensors give GPU tensors: PyTorch's own for PyTorch's, and `GpuArray`s for any others."""

    def __init__(self, manifest: Manifest, device: CudaDevice, device_name: str) -> None:
        super().__init__(manifest, device, device_name, threads=1)
        self.launcher = device

    def to_gpu(self, array: Any) -> GpuArray:
        try:
            values = np.asarray(array)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TropcError(f"to_gpu takes an array in host memory: {error}") from error
        if values.dtype.kind not in "biuf":
            raise TropcError(f"to_gpu takes an array of numbers in host memory, not of {values.dtype}")
        return GpuArray.from_numpy(self.launcher.gpu, values)

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        if not any(type(array) is not np.ndarray and is_on_gpu(array) for array in arrays):
            return super().run(arrays)
        torch = sys.modules.get("torch")
        if torch and all(isinstance(array, torch.Tensor) and array.is_cuda for array in arrays):
            return self._run_in_torch(torch, arrays)
        inputs, batch = self._borrow_inputs(arrays, DEFAULT_STREAM)
        outputs = [GpuArray(self.launcher.gpu, each.shape_at(batch), each.dtype) for each in self.outputs]
        self._bind(batch, inputs, self._borrow_outputs(outputs, batch, NO_SYNCHRONIZATION), DEFAULT_STREAM)()
        # Their library may reuse the inputs' memory as soon as they are dropped.
        self.launcher.gpu.synchronize(DEFAULT_STREAM)
        return outputs

    def _run_in_torch(self, torch: Any, arrays: Sequence[Any]) -> list[Any]:
        """As one of its own operators runs: on its current stream, in memory from its allocator."""
        with torch.cuda.device(arrays[0].device):
            inputs, batch = self._borrow_inputs([array.contiguous() for array in arrays], NO_SYNCHRONIZATION)
            outputs = [
                arrays[0].new_empty(t.shape_at(batch), dtype=getattr(torch, t.dtype)) for t in self.outputs
            ]
            borrowed = self._borrow_outputs(outputs, batch, NO_SYNCHRONIZATION)
            self._bind(batch, inputs, borrowed, torch.cuda.current_stream().cuda_stream)()
        return outputs

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int = 0) -> Callable[[], None]:
        """Check GPU tensors once, and return a function that only queues the model on `stream`.

        `stream` is a CUDA stream's handle, or 0 for the default stream. The function keeps the tensors alive.
        """
        if not isinstance(stream, int) or not 0 <= stream < 2**64:
            raise TropcError(f"stream must be a handle, such as torch's stream.cuda_stream, not {stream!r}")
        borrowed, batch = self._borrow_inputs(inputs, stream or DEFAULT_STREAM)
        return self._bind(
            batch, borrowed, self._borrow_outputs(outputs, batch, stream or DEFAULT_STREAM), stream
        )

    def run_on_device(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int = 0) -> None:
        """Queue the model on `stream`, writing into `outputs`. It waits only to check indices or for NaN."""
        self.bind(inputs, outputs, stream)()

    def _borrow(
        self, side: str, arrays: Sequence[Any], tensors: Sequence[Tensor], stream: int
    ) -> list[Borrowed]:
        if not isinstance(arrays, list | tuple) or len(arrays) != len(tensors):
            raise TropcError(
                f"the model's {side}s are {[t.name for t in tensors]}; pass a list of one tensor each"
            )
        borrowed = []
        for array, tensor in zip(arrays, tensors, strict=True):
            label = f"{side} {tensor.name!r}"
            borrowed.append(each := borrow(array, stream, label))
            if each.gpu != self.launcher.gpu.number:
                raise TropcError(
                    f"{label} is on GPU {each.gpu}, and the network on GPU {self.launcher.gpu.number}. "
                    f"Load it with gpu={each.gpu}."
                )
            if each.dtype != tensor.dtype:
                raise TropcError(f"{label} is {each.dtype}, but the model's is {tensor.dtype}. Convert it.")
            if not each.is_contiguous:
                raise TropcError(f"{label} is not contiguous. Pass a dense, row-major tensor.")
        return borrowed

    def _borrow_inputs(self, arrays: Sequence[Any], stream: int) -> tuple[list[Borrowed], int]:
        inputs = self._borrow("input", arrays, self.inputs, stream)
        return inputs, self._batch_of([each.shape for each in inputs])

    def _borrow_outputs(self, arrays: Sequence[Any], batch: int, stream: int) -> list[Borrowed]:
        outputs = self._borrow("output", arrays, self.outputs, stream)
        for each, tensor in zip(outputs, self.outputs, strict=True):
            if each.shape != tensor.shape_at(batch):
                raise TropcError(
                    f"output {tensor.name!r} has shape {list(each.shape)}, "
                    f"but these inputs give {list(tensor.shape_at(batch))}"
                )
        return outputs

    def _bind(
        self, batch: int, inputs: list[Borrowed], outputs: list[Borrowed], stream: int
    ) -> Callable[[], None]:
        borrowed, tensors = inputs + outputs, self.inputs + self.outputs
        starts = [each.address for each in borrowed]
        stops = [start + tensor.bytes_at(batch) for start, tensor in zip(starts, tensors, strict=True)]
        for a, b in combinations(range(len(tensors)), 2):
            if b >= len(inputs) and max(starts[a], starts[b]) < min(stops[a], stops[b]):
                raise TropcError(f"output {tensors[b].name!r} overlaps {tensors[a].name!r} in memory")
        return self.launcher.bind(batch, starts, stream, self._refuse, borrowed)
