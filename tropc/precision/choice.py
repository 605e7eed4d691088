"""Give each contraction its cheap setting, or its accurate one where that is measured to matter."""

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from tropc.description import describe_port
from tropc.errors import TropcError
from tropc.ir.counts import count
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import FLOAT32, INT16, Contraction, Operation
from tropc.ir.powers import COARSE, FINE, Powers
from tropc.passes.fixed_point.intervals import intervals, limits_of
from tropc.passes.fixed_point.ranges import Range, Ranges, observed
from tropc.passes.fixed_point.rewrite import Setting, fixed_point
from tropc.passes.mul_free import without_multiplies
from tropc.passes.split import split_operations
from tropc.precision.errors import Error, errors_on, outputs_on
from tropc.precision.half import half_precision
from tropc.precision.options import Numerics
from tropc.samples import VERIFIED_SAMPLES, Sample, given_samples, may_be_indices, samples_within


@dataclass(frozen=True)
class _Allowance:
    """What cheap settings may cost: RMS error over an output's span, and a classifier's `regret`."""

    error: float
    error_of_scores: float
    regret: float

    def covers(self, error: Error, *, real_samples: bool) -> bool:
        if not error.is_scores:
            return error.relative <= self.error
        return error.relative <= self.error_of_scores and (error.regret <= self.regret or not real_samples)


_ALLOWANCES = {"int16": _Allowance(0.002, 0.001, 0.00002), "int8": _Allowance(0.03, 0.01, 0.007)}
_CHEAP_FORMS = {"int16": COARSE, "int8": Powers(2)}
# With more relative error than this, a bundle is no longer the model.
_USELESS = 0.1
# (samples, operations in all): how much NumPy runs for the ranges and the report, and for one trial.
_CALIBRATION, _RANDOM, _TRIAL = (2048, 4e10), (32, 2e9), (512, 2e9)
# A trial runs every layer. So in a deep model, neighbours are tried together, within this many layers in all.
_TRIED_LAYERS, _FEWEST_TRIALS = 64 * 64, 8


def _affordable(graph: Graph, budget: tuple[int, float]) -> int:
    return int(np.clip(budget[1] / (1 + sum(count(graph.operations).values())), VERIFIED_SAMPLES, budget[0]))


def _spread(count: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, most, dtype=int))


def _input_ranges(graph: Graph, numerics: Numerics, samples: Sequence[Sample]) -> list[Range | None]:
    if samples:
        stacks = [np.stack(arrays) for arrays in zip(*samples, strict=True)]
        if numerics.precision == "fp16":  # it holds the others too
            stacks = [
                stack[np.isfinite(stack)] if np.isfinite(stack).any() else np.zeros(1) for stack in stacks
            ]
        if not all(np.isfinite(stack).all() for stack in stacks):
            raise TropcError("--calibrate: the samples hold NaN or an infinity. Give finite ones.")
        return [
            (0.0, 1.0) if stack.dtype == bool else (float(stack.min()), float(stack.max()))
            for stack in stacks
        ]

    def within_type(port: Port) -> Range | None:
        least, most = map(float, limits_of(dtype := port.value.dtype))
        if dtype.kind == "b" or not numerics.input_range:
            return (least, most) if np.isfinite(least) else None
        low, high = np.clip(numerics.input_range, least, most)
        if dtype.kind in "iu" and not may_be_indices(describe_port(port)):
            low, high = np.ceil(low), np.floor(high)
            if low >= high:
                raise TropcError(
                    f"--input-range holds fewer than two values of input {port.name!r}, which is {dtype}. "
                    "Give the range of the integers themselves, or --calibrate samples."
                )
        return float(low), float(high)

    ranges = list(map(within_type, graph.inputs))
    if None in ranges and numerics.is_integer:
        raise TropcError(
            f"--precision {numerics.precision} must know how large the inputs are. Give --calibrate SAMPLES, "
            "a .npy or .npz file of typical inputs, for the best accuracy; or --input-range LO:HI, such as "
            "0:1, for a guaranteed error bound."
        )
    return ranges


