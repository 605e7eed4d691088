"""Compare a bundle with the file that it was compiled from, trusting nothing else of tropc."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike

import numpy as np

from tropc.errors import TropcError
from tropc.frontend.fingerprint import fingerprint
from tropc.frontend.loading import read_model
from tropc.frontend.oracle import Oracle
from tropc.runtime import Network, load
from tropc.runtime.arrays import read_inputs
from tropc.runtime.manifest import DamagedFileError, Tensor, read_intact_file, read_manifest
from tropc.runtime.network import IndexOutOfRangeError

Sample = list[np.ndarray]

# Every value may be off by this share of its own magnitude and of a typical one.
RELATIVE_TOLERANCE = {"fp32": 1e-6}
# How much rounding the model itself makes of a value is found by disturbing its input by this share...
INPUT_JITTER = 3e-7
# ...several times, and more before a value is called wrong. It may be off by a multiple of what it moved.
_JITTERS, _MOST_JITTERS, _NOISE_MULTIPLE = 2, 12, 8
# Integer inputs cannot be disturbed, so this share of the largest magnitude stands in for the noise.
_ASSUMED_NOISE = 2e-6
# Small inputs let the weights decide each winner; large ones let every tap win somewhere.
_SCALES = (0.1, 1.0, 10.0, 100.0)
_BATCH = 2


@dataclass
class OutputComparison:
    """`error` and `tolerance` are those of the value whose error was largest for its tolerance."""

    name: str
    values: int = 0
    wrong: int = 0
    error: float = 0.0
    tolerance: float = 0.0


@dataclass
class Verification:
    device: str | None = None
    samples: int = 0
    outputs: list[OutputComparison] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.samples > 0 and not self.problems and not any(output.wrong for output in self.outputs)


def _random_array(random: np.random.Generator, tensor: Tensor, batch: int, scale: float | None) -> np.ndarray:
    """Floats are normal with deviation `scale`, or uniform. Wide integers may be indices, so stay small."""
    shape, dtype = tensor.shape_at(batch), np.dtype(tensor.dtype)
    if dtype.kind == "f":
        return np.asarray(random.normal(0, scale, shape) if scale else random.random(shape), dtype)
    end = 2 if dtype.kind == "b" else 256 if dtype.itemsize == 1 else 1 + int(scale or 0)
    return np.asarray(random.integers(0, end, shape)).astype(dtype)


def _generated(inputs: Sequence[Tensor], *, non_finite: bool) -> Iterator[Sample]:
    random = np.random.default_rng(0)
    for scale in (None, *_SCALES):
        yield [_random_array(random, tensor, _BATCH if scale else 1, scale) for tensor in inputs]
    for special in (np.inf, -np.inf, np.nan) if non_finite else ():
        sample = [_random_array(random, tensor, 1, 1.0) for tensor in inputs]
        for array in sample:
            if array.dtype.kind == "f" and array.size:
                array.flat[random.integers(array.size)] = special
        yield sample


def _jittered(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    return np.asarray(array * (1 + random.uniform(-INPUT_JITTER, INPUT_JITTER, array.shape)), array.dtype)


def _from_file(path: str | PathLike[str], inputs: Sequence[Tensor]) -> Iterator[Sample]:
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


def _magnitudes(array: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(array), np.abs(array), 0)


def _typical(magnitudes: np.ndarray) -> float:
    return float(np.median(magnitudes[magnitudes > 0])) if magnitudes.any() else 0.0


def _tolerance(want: np.ndarray, noise: np.ndarray, relative: float) -> np.ndarray:
    sizes = _magnitudes(want)
    # Near 0, functions such as the sigmoid are computed to a share of 1, not of their result.
    typical = max(_typical(sizes), min(1.0, sizes.max(initial=0)))
    return relative * (sizes + typical) + _NOISE_MULTIPLE * (noise + _typical(noise))


def _wrong(got: np.ndarray, want: np.ndarray, tolerance: np.ndarray) -> int:
    return int(np.count_nonzero(~np.isclose(got, want, rtol=0, atol=tolerance, equal_nan=True)))


def _record(comparison: OutputComparison, got: np.ndarray, want: np.ndarray, tolerance: np.ndarray) -> None:
    comparison.values += want.size
    comparison.wrong += _wrong(got, want, tolerance)
    errors, tolerances = (
        np.append(_magnitudes(got - want), comparison.error),
        np.append(tolerance, comparison.tolerance),
    )
    worst = np.nan_to_num(errors / tolerances).argmax()
    comparison.error, comparison.tolerance = float(errors[worst]), float(tolerances[worst])


@np.errstate(all="ignore")
def _check_sample(network: Network, oracle: Oracle, sample: Sample, result: Verification) -> None:
    gots = [array.astype(float) for array in network.run(sample)]
    non_finite = oracle.has_non_finite_weights or not all(
        np.isfinite(array).all() for array in (*sample, *gots)
    )

    def expected(arrays: Sample) -> list[np.ndarray]:
        feeds = dict(zip(oracle.input_names, arrays, strict=True))
        return [np.asarray(array, float) for array in oracle.run(feeds, non_finite=non_finite)]

    wants, random = expected(sample), np.random.default_rng(result.samples)
    result.samples += 1
    for comparison, got, want in zip(result.outputs, gots, wants, strict=True):
        if got.shape != want.shape:
            result.problems.append(f"output {comparison.name!r} is {list(got.shape)}, not {list(want.shape)}")
            return

    assumed = 0 if any(array.dtype.kind == "f" for array in sample) else _ASSUMED_NOISE
    noises = [np.full(want.shape, assumed * _magnitudes(want).max(initial=0)) for want in wants]
    relative = RELATIVE_TOLERANCE[network.manifest.precision]
    for jitters in range(1, _MOST_JITTERS + 1):
        nearby = expected([_jittered(array, random) for array in sample])
        noises = [
            np.maximum(n, _magnitudes(near - want))
            for n, near, want in zip(noises, nearby, wants, strict=True)
        ]
        tolerances = [_tolerance(want, noise, relative) for want, noise in zip(wants, noises, strict=True)]
        if jitters >= _JITTERS and not any(map(_wrong, gots, wants, tolerances)):
            break
    for comparison, got, want, tolerance in zip(result.outputs, gots, wants, tolerances, strict=True):
        _record(comparison, got, want, tolerance)


def verify(
    bundle: str | PathLike[str],
    model: str | PathLike[str],
    *,
    inputs: str | PathLike[str] | None = None,
    device: str | None = None,
) -> Verification:
    """Run both on the samples in `inputs`, or else on seeded random ones. See `passed` on the result."""
    proto = read_model(model)
    try:
        manifest = read_manifest(bundle)
        read_intact_file(bundle, manifest, manifest.archive)
        network = load(bundle, device=device)
    except DamagedFileError as error:
        return Verification(problems=[str(error)])
    try:
        oracle = Oracle(proto)
    except TropcError as error:
        raise TropcError(f"{model}: {error}") from error

    result = Verification(
        network.device, outputs=[OutputComparison(tensor.name) for tensor in network.outputs]
    )
    counts = len(network.inputs), len(network.outputs), len(oracle.input_names), len(oracle.output_names)
    if counts[:2] != counts[2:]:
        raise TropcError(
            "the bundle has {} inputs and {} outputs, but the model has {} and {}".format(*counts)
        )
    if inputs is None:
        # Past an ordinary layer, one non-finite input leaves nothing but NaN to compare.
        samples = _generated(network.inputs, non_finite=manifest.multiplication_free)
    else:
        samples = _from_file(inputs, network.inputs)
    for sample in samples:
        try:
            _check_sample(network, oracle, sample, result)
        except IndexOutOfRangeError:
            if inputs is not None:
                raise
        if result.problems or any(output.wrong for output in result.outputs):
            break
    # A tap that seldom wins can change without any sample showing it.
    compiled, given = manifest.source_weights, fingerprint(proto)
    if compiled["layout"] == given["layout"] and compiled["values"] != given["values"]:
        result.problems.append(
            f"{model} and the file that was compiled differ in the values of their weights"
        )
    return result
