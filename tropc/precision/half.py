"""Choose the layers that fp16 can hold, and refuse the weights that it cannot."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tropc.errors import TropcError
from tropc.ir.graph import Graph
from tropc.ir.operations import Contraction, Convolution, Value
from tropc.ir.reference import every_value
from tropc.passes.halves import in_halves
from tropc.samples import Sample

LARGEST = float(np.finfo(np.float16).max)
_OVERFLOW = 65520.0  # from here up, a value rounds to infinity


def finite_ends(array: np.ndarray | float) -> np.ndarray:
    """The least and the greatest of its finite values and 0."""
    finite = np.extract(np.isfinite(array), array)
    return np.array([finite.min(initial=0), finite.max(initial=0)], float)


def _padding(op: Contraction) -> float:
    return (op.pad_value or 0.0) if isinstance(op, Convolution) else 0.0


def _constants(op: Contraction) -> Iterator[tuple[str, np.ndarray | float]]:
    for value in (op.x, op.w):
        if value.data is not None:
            yield f"weight {value.name!r}", value.data
    yield "padding", _padding(op)


def _require_fitting_weights(op: Contraction) -> None:
    for what, data in _constants(op):
        if abs(worst := max(finite_ends(data), key=abs)) >= _OVERFLOW:
            raise TropcError(
                f"--precision fp16: the {what} of node {op.name!r} ({op.kind}) holds {worst:g}, which would "
                f"overflow, since fp16 ends at {LARGEST:,.0f}. If that stands for infinity, use a real one. "
                "Otherwise scale the model down, or use --precision fp32."
            )


def _reaches(graph: Graph, layers: Sequence[Contraction], samples: Sequence[Sample]) -> list[float]:
    """For each layer, the largest finite magnitude that an operand or their sum can have on the samples."""
    seen: dict[Value, list[np.ndarray]] = {value: [] for op in layers for value in (op.x, op.w)}
    for sample in samples if layers else ():
        known = every_value(graph, sample)
        for value in seen.keys() & known.keys():
            seen[value].append(finite_ends(known[value]))

    def ends(value: Value) -> np.ndarray:
        return finite_ends(np.array(seen[value]) if value.data is None else value.data)

    def reach(op: Contraction) -> float:
        padded = finite_ends(np.append(ends(op.x), _padding(op)))
        return float(np.abs(padded + ends(op.w)).max())

    return list(map(reach, layers))


def half_precision(graph: Graph, samples: Sequence[Sample]) -> tuple[Graph, dict[str, Any]]:
    """A layer that could overflow on the samples stays in fp32. Also gives fields of `accuracy`."""
    layers = [op for op in graph.operations if isinstance(op, Contraction) and op.arithmetic.combine == "add"]
    for op in layers:
        _require_fitting_weights(op)
    reaches = dict(zip(layers, _reaches(graph, layers, samples), strict=True))
    fitting = {op: reach for op, reach in reaches.items() if reach < _OVERFLOW}
    return in_halves(graph, fitting), {
        "largest_half": max(fitting.values(), default=None),
        "overflowing_layers": list(dict.fromkeys(op.name for op in layers if op not in fitting)),
    }
