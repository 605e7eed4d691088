"""How far the outputs of one graph are from those of another, on some samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tropc.ir.graph import Graph
from tropc.ir.reference import run_graph
from tropc.samples import Sample


@dataclass(frozen=True)
class Error:
    """Of one output, where the model's own is finite. `span` is the width of its values and 0."""

    largest: float
    rms: float
    span: float
    agreement: float | None  # the share of rows along the last axis whose largest entry is the same
    is_scores: bool  # whether the output is one such row, as a classifier's is
    # The share of answers that changed, each weighted by the model's lead over the new answer, up to its
    # median lead. Between two near ties, one is about as often right as the other.
    regret: float

    @property
    def relative(self) -> float:
        return self.rms / self.span if self.span else 0.0


def outputs_on(graph: Graph, samples: Sequence[Sample]) -> list[np.ndarray]:
    """For each output, its values on all the samples."""
    return [
        np.stack(arrays) for arrays in zip(*(run_graph(graph, sample) for sample in samples), strict=True)
    ]


def _regret(got: np.ndarray, want: np.ndarray) -> float:
    second, first = np.sort(want, 1)[:, -2:].T
    lead = first - want[np.arange(len(want)), got.argmax(1)]
    return float(np.mean(np.where(lead > 0, np.minimum(1, lead / np.median(first - second)), 0)))


@np.errstate(invalid="ignore", divide="ignore")
def _error(got: np.ndarray, want: np.ndarray) -> Error:
    is_scores = want.dtype.kind == "f" and want[0].size == max(want[0].shape, default=1) > 1
    agreement, regret = None, 0.0
    if is_scores or (want.dtype.kind == "f" and want.ndim == 3 and want.size and want.shape[-1] > 1):
        rows = [each.reshape(len(each), -1) if is_scores else each for each in (got, want)]
        agreement = float(np.mean(rows[0].argmax(-1) == rows[1].argmax(-1)))
        regret = _regret(*rows) if is_scores else 0.0
    finite = np.isfinite(want) & np.isfinite(got)
    values = want[finite].astype(float)
    errors = np.abs(got[finite] - values)
    rms = np.sqrt(np.square(errors).sum() / max(1, errors.size))
    span = values.max(initial=0) - values.min(initial=0)
    return Error(float(errors.max(initial=0)), float(rms), float(span), agreement, is_scores, regret)


def errors_on(graph: Graph, samples: Sequence[Sample], expected: Sequence[np.ndarray]) -> list[Error]:
    return list(map(_error, outputs_on(graph, samples), expected))
