"""Drop the views after a lifted layer that only lead back to its own layout.

Before:  t = Contraction(...);  y = views(t)
After:   y = Contraction(...), or y = Reshape(t)

Only if the views keep every element in its place, and nothing else reads what lies between. They arise where
a model reduces in one axis order and then restores the usual one, and they would keep a bias from fusing.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tropc.ir.graph import Graph
from tropc.ir.operations import Reshape, Restride, Transpose, Value
from tropc.ir.reference import run_operation


def drop_round_trips(graph: Graph, results: Collection[Value]) -> Graph:
    users, operations = graph.users(), graph.producers()
    for result in results:
        layer = operations[result]
        in_order = np.arange(result.size, dtype=np.int32)
        value, indices, unmoved = result, in_order.reshape(result.shape), []
        while len(users[value]) == 1 and isinstance(view := users[value][0], Reshape | Transpose | Restride):
            if view.output.size != result.size:
                break
            value, indices = view.output, run_operation(view, {value: indices})
            if np.array_equal(indices.ravel(), in_order):
                unmoved.append(value)
        if same := [value for value in unmoved if value.shape == result.shape]:
            operations[same[-1]] = replace(layer, output=same[-1])
        elif unmoved:
            operations[unmoved[-1]] = Reshape(name=layer.name, kind=layer.kind, output=unmoved[-1], x=result)
    return replace(graph, operations=tuple(operations.values())).pruned()
