"""Inputs to try a model on: seeded random ones, or those of a file."""

from collections.abc import Iterator, Sequence
from os import PathLike

import numpy as np

from tropc.errors import TropcError
from tropc.runtime.arrays import read_inputs
from tropc.runtime.manifest import Tensor

Sample = list[np.ndarray]

# Small inputs let the weights decide each winner; large ones let every tap win somewhere.
_SCALES = (0.1, 1.0, 10.0, 100.0)
_BATCH = 2


def _random_array(random: np.random.Generator, tensor: Tensor, batch: int, scale: float | None) -> np.ndarray:
    """Floats are normal with deviation `scale`, or uniform. Wide integers may be indices, so start small."""
    shape, dtype = tensor.shape_at(batch), np.dtype(tensor.dtype)
    if dtype.kind == "f":
        return np.asarray(random.normal(0, scale, shape) if scale else random.random(shape), dtype)
    end = (
        2 if dtype.kind == "b" else 256**dtype.itemsize if dtype.itemsize <= 2 else 1 + int((scale or 0) ** 3)
    )
    return np.asarray(random.integers(0, end, shape)).astype(dtype)


def random_samples(inputs: Sequence[Tensor], *, non_finite: bool) -> Iterator[Sample]:
    random = np.random.default_rng(0)
    for scale in (None, *_SCALES):
        yield [_random_array(random, tensor, _BATCH if scale else 1, scale) for tensor in inputs]
    for special in (np.inf, -np.inf, np.nan) if non_finite else ():
        sample = [_random_array(random, tensor, 1, 1.0) for tensor in inputs]
        for array in sample:
            if array.dtype.kind == "f" and array.size:
                array.flat[random.integers(array.size)] = special
        yield sample


def file_samples(path: str | PathLike[str], inputs: Sequence[Tensor]) -> Iterator[Sample]:
    """Each array is one input, or several, stacked on a new leading axis or joined along the first."""
    stacks = []
    for array, tensor in zip(read_inputs(path, inputs), inputs, strict=True):
        shape = tuple(tensor.shape)
        joined = (
            array.ndim == len(shape) and array.shape[1:] == shape[1:] and array.size % np.prod(shape) == 0
        )
        if not array.size or not (joined or array.shape[1:] == shape):
            raise TropcError(
                f"{path}: input {tensor.name!r} has shape {list(array.shape)}, "
                f"but the model takes {tensor.describe_shape()}, or a stack of those"
            )
        stacks.append(array.reshape(-1, *shape))
    count = max(map(len, stacks), default=1)
    if any(len(stack) not in (1, count) for stack in stacks):
        raise TropcError(f"{path}: its arrays hold different numbers of samples")
    return ([stack[index % len(stack), ...] for stack in stacks] for index in range(count))
