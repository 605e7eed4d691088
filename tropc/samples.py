"""Inputs to try a model on: seeded random ones, or those of a file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike

import numpy as np

from tropc.errors import TropcError
from tropc.runtime.arrays import as_input, read_inputs
from tropc.runtime.manifest import Tensor

Sample = list[np.ndarray]
Samples = str | PathLike[str] | np.ndarray | Mapping[str, np.ndarray]

# Small inputs let the weights decide each winner; large ones let every tap win somewhere.
_SCALES = (0.1, 1.0, 10.0, 100.0)
_SPECIALS = (np.inf, -np.inf, np.nan)
_BATCH = 2
# How many of `samples_within` a bundle is verified on.
VERIFIED_SAMPLES = 4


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
    if non_finite:
        yield from with_specials(
            [_random_array(random, tensor, 1, 1.0) for tensor in inputs] for _ in _SPECIALS
        )


def with_specials(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Three of them, in which one element of each float input becomes an infinity of either sign, or NaN."""
    random = np.random.default_rng(0)
    for special, sample in zip(_SPECIALS, samples, strict=False):
        for array in sample:
            if array.dtype.kind == "f" and array.size:
                array.flat[random.integers(array.size)] = special
        yield sample


def samples_within(inputs: Sequence[Tensor], ranges: Sequence[Sequence[float] | None]) -> Iterator[Sample]:
    """Endless, and uniform over each input's range. Without one, floats are standard normal."""
    random = np.random.default_rng(0)

    def draw(tensor: Tensor, ends: Sequence[float] | None) -> np.ndarray:
        if ends is None or may_be_indices(tensor):
            return _random_array(random, tensor, 1, float(tensor.dtype == "float32"))
        values = random.uniform(ends[0], ends[1], tensor.shape)
        return np.asarray(values if tensor.dtype == "float32" else np.rint(values), tensor.dtype)

    while True:
        yield list(map(draw, inputs, ranges))


def may_be_indices(tensor: Tensor) -> bool:
    return np.dtype(tensor.dtype).kind in "iu" and np.dtype(tensor.dtype).itemsize > 2


def _arrays(samples: Samples, inputs: Sequence[Tensor]) -> tuple[str, list[np.ndarray]]:
    """What to call them in a refusal, and an array for each input."""
    if isinstance(samples, str | PathLike):
        return str(samples), read_inputs(samples, inputs)
    source, names = "the samples", [tensor.name for tensor in inputs]
    named = samples if isinstance(samples, Mapping) else dict.fromkeys(names[:1], samples)
    if not set(names) <= set(named):
        raise TropcError(f"the model's inputs are {names}. Give the samples as a dict with those keys.")
    try:
        return source, [as_input(np.asarray(named[tensor.name]), tensor, source) for tensor in inputs]
    except (TypeError, ValueError, RuntimeError) as error:
        raise TropcError(f"the samples are not an array: {error}") from error


def given_samples(samples: Samples, inputs: Sequence[Tensor]) -> Iterator[Sample]:
    """Each array is one input, or several, stacked on a new leading axis or joined along the first."""
    (path, arrays), stacks = _arrays(samples, inputs), []
    for array, tensor in zip(arrays, inputs, strict=True):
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
