"""What the two steps exchange: a folder for each case, with its bundle and its arrays."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from tropc.runtime.manifest import Tensor, read_manifest

BUNDLE = "bundle"
_ARRAYS = "arrays.npz"
# Schedules serve ranges of batches.
_BATCHES = (3, 13, 64)


@dataclass(frozen=True)
class Expected:
    """Without tolerances, values must be equal. NaN and infinities must always be in the same places."""

    values: np.ndarray
    rtol: float = 0.0
    atol: float = 0.0

    def mismatch(self, got: np.ndarray) -> str | None:
        want = self.values
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"{got.dtype}{list(got.shape)} in place of {want.dtype}{list(want.shape)}"
        wrong = got.view(f"u{got.itemsize}") != want.view(f"u{got.itemsize}")  # a bool must be 0 or 1
        if want.dtype.kind == "f" and wrong.any():
            wrong = ~np.isclose(got, want, self.rtol, self.atol, equal_nan=True)
        if not wrong.any():
            return None
        at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        return f"{wrong.sum()} of {wrong.size} values are wrong; {list(at)} is {got[at]}, not {want[at]}"


@dataclass(frozen=True)
class Trial:
    """One call. With no outputs, it must report an index that is out of range."""

    inputs: Sequence[np.ndarray]
    outputs: Sequence[Expected]


def largest_finite(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def is_selected(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(re.fullmatch(pattern, name) for pattern in patterns)


def built_cases(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted(
        path.parent for path in folder.glob(f"*/{_ARRAYS}") if is_selected(path.parent.name, patterns)
    )


def write_arrays(case: Path, trials: Sequence[Trial] = (), constants: Sequence[np.ndarray] = ()) -> None:
    """A benchmark keeps only its weights, since another NumPy may draw others from the same seed."""
    arrays: dict[str, Any] = {f"constant{index}": array for index, array in enumerate(constants)}
    for number, trial in enumerate(trials):
        arrays[f"tolerances{number}"] = [(each.rtol, each.atol) for each in trial.outputs]
        arrays |= {f"input{number}_{index}": array for index, array in enumerate(trial.inputs)}
        arrays |= {f"output{number}_{index}": each.values for index, each in enumerate(trial.outputs)}
    np.savez_compressed(case / _ARRAYS, **arrays)


def _numbered(arrays: Any, prefix: str) -> list[np.ndarray]:
    return [arrays[name] for name in takewhile(arrays.__contains__, (f"{prefix}{n}" for n in count()))]


def read_constants(case: Path) -> list[np.ndarray]:
    with np.load(case / _ARRAYS) as arrays:
        return _numbered(arrays, "constant")


def _read_trials(case: Path) -> list[Trial]:
    with np.load(case / _ARRAYS) as arrays:
        return [
            Trial(
                _numbered(arrays, f"input{number}_"),
                list(map(Expected, _numbered(arrays, f"output{number}_"), *tolerances.T)),
            )
            for number, tolerances in enumerate(_numbered(arrays, "tolerances"))
        ]


def _joined(tensor: Tensor, arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if tensor.batched else arrays[0]


def stored_trials(case: Path, largest_batch: int = max(_BATCHES)) -> Iterator[tuple[str, Trial]]:
    """Each stored trial, then batches drawn from them at random, so that a sample out of place shows."""
    manifest, trials = read_manifest(case / BUNDLE), _read_trials(case)
    yield from ((f"sample {number}", trial) for number, trial in enumerate(trials))
    if not all(tensor.batched for tensor in manifest.inputs):
        return
    random, valid = np.random.default_rng(0), [trial for trial in trials if trial.outputs]
    for batch in (batch for batch in _BATCHES if batch <= largest_batch):
        drawn = [valid[index] for index in random.integers(len(valid), size=batch)]
        inputs = zip(manifest.inputs, zip(*(trial.inputs for trial in drawn), strict=True), strict=True)
        outputs = zip(manifest.outputs, zip(*(trial.outputs for trial in drawn), strict=True), strict=True)
        yield (
            f"batch {batch}",
            Trial(
                [_joined(tensor, parts) for tensor, parts in inputs],
                [
                    Expected(
                        _joined(tensor, [part.values for part in parts]),
                        max(part.rtol for part in parts),
                        max(part.atol for part in parts),
                    )
                    for tensor, parts in outputs
                ],
            ),
        )
