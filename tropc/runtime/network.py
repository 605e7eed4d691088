"""A loaded bundle, called like a function."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any, Protocol

import numpy as np

from tropc.errors import TropcError
from tropc.runtime.manifest import Manifest, Tensor
from tropc.runtime.status import MESSAGES, Status


class IndexOutOfRangeError(TropcError):
    """The inputs led a Gather node beyond its axis."""


class Device(Protocol):
    def run(self, batch: int, arrays: Sequence[np.ndarray]) -> int:
        """Call the library on contiguous inputs followed by outputs, and return its status."""


def _as_array(given: Any, tensor: Tensor) -> np.ndarray:
    try:
        if hasattr(given, "is_cpu"):  # PyTorch's tensor, to which `asarray` takes a longer way
            return (given.detach() if given.requires_grad else given).resolve_neg().numpy()
        is_dlpack_only = not hasattr(given, "__array__") and hasattr(given, "__dlpack__")
        return np.from_dlpack(given) if is_dlpack_only else np.asarray(given)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise TropcError(f"input {tensor.name!r} is not an array: {error}") from error


def _conformed(array: np.ndarray, tensor: Tensor, dtype: np.dtype) -> np.ndarray:
    """A contiguous, aligned array of the input's type."""
    try:
        return array.astype(dtype, "C", "safe", copy=not array.flags.aligned)
    except TypeError:
        raise TropcError(
            f"input {tensor.name!r} is {array.dtype}, but the model takes {tensor.dtype}. "
            f"Convert it with .astype('{tensor.dtype}')."
        ) from None


class Network:
    """Call it with one array per input, in order or by name. Calls from several threads are safe."""

    def __init__(self, manifest: Manifest, device: Device, device_name: str, threads: int) -> None:
        self.manifest, self.device, self.threads = manifest, device_name, threads
        self.inputs, self.outputs = manifest.inputs, manifest.outputs
        self._run = device.run
        self._names = [tensor.name for tensor in self.inputs]
        self._input_types = [np.dtype(tensor.dtype) for tensor in self.inputs]
        # The inputs' shapes in the last call, with its batch and its outputs' shapes and types.
        self._last: tuple[Any, int, list[Any]] = (None, 0, [])

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Returns one array, or a tuple of them in output order."""
        results = self.run(self._in_order(arrays, named) if named else arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def _refuse(self, status: int) -> None:
        if status == Status.UNSUPPORTED_CPU:
            raise TropcError(
                f"bundle {self.manifest.name!r} needs {self.manifest.instruction_sets[-1]}, which device "
                f"{self.device} lacks. Compile it for its target without --cpu, and not for native."
            )
        if status == Status.INDEX_OUT_OF_RANGE:
            raise IndexOutOfRangeError(MESSAGES[Status.INDEX_OUT_OF_RANGE])
        if status == Status.NAN_INPUT:
            raise TropcError(
                f"an input holds NaN, which {self.manifest.precision} cannot stand for. "
                "Replace it, or compile with --precision fp32."
            )
        raise TropcError(f"bundle {self.manifest.name!r} returned status {status}")

    def _in_order(self, arrays: Sequence[Any], named: dict[str, Any]) -> list[Any]:
        names = self._names
        if not arrays and list(named) == names:
            return list(named.values())
        if len(arrays) > len(names) or set(named) != set(names[len(arrays) :]):
            given = [f"{len(arrays)} by position"] * bool(arrays) + [str(list(named))] * bool(named)
            raise TropcError(
                f"the model's inputs are {names}, but it was given {' and '.join(given) or 'none'}"
            )
        return [*arrays, *(named[name] for name in names[len(arrays) :])]

    def _batch_of(self, shapes: Sequence[tuple[int, ...]]) -> int:
        pairs = list(zip(shapes, self.inputs, strict=True))
        batch = next((shape[0] for shape, tensor in pairs if tensor.batched and shape), 1)
        for shape, tensor in pairs:
            if shape != tensor.shape_at(batch):
                agreed = f" with batch {batch}" if tensor.batched and len(pairs) > 1 else ""
                raise TropcError(
                    f"input {tensor.name!r} has shape {list(shape)}, "
                    f"but the model takes {tensor.describe_shape()}{agreed}"
                )
        if batch == 0:
            raise TropcError("the batch is empty; pass at least one sample")
        return batch

    def run(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """The call for code that handles any model: every input in order, and a list of every output."""
        if len(arrays) != len(self.inputs):
            self._in_order(arrays, {})
        inputs, shapes = [], []
        for place, array in enumerate(arrays):
            dtype = self._input_types[place]
            if type(array) is not np.ndarray:
                array = _as_array(array, self.inputs[place])
            if not (array.dtype is dtype and array.flags.carray):
                array = _conformed(array, self.inputs[place], dtype)
            inputs.append(array)
            shapes.append(array.shape)
        known, batch, forms = self._last
        if shapes != known:
            batch = self._batch_of(shapes)
            forms = [(tensor.shape_at(batch), np.dtype(tensor.dtype)) for tensor in self.outputs]
            self._last = shapes, batch, forms
        outputs = list(starmap(np.empty, forms))
        if status := self._run(batch, inputs + outputs):
            self._refuse(status)
        return outputs
