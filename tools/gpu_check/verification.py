"""Compare one bundle with its expected results, through every way of calling it."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tools.gpu_check import reference, timing
from tools.gpu_check.benchmarks import BENCHMARKS
from tools.gpu_check.calls import POISON, Way, judge, load_case, on_device_arrays, poisoned_outputs
from tools.gpu_check.cases import Trial, stored_trials
from tropc.runtime import CudaNetwork

MOST_EMULATED_PAIRS = 30_000_000
_LARGEST_EMULATED_BATCH = 3
_SPECIALS, _SPECIALS_PER_INPUT = (np.inf, -np.inf, np.nan), 6


def _on_tensors(margin: int, network: CudaNetwork, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """On a stream of PyTorch's. Every tensor lies between `margin` elements of poison, which must survive."""
    stream, tensors, margins = timing.stream(), [], []
    for array in (*inputs, *poisoned_outputs(network, inputs)):
        source, edge = torch.from_numpy(np.array(array, order="C")), margin * array.itemsize
        block = torch.full((array.nbytes + 2 * edge,), POISON, dtype=torch.uint8, device=timing.DEVICE)
        tensors.append(block[edge:-edge].view(source.dtype).view(source.shape).copy_(source))
        margins += [block[:edge], block[-edge:]]
    network.run_on_device(tensors[: len(inputs)], tensors[len(inputs) :], stream=stream)
    if (torch.cat(margins) != POISON).any():
        raise RuntimeError("the bundle wrote outside its tensors")
    return [tensor.cpu().numpy() for tensor in tensors[len(inputs) :]]


def _as_an_operator(network: CudaNetwork, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    results = network(*(torch.tensor(np.array(array, order="C"), device=timing.DEVICE) for array in inputs))
    return [tensor.cpu().numpy() for tensor in (results if isinstance(results, tuple) else [results])]


_WAYS_ANYWHERE: dict[str, Way] = {"host arrays": CudaNetwork.run, "device arrays": on_device_arrays}
_WAYS_ON_A_GPU: dict[str, Way] = {
    "tensors": partial(_on_tensors, 256),
    "unaligned tensors": partial(_on_tensors, 1),
    "as an operator": _as_an_operator,
}


def _spoiled(array: np.ndarray) -> np.ndarray:
    spoiled, random = array.copy(), np.random.default_rng(0)
    spoiled.flat[random.integers(array.size, size=_SPECIALS_PER_INPUT)] = np.resize(
        _SPECIALS, _SPECIALS_PER_INPUT
    )
    return spoiled


def _benchmark_trials(case: Path, *, emulated: bool) -> Iterator[tuple[str, Trial]]:
    benchmark = BENCHMARKS[case.name]

    def trial(inputs: list[np.ndarray]) -> Trial:
        return Trial(inputs, [reference.expected(case, inputs, "cpu" if emulated else timing.DEVICE)])

    for batch in benchmark.verified:
        if not emulated or benchmark.at(batch).pairs <= MOST_EMULATED_PAIRS:
            data, *others = inputs = benchmark.inputs(batch)
            yield f"batch {batch}", trial(inputs)
            if data.dtype.kind == "f":
                yield f"batch {batch} with NaN and infinities", trial([_spoiled(data), *others])


def verify(case: Path, device: str) -> list[str]:
    """What was wrong. The emulator leaves out large batches."""
    emulated = device == "emulator"
    if case.name in BENCHMARKS:
        trials = _benchmark_trials(case, emulated=emulated)
    else:
        trials = stored_trials(case, _LARGEST_EMULATED_BATCH) if emulated else stored_trials(case)
    return judge(load_case(case, device), trials, _WAYS_ANYWHERE | ({} if emulated else _WAYS_ON_A_GPU))
