"""Compare a bundle with the file that it was compiled from, trusting nothing else of tropc."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, compress, islice
from os import PathLike
from typing import Any

import numpy as np

from tropc.errors import TropcError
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
_TRIALS, _MOST_TRIALS, _NOISE_MULTIPLE = 2, 12, 8
# With no float to disturb, this share of the largest magnitude stands in for the noise.
_ASSUMED_NOISE = 2e-6
# Where a function saturates, no disturbance moves it, yet libraries differ in its last bit. So this share of
# integers that come from floats may be off by one.
_RARE = 1e-4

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
    return np.asarray(array * (1 + random.uniform(-share, share, array.shape)), array.dtype)


def _magnitudes(array: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(array), np.abs(array), 0)


def _typical(magnitudes: np.ndarray) -> float:
    return float(np.median(magnitudes[magnitudes > 0])) if magnitudes.any() else 0.0


def _tolerance(is_float: bool, want: np.ndarray, noise: np.ndarray, relative: float) -> np.ndarray:
    if not is_float:
        return noise  # exact, unless it is a float's rounding or ranking that hangs by a hair
    sizes = _magnitudes(want)
    # Near 0, functions such as the sigmoid are computed to a share of 1, not of their result.
    typical = max(_typical(sizes), min(1.0, sizes.max(initial=0)))
    return relative * (sizes + typical) + _NOISE_MULTIPLE * (noise + _typical(noise))


def _widened(array: np.ndarray) -> np.ndarray:
    """To a type in which differences are exact."""
    return np.asarray(array, float if array.dtype.itemsize < 8 else np.longdouble)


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


def _rounding_tolerances(
    network: Network, expected: Expected, feeds: Feeds, gots: Arrays, wants: Arrays, seed: int
) -> Arrays:
    """What the model's own rounding can explain. `feeds` includes the weights."""
    assumed = 0 if any(array.dtype.kind == "f" for array in feeds.values()) else _ASSUMED_NOISE
    floats, random = [tensor.dtype == "float32" for tensor in network.outputs], np.random.default_rng(seed)
    noises = [
        np.full(want.shape, assumed * is_float * _magnitudes(want).max(initial=0))
        for want, is_float in zip(wants, floats, strict=True)
    ]
    for trial in range(1, _MOST_TRIALS + 1):
        strength = 2 ** (max(0, trial - _TRIALS) / 2)
        nearby = expected(
            {name: _jittered(array, JITTER * strength, random) for name, array in feeds.items()}
        )
        # A float moves in proportion to the disturbance. An integer moves by a whole step, or not at all.
        noises = [
            np.maximum(noise, _magnitudes(near - want) / (strength if is_float else 1))
            for noise, near, want, is_float in zip(noises, nearby, wants, floats, strict=True)
        ]
        tolerances = [
            _tolerance(*each, RELATIVE_TOLERANCE) for each in zip(floats, wants, noises, strict=True)
        ]
        if trial >= _TRIALS and not any(map(_wrong, gots, wants, tolerances)):
            break
    return [
        np.maximum(tolerance, 1)
        if not is_float and not assumed and _wrong(got, want, tolerance) <= want.size * _RARE
        else tolerance
        for got, want, tolerance, is_float in zip(gots, wants, tolerances, floats, strict=True)
    ]


def _approximation_tolerances(manifest: Manifest, wants: Arrays, *, is_random: bool) -> Arrays:
    """What --precision and --mul-free may change, given what the compile reported."""
    assert manifest.accuracy

    def tolerance(tensor: Tensor, reported: dict[str, Any], want: np.ndarray) -> np.ndarray:
        if tensor.dtype != "float32":
            return np.zeros(want.shape)
        largest = _magnitudes(want).max(initial=0)
        measured = reported["random_error" if is_random else "error"]
        allowed = max(_MEASURED_MULTIPLE * measured, APPROXIMATE_TOLERANCE[manifest.precision] * largest)
        bound = np.inf if reported["error_bound"] is None else reported["error_bound"]
        return np.full(want.shape, min(allowed, bound + _ASSUMED_NOISE * largest))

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
    network: Network, oracle: Oracle, sample: Sample, is_random: bool, result: Verification
) -> None:
    gots, sample = list(map(_widened, network.run(sample))), _clamped(sample, network.manifest)
    feeds = dict(zip(oracle.input_names, sample, strict=True))
    non_finite = oracle.has_nan_weights or not all(np.isfinite(array).all() for array in (*sample, *gots))

    def expected(feeds: Feeds) -> Arrays:
        return list(map(_widened, oracle.run(feeds, non_finite=non_finite)))

    wants, seed = expected(feeds), result.samples
    result.samples += 1
    for comparison, got, want in zip(result.outputs, gots, wants, strict=True):
        if got.shape != want.shape:
            result.problems.append(f"output {comparison.name!r} is {list(got.shape)}, not {list(want.shape)}")
            return

    if network.manifest.accuracy:
        tolerances = _approximation_tolerances(network.manifest, wants, is_random=is_random)
    else:
        tolerances = _rounding_tolerances(network, expected, feeds | oracle.weights, gots, wants, seed)
    for comparison, got, want, tolerance in zip(result.outputs, gots, wants, tolerances, strict=True):
        _record(comparison, got, want, tolerance)
        if _wrong(got, want, np.array(np.finfo(np.float32).max, float) * 2):
            result.problems.append(f"output {comparison.name!r} differs in which values are NaN or infinite")


def _samples(manifest: Manifest, oracle: Oracle, inputs: str | PathLike[str] | None) -> Iterator[Sample]:
    if inputs is not None:
        return given_samples(inputs, manifest.inputs)
    # Past an ordinary layer, one non-finite input leaves nothing but NaN to compare.
    non_finite = manifest.multiplication_free and oracle.judges_infinities
    if not manifest.accuracy:
        return random_samples(manifest.inputs, non_finite=non_finite)
    samples = samples_within(manifest.inputs, manifest.accuracy["input_ranges"])
    keeps_specials = non_finite and manifest.precision == "fp16" and not manifest.accuracy["mul_free"]
    return chain(islice(samples, VERIFIED_SAMPLES), with_specials(samples) if keeps_specials else ())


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
    is_ranking = [bool(manifest.accuracy) and tensor.dtype != "float32" for tensor in manifest.outputs]
    for sample in _samples(manifest, oracle, inputs):
        try:
            _check_sample(network, oracle, sample, inputs is None, result)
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
    compiled, given = manifest.source_weights, fingerprint(proto)
    if compiled["layout"] == given["layout"] and compiled["values"] != given["values"]:
        result.problems.append(
            f"{model} and the file that was compiled differ in the values of their weights"
        )
    return result
