"""Put each layer's operations together, so that a layer can be run, timed and counted by itself.

Before:  a1; b; a2     where a2 needs nothing of b, as when it converts a's result for an output
After:   a1; a2; b

Otherwise layers keep their order. Should two layers need each other's operations, nothing moves.
"""

import heapq
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from tropc.ir.graph import Graph


def gather_layers(graph: Graph) -> Graph:
    layers = graph.layers()
    makers = {op.output: number for number, ops in enumerate(layers) for op in ops}
    needs = {
        number: {makers.get(value, number) for op in ops for value in op.inputs} - {number}
        for number, ops in enumerate(layers)
    }
    sorter = TopologicalSorter(needs)
    try:
        sorter.prepare()
    except CycleError:
        return graph
    ready, operations = list[int](), []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        operations += layers[ready[0]]
        sorter.done(heapq.heappop(ready))
    return replace(graph, operations=tuple(operations))