class _Search:
    def __init__(
        self,
        graph: Graph,
        numerics: Numerics,
        ranges: Ranges,
        samples: Sequence[Sample],
        expected: Sequence[np.ndarray],
    ) -> None:
        """`expected` are the model's outputs on the samples."""
        self._graph, self._numerics, self._ranges = graph, numerics, ranges
        tried = _spread(len(samples), _affordable(graph, _TRIAL))
        self._samples, self._expected = [samples[n] for n in tried], [output[tried] for output in expected]
        self._cheap = Setting(
            np.dtype(numerics.precision), _CHEAP_FORMS[numerics.precision] if numerics.mul_free else None
        )
        self._accurate = Setting(INT16, FINE if numerics.mul_free else None)
        self._layers = [op for op in graph.operations if isinstance(op, Contraction)]
        self._choices = [
            op
            for op in self._layers
            if self._cheap.dtype != INT16 or (numerics.mul_free and op.arithmetic.multiplies)
        ]

    def built(self, cheap: Collection[Operation]) -> tuple[Graph, list[float]]:
        settings: dict[Operation, Setting] = dict.fromkeys(self._layers, self._accurate)
        settings |= dict.fromkeys(cheap, self._cheap)
        return fixed_point(self._graph, self._ranges, settings)

    def _errors(self, cheap: Collection[Operation]) -> list[Error]:
        return errors_on(self.built(cheap)[0], self._samples, self._expected)

    def _loses_too_much(self, cheap: Collection[Operation]) -> bool:
        allowance, real = _ALLOWANCES[self._numerics.precision], self._numerics.samples is not None
        return not all(allowance.covers(error, real_samples=real) for error in self._errors(cheap))

    def cheap_layers(self) -> list[Contraction]:
        """Layers are taken in order of the error that they add for the work that they hold."""
        if not self._choices or not self._loses_too_much(self._choices):
            return self._choices

        def squared_error(cheap: Collection[Operation]) -> float:
            return sum(error.relative**2 for error in self._errors(cheap))

        def cost(run: list[Contraction]) -> float:
            return (squared_error(run) - least) / sum(op.output.size * op.channels * op.taps for op in run)

        least, layers = squared_error([]), len(self._choices)
        step = math.ceil(layers / max(_FEWEST_TRIALS, _TRIED_LAYERS // layers))
        runs = sorted((self._choices[first : first + step] for first in range(0, layers, step)), key=cost)
        order = [op for run in runs for op in run]
        return order[: bisect_left(range(1, len(order)), True, key=lambda n: self._loses_too_much(order[:n]))]


def _require_useful(graph: Graph, numerics: Numerics, errors: Sequence[Error]) -> None:
    for port, error in zip(graph.outputs, errors, strict=True):
        if port.value.dtype == FLOAT32 and error.relative > _USELESS:
            remedy = "Give --calibrate samples" if numerics.samples is None else "Use plain --precision fp32"
            if numerics.precision == "fp16" and numerics.samples is None:
                remedy += " if random inputs are unlike the real ones, or else use --precision fp32"
            raise TropcError(
                f"output {port.name!r} would be off by {error.relative:.0%} of its range, even with every "
                f"layer at its most accurate. {remedy}."
            )


def approximate(graph: Graph, numerics: Numerics) -> tuple[Graph, dict[str, Any]]:
    """The graph with its arithmetic changed, not yet fused, and the manifest's `accuracy`."""
    graph = split_operations(graph) if numerics.is_integer or numerics.mul_free else graph
    tensors = list(map(describe_port, graph.inputs))
    if empty := [tensor.name for tensor in tensors if 0 in tensor.shape]:
        raise TropcError(f"input {empty[0]!r} is empty, so it has no range. Use plain --precision fp32.")
    given = [] if numerics.samples is None else list(given_samples(numerics.samples, tensors))
    input_ranges = _input_ranges(graph, numerics, given)
    random = list(islice(samples_within(tensors, input_ranges), _affordable(graph, _RANDOM)))
    samples = [given[n] for n in _spread(len(given), _affordable(graph, _CALIBRATION))] if given else random
    try:
        expected = outputs_on(graph, samples)
    except IndexError as error:
        raise TropcError(
            f"{'the samples' if given else 'random inputs'} give a Gather node an index that is out of range "
            f"({error}). Give --calibrate samples that the model can run."
        ) from error

    changed, bounds, of_halves = graph, None, dict[str, Any]()
    if numerics.is_integer:
        known = {port.value: ends for port, ends in zip(graph.inputs, input_ranges, strict=True) if ends}
        ranges = Ranges(intervals(graph, known), observed(graph, samples if given else []))
        search = _Search(graph, numerics, ranges, samples, expected)
        changed, bounds = search.built(search.cheap_layers())
    if numerics.mul_free:
        changed = without_multiplies(changed)
    if numerics.precision == "fp16":
        changed, of_halves = half_precision(changed, samples)

    errors, verified = errors_on(changed, samples, expected), random[:VERIFIED_SAMPLES]
    _require_useful(graph, numerics, errors)
    random_errors = errors_on(changed, verified, outputs_on(graph, verified)) if given else errors
    outputs = [
        {
            "name": port.name,
            "error": error.largest,
            "rms_error": error.rms,
            "span": error.span,
            "top1_agreement": error.agreement if given else None,
            "error_bound": None if given or bounds is None else float(bounds[index]),
            "random_error": random_errors[index].largest,
        }
        for index, (port, error) in enumerate(zip(graph.outputs, errors, strict=True))
    ]
    ranges_as_json = [ends and list(ends) for ends in input_ranges]
    return changed, {
        "calibrated": bool(given),
        "samples": len(samples),
        "input_ranges": ranges_as_json,
        "outputs": outputs,
        "mul_free": numerics.mul_free,
        **of_halves,
    }
