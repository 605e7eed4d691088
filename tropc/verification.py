"""Compare a bundle with the file that it was compiled from, trusting nothing else of tropc."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, cycle, groupby, islice
from os import PathLike
from typing import Any

import numpy as np

from tropc.errors import TropcError, naming
from tropc.frontend.fingerprint import fingerprint
from tropc.frontend.loading import read_model
from tropc.frontend.oracle import Oracle
from tropc.runtime import Network, load
from tropc.runtime.manifest import DamagedFileError, Manifest, Tensor, read_intact_file, read_manifest
from tropc.runtime.network import IndexOutOfRangeError
from tropc.samples import (
    VERIFIED_SAMPLES,
    Sample,
    given_samples,
    may_be_indices,
    random_samples,
    samples_within,
    with_specials,
)

# Every value may be off by this share of its own magnitude and of a typical one.
RELATIVE_TOLERANCE = 1e-6
# Under --precision or --mul-free, a value may be off by this share of the largest, or by a multiple of the
# error that the compile measured; but never by more than a guaranteed bound.
APPROXIMATE_TOLERANCE, _MEASURED_MULTIPLE = {"fp32": 0.005, "fp16": 0.002, "int16": 0.005, "int8": 0.05}, 3
# Such an error can change a ranking, so this share of integer results, or one of several, may be anything.
_CHANGED_RANKINGS = 0.05
# How much rounding the model itself makes of a value is found by disturbing inputs and weights by this share.
JITTER = 3e-7
# A float may be off by a multiple of what it moved. Stronger trials follow before one is called wrong.
_NOISE_MULTIPLE, _STRENGTHS = 8, (1, *(2 ** (step / 2) for step in range(11)))
# With no float to disturb, this share of the largest magnitude stands in for the noise.
_ASSUMED_NOISE = 2e-6
# Where a function saturates, no disturbance moves it, yet libraries differ in its last bit. So this share of
# integers that come from floats may be off by one.
_RARE = 1e-4
# The period is odd, so that samples which change places within a block show.
_LARGE_BATCH, _LARGE_BATCH_PERIOD, _LIGHT_OPERATIONS_PER_BYTE = 9, 3, 32
# Given samples run together while they come to so many operations, or to a megabyte.
_BATCH_BUDGET, _OPERATIONS_LIKE_A_BYTE, _MOST_SAMPLES = 1 << 26, 64, 256
# The first run alone, since a batch may never reach the kernels that serve a single sample.
_LONE_SAMPLES = 16

Arrays = list[np.ndarray]
Feeds = dict[str, np.ndarray]
Expected = Callable[[Feeds], Arrays]


@dataclass
class OutputComparison:
    """`error` and `tolerance` are those of the value whose error was largest for its tolerance."""

    name: str
    values: int = 0
    wrong: int = 0
    allowed: int = 0  # how many may be wrong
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
        return self.samples > 0 and not self.problems and all(o.wrong <= o.allowed for o in self.outputs)


def _jittered(array: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    values = random.uniform(1 - share, 1 + share, array.shape)
    values *= array
    return values.astype(array.dtype)


def _all_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def _finite(array: np.ndarray) -> np.ndarray:
    is_finite = np.isfinite(array)
    return array if is_finite.all() else np.where(is_finite, array, 0)


def _largest(magnitudes: np.ndarray) -> np.ndarray:
    return magnitudes.max(axis=1, keepdims=True, initial=0)


def _typical(magnitudes: np.ndarray) -> np.ndarray:
    """Each row's median of those above 0. Sorting is several times as fast as NumPy's own median."""
    if not magnitudes.any():
        return _largest(magnitudes)
    counts, ordered = np.count_nonzero(magnitudes, axis=1, keepdims=True), np.sort(magnitudes, axis=1)
    low, high = (np.take_along_axis(ordered, -np.maximum((counts + n) // 2, 1), axis=1) for n in (2, 1))
    return low / 2 + high / 2


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Exact between near values, and infinite where they differ in NaN or an infinity."""
    exact = np.longdouble if max(a.itemsize, b.itemsize) == 8 else np.result_type(a, b, np.float32)
    distances = np.abs(np.subtract(a, b, dtype=exact))
    if not np.isfinite(distances).all():
        distances[np.isnan(distances)] = np.inf
        distances[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return distances


def _wrong(errors: np.ndarray, tolerance: np.ndarray) -> int:
    return int(np.count_nonzero(errors > tolerance))


def _record(comparison: OutputComparison, errors: np.ndarray, tolerance: np.ndarray) -> None:
    comparison.values += errors.size
    comparison.wrong += _wrong(errors, tolerance)
    if errors.size:
        errors = _finite(errors)
        shares = np.fmax(errors / tolerance, 0)  # 0 of 0 is none
        worst = np.unravel_index(shares.argmax(), shares.shape)
        if not comparison.error or shares[worst] * comparison.tolerance > comparison.error:
            comparison.error, comparison.tolerance = float(errors[worst]), float(tolerance[worst])


class _Rounding:
    """What rounding can explain of one output. It grows as the model shows how far a disturbance moves it."""

    def __init__(self, tensor: Tensor, want: np.ndarray, *, is_disturbable: bool) -> None:
        self.is_float, self._want = tensor.dtype == "float32", want
        self._noise = self._least = np.zeros(want.shape, np.float32)
        if self.is_float:
            sizes = _finite(np.abs(want))
            largest = _largest(sizes)
            # Near 0, functions such as the sigmoid are computed to a share of 1, not of their result.
            self._least = RELATIVE_TOLERANCE * sizes
            self._least += RELATIVE_TOLERANCE * np.maximum(_typical(sizes), np.minimum(largest, 1))
            if not is_disturbable:
                self._least += 2 * _NOISE_MULTIPLE * _ASSUMED_NOISE * largest
        self.tolerance = self._least

    def observe(self, nearby: np.ndarray, strength: float) -> None:
        """A float moves in proportion to the disturbance. An integer moves by a whole step, or not at all."""
        moved = _finite(_distances(nearby.reshape(self._want.shape), self._want))
        self._noise = self.tolerance = np.maximum(self._noise, moved / strength if self.is_float else moved)
        if self.is_float:
            self.tolerance = self._least + _NOISE_MULTIPLE * (self._noise + _typical(self._noise))


def _rounding_tolerances(
    manifest: Manifest, expected: Expected, feeds: Feeds, errors: Arrays, wants: Arrays, seed: int
) -> Arrays:
    """`feeds` includes the weights. The model is disturbed only while some value is beyond its tolerance."""
    is_disturbable, random = any(a.dtype.kind == "f" for a in feeds.values()), np.random.default_rng(seed)
    outputs = [
        _Rounding(tensor, want, is_disturbable=is_disturbable)
        for tensor, want in zip(manifest.outputs, wants, strict=True)
    ]
    for strength in _STRENGTHS if is_disturbable else ():
        if not any(_wrong(error, each.tolerance) for error, each in zip(errors, outputs, strict=True)):
            break
        nearby = expected({name: _jittered(a, JITTER * strength, random) for name, a in feeds.items()})
        for each, near in zip(outputs, nearby, strict=True):
            each.observe(near, strength)
    for error, each in zip(errors, outputs, strict=True):
        if is_disturbable and not each.is_float:
            wrong = np.count_nonzero(error > each.tolerance, axis=1, keepdims=True)
            each.tolerance = np.maximum(each.tolerance, (wrong > 0) & (wrong <= error.shape[1] * _RARE))
    return [each.tolerance for each in outputs]


def _approximation_tolerances(manifest: Manifest, wants: Arrays, *, is_random: bool) -> Arrays:
    """What --precision and --mul-free may change, given what the compile reported."""
    assert manifest.accuracy

    def tolerance(tensor: Tensor, reported: dict[str, Any], want: np.ndarray) -> np.ndarray:
        if tensor.dtype != "float32":
            return np.broadcast_to(0.0, want.shape)
        largest = _largest(_finite(np.abs(want)))
        measured = reported["random_error" if is_random else "error"]
        allowed = np.maximum(
            _MEASURED_MULTIPLE * measured, APPROXIMATE_TOLERANCE[manifest.precision] * largest
        )
        bound = np.inf if reported["error_bound"] is None else reported["error_bound"]
        return np.broadcast_to(np.minimum(allowed, bound + _ASSUMED_NOISE * largest), want.shape)

    return list(map(tolerance, manifest.outputs, manifest.accuracy["outputs"], wants))


def _clamped(sample: Sample, manifest: Manifest) -> Sample:
    """As an integer bundle sees it."""
    if not manifest.precision.startswith("int") or not manifest.accuracy:
        return sample
    return [
        array if may_be_indices(tensor) else np.asarray(np.clip(array, *ends), array.dtype)
        for array, tensor, ends in zip(
            sample, manifest.inputs, manifest.accuracy["input_ranges"], strict=True
        )
    ]


@np.errstate(all="ignore")
def _check_sample(
    network: Network, oracle: Oracle, sample: Sample, count: int, is_random: bool, result: Verification
) -> None:
    """`sample` joins `count` of them. Each has a row in the comparison, and tolerances of its own."""
    manifest, gots = network.manifest, network.run(sample)
    feeds = dict(zip(oracle.input_names, _clamped(sample, manifest), strict=True))
    non_finite = oracle.has_nan_weights or not _all_finite([*feeds.values(), *gots])
    expected = partial(oracle.run, non_finite=non_finite)
    wants, seed = expected(feeds), result.samples
    result.samples += count
    for comparison, got, want in zip(result.outputs, gots, wants, strict=True):
        if got.shape != want.shape:
            result.problems.append(f"output {comparison.name!r} is {list(got.shape)}, not {list(want.shape)}")
            return

    wants = [want.reshape(count, want.size // count) for want in wants]
    errors = [_distances(got.reshape(want.shape), want) for got, want in zip(gots, wants, strict=True)]
    if manifest.accuracy:
        tolerances = _approximation_tolerances(manifest, wants, is_random=is_random)
    else:
        tolerances = _rounding_tolerances(manifest, expected, feeds | oracle.weights, errors, wants, seed)
    for comparison, error, tolerance in zip(result.outputs, errors, tolerances, strict=True):
        _record(comparison, error, tolerance)
        if np.isinf(error).any():
            result.problems.append(f"output {comparison.name!r} differs in which values are NaN or infinite")


def _joined(samples: Iterable[Sample]) -> Sample:
    return [np.concatenate(arrays) for arrays in zip(*samples, strict=True)]


def _is_batched(manifest: Manifest) -> bool:
    return bool(manifest.inputs) and all(tensor.batched for tensor in manifest.inputs + manifest.outputs)


def _in_batches(samples: Iterator[Sample], manifest: Manifest) -> Iterator[tuple[Sample, int]]:
    """With the number of samples in each. A call to onnxruntime costs more than a small sample does."""
    sample_bytes = sum(tensor.bytes_at(1) for tensor in manifest.inputs + manifest.outputs)
    size = _BATCH_BUDGET // max(sum(manifest.totals.values()), _OPERATIONS_LIKE_A_BYTE * sample_bytes, 1)
    size = max(1, min(size, _MOST_SAMPLES)) if _is_batched(manifest) else 1
    yield from ((sample, 1) for sample in islice(samples, _LONE_SAMPLES))
    # One NaN would send a whole batch to the slow evaluator.
    for _, alike in groupby(samples, _all_finite):
        while batch := list(islice(alike, size)):
            yield _joined(batch) if batch[1:] else batch[0], len(batch)


def _large_batch(manifest: Manifest) -> Iterator[Sample]:
    """A model that does little with each weight may have other kernels for it."""
    is_light = sum(manifest.totals.values()) <= _LIGHT_OPERATIONS_PER_BYTE * manifest.weight_bytes
    # The samples repeat, so one changed ranking would count several times.
    may_rank = manifest.accuracy and any(tensor.dtype != "float32" for tensor in manifest.outputs)
    if is_light and not may_rank and _is_batched(manifest):
        ranges = manifest.accuracy["input_ranges"] if manifest.accuracy else [None] * len(manifest.inputs)
        repeating = cycle(islice(samples_within(manifest.inputs, ranges), _LARGE_BATCH_PERIOD))
        yield _joined(islice(repeating, _LARGE_BATCH))


def _random_samples(manifest: Manifest, oracle: Oracle) -> Iterator[Sample]:
    # Past an ordinary layer, one non-finite input leaves nothing but NaN to compare.
    non_finite = manifest.multiplication_free and oracle.judges_infinities
    if manifest.accuracy:
        samples = samples_within(manifest.inputs, manifest.accuracy["input_ranges"])
        yield from islice(samples, VERIFIED_SAMPLES)
        if non_finite and manifest.precision == "fp16" and not manifest.accuracy["mul_free"]:
            yield from with_specials(samples)
    else:
        yield from random_samples(manifest.inputs, non_finite=non_finite)
    yield from _large_batch(manifest)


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
        for file in manifest.archives:
            read_intact_file(bundle, manifest, file)
        network = load(bundle, device=device)
    except DamagedFileError as error:
        return Verification(problems=[str(error)])
    with naming(model):
        oracle = Oracle(proto)
    compiled, given = manifest.source_weights, fingerprint(proto)
    del proto  # the oracle has its own copy of the weights

    result = Verification(
        network.device, outputs=[OutputComparison(tensor.name) for tensor in network.outputs]
    )
    counts = len(network.inputs), len(network.outputs), len(oracle.input_names), len(oracle.output_names)
    if counts[:2] != counts[2:]:
        raise TropcError(
            "the bundle has {} inputs and {} outputs, but the model has {} and {}".format(*counts)
        )
    is_ranking = [bool(manifest.accuracy) and tensor.dtype != "float32" for tensor in manifest.outputs]
    batches = (
        ((sample, 1) for sample in _random_samples(manifest, oracle))
        if inputs is None
        else _in_batches(given_samples(inputs, manifest.inputs), manifest)
    )
    for sample, count in batches:
        try:
            _check_sample(network, oracle, sample, count, inputs is None, result)
        except IndexOutOfRangeError:
            if inputs is not None:
                raise
        if result.problems or any(
            o.wrong and not skip for o, skip in zip(result.outputs, is_ranking, strict=True)
        ):
            break
    for output in compress(result.outputs, is_ranking):
        output.allowed = max(int(output.values > 1), int(_CHANGED_RANKINGS * output.values))
    # A tap that seldom wins can change without any sample showing it.
    if compiled["layout"] == given["layout"] and compiled["values"] != given["values"]:
        result.problems.append(
            f"{model} and the file that was compiled differ in the values of their weights"
        )
    return result
