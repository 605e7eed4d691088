"""Call a bundle in some way, and judge what comes back. PyTorch is not needed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tools.gpu_check.cases import BUNDLE, Trial
from tropc.runtime import CudaNetwork, load
from tropc.runtime.network import IndexOutOfRangeError

Way = Callable[[CudaNetwork, Sequence[np.ndarray]], Sequence[np.ndarray]]

# In every type, a value that no case computes. NaN would pass wherever NaN is expected.
POISON = 0x7B


def load_case(case: Path, device: str = "local") -> CudaNetwork:
    network = load(case / BUNDLE, device=device)
    assert isinstance(network, CudaNetwork)
    return network


def poisoned_outputs(network: CudaNetwork, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    batches = (len(array) for array, tensor in zip(inputs, network.inputs, strict=True) if tensor.batched)
    batch = next(batches, 1)
    return [
        np.full(tensor.bytes_at(batch), POISON, np.uint8).view(tensor.dtype).reshape(tensor.shape_at(batch))
        for tensor in network.outputs
    ]


def on_device_arrays(network: CudaNetwork, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each in an allocation of its own size, so that a memory checker sees any overrun."""
    given, outputs = (list(map(network.to_gpu, side)) for side in (inputs, poisoned_outputs(network, inputs)))
    network.run_on_device(given, outputs)
    return [output.numpy() for output in outputs]


def _problems(network: CudaNetwork, way: Way, trial: Trial) -> list[str]:
    try:
        results = way(network, trial.inputs)
    except IndexOutOfRangeError as error:
        return [str(error)] if trial.outputs else []
    if not trial.outputs:
        return ["an index out of range went unreported"]
    mismatches = (
        (tensor.name, expected.mismatch(got))
        for tensor, expected, got in zip(network.outputs, trial.outputs, results, strict=True)
    )
    return [f"output {name!r}: {mismatch}" for name, mismatch in mismatches if mismatch]


def judge(network: CudaNetwork, trials: Iterable[tuple[str, Trial]], ways: Mapping[str, Way]) -> list[str]:
    return [
        f"{label}, {name}: {problem}"
        for label, trial in trials
        for name, way in ways.items()
        for problem in _problems(network, way, trial)
    ]
