"""The range that each value's integers must cover: what can be proved, narrowed to what samples show."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tropc.ir.graph import Graph
from tropc.ir.operations import INT8, Value
from tropc.ir.reference import every_value

Range = tuple[float, float]

# Other inputs go further than the samples did. This share of the range is added at both ends.
_MARGIN, _INT8_MARGIN = 0.5, 1 / 16


@dataclass(frozen=True)
class Ranges:
    proved: Mapping[Value, Range]
    seen: Mapping[Value, Range] = field(default_factory=dict)

    def of(self, value: Value, dtype: np.dtype) -> Range:
        """For storing it in that type."""
        if value.data is not None:
            return float(value.data.min()), float(value.data.max())
        low, high = self.proved[value]
        if value not in self.seen:
            return low, high
        least, most = self.seen[value]
        margin = (max(most, 0) - min(least, 0)) * (_INT8_MARGIN if dtype == INT8 else _MARGIN)
        return float(np.fmax(low, least - margin)), float(np.fmin(high, most + margin))


def observed(graph: Graph, samples: Iterable[Sequence[np.ndarray]]) -> dict[Value, Range]:
    seen: dict[Value, Range] = {}
    for sample in samples:
        for value, array in every_value(graph, sample).items():
            low, high = seen.get(value, (np.inf, -np.inf))
            seen[value] = float(np.minimum(low, array.min())), float(np.maximum(high, array.max()))
    return seen
